"""Making a GGUF file: a `Model` from files or from ComfyUI, a type for each of its weights, and the writing."""
