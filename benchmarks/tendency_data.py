"""Data for tendency.py, from solvers that share no code with the model.

Usage: tendency_data.py DIRECTORY [NAME ...]. It needs apebench, exponax and dysts, and skips the
files that exist. Each file holds ``train`` and ``test``, of shape (trajectory, time, ...).
"""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.integrate import solve_ivp

Arrays = dict[str, Any]


def roll_out(step: Callable[[Any], Any], state: Any, transient: int, count: int) -> np.ndarray:
    import jax

    compiled, rows = jax.jit(lambda x: step(x)), []
    for _ in range(transient + count):
        rows.append(state := compiled(state))
    return np.array(rows[transient:])


def solve_ode(tendency: Callable[..., Any], state: Any, dt: float, count: int) -> np.ndarray:
    """The first 200 rows are discarded."""
    times = dt * np.arange(count + 200)
    options = {"method": "DOP853", "t_eval": times, "rtol": 1e-11, "atol": 1e-12}
    return solve_ivp(tendency, (0, times[-1]), state, **options).y.T[200:]


def split_rows(rows: np.ndarray, training_count: int, **extra: Any) -> Arrays:
    return {"train": rows[None, :training_count], "test": rows[None, training_count:], **extra}


def simulate_ks(length: float, points: int, dispersion: float, count: int) -> np.ndarray:
    import exponax
    import jax

    with jax.enable_x64():
        stepper = exponax.stepper.generic.GeneralConvectionStepper(
            1, length, points, 0.25 / 32, linear_coefficients=(0, 0, -1, -dispersion, -1), order=4
        )
        state = 0.1 * np.random.default_rng(0).normal(size=(1, points))
        step = exponax.RepeatedStepper(stepper, 32)
        return roll_out(step, state - state.mean(), 800, count)[:, 0]


def create_dispersion_pair() -> Arrays:
    source, target = (simulate_ks(60, 192, dispersion, 5000) for dispersion in (0, 0.1))
    return split_rows(target, 2000, source=source[None])


def create_lorenz96() -> Arrays:
    def compute_tendency(_: float, x: np.ndarray) -> np.ndarray:
        return (np.roll(x, -1) - np.roll(x, 2)) * np.roll(x, 1) - x + 8

    start = np.random.default_rng(0).normal(size=40)
    return split_rows(solve_ode(compute_tendency, start, 0.05, 5000), 2000)


def create_apebench(name: str, **options: Any) -> Arrays:
    """The scenario's own data, with 10 of its 30 test trajectories and 100 steps of each."""
    import apebench

    options = {"num_test_samples": 10, "test_temporal_horizon": 100} | options
    scenario = apebench.scenarios.scenario_dict[name](**options)
    train, test = scenario.get_train_data(), scenario.get_test_data()
    return {"train": np.array(train)[:, :, 0], "test": np.array(test)[:, :, 0]}


def create_kolmogorov_stepper(side: int, viscosity: float, drag: float, dt: float) -> Any:
    import exponax

    substeps = round(dt / 0.0125)
    stepper = exponax.stepper.KolmogorovFlowVorticity(
        2, 2 * np.pi, side, dt / substeps, diffusivity=viscosity, drag=-drag, order=4
    )
    return exponax.RepeatedStepper(stepper, substeps)


def create_kolmogorov(side: int, viscosity: float, drag: float, dt: float, is_cut: bool) -> Arrays:
    """On 32² points, after a spectral cutoff or by plain subsampling."""
    start = np.random.default_rng(0).normal(size=(1, side, side)).astype("f4")
    step = create_kolmogorov_stepper(side, viscosity, drag, dt)
    rows = roll_out(step, start - start.mean(), 400, 3600)[:, 0]
    if is_cut:
        is_kept = abs(np.fft.fftfreq(side, 1 / side)) < 16
        rows = np.fft.irfft2(np.fft.rfft2(rows) * np.outer(is_kept, is_kept[: side // 2 + 1]))
    return split_rows(rows[:, :: side // 32, :: side // 32], 2000)


def integrate_rk4(
    tendency: Callable[[Any], Any], state: Any, dt: float, substeps: int, count: int
) -> np.ndarray:
    h, rows = dt / substeps, []
    for _ in range(count + 300):
        for _ in range(substeps):
            a = tendency(state)
            b = tendency(state + h / 2 * a)
            c = tendency(state + h / 2 * b)
            state = state + h / 6 * (a + 2 * (b + c) + tendency(state + h * c))
        rows.append(state)
    return np.array(rows[300:])


def create_two_scale_lorenz96() -> Arrays:
    """The 36 slow variables, with 10 fast ones for each; h = 1, b = c = F = 10."""

    def compute_tendency(state: np.ndarray) -> np.ndarray:
        x, y = state[:36], state[36:]
        slow = (np.roll(x, -1) - np.roll(x, 2)) * np.roll(x, 1) - x + 10 - y.reshape(36, -1).sum(1)
        fast = 100 * np.roll(y, -1) * (np.roll(y, 1) - np.roll(y, -2)) - 10 * y + x.repeat(10)
        return np.concatenate([slow, fast])

    start = np.random.default_rng(0).normal(size=396) * np.repeat([3, 0.1], [36, 360])
    return split_rows(integrate_rk4(compute_tendency, start, 0.05, 12, 5000)[:, :36], 3000)


def create_barkley() -> Arrays:
    """The fast variable of Barkley's model with a cubic inhibitor, on a periodic 32² grid."""

    def compute_tendency(state: np.ndarray) -> np.ndarray:
        u, v = state
        laplacian = sum(np.roll(u, i, axis) for i in (1, -1) for axis in (0, 1)) - 4 * u
        return np.array([laplacian + 12 * u * (1 - u) * (u - (v + 0.06) / 0.75), u**3 - v])

    start = np.kron(np.random.default_rng(1).random((2, 4, 4)), np.ones((8, 8)))
    start[1] *= 0.5
    return split_rows(integrate_rk4(compute_tendency, start, 0.2, 8, 2500)[:, 0], 1500)


def create_double_pendulum() -> Arrays:
    """Angles and their rates, at an energy that is too low for a flip."""

    def compute_tendency(_: float, state: np.ndarray) -> list[float]:
        a, b, p, q = state
        sin, cos = np.sin(a - b), np.cos(a - b)
        f, g = -(q**2) * sin - 2 * np.sin(a), p**2 * sin - np.sin(b)
        return [p, q, (f - cos * g) / (2 - cos**2), (2 * g - cos * f) / (2 - cos**2)]

    return split_rows(solve_ode(compute_tendency, [1.2, -1.2, 0, 0], 0.1, 8000), 5000)


def create_convection() -> Arrays:
    """The temperature of convection in a porous layer at Ra = 1500, on 32 levels between walls."""
    from scipy import fft

    height, width, rayleigh = 32, 64, 1500
    h, k = 1 / (height + 1), np.pi * np.arange(width // 2 + 1)
    vertical = (2 / h * np.sin(np.pi * h / 2 * np.arange(1, height + 1)))[:, None] ** 2
    is_kept = np.arange(len(k)) < width / 2

    def compute_tendency(temperature: np.ndarray) -> np.ndarray:
        def differentiate_x(values: np.ndarray, order: int = 1) -> np.ndarray:
            return fft.irfft((1j * k) ** order * is_kept * fft.rfft(values))

        spectrum = fft.rfft(fft.dst(differentiate_x(temperature), 1, axis=0))
        stream = fft.idst(fft.irfft(spectrum / (vertical + k**2)), 1, axis=0)
        psi = np.pad(stream, [(1, 1), (0, 0)])
        full = np.vstack([np.ones(width), temperature, np.zeros(width)])
        u, w = (psi[2:] - psi[:-2]) / (2 * h), -differentiate_x(psi)
        flux = w * full
        advection = u * differentiate_x(temperature) + differentiate_x(u * temperature)
        advection += (w[1:-1] * (full[2:] - full[:-2]) + flux[2:] - flux[:-2]) / (2 * h)
        diffusion = np.diff(full, 2, axis=0) / h**2 + differentiate_x(temperature, 2)
        return diffusion / rayleigh - advection / 2

    start = 0.5 + 0.05 * np.random.default_rng(0).normal(size=(height, width))
    return split_rows(integrate_rk4(compute_tendency, start, 0.2, 6, 2000), 1200)


def create_dysts() -> Arrays:
    """2400 rows of each system at 100 a period. The first half is for development."""
    import dysts.flows
    from dysts.systems import get_attractor_list

    arrays = {}
    for name in get_attractor_list("continuous"):
        with warnings.catch_warnings(action="ignore"):
            system = getattr(dysts.flows, name)()
            options = {} if hasattr(system, "tau") else {"method": "LSODA", "rtol": 1e-11}
            rows = system.make_trajectory(2400, pts_per_period=100, **options)
        if rows is None or len(rows) < 2400:
            print(f"{name}: its own solver failed", flush=True)
        else:
            arrays[name] = rows
    return arrays


CREATORS: dict[str, Callable[[], Arrays]] = {
    "ks-200": lambda: split_rows(simulate_ks(200, 640, 0, 6000), 2000),
    "lorenz96": create_lorenz96,
    "apebench-ks-1d": partial(create_apebench, "diff_ks"),
    "apebench-ks-2d-32": partial(create_apebench, "diff_ks", num_spatial_dims=2, num_points=32),
    "kolmogorov-40": partial(create_kolmogorov, 64, 1 / 40, 0, 0.25, False),
    "kolmogorov-coarse": partial(create_kolmogorov, 128, 1 / 200, 0.1, 0.1, True),
    "dispersion": create_dispersion_pair,
    "two-scale-lorenz96": create_two_scale_lorenz96,
    "barkley": create_barkley,
    "double-pendulum": create_double_pendulum,
    "convection": create_convection,
    "dysts": create_dysts,
    "apebench-ks-2d": partial(create_apebench, "diff_ks", num_spatial_dims=2),
    "apebench-ks-3d": partial(create_apebench, "diff_ks", num_spatial_dims=3, num_points=32),
    "apebench-kolmogorov": partial(
        create_apebench,
        "phy_kolm_flow",
        num_spatial_dims=2,
        num_train_samples=4,
        num_test_samples=4,
    ),
}

if __name__ == "__main__":
    for name in sys.argv[2:] or CREATORS:
        if not (path := Path(sys.argv[1], f"{name}.npz")).exists():
            np.savez(path, **CREATORS[name]())
            print(f"Wrote {path}", flush=True)
