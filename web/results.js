// Brings each result to its panel: as it arrives, and again when a tab switch or an undo has rebuilt the nodes.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { panelOf, parseResult, setForgotten } from "./panel.js";
import { nodesAlong, workflowOf } from "./runs.js";

// ComfyUI gives an output to whichever workflow is open. These arrived while their own was not.
const waiting = new Map();

const outputKey = (node) => (node.graph === app.rootGraph ? `${node.id}` : `${node.graph.id}:${node.id}`);

export function followResults(views) {
  api.addEventListener("sear.forgotten", ({ detail }) => {
    setForgotten(detail.forgotten);
    restoreResults(app.nodeOutputs);
  });
  api.addEventListener("reconnected", () => setForgotten(0)); // a new process counts from 0
  api.addEventListener("executed", async ({ detail: { prompt_id, display_node, output } }) => {
    if (!views.some((view) => parseResult(view, output))) return;
    const workflow = await workflowOf(prompt_id);
    if (workflow && workflow !== app.rootGraph.id) {
      waiting.set(workflow, { ...waiting.get(workflow), [display_node]: output });
    } else {
      panelOf(nodesAlong(display_node).at(-1))?.show(output);
    }
  });
}

export function restoreResults(outputs) {
  for (const [executionId, output] of Object.entries(waiting.get(app.rootGraph.id) ?? {})) {
    const node = nodesAlong(executionId).at(-1);
    if (panelOf(node)) outputs[outputKey(node)] = output;
  }
  waiting.delete(app.rootGraph.id);
  for (const graph of [app.rootGraph, ...app.rootGraph.subgraphs.values()]) {
    for (const node of graph.nodes) panelOf(node)?.show(outputs[outputKey(node)]);
  }
}
