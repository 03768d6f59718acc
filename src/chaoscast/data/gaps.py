"""Gaps in time as rows of NaN, and rows of NaN as gaps."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np

from chaoscast.data.dataset import Dataset, FloatArray, Origin, flatten_rows, iterate_blocks
from chaoscast.data.time_axis import STEP_TOLERANCE, TimeAxis

MAX_BRIDGED_ROWS = 50


def _bridge_axis(axis: TimeAxis, max_rows: int) -> tuple[TimeAxis, Any]:
    """The axis with the times that short gaps lack, and the new index of each original row."""
    step, times, counts = axis.infer_step(), [], np.ones(len(axis.times), np.intp)
    segments, steps = axis.find_segments(), np.diff(axis.compute_positions())
    for rows in segments[:-1]:
        assert step
        ratio = steps[rows.stop - 1] / step
        times.append(axis.times[rows])
        if ratio < max_rows + 1.5 and abs(ratio - round(ratio)) <= 2 * STEP_TOLERANCE:
            counts[rows.stop] = round(ratio)
            times.append(axis.select_rows(rows).extrapolate_times(np.arange(1, round(ratio)), step))
    merged = np.concatenate([*times, axis.times[segments[-1]]])
    return replace(axis, times=merged, weekdays_only=axis.skips_weekends), np.cumsum(counts) - 1


def bridge_gaps(dataset: Dataset, max_rows: int = MAX_BRIDGED_ROWS) -> Dataset:
    """Fill each gap of up to ``max_rows`` whole steps with NaN, so that it no longer splits."""
    if len(dataset.origins) == dataset.origins[-1].trajectory + 1:
        return dataset
    pairs = zip(dataset.origins, dataset.trajectories, strict=True)
    groups = groupby(pairs, lambda pair: pair[0].trajectory)
    segments, all_metadata = list[tuple[Any, Origin]](), []
    for metadata in dataset.metadata:
        axis, is_bridged = metadata.time_axis, False
        if axis:
            axis, indices = _bridge_axis(axis, max_rows)
            is_bridged = len(axis.times) > len(indices)
        if axis and is_bridged:
            sizes = metadata.sizes | {metadata.time_dim: len(axis.times)}
            metadata = replace(metadata, sizes=sizes, time_axis=axis, has_changed_rows=True)
        all_metadata.append(metadata)
        for _, (index, group) in zip(range(metadata.trajectory_count), groups, strict=False):
            if not (is_bridged and axis):
                segments += [(rows, origin) for origin, rows in group]
                continue
            observed = np.concatenate([np.asarray(rows) for _, rows in group])
            values = np.full((len(axis.times), *observed.shape[1:]), np.nan)
            values[indices] = observed
            values[:, dataset.grid.is_masked.reshape(values.shape[1:])] = 0
            for rows in axis.find_segments():
                times = axis.select_rows(rows)
                axes = (None, times) if metadata.has_row_index else (times, None)
                segments.append((values[rows], Origin(index, rows.start or 0, *axes)))
    trajectories, origins = zip(*segments, strict=True)
    has_missing = dataset.has_missing or sum(map(len, trajectories)) > sum(dataset.lengths)
    return replace(
        dataset,
        trajectories=trajectories,
        origins=origins,
        metadata=tuple(all_metadata),
        has_missing=has_missing,
    )


def _select_stretches(dataset: Dataset, stretches: Iterable[list[slice]]) -> Dataset:
    """Make a trajectory of each slice of each trajectory."""
    trajectories, origins = [], []
    for values, origin, slices in zip(
        dataset.trajectories, dataset.origins, stretches, strict=True
    ):
        for rows in slices:
            axes = (x and x.select_rows(rows) for x in origin[2:])
            trajectories.append(values[rows])
            origins.append(Origin(origin.trajectory, origin.first_row + rows.start, *axes))
    return replace(dataset, trajectories=tuple(trajectories), origins=tuple(origins))


def split_at_missing(dataset: Dataset, min_length: int) -> Dataset:
    """The runs of at least ``min_length`` complete rows, each as a trajectory."""

    def find_stretches(trajectory: Any) -> list[slice]:
        blocks = (flatten_rows(block) for _, block in iterate_blocks(trajectory))
        is_complete = np.concatenate([np.isfinite(x).all(axis=1) for x in blocks])
        edges = [0, *(np.flatnonzero(np.diff(is_complete)) + 1).tolist(), len(is_complete)]
        return [slice(a, b) for a, b in pairwise(edges) if is_complete[a] and b - a >= min_length]

    complete = _select_stretches(dataset, map(find_stretches, dataset.trajectories))
    return replace(complete, has_missing=False)


def split_at_long_gaps(dataset: Dataset) -> Dataset:
    """Drop each run of more than ``MAX_BRIDGED_ROWS`` empty rows, and empty rows at the ends."""

    def find_stretches(rows: FloatArray) -> list[slice]:
        seen = np.flatnonzero(np.isfinite(rows[:, ~dataset.grid.is_masked]).any(axis=1))
        parts = np.split(seen, np.flatnonzero(np.diff(seen) > MAX_BRIDGED_ROWS + 1) + 1)
        return [slice(int(x[0]), int(x[-1]) + 1) for x in parts if len(x)]

    return _select_stretches(
        dataset, (find_stretches(flatten_rows(x)) for x in dataset.trajectories)
    )


def select_first_rows(dataset: Dataset, row_count: int) -> Dataset:
    """The first ``row_count`` rows of the trajectories in turn."""
    starts = accumulate(dataset.lengths[:-1], initial=0)
    return _select_stretches(
        dataset, ([slice(0, row_count - x)] * (x < row_count - 1) for x in starts)
    )
