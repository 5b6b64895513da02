// The frame in which a node draws its result. A view gives {size, empty, accepts(result), open()}, and the last
// gives {header, body, draw(result, forgotten)} for one node.
import { app } from "../../scripts/app.js";
import { copyButton, element, fill } from "./dom.js";

const MIN_HEIGHT = 150;
const panels = new WeakMap();
let made = 0;
let forgotten = 0; // how often the server has said that it forgot its choices

export const setForgotten = (times) => (forgotten = times);

export const panelOf = (node) => panels.get(node);

/** The view's JSON in a node's output, or null for anything else. */
export function parseResult(view, output) {
  try {
    const result = JSON.parse(output.text[0]);
    return result.schema === 1 && view.accepts(result) ? result : null;
  } catch {
    return null;
  }
}

export function addPanel(node, view) {
  const root = element("div.sear.sear-panel", { onwheel: passWheelToCanvas }, element("p.sear-empty", {}, view.empty));
  const options = { serialize: false, hideInPanel: true, getMinHeight: () => MIN_HEIGHT };
  // The Vue renderer would keep the element of an earlier node with the same id and widget name, as after an undo.
  const widget = node.addDOMWidget(`sear_result_${++made}`, "sear_result", root, options);
  widget.serialize = false; // the option keeps it out of the prompt, and this out of the saved workflow
  node.setSize([...view.size]);

  const { header, body, draw } = view.open();
  const frame = [
    element("header", {}, header, copyButton(() => shown.text)),
    element("div.sear-scroll", { tabindex: 0 }, body),
  ];
  let shown = {};
  panels.set(node, {
    show(output) {
      const result = parseResult(view, output);
      if (!result || (output.text[0] === shown.text && forgotten === shown.forgotten)) return;
      if (!shown.text) fill(root, frame);
      shown = { text: output.text[0], forgotten };
      draw(result, forgotten);
    },
  });
}

/** The Vue renderer captures the wheel above its nodes, so this has to come earlier still. */
export function keepWheelForScrolling() {
  const keep = (event) => {
    const scroller = event.target.closest?.(".sear-scroll");
    if (!scroller || event.ctrlKey || event.metaKey) return;
    const { scrollHeight, clientHeight, scrollWidth, clientWidth } = scroller;
    if (scrollHeight > clientHeight || scrollWidth > clientWidth) event.stopPropagation();
  };
  window.addEventListener("wheel", keep, { capture: true, passive: true });
}

export function passWheelToCanvas(event) {
  event.preventDefault();
  app.canvas.canvas.dispatchEvent(new WheelEvent(event.type, event));
}
