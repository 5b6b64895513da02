"""A VAE's convolutions, and the norms and padding before them."""
