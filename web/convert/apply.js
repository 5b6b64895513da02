// Applies a plan to the workflow's saved form, and loads that as Undo would. Edits to live nodes would not do:
// the front end keeps a widget's list by node id and name, so a replaced loader would keep the old one's files.
import { app } from "../../../scripts/app.js";
import { bottomOf, makeRoom, TITLE_BAR } from "./layout.js";

const PACK_PROPERTIES = ["cnr_id", "aux_id", "ver"];
const ROW = 30; // the Vue renderer's widgets are taller than computeSize has them
const GAP = 20;
const [MUTED, BYPASSED] = [2, 4];
const LINK_FIELDS = ["id", "origin_id", "origin_slot", "target_id", "target_slot", "type"];

const same = (one, other) => String(one) === String(other);
const nextFrame = () => new Promise(requestAnimationFrame);

function freshNode(type, values = {}) {
  const node = LiteGraph.createNode(type);
  for (const widget of node.widgets) widget.value = values[widget.name] ?? widget.value;
  const [width, height] = node.computeSize();
  return { ...node.serialize(), size: [width, Math.max(height, ROW * (node.widgets.length + 1.5))] };
}

function replace(graph, saved, live, { type, inputs: names, values }) {
  const carried = live.widgets.filter(({ name }) => name in names).map(({ name, value }) => [names[name], value]);
  const fresh = freshNode(type, { ...Object.fromEntries(carried), ...values });
  const slots = saved.inputs.map(({ name }) => fresh.inputs.findIndex((input) => input.name === names[name]));
  for (const link of [...graph.links, ...(graph.floatingLinks ?? [])]) {
    if (same(link.target_id, saved.id)) link.target_slot = slots[link.target_slot];
  }
  for (const [index, { link, label }] of saved.inputs.entries()) {
    if (slots[index] < 0) continue;
    Object.assign(fresh.inputs[slots[index]], { link, label });
    // A promoted widget has the list of its first link's node. Where it also feeds a stock node, that one's is right.
    const feeding = graph.inputs?.find(({ linkIds }) => linkIds.includes(link));
    if (feeding) feeding.linkIds = [...feeding.linkIds.filter((id) => id !== link), link];
  }
  if (!saved.flags?.collapsed) makeRoom(graph, saved, fresh.size[1] - saved.size[1]);
  const kept = Object.entries(saved.properties ?? {}).filter(([name]) => !PACK_PROPERTIES.includes(name));
  Object.assign(saved, {
    type,
    inputs: fresh.inputs,
    widgets_values: fresh.widgets_values,
    size: [saved.size[0], Math.max(saved.size[1], fresh.size[1])],
    properties: { ...fresh.properties, ...Object.fromEntries(kept) },
  });
}

/** App mode lists its widgets by node and name. */
function renameAppInputs(workflow, saved, names) {
  for (const entry of workflow.extra?.linearData?.inputs ?? []) {
    const [place, name] = entry;
    const suffix = `:${saved.id}:${name}`;
    if (name in names && (same(place, saved.id) || String(place).endsWith(suffix))) {
      entry[0] = same(place, saved.id) ? place : place.slice(0, -name.length) + names[name];
      entry[1] = names[name];
    }
  }
}

function addFuse(workflow, graph, saved, above, { output, type, input }) {
  const fuse = freshNode(type);
  const slot = fuse.inputs.findIndex(({ name }) => name === input);
  const [id, linkId] = [++workflow.last_node_id, ++workflow.last_link_id];
  makeRoom(graph, above, GAP + TITLE_BAR + fuse.size[1]);
  for (const link of [...graph.links, ...(graph.floatingLinks ?? [])]) {
    if (!same(link.origin_id, saved.id) || link.origin_slot !== output) continue;
    Object.assign(link, { origin_id: id, origin_slot: 0 });
  }
  const ends = { origin_id: saved.id, origin_slot: output, target_id: id, target_slot: slot };
  graph.links.push({ id: linkId, ...ends, type: fuse.inputs[slot].type });
  fuse.inputs[slot].link = linkId;
  fuse.outputs[0].links = saved.outputs[output].links;
  saved.outputs[output].links = [linkId];
  const pos = [saved.pos[0], bottomOf(above) + GAP + TITLE_BAR];
  // Behind a loader that is off it would lack its input. Bypassed, it is in nobody's way once the loader is on again.
  const mode = [MUTED, BYPASSED].includes(saved.mode) ? BYPASSED : saved.mode;
  graph.nodes.push(Object.assign(fuse, { id, pos, mode, size: [Math.max(saved.size[0], fuse.size[0]), fuse.size[1]] }));
  return fuse;
}

function converted(changes, places) {
  const workflow = JSON.parse(JSON.stringify(app.rootGraph.serialize()));
  const subgraphs = workflow.definitions?.subgraphs ?? [];
  // The root graph saves each link as a row, and subgraphs save objects.
  workflow.links = workflow.links.map((row) => Object.fromEntries(LINK_FIELDS.map((field, at) => [field, row[at]])));
  for (const { nodes, links } of [workflow, ...subgraphs]) {
    workflow.last_node_id = Math.max(workflow.last_node_id, ...nodes.map(({ id }) => Number(id) || 0));
    workflow.last_link_id = Math.max(workflow.last_link_id, ...links.map(({ id }) => id));
  }
  for (const { node: key, replacement, fuses } of changes) {
    const live = places.get(key).node;
    const graph = live.graph === app.rootGraph ? workflow : subgraphs.find(({ id }) => id === live.graph.id);
    const saved = graph.nodes.find(({ id }) => same(id, live.id));
    if (replacement) {
      replace(graph, saved, live, replacement);
      renameAppInputs(workflow, saved, replacement.inputs);
    }
    fuses.reduce((above, fuse) => addFuse(workflow, graph, saved, above, fuse), saved);
  }
  workflow.links = workflow.links.map((link) => LINK_FIELDS.map((field) => link[field]));
  return workflow;
}

function takeOffer({ node: key, input, file, choice }, places) {
  const { node, setters } = places.get(key);
  const own = node.widgets.find(({ name }) => name === input);
  for (const widget of [own, ...setters.get(input)]) if (widget?.value === file) widget.value = choice;
}

/** `chosen` has the offers that the user took, each with its `choice`. All of it is one step of Undo. */
export async function applyPlan(changes, chosen, places) {
  const tracker = app.extensionManager.workflow.activeWorkflow.changeTracker;
  tracker.captureCanvasState();
  const before = tracker.activeState;
  tracker.beforeChange();
  try {
    for (const offer of chosen) takeOffer(offer, places);
    await tracker.updateState([converted(changes, places)], []);
    await nextFrame().then(nextFrame); // the Vue renderer sizes nodes as it draws them
  } catch (error) {
    await tracker.updateState([before], []);
    throw error;
  } finally {
    tracker.activeState = before;
    tracker.afterChange();
  }
}
