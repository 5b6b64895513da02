"""From a file to a ComfyUI model: one module for each loader, and the checks that they share."""
