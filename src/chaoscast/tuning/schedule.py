"""The order in which a reservoir's settings are searched.

Most are searched with a small proxy reservoir, where a trial takes a tenth of a second. Several
dynamical regimes start, and the losers are dropped early. The reservoir then grows, and only what
depends on its size is searched again.
"""

from dataclasses import replace

from chaoscast.data.dataset import Dataset
from chaoscast.geometry.partition import get_partition
from chaoscast.geometry.tiling import Tiling
from chaoscast.models.parameters import count_rows
from chaoscast.tuning.candidates import (
    MAX_PROXY_SIZE,
    ROWS_PER_FEATURE,
    Candidate,
    GivenSettings,
    resolve_candidate,
    round_digits,
)
from chaoscast.tuning.evaluator import UNSTABLE
from chaoscast.tuning.search import CoordinateSearch, Trial, is_improvement

_SEARCH_ORDER = (
    *("noise", "ridge", "input_scale", "input_width", "halo", "spectral_radius", "bias"),
    *("leak", "input_layout", "features"),
)
# (spectral_radius, leak, input_gain, bias, bounded). A coordinate search cannot cross from one to
# another, because a long memory needs several of them to change at once.
_REGIMES = (
    (0.2, 1.0, 0.2, 0.3, False),
    (0.2, 1.0, 1.0, 0.7, False),
    (0.95, 1.0, 0.2, 0.7, False),
    (1.1, 0.3, 0.5, 0.7, False),
    (1.4, 0.6, 0.5, 0.7, False),
    (0.6, 0.3, 1.5, 0.7, False),
    (0.8, 0.1, 0.3, 1.5, False),
    (0.8, 1.0, 0.5, 0.3, True),
)
_RIDGE_FACTORS = (1, 1e4, 1e8, 1e12)
_LONG_MEMORY_MARGIN = 1.03  # over the first regime, which needs the shortest history
_NODES_PER_EFFORT, _MAX_SERIES_PROXY_SIZE = 2000, 300
_TRIAL_FLOPS = 6e11  # for the Gram matrices of one trial, at effort 1


def list_sizes(
    candidate: Candidate, given: GivenSettings, dataset: Dataset, is_grid: bool
) -> list[int]:
    """Reservoir sizes from the proxy to the final one, as time and the data allow."""
    effort, partition = given.get("effort", 1), get_partition(candidate.tiling, dataset.grid)
    unlimited = resolve_candidate(replace(candidate, size=10**6), {"washout": 0}, dataset)
    row_count = count_rows(unlimited, dataset)

    def limit_size(size: int, flops: float) -> int:
        while (
            size > 100
            and partition.group_count * min(row_count, ROWS_PER_FEATURE * size) * size**2 > flops
        ):
            size -= 100
        return size

    max_size = min(
        candidate.max_size,
        max(1, row_count // (300 if is_grid else 200)) * 100 if row_count >= 150 else 50,
    )
    min_size = partition.input_count if given.get("input_layout") == "block" else 1
    last = limit_size(min(max_size, _NODES_PER_EFFORT * effort), _TRIAL_FLOPS * effort**3)
    last = given.get("size", max(last, min_size))
    max_proxy_size = MAX_PROXY_SIZE if is_grid else _MAX_SERIES_PROXY_SIZE
    first = max(
        min_size, limit_size(min(max_proxy_size, max(50, max_size // 2)), _TRIAL_FLOPS / 20)
    )
    middle = [_NODES_PER_EFFORT] if first < _NODES_PER_EFFORT < last and effort > 1 else []
    return [first, *middle, last] if last > 1.3 * first else [last]


class SearchSchedule:
    """The stages of one search. After any of them, ``search.best`` is the best trial so far."""

    def __init__(self, search: CoordinateSearch, structures: list[Candidate]) -> None:
        self.search, self._given, self._evaluator = search, search.given, search.evaluator
        self._effort = self._given.get("effort", 1)
        self._structures = [
            replace(x, size=self._list_sizes(x)[0], max_washout=self._evaluator.max_washout)
            for x in structures
        ]
        self._survivors: list[Trial] = []

    def _list_sizes(self, candidate: Candidate) -> list[int]:
        dataset = self.search.encode_training(candidate)
        return list_sizes(candidate, self._given, dataset, self._evaluator.statistics.is_grid)

    def _list_regimes(self, structure: Candidate) -> list[Candidate]:
        """A field's state is all observed, as is a tendency's, so it starts only without memory."""
        if (
            self._evaluator.is_scarce
            or structure.tendency
            or isinstance(structure.tiling, Tiling)
            or self._evaluator.statistics.is_grid
        ):
            return [structure]
        names, regimes = ("spectral_radius", "leak", "input_gain", "bias", "bounded"), []
        for regime in _REGIMES[:: 3 if self.search.base else 1]:
            changes = {
                name: self._given.get(name, x) for name, x in zip(names, regime, strict=True)
            }
            regimes.append(
                replace(structure, **changes, relative_noise=1e-2 if changes["bounded"] else 1e-4)
            )
        return list(dict.fromkeys(regimes))

    def start_regimes(self) -> None:
        """Find a stable starting point in each regime, and tune the regularization of the best."""
        search, first = self.search, self._structures[0]
        if not self._evaluator.has_holdout:
            return search.restart_from(
                replace(first, size=self._list_sizes(first)[-1], ridge_multiplier=1e6)
            )
        regimes = [x for structure in self._structures for x in self._list_regimes(structure)]
        has_several_regimes = len(regimes) > len(self._structures)
        for index, regime in enumerate(regimes):
            if has_several_regimes:
                # The data decides the noise more than the regime does.
                leader = max(
                    self._survivors, key=lambda x: x.score, default=Trial(regime)
                ).candidate
                noise = round_digits(leader.relative_noise / 10)
                pending = [
                    replace(x, relative_noise=max(x.relative_noise, noise)) for x in regimes[index:]
                ]
                search.prefetch_trials(pending, _RIDGE_FACTORS)
                search.scan_regularization(pending[0], _RIDGE_FACTORS)
            else:
                search.restart_from(regime, _RIDGE_FACTORS)
            self._survivors.append(search.best)
        self._keep_survivors(3 if has_several_regimes else 1)
        for bounded in (False, True)[: 1 + ("bounded" not in self._given)]:
            # A few dozen rows can need a ridge that outweighs them.
            if search.best.score == UNSTABLE:
                search.stabilize_candidate(replace(first, bounded=bounded), [1e13, 1e14, 1e15])
                self._survivors = [search.best]
        self._improve_survivors(_SEARCH_ORDER[:2], 2)

    def _keep_survivors(self, count: int) -> None:
        def compute_rank(trial: Trial) -> float:
            has_memory = trial.candidate.spectral_radius > 0.5 or trial.candidate.leak < 1
            return trial.score / (_LONG_MEMORY_MARGIN if has_memory else 1)

        self._survivors = sorted(self._survivors, key=compute_rank, reverse=True)[:count]
        self._survivors[1:] = [trial for trial in self._survivors[1:] if trial.score > UNSTABLE]
        self.search.best = self._survivors[0]

    def _improve_survivors(self, names: tuple[str, ...], count: int) -> None:
        """Search from each survivor, and then keep ``count`` of them."""
        for index, trial in enumerate(self._survivors):
            self.search.best = trial
            self.search.search_coordinates(names)
            self._survivors[index] = self.search.best
        self._keep_survivors(count)

    def refine_settings(self) -> None:
        """Search all settings of the proxy, until a round gains little."""
        if not self._evaluator.has_holdout:
            return
        if self._evaluator.is_scarce:  # a wide search would overfit the few held-out rows
            return self.search.search_coordinates(["halo", "ridge"])
        before = self.search.best.score
        self._improve_survivors(_SEARCH_ORDER[2:], 1)
        names = _SEARCH_ORDER[: 7 if self._evaluator.statistics.is_grid else 8]
        for _ in range(self._effort + 1):
            if self.search.best.score < 1.03 * before:
                break
            before = self.search.best.score
            self.search.search_coordinates(names)

    def grow_reservoir(self) -> None:
        """Add a margin of stability, and nodes for as long as they help."""
        search, given, effort = self.search, self._given, self._effort
        if not self._evaluator.has_holdout:
            return
        can_regularize = "noise" not in given or "ridge" not in given
        search.requires_margin = can_regularize
        sizes = self._list_sizes(search.best.candidate)
        search.restart_from(search.best.candidate)
        for size in sizes[1:]:
            smaller = search.best
            # A larger reservoir fits more closely, and usually needs less noise.
            search.restart_from(replace(smaller.candidate, size=size), [1, 10])
            search.search_coordinate("noise", -1, effort)
            if effort > 1 and size <= _NODES_PER_EFFORT:
                search.search_coordinates(["tile", *_SEARCH_ORDER[2:7], "noise"], max_steps=2)
            if "size" not in given and not is_improvement(search.best.score, smaller.score):
                search.best = smaller
                break
