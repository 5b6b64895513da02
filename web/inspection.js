import { bar, element, facts, fill, muted, notice, numberCell, table } from "./dom.js";
import { amount, count, fileSize, memory, sentence } from "./format.js";

const numeric = (label) => ({ label, class: "sear-number" });

function faultNotice({ file, cause, remedy }) {
  return notice("error", element("p", {}, `'${file}' ${cause}.`), element("p.sear-remedy", {}, sentence(remedy)));
}

function loaderLine({ node, input, folder }) {
  const title = window.LiteGraph.registered_node_types[node]?.title ?? node;
  return element("p", {}, title, " ", muted(`(${input}, from models/${folder})`));
}

function contentFacts({ kind, family, loaders }) {
  const noun = { vae: "VAE", lora: "LoRA", controlnet: "ControlNet" }[kind] ?? kind.replaceAll("_", " ");
  return [
    ["Holds", family && family !== noun ? `${family} ${noun}` : noun],
    ["Load with", loaders.length && loaders.map(loaderLine)],
  ];
}

function rotationText({ block, matrices, embedding }) {
  return `Hadamard, in blocks of ${block}, on ${matrices} matrices${embedding ? " and the embedding" : ""}`;
}

function vramText({ weights, card, fits }) {
  const need = `${(weights / 2 ** 30).toFixed(2)} GiB for the weights`;
  const verdict = fits ? "fit, with room for a picture" : "do not fit beside a picture, so part of them is streamed";
  return card ? `${need}. In this card's ${memory(card)} they ${verdict}` : need;
}

function typeTable(types) {
  const total = types.reduce((sum, { bytes }) => sum + bytes, 0);
  const row = ({ type, tensors, parameters, bytes }) =>
    element(
      "tr",
      {},
      element("td", {}, type),
      numberCell(tensors),
      numberCell(amount(parameters)),
      element("td.sear-wide", {}, element("div.sear-gauge", {}, bar(bytes / (total || 1)), fileSize(bytes))),
    );
  const columns = ["Type", numeric("Tensors"), numeric("Parameters"), numeric("Size")];
  return table("sear-types", columns, element("tbody", {}, types.map(row)));
}

function details({ format, bytes, shards, label, contents, tensors, parameters, types, rotation, warnings, vram, fault }) {
  const totals = format && [format, fileSize(bytes), count(tensors, "tensor"), `${amount(parameters)} parameters`];
  return [
    fault && faultNotice(fault),
    warnings.map((warning) => notice("warning", warning)),
    facts(
      ...contents.flatMap(contentFacts),
      ["File", totals?.join(" · ")],
      ["VRAM", vram && vramText(vram)],
      ["Shards", shards.length && shards.map((name) => element("p", {}, name))],
      ["Label", label],
      ["Rotation", rotation && rotationText(rotation)],
      ["Faults", !fault && "none found"],
    ),
    types.length > 0 && typeTable(types),
  ];
}

export const INSPECTION = {
  size: [440, 380],
  empty: "Choose a file and run the workflow to see what it holds, which node takes it, and any fault.",
  accepts: (result) => Array.isArray(result.types),
  open() {
    const [header, body] = [element("div.sear-title"), element("div")];
    const draw = (result) => {
      fill(header, element("strong", {}, result.file)).title = result.file;
      fill(body, details(result));
    };
    return { header, body, draw };
  },
};
