"""Differences between the long-run statistics of two datasets, each with its noise floor.

The noise floor depends only on the truth. Its ten batches are split into two halves in every
possible way, and the floor is the 95th percentile of the difference between the halves, rescaled
to the lengths of the two datasets.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from typing import Any, Literal

import numpy as np

from chaoscast.data.dataset import Dataset, FloatArray
from chaoscast.data.scaling import Scaling
from chaoscast.diagnostics import correlations, spectrum
from chaoscast.diagnostics.batch_means import BatchMeans, compute_batch_means, compute_t_quantile
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.diagnostics.dimension import Dimension, estimate_dimension
from chaoscast.diagnostics.distribution import Distribution, Histogram

_BORDERLINE_FACTOR = 1.5  # among a dozen statistics, one often slightly exceeds a 95% floor
_MIN_RELATIVE_FLOOR = 1e-3  # a conserved quantity or a rigid wave has almost no sampling error
_MIN_CORRELATION_TIMES, _MAX_COLUMNS, _MAX_DIMENSION_POINTS = 50, 12, 20_000
DatasetPair = Sequence[Dataset]  # (truth, forecast)
BatchPair = Sequence[BatchMeans]  # (truth, forecast)
Distance = Callable[[FloatArray, FloatArray], Any]


@dataclass(frozen=True)
class ComparisonRow:
    """One statistic of the truth and of the forecast.

    Attributes
    ----------
    name : str
        The name of the statistic.
    truth, forecast : float
        The two values; NaN if the statistic is a distance between curves.
    difference : float
        `forecast` minus `truth`, or the distance.
    noise_floor : float
        The difference that sampling alone exceeds with a probability of 5%; NaN if unknown.
    """

    name: str
    truth: float
    forecast: float
    difference: float
    noise_floor: float

    @property
    def verdict(self) -> Literal["matches", "borderline", "differs", "unknown"]:
        """Whether the difference is within 1 noise floor, within 1.5, larger, or not measurable."""
        if math.isnan(self.difference + self.noise_floor):
            return "unknown"
        if abs(self.difference) > _BORDERLINE_FACTOR * self.noise_floor:
            return "differs"
        return "matches" if abs(self.difference) <= self.noise_floor else "borderline"


@dataclass(eq=False)
class AttractorComparison:
    """The long-run statistics of one variable in one regime: an entry of `Comparison.sections`.

    Attributes
    ----------
    title, variable : str
        The heading of the section, and the name of the variable.
    samples : tuple of int
        The number of snapshots of the truth and of the forecast.
    rows : list of ComparisonRow
        The table of statistics.
    notes : list of str
        Why a statistic is omitted or unreliable.
    spectra, distributions, time_correlations, space_correlations, dimensions : tuple
        The curves as (truth, forecast); empty where the statistic does not apply.
    isotropic_spectra : tuple of Spectrum
        The same for the isotropic spectrum of a grid with several axes.
    """

    title: str
    variable: str
    samples: tuple[int, int]
    rows: list[ComparisonRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    spectra: tuple[spectrum.Spectrum, ...] = ()
    distributions: tuple[Distribution, ...] = ()
    time_correlations: tuple[correlations.Correlation, ...] = ()
    space_correlations: tuple[correlations.Correlation, ...] = ()
    dimensions: tuple[Dimension, ...] = ()
    isotropic_spectra: tuple[spectrum.Spectrum, ...] = ()


def compare_attractors(
    title: str, variable: str, pair: DatasetPair, is_uniform: bool
) -> AttractorComparison:
    """Compare one variable, or one table, of the datasets (truth, forecast) on the same grid."""
    (truth, forecast), statistics = pair, DataStatistics(pair[0])
    section = AttractorComparison(title, variable, (sum(truth.lengths), sum(forecast.lengths)))
    if is_table := not statistics.is_grid and truth.point_count > 1:
        section.rows += _compare_columns(pair, statistics.scaling)
    _add_distributions(section, [side.drop_masked_points() for side in pair], is_table)
    has_unmasked_line = not truth.grid.is_masked.reshape(-1, truth.shape[-1]).any(axis=1).all()
    if statistics.is_grid and not is_uniform:
        section.notes.append("No spectrum or correlation length, because the grid is non-uniform.")
    elif statistics.is_grid and has_unmasked_line:
        _add_spatial_statistics(section, [side.drop_masked_points(lines=True) for side in pair])
        if sum(size > 1 for size in truth.shape) > 1 and not spectrum.find_isotropy_problem(truth):
            basis = spectrum.build_shell_basis(truth)
            section.isotropic_spectra, _, row = _compare_spectra(pair, basis, "shells")
            section.rows.append(replace(row, name=f"isotropic {row.name}"))
    lags = correlations.choose_time_lags(statistics)
    lags, scale = lags[lags <= max(forecast.lengths) // 2], statistics.scaling.scale
    products = [correlations.compute_time_products(side, lags, scale) for side in pair]
    section.time_correlations = _add_correlations(section, "time", lags * (truth.dt or 1), products)
    _add_dimensions(section, pair, statistics.correlation_time)
    if section.samples[0] < _MIN_CORRELATION_TIMES * statistics.correlation_time:
        section.notes.insert(0, "The truth spans too few correlation times to give a noise floor.")
        section.rows = [replace(row, noise_floor=math.nan) for row in section.rows]
    return section


def _compute_noise_floor(batches: BatchPair, distance: Distance) -> Any:
    """Return the value of ``distance`` (scalar or vector) that chance exceeds 5% of the time."""
    sums, lengths, count = batches[0].sums, batches[0].lengths, len(batches[0].sums)
    if count < 4:
        return math.nan
    distances = []
    for indices in combinations(range(1, count), count // 2 - 1):
        mask = np.isin(np.arange(count), [0, *indices])
        distances.append(distance(*(sums[m].sum(axis=0) / lengths[m].sum() for m in (mask, ~mask))))
    length_factor = math.sqrt((1 + batches[0].count / batches[1].count) / 4)
    # The splits share their batches, so the quantile is itself uncertain, as in Student's t test.
    correction = compute_t_quantile(count - 1) / 1.9
    return np.quantile(np.abs(distances), 0.95, axis=0) * length_factor * correction


def _compare_values(
    scales: Sequence[tuple[str, float]], batches: BatchPair, statistic: Callable[[FloatArray], Any]
) -> list[ComparisonRow]:
    """Return a row for each entry of ``statistic(means)``, given its (name, scale).

    The noise floor is at least 0.1% of the scale, or of the true value if the scale is 0.
    """
    floors = _compute_noise_floor(batches, lambda a, b: statistic(a) - statistic(b))
    table = np.column_stack(np.broadcast_arrays(*(statistic(b.means) for b in batches), floors))
    return [
        ComparisonRow(name, a, b, b - a, max(floor, _MIN_RELATIVE_FLOOR * float(scale or abs(a))))
        for (name, scale), (a, b, floor) in zip(scales, table.tolist(), strict=True)
    ]


def _compare_curves(name: str, batches: BatchPair, distance: Distance) -> ComparisonRow:
    difference = float(distance(batches[0].means, batches[1].means))
    floor = max(float(_compute_noise_floor(batches, distance)), _MIN_RELATIVE_FLOOR)
    return ComparisonRow(name, math.nan, math.nan, difference, floor)


def _compare_columns(pair: DatasetPair, scaling: Scaling) -> list[ComparisonRow]:
    """Compare the mean and the standard deviation of the first ``_MAX_COLUMNS`` columns."""

    def sum_powers(block: FloatArray) -> FloatArray:
        return np.sum([values := scaling.scale_values(block), values**2], axis=1)

    def compute_moments(means: FloatArray) -> FloatArray:
        std = scaling.scale * np.sqrt(np.maximum(means[1] - means[0] ** 2, 0))
        return np.stack([scaling.shift + scaling.scale * means[0], std], 1)[:_MAX_COLUMNS].ravel()

    scales, batches = [], [compute_batch_means(side, sum_powers) for side in pair]
    for name, scale in zip(pair[0].get_column_labels(), scaling.scale[:_MAX_COLUMNS], strict=False):
        scales += [(f"mean of {name}", scale), (f"std of {name}", 0)]
    return _compare_values(scales, batches, compute_moments)


def _add_distributions(section: AttractorComparison, pair: DatasetPair, is_table: bool) -> None:
    """Compare the value distributions; a table's columns are first standardized by the truth's."""
    histogram = Histogram(pair, Scaling.fit(pair[0], pooled=False) if is_table else None, bins=60)
    batches = [histogram.accumulate_values(side) for side in pair]
    section.distributions = tuple(map(histogram.build_distribution, batches))
    std = float(section.distributions[0].std.value) or 1.0
    scales = [("mean", std), ("std", 0), ("skewness", 1), ("kurtosis", 1)]
    scales += [(f"{level:.1%} quantile", std) for level in section.distributions[0].quantiles]
    *moments, lower, _, _, upper = _compare_values(scales, batches, histogram.compute_summary)
    distance = partial(histogram.compute_distance, unit=std)
    section.rows += [*moments[2 if is_table else 0 :], lower, upper]
    section.rows.append(_compare_curves("distribution distance / σ", batches, distance))


def _compare_spectra(
    pair: DatasetPair, basis: spectrum.SpectralBasis, mode_name: str
) -> tuple[tuple[spectrum.Spectrum, ...], ComparisonRow, ComparisonRow]:
    """Return the two spectra, and the rows of the total energy and the mean relative error."""
    batches = [spectrum.accumulate_mode_energies([side], basis) for side in pair]
    spectra = tuple(spectrum.build_spectrum(side, basis) for side in batches)
    modes, energy = spectra[0].leading_modes(), spectra[0].energy
    norm = np.where(energy > 0, energy, np.nan)[modes]
    [total] = _compare_values([("total energy", 0)], batches, basis.multiplicities.dot)
    name = f"spectrum error, {len(modes)} {mode_name}"
    error = _compare_curves(name, batches, lambda a, b: np.mean(abs(a - b)[modes] / norm))
    return spectra, total, error


def _add_spatial_statistics(section: AttractorComparison, pair: DatasetPair) -> None:
    """Compare the power spectra and the spatial correlations along the last axis."""
    section.spectra, *rows = _compare_spectra(pair, spectrum.build_line_basis(pair[0]), "modes")
    section.rows += rows
    distances, products = zip(*map(correlations.compute_space_products, pair), strict=True)
    section.space_correlations = _add_correlations(section, "length", distances[0], products)


def _add_correlations(
    section: AttractorComparison, quantity: str, lags: FloatArray, products: BatchPair
) -> tuple[correlations.Correlation, ...]:
    """Add the row of the correlation time or length, and return the two curves."""
    compute_scale = partial(correlations.compute_decay_scale, lags)
    section.rows += _compare_values([(f"correlation {quantity}", 0)], products, compute_scale)
    return tuple(correlations.build_correlation(lags, side) for side in products)


def _add_dimensions(section: AttractorComparison, pair: DatasetPair, time_scale: int) -> None:
    """Fit both correlation dimensions over the truth's radii, since the slope depends on them."""
    embedding = 8 if pair[0].point_count == 1 else None
    delay = max(1, round(0.8 * time_scale)) if embedding else 1
    if min(max(side.lengths) for side in pair) < 8 * delay + 2:
        section.rows.append(ComparisonRow("correlation dimension", *[math.nan] * 4))
        return
    max_points = min(_MAX_DIMENSION_POINTS, max(100, 2**24 // pair[0].point_count))
    truth = estimate_dimension(pair[0], max_points, embedding, delay)
    fit = truth.theiler, truth.radii, None if math.isnan(truth.value) else truth.fitted_range
    forecast = estimate_dimension(pair[1], max_points, embedding, delay, *fit)
    values = truth.value, forecast.value, forecast.value - truth.value
    floor = math.hypot(truth.sampling_error, forecast.sampling_error)
    section.rows.append(ComparisonRow("correlation dimension", *values, floor))
    section.dimensions = truth, forecast
    for side, problem in (("truth", truth.problem), ("forecast", forecast.problem)):
        section.notes += [f"Correlation dimension of the {side}: {problem}."] if problem else []
