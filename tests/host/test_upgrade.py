"""What a user of the last release has saved or installed still works. That release comes from git's history."""

import asyncio
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile

import nodes
import pytest

from support import ROOT, run_python
from support.workflows import assert_accepted

RELEASE = "f96be5e"
TEMPLATES = ["bonsai_prompt_writer", "flux_gguf_lora", "minimax_h3_video", "wan_fused_vae"]
WIDGETS = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")
OPTIONS = """
import argparse, json, sys
from comfy_sear.cli import main

def listed(parser, *_, **__):
    commands = next(action for action in parser._actions if action.choices).choices
    rows = [
        [name, word, str(choice), action.nargs]
        for name, command in commands.items()
        for action in command._actions
        for word in action.option_strings or [""]
        for choice in action.choices or [""]
    ]
    print(json.dumps(rows))
    sys.exit()

argparse.ArgumentParser.parse_known_args = listed
main([])
"""
TUNING = """
import torch
from comfy_sear.dispatch import DISPATCHER, Settings
from comfy_sear.ops import decode

raw = torch.arange(68, dtype=torch.uint8).view(2, 34).to("cuda" if torch.cuda.is_available() else "cpu")
decode.run(Settings(backend="triton"), raw, "Q8_0", torch.float16)
print(DISPATCHER.report(raw.device)["ops"][0]["source"])
"""


@pytest.fixture(scope="module")
def release(module_folder):
    archive = shutil.which("git") and subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True).stdout
    if not archive:
        pytest.skip("needs a clone with its history")
    folder = module_folder("release") / "comfy_sear"
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def by_the_release(release, code, **environment):
    environment = os.environ | {"PYTHONPATH": str(release.parent)} | environment
    return printed(
        subprocess.run(
            [sys.executable, "-c", code], cwd=release.parent, env=environment, capture_output=True, text=True
        )
    )


def printed(done):
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.strip()


def forms(release, name):
    folder = release / "example_workflows"
    return [json.loads((each / f"{name}.json").read_bytes()) for each in (folder, folder / "api")]


@pytest.mark.parametrize("name", TEMPLATES)
def test_comfyui_accepts_its_templates_in_api_form(release, server, name):
    ui, api = forms(release, name)
    models = (model for item in ui["nodes"] for model in item["properties"].get("models", ()))
    paths = [server.place(model["directory"], model["name"]) for model in models]
    assert_accepted(server, api, paths)


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_editor_puts_their_saved_values_into_the_same_inputs(release, server, name):
    """It keeps a widget's value by position."""
    (ui, api), info = forms(release, name), server.request("/object_info")
    ours = [item for item in ui["nodes"] if item["type"].startswith("Sear")]
    for item in ours:
        described, given = info[item["type"]], api[str(item["id"])]["inputs"]
        kinds = described["input"]["required"] | described["input"].get("optional", {})
        order = [*described["input_order"]["required"], *described["input_order"].get("optional", ())]
        widgets = [field for field in order if isinstance(kinds[field][0], list) or kinds[field][0] in WIDGETS]
        saved = {field: value for field, value in given.items() if not isinstance(value, list)}
        assert dict(zip(widgets, item.get("widgets_values", ()), strict=False)) == saved
        assert [slot["name"] for slot in item["inputs"] if slot["link"]] == [
            key for key in order if key in given.keys() - saved
        ]
    assert ours


def test_every_command_and_option_is_still_there(release, tmp_path):
    old, new = map(json.loads, (by_the_release(release, OPTIONS), printed(run_python(tmp_path, "-c", OPTIONS))))
    assert len(old) > 30 and [row for row in old if row not in new] == []


def test_its_stub_loads_todays_nodes_and_gets_todays_templates(release, tmp_path, monkeypatch):
    folder = tmp_path / "custom_nodes/comfy-sear"
    by_the_release(
        release, f"import pathlib; from comfy_sear.host import stub; stub.write(pathlib.Path({str(folder)!r}))"
    )
    for name in ("NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "EXTENSION_WEB_DIRS", "LOADED_MODULE_DIRS"):
        monkeypatch.setattr(nodes, name, {})
    monkeypatch.setattr("comfy_sear.host.folders.publish_gguf_keys", lambda: None)  # it would outlast the test
    assert asyncio.run(nodes.load_custom_node(str(folder))) and "SearGenerateText" in nodes.NODE_CLASS_MAPPINGS
    shipped = [path.relative_to(ROOT) for path in (ROOT / "example_workflows").rglob("*.*")]
    assert shipped and [name for name in shipped if (folder / name).read_bytes() != (ROOT / name).read_bytes()] == []


def test_its_saved_choices_are_left_alone_and_measured_again(release, tmp_path):
    environment = {
        "SEAR_CACHE_DIR": str(tmp_path / "saved"),
        "TRITON_INTERPRET": os.environ.get("TRITON_INTERPRET", "0"),
    }

    def saved():
        return {path: path.read_bytes() for path in (tmp_path / "saved").rglob("*.json")}

    measured, old = by_the_release(release, TUNING.replace(".ops", ".dispatch.ops"), **environment), saved()
    first, second = (printed(run_python(tmp_path, "-c", TUNING, **environment)) for _ in range(2))
    assert (measured, first, second) == ("timed", "timed", "saved") and old and old.items() < saved().items()
