"""The templates in example_workflows/, and each node's help, as a real ComfyUI serves and runs them."""

import itertools
import json
import re

import av
import numpy as np
import pytest
from PIL import Image

from comfy_sear.headless.scratch_install import Server, WorkflowError
from support import GPU, ROOT, converted, template_models
from support.workflows import assert_accepted, fusion_states, node

FOLDER = ROOT / "example_workflows"
NAMES = sorted(path.stem for path in FOLDER.glob("*.json"))
TITLE_BAR = 30  # drawn above a node's position
TINY = {"width": 64, "height": 64, "frames_number": 9, "steps": 2, "max_length": 6}
each_template = pytest.mark.parametrize("name", NAMES)


def forms(name):
    """(UI form, API form)"""
    return [json.loads((folder / f"{name}.json").read_text(encoding="utf-8")) for folder in (FOLDER, FOLDER / "api")]


def downloads(item):
    return item["properties"].get("models", [])


def model_paths(server, ui):
    for model in itertools.chain.from_iterable(map(downloads, ui["nodes"])):
        folder = server.base / "models" / model["directory"]
        folder.mkdir(parents=True, exist_ok=True)
        yield folder / model["name"]


def place_picture(server):
    """ComfyUI comes with one of this name."""
    Image.effect_mandelbrot((64, 64), (-2, -1, 1, 1), 20).convert("RGB").save(server.base / "input/example.png")


@pytest.fixture(scope="module")
def info(server):
    return server.request("/object_info")


@pytest.fixture(scope="module")
def ours(info):
    return {name: each for name, each in info.items() if each["python_module"] == info["SearLoadVAE"]["python_module"]}


def inputs_of(described):
    return described["input"]["required"] | described["input"].get("optional", {})


def test_every_node_has_a_description_and_tooltips(ours):
    assert {"SearKernelReport", "UnetLoaderGGUF"} <= set(ours)
    for name, described in ours.items():
        assert described["description"], name
        assert [key for key, (_, options) in inputs_of(described).items() if not options.get("tooltip")] == [], name
        assert [bool(tip) for tip in described["output_tooltips"]] == [True] * len(described["output"]), name


def test_every_node_on_offer_has_search_aliases_and_a_page_on_all_its_inputs(ours):
    """The deprecated ones are hidden from the search, and their help is made from their tooltips."""
    offered = {name: described for name, described in ours.items() if not described.get("deprecated")}
    assert {page.stem for page in (ROOT / "web/docs").iterdir()} == set(offered)
    manual = (ROOT / "docs/nodes.md").read_text(encoding="utf-8")
    for name, described in offered.items():
        page = (ROOT / f"web/docs/{name}.md").read_text(encoding="utf-8")
        assert described["search_aliases"], name
        assert [key for key in inputs_of(described) if f"`{key}`" not in page] == [], name
        assert not re.search(r"\]\((?!https://)", page), f"{name}: a relative link leads nowhere in the help panel"
        assert f"(../web/docs/{name}.md)" in manual


def test_the_template_browser_lists_only_the_ui_forms(server):
    (listed,) = server.request("/workflow_templates").values()
    assert sorted(listed) == sorted(path.stem for path in (FOLDER / "api").iterdir()) == NAMES
    assert len({(FOLDER / f"{name}.jpg").read_bytes() for name in NAMES}) == len(NAMES) > 0


@each_template
def test_comfyui_accepts_a_template_once_its_downloads_are_in_place(server, name):
    ui, api = forms(name)
    with pytest.raises(WorkflowError, match="Value not in list"):
        server.run(api)
    paths = list(model_paths(server, ui))
    place_picture(server)
    assert_accepted(server, api, paths)


@each_template
def test_both_forms_hold_the_same_graph(info, name):
    ui, api = forms(name)
    links = {link[0]: [str(link[1]), link[2]] for link in ui["links"]}
    working = {str(item["id"]): item for item in ui["nodes"] if item["type"] != "MarkdownNote"}
    assert set(working) == set(api)
    for key, item in working.items():
        described, given = info[item["type"]], api[key]["inputs"]
        assert api[key]["class_type"] == item["type"]
        assert api[key]["_meta"]["title"] == item.get("title", described["display_name"])
        assert item["type"].startswith("Sear") or not described["python_module"].startswith("custom_nodes")
        wired = {slot["name"]: links[slot["link"]] for slot in item["inputs"] if slot["link"]}
        assert wired == {field: value for field, value in given.items() if isinstance(value, list)}
        # The UI also keeps a seed's control, an upload button, and an empty text where a link replaces it.
        values = [value for value in item.get("widgets_values", []) if value not in ("randomize", "fixed", "image", "")]
        assert values == [value for field, value in given.items() if field not in wired]
    titles = [item["_meta"]["title"] for item in api.values()]
    assert len(set(titles)) == len(titles), "a title must pick out one node"


@each_template
def test_each_file_is_linked_from_its_node_the_note_and_the_manual(name):
    ui, _ = forms(name)
    (note,) = (item["widgets_values"][0] for item in ui["nodes"] if item["type"] == "MarkdownNote")
    manual = (ROOT / "docs/nodes.md").read_text(encoding="utf-8")
    for item in ui["nodes"]:
        files = [value for value in item.get("widgets_values", []) if str(value).endswith((".gguf", ".safetensors"))]
        assert [model["name"] for model in downloads(item)] == files
        for model in downloads(item):
            assert re.fullmatch(rf"https://huggingface\.co/.+/resolve/main/(.+/)?{model['name']}", model["url"])
            link = f"[{model['name']}]({model['url']})"
            assert link in note.partition(f"models/{model['directory']}")[2].partition("\n\n")[0] and link in manual


@each_template
def test_no_nodes_overlap(name):
    boxes = {item["id"]: np.add(item["pos"], [[0, -TITLE_BAR], item["size"]]) for item in forms(name)[0]["nodes"]}
    for (one, (start, end)), (other, (other_start, other_end)) in itertools.combinations(boxes.items(), 2):
        assert (end <= other_start).any() or (other_end <= start).any(), (one, other)


@pytest.fixture
def small_server(tmp_path, name):
    flags, environment = [] if GPU else ["--cpu"], {"TRITON_INTERPRET": "0"}
    extra = [ROOT / f"tests/support/{each}.py" for each in ("small_h3", "small_models")]
    with Server(tmp_path, flags, extra, environment) as up:
        up.run({"shrink": node("ShrinkH3") if "h3" in name else node("ShrinkModels", with_t5=False)})
        place_picture(up)
        yield up


@pytest.mark.slow
@converted.needs_converter
@pytest.mark.parametrize(
    "name, frames, sounds, fused",
    [
        ("flux_gguf_lora", 1, 0, {"Flux", "SD/Flux"}),
        ("make_gguf", 1, 0, {"Flux", "SD/Flux"}),
        ("wan_fused_vae", 5, 0, {"WanModel", "Wan 2.1"}),
        ("wan22_video", 5, 0, {"WanModel", "Wan 2.1"}),
        ("qwen_image_edit", 1, 0, {"QwenImageTransformer2DModel", "Wan 2.1"}),
        ("ltx2_video", 9, 1, {"LTXAVModel", "LTX"}),
        ("minimax_h3_video", 5, 1, {"MiniMaxH3Model", "MiniMax H3"}),
        ("bonsai_prompt_writer", 1, 0, {"NextDiT", "SD/Flux"}),
    ],
)
def test_a_template_runs_on_random_models(small_server, name, frames, sounds, fused):
    ui, api = forms(name)
    for path in model_paths(small_server, ui):
        template_models.WRITERS[path.name](path)
    for item in api.values():
        if item["class_type"] == "FluxKontextImageScale":  # to a megapixel, whatever it is given
            item |= node("ImageScaleBy", **item["inputs"], upscale_method="area", scale_by=1)
        tiny = TINY | {"length": frames} | ({"steps": 4} if "end_at_step" in item["inputs"] else {})
        item["inputs"] |= {field: value for field, value in tiny.items() if field in item["inputs"]}
    outputs = {api[key]["_meta"]["title"]: output for key, output in small_server.run(api).items()}

    (saved,) = outputs["Save"]["images"]
    with av.open(small_server.base / "output" / saved["subfolder"] / saved["filename"]) as file:
        pixels = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
        assert len(file.streams.audio) == sounds
    assert pixels.shape == (frames, 64, 64, 3) and pixels.std() > 5
    report = small_server.request("/sear/report")
    if name == "make_gguf":
        assert outputs["Sear Save GGUF"]["text"][0].startswith("flux1-dev-realism-Q4_K_M.gguf: ")
    assert fusion_states(report) == {"fused"} and fused <= {block["model"] for block in report["blocks"]}
