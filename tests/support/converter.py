"""comfy-cli's converter, and the official workflows to try it on, as `scripts/dev.py test` installs them."""

import importlib.util
import json
import os
import sys
from unittest import mock

import pytest

from support import ROOT

FOLDER = ROOT / ".dev/comfy-cli"
TEMPLATES = ROOT / ".dev/newest-docs/comfyui_workflow_templates_json/templates"
needs_converter = pytest.mark.skipif(
    not (TEMPLATES.exists() and (FOLDER.exists() or importlib.util.find_spec("comfy_cli"))),
    reason="`scripts/dev.py test` installs comfy-cli and the templates",
)


@pytest.fixture(scope="module")
def converter(module_folder):
    """As it loads, it makes a folder of settings in the home folder."""
    home = dict.fromkeys(("HOME", "USERPROFILE"), str(module_folder("home")))
    with mock.patch.object(sys, "path", [*sys.path, str(FOLDER)]):
        with mock.patch.dict(os.environ, home):
            importlib.import_module("comfy_cli.workflow_to_api")
        yield


def official(name):
    return json.loads((TEMPLATES / f"{name}.json").read_bytes())
