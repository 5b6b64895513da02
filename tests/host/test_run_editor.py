"""`comfy-sear run` on workflows in the editor's format. Its namesake in tests/web compares with the editor itself."""

import json
import os
import re

import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from comfy_sear.cli import editor, main
from comfy_sear.cli.workflows import BadInput
from support import ROOT
from support.converter import FOLDER, converter, needs_converter, official  # noqa: F401
from support.running import color, command, jobs

pytestmark = [needs_converter, pytest.mark.usefixtures("converter")]
SUBGRAPH = "0e6f3c1a-5b7d-4c29-9a41-7d2b8f6e1c03"
# Stops the command at anything that could reach beyond the server, and tells which of comfy-cli's modules it loaded.
WATCH = """
import atexit, json, os, sys
def watch(event, details):
    elsewhere = event == "socket.connect" and details[1] != ("127.0.0.1", {port})
    looks_up = event.startswith(("socket.getaddrinfo", "socket.gethostby")) and details[0] != "127.0.0.1"
    if elsewhere or looks_up or event in ("socket.sendto", "urllib.Request", "subprocess.Popen", "os.system"):
        print("stopped at", event, details, file=sys.stderr, flush=True)
        os._exit(70)
sys.addaudithook(watch)
atexit.register(lambda: open("modules.json", "w").write(json.dumps(list(sys.modules))))
"""


def saved():
    """A subgraph that shows its colour, 7, as a widget, a bypassed node, a muted one and a note."""

    def item(number, kind, values, link=None, name="images", **fields):
        inputs = [{"name": name, "type": "IMAGE", "link": link}] if link else []
        return {"id": number, "type": kind, "widgets_values": values, "inputs": inputs, "mode": 0} | fields

    image = {"outputs": [{"name": "IMAGE", "type": "IMAGE"}]}
    shown = {"name": "color", "type": "INT", "widget": {"name": "color"}}
    ends = "id", "origin_id", "origin_slot", "target_id", "target_slot"
    subgraph = {
        "id": SUBGRAPH,
        "inputs": [{"name": "color", "type": "INT", "linkIds": [1]}],
        "outputs": [{"name": "IMAGE", "type": "IMAGE", "linkIds": [2]}],
        "nodes": [item(5, "EmptyImage", [8, 8, 1, 0], inputs=[shown | {"link": 1}], title="Canvas", **image)],
        "links": [dict(zip(ends, link, strict=True)) for link in ([1, -10, 0, 5, 0], [2, 5, 0, -20, 0])],
    }
    nodes = [
        item(1, SUBGRAPH, [7], inputs=[shown | {"link": None}], **image),
        item(2, "ImageInvert", [], 1, "image", mode=4, **image),
        item(3, "SaveImage", ["pic"], 2),
        item(4, "SaveImage", ["muted"], 3, mode=2),
        item(6, "Note", ["a note"]),
    ]
    links = [[1, 1, 0, 2, 0, "IMAGE"], [2, 2, 0, 3, 0, "IMAGE"], [3, 1, 0, 4, 0, "IMAGE"]]
    return {"nodes": nodes, "links": links, "definitions": {"subgraphs": [subgraph]}, "version": 0.4}


@pytest.fixture(scope="module")
def info(server):
    return server.request("/object_info")


def test_it_runs_and_nothing_is_sent_anywhere_else(server, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WATCH.format(port=server.url.rpartition(":")[2]))
    (tmp_path / "a.json").write_text(json.dumps(saved()), encoding="utf-8-sig")
    (texts := PngInfo()).add_text("workflow", json.dumps(saved()))
    Image.new("RGB", (8, 8)).save(tmp_path / "b.png", pnginfo=texts)
    paths = os.pathsep.join(filter(None, [str(tmp_path), str(FOLDER), os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONPATH": paths, "HOME": str(tmp_path), "USERPROFILE": str(tmp_path)}
    with command(tmp_path, "a.json", "b.png", "--server", server.url, **settings) as process:
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == 0, errors
    assert color(tmp_path / "sear-output/a") == color(tmp_path / "sear-output/b") == (0, 0, 7)
    modules = json.loads((tmp_path / "modules.json").read_text())
    assert "comfy_cli.workflow_to_api" in modules
    assert not [name for name in modules if re.match(r"comfy_cli\.(tracking|update|cmdline)|mixpanel|posthog", name)]


def test_a_table_sets_the_nodes_in_a_subgraph(server, tmp_path, capsys):
    (tmp_path / "a.json").write_text(json.dumps(saved()))
    (tmp_path / "rows.csv").write_text("1:5.color,Canvas.width\n1,16\n,24\n")
    options = ["--csv", str(tmp_path / "rows.csv"), "--server", server.url, "--out", str(tmp_path), "--resume"]
    for _ in range(2):
        assert main(["run", str(tmp_path / "a.json"), *options]) == 0, capsys.readouterr().err
    assert [color(tmp_path / name)[2] for name in jobs(tmp_path)] == [1, 7]
    assert [Image.open(path).width for path in sorted(tmp_path.glob("a_*/*.png"))] == [16, 24]


def test_the_extra_names_the_version_whose_source_was_read():
    assert f'editor = ["comfy-cli=={editor.VERSION}"]' in (ROOT / "pyproject.toml").read_text(encoding="utf-8")


@pytest.mark.parametrize("path", sorted(ROOT.glob("example_workflows/*.json")), ids=lambda path: path.stem)
def test_sears_templates_become_their_api_forms(path, info):
    converted = editor.convert(json.loads(path.read_bytes()), info)
    for node_id, node in json.loads((path.parent / "api" / path.name).read_bytes()).items():
        inputs = {name: value for name, value in node["inputs"].items() if name in converted[node_id]["inputs"]}
        assert inputs.items() <= converted[node_id]["inputs"].items()
        assert not (node["inputs"].keys() - inputs.keys()) & info[node["class_type"]]["input"]["required"].keys()


@pytest.mark.parametrize(
    "name, cause",
    [
        ("3d_hunyuan3d_multiview_to_model", "gives 65.left a bypassed node's input"),
        ("video_wan_vace_14B_ref2v", "gives 109.control_masks a bypassed node's input"),
        ("image_ernie_image_turbo", "does not pass the subgraph's value on to 88:"),
        ("basic_image_color_adjustment", "drops the values of node 10:4, CurveEditor"),
        ("image_ideogram4_t2i", "part of 98:24.text for a wildcard"),
    ],
)
def test_what_the_converter_gets_wrong_is_refused(name, cause, info):
    with pytest.raises(BadInput, match=rf"{cause}.*File > Export \(API\)"):
        editor.convert(official(name), info)


def test_an_empty_socket_gets_no_default_and_a_shown_text_is_no_obstacle(info):
    assert "bboxes" not in editor.convert(official("utility_image_segment_sam3"), info)["99:75"]["inputs"]
    assert editor.convert(official("basic_switch_node"), info)["4"]["class_type"] == "PreviewAny"


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"type": "OtherPacksSaver"}, r"nodes that ComfyUI lacks \(OtherPacksSaver\)"),
        ({"type": "LoadImageOutput"}, "leaves out node 3"),
        ({"inputs": 7}, "cannot be converted"),
    ],
)
def test_a_node_that_would_be_lost_is_named(change, cause, info):
    content = saved()
    content["nodes"][2] |= change
    with pytest.raises(BadInput, match=cause):
        editor.convert(content, info)


def test_wildcards_are_drawn_alike_each_time_so_that_resume_knows_the_job(info):
    text = {"id": 1, "type": "CLIPTextEncode", "widgets_values": ["{a|b|c}" * 20]}
    first, second = (editor.convert({"nodes": [text], "links": []}, info)["1"]["inputs"]["text"] for _ in range(2))
    assert first == second and re.fullmatch("[abc]{20}", first)
