"""What `comfy-sear run` makes of its files and arguments, before any ComfyUI is involved."""

import asyncio
import base64
import io
import json
import socket
import sys
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from comfy_sear.cli import main, overrides, workflows
from comfy_sear.headless.client import Client
from comfy_sear.headless.companion.folder import Folder
from support.running import files, picture, write
from support.workflows import node

WORKFLOW = {"1": {**node("PrimitiveString", value="crème 鍋"), "_meta": {"title": "Text"}}}
TEXT = json.dumps(WORKFLOW, indent=2, ensure_ascii=False)


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("subprocess.Popen", lambda *args, **kwargs: pytest.fail("something was started"))

    def run(*arguments):
        assert main(["run", *arguments]) == 1
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r\n").encode(),
        json.dumps({"client_id": "x", "prompt": WORKFLOW}).encode(),
    ],
    ids=["BOM", "UTF-16", "UTF-16 without a BOM", "CRLF", "wrapper"],
)
def test_json_as_people_save_it(content, tmp_path):
    (tmp_path / "a.json").write_bytes(content)
    assert workflows.read(tmp_path / "a.json") == WORKFLOW


def test_a_node_called_prompt_is_no_wrapper(tmp_path):
    assert workflows.read(Path(write(tmp_path / "a.json", prompt=WORKFLOW["1"]))) == {"prompt": WORKFLOW["1"]}


def png(**texts):
    info = PngInfo()
    for key, text in texts.items():
        info.add_text(key, text)
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG", pnginfo=info)
    return file.getvalue()


def test_every_bad_file_is_named_with_its_cause(refusal, tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "1.0.0")
    causes = {
        b'{"nodes": [], "links": [], "version": 0.4}': "not 1.0.0: pip install comfy-cli==",
        png(parameters="from another program"): "a picture without a workflow",
        png(prompt=TEXT)[:60]: "damaged PNG",
        b'{"prompt": {"nodes": [], "links": []}}': "editor's format",
        b"": "it is empty",
        b'{\n"1": {},\n}': "line 3",
        TEXT.encode("cp1252", "replace"): "save it as UTF-8",
        b"[1]": "holds no nodes",
        b'{"1": {"class_type": "A"}, "2": {"inputs": {}}}': "no class_type for node 2",
        b'{"1": {"class_type": "A", "inputs": []}}': "inputs of node 1",
    }
    names = [f"{number}.json" for number in range(len(causes))]
    for name, content in zip(names, causes, strict=True):
        (tmp_path / name).write_bytes(content)
    lines = refusal(write(tmp_path / "good.json", **picture()), *names, "absent*.json").splitlines()
    for line, name, cause in zip(lines, [*names, "absent*.json"], [*causes.values(), "cannot be read"], strict=True):
        assert name in line and cause in line
    assert not (tmp_path / "sear-output").exists()


def test_wildcards_are_expanded_and_brackets_are_not(tmp_path):
    names = ["a [1].json", "b [1].json", "b 1.json"]
    for name in names:
        (tmp_path / name).touch()
    found = workflows.expand([str(tmp_path / "* [1].json"), str(tmp_path / "b 1.json")])
    assert [path.name for path in found] == names


def titled(title, **inputs):
    return {**node("Unknown", **inputs), "_meta": {"title": title}}


SETTABLE = {
    "3": titled("KSampler", seed=1, cfg=8, tiled=False, text="x", model=["7", 0]),
    "3.1": titled("Flux.1 (cfg=1)", text="x"),
    "12:5": titled("3", **{"mode": "on", "mode.top_k": 4}),
    "6": titled("Twin", text="x"),
    "7": titled("Twin", text="x"),
}


@pytest.mark.parametrize(
    "argument, node_id, name, value",
    [
        ("3.seed=18446744073709551615", "3", "seed", 2**64 - 1),
        ("KSampler.cfg=3.5", "3", "cfg", 3.5),
        ("3.tiled=True", "3", "tiled", True),
        ("3.text=007", "3", "text", "007"),
        ("3.text=", "3", "text", ""),
        ("3.1.text=a.b=c", "3.1", "text", "a.b=c"),
        ("Flux.1 (cfg=1).text=null", "3.1", "text", "null"),
        ("12:5.mode.top_k=9", "12:5", "mode.top_k", 9),
        ('3.model=["6",1]', "3", "model", ["6", 1]),
        ("3.model=[6,1]", "3", "model", ["6", 1]),  # what a shell leaves of the line above
        ("3.model=[12:5, 0]", "3", "model", ["12:5", 0]),
        ("3.text=[6,1]", "3", "text", "[6,1]"),
    ],
)
def test_set_changes_one_input(argument, node_id, name, value):
    changed = overrides.apply(SETTABLE, [overrides.locate(SETTABLE, argument, "--set")], {})
    expected = SETTABLE | {node_id: SETTABLE[node_id] | {"inputs": SETTABLE[node_id]["inputs"] | {name: value}}}
    assert json.dumps(changed) == json.dumps(expected) != json.dumps(SETTABLE)


def test_a_link_to_no_node_is_refused():
    override = overrides.locate(SETTABLE, '3.model=["99",0]', "--set")
    with pytest.raises(workflows.BadInput, match="no node has the id '99'"):
        overrides.apply(SETTABLE, [override], {"Unknown": {"input": {"required": {"model": ["MODEL"]}}}})


@pytest.mark.parametrize(
    "argument, cause",
    [
        ("seed=3", "NODE.INPUT=VALUE"),
        ("3.seed", "NODE.INPUT=VALUE"),
        ("KSamplr.seed=3", "Did you mean 'KSampler'?"),
        ("99.seed=3", "There are: "),
        ("3.sed=3", "Did you mean 'seed'?"),
        ("3.seed=many", "takes a number"),
        ("3.cfg=nan", "takes a number"),
        ("3.tiled=maybe", "true or false"),
        ("Twin.text=a", "nodes 6 and 7 share"),
    ],
)
def test_a_bad_set_is_refused(argument, cause, refusal, tmp_path):
    message = refusal(write(tmp_path / "a.json", **SETTABLE), "--set", argument)
    assert "a.json" in message and argument in message and cause in message


def test_what_is_missing_or_contradictory_is_explained(refusal, tmp_path, monkeypatch):
    good = write(tmp_path / "a.json", **picture())
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        message = refusal(good, "--server", f"cook:secret@{address}")
        assert f"no answer from http://{address}" in message and "secret" not in message
        assert "(nothing listens there): start ComfyUI there" in message
        assert "leave out either" in refusal(good, "--server", address, "--", "--lowvram")
        assert "leave out --cuda-device" in refusal(good, "--ray", address, "--", "--cuda-device=1")
        monkeypatch.setitem(sys.modules, "ray", None)
        assert 'pip install "ray[client]"' in refusal(good, "--ray", address)
    assert "leave out --listen" in refusal(good, "--", "--listen")
    assert "give --out a folder" in refusal(good, "--out", good)
    monkeypatch.setenv("COMFYUI_PATH", str(tmp_path))
    assert "which is no ComfyUI" in refusal(good)
    assert files(tmp_path) == {"a.json"}


@pytest.mark.parametrize("password", ["secret", "crème", "鍋"])
def test_a_login_is_sent_in_utf8_as_a_browser_sends_it(password):
    async def echo(request):
        return web.json_response(request.headers["Authorization"])

    async def ask():
        async with RawTestServer(echo) as server:
            return await Client(f"http://cook:{password}@127.0.0.1:{server.port}").request("/prompt")

    assert asyncio.run(ask()) == "Basic " + base64.b64encode(f"cook:{password}".encode()).decode()


@pytest.mark.parametrize("words", [["--lowvram"], ["--set", "6.text=a", "pan"], ["--out", "x", "b.json"]])
def test_a_stray_word_is_told_where_it_goes(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "a.json", *words])
    errors = capsys.readouterr().err
    assert errors.startswith("usage: comfy-sear run") and f"{words[-1]}. Name the workflows first" in errors


def test_a_read_only_out_is_named(refusal, tmp_path, monkeypatch):
    def refuse(path, mode):  # permissions would not stop root
        raise PermissionError(13, "Permission denied", path)

    good = write(tmp_path / "a.json", **picture())
    (tmp_path / "locked").mkdir()
    monkeypatch.setattr("os.mkdir", refuse)
    assert "cannot write to locked (Permission denied)" in refusal(good, "--out", "locked")


def test_any_name_stays_in_its_folder_and_replaces_nothing(tmp_path):
    names = {
        "../../up.png": "up.png",
        "/up.png": "up-2.png",
        "..\\sub\\b.png": "sub/b.png",
        "C:\\c.png": "C_/c.png",
        "a:b?.png": "a_b_.png",
        "NUL.txt": "_NUL.txt",
        "dots. /d.png": "dots._/d.png",
        "..": "_",
    }
    folder = Folder(tmp_path / "out", "..")
    for name in names:
        folder.write(name, name.encode())
    assert folder.path.parent == tmp_path / "out" and len(files(tmp_path)) == len(names)
    assert {name: name for name in names} == {name: (folder.path / saved).read_text() for name, saved in names.items()}
