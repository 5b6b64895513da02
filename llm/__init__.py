"""The language-model decoder: weights, cache, the token step and its graph, the tokenizer. Imports no ComfyUI."""
