"""A sample of consecutive snapshots, on which a tendency is fitted and validated."""

import math
from typing import NamedTuple, Self

import numpy as np

from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows
from chaoscast.data.forced_trajectory import get_forcing_values
from chaoscast.data.scaling import Scaling

_MIN_POWER = 1e-21  # of the total, in a mode that is worth integrating
_FLOOR_FACTOR = 3.0  # over the noise floor, likewise


class SnapshotPairs(NamedTuple):
    """Scaled rows (pair, point), in an order in which any first few span the record."""

    inputs: FloatArray
    targets: FloatArray
    forcing: FloatArray

    @classmethod
    def sample(cls, dataset: Dataset, scaling: Scaling, count: int) -> Self:
        ends = np.cumsum([max(0, length - 1) for length in dataset.lengths])
        # Multiples of the golden ratio are evenly spread at every count.
        fractions = (0.5 + np.arange(2 * count) * (math.sqrt(5) - 1) / 2) % 1
        positions = list(dict.fromkeys((fractions * ends[-1]).astype(int).tolist()))[:count]
        indices, rows = np.searchsorted(ends, positions, "right"), np.array(positions)
        rows -= np.append(0, ends)[indices]
        segments = [
            dataset.trajectories[i][row : row + 2]
            for i, row in zip(indices, rows.tolist(), strict=True)
        ]
        values = scaling.scale_values(np.array(list(map(flatten_rows, segments))))
        return cls(
            values[:, 0], values[:, 1], np.array([get_forcing_values(x)[0] for x in segments])
        )

    def select_pairs(self, index: slice) -> SnapshotPairs:
        return SnapshotPairs(*(array[index] for array in self))


def estimate_bandwidth(snapshots: FloatArray, axis: int) -> float:
    """The frequency, in cycles per point, above which (row, variable, *grid) holds only noise."""
    size = snapshots.shape[axis + 2]
    power = np.abs(np.fft.rfft(np.moveaxis(snapshots, axis + 2, -1))) ** 2
    power = power.reshape(*power.shape[:2], -1, power.shape[-1]).mean(axis=(0, 2))
    highest = 1
    for spectrum in power[:, : (size + 1) // 2]:
        tail = spectrum[-max(4, len(spectrum) // 4) :]
        low, high = sorted(half.mean() for half in np.array_split(tail, 2))
        floor = _FLOOR_FACTOR * high if high < 1.5 * low and 30 * high < spectrum[1:].max() else 0
        is_resolved = spectrum > max(floor, _MIN_POWER * spectrum.sum())
        last = int(np.flatnonzero(is_resolved).max(initial=1))
        # Under strong noise, the modes that carry energy to the dissipation are hidden too.
        is_gradual = last + 1 < len(spectrum) and spectrum[last] < 30 * floor
        highest = max(
            highest,
            math.ceil(1.4 * last) if is_gradual and floor > 1e-10 * spectrum.sum() else last,
        )
    return min(0.5, highest / size)
