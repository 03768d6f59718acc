"""Check that long free runs of default fits are stable and have the right statistics.

Each seed has its own training data and weights. The statistics are compared with those of eight
noise-free reference trajectories, each as long as the free run. The sampling error is the largest
error of one reference trajectory against the other seven.
"""

import argparse
import time
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from common import cache_result, print_table

import chaoscast as cc

TRAINING_LENGTH, FREE_RUN_LENGTH, REFERENCE_COUNT = 20_000, 100_000, 8


@dataclass(frozen=True)
class Setup:
    system: cc.System
    dt: float = 0.25
    noise: float = 0.0  # observation noise, as a fraction of the standard deviation
    is_rescaled: bool = False  # data × 1000 + 300
    is_ergodic: bool = True


PATHAK_FORCING = {"forcing": 0.01, "forcing_wavelength": 100}
SETUPS = {
    "KS 18, 64 points": Setup(cc.KS(18, 64), is_ergodic=False),
    "KS 22, 64 points": Setup(cc.KS(22, 64)),
    "KS 22, 64 points, 1% noise": Setup(cc.KS(22, 64), noise=0.01),
    "KS 36, 96 points, × 1000 + 300": Setup(cc.KS(36, 96), is_rescaled=True),
    "KS 43, 128 points, γ = 0.1": Setup(cc.KS(43, 128, 0.1), is_ergodic=False),
    "KS 80, 192 points, γ = 0.03, 1% noise": Setup(cc.KS(80, 192, 0.03), noise=0.01),
    "KS 100, 256 points, forced": Setup(cc.KS(100, 256, **PATHAK_FORCING)),
    "KS 100, 256 points, forced, 1% noise": Setup(cc.KS(100, 256, **PATHAK_FORCING), noise=0.01),
    "KS 200, 512 points": Setup(cc.KS(200, 512)),
    "Lorenz-96, F = 8": Setup(cc.Lorenz96(40, 8), 0.05),
    "Lorenz-63": Setup(cc.Lorenz63(), 0.02),
    "Lorenz-63, 1% noise, × 1000 + 300": Setup(cc.Lorenz63(), 0.02, 0.01, is_rescaled=True),
}


def compute_statistics(trajectory: np.ndarray) -> dict[str, Any]:
    """Return the spectrum of (time, point), or for three variables their means and variances."""
    if trajectory.shape[1] == 3:
        values = np.concatenate([trajectory.mean(axis=0), trajectory.var(axis=0)])
    else:
        values = cc.power_spectrum(trajectory).energy
    last_tenth = trajectory[-len(trajectory) // 10 :]
    return {"values": values.tolist(), "late_variance": last_tenth.var(axis=0).mean()}


def compute_error(values: np.ndarray, reference: np.ndarray) -> float:
    """Return the mean relative error over the modes that contain 99.9% of the energy.

    For means and variances, the error of a mean is relative to the standard deviation.
    """
    if len(reference) == 6:
        scales = np.append(np.sqrt(reference[3:]), reference[3:])
        return float(np.mean(np.abs(values - reference) / scales))
    order = 1 + np.argsort(-reference[1:])
    mode_count = 1 + np.searchsorted(np.cumsum(reference[order]), 0.999 * reference[1:].sum())
    modes = order[:mode_count]
    return float(np.mean(np.abs(values[modes] / reference[modes] - 1)))


def compute_reference_statistics(setup: Setup) -> list[dict[str, Any]]:
    data = setup.system.simulate(FREE_RUN_LENGTH, setup.dt, trajectories=REFERENCE_COUNT, seed=1000)
    return [compute_statistics(trajectory) for trajectory in data.values]


def run_trial(setup: Setup, seed: int) -> dict[str, Any]:
    data = setup.system.simulate(TRAINING_LENGTH, setup.dt, seed=2000 + seed)
    noise = setup.noise * float(data.std()) * np.random.default_rng(seed).normal(size=data.shape)
    gain, offset = (1000, 300) if setup.is_rescaled else (1, 0)
    data = gain * (data + noise) + offset
    start_time = time.process_time()
    with warnings.catch_warnings(record=True) as recorded_warnings:
        warnings.simplefilter("always", cc.ChaoscastWarning)
        model = cc.ESN(seed=seed).fit(data)
        seconds = time.process_time() - start_time
        forecast, state = model.advance(data, FREE_RUN_LENGTH)
    trajectory = (forecast.values - offset) / gain
    return {
        "seconds": seconds,
        "settings": repr(model.settings),
        "warnings": [str(warning.message) for warning in recorded_warnings],
        "statistics": None if state.diverged else compute_statistics(trajectory),
    }


def format_errors(
    model_statistics: list[dict[str, Any]], references: list[dict[str, Any]], trial_count: int
) -> list[str]:
    # With dispersion, a reference may converge to a regular state with a much larger variance.
    max_variance = 1.5 * np.median([reference["late_variance"] for reference in references])
    chaotic_values = np.array(
        [entry["values"] for entry in references if entry["late_variance"] < max_variance]
    )
    errors = [
        compute_error(np.array(entry["values"]), chaotic_values.mean(axis=0))
        for entry in model_statistics
    ]
    sampling_error = max(
        compute_error(values, np.delete(chaotic_values, index, axis=0).mean(axis=0))
        for index, values in enumerate(chaotic_values)
    )
    pass_count = sum(error <= max(0.03, sampling_error) for error in errors)
    note = f" ({len(chaotic_values)} true runs)" if len(chaotic_values) < REFERENCE_COUNT else ""
    return [
        f"{np.mean(errors):.1%}",
        f"{max(errors):.1%}",
        f"{sampling_error:.1%}{note}",
        f"{pass_count} of {trial_count}",
    ]


def build_row(name: str, setup: Setup, seeds: range) -> list[Any]:
    references = cache_result(
        f"truth of {setup.system}, {setup.dt}", compute_reference_statistics, setup
    )
    trials = [
        cache_result(f"stability of {name}, {seed}", run_trial, setup, seed) for seed in seeds
    ]
    model_statistics = [trial["statistics"] for trial in trials if trial["statistics"]]
    min_variance = 0.1 * min(reference["late_variance"] for reference in references)
    decayed_count = sum(entry["late_variance"] < min_variance for entry in model_statistics)
    if setup.is_ergodic and model_statistics:
        error_cells = format_errors(model_statistics, references, len(trials))
    else:
        error_cells = ["not ergodic" if model_statistics else "", "", "", ""]
    diverged_count = len(trials) - len(model_statistics)
    mean_seconds = np.mean([trial["seconds"] for trial in trials])
    return [name, diverged_count, decayed_count, *error_cells, f"{mean_seconds:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a substring of the setup names to run")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    rows = [build_row(name, setup, seeds) for name, setup in SETUPS.items() if options.only in name]
    header = ["set-up", "diverged", "died out", "mean error", "worst error", "sampling error"]
    print_table([*header, "within 3% or that", "fit, CPU s"], rows)


if __name__ == "__main__":
    main()
