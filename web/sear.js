import { app } from "../../scripts/app.js";
import { element } from "./dom.js";
import { INSPECTION } from "./inspection.js";
import { followRuns } from "./live.js";
import { followOutcomes } from "./outcomes.js";
import { addPanel, keepWheelForScrolling } from "./panel.js";
import { REPORT } from "./report.js";
import { followResults, restoreResults } from "./results.js";
import { addSidebarTab } from "./sidebar.js";

const VIEWS = new Map([
  ["SearKernelReport", REPORT],
  ["SearInspectModel", INSPECTION],
]);

app.registerExtension({
  name: "Sear",
  init() {
    document.head.append(element("link", { rel: "stylesheet", href: new URL("sear.css", import.meta.url) }));
  },
  setup() {
    keepWheelForScrolling();
    followResults([...VIEWS.values()]);
    followRuns();
    followOutcomes();
    addSidebarTab();
  },
  nodeCreated(node) {
    if (VIEWS.has(node.comfyClass)) addPanel(node, VIEWS.get(node.comfyClass));
  },
  onNodeOutputsUpdated: restoreResults,
});
