"""Calibrating an ensemble's process noise on out-of-sample errors."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from chaoscast.backends.cpu.engine import CPU
from chaoscast.backends.rollout import Rollout, forecast_rows
from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows
from chaoscast.data.forced_trajectory import ForcedTrajectory, get_forcing_values
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.diagnostics.evaluation import ForecastWindows
from chaoscast.errors import ChaoscastError
from chaoscast.models.linear import LinearModel
from chaoscast.models.parameters import ModelParameters
from chaoscast.tuning.evaluator import CandidateEvaluator, choose_history_length

Models = tuple[ModelParameters, ...]  # one for each reservoir
# An error like the members' own exceeds all of nine one time in ten.
_MEMBER_COUNT, _COVERAGE = 9, 0.9
_MAX_SAMPLES, _MAX_SAMPLE_VALUES = 256, 2**20
MIN_ROWS = 50
_SATURATION_ERROR = 0.5  # in standard deviations
_PATCH_COUNT = 600  # independent ones; a quarter as many scatter the coverage by four points
_MAX_NOISE_SAMPLES, _MAX_NOISE_CORRELATION = 2000, 0.4  # the second at lag 1
_VARIANCE_STEPS, _MIN_CORRELATION_TIMES = 2000, 20
_VARIANCE_GAIN_RANGE = 0.85, 1.2  # any wider, and short leads would lose their calibration
_MAX_RETAINED_VALUES = 2**24
_UNBIASED_ROWS_PER_FEATURE = 10  # with this many, in-sample errors are within 10% of others


class ProcessNoise:
    """The scaled errors (sample, point) that perturb an ensemble, computed on first use."""

    def __init__(self, source: Callable[[], FloatArray | None] | FloatArray | None = None) -> None:
        self._source = source

    @cached_property
    def errors(self) -> FloatArray | None:
        if callable(source := self._source):
            self._source = source = source()  # releases the training data
        return source

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessNoise, (self.errors,)


def defer_calibration(
    models: Models, dataset: Dataset, refit: Callable[[Dataset], Models]
) -> ProcessNoise:
    """For a fit that held no data out. It keeps a copy of the last rows until they are needed.

    In-sample errors are too small unless rows far outnumber features, so otherwise the model is
    fitted again without the rows that it is calibrated on.
    """
    settings, remaining = models[0].settings, _MAX_RETAINED_VALUES // dataset.grid.column_count
    time_count = sum(dataset.lengths) / settings.stride
    if is_unbiased := time_count >= _UNBIASED_ROWS_PER_FEATURE * models[0].readout.shape[2]:
        remaining = min(remaining, 5000)
    tails = []
    for trajectory in reversed(dataset.trajectories):
        if remaining > 0:
            tails.append(_copy_trajectory(trajectory[-remaining:]))
            remaining -= len(trajectory)
    retained = dataset.replace_trajectories(tails[::-1])

    def calibrate_retained() -> FloatArray | None:
        history_length = choose_history_length(models[0])
        evaluator = CandidateEvaluator(DataStatistics(retained), 1, settings.seed, history_length)
        try:
            return calibrate_held_out(evaluator, lambda x: models if is_unbiased else refit(x))
        except ChaoscastError:  # the remaining rows are too few to fit
            return None

    return ProcessNoise(calibrate_retained)


def _copy_trajectory(trajectory: Any) -> Any:
    rows, forcing = np.array(np.asarray(trajectory)), get_forcing_values(trajectory)
    if not isinstance(trajectory, ForcedTrajectory):
        return rows
    return ForcedTrajectory(rows, lambda times: forcing[times % len(rows)], range(len(rows)))


def _is_uncorrelated(errors: FloatArray) -> bool:
    return bool(np.vdot(errors[1:], errors[:-1]) < _MAX_NOISE_CORRELATION * np.vdot(errors, errors))


def sample_process_noise(
    evaluator: CandidateEvaluator, model: ModelParameters, scored: ModelParameters
) -> FloatArray | None:
    """The model's residuals at their out-of-sample size, if they are noise; otherwise None.

    The errors of a deterministic system are biases, which persist. Those of a noisy record are
    uncorrelated in time, and resampling them restores the record's variability.
    """
    dataset, washout = evaluator.dataset, model.settings.washout
    is_linear = isinstance(model.base, LinearModel) and not model.readout.any()
    if not is_linear and evaluator.is_deterministic(scored):
        return None
    row_count = max(16, min(_MAX_NOISE_SAMPLES, _MAX_SAMPLE_VALUES // dataset.point_count))
    engine, parts = evaluator.compile_model(model), []
    for trajectory in sorted(dataset.trajectories, key=len, reverse=True):
        if row_count > 0 and len(trajectory) > washout + 1:
            parts.append(engine.compute_residuals(trajectory[-row_count - washout - 1 :])[washout:])
            row_count -= len(parts[-1])
    errors = np.concatenate(parts)
    if is_linear:
        return errors
    if not _is_uncorrelated(errors):
        return None
    scale = (
        model.scaling.broadcast_to_points(dataset.point_count)[1]
        / evaluator.statistics.scaling.scale
    )
    in_sample = np.mean((errors * scale)[:, ~dataset.grid.is_masked] ** 2)
    return errors * float(
        np.clip(np.sqrt(np.mean(evaluator.compute_errors(scored)[:, 0] ** 2) / in_sample), 1, 3)
    )


def calibrate_searched(
    evaluator: CandidateEvaluator,
    model: ModelParameters,
    scored: ModelParameters,
    fit_models: Callable[[Dataset], Models],
) -> FloatArray | None:
    """The process noise of a model whose settings were chosen with an evaluator."""
    if (errors := sample_process_noise(evaluator, model, scored)) is None:
        return calibrate_held_out(evaluator, fit_models)
    statistics, dataset = evaluator.statistics, evaluator.dataset
    if _MIN_CORRELATION_TIMES * statistics.correlation_time > sum(dataset.lengths):
        return errors  # the record has not sampled its own variance
    # Regularization shrinks a long run's variance, and a slightly larger noise restores it.
    histories = next(evaluator.windows.iterate_batches())[0][:1]
    member_count = int(
        np.clip(2 * _MAX_SAMPLE_VALUES / (_VARIANCE_STEPS * dataset.point_count), 2, 32)
    )
    step_count = int(
        np.clip(8 * _MAX_SAMPLE_VALUES / (member_count * dataset.point_count), 50, _VARIANCE_STEPS)
    )
    rollout = Rollout.start_ensemble(
        [evaluator.compile_model(model)], histories, member_count, errors, model.settings.seed
    )
    rows = rollout.advance(step_count)[0][:, step_count // 5 :]
    variance, scale = dataset.column_statistics.variance, statistics.scaling.scale
    with np.errstate(all="ignore"):
        gain = np.sqrt(np.sum(variance / scale**2) / np.sum(rows.var(axis=(0, 1)) / scale**2))
    return errors * float(np.clip(np.nan_to_num(gain, nan=1), *_VARIANCE_GAIN_RANGE))


def calibrate_held_out(
    evaluator: CandidateEvaluator, fit_models: Callable[[Dataset], Models]
) -> FloatArray | None:
    """Calibrate models that are fitted to an evaluator's training data."""
    if not evaluator.has_holdout:
        return None
    count = min(16, len(evaluator.windows.positions), round(_PATCH_COUNT / evaluator.patch_count))
    return _calibrate_windows(fit_models(evaluator.training), evaluator.windows, max(2, count))


def calibrate_errors(
    models: Sequence[ModelParameters], dataset: Dataset, history_length: int, start_count: int
) -> FloatArray:
    """Calibrate on data that the models have not seen."""
    if dataset.grid != models[0].grid or max(dataset.lengths) < history_length + MIN_ROWS:
        raise ChaoscastError(
            f"an ensemble's spread is calibrated on {history_length + MIN_ROWS} rows or more, on "
            f"the model's own grid {models[0].grid}: give them to calibrate, or as the history"
        )
    history_length = max(history_length, min(models[0].settings.washout, 40))
    max_steps = (max(dataset.lengths) - history_length) // 2
    step_count = min(8 * DataStatistics(dataset).correlation_time + 4, max_steps)
    windows = ForecastWindows.sample_evenly(dataset, history_length, step_count, start_count)
    return _calibrate_windows(models, windows, start_count)


def _calibrate_windows(
    models: Sequence[ModelParameters], windows: ForecastWindows, start_count: int
) -> FloatArray:
    """One-step errors (sample, point), scaled so that the 90% band holds the truth that often.

    A model's errors persist over many steps and the perturbations do not, so those must be larger.
    Until they saturate, deviations grow in proportion to them, so one rollout serves any scale.
    """
    dataset, history_length, step_count = (
        windows.dataset,
        windows.history_length,
        windows.step_count,
    )
    engines = [CPU.compile_model(model, dataset.grid) for model in models[:_MEMBER_COUNT]]
    if models[0].settings.linear:  # uncorrelated residuals are the process noise, with no gain
        length = history_length + min(_MAX_NOISE_SAMPLES, _MAX_SAMPLE_VALUES // dataset.point_count)
        tail = max(dataset.trajectories, key=len)[-length - MIN_ROWS :]
        noise = engines[0].compute_residuals(tail)[history_length - 1 :]
        if len(noise) >= MIN_ROWS and _is_uncorrelated(noise):
            return noise
    sample_count = max(16, min(_MAX_SAMPLES, _MAX_SAMPLE_VALUES // dataset.point_count))
    batches = ForecastWindows.sample_evenly(
        dataset, history_length, 1, sample_count
    ).iterate_batches()
    errors = np.concatenate(
        [(forecast_rows(engines[0], x, 1) - truth)[:, 0] for x, truth in batches]
    )
    errors = np.nan_to_num(errors / models[0].scaling.broadcast_to_points(dataset.point_count)[1])
    max_error, gains = _SATURATION_ERROR * np.sqrt(dataset.column_statistics.variance.mean()), []
    for index, row in ForecastWindows.sample_evenly(
        dataset, history_length, step_count, start_count
    ).positions:
        trajectory = dataset.trajectories[index]
        history = [trajectory[row - history_length : row]]
        control = np.concatenate([forecast_rows(engine, history, step_count) for engine in engines])
        control = control[np.arange(_MEMBER_COUNT) % len(engines)]
        ensemble = Rollout.start_ensemble(
            engines, history, _MEMBER_COUNT, errors, models[0].settings.seed
        )
        deviations = np.abs(ensemble.advance(step_count)[0] - control)
        misses = control - flatten_rows(trajectory[row : row + step_count])
        is_linear = np.sqrt((misses[0] ** 2).mean(axis=1)) < max_error
        lead_count = max(1, int(np.logical_and.accumulate(is_linear).sum()))
        with np.errstate(all="ignore"):
            # The smallest scale at which the members lie on both sides of the truth.
            required = np.maximum(*((sign * misses / deviations).min(axis=0) for sign in (1, -1)))
        gains.append(required[lead_count // 2 : lead_count, ~dataset.grid.is_masked].ravel())
    finite = (values := np.concatenate(gains))[np.isfinite(values)]
    gain = float(np.quantile(finite, _COVERAGE)) if finite.size else 1.0
    return errors * max(gain, 1 / math.sqrt(_MEMBER_COUNT))
