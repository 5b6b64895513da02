"""Saving a MODEL as GGUF, and gathering the importance that guides it."""
