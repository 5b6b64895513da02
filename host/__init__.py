"""Everything that knows ComfyUI.

`locate`, `server` and this file import none of it, so they also work before ComfyUI is on the path.
"""
