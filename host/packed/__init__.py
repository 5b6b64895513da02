"""Layers whose weights stay in their GGUF blocks, and how ComfyUI's patcher loads, moves and patches them."""
