import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { copyButton, element, facts, fill, muted, notice } from "./dom.js";
import { count, sentence } from "./format.js";
import { backendNotice, deviceDetails, deviceName } from "./machine.js";

const ID = "sear";
const FORGET = "Forget saved choices";
const body = element("div.sear-sections");
const outcome = element("div", { role: "status" });
let status = null;
let asked = 0;

async function ask(route, options) {
  const response = await api.fetchApi(`/sear/${route}`, options).catch(() => null);
  if (!response) throw new Error("ComfyUI does not answer: check that it is running");
  if (response.ok) return response.json();
  const refusal = await response.json().catch(() => ({}));
  throw new Error(refusal.error ?? `the server answered ${response.status} ${response.statusText}`);
}

async function forget() {
  const message = "Each kernel will be checked and timed again on its next use, so the next run starts more slowly.";
  if (!(await app.extensionManager.dialog.confirm({ title: `${FORGET}?`, message }))) return;
  try {
    const { removed } = await ask("cache/clear", { method: "POST" });
    fill(outcome, notice("good", `Forgot ${count(removed, "saved choice")}.`));
  } catch (error) {
    fill(outcome, notice("error", sentence(error.message)));
  }
  await refresh();
}

/** What Forget answered is true only until the queue or the connection changes. */
function startOver() {
  fill(outcome);
  refresh();
}

const convert = () => app.extensionManager.command.execute("Sear.Convert");
const convertButton = element("button.sear-button", { type: "button", onclick: convert }, "Convert to Sear");

function verdictSection({ tone, title, detail, remedy }) {
  const words = [element("strong", {}, title), element("p", {}, detail), remedy && element("p.sear-remedy", {}, remedy)];
  return element("section.sear-verdict", {}, notice(tone, words), convertButton);
}

const forgetButton = element("button.sear-button", { type: "button", onclick: forget }, FORGET);

const section = (title, ...children) => element("section", {}, element("h3", {}, title), children);

function savedChoice({ op, key, precision, backend, chosen }) {
  const settings = backend === "auto" ? precision : `${precision}, backend ${backend}`;
  const title = element("div.sear-split", {}, element("strong", {}, op), element("span", {}, chosen));
  return element("li", {}, title, muted(`${key} · ${settings}`));
}

function choicesSection({ folder, tuning, problem, others, damaged, saved }) {
  return section(
    `Saved choices (${saved.length})`,
    problem && notice("warning", sentence(problem)),
    !tuning && notice("info", "Tuning is off, so kernels are taken in a fixed order and no choice is saved or read."),
    facts(
      ["Folder", folder],
      ["Ignored", others && `${count(others, "file")} from other cards or versions`],
      ["Damaged", damaged && `${count(damaged, "file")}, to be measured again`],
    ),
    forgetButton,
    outcome,
    saved.length
      ? element("ul.sear-choices", {}, saved.map(savedChoice))
      : element("p", {}, muted("None yet. A choice is saved when an op has been timed on a new shape.")),
  );
}

async function refresh() {
  const turn = ++asked;
  const answer = await ask("status").catch((error) => ({ error: error.message }));
  if (turn !== asked) return;
  const { error, version, verdict, device, backends, choices } = (status = answer);
  if (error) return void fill(body, notice("error", `Sear's status could not be read. ${sentence(error)}`));
  const details = muted(deviceDetails(device).join(" · "));
  fill(
    body,
    verdictSection(verdict),
    section("Device", element("p", {}, element("strong", {}, deviceName(device)), " ", details)),
    section("Back ends", Object.entries(backends).map(backendNotice)),
    choicesSection(choices),
  );
  fill(versionLabel, version);
}

const versionLabel = muted();
const header = element(
  "header",
  {},
  element("h2.sear-title", {}, "Sear ", versionLabel),
  element("button.sear-button", { type: "button", onclick: startOver }, "Refresh"),
  copyButton(() => JSON.stringify(status, null, 2)),
);
const root = element("div.sear.sear-sidebar", {}, header, body);

function render(container) {
  if (root.parentNode === container) return;
  fill(container, root);
  fill(body);
  startOver();
}

export function addSidebarTab() {
  const tabs = app.extensionManager.sidebarTab;
  const tooltip = "Sear: back ends and saved kernel choices";
  tabs.registerSidebarTab({ id: ID, title: "Sear", tooltip, icon: "pi pi-bolt", type: "custom", render });
  // Every pack's tab gets the same container, and ComfyUI does not empty it in between.
  tabs.$subscribe(() => tabs.activeSidebarTabId === ID || root.remove());
  // Every client gets `status` when the queue changes, whoever filled it, and when the connection is lost or back.
  api.addEventListener("status", () => root.isConnected && startOver());
  api.addEventListener("sear.forgotten", () => root.isConnected && refresh());
}
