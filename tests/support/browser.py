"""ComfyUI's front end in Chromium, driven as a user drives it."""

import contextlib
import json
import os
import re
import shutil

from playwright.sync_api import expect, sync_playwright

from comfy_sear.headless.scratch_install import Server
from support import GPU, ROOT
from support.workflows import PROBE_NODES

BROWSER = os.environ.get("SEAR_BROWSER") or next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
FLAGS = ["--disable-gpu", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
PACK = "any näme-1.0"
MARKUP = "<img src=x onerror=alert(1)>"
# The front end logs errors of its own on every start. /x is what MARKUP would fetch.
OURS = re.compile(r"sear(?!ch)|/extensions/(?!core/)|/scripts/|/api/jobs/|/x$|Deprecated\]|Vue warn|TypeError", re.I)
TRANSLATED_HELP = "/en.md"  # asked for ahead of any pack's plain page
MODEL = "flux.gguf" if os.name == "nt" else f"{MARKUP}.gguf"  # Windows allows no such name
DENSE_MODEL = "flux.safetensors"
TIMEOUT_MS = 30_000
SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.VueNodes.Enabled": False,
    "Comfy.Graph.CanvasInfo": False,
    "LiteGraph.Canvas.MaximumFps": 15,  # drawing is in software
    "Comfy.Pointer.DoubleClickTime": 5000,  # a busy machine stretches the gap between presses
}
# What a page served over plain http from another machine lacks.
AS_ON_A_LAN = "delete Navigator.prototype.clipboard"


class BrowsedServer(Server):
    """Tunes kernels also without a GPU, in Triton's interpreter."""

    def __init__(self, base):
        nodes = [*PROBE_NODES, ROOT / "tests/support/hold_node.py"]
        super().__init__(base, [] if GPU else ["--cpu"], nodes, {"SEAR_CACHE_DIR": ""}, pack_name=PACK)

    def folder(self, name):
        (self.base / "models" / name).mkdir(parents=True, exist_ok=True)
        return self.base / "models" / name

    def release(self):
        (self.base / "release").touch()


@contextlib.contextmanager
def browse(server, **options):
    server.request("/settings", SETTINGS)
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=BROWSER, args=FLAGS) as browser:
        context = browser.new_context(
            **{"viewport": {"width": 1100, "height": 700}, "reduced_motion": "reduce", "locale": "en-US"} | options
        )
        context.set_default_timeout(TIMEOUT_MS)
        context.route(re.compile(f"^(?!{re.escape(server.url)}/)"), lambda route: route.abort())
        context.add_init_script(AS_ON_A_LAN)
        ui = UI(context.new_page(), server)
        ui.visit()
        yield ui


class UI:
    def __init__(self, page, server):
        self.page, self.server, self.complaints = page, server, []
        page.on("console", self._note_message)
        page.on("pageerror", lambda error: self.complaints.append(f"{error}\n{error.stack}"))
        page.on("dialog", self._note_dialog)

    def _note_message(self, message):
        text = f"{message.text} at {message.location['url']}"
        if message.type in ("error", "warning") and OURS.search(text) and not text.endswith(TRANSLATED_HELP):
            self.complaints.append(text)

    def _note_dialog(self, dialog):
        if dialog.type != "beforeunload":
            self.complaints.append(f"markup ran as code, and opened {dialog.type}({dialog.message})")
        dialog.accept()

    def visit(self):
        self.page.goto(self.server.url)
        self.page.wait_for_function("!!window.app?.extensionManager?.workflow.activeWorkflow", polling=250)
        expect(self.page.locator("#splash-loader")).to_have_count(0)

    def set(self, setting, value):
        self.page.evaluate("([id, value]) => app.extensionManager.setting.set(id, value)", [setting, value])

    def command(self, name):
        self.page.evaluate("name => app.extensionManager.command.execute(name)", name)

    def start_afresh(self):
        """One blank tab at the same zoom each time, and no prompt running."""
        self.server.request("/interrupt", {})
        self.page.evaluate(
            """async () => {
              const { command, workflow, sidebarTab } = app.extensionManager;
              sidebarTab.activeSidebarTabId = null;
              await command.execute("Comfy.NewBlankWorkflow");
              const others = workflow.openWorkflows.filter((each) => each.path !== workflow.activeWorkflow.path);
              for (const each of others) await workflow.closeWorkflow(each);
              Object.assign(app.canvas.ds, { scale: 0.7, offset: [130, 240] });
            }"""
        )

    def lay_out(self, graph, **places):
        """Builds an API workflow in the open tab. Nodes of the types in `places` are in view, and the rest are not."""
        self.page.evaluate(
            """([graph, places]) => {
              const made = {};
              for (const [id, { class_type, inputs }] of Object.entries(graph)) {
                const node = (made[id] = LiteGraph.createNode(class_type));
                node.pos = places[class_type] ?? [-2000, 0];
                app.rootGraph.add(node);
                for (const [name, value] of Object.entries(inputs)) {
                  if (Array.isArray(value)) made[value[0]].connect(value[1], node, name);
                  else node.widgets.find((widget) => widget.name === name).value = value;
                }
              }
              app.extensionManager.workflow.activeWorkflow.changeTracker.captureCanvasState();
            }""",
            [graph, places],
        )
        self.settle()

    def add_by_search(self, words, title, x, y):
        self.page.mouse.dblclick(x, y, delay=10)  # the canvas ignores two presses with one timestamp
        self.page.get_by_role("dialog").get_by_role("combobox").fill(words)
        self.page.get_by_test_id("result-item").filter(has_text=title).click()
        expect(self.page.get_by_test_id("result-item")).to_have_count(0)
        self.page.mouse.move(x, y)  # the new node follows the pointer until a click
        self.settle()
        self.page.mouse.click(x, y)

    def on_node(self, kind, script):
        """Evaluates `script` with `node` as the one of that type on the canvas, and `onScreen` to convert a point."""
        return self.page.evaluate(
            f"""kind => {{
              const node = app.canvas.graph.nodes.find((each) => each.type === kind || each.title === kind);
              const onScreen = (point) => [...app.canvas.ds.convertOffsetToCanvas(point)];
              return {script};
            }}""",
            kind,
        )

    def corner(self, kind):
        """The node's bottom right, on screen."""
        return self.on_node(kind, "onScreen([node.pos[0] + node.size[0], node.pos[1] + node.size[1]])")

    def drag(self, start, end):
        self.page.mouse.move(*start)
        self.settle()
        self.page.mouse.down()
        self.settle()
        self.page.mouse.move(*end, steps=3)
        self.settle()
        self.page.mouse.up()

    def settle(self):
        """Lets the canvas draw, which is when widgets are placed and slots measured."""
        self.page.evaluate(
            "new Promise((done) => setTimeout(() => requestAnimationFrame(() => done(app.canvas.draw(true))), 100))"
        )

    def copied_by(self, place):
        """Presses the Copy button in `place`, and pastes."""
        place.get_by_role("button", name="Copy").click()
        expect(place.get_by_role("button", name="Copied")).to_be_visible()
        target = self.page.evaluate_handle("document.body.appendChild(document.createElement('textarea'))")
        target.evaluate("box => box.focus({ preventScroll: true })")
        self.page.keyboard.press("ControlOrMeta+V")
        return target.evaluate("box => (box.remove(), box.value)")

    def finish(self, action=None):
        """Does `action`, by default a press on Run, and gives the history's entry once the prompt has ended."""
        self.page.evaluate(
            """() => {
              window.ended = null;
              for (const end of ["success", "error", "interrupted"]) {
                app.api.addEventListener(`execution_${end}`, ({ detail }) => (ended = detail), { once: true });
              }
            }"""
        )
        (action or self.queue)()
        prompt_id = self.page.wait_for_function("ended?.prompt_id", polling=100).json_value()
        while not (history := self.server.request(f"/history/{prompt_id}")):
            self.settle()
        return history[prompt_id]

    def queue(self):
        self.page.get_by_test_id("queue-button").click()

    def saved_form(self):
        return json.loads(self.page.evaluate("JSON.stringify(app.rootGraph.serialize())"))

    def prompt(self):
        return self.page.evaluate("app.graphToPrompt().then(({ output }) => output)")
