"""From noisy or incomplete data to a validated model that is a tendency alone."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from chaoscast.assimilation.observations import Observations
from chaoscast.backends.cpu.integrator import Integrator
from chaoscast.data.dataset import Dataset, FloatArray
from chaoscast.data.forced_trajectory import ForcedTrajectory
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.models.parameters import ModelParameters
from chaoscast.models.tendency import TendencyModel
from chaoscast.training import readout
from chaoscast.training.snapshot_pairs import SnapshotPairs
from chaoscast.tuning import holdout
from chaoscast.tuning.assimilator import Assimilator
from chaoscast.tuning.base_candidates import build_base_only
from chaoscast.tuning.calibration import ProcessNoise
from chaoscast.tuning.candidates import GivenSettings
from chaoscast.tuning.evaluator import CandidateEvaluator
from chaoscast.tuning.filtered_validation import Holdout, compute_holdout_loss
from chaoscast.tuning.first_guess import ObservedData
from chaoscast.tuning.noisy_tendency import Pass, TendencyLearner, estimate_bandwidths
from chaoscast.tuning.nonlinearity import measure_nonlinear_gain
from chaoscast.tuning.result import FitResult
from chaoscast.tuning.tendency_search import create_template, list_families
from chaoscast.tuning.validation import Validation

_MIN_NONLINEAR_GAINS = 0.4, 0.15  # of a table, whose few samples gain more by chance; of a field
# The model error as a fraction of the RMS change: of a useful model, and of a decisive one.
_MAX_ERROR_FRACTION, _DECISIVE_ERROR_FRACTION, _EXACT_ERROR_FRACTION = 0.3, 0.1, 0.01
_BIAS_SIGNIFICANCE = 5.0  # standard errors of a complex mean
_PERSISTENCE_GAIN = 4.0  # an error of the coefficients persists, and process noise does not


class FilteredFit(NamedTuple):
    result: FitResult
    holdout: Holdout
    loss: float  # of its forecasts of the held-out rows
    is_decisive: bool  # whether its error is too small for any other model to be tried


def list_templates(guess: Dataset, is_required: bool) -> list[TendencyModel]:
    """Empty models of the likeliest families in which the first guess is nonlinear."""
    statistics = DataStatistics(holdout.select_excerpt(guess))
    template = create_template(statistics)
    fixed_points = tuple(np.flatnonzero(guess.grid.is_masked).tolist()) * statistics.is_grid
    bandwidths = estimate_bandwidths(guess, template.is_periodic)
    template = replace(template, bandwidths=bandwidths, fixed_points=fixed_points)
    min_gain = _MIN_NONLINEAR_GAINS[statistics.is_grid]
    models = [replace(template, family=x) for x in list_families(template, statistics)[:2]]
    return [x for x in models if is_required or measure_nonlinear_gain(x, guess) > min_gain]


def fit_filtered_tendency(
    observed: ObservedData,
    guess: Dataset,
    records: list[Observations],
    given: GivenSettings,
    source: ModelParameters | None = None,
) -> FilteredFit | None:
    """``guess`` and ``records`` are preprocessed. It returns None if no tendency is of use.

    A transfer starts from the tendency of its ``source``.
    """
    statistics = DataStatistics(holdout.select_excerpt(guess))
    split = Holdout.split(records, statistics.correlation_time, observed.moments[1])
    is_required, results = bool(given.get("tendency")), list[tuple[Pass, TendencyLearner]]()
    starts = [source.base] if source else list_templates(guess, is_required)
    for start in starts:
        assert isinstance(start, TendencyModel)
        if source:
            parameters = readout.extend_model(replace(source, readout=0 * source.readout), guess)
        else:
            # The filter updates the mean too, so the engine does not hold it.
            settings = {"conserve_mean": False} | given
            parameters = build_base_only(start, settings, statistics, statistics.dataset)
        learner = TendencyLearner(parameters, guess, split.training, observed.noise_bound)
        best = learner.select_terms(learner.learn_core(start))
        error = best.trial.settings.model_error / learner.step_size
        if is_required or error < _MAX_ERROR_FRACTION:
            results.append((best, learner))
        if not _DECISIVE_ERROR_FRACTION < error < _MAX_ERROR_FRACTION:
            break
    if not results:
        return None
    best, learner = min(results, key=lambda result: result[0].trial.loss)
    if not is_required and _has_static_bias(best, guess):
        return None
    return _finish_fit(best, learner, observed, guess, records, split)


def _has_static_bias(result: Pass, dataset: Dataset) -> bool:
    """Whether the innovations have a mean pattern, as under a forcing that the terms lack.

    Such a model forecasts well for a while, but has the wrong long-run statistics.
    """
    if result.model.family == "table":
        return False
    rows = np.nan_to_num(result.trial.innovations).reshape(
        -1, dataset.grid.variable_count, *dataset.shape
    )
    modes = np.fft.fftn(rows, axes=range(2, rows.ndim)).reshape(*rows.shape[:2], -1)[..., 1:]
    limit = _BIAS_SIGNIFICANCE * modes.std(axis=0) / math.sqrt(len(modes))
    return bool((abs(modes.mean(axis=0)) > limit).any())


def _finish_fit(
    scored: Pass,
    learner: TendencyLearner,
    observed: ObservedData,
    guess: Dataset,
    records: list[Observations],
    split: Holdout,
) -> FilteredFit | None:
    """Validate on the held-out rows, and then refine the coefficients with those too."""
    final = learner.refine_model(scored, records)
    settings, bound = final.trial.settings, observed.noise_bound.std
    noise = np.fmin(settings.noise, 1.15 * bound)
    assimilator = Assimilator(learner.build_problem(scored.model), scored.trial.settings, noise)
    forecasts, last_rows = split.forecast_from_filter(assimilator)
    climatology = assimilator.problem.climatology
    candidates = {
        "model": forecasts,
        "persistence": last_rows[:, None],
        "climatology": climatology.mean,
    }
    errors = {name: split.measure_errors(x) for name, x in candidates.items()}
    losses = {name: compute_holdout_loss(x) for name, x in errors.items()}

    problem = learner.build_problem(final.model)
    excerpt = max(records, key=lambda x: len(x.values)).select_rows(
        slice(max(200, min(2000, 2**17 // guess.point_count)))
    )
    rows = Assimilator(problem, settings, noise).estimate_rows(excerpt)[0].mean
    smoothed: Any = rows.reshape(-1, *guess.grid.snapshot_shape)
    if (forcing := excerpt.forcing).size:
        smoothed = ForcedTrajectory(smoothed, lambda x: forcing[x % len(forcing)], range(len(rows)))
    dataset = guess.replace_trajectories([smoothed])
    pairs = SnapshotPairs.sample(dataset, final.model.scaling, 128)
    samples = _sample_errors(final, dataset, pairs)
    step_size = math.sqrt(np.mean((pairs.targets - pairs.inputs) ** 2)) or 1.0
    base = replace(final.model, step_size=step_size, error=math.sqrt(np.mean(samples**2)))
    model = replace(problem.space.engine.parameters, base=base)
    long_run = CandidateEvaluator(DataStatistics(dataset), 1, model.settings.seed).check_long_run(
        model
    )
    has_skill = losses["model"] < min(losses["persistence"], losses["climatology"])
    validation = Validation(
        candidates=learner.pass_count,
        starts=len(split.starts),
        steps=split.step_count,
        errors={name: _summarize_errors(x) for name, x in errors.items()},
        is_held_out=True,
        beats_baselines=has_skill,
        is_stable=long_run.is_stable,
        free_run_steps=long_run.step_count,
        matches_statistics=long_run.mismatch <= 1,
    )
    models = tuple(
        replace(model, settings=replace(model.settings, seed=model.settings.seed + index))
        for index in range(model.settings.reservoirs)
    )
    result = FitResult(models, ProcessNoise(samples), validation, observation_noise=noise)
    fraction = settings.model_error / step_size
    is_sharp = np.mean(final.trial.forecast_variances / bound[problem.sensors.variables] ** 2) < 0.5
    is_decisive = fraction < (_DECISIVE_ERROR_FRACTION if is_sharp else _EXACT_ERROR_FRACTION)
    return FilteredFit(result, split, losses["model"], bool(is_decisive and long_run.is_stable))


def _summarize_errors(errors: FloatArray) -> tuple[float, float]:
    """The median at the first and the last lead that have observations."""
    medians = [np.median(x[np.isfinite(x)]) for x in errors.T if np.isfinite(x).any()] or [1.0]
    return float(medians[0]), float(medians[-1])


def _sample_errors(final: Pass, dataset: Dataset, pairs: SnapshotPairs) -> FloatArray:
    """Scaled one-step errors (sample, point): of the coefficients, and the filter's model error."""
    model, rng = final.model, np.random.default_rng(0)
    columns = [final.terms.index(term) for term in model.terms]
    values, vectors = np.linalg.eigh(final.information[np.ix_(columns, columns)])
    root = vectors / np.sqrt(np.maximum(values, 1e-12 * values.max() + 1e-300))
    draws = rng.normal(size=(len(pairs.inputs), len(columns))) @ root.T / final.sizes[columns]
    integrator = Integrator(model, dataset.grid)
    perturbed, plain = (
        integrator.predict_rows(pairs.inputs, pairs.forcing, model.coefficients + x)
        for x in (draws, 0)
    )
    anomalies = rng.permutation(pairs.inputs) - pairs.inputs.mean(axis=0)
    errors = _PERSISTENCE_GAIN * np.nan_to_num(perturbed - plain).clip(-1, 1)
    return errors + final.trial.settings.model_error * anomalies
