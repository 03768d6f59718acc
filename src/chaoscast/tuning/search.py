"""A coordinate search over candidates, scored on held-out rollouts."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from chaoscast.backends.base import Backend
from chaoscast.backends.cpu.engine import CPU, CpuBackend
from chaoscast.backends.distributed import DistributedBackend
from chaoscast.backends.residual import encode_dataset
from chaoscast.data.dataset import Dataset
from chaoscast.geometry.partition import get_partition
from chaoscast.geometry.tiling import Tiling, broadcast_setting, collapse_axes
from chaoscast.models.parameters import BaseModel, ModelParameters, count_rows
from chaoscast.runtime import threads
from chaoscast.training import readout
from chaoscast.tuning.candidates import (
    MAX_PROXY_SIZE,
    Candidate,
    GivenSettings,
    choose_trial_solver,
    compute_min_penalty,
    resolve_candidate,
    round_digits,
)
from chaoscast.tuning.evaluator import UNSTABLE, CandidateEvaluator

NOISE_FACTOR, MAX_NOISE = 3.0, 0.3
# A larger ridge destabilizes a model as less noise does, and needs no new normal equations.
_MARGIN_FACTOR = 5.0
# For each setting: the candidate's attribute, the factor of one step, and its range.
_GEOMETRIC_STEPS = {
    "noise": ("relative_noise", NOISE_FACTOR, 1e-9, MAX_NOISE),
    "input_scale": ("input_gain", 1.7, 0.01, 5),
    "input_width": ("input_width", 1.4, 0.3, 1000),
}
_DISCRETE_VALUES: dict[str, tuple[Any, ...]] = {
    "spectral_radius": (0.0, 0.05, 0.2, 0.4, 0.6, 0.8, 0.95, 1.1, 1.4, 1.8),
    "bias": (0.1, 0.3, 0.7, 1.5),
    "leak": (0.03, 0.1, 0.3, 0.6, 1.0),
    "input_layout": ("block", "local", "dense"),
    "features": ("plain", "square-even"),
}
_TILING_STEPS = {"halo": ("halo", 1.22), "tile": ("size", 2.0)}


class Trial(NamedTuple):
    candidate: Candidate
    score: float = UNSTABLE
    model: ModelParameters | None = None


_Fits = list[tuple[Trial, ModelParameters | None]]


def is_improvement(score: float, best: float) -> bool:
    """Whether a gain is large enough not to be chance."""
    return score > best + 0.005 * abs(best) if best > UNSTABLE else score > best


class CoordinateSearch:
    """Keeps the best trial so far. Other models are dropped once scored."""

    def __init__(
        self,
        backend: Backend,
        evaluator: CandidateEvaluator,
        given: GivenSettings,
        on_trial: Callable[[], None],
        base: BaseModel | None = None,
    ) -> None:
        self._backend, self.evaluator = backend, evaluator
        self.given, self._on_trial = given, on_trial
        self.base = base  # fitted to the training data; the reservoir then learns its residual
        self._scores: dict[Candidate, float] = {}
        self._prefetched: dict[tuple[Candidate, ...], _Fits] = {}
        self._best_by_regime: dict[tuple[Any, ...], Trial] = {}
        self.best, self.trial_count = Trial(Candidate()), 0
        self.requires_margin = False  # whether a winner must also be stable at a larger ridge

    def encode_training(self, candidate: Candidate) -> Dataset:
        return encode_dataset(self.base, candidate.tiling, self.evaluator.training)

    def _is_free(self, name: str) -> bool:
        candidate = self.best.candidate
        if name in _TILING_STEPS:
            given = getattr(self.given.get("tiling"), _TILING_STEPS[name][0], None)
            return isinstance(candidate.tiling, Tiling) and given is None
        is_local = self.given.get("input_layout", candidate.input_layout) == "local"
        return name not in self.given and (is_local or name != "input_width")

    def _find_neighbor(self, candidate: Candidate, name: str, direction: int) -> Candidate | None:
        """The candidate one step along a setting, or None at the end of its range."""
        grid = self.evaluator.dataset.grid
        if name in _DISCRETE_VALUES:
            values = _DISCRETE_VALUES[name]
            index = values.index(getattr(candidate, name)) + direction
            return replace(candidate, **{name: values[index]}) if 0 <= index < len(values) else None
        if name in _GEOMETRIC_STEPS:
            attribute, factor, low, high = _GEOMETRIC_STEPS[name]
            low = 0.7 if name == "input_width" and len(grid.shape) == 1 else low
            value: Any = round_digits(getattr(candidate, attribute) * factor**direction)
            return replace(candidate, **{attribute: value}) if low <= value <= high else None
        tiling = candidate.tiling
        assert isinstance(tiling, Tiling)
        (attribute, factor), round_size = (
            _TILING_STEPS[name],
            math.ceil if direction > 0 else math.floor,
        )
        sizes = broadcast_setting(tiling, attribute, len(grid.shape))
        value = collapse_axes([max(1, round_size(size * factor**direction)) for size in sizes])
        tiling = replace(tiling, **{attribute: value})
        # Shared tiles that read most of a domain would learn what holds on that domain alone.
        widths = zip(get_partition(tiling, grid).window_shape, grid.shape, strict=True)
        if direction > 0 and any(width > (0.7 if tiling.shared else 1) * n for width, n in widths):
            return None
        return replace(candidate, tiling=tiling)

    def evaluate_candidate(
        self, candidate: Candidate, ridge_factors: Iterable[float] = (1,)
    ) -> float:
        """The best score at several multiples of the ridge, from the same normal equations."""
        variants = self._list_variants(candidate, ridge_factors)
        if untried := tuple(variant for variant in variants if variant not in self._scores):
            fits = self._prefetched.pop(untried, None) or self._fit_trials(untried)
            self.trial_count += len(untried)
            self._on_trial()
            for (variant, score, model), margin_model in sorted(fits, key=lambda x: -x[0].score):
                # The stability test costs more than the forecasts, and only a winner needs it.
                if score > self.best.score:
                    score = self.evaluator.score_model(model)
                if self.requires_margin and is_improvement(score, self.best.score):
                    score = score if self._is_stable(margin_model) else UNSTABLE
                self._scores[variant] = score
                regime = variant.size, variant.spectral_radius, variant.leak, variant.input_gain
                if score > self._best_by_regime.get(regime, Trial(variant)).score:
                    self._best_by_regime[regime] = Trial(variant, score)
                if is_improvement(score, self.best.score):
                    self.best = Trial(variant, score, model)
        return max((self._scores[variant] for variant in variants), default=UNSTABLE)

    def _list_variants(
        self, candidate: Candidate, ridge_factors: Iterable[float]
    ) -> tuple[Candidate, ...]:
        factors = (1,) if "ridge" in self.given else ridge_factors
        multipliers = (candidate.ridge_multiplier * factor for factor in factors)
        return tuple(replace(candidate, ridge_multiplier=x) for x in multipliers if 1 <= x <= 1e15)

    def _fit_trials(self, variants: tuple[Candidate, ...]) -> _Fits:
        """Each variant's trial, scored without a stability test, and its model with a margin."""
        models = self._fit_variants(variants)
        trials = (
            Trial(x, self.evaluator.score_model(model, False), model)
            for x, model in zip(variants, models, strict=False)
        )
        return list(zip(trials, models[-len(variants) :], strict=True))

    def prefetch_trials(
        self, candidates: Iterable[Candidate], ridge_factors: Sequence[float] = (1,)
    ) -> None:
        """Fit the next candidates that the search may need, one on each core. No result changes."""
        if not isinstance(self._backend, CpuBackend) or (count := threads.get_thread_count()) < 2:
            return
        keys = [self._list_variants(candidate, ridge_factors) for candidate in candidates]
        keys = [key for key in keys if key and not any(x in self._scores for x in key)][:count]
        if len(keys) > 1 and keys[0] not in self._prefetched and keys[0][0].size <= MAX_PROXY_SIZE:
            with threads.limit_blas_threads(1):
                self._prefetched = dict(
                    zip(keys, threads.parallel_map(self._fit_trials, keys), strict=True)
                )

    def list_alternatives(self) -> list[Trial]:
        """The best stable trial of each size and regime, from best to worst, without its model."""
        size = self.given.get("size")
        trials = [x for x in self._best_by_regime.values() if x.candidate != self.best.candidate]
        trials = [x for x in trials if size in (None, x.candidate.size)]
        return sorted(trials, key=lambda trial: trial.score, reverse=True)

    def _is_stable(self, model: ModelParameters | None) -> bool:
        return (
            model is not None
            and self.evaluator.run_perturbed(self.evaluator.compile_model(model)) is not None
        )

    def _fit_variants(self, variants: Sequence[Candidate]) -> list[ModelParameters | None]:
        """A model for each variant's ridge, then one for each margin that is required."""
        dataset = self.encode_training(variants[0])
        given = {name: value for name, value in self.given.items() if name != "size"}
        settings = choose_trial_solver(
            resolve_candidate(variants[0], given, dataset), given, dataset
        )
        ridges = [resolve_candidate(variant, given, dataset).ridge for variant in variants]
        if "ridge" in given and settings.size != self.given.get("size", settings.size):
            # A small proxy for the requested reservoir keeps the same ridge per row.
            full_count = count_rows(resolve_candidate(variants[0], self.given, dataset), dataset)
            ridge = given["ridge"] * count_rows(settings, dataset) / full_count
            ridges = [max(ridge, compute_min_penalty(settings, dataset))]
        ridges += [_MARGIN_FACTOR * ridge for ridge in ridges if self.requires_margin]
        input_count = get_partition(settings.tiling, dataset.grid).input_count
        if settings.input_layout == "block" and settings.size < input_count:
            return [None] * len(ridges)
        # A small fit takes less time here than its rows take to reach a cluster.
        is_local = isinstance(self._backend, DistributedBackend) and settings.size <= MAX_PROXY_SIZE
        dataset = self.evaluator.training
        source = readout.initialize_model(settings, dataset, self.base)
        return readout.sweep_penalties(CPU if is_local else self._backend, source, dataset, ridges)

    def _add_noise(self, candidate: Candidate) -> Candidate | None:
        return None if "noise" in self.given else self._find_neighbor(candidate, "noise", 1)

    def add_bound(self, candidate: Candidate) -> Candidate | None:
        """Rare bursts make an accurate model of a few series diverge.

        Enough noise to prevent that costs accuracy everywhere, and clipping does not.
        """
        is_free = not (
            candidate.bounded or "bounded" in self.given or self.evaluator.statistics.is_grid
        )
        return replace(candidate, bounded=True) if is_free else None

    def stabilize_candidate(
        self, candidate: Candidate, ridge_factors: Iterable[float] = (1,)
    ) -> None:
        """Evaluate a candidate with more and more noise, until it is stable."""
        current: Candidate | None = candidate
        while current and self.evaluate_candidate(current, ridge_factors) == UNSTABLE:
            if bounded := self.add_bound(current):
                self.evaluate_candidate(bounded, ridge_factors)
            current = self._add_noise(current)

    def restart_from(self, candidate: Candidate, ridge_factors: Iterable[float] = (1,)) -> None:
        """Discard the best trial so far, and stabilize a candidate."""
        self.best = Trial(candidate)
        self._scores.clear()
        self._prefetched.clear()
        self.stabilize_candidate(candidate, ridge_factors)

    def scan_regularization(self, candidate: Candidate, ridge_factors: Sequence[float]) -> None:
        """Restart, with 10 times more noise each time until the second ridge is stable.

        It also ends once more noise has gained nothing over a trial with such a ridge.

        A large ridge alone also stabilizes a model, but usually at a far greater loss of skill.
        """
        self.best = Trial(candidate)
        self._scores.clear()
        while candidate.relative_noise <= MAX_NOISE:
            before = self.best
            self.evaluate_candidate(candidate, ridge_factors)
            if self.evaluate_candidate(candidate, ridge_factors[:2]) > UNSTABLE:
                return
            if bounded := self.add_bound(candidate):
                self.evaluate_candidate(bounded, ridge_factors[:-1])
            has_small_ridge = before.candidate.ridge_multiplier <= ridge_factors[1]
            is_exhausted = self.best is before and before.score > UNSTABLE and has_small_ridge
            if "noise" in self.given or is_exhausted:
                return
            candidate = replace(
                candidate, relative_noise=round_digits(10 * candidate.relative_noise)
            )

    def search_coordinates(self, names: Sequence[str], max_steps: int = 6) -> None:
        """Search along each setting in turn, in the second direction only if the first fails."""
        moves = [
            (name, sign * (-1 if name in ("noise", "tile") else 1))
            for name in names
            for sign in (1, -1)
        ]
        improved = None
        for index, (name, direction) in enumerate(moves):
            if name == improved:
                continue
            if name != "ridge":
                pending = (x for x in moves[index:] if x[0] != "ridge" and self._is_free(x[0]))
                self.prefetch_trials(
                    filter(None, (self._find_neighbor(self.best.candidate, *x) for x in pending))
                )
            improved = name if self.search_coordinate(name, direction, max_steps) else None

    def search_coordinate(self, name: str, direction: int, max_steps: int) -> bool:
        """Step along one setting while the score improves, and return whether it did."""
        start = self.best
        for _ in range(max_steps if self._is_free(name) else 0):
            before = self.best
            if name == "ridge":
                self.evaluate_candidate(before.candidate, [0.01, 0.1, 10, 100])
            elif neighbor := self._find_neighbor(before.candidate, name, direction):
                # A step may only have moved the stability limit, so retry once with more noise.
                is_unstable = self.evaluate_candidate(neighbor) == UNSTABLE
                if is_unstable and (bounded := self.add_bound(neighbor)):
                    self.evaluate_candidate(bounded)
                if is_unstable and name != "noise" and (noisier := self._add_noise(neighbor)):
                    self.evaluate_candidate(noisier)
            if self.best is before:
                break
        return self.best is not start
