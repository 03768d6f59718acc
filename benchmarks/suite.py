"""The default fit on many unlike data sets, beside linear baselines and a tuned ReservoirPy.

Develop on the development half only. Score the sealed half once, when the search is final.

All contestants forecast from the same 20 starts in the test rows, which follow the training rows.
Errors are divided by each variable's standard deviation in time over the training rows.

- horizon: mean steps until the RMS error passes 0.5, up to the data set's step count.
- error: RMS error over starts and variables, averaged over the data set's range of leads.
- long run: whether a free run diverges or dies out; an ensemble member on stochastic records.
- fit seconds: CPU time, summed over threads. For a baseline it covers all its candidates.

Results are cached by data set, contestant, seed and label. The baselines do not depend on
chaoscast, so they have one seed and no label. Give each version of chaoscast its own --label.
"""

import argparse
import math
import statistics
import time
import warnings
from typing import Any

import numpy as np
from common import cache_result, print_table
from suite_baselines import (
    Result,
    classify_long_run,
    get_long_run_length,
    score_forecasts,
    score_linear_baselines,
    score_reservoirpy,
    select_test_starts,
    standardize_values,
)
from suite_data import HALVES, DatasetSpec, load_dataset, select_half

import chaoscast as cc

CONTESTANTS = ("chaoscast", "linear", "reservoirpy")
BASELINE_SEED = 0
MAX_HISTORY_LENGTH = 1000
MAX_ERROR_RATIO, MIN_HORIZON_RATIO, MIN_MEDIAN_HORIZON_RATIO = 1.05, 0.8, 2.0


def slice_rows(data: Any, start: int, stop: int) -> Any:
    return getattr(data, "iloc", data)[start:stop]


def score_chaoscast(spec: DatasetSpec, data: Any, seed: int) -> Result:
    """Score the default fit. If chaoscast raises its own error, that is recorded as a failure."""
    series, starts = standardize_values(data, data, spec), select_test_starts(spec)
    history_length = min(MAX_HISTORY_LENGTH, spec.training_length)
    histories = [slice_rows(data, start - history_length, start) for start in starts]
    start_time = time.process_time()
    try:
        with warnings.catch_warnings(action="ignore", category=cc.ChaoscastWarning):
            model = cc.ESN(seed=seed).fit(slice_rows(data, 0, spec.training_length))
            fit_seconds = time.process_time() - start_time
            forecasts = model.forecast(histories, spec.step_count)
            if spec.is_stochastic:
                trajectory = model.forecast(histories[0], get_long_run_length(spec), members=2)[0]
            else:
                trajectory = model.forecast(histories[0], get_long_run_length(spec))
    except cc.ChaoscastError as error:
        failure = {"horizon": 0.0, "error": math.inf, "long_run": "raises", "model": str(error)}
        return failure | {"fit_seconds": time.process_time() - start_time}
    forecasts = standardize_values([np.asarray(forecast) for forecast in forecasts], data, spec)
    return score_forecasts(forecasts, series, starts, spec.lead_count) | {
        "long_run": classify_long_run(standardize_values(trajectory, data, spec), series, spec),
        "fit_seconds": fit_seconds,
        "model": repr(model.settings),
    }


def score_contestant(spec: DatasetSpec, contestant: str, seeds: list[int], label: str) -> Result:
    """Return the mean scores over the seeds, and every long-run failure among them."""
    data = load_dataset(spec)
    if contestant != "chaoscast":
        key = f"suite/{spec.name}/{contestant}/{BASELINE_SEED}/"
        if contestant == "linear":
            return cache_result(key, score_linear_baselines, spec, data)
        return cache_result(key, score_reservoirpy, spec, data, BASELINE_SEED)
    results = [
        cache_result(
            f"suite/{spec.name}/chaoscast/{seed}/{label}", score_chaoscast, spec, data, seed
        )
        for seed in seeds
    ]
    failures = [result["long_run"] for result in results if result["long_run"] != "ok"]
    return {
        name: statistics.fmean(result[name] for result in results)
        for name in ("horizon", "error", "fit_seconds")
    } | {"long_run": ", ".join(failures) or "ok"}


def compute_ratio(numerator: float, denominator: float) -> float:
    if denominator == 0:
        return math.inf if numerator else 1.0
    return numerator / denominator


def print_scores(scores: dict[DatasetSpec, dict[str, Result]], contestants: list[str]) -> None:
    """Print one row for each data set. A cell has one value for each contestant."""
    formats = {"horizon": ".1f", "error": ".3g", "long_run": "", "fit_seconds": ".1f"}
    rows = []
    for spec, results in scores.items():
        cells = [
            " / ".join(
                "n/a" if result[metric] is None else format(result[metric], format_spec)
                for result in results.values()
            )
            for metric, format_spec in formats.items()
        ]
        best_linear = results["linear"]["model"] if "linear" in results else ""
        rows.append([spec.name, spec.kind, spec.step_count, *cells, best_linear])
    print(f"\nCells show {' / '.join(contestants)}.\n")
    metrics = [metric.replace("_", " ") for metric in formats]
    print_table(["data set", "kind", "max horizon", *metrics, "best linear"], rows)


def print_verdicts(scores: dict[DatasetSpec, dict[str, Result]]) -> None:
    """Print each acceptance criterion, with the data sets that fail it."""
    long_run_failures, error_failures, horizon_failures, deterministic_ratios = [], [], [], []
    for spec, results in scores.items():
        result = results["chaoscast"]
        error_ratio = compute_ratio(result["error"], results["linear"]["error"])
        horizon_ratio = compute_ratio(result["horizon"], results["reservoirpy"]["horizon"])
        if result["long_run"] != "ok":
            long_run_failures.append(f"{spec.name} ({result['long_run']})")
        if error_ratio > MAX_ERROR_RATIO:
            error_failures.append(f"{spec.name} ({error_ratio:.3g}x)")
        if horizon_ratio < MIN_HORIZON_RATIO:
            horizon_failures.append(f"{spec.name} ({horizon_ratio:.2f}x)")
        if not spec.is_stochastic:
            deterministic_ratios.append(horizon_ratio)
    criteria = {
        "no run diverges or dies out": long_run_failures,
        f"error at most {MAX_ERROR_RATIO}x the best linear baseline's": error_failures,
        f"horizon at least {MIN_HORIZON_RATIO}x ReservoirPy's": horizon_failures,
    }
    rows = [
        [name, f"fails on {len(x)} of {len(scores)}" if x else "holds", ", ".join(x)]
        for name, x in criteria.items()
    ]
    if deterministic_ratios:
        median = statistics.median(deterministic_ratios)
        rows.append(
            [
                f"median deterministic horizon at least {MIN_MEDIAN_HORIZON_RATIO}x ReservoirPy's",
                "holds" if median >= MIN_MEDIAN_HORIZON_RATIO else "fails",
                f"{median:.2f}x over {len(deterministic_ratios)} data sets",
            ]
        )
    print()
    print_table(["criterion", "verdict", "details"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("half", choices=HALVES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", default=[""], help="substrings of names or kinds")
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=CONTESTANTS)
    parser.add_argument("--label", default=cc.__version__, help="cache key of chaoscast's results")
    options = parser.parse_args()
    contestants = [name for name in CONTESTANTS if name in options.contestants]
    specs = [
        spec
        for spec in select_half(options.half)
        if any(pattern in spec.name or pattern in spec.kind for pattern in options.only)
    ]
    if not specs:
        parser.error(f"--only {options.only} matches no data set in the {options.half} half")
    scores = {
        spec: {x: score_contestant(spec, x, options.seeds, options.label) for x in contestants}
        for spec in specs
    }
    print_scores(scores, contestants)
    if len(contestants) == len(CONTESTANTS):
        print_verdicts(scores)


if __name__ == "__main__":
    main()
