"""Time every public function and command, by data size, input type and core count.

``speed.py`` compares with peers. This compares each call with its lower bound: its multiply-adds
at the rate of a large BLAS product, or one read of its data.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

# These slow down imports and BLAS, which reads them when NumPy is imported.
for variable_name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE"):
    os.environ.pop(variable_name, None)

import numpy as np  # noqa: E402
import xarray as xr  # noqa: E402
from common import print_table, simulate_cached, time_call  # noqa: E402
from matplotlib import pyplot  # noqa: E402

import chaoscast as cc  # noqa: E402
from chaoscast.experiments import presets  # noqa: E402

POINT_COUNT, ROW_COUNT, NODE_COUNT = 150, 40_000, 700
SYSTEM = cc.KS(60, POINT_COUNT)
SINGLE_ESN = presets.TRANSFER_PAPER.but(size=NODE_COUNT, noise=0.01, ridge=1.0, solver="direct")
TILED_ESN = SINGLE_ESN.but(size=200, tiling=cc.Tiling(4, 2, True, "periodic"), shifts=1, ridge=1e4)
COMMANDS = {
    "simulate": "simulate --length 30 --points 80 --steps 5000 -o data.nc",
    "fit": "fit data.nc --size 300 -o model.nc",
    "info": "info model.nc",
    "forecast": "forecast model.nc --history data.nc --steps 5000 -o run.nc",
    "compare": "compare data.nc run.nc -o report.html",
    "transfer": "transfer model.nc data.nc -o adapted.nc",
    "track": "track model.nc data.nc -o tracked.nc",
    "curve": "curve model.nc data.nc -o curve.png",
    "demo": "demo",
    "reproduce --quick": "reproduce --quick",
}


class Case(NamedTuple):
    """A call and its minimum cost, in single-precision multiply-adds and bytes read."""

    name: str
    function: Callable[[], Any]
    multiply_adds: float = 0
    bytes_read: float = 0


def count_fit_operations(
    row_count: int, node_count: int, input_count: int, output_count: int
) -> float:
    """The Gram matrix and the cross term are in double precision, and count twice."""
    return row_count * node_count * (node_count + input_count + 2 * output_count)


def split_trajectories(data: xr.DataArray) -> list[np.ndarray]:
    return list(data.values.reshape(-1, 40, POINT_COUNT))


def generate_fit_cases(data: xr.DataArray) -> Iterator[Case]:
    fit_cost = count_fit_operations(len(data), NODE_COUNT, POINT_COUNT, POINT_COUNT)
    inputs = {
        "float64": data.values,
        "float32": data.values.astype(np.float32),
        "strided": np.asfortranarray(data.values),
        "xarray": data,
        "runs of 40 rows": split_trajectories(data),
    }
    for input_type, values in inputs.items():
        yield Case(f"`fit`, {input_type}", partial(SINGLE_ESN.fit, values), fit_cost)
    model = SINGLE_ESN.fit(data)
    yield Case("`transfer`", partial(model.transfer, data, 1.0), fit_cost)
    stream = data[: len(data) // 10]
    solve_cost = NODE_COUNT**2 * (NODE_COUNT / 3 + 2 * POINT_COUNT)
    yield Case(
        "`online`, a tenth of the rows",
        lambda: model.online(alpha=1.0).update(stream),
        fit_cost / 10 + len(stream) / 50 * solve_cost,  # a tracker solves every 50 rows
    )


def generate_forecast_cases(data: xr.DataArray) -> Iterator[Case]:
    noisy_data = data + 0.01 * np.random.default_rng(0).normal(size=data.shape)
    model, history, step_count = SINGLE_ESN.fit(noisy_data[:4000]), noisy_data[:99], len(data)
    cost = step_count * NODE_COUNT * 2 * POINT_COUNT
    histories = split_trajectories(noisy_data)
    yield Case("`forecast`, one long run", partial(model.forecast, history, step_count), cost)
    yield Case("`forecast`, runs of 40 steps", partial(model.forecast, histories, 40), cost)
    calibrated_model = model.calibrate(noisy_data[:500])
    forecast_ensemble = partial(calibrated_model.forecast, history, step_count // 20, members=20)
    yield Case("`forecast`, 20 members", forecast_ensemble, cost)
    yield Case(
        "`stream`", lambda: sum(1 for _ in model.stream(history, step_count, chunk=1000)), cost
    )
    yield Case("`evaluate`", partial(model.evaluate, noisy_data, step_count // 100), cost)
    truth, ensemble = noisy_data[99:][: step_count // 20], forecast_ensemble()
    yield Case(
        "`ensemble_scores`", partial(cc.ensemble_scores, truth, ensemble), 0, ensemble.nbytes
    )


def generate_grid_cases(data: xr.DataArray) -> Iterator[Case]:
    row_count = len(data) // 40
    unmasked = data.values[:, :40].reshape(row_count, 40, 40)
    masked = np.where(np.add.outer(range(40), range(40)) < 20, np.nan, unmasked)
    tile_sample_count = 100 * row_count
    for name, values in {"40 × 40": unmasked, "40 × 40, masked": masked}.items():
        grid_data = xr.DataArray(values, dims=("time", "y", "x"))
        fit_cost = count_fit_operations(tile_sample_count, 200, 64, 16)
        yield Case(f"`fit`, {name}", partial(TILED_ESN.fit, grid_data), fit_cost)
        run_forecast = partial(TILED_ESN.fit(grid_data).forecast, grid_data[:20], row_count)
        yield Case(f"`forecast`, {name}", run_forecast, tile_sample_count * 200 * 80)


def generate_statistic_cases(data: xr.DataArray) -> Iterator[Case]:
    functions = (cc.power_spectrum, cc.value_distribution, cc.time_correlation)
    for function in (*functions, cc.space_correlation, cc.find_regimes):
        yield Case(f"`{function.__name__}`", partial(function, data), bytes_read=data.nbytes)
    find_regimes = partial(cc.find_regimes, split_trajectories(data))
    yield Case("`find_regimes`, runs of 40 rows", find_regimes, bytes_read=data.nbytes)
    yield Case("`valid_time`", partial(cc.valid_time, data, data * 1.01), 0, 2 * data.nbytes)
    distance_cost = POINT_COUNT * len(data) ** 2 / 2
    yield Case("`correlation_dimension`", partial(cc.correlation_dimension, data), distance_cost)
    yield Case("`compare`", partial(cc.compare, data, data * 1.01))
    yield Case("`lyapunov_spectrum`", partial(cc.lyapunov_spectrum, SYSTEM, 5, len(data) // 10))


def read_values(path: Path) -> np.ndarray:
    return cc.open_data(path).values


def generate_file_cases(data: xr.DataArray) -> Iterator[Case]:
    with tempfile.TemporaryDirectory() as directory:
        for suffix, rows in ((".nc", data), (".csv", data[: len(data) // 10])):
            path = Path(directory, f"data{suffix}")
            bytes_read = rows.nbytes if suffix == ".nc" else 0
            yield Case(f"`save_data`, {suffix}", partial(cc.save_data, rows, path), 0, bytes_read)
            yield Case(f"`open_data`, {suffix}", partial(read_values, path), 0, bytes_read)
        model = SINGLE_ESN.but(size=len(data) // 10).fit(data[:300])
        path = Path(directory, "model.nc")
        yield Case("`save`, a node for ten rows", partial(model.save, path))
        yield Case("`load`, that model", partial(cc.load, path))


def render_plot(plot_function: Callable[[Any], Any], argument: Any) -> None:
    with tempfile.TemporaryDirectory() as directory:
        figure = plot_function(argument).figure
        cc.save_figure(figure, Path(directory, "figure.png"))
        pyplot.close(figure)


def generate_plot_cases(data: xr.DataArray) -> Iterator[Case]:
    """The other plots are omitted, because their input does not grow with the data."""
    yield Case("`plot_field`", partial(render_plot, cc.plot_field, data))
    yield Case("`plot_spectrum`", partial(render_plot, cc.plot_spectrum, cc.power_spectrum(data)))


CASE_GENERATORS = (
    generate_fit_cases,
    generate_forecast_cases,
    generate_grid_cases,
    generate_statistic_cases,
    generate_file_cases,
    generate_plot_cases,
)


def time_case(case: Case) -> float:
    """Return the minimum seconds of four calls, or of two if the first is slow."""
    duration = time_call(case.function)
    return min(duration, time_call(case.function, 1 if duration > 0.3 else 3))


def time_functions(patterns: list[str]) -> Iterator[list[str]]:
    data, matrix = simulate_cached(SYSTEM, ROW_COUNT), np.ones((2000, 2000), np.float32)
    multiply_add_rate, bandwidth, measurements = 0.0, 0.0, []
    for generate_cases in CASE_GENERATORS:
        # Use the peak rates: one measured under load would raise every lower bound.
        multiply_add_rate = max(multiply_add_rate, 2000**3 / time_call(lambda: matrix @ matrix, 10))
        bandwidth = max(bandwidth, data.nbytes / time_call(data.values.max, 50))
        small_cases, large_cases = generate_cases(data[: ROW_COUNT // 10]), generate_cases(data)
        for small, large in zip(small_cases, large_cases, strict=True):
            if any(pattern in small.name for pattern in patterns):
                times = [time_case(small), time_case(large)]
                with cc.use_threads(1):
                    times.append(time_case(large))
                measurements.append((large.name, times, large.multiply_adds, large.bytes_read))
    print(
        f"{multiply_add_rate / 1e9:.0f} billion multiply-adds and {bandwidth / 1e9:.0f} GB a second"
    )
    for name, times, multiply_adds, bytes_read in measurements:
        lower_bound = multiply_adds / multiply_add_rate + bytes_read / bandwidth
        ratio = f"{times[1] / lower_bound:.1f}x" if lower_bound else ""
        yield [name, *(f"{1e3 * seconds:,.0f}" for seconds in times), ratio]


def time_commands() -> Iterator[list[str]]:
    """Run each command twice, in order, starting from an empty Numba cache."""
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {"NUMBA_CACHE_DIR": directory}
        options = {"cwd": directory, "env": environment, "check": True, "capture_output": True}
        for name, arguments in COMMANDS.items():
            command = [sys.executable, "-m", "chaoscast", *arguments.split()]
            run_command = partial(subprocess.run, command, **options)
            yield [f"`{name}`", f"{time_call(run_command):.1f}", f"{time_call(run_command):.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help='name substrings, or "commands"')
    patterns = parser.parse_args().only
    warnings.simplefilter("ignore", cc.ChaoscastWarning)
    warnings.simplefilter("error", cc.DivergenceWarning)  # a diverged forecast would stop early
    header = ["call", "small, ms", "ten times as large", "that on one core", "over its floor"]
    print_table(header, list(time_functions(patterns)))
    if any(pattern in "commands" for pattern in patterns):
        print_table(["command", "first use, s", "later"], list(time_commands()))


if __name__ == "__main__":
    main()
