"""Change-point detection and clustering of dynamical regimes.

Each window of a few correlation times is reduced to a feature vector. A regime is a set of long
segments whose features are well separated from the others, relative to the scatter between windows.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows
from chaoscast.data.reading import Dims, read_dataset
from chaoscast.data.scaling import Scaling
from chaoscast.diagnostics.data_statistics import DataStatistics, compute_mean_square_change
from chaoscast.diagnostics.spectrum import Spectrum, compute_mode_energies, compute_spectrum

_WINDOW_CORRELATION_TIMES, _BAND_COUNT, _NEIGHBOR_COUNT = 8, 6, 16
_MIN_WINDOWS, _MAX_WINDOWS, _MAX_REFERENCE_WINDOWS = 8, 400, 4000
_MIN_SEPARATION = 3.0  # between regimes, in units of the scatter
# Segments of at least _LONG_SEGMENT_WINDOWS also differ if their scatters have this ratio.
_LONG_SEGMENT_WINDOWS, _SCATTER_RATIO = 24, 3.5
_CHANGE_FLOOR = 0.03  # a change below this fraction of the standard deviation is negligible


class Segment(NamedTuple):
    """A range of rows that lie in one regime.

    Attributes
    ----------
    trajectory : int
        The index of the trajectory.
    start, stop : int
        The first row, and one past the last.
    regime : int
        The index into `Regimes.kinds`.
    """

    trajectory: int
    start: int
    stop: int
    regime: int


@dataclass(frozen=True, eq=False)
class Regimes:
    """A partition of trajectories into dynamical regimes, from `find_regimes`.

    Attributes
    ----------
    segments : list of Segment
        Consecutive segments that cover all of the data.
    kinds : list of str
        "varying", "travelling wave" or "steady" for each regime. Varying regimes come first;
        otherwise the order is by decreasing duration.
    window : int
        The resolution of a change point, in rows.
    """

    segments: list[Segment]
    kinds: list[str]
    window: int
    _dataset: Dataset

    @property
    def count(self) -> int:
        """The number of regimes."""
        return len(self.kinds)

    @property
    def changes(self) -> list[Segment]:
        """The segments that begin at a change point."""
        return [segment for segment in self.segments if segment.start]

    @property
    def shares(self) -> FloatArray:
        """The fraction of all rows in each regime, of shape (count,)."""
        _, starts, stops, labels = np.array(self.segments).T
        return np.bincount(labels, stops - starts) / (stops - starts).sum()

    def data(self, regime: int, trajectories: range | None = None) -> list[NDArray[Any]]:
        """Select the data of one regime, without one window on each side of a change point.

        Parameters
        ----------
        regime : int
            The index into `kinds`.
        trajectories : range, optional
            The indices of the trajectories to select from; by default all.

        Returns
        -------
        list of ndarray of shape (time, *space)
            The segments, which every statistic accepts as data.
        """
        segments, margin = [], self.window
        for index, start, stop, label in self.segments:
            if label == regime and (trajectories is None or index in trajectories):
                rows = self._dataset.trajectories[index]
                segments.append(rows[start and start + margin : stop - margin * (stop < len(rows))])
        return segments

    def spectrum(self, regime: int) -> Spectrum:
        """Compute the power spectrum within one regime.

        Parameters
        ----------
        regime : int
            The index into `kinds`.

        Returns
        -------
        Spectrum
            The `power_spectrum` of ``data(regime)``.
        """
        return compute_spectrum([self._dataset.replace_trajectories(self.data(regime))])

    def __repr__(self) -> str:
        if self.count == 1:
            return f"One regime ({self.kinds[0]})."
        lines = [f"{self.count} regimes:"]
        for regime, (kind, share) in enumerate(zip(self.kinds, self.shares, strict=True)):
            spans = [f"{i} (rows {a}-{b})" for i, a, b, label in self.segments if label == regime]
            listing = ", ".join(spans[:12]) + f" and {len(spans) - 12} more" * (len(spans) > 12)
            lines.append(f"  {regime}: {kind}, {share:.0%}, in trajectories {listing}")
        return "\n".join(lines)


def find_regimes(data: ArrayLike, *, dims: Dims = None) -> Regimes:
    """Find where trajectories change regime, become steady or differ from each other.

    A regime must last about 64 correlation times to be distinguished from a transient.

    Parameters
    ----------
    data : array_like, xarray or pandas object, or a list of them
        Trajectories of shape (time, *space).
    dims : sequence of str, optional
        Axis names of an unlabeled array.

    Returns
    -------
    Regimes
        The segments of each regime, and access to their data.
    """
    dataset = read_dataset(data, dims)
    return detect_regimes(dataset, DataStatistics(dataset))


def detect_regimes(dataset: Dataset, reference: DataStatistics) -> Regimes:
    """Detect the regimes of ``dataset``, with the time and amplitude scales of ``reference``."""
    extractor = _FeatureExtractor(reference, max(dataset.lengths))
    window, spans, features = extractor.window, [], []
    for index, rows in enumerate(dataset.trajectories):
        windows = extractor.extract_features(rows)
        for a, b in pairwise(_find_change_points(windows)):
            spans.append((index, a * window, b * window if b < len(windows) else len(rows)))
            features.append(windows[a:b])
    labels = _cluster_segments(features, [stop - start >= window for _, start, stop in spans])
    indices = (np.flatnonzero(labels == label) for label in range(labels.max() + 1))
    clusters = [np.vstack([features[i] for i in members]) for members in indices]
    kinds = [_classify_regime(cluster, reference.is_grid) for cluster in clusters]
    order = sorted(range(len(clusters)), key=lambda i: (kinds[i] != "varying", -len(clusters[i])))
    segments: list[Segment] = []
    for (index, start, stop), regime in zip(spans, map(order.index, labels), strict=True):
        if start and segments[-1].regime == regime:
            start = segments.pop().start
        segments.append(Segment(index, start, stop, regime))
    return Regimes(segments, [kinds[label] for label in order], window, dataset)


class _FeatureExtractor:
    """Maps a trajectory to features (window, feature).

    The features are the log change of the values, the log change of the translation-invariant mode
    amplitudes, the levels (means, and amplitudes per band or column), and last the log variability
    of the levels over neighboring windows.
    """

    def __init__(self, statistics: DataStatistics, max_length: int) -> None:
        dataset = statistics.dataset
        self._is_grid, self._shape = statistics.is_grid, dataset.shape
        self._lag = max(1, min(statistics.correlation_time, max_length // 8))
        self.window = max(_WINDOW_CORRELATION_TIMES * self._lag, 50, -(-max_length // _MAX_WINDOWS))
        self._scaling = Scaling.fit(dataset, pooled=self._is_grid)
        if self._is_grid:
            stride = max(1, sum(dataset.lengths) // min(2000, 1 + 2**23 // dataset.point_count))
            sample = np.concatenate([flatten_rows(rows[::stride]) for rows in dataset.trajectories])
            energy = compute_mode_energies(self._scaling.scale_values(sample), self._shape)[
                :, 1:
            ].sum(0)
            fractions = np.cumsum(energy) / (energy.sum() or 1)
            edges = np.searchsorted(fractions, np.arange(1, _BAND_COUNT) / _BAND_COUNT)
            self._band_edges = np.unique([0, *edges[edges < len(energy)]])

    def _describe_window(self, rows: NDArray[Any], lag: int) -> list[Any]:
        values = self._scaling.scale_values(flatten_rows(rows))
        change = compute_mean_square_change(values, lag)
        if not self._is_grid:
            return [change, change, *values.mean(axis=0), *values.std(axis=0)]
        energies = 2 * compute_mode_energies(values, self._shape)[:, 1:]
        shape_change = compute_mean_square_change(np.sqrt(energies), lag) * energies.shape[1]
        band_energies = np.add.reduceat(energies.mean(axis=0), self._band_edges)
        return [change, shape_change, values.mean(), *np.sqrt(band_energies)]

    def extract_features(self, rows: NDArray[Any]) -> FloatArray:
        stride = max(1, self._lag // 4)  # four samples per correlation time are sufficient
        lag = min(self._lag, len(rows) - 1) // stride
        bounds = pairwise([0, *range(self.window, len(rows) - self.window + 1, self.window), None])
        features = np.array([self._describe_window(rows[a:b:stride], lag) for a, b in bounds])
        features[:, :2] = np.log(features[:, :2] + _CHANGE_FLOOR**2) / 2
        # A regular state can have the same means as chaos, but they do not vary between windows.
        padded = np.pad(features[:, 2:], [(_NEIGHBOR_COUNT, _NEIGHBOR_COUNT), (0, 0)], "reflect")
        spans = np.lib.stride_tricks.sliding_window_view(padded, _NEIGHBOR_COUNT + 1, axis=0)
        stds = np.sqrt(spans.var(axis=2).sum(axis=1))
        # The minimum over the preceding and the following span keeps a change point sharp.
        variability = np.minimum(stds[: len(features)], stds[_NEIGHBOR_COUNT:])
        # Overlapping spans understate the scatter; the divisor makes a fourfold change significant.
        return np.column_stack([features, np.log(np.hypot(variability, _CHANGE_FLOOR)) / 9])


def _compute_separation(first: FloatArray, second: FloatArray) -> float:
    """Return the largest difference of two segments' median features, relative to their scatter."""
    difference = np.abs(np.median(first, axis=0) - np.median(second, axis=0))
    scatters = [np.ptp(np.quantile(x, [0.16, 0.84], axis=0), axis=0) / 2 for x in (first, second)]
    # A short segment understates its scatter, so the larger one applies to both.
    separation = float((difference / np.hypot(np.maximum(*scatters), 0.05)).max())
    if min(len(first), len(second)) < _LONG_SEGMENT_WINDOWS:
        return separation
    # The scatter of chaos can cover a regular state, which then differs only by its own scatter.
    low, high = sorted(math.hypot(*scatter[2:-1], _CHANGE_FLOOR) for scatter in scatters)
    return max(separation, _MIN_SEPARATION * math.log(high / low, _SCATTER_RATIO))


def _find_change_points(features: FloatArray) -> list[int]:
    """Return segment bounds in windows: oversegment, then merge poorly separated neighbors."""
    if (count := len(features)) < 2 * _MIN_WINDOWS:
        return [0, count]
    scaled = features / np.hypot(np.diff(features, axis=0).std(axis=0) / math.sqrt(2), 0.05)
    sums = np.cumulative_sum(scaled, axis=0, include_initial=True)
    # Penalized least-squares piecewise-constant partition, by dynamic programming.
    best_gains, previous = np.append(0, np.full(count, -np.inf)), np.zeros(count + 1, np.intp)
    for stop in range(_MIN_WINDOWS, count + 1):
        starts = np.arange(stop - _MIN_WINDOWS + 1)
        gains = best_gains[starts] + ((sums[stop] - sums[starts]) ** 2).sum(1) / (stop - starts)
        previous[stop], best_gains[stop] = gains.argmax(), gains.max() - 4 * features.shape[1]
    bounds = [count]
    while bounds[0]:
        bounds.insert(0, int(previous[bounds[0]]))
    while len(bounds) > 2:
        separations = [_compute_separation(*p) for p in pairwise(np.split(features, bounds[1:-1]))]
        # A short interior segment is an intermittent episode of chaos, so it is always merged.
        for index in np.flatnonzero(np.diff(bounds)[1:-1] < _LONG_SEGMENT_WINDOWS):
            nearest = index + (separations[index + 1] < separations[index])
            separations[nearest] = min(separations[nearest], 0.99 * _MIN_SEPARATION)
        if min(separations) >= _MIN_SEPARATION:
            break
        del bounds[1 + int(np.argmin(separations))]
    return bounds


def _cluster_segments(segments: list[FloatArray], has_full_window: list[bool]) -> NDArray[np.intp]:
    """Assign a cluster label to each segment's features, greedily from the longest segment."""
    labels = np.zeros(len(segments), np.intp)
    references: list[FloatArray] = []  # a sample of each cluster's windows
    for index, features in sorted(enumerate(segments), key=lambda item: -len(item[1])):
        # One full window identifies a steady state; other regimes need _MIN_WINDOWS.
        is_steady = has_full_window[index] and _classify_regime(features, False) == "steady"
        is_identifiable = is_steady or len(features) >= _MIN_WINDOWS
        has_choice = is_identifiable or len(references) != 1
        separations = [_compute_separation(features, r) if has_choice else 0 for r in references]
        if not separations or (min(separations) >= _MIN_SEPARATION and is_identifiable):
            labels[index] = len(references)
            references.append(features)
        else:
            labels[index] = label = int(np.argmin(separations))
            if len(references[label]) < _MAX_REFERENCE_WINDOWS:
                references[label] = np.vstack([references[label], features])
    return labels


def _classify_regime(features: FloatArray, is_grid: bool) -> str:
    is_steady, is_rigid = np.median(features[:, :2], axis=0) < math.log(1.5 * _CHANGE_FLOOR)
    return "steady" if is_steady else "travelling wave" if is_grid and is_rigid else "varying"
