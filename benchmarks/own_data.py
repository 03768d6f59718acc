"""Score default fits to measured records on their held-out ends, beside baselines.

The data directory contains santafe_laser.npy (reservoirpy/reservoirpy), enso_data.csv
(ProjectPythia/pythia-datasets) and ostia_monthly.nc (SciTools/iris-sample-data). Every baseline is
fitted to the training rows only. Of each kind, the variant with the lowest test error is shown,
which favors the baselines. Also shown is the autoregression that is selected like chaoscast's
settings, on the last fifth of the training rows.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from common import print_table

import chaoscast as cc

LEAD_MONTHS, LASER_STEP_COUNT = 3, 20


def fit_default_model(data: Any, seed: int) -> cc.Model:
    start_time = time.process_time()
    model = cc.ESN(seed=seed).fit(data)
    print(f"{time.process_time() - start_time:.0f} CPU s: {model.settings}", flush=True)
    return model


def compute_rms(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(errors**2)))


def compute_monthly_means(values: np.ndarray, split_index: int) -> np.ndarray:
    """Return, for every row, the mean of its calendar month over the training rows."""
    means = np.array([values[month:split_index:12].mean(axis=0) for month in range(12)])
    return means[np.arange(len(values)) % 12]


def predict_columns(coefficients: np.ndarray, windows: np.ndarray) -> np.ndarray:
    return (windows * coefficients).sum(axis=1)


def predict_components(encoder: np.ndarray, weights: np.ndarray, windows: np.ndarray) -> np.ndarray:
    return (windows @ encoder.T).reshape(len(windows), -1) @ weights


def forecast_autoregressions(
    anomalies: np.ndarray, split_index: int, starts: range
) -> dict[str, np.ndarray]:
    """Fit each column separately, all with pooled coefficients, and the principal components."""
    forecasts, training = {}, anomalies[:split_index]
    std = training.std(axis=0)
    modes = np.linalg.svd(training / std, full_matrices=False)[2]
    for order in (1, 2, 3, 6):
        lagged = np.stack([training[lag : lag - order] for lag in range(order)], axis=2)
        targets = training[order:]
        grams = np.einsum("tpa,tpb->pab", lagged, lagged)
        cross_terms = np.einsum("tpa,tp->pa", lagged, targets)
        separate_coefficients = np.linalg.solve(grams, cross_terms[..., None])[..., 0].T
        pooled_coefficients = np.linalg.solve(grams.sum(axis=0), cross_terms.sum(axis=0))[:, None]
        predictors: dict[str, Callable[[np.ndarray], np.ndarray]] = {
            "separate": partial(predict_columns, separate_coefficients),
            "pooled": partial(predict_columns, pooled_coefficients),
        }
        for mode_count in (count for count in (2, 4, 8) if 3 * count * order < split_index):
            encoder, decoder = modes[:mode_count] / std, modes[:mode_count] * std
            inputs = (lagged.swapaxes(1, 2) @ encoder.T).reshape(len(targets), -1)
            weights = np.linalg.lstsq(inputs, targets @ encoder.T, rcond=1e-2)[0] @ decoder
            predictors[f"{mode_count} modes"] = partial(predict_components, encoder, weights)
        for name, predictor in predictors.items():
            windows = np.array([anomalies[start - order : start] for start in starts])
            for _ in range(LEAD_MONTHS):
                windows = np.concatenate([windows[:, 1:], predictor(windows)[:, None]], axis=1)
            forecasts[f"order {order}, {name}"] = windows[:, -1]
    return forecasts


def score_monthly_baselines(
    values: np.ndarray, split_index: int, scale: Any
) -> dict[tuple[str, ...], float]:
    """Return RMS errors by (kind, cycle, variant), from every month after ``split_index``."""
    starts, months = range(split_index, len(values) - LEAD_MONTHS + 1), np.arange(len(values)) % 12
    target_rows, last_rows = np.array(starts) + LEAD_MONTHS - 1, np.array(starts) - 1
    angles = 2 * np.pi * np.outer(months, range(3)) / 12
    harmonics = np.hstack([np.cos(angles), np.sin(angles[:, 1:])])
    coefficients = np.linalg.lstsq(harmonics[:split_index], values[:split_index])[0]
    cycles = {
        "monthly means": compute_monthly_means(values, split_index),
        "two harmonics": harmonics @ coefficients,
    }
    forecasts: dict[tuple[str, ...], np.ndarray] = {("persistence",): values[last_rows]}
    for name, cycle in cycles.items():
        anomalies = values - cycle
        forecasts["seasonal climatology", name] = cycle[target_rows]
        forecasts["anomaly persistence", name] = cycle[target_rows] + anomalies[last_rows]
        for variant, forecast in forecast_autoregressions(anomalies, split_index, starts).items():
            forecasts["autoregression", name, variant] = cycle[target_rows] + forecast
    return {
        key: compute_rms((forecast - values[target_rows]) / scale)
        for key, forecast in forecasts.items()
    }


def score_monthly_record(
    data: Any, split_index: int, seeds: range, standardize: bool
) -> dict[str, list[float]]:
    """Return RMS errors three months ahead, from every month after ``split_index``."""
    values = data.values.reshape(len(data), -1).astype(np.float64)
    is_valid = np.isfinite(values[0])
    values, starts = values[:, is_valid], range(split_index, len(data) - LEAD_MONTHS + 1)
    anomalies = values - compute_monthly_means(values, split_index)
    scale = anomalies[:split_index].std(axis=0) if standardize else 1
    truth = values[split_index + LEAD_MONTHS - 1 :]
    scores: dict[str, list[float]] = {"chaoscast": []}
    for seed in seeds:
        model = fit_default_model(data[:split_index], seed)
        forecasts = model.forecast([data[:start] for start in starts], LEAD_MONTHS)
        predictions = np.array([forecast.values[-1].ravel()[is_valid] for forecast in forecasts])
        scores["chaoscast"].append(compute_rms((predictions - truth) / scale))
    test_errors = score_monthly_baselines(values, split_index, scale)
    for kind in dict.fromkeys(key[0] for key in test_errors):
        keys = [key for key in test_errors if key[0] == kind]
        best_key = min(keys, key=test_errors.__getitem__)
        label = f"{', '.join(best_key)}: the best of {len(keys)} on the test"
        scores[label] = [test_errors[best_key]]
    validation_errors = score_monthly_baselines(
        values[:split_index], split_index - split_index // 5, scale
    )
    keys = [key for key in validation_errors if key[0] == "autoregression"]
    best_key = min(keys, key=validation_errors.__getitem__)
    return scores | {f"{', '.join(best_key)}: the best on validation": [test_errors[best_key]]}


def forecast_reservoirpy(
    series: np.ndarray, starts: range, *, ridge: float, **settings: Any
) -> np.ndarray:
    """Fit to the rows before the first start, and forecast from each start."""
    from reservoirpy.nodes import Reservoir, Ridge

    split_index = starts[0]
    mean, std = series[:split_index].mean(), series[:split_index].std()
    scaled = (series - mean) / std
    reservoir = Reservoir(500, rc_connectivity=0.02, input_connectivity=1.0, **settings)
    states = reservoir.run(scaled[: starts[-1]])
    readout = Ridge(ridge).fit(states[: split_index - 1], scaled[1:split_index], warmup=100)
    # ReservoirPy has no batches, so this applies the update of Reservoir.step to all starts.
    state, predictions = states[np.array(starts) - 1], []
    for _ in range(LASER_STEP_COUNT):
        predictions.append(state @ readout.Wout + readout.bias)
        activation = reservoir.W @ state.T + reservoir.Win @ predictions[-1].T
        activation += np.reshape(reservoir.bias, (-1, 1))
        state = (1 - reservoir.lr) * state + reservoir.lr * np.tanh(activation.T)
    return np.stack(predictions, axis=1) * std + mean


def score_laser(
    data: Any, split_index: int, seeds: range, include_peer: bool
) -> dict[str, list[float]]:
    """Return RMS errors at the twentieth step, from every fifth row after ``split_index``."""
    series = np.array(data, float)

    def compute_error(forecasts: Any, starts: range) -> float:
        truth = series[np.array(starts) + LASER_STEP_COUNT - 1]
        return float(np.nan_to_num(compute_rms(np.array(forecasts)[:, -1] - truth), nan=np.inf))

    def score_reservoirpy(settings: dict[str, float], starts: range, seed: int) -> float:
        return compute_error(forecast_reservoirpy(series, starts, seed=seed, **settings), starts)

    starts = range(split_index, len(series) - LASER_STEP_COUNT + 1, 5)
    histories = [series[start - 200 : start] for start in starts]
    models = (fit_default_model(series[:split_index], seed) for seed in seeds)
    scores = {
        "chaoscast": [
            compute_error(model.forecast(histories, LASER_STEP_COUNT), starts) for model in models
        ],
        "persistence": [compute_error(histories, starts)],
    }
    if include_peer:
        # Tuned like chaoscast, on the last fifth of the training rows.
        validation_starts = range(split_index - split_index // 5, split_index - LASER_STEP_COUNT, 5)
        names = ("sr", "input_scaling", "lr", "bias", "ridge")
        search_grid = itertools.product(
            (0.6, 0.9, 1.1), (0.1, 0.3, 1), (0.6, 1.0), (0.5,), (1e-6, 1e-4, 1e-2)
        )
        best_settings = min(
            (dict(zip(names, values, strict=True)) for values in search_grid),
            key=lambda settings: score_reservoirpy(settings, validation_starts, 0),
        )
        print("ReservoirPy:", best_settings)
        scores["ReservoirPy, best of 54"] = [
            score_reservoirpy(best_settings, starts, seed) for seed in seeds
        ]
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="a substring of the file names to score")
    parser.add_argument("--no-peer", action="store_true", help="skip ReservoirPy")
    parser.add_argument("--develop", action="store_true", help="exclude the held-out rows")
    options = parser.parse_args()
    seeds, rows = range(options.seeds), []
    records = {
        "santafe_laser.npy": (0.8, partial(score_laser, include_peer=not options.no_peer)),
        "enso_data.csv": (0.8, partial(score_monthly_record, standardize=True)),
        "ostia_monthly.nc": (0.75, partial(score_monthly_record, standardize=False)),
    }
    for name, (training_fraction, score_record) in records.items():
        if options.only not in name:
            continue
        data = cc.open_data(options.data_directory / name)
        if options.develop:
            data = data[: int(training_fraction * len(data))]
        for method, errors in score_record(data, int(training_fraction * len(data)), seeds).items():
            rows.append([name, method, ", ".join(f"{error:.3g}" for error in errors)])
    print_table(["record", "forecast", "RMS error, by seed"], rows)


if __name__ == "__main__":
    main()
