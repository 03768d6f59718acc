"""A filter that is tuned to a set of observations, with its check of having locked on."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from chaoscast.assimilation.climatology import Climatology, sample_climatology
from chaoscast.assimilation.filter import (
    OUTLIER_THRESHOLD,
    Cycle,
    EnsembleFilter,
    EnsembleState,
    FilterProblem,
    FilterSettings,
)
from chaoscast.assimilation.noise import bound_noise
from chaoscast.assimilation.observations import Observations, Sensors, get_regular_shape
from chaoscast.assimilation.smoother import Estimate, smooth_cycles
from chaoscast.assimilation.state_space import StateSpace
from chaoscast.backends.base import Engine
from chaoscast.data.dataset import Dataset, FloatArray
from chaoscast.errors import ChaoscastWarning
from chaoscast.runtime.progress import ProgressCallback, ignore_progress
from chaoscast.tuning import filter_search
from chaoscast.tuning.filter_search import FilterSearch, FilterTrial

_FALLBACK_MEMBER_COUNT = 128
# As fractions of the climatological variance.
_MAX_UNKNOWN_VARIANCE, _MAX_DISAGREEMENT = 0.5, 0.05
_STOCHASTIC_DAMPING = 0.7


def build_problem(
    engine: Engine,
    errors: FloatArray | None,
    dataset: Dataset,
    sensors: Sensors,
    records: Sequence[Observations],
    history_length: int,
    climatology: Climatology | None = None,
) -> FilterProblem:
    """``dataset`` gives only the labels. Without ``climatology``, the model is run to sample it."""
    space = StateSpace(engine)
    climatology = climatology or sample_climatology(space, sensors, records, errors, history_length)
    geometry = filter_search.infer_geometry(space, climatology, dataset)
    if errors is not None and errors.shape[1] != space.point_count:
        errors = engine.project_errors(errors)  # shared tiles, on another grid
    return FilterProblem(space, sensors, climatology, errors, geometry)


class Assimilator:
    """``noise`` (variable,) is the part of the filter's noise that is in the sensors."""

    def __init__(
        self, problem: FilterProblem, settings: FilterSettings, noise: FloatArray, seed: int = 0
    ) -> None:
        self.problem, self.settings, self.noise, self.seed = problem, settings, noise, seed
        self.loss = math.inf  # of the innovations that the settings were tuned to
        self.filter = EnsembleFilter(problem, settings, seed)

    @classmethod
    def tune(
        cls,
        problem: FilterProblem,
        dataset: Dataset,
        records: Sequence[Observations],
        given_noise: FloatArray | None = None,
        prior_noise: FloatArray | None = None,
        member_count: int | None = None,
        seed: int = 0,
    ) -> Self:
        """Choose the settings. ``prior_noise`` serves where too little is observed to estimate it.

        It warns if the observations do not determine the state.
        """
        sensors, excerpt = problem.sensors, filter_search.select_excerpt(problem, records)
        shape = get_regular_shape(dataset) if sensors.matrix is None else None
        bound = bound_noise([x.values for x in records], sensors.variables, shape).std
        noise = bound
        if prior_noise is not None and prior_noise.any():
            noise = np.where(noise < 0.7 * prior_noise, noise, prior_noise)
        start = filter_search.propose_settings(
            problem, noise if given_noise is None else given_noise, member_count
        )
        start = replace(
            start, substeps=filter_search.choose_substeps(problem, start, excerpt[0].forcing[0])
        )
        is_fixed = given_noise is not None and bool(given_noise.all())
        # The floor in a stochastic record's spectrum may be its process noise.
        is_doubtful = given_noise is prior_noise is None and filter_search.is_stochastic(problem)
        trial = FilterSearch(problem, excerpt, start, is_fixed, is_doubtful).run_search()
        noise = np.fmin(trial.settings.noise, 1.15 * bound)
        # Beside the process noise, a small noise only stands for the ensemble's limited rank.
        noise[
            noise < 0.5 * trial.settings.process_gain * filter_search.compute_process_std(problem)
        ] = 0
        settings = _check_lock(problem, trial, excerpt)
        assimilator = cls(problem, settings, noise if given_noise is None else given_noise, seed)
        assimilator.loss = trial.loss
        return assimilator

    @cached_property
    def _damping(self) -> float:
        if self.settings.model_error == 1:
            return 0.0
        if filter_search.is_stochastic(self.problem) and not self.filter.is_full_rank:
            return _STOCHASTIC_DAMPING
        return 1.0

    def run_filter(self, record: Observations, state: EnsembleState | None = None) -> Cycle:
        """The analysis of the last row."""
        for cycle in self.filter.run_cycles(record, state):  # noqa: B007
            ignore_progress(1)
        return cycle

    def estimate_rows(
        self,
        record: Observations,
        state: EnsembleState | None = None,
        has_std: bool = False,
        is_smoothed: bool = True,
        report: ProgressCallback = ignore_progress,
    ) -> tuple[Estimate, EnsembleState]:
        """The field at each row, and the filter's state after the last."""
        last = list[Cycle]()

        def iterate_cycles() -> Iterator[Cycle]:
            for cycle in self.filter.run_cycles(record, state):
                last[:] = [cycle]
                report(1)
                yield cycle

        damping = self._damping * is_smoothed
        estimate = smooth_cycles(self.filter, iterate_cycles(), damping, has_std)
        self._restore_observations(estimate, record.values)
        return estimate, self.filter.advance_cycle(last[0], record.forcing[-1])

    def _restore_observations(self, estimate: Estimate, values: FloatArray) -> None:
        """Add back the part of each residual that is not noise, which the model cannot follow."""
        sensors = self.problem.sensors
        noise_variance, total = self.noise[sensors.variables] ** 2, self.filter.noise_variance
        share = np.maximum(1 - noise_variance / total, 0)
        if sensors.matrix is not None or not share.any():
            return
        residuals = values - estimate.mean
        is_seen = np.isfinite(residuals)
        is_kept = (residuals**2 < 4 * OUTLIER_THRESHOLD**2 * total) | (is_seen & (share == 1))
        estimate.mean[:] += np.where(is_kept, share * residuals, 0)
        if estimate.std is not None:
            missing = estimate.std**2 + share * total
            seen = (1 - share) ** 2 * estimate.std**2 + share * noise_variance
            estimate.std[:] = np.sqrt(np.where(is_kept, seen, missing))


def _check_lock(
    problem: FilterProblem, trial: FilterTrial, excerpt: Sequence[Observations]
) -> FilterSettings:
    """The trial's settings, or those of a static regression if its spread cannot be trusted.

    A filter can follow a few sensors with a wrong field. Another seed then finds another field.
    """
    variance = problem.climatology.variance[: problem.space.point_count]
    is_varying = variance > 1e-12 * problem.space.scale**2
    is_seen = np.isfinite(trial.innovations)
    if not is_varying.any() or (
        is_seen.any(axis=0).sum() >= is_varying.sum() and is_seen.mean() > 0.2
    ):
        return trial.settings

    def average_share(values: FloatArray) -> float:
        return float(np.mean(values[len(values) // 2 :, is_varying] / variance[is_varying]))

    twin = filter_search.run_trial(problem, trial.settings, excerpt, seed=1)
    disagreement = average_share((trial.means - twin.means) ** 2)
    spread = average_share(trial.variances + twin.variances)
    is_unknown = spread / 2 > _MAX_UNKNOWN_VARIANCE and not filter_search.is_stochastic(problem)
    if not is_unknown and disagreement <= max(_MAX_DISAGREEMENT, 1.5 * spread):
        return trial.settings
    warnings.warn(
        "too little is observed for the filter to lock on: two runs from different ensembles "
        f"differ by {disagreement**0.5:.2f} standard deviations, and their spread is "
        f"{(spread / 2) ** 0.5:.2f}. The estimate falls back to the model's climatology, "
        "conditioned on each row",
        ChaoscastWarning,
        stacklevel=6,
    )
    count = max(_FALLBACK_MEMBER_COUNT, trial.settings.member_count)
    return replace(trial.settings, member_count=count, inflation=0, process_gain=0, model_error=1)
