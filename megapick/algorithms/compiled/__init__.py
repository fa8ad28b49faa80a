"""Kernels of our own: one library in C for any size, and the Python that divides the work."""
