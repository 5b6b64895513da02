import json
import os

import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from comfy_sear.cli import gguf_pack, main
from comfy_sear.headless.scratch_install import copy_pack
from support import run_python
from support.workflows import node

WORKFLOW = {
    "1": node("UNETLoader", unet_name="flux1-dev.safetensors", weight_dtype="default") | {"_meta": {"title": "Modèle"}},
    "2": node("KSampler", model=["1", 0], seed=2**64 - 1, note="色 \ud83d") | {"_meta": {}},
}
CONVERTED = WORKFLOW | {"1": WORKFLOW["1"] | {"class_type": "SearLoadDiffusionModel"}}


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in.json").write_text(json.dumps(WORKFLOW), encoding="utf-8")
    return tmp_path / "in.json"


def convert(*arguments):
    return main(["convert", *map(str, arguments)])


def read(path):
    return json.loads(path.read_bytes())


def test_it_says_what_changed_and_changes_nothing_the_second_time(source, capsys):
    assert convert(source, source) == 0 and read(source) == CONVERTED
    assert "Modèle (node 1) becomes Sear Load Diffusion Model" in capsys.readouterr().out
    first = source.read_bytes()
    assert convert(source, source) == 0 and source.read_bytes() == first
    assert "nothing to convert" in capsys.readouterr().out and os.listdir(source.parent) == [source.name]


def test_it_needs_neither_torch_nor_comfyui(source, tmp_path):
    script = "import sys; sys.modules.update(torch=None, comfy=None); from comfy_sear.cli import main; sys.exit(main())"
    done = run_python(tmp_path, "-c", script, "convert", source, "out.json", COMFYUI_PATH="")
    assert done.returncode == 0 and read(tmp_path / "out.json") == CONVERTED, done.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_request_saved_on_windows_keeps_its_other_fields(source, encoding):
    body = {"client_id": "mine", "prompt": WORKFLOW}
    source.write_text(json.dumps(body, indent=1), encoding=encoding, newline="\r\n")
    assert convert(source, source) == 0 and read(source) == body | {"prompt": CONVERTED}


def test_a_gguf_file_is_offered_and_taken_only_when_asked_for(source, tmp_path, capsys):
    (tmp_path / "models/unet/flux").mkdir(parents=True)
    (tmp_path / "models/unet/flux/flux1-dev-Q8_0.gguf").touch()
    arguments = source, tmp_path / "out.json", "--models", tmp_path / "models"
    assert convert(*arguments) == 0 and read(tmp_path / "out.json") == CONVERTED
    assert "in place of 'flux1-dev.safetensors': add --gguf" in capsys.readouterr().out
    assert convert(*arguments, "--gguf") == 0
    assert read(tmp_path / "out.json")["1"]["inputs"]["unet_name"] == os.path.join("flux", "flux1-dev-Q8_0.gguf")


@pytest.mark.parametrize(
    "text, message",
    [
        ("{", "is not valid JSON"),
        ("[]", "holds no nodes"),
        ('{"nodes": []}', "choose Edit > Convert to Sear"),
        ('{"prompt": {"nodes": []}}', "choose Edit > Convert to Sear"),
    ],
)
def test_a_bad_workflow_is_named_and_leaves_the_output_alone(source, tmp_path, capsys, text, message):
    (bad := tmp_path / "bad.json").write_text(text, encoding="utf-8")
    assert convert(bad, source) == 1 and read(source) == WORKFLOW
    printed = capsys.readouterr().err
    assert str(bad) in printed and message in printed


def test_a_picture_with_only_the_editors_workflow_is_refused(tmp_path, capsys):
    (info := PngInfo()).add_text("workflow", '{"nodes": []}')
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png", pnginfo=info)
    assert convert(tmp_path / "a.png", tmp_path / "out.json") == 1
    assert "a.png is in the editor's format" in capsys.readouterr().err


@pytest.mark.skipif(os.name == "nt", reason="needs /dev/fd")
def test_a_request_from_a_pipe_keeps_its_other_fields(tmp_path):
    body, (reading, writing) = {"client_id": "mine", "prompt": WORKFLOW}, os.pipe()
    with open(writing, "w") as pipe:
        json.dump(body, pipe)
    with open(reading):
        assert convert(f"/dev/fd/{reading}", tmp_path / "out.json") == 0
    assert read(tmp_path / "out.json") == body | {"prompt": CONVERTED}


@pytest.mark.parametrize("name, content", [("flux.json", b'{"nodes": []}'), ("flux.gguf", b"GGUF\x03\0\0\0")])
def test_it_replaces_no_file_but_an_api_workflow(source, capsys, name, content):
    (target := source.with_name(name)).write_bytes(content)
    assert convert(source, target) == 1 and target.read_bytes() == content
    assert f"{target} exists, and is no API workflow" in capsys.readouterr().err


def test_a_bad_output_or_folder_is_named(source, tmp_path, capsys):
    assert convert(source, tmp_path / "no/out.json") == 1 and "out.json cannot be written" in capsys.readouterr().err
    assert convert(source, tmp_path / "a.PNG") == 1 and "name a .json file" in capsys.readouterr().err
    assert convert(source, source, "--models", tmp_path / "no") == 1 and "no is no folder" in capsys.readouterr().err
    assert read(source) == WORKFLOW


def test_a_title_cannot_drive_the_terminal(source, capsys):
    source.write_text(json.dumps({"1": WORKFLOW["1"] | {"_meta": {"title": "\x1b[2J"}}}), encoding="utf-8")
    assert convert(source, source) == 0 and capsys.readouterr().out.startswith("\\x1b[2J (node 1)")


def test_the_doctor_names_packs_that_look_for_comfyui_gguf_until_its_folder_is_there(tmp_path, capsys):
    sources = {
        "multi/__init__.py": 'if has_folder(["ComfyUI-GGUF", "comfyui-gguf"]): pass',
        "deep/__init__.py": "",
        "deep/nodes/load.py": "path = os.path.join(here, '../ComfyUI-GGUF')",
        "off.disabled/__init__.py": 'has_folder("ComfyUI-GGUF")',
        "credit/__init__.py": '# After ComfyUI-GGUF\nURL = "https://example.test/city96/ComfyUI-GGUF"',
    }
    for name, text in sources.items():
        (path := tmp_path / "custom_nodes" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    copy_pack(tmp_path / "custom_nodes/sear")
    (tmp_path / "models").mkdir()
    main(["doctor", str(tmp_path), "--json", "--timeout", "0"])
    (found,) = (each for each in json.loads(capsys.readouterr().out)["checks"] if each["name"] == "packs")
    assert found["detail"].endswith(": deep, multi") and "NODE_CLASS_MAPPINGS = {}" in found["remedy"]
    (tmp_path / "custom_nodes/comfyui-gguf").mkdir()
    assert gguf_pack.check(tmp_path / "custom_nodes") is None
