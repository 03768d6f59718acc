"""The data sets of ``suite.py``, and their split into a development and a sealed half.

Every record is simulated here with NumPy and SciPy, or bundled with statsmodels. None comes from
chaoscast's own systems. Chaotic trajectories differ between processors, so compare only scores
from one cache directory. Run this file to fill the cache; delete ``suite`` and ``results`` there
after changing a definition.
"""

import hashlib
import importlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from common import get_cache_path
from scipy import integrate, signal

type Half = Literal["development", "sealed"]
type Generator = Callable[[int], xr.DataArray]

HALVES: tuple[Half, ...] = ("development", "sealed")
DAYS_PER_YEAR = 365.2425


@dataclass(frozen=True)
class DatasetSpec:
    """One data set and its scoring parameters. Lengths, counts and periods are in rows."""

    name: str
    kind: str
    generate: Generator  # takes the number of rows
    training_length: int
    test_length: int
    step_count: int  # length of each forecast, and so the upper limit of the horizon
    lead_count: int  # the error is averaged over leads 1 to lead_count
    is_stochastic: bool = False  # has process or observation noise
    is_stationary: bool = True
    is_decaying: bool = False  # the true system converges to a fixed point
    periods: tuple[float, ...] = ()  # known cycles; given to the linear baselines only


# Labels and integrators


def label_series(values: Any, dt: float | str = 1.0) -> xr.DataArray:
    """Label (time, variable) values. A string ``dt`` is a pandas frequency, and gives dates."""
    values = np.asarray(values, float).reshape(len(values), -1)
    names = [f"x{index}" for index in range(values.shape[1])]
    return xr.DataArray(values, {"time": build_time_axis(len(values), dt), "variable": names})


def build_time_axis(row_count: int, dt: float | str) -> Any:
    if isinstance(dt, str):
        return pd.date_range("2001-01-01", periods=row_count, freq=dt)
    return dt * np.arange(row_count)


def label_stations(values: np.ndarray, dt: float | str, positions: np.ndarray) -> xr.DataArray:
    """Label (time, station) values with (station, 2) positions in the unit square."""
    coordinates = {
        "time": build_time_axis(len(values), dt),
        "station": [f"s{index:02}" for index in range(values.shape[1])],
        "lat": ("station", 40 + 10 * positions[:, 0]),
        "lon": ("station", 5 + 14 * positions[:, 1]),
    }
    return xr.DataArray(values, coordinates, ("time", "station"))


def integrate_ode(
    derivative: Callable[..., Any], initial: Any, dt: float, row_count: int, spinup: int = 500
) -> np.ndarray:
    """Integrate ``derivative(time, *state)`` and drop the first ``spinup`` rows."""
    times = dt * np.arange(spinup + row_count)
    return integrate.odeint(
        lambda state, time: derivative(time, *state.tolist()),
        initial,
        times,
        rtol=1e-10,
        atol=1e-12,
        mxstep=100_000,
    )[spinup:]


def simulate_flow(
    derivative: Callable[..., Any],
    initial: Sequence[float],
    dt: float,
    row_count: int,
    *,
    columns: Any = slice(None),
    spinup: int = 500,
    noise: float = 0.0,
) -> xr.DataArray:
    """Observe ``columns`` of an ODE, with noise as a fraction of each standard deviation."""
    values = integrate_ode(derivative, initial, dt, row_count, spinup)[:, columns]
    values += noise * values.std(axis=0) * np.random.default_rng(0).normal(size=values.shape)
    return label_series(values, dt)


def iterate_map(update: Callable[..., Any], initial: Any, row_count: int) -> np.ndarray:
    """Iterate ``update(*state)`` and drop the first 1000 rows."""
    states = [initial]
    for _ in range(row_count + 999):
        states.append(update(*states[-1]))
    return np.array(states[1000:], float)


def simulate_map(
    update: Callable[..., Any],
    initial: Sequence[float],
    row_count: int,
    columns: Any = slice(None),
) -> xr.DataArray:
    return label_series(iterate_map(update, initial, row_count)[:, columns])


def simulate_delay_equation(
    derivative: Callable[[float, float], float], delay: float, dt: float, row_count: int
) -> xr.DataArray:
    """Integrate ``derivative(current, delayed)`` by Heun's method, with 20 substeps a row."""
    substep_count, spinup = 20, 500
    step = dt / substep_count
    lag = round(delay / step)
    values = [0.9] * (lag + 1)
    for _ in range((row_count + spinup) * substep_count):
        slope = derivative(values[-1], values[-1 - lag])
        next_slope = derivative(values[-1] + step * slope, values[-lag])
        values.append(values[-1] + step * (slope + next_slope) / 2)
    return label_series(values[::substep_count][-row_count:], dt)


def sample_autoregression(rng: np.random.Generator, coefficients: Any, shape: Any) -> np.ndarray:
    """Sample an autoregression along axis 0, with unit innovations."""
    return signal.lfilter([1], [1, *(-np.atleast_1d(coefficients))], rng.normal(size=shape), axis=0)


# Right-hand sides


def evaluate_lorenz(time, x, y, z, rho=28.0):
    return 10 * (y - x), x * (rho - z) - y, x * y - 8 / 3 * z


def evaluate_rossler(time, x, y, z):
    return -y - z, x + 0.2 * y, 0.2 + z * (x - 5.7)


def evaluate_chua(time, x, y, z):
    diode_current = -5 / 7 * x - 3 / 14 * (abs(x + 1) - abs(x - 1))
    return 15.6 * (y - x - diode_current), x - y + z, -28 * y


def evaluate_thomas(time, x, y, z):
    return np.sin(y) - 0.18 * x, np.sin(z) - 0.18 * y, np.sin(x) - 0.18 * z


def evaluate_halvorsen(time, x, y, z):
    return [-1.4 * a - 4 * b - 4 * c - b * b for a, b, c in ((x, y, z), (y, z, x), (z, x, y))]


def evaluate_hyperchaotic_lorenz(time, x, y, z, w):
    return 10 * (y - x) + w, 28 * x - y - x * z, x * y - 8 / 3 * z, -y * z - w


def evaluate_lorenz84(time, x, y, z):
    return -y * y - z * z - 0.25 * (x - 8), x * y - 4 * x * z - y + 1, 4 * x * y + x * z - z


def evaluate_lorenz96(time, *state):
    padded = np.array([*state[-2:], *state, state[0]])
    return (padded[3:] - padded[:-3]) * padded[1:-2] - padded[2:-1] + 8


def evaluate_rikitake(time, x, y, z):
    return -2 * x + z * y, -2 * y + (z - 5) * x, 1 - x * y


def evaluate_hindmarsh_rose(time, x, y, z):
    return y - x**3 + 3 * x * x - z + 3.25, 1 - 5 * x * x - y, 0.006 * (4 * (x + 1.6) - z)


def evaluate_food_chain(time, x, y, z):
    """Hastings–Powell."""
    grazing, predation = 5 * x * y / (1 + 3 * x), 0.1 * y * z / (1 + 2 * y)
    return x * (1 - x) - grazing, grazing - predation - 0.4 * y, predation - 0.01 * z


def evaluate_coupled_van_der_pol(time, x, u, y, v):
    return u, (1 - x * x) * u - x + 0.2 * (y - x), v, (1 - y * y) * v - 2.6 * y + 0.2 * (x - y)


def evaluate_henon_heiles(time, x, y, u, v):
    return u, v, -x - 2 * x * y, -y - x * x + y * y


def evaluate_duffing(time, x, v):
    return v, x - x**3 - 0.3 * v + 0.5 * np.cos(1.2 * time)


def evaluate_forced_brusselator(time, x, y):
    return 0.4 + x * x * y - 2.2 * x + 0.08 * np.cos(0.852 * time), 1.2 * x - x * x * y


def evaluate_seasonal_epidemic(time, susceptible, log_exposed, log_infectious):
    """SEIR with a seasonal contact rate; time is in years."""
    exposed, infectious = np.exp(log_exposed), np.exp(log_infectious)
    incidence = 1800 * (1 + 0.28 * np.cos(2 * np.pi * time)) * susceptible * infectious
    return (
        0.02 * (1 - susceptible) - incidence,
        incidence / exposed - 35.86,
        35.84 * exposed / infectious - 100.02,
    )


def evaluate_damped_pendulum(time, angle, velocity):
    return velocity, -np.sin(angle) - 0.012 * velocity


def evaluate_wake(time, x, y, z):
    """Mean-field model of a cylinder wake, which spirals out to a limit cycle."""
    return 0.02 * x - y - 0.1 * x * z, x + 0.02 * y - 0.1 * y * z, -(z - x * x - y * y)


def evaluate_drifting_lorenz(time, x, y, z):
    return evaluate_lorenz(time, x, y, z, rho=28 + time / 30)


def evaluate_van_der_pol(time, x, v):
    return v, 3 * (1 - x * x) * v - x


COMPETITION_RATES = np.array([1, 0.72, 1.53, 1.27])
COMPETITION_MATRIX = np.array(
    [[1, 1.09, 1.52, 0], [0, 1, 0.44, 1.36], [2.33, 0, 1, 0.47], [1.21, 0.51, 0.35, 1]]
)


def evaluate_competition(time, *populations):
    return COMPETITION_RATES * populations * (1 - COMPETITION_MATRIX @ populations)


def apply_henon_map(x, y):
    return 1 - 1.4 * x * x + y, 0.3 * x


def apply_ikeda_map(x, y):
    angle = 0.4 - 6 / (1 + x * x + y * y)
    cosine, sine = np.cos(angle), np.sin(angle)
    return 1 + 0.9 * (x * cosine - y * sine), 0.9 * (x * sine + y * cosine)


def apply_tinkerbell_map(x, y):
    return x * x - y * y + 0.9 * x - 0.6013 * y, 2 * x * y + 2 * x + 0.5 * y


def apply_lozi_map(x, y):
    return 1 - 1.7 * abs(x) + y, 0.5 * x


def apply_rulkov_map(x, y):
    return 4.3 / (1 + x * x) + y, y - 0.001 * (x + 1.2)


def apply_logistic_map(rate, x):
    return (rate * x * (1 - x),)


# Records that need more than one call


def generate_three_tones(row_count: int) -> xr.DataArray:
    phases = np.outer(np.arange(row_count), [0.21, 0.21 * np.sqrt(2), 0.021 * np.pi])
    return label_series(np.tanh(np.sin(phases) @ [1.0, 0.7, 0.5]))


def generate_circle_map(row_count: int) -> xr.DataArray:
    angles = iterate_map(lambda angle: (angle + 3.85 - 0.7 * np.sin(angle),), [0.1], row_count)
    return label_series(np.hstack([np.cos(angles), np.sin(angles)]))


def generate_driven_pendulum(row_count: int) -> xr.DataArray:
    """The drive is one of the observed columns."""

    def evaluate_pendulum(time, angle, velocity):
        return velocity, -0.5 * velocity - np.sin(angle) + 1.2 * np.cos(2 * time / 3)

    angle, velocity = integrate_ode(evaluate_pendulum, [0.2, 0], 0.4, row_count).T
    drive = np.cos(2 * 0.4 * (500 + np.arange(row_count)) / 3)
    return label_series(np.column_stack([np.cos(angle), np.sin(angle), velocity, drive]), 0.4)


def generate_double_well(row_count: int) -> xr.DataArray:
    position, values = 1.0, []
    for increment in 0.55 * np.sqrt(0.02) * np.random.default_rng(1).normal(size=10 * row_count):
        position += 0.02 * (position - position**3) + increment
        values.append(position)
    return label_series(values[::10], 0.2)


def generate_vector_autoregression(row_count: int) -> xr.DataArray:
    rng = np.random.default_rng(2)
    modes = [sample_autoregression(rng, x, row_count) for x in ([1.7, -0.9], [0.9], [0.5, -0.6])]
    values = np.transpose(modes) @ rng.normal(size=(3, 5))
    return label_series(values + 0.5 * rng.normal(size=values.shape))


def generate_hourly_load(row_count: int) -> xr.DataArray:
    hours = np.arange(row_count)
    phase, is_weekend = 2 * np.pi * hours / 24, hours // 24 % 7 >= 5
    profile = (10 - 2 * np.cos(phase) - np.sin(2 * phase)) * np.where(is_weekend, 0.8, 1)
    anomaly = sample_autoregression(np.random.default_rng(3), [1.2, -0.25], row_count)
    return label_series(profile + 0.15 * anomaly, "h")


def generate_daily_sales(row_count: int) -> xr.DataArray:
    """A trend, and weekly and annual cycles, from under two years of training data."""
    rng, days = np.random.default_rng(4), np.arange(row_count)
    weekly_cycle = np.array([-4, -5, -3, -1, 4, 9, 0])[days % 7]
    mean = 100 + 0.03 * days + weekly_cycle + 10 * np.sin(2 * np.pi * days / DAYS_PER_YEAR)
    return label_series(mean + 2 * sample_autoregression(rng, 0.6, row_count), "D")


def generate_wandering_level(row_count: int) -> xr.DataArray:
    rng = np.random.default_rng(5)
    level = np.cumsum(0.1 * rng.normal(size=(row_count, 2)), axis=0)
    cycle = np.sin(2 * np.pi * np.arange(row_count)[:, None] / 17.3 + [0, 1])
    return label_series(level + cycle + 0.2 * rng.normal(size=level.shape))


def generate_rainfall(row_count: int) -> xr.DataArray:
    """Non-negative and zero on most days."""
    latent = 0.7 * sample_autoregression(np.random.default_rng(6), 0.7, row_count)
    season = 0.5 * np.cos(2 * np.pi * np.arange(row_count) / DAYS_PER_YEAR)
    return label_series(5 * np.maximum(latent + season - 0.3, 0) ** 1.5, "D")


def generate_population_counts(row_count: int) -> xr.DataArray:
    """Poisson counts of a Ricker population with process noise."""
    rng = np.random.default_rng(7)
    sizes = iterate_map(
        lambda x: (x * np.exp(2.6 * (1 - x) + rng.normal(0, 0.05)),), [0.5], row_count
    )
    return label_series(rng.poisson(200 * sizes))


def generate_saturated_sensor(row_count: int) -> xr.DataArray:
    return simulate_flow(evaluate_lorenz, [1, 2, 20], 0.04, row_count, columns=[0, 1]).clip(-12, 12)


def generate_walled_ks(row_count: int) -> xr.DataArray:
    """Kuramoto–Sivashinsky with u = u_x = 0 at both ends, by finite differences."""
    point_count, spacing = 47, 0.625
    identity = np.eye(point_count)
    upper, lower = np.eye(point_count, k=1), np.eye(point_count, k=-1)
    first, second = (upper - lower) / (2 * spacing), (upper - 2 * identity + lower) / spacing**2
    fourth = second @ second
    fourth[[0, -1], [0, -1]] += 2 / spacing**4
    linear = -second - fourth

    def evaluate_ks(time, *state):
        u = np.array(state)
        return linear @ u - (u * (first @ u) + first @ (u * u)) / 3

    initial = 0.1 * np.random.default_rng(8).normal(size=point_count)
    values = integrate_ode(evaluate_ks, initial, 0.5, row_count)
    positions = spacing * np.arange(1, point_count + 1)
    return xr.DataArray(values, {"time": build_time_axis(row_count, 0.5), "x": positions})


def generate_predator_prey_field(row_count: int) -> xr.DataArray:
    """The prey of a Rosenzweig–MacArthur reaction–diffusion system with no-flux boundaries."""
    point_count, spacing = 64, 2.5
    laplacian = np.eye(point_count, k=1) + np.eye(point_count, k=-1)
    laplacian = (laplacian - np.diag(laplacian.sum(axis=1))) / spacing**2

    def evaluate_populations(time, *state):
        prey, predator = np.reshape(state, (2, point_count))
        predation = prey * predator / (prey + 0.3)
        prey_rate = laplacian @ prey + prey * (1 - prey) - predation
        return np.concatenate([prey_rate, laplacian @ predator + 2 * predation - 0.6 * predator])

    initial = np.random.default_rng(9).uniform(0.05, 0.6, 2 * point_count)
    values = integrate_ode(evaluate_populations, initial, 1.0, row_count)[:, :point_count]
    positions = spacing * np.arange(point_count)
    return xr.DataArray(values, {"time": build_time_axis(row_count, 1.0), "x": positions})


def generate_map_lattice(row_count: int) -> xr.DataArray:
    def update_lattice(*state):
        mapped = 1 - 1.9 * np.square(state)
        return 0.7 * mapped + 0.15 * (np.roll(mapped, 1) + np.roll(mapped, -1))

    values = iterate_map(update_lattice, np.random.default_rng(10).uniform(-1, 1, 32), row_count)
    return xr.DataArray(values, {"time": np.arange(row_count), "x": np.arange(32)})


def generate_advected_tracer(row_count: int) -> xr.DataArray:
    """A regional 8 × 8 grid with a sheared wind, smooth random sources and a mean gradient."""
    rng, wind = np.random.default_rng(11), np.linspace(0.2, 0.8, 8)[:, None]
    kernel = np.exp(-(np.subtract.outer(range(8), range(8)) ** 2) / 4)
    values = np.zeros((row_count + 100, 8, 8))
    for row in range(1, len(values)):
        upwind = np.pad(values[row - 1], ((0, 0), (1, 0)))[:, :-1]
        source = kernel @ rng.normal(size=(8, 8)) @ kernel
        values[row] = 0.97 * ((1 - wind) * values[row - 1] + wind * upwind) + 0.1 * source
    coordinates = {"lat": 30.0 + 3 * np.arange(8), "lon": 10.0 + 3 * np.arange(8)}
    coordinates = {"time": build_time_axis(row_count, "6h")} | coordinates
    return xr.DataArray(values[100:] + 290 - 20 * wind, coordinates)


def generate_station_temperatures(row_count: int) -> xr.DataArray:
    rng = np.random.default_rng(12)
    positions = rng.uniform(size=(20, 2))
    # Anomalies travel east: each station is driven by the stations 0.25 to its west.
    offsets = positions[:, None] - positions
    transition = np.exp(-np.square(offsets - [0, 0.25]).sum(axis=-1) / 0.05)
    transition = 0.45 * np.eye(20) + 0.45 * transition / np.maximum(1, transition.sum(1))[:, None]
    factor = np.linalg.cholesky(np.exp(-np.linalg.norm(offsets, axis=-1) / 0.5))
    anomalies = iterate_map(
        lambda *state: transition @ state + factor @ rng.normal(size=20), np.zeros(20), row_count
    )
    season = np.cos(2 * np.pi * np.arange(row_count)[:, None] / DAYS_PER_YEAR)
    climatology = 15 - 8 * positions[:, 0] - (3 + 3 * positions[:, 1]) * season
    return label_stations(climatology + 1.5 * anomalies, "D", positions)


def generate_river_gauges(row_count: int) -> xr.DataArray:
    """Skewed runoff, routed with a delay through a binary tree of linear reservoirs."""
    rng = np.random.default_rng(13)
    storms = rng.normal(size=(row_count, 1)) + 0.6 * rng.normal(size=(row_count, 15))
    discharge = signal.lfilter([0.15], [1, -0.85], np.maximum(storms - 0.5, 0) ** 2, axis=0) + 0.1
    for gauge in range(14, 0, -1):
        discharge[:, (gauge - 1) // 2] += signal.lfilter(
            [0, 0, 0.5], [1, -0.5], discharge[:, gauge]
        )
    return label_series(discharge[:, rng.permutation(15)], "D")


def generate_oscillator_network(row_count: int) -> xr.DataArray:
    """The sines of Kuramoto oscillators that are coupled by distance."""
    rng = np.random.default_rng(14)
    positions, frequencies = rng.uniform(size=(12, 2)), rng.uniform(0.6, 1.6, 12)
    coupling = 0.2 * np.exp(-np.square(positions[:, None] - positions).sum(axis=-1) / 0.15)

    def evaluate_phases(time, *phases):
        return frequencies - (coupling * np.sin(np.subtract.outer(phases, phases))).sum(axis=1)

    phases = integrate_ode(evaluate_phases, rng.uniform(0, 6, 12), 0.4, row_count)
    return label_stations(np.sin(phases), 0.4, positions)


def generate_shuffled_ring(row_count: int) -> xr.DataArray:
    """Lorenz-96 at stations on a circle, listed in random order."""
    rng = np.random.default_rng(15)
    values = integrate_ode(evaluate_lorenz96, rng.normal(size=16), 0.05, row_count)
    order = rng.permutation(16)
    angles = 2 * np.pi * order / 16
    positions = 0.5 + 0.5 * np.column_stack([np.cos(angles), np.sin(angles)])
    return label_stations(values[:, order], 0.05, positions)


def load_statsmodels_record(name: str, row_count: int) -> xr.DataArray:
    """Load the last ``row_count`` rows of a record that is bundled with statsmodels."""
    table = importlib.import_module(f"statsmodels.datasets.{name}").load_pandas().data
    match name:
        case "co2":
            table = table.interpolate()  # 59 of 2284 weeks are missing
        case "elnino":
            values = table.drop(columns="YEAR").to_numpy().ravel()
            table = pd.DataFrame({"sst": values}, pd.date_range("1950", periods=732, freq="MS"))
        case "macrodata":
            table = table[["unemp", "infl", "tbilrate"]]
            table.index = pd.date_range("1959", periods=len(table), freq="QS")
        case "sunspots":
            table = table.set_index("YEAR")
    table = table.iloc[-row_count:]
    coordinates = {"time": table.index.to_numpy(), "variable": list(table.columns)}
    return xr.DataArray(table.to_numpy(float), coordinates)


def define_datasets() -> list[DatasetSpec]:
    """Each row has the name, the generator, the four lengths of ``DatasetSpec`` and options."""
    bind_flow, bind_map = partial(partial, simulate_flow), partial(partial, simulate_map)
    bind_delay = partial(partial, simulate_delay_equation)
    bind_record = partial(partial, load_statsmodels_record)
    stochastic = {"is_stochastic": True}
    trending = stochastic | {"is_stationary": False}
    annual = stochastic | {"periods": (DAYS_PER_YEAR,)}
    # fmt: off
    rows_by_kind: dict[str, list[tuple[Any, ...]]] = {
        "delay": [
            ("mackey-glass-30", bind_delay(lambda x, y: 0.2 * y / (1 + y**10) - 0.1 * x, 30, 2.0),
             3000, 2500, 1000, 60),
            ("ikeda-delay", bind_delay(lambda x, y: -x + 5 * np.sin(y), 2, 0.15),
             3000, 2500, 1000, 50),
            ("sine-delay", bind_delay(lambda x, y: np.sin(y), 5.1, 1.0), 2000, 2000, 800, 60),
            ("blowflies", bind_delay(lambda x, y: 16 * y * np.exp(-y) - 0.5 * x, 12, 0.6),
             2000, 2000, 800, 60),
        ],
        "map": [
            ("henon", bind_map(apply_henon_map, [0.1, 0.1]), 1000, 500, 80, 8),
            ("ikeda-map", bind_map(apply_ikeda_map, [0.1, 0.1]), 3000, 500, 80, 6),
            ("tinkerbell", bind_map(apply_tinkerbell_map, [-0.72, -0.64]), 1500, 600, 150, 15),
            ("lozi", bind_map(apply_lozi_map, [0.1, 0.1]), 1500, 500, 80, 6),
        ],
        "flow": [
            ("chua", bind_flow(evaluate_chua, [0.7, 0, 0], 0.08), 3000, 2000, 600, 50),
            ("thomas", bind_flow(evaluate_thomas, [1, 0, -0.5], 0.6), 3000, 2000, 800, 60),
            ("halvorsen", bind_flow(evaluate_halvorsen, [-5, 0, 0], 0.06), 2000, 2000, 800, 60),
            ("hyperchaotic-lorenz", bind_flow(evaluate_hyperchaotic_lorenz, [1, 2, 20, 1], 0.04),
             4000, 2500, 1000, 60),
        ],
        "partial": [
            ("rossler-x", bind_flow(evaluate_rossler, [1, 1, 0], 0.3, columns=[0]),
             3000, 2500, 1000, 100),
            ("lorenz84-x", bind_flow(evaluate_lorenz84, [1, 1, 1], 0.15, columns=[0]),
             5000, 2000, 500, 40),
            ("rikitake-x", bind_flow(evaluate_rikitake, [1, 0, 1], 0.15, columns=[0]),
             4000, 2000, 600, 50),
            ("lorenz96-3-of-6",
             bind_flow(evaluate_lorenz96, [1, 2, 3, 0, -1, 5], 0.05, columns=[0, 2, 4]),
             4000, 1500, 300, 20),
        ],
        "bursting": [
            ("hindmarsh-rose", bind_flow(evaluate_hindmarsh_rose, [-1, -5, 3], 0.6, spinup=2000),
             5000, 3000, 1000, 100),
            ("rulkov", bind_map(apply_rulkov_map, [-1, -2.9]), 4000, 2000, 300, 15),
            ("food-chain", bind_flow(evaluate_food_chain, [0.8, 0.2, 9], 2.0),
             3000, 2500, 1000, 80),
            ("intermittency", bind_map(partial(apply_logistic_map, 3.8282), [0.3]),
             2000, 1000, 300, 20),
        ],
        "quasi-periodic": [
            ("three-tones", generate_three_tones, 2000, 2500, 1500, 200),
            ("circle-map", generate_circle_map, 600, 2500, 1500, 100),
            ("coupled-van-der-pol",
             bind_flow(evaluate_coupled_van_der_pol, [1, 0, 0, 1], 0.3, columns=[0, 2]),
             2000, 2500, 1500, 200),
            ("henon-heiles", bind_flow(evaluate_henon_heiles, [0, 0.1, 0.38, 0.05], 0.4, spinup=0),
             2000, 2500, 1500, 200),
        ],
        "forced": [
            ("duffing", bind_flow(evaluate_duffing, [1, 0], 0.25),
             3000, 2000, 600, 50, {"periods": (2 * np.pi / 1.2 / 0.25,)}),
            ("driven-pendulum", generate_driven_pendulum,
             4000, 2000, 400, 30, {"periods": (3 * np.pi / 0.4,)}),
            ("forced-brusselator", bind_flow(evaluate_forced_brusselator, [0.4, 3], 0.6),
             2000, 2500, 1000, 100, {"periods": (2 * np.pi / 0.852 / 0.6,)}),
            ("seasonal-epidemic", bind_flow(evaluate_seasonal_epidemic, [0.06, -7, -8], 1 / 24),
             2400, 2000, 600, 48, {"periods": (24,)}),
        ],
        "transient": [
            ("damped-pendulum", bind_flow(evaluate_damped_pendulum, [3, 0], 0.25, spinup=0),
             700, 800, 500, 100, {"is_decaying": True}),
            ("wake-onset", bind_flow(evaluate_wake, [0.005, 0, 0], 0.3, spinup=0),
             800, 1500, 1000, 150),
            ("drifting-lorenz", bind_flow(evaluate_drifting_lorenz, [1, 2, 20], 0.04),
             3000, 1000, 300, 25, {"is_stationary": False}),
            ("rossler-onset", bind_flow(evaluate_rossler, [0.01, -0.035, 0.035], 0.2, spinup=0),
             1000, 2000, 1000, 100),
        ],
        "short": [
            ("short-lorenz", bind_flow(evaluate_lorenz, [-3, 2, 25], 0.06), 300, 1000, 250, 20),
            ("short-van-der-pol", bind_flow(evaluate_van_der_pol, [2, 0], 0.2, columns=[0]),
             300, 1500, 1000, 100),
            ("sunspots", bind_record("sunspots"), 230, 79, 22, 11, stochastic | {"periods": (11,)}),
            ("us-macroeconomy", bind_record("macrodata"), 150, 53, 12, 8, trending),
        ],
        "noisy": [
            ("noisy-lorenz", bind_flow(evaluate_lorenz, [5, 2, 20], 0.04, noise=0.1),
             3000, 1500, 200, 20, stochastic),
            ("noisy-rossler-y",
             bind_flow(evaluate_rossler, [3, 1, 0], 0.4, columns=[1], noise=0.15),
             1500, 1500, 300, 50, stochastic),
            ("double-well", generate_double_well, 4000, 2000, 150, 20, stochastic),
            ("vector-autoregression", generate_vector_autoregression,
             600, 1000, 40, 10, stochastic),
        ],
        "trend and cycle": [
            ("mauna-loa-co2", bind_record("co2"),
             1700, 584, 260, 104, trending | {"periods": (DAYS_PER_YEAR / 7,)}),
            ("electrical-equipment", bind_record("elec_equip"),
             195, 62, 24, 12, trending | {"periods": (12,)}),
            ("pacific-temperature", bind_record("elnino"),
             540, 192, 36, 12, stochastic | {"periods": (12,)}),
            ("hourly-load", generate_hourly_load,
             2000, 1200, 336, 48, stochastic | {"periods": (24, 168)}),
            ("daily-sales", generate_daily_sales,
             620, 400, 120, 42, trending | {"periods": (7, DAYS_PER_YEAR)}),
            ("wandering-level", generate_wandering_level,
             1200, 800, 150, 35, trending | {"periods": (17.3,)}),
        ],
        "bounded": [
            ("competing-species", bind_flow(evaluate_competition, [0.3, 0.4, 0.2, 0.3], 2.0),
             2000, 2500, 1000, 100),
            ("saturated-sensor", generate_saturated_sensor, 4000, 1500, 300, 25),
            ("rainfall", generate_rainfall, 2500, 1100, 30, 5, annual),
            ("population-counts", generate_population_counts, 500, 500, 40, 6, stochastic),
        ],
        "field": [
            ("walled-ks", generate_walled_ks, 5000, 2000, 500, 40),
            ("predator-prey-field", generate_predator_prey_field, 3000, 1500, 500, 40),
            ("map-lattice", generate_map_lattice, 2000, 500, 80, 8),
            ("advected-tracer", generate_advected_tracer, 1200, 800, 40, 8, stochastic),
        ],
        "network": [
            ("station-temperatures", generate_station_temperatures, 1500, 800, 60, 10, annual),
            ("river-gauges", generate_river_gauges, 2000, 1000, 40, 8, stochastic),
            ("oscillator-network", generate_oscillator_network, 3000, 2000, 800, 80),
            ("shuffled-ring", generate_shuffled_ring, 4000, 1000, 200, 15),
        ],
    }
    # fmt: on
    return [
        DatasetSpec(row[0], kind, *row[1:6], **(row[6] if len(row) > 6 else {}))
        for kind, rows in rows_by_kind.items()
        for row in rows
    ]


def select_half(half: Half) -> list[DatasetSpec]:
    """Within each kind, sort by the SHA-256 of the name and assign to the halves alternately."""
    specs, selected_names = define_datasets(), set()
    for kind in {spec.kind for spec in specs}:
        names = [spec.name for spec in specs if spec.kind == kind]
        names.sort(key=lambda name: hashlib.sha256(name.encode()).digest())
        selected_names.update(names[HALVES.index(half) :: 2])
    return [spec for spec in specs if spec.name in selected_names]


def load_dataset(spec: DatasetSpec) -> pd.DataFrame | xr.DataArray:
    """Return the training and then the test rows: a DataFrame, or a DataArray if it has space."""
    path = get_cache_path(spec.name, ".nc", "suite")
    row_count = spec.training_length + spec.test_length
    if not path.exists():
        data = spec.generate(row_count)
        if len(data) != row_count or not np.isfinite(data).all():
            raise ValueError(f"{spec.name} has {len(data)} rows; expected {row_count}, all finite")
        temporary_path = path.with_suffix(f".{os.getpid()}.partial")
        data.rename("value").to_netcdf(temporary_path, engine="netcdf4")
        temporary_path.replace(path)
    data = xr.load_dataarray(path)
    return data.to_pandas().rename_axis(columns=None) if "variable" in data.dims else data


if __name__ == "__main__":
    for dataset_spec in define_datasets():
        load_dataset(dataset_spec)
