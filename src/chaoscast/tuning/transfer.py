"""Transfer: which assumptions hold in the new regime, and how far to move from the source."""

import warnings
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from chaoscast.backends.base import Backend
from chaoscast.backends.cpu.engine import CPU
from chaoscast.backends.residual import encode_dataset
from chaoscast.data.dataset import Dataset
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.errors import ChaoscastWarning
from chaoscast.models.parameters import BaseModel, ModelParameters
from chaoscast.runtime import progress
from chaoscast.training import readout
from chaoscast.tuning import calibration, holdout
from chaoscast.tuning.base_transfer import adapt_base_model, is_base_only
from chaoscast.tuning.calibration import Models
from chaoscast.tuning.candidates import (
    ROWS_PER_FEATURE,
    GivenSettings,
    choose_sampling,
    compute_min_penalty,
    round_digits,
)
from chaoscast.tuning.evaluator import (
    UNSTABLE,
    CandidateEvaluator,
    LongRunResult,
    choose_history_length,
)
from chaoscast.tuning.final_fit import check_final_model
from chaoscast.tuning.result import FitResult
from chaoscast.tuning.search import NOISE_FACTOR
from chaoscast.tuning.structure import SymmetryTests
from chaoscast.tuning.validation import build_validation

_ALPHA_MULTIPLIERS = [10.0**power for power in (0, 1, 2, 3, 4, 5, 6, 8, 10, 12, 14, 16)]
_MAX_NOISE_ROUNDS = 6


class _Choice(NamedTuple):
    model: ModelParameters
    alpha: float
    scored: ModelParameters  # adapted without the held-out data
    long_run: LongRunResult


def transfer_models(
    backend: Backend,
    sources: Models,
    given: GivenSettings,
    dataset: Dataset,
    alpha: float | None,
    steps_per_year: float | None,
) -> FitResult:
    """Adapt each reservoir's model. ``given`` holds the settings that the user fixed.

    The base model is adapted first, and the readout to what it leaves. A model that fell back to
    its linear base model keeps a zero readout, and so remains stable by construction.
    """
    encoded = _encode_dataset(sources[0], dataset)
    readout.require_feasible(replace(sources[0].settings, reflection=False), encoded)
    statistics = DataStatistics(holdout.select_excerpt(dataset))
    source = drop_invalid_assumptions(sources[0], given, statistics)
    settings = source.settings

    def update_readout(
        backend: Backend, alpha: float, start: ModelParameters, data: Dataset
    ) -> ModelParameters:
        penalty = readout.DISABLING_RIDGE if is_base_only(start) else alpha
        return readout.update_readout(backend, start, data, penalty, "alpha")[0]

    def add_reservoirs(
        backend: Backend, alpha: float, first: ModelParameters, data: Dataset
    ) -> Models:
        models = [first]
        for other in sources[1:]:
            if other.settings.shared_tiling and not first.settings.shared_tiling:
                other = readout.unshare_tiles(other, data.grid)
            seeded = replace(first.settings, seed=other.settings.seed)
            models.append(
                update_readout(
                    backend,
                    alpha,
                    replace(
                        other,
                        settings=seeded,
                        base=first.base,
                        readout=other.readout * first.readout.any(),
                    ),
                    data,
                )
            )
        return tuple(models)

    def transfer_given(backend: Backend, alpha: float, data: Dataset) -> Models:
        # With the model's own shifts, a given alpha weighs the same against any amount of data.
        rows_per_feature = 3 * (200 if settings.tiling == "single" else ROWS_PER_FEATURE)
        start = _resample_rows(source, {"shifts": settings.shifts} | given, data, rows_per_feature)
        start = adapt_base_model(start, data, alpha, steps_per_year)[0]
        return add_reservoirs(backend, alpha, update_readout(backend, alpha, start, data), data)

    if alpha is not None:
        models, refit = transfer_given(backend, alpha, dataset), partial(transfer_given, CPU, alpha)
        return FitResult(models, calibration.defer_calibration(models, dataset, refit), alpha=alpha)
    evaluator = CandidateEvaluator(
        statistics, settings.effort, settings.seed, choose_history_length(source)
    )
    scored = adapt_base_model(source, evaluator.training, None, steps_per_year)[0]
    model, alpha = adapt_base_model(source, dataset, None, steps_per_year)
    if is_base_only(model):
        model, trial_count = readout.extend_model(model, dataset), 1
        scored = readout.extend_model(scored, evaluator.training)
        evaluator = evaluator.limit_cost(model) if settings.tendency else evaluator
        long_run = check_final_model(evaluator, model, scored).long_run
    else:
        (model, alpha, scored, long_run), trial_count = _search_alpha(
            backend, model, scored.base, given, evaluator, dataset
        )
    errors = calibration.calibrate_searched(
        evaluator, model, scored, partial(add_reservoirs, backend, alpha, scored)
    )
    validation = build_validation(evaluator, scored, long_run, trial_count)
    models = add_reservoirs(backend, alpha, model, dataset)
    return FitResult(models, calibration.ProcessNoise(errors), validation, alpha)


def _search_alpha(
    backend: Backend,
    source: ModelParameters,
    scored_base: BaseModel | None,
    given: GivenSettings,
    evaluator: CandidateEvaluator,
    dataset: Dataset,
) -> tuple[_Choice, int]:
    """The best alpha whose long run is stable, with more noise if needed; and the trial count."""
    trial_count, fallback = 0, None
    with progress.track_open_ended_task("Choosing alpha", 2) as on_trial:
        for _ in range(1 if "noise" in given else _MAX_NOISE_ROUNDS):
            start = _resample_rows(replace(source, base=scored_base), given, evaluator.training)
            ranked = _rank_alphas(backend, start, evaluator)
            trial_count += len(_ALPHA_MULTIPLIERS)
            on_trial()
            start = _resample_rows(source, given, dataset)
            for score, multiplier, scored in ranked[:3]:
                if score == UNSTABLE and fallback:
                    break
                alpha = round_digits(
                    multiplier
                    * compute_min_penalty(start.settings, _encode_dataset(start, dataset))
                )
                model, alpha = readout.update_readout(backend, start, dataset, alpha, None)
                choice = _Choice(
                    model, alpha, scored, check_final_model(evaluator, model, scored).long_run
                )
                if choice.long_run.is_stable:
                    return choice, trial_count
                fallback = fallback or choice
            noise = max(NOISE_FACTOR * source.settings.noise, 1e-6)
            source = replace(source, settings=replace(source.settings, noise=noise))
    assert fallback is not None
    return fallback, trial_count


def _encode_dataset(source: ModelParameters, dataset: Dataset) -> Dataset:
    return encode_dataset(source.base, source.settings.tiling, dataset)


def _resample_rows(
    source: ModelParameters,
    given: GivenSettings,
    dataset: Dataset,
    rows_per_feature: int = ROWS_PER_FEATURE,
) -> ModelParameters:
    return replace(
        source,
        settings=choose_sampling(
            source.settings, given, _encode_dataset(source, dataset), rows_per_feature
        ),
    )


def _rank_alphas(
    backend: Backend, source: ModelParameters, evaluator: CandidateEvaluator
) -> list[tuple[float, float, ModelParameters]]:
    """(score, alpha over the smallest possible, model), best first."""
    min_penalty = compute_min_penalty(source.settings, _encode_dataset(source, evaluator.training))
    alphas = [min_penalty * multiplier for multiplier in _ALPHA_MULTIPLIERS]
    models = readout.sweep_penalties(backend, source, evaluator.training, alphas)
    trials = [
        (evaluator.score_model(x), k, x)
        for k, x in zip(_ALPHA_MULTIPLIERS, models, strict=True)
        if x
    ]
    if not evaluator.has_holdout:
        # The smallest alpha always wins on the data that it was fitted to, so take a moderate one.
        # After a base model has been adapted, take the largest.
        power = np.log10(_ALPHA_MULTIPLIERS[-1]) if source.base else 4
        return sorted(trials, key=lambda x: (x[0] == UNSTABLE, abs(np.log10(x[1]) - power)))
    return sorted(trials, key=lambda trial: trial[:2], reverse=True)


def drop_invalid_assumptions(
    source: ModelParameters, given: GivenSettings, statistics: DataStatistics
) -> ModelParameters:
    """Remove the symmetries and the conservation law that new data does not show."""
    if source.settings.tendency:  # it is refitted with its own invariants and a static source
        return source
    settings, symmetry = source.settings, SymmetryTests(statistics)
    reflection = settings.reflection and symmetry.has_reflection
    conserve_mean = settings.conserve_mean and statistics.conserves_mean
    source = replace(
        source, settings=replace(settings, reflection=reflection, conserve_mean=conserve_mean)
    )
    is_assumed = settings.shared_tiling and "tiling" not in given
    if not (is_assumed and symmetry.is_testable) or symmetry.has_translation:
        return source
    warnings.warn(
        "the new data is not homogeneous in space, so each tile now has its own readout, and the "
        "adapted model is tied to this grid",
        ChaoscastWarning,
        stacklevel=4,
    )
    return readout.unshare_tiles(source, statistics.dataset.grid)
