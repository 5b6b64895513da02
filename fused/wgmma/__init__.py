"""The main loop that Sear's CUDA kernels share, for Hopper's tensor cores, and the sizes of its tiles."""
