"""The rules of Convert to Sear, for the editor and the command alike. Nothing here imports ComfyUI or torch."""
