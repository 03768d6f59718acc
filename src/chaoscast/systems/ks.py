"""The generalized Kuramoto-Sivashinsky equation."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from chaoscast.data.dataset import FloatArray
from chaoscast.errors import ChaoscastError, require_choice, require_integer, require_number
from chaoscast.runtime import memory
from chaoscast.systems import ks_schemes
from chaoscast.systems.system import Blocks, System

_INTEGRATORS = {
    "etdrk4": ks_schemes.integrate_etdrk4,
    "finite-difference": ks_schemes.integrate_finite_difference,
}


@dataclass(frozen=True)
class KS(System):
    """The Kuramoto-Sivashinsky equation with dispersion and forcing, periodic on [0, L).

    u_t + u_xx + γ u_xxx + u_xxxx + u u_x = μ cos(2πx / λ)

    Parameters
    ----------
    length : float, default 22.0
        Domain length L. Chaos begins near L = 22.
    points : int, default 64
        Number of grid points, at least 8. About 2.5 per unit of length resolve the solution.
    dispersion : float, default 0.0
        γ. Chaos weakens above about 0.1.
    scheme : {"etdrk4", "finite-difference"}, default "etdrk4"
        "etdrk4" is spectral and fourth order in time, with steps of at most 0.025.
        "finite-difference" is second order in space, with semi-implicit Euler steps of at most
        0.001, as in Alam, Ott and Timofeyev. ``simulate(initial="two-cosines")`` draws their
        initial conditions.
    forcing : float, default 0.0
        Forcing amplitude μ. Pathak et al. use μ = 0.01 with λ = 100.
    forcing_wavelength : float, optional
        λ, which must divide ``length``. The default is ``length``.

    Examples
    --------
    >>> KS(length=22, points=64).simulate(100, dt=0.25, trajectories=2).shape
    (2, 100, 64)
    """

    length: float = 22.0
    points: int = 64
    dispersion: float = 0.0
    scheme: Literal["etdrk4", "finite-difference"] = "etdrk4"
    forcing: float = 0.0
    forcing_wavelength: float | None = None

    transient = 250.0
    conserves_mean = True
    max_batch_size = ks_schemes.MAX_BATCH_SIZE

    def __post_init__(self) -> None:
        require_number("length", self.length, greater_than=0)
        require_integer("points", self.points, 8)
        require_number("dispersion", self.dispersion)
        require_choice("scheme", self.scheme, _INTEGRATORS)
        require_number("forcing", self.forcing)
        memory.require_memory(4000 * int(self.points), f"points={self.points}", "reduce points")
        if (wavelength := self.forcing_wavelength) is not None:
            periods = self.length / require_number("forcing_wavelength", wavelength, greater_than=0)
            if abs(periods - round(periods)) > 1e-6 * periods:
                raise ChaoscastError(
                    f"forcing_wavelength={wavelength:g} must divide length={self.length:g}, "
                    "so that the forcing is periodic"
                )
        object.__setattr__(self, "max_step", 0.025 if self.scheme == "etdrk4" else 0.001)

    @property
    def x(self) -> FloatArray:
        """Grid coordinates, of shape (points,)."""
        return np.arange(self.points) * (self.length / self.points)

    @property
    def unstable_modes(self) -> int:
        """Number of Fourier modes that grow in the linearized equation."""
        return math.floor(self.length / (2 * math.pi))

    @property
    def most_unstable_mode(self) -> float:
        """Mode number with the largest linear growth rate, not rounded."""
        return self.length / (2 * math.sqrt(2) * math.pi)

    def coordinates(self) -> dict[str, Any]:
        return {"x": self.x}

    def random_state(self, rng: np.random.Generator) -> FloatArray:
        spectrum = np.zeros(self.points // 2 + 1, complex)
        count = min(max(self.unstable_modes, 1), len(spectrum) - 2)
        spectrum[1 : count + 1] = rng.normal(size=(count, 2)) @ [1, 1j] / math.sqrt(8 * count)
        return np.fft.irfft(spectrum, self.points, norm="forward")

    def draw_named_state(self, name: str, rng: np.random.Generator) -> FloatArray:
        require_choice("initial", name, ["two-cosines"])
        amplitudes, half_periods = rng.uniform(size=2), rng.integers(1, 7, size=2)
        return amplitudes @ np.cos(np.outer(half_periods, self.x) * math.pi / self.length)

    def integrate_blocks(self, states: FloatArray, h: float, substeps: int, blocks: Blocks) -> None:
        wavelength = self.forcing_wavelength or self.length
        parameters = self.length, self.points, self.dispersion, self.forcing, wavelength, h
        _INTEGRATORS[self.scheme](ks_schemes.Discretization(*parameters), states, substeps, blocks)

    def get_divergence_advice(self) -> str:
        if self.points < 2 * self.length:
            return f"the grid is too coarse; increase points to {math.ceil(2.5 * self.length)}"
        return super().get_divergence_advice()
