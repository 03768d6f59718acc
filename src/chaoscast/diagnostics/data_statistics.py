"""Time scales, length scales and grid properties, estimated from a sample of the data."""

import math
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows
from chaoscast.data.scaling import Scaling
from chaoscast.geometry.geography import infer_periodicity
from chaoscast.geometry.grid import MIN_GRID_POINTS

_SAMPLE_VALUES = 2**21


def sample_segments(dataset: Dataset, row_count: int, min_segment_count: int) -> list[Any]:
    """Return evenly spaced segments, as long as possible, of about ``row_count`` rows in all."""
    length, segments = min(row_count // min_segment_count, max(dataset.lengths)), []
    for rows in (rows for rows in dataset.trajectories if 2 * len(rows) >= length):
        size, remainder = divmod(len(rows), count := max(1, len(rows) // length))
        edges = (i * size + min(i, remainder) for i in range(count + 1))
        segments += [rows[start:stop] for start, stop in pairwise(edges)]
    indices = np.linspace(0, len(segments) - 1, row_count // length).round().astype(int)
    return [segments[index] for index in np.unique(indices)]


def compute_mean_square_change(rows: FloatArray, lag: int) -> float:
    """Return the mean squared difference of ``rows`` (time, point) over ``lag`` time steps."""
    change = rows[lag:] - rows[: len(rows) - lag]
    return float(np.einsum("tp,tp", change, change) / change.size)


class DataStatistics:
    """Lazily computed statistics of a few segments of a dataset."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        # Whether the points have neighbors, as far as their mesh, labels and count indicate.
        has_neighbors = dataset.grid.mesh is not None or not dataset.axis_labels.is_table
        self.is_grid = has_neighbors and math.prod(dataset.shape) >= MIN_GRID_POINTS

    @cached_property
    def _segments(self) -> list[FloatArray]:
        """The sampled segments in data units, longest first."""
        row_count = min(12_000, max(800, _SAMPLE_VALUES // self.dataset.point_count))
        row_count = min(row_count, max(16, 8 * _SAMPLE_VALUES // self.dataset.point_count))
        segments = sample_segments(self.dataset, row_count, 4)
        return sorted(map(flatten_rows, segments), key=len, reverse=True)

    @cached_property
    def scaling(self) -> Scaling:
        return Scaling.fit(self.dataset, pooled=False)

    @cached_property
    def _standardized_segments(self) -> list[FloatArray]:
        return [self.scaling.scale_values(segment) for segment in self._segments]

    @cached_property
    def correlation_time(self) -> int:
        """The approximate lag, in samples, at which the autocorrelation falls to 0.5."""
        dataset, segments = self.dataset, self._standardized_segments
        lag, variance = 1, np.mean([rows.var(axis=0).mean() for rows in segments])
        while 4 * lag < len(segments[0]):
            changes = [compute_mean_square_change(x, lag) for x in segments if len(x) > lag]
            if np.mean(changes) >= variance:
                break
            lag = math.ceil(1.3 * lag)
        if 10 * lag > len(segments[0]) and max(dataset.lengths) > 2 * len(segments[0]):
            # The segments are too short for this lag, so repeat with a stride of 8.
            subsampled = dataset.replace_trajectories([rows[::8] for rows in dataset.trajectories])
            return 8 * DataStatistics(subsampled).correlation_time
        return lag

    def _sample_lines(self, axis: int, increments: bool = False) -> FloatArray:
        """Return standardized grid lines along ``axis``, or their increments: (line, point)."""
        segments = (np.diff(x, axis=0) if increments else x for x in self._standardized_segments)
        snapshots = np.concatenate([rows[:: 4 if len(rows) > 100 else 1] for rows in segments])
        snapshots = self.dataset.grid.sort_points(snapshots).reshape(-1, *self.dataset.shape)
        return np.moveaxis(snapshots, axis + 1, -1).reshape(-1, self.dataset.shape[axis])

    @cached_property
    def correlation_lengths(self) -> tuple[float, ...]:
        """For each axis, the distance in points at which the correlation falls to 0.6."""
        lengths = []
        for axis, size in enumerate(self.dataset.shape):
            power = (np.abs(np.fft.rfft(self._sample_lines(axis), 2 * size)) ** 2).mean(axis=0)
            covariance = np.fft.irfft(power)[:size] / np.arange(size, 0, -1)
            envelope = np.minimum.accumulate(covariance[: size // 2 + 1] / (covariance[0] or 1))
            lengths.append(float(np.interp(-0.6, -envelope, np.arange(len(envelope)))))
        return tuple(lengths)

    @cached_property
    def boundaries(self) -> tuple[str, ...]:
        """For each axis, "periodic" or "fixed": by geographic coordinates, or else by the data."""
        grid, coordinates, boundaries = self.dataset.grid, self.dataset.axis_labels.coordinates, []
        if grid.is_unstructured:
            return ("fixed",)
        if grid.mesh:
            coordinates = tuple(x._replace(values=x.values[grid.mesh.order]) for x in coordinates)
        for axis in range(len(self.dataset.shape)):
            is_periodic = infer_periodicity(coordinates, axis)
            if is_periodic is None:
                is_periodic = self._has_continuous_ends(axis) and self._has_coupled_ends(axis)
            boundaries.append("periodic" if is_periodic else "fixed")
        return tuple(boundaries)

    def _has_continuous_ends(self, axis: int) -> bool:
        """Whether the wrap-around difference along ``axis`` is like the interior ones."""
        lines = self._sample_lines(axis)
        shifted = np.roll(lines, -1, axis=1)
        # Constant points, such as walls and land, are zero after standardization.
        is_varying = (lines != 0) & (shifted != 0)
        squares = ((shifted - lines) ** 2 * is_varying).sum(axis=0)
        squares /= np.maximum(is_varying.sum(axis=0), 1)
        return bool(0 < squares[-1] <= 1.5 * squares[:-1].max(initial=0))

    def _has_coupled_ends(self, axis: int) -> bool:
        """Whether the increments of the two end points correlate as those of other neighbors do.

        A cycle or a trend that all points share makes their values similar at any distance.
        """
        lines = self._sample_lines(axis, increments=True)
        lines = lines / np.maximum(np.linalg.norm(lines, axis=0), 1e-300)
        correlations = np.einsum("lp,lp->p", lines, np.roll(lines, -1, axis=1))
        median = np.median(correlations[:-1])
        spread = np.median(np.abs(correlations[:-1] - median))
        return bool(median < 0.2 or correlations[-1] > min(0.6 * median, median - 4 * spread))

    @cached_property
    def has_nonuniform_mean(self) -> bool:
        """Whether the time mean of a single variable varies over the points beyond sampling noise.

        Any short record has a non-uniform time mean. The record must therefore span many
        decorrelation lags, and the more of them the smaller the variance of the mean is.
        """
        moments, is_valid = self.dataset.column_statistics, ~self.dataset.grid.is_masked
        if not is_valid.any():
            return False
        spatial, temporal = moments.mean[is_valid].var(), moments.variance[is_valid].mean()
        # A steady state has no variation in time apart from rounding.
        if not 1e-8 * spatial < temporal < 4 * spatial:
            return False
        # These bounds exceed what Kuramoto-Sivashinsky records of any length reach by chance.
        lag_count = 30 if spatial > 1.5 * temporal else 150 * temporal / spatial
        segment = self._segments[0]
        if (max_lag := min(int(sum(self.dataset.lengths) / lag_count), len(segment) - 1)) < 1:
            return False
        # The decorrelation lag is where the mean square change reaches a quarter of the variance.
        return any(
            np.mean([compute_mean_square_change(x, lag) for x in self._segments if len(x) > lag])
            >= temporal * is_valid.mean() / 4
            for lag in {math.ceil(max_lag / divisor) for divisor in (1, 2, 3)}
        )

    @cached_property
    def conserves_mean(self) -> bool:
        """Whether the spatial mean is constant, apart from rounding or white measurement noise."""
        means = [rows.mean(axis=1) for rows in self._segments if len(rows) > 2]
        point_count = self.dataset.point_count
        if not means or point_count < 2 or self.dataset.grid.variable_count > 1:
            return False
        anomalies = np.concatenate([series - series.mean() for series in means])
        std = math.sqrt(np.mean([rows.var(axis=0).mean() for rows in self._segments]))
        if anomalies.std() <= 1e-6 * std + 1e-7 * np.abs(means[0]).max():
            return std > 0
        # Under measurement noise the anomalies are small and uncorrelated; a drift is neither.
        if self.correlation_time < 3 or anomalies.std() > 0.3 * std / math.sqrt(point_count):
            return False
        limit = 4 / math.sqrt(len(anomalies))
        return limit < 0.4 and bool(anomalies[1:] @ anomalies[:-1] < limit * anomalies @ anomalies)
