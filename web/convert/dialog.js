import { app } from "../../../scripts/app.js";
import { element, muted } from "../dom.js";

function nameOf({ node: key, title }, places) {
  const { graph, id } = places.get(key).node;
  return [element("strong", {}, title), " ", muted(`#${id}`, graph !== app.rootGraph && ` in ${graph.name}`)];
}

function section(heading, rows) {
  return rows.length > 0 && element("section", {}, element("h3", {}, heading), element("ul", {}, rows));
}

function picker({ file, present, choices }) {
  const keep = element("option", { value: "" }, `Keep ${file}`, !present && " (not found)");
  return element("select", {}, keep, choices.map((choice) => element("option", { value: choice }, choice)));
}

/** Shows the plan. Gives the offers that the user took, each with its `choice`, or null if it is not to be applied. */
export function askAbout(title, { changes, kept, offers }, places) {
  const step = (each) => element("li", {}, nameOf(each, places), element("p", {}, each.text));
  const pickers = offers.map(picker);
  const offer = (each, at) => element("li", {}, element("label", {}, nameOf(each, places), pickers[at]));
  const taken = () => offers.map((each, at) => ({ ...each, choice: pickers[at].value })).filter(({ choice }) => choice);
  const confirm = element("button.sear-confirm", { value: "convert", autofocus: "" }, "Convert");
  const update = () => (confirm.disabled = !changes.length && !taken().length);
  const summary = changes.length
    ? "Your files, links and settings stay. One Undo takes it all back."
    : "There is nothing to convert in this workflow.";
  const form = element(
    "form",
    { method: "dialog", onchange: update },
    element("h2", {}, title),
    element("p", {}, summary),
    element(
      "div.sear-plan",
      {},
      section("Changes", changes.map(step)),
      section("GGUF files with a matching name. They take less VRAM, and change the result", offers.map(offer)),
      section("Unchanged", kept.map(step)),
    ),
    element(
      "footer",
      {},
      element("button", { value: "" }, changes.length ? "Cancel" : "Close"),
      changes.length + offers.length > 0 && confirm,
    ),
  );
  update();
  // ComfyUI's shortcuts would take Escape and Delete for the canvas.
  const attributes = { "aria-label": title, onkeydown: (event) => event.stopPropagation() };
  const dialog = element("dialog.sear-convert", attributes, form);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "convert" ? taken() : null);
    };
  });
}
