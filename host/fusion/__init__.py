"""Replaces parts of ComfyUI's models with fused ones, where that is shown to give the same result.

A `Patch` runs a `Replacement`. Before each run, `refusals.py` and `source.py` look at the block and at the
host's code behind it, and the replacement's trial compares the two. `notes.py` tells the user what came of it.
"""
