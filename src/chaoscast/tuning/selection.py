"""From partly specified settings to a trained, validated model.

A reservoir alone competes with two base models, each alone or with a reservoir on its residual. A
learned tendency comes first, since it is cheap and may leave nothing to learn. The linear model is
stable by construction, so it is the fallback, and any other must beat it on held-out data by more
than chance.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from chaoscast.backends.base import Backend
from chaoscast.backends.cpu.engine import CPU
from chaoscast.backends.residual import encode_dataset
from chaoscast.data.annual_phase import detach_phase
from chaoscast.data.dataset import Dataset, FloatArray
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.errors import ChaoscastError
from chaoscast.geometry.tiling import Tiling
from chaoscast.models.linear import LinearModel
from chaoscast.models.parameters import BaseModel, ModelParameters
from chaoscast.models.tendency import TendencyModel
from chaoscast.runtime import progress
from chaoscast.training import readout
from chaoscast.tuning import calibration, holdout
from chaoscast.tuning.base_candidates import attach_base, build_base_only, propose_residual
from chaoscast.tuning.base_transfer import is_base_only
from chaoscast.tuning.candidates import (
    ROWS_PER_FEATURE,
    Candidate,
    GivenSettings,
    needs_search,
    resolve_candidate,
)
from chaoscast.tuning.evaluator import CandidateEvaluator, compute_loss
from chaoscast.tuning.final_fit import FinalFit, check_final_model, fit_final_model
from chaoscast.tuning.linear_search import LinearSearch
from chaoscast.tuning.proposals import propose_candidates, require_searchable
from chaoscast.tuning.result import FitResult
from chaoscast.tuning.schedule import SearchSchedule
from chaoscast.tuning.search import CoordinateSearch
from chaoscast.tuning.tendency_search import (
    allows_tendency,
    fit_tendency,
    list_tendency_conflicts,
    refit_coefficients,
)
from chaoscast.tuning.validation import build_validation

# Differences in loss, which is the logarithm of an error.
_DECISIVE_GAIN = 1.0  # over a linear model: no linear model or residual needs to be tried
_HOPELESS_DEFICIT = 0.1  # against the linear model, after the first stage of a search
_MIN_INITIAL_GAIN = 0.002  # of a reservoir on the residual, after that stage
# For series and for a field: the most that a reservoir is expected to add to a tendency, and that
# the later stages of a search add to the first.
_CLOSURE_GAINS, _REFINEMENT_GAINS = (3.0, 1.5), (1.5, 1.0)
_DOMINANT_FRACTION = 0.25  # of the RMS change; its closure reads all that a reservoir alone would
_MIN_CLOSURE_GAIN = 0.3  # over the tendency alone, for a larger reservoir to be worth trying
_SUFFICIENT_FRACTION = 0.005  # of the RMS change of a field, at effort 1
_MIN_TRANSITIONS = 3
_POINTWISE_SETTINGS = ("reflection", "conserve_mean")


def fit_model(
    backend: Backend, given: GivenSettings, dataset: Dataset, steps_per_year: float | None
) -> FitResult:
    """Choose what is not given, and train. If nothing needs a search, nothing is validated."""
    require_searchable(given, dataset)
    if given.get("tendency"):
        conflicts = [
            name for name in ("linear", "component_count", "reflection") if given.get(name)
        ]
        if conflicts := conflicts + list_tendency_conflicts(DataStatistics(dataset)):
            raise ChaoscastError(f"tendency cannot be combined with {' or '.join(conflicts)}")
    if _requires_base(given):
        if conflicts := _list_base_conflicts(given, dataset):
            raise ChaoscastError(
                f"linear and component_count cannot be combined with {' or '.join(conflicts)}"
            )
        given = dict.fromkeys(_POINTWISE_SETTINGS, False) | given
    if not needs_search(given):
        return _fit_given(backend, given, dataset, steps_per_year)
    if (transition_count := sum(dataset.lengths) - len(dataset.lengths)) < _MIN_TRANSITIONS:
        raise ChaoscastError(
            f"the data is too short to choose settings: its {sum(dataset.lengths)} snapshots span "
            f"{transition_count} time steps; expected at least {_MIN_TRANSITIONS}"
        )
    with progress.track_open_ended_task(
        "Choosing settings", 60 * given.get("effort", 1)
    ) as on_trial:
        selection = _ModelSelection(backend, given, dataset, steps_per_year, on_trial)
        model, scored, long_run = selection.select_model()
    dataset, evaluator = selection.get_data(model.base)
    has_cycles = any(given.get(name) for name in ("trend", "seasons", "periods"))
    validation = build_validation(evaluator, scored, long_run, selection.count_trials(), has_cycles)
    errors = calibration.calibrate_searched(
        evaluator, model, scored, partial(_add_reservoirs, backend, scored)
    )
    return FitResult(
        _add_reservoirs(backend, model, dataset), calibration.ProcessNoise(errors), validation
    )


def _requires_base(given: GivenSettings) -> bool:
    return bool(given.get("linear") or given.get("component_count"))


def _list_base_conflicts(given: GivenSettings, dataset: Dataset) -> list[str]:
    return [name for name in _POINTWISE_SETTINGS if given.get(name)] + ["physics"] * bool(
        dataset.physics
    )


def _fit_given(
    backend: Backend,
    given: GivenSettings,
    dataset: Dataset,
    steps_per_year: float | None,
) -> FitResult:
    statistics = DataStatistics(holdout.select_excerpt(dataset))
    candidate, linear = propose_candidates(given, statistics)[0], None
    if _requires_base(given):
        linear = LinearSearch(statistics, {"linear": False} | given, steps_per_year)
    tendency = None
    if given.get("tendency"):
        candidate = replace(candidate, reflection=False)
        tendency = _fit_required_tendency(
            statistics, holdout.split_dataset(statistics.dataset, 1)[0]
        )
    # A fully specified model uses more of the data than accuracy alone calls for.
    rows_per_feature = 3 * (200 if candidate.tiling == "single" else ROWS_PER_FEATURE)

    def fit_models(backend: Backend, data: Dataset) -> calibration.Models:
        base: BaseModel | None = None
        if linear:
            base = linear.fit_model(None if data is dataset else data)
        elif tendency:
            base = refit_coefficients(tendency, statistics.dataset if data is dataset else data)
        encoded = encode_dataset(base, candidate.tiling, data)
        settings = resolve_candidate(attach_base(candidate, base), given, encoded, rows_per_feature)
        return _add_reservoirs(
            backend, readout.train_model(backend, settings, data, "ridge" in given, base), data
        )

    models = fit_models(backend, dataset)
    return FitResult(
        models, calibration.defer_calibration(models, dataset, partial(fit_models, CPU))
    )


def _fit_required_tendency(statistics: DataStatistics, training: Dataset) -> TendencyModel:
    if (tendency := fit_tendency(statistics, training, math.inf)) is None:
        raise ChaoscastError(
            f"tendency is True, and the data's {sum(statistics.dataset.lengths)} snapshots are too "
            "few to fit one"
        )
    return tendency


def _add_reservoirs(
    backend: Backend, first: ModelParameters, dataset: Dataset
) -> calibration.Models:
    """The first reservoir's model, and those of the next seeds."""
    settings, models = first.settings, [first]
    for seed in range(settings.seed + 1, settings.seed + settings.reservoirs):
        seeded = replace(settings, seed=seed)
        if first.readout.any():
            models.append(readout.train_model(backend, seeded, dataset, base=first.base))
        else:
            models.append(
                readout.extend_model(readout.initialize_model(seeded, dataset, first.base), dataset)
            )
    return tuple(models)


class _SearchData(NamedTuple):
    dataset: Dataset
    evaluator: CandidateEvaluator


class _ModelSelection:
    def __init__(
        self,
        backend: Backend,
        given: GivenSettings,
        dataset: Dataset,
        steps_per_year: float | None,
        on_trial: Callable[[], None],
    ) -> None:
        self._backend, self._given, self._on_trial = backend, given, on_trial
        self._steps_per_year, self._searches = steps_per_year, list[CoordinateSearch]()
        is_excluded = given.get("linear") is False or isinstance(given.get("tiling"), Tiling)
        is_excluded = is_excluded or bool(_list_base_conflicts(given, dataset))
        self._allows_base = _requires_base(given) or not (is_excluded or given.get("tendency"))
        self._base_count = 0
        # Only a linear model reads the annual phase. Both evaluators hold out the same rows.
        self._base_data = self._plain_data = self._prepare_data(dataset)
        if steps_per_year:
            self._plain_data = self._prepare_data(detach_phase(dataset))
        self._is_grid = self._plain_data.evaluator.statistics.is_grid
        self._has_holdout = self._plain_data.evaluator.has_holdout

    def _prepare_data(self, dataset: Dataset) -> _SearchData:
        statistics = DataStatistics(holdout.select_excerpt(dataset))
        effort, seed = self._given.get("effort", 1), self._given.get("seed", 0)
        return _SearchData(dataset, CandidateEvaluator(statistics, effort, seed))

    def get_data(self, base: BaseModel | None) -> _SearchData:
        return self._base_data if isinstance(base, LinearModel) else self._plain_data

    def count_trials(self) -> int:
        return sum(search.trial_count for search in self._searches) + self._base_count

    @cached_property
    def _linear_search(self) -> LinearSearch:
        evaluator = self._base_data.evaluator
        self._base_count += 1
        max_order = evaluator.windows.history_length
        return LinearSearch(evaluator.statistics, self._given, self._steps_per_year, max_order)

    @cached_property
    def _final_base(self) -> LinearModel:
        return self._linear_search.fit_model()

    def _build_base_only(self, base: BaseModel, dataset: Dataset) -> ModelParameters:
        return build_base_only(base, self._given, self._plain_data.evaluator.statistics, dataset)

    @cached_property
    def _scored_linear(self) -> ModelParameters:
        training = self._base_data.evaluator.training
        return self._build_base_only(self._linear_search.fit_model(training), training)

    def _start_residual_search(self, base: BaseModel) -> SearchSchedule:
        statistics = self._plain_data.evaluator.statistics
        return self._start_search([propose_residual(base, self._given, statistics)], base)

    def _start_search(self, structures: list[Candidate], base: BaseModel | None) -> SearchSchedule:
        evaluator = self.get_data(base).evaluator
        search = CoordinateSearch(self._backend, evaluator, self._given, self._on_trial, base)
        self._searches.append(search)
        schedule = SearchSchedule(search, structures)
        schedule.start_regimes()
        return schedule

    @cached_property
    def _plain_schedule(self) -> SearchSchedule:
        statistics = self._plain_data.evaluator.statistics
        return self._start_search(propose_candidates(self._given, statistics), None)

    def _continue_search(
        self, schedule: SearchSchedule, measure_gain: Callable[[ModelParameters | None], float]
    ) -> CoordinateSearch:
        """Each stage after the first runs only while the search can still win."""
        search = schedule.search
        # A few series are cheap to refine, and often start far from the optimum.
        min_gain = _MIN_INITIAL_GAIN if search.base else -_HOPELESS_DEFICIT
        if not (search.base or self._is_grid) or measure_gain(search.best.model) > min_gain:
            schedule.refine_settings()
            if measure_gain(search.best.model) > _MIN_CLOSURE_GAIN * search.best.candidate.tendency:
                schedule.grow_reservoir()
        return search

    def _compute_loss(self, model: ModelParameters | None) -> float:
        return math.inf if model is None else compute_loss(self._compute_errors(model))

    def _compute_errors(self, model: ModelParameters) -> FloatArray:
        return self.get_data(model.base).evaluator.compute_errors(model)

    def _measure_gain(self, model: ModelParameters | None) -> float:
        """How much lower a model's loss is than the linear model's."""
        if not (self._allows_base and self._has_holdout):
            return math.inf
        if model is None:
            return -math.inf
        loss = compute_loss(self._compute_errors(model))
        # On a field, the baselines cost far less than a search.
        if self._is_grid and not isinstance(model.base, LinearModel):
            baseline_loss = min(
                map(compute_loss, self._plain_data.evaluator.baseline_errors.values())
            )
            if loss < baseline_loss - _DECISIVE_GAIN:
                return baseline_loss - loss
        return compute_loss(self._compute_errors(self._scored_linear)) - loss

    def _beats_linear(self, model: ModelParameters | None) -> bool:
        gain = self._measure_gain(model)
        if model is None or not 0 < gain < _DECISIVE_GAIN:
            return gain > 0
        errors = self._compute_errors(model), self._compute_errors(self._scored_linear)
        return gain > self._plain_data.evaluator.estimate_chance_gain(*errors)

    def _finish_search(self, search: CoordinateSearch) -> FinalFit | None:
        """The final model of a search, unless it fails a long run or a linear one is as good."""
        if not self._beats_linear(search.best.model):
            return None
        base: BaseModel | None = None
        if isinstance(search.base, TendencyModel):
            base = refit_coefficients(search.base, search.evaluator.dataset)
        elif search.base:
            base = self._final_base
        fit = fit_final_model(self._backend, search, self.get_data(base).dataset, base)
        is_accepted = fit.long_run.is_usable and self._beats_linear(fit.scored)
        return fit if is_accepted or not self._allows_base else None

    def _is_sufficient(self, base: TendencyModel) -> bool:
        """Whether a tendency leaves too little to repay a search for its closure."""
        max_error = _SUFFICIENT_FRACTION * base.step_size / self._given.get("effort", 1) ** 2
        return base.is_exact or (self._is_dominant(base) and base.error < max_error)

    def _is_dominant(self, base: BaseModel | None) -> bool:
        """Whether to skip a reservoir alone, which on several axes is slow and inaccurate."""
        if not isinstance(base, TendencyModel) or len(base.is_periodic) < 2:
            return False
        return all(base.is_periodic) and base.error < _DOMINANT_FRACTION * base.step_size

    def _select_with_tendency(self) -> FinalFit | None:
        """A tendency, with a reservoir on its residual if that helps; None if neither is usable."""
        dataset, evaluator = self._plain_data
        is_required, statistics = bool(self._given.get("tendency")), evaluator.statistics
        if not (
            allows_tendency(self._given, statistics)
            and (self._has_holdout or self._is_grid or is_required)
        ):
            return None
        self._base_count += 1
        base = (_fit_required_tendency if is_required else fit_tendency)(
            statistics, evaluator.training
        )
        if base is None or not (self._has_holdout or base.is_exact or is_required):
            return None
        scored = self._build_base_only(base, evaluator.training)
        fit = None
        if is_sufficient := self._is_sufficient(base):
            evaluator = evaluator.limit_cost(scored)
        elif self._has_holdout and self._given.get("ridge", 0) < readout.DISABLING_RIDGE:
            loss, rival = self._compute_loss(scored), math.inf
            if not (is_required or self._is_dominant(base)):
                rival = self._compute_loss(self._plain_schedule.search.best.model)
            if loss > rival + _CLOSURE_GAINS[self._is_grid]:
                return None
            schedule = self._start_residual_search(base)
            bar = min(loss, rival + _REFINEMENT_GAINS[self._is_grid] / 2)
            search = self._continue_search(schedule, lambda x: bar - self._compute_loss(x))
            if min(loss, self._compute_loss(search.best.model)) > rival:
                return None
            fit = self._finish_search(search) if search.best.model else None
            if fit and fit.long_run.is_usable and self._compute_loss(fit.scored) < loss:
                return fit
        model = self._build_base_only(refit_coefficients(base, evaluator.dataset), dataset)
        alone = check_final_model(evaluator, model, scored)
        if alone.long_run.is_usable and is_sufficient:
            self._plain_data = _SearchData(dataset, evaluator)
            return alone
        if alone.long_run.is_usable and self._beats_linear(scored):
            return alone
        return fit or (alone if is_required else None)

    def select_model(self) -> FinalFit:
        if (fit := self._select_with_tendency()) is None:
            return self._select_without_tendency()
        if (
            self._given.get("tendency")
            or is_base_only(fit.model)
            or self._is_dominant(fit.model.base)
        ):
            return fit
        loss = self._compute_loss(fit.scored)
        margin = _REFINEMENT_GAINS[self._is_grid]
        if self._compute_loss(self._plain_schedule.search.best.model) > loss + margin:
            return fit
        other = self._select_without_tendency()
        is_better = other.long_run.is_usable and self._compute_loss(other.scored) < loss
        return other if is_better else fit

    def _select_without_tendency(self) -> FinalFit:
        pending, (dataset, evaluator) = [], self._base_data
        # Too few rows to validate can still train shared tiles, but not the reservoir of a series.
        can_stand_alone = self._has_holdout or self._is_grid or not self._allows_base
        if can_stand_alone and not _requires_base(self._given):
            search = self._continue_search(self._plain_schedule, self._measure_gain)
            if self._measure_gain(search.best.model) < _DECISIVE_GAIN:
                pending.append(search)
            elif fit := self._finish_search(search):
                return fit
        if self._has_holdout and (base := self._scored_linear.base):
            schedule = self._start_residual_search(base)
            pending.append(self._continue_search(schedule, self._measure_gain))
        pending.sort(key=lambda search: self._measure_gain(search.best.model), reverse=True)
        if fit := next(filter(None, map(self._finish_search, pending)), None):
            return fit
        model = self._build_base_only(self._final_base, dataset)
        return check_final_model(evaluator, model, self._scored_linear)
