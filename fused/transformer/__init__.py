"""The elementwise work of a diffusion transformer's block."""
