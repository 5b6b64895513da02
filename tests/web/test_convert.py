"""Convert to Sear in a real browser, on ComfyUI's official workflows and on the shapes that users give theirs."""

import itertools
import json

import numpy as np
import pytest
import safetensors.torch
from PIL import Image

pytest.importorskip("playwright", reason="needs the playwright package")
pytest.importorskip("comfyui_frontend_package", reason="needs ComfyUI's front end")

from playwright.sync_api import expect

from comfy_sear.convert import api_form, rules
from comfy_sear.convert.loaders import SWAPS
from support import browser, error, official, official_models, slow
from support.converting import Editor
from support.workflows import flatten, fusion_states, node

pytestmark = [
    pytest.mark.skipif(not browser.BROWSER, reason="needs chromium on PATH, or SEAR_BROWSER"),
    official.needs_templates,
]
WAN, LTX = "video_wan2_2_14B_t2v", "video_ltx2_t2v_distilled"
HIGH, HIGH_GGUF = "wan2.2_t2v_high_noise_14B_fp8_scaled.safetensors", "Wan2.2-T2V-A14B-HighNoise-Q4_K_M.gguf"


@pytest.fixture(scope="module")
def session(module_folder):
    server = official.server(module_folder("comfyui"), "other_pack", "small_models")
    names = {
        "diffusion_models": [HIGH, HIGH_GGUF, "a.safetensors", "b.safetensors", "a-Q8_0.gguf", "old.ckpt"],
        "text_encoders": ["t5.safetensors", "t5-Q8_0.gguf"],
        "checkpoints": ["ltx-2-19b-distilled.safetensors", "sd.safetensors"],
        "vae": ["ae.safetensors"],
        "loras": ["style.safetensors"],
    }
    official.touch(*(server.base / "models" / folder / name for folder in names for name in names[folder]))
    with server, browser.browse(server, viewport={"width": 1400, "height": 900}) as ui:
        server.run({"shrink": node("ShrinkModels", with_t5=True)})
        yield Editor(ui)


@pytest.fixture
def editor(session):
    session.ui.start_afresh()
    yield session
    complaints, session.ui.complaints = session.ui.complaints, []
    assert not complaints


@pytest.fixture(params=["classic", pytest.param("vue", marks=pytest.mark.slow)])
def each_renderer(request, session):
    session.ui.set("Comfy.VueNodes.Enabled", request.param == "vue")
    yield
    session.ui.set("Comfy.VueNodes.Enabled", False)


def types(prompt):
    return sorted(each["class_type"] for each in prompt.values())


def only(prompt, kind):
    (found,) = (each for each in prompt.values() if each["class_type"] == kind)
    return found


def overlaps(workflow):
    for graph in official.graphs(workflow):
        shown = [each for each in graph["nodes"] if not each["flags"].get("collapsed")]
        boxes = {each["id"]: np.add(each["pos"], [[0, -30], each["size"]]) for each in shown}
        for (one, (start, end)), (other, (other_start, other_end)) in itertools.combinations(boxes.items(), 2):
            if (end > other_start + 1).all() and (other_end > start + 1).all():
                yield frozenset((one, other))


def marks(workflow):
    """What a user has given each node."""
    kept = ("title", "color", "bgcolor", "mode", "flags")
    return {
        each["id"]: ([each.get(field) for field in kept], each["properties"].get("models"))
        for each in official.nodes_of(workflow)
    }


def check_official(editor, name):
    """Gives whether the workflow was changed, and whether ComfyUI accepts it."""
    ui, server = editor.ui, editor.ui.server
    editor.open(official.read(name))
    before, saved, promoted = ui.prompt(), ui.saved_form(), editor.promoted()
    official.touch(*official.files_of(server, before))
    faults = server.request("/validate", before)
    changed = editor.convert()
    after, converted = ui.prompt(), ui.saved_form()

    assert sorted(fault[:2] for fault in server.request("/validate", after)) == sorted(fault[:2] for fault in faults)
    assert not [each["type"] for each in official.nodes_of(converted) if each["type"] in SWAPS]
    assert marks(saved).items() <= marks(converted).items()
    assert set(overlaps(converted)) <= set(overlaps(saved))
    now = editor.promoted()
    assert {key: each["value"] for key, each in now.items()} == {key: each["value"] for key, each in promoted.items()}
    for key, each in promoted.items():
        assert {name for name in each["list"] if not name.endswith(".ckpt")} <= set(now[key]["list"]), key

    # The command, on the exported workflow, must give what the editor gave.
    by_command = official.without_fuse_nodes(api_form.apply(before, rules.plan(api_form.describe(before), {})))
    in_editor = official.without_fuse_nodes(after)
    assert by_command.keys() == in_editor.keys()
    for key, (kind, inputs) in by_command.items():
        defaults = editor.defaults(kind) if kind.startswith("Sear") else {}
        assert (kind, defaults | inputs) == in_editor[key]
    assert not editor.convert() and not rules.plan(api_form.describe(after), {}).changes
    return changed, not faults


@pytest.mark.parametrize("name", [LTX, "flux_schnell", "image_qwen_image_edit_2509"])
def test_an_official_workflow_converts_and_stays_valid(editor, name):
    assert check_official(editor, name) == (True, True)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_every_official_workflow_whose_nodes_comfyui_has(editor):
    outcomes, failures = {}, {}
    for name in official.runnable(editor.info):
        try:
            outcomes[name] = check_official(editor, name)
        except AssertionError as error:
            failures[name] = str(error)[:500]
        editor.ui.start_afresh()
    changed = [name for name, (changed, _) in outcomes.items() if changed]
    print(f"{len(outcomes)} workflows, {len(changed)} converted, {sum(outcomes[name][1] for name in changed)} valid")
    assert not failures and len(changed) > 150


TINY = {"width": 128, "height": 64, "length": 9, "frames_number": 9, "steps": 2, "switch": True}


def results(server, prompt):
    """The decoded frames, and the kernel report. The sizes are cut down, and switches for LoRAs turned on."""
    prompt = json.loads(json.dumps({key: each for key, each in prompt.items() if each["class_type"][:4] != "Save"}))
    for each in prompt.values():
        inputs = each["inputs"]
        inputs |= {name: value for name, value in TINY.items() if name in inputs}
        if each["class_type"] == "FluxKontextImageScale":  # to a megapixel, whatever it is given
            each |= node("ImageScaleBy", **inputs, upscale_method="area", scale_by=1)
        if each["class_type"] == "KSamplerAdvanced":  # one step for each of Wan 2.2's two models
            inputs |= {"end_at_step": 1} if inputs["add_noise"] == "enable" else {"start_at_step": 1}
    (decode,) = (key for key, each in prompt.items() if each["class_type"] in ("VAEDecode", "VAEDecodeTiled"))
    prompt |= {"frames": node("SaveTensor", value=[decode, 0]), "report": node("SearKernelReport", after=[decode, 0])}
    outputs = server.run(prompt)
    frames = safetensors.torch.load_file(outputs["frames"]["path"][0])["value"]
    return frames, json.loads(outputs["report"]["text"][0])


@pytest.mark.parametrize(
    "name, fused",
    [
        (WAN, {"WanModel", "Wan 2.1"}),
        slow("flux_schnell", {"Flux", "SD/Flux"}),
        slow("flux_dev_full_text_to_image", {"Flux", "SD/Flux"}),
        slow("image_qwen_image_edit_2511", {"QwenImageTransformer2DModel", "Wan 2.1"}),
        slow(LTX, {"LTXAVModel", "LTX"}),
    ],
)
def test_on_miniature_models_the_converted_workflow_gives_the_same_frames(editor, name, fused):
    ui, server = editor.ui, editor.ui.server
    editor.open(official.read(name))
    before = ui.prompt()
    for path in set(official.files_of(server, before)):
        official.touch(path)
        if path.name in official_models.WRITERS:
            official_models.WRITERS[path.name](path)
        else:
            Image.effect_mandelbrot((96, 64), (-2, -1, 1, 1), len(path.name)).convert("RGB").save(path)
    expected, earlier = results(server, before)
    editor.convert()
    frames, report = results(server, ui.prompt())
    assert expected.std() > 0.02 and error(frames, expected) < 1e-4
    last = max((block["instance"] for block in earlier["blocks"]), default=-1)
    report["blocks"] = [block for block in report["blocks"] if block["instance"] > last]
    assert fusion_states(report) == {"fused"} and {block["model"] for block in report["blocks"]} == fused


def test_the_menu_shows_the_plan_and_one_undo_takes_it_back(editor, each_renderer):
    ui, page = editor.ui, editor.ui.page
    editor.open(official.read(WAN))
    before = ui.prompt()
    editor.from_the_menu()
    expect(editor.dialog.locator("section").first.get_by_role("listitem")).to_have_count(4)
    expect(editor.dialog).to_contain_text("becomes Sear Load Diffusion Model")
    page.keyboard.press("Escape")
    expect(editor.dialog).to_have_count(0)
    assert ui.prompt() == before

    editor.ask()
    editor.dialog.get_by_role("combobox").select_option(HIGH_GGUF)
    editor.confirm()
    after = ui.prompt()
    files = sorted(each["inputs"]["unet_name"] for each in after.values() if "unet_name" in each["inputs"])
    assert files == [HIGH_GGUF, "wan2.2_t2v_low_noise_14B_fp8_scaled.safetensors"]
    (widget,) = (each for each in editor.promoted().values() if each["value"] == HIGH_GGUF)
    assert {HIGH, HIGH_GGUF} <= set(widget["list"])
    assert page.evaluate("app.extensionManager.workflow.activeWorkflow.isModified")

    page.mouse.click(700, 850)  # a click records whatever has changed since
    for keys, expected in (("ControlOrMeta+z", before), ("ControlOrMeta+y", after)):
        editor.press_and_await_load(keys)
        assert ui.prompt() == expected
    editor.open(ui.saved_form())
    assert ui.prompt() == after


def test_a_widget_that_also_feeds_a_stock_loader_keeps_that_ones_list(editor):
    editor.open(official.read(LTX))
    editor.convert()
    lists = [each["list"] for each in editor.promoted().values() if each["value"] == "ltx-2-19b-distilled.safetensors"]
    assert len(lists) == 1 and "sd.safetensors" in lists[0] and "t5.safetensors" not in lists[0]
    assert any("t5-Q8_0.gguf" in each["list"] for each in editor.promoted().values())


def shifted(model):
    return node("ModelSamplingSD3", model=model, shift=3)


def unet(name):
    return node("UNETLoader", unet_name=name, weight_dtype="fp8_e5m2")


def test_copies_of_a_nested_subgraph_keep_their_own_files_and_convert_from_within(editor):
    ui = editor.ui
    ui.lay_out(flatten(node("PreviewAny", source=shifted(unet("a.safetensors"))))[0])
    editor.wrap("UNETLoader", "unet_name", depth=2, copies=["b.safetensors"])
    ui.page.evaluate("app.canvas.openSubgraph(app.rootGraph.nodes.find((node) => node.subgraph).subgraph)")
    editor.ask()
    editor.dialog.get_by_role("combobox").select_option("a-Q8_0.gguf")
    editor.confirm()
    loaders = [each["inputs"] for each in ui.prompt().values() if each["class_type"] == "SearLoadDiffusionModel"]
    assert sorted((each["unet_name"], each["weight_dtype"]) for each in loaders) == [
        ("a-Q8_0.gguf", "fp8_e5m2"),
        ("b.safetensors", "fp8_e5m2"),
    ]
    assert ui.page.evaluate("app.canvas.graph !== app.rootGraph && !!app.rootGraph.subgraphs.get(app.canvas.graph.id)")


def test_a_loader_stays_if_any_copy_has_a_file_that_sear_refuses(editor):
    ui = editor.ui
    ui.lay_out(flatten(node("PreviewAny", source=shifted(unet("a.safetensors"))))[0])
    editor.wrap("UNETLoader", "unet_name", depth=1, copies=["old.ckpt"])
    editor.ask()
    expect(editor.dialog).to_contain_text("stays, since 'old.ckpt' is not a GGUF or safetensors file")
    editor.confirm()
    assert types(ui.prompt()).count("UNETLoader") == types(ui.prompt()).count("SearFuseModel") == 2
    assert ui.server.request("/validate", ui.prompt()) == [] and not editor.convert()


def test_other_packs_and_comfyui_gguf(editor):
    ui, lora = editor.ui, {"lora_name": "style.safetensors", "strength_model": 1}
    advanced = {"unet_name": "a-Q8_0.gguf", "dequant_dtype": "float32"}
    sources = [
        node("TheirLora", model=node("TheirLoader", file="a.safetensors"), **lora),
        node("TheirWrapper", file="a.safetensors"),
        node("UnetLoaderGGUFAdvanced", **advanced),
        node("CLIPLoaderGGUF", clip_name="t5-Q8_0.gguf", type="wan"),
        node("SearFuseModel", model=shifted(node("CheckpointLoaderSimple", ckpt_name="sd.safetensors"))),
    ]
    ui.lay_out(flatten(*(node("PreviewAny", source=source) for source in sources))[0])
    ui.on_node("TheirLoader", f"void (node.title = {json.dumps(browser.MARKUP)})")
    editor.ask()
    expect(editor.dialog.locator("strong").first).to_have_text(browser.MARKUP)
    expect(editor.dialog).to_contain_text("which has no dequant_dtype")
    editor.confirm()
    prompt = ui.prompt()
    fuse = prompt[only(prompt, "TheirLora")["inputs"]["model"][0]]
    assert fuse["class_type"] == "SearFuseModel" and types(prompt).count("SearFuseModel") == 2
    assert prompt[fuse["inputs"]["model"][0]]["_meta"]["title"] == browser.MARKUP
    assert only(prompt, "SearLoadDiffusionModel")["inputs"]["unet_name"] == "a-Q8_0.gguf"
    encoder = only(prompt, "SearLoadTextEncoder")["inputs"]
    assert (encoder["clip_name1"], encoder["type"]) == ("t5-Q8_0.gguf", "wan")
    assert ui.server.request("/validate", prompt) == []


def test_primitives_reroutes_muted_loaders_and_app_mode(editor):
    ui = editor.ui
    clip = node("CLIPLoader", clip_name="t5.safetensors", type="wan", device="cpu")
    model = shifted(node("CheckpointLoaderSimple", ckpt_name="sd.safetensors"))
    ui.lay_out(flatten(node("PreviewAny", source=clip), node("PreviewAny", source=model))[0])
    ui.page.evaluate(
        """() => {
          const graph = app.rootGraph, of = (type) => graph.nodes.find((node) => node.type === type);
          const [clip, primitive] = [of("CLIPLoader"), graph.add(LiteGraph.createNode("PrimitiveNode"))];
          primitive.connect(0, clip, "device");
          graph.extra.linearData = { inputs: [[`${graph.id}:${clip.id}:clip_name`, "clip_name"]], outputs: [] };
          graph.createReroute([0, 0], graph.getLink(of("ModelSamplingSD3").inputs[0].link));
          of("CheckpointLoaderSimple").mode = LiteGraph.NEVER;
        }"""
    )
    editor.convert()
    assert ui.on_node(
        "PrimitiveNode", "node.graph.getLink(node.outputs[0].links[0]).resolve(node.graph).input.name"
    ) == ("device")
    assert only(ui.prompt(), "SearLoadTextEncoder")["inputs"]["device"] == "cpu"
    ((place, name),) = ui.saved_form()["extra"]["linearData"]["inputs"]
    assert name == "clip_name1" and place == ui.on_node("SearLoadTextEncoder", "node.widgets[0].widgetId")
    assert ui.on_node("SearFuseModel", "[node.mode, node.graph.getLink(node.outputs[0].links[0]).parentId]") == [4, 1]
    ui.on_node("CheckpointLoaderSimple", "void (node.mode = LiteGraph.ALWAYS)")
    assert ui.server.request("/validate", ui.prompt()) == []


def test_a_plan_is_not_applied_to_a_workflow_that_has_changed_or_without_a_server(editor):
    ui = editor.ui
    ui.lay_out(flatten(node("PreviewAny", source=unet("a.safetensors")))[0])
    editor.ask()
    ui.on_node("UNETLoader", "void (node.widgets[0].value = 'old.ckpt')")
    editor.confirm()
    expect(ui.page.get_by_text("The workflow changed after the plan was made")).to_be_visible()
    ui.page.route("**/sear/convert", lambda route: route.fulfill(status=404), times=1)
    ui.command("Sear.Convert")
    expect(ui.page.get_by_text("Nothing was converted. The server answered 404")).to_be_visible()
    assert types(ui.prompt()) == ["PreviewAny", "UNETLoader"]
    ui.complaints = [each for each in ui.complaints if "404" not in each]


@pytest.mark.parametrize(
    "words, title",
    [("Unet Loader (GGUF)", "Sear Load Diffusion Model"), ("DualCLIPLoaderGGUF", "Sear Load Text Encoder")],
)
def test_searching_for_an_old_name_finds_sears_node(editor, words, title):
    editor.ui.add_by_search(words, title, 600, 400)
    assert types(editor.ui.prompt()) == [title.replace(" ", "")]


def test_a_missing_file_is_one_error_on_its_input_until_it_is_corrected(editor):
    ui = editor.ui
    clip = node("SearLoadTextEncoder", clip_name1="t5.safetensors", type="flux", clip_name2="gone.gguf")
    ui.lay_out(flatten(node("PreviewAny", source=clip))[0], SearLoadTextEncoder=[300, 0])
    marked = "node.inputs.filter((input) => input.hasErrors).map((input) => input.name)"
    ui.queue()
    ui.page.wait_for_function("!!app.extensionManager.lastNodeErrors")
    (entry,) = ui.page.evaluate("app.extensionManager.lastNodeErrors").values()
    assert [fault["extra_info"]["input_name"] for fault in entry["errors"]] == ["clip_name2"]
    ui.settle()
    assert ui.on_node("SearLoadTextEncoder", marked) == ["clip_name2"]
    ui.page.mouse.click(
        *ui.on_node("SearLoadTextEncoder", "onScreen([node.pos[0] + 100, node.pos[1] + node.widgets[2].y + 10])")
    )
    ui.page.get_by_role("menuitem", name="t5-Q8_0.gguf").click()
    ui.page.wait_for_function("!app.extensionManager.lastNodeErrors")
    ui.settle()
    assert ui.on_node("SearLoadTextEncoder", marked) == []
    ui.complaints = [each for each in ui.complaints if "gone.gguf" not in each]
