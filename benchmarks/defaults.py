"""Default fits to well-known series and to climate records, beside a linear inverse model.

The data directory contains santafe_laser.npy, enso_data.csv and ostia_monthly.nc (see own_data.py)
and air_temperature.nc (pydata/xarray-data). The linear inverse model is fitted to the training
rows, but its numbers of harmonics and components are chosen on the test rows for each lead
separately, which favors it.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import cache_result, print_table

import chaoscast as cc

CASE_DIRECTORY = Path(__file__).parents[1] / "tests" / "cases"
HISTORY_LENGTH = 300
type Scores = dict[str, float]


class Record(NamedTuple):
    training_length: int
    steps_per_year: int
    leads: list[int]
    component_counts: list[int]
    start_stride: int = 1


RECORDS = {
    "enso_data.csv": Record(378, 12, [1, 3, 6, 9, 12], [2, 3, 4, 6, 8]),
    "ostia_monthly.nc": Record(40, 12, [1, 2, 3, 6], [1, 2, 3, 5, 8, 12]),
    "air_temperature.nc": Record(2336, 1461, [1, 4, 12, 20, 40], [25, 50, 100, 150, 200, 300], 3),
}


def forecast_starts(
    model: cc.Model, series: np.ndarray, starts: np.ndarray, step_count: int
) -> np.ndarray:
    histories = [series[start - HISTORY_LENGTH : start] for start in starts]
    return np.array(model.forecast(histories, step_count)).reshape(len(starts), step_count)


def measure_horizon(series: np.ndarray, training_length: int, step_count: int, seed: int) -> float:
    """Return the mean number of steps until the error passes 0.5 σ, over 30 test starts."""
    model = cc.ESN(seed=seed).fit(series[:training_length])
    starts = np.linspace(training_length + HISTORY_LENGTH, len(series) - step_count, 30, dtype=int)
    truth = series.ravel()[starts[:, None] + np.arange(step_count)]
    errors = np.abs(forecast_starts(model, series, starts, step_count) - truth) / series.std()
    return float(np.logical_and.accumulate(errors < 0.5, axis=1).sum(axis=1).mean())


def score_mackey_glass(seed: int) -> Scores:
    series = np.load(CASE_DIRECTORY / "mackey_glass_tau17.npy")
    return {"valid steps": measure_horizon(series, 2000, 2000, seed)}


def score_lorenz_x(seed: int) -> Scores:
    series = cc.Lorenz63().simulate(14_000, 0.05, seed=seed).values[:, 0]
    return {"valid Lyapunov times": measure_horizon(series, 8000, 600, seed) * 0.05 * 0.9056}


def score_laser(path: Path, training_length: int, seed: int) -> Scores:
    series, starts = np.load(path).astype(float), np.arange(8200, 9900, 60)
    training = series[:training_length]
    forecasts = forecast_starts(cc.ESN(seed=seed).fit(training), series, starts, 1000)
    tails = forecasts[:, -200:]
    is_at_bound = (tails < training.min() + 0.5) | (tails > training.max() - 0.5)
    return {
        "RMS error at step 20": float(np.std(forecasts[:, 19] - series[starts + 19, 0], mean=0)),
        f"of {len(starts)}, at a bound": int((is_at_bound.mean(axis=1) > 0.5).sum()),
        f"of {len(starts)}, diverged": int(np.isnan(tails).any(axis=1).sum()),
        f"of {len(starts)}, at rest": int((tails.std(axis=1) < 0.1 * training.std()).sum()),
    }


def score_inverse_model(values: np.ndarray, starts: np.ndarray, record: Record) -> np.ndarray:
    """Return the lowest RMS error at each lead. Subdaily records also lose their daily cycle."""
    times, length, errors = np.arange(len(values)), record.training_length, []
    steps_per_day = round(record.steps_per_year / 365.25)
    for harmonic_count in (1, 2, 3):
        frequencies = [index / record.steps_per_year for index in range(harmonic_count + 1)]
        frequencies += [index / steps_per_day for index in range(1, steps_per_day // 2 + 1)]
        angles = 2 * np.pi * np.outer(times, frequencies)
        basis = np.hstack([np.cos(angles), np.sin(angles)])
        anomalies = values - basis @ np.linalg.lstsq(basis[:length], values[:length], 1e-8)[0]
        components = np.linalg.svd(anomalies[:length], full_matrices=False)[2]
        for count in record.component_counts:
            series = anomalies @ components[:count].T
            operator = np.linalg.lstsq(series[: length - 1], series[1:length])[0]
            errors.append([])
            for lead in record.leads:
                forecasts = series[starts - 1] @ np.linalg.matrix_power(operator, lead)
                difference = forecasts @ components[:count] - anomalies[starts - 1 + lead]
                errors[-1].append(np.std(difference, mean=0))
    return np.min(errors, axis=0)


def score_record(path: Path, seed: int) -> Scores:
    data, record = cc.open_data(path), RECORDS[path.name]
    values, step_count = data.values.reshape(len(data), -1).astype(float), record.leads[-1]
    is_valid, training = np.isfinite(values[0]), data[: record.training_length]
    model, values = cc.ESN(seed=seed).fit(training), values[:, is_valid]
    starts = np.arange(len(training), len(data) - step_count + 1, record.start_stride)
    forecasts = model.forecast([data[max(0, start - 200) : start] for start in starts], step_count)
    rows = np.array([x.values.reshape(step_count, -1)[:, is_valid] for x in forecasts])
    scores = {
        f"error ratio at lead {lead}": float(
            np.std(rows[:, lead - 1] - values[starts - 1 + lead], mean=0) / baseline
        )
        for lead, baseline in zip(
            record.leads, score_inverse_model(values, starts, record), strict=True
        )
    }
    if path.name == "enso_data.csv":
        ensemble = model.forecast(training, 2000, members=10)
        simulated, observed = (x.sel(column="Nino34anom") for x in (ensemble, data))
        scores["Niño 3.4, ratio of standard deviations"] = float(simulated.std() / observed.std())
        scores["Niño 3.4, ratio of months above 1.5 K"] = float(
            (simulated > 1.5).mean() / (observed > 1.5).mean()
        )
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="substrings of case names")
    options = parser.parse_args()
    cases: dict[str, Callable[[int], Scores]] = {
        "Mackey–Glass": score_mackey_glass,
        "Lorenz-63 from x": score_lorenz_x,
    }
    for length in (1000, 3000, 8000):
        path = options.data_directory / "santafe_laser.npy"
        cases[f"laser, {length} rows"] = partial(score_laser, path, length)
    cases |= {name: partial(score_record, options.data_directory / name) for name in RECORDS}
    rows = []
    for name, score_case in cases.items():
        if any(pattern in name for pattern in options.only):
            seeds = range(options.seeds)
            results = [cache_result(f"defaults: {name}, {x}", score_case, x) for x in seeds]
            rows += [[name, key, ", ".join(f"{x[key]:.3g}" for x in results)] for key in results[0]]
    print_table(["case", "score", "by seed"], rows)


if __name__ == "__main__":
    main()
