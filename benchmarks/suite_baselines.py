"""The scores of ``suite.py``, and its linear and ReservoirPy baselines.

Arrays here are (time, variable) and standardized by the training rows. A start index is that of
the first forecast row. A forecaster takes start indices and a step count, reads only the rows
before each start, and returns (start, step, variable).
"""

import itertools
import time
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from scipy import linalg, signal
from suite_data import DatasetSpec

type Forecaster = Callable[[np.ndarray, int], np.ndarray]
type Result = dict[str, Any]

START_COUNT = 20
ERROR_THRESHOLD = 0.5
MIN_LONG_RUN_STD_RATIO = 0.2
RANDOM_SETTING_COUNT = 50
ORDERS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
RIDGES = (1e-10, 1e-7, 1e-5, 1e-3, 1e-2, 1e-1, 1.0)  # for each training row
MAX_LAGGED_FEATURES = 400


def standardize_values(values: Any, data: Any, spec: DatasetSpec) -> np.ndarray:
    """Scale (..., *space) ``values`` by the training rows of ``data``, and flatten the space."""
    training, values = np.asarray(data)[: spec.training_length], np.asarray(values)
    scaled = (values - training.mean(axis=0)) / training.std(axis=0)
    return scaled.reshape(*values.shape[: 1 - training.ndim], -1)


def select_starts(first: int, stop: int, step_count: int, count: int = START_COUNT) -> np.ndarray:
    """Return evenly spaced starts whose forecasts lie within rows ``first`` to ``stop``."""
    return np.unique(np.linspace(first, stop - step_count, count).round().astype(int))


def select_test_starts(spec: DatasetSpec) -> np.ndarray:
    stop = spec.training_length + spec.test_length
    return select_starts(spec.training_length, stop, spec.step_count)


def score_forecasts(
    forecasts: np.ndarray, series: np.ndarray, starts: np.ndarray, lead_count: int
) -> Result:
    """Return the mean horizon in steps, and the RMS error averaged over the first leads."""
    truth = series[starts[:, None] + np.arange(forecasts.shape[1])]
    with np.errstate(over="ignore", invalid="ignore"):
        squared_errors = np.square(forecasts - truth).mean(axis=2)
        squared_errors[np.isnan(squared_errors)] = np.inf
        error = np.sqrt(squared_errors[:, :lead_count].mean(axis=0)).mean()
    is_valid = np.logical_and.accumulate(squared_errors <= ERROR_THRESHOLD**2, axis=1)
    return {"horizon": float(is_valid.sum(axis=1).mean()), "error": float(error)}


def get_long_run_length(spec: DatasetSpec) -> int:
    """A trend is extrapolated only as far as it was observed."""
    return 10_000 if spec.is_stationary else spec.training_length


def classify_long_run(trajectory: np.ndarray, series: np.ndarray, spec: DatasetSpec) -> str:
    """Return "diverges", "dies out" or "ok".

    A trajectory diverges if it leaves a variable's observed range by more than the width of that
    range (three widths for non-stationary data). It dies out if the detrended standard deviation
    of its last quarter is under a fifth of the test data's, unless the true system decays.
    """
    margin = np.ptp(series, axis=0) * (1 if spec.is_stationary else 3)
    lower, upper = series.min(axis=0) - margin, series.max(axis=0) + margin
    if not ((lower <= trajectory) & (trajectory <= upper)).all():
        return "diverges"
    trajectory_std, test_std = (
        signal.detrend(rows, axis=0).std()
        for rows in (trajectory[-len(trajectory) // 4 :], series[spec.training_length :])
    )
    has_died_out = trajectory_std < MIN_LONG_RUN_STD_RATIO * test_std and not spec.is_decaying
    return "dies out" if has_died_out else "ok"


def check_long_run(forecaster: Forecaster, series: np.ndarray, spec: DatasetSpec) -> str | None:
    """The baselines have no process noise, so they are not checked on stochastic records."""
    if spec.is_stochastic:
        return None
    trajectory = forecaster(np.array([spec.training_length]), get_long_run_length(spec))[0]
    return classify_long_run(trajectory, series, spec)


# Linear baselines


def estimate_period(training: np.ndarray) -> float:
    """Return the period of the highest spectral peak with at least four cycles in ``training``."""
    frequencies, power = signal.periodogram(
        training, window="hann", nfft=16 * len(training), detrend="linear", axis=0
    )
    is_resolved = frequencies >= 4 / len(training)
    return 1 / frequencies[is_resolved][power[is_resolved].sum(axis=1).argmax()]


def fit_mean_function(
    training: np.ndarray, has_trend: bool, periods: tuple[float, ...], harmonic_count: int
) -> Callable[[np.ndarray], np.ndarray]:
    """Regress on a constant, a linear trend and harmonics; return a function of row indices."""
    frequencies = {round(k / x, 12) for x in periods for k in range(1, harmonic_count + 1)}
    angular_frequencies = 2 * np.pi * np.array([x for x in sorted(frequencies) if x <= 0.5])

    def build_regressors(rows: np.ndarray) -> np.ndarray:
        phases = rows[..., None] * angular_frequencies
        polynomial = (rows[..., None] / len(training)) ** np.arange(1 + has_trend)
        return np.concatenate([polynomial, np.cos(phases), np.sin(phases)], axis=-1)

    regressors = build_regressors(np.arange(len(training)))
    coefficients = np.linalg.lstsq(regressors, training, rcond=1e-6)[0]
    return lambda rows: build_regressors(rows) @ coefficients


def fit_autoregressions(
    series: np.ndarray,
    training_length: int,
    mean_options: tuple[Any, ...],
    component_count: int,
    order: int,
    ridges: tuple[float, ...],
) -> list[Forecaster]:
    """Fit a VAR(``order``) to the leading components of the anomalies, for each ridge."""
    compute_mean = fit_mean_function(series[:training_length], *mean_options)
    anomalies = series - compute_mean(np.arange(len(series)))
    covariance = anomalies[:training_length].T @ anomalies[:training_length]
    basis = np.linalg.eigh(covariance)[1][:, -component_count:]
    components = anomalies @ basis

    def stack_lags(starts: np.ndarray) -> np.ndarray:
        return components[starts[:, None] + np.arange(-order, 0)].reshape(len(starts), -1)

    def forecast_rows(weights: np.ndarray, starts: np.ndarray, step_count: int) -> np.ndarray:
        lagged, predictions = stack_lags(starts), []
        with np.errstate(over="ignore", invalid="ignore"):
            for _ in range(step_count):
                predictions.append(lagged @ weights)
                lagged = np.hstack([lagged[:, component_count:], predictions[-1]])
            mean = compute_mean(starts[:, None] + np.arange(step_count))
            return mean + np.stack(predictions, axis=1) @ basis.T

    features = stack_lags(np.arange(order, training_length))
    eigenvalues, eigenvectors = np.linalg.eigh(features.T @ features)
    cross_term = eigenvectors.T @ (features.T @ components[order:training_length])
    return [
        partial(forecast_rows, eigenvectors @ (cross_term / (eigenvalues + penalty)[:, None]))
        for penalty in len(features) * np.array(ridges)
    ]


def tune_autoregression(
    series: np.ndarray, spec: DatasetSpec, has_trend: bool, periods: tuple[float, ...]
) -> Forecaster:
    """Choose the harmonics, components, order and ridge on the last quarter of the training."""
    training, split_index = series[: spec.training_length], 3 * spec.training_length // 4
    lead_count = min(spec.lead_count, (len(training) - split_index) // 2)
    starts = select_starts(split_index, len(training), lead_count, 60)
    variable_count = series.shape[1]
    component_counts = [x for x in (4, 8, 16, 32) if x < variable_count] + [variable_count]
    harmonic_counts = (1, 3, 8) if periods else (0,)
    trials = []
    for harmonic_count, component_count, order in itertools.product(
        harmonic_counts, component_counts, ORDERS
    ):
        if order * component_count > min(MAX_LAGGED_FEATURES, split_index // 2):
            continue
        settings = ((has_trend, periods, harmonic_count), component_count, order)
        forecasters = fit_autoregressions(training, split_index, *settings, RIDGES)
        for ridge, forecaster in zip(RIDGES, forecasters, strict=True):
            forecasts = forecaster(starts, lead_count)
            error = score_forecasts(forecasts, training, starts, lead_count)["error"]
            trials.append((error, settings, ridge))
    _, settings, ridge = min(trials)
    return fit_autoregressions(series, len(training), *settings, (ridge,))[0]


def score_linear_baselines(spec: DatasetSpec, data: Any) -> Result:
    """Return the scores of the linear baseline with the least error on the test starts."""
    series, start_time = standardize_values(data, data, spec), time.process_time()
    training = series[: spec.training_length]
    periods = spec.periods or (estimate_period(training),)

    def repeat_last_period(period: int, starts: np.ndarray, step_count: int) -> np.ndarray:
        return series[starts[:, None] - period + np.arange(step_count) % period]

    def forecast_mean(options: tuple[Any, ...], starts: np.ndarray, step_count: int) -> np.ndarray:
        return fit_mean_function(training, *options)(starts[:, None] + np.arange(step_count))

    forecasters: dict[str, Forecaster] = {
        "climatology": partial(forecast_mean, (False, (), 0)),
        "seasonal climatology": partial(forecast_mean, (False, periods, 3)),
        "persistence": partial(repeat_last_period, 1),
    }
    for period in map(round, periods):
        forecasters[f"seasonal persistence ({period})"] = partial(repeat_last_period, period)
    for has_trend, has_harmonics in itertools.product((False, True), repeat=2):
        name = "VAR" + " + trend" * has_trend + " + harmonics" * has_harmonics
        forecasters[name] = tune_autoregression(series, spec, has_trend, periods * has_harmonics)
    fit_seconds, starts = time.process_time() - start_time, select_test_starts(spec)
    scores = {
        name: score_forecasts(forecaster(starts, spec.step_count), series, starts, spec.lead_count)
        for name, forecaster in forecasters.items()
    }
    best_name = min(scores, key=lambda name: scores[name]["error"])
    return scores[best_name] | {
        "long_run": check_long_run(forecasters[best_name], series, spec),
        "fit_seconds": fit_seconds,
        "model": best_name,
    }


# ReservoirPy


def sample_reservoir_settings(rng: np.random.Generator, variable_count: int) -> dict[str, Any]:
    def sample_log_uniform(lower: float, upper: float) -> float:
        return float(np.exp(rng.uniform(np.log(lower), np.log(upper))))

    return {
        "units": int(rng.choice([100, 300, 300, 500])),
        "sr": float(rng.uniform(0.05, 1.4)),
        "lr": min(1.0, sample_log_uniform(0.1, 1.6)),
        "input_scaling": sample_log_uniform(0.05, 2) / variable_count**0.5,
        "bias_scaling": sample_log_uniform(0.1, 2),
        "ridge": sample_log_uniform(1e-9, 10),
        "seed": int(rng.integers(2**31)),
    }


@cache
def sample_recurrent_weights(units: int, spectral_radius: float, seed: int) -> Any:
    """Cached across data sets, because scaling to the spectral radius costs more than a fit."""
    from reservoirpy.nodes import Reservoir

    reservoir = Reservoir(units, sr=spectral_radius, rc_connectivity=6 / units, seed=seed)
    reservoir.initialize(np.zeros((1, 1)))
    return reservoir.W


def fit_reservoirpy(series: np.ndarray, spec: DatasetSpec, settings: dict[str, Any]) -> Forecaster:
    """Fit ``Reservoir`` and ``Ridge`` to predict the next row."""
    from reservoirpy.mat_gen import uniform
    from reservoirpy.nodes import Reservoir, Ridge

    reservoir = Reservoir(
        **{name: settings[name] for name in ("lr", "input_scaling", "seed")},
        W=sample_recurrent_weights(settings["units"], settings["sr"], settings["seed"]),
        Win=uniform,
        bias=uniform(low=-settings["bias_scaling"], high=settings["bias_scaling"]),
        input_connectivity=1.0,
    )
    states = reservoir.run(series[: len(series) - spec.step_count])
    washout, stop = min(100, spec.training_length // 10), spec.training_length
    with warnings.catch_warnings(action="ignore", category=linalg.LinAlgWarning):
        readout = Ridge(settings["ridge"]).fit(
            states[washout : stop - 1], series[washout + 1 : stop]
        )

    def forecast_rows(starts: np.ndarray, step_count: int) -> np.ndarray:
        # ReservoirPy has no batches, so this applies the update of Reservoir.step to all starts.
        state, predictions = states[starts - 1].T, []
        for _ in range(step_count):
            predictions.append(state.T @ readout.Wout + readout.bias)
            activation = reservoir.W @ state + reservoir.Win @ predictions[-1].T
            activation += reservoir.bias[:, None]
            state = (1 - reservoir.lr) * state + reservoir.lr * np.tanh(activation)
        return np.stack(predictions, axis=1)

    return forecast_rows


def score_reservoirpy(spec: DatasetSpec, data: Any, seed: int) -> Result:
    """Return the scores of the random setting with the longest horizon on the test starts.

    Selecting on the test data makes this an optimistic estimate, deliberately.
    """
    series, starts = standardize_values(data, data, spec), select_test_starts(spec)
    rng, best_result, best_forecaster = np.random.default_rng(seed), None, None
    fit_seconds = 0.0
    for _ in range(RANDOM_SETTING_COUNT):
        settings, start_time = sample_reservoir_settings(rng, series.shape[1]), time.process_time()
        forecaster = fit_reservoirpy(series, spec, settings)
        fit_seconds += time.process_time() - start_time
        forecasts = forecaster(starts, spec.lead_count)
        last_errors = forecasts[:, -1] - series[starts + spec.lead_count - 1]
        # Longer forecasts cannot change the scores if every start has passed the threshold.
        if (np.square(last_errors).mean(axis=1) <= ERROR_THRESHOLD**2).any():
            forecasts = forecaster(starts, spec.step_count)
        result = score_forecasts(forecasts, series, starts, spec.lead_count) | {"model": settings}
        if best_result is None or get_rank_key(result) > get_rank_key(best_result):
            best_result, best_forecaster = result, forecaster
    long_run = check_long_run(best_forecaster, series, spec)
    return best_result | {"long_run": long_run, "fit_seconds": fit_seconds}


def get_rank_key(result: Result) -> tuple[float, float]:
    return result["horizon"], -result["error"]
