"""The block types, and their decoders in torch."""
