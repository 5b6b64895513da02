// Sear Kernel Report: this prompt first, and the process's history behind a button.
import { element, fill, muted, notice, numberCell, table } from "./dom.js";
import { count, memory, seconds, sentence } from "./format.js";
import { backendNotice, deviceDetails, deviceName } from "./machine.js";
import { filterOps, legend, opTable } from "./ops.js";

const FORGOTTEN = "The saved choices were forgotten after this ran, so its kernels will be chosen again.";
const numeric = (label) => ({ label, class: "sear-number" });
const empty = (text) => element("p.sear-empty", {}, text);

function folded(summary, items) {
  return items.length > 0 && element("details", {}, element("summary", {}, summary), items);
}

/** One cause often applies to every block of a model. A note with no block is about the whole model. */
function blockLines(blocks) {
  const groups = Map.groupBy(blocks, ({ model, instance, status, reason }) =>
    JSON.stringify([model, instance, status, reason]),
  );
  return [...groups.values()].map((group) => {
    const [{ model, file, block, status, reason }] = group;
    const which = group.length > 1 ? `${block} and ${group.length - 1} more` : block;
    const title = group.map((each) => each.block).join("\n");
    const name = element("strong", {}, [`${model}${file ? ` (${file})` : ""}`, which].filter(Boolean).join(", "));
    return element("p", { title }, name, `: ${status}. `, status !== "switched off" && muted(sentence(reason)));
  });
}

function unfusedBlocks(blocks) {
  const unfused = blocks.filter(({ status }) => status !== "fused");
  return folded(`${count(unfused.length, "part")} not fused`, blockLines(unfused));
}

function backendCaveat({ backends }) {
  const lacking = Object.entries(backends).filter(([, backend]) => backend.reason);
  return folded(`${count(lacking.length, "back end")} missing or limited`, lacking.map(backendNotice));
}

function figure(value, label, nodes, title) {
  const state = nodes.length > 0 && nodes.every(({ cached }) => cached) ? " (cached)" : "";
  return element("div", { title }, element("strong", {}, value), muted(label + state));
}

function figures({ nodes, peak_vram }, device) {
  const doing = (work) => nodes.filter((node) => node.work === work && node.seconds != null);
  const [samplers, decoders, writers] = ["sample", "decode", "generate"].map(doing);
  const each = (some, field) => [...new Set(some.map((node) => seconds(node[field])))].join(" · ") || seconds(null);
  const vram = "The most that was in use on the card, by all programs, after any step or node";
  return element(
    "div.sear-figures",
    {},
    (samplers.length > 0 || !writers.length) &&
      figure(each(samplers, "seconds_per_step"), "a step", samplers, "The mean of the steps after the first"),
    writers.length > 0 && figure(each(writers, "seconds_per_step"), "a token", writers),
    figure(each(decoders, "seconds"), "to decode", decoders),
    figure(memory(peak_vram), device.type === "cuda" ? "peak VRAM" : "peak VRAM (no CUDA GPU)", peak_vram ? nodes : [], vram),
  );
}

function nodeTable({ nodes, models }) {
  const titles = new Map(models.map(({ node, title }) => [node, title]));
  const row = ({ display_node, title, cached, tuned, steps, seconds_per_step, peak_vram, ...node }) => {
    const ranOn = node.models.map((id) => `${titles.get(id)} #${id}`).join(", ") || "No model of Sear's";
    const notes = [ranOn, tuned && "with kernel tuning", cached && "cached: measured in an earlier prompt"];
    return element(
      "tr",
      {},
      element("td", {}, title, " ", muted(`#${display_node}`)),
      numberCell(seconds(node.seconds)),
      numberCell(steps && `${count(steps, "step")}${seconds_per_step ? ` of ${seconds(seconds_per_step)}` : ""}`),
      numberCell(memory(peak_vram)),
      element("td.sear-wide", {}, muted(notes.filter(Boolean).join(" · "))),
    );
  };
  const columns = ["Node", numeric("Time"), numeric("Steps"), numeric("VRAM"), "Ran with"];
  return table("sear-nodes", columns, element("tbody", {}, nodes.map(row)));
}

const nodeName = ({ title, display_node }) => [element("strong", {}, title), " ", muted(`#${display_node}`)];

function modelSection({ file, line, tone, blocks, ...node }) {
  const heading = element("div.sear-split", {}, element("span", {}, nodeName(node)), muted(file));
  return element("section.sear-model", {}, notice(tone, heading, element("p", {}, line)), unfusedBlocks(blocks));
}

function opSection({ ops, forgotten, ...node }, stale) {
  const heading = element("h3", {}, nodeName(node), muted(` · ${count(ops.length, "op")}`));
  return element("section.sear-model", {}, heading, (forgotten || stale) && element("p.sear-note", {}, FORGOTTEN), opTable(ops));
}

function thisPrompt(report, stale) {
  const { prompt, device } = report;
  if (!prompt?.nodes.length && !prompt?.models.length) {
    return empty("Nothing was measured. Connect “after” to the last result. If ComfyUI had that cached, change the seed.");
  }
  const withOps = prompt.models.filter(({ ops }) => ops.length);
  return [
    prompt.nodes.length > 0 && [figures(prompt, device), nodeTable(prompt)],
    prompt.models.length ? backendCaveat(report) : element("p.sear-note", {}, "No Sear loader or Fuse node took part."),
    prompt.models.map(modelSection),
    withOps.length > 0 && [legend(), withOps.map((model) => opSection(model, stale))],
  ];
}

function history(report, stale) {
  const { ops, blocks, forgotten } = report;
  const since = forgotten ? "since the saved choices were forgotten" : "since ComfyUI started";
  return [
    ops.length > 0 && element("p.sear-note", {}, `${count(ops.length, "op")} of all workflows ${since}. `, stale && FORGOTTEN),
    backendCaveat(report),
    unfusedBlocks(blocks),
    ops.length ? [legend(), opTable(ops)] : empty(`No Sear op has run ${since}.`),
  ];
}

const PAGES = { "This prompt": thisPrompt, History: history };

/** The page and the filter belong to the panel, and outlast each result. */
function open() {
  const body = element("div");
  const title = element("div.sear-title");
  const filter = element("input.sear-filter", { type: "search", placeholder: "Filter", "aria-label": "Filter ops" });
  const buttons = Object.keys(PAGES).map((name) => element("button.sear-button", { type: "button", onclick: () => turnTo(name) }, name));
  let [page] = Object.keys(PAGES);
  let shown;
  let stale = false;

  function turnTo(name) {
    page = name;
    for (const button of buttons) button.setAttribute("aria-pressed", button.textContent === page);
    filterOps(fill(body, PAGES[page](shown, stale)), filter.value);
  }

  filter.oninput = () => filterOps(body, filter.value);
  return {
    header: [title, element("div.sear-pages", {}, buttons), filter],
    body,
    draw(report, forgotten) {
      [shown, stale] = [report, forgotten > report.forgotten];
      fill(title, element("strong", {}, deviceName(report.device)), " ", muted(deviceDetails(report.device).join(" · ")));
      turnTo(page);
    },
  };
}

export const REPORT = {
  size: [720, 380],
  empty: "Connect “after” to a result and run the workflow. Its times, and each op's kernel, will show here.",
  accepts: (result) => Array.isArray(result.ops),
  open,
};
