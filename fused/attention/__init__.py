"""Attention over whole sequences: torch's exact kernels, other libraries', and Sear's in 8 bits."""
