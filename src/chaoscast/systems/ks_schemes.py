"""The two time-stepping schemes of the Kuramoto-Sivashinsky equation.

Packed coefficients depend on the processor's vector width. They are therefore cached in this
module, once per process, and are never part of an object that could be pickled.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from chaoscast.backends.cpu.kernels.cache_lines import allocate_aligned
from chaoscast.data.dataset import FloatArray
from chaoscast.systems.kernels import etdrk4, finite_difference, polyphase

_CONTOUR = np.exp(2j * np.pi * (np.arange(32) + 0.5) / 32)
MAX_BATCH_SIZE = finite_difference.LANE_COUNT


class Discretization(NamedTuple):
    """The parameters that determine a scheme's coefficients."""

    length: float
    point_count: int
    dispersion: float
    forcing: float
    wavelength: float
    h: float

    def compute_forcing(self) -> FloatArray:
        """Return the forcing term at each grid point."""
        x = np.arange(self.point_count) * (self.length / self.point_count)
        return self.forcing * np.cos(2 * np.pi * x / self.wavelength)


def integrate_etdrk4(
    problem: Discretization, states: FloatArray, substeps: int, blocks: Iterable[FloatArray]
) -> None:
    """Implement ``System.integrate_blocks`` with the spectral scheme."""
    plan, layout, coefficients = _build_etdrk4(problem)
    spectra = layout.pack_spectra(np.fft.rfft(states, norm="forward"))
    work = allocate_aligned((7, *spectra.shape[1:]), np.float64)
    for block in blocks:
        packed = np.empty((len(spectra), block.shape[1], *spectra.shape[1:]))
        etdrk4.integrate_states(plan, coefficients, spectra, work, substeps, packed)
        samples = layout.unpack_spectra(packed)[: len(block)]
        block[...] = np.fft.irfft(samples, problem.point_count, norm="forward")


def integrate_finite_difference(
    problem: Discretization, states: FloatArray, substeps: int, blocks: Iterable[FloatArray]
) -> None:
    """Implement ``System.integrate_blocks`` with explicit fluxes and implicit linear terms."""
    operands = _build_finite_difference(problem)
    u = allocate_aligned((problem.point_count, MAX_BATCH_SIZE), np.float64)
    u[:, : len(states)] = states.T
    for block in blocks:
        samples = np.empty(block.shape)
        finite_difference.integrate_states(*operands, u, substeps, samples)
        block[...] = samples


@lru_cache(maxsize=32)
def _build_etdrk4(
    problem: Discretization,
) -> tuple[polyphase.PolyphasePlan, polyphase.SpectrumLayout, etdrk4.Coefficients]:
    """If the FFT does not support ``point_count``, u² is formed on the next supported grid."""
    plan, h = polyphase.plan_polyphase_fft(problem.point_count), problem.h
    modes = np.arange(problem.point_count // 2 + 1)
    k = 2 * np.pi / problem.length * modes
    odd_k = np.where(2 * modes == problem.point_count, 0, k)  # odd derivatives vanish at Nyquist
    rate = h * (k**2 - k**4 + 1j * problem.dispersion * odd_k**3)
    g = -0.5j * odd_k / (4 * plan.fft.size * plan.phase_count)

    # Kassam and Trefethen's contour mean avoids cancellation near 0. With dispersion the rate is
    # complex, so the full circle is needed. Far from 0 the contour's radius is 0.
    z = rate[:, None] + np.where(np.abs(rate) < 0.5, 1, 0)[:, None] * _CONTOUR

    def average_contour(numerator: FloatArray, power: int) -> FloatArray:
        return h * (numerator / z**power).mean(axis=1)

    stage_weight = average_contour(np.exp(z / 2) - 1, 1)
    forcing = np.fft.rfft(problem.compute_forcing(), norm="forward")
    coefficients = etdrk4.Coefficients(
        full_step=np.exp(rate),
        half_step=np.exp(rate / 2),
        stage_weight=g * stage_weight,
        first_weight=g * average_contour(np.exp(z) * (4 - 3 * z + z**2) - 4 - z, 3),
        middle_weight=2 * g * average_contour(np.exp(z) * (z - 2) + 2 + z, 3),
        last_weight=g * average_contour(np.exp(z) * (4 - z) - 4 - 3 * z - z**2, 3),
        half_forcing=stage_weight * forcing,
        full_forcing=average_contour(np.exp(z) - 1, 1) * forcing,
    )
    # The packed state includes layout.factors, so every additive term must include them too.
    layout = polyphase.SpectrumLayout(plan, len(modes))
    factors = 2 * [np.sign(layout.factors)] + 6 * [layout.factors]
    arranged = map(layout.arrange_modes, coefficients, factors, strict=True)
    return plan, layout, etdrk4.Coefficients(*map(polyphase.tile_lanes, arranged))


@lru_cache(maxsize=32)
def _build_finite_difference(
    problem: Discretization,
) -> tuple[finite_difference.CyclicFactors, float, FloatArray]:
    """Return the factors of the implicit matrix, the flux weight and the forcing per step.

    The circulant matrix has a positive definite symmetric part, so elimination needs no pivoting.
    """
    from scipy.linalg import solve_banded

    h, dx, size = problem.h, problem.length / problem.point_count, problem.point_count - 2
    stencil = np.array([0, 0, 1, 0, 0]) + h * (
        np.array([0, 1, -2, 1, 0]) / dx**2
        + problem.dispersion * np.array([-1, 2, 0, -2, 1]) / (2 * dx**3)
        + np.array([1, -4, 6, -4, 1]) / dx**4
    )
    lower, upper = np.zeros((size, 2)), np.zeros((size, 3))
    for i in range(size):
        row = stencil.copy()
        for lag in range(min(i, 2), 0, -1):
            lower[i, lag - 1] = row[2 - lag] / upper[i - lag, 0]
            row[2 - lag : 5 - lag] -= lower[i, lag - 1] * upper[i - lag]
        upper[i] = row[2:]
    first_row = np.roll(np.pad(stencil, (0, size - 3)), -2)
    last_rows = np.array([np.roll(first_row, i) for i in (size, size + 1)])
    last_columns = np.array([np.roll(first_row[::-1], i + 1) for i in (size, size + 1)]).T
    correction = -solve_banded((2, 2), np.tile(stencil[::-1, None], size), last_columns[:size])
    correction[np.abs(correction) < 1e-30] = 0  # subnormal numbers are slow
    schur = last_rows[:, size:] + last_rows[:, :size] @ correction
    border_points = np.r_[0, 1, size - 2 : size + 2]
    factors = finite_difference.CyclicFactors(
        lower=-lower,
        upper=np.column_stack([np.ones(size), -upper[:, 1:]]) / upper[:, :1],
        border_points=border_points,
        border=np.linalg.solve(schur, np.hstack([-last_rows[:, border_points[:4]], np.eye(2)])),
        correction=np.ascontiguousarray(correction),
    )
    return factors, h / (6 * dx), h * problem.compute_forcing()
