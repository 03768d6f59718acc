"""Two-dimensional Kolmogorov flow."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from chaoscast.data.dataset import FloatArray
from chaoscast.errors import require_integer, require_number
from chaoscast.runtime import memory
from chaoscast.systems.integrating_factor import Modes, iterate_samples
from chaoscast.systems.system import Blocks, System


@dataclass(frozen=True)
class Kolmogorov(System):
    """Incompressible flow on a periodic square of side 2π, driven by the force sin(n y) along x.

    ω_t + u ω_x + v ω_y = ∇²ω / Re - α ω - n cos(n y)

    A state is the vorticity ω = v_x - u_y, with the dimensions (y, x). The solver is
    pseudo-spectral, and dealiased by the two-thirds rule.

    Parameters
    ----------
    side : int, default 64
        Grid points per axis, more than 3 n. 64 resolve Re = 40, and 128 resolve Re = 200.
    reynolds : float, default 40.0
        Reynolds number Re, the inverse of the viscosity. The defaults give a chaotic flow.
    drag : float, default 0.0
        Linear drag α, at least 0.
    forcing_wavenumber : int, default 4
        n, the number of periods of the force across the domain.

    Examples
    --------
    >>> Kolmogorov(side=32).simulate(10).dims
    ('time', 'y', 'x')
    """

    side: int = 64
    reynolds: float = 40.0
    drag: float = 0.0
    forcing_wavenumber: int = 4

    transient = 50.0
    conserves_mean = True  # the vorticity of a periodic velocity has zero mean
    max_batch_size = 1

    def __post_init__(self) -> None:
        require_number("reynolds", self.reynolds, greater_than=0)
        require_number("drag", self.drag, minimum=0)
        wavenumber = require_integer("forcing_wavenumber", self.forcing_wavenumber)
        side = require_integer("side", self.side, 3 * wavenumber + 1)
        memory.require_memory(400 * side**2, f"side={side}", "reduce side")
        object.__setattr__(self, "points", side**2)
        # Runge-Kutta is stable while h (|u| + |v|) side / 3 < 2.8. The estimate of that speed is
        # the laminar flow's at half the viscosity, since turbulence moves energy to large scales.
        peak_speed = 1 / (self.drag + wavenumber**2 / (2 * self.reynolds))
        object.__setattr__(self, "max_step", min(0.025, 8.4 / (side * peak_speed)))

    def coordinates(self) -> dict[str, Any]:
        axis = np.arange(self.side) * (2 * np.pi / self.side)
        return {"y": axis, "x": axis}

    def random_state(self, rng: np.random.Generator) -> FloatArray:
        state = rng.normal(size=self.points)
        return state - state.mean()

    def integrate_blocks(self, states: FloatArray, h: float, substeps: int, blocks: Blocks) -> None:
        from scipy.fft import irfft2, rfft2

        side, n, shape = self.side, self.forcing_wavenumber, (self.side, self.side)
        kx, ky = np.meshgrid(np.arange(side // 2 + 1), np.rint(np.fft.fftfreq(side) * side))
        k_squared, is_resolved = kx**2 + ky**2, 3 * np.maximum(kx, np.abs(ky)) < side
        velocity_operator = is_resolved * np.array([1j * ky, -1j * kx]) / np.maximum(k_squared, 1)
        # -u·∇ω = (∂yy - ∂xx)(u v) + ∂xy(u² - v²), which takes four transforms instead of five.
        shear_operator, normal_operator = is_resolved * (kx**2 - ky**2), is_resolved * -kx * ky
        source = -n * side**2 / 2 * ((kx == 0) & (np.abs(ky) == n))

        def compute_nonlinear(modes: Modes) -> Modes:
            u, v = irfft2(velocity_operator[:, None] * modes, shape)
            return source + shear_operator * rfft2(u * v) + normal_operator * rfft2(u * u - v * v)

        linear = -k_squared / self.reynolds - self.drag
        initial = rfft2(states.reshape(-1, *shape))
        samples = iterate_samples(initial, linear, compute_nonlinear, h, substeps)
        for block in blocks:
            for sample in block.swapaxes(0, 1):
                sample[...] = irfft2(next(samples), shape).reshape(sample.shape)
