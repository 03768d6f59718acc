"""Detection of a constant mask, such as land, and of values that were not observed."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chaoscast.data.dataset import Dataset, iterate_blocks
from chaoscast.data.lazy import LazyTrajectory, map_blocks
from chaoscast.data.time_axis import format_label
from chaoscast.errors import ChaoscastError
from chaoscast.geometry.grid import pack_mask

MAX_ABSOLUTE_VALUE = 1e100  # squares and their sums must not overflow
_CODE_FREE_RANGE = -9.9, 99.0  # no missing-value code lies between these


def is_clean(trajectory: Any) -> bool:
    """Whether the range of an in-memory array rules out NaN and missing-value codes."""
    low, high = _CODE_FREE_RANGE
    return isinstance(trajectory, np.ndarray) and low < trajectory.min() <= trajectory.max() < high


def apply_mask(dataset: Dataset, is_missing: NDArray[np.bool_]) -> Dataset:
    """Return the dataset with a mask, and with zeros at the masked points."""
    if not is_missing.any():
        return dataset
    mask = is_missing.reshape(dataset.grid.snapshot_shape)
    trajectories = tuple(
        map_blocks(x, lambda block, _: np.where(mask, 0, block)) for x in dataset.trajectories
    )
    grid = replace(dataset.grid, mask=pack_mask(is_missing))
    return replace(dataset, trajectories=trajectories, grid=grid)


def mark_missing(
    dataset: Dataset, maskable: NDArray[np.bool_] | bool, tail: int | None = None
) -> Dataset:
    """Mask the ``maskable`` points that are NaN in every row, and set ``has_missing`` for others.

    Infinity is an error. Of lazy trajectories, only the last ``tail`` rows are checked, if given.
    """
    starts = [
        max(0, len(x) - tail) if tail and isinstance(x, LazyTrajectory) else 0
        for x in dataset.trajectories
    ]
    is_missing = np.isnan(np.ravel(dataset.trajectories[0][starts[0]])) & maskable
    tails = [x[start:] for x, start in zip(dataset.trajectories, starts, strict=True)]
    is_valid = dataset.replace_trajectories(tails).map_partitions(partial(_is_valid, is_missing))
    if all(is_valid) and not is_missing.all():
        return apply_mask(dataset, is_missing)
    is_observed = np.zeros(dataset.point_count, bool)
    for index, trajectory in enumerate(dataset.trajectories):
        for start, block in iterate_blocks(trajectory, starts[index]):
            rows = block.reshape(len(block), -1)
            if (is_invalid := np.abs(rows, dtype=np.float64) >= MAX_ABSOLUTE_VALUE).any():
                row, point = divmod(int(is_invalid.argmax()), dataset.point_count)
                raise _build_error(dataset, index, start + row, point)
            is_observed |= ~np.isnan(rows).all(axis=0)
    if maskable is True and not is_observed.any():
        if tail:
            return replace(dataset, has_missing=True)
        raise ChaoscastError(f"{dataset.name} holds only NaN; expected some observed values")
    return replace(apply_mask(dataset, ~is_observed & maskable), has_missing=True)


def infer_mask(dataset: Dataset) -> Dataset:
    """Mask the points that are NaN in every row. Any other NaN or infinity is an error."""
    is_missing = np.isnan(np.ravel(dataset.trajectories[0][0]))
    if is_missing.all():
        raise _build_error(dataset, 0, 0, 0)
    if all(dataset.map_partitions(partial(_is_valid, is_missing))):
        return apply_mask(dataset, is_missing)
    for index, trajectory in enumerate(dataset.trajectories):
        for start, block in iterate_blocks(trajectory):
            rows = block.reshape(len(block), -1)
            if (is_partial := is_missing & ~np.isnan(rows).all(axis=0)).any():
                raise _build_error(dataset, 0, 0, int(is_partial.argmax()))
            is_valid = (np.abs(rows, dtype=np.float64) < MAX_ABSOLUTE_VALUE) | is_missing
            if not is_valid.all():
                row, point = divmod(int(is_valid.argmin()), dataset.point_count)
                raise _build_error(dataset, index, start + row, point)
    raise ChaoscastError(f"{dataset.name} changed while it was being read")


def _is_valid(is_missing: NDArray[np.bool_], dataset: Dataset) -> bool:
    for trajectory in dataset.trajectories:
        for _, rows in iterate_blocks(trajectory):
            if is_missing.any():
                rows = rows.reshape(len(rows), -1)
                if not np.isnan(rows[:, is_missing]).all():
                    return False
                rows = np.where(is_missing, 0, rows)
            if not max(-float(rows.min()), float(rows.max())) < MAX_ABSOLUTE_VALUE:
                return False
    return True


def _build_error(dataset: Dataset, index: int, row: int, point: int) -> ChaoscastError:
    value, origin = np.ravel(dataset.trajectories[index][row])[point], dataset.origins[index]
    trajectory = f"trajectory {origin.trajectory}, " if dataset.origins[-1].trajectory else ""
    time = f" (time {format_label(origin.time_axis.times[row])})" if origin.time_axis else ""
    rule = f"expected magnitudes below {MAX_ABSOLUTE_VALUE:g}"
    if np.isnan(value):
        rule = "a point must be finite in every row, or missing in all; assimilate fills gaps"
    return ChaoscastError(
        f"{dataset.name} holds {'NaN' if np.isnan(value) else value} at {trajectory}row "
        f"{origin.first_row + row}{time}, {dataset.describe_point(point)}; {rule}"
    )
