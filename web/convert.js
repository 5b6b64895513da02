// Convert to Sear. The rules are in Python: this describes the open workflow, shows the plan, and applies it.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { applyPlan } from "./convert/apply.js";
import { describe } from "./convert/describe.js";
import { askAbout } from "./convert/dialog.js";
import { element } from "./dom.js";

const TITLE = "Convert to Sear";
let busy = false;

const tell = (severity, detail) => app.extensionManager.toast.add({ severity, summary: TITLE, detail, life: 6000 });

async function fetchPlan(nodes) {
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify({ nodes }) };
  const response = await api.fetchApi("/sear/convert", request);
  if (response.status === 400) throw new Error((await response.json()).error);
  if (!response.ok) throw new Error(`The server answered ${response.status}. Restart ComfyUI, and reload the page.`);
  return response.json();
}

async function convert() {
  const shown = describe(app.rootGraph);
  const plan = await fetchPlan(shown.nodes);
  const chosen = await askAbout(TITLE, plan, shown.places);
  if (!chosen) return;
  // Undo and other shortcuts still work behind a dialog.
  const now = describe(app.rootGraph);
  if (JSON.stringify(now.nodes) !== JSON.stringify(shown.nodes)) {
    throw new Error("The workflow changed after the plan was made. Run the command again.");
  }
  await applyPlan(plan.changes, chosen, now.places);
  tell("success", "Done. Undo brings the earlier workflow back.");
}

app.registerExtension({
  name: "Sear.Convert",
  init() {
    document.head.append(element("link", { rel: "stylesheet", href: new URL("convert/dialog.css", import.meta.url) }));
  },
  commands: [
    {
      id: "Sear.Convert",
      label: TITLE,
      icon: "pi pi-bolt",
      async function() {
        if (busy) return;
        busy = true;
        try {
          await convert();
        } catch (error) {
          tell("error", `Nothing was converted. ${error.message}`);
        } finally {
          busy = false;
        }
      },
    },
  ],
  menuCommands: [{ path: ["Edit"], commands: ["Sear.Convert"] }],
});
