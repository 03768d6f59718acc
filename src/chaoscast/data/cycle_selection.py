"""Tests for a trend and for cycles that keep their significance level under red noise.

Terms are regressed on tapered first differences, in which a random walk is white noise. The power
of each harmonic is then compared with that of the residual at neighboring frequencies, by an F
test. A trend is the term of frequency zero. The test is conservative for stationary noise.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chaoscast.data.cycle_basis import (
    DAYS_PER_YEAR,
    CycleBasis,
    Harmonics,
    get_mean_step,
    get_time_axes,
)
from chaoscast.data.dataset import Dataset, FloatArray

_SIGNIFICANCE_LEVEL = 0.001
_MIN_HARMONIC_RATIO = 3.0  # at a power ratio of 2, a harmonic's error cancels its benefit
_MAX_ANNUAL_HARMONICS = 6
_MAX_HARMONICS = 84  # every hour of a week
_MIN_REPETITIONS = 3  # of a daily or weekly cycle
_MIN_ROW_COUNT = 16
_MAX_ROW_COUNT = 2**14  # in one test
_MAX_INTERPOLATION_FACTOR = 4  # by which filling gaps multiplies the rows
_MAX_POINT_COUNT = 48
_MAX_SAMPLE_VALUES = 2**22
_NEIGHBOR_COUNTS = 8, 32  # the range of the number of frequencies that estimate the noise
_CURVATURE_FREQUENCY = 0.7  # the Fourier index at which a tapered ramp has most of its power
_BLOCK_COUNT, _MIN_LINE_RATIO = 16, 50.0  # under 1% of random walks reach this variance ratio
_TAPER_BANDWIDTH = 1.25  # Fourier frequencies for each independent estimate


class _Evidence(NamedTuple):
    """For each harmonic or trend: the mean ratio of its power to the noise's, and a p-value."""

    power_ratios: FloatArray
    p_values: FloatArray

    @property
    def is_significant(self) -> bool:
        """Whether either of the first two terms is.

        A higher harmonic alone is more likely a spectral peak of the dynamics than a cycle.
        """
        return bool(self.p_values[:2].min() < _SIGNIFICANCE_LEVEL)

    def select_count(self) -> int:
        """Return how many leading harmonics are expected to predict best; at least 1."""
        return int(np.cumsum(self.power_ratios - _MIN_HARMONIC_RATIO).argmax()) + 1


@dataclass(frozen=True, eq=False)
class TermSelector:
    """Selects terms from a sample of points. ``basis`` has the time conventions and a trend."""

    dataset: Dataset
    basis: CycleBasis

    def select_annual_count(self, max_count: int, has_trend: bool) -> int:
        """Return the number of annual harmonics, or 0 without evidence for a cycle."""
        if not self._covers_duration(0.99 * DAYS_PER_YEAR):
            return 0
        basis = self.basis if has_trend else replace(self.basis, trend=None)

        def test_harmonics(count: int) -> _Evidence:
            return self._test_terms(replace(basis, annual_count=count), count, DAYS_PER_YEAR)

        evidence = test_harmonics(min(max_count, _MAX_ANNUAL_HARMONICS))
        # In a short record, higher harmonics absorb the frequencies that estimate the noise.
        is_significant = evidence.is_significant or test_harmonics(1).is_significant
        return evidence.select_count() if is_significant else 0

    def detect_trend(self, basis: CycleBasis) -> bool:
        """Whether the data drifts more than a random walk does, given the cycles of a basis."""
        basis = replace(basis, is_curved=False)
        return self._test_trend(basis).is_significant or self._follows_line(basis)

    def _follows_line(self, basis: CycleBasis) -> bool:
        """Whether a line explains nearly all slow variation, which noisy differences can hide."""
        coordinates, values, _ = self._reduce_rows(np.inf)
        if len(values) < 4 * _BLOCK_COUNT or not values.size or np.ptp(coordinates[:, 3]):
            return False
        cycles = tuple(x for x in basis.cycles if not self._covers_duration(32 * x[0]))
        terms = replace(basis, cycles=cycles).evaluate_terms(coordinates[:, :3])
        coefficients = np.linalg.lstsq(terms, values)[0]
        blocks = np.array_split(values - terms @ coefficients, _BLOCK_COUNT)
        unexplained = np.var([block.mean(axis=0) for block in blocks], axis=0).sum()
        # Cycles of about the record's length also absorb a random walk, and leave less of it.
        others = terms[:, :-1]
        time = terms[:, -1] - others @ np.linalg.lstsq(others, terms[:, -1])[0]
        return bool(time.var() * np.sum(coefficients[-1] ** 2) > _MIN_LINE_RATIO * unexplained)

    def detect_curvature(self, basis: CycleBasis) -> bool:
        """Whether the rate of the drift changes, given the cycles of a basis."""
        return self._test_trend(replace(basis, is_curved=True)).is_significant

    def _test_trend(self, basis: CycleBasis) -> _Evidence:
        # Only cycles near frequency zero affect the test.
        cycles = tuple(x for x in basis.cycles if not self._covers_duration(32 * x[0]))
        return self._test_terms(replace(basis, cycles=cycles, trend=self.basis.trend), 0, np.inf)

    def detect_periods(self) -> tuple[float, ...]:
        """Return those of a day and a week, in days, for which the data has a cycle."""
        periods = tuple(
            period
            for period in (1.0, 7.0)
            if self._list_harmonics(period, ()) and self._covers_duration(_MIN_REPETITIONS * period)
        )
        return tuple(x for x in periods if self._test_period(x, periods).is_significant)

    def select_harmonics(self, periods: tuple[float, ...]) -> tuple[tuple[float, Harmonics], ...]:
        """Return each period with its harmonics, which depend only on the data and ``periods``."""
        cycles = []
        for period in periods:
            numbers = self._list_harmonics(period, periods)
            # The harmonics of a five-day week do not correspond to those of the calendar's.
            if numbers[1:] and not (self._skips_weekends and period == 7):
                numbers = numbers[: self._test_period(period, periods).select_count()]
            cycles.append((period, numbers))
        return tuple(cycles)

    def _covers_duration(self, duration: float) -> bool:
        step = get_mean_step(self.dataset)
        return bool(min(2 * self._half_span + step, step * sum(self.dataset.lengths)) >= duration)

    @property
    def _skips_weekends(self) -> bool:
        return bool(get_time_axes(self.dataset)[0].skips_weekends)

    @property
    def _half_span(self) -> float:
        assert self.basis.trend
        return self.basis.trend[1]

    def _list_harmonics(self, period: float, periods: tuple[float, ...]) -> Harmonics:
        """Return the harmonics up to the Nyquist frequency that no shorter period has."""
        count = min(int(period / get_mean_step(self.dataset) / 2 + 1e-3), _MAX_HARMONICS)
        numbers = np.arange(1, count + 1)
        for other in periods:
            if other < period:
                multiples = numbers * other / period
                numbers = numbers[(np.abs(multiples - multiples.round()) > 1e-6) | (numbers == 1)]
        return tuple(numbers.tolist())

    def _test_period(self, period: float, periods: tuple[float, ...]) -> _Evidence:
        cycles = [(x, self._list_harmonics(x, periods)) for x in periods if x < period]
        numbers = self._list_harmonics(period, periods)
        basis = replace(self.basis, cycles=((period, numbers), *cycles))
        return self._test_terms(basis, len(numbers), period)

    @cached_property
    def _values(self) -> FloatArray:
        """All rows of some points that vary, standardized."""
        mean, variance, low, high = self.dataset.column_statistics
        points = np.flatnonzero((high > low) & (variance > 0))
        count = np.clip(_MAX_SAMPLE_VALUES // sum(self.dataset.lengths), 4, _MAX_POINT_COUNT)
        points = np.random.default_rng(0).permutation(points)[:count]
        values = np.concatenate([block[:, points] for block in self.dataset.iterate_blocks()])
        return (values - mean[points]) / np.sqrt(variance[points])

    @cached_property
    def _coordinates(self) -> FloatArray:
        """The basis' coordinates of all rows, then the index of the user's trajectory."""
        dataset = self.dataset
        basis = replace(self.basis, annual_count=int(self.basis.time_kind == "dates"))
        parts = [basis.compute_coordinates(axis, dataset.dt) for axis in get_time_axes(dataset)]
        indices = np.repeat([origin.trajectory for origin in dataset.origins], dataset.lengths)
        coordinates = np.column_stack([np.concatenate(parts), indices])
        if self._skips_weekends:
            # Evenly spaced weekdays give each harmonic a single frequency.
            days = np.floor(coordinates[:, 2]).astype(np.int64).astype("M8[D]")
            times = np.busday_count("1970-01-01", days) * get_mean_step(dataset)
            coordinates[:, :3] = np.column_stack([times / DAYS_PER_YEAR, times, times])
        return coordinates

    def _reduce_rows(self, period: float) -> tuple[FloatArray, FloatArray, float]:
        """Return coordinates, values and their step: block means of the latest rows, if many."""
        values, step = self._values, get_mean_step(self.dataset)
        size = int(
            max(1, min(-(-len(values) // _MAX_ROW_COUNT), period / step / _MAX_HARMONICS / 2))
        )
        count = min(len(values) // size, _MAX_ROW_COUNT)
        first = len(values) - count * size
        means = values[first:].reshape(count, size, values.shape[1]).mean(axis=1)
        return self._coordinates[first + size // 2 :: size], means, step * size

    def _test_terms(self, basis: CycleBasis, harmonic_count: int, period: float) -> _Evidence:
        """Test the first harmonics of a basis, which belong to ``period``.

        If ``harmonic_count`` is 0, test the highest power of time in its trend.
        """
        from scipy.special import fdtrc

        evidence = _Evidence(np.zeros(harmonic_count or 1), np.ones(harmonic_count or 1))
        coordinates, values, step = self._reduce_rows(period)
        steps = np.diff(coordinates[:, 1])
        is_break = (np.diff(coordinates[:, 3]) != 0) | (steps > step * max(4, 0.02 * len(steps)))
        if np.count_nonzero(~is_break) < _MIN_ROW_COUNT or not values.size:
            return evidence
        terms = np.diff(basis.evaluate_terms(coordinates[:, :3])[:, 1:], axis=0)
        # Interpolate across gaps that are short for this period, so that rows are evenly spaced.
        repeats = np.where(~is_break & (steps < period / 4), np.maximum(steps / step, 1), 1)
        step *= (coarsening := max(1, repeats.mean() / _MAX_INTERPOLATION_FACTOR))
        repeats = np.maximum((repeats / coarsening).round(), 1).astype(np.intp)
        terms, differences = (
            np.repeat(x / repeats[:, None], repeats, axis=0)
            for x in (terms, np.diff(values, axis=0))
        )
        taper = _build_taper(np.repeat(is_break, repeats))
        if harmonic_count and basis.trend:
            terms[:, -1] = 1  # drift per unit of time would make regular gaps look like a cycle
        coefficients, covariance, power = _regress_differences(terms, differences, taper)
        frequencies = [k / DAYS_PER_YEAR for k in range(1, basis.annual_count + 1)]
        frequencies += [k / other for other, numbers in basis.cycles for k in numbers]
        centers = len(taper) * step * np.array(frequencies)
        centers = np.append(
            centers, [_CURVATURE_FREQUENCY] * basis.is_curved + [0] * bool(basis.trend)
        )
        # The fraction of the noise at each Fourier frequency that the regression leaves.
        distances = np.abs(np.arange(len(power))[:, None] - centers).min(axis=1)
        fractions = -np.expm1(-1.5 * distances**2)
        correlations = _estimate_correlations(power, len(taper))
        tests = [(k, slice(2 * k, 2 * k + 2)) for k in range(harmonic_count)]
        for index, columns in tests or [(0, slice(2 * len(frequencies), 2 * len(frequencies) + 1))]:
            block, estimate = covariance[columns, columns], coefficients[columns]
            noise, noise_dof = _estimate_noise(
                power, fractions, correlations, centers[index if tests else len(frequencies)]
            )
            if (rank := np.linalg.matrix_rank(block, rtol=1e-6)) and noise_dof >= 2:
                wald = (estimate * (np.linalg.pinv(block, 1e-6) @ estimate)).sum(axis=0)
                ratios = wald / rank / noise
                # Points may be dependent: their mean counts as one, and their maximum as all.
                pooled, smallest = fdtrc(rank, noise_dof, [ratios.mean(), ratios.max()])
                evidence.p_values[index] = min(pooled, smallest * len(ratios))
                evidence.power_ratios[index] = ratios.mean()
        return evidence


def _build_taper(is_break: NDArray[np.bool_]) -> FloatArray:
    """Return a sine window over each interval between long gaps or ends of trajectories."""
    taper, start = np.zeros(len(is_break)), 0
    for stop in [*np.flatnonzero(is_break), len(taper)]:
        taper[start:stop] = np.sin(np.linspace(0, np.pi, stop - start + 2)[1:-1])
        start = stop + 1
    return taper


def _regress_differences(
    terms: FloatArray, values: FloatArray, taper: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return coefficients, their covariance for unit noise, and the residual's periodogram."""
    from scipy.fft import rfft

    # A cosine and its sine share a scale, since either may vanish at the Nyquist frequency.
    squares, pairs = (terms**2).sum(axis=0), np.arange(terms.shape[1]) // 2
    terms = terms / np.sqrt(np.bincount(pairs, squares)[pairs] + 1e-18)
    weighted = terms * taper[:, None]
    inverse = np.linalg.pinv(weighted.T @ terms, 1e-9, hermitian=True)
    coefficients = inverse @ (weighted.T @ values)
    spectrum = rfft((values - terms @ coefficients) * taper[:, None], axis=0)
    power = np.abs(spectrum) ** 2 / (taper @ taper)
    return coefficients, inverse @ (weighted.T @ weighted) @ inverse, power


def _estimate_correlations(power: FloatArray, row_count: int) -> FloatArray:
    """Return each point's lag-1 autocorrelation from its periodogram; 0 if it is negative."""
    cosines = np.cos(2 * np.pi * np.arange(len(power)) / row_count)
    correlations = np.maximum(cosines @ power / (power.sum(axis=0) + 1e-300), 0)
    # Regression and tapering bias the estimate downward in short records.
    return np.minimum(correlations * (1 + 8 / row_count), 1 - 1 / row_count)


def _estimate_noise(
    power: FloatArray, fractions: FloatArray, correlations: FloatArray, center: float
) -> tuple[FloatArray, float]:
    """Return each point's mean power near a frequency index, and its degrees of freedom."""
    order = np.argsort(np.abs(np.arange(len(power)) - center), kind="stable")
    count = np.searchsorted(fractions[order].cumsum(), np.clip(center / 4, *_NEIGHBOR_COUNTS))
    neighbors = order[: count + 1]
    total = float(fractions[neighbors].sum())
    # Differences of smooth data are still red, so neighbors are rescaled by an AR(1) spectrum.
    cosines = np.cos(np.pi * np.append(neighbors, center) / (len(power) - 1))[:, None]
    inverse_spectrum = 1 + correlations * (correlations - 2 * cosines)
    rescaled = power[neighbors] * inverse_spectrum[:-1] / inverse_spectrum[-1]
    # The floor keeps rounding errors from being significant in noise-free data.
    noise = rescaled.sum(axis=0) / max(total, 1e-9) + 1e-14
    return noise, 2 * total / _TAPER_BANDWIDTH
