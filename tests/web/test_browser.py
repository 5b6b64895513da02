"""The web extension in a real ComfyUI, under both node renderers. One file, so that one server and page serve all."""

import json
import re
import uuid

import pytest

pytest.importorskip("playwright", reason="needs the playwright package")
pytest.importorskip("comfyui_frontend_package", reason="needs ComfyUI's front end")

from playwright.sync_api import expect

from comfy_sear.bench import models, weights
from support import GPU, ROOT
from support.browser import BROWSER, DENSE_MODEL, MARKUP, MODEL
from support.diffusion import FAMILIES
from support.generation import text_node
from support.workflows import flatten, node, sampler

pytestmark = pytest.mark.skipif(not BROWSER, reason="needs chromium on PATH, or SEAR_BROWSER")

REPORT, INSPECT = "SearKernelReport", "SearInspectModel"
TEMPLATES = sorted(path.stem for path in (ROOT / "example_workflows").glob("*.json"))


def tuned_picture():
    """Without a GPU the model is dense: Triton's interpreter would take minutes over packed layers."""
    model = node("SearLoadDiffusionModel", unet_name=MODEL if GPU else DENSE_MODEL, backend="triton")
    latent = node("EmptySD3LatentImage", width=16, height=16, batch_size=1)
    return flatten(node(REPORT, after=sampler(model, models.MINIATURE_TEXT_WIDTH, latent, tokens=1, steps=1)))[0]


def result(entry, field):
    """The text of the output whose JSON has that field."""
    return next(out["text"][0] for out in entry["outputs"].values() if f'"{field}":' in out["text"][0])


def by_type(workflow, field):
    return {each["type"]: each[field] for each in workflow["nodes"]}


def cells(rows):
    return rows.evaluate_all("rows => rows.map((row) => [...row.cells].map((cell) => cell.textContent))")


def assert_hangs_under(ui, kind, box=None):
    ui.settle()
    (right, bottom), box = ui.corner(kind), box or ui.page.locator(".sear-tag").bounding_box()
    assert 0 <= box["y"] - bottom < 20 and box["x"] < right <= box["x"] + box["width"] + 2


def set_widget(ui, kind, name, value):
    ui.on_node(
        kind, f"void (node.widgets.find(({{ name }}) => name === {json.dumps(name)}).value = {json.dumps(value)})"
    )


def into_subgraph(ui, kind, title):
    ui.on_node(kind, f"void (app.rootGraph.convertToSubgraph(new Set([node])).node.title = '{title}')")


def open_sidebar(ui):
    ui.page.get_by_role("button", name="Sear: back ends").click()
    return ui.page.locator(".sear-sidebar")


def forget(ui):
    ui.page.get_by_role("button", name="Forget saved choices").click()
    ui.page.get_by_role("dialog").get_by_role("button", name="Confirm").click()
    return ui.page.locator(".sear-sidebar").get_by_role("status")


def test_nodes_are_found_by_alias_wired_run_saved_and_reopened(ui, renderer):
    page = ui.page
    ui.add_by_search("gguf info", "Sear Inspect Model", 250, 200)
    ui.add_by_search("diagnostics", "Sear Kernel Report", 750, 260)
    expect(page.locator(".sear-empty:visible")).to_have_count(2)
    assert page.locator(".lg-node .sear-panel").count() == (2 if renderer == "vue" else 0)
    ui.drag(ui.on_node(INSPECT, "onScreen(node.getOutputPos(0))"), ui.on_node(REPORT, "onScreen(node.getInputPos(0))"))
    expected = [{"file_name": f"diffusion_models/{MODEL}"}, {"after": ["1", 0]}]
    assert [each["inputs"] for each in ui.prompt().values()] == expected
    ui.server.request("/sear/cache/clear", {})
    sizes = by_type(ui.saved_form(), "size")

    text = result(ui.finish(), "types")
    inspection, panel = json.loads(text), page.locator(".sear-panel").filter(has=page.locator(".sear-types"))
    expect(panel.locator("header strong")).to_have_text(MODEL)
    expect(panel.locator("dd").filter(has_text=MARKUP)).to_have_text(MARKUP)
    expect(panel).to_contain_text("Sear Load Diffusion Model (unet_name, from models/diffusion_models)")
    expect(panel).to_contain_text(f"{inspection['vram']['weights'] / 2**30:.2f} GiB for the weights")
    rows, types = cells(panel.locator("tbody tr")), inspection["types"]
    assert [row[:2] for row in rows] == [[each["type"], str(each["tensors"])] for each in types]
    assert rows[0][3] == f"{types[0]['bytes'] / 1e6:.1f} MB" and page.locator(".sear img").count() == 0
    assert page.evaluate("navigator.clipboard") is None and ui.copied_by(panel) == text
    expect(page.get_by_text("Nothing was measured")).to_be_visible()
    page.get_by_role("button", name="History").click()
    expect(page.get_by_text("No Sear op has run since the saved choices were forgotten")).to_be_visible()

    page.evaluate("void app.extensionManager.command.execute('Comfy.SaveWorkflow')")
    page.get_by_role("dialog").get_by_role("textbox").fill(renderer)
    with page.expect_response(lambda response: f"{renderer}.json" in response.url and response.ok):
        page.keyboard.press("Enter")
    saved = json.loads((ui.server.base / f"user/default/workflows/{renderer}.json").read_text(encoding="utf-8"))
    assert by_type(saved, "widgets_values") == {INSPECT: [f"diffusion_models/{MODEL}"], REPORT: []}
    assert by_type(saved, "size") == sizes
    ui.start_afresh()
    page.get_by_role("button", name="Workflows (w)").click()
    page.get_by_role("treeitem", name=renderer).click()
    expect(page.locator(".sear-empty:visible")).to_have_count(2)
    assert [each["inputs"] for each in ui.prompt().values()] == expected
    assert by_type(ui.saved_form(), "size") == sizes


def test_a_fault_is_shown_and_outlasts_an_undo_and_the_node_has_help(ui):
    page = ui.page
    ui.lay_out(flatten(node(INSPECT, file_name="diffusion_models/cut.gguf"))[0], SearInspectModel=[0, 0])
    fault = json.loads(result(ui.finish(), "fault"))["fault"]
    notice = page.locator(".sear-panel [data-tone=error]")
    expect(notice).to_contain_text(fault["cause"])
    expect(notice).to_contain_text(fault["remedy"], ignore_case=True)

    title = ui.on_node(INSPECT, "onScreen([node.pos[0] + 250, node.pos[1] - 15])")
    ui.drag(title, [title[0] + 100, title[1]])
    page.wait_for_function("app.extensionManager.workflow.activeWorkflow.changeTracker.undoQueue.length > 1")
    before = notice.element_handle()
    ui.command("Comfy.Undo")
    page.wait_for_function("old => !old.isConnected", arg=before)
    expect(notice).to_be_visible()

    page.mouse.click(*title)
    page.get_by_test_id("info-button").click()
    help_page = (ROOT / f"web/docs/{INSPECT}.md").read_text(encoding="utf-8")
    expect(page.get_by_role("heading", name=re.findall(r"^#+ (.*)", help_page, re.M)[-1])).to_be_visible()
    page.get_by_role("button", name="Toggle properties panel").click()


def test_a_model_that_is_not_fused_says_so_on_its_node_and_saves_the_same_settings(ui, renderer):
    name = f"{uuid.uuid4().hex}.gguf"
    path = weights.write_gguf(ui.server.folder("diffusion_models") / name, FAMILIES["SD3"].shapes, "Q8_0")
    ui.command("Comfy.RefreshNodeDefinitions")
    model = node("SearFuseModel", model=node("SearLoadDiffusionModel", unet_name=name))
    ui.lay_out(flatten(node(REPORT, after=model))[0], SearFuseModel=[0, 0], SearKernelReport=[500, 0])
    before = ui.on_node("SearFuseModel", "node.serialize().widgets_values")
    ui.finish()
    path.unlink()
    expect(ui.page.locator(".sear-caption:visible").filter(has_text="Fuse Model")).to_contain_text(
        "OpenAISignatureMMDITWrapper has no block"
    )
    ui.page.locator(".sear-panel").get_by_text("1 part not fused").last.click()
    expect(
        ui.page.get_by_text(f"OpenAISignatureMMDITWrapper ({name}): passed through. Has no block").last
    ).to_be_visible()
    assert ui.on_node("SearFuseModel", "node.serialize().widgets_values") == before


def test_tuning_shows_is_cancelled_and_ends_in_the_report_and_the_sidebar(ui):
    page = ui.page
    ui.server.request("/sear/cache/clear", {})
    ui.lay_out(tuned_picture(), KSampler=[0, 0], SearKernelReport=[400, 60])
    form = ui.on_node("KSampler", "node.serialize()")

    # Cancel is pressed from within the page, since tuning would not wait for a round trip.
    def run_and_cancel():
        page.evaluate(
            """() => (window.glimpse = new Promise(function look(done) {
              const box = document.querySelector(".sear-tuning");
              const cancel = document.querySelector("[aria-label='Cancel current run']:enabled");
              if (!box?.checkVisibility() || !cancel) return void requestAnimationFrame(() => look(done));
              const sampler = app.rootGraph.nodes.find((node) => node.type === "KSampler");
              done({ box: box.getBoundingClientRect().toJSON(), text: box.innerText, size: [...sampler.size] });
              cancel.click();
            }), null)"""
        )
        ui.queue()

    assert ui.finish(run_and_cancel)["status"]["messages"][-1][0] == "execution_interrupted"
    glimpse, at_cancel = page.evaluate("glimpse"), len(ui.server.request("/sear/status")["choices"]["saved"])
    assert "Tuning kernels" in glimpse["text"] and glimpse["size"] == form["size"]
    assert_hangs_under(ui, "KSampler", glimpse["box"])
    expect(page.locator(".sear-tag")).to_have_count(0)

    page.evaluate(
        """() => {
          const steps = (window.steps = []);
          app.api.addEventListener("sear.tuning", ({ detail }) => {
            const box = document.querySelector(".sear-tuning:not([hidden])");
            steps.push([detail.step, [detail.key, detail.step].every((text) => box?.textContent.includes(text))]);
          });
        }"""
    )
    text = result(ui.finish(), "ops")
    steps = page.evaluate("steps")
    assert all(shown for _, shown in steps) and [step for step, _ in steps].count("done") > 1
    expect(page.locator(".sear-tag")).to_have_count(0)
    assert ui.on_node("KSampler", "node.serialize().size") == form["size"]

    report, panel = json.loads(text), page.locator(".sear-panel")
    expect(panel.locator(".sear-nodes")).to_contain_text("with kernel tuning")
    expect(panel.get_by_text("It is not the gain over stock ComfyUI")).to_be_visible()
    expect(panel.locator(".sear-op")).to_have_count(len(report["prompt"]["models"][0]["ops"]))
    panel.get_by_role("button", name="History").click()
    expect(panel.locator(".sear-op")).to_have_count(len(report["ops"]))
    for op, (name, key, kernel, error, gain) in zip(report["ops"], cells(panel.locator(".sear-op")), strict=True):
        chosen = next(each for each in op["candidates"] if each["status"] == "chosen")
        assert [name, key, kernel] == [op["op"], op["key"], op["chosen"]]
        assert chosen["error"] is None or float(error) == pytest.approx(chosen["error"], rel=0.05)
        if chosen["us"] is None:
            assert gain == "not timed"
        else:
            assert float(gain[:-1]) == pytest.approx(op["candidates"][0]["us"] / chosen["us"], rel=0.05)
    index, op = next((i, op) for i, op in enumerate(report["ops"]) if op["source"] == "timed")
    panel.locator(".sear-op").nth(index).get_by_text(op["key"]).click()
    rows = cells(panel.locator(".sear-candidates > tbody > tr"))
    assert [(row[0], row[1], row[4]) for row in rows] == [
        (c["name"], c["status"], c["reason"]) for c in op["candidates"]
    ]
    for key, opened in (("Enter", 0), ("Space", 1)):
        panel.locator(".sear-opener").nth(index).press(key)
        expect(panel.get_by_role("button", expanded=True)).to_have_count(opened)
        expect(panel.locator(".sear-candidates")).to_have_count(opened)
    assert ui.copied_by(panel) == text

    sidebar, status = open_sidebar(ui), ui.server.request("/sear/status")
    saved = status["choices"]["saved"]
    assert at_cancel < len(saved)
    expect(sidebar.get_by_role("listitem")).to_contain_text([choice["key"] for choice in saved])
    for backend, notice in zip(status["backends"].values(), sidebar.locator(".sear-notice").all()[1:], strict=True):
        told = notice.text_content().lower()
        assert all((backend[field] or "").lower() in told for field in ("version", "reason", "remedy"))
        assert ("not available" in told) != backend["available"]
    assert json.loads(ui.copied_by(sidebar)) == status
    expect(forget(ui)).to_have_text(f"Forgot {len(saved)} saved choices.")
    expect(sidebar.get_by_role("listitem")).to_have_count(0)
    expect(panel).to_contain_text("The saved choices were forgotten after this ran")
    assert ui.server.request("/sear/status")["choices"]["saved"] == []

    page.route("**/sear/status", lambda route: route.abort(), times=1)
    sidebar.get_by_role("button", name="Refresh").click()
    expect(sidebar).to_contain_text("ComfyUI does not answer")
    assert "/sear/status" in ui.complaints.pop()
    ui.server.run(flatten(node(INSPECT, file_name="diffusion_models/cut.gguf"))[0])  # from another client
    expect(sidebar.locator(".sear-notice").first).to_contain_text(status["verdict"]["title"])
    expect(sidebar).not_to_contain_text("Forgot ")


def test_a_long_report_scrolls_filters_and_resizes_and_markup_in_it_stays_text(ui):
    page, panel = ui.page, ui.page.locator(".sear-panel")
    report = ui.server.request("/sear/report")
    candidate = {"name": MARKUP, "status": "chosen", "reason": MARKUP, "error": 1e-3, "us": 5.0}
    broken = {"name": "triton", "status": "raised", "reason": MARKUP, "error": None, "us": None}
    op = {"op": MARKUP, "precision": "fast", "backend": "auto", "chosen": MARKUP, "source": "timed", "calls": 1}
    report["ops"] = [{**op, "key": f"shape {n}.", "candidates": [candidate, broken]} for n in range(300)]
    block = {"model": MARKUP, "status": "passed through", "reason": "has a patch"}
    report["blocks"] = [{**block, "block": name} for name in "abc"] + [{**block, "block": "d", "status": "fused"}]
    report["blocks"].append({**block, "block": "a", "instance": 2, "file": f"{MARKUP}.gguf"})
    report["backends"]["triton"].update(available=False, reason=f"needs {MARKUP}", remedy=f"Install {MARKUP}")
    ui.lay_out(flatten(node(REPORT))[0], SearKernelReport=[0, 0])
    page.evaluate("text => (app.nodeOutputs = { 1: { text: [text] } })", json.dumps(report))
    panel.get_by_role("button", name="History").click()
    expect(panel.locator(".sear-op")).to_have_count(300)
    assert ui.on_node(REPORT, "[...node.size]") == [720, 380]

    panel.locator(".sear-op").first.hover()
    page.mouse.wheel(0, 400)
    page.wait_for_function("document.querySelector('.sear-panel .sear-scroll').scrollTop > 0")
    assert page.evaluate("app.canvas.ds.scale") == 0.7

    panel.get_by_role("searchbox").fill("SHAPE 299")
    panel.locator(".sear-op:visible").click()
    for summary in panel.locator("summary").all():
        summary.click()
    expect(panel.locator(".sear-op:visible .sear-flag")).to_have_count(1)
    expect(panel.get_by_text(f"Install {MARKUP}")).to_be_visible()
    expect(panel.get_by_text(f"{MARKUP}, a and 2 more: passed through. Has a patch.")).to_be_visible()
    expect(panel.get_by_text(f"{MARKUP} ({MARKUP}.gguf), a: passed through.")).to_be_visible()
    assert page.locator(".sear img").count() == 0

    before, (x, y) = panel.bounding_box(), ui.corner(REPORT)
    ui.drag([x - 3, y - 3], [x + 97, y - 63])
    ui.settle()
    after = panel.bounding_box()
    assert [after[side] - before[side] for side in ("width", "height")] == pytest.approx([100, -60], abs=12)
    panel.locator("header strong").hover()
    page.mouse.wheel(0, -200)
    page.wait_for_function("app.canvas.ds.scale > 0.7")

    # A file opened again gives new nodes the ids of the old ones.
    for _ in range(2):
        old = panel.element_handle()
        page.evaluate("graph => app.loadApiJson(graph, 'reopened')", flatten(node(REPORT))[0])
        page.wait_for_function("old => !old.isConnected", arg=old)
        expect(panel).to_contain_text("Connect")


def test_text_streams_on_its_node_through_subgraphs_and_tab_switches(ui):
    page, tag = ui.page, ui.page.locator(".sear-tag")
    held = node("Hold", value=text_node(node("SearLoadLanguageModel", model_name="writer.gguf"), "a pan", 12))
    graph, _ = flatten(node("PreviewAny", source=held), node(REPORT, after=held))
    graph["1"]["inputs"]["prompt"] += page.evaluate("app.rootGraph.id")  # so that ComfyUI has nothing cached
    ui.lay_out(graph, TextGenerate=[0, 0], SearKernelReport=[480, 60])
    into_subgraph(ui, "TextGenerate", "Writer")
    ui.queue()
    page.wait_for_function("app.rootGraph.getNodeById(app.runningNodeId)?.type === 'Hold'", polling=100)
    expect(tag).to_be_visible()
    streamed = tag.locator(".sear-text").text_content()
    assert MARKUP in streamed and page.locator(".sear img").count() == 0
    assert_hangs_under(ui, "Writer")
    ui.on_node("Writer", "app.canvas.openSubgraph(node.subgraph, node)")
    page.wait_for_function("app.canvas.graph !== app.rootGraph")
    page.evaluate("app.canvas.ds.scale = 0.7; app.canvas.ds.offset = [130, 240]; app.canvas.setDirty(true, true)")
    assert_hangs_under(ui, "TextGenerate")
    ui.command("Comfy.Graph.ExitSubgraph")

    expect(open_sidebar(ui)).to_be_visible()
    page.evaluate(
        """() => {
          const tabs = app.extensionManager.sidebarTab;
          tabs.registerSidebarTab({ id: "other", title: "Other", type: "custom", render() {} });
          tabs.activeSidebarTabId = "other";
        }"""
    )
    expect(page.locator(".sear-sidebar")).to_have_count(0)
    page.evaluate("app.extensionManager.sidebarTab.unregisterSidebarTab('other')")

    # The other tab has a node under every id of the first.
    ui.command("Comfy.NewBlankWorkflow")
    ui.lay_out({str(n): node(REPORT) for n in range(6)})
    expect(tag).to_be_hidden()
    ui.command("Workspace.PreviousOpenedWorkflow")
    expect(tag).to_be_visible()
    ui.command("Workspace.NextOpenedWorkflow")
    expect(tag).to_be_hidden()
    entry = ui.finish(ui.server.release)
    assert [streamed] in [output["text"] for output in entry["outputs"].values()]
    expect(tag).to_have_count(0)
    ui.settle()
    assert page.evaluate("app.rootGraph.nodes.every((node) => !node.widgets[0].element.querySelector('table'))")
    ui.command("Workspace.PreviousOpenedWorkflow")
    (writer,) = json.loads(result(entry, "ops"))["prompt"]["models"]
    expect(page.locator(".sear-op")).to_have_count(len(writer["ops"]))
    expect(page.locator(".sear-caption:visible")).to_contain_text(writer["line"])


def test_lines_and_the_report_follow_a_fuse_node_that_is_on_cached_switched_off_and_bypassed(ui):
    page, panel, lines = ui.page, ui.page.locator(".sear-panel"), ui.page.locator(".sear-caption:visible")
    model = node("SearFuseModel", model=node("UNETLoader", unet_name=DENSE_MODEL))
    latent = sampler(model, models.MINIATURE_TEXT_WIDTH, node("EmptySD3LatentImage", width=32, height=32), tokens=1)
    latent["inputs"] |= {"seed": uuid.uuid4().int % 2**32, "control_after_generate": "fixed"}
    picture = node("VAEDecode", samples=latent, vae=node("MiniatureVAE", family="sd", known=True))
    ui.lay_out(flatten(node(REPORT, after=picture))[0], SearFuseModel=[0, 0], SearKernelReport=[400, 60])
    ui.on_node("SearFuseModel", f"void (node.title = '{MARKUP}')")
    saved = "({ ...node.serialize(), order: null })"  # ComfyUI sorts the nodes as it queues them
    form = ui.on_node("SearFuseModel", saved)

    def run():
        prompt = json.loads(result(ui.finish(), "ops"))["prompt"]
        return *prompt["nodes"], prompt["models"]

    sampling, decoding, (fused,) = run()
    expect(lines.locator("span")).to_have_text(fused["line"])
    assert_hangs_under(ui, "SearFuseModel", lines.bounding_box())
    expect(panel.locator(".sear-model .sear-notice")).to_contain_text(
        [f"{MARKUP} #{fused['node']}{DENSE_MODEL}{fused['line']}"]
    )
    shown = [figure.split() for figure in panel.locator(".sear-figures strong").all_text_contents()[:2]]
    seconds = [float(number) / {"s": 1, "ms": 1e3, "µs": 1e6}[unit] for number, unit in shown]
    assert seconds == pytest.approx([sampling["seconds_per_step"], decoding["seconds"]], rel=0.01)
    assert ui.on_node("SearFuseModel", saved) == form and page.locator(".sear img").count() == 0

    panel.get_by_role("searchbox").fill("rms_rope")
    run()
    expect(panel.locator(".sear-figures")).to_contain_text("a step (cached)")
    expect(panel.get_by_role("searchbox")).to_have_value("rms_rope")
    expect(panel.locator(".sear-op:visible")).to_have_count(sum(op["op"] == "rms_rope" for op in fused["ops"]))
    expect(lines.locator("span")).to_have_text(fused["line"])

    for switch in ("rope", "elementwise"):
        set_widget(ui, "SearFuseModel", switch, False)
    expect(lines).to_have_count(0)
    run()
    for place in (lines, panel):
        expect(place).to_contain_text("0 of 2 blocks fused, rope and elementwise switched off")

    ui.on_node("SearFuseModel", "void (node.mode = 4)")
    expect(lines).to_have_count(0)
    assert run()[-1] == []
    expect(panel).to_contain_text("No Sear loader or Fuse node took part")
    expect(panel.locator(".sear-op")).to_have_count(0)
    panel.get_by_role("button", name="History").click()
    expect(panel.locator(".sear-op:visible").first).to_contain_text("rms_rope")


def test_an_error_and_then_a_line_show_at_a_loader_whose_file_a_subgraph_has_promoted(ui):
    page, error, line = ui.page, ui.page.locator(".sear-error"), ui.page.locator(".sear-caption:visible")
    graph, _ = flatten(node("PreviewAny", source=node("SearLoadDiffusionModel", unet_name="cut.gguf")))
    ui.lay_out(graph, SearLoadDiffusionModel=[0, 0])
    into_subgraph(ui, "SearLoadDiffusionModel", "Models")
    ui.on_node(
        "Models",
        """void ((inner) => node.subgraph.addInput("unet_name", "COMBO").connect(
          inner.inputs.find(({ name }) => name === "unet_name"), inner))(node.subgraph.nodes[0])""",
    )
    ui.finish()
    expect(error.locator("p")).to_have_text([re.compile("^'cut.gguf' is incomplete"), re.compile("^Download it again")])
    expect(error).to_be_visible()
    assert_hangs_under(ui, "Models")

    set_widget(ui, "Models", "unet_name", MODEL)
    expect(error).to_be_hidden()
    assert ui.finish()["status"]["completed"]
    expect(error).to_have_count(0)
    expect(line).to_have_text(
        re.compile("^Sear Load Diffusion Model: 2 of 2 blocks to fuse, .*not run yet$"), use_inner_text=True
    )
    ui.on_node("Models", "app.canvas.openSubgraph(node.subgraph, node)")
    expect(line).to_have_text(re.compile("^2 of 2 blocks to fuse"), use_inner_text=True)
    ui.command("Comfy.Graph.ExitSubgraph")
    ui.command("Comfy.NewBlankWorkflow")
    expect(line).to_have_count(0)
    ui.command("Workspace.PreviousOpenedWorkflow")
    expect(line).to_have_count(1)
    assert page.locator(".sear img").count() == 0


def test_cancel_keeps_the_text_until_it_is_hidden(ui):
    page, tag = ui.page, ui.page.locator(".sear-tag")
    prompt = page.evaluate("app.rootGraph.id")
    text = text_node(node("SearLoadLanguageModel", model_name="writer.gguf"), prompt, 12)
    ui.lay_out(flatten(node("PreviewAny", source=node("Hold", value=text)))[0], TextGenerate=[0, 0])
    ui.queue()
    page.wait_for_function("app.rootGraph.getNodeById(app.runningNodeId)?.type === 'Hold'", polling=100)
    streamed = tag.locator(".sear-text").text_content()

    sidebar = open_sidebar(ui)
    expect(forget(ui)).to_contain_text("A prompt is running")
    assert "409" in ui.complaints.pop()
    ui.finish(page.get_by_label("Cancel current run").click)
    expect(sidebar).not_to_contain_text("A prompt is running")
    ui.page.get_by_role("button", name="Sear: back ends").click()

    expect(tag).to_contain_text("Generated text (cancelled)")
    assert streamed and tag.locator(".sear-text").text_content() == streamed
    tag.get_by_role("button", name="Hide").click()
    expect(tag).to_have_count(0)


def test_the_sidebar_opens_with_the_verdict_and_offers_to_convert(ui):
    sidebar, verdict = open_sidebar(ui), ui.server.request("/sear/status")["verdict"]
    expect(sidebar.locator("section").first).to_contain_text(verdict["title"] + verdict["detail"])
    assert verdict["state"] == ("on" if GPU else "off")
    sidebar.get_by_role("button", name="Convert to Sear").click()
    dialog = ui.page.get_by_role("dialog", name="Convert to Sear")
    expect(dialog).to_contain_text("There is nothing to convert")
    dialog.get_by_role("button", name="Close").click()


def test_a_lora_is_called_one_once(ui):
    path = weights.write_lora(ui.server.folder("loras") / "style.safetensors", models.flux(miniature=True))
    ui.command("Comfy.RefreshNodeDefinitions")
    ui.lay_out(flatten(node(INSPECT, file_name=f"loras/{path.name}"))[0], SearInspectModel=[0, 0])
    ui.finish()
    path.unlink()
    expect(ui.page.locator(".sear-panel dd").first).to_have_text("LoRA")


def test_a_loader_that_was_saved_without_fuse_opens_with_it_on(ui):
    ui.lay_out(flatten(node("SearLoadDiffusionModel", unet_name=MODEL, fuse=False))[0], SearLoadDiffusionModel=[0, 0])
    saved = ui.saved_form()
    saved["nodes"][0] |= {"widgets_values": [MODEL, "fast", "triton"], "inputs": []}
    ui.page.evaluate("saved => app.loadGraphData(saved)", saved)
    (loader,) = ui.prompt().values()
    added = {"fuse": True, "weight_dtype": "default"}
    assert loader["inputs"] == {"unet_name": MODEL, "precision": "fast", "backend": "triton", **added}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_opens_as_its_api_form(ui, name):
    page = ui.page
    page.get_by_role("button", name="Templates").click()
    page.get_by_role("dialog").get_by_role("heading", name=name).click()
    page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename === name", arg=name)
    assert ui.prompt() == json.loads((ROOT / f"example_workflows/api/{name}.json").read_text(encoding="utf-8"))
    assert name == "make_gguf" or ui.on_node(REPORT, "node.widgets[0].element.textContent").startswith("Connect")
    assert not page.evaluate("app.canvas.low_quality"), "at this zoom the canvas draws no text"
    assert "searTemplate" not in ui.saved_form()["extra"]
