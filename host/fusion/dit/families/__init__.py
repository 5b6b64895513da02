"""Each module here adapts one family of transformer blocks, in whichever model they are, and provides:

- `BLOCKS`, their classes;
- `replacement(path, block, steps)`, how to take one over, or None if the switches leave nothing to fuse in it.
"""
