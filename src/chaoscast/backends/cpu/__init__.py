"""The CPU back end: weight packing, thread scheduling and Numba kernels."""
