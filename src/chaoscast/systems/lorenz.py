"""The Lorenz systems of 1963 and 1996."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from chaoscast.data.dataset import FloatArray
from chaoscast.errors import require_integer, require_number
from chaoscast.systems.kernels.lorenz import integrate_states
from chaoscast.systems.system import Blocks, System


class _LorenzSystem(System):
    """Integration by the compiled Runge-Kutta kernel, which takes ``_parameter_names``' values."""

    _parameter_names: tuple[str, ...]
    max_step = 0.0025
    max_batch_size = 8

    def __post_init__(self) -> None:
        for name in self._parameter_names:
            require_number(name, getattr(self, name))

    def integrate_blocks(self, states: FloatArray, h: float, substeps: int, blocks: Blocks) -> None:
        parameters = np.array([getattr(self, name) for name in self._parameter_names], np.float64)
        for block in blocks:
            samples = np.empty(block.shape)
            integrate_states(parameters, h, substeps, states, np.empty((3, self.points)), samples)
            block[...] = samples


@dataclass(frozen=True)
class Lorenz63(_LorenzSystem):
    """The Lorenz convection model. Sample it with ``dt`` from 0.01 to 0.05.

    x' = σ (y - x), y' = x (ρ - z) - y, z' = x y - β z

    Parameters
    ----------
    sigma : float, default 10.0
        Prandtl number σ.
    rho : float, default 28.0
        Scaled Rayleigh number ρ.
    beta : float, default 8/3
        Geometric factor β.

    Examples
    --------
    >>> Lorenz63().simulate(100, dt=0.02).dims
    ('time', 'variable')
    """

    sigma: float = 10.0
    rho: float = 28.0
    beta: float = 8 / 3

    points = 3
    transient = 50.0
    _parameter_names = ("sigma", "rho", "beta")

    def coordinates(self) -> dict[str, Any]:
        return {"variable": ["x", "y", "z"]}

    def random_state(self, rng: np.random.Generator) -> FloatArray:
        return rng.normal([0, 0, self.rho], 5)


@dataclass(frozen=True)
class Lorenz96(_LorenzSystem):
    """The Lorenz-96 model on a ring. Sample it with ``dt`` from 0.01 to 0.05.

    u_k' = (u_{k+1} - u_{k-2}) u_{k-1} - u_k + F

    Parameters
    ----------
    points : int, default 40
        Number of variables, at least 4.
    forcing : float, default 8.0
        F. The model is chaotic at 8 and at 10.

    Examples
    --------
    >>> Lorenz96(points=40).simulate(100, dt=0.05).shape
    (100, 40)
    """

    points: int = 40
    forcing: float = 8.0

    transient = 20.0
    _parameter_names = ("forcing",)

    def __post_init__(self) -> None:
        require_integer("points", self.points, 4)
        super().__post_init__()

    def random_state(self, rng: np.random.Generator) -> FloatArray:
        return rng.normal(self.forcing / 4, 1, self.points)
