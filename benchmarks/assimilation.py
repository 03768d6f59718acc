"""Score default fits, filters and forecasts on noisy, gappy and partial observations.

Development used seeds from 100. Results are cached, and each seed runs before the next.
The data directory contains air_temperature.nc (pydata/xarray-data). ``--dapper-python`` is an
interpreter that has the package dapper; it runs assimilation_dapper.py.
"""

import argparse
import subprocess
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.signal
from common import cache_result, get_cache_path, print_table
from suite_data import simulate_delay_equation

import chaoscast as cc

Scores = dict[str, float]
KS60_EXPONENT, BURN_IN = 0.089, 200


def observe_rows(truth: np.ndarray, noise: float, share: float, seed: Any) -> np.ndarray:
    """Add noise, and keep a random ``share`` of the values."""
    rng = np.random.default_rng(seed)
    noisy = truth + noise * rng.normal(size=truth.shape)
    return noisy if share == 1 else np.where(rng.random(truth.shape) < share, noisy, np.nan)


def time_cpu(function: Callable[[], Any]) -> tuple[Any, float]:
    start_time = time.process_time()
    return function(), time.process_time() - start_time


def compute_rms(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(errors**2)))


def compute_mean_rmse(errors: np.ndarray) -> float:
    """DAPPER's score: the time mean of the RMS error of each row, after the burn-in."""
    return float(np.sqrt(np.mean(errors[BURN_IN:] ** 2, axis=1)).mean())


def score_noisy_ks(share: float, seed: int) -> Scores:
    runs = cc.KS(60, 128).simulate(1000, trajectories=11, seed=seed).values
    observed = observe_rows(runs, 0.2 * (std := runs.std()), share, seed)
    model, seconds = time_cpu(lambda: cc.ESN(seed=seed).fit(observed[0]))
    starts = [(run, row) for run in range(1, 11) for row in (100, 600)]
    forecasts = model.forecast([observed[run, row - 100 : row] for run, row in starts], 400)
    errors = np.array(forecasts) - [runs[run, row : row + 400] for run, row in starts]
    is_valid = np.logical_and.accumulate(np.sqrt(np.mean(errors**2, axis=2)) < 0.5 * std, axis=1)
    field, deviation = model.assimilate(observed[1], uncertainty=True)
    filtered, spread = model.assimilate(observed[1], uncertainty=True, smooth=False)
    return {
        "Lyapunov times": is_valid.sum(axis=1).mean() * 0.25 * KS60_EXPONENT,
        "smoothed error / σ": compute_rms(field - runs[1]) / std,
        "filter's coverage": float(np.mean(abs(filtered - runs[1]) < 1.645 * spread)),
        "smoother's coverage": float(np.mean(abs(field - runs[1]) < 1.645 * deviation)),
        "estimated / true noise": float(model.observation_noise[0] / (0.2 * std)),
        "fit, CPU s": seconds,
    }


def score_four_sensors(seed: int) -> Scores:
    training, truth = cc.KS().simulate(1200, trajectories=2, seed=seed).values
    is_read = (np.arange(64) % 16 == 0) & (np.arange(1200) % 4 == 0)[:, None]
    observed = np.where(is_read, observe_rows(truth, 0.05 * truth.std(), 1, seed), np.nan)
    model = cc.ESN(seed=seed).fit(training)
    fields = {x: model.assimilate(observed, smooth=x == "smoother") for x in ("filter", "smoother")}
    return {
        f"{x} error / σ": compute_rms((y - truth)[BURN_IN:]) / truth.std()
        for x, y in fields.items()
    }


def score_dapper_case(python: str, case: str, seed: int) -> Scores:
    path = get_cache_path(f"dapper {case} {seed}", ".npz")
    script = Path(__file__).with_name("assimilation_dapper.py")
    subprocess.run([python, script, case, str(seed), path], check=True, capture_output=True)
    peer = np.load(path)
    model = cc.ESN(seed=seed).fit(peer["observations"])
    field, seconds = time_cpu(
        lambda: model.assimilate(peer["observations"], smooth=False, members=40)
    )
    return {
        "RMSE": compute_mean_rmse(field - peer["truth"]),
        "DAPPER's RMSE, true equation": compute_mean_rmse(peer["estimate"] - peer["truth"]),
        "speed / DAPPER's": float(peer["seconds"]) / seconds,
        "speed / DAPPER's without its statistics": float(peer["bare_seconds"]) / seconds,
    }


def filter_lorenz96(observed: np.ndarray, start: np.ndarray, seed: int) -> np.ndarray:
    """A 40-member square-root filter with the true equation and noise, started near the truth."""

    def evaluate(x: np.ndarray) -> np.ndarray:
        return (np.roll(x, -1, 1) - np.roll(x, 2, 1)) * np.roll(x, 1, 1) - x + 8

    ensemble, means = start + 0.3 * np.random.default_rng(seed).normal(size=(40, 40)), []
    for row in observed:
        mean, is_seen = ensemble.mean(axis=0), np.isfinite(row)
        anomalies = 1.02 * (ensemble - mean)
        values, vectors = np.linalg.eigh(
            39 * np.eye(40) + anomalies[:, is_seen] @ anomalies[:, is_seen].T
        )
        weights = (vectors / values) @ vectors.T @ anomalies[:, is_seen] @ (row - mean)[is_seen]
        x = mean + (weights + (vectors * np.sqrt(39 / values)) @ vectors.T) @ anomalies
        means.append(x.mean(axis=0))
        c = evaluate(x + 0.025 * (b := evaluate(x + 0.025 * (a := evaluate(x)))))
        ensemble = x + 0.05 / 6 * (a + 2 * b + 2 * c + evaluate(x + 0.05 * c))
    return np.array(means)


def score_half_observed_lorenz96(seed: int) -> Scores:
    truth, rng = (
        cc.Lorenz96().simulate(42_000, 0.05, seed=seed).values,
        np.random.default_rng([seed, 1]),
    )
    is_seen = rng.permuted(np.tile(np.arange(40) < 20, (len(truth), 1)), axis=1)
    observed = np.where(is_seen, observe_rows(truth, 1, 1, seed), np.nan)
    model, seconds = time_cpu(lambda: cc.ESN(seed=seed).fit(observed[:40_000]))
    truth, observed = truth[40_000:], observed[40_000:]
    error = compute_mean_rmse(model.assimilate(observed, smooth=False) - truth)
    reference = compute_mean_rmse(filter_lorenz96(observed, truth[0], seed) - truth)
    return {"RMSE": error, "RMSE / the true equation's": error / reference, "fit, CPU s": seconds}


def simulate_framework_ks(
    viscosity: float, row_count: int, seed: int, dt: float = 1.0
) -> np.ndarray:
    """u_t + u u_x + u_xx + viscosity u_xxxx = 0 on [0, 32π], by rescaling the standard equation."""
    system = cc.KS(32 * np.pi / np.sqrt(viscosity), 256)
    rows = system.simulate(row_count, dt / viscosity, seed=seed).values / np.sqrt(viscosity)
    return scipy.signal.resample(rows, 1024, axis=1)


def simulate_framework_lorenz(
    rho: float, row_count: int, seed: int, dt: float = 0.05
) -> np.ndarray:
    return cc.Lorenz63(rho=rho).simulate(row_count, dt, seed=seed).values


def compute_norm_error(truth: np.ndarray, estimate: np.ndarray) -> float:
    squares = (
        np.linalg.eigvalsh(x.T @ x if len(x) > x.shape[1] else x @ x.T)[-1]
        for x in (truth - estimate, truth)
    )
    return float(np.sqrt(next(squares) / next(squares)))


def compute_long_error(truth: np.ndarray, forecast: np.ndarray) -> float:
    if truth.shape[1] > 3:
        expected, actual = (
            np.mean(abs(np.fft.rfft(x[-20:])[:, :100]) ** 2, 0) for x in (truth, forecast)
        )
        return float(np.linalg.norm(expected - actual) / np.linalg.norm(expected))
    errors = []
    for pair in zip(truth[-500:].T, forecast[-500:].T, strict=True):
        expected, actual = (np.histogram(x, 41, (np.min(pair), np.max(pair)))[0] for x in pair)
        errors.append(abs(expected - actual).sum() / 500)
    return float(np.mean(errors))


def score_framework(system: str, seed: int) -> Scores:
    """The twelve scores of the Common Task Framework. A diverged forecast scores -100."""
    simulate, parameters, options = simulate_framework_lorenz, (28, 30, 31.5, 36), {}
    if system == "KS":
        simulate, parameters, options = (
            simulate_framework_ks,
            (1.35, 1.45, 1.6, 2.05),
            {"dt": 0.025},
        )
    esn, errors, seeds = cc.ESN(seed=seed), {}, iter(range(1000 * seed, 1000 * seed + 99))

    def score_forecast(
        model: cc.Model, history: np.ndarray, truth: np.ndarray, short: str, long: str
    ) -> None:
        forecast = model.forecast(history, len(truth))
        for name, function, rows in (
            (short, compute_norm_error, 20),
            (long, compute_long_error, None),
        ):
            if name:
                is_finite = np.isfinite(forecast[:rows]).all()
                errors[name] = function(truth[:rows], forecast[:rows]) if is_finite else 2

    rows = simulate(parameters[0], 11_000, next(seeds), **options)
    score_forecast(esn.fit(rows[:10_000]), rows[:10_000], rows[10_000:], "E1", "E2")
    for noise, denoised, long in ((1, "E3", "E4"), (2, "E5", "E6")):
        rows = simulate(parameters[0], 11_000, next(seeds))
        model = esn.fit(observed := observe_rows(rows[:10_000], noise, 1, next(seeds)))
        errors[denoised] = compute_norm_error(rows[:10_000], model.assimilate(observed))
        score_forecast(model, observed, rows[10_000:], "", long)
    for noise, short, long in ((0, "E7", "E8"), (1, "E9", "E10")):
        rows = simulate(parameters[0], 1100, next(seeds))
        observed = observe_rows(rows[:100], noise, 1, next(seeds))
        score_forecast(esn.fit(observed), observed, rows[100:], short, long)
    source = esn.fit(simulate(parameters[1], 10_000, next(seeds)))
    for parameter, short in zip(parameters[2:], ("E11", "E12"), strict=True):
        rows = simulate(parameter, 120, next(seeds))
        score_forecast(source.transfer(rows[:100]), rows[:100], rows[100:], short, "")
    scores = {name: float(np.clip(100 * (1 - x), -100, 100)) for name, x in errors.items()}
    return {"mean of twelve": float(np.mean([*scores.values()]))} | scores


def interpolate_in_time(rows: np.ndarray) -> np.ndarray:
    times = np.arange(len(rows))
    return np.array([np.interp(times, times[x == x], x[x == x]) for x in rows.T]).T


def fill_with_eofs(rows: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Iterated truncated EOFs, from interpolation in time. The truth picks the best rank."""
    is_hidden, filled, fills = np.isnan(rows), interpolate_in_time(rows).astype(np.float32), []
    for rank in (25, 50, 100, 200, 400):
        for iteration in range(12):
            anomalies = filled - (mean := filled.mean(axis=0))
            if iteration % 4 == 0:
                modes = np.linalg.eigh(anomalies.T @ anomalies)[1][:, -rank:]
            filled = np.where(is_hidden, anomalies @ modes @ modes.T + mean, filled)
        fills.append(filled)
    return min(fills, key=lambda x: compute_rms(x - truth))


def score_air_temperature(directory: Path, seed: int) -> Scores:
    """A third is hidden: a sixth in three-day blocks, and the rest scattered.

    Of the blocks, a twentieth of the rows are whole maps, and the others are 5 x 5 regions.
    """
    data, rng = cc.open_data(directory / "air_temperature.nc").load(), np.random.default_rng(seed)
    draws = rng.random((len(data) // 12 + 1, 5, 11)).repeat(12, 0).repeat(5, 1).repeat(5, 2)
    is_map = (rng.random(len(draws) // 12) < 0.05).repeat(12)[: len(data), None, None]
    is_map = np.broadcast_to(is_map, data.shape)
    is_region = (draws[: len(data), :, :53] < 0.123) & ~is_map
    is_scattered = (rng.random(data.shape) < 0.2) & ~is_map & ~is_region
    is_hidden = is_map | is_region | is_scattered
    observed = data.where(~is_hidden)
    field, seconds = time_cpu(lambda: cc.ESN(seed=seed).fit(observed).assimilate(observed))
    rows, truth = (x.values.reshape(len(data), -1) for x in (observed, data))
    fills = {
        "chaoscast": field.values,
        "time": interpolate_in_time(rows),
        "EOF": fill_with_eofs(rows, truth),
    }
    kinds = {"all": is_hidden, "scattered": is_scattered, "regions": is_region, "maps": is_map}
    return {
        f"{kind}, {name}, K": compute_rms((fill.reshape(data.shape) - data.values)[is_selected])
        for kind, is_selected in kinds.items()
        for name, fill in fills.items()
    } | {"fit and fill, CPU s": seconds}


def score_mackey_glass(seed: int) -> Scores:
    """No tendency can express a delay. 5% noise, and 30% of the values missing."""
    series = simulate_delay_equation(lambda x, y: 0.2 * y / (1 + y**10) - 0.1 * x, 17, 3.0, 3000)
    truth = series.values[:, 0]
    observed = observe_rows(truth, 0.05 * (std := truth.std()), 0.7, seed)
    model, truth, observed = cc.ESN(seed=seed).fit(observed[:2000]), truth[2000:], observed[2000:]
    is_hidden, field = np.isnan(observed), model.assimilate(observed)
    starts = range(200, 800, 60)
    forecasts = model.forecast([observed[row - 200 : row] for row in starts], 200)
    errors = np.array(forecasts) - [truth[row : row + 200] for row in starts]
    return {
        "filled error / σ": compute_rms((field - truth)[is_hidden]) / std,
        "interpolated error / σ": compute_rms(
            (interpolate_in_time(observed[:, None])[:, 0] - truth)[is_hidden]
        )
        / std,
        "valid steps": float(
            np.logical_and.accumulate(abs(errors) < 0.5 * std, axis=1).sum(1).mean()
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="prefixes of the cases to run; default all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--data-directory", type=Path)
    parser.add_argument("--dapper-python")
    arguments = parser.parse_args()
    cases: dict[str, Callable[[int], Scores]] = {
        "ks-noisy": partial(score_noisy_ks, 1),
        "ks-missing": partial(score_noisy_ks, 0.3),
        "ks-sensors": score_four_sensors,
        "lorenz96-half": score_half_observed_lorenz96,
        "framework-lorenz": partial(score_framework, "Lorenz"),
        "framework-ks": partial(score_framework, "KS"),
        "mackey-glass": score_mackey_glass,
    }
    if python := arguments.dapper_python:
        cases |= {f"dapper-{x}": partial(score_dapper_case, python, x) for x in ("lorenz96", "ks")}
    if arguments.data_directory:
        cases["air"] = partial(score_air_temperature, arguments.data_directory)
    results = {name: [] for name in cases if name.startswith(tuple(arguments.names or [""]))}
    warnings.simplefilter("always", cc.ChaoscastWarning)
    for seed in arguments.seeds:
        for name, scores in results.items():
            scores.append(cache_result(f"assimilation {name} {seed}", cases[name], seed))
    print_table(
        ["case", "score", "mean", "by seed"],
        (
            [
                name,
                key,
                f"{np.mean([x[key] for x in scores]):.3g}",
                ", ".join(f"{x[key]:.3g}" for x in scores),
            ]
            for name, scores in results.items()
            for key in scores[0]
        ),
    )


if __name__ == "__main__":
    main()
