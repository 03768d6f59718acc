"""The complex Ginzburg-Landau equation in two dimensions."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from chaoscast.data.dataset import FloatArray
from chaoscast.errors import require_integer, require_number
from chaoscast.runtime import memory
from chaoscast.systems.integrating_factor import Modes, iterate_samples
from chaoscast.systems.system import Blocks, System


@dataclass(frozen=True)
class GinzburgLandau(System):
    """The complex Ginzburg-Landau equation on a periodic square.

    A_t = A + (1 + i b) ∇²A - (1 + i c) |A|² A

    A state has the dimensions (variable, y, x), with the "real" and "imag" parts of A as variables.
    Plane waves are unstable if 1 + b c < 0, and the defaults give defect turbulence.

    Parameters
    ----------
    length : float, default 32.0
        Side length of the domain.
    side : int, default 32
        Grid points per axis, at least 4. One per unit of length resolves the solution.
    b : float, default 2.0
        Linear dispersion.
    c : float, default -1.0
        Nonlinear dispersion.

    Examples
    --------
    >>> GinzburgLandau(length=16, side=16).simulate(10).shape
    (10, 2, 16, 16)
    """

    length: float = 32.0
    side: int = 32
    b: float = 2.0
    c: float = -1.0

    max_step = 0.05
    max_batch_size = 1

    def __post_init__(self) -> None:
        require_number("length", self.length, greater_than=0)
        require_number("b", self.b)
        require_number("c", self.c)
        side = require_integer("side", self.side, 4)
        memory.require_memory(400 * side**2, f"side={side}", "reduce side")
        object.__setattr__(self, "points", 2 * side**2)

    def coordinates(self) -> dict[str, Any]:
        axis = np.arange(self.side) * (self.length / self.side)
        return {"variable": ["real", "imag"], "y": axis, "x": axis}

    def random_state(self, rng: np.random.Generator) -> FloatArray:
        return rng.normal(0, 0.1, self.points)

    def integrate_blocks(self, states: FloatArray, h: float, substeps: int, blocks: Blocks) -> None:
        from scipy.fft import fft2, ifft2

        def compute_nonlinear(modes: Modes) -> Modes:
            a = ifft2(modes)
            return fft2(-(1 + 1j * self.c) * (a.real**2 + a.imag**2) * a)

        k = 2 * np.pi * np.fft.fftfreq(self.side, self.length / self.side)
        linear = 1 - (1 + 1j * self.b) * (k[:, None] ** 2 + k**2)
        components = states.reshape(-1, 2, self.side, self.side)
        initial = fft2(components[:, 0] + 1j * components[:, 1])
        samples = iterate_samples(initial, linear, compute_nonlinear, h, substeps)
        for block in blocks:
            for sample in block.swapaxes(0, 1):
                a = ifft2(next(samples)).reshape(len(sample), -1)
                sample[...] = np.hstack([a.real, a.imag])
