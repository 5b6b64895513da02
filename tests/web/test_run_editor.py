"""What `comfy-sear run` makes of each official workflow, as the editor saves it, against the editor's own export."""

import json

import pytest

from comfy_sear.cli import editor
from comfy_sear.cli.overrides import declarations
from comfy_sear.cli.workflows import BadInput, leading_to_outputs
from support.converter import TEMPLATES, converter, needs_converter  # noqa: F401

browser = pytest.importorskip("support.browser", reason="needs playwright")
pytestmark = [pytest.mark.slow, needs_converter, pytest.mark.skipif(not browser.BROWSER, reason="needs Chromium")]
ONLY_IN_THE_EDITOR = {"Note", "MarkdownNote", "Reroute", "PrimitiveNode"}
SHOWN_ONLY = "compare_view"  # ImageCompare's pictures, which its node does not read
SAVE_AND_EXPORT = """async (content) => {
  await app.loadGraphData(content, true, false, app.extensionManager.workflow.activeWorkflow, { skipAssetScans: true });
  app.canvas.pause_rendering = true;
  return JSON.stringify(await app.graphToPrompt());
}"""


def runnable(info):
    for path in sorted(TEMPLATES.glob("*.json")):
        if "nodes" in (content := json.loads(path.read_bytes())):
            subgraphs = (content.get("definitions") or {}).get("subgraphs", [])
            kinds = {node["type"] for graph in (content, *subgraphs) for node in graph["nodes"]}
            if kinds <= {*info, *ONLY_IN_THE_EDITOR, *(each["id"] for each in subgraphs)}:
                yield path.stem, content


def what_runs(workflow, info):
    found = {}
    for node_id in leading_to_outputs(workflow, info):
        node = workflow[node_id]
        declared = declarations(node, info).keys() - {SHOWN_ONLY}
        found[node_id] = {name: value for name, value in node["inputs"].items() if name.split(".")[0] in declared}
    return found


def test_each_is_converted_as_the_editor_exports_it_or_refused(converter, tmp_path):  # noqa: F811
    same, refused = [], []
    with browser.BrowsedServer(tmp_path) as server, browser.browse(server) as ui:
        info = server.request("/object_info")
        for name, content in runnable(info):
            forms = json.loads(ui.page.evaluate(SAVE_AND_EXPORT, content))
            try:
                converted = editor.convert(forms["workflow"], info)
            except BadInput:
                refused.append(name)
            else:
                assert what_runs(converted, info) == what_runs(forms["output"], info), name
                same.append(name)
    print(f"{len(same)} as the editor exports them, and {len(refused)} refused: {', '.join(refused)}")
    assert len(same) >= 200 and len(refused) <= 9
