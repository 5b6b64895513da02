// The device and its back ends, as the report and the sidebar both show them.
import { element, muted, notice } from "./dom.js";
import { sentence } from "./format.js";

const TITLES = { triton: "Triton", kitchen: "comfy-kitchen", cuda: "Kernels for the H100" };

export const deviceName = (device) => (device.type === "cpu" ? "CPU" : device.name);

export function deviceDetails({ capability, memory }) {
  return [capability && `sm_${capability.join("")}`, memory && `${Math.round(memory / 2 ** 30)} GiB`].filter(Boolean);
}

export function backendNotice([name, { available, version, reason, remedy }]) {
  const [tone, state] = !available ? ["warning", "not available"] : reason ? ["info", "limited"] : ["good", "ready"];
  const title = element("span", {}, element("strong", {}, TITLES[name] ?? name), " ", muted(version));
  return notice(
    tone,
    element("div.sear-split", {}, title, muted(state)),
    reason && element("p", {}, sentence(reason)),
    remedy && element("p.sear-remedy", {}, remedy), // no full stop, since it may end in a command
  );
}
