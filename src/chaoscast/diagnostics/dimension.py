"""The correlation dimension of Grassberger and Procaccia."""

import math
import warnings
from collections.abc import Sequence, Sized
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows
from chaoscast.data.reading import Dims, read_dataset
from chaoscast.diagnostics.batch_means import BATCH_COUNT, compute_t_quantile
from chaoscast.diagnostics.correlation_sum import choose_radii, count_pairs, estimate_variance
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.errors import ChaoscastError, ChaoscastWarning, require_integer, require_number
from chaoscast.runtime import memory

_MAX_POINTS, _MAX_RADII, _MAX_DELAYS, _MAX_LAG = 10**7, 1000, 10_000, 10**9
_MIN_PAIRS = 200  # with fewer pairs, sampling noise dominates the slope
_MAX_CORRELATION_SUM = 0.05  # above it, the finite size of the attractor bends the curve
# Criteria for a scaling range, in order of preference: the tolerance on the relative deviation of
# the local slopes from the fit, and the minimum ratio of the largest to the smallest radius.
_SLOPE_TOLERANCES = (0.03, 0.06, 0.12, 0.03, 0.06, 0.03, 0.06, 0.12, 0.06)
_MIN_RADIUS_RATIOS = (100, 100, 500, 4, 4, 2, 2, 2, 1.5)


@dataclass(frozen=True, eq=False)
class Dimension:
    """A correlation dimension with its curve, from `correlation_dimension`.

    Attributes
    ----------
    value : float
        The slope of log `correlation_sum` against log `radii` over `fitted_range`; NaN if the
        data has no scaling range.
    interval : tuple of float
        The 95% interval, covering sampling error and the drift of the slope within the range.
    sampling_error : float
        The half-width of the interval from sampling alone.
    fitted_range : tuple of float
        The smallest and largest radius of the fit, in data units.
    radii, correlation_sum, local_slopes, counts : ndarray of shape (radius,)
        Each radius, the fraction of pairs closer than it, the slope across its four neighbors,
        and the number of pairs closer than it.
    points : int
        The number of points used.
    theiler : int
        The Theiler window, in samples.
    problem : str or None
        Why `value` is NaN or unreliable.
    """

    value: float
    interval: tuple[float, float]
    sampling_error: float
    fitted_range: tuple[float, float]
    radii: FloatArray
    correlation_sum: FloatArray
    local_slopes: FloatArray
    counts: NDArray[np.int64]
    points: int
    theiler: int
    problem: str | None

    def __repr__(self) -> str:
        if math.isnan(self.value):
            return f"No correlation dimension: {self.problem}."
        return (
            f"Correlation dimension {self.value:.3f} ({self.interval[0]:.3f} to "
            f"{self.interval[1]:.3f}) over radii {self.fitted_range[0]:.3g} to "
            f"{self.fitted_range[1]:.3g}, from {self.points} points with a Theiler window of "
            f"{self.theiler}." + (f" Caution: {self.problem}." if self.problem else "")
        )


def correlation_dimension(
    points: ArrayLike,
    *,
    dims: Dims = None,
    embedding: int | None = None,
    delay: int | None = None,
    theiler: int | None = None,
    radii: Sequence[float] | FloatArray | None = None,
    fit_range: tuple[float, float] | None = None,
    max_points: int = 50_000,
) -> Dimension:
    """Estimate the correlation dimension of a set of snapshots, by Euclidean distance.

    Parameters
    ----------
    points : array_like, xarray or pandas object, or a list of them
        Trajectories of shape (time, *space). Each snapshot is one point.
    dims : sequence of str, optional
        Axis names of an unlabeled array.
    embedding : int, optional
        The number of delayed samples in each point, up to 10,000. A scalar series needs it.
    delay : int, optional
        The embedding delay in samples, up to 10**9; by default 0.8 correlation times.
    theiler : int, optional
        Pairs from one trajectory within this many samples, up to 10**9, are excluded. By default
        three correlation times plus the span of the embedding.
    radii : sequence of float, optional
        Up to 1000 increasing radii in data units; by default eight per octave.
    fit_range : tuple of float, optional
        The smallest and largest radius of the fit; by default the widest range of constant slope.
    max_points : int, default 50_000
        Longer data is subsampled evenly to this many points, up to 10**7. Time is quadratic in it.

    Returns
    -------
    Dimension
        The dimension, its 95% interval and the correlation sum.

    Warns
    -----
    ChaoscastWarning
        If there is no scaling range or the value is unreliable.

    Examples
    --------
    >>> series = cc.Lorenz63().simulate(10_000, 0.05).values[:, 0]
    >>> dimension = cc.correlation_dimension(series, embedding=5)
    """
    if delay is not None and embedding is None:
        raise ChaoscastError(f"delay={delay!r} needs an embedding, but embedding is None")
    if fit_range is not None and len(_require_radii("fit_range", fit_range)) != 2:
        raise ChaoscastError(f"fit_range must be (minimum, maximum radius), not {fit_range!r}")
    radii = None if radii is None else _require_radii("radii", radii)
    max_points = require_integer("max_points", max_points, 2, _MAX_POINTS)
    dataset = read_dataset(points, dims, name="the points")
    dimension = estimate_dimension(dataset, max_points, embedding, delay, theiler, radii, fit_range)
    if dimension.problem:
        warnings.warn(dimension.problem, ChaoscastWarning, stacklevel=2)
    return dimension


def _require_radii(name: str, values: ArrayLike) -> FloatArray:
    if isinstance(values, Sized) and len(values) > _MAX_RADII:
        raise ChaoscastError(f"{name} has {len(values)} values; expected at most {_MAX_RADII}")
    radii = np.array([require_number(name, radius, greater_than=0) for radius in np.ravel(values)])
    if not len(radii) or (np.diff(radii) <= 0).any():
        raise ChaoscastError(f"{name} must be non-empty and strictly increasing, not {radii}")
    return radii


def estimate_dimension(
    dataset: Dataset,
    max_points: int,
    embedding: int | None,
    delay: int | None,
    theiler: int | None = None,
    radii: FloatArray | None = None,
    fit_range: tuple[float, float] | None = None,
) -> Dimension:
    """Compute ``correlation_dimension`` of a dataset without issuing a warning."""
    correlation_time, warning = DataStatistics(dataset).correlation_time, None
    delay = max(1, round(0.8 * correlation_time)) if delay is None else delay
    delay = require_integer("delay", delay, 1, _MAX_LAG)
    lag_count = require_integer("embedding", 1 if embedding is None else embedding, 1, _MAX_DELAYS)
    lags = range(0, lag_count * delay, delay)
    if theiler is None and 20 * correlation_time > sum(dataset.lengths):
        theiler = 0
        warning = "the record spans few correlation times, so this is the dimension of its path"
    elif theiler is None:
        theiler = (3 * correlation_time if correlation_time > 1 else 0) + lags[-1]
    else:
        theiler = require_integer("theiler", theiler, 0, _MAX_LAG)
    if dataset.point_count == 1 and embedding is None:
        warning = "a single series has a dimension of at most 1, unless an embedding is given"
    points, times = _embed_points(dataset, lags, theiler, max_points)
    pair_count = int((len(times) - np.searchsorted(times, times + theiler, side="right")).sum())
    has_default_radii, radii = radii is None, choose_radii(points) if radii is None else radii
    batch_counts = count_pairs(points, times, theiler, radii)
    counts = batch_counts.sum(axis=(0, 1))
    if has_default_radii:
        # Drop the radii that contain no pair, or only exact duplicates.
        first = max(0, int(np.argmax(counts > counts[0])) - 1)
        radii, counts, batch_counts = radii[first:], counts[first:], batch_counts[..., first:]
    slopes, problem = _compute_local_slopes(radii, counts), None
    if fit_range is None:
        indices, problem = _find_scaling_range(radii, counts, slopes, pair_count)
    else:
        indices = np.flatnonzero((radii >= fit_range[0]) & (radii <= fit_range[1]))
        if len(indices) < 2 or not counts[indices[0]]:
            problem = "fit_range holds fewer than two radii, or begins below the closest pair"
    value = error = half_width = low = high = math.nan
    if problem is None:
        value, error, half_width = _fit_slope(radii, batch_counts, indices)
        low, high = radii[indices[[0, -1]]].tolist()
    if value > 2 * math.log10(len(points)):  # the bound of Eckmann and Ruelle
        warning = f"{len(points)} points are too few to trust a dimension as high as {value:.1f}"
    fit = value, (value - half_width, value + half_width), error, (low, high)
    curves = radii, counts / max(pair_count, 1), slopes, counts
    return Dimension(*fit, *curves, len(points), theiler, problem or warning)


def _embed_points(
    dataset: Dataset, lags: range, theiler: int, max_points: int
) -> tuple[FloatArray, NDArray]:
    """Return the delay vectors, and times that separate trajectories by more than ``theiler``."""
    trajectories = [rows for rows in dataset.trajectories if len(rows) > lags[-1]]
    if (vector_count := sum(len(rows) - lags[-1] for rows in trajectories)) < 2:
        raise ChaoscastError(
            f"the data is too short: it gives {vector_count} points with (embedding - 1) × delay = "
            f"{lags[-1]}; expected at least 2"
        )
    stride = math.ceil(vector_count / max_points)
    byte_count = 20 * vector_count / stride * dataset.point_count * len(lags)
    memory.require_memory(byte_count, "the point cloud", "lower max_points")
    blocks, times, offset = [], [], 0
    for index, rows in enumerate(trajectories):
        # The stride continues across trajectories; otherwise each short one would add a point.
        start, stop = -offset % stride, len(rows) - lags[-1]
        lagged = [flatten_rows(rows[lag + start : lag + stop : stride]) for lag in lags]
        blocks.append(lagged[0] if len(lags) == 1 else np.hstack(lagged))
        times.append(offset + index * theiler + np.arange(start, stop, stride))
        offset += stop
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks), np.concatenate(times)


def _compute_slope_weights(radii: FloatArray, indices: NDArray) -> FloatArray:
    """Return the weights on the log counts that give the least-squares slope over ``indices``."""
    x, weights = np.log(radii[indices]), np.zeros(len(radii))
    weights[indices] = (x - x.mean()) / (len(x) * x.var())
    return weights


def _compute_local_slopes(radii: FloatArray, counts: NDArray) -> FloatArray:
    """Return the log-log slope across two radii on each side; NaN where there are no pairs."""
    lower, upper = np.clip(np.arange(len(radii)) + np.array([[-2], [2]]), 0, len(radii) - 1)
    with np.errstate(all="ignore"):
        slopes = np.log(counts[upper] / counts[lower]) / np.log(radii[upper] / radii[lower])
    return np.where(np.isfinite(slopes), slopes, np.nan)


def _find_scaling_range(
    radii: FloatArray, counts: NDArray, slopes: FloatArray, pair_count: int
) -> tuple[NDArray, str | None]:
    """Return the widest range of constant slope by the first criterion met, or a problem."""
    max_count = _MAX_CORRELATION_SUM * pair_count
    usable = np.flatnonzero((counts >= _MIN_PAIRS) & (counts <= max_count))
    if len(usable) < 4:
        if counts[0] > max(_MIN_PAIRS, max_count):
            return usable, "there is no scaling range: many of the points coincide"
        return usable, "there are too few points for a scaling range"
    # The sampling error of a slope over half an octave, from the pairs that it adds.
    slope_errors = 1.5 * slopes / np.sqrt(np.maximum(counts, 1))
    candidates, log_counts = [], np.log(np.maximum(counts, 1))
    for indices in (usable[i:j] for i in range(len(usable)) for j in range(i + 4, len(usable) + 1)):
        if (slope := _compute_slope_weights(radii, indices) @ log_counts) > 0.05:
            deviation = (np.abs(slopes[indices] - slope) - slope_errors[indices]).max() / slope
            candidates.append((radii[indices[-1]] / radii[indices[0]], deviation, indices))
    for tolerance, min_ratio in zip(_SLOPE_TOLERANCES, _MIN_RADIUS_RATIOS, strict=True):
        if accepted := [c for c in candidates if c[0] >= min_ratio - 1e-9 and c[1] <= tolerance]:
            return max(accepted, key=lambda c: (round(c[0], 6), -c[1]))[2], None
    return usable, (
        f"there is no scaling range: the local slope runs from {np.nanmin(slopes[usable]):.1f} to "
        f"{np.nanmax(slopes[usable]):.1f}, and more points may be needed"
    )


def _fit_slope(radii: FloatArray, batch_counts: NDArray, indices: NDArray) -> tuple[float, ...]:
    """Return the slope and its 95% half-width, without and with the drift within the range."""
    weights, drift_square = _compute_slope_weights(radii, indices), 0.0
    log_counts, middle = np.log(np.maximum(batch_counts.sum(axis=(0, 1)), 1)), len(indices) // 2
    if len(indices) > 2:
        contrast = _compute_slope_weights(radii, indices[middle:])
        contrast -= _compute_slope_weights(radii, indices[: middle + 1])
        # Drift is the part of the slope difference between the halves that exceeds sampling error.
        drift_square = contrast.dot(log_counts) ** 2 - 2 * estimate_variance(batch_counts, contrast)
    error = compute_t_quantile(BATCH_COUNT - 1) * estimate_variance(batch_counts, weights) ** 0.5
    return float(weights @ log_counts), error, math.sqrt(error**2 + max(0, drift_square))
