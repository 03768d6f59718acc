"""The solvers and the statistic that ``speed.py`` times, and their reference implementations."""

from collections.abc import Callable
from functools import partial

import numpy as np
from common import time_call

import chaoscast as cc
from chaoscast.experiments import presets

SPECTRAL_KS = cc.KS(22, 256)
TIME_STEP = 0.025


def select_initial_states(data: np.ndarray, trajectory_count: int) -> np.ndarray:
    return data[0, : 100 * trajectory_count : 100]


def time_chaoscast_solver(system: cc.KS, trajectory_count: int, data: np.ndarray) -> float:
    """Return the seconds per sample of dt = 0.25."""
    simulate = partial(system.simulate, initial=select_initial_states(data, trajectory_count))
    simulate(2)
    return time_call(lambda: simulate(401), 3) / 400


def time_peer_solver(integrate: Callable[[np.ndarray], np.ndarray], initial: np.ndarray) -> float:
    """Time 100 samples, whose error must be under twice chaoscast's at the same time step."""
    reference, chaoscast_result = (
        SPECTRAL_KS.simulate(101, initial=initial, substeps=substep_count).values[:, -1]
        for substep_count in (80, 10)
    )
    tolerance = 2 * np.abs(chaoscast_result - reference).max()
    assert np.abs(integrate(initial) - reference).max() < tolerance
    return time_call(lambda: integrate(initial), 3) / 100


def time_scipy_etdrk4(trajectory_count: int, data: np.ndarray) -> float:
    """ETDRK4 with ``scipy.fft``, on one thread or on all, whichever is faster."""
    from scipy import fft

    wavenumbers = 2 * np.pi / 22 * np.arange(129)
    exponents = TIME_STEP * (wavenumbers**2 - wavenumbers**4)
    z = exponents[:, None] + np.exp(1j * np.pi * (np.arange(32) + 0.5) / 32)
    propagator, half_propagator = np.exp(exponents), np.exp(exponents / 2)
    stage_weight, first_weight, middle_weight, last_weight = (
        -0.5j * wavenumbers * TIME_STEP * integrand.mean(axis=1).real
        for integrand in (
            (np.exp(z / 2) - 1) / z,
            (np.exp(z) * (4 - 3 * z + z**2) - 4 - z) / z**3,
            2 * (np.exp(z) * (z - 2) + 2 + z) / z**3,
            (np.exp(z) * (4 - z) - 4 - 3 * z - z**2) / z**3,
        )
    )

    def integrate_ks(worker_count: int, initial: np.ndarray) -> np.ndarray:
        def transform_square(modes: np.ndarray) -> np.ndarray:
            return fft.rfft(fft.irfft(modes, workers=worker_count) ** 2, workers=worker_count)

        modes = fft.rfft(initial)
        for _ in range(1000):
            linear_half_step, term_1 = half_propagator * modes, transform_square(modes)
            midpoint = linear_half_step + stage_weight * term_1
            term_2 = transform_square(midpoint)
            term_3 = transform_square(linear_half_step + stage_weight * term_2)
            term_4 = transform_square(
                half_propagator * midpoint + stage_weight * (2 * term_3 - term_1)
            )
            modes = (
                propagator * modes
                + first_weight * term_1
                + middle_weight * (term_2 + term_3)
                + last_weight * term_4
            )
        return fft.irfft(modes)

    initial = select_initial_states(data, trajectory_count)
    return min(time_peer_solver(partial(integrate_ks, count), initial) for count in (1, -1))


def time_exponax_etdrk4(trajectory_count: int, data: np.ndarray) -> float:
    import jax

    jax.config.update("jax_enable_x64", True)
    import exponax

    stepper = exponax.stepper.KuramotoSivashinskyConservative(1, 22.0, 256, TIME_STEP, order=4)
    # RepeatedStepper stays in Fourier space between samples.
    integrate_ks = jax.jit(jax.vmap(exponax.repeat(exponax.RepeatedStepper(stepper, 10), 100)))
    return time_peer_solver(
        lambda initial: np.array(integrate_ks(initial[:, None]))[:, 0],
        select_initial_states(data, trajectory_count),
    )


def time_numpy_finite_differences(data: np.ndarray) -> float:
    """The paper's scheme, with the implicit part by FFT or dense inverse, whichever is faster."""
    initial, spacing, time_step, step_count = select_initial_states(data, 30), 22 / 256, 0.001, 2500
    laplacian_symbol = (2 * np.cos(2 * np.pi * np.arange(129) / 256) - 2) / spacing**2
    gain = 1 / (1 + time_step * (laplacian_symbol + laplacian_symbol**2))

    def solve_by_fft(u: np.ndarray) -> np.ndarray:
        return np.fft.irfft(np.fft.rfft(u) * gain)

    inverse = solve_by_fft(np.eye(256))
    expected = presets.transfer_paper_system(22).simulate(11, initial=initial).values[:, -1]

    def integrate_ks(solve_implicit: Callable[[np.ndarray], np.ndarray]) -> None:
        u = initial
        for _ in range(step_count):
            left, right = np.roll(u, 1, 1), np.roll(u, -1, 1)
            u = solve_implicit(u + time_step / (6 * spacing) * (left - right) * (left + u + right))
        np.testing.assert_allclose(u, expected, atol=1e-8)

    implicit_solvers = (solve_by_fft, lambda u: u @ inverse)
    return min(time_call(partial(integrate_ks, solver), 3) for solver in implicit_solvers) / 10


def time_correlation_dimension(data: np.ndarray) -> float:
    cc.correlation_dimension(cc.Lorenz63().simulate(5000, 0.05))
    return time_call(lambda: cc.correlation_dimension(data[0, :20_000]))


def time_scipy_distances(data: np.ndarray) -> float:
    """Time the pairwise distances only, without counting them by radius."""
    from scipy.spatial.distance import pdist

    return time_call(lambda: pdist(data[0, :20_000], "sqeuclidean"))
