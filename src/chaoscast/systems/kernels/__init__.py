"""Numba kernels of the integrators."""
