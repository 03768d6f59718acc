"""The workloads of ``speed.py``: the data, the contestants and the target speedup of each."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import contestants
import numpy as np
import solvers
from common import simulate_cached, time_call
from contestants import PAPER_ESN, TILED_ESN

import chaoscast as cc
from chaoscast.experiments import presets

FINITE_DIFFERENCE_KS = presets.transfer_paper_system(22)
# A large ridge keeps forecasts stable on any data, and does not affect any contestant's time.
STABLE_ESN = PAPER_ESN.but(noise=0.0, ridge=100.0, input_scale=0.003)


def load_data(name: str) -> np.ndarray:
    """Return (trajectory, time, point). A name such as "1x2000x37" is a shape of Lorenz-96 data."""
    if name == "tiles":
        return simulate_cached(cc.KS(200, 512), 4000, trajectories=1).values
    if name == "short":
        return simulate_cached(cc.KS(22, 64), 20_000, trajectories=5).values
    if name in ("paper", "noisy", "full"):
        trajectory_count = 20 if name == "full" else 5
        values = simulate_cached(FINITE_DIFFERENCE_KS, 40_000, trajectories=trajectory_count).values
        if name == "noisy":
            values += 0.01 * np.random.default_rng(0).normal(size=values.shape[1:])
        return values
    trajectory_count, row_count, point_count = map(int, name.split("x"))
    system = cc.Lorenz96(max(point_count, 8))
    values = simulate_cached(system, trajectory_count * row_count, 0.05).values[:, :point_count]
    return np.ascontiguousarray(values).reshape(trajectory_count, row_count, point_count)


class Workload(NamedTuple):
    """One row of the speed table."""

    data_name: str
    unit: str
    target_speedup: float | None
    timers: dict[str, Callable[[np.ndarray], float]]  # by contestant
    peer_source: tuple[str, float] | None = None  # reuse that workload's peer times, times a factor
    round_count: int = 1


def define_fit(data_name: str, esn: cc.ESN, target_speedup: float = 1) -> Workload:
    timers = {
        "chaoscast": contestants.time_chaoscast_fit,
        "xesn": contestants.time_xesn_fit,
        "ORC": contestants.time_orc_fit,
    }
    if esn.tiling == "single":
        timers["ReservoirPy"] = contestants.time_reservoirpy_fit
    bound_timers = {name: partial(timer, esn) for name, timer in timers.items()}
    return Workload(data_name, "µs a sample", target_speedup, bound_timers)


def define_forecast(
    data_name: str,
    esn: cc.ESN,
    member_count: int,
    target_speedup: float = 1,
    step_count: int = 2000,
) -> Workload:
    timers = {
        "chaoscast": contestants.time_chaoscast_forecast,
        "xesn": contestants.time_xesn_forecast,
        "ORC": contestants.time_orc_forecast,
    }
    if esn.tiling == "single":
        timers["ReservoirPy"] = contestants.time_reservoirpy_forecast
    bound_timers = {
        name: partial(timer, esn, member_count, step_count) for name, timer in timers.items()
    }
    return Workload(data_name, "µs a step", target_speedup, bound_timers, round_count=3)


def define_etdrk4(trajectory_count: int, target_speedup: float) -> Workload:
    timers = {
        "chaoscast": partial(solvers.time_chaoscast_solver, solvers.SPECTRAL_KS, trajectory_count),
        "SciPy": partial(solvers.time_scipy_etdrk4, trajectory_count),
        "exponax": partial(solvers.time_exponax_etdrk4, trajectory_count),
    }
    return Workload("paper", "µs a sample", target_speedup, timers)


def time_python_command(arguments: tuple[str, ...], _data: np.ndarray) -> float:
    command = [sys.executable, *arguments]
    return time_call(lambda: subprocess.run(command, check=True, capture_output=True), 4)


def define_startup(*arguments: str) -> Workload:
    timers = {
        "chaoscast": partial(time_python_command, arguments),
        "import xarray": partial(time_python_command, ("-c", "import xarray")),
    }
    return Workload("1x2000x1", "s", 1, timers)


def define_search(esn: cc.ESN) -> Workload:
    """A searched fit, compared with the peers' time for the paper's fit of 800,000 samples."""
    timers = {"chaoscast": partial(contestants.time_chaoscast_search, esn)}
    return Workload("short", "s", 20, timers, (PAPER_FIT, 800_000))


PAPER_FIT = "fit, 5000 nodes, 256 inputs, 200,000 samples"
WORKLOADS = {
    PAPER_FIT: define_fit("paper", PAPER_ESN, 3),
    "fit, the same on 800,000 samples": Workload(
        "full",
        "µs a sample",
        3,
        {"chaoscast": partial(contestants.time_chaoscast_fit, PAPER_ESN)},
        (PAPER_FIT, 1),
    ),
    "from data to the paper's horizon, all defaults": define_search(cc.ESN()),
    "from data to the paper's horizon, `size=500`": define_search(cc.ESN(size=500)),
    "forecast, 5000 nodes, one trajectory": define_forecast("paper", PAPER_ESN, 1, 10),
    "forecast, 5000 nodes, ten trajectories": define_forecast("paper", PAPER_ESN, 10, 20),
    "forecast, 5000 nodes, full-rank noisy data": define_forecast("noisy", PAPER_ESN, 1, 4),
    "fit, 64 tiles of 1000 nodes, 4000 samples": define_fit("tiles", TILED_ESN, 8),
    "forecast, those tiles": define_forecast("tiles", TILED_ESN, 1, 15),
    "ETDRK4, 256 points, 30 trajectories": define_etdrk4(30, 2),
    "ETDRK4, 256 points, one trajectory": define_etdrk4(1, 2),
    "finite differences, 30 trajectories": Workload(
        "paper",
        "µs a sample",
        15,
        {
            "chaoscast": partial(solvers.time_chaoscast_solver, FINITE_DIFFERENCE_KS, 30),
            "NumPy": solvers.time_numpy_finite_differences,
        },
    ),
    "fit, 100 nodes, 1 input, 2000 samples": define_fit("1x2000x1", STABLE_ESN.but(size=100)),
    "fit, 333 nodes, 37 inputs, 1000 runs of 30": define_fit(
        "1000x30x37", STABLE_ESN.but(size=333)
    ),
    "fit, 1000 nodes, 4096 inputs, 2000 samples": define_fit(
        "1x2000x4096", STABLE_ESN.but(size=1000)
    ),
    "fit, 10,000 nodes, 37 inputs, 3000 samples": define_fit(
        "1x3000x37", STABLE_ESN.but(size=10_000)
    ),
    "forecast, 100 nodes, 1 input": define_forecast("1x2000x1", STABLE_ESN.but(size=100), 1),
    "forecast, 333 nodes, 37 inputs, 1000 members": define_forecast(
        "1x3000x37", STABLE_ESN.but(size=333), 1000, step_count=100
    ),
    "forecast, 1000 nodes, 4096 inputs": define_forecast(
        "1x2000x4096", STABLE_ESN.but(size=1000), 1, step_count=200
    ),
    "free run of 5000 nodes, beside solving the equation": Workload(
        "paper",
        "µs a sample",
        None,
        {
            "chaoscast": partial(contestants.time_chaoscast_forecast, PAPER_ESN, 1, 2000),
            "finite differences": partial(solvers.time_chaoscast_solver, FINITE_DIFFERENCE_KS, 1),
            "ETDRK4": partial(solvers.time_chaoscast_solver, solvers.SPECTRAL_KS, 1),
            "ETDRK4 on 64 points": lambda data: solvers.time_chaoscast_solver(
                cc.KS(22, 64), 1, data[..., ::4]
            ),
        },
    ),
    "import chaoscast": define_startup("-c", "import chaoscast"),
    "chaoscast --help": define_startup("-m", "chaoscast", "--help"),
    "correlation dimension, 20,000 snapshots of 256 points": Workload(
        "paper",
        "s",
        10,
        {"chaoscast": solvers.time_correlation_dimension, "pdist": solvers.time_scipy_distances},
    ),
}
