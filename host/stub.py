"""The folder in custom_nodes through which ComfyUI loads a Sear that pip installed.

It holds no code of Sear's, so it outlasts upgrades. A link would do as well, but needs privileges on Windows.
"""

import logging
import os
from pathlib import Path
from typing import Any

from .. import PACK
from . import templates

NAME = "comfy-sear"
TEMPLATES = "example_workflows"
RECORD = ".templates.json"
_MARK = "# Written by `comfy-sear install`."
_SOURCE = f"""{_MARK} Delete this folder to undo that command, once you have moved out any workflows of yours.
import importlib.util
import logging
import sys

if importlib.util.find_spec("comfy_sear"):
    from comfy_sear.host.stub import exports

    globals().update(exports(__file__))
else:
    logging.warning(
        "Sear is not installed in ComfyUI's Python, %s. Install it with that Python's pip, or delete %s"
        " once you have moved out any workflows of yours.",
        sys.executable,
        __path__[0],
    )
    NODE_CLASS_MAPPINGS = {{}}
"""
log = logging.getLogger("sear")


def is_stub(folder: Path) -> bool:
    entry = folder / "__init__.py"
    return os.path.isfile(entry) and entry.read_bytes().startswith(_MARK.encode())


def _enabled(custom_nodes: Path) -> list[Path]:
    return [folder for folder in sorted(custom_nodes.glob("*")) if not folder.name.endswith(".disabled")]


def stubs(custom_nodes: Path) -> list[Path]:
    return list(filter(is_stub, _enabled(custom_nodes)))


def drop_ins(custom_nodes: Path) -> list[Path]:
    """Whole copies of Sear, under any name."""
    signs = ("__init__.py", "dispatch/dispatcher.py", "host/bridge.py")
    return [folder for folder in _enabled(custom_nodes) if all(os.path.isfile(folder / sign) for sign in signs)]


def write(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "__init__.py").write_text(_SOURCE, encoding="utf-8")
    _renew_templates(folder)


def exports(stub_file: str) -> dict[str, Any]:
    """What ComfyUI reads from the stub's module. Stubs written by earlier versions call this too."""
    from .. import WEB_DIRECTORY, comfy_entrypoint

    folder = Path(stub_file).parent
    if copies := drop_ins(folder.parent):
        remedy = f"Delete that or {folder}, once you have moved out any workflows of yours"
        log.warning("Sear is installed twice, and the copy in %s is used. %s.", copies[0], remedy)
        return {"NODE_CLASS_MAPPINGS": {}}
    try:
        _renew_templates(folder)
    except OSError as error:
        log.warning("Sear could not update its templates in %s (%s). Run `comfy-sear install` again.", folder, error)
    return {"WEB_DIRECTORY": str(PACK / WEB_DIRECTORY), "comfy_entrypoint": comfy_entrypoint}


def _renew_templates(folder: Path) -> None:
    """ComfyUI looks for templates only in custom_nodes itself."""
    templates.renew(PACK / TEMPLATES, folder / TEMPLATES, folder / RECORD)
