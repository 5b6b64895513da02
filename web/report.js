import { bar, element, muted, numberCell, table } from "./dom.js";
import { count, duration, relativeError, sentence, times } from "./format.js";
import { backendNotice, deviceDetails, deviceName } from "./machine.js";

const ERROR = { label: "Error", class: "sear-number", title: "Relative L2 error against float64" };
const TONES = { chosen: "good", wrong: "error", raised: "error" };

const chosenOf = (op) => op.candidates.find(({ name }) => name === op.chosen);
const failed = ({ status }) => TONES[status] === "error";

function speedUp(op) {
  const [baseline, chosen] = [op.candidates[0]?.us, chosenOf(op)?.us];
  return baseline && chosen ? baseline / chosen : null;
}

function speedUpHeading(ops) {
  const baseline = new Set(ops.map(({ candidates }) => candidates[0].name));
  return {
    label: baseline.size === 1 ? `Speed-up vs ${[...baseline]}` : "Speed-up",
    title: "Of this op alone, against its first candidate. The bars are on a log scale",
  };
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
  return element("tbody", {}, row);
}

function opTable(ops) {
  const best = Math.max(2, ...ops.map(speedUp));
  const groups = ops.map((op) => opRows(op, best));
  const nothing = element("p.sear-empty", { hidden: "" }, "No op matches the filter.");
  const filter = element("input.sear-filter", { type: "search", placeholder: "Filter", "aria-label": "Filter ops" });
  filter.oninput = () => {
    const words = filter.value.toLowerCase().split(/\s+/);
    ops.forEach(({ op, key, chosen }, index) => {
      groups[index].hidden = !words.every((word) => `${op} ${key} ${chosen}`.toLowerCase().includes(word));
    });
    nothing.hidden = groups.some((group) => !group.hidden);
  };
  const columns = ["Op", "Shape", "Kernel", ERROR, speedUpHeading(ops)];
  return { filter, rows: [table("sear-ops", columns, groups), nothing] };
}

function folded(summary, items) {
  return items.length > 0 && element("details", {}, element("summary", {}, summary), items);
}

/** One cause often applies to every block of a model. */
function blockLines(blocks) {
  const groups = Map.groupBy(blocks, ({ model, instance, status, reason }) =>
    JSON.stringify([model, instance, status, reason]),
  );
  return [...groups.values()].map((group) => {
    const [{ model, file, block, status, reason }] = group;
    const which = group.length > 1 ? `${block} and ${group.length - 1} more` : block;
    const title = group.map((each) => each.block).join("\n");
    const name = element("strong", {}, `${model}${file ? ` (${file})` : ""}, ${which}`);
    return element("p", { title }, name, `: ${status}. `, muted(sentence(reason)));
  });
}

function caveats({ backends, blocks }) {
  const lacking = Object.entries(backends).filter(([, backend]) => backend.reason);
  const unfused = blocks.filter(({ status }) => status !== "fused");
  return [
    folded(`${count(lacking.length, "back end")} missing or limited`, lacking.map(backendNotice)),
    folded(`${count(unfused.length, "block")} not fused`, blockLines(unfused)),
  ];
}

export const REPORT = {
  size: [720, 380],
  empty: "Connect “after” to a result and run the workflow. Each op's kernel, error and speed-up will show here.",
  accepts: (result) => Array.isArray(result.ops),
  draw(report) {
    const { device, ops } = report;
    const { filter, rows } = ops.length ? opTable(ops) : {};
    const details = [...deviceDetails(device), count(ops.length, "op")].join(" · ");
    const none = "No Sear op has run yet. Connect “after” to the result of a model that Sear loaded or fused.";
    return {
      header: [element("div.sear-title", {}, element("strong", {}, deviceName(device)), " ", muted(details)), filter],
      body: [caveats(report), rows ?? element("p.sear-empty", {}, none)],
    };
  },
};
