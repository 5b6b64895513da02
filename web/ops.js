// The table of ops, each with the kernel that runs it and those that lost.
import { bar, element, muted, numberCell, table } from "./dom.js";
import { count, duration, relativeError, times } from "./format.js";

const ERROR = { label: "Error", class: "sear-number", title: "Relative L2 error against float64" };
const LEGEND =
  "Each bar compares one op's kernel with Sear's plain PyTorch version of that op, " +
  "for attention with ComfyUI's own, and for int8_linear with Sear's exact layer, " +
  "on a log scale. It is not the gain over stock ComfyUI: for that, compare the time of a step.";
const TONES = { chosen: "good", wrong: "error", raised: "error" };

const chosenOf = (op) => op.candidates.find(({ name }) => name === op.chosen);
const failed = ({ status }) => TONES[status] === "error";

function speedUp(op) {
  const [baseline, chosen] = [op.candidates[0]?.us, chosenOf(op)?.us];
  return baseline && chosen ? baseline / chosen : null;
}

function speedUpCell(ratio, best) {
  if (ratio == null) return element("td", {}, muted("not timed"));
  const length = Math.abs(Math.log(ratio)) / Math.log(best);
  return element("td", {}, element("div.sear-gauge", {}, bar(length, ratio < 1 ? "warning" : "info"), times(ratio)));
}

function candidateRow({ name, status, reason, error, us }) {
  return element(
    ["refused", "skipped"].includes(status) ? "tr.sear-untried" : "tr",
    {},
    element("td", {}, name),
    element("td", {}, element("span.sear-status", { "data-tone": TONES[status] }, status)),
    numberCell(duration(us)),
    numberCell(relativeError(error)),
    element("td.sear-wide", {}, reason),
  );
}

function explanation(op) {
  const columns = ["Candidate", "Status", { label: "Time", class: "sear-number" }, ERROR, "Why"];
  const settings = [`precision ${op.precision}`, `backend ${op.backend}`, op.source, count(op.calls, "call")];
  const candidates = table("sear-candidates", columns, element("tbody", {}, op.candidates.map(candidateRow)));
  return element("tr.sear-explanation", {}, element("td", { colspan: 5 }, candidates, muted(settings.join(" · "))));
}

function opRows(op, best) {
  const opener = element("button.sear-opener", { type: "button", "aria-expanded": false }, op.op);
  const flag = { "data-tone": "error", title: "A candidate was wrong or raised an error, and is not used" };
  const row = element(
    "tr.sear-op",
    {},
    element("td", {}, opener),
    element("td.sear-wide", {}, op.key),
    element("td", {}, op.chosen, op.candidates.some(failed) && element("span.sear-flag", flag, "!")),
    numberCell(relativeError(chosenOf(op)?.error)),
    speedUpCell(speedUp(op), best),
  );
  row.onclick = () => {
    const opened = row.nextSibling;
    opener.setAttribute("aria-expanded", !opened);
    if (opened) opened.remove();
    else row.after(explanation(op));
  };
  return element("tbody", { "data-words": `${op.op} ${op.key} ${op.chosen}`.toLowerCase() }, row);
}

export function opTable(ops) {
  const best = Math.max(2, ...ops.map(speedUp));
  const gain = { label: "Speed-up vs plain PyTorch", title: LEGEND };
  const rows = table("sear-ops", ["Op", "Shape", "Kernel", ERROR, gain], ops.map((op) => opRows(op, best)));
  return element("div.sear-filtered", {}, rows, element("p.sear-note", { hidden: "" }, "No op matches the filter."));
}

export const legend = () => element("p.sear-note", {}, LEGEND);

/** Keeps, in every table of ops below `root`, the rows that have all the words. */
export function filterOps(root, text) {
  const words = text.toLowerCase().split(/\s+/);
  for (const part of root.querySelectorAll(".sear-filtered")) {
    const groups = [...part.querySelectorAll("[data-words]")];
    for (const group of groups) group.hidden = !words.every((word) => group.dataset.words.includes(word));
    part.lastChild.hidden = groups.some((group) => !group.hidden);
  }
}
