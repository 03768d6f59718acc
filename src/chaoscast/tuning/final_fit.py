"""Fitting the winner of a search to all of the data, and checking it in long runs."""

import itertools
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

from chaoscast.backends.base import Backend
from chaoscast.backends.residual import encode_dataset
from chaoscast.data.dataset import Dataset
from chaoscast.models.parameters import BaseModel, ModelParameters
from chaoscast.models.tendency import TendencyModel
from chaoscast.training import readout
from chaoscast.tuning.calibration import calibrate_held_out, sample_process_noise
from chaoscast.tuning.candidates import Candidate, GivenSettings, resolve_candidate
from chaoscast.tuning.evaluator import UNSTABLE, CandidateEvaluator, LongRunResult
from chaoscast.tuning.search import MAX_NOISE, NOISE_FACTOR, CoordinateSearch

_MAX_DEGENERATE_ATTEMPTS, _MAX_ALTERNATIVES = 4, 8
_MIN_ALTERNATIVE_GAIN = 1.15  # of its score over the best merit so far


class FinalFit(NamedTuple):
    model: ModelParameters  # fitted to all of the data
    scored: ModelParameters  # fitted without the held-out data
    long_run: LongRunResult


def train_candidate(
    backend: Backend,
    candidate: Candidate,
    given: GivenSettings,
    dataset: Dataset,
    base: BaseModel | None,
) -> ModelParameters:
    settings = resolve_candidate(candidate, given, encode_dataset(base, candidate.tiling, dataset))
    return readout.train_model(backend, settings, dataset, "ridge" in given, base)


def check_final_model(
    evaluator: CandidateEvaluator, model: ModelParameters, scored: ModelParameters
) -> FinalFit:
    """A model of a noisy record is also run with its process noise, which its statistics need."""
    long_run = evaluator.check_long_run(model, can_die_out=not evaluator.is_deterministic(scored))
    if (
        long_run.is_stable
        and (errors := sample_process_noise(evaluator, model, scored)) is not None
    ):
        noisy_run = evaluator.check_long_run(model, errors=errors)
        long_run = noisy_run._replace(
            is_degenerate=long_run.is_degenerate or noisy_run.is_degenerate
        )
    elif long_run.is_stable and _has_inexact_polynomial(model):
        # A polynomial grows without bound outside the data, where only an ensemble's noise leads.
        errors = calibrate_held_out(evaluator, lambda _: (scored,))
        noisy_run = evaluator.check_long_run(model, errors=errors)
        long_run = long_run if noisy_run.is_stable else noisy_run
    return FinalFit(model, scored, long_run)


def _has_inexact_polynomial(model: ModelParameters) -> bool:
    base = model.base
    return isinstance(base, TendencyModel) and base.family == "table" and not base.is_exact


def _regularize_candidate(
    search: CoordinateSearch, candidate: Candidate, is_stable: bool
) -> Candidate | None:
    """The candidate with a bound, 3 times the noise or 100 times the ridge, if any is free."""
    if not is_stable and (bounded := search.add_bound(candidate)):
        return bounded
    if "noise" not in search.given and candidate.relative_noise * NOISE_FACTOR <= MAX_NOISE:
        return replace(candidate, relative_noise=candidate.relative_noise * NOISE_FACTOR)
    if "ridge" not in search.given and candidate.ridge_multiplier < 1e14:
        return replace(candidate, ridge_multiplier=candidate.ridge_multiplier * 100)
    return None


def fit_final_model(
    backend: Backend, search: CoordinateSearch, dataset: Dataset, base: BaseModel | None
) -> FinalFit:
    """Refit with more regularization until the long run passes, and then try the runners-up.

    ``base`` is the search's base model, fitted to all of the data.
    """
    given, evaluator = search.given, search.evaluator

    def fit_candidate(
        candidate: Candidate, scored: ModelParameters | None = None
    ) -> tuple[float, FinalFit]:
        """The fit, after its score less a penalty for what its long run gets wrong."""
        search.trial_count += scored is None
        scored = scored or train_candidate(
            backend, candidate, given, evaluator.training, search.base
        )
        model = train_candidate(backend, candidate, given, dataset, base)
        run = (fit := check_final_model(evaluator, model, scored)).long_run
        if not run.is_stable:
            return -1 / (1 + run.step_count), fit
        merit = max(0, evaluator.score_model(scored, False)) / (
            1 + min(1, max(0, run.mismatch - 1))
        )
        return merit * (1e-3 if run.is_degenerate else 1), fit

    candidate, score, scored = search.best
    best = merit, fit = fit_candidate(candidate, scored)
    for attempt in itertools.count(1):
        run = fit.long_run
        is_exhausted = score == UNSTABLE or (run.is_stable and attempt >= _MAX_DEGENERATE_ATTEMPTS)
        is_second_usable = fit is not best[1] and best[1].long_run.is_usable and run.is_usable
        best = max(best, (merit, fit), key=itemgetter(0))
        if (run.is_usable and run.mismatch <= 1) or is_second_usable or is_exhausted:
            break
        if not (regularized := _regularize_candidate(search, candidate, run.is_stable)):
            break
        merit, fit = fit_candidate(candidate := regularized)
    # A small system's attractor changes erratically with the settings, and its fits are cheap.
    alternatives = [] if evaluator.statistics.is_grid else search.list_alternatives()
    for trial in alternatives[:_MAX_ALTERNATIVES]:
        if trial.score > _MIN_ALTERNATIVE_GAIN * max(0, best[0]):
            best = max(best, fit_candidate(trial.candidate), key=itemgetter(0))
    return best[1]
