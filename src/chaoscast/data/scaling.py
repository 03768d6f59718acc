"""The affine map between a user's units and a model's."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from chaoscast.data.dataset import Dataset, FloatArray


@dataclass(frozen=True, eq=False)
class Scaling:
    """scaled = (value - shift) / scale, with an entry for each point or for each variable."""

    shift: FloatArray
    scale: FloatArray

    @classmethod
    def create_identity(cls) -> Self:
        return cls(np.zeros(1), np.ones(1))

    @classmethod
    def fit(cls, dataset: Dataset, pooled: bool) -> Self:
        """Standardize each point, or with ``pooled`` all points of each variable together."""
        if pooled:
            shift, scale = dataset.compute_pooled_moments()
        else:
            shift, variance = dataset.column_statistics[:2]
            scale = np.sqrt(variance)
            scale = scale if dataset.axis_labels.is_table else _fill_nodal_points(scale, dataset)
        if dataset.grid.mask:
            # Masked points must stay zero.
            shift, scale = cls(shift, scale).broadcast_to_points(dataset.point_count)
            shift, scale = np.where(dataset.grid.is_masked, 0, [shift, scale])
        # Dividing by the standard deviation of a constant would magnify its rounding errors.
        is_constant = scale <= 1e-12 * np.abs(shift)
        return cls(shift, np.where(is_constant, np.where(shift == 0, 1, np.abs(shift)), scale))

    def scale_values(self, values: FloatArray) -> FloatArray:
        if len(self.shift) in (1, values.shape[-1]):
            return (values - self.shift) / self.scale
        return Scaling(*self.broadcast_to_points(values.shape[-1])).scale_values(values)

    def broadcast_to_points(self, point_count: int) -> tuple[FloatArray, FloatArray]:
        """Return the shift and the scale with an entry for every point."""
        shift, scale = (np.repeat(x, point_count // len(x)) for x in (self.shift, self.scale))
        return shift, scale

    def compute_range(self, dataset: Dataset) -> tuple[float, float]:
        """Return the minimum and the maximum scaled value."""
        statistics = dataset.column_statistics
        return float(self.scale_values(statistics.low).min()), float(
            self.scale_values(statistics.high).max()
        )


def _fill_nodal_points(std: FloatArray, dataset: Dataset) -> FloatArray:
    """Use the neighbors' standard deviation where a symmetric solution stays at zero."""
    std = std.reshape(dataset.grid.variable_count, *dataset.shape)
    for axis, spacing in enumerate(dataset.spacing, 1):
        neighbor_std = np.minimum(np.roll(std, 1, axis), np.roll(std, -1, axis))
        # Without a spacing the columns may be unrelated, so only rounding error counts as zero.
        std = np.where(std < (1e-2 if spacing else 1e-7) * neighbor_std, neighbor_std, std)
    return std.ravel()
