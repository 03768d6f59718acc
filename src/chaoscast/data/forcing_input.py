"""Conversion of a user's forcing to constants, series and fields for each trajectory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chaoscast.data import tables
from chaoscast.data.alignment import select_row_labels
from chaoscast.data.dataset import Dataset, Origin
from chaoscast.data.labels import (
    find_permutation,
    format_values,
    is_same_coordinate,
    pair_coordinates,
    read_coordinate,
)
from chaoscast.data.metadata import TRAJECTORY_NAMES, ArrayMetadata, find_dim
from chaoscast.data.missing_codes import replace_missing_codes
from chaoscast.data.resampling import build_even_axis, interpolate_rows
from chaoscast.data.schema import Schema, find_column_order
from chaoscast.data.sources import find_member_dim, find_time_coordinate, find_time_dim, is_xarray
from chaoscast.data.time_axis import TimeAxis, UnevenTimesError, format_label, is_same_step
from chaoscast.errors import ChaoscastError
from chaoscast.geometry.grid import AxisLabels

DEFAULT_NAME = "forcing"
_MIN_FIELD_POINTS = 8
_MAX_COPIED_VALUES = 2**24


class Channel(NamedTuple):
    """One forcing variable of one trajectory."""

    values: NDArray[Any]  # (time, cell) of a field, or (time, 1); from the trajectory's first row
    is_constant: bool


class _Entry(NamedTuple):
    """One forcing of one trajectory, before its rows are aligned."""

    values: NDArray[Any]  # (time, channel, cell or 1)
    is_constant: bool = False
    labels: AxisLabels = AxisLabels()
    origin: Origin = Origin(0, 0, None)


def read_forcing(
    forcing: Any, dataset: Dataset, expected: Mapping[str, AxisLabels]
) -> tuple[dict[str, list[Channel]], dict[str, AxisLabels]]:
    """Return a channel for each trajectory by variable name, and the labels by forcing name.

    Columns are aligned with the ``expected`` labels, or else with those of the first entry.
    """
    channels, all_labels = dict[str, list[Channel]](), dict(expected)
    metadata = [x for x in dataset.metadata for _ in range(x.trajectory_count)]
    for name, value in _name_forcings(forcing, expected).items():
        entries = _list_entries(value, len(metadata), dataset.lengths, name)
        schema = Schema(dataset.grid, expected.get(name, AxisLabels()))
        if name not in expected:
            schema = replace(schema, name="its first entry")
        for origin, length in zip(dataset.origins, dataset.lengths, strict=True):
            item_metadata = metadata[origin.trajectory]
            entry = _read_entry(entries[origin.trajectory], dataset, item_metadata, name)
            values, labels = entry.values, entry.labels
            if labels.units:  # only labeled entries have these
                values, labels = _align_columns(entry, schema, name)
                schema = replace(schema, axis_labels=schema.merge_labels(labels, None, "same"))
            values = replace_missing_codes(values, f"the {name}")
            if not entry.is_constant:
                values = _align_rows(values, entry.origin, origin, dataset.dt, item_metadata)
            if not np.isfinite(values).all():
                row = np.isfinite(values).all(axis=(1, 2)).argmin()
                raise ChaoscastError(
                    f"the {name} must hold finite real numbers, but row {row} is not finite"
                )
            if not entry.is_constant and len(values) < length:
                raise ChaoscastError(
                    f"the {name} has {len(values)} rows, and its trajectory has {length}"
                )
            for index, part in enumerate(values.swapaxes(0, 1)):
                key = f"{name} {index}" if values.shape[1] > 1 else name
                channels.setdefault(key, []).append(Channel(part, entry.is_constant))
        all_labels[name] = schema.axis_labels
    for group in channels.values():
        if len(group) != len(dataset.lengths) or len({x.values.shape[1] for x in group}) > 1:
            raise ChaoscastError("the forcing must be of the same kind for every trajectory")
    return channels, all_labels


def copy_channels(channels: list[list[Channel]]) -> list[list[Channel]]:
    """Copy the values, so that the user may modify the arrays. Shared arrays stay shared."""
    copies: dict[Any, NDArray[Any]] = {}

    def copy_values(values: NDArray[Any]) -> NDArray[Any]:
        key = values.ctypes.data, values.shape, values.strides, values.dtype
        if key not in copies:
            copies[key] = values.copy() if values.size <= _MAX_COPIED_VALUES else values
        return copies[key]

    return [[Channel(copy_values(x.values), x.is_constant) for x in group] for group in channels]


def _name_forcings(forcing: Any, expected: Mapping[str, AxisLabels]) -> dict[str, Any]:
    if forcing is None:
        return {}
    is_table = tables.is_pandas(forcing) and forcing.ndim == 2
    if isinstance(forcing, Mapping) or (is_table and set(map(str, forcing)) == set(expected)):
        forcings = {str(name): value for name, value in forcing.items()}
    else:
        forcings = {DEFAULT_NAME: forcing}
    # A single forcing needs no name.
    if len(forcings) == len(expected) == 1 and DEFAULT_NAME in (*forcings, *expected):
        return dict(zip(expected, forcings.values(), strict=True))
    return forcings


def _list_entries(value: Any, count: int, lengths: Sequence[int], name: str) -> Sequence[Any]:
    """Return an entry for each of ``count`` trajectories."""
    if is_xarray(value):
        if dim := find_dim(value.dims, TRAJECTORY_NAMES) or find_member_dim(value):
            value = [value.isel({dim: index}) for index in range(value.sizes[dim])]
    elif isinstance(value, np.ndarray) and value.shape[:1] == (count,):
        if count in lengths and count > 1:
            raise ChaoscastError(
                f"the {name}'s {count} rows could be trajectories or times: pass a list, with an "
                "entry for each trajectory"
            )
        value = list(value)
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ChaoscastError(
            f"the {name} has {len(value)} entries for {count} trajectories; a list has one for "
            "each, so pass a time series as an array"
        )
    return value


def _read_entry(item: Any, dataset: Dataset, metadata: ArrayMetadata, name: str) -> _Entry:
    if tables.is_pandas(item):
        array = tables.convert_pandas_to_xarray(item, f"the {name}")[0]
        entry = _read_labeled_entry(array, dataset, metadata, name, ())
        is_range = tables.has_row_index(item)
        return entry._replace(origin=Origin(0, 0, None, entry.origin[2])) if is_range else entry
    if is_xarray(item):
        is_field = set(metadata.space_dims) & set(item.dims) - {tables.COLUMN_DIM}
        space_dims = metadata.space_dims if is_field else ()
        return _read_labeled_entry(item, dataset, metadata, name, space_dims)
    values = _require_numbers(np.asarray(item), name)
    if np.ma.is_masked(item):
        values = np.where(np.ma.getmaskarray(item), np.nan, values)
    if not values.ndim:
        return _Entry(values.reshape(1, 1, 1), is_constant=True)
    if values.shape[1:] == dataset.shape and math.prod(dataset.shape) >= _MIN_FIELD_POINTS:
        if metadata.permutations:
            values = metadata.select_points(values, (None, *metadata.space_dims))
        return _Entry(values.reshape(len(values), 1, -1))
    if values.ndim > 2:
        raise ChaoscastError(
            f"the {name} has shape {values.shape}, which is neither (time, series) nor a field on "
            f"the grid {dataset.shape}"
        )
    return _Entry(values.reshape(len(values), -1, 1))


def _require_numbers(values: Any, name: str) -> Any:
    if values.dtype.kind not in "fiub" or not values.size:
        raise ChaoscastError(f"each entry of the {name} must be a number or an array of numbers")
    return values


def _read_labeled_entry(
    array: Any, dataset: Dataset, metadata: ArrayMetadata, name: str, space_dims: tuple[Any, ...]
) -> _Entry:
    time_dim, coords = find_time_dim(_require_numbers(array, name)), array.coords.variables
    column_dims = [dim for dim in array.dims if dim != time_dim and dim not in space_dims]
    sizes = {dim: array.sizes.get(dim, 1) for dim in (time_dim, *column_dims)}
    for dim in space_dims:
        sizes[dim] = metadata.sizes[dim]
        if array.sizes.get(dim, sizes[dim]) != sizes[dim]:
            raise ChaoscastError(
                f"the {name} and the data differ along {dim}: they have {array.sizes[dim]} and "
                f"{sizes[dim]} points"
            )
    values = array.variable.set_dims(sizes).values
    values = values.reshape(len(values), -1, *(sizes[dim] for dim in space_dims))
    if space_dims:
        values = _align_points(values, coords, dataset, metadata, name)
    columns: tuple[str, ...] = ()
    if column_dims and all(dim in coords for dim in column_dims):
        keys = product(*(coords[dim].values for dim in column_dims))
        columns = tuple(" ".join(map(str, key)) for key in keys)
    elif not (column_dims or space_dims) and array.name is not None:
        columns = (str(array.name),)
    # The key of a dict identifies a single series, whatever its own name.
    if columns == ("0",) or (len(columns) == 1 and name != DEFAULT_NAME):
        columns = ()
    time_name = find_time_coordinate(array, time_dim)
    return _Entry(
        values.reshape(*values.shape[:2], -1),
        time_dim is None,
        AxisLabels(columns=columns, units=(str(array.attrs.get("units", "")),)),
        Origin(0, 0, None if time_name is None else TimeAxis.from_coordinate(coords[time_name])),
    )


def _align_points(
    values: NDArray[Any], coords: Any, dataset: Dataset, metadata: ArrayMetadata, name: str
) -> NDArray[Any]:
    """Put a field (time, channel, *grid) in the data's point order, and fill the data's mask."""
    dims, permutations = metadata.space_dims, dict(metadata.permutations)
    points = replace(metadata, permutations={})
    coordinates = [read_coordinate(dim, coords[dim], dims) for dim in dims if dim in coords]
    for expected, actual in pair_coordinates(dataset.axis_labels.coordinates, coordinates):
        dim = dims[actual.axes[0]]
        actual = actual._replace(values=points.select_points(actual.values, [dim]))
        permutation = find_permutation([(expected, actual)])
        if permutation is None and not is_same_coordinate(expected, actual.values):
            raise ChaoscastError(
                f"the {name} and the data differ along {dim}: they have the coordinates "
                f"{format_values(actual.values)} and {format_values(expected.values)}"
            )
        permutations[dim] = np.arange(len(actual.values)) if permutation is None else permutation
    values = replace(metadata, permutations=permutations).select_points(values, (None, None, *dims))
    if dataset.grid.mask:
        is_masked = dataset.grid.is_masked.reshape(-1, *dataset.shape).all(axis=0)
        values = np.where(is_masked, values[..., ~is_masked].mean(), values)
    return values


def _align_columns(entry: _Entry, schema: Schema, name: str) -> tuple[NDArray[Any], AxisLabels]:
    values, labels, expected = entry.values, entry.labels, schema.axis_labels.columns
    if expected and labels.columns:
        if (order := find_column_order(expected, labels.columns)) is not None:
            values, labels = values[:, order], replace(labels, columns=expected)
        elif tuple(map(str, range(len(expected)))) == labels.columns and not expected[0].isdigit():
            labels = replace(labels, columns=())  # pandas' default columns are positions
    schema.check_columns(labels, f"the {name}")
    return values, labels


def _align_rows(
    values: NDArray[Any], source: Origin, target: Origin, dt: float | None, metadata: ArrayMetadata
) -> NDArray[Any]:
    """Return the forcing's rows from the first time of ``target`` to the forcing's next gap."""
    if not (axes := select_row_labels(source, target)):
        if metadata.has_changed_rows:
            raise ChaoscastError(
                "the data was reversed or resampled in time, so the forcing needs a time coordinate"
            )
        return values[target.first_row :]
    axis, target_axis = axes
    if not axis.is_comparable(target_axis):
        raise ChaoscastError("the forcing must have times of the data's kind and step")
    if axis.is_descending:
        values, axis = values[::-1], replace(axis, times=axis.times[::-1])
    if target_axis.skips_weekends:
        is_weekday = np.is_busday(axis.select_clock_times().astype("M8[D]"))
        values, axis = values[is_weekday], replace(axis, times=axis.times[is_weekday])
    axis = replace(axis, weekdays_only=target_axis.skips_weekends)
    dt = target_axis.infer_step() if source.row_index or target.row_index else dt
    try:
        step = axis.infer_step() or dt or 1.0
    except UnevenTimesError:
        if not (dt and metadata.has_changed_rows):
            raise
        even_axis = build_even_axis(axis, step := dt, values[0].size)
        values, axis = interpolate_rows(values, axis, even_axis), even_axis
    if not is_same_step(step, dt or step):
        raise ChaoscastError(
            f"the forcing must have times of the data's kind and step, {dt:g}, not {step:g}"
        )
    if (start := axis.find_start_row(target_axis, step)) is None:
        first, last = map(format_label, axis.times[[0, -1]])
        raise ChaoscastError(
            f"the forcing has no value at time {format_label(target_axis.times[0])}: its times are "
            f"{first} to {last}; pass a bare array to match by position"
        )
    stops = (rows.stop or len(values) for rows in axis.find_segments())
    return values[start : next(stop for stop in stops if stop > start)]
