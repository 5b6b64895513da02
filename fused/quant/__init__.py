"""Decoding GGUF blocks."""
