// ComfyUI fits a template into the window, which on a small one is too far out for the canvas to draw any text.
import { app } from "../../scripts/app.js";

let view = null;

app.registerExtension({
  name: "Sear.Templates",
  beforeConfigureGraph({ extra }) {
    view = extra?.searTemplate ? structuredClone(extra.ds) : null;
    delete extra?.searTemplate; // from here on it is the user's workflow
  },
  afterConfigureGraph() {
    if (view && app.canvas.ds.scale < view.scale) Object.assign(app.canvas.ds, view);
  },
});
