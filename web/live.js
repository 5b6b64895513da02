// Tuning progress and generated text, under the node that is running.
import { api } from "../../scripts/api.js";
import { bar, element, fill, muted } from "./dom.js";
import { workflowOf } from "./runs.js";
import { Tag } from "./tag.js";

// One sampler step can hold dozens of selections, and the gaps between them must not show.
const LINGER_MS = 1500;
const activities = new Map();
// Text whose prompt was cancelled or failed has reached no other node, so it stays until it is hidden or written anew.
const unfinished = new Set();

class Activity {
  tag;
  #timer;
  #selections = 0;
  #tuning = element("div.sear-tuning", { hidden: "" });
  #text = element("div.sear-scroll.sear-text");
  #title = element("strong", {}, "Generated text");
  #writing;

  constructor({ prompt_id, display_node }) {
    const close = () => (unfinished.has(this) ? this.remove() : this.#writing.toggleAttribute("hidden", true));
    const hide = element("button.sear-button", { type: "button", onclick: close }, "Hide");
    const header = element("div.sear-split", {}, this.#title, hide);
    this.#writing = element("div", { hidden: "" }, header, this.#text);
    this.tag = new Tag(prompt_id, display_node);
    fill(this.tag.root, this.#writing, this.#tuning);
  }

  tune({ op, key, step, done, total }) {
    clearTimeout(this.#timer);
    if (done === total) {
      this.#selections += 1;
      this.#timer = setTimeout(() => this.endTuning(), LINGER_MS);
    }
    fill(
      this.#tuning,
      element("div.sear-split", {}, element("strong", {}, "Tuning kernels"), muted(`${this.#selections} done`)),
      element("p", {}, op, " ", muted(key)),
      bar(done / total),
      element("p", {}, muted(step)),
    ).hidden = false;
  }

  endTuning() {
    this.#tuning.hidden = true;
  }

  write({ first, text }) {
    const box = this.#text;
    const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 20;
    if (first) fill(box);
    if (!box.firstChild) {
      box.append("");
      this.#writing.hidden = false;
    }
    box.firstChild.appendData(text);
    if (atEnd) box.scrollTop = box.scrollHeight;
  }

  stop(how) {
    if (this.#writing.hidden) return this.remove();
    this.endTuning();
    this.#title.append(" ", muted(`(${how})`));
    unfinished.add(this);
  }

  remove() {
    unfinished.delete(this);
    this.tag.remove();
  }
}

function activityOf(detail) {
  if (!activities.has(detail.display_node)) activities.set(detail.display_node, new Activity(detail));
  return activities.get(detail.display_node);
}

function endAll(how) {
  activities.forEach((activity) => (how ? activity.stop(how) : activity.remove()));
  activities.clear();
}

/** Those of the prompt's workflow, or of one node in it. */
async function dropUnfinished({ prompt_id, display_node }) {
  const earlier = [...unfinished].filter(({ tag }) => !display_node || tag.executionId === display_node);
  const workflow = earlier.length > 0 && (await workflowOf(prompt_id));
  for (const activity of earlier) if (activity.tag.workflow === workflow) activity.remove();
}

export function followRuns() {
  api.addEventListener("sear.tuning", ({ detail }) => activityOf(detail).tune(detail));
  api.addEventListener("sear.text", ({ detail }) => {
    if (detail.first) dropUnfinished(detail);
    activityOf(detail).write(detail);
  });
  api.addEventListener("execution_success", ({ detail }) => dropUnfinished(detail));
  api.addEventListener("executing", () => activities.forEach((activity) => activity.endTuning()));
  // A server that goes away sends no last event.
  const stops = { execution_interrupted: "cancelled", execution_error: "stopped by an error", reconnecting: "connection lost" };
  for (const event of ["execution_start", "execution_success", ...Object.keys(stops)]) {
    api.addEventListener(event, () => endAll(stops[event]));
  }
}
