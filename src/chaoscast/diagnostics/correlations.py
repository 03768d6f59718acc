"""Autocorrelation in time and in space."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from chaoscast.data.dataset import Dataset, FloatArray
from chaoscast.data.reading import Dims, SpacingLike, read_dataset
from chaoscast.data.scaling import Scaling
from chaoscast.diagnostics.batch_means import BatchMeans, compute_batch_means
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.diagnostics.spectrum import select_grid_lines
from chaoscast.errors import require_integer

_MAX_LAG_COUNT = 48


@dataclass(frozen=True, eq=False)
class Correlation:
    """An autocorrelation function, from `time_correlation` or `space_correlation`.

    Attributes
    ----------
    lag : ndarray of shape (lag,)
        In time or length units if the step is known, otherwise in samples or points.
    value : ndarray of shape (lag,)
        The correlation coefficient.
    interval : ndarray of shape (2, lag)
        Bounds of the 95% confidence interval.
    scale : float
        The lag at which the correlation first falls to 1/e; NaN if it never does.
    """

    lag: FloatArray
    value: FloatArray
    interval: FloatArray
    scale: float


def _normalize_products(products: FloatArray) -> FloatArray:
    return products / products[0] if products[0] > 0 else np.full(len(products), np.nan)


def compute_decay_scale(lags: FloatArray, products: FloatArray) -> float:
    """Interpolate the lag at which the mean lagged ``products`` first fall to 1/e of lag zero."""
    envelope = np.minimum.accumulate(_normalize_products(products))
    return float(np.interp(-1 / math.e, -envelope, lags, right=math.nan))


def build_correlation(lags: FloatArray, products: BatchMeans) -> Correlation:
    estimate = products.estimate_statistic(_normalize_products)
    scale = compute_decay_scale(lags, products.means)
    return Correlation(lags, estimate.value, estimate.interval, scale)


def choose_time_lags(statistics: DataStatistics, max_lag: int | None = None) -> NDArray[np.intp]:
    """Return up to 48 lags, in samples, to ``max_lag`` (by default six correlation times)."""
    length = max(statistics.dataset.lengths)
    max_lag = max_lag or min(max(6 * statistics.correlation_time, 10), length // 4)
    return np.unique(np.linspace(0, max_lag, _MAX_LAG_COUNT).round().astype(np.intp))


def compute_time_products(dataset: Dataset, lags: NDArray, scale: FloatArray) -> BatchMeans:
    """Sum the lagged products of the anomalies, divided by ``scale``, over the points."""
    scaling, offsets = Scaling(dataset.column_statistics.mean, scale), lags * dataset.point_count

    def sum_products(block: FloatArray) -> FloatArray:
        values, count = scaling.scale_values(block).ravel(), block.size - offsets[-1]
        return np.array([values[:count].dot(values[offset : offset + count]) for offset in offsets])

    return compute_batch_means(dataset, sum_products, int(lags[-1]))


def compute_space_products(dataset: Dataset) -> tuple[FloatArray, BatchMeans]:
    """Return distances up to half the last axis, and the non-periodic lagged products."""
    from scipy import fft

    size, mean = dataset.shape[-1], dataset.column_statistics.mean.mean()
    lags = np.arange(size // 2 + 1)
    fft_length = fft.next_fast_len(size + len(lags), real=True)

    def sum_power(block: FloatArray) -> FloatArray:
        components = fft.rfft((block - mean).reshape(-1, size), fft_length).view(np.float64)
        return np.einsum("lk,lk->k", components, components)

    power = compute_batch_means(dataset, sum_power)
    products = fft.irfft(power.sums[:, ::2] + power.sums[:, 1::2], fft_length)[:, lags]
    return lags * (dataset.spacing[-1] or 1.0), BatchMeans(products / (size - lags), power.lengths)


def time_correlation(
    data: ArrayLike, *, max_lag: int | None = None, dims: Dims = None, dt: float | None = None
) -> Correlation:
    """Compute each point's autocorrelation about its time mean, averaged over the points.

    Parameters
    ----------
    data : array_like, xarray or pandas object, or a list of them
        Trajectories of shape (time, *space).
    max_lag : int, optional
        The largest lag in samples, below the length of the longest trajectory. By default six
        correlation times, and at most a quarter of that length.
    dims : sequence of str, optional
        Axis names of an unlabeled array.
    dt : float, optional
        The time step, if `data` has no time coordinate.

    Returns
    -------
    Correlation
        At up to 48 evenly spaced lags, in time units if `dt` is known and otherwise in samples.
    """
    dataset = read_dataset(data, dims, dt)
    if max_lag is not None:
        max_lag = require_integer("max_lag", max_lag, 1, max(dataset.lengths) - 1)
    lags = choose_time_lags(statistics := DataStatistics(dataset), max_lag)
    products = compute_time_products(dataset, lags, statistics.scaling.scale)
    return build_correlation(lags * (dataset.dt or 1.0), products)


def space_correlation(
    data: ArrayLike, *, dims: Dims = None, spacing: SpacingLike = None
) -> Correlation:
    """Compute the autocorrelation along the last space axis, about the overall mean.

    Parameters
    ----------
    data : array_like, xarray or pandas object, or a list of them
        Trajectories of one variable, of shape (time, *space), on a uniform grid.
    dims : sequence of str, optional
        Axis names of an unlabeled array.
    spacing : float or sequence of float, optional
        The grid spacing, if `data` has no space coordinates.

    Returns
    -------
    Correlation
        At every distance up to half the axis, in length units if the spacing is known and
        otherwise in points. The axis is not treated as periodic.

    Raises
    ------
    ChaoscastError
        If the grid is non-uniform or the data has several variables.
    """
    dataset = select_grid_lines(read_dataset(data, dims, spacing=spacing), "a correlation in space")
    return build_correlation(*compute_space_products(dataset))
