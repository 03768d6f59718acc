"""Fourth-order Runge-Kutta in Fourier space, with the linear terms as an integrating factor."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

type Modes = NDArray[np.complex128]


def iterate_samples(
    modes: Modes,
    linear: NDArray[np.inexact],
    compute_nonlinear: Callable[[Modes], Modes],
    h: float,
    substeps: int,
) -> Iterator[Modes]:
    """Integrate û' = linear û + compute_nonlinear(û), and yield û after every ``substeps``."""
    half_step = np.exp(h / 2 * linear)
    while True:
        for _ in range(substeps):
            midpoint, k1 = half_step * modes, half_step * compute_nonlinear(modes)
            k2 = compute_nonlinear(midpoint + h / 2 * k1)
            k3 = compute_nonlinear(midpoint + h / 2 * k2)
            k4 = compute_nonlinear(half_step * (midpoint + h * k3))
            modes = half_step * (midpoint + h / 6 * (k1 + 2 * (k2 + k3))) + h / 6 * k4
        yield modes
