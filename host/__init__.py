"""Everything that runs inside ComfyUI. Installed stubs import `stub`, which imports none of ComfyUI as it loads."""
