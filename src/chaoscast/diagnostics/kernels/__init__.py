"""Numba kernels of the statistics."""
