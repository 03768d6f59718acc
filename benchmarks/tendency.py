"""Default fits on the data of tendency_data.py, beside the reservoir and the tendency alone.

Usage: tendency.py DIRECTORY [NAME ...] [--variants default reservoir tendency]
"""

import argparse
import json
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import chaoscast as cc

VARIANTS = {
    "default": cc.ESN(),
    "reservoir": cc.ESN(tendency=False),
    "tendency": cc.ESN(tendency=True, ridge=1e30),
}
# For each valid-time task: the steps of a forecast, its history, and one step in Lyapunov times.
HORIZON_TASKS = {
    "ks-200": (1200, 1, 0.25 * 0.09),
    "lorenz96": (400, 1, 0.05 * 1.68),
    "kolmogorov-40": (400, 40, None),
    "kolmogorov-coarse": (150, 40, None),
    "two-scale-lorenz96": (200, 100, None),
    "barkley": (200, 100, None),
    "double-pendulum": (400, 300, None),
    "convection": (200, 100, None),
}
Scores = dict[str, Any]


def get_dims(array: np.ndarray) -> tuple[str, ...]:
    return ("trajectory", "time", *"zyx"[5 - array.ndim :])


def fit_timed(esn: cc.ESN, data: np.ndarray) -> tuple[cc.Model, Scores]:
    start = time.process_time()
    model = esn.fit(data, dims=get_dims(data))
    parts = ["tendency"] * model.settings.tendency + ["linear"] * model.settings.linear
    parts += ["reservoir"] * (model.settings.ridge < 1e30)
    return model, {"cpu_seconds": round(time.process_time() - start, 1), "parts": " + ".join(parts)}


def measure_valid_steps(model: cc.Model, rows: np.ndarray, steps: int, history: int) -> Scores:
    """The mean over 20 starts of the steps until the RMS error passes 0.5 σ. NaN is invalid."""
    starts = np.linspace(history, len(rows) - steps, 20).astype(int)
    histories = np.array([rows[start - history : start] for start in starts])
    forecast = model.forecast(histories, steps, dims=get_dims(histories), cold_start=True)
    errors = (forecast - [rows[start : start + steps] for start in starts]).reshape(20, steps, -1)
    is_valid = np.sqrt(np.mean(errors**2, axis=2)) < 0.5 * np.sqrt(rows.var(axis=0).mean())
    valid_steps = float(np.logical_and.accumulate(is_valid, axis=1).sum(axis=1).mean())
    return {"valid_steps": valid_steps, "diverged": int(np.isnan(errors).any(axis=(1, 2)).sum())}


def score_horizon(esn: cc.ESN, name: str, arrays: Any) -> Scores:
    (model, scores), (steps, history, unit) = fit_timed(esn, arrays["train"]), HORIZON_TASKS[name]
    test = arrays["test"][0]
    scores |= measure_valid_steps(model, test, steps, history)
    if unit:
        scores["lyapunov_times"] = round(scores["valid_steps"] * unit, 1)
    return scores | (score_long_run(model, arrays) if name == "kolmogorov-coarse" else {})


def score_long_run(model: cc.Model, arrays: Any) -> Scores:
    """The mean relative error of the power in zonal modes 1 to 14, over 100,000 steps."""

    def compute_power(rows: np.ndarray) -> np.ndarray:
        return np.mean(abs(np.fft.rfft(rows)) ** 2, axis=(0, 1))[1:15]

    start, history = time.process_time(), arrays["test"][0, :40]
    chunks = model.stream(history, 100_000, chunk=1000, dims=get_dims(history[None])[1:])
    power = np.mean(list(map(compute_power, chunks)), axis=0)
    expected = compute_power(np.concatenate([arrays["train"][0], arrays["test"][0]]))
    return {
        "spectrum_error": round(float(abs(power / expected - 1).mean()), 3),
        "cpu_ms_per_step": round((time.process_time() - start) / 100, 2),
    }


def score_apebench(esn: cc.ESN, name: str, arrays: Any) -> Scores:
    """The geometric mean over 100 steps of the mean normalized RMS error, from one snapshot."""
    (model, scores), test = fit_timed(esn, arrays["train"]), arrays["test"]
    forecast = model.forecast(test[:, :1], 100, dims=get_dims(test), cold_start=True)
    errors, truth = (x.reshape(len(test), 100, -1) for x in (forecast - test[:, 1:], test[:, 1:]))
    errors = np.linalg.norm(errors, axis=2) / np.linalg.norm(truth, axis=2)
    return scores | {"nrmse": float(np.exp(np.log(errors.mean(axis=0)).mean()))}


def score_dispersion(esn: cc.ESN, name: str, arrays: Any) -> Scores:
    """Valid steps at γ = 0.1 after a transfer from γ = 0, and after a fit to 2000 rows."""
    new, test = arrays["train"], arrays["test"][0]
    models = {"full fit": fit_timed(esn, new)[0], 0: fit_timed(esn, arrays["source"])[0]}
    models |= {count: models[0].transfer(new[0, :count]) for count in (10, 200)}
    return {key: measure_valid_steps(x, test, 1500, 40)["valid_steps"] for key, x in models.items()}


def score_dysts(esn: cc.ESN, name: str, arrays: Any, first_row: int = 1200) -> Scores:
    """The sMAPE of 200 rows after 1000, in percent. A diverged forecast scores 200."""
    scores, start = {}, time.process_time()
    for system, rows in arrays.items():
        train, test = np.split(rows[first_row : first_row + 1200], [1000])
        forecast = esn.fit(train).forecast(train, 200)
        ratios = abs(forecast - test) / (abs(forecast) + abs(test) + 1e-300)
        scores[system] = float(200 * np.nan_to_num(ratios, nan=1).mean())
    values = np.array([*scores.values()])
    return {
        "systems": len(values),
        "median": float(np.median(values)),
        "share_above_44.1": round(float(np.mean(values > 44.1)), 3),
        "above_44.1": [system for system, value in scores.items() if value > 44.1],
        "cpu_seconds": round(time.process_time() - start),
    }


def get_scorer(name: str) -> Callable[[cc.ESN, str, Any], Scores]:
    if name in HORIZON_TASKS:
        return score_horizon
    return {"dispersion": score_dispersion, "dysts": score_dysts}.get(name, score_apebench)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--variants", nargs="+", default=["default"], choices=VARIANTS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", cc.ChaoscastWarning)
    cc.ESN().fit(cc.Lorenz63().simulate(300, 0.02))  # loads the kernels
    for name in arguments.names or sorted(x.stem for x in arguments.directory.glob("*.npz")):
        for variant in arguments.variants:
            arrays = np.load(arguments.directory / f"{name}.npz")
            print(
                name,
                variant,
                json.dumps(get_scorer(name)(VARIANTS[variant], name, arrays)),
                flush=True,
            )


if __name__ == "__main__":
    main()
