// What a run leaves under its nodes: a line under each of Sear's, and an error's cause and remedy.
import { api } from "../../scripts/api.js";
import { element, fill } from "./dom.js";
import { sentence } from "./format.js";
import { workflowOf } from "./runs.js";
import { Tag } from "./tag.js";

const MOST_WORKFLOWS = 20;
const workflows = new Map(); // for each, the tags of its last run by what they are about

/** Those of the workflow that this prompt was queued from. */
async function tagsOf(promptId) {
  const workflow = await workflowOf(promptId);
  const tags = workflows.get(workflow) ?? new Map();
  workflows.delete(workflow);
  workflows.set(workflow, tags);
  if (workflows.size > MOST_WORKFLOWS) drop(workflows.keys().next().value);
  return tags;
}

function drop(workflow) {
  workflows.get(workflow)?.forEach((tag) => tag.remove());
  workflows.delete(workflow);
}

async function showLines({ prompt_id, lines }) {
  const tags = await tagsOf(prompt_id);
  for (const { node, display_node, class_type, title, text, tone } of lines) {
    if (!tags.has(node)) tags.set(node, new Tag(prompt_id, display_node, { quiet: true, type: class_type }));
    fill(tags.get(node).root, element("p", { "data-tone": tone }, element("strong", {}, `${title}: `), element("span", {}, text)));
  }
}

async function showError({ prompt_id, node_id, node_type, exception_type, exception_message, traceback }) {
  const body = JSON.stringify({ node_type, exception_type, exception_message, traceback });
  const asked = api.fetchApi("/sear/explain", { method: "POST", body }).then((response) => response.json());
  const [tags, { explained }] = await Promise.all([tagsOf(prompt_id), asked.catch(() => ({}))]);
  if (!explained || ![...workflows.values()].includes(tags)) return; // the workflow may be running again by now
  const tag = new Tag(prompt_id, node_id, { type: node_type });
  const hide = element("button.sear-button", { type: "button", onclick: () => tag.remove() }, "Hide");
  const remedy = explained.remedy && element("p.sear-remedy", {}, sentence(explained.remedy));
  const text = element("div", {}, element("p", {}, sentence(explained.cause)), remedy);
  fill(tag.root, element("div.sear-error", { role: "alert", "data-tone": "error" }, text, hide));
  tags.set(tag, tag);
}

export function followOutcomes() {
  api.addEventListener("sear.lines", ({ detail }) => showLines(detail));
  api.addEventListener("execution_error", ({ detail }) => showError(detail));
  api.addEventListener("execution_start", async ({ detail }) => workflows.size && drop(await workflowOf(detail.prompt_id)));
}
