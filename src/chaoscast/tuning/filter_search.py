"""Choosing a filter's noise, inflation, model error and localization from its innovations."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from chaoscast.assimilation.climatology import Climatology
from chaoscast.assimilation.filter import (
    OUTLIER_THRESHOLD,
    Cycle,
    EnsembleFilter,
    FilterProblem,
    FilterSettings,
)
from chaoscast.assimilation.localization import Geometry
from chaoscast.assimilation.observations import Observations, is_spatial
from chaoscast.assimilation.state_space import StateSpace
from chaoscast.data.dataset import Dataset, FloatArray
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.models.tendency import TendencyModel
from chaoscast.runtime import threads

_EXCERPT_VALUES, _MIN_EXCERPT_ROWS, _MAX_EXCERPT_ROWS = 16_000, 48, 600
_MEMBER_COUNT, _STOCHASTIC_MEMBER_COUNT, _MAX_FULL_RANK_MEMBERS = 40, 64, 200
_MAX_TRIAL_COST, _COLUMN_COST = 2e10, 400  # in multiply-adds
_MIN_NOISE = 1e-4  # in climatological standard deviations
_MODEL_ERRORS = (0.0, 0.003, 0.01, 0.03, 0.1, 0.3)
_INFLATIONS, _PROCESS_GAINS = (0.0, 0.5, 1.0, 2.0, 4.0), (0.1, 0.3, 0.6, 1.0, 1.4, 2.0, 4.0)
# In correlation lengths: the usual radius on 1, 2 and 3 axes, and the largest unlocalized domain.
_RADII, _MAX_GLOBAL_VOLUME, _MIN_PATCH_POINTS = (40.0, 4.0, 3.0), 150.0, 8
_MIN_SCORED_VALUES, _MAX_SPIN_UP_ROWS, _SPIN_UP_READINGS = 24, 300, (4, 30)
SCHEME_TOLERANCE = 2e-3  # of the noise: an error of one step that a filter cannot detect
_NOISE_TOLERANCE = 0.03  # relative
_MIN_GAIN = 6.0  # in twice the log likelihood


class FilterTrial(NamedTuple):
    """A filter's run on an excerpt. The arrays are (row, sensor or point), after spin-up."""

    settings: FilterSettings
    loss: float  # twice the negative log likelihood of an innovation
    noise: FloatArray  # (variable,): the estimate of Desroziers et al.
    innovations: FloatArray
    forecast_variances: FloatArray
    means: FloatArray
    variances: FloatArray
    reset_count: int


def infer_geometry(
    space: StateSpace, climatology: Climatology, dataset: Dataset
) -> Geometry | None:
    """The positions of the points, if they have any and the model's state is spread over them."""
    if not is_spatial(dataset) or (space.node_shape[0] == 1 and not space.engine.parameters.base):
        return None
    grid = replace(space.engine.grid, forcing_field_count=0, forcing_series_count=0)
    rows = climatology.anomalies[: grid.point_count].T.reshape(-1, *grid.snapshot_shape)
    statistics = DataStatistics(replace(dataset.replace_trajectories([rows]), grid=grid))
    lengths = np.maximum(statistics.correlation_lengths, 0.25)
    is_periodic = np.array(statistics.boundaries) == "periodic"
    cells: Any = np.indices(grid.shape).reshape(len(lengths), -1).T
    periods = grid.shape * is_periodic
    if grid.mesh and grid.mesh.is_line:
        cells = np.argsort(grid.mesh.order)[:, None]
    elif grid.mesh:
        cells = grid.mesh.positions / (np.median(grid.mesh.spacings) or 1)
        periods, lengths = np.zeros(cells.shape[1]), lengths ** (1 / cells.shape[1])
    return Geometry(np.tile(cells / lengths, (grid.variable_count, 1)), periods / lengths)


def select_excerpt(problem: FilterProblem, records: Sequence[Observations]) -> list[Observations]:
    """The first rows of the longest records."""
    records, excerpt = sorted(records, key=lambda x: len(x.values), reverse=True), []
    counts = np.isfinite(records[0].values[:10_000]).sum(axis=1)
    count = max(counts.mean(), 1)
    if problem.geometry:  # points within one correlation length add little
        count = min(count, 2 * np.maximum(np.ptp(problem.geometry.positions, axis=0), 1).prod())
    row_count = np.clip(_EXCERPT_VALUES / count, _MIN_EXCERPT_ROWS, _MAX_EXCERPT_ROWS)
    space = problem.space
    cost = _MEMBER_COUNT * (
        space.engine.step_cost * bool(space.node_shape[0]) + _COLUMN_COST * space.column_count
    )
    row_count = min(row_count, max(_MAX_TRIAL_COST / cost, 2 * _MIN_EXCERPT_ROWS))
    remaining = int(row_count / max(np.mean(counts > 0), 0.5))
    for record in records:
        start = int(np.isfinite(record.values).any(axis=1).argmax())
        if remaining >= _MIN_EXCERPT_ROWS // 2:
            excerpt.append(record.select_rows(slice(start, start + remaining)))
            remaining -= max(len(record.values), _MIN_EXCERPT_ROWS // 4)
    return excerpt


def run_trial(
    problem: FilterProblem, settings: FilterSettings, excerpt: Sequence[Observations], seed: int = 0
) -> FilterTrial:
    ensemble_filter = EnsembleFilter(problem, settings, seed)
    return score_cycles(ensemble_filter, excerpt, lambda x, _: ensemble_filter.run_cycles(x))


def score_cycles(
    ensemble_filter: EnsembleFilter,
    excerpt: Sequence[Observations],
    run_cycles: Callable[[Observations, int], Iterable[Cycle]],
) -> FilterTrial:
    """``run_cycles`` takes a record and the number of its first rows that are not scored."""
    settings, sensors, rows, reset_count = ensemble_filter.settings, ensemble_filter.sensors, [], 0
    for record in excerpt:
        # The first rows are skipped until each sensor has been read a few times on average.
        readings = np.cumsum(np.isfinite(record.values[:_MAX_SPIN_UP_ROWS]).mean(axis=1))
        count = np.clip(len(record.values) / 15, *_SPIN_UP_READINGS)
        spin_up = min(len(record.values) // 4, int(np.searchsorted(readings, count)))
        for index, cycle in enumerate(run_cycles(record, spin_up)):
            if index >= spin_up:
                reset_count += cycle.is_reset
                moments = cycle.mean, np.vecdot(cycle.anomalies, cycle.anomalies)
                rows.append((record.values[index], cycle.innovations, cycle.variances, *moments))
        threads.check_cancellation()
    values, innovations, forecast_variances, means, variances = map(
        np.array, zip(*rows, strict=True)
    )
    totals = forecast_variances + ensemble_filter.noise_variance
    is_seen, squares = np.isfinite(values), np.nan_to_num(innovations**2 / totals)
    limit = OUTLIER_THRESHOLD**2
    losses = (
        np.log(totals) + np.minimum(squares, limit) + 4 * np.log(np.maximum(squares / limit, 1))
    )
    # If most innovations look like outliers, the noise is underestimated.
    typical = np.median(squares[is_seen]) / 0.455 if is_seen.any() else 1
    is_inlier = is_seen & (squares < limit * max(1, typical))
    products = np.where(is_inlier, innovations * (values - sensors.observe_fields(means.T).T), 0)
    noise = sensors.average_by_variable(products.sum(axis=0), is_inlier.sum(axis=0))
    noise = np.where(noise > 0, np.sqrt(np.abs(noise)), settings.noise)
    loss = float(losses[is_seen].sum() / max(1, is_seen.sum()))
    return FilterTrial(
        settings, loss, noise, innovations, forecast_variances, means, variances, reset_count
    )


def compute_climate_std(problem: FilterProblem) -> FloatArray:
    """(variable,)."""
    variance = problem.sensor_variance
    return np.sqrt(problem.sensors.average_by_variable(variance, np.ones(len(variance))))


def compute_process_std(problem: FilterProblem) -> FloatArray:
    """(variable,): the size of the model's process noise."""
    if problem.process_noise is None:
        return np.zeros(problem.sensors.variable_count)
    variance = np.mean(problem.process_noise**2, axis=0)[problem.sensors.nearest_points]
    return np.sqrt(problem.sensors.average_by_variable(variance, np.ones(len(variance))))


def is_stochastic(problem: FilterProblem) -> bool:
    return bool(np.mean(compute_process_std(problem) / compute_climate_std(problem)) > 0.05)


def count_exact_members(problem: FilterProblem) -> int | None:
    """The size of an ensemble that spans the state and the process noise, if it is affordable."""
    count = max(_MEMBER_COUNT, problem.space.column_count + problem.space.point_count + 2)
    return count if count <= _MAX_FULL_RANK_MEMBERS else None


def list_radii(problem: FilterProblem) -> tuple[list[float | None], float | None]:
    """The localization radii in ascending order, which end with None; and the likeliest one."""
    if problem.geometry is None:
        return [None], None
    positions, periods = problem.geometry
    extents = np.maximum(np.ptp(positions, axis=0), periods)
    usual = _RADII[min(len(extents), 3) - 1] / (
        4 if is_stochastic(problem) and len(extents) == 1 else 1
    )
    max_patch_count = max(4, len(positions) / _MIN_PATCH_POINTS)
    radii: list[float | None] = [
        radius
        for radius in (usual * 1.5 ** np.arange(-3, 6)).tolist()
        if radius < extents.max() and np.ceil(2 * extents / radius).prod() <= max_patch_count
    ]
    is_small = np.maximum(extents, 1).prod() <= _MAX_GLOBAL_VOLUME and not is_stochastic(problem)
    if is_small or not radii:
        return [*radii, None], None
    return [*radii, None], min(radii, key=lambda radius: abs(math.log((radius or 1) / usual)))


def propose_settings(
    problem: FilterProblem, noise: FloatArray, member_count: int | None = None
) -> FilterSettings:
    """The settings from which a search starts. NaN in ``noise`` (variable,) is unknown."""
    std, exact_count = compute_climate_std(problem), count_exact_members(problem)
    noise = np.where(np.isfinite(noise), np.maximum(noise, _MIN_NOISE * std), 0.1 * std)
    count, radius = _MEMBER_COUNT, list_radii(problem)[1]
    if is_stochastic(problem):
        count, radius = (exact_count, None) if exact_count else (_STOCHASTIC_MEMBER_COUNT, radius)
    inflation = 0.0 if is_stochastic(problem) else 1.0
    return FilterSettings(member_count or count, tuple(noise.tolist()), inflation, radius=radius)


def choose_substeps(
    problem: FilterProblem, settings: FilterSettings, forcing: FloatArray
) -> int | None:
    """Fewer substeps than a tendency's own, if their error is negligible beside the noise."""
    space, states = problem.space, problem.climatology.states[:, :8]
    if not isinstance(base := space.engine.parameters.base, TendencyModel):
        return None
    tolerance = SCHEME_TOLERANCE * np.min(settings.noise / compute_climate_std(problem))
    expected = space.advance_ensemble(states, forcing)[: space.point_count]
    for count in (x for x in (1, 2, 3, 4, 6, 8, 12) if x < base.scheme.substeps):
        actual = space.replace_substeps(count).advance_ensemble(states, forcing)[
            : space.point_count
        ]
        with np.errstate(all="ignore"):
            if np.sqrt(np.mean(((actual - expected) / space.scale[:, None]) ** 2)) < tolerance:
                return count
    return None


class FilterSearch:
    """A coordinate search on the likelihood of the innovations."""

    def __init__(
        self,
        problem: FilterProblem,
        excerpt: Sequence[Observations],
        start: FilterSettings,
        is_noise_given: bool,
        is_noise_doubtful: bool = False,
    ) -> None:
        """With ``is_noise_doubtful``, the noise of ``start`` must prove better than almost none."""
        first = (
            replace(start, noise=tuple(0.05 * x for x in start.noise))
            if is_noise_doubtful
            else start
        )
        self._problem, self._excerpt, self._is_noise_given = problem, excerpt, is_noise_given
        self.best, self._std = run_trial(problem, first, excerpt), compute_climate_std(problem)
        self._value_count = int(np.isfinite(self.best.innovations).sum())
        # A filter that has lost the state would attribute all of its error to noise.
        self._max_noise = np.hypot(1.2 * np.array(start.noise), 0.3 * self._std)
        self._tried = {first}
        self._try_settings(start)

    def _try_settings(self, settings: FilterSettings) -> bool:
        if settings in self._tried:
            return False
        self._tried.add(settings)
        trial = run_trial(self._problem, settings, self._excerpt)
        if is_better := trial.loss < self.best.loss - _MIN_GAIN / self._value_count:
            self.best = trial
        return is_better

    def _try_noise(self, noise: FloatArray) -> bool:
        noise = np.clip(noise, _MIN_NOISE * self._std, self._max_noise)
        if self._is_noise_given or np.allclose(
            noise, self.best.settings.noise, _NOISE_TOLERANCE, 0
        ):
            return False
        return self._try_settings(replace(self.best.settings, noise=tuple(noise.tolist())))

    def _update_noise(self) -> None:
        for _ in range(4):
            if not self._try_noise(self.best.noise):
                break
        # Beside a larger forecast error, that iteration hardly moves.
        noise = np.array(self.best.settings.noise)[self._problem.sensors.variables]
        if np.mean(self.best.forecast_variances / noise**2) > 0.5:
            for factor in (0.4, 2.0):
                while self._try_noise(factor * np.array(self.best.settings.noise)):
                    pass

    def _search_coordinate(self, name: str, values: Sequence[Any]) -> None:
        current = getattr(self.best.settings, name)
        start = values.index(current) if current in values else len(values) // 2
        for direction in (1, -1):
            index = start + direction
            while 0 <= index < len(values) and (
                self._try_settings(replace(self.best.settings, **{name: values[index]}))
                or (self.best.reset_count and name == "model_error" and direction > 0)
            ):
                index += direction
            if getattr(self.best.settings, name) != current:
                break

    def _is_consistent(self) -> bool:
        """Whether the forecasts are far more accurate than the observations, as the spread says."""
        best, sensors = self.best, self._problem.sensors
        noise = np.array(best.settings.noise)
        noise = np.clip(best.noise, noise, (1 + _NOISE_TOLERANCE) * noise)
        noise_variance = np.square(noise)[sensors.variables]
        ratio = np.nanmean(
            np.minimum(best.innovations**2 / (best.forecast_variances + noise_variance), 16)
        )
        is_sharp = np.mean(best.forecast_variances / noise_variance) < 0.5
        return bool(
            is_sharp and not best.reset_count and ratio < 1 + 3 * math.sqrt(2 / self._value_count)
        )

    def run_search(self) -> FilterTrial:
        if self._value_count < _MIN_SCORED_VALUES:
            return self.best
        for _ in range(3):
            previous = self.best
            self._update_noise()
            if self._is_consistent():
                break
            if is_stochastic(self._problem):
                self._search_coordinate("process_gain", _PROCESS_GAINS)
            else:
                # The smallest error that is of any consequence beside the noise.
                level = 0.02 * np.min(self.best.settings.noise / self._std)
                errors = [x for x in _MODEL_ERRORS if not 0 < x < level]
                self._search_coordinate("model_error", errors)
            self._search_coordinate("radius", list_radii(self._problem)[0])
            self._search_coordinate("inflation", _INFLATIONS)
            if self.best.loss > previous.loss - 0.05:
                break
        return self.best
