"""The fit and the transfer of data that may have observation noise or missing values.

Clean, complete data goes straight to the usual fit. Otherwise a tendency is learned through a
filter. If that is not decisive, the usual fit competes: on the data as it is, on its complete
stretches, or on gaps that are filled first by interpolation and then by the model itself.
"""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from chaoscast.assimilation.noise import MIN_NOISE
from chaoscast.assimilation.observations import (
    Observations,
    Sensors,
    assign_variables,
    count_variables,
)
from chaoscast.backends.base import Backend
from chaoscast.backends.cpu.engine import CPU
from chaoscast.backends.rollout import forecast_rows
from chaoscast.data.dataset import Dataset, flatten_rows
from chaoscast.data.forced_trajectory import replace_values
from chaoscast.data.forcing import Physics
from chaoscast.data.gaps import bridge_gaps, select_first_rows, split_at_long_gaps, split_at_missing
from chaoscast.data.preprocessor import PreparedData, Preprocessor
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.errors import ChaoscastWarning
from chaoscast.models.linear import LinearModel
from chaoscast.models.tendency import TendencyModel
from chaoscast.runtime import progress, threads
from chaoscast.training.readout import DISABLING_RIDGE, train_model
from chaoscast.tuning.assimilator import Assimilator, build_problem
from chaoscast.tuning.calibration import ProcessNoise
from chaoscast.tuning.candidates import GivenSettings, needs_search
from chaoscast.tuning.evaluator import choose_history_length
from chaoscast.tuning.filtered_tendency import FilteredFit, fit_filtered_tendency, list_templates
from chaoscast.tuning.filtered_validation import compute_holdout_loss
from chaoscast.tuning.first_guess import ObservedData
from chaoscast.tuning.pipeline import NO_CYCLES, fit_dataset
from chaoscast.tuning.result import FitResult
from chaoscast.tuning.tendency_search import allows_tendency
from chaoscast.tuning.transfer import transfer_models

_CHECKED_VALUES, _MAX_LEARNED_VALUES = 2**18, 2**23
_MIN_CHECKED_ROWS, _MAX_CHECKED_VARIABLES, _MAX_RESIDUAL_ROWS = 64, 50, 1000
_MAX_ERROR_OVER_NOISE = 1.5
_MAX_NOISE = 0.95  # of the data's standard deviation; more leaves no signal
_MIN_LEARNED_ROWS, _MAX_FILTERED_POINTS, _MAX_FILTERED_ERROR = 30, 32, 0.25
# A stretch of complete rows loses about this many to synchronization, and may lose this share.
_WASHOUT, _MAX_LOST_SHARE = 20, 0.15
Fit = tuple[FitResult, Preprocessor]


def _measure_lost_share(parts: Dataset, whole: Dataset) -> float:
    """The share of the usable rows of ``whole`` that training on its ``parts`` would lose."""
    usable = sum(max(0, length - _WASHOUT) for length in parts.lengths)
    return 1 - usable / max(1, sum(max(1, length - _WASHOUT) for length in whole.lengths))


def _join_short_gaps(dataset: Dataset) -> Dataset:
    """Turn short gaps in time into NaN, if splitting there would lose much of the data."""
    gap_count = len(dataset.origins) - 1 - dataset.origins[-1].trajectory
    if not dataset.has_missing and _WASHOUT * gap_count < _MAX_LOST_SHARE * sum(dataset.lengths):
        return dataset
    return bridge_gaps(dataset)


def _sample_first_rows(dataset: Dataset) -> ObservedData:
    return ObservedData(
        select_first_rows(dataset, max(_MIN_CHECKED_ROWS, _CHECKED_VALUES // dataset.point_count))
    )


def _has_white_noise(dataset: Dataset) -> bool:
    """Whether some first rows have a noise floor in most variables. It takes milliseconds."""
    if count_variables(dataset.grid, dataset.axis_labels) > _MAX_CHECKED_VARIABLES:
        return False
    observed = _sample_first_rows(dataset)
    bound, variables = observed.noise_bound, assign_variables(dataset)
    levels = bound.std[variables] / observed.moments[1]
    return bool(
        bound.is_white.mean() > 0.5
        and np.nanmax(levels) > MIN_NOISE
        and np.nanmin(levels) < _MAX_NOISE
    )


def _attribute_noise(fit: Fit, dataset: Dataset, forcing: Any) -> Fit:
    """Record the noise floor of complete data where it is most of a skillful model's error.

    The spectrum of an autoregression has a floor too, but at half the size of its errors.
    """
    result, preprocessor = fit
    model, sample = (
        result.models[0],
        _sample_first_rows(preprocessor.transform_training_data(dataset, forcing)),
    )
    trajectory = max(sample.dataset.trajectories, key=len)[:_MAX_RESIDUAL_ROWS]
    residuals = CPU.compile_model(model, sample.dataset.grid).compute_residuals(trajectory)
    if not (residuals := residuals[len(residuals) // 4 :]).size:
        return fit
    scale, variables = (
        model.scaling.broadcast_to_points(dataset.point_count)[1],
        assign_variables(dataset),
    )
    is_valid, bound = ~dataset.grid.is_masked, sample.noise_bound
    errors, variance = (
        np.bincount(variables, x * is_valid) / np.maximum(np.bincount(variables, is_valid), 1)
        for x in (np.mean(residuals**2, axis=0) * scale**2, sample.moments[1] ** 2)
    )
    is_noise = (
        bound.is_white
        & (errors < (_MAX_ERROR_OVER_NOISE * bound.std) ** 2)
        & (errors < 0.4 * variance)
    )
    noise = np.where(is_noise, bound.std, 0) if is_noise.any() else None
    return replace(result, observation_noise=noise), preprocessor


def _learn_tendency(
    dataset: Dataset, given: GivenSettings, forcing: Any
) -> tuple[FilteredFit, Preprocessor, ObservedData] | None:
    if dataset.point_count < 2 or max(dataset.lengths) < _MIN_LEARNED_ROWS:
        return None
    if not allows_tendency(given, DataStatistics(dataset)):
        return None
    sample = _sample_first_rows(dataset)
    is_long = sum(dataset.lengths) > 2 * sum(sample.dataset.lengths)
    is_screened = is_long and forcing is None and not given.get("tendency")
    if is_screened and not list_templates(sample.interpolate_rows(removes_noise=True), False):
        return None
    if forcing is None:
        dataset = select_first_rows(dataset, max(200, _MAX_LEARNED_VALUES // dataset.point_count))
    observed = ObservedData(dataset)
    guess = observed.interpolate_rows(removes_noise=True)
    # An equation produces its own oscillations, so only requested cycles are removed.
    preprocessor, prepared = Preprocessor.fit(
        guess, forcing, None, NO_CYCLES | given | {"linear": False}, False
    )
    records, given = observed.read_anomalies(guess, prepared), given | preprocessor.settings
    with (
        progress.track_open_ended_task("Learning through a filter", 40),
        threads.limit_blas_threads(1),
        np.errstate(all="ignore"),
    ):
        fit = fit_filtered_tendency(observed, prepared, records, given)
    return fit and (fit, preprocessor, observed)


def fit_observations(
    backend: Backend, given: GivenSettings, dataset: Dataset, forcing: Any, physics: Physics | None
) -> Fit:
    """``fit_dataset`` for data that may have noise and NaN."""
    # The settings of a tendency with a zero readout fit the same kind of model again.
    is_alone = given.get("tendency") and given.get("ridge", 0) >= DISABLING_RIDGE
    is_searched = needs_search(given) or bool(is_alone)
    if forcing is None and is_searched:  # a forcing may lack the same rows
        dataset = _join_short_gaps(dataset)
    if not (dataset.has_missing or (is_searched and physics is None and _has_white_noise(dataset))):
        return fit_dataset(backend, given, dataset, forcing, physics)
    complete: Dataset | None = dataset
    if dataset.has_missing:
        dataset = split_at_long_gaps(dataset)
        complete = split_at_missing(dataset, _WASHOUT)
        complete = complete if _measure_lost_share(complete, dataset) < _MAX_LOST_SHARE else None
        if complete and not (is_searched and _has_white_noise(dataset)):
            return fit_dataset(backend, given, complete, forcing, physics)
    learned = _learn_tendency(dataset, given, forcing) if is_searched and physics is None else None
    if learned and (learned[0].is_decisive or given.get("tendency")):
        return _report_problems(learned[0].result), learned[1]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if complete:
            fit = fit_dataset(backend, given, complete, forcing, physics)
            fit = fit if physics else _attribute_noise(fit, complete, forcing)
        else:
            fit = _fit_filled(backend, given, ObservedData(dataset), forcing, physics)
    if learned and _is_better(learned[0], fit, learned[2], forcing):
        return _report_problems(learned[0].result), learned[1]
    for entry in caught:
        warnings.warn(entry.message, stacklevel=3)
    return fit


def _report_problems(result: FitResult) -> FitResult:
    if result.validation and result.validation.problems:
        warnings.warn("; ".join(result.validation.problems), ChaoscastWarning, stacklevel=4)
    return result


def _tune_assimilator(
    result: FitResult, dataset: Dataset, records: list[Observations]
) -> Assimilator:
    model, sensors = result.models[0], Sensors.create_pointwise(assign_variables(dataset))
    engine, errors = CPU.compile_model(model, dataset.grid), result.process_noise.errors
    with (
        warnings.catch_warnings(action="ignore", category=ChaoscastWarning),
        threads.limit_blas_threads(1),
    ):
        problem = build_problem(
            engine, errors, dataset, sensors, records, choose_history_length(model)
        )
        return Assimilator.tune(problem, dataset, records)


def _is_better(learned: FilteredFit, rival: Fit, observed: ObservedData, forcing: Any) -> bool:
    """Compare forecasts of the held-out rows. The rival has the advantage of knowing them."""
    (result, preprocessor), split = rival, learned.holdout
    assert learned.result.validation
    if learned.result.validation.problems:
        return False
    guess = observed.interpolate_rows(removes_noise=False)
    prepared = preprocessor.transform_training_data(guess, forcing)
    records = observed.read_anomalies(guess, prepared)
    record = max(records, key=lambda x: len(x.values)).select_rows(
        slice(-len(split.record.values), None)
    )
    split = split._replace(record=record)
    with threads.limit_blas_threads(1):
        if observed.dataset.has_missing:
            forecasts = split.forecast_from_filter(_tune_assimilator(result, prepared, [record]))[0]
        else:
            trajectory = max(prepared.trajectories, key=len)
            histories = [trajectory[: start - len(record.values)][-500:] for start in split.starts]
            engine = CPU.compile_model(result.models[0], prepared.grid)
            forecasts = forecast_rows(engine, histories, split.step_count)
    return learned.loss < compute_holdout_loss(split.measure_errors(forecasts))


def _fill_with_model(
    assimilator: Assimilator, records: list[Observations], prepared: Dataset
) -> Dataset:
    """Preprocessed data with the smoother's estimate where nothing was observed."""
    trajectories = []
    for record, trajectory in zip(records, prepared.trajectories, strict=True):
        with threads.limit_blas_threads(1):
            estimate = assimilator.estimate_rows(record)[0].mean
        rows = np.where(
            np.isnan(record.values) & ~prepared.grid.is_masked, estimate, flatten_rows(trajectory)
        )
        trajectories.append(
            replace_values(trajectory, rows.reshape(-1, *prepared.grid.snapshot_shape))
        )
    return replace(prepared, trajectories=tuple(trajectories))


def _fit_filled(
    backend: Backend,
    given: GivenSettings,
    observed: ObservedData,
    forcing: Any,
    physics: Physics | None,
) -> Fit:
    """Fit to interpolated data. A nonlinear model then fills the gaps, and is refitted."""
    guess = observed.interpolate_rows(removes_noise=False)
    with warnings.catch_warnings(action="ignore", category=ChaoscastWarning):
        best = fit_dataset(backend, given, guess, forcing, physics)
    result, preprocessor = best
    if _is_large_stochastic(result):
        return _report_problems(result), preprocessor
    prepared = preprocessor.transform_training_data(guess, forcing)
    records, model = observed.read_anomalies(guess, prepared), result.models[0]
    assimilator = _tune_assimilator(result, prepared, records)
    # The inputs of a hybrid were computed from the guess.
    if model.readout.any() and not (physics or isinstance(model.base, LinearModel)):
        filled = _fill_with_model(assimilator, records, prepared)
        refit = _refit_readouts(backend, result, filled)
        other = _tune_assimilator(refit, prepared, records)
        if other.loss < assimilator.loss:
            result, assimilator = refit, other
    return _report_problems(_adopt_noise(result, assimilator)), preprocessor


def _is_large_stochastic(result: FitResult) -> bool:
    """A filter of such a model is slow, and fills gaps little better than the interpolation."""
    model, validation = result.models[0], result.validation
    is_poor = validation is not None and validation.errors["model"][0] > _MAX_FILTERED_ERROR
    is_stochastic = is_poor or isinstance(model.base, LinearModel)
    return is_stochastic and model.grid.point_count > _MAX_FILTERED_POINTS


def _refit_readouts(backend: Backend, result: FitResult, dataset: Dataset) -> FitResult:
    models = (train_model(backend, x.settings, dataset, base=x.base) for x in result.models)
    return replace(result, models=tuple(models))


def _adopt_noise(result: FitResult, assimilator: Assimilator) -> FitResult:
    """Filled values are too predictable, so the process noise gets the size that a filter needs."""
    errors, gain = result.process_noise.errors, assimilator.settings.process_gain
    if errors is not None and gain > 1:
        result = replace(result, process_noise=ProcessNoise(gain * errors))
    return replace(result, observation_noise=assimilator.noise if assimilator.noise.any() else None)


def transfer_observations(
    backend: Backend,
    source: FitResult,
    given: GivenSettings,
    prepared: PreparedData,
    alpha: float | None,
    steps_per_year: float | None,
) -> FitResult:
    """``transfer_models`` for data that may have noise and NaN."""
    dataset, first = prepared.dataset, source.models[0]

    def transfer_rows(complete: Dataset) -> FitResult:
        complete = replace(prepared, dataset=complete).resample()
        return transfer_models(backend, source.models, given, complete, alpha, steps_per_year)

    can_learn = isinstance(first.base, TendencyModel) and alpha is None
    can_learn = (
        can_learn
        and max(dataset.lengths) >= _MIN_LEARNED_ROWS
        and prepared.working_grid == dataset.grid
    )
    is_noisy = can_learn and _has_white_noise(dataset)
    if not (dataset.has_missing or is_noisy):
        return transfer_rows(dataset)
    if dataset.has_missing and not is_noisy:
        complete = split_at_missing(dataset, _WASHOUT)
        if _measure_lost_share(complete, dataset) < _MAX_LOST_SHARE:
            return transfer_rows(complete)
    observed = ObservedData(dataset)

    def interpolate_rows(removes_noise: bool) -> Dataset:
        filled = observed.interpolate_rows(removes_noise).trajectories
        return replace(
            dataset,
            trajectories=tuple(map(replace_values, dataset.trajectories, filled, strict=True)),
            has_missing=False,
        )

    if can_learn:
        guess = interpolate_rows(removes_noise=True)
        with threads.limit_blas_threads(1), np.errstate(all="ignore"):
            fit = fit_filtered_tendency(
                observed, guess, observed.read_anomalies(guess, guess), given, first
            )
        if fit and (fit.is_decisive or not first.readout.any()):
            return replace(_report_problems(fit.result), alpha=0.0)
    if not dataset.has_missing:
        return transfer_rows(dataset)
    guess = interpolate_rows(removes_noise=False)
    if prepared.working_grid != dataset.grid or _is_large_stochastic(source):
        return transfer_rows(guess)
    records = observed.read_anomalies(guess, guess)
    with warnings.catch_warnings(action="ignore", category=ChaoscastWarning):
        result = transfer_rows(guess)
    assimilator = _tune_assimilator(result, guess, records)
    filled = _fill_with_model(assimilator, records, guess)
    return _adopt_noise(transfer_rows(filled), assimilator)
