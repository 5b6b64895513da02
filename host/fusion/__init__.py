"""Replaces ComfyUI's code for blocks and VAEs with Sear's, where that has been checked."""
