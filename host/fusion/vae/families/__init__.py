"""Each module here adapts one family of VAEs, and provides, for a `first_stage_model`:

- `family(model)`, its name in the report, or None if it is of another family;
- `native(model)`, whether this ComfyUI fuses it itself;
- `replacements(model, fusion)`, the methods to take over.
"""
