"""The distribution of values: density, moments and tail quantiles."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from chaoscast.data.dataset import Dataset, FloatArray, make_read_only
from chaoscast.data.reading import Dims, read_dataset
from chaoscast.data.scaling import Scaling
from chaoscast.diagnostics.batch_means import BatchMeans, Estimate, compute_batch_means
from chaoscast.diagnostics.kernels.histogram import accumulate_histogram
from chaoscast.errors import require_integer

_QUANTILE_LEVELS = (0.001, 0.01, 0.99, 0.999)
_OVERSAMPLING = 8  # internal bins per reported bin, for accurate quantiles
_MAX_BINS = 1000


@dataclass(frozen=True, eq=False)
class Distribution:
    """The distribution of all values at all points, from `value_distribution`.

    Each `Estimate` has a ``value``, a standard ``error`` and a 95% ``interval``.

    Attributes
    ----------
    edges : ndarray of shape (bins + 1,)
        The bin edges, in data units.
    density : Estimate of shape (bins,)
        The probability density.
    mean, std, skewness, kurtosis : Estimate
        The first four moments. The kurtosis of a Gaussian is 3.
    quantiles : dict of float to Estimate
        The quantiles at the levels 0.001, 0.01, 0.99 and 0.999.
    """

    edges: FloatArray
    density: Estimate
    mean: Estimate
    std: Estimate
    skewness: Estimate
    kurtosis: Estimate
    quantiles: dict[float, Estimate]

    @property
    def centres(self) -> FloatArray:
        """The midpoint of each bin."""
        return (self.edges[1:] + self.edges[:-1]) / 2


class Histogram:
    """Bins that span several datasets after ``scaling``.

    A vector of ``means`` holds the first four powers of the values mapped to [-1, 1], followed by
    the fraction of values in each internal bin.
    """

    def __init__(self, datasets: Sequence[Dataset], scaling: Scaling | None, bins: int) -> None:
        self._scaling = scaling = scaling or Scaling.create_identity()
        ranges = np.array([scaling.compute_range(dataset) for dataset in datasets])
        low, high = ranges.min(), ranges.max()
        margin = 0 if high > low else max(0.5, 1e-6 * abs(low))  # nonzero width for constant data
        self._center, self._half_width = (low + high) / 2, (high - low) / 2 + margin
        self._edges = np.linspace(low - margin, high + margin, bins * _OVERSAMPLING + 1)

    def accumulate_values(self, dataset: Dataset) -> BatchMeans:
        shift, scale = self._scaling.broadcast_to_points(dataset.point_count)
        center, gain = shift + scale * self._center, 1 / (scale * self._half_width)

        def sum_block(block: FloatArray) -> FloatArray:
            power_sums, counts = np.zeros((4, dataset.point_count)), np.zeros(len(self._edges) - 1)
            accumulate_histogram(make_read_only(block), center, gain, power_sums, counts)
            return np.append(power_sums.sum(axis=1), counts) / dataset.point_count

        return compute_batch_means(dataset, sum_block)

    def compute_summary(self, means: FloatArray) -> FloatArray:
        """Return the mean, std, skewness and kurtosis, then the quantiles at the four levels."""
        m1, m2, m3, m4 = means[:4]
        mean, variance = self._center + self._half_width * m1, max(m2 - m1**2, 0)
        divisor = variance if variance > 1e-7 else np.nan
        skewness = (m3 - 3 * m1 * m2 + 2 * m1**3) / divisor**1.5
        kurtosis = (m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4) / divisor**2
        quantiles = np.interp(_QUANTILE_LEVELS, np.append(0, np.cumsum(means[4:])), self._edges)
        return np.array([mean, self._half_width * variance**0.5, skewness, kurtosis, *quantiles])

    def compute_distance(self, first: FloatArray, second: FloatArray, unit: float) -> float:
        """Return the Wasserstein-1 distance between two vectors of means, divided by ``unit``."""
        return float(np.abs(np.cumsum(first[4:] - second[4:])).mean() * 2 * self._half_width / unit)

    def build_distribution(self, batches: BatchMeans) -> Distribution:
        widths = np.diff(edges := self._edges[::_OVERSAMPLING])
        summary = batches.estimate_statistic(self.compute_summary)
        density = batches.estimate_statistic(
            lambda m: m[4:].reshape(-1, _OVERSAMPLING).sum(1) / widths
        )
        pairs = zip(map(np.asarray, summary.value), summary.error, strict=True)
        mean, std, skewness, kurtosis, *tails = (Estimate(*p, summary.freedom) for p in pairs)
        quantiles = dict(zip(_QUANTILE_LEVELS, tails, strict=True))
        return Distribution(edges, density, mean, std, skewness, kurtosis, quantiles)


def value_distribution(data: ArrayLike, *, bins: int = 60, dims: Dims = None) -> Distribution:
    """Compute the density, the first four moments and the tail quantiles of all values.

    Parameters
    ----------
    data : array_like, xarray or pandas object, or a list of them
        Trajectories of one variable, of shape (time, *space). Masked points are excluded.
    bins : int, default 60
        The number of equal bins between the minimum and the maximum, up to 1000.
    dims : sequence of str, optional
        Axis names of an unlabeled array.

    Returns
    -------
    Distribution
        Each statistic with its 95% confidence interval.
    """
    bins = require_integer("bins", bins, 1, _MAX_BINS)
    dataset = read_dataset(data, dims).require_one_variable("a distribution").drop_masked_points()
    histogram = Histogram([dataset], None, bins)
    return histogram.build_distribution(histogram.accumulate_values(dataset))
