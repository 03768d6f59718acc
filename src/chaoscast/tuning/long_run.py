"""A few long-run statistics, enough to detect a rollout that dies out or leaves the attractor."""

import numpy as np

from chaoscast.data.dataset import FloatArray, flatten_rows
from chaoscast.diagnostics.batch_means import BatchMeans, compute_streaming_means
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.diagnostics.spectrum import compute_mode_energies

_BAND_COUNT = 8
_TOLERANCE = 0.05  # in units of the standard deviation, or of the variance
_MAX_VALUES = 2**24


class LongRunStatistics:
    """The mean, the variance, the change over a correlation time, and the energy in bands."""

    def __init__(self, statistics: DataStatistics) -> None:
        dataset, self.lag = statistics.dataset, min(statistics.correlation_time, 100)
        self._scaling, self._grid = statistics.scaling, dataset.grid
        max_rows = _MAX_VALUES // dataset.point_count
        row_count = min(max(400, max_rows // len(dataset.lengths)), max(2 * self.lag, max_rows))
        tails = [x[-row_count:] for x in dataset.trajectories if len(x) > self.lag]
        self._band_edges = None
        if statistics.is_grid:
            energy = self._compute_energies(self._scaling.scale_values(flatten_rows(tails[0])))
            shares = np.cumsum(energy.sum(axis=0)) / (energy.sum() or 1)
            edges = np.unique(
                [0, *np.searchsorted(shares, np.arange(1, _BAND_COUNT) / _BAND_COUNT)]
            )
            self._band_edges = edges[edges < len(shares)]
        series = (self.compute_series(flatten_rows(tail)) for tail in tails)
        self._expected = compute_streaming_means(series).estimate_statistic()

    def _compute_energies(self, rows: FloatArray) -> FloatArray:
        return compute_mode_energies(self._grid.sort_points(rows), self._grid.shape)

    def compute_series(self, rows: FloatArray) -> FloatArray:
        """(time, statistic) of consecutive rows."""
        scaled = self._scaling.scale_values(rows)
        values = scaled[self.lag :]
        moments = [values, values**2, (values - scaled[: -self.lag]) ** 2]
        if self._band_edges is None:
            return np.hstack(moments)
        bands = np.add.reduceat(self._compute_energies(values), self._band_edges, axis=1)
        return np.column_stack([*(moment.mean(axis=1) for moment in moments), 2 * bands])

    def compute_mismatch(self, means: BatchMeans) -> float:
        """The largest difference from the data, relative to its tolerance; up to 1 is a match."""
        actual, expected = means.estimate_statistic(), self._expected
        tolerance = _TOLERANCE + 3 * np.hypot(np.nan_to_num(expected.error), actual.error)
        return float((np.abs(actual.value - expected.value) / tolerance).max())
