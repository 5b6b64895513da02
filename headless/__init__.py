"""Starts a ComfyUI process, and talks to one. Nothing here imports ComfyUI as it loads."""
