"""Detection of periodic axes whose last point repeats the first."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from chaoscast.data.dataset import FloatArray
from chaoscast.data.labels import read_axis_labels
from chaoscast.data.metadata import ArrayMetadata
from chaoscast.data.sources import Source

_MIN_LINE_POINTS = 9


def drop_repeated_endpoints(trajectories: list[Any], metadata: ArrayMetadata) -> Source:
    """Drop the last point of each space axis along which it equals the first."""
    first, axes = trajectories[0], range(-len(metadata.space_dims), 0)
    if not _may_repeat(np.asarray(first[:1], np.float64), axes):
        return trajectories, metadata
    if metadata.labels is not None and read_axis_labels(metadata).is_table:
        return trajectories, metadata
    row_count = max(2, min(32, 2**20 // math.prod(first.shape[1:])))
    sample = np.asarray(first[:: math.ceil(len(first) / row_count)], np.float64)
    dims = tuple(metadata.space_dims[i] for i in axes if _is_closed(np.moveaxis(sample, i, -1)))
    if not dims:
        return trajectories, metadata
    index = (slice(None), ..., *(slice(-1 if x in dims else None) for x in metadata.space_dims))
    return [trajectory[index] for trajectory in trajectories], replace(metadata, closed_dims=dims)


def _may_repeat(row: FloatArray, axes: range) -> bool:
    """Test one row first, since a list may hold thousands of trajectories."""
    if not math.isfinite(magnitude := np.abs(row).max()):
        return True
    differences = (np.abs(row.take(0, axis) - row.take(-1, axis)).max() for axis in axes)
    return not all(difference > 0.01 * magnitude > 0 for difference in differences)


def _is_closed(lines: FloatArray) -> bool:
    if lines.shape[-1] < _MIN_LINE_POINTS:
        return False
    with np.errstate(all="ignore"):
        end_difference, inner_difference, step = (
            np.nan_to_num(np.abs(lines[..., a] - lines[..., b])).max()
            for a, b in ((0, -1), (1, -2), (0, 1))
        )
        # The end points of fixed boundaries and of a symmetric solution are equal too.
        variation = np.nan_to_num(lines[..., 0] - (lines[0, ..., 0] if len(lines) > 1 else 0))
    scale = min(step, inner_difference, np.abs(variation).max())
    return bool(end_difference <= 1e-5 * scale and inner_difference > 0 and variation.any())
