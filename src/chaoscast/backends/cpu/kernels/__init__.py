"""Numba kernels on plain arrays. They allocate nothing, check no bounds and release the GIL.

A *lane* is one row of a batch: one tile of one ensemble member, or one time step in training.
Integer arguments are written ``np.intp(0)`` where a literal would compile another specialization.
"""
