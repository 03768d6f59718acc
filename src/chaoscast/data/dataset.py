"""The internal representation of data."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, islice
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from chaoscast.data.labels import format_values
from chaoscast.data.lazy import is_stored, map_blocks
from chaoscast.data.metadata import ArrayMetadata
from chaoscast.data.schema import Schema, Spacing
from chaoscast.data.time_axis import TimeAxis, format_label
from chaoscast.errors import ChaoscastError
from chaoscast.geometry.grid import AxisLabels, Grid, pack_mask
from chaoscast.runtime.cluster import Cluster

FloatArray = NDArray[np.floating[Any]]
# For a grid, the function from rows in the user's units to a hybrid's inputs.
GridPhysics = Callable[[Grid], Callable[[FloatArray], FloatArray]]
_BLOCK_VALUES = 2**19


class ColumnStatistics(NamedTuple):
    """Statistics of each point, over all times and trajectories."""

    mean: FloatArray
    variance: FloatArray
    low: FloatArray
    high: FloatArray


class Origin(NamedTuple):
    """The position of a gap-free segment in the user's data."""

    trajectory: int
    first_row: int
    time_axis: TimeAxis | None
    row_index: TimeAxis | None = None  # a pandas RangeIndex, in place of a time axis


def flatten_rows(block: Any) -> FloatArray:
    """Return (time, point) in contiguous float64, without a copy if possible."""
    return np.ascontiguousarray(block, np.float64).reshape(len(block), math.prod(block.shape[1:]))


def iterate_blocks(trajectory: Any, first_row: int = 0) -> Iterator[tuple[int, NDArray[Any]]]:
    """Yield (row index, block) in blocks of a few megabytes."""
    step = max(1, _BLOCK_VALUES // math.prod(trajectory.shape[1:]))
    for start in range(first_row, len(trajectory), step):
        yield start, np.asarray(trajectory[start : start + step])


@dataclass(frozen=True, eq=False)
class Dataset:
    """Trajectories on one grid, time first. Each is a view of the user's memory, or lazy.

    Masked points hold zeros. ``metadata`` has an entry for each of the user's objects, and
    ``origins`` one for each trajectory.
    """

    trajectories: tuple[Any, ...]
    grid: Grid
    dt: float | None = None
    spacing: Spacing = ()
    axis_labels: AxisLabels = field(default_factory=AxisLabels)
    weights: FloatArray | None = None  # the area of each point, where they differ
    metadata: tuple[ArrayMetadata, ...] = ()
    origins: tuple[Origin, ...] = ()
    is_list: bool = False
    physics: GridPhysics | None = None
    cluster: Cluster | None = None  # its workers read stored trajectories themselves
    name: str = "the data"  # in error messages
    has_missing: bool = False  # whether unmasked points hold NaN; only assimilation reads such data

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the grid; (1,) for a single series."""
        return self.grid.shape

    @property
    def point_count(self) -> int:
        return self.grid.point_count

    @property
    def lengths(self) -> list[int]:
        return [len(trajectory) for trajectory in self.trajectories]

    @property
    def member_count(self) -> int:
        """The number of consecutive trajectories that form one ensemble, or 1."""
        sizes = {metadata.ensemble_size for metadata in self.metadata}
        has_gaps = len(self.lengths) != sum(x.trajectory_count for x in self.metadata)
        return sizes.pop() if len(sizes) == 1 and not has_gaps else 1

    @property
    def schema(self) -> Schema:
        """The schema against which other data is read."""
        grid = replace(self.grid, forcing_field_count=0, forcing_series_count=0)
        flags = {x.time_axis.skips_weekends for x in self.metadata if x.time_axis} - {None}
        skips_weekends = flags.pop() if len(flags) == 1 else None
        labels = self.axis_labels
        return Schema(grid, labels, self.dt, self.spacing, skips_weekends, name=self.name)

    @property
    def time_units(self) -> str:
        is_in_days = any(x.time_axis and x.time_axis.is_in_days for x in self.metadata)
        return "days" if is_in_days else "time units"

    @property
    def is_uniform(self) -> bool:
        """Whether the last axis, along which spectra are computed, is evenly spaced."""
        return self.axis_labels.find_nonuniform_coordinate(len(self.shape) - 1) is None

    def require_uniform_grid(self, statistic_name: str) -> Self:
        """Return the dataset, or raise unless `is_uniform`."""
        if coordinate := self.axis_labels.find_nonuniform_coordinate(len(self.shape) - 1):
            raise ChaoscastError(
                f"{statistic_name} requires a uniform grid, and {self.name} has the non-uniform "
                f"coordinate {coordinate.name} {format_values(coordinate.values)}"
            )
        return self

    def get_column_labels(self) -> list[str]:
        """Return a name for each point."""
        if len(self.axis_labels.columns) == self.point_count:
            return list(self.axis_labels.columns)
        if self.point_count == 1:
            return [self.get_variable_name(0)]
        return [f"column {index}" for index in range(self.point_count)]

    def get_variable_name(self, index: int) -> str:
        count, names = self.grid.variable_count, self.axis_labels.columns
        name = str((self.metadata and self.metadata[0].name) or "value")
        if count > 1 and self.metadata and self.metadata[0].is_complex:
            part, index = divmod(index, count // 2)
            name = names[index] if len(names) == count // 2 else name
            return f"{name} ({('real', 'imaginary')[part]})"
        return name if count == 1 else names[index] if names else f"variable {index}"

    def describe_point(self, point: int) -> str:
        """Describe the position of a point by the user's labels."""
        metadata, parts = self.metadata[0], []
        dims = [metadata.variable_dim] * (metadata.variable_dim is not None)
        dims += metadata.space_dims
        shape = [metadata.sizes[dim] - (dim in metadata.closed_dims) for dim in dims] or [1]
        indices = np.unravel_index(point % math.prod(shape), shape)
        for dim, index in zip(dims, indices, strict=False):
            labels = metadata.get_internal_coordinate(dim)
            parts.append(f"{dim} {index if labels is None else format_label(labels[index])}")
        is_unlabeled = len(dims) < 2 and metadata.labels is None
        return f"point {point}" + ("" if is_unlabeled or not parts else f" ({', '.join(parts)})")

    def replace_trajectories(self, trajectories: Sequence[Any]) -> Self:
        """Return other data on the same grid, with the same time step."""
        return replace(self, trajectories=tuple(trajectories), metadata=(), origins=())

    def select_last_segments(self) -> Self:
        """Keep the rows after the last gap of each of the user's trajectories."""
        if len(self.origins) == self.origins[-1].trajectory + 1:
            return self
        indices = {origin.trajectory: index for index, origin in enumerate(self.origins)}.values()
        trajectories = tuple(self.trajectories[i] for i in indices)
        origins = tuple(self.origins[i] for i in indices)
        return replace(self, trajectories=trajectories, origins=origins)

    def select_variable(self, index: int) -> Self:
        if self.grid.variable_count == 1:
            return self
        cell_count, labels = math.prod(self.shape), self.axis_labels
        points = slice(index * cell_count, (index + 1) * cell_count)
        if len(labels.columns) == self.grid.variable_count:
            units = labels.units[index : index + 1] or labels.units
            labels = replace(labels, columns=labels.columns[index : index + 1], units=units)
        return replace(
            self,
            trajectories=tuple(trajectory[:, index] for trajectory in self.trajectories),
            grid=Grid(self.shape, 1, pack_mask(self.grid.is_masked[points])),
            axis_labels=labels,
            weights=None if self.weights is None else self.weights[points],
        )

    def require_one_variable(self, statistic_name: str) -> Self:
        if (count := self.grid.variable_count) > 1:
            raise ChaoscastError(f"{statistic_name} is of one variable: pick one of {count}")
        return self

    def drop_masked_points(self, lines: bool = False) -> Self:
        """Keep the unmasked points, or with ``lines`` the unmasked lines along the last axis."""
        if not self.grid.mask:
            return self
        width = self.shape[-1] if lines else 1
        indices = np.flatnonzero(~self.grid.is_masked.reshape(-1, width).any(axis=1))
        if not indices.size:
            raise ChaoscastError("every line along the last axis has masked points")
        shape = (len(indices), width) if lines else (len(indices),)

        def select_points(block: NDArray[Any], _: slice) -> NDArray[Any]:
            return block.reshape(len(block), -1, width)[:, indices].reshape(-1, *shape)

        uneven = self.axis_labels.find_nonuniform_coordinate(len(self.shape) - 1)
        labels = AxisLabels(coordinates=(uneven._replace(axes=(1,)),) if uneven and lines else ())
        trajectories = tuple(map_blocks(x, select_points) for x in self.trajectories)
        spacing = (None, self.spacing[-1])[: len(shape)]
        return type(self)(trajectories, Grid(shape), self.dt, spacing, labels, name=self.name)

    def iterate_blocks(self) -> Iterator[FloatArray]:
        """Yield all rows as (time, point), in blocks of a few megabytes."""
        for trajectory in self.trajectories:
            yield from (flatten_rows(block) for _, block in iterate_blocks(trajectory))

    def map_partitions(self, function: Callable[[Dataset], Any]) -> list[Any]:
        """Apply a function to all rows, or to parts of them on a cluster that can read them."""
        if not self.cluster or not all(map(is_stored, self.trajectories)):
            return [function(self)]
        count = self.cluster.thread_count
        parts = (
            [x[len(x) * i // count : len(x) * (i + 1) // count] for x in self.trajectories]
            for i in range(count)
        )
        return self.cluster.map(function, [self.replace_trajectories(part) for part in parts])

    @cached_property
    def column_statistics(self) -> ColumnStatistics:
        offset = flatten_rows(next(x for x in self.trajectories if len(x))[:1])[0].copy()
        sums, lows, highs = zip(*self.map_partitions(partial(_sum_columns, offset)), strict=True)
        mean, mean_square = np.sum(sums, axis=0) / sum(self.lengths)
        variance = np.maximum(mean_square - mean**2, 0)
        return ColumnStatistics(offset + mean, variance, np.min(lows, 0), np.max(highs, 0))

    def compute_pooled_moments(self) -> tuple[FloatArray, FloatArray]:
        """Return the mean and the standard deviation of all values of each variable."""
        arrays = (*self.column_statistics[:2], ~self.grid.is_masked)
        variables = zip(*(x.reshape(self.grid.variable_count, -1) for x in arrays), strict=True)
        moments = np.zeros((self.grid.variable_count, 2))
        for index, (mean, variance, valid) in enumerate(variables):
            if valid.any():
                moments[index] = mean[valid].mean(), variance[valid].mean() + mean[valid].var()
        return moments[:, 0], np.sqrt(moments[:, 1])


def _sum_columns(offset: FloatArray, dataset: Dataset) -> tuple[Any, Any, Any]:
    sums, low, high = np.zeros((2, dataset.point_count)), offset, offset
    for block in dataset.iterate_blocks():
        centered = block - offset
        sums += centered.sum(axis=0), np.einsum("tp,tp->p", centered, centered)
        low, high = np.minimum(low, block.min(axis=0)), np.maximum(high, block.max(axis=0))
    return sums, low, high


def make_read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Return a read-only view, so that a kernel compiles for one array type only."""
    view = array.view()
    view.flags.writeable = False
    return view


def wrap_dataset(dataset: Dataset) -> Any:
    """Convert a dataset's own rows to the type of the user's data, with NaN under the mask."""
    parts = defaultdict[int, list[FloatArray]](list)
    for origin, trajectory in zip(dataset.origins, dataset.trajectories, strict=True):
        parts[origin.trajectory].append(flatten_rows(trajectory))
    rows = (np.where(dataset.grid.is_masked, np.nan, np.concatenate(x)) for x in parts.values())
    items = [x.wrap_record(np.array([*islice(rows, x.trajectory_count)])) for x in dataset.metadata]
    return items if dataset.is_list else items[0]


def wrap_result(
    metadata: Sequence[ArrayMetadata],
    is_list: bool,
    values: NDArray[Any],
    first_step: int,
    dt: float | None,
) -> Any:
    """Convert forecast rows (trajectory, time, point) to the type of the history."""
    if not is_list:
        return metadata[0].wrap_rows(values, first_step, dt)
    parts = np.split(values, list(accumulate(x.trajectory_count for x in metadata[:-1])))
    return [x.wrap_rows(part, first_step, dt) for x, part in zip(metadata, parts, strict=True)]
