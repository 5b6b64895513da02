// Boxes that hang under a node. They are no widgets, so the node keeps its size and its saved form in both renderers.
import { app } from "../../scripts/app.js";
import { element } from "./dom.js";
import { passWheelToCanvas } from "./panel.js";
import { nodesAlong, workflowOf } from "./runs.js";

const GAP = 4;
const MIN_WIDTH = 300;
const MIN_SCALE = 0.75; // stays legible when the whole workflow is in view
const tags = new Set();
let frame = null;

/** Of a widget of the last node in `path`, which the subgraph node around it may have taken over. */
function valueOf(path, widget) {
  const [around, node] = [path.at(-2), path.at(-1)];
  const link = node.graph.getLink(node.getSlotFromWidget(widget)?.link);
  const promoted = link?.originIsIoNode && around.getWidgetFromSlot(around.inputs[link.origin_slot]);
  return promoted ? valueOf(path.slice(0, -1), promoted) : widget.value;
}

/** Without seeds, which ComfyUI changes by itself. */
function settingsOf(path) {
  const chosen = (path.at(-1).widgets ?? []).filter((each) => each.serialize !== false && !each.linkedWidgets?.length);
  return JSON.stringify(chosen.map((widget) => valueOf(path, widget)));
}

// No event covers panning, dragging, resizing and changing graph in both renderers.
function follow() {
  frame = tags.size ? requestAnimationFrame(follow) : null;
  const feet = new Map();
  tags.forEach((tag) => tag.place(feet));
}

export class Tag {
  root;
  workflow = null;
  executionId;
  #quiet;
  #type;
  #settings;

  /**
   * A `quiet` one shrinks with its node, and never covers it. One with the node's `type` is about the node as it ran, and
   * hides while that is bypassed or has other settings.
   */
  constructor(promptId, executionId, { quiet = false, type } = {}) {
    [this.executionId, this.#quiet, this.#type] = [executionId, quiet, type];
    this.root = element(quiet ? "div.sear.sear-caption" : "div.sear.sear-tag", { hidden: "", onwheel: passWheelToCanvas });
    workflowOf(promptId).then((id) => (this.workflow = id));
    app.canvas.canvas.after(this.root);
    tags.add(this);
    frame ??= requestAnimationFrame(follow);
  }

  remove() {
    tags.delete(this);
    this.root.remove();
  }

  #holds(path) {
    if (path.at(-1)?.comfyClass !== this.#type || path.some(({ mode }) => mode !== window.LiteGraph.ALWAYS)) return false;
    const settings = settingsOf(path);
    return (this.#settings ??= settings) === settings;
  }

  /** Under the node, or the subgraph node that holds it. `feet` has, for each node, where the last box under it ends. */
  place(feet) {
    const path = this.workflow === app.rootGraph.id ? nodesAlong(this.executionId) : [];
    const node = (!this.#type || this.#holds(path)) && path.find((each) => each?.graph === app.canvas.graph);
    this.root.toggleAttribute("hidden", !node);
    if (!node) return;
    this.root.classList.toggle("sear-within", node !== path.at(-1));
    const { ds, canvas } = app.canvas;
    const [left, top, width, height] = node.getBounding();
    const [x, nodeTop] = ds.convertOffsetToCanvas([left, top]);
    const scale = this.#quiet ? ds.scale : Math.max(ds.scale, MIN_SCALE);
    this.root.style.width = `${Math.max((width * ds.scale) / scale, MIN_WIDTH)}px`;
    const own = this.root.offsetHeight * scale;
    const below = (feet.get(node) ?? nodeTop + height * ds.scale) + GAP * ds.scale;
    // It slides up over a node whose foot is out of view.
    const y = this.#quiet ? below : Math.min(below, Math.max(nodeTop, canvas.clientHeight - own - GAP));
    this.root.style.transform = `translate(${x}px, ${y}px) scale(${scale})`;
    if (own) feet.set(node, Math.max(y + own, below));
  }
}
