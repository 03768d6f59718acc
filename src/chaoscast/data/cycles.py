"""A trend and cycles at each point, which are subtracted before a fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from chaoscast.data.cycle_basis import (
    DAYS_PER_YEAR,
    CycleBasis,
    get_mean_step,
    get_time_axes,
    get_time_kind,
)
from chaoscast.data.cycle_selection import TermSelector
from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows, iterate_blocks
from chaoscast.data.lazy import map_blocks
from chaoscast.data.metadata import ArrayMetadata
from chaoscast.data.time_axis import is_same_step
from chaoscast.errors import ChaoscastError

_MAX_VALIDATED_HARMONICS = 4
_FOLD_COUNT = 5
_MIN_IMPROVEMENT = 0.05
_CHUNK_SIZE = 4096  # rows whose terms are in memory at once


@dataclass(frozen=True, eq=False)
class CycleModel:
    """A fitted trend and cycles. ``coefficients`` has shape (term, point)."""

    basis: CycleBasis
    coefficients: FloatArray

    def compute_anomalies(self, dataset: Dataset, dt: float | None) -> Dataset:
        """Return the dataset minus the trend and cycles; lazily if it is large."""
        expected, actual = self.basis.time_kind, get_time_kind(dataset)
        # Selecting rows of a table can turn its row index into plain integers.
        is_integer_index = actual == "numbers" and self.basis.row_step == 1
        if actual != expected and not (expected == "a row index" and is_integer_index):
            raise ChaoscastError(
                f"the model has a trend or a cycle, so {dataset.name} needs {expected} as its "
                f"time coordinate, as in training; it has {actual or 'none'}"
            )

        def subtract_values(trajectory: Any, coordinates: FloatArray) -> Any:
            return map_blocks(
                trajectory, lambda x, rows: x - self._evaluate(coordinates[rows]).reshape(x.shape)
            )

        coordinates = (self.basis.compute_coordinates(x, dt) for x in get_time_axes(dataset))
        anomalies = map(subtract_values, dataset.trajectories, coordinates, strict=True)
        return replace(dataset, trajectories=tuple(anomalies))

    def extrapolate_values(
        self, metadata: ArrayMetadata, steps: Any, dt: float | None
    ) -> FloatArray:
        """Return (time, point) at ``steps`` steps after the last row of a user's object."""
        assert metadata.time_axis
        step = 1.0 if metadata.has_row_index else dt or self.basis.row_step
        axis = metadata.time_axis.extrapolate_axis(steps, step)
        return self._evaluate(self.basis.compute_coordinates(axis, dt))

    def _evaluate(self, coordinates: FloatArray) -> FloatArray:
        values = np.empty((len(coordinates), self.coefficients.shape[1]))
        for rows in _iterate_chunks(len(values)):
            values[rows] = self.basis.evaluate_terms(coordinates[rows]) @ self.coefficients
        return values

    def describe_parts(self) -> list[str]:
        """Return a line for the trend and for each cycle."""
        basis, lines = self.basis, []
        unit = {"dates": "day", "durations": "day"}.get(basis.time_kind, "time unit")
        if basis.trend:
            name, length = ("year", DAYS_PER_YEAR) if basis.time_kind == "dates" else (unit, 1)
            slopes = self.coefficients[-1] + 2 * basis.is_curved * self.coefficients[-2]
            slopes = slopes * length / basis.trend[1]
            extremes = dict.fromkeys(f"{x:+.3g}" for x in (slopes.min(), slopes.max()))
            rate = f"{' to '.join(extremes)} per {name}"
            curved = f"Quadratic trend: {rate} at the end of the training data."
            lines.append(curved if basis.is_curved else f"Linear trend: {rate}.")
        names = {1.0: "Daily cycle", 7.0: "Weekly cycle"} if unit == "day" else {}
        counts = [("Annual cycle", basis.annual_count)] * bool(basis.annual_count)
        counts += [(names.get(p, f"Cycle of {p:g} {unit}s"), len(x)) for p, x in basis.cycles]
        return lines + [f"{name}: {count} harmonic{'s' * (count != 1)}." for name, count in counts]

    @classmethod
    def from_json(
        cls, entries: dict[str, Any], coefficients: FloatArray, point_count: int
    ) -> Self | None:
        """Validate a model file's basis against its settings. Format 1 has only ``seasons``."""
        settings, stored = entries["settings"], entries.get("cycle_basis")
        basis = CycleBasis.from_json(stored) if stored else CycleBasis(settings["seasons"])
        actual = basis.annual_count, bool(basis.trend), [period for period, _ in basis.cycles]
        periods = list(settings.get("periods") or ())
        shape = (basis.term_count, point_count) if basis.term_count > 1 else (0, 1)
        expected = settings["seasons"], bool(settings.get("trend")), periods
        if coefficients.shape != shape or actual != expected:
            raise ChaoscastError("it is damaged: cycle does not fit its settings")
        return cls(basis, coefficients) if coefficients.size else None


def fit_cycles(dataset: Dataset, given: dict[str, Any], is_searched: bool) -> CycleModel | None:
    """Fit the terms that ``given`` requests, and select those that it leaves open.

    Without ``is_searched``, a trend or periods, only ``seasons`` is selected, by cross-validation.
    """
    annual_count, has_trend, periods = map(given.get, ("seasons", "trend", "periods"))
    time_kind = get_time_kind(dataset)
    has_dates = time_kind == "dates" and bool(dataset.dt)
    _check_settings(dataset, has_dates, annual_count, has_trend, periods or ())
    is_automatic = is_searched and has_dates
    if not (is_automatic or has_trend or periods):
        if annual_count is None and has_dates:
            return _cross_validate_seasons(dataset)
        return _fit_basis(dataset, CycleBasis(annual_count or 0))
    assert time_kind
    basis = replace(CycleBasis.from_dataset(dataset, time_kind), trend=(0, 1))
    ends = (replace(x, times=x.times[[0, -1]]) for x in get_time_axes(dataset))
    times = np.array([basis.compute_coordinates(axis, dataset.dt)[:, 1] for axis in ends])
    half_span = float(np.ptp(times)) / 2 or 1.0
    basis = replace(basis, trend=(float(times.min()) + half_span, half_span))
    selector = TermSelector(dataset, basis)
    if periods is None and is_automatic:
        periods = selector.detect_periods()
    basis = replace(basis, cycles=selector.select_harmonics(tuple(dict.fromkeys(periods or ()))))
    has_annual_period = any(is_same_step(period, DAYS_PER_YEAR) for period in periods or ())
    is_selected = annual_count is None and has_dates and not has_annual_period
    max_count = _count_resolved_harmonics(dataset) if is_selected else 0
    if max_count:
        annual_count = selector.select_annual_count(max_count, has_trend is not False)
    if has_trend is None:
        has_trend = is_automatic and selector.detect_trend(
            replace(basis, annual_count=annual_count or 0)
        )
        if max_count and not (annual_count or has_trend):
            # Over one year, an unnecessary trend term absorbs much of the cycle.
            annual_count = selector.select_annual_count(max_count, False)
    basis = replace(basis, annual_count=annual_count or 0, trend=basis.trend if has_trend else None)
    is_curved = bool(has_trend) and selector.detect_curvature(basis)
    return _fit_basis(dataset, replace(basis, is_curved=is_curved))


def count_years(dataset: Dataset) -> float:
    """Return the total duration of dated trajectories."""
    return sum(dataset.lengths) * get_mean_step(dataset) / DAYS_PER_YEAR


def _count_resolved_harmonics(dataset: Dataset) -> int:
    return max(0, int((DAYS_PER_YEAR / (dataset.dt or np.inf) - 0.99) / 2))


def _check_settings(
    dataset: Dataset,
    has_dates: bool,
    annual_count: int | None,
    has_trend: bool | None,
    periods: tuple[float, ...],
) -> None:
    if annual_count and not has_dates:
        raise ChaoscastError("a seasonal cycle needs dates as the time coordinate")
    if annual_count and (
        annual_count > _count_resolved_harmonics(dataset) or count_years(dataset) < 0.99
    ):
        raise ChaoscastError(
            f"seasons = {annual_count} needs a year of data, with {2 * annual_count + 1} "
            "samples in it"
        )
    if (has_trend or periods) and not get_time_kind(dataset):
        raise ChaoscastError(
            f"{'trend=True' if has_trend else f'periods={periods}'} needs one kind of time "
            f"coordinate on all of {dataset.name}, to locate later histories in time: pass a "
            "pandas object, or an xarray object with dates or numbers as its time coordinate"
        )
    for period in periods:
        step = get_mean_step(dataset)
        duration = step * sum(dataset.lengths)
        if not 1.999 * step <= period <= duration / 0.99:
            raise ChaoscastError(
                f"periods has {period:g}; expected {2 * step:g} (two steps) to {duration:g} (the "
                f"length of {dataset.name}), in {dataset.time_units}"
            )


def _iterate_chunks(row_count: int) -> Iterator[slice]:
    return (slice(start, start + _CHUNK_SIZE) for start in range(0, row_count, _CHUNK_SIZE))


def _accumulate_equations(
    dataset: Dataset, basis: CycleBasis, fold_count: int
) -> tuple[FloatArray, FloatArray]:
    """Return the normal equations of the centered data. Consecutive years go to other folds."""
    axes, dt, mean = get_time_axes(dataset), dataset.dt or 1.0, dataset.column_statistics.mean
    grams = np.zeros((fold_count, basis.term_count, basis.term_count))
    products = np.zeros((fold_count, basis.term_count, dataset.point_count))
    for trajectory, axis in zip(dataset.trajectories, axes, strict=True):
        coordinates, folds = basis.compute_coordinates(axis, dataset.dt), np.zeros(len(trajectory))
        if fold_count > 1:
            # Half a step keeps the first day of a year out of the previous year.
            folds = (axis.compute_offsets_from(axes[0]) + dt / 2) // DAYS_PER_YEAR % fold_count
        for rows in _iterate_chunks(len(trajectory)):
            terms = basis.evaluate_terms(coordinates[rows])
            for start, block in iterate_blocks(trajectory[rows]):
                part, values = slice(start, start + len(block)), flatten_rows(block) - mean
                for fold in np.unique(block_folds := folds[rows][part]):
                    fold_terms = terms[part] * (block_folds == fold)[:, None]
                    grams[int(fold)] += fold_terms.T @ fold_terms
                    products[int(fold)] += fold_terms.T @ values
    return grams, products


def _solve_equations(
    dataset: Dataset, basis: CycleBasis, grams: FloatArray, products: FloatArray
) -> CycleModel:
    terms = slice(basis.term_count)
    coefficients = np.linalg.pinv(grams.sum(0)[terms, terms], 1e-6) @ products.sum(0)[terms]
    coefficients[0] += dataset.column_statistics.mean
    return CycleModel(basis, coefficients)


def _fit_basis(dataset: Dataset, basis: CycleBasis) -> CycleModel | None:
    if basis.term_count == 1:
        return None
    return _solve_equations(dataset, basis, *_accumulate_equations(dataset, basis, 1))


def _cross_validate_seasons(dataset: Dataset) -> CycleModel | None:
    """Select the annual harmonics that best predict each fold from the other folds."""
    max_count = min(_count_resolved_harmonics(dataset), _MAX_VALIDATED_HARMONICS)
    if not max_count or count_years(dataset) < 1.99:
        return None
    grams, products = _accumulate_equations(dataset, CycleBasis(max_count), _FOLD_COUNT)
    is_varying = dataset.column_statistics.variance > 0
    squares = sum(dataset.lengths) * dataset.column_statistics.variance[is_varying]
    errors = []
    for term_count in range(1, grams.shape[1] + 1, 2):
        gram = grams[:, :term_count, :term_count]
        product = products[:, :term_count][..., is_varying]
        coefficients = np.linalg.pinv(gram.sum(0) - gram, 1e-6) @ (product.sum(0) - product)
        change = (coefficients * (gram @ coefficients - 2 * product)).sum(axis=(0, 1))
        errors.append(np.mean(np.maximum(1 + change / squares, 0)) if squares.size else 1.0)
    best_count = int(np.argmin(errors))
    if errors[best_count] >= (1 - _MIN_IMPROVEMENT) * errors[0]:
        return None
    return _solve_equations(dataset, CycleBasis(best_count), grams, products)
