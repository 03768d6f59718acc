"""Conversion of one NumPy, xarray or pandas object to trajectories and their metadata."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chaoscast.data import calendar, tables
from chaoscast.data.attributes import filter_attributes
from chaoscast.data.labels import classify_coordinate
from chaoscast.data.lazy import MAX_IN_MEMORY_VALUES, LazyTrajectory, map_blocks, wrap_memmap
from chaoscast.data.metadata import (
    MEMBER_NAMES,
    TIME_NAMES,
    TRAJECTORY_NAMES,
    VARIABLE_NAMES,
    ArrayMetadata,
    find_dim,
)
from chaoscast.data.time_axis import TimeAxis
from chaoscast.errors import ChaoscastError
from chaoscast.geometry.grid import AxisLabels
from chaoscast.runtime import threads

Dims = Sequence[str] | None
Source = tuple[list[Any], ArrayMetadata]


def is_xarray(data: Any) -> bool:
    """Whether ``data`` is a DataArray or Dataset, without importing xarray."""
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(data, xarray.DataArray | xarray.Dataset)


def read_source(item: Any, dims: Dims, expected: AxisLabels, name: str) -> Source:
    """Read an object that errors call ``name``. Named axes take the order of ``expected``."""
    if tables.is_pandas(item):
        array, to_pandas = tables.convert_pandas_to_xarray(item, name)
        trajectories, metadata = _read_xarray(array, expected, name)
        metadata = replace(metadata, has_row_index=tables.has_row_index(item), to_pandas=to_pandas)
    elif is_xarray(item):
        trajectories, metadata = _read_xarray(item, expected, name)
    else:
        trajectories, metadata = _read_array(item, dims, name)
    if metadata.is_complex:
        trajectories = [map_blocks(x, partial(_split_complex, metadata)) for x in trajectories]
    return trajectories, metadata


def _split_complex(metadata: ArrayMetadata, block: NDArray[Any], _: slice) -> NDArray[Any]:
    parts = np.stack([block.real, np.where(np.isnan(block), np.nan, block.imag)], axis=1)
    parts[:, 0][np.isnan(block)] = np.nan
    return parts.reshape(len(block), metadata.variable_count, *metadata.shape)


def find_time_dim(array: Any) -> Any:
    """Return the dimension of a DataArray that is named time, holds dates, or is marked as time."""
    if (named_dim := find_dim(array.dims, TIME_NAMES)) is not None:
        return named_dim
    coords = array.coords.variables
    matches = [
        dim
        for dim in array.dims
        if dim in coords
        and (
            _holds_dates(coords[dim])
            or coords[dim].attrs.get("axis") == "T"
            or coords[dim].attrs.get("standard_name") == "time"
        )
    ]
    return matches[0] if len(matches) == 1 else None


def _holds_dates(coordinate: Any) -> bool:
    return coordinate.dtype.kind == "M" or calendar.are_dates(coordinate.values)


def find_member_dim(array: Any) -> Any:
    """Return the ensemble dimension of a DataArray, by its name or its CF standard name."""
    coords = array.coords.variables.values()
    dims = (x.dims for x in coords if x.attrs.get("standard_name") == "realization")
    return find_dim(array.dims, MEMBER_NAMES) or next((x[0] for x in dims if len(x) == 1), None)


def find_time_coordinate(array: Any, time_dim: Any) -> Any:
    """Return the name of the index of ``time_dim``, or else of its only coordinate of dates."""
    coords = array.coords.variables
    if time_dim in coords:
        return time_dim
    names = [key for key, x in coords.items() if x.dims == (time_dim,) and _holds_dates(x)]
    return names[0] if len(names) == 1 else None


def list_time_varying_variables(dataset: Any) -> list[Any]:
    """List the numeric variables of a Dataset that have a time axis, other than cell bounds."""
    bounds = {v.attrs.get("bounds", v.encoding.get("bounds")) for v in dataset.variables.values()}
    return [
        name
        for name, array in dataset.data_vars.items()
        if name not in bounds and array.dtype.kind in "fiubc" and find_time_dim(array) is not None
    ]


def _require_numbers(values: Any, name: str) -> None:
    if values.dtype.kind not in "fiubc":
        raise ChaoscastError(f"{name} has dtype {values.dtype}; expected real numbers or complex")
    if values.size == 0:
        raise ChaoscastError(f"{name} is empty: its shape is {values.shape}")


def _build_metadata(
    sizes: dict[Any, int], dtypes: list[Any], time_dim: Any, member_dim: Any, variable_dim: Any
) -> ArrayMetadata:
    candidates = find_dim(tuple(sizes), TRAJECTORY_NAMES), member_dim
    trajectory_dims = tuple(dict.fromkeys(dim for dim in candidates if dim is not None))
    row_dims = tuple(x for x in sizes if x not in (time_dim, *trajectory_dims) and sizes[x] > 1)
    variable_dim = find_dim(row_dims, VARIABLE_NAMES) if variable_dim is None else variable_dim
    variable_dim = variable_dim if variable_dim in row_dims and len(row_dims) > 1 else None
    space_dims = tuple(dim for dim in row_dims if dim != variable_dim)
    is_single = all(dtype.char in "fF" for dtype in dtypes)
    dtype = np.dtype(np.float32 if is_single else np.float64)
    if any(x.kind == "c" for x in dtypes):
        dtype = np.promote_types(dtype, np.complex64)
    return ArrayMetadata(
        sizes, dtype, time_dim, trajectory_dims, member_dim, variable_dim, space_dims
    )


def _get_row_shape(metadata: ArrayMetadata) -> tuple[int, ...]:
    if metadata.variable_dim is None:
        return metadata.shape
    return metadata.sizes[metadata.variable_dim], *metadata.shape


def _split_trajectories(values: NDArray[Any], metadata: ArrayMetadata) -> Source:
    values = values.transpose([metadata.dims.index(dim) for dim in metadata.internal_dims])
    indices = product(*map(range, values.shape[: len(metadata.trajectory_dims)]))
    row_shape = _get_row_shape(metadata)
    return [wrap_memmap(values[index].reshape(-1, *row_shape)) for index in indices], metadata


def _read_array(item: Any, dims: Dims, name: str) -> Source:
    if isinstance(item, str | os.PathLike):
        raise ChaoscastError(f"{name} must be an array; read a file with chaoscast.open_data")
    try:
        values = np.asarray(item)
    except ValueError as error:
        raise ChaoscastError(f"{name} is not a regular array") from error
    _require_numbers(values, name)
    if np.ma.is_masked(item):
        values = np.where(item.mask, np.nan, values)
    if values.ndim == 0:
        raise ChaoscastError(
            f"{name} needs a time axis. A list means several trajectories, so pass one series "
            "as a NumPy array"
        )
    dims = resolve_axis_names(values.shape, dims, name)
    return _split_trajectories(values, _describe_array(dims, values.shape, values.dtype, name))


@lru_cache(maxsize=64)  # a list often holds thousands of arrays of one shape
def _describe_array(
    dims: tuple[str, ...], shape: tuple[int, ...], dtype: Any, name: str
) -> ArrayMetadata:
    time_dim = _require_time_dim(find_dim(dims, TIME_NAMES), dims, name)
    sizes = dict(zip(dims, shape, strict=True))
    return _build_metadata(sizes, [dtype], time_dim, find_dim(dims, MEMBER_NAMES), None)


def _require_time_dim(time_dim: Any, dims: tuple[Any, ...], name: str) -> Any:
    if time_dim is None:
        raise ChaoscastError(f"{name} has dimensions {dims}; name one of them 'time'")
    return time_dim


def resolve_axis_names(shape: tuple[int, ...], dims: Dims, name: str) -> tuple[str, ...]:
    """Return the axis names of an unlabeled array."""
    if dims is None and len(shape) > 2:
        raise ChaoscastError(
            f"{name} has shape {shape}, which could be (trajectory, time, x) or "
            "(time, y, x): name its axes with dims"
        )
    dims = [dims] if isinstance(dims, str) else dims
    dims = ("time", "x")[: len(shape)] if dims is None else tuple(dims)
    if len(dims) != len(shape) or len(set(dims)) != len(dims):
        raise ChaoscastError(f"dims {dims} must name each axis of {name}, of shape {shape}")
    return dims


def _expand_snapshot(item: Any) -> Any:
    """Turn an object with a scalar time coordinate into a trajectory of one row."""
    if find_dim(dims := tuple(item.dims), TIME_NAMES) is not None:
        return item
    scalars = tuple(name for name, x in item.coords.variables.items() if not x.ndim)
    if (time_name := find_dim(scalars, TIME_NAMES)) is None:
        return item
    is_batch = find_dim(dims[:1], TRAJECTORY_NAMES + MEMBER_NAMES) is not None
    return item.expand_dims(time_name, axis=int(is_batch))


def _select_variables(dataset: Any, expected: AxisLabels, name: str) -> list[Any]:
    keys = list_time_varying_variables(dataset) or list(dataset.data_vars)
    if expected.columns and set(expected.columns) <= set(map(str, keys)):
        keys = [key for key in keys if str(key) in expected.columns]
    if len({frozenset(dataset[key].dims) for key in keys}) != 1:
        listing = ", ".join(f"{key} {dataset[key].dims}" for key in keys) or "none"
        raise ChaoscastError(f"{name} has the variables {listing}; select some on one grid")
    return [dataset[key].transpose(*dataset[keys[0]].dims) for key in keys]


def _read_static_coordinates(array: Any, time_dim: Any) -> Any:
    """Return the coordinates that are constant in time as a Dataset, without stale attributes."""
    coords = array.coords.to_dataset()
    labels = coords.drop_dims(time_dim, errors="ignore").copy()
    for key, x in coords.variables.items():
        # WRF repeats XLAT and XLONG at every time.
        if time_dim in x.dims and x.ndim > 1 and x[{time_dim: 0}].equals(x[{time_dim: -1}]):
            labels.coords[key] = x[{time_dim: 0}].copy()
    for x in labels.variables.values():
        x.attrs = filter_attributes(x.attrs, labels.variables)
        x.encoding = filter_attributes(x.encoding, labels.variables)
    return labels


def _order_space_dims(metadata: ArrayMetadata, labels: Any, expected: AxisLabels) -> Any:
    """Order the space dimensions as ``expected`` does: by name, or as latitude and longitude."""
    kinds = {x.kind: x.axes[0] for x in expected.coordinates if not x.is_auxiliary}
    axes = {name: axis for axis, name in enumerate(expected.axes)}
    for dim in set(metadata.space_dims) & set(labels.variables):
        kind = classify_coordinate(dim, labels.variables[dim])
        if kind in ("latitude", "longitude") and kind in kinds:
            axes.setdefault(str(dim), kinds[kind])
    if not all(str(dim) in axes for dim in metadata.space_dims):
        return metadata.space_dims
    return tuple(sorted(metadata.space_dims, key=lambda dim: axes[str(dim)]))


def _read_xarray(item: Any, expected: AxisLabels, name: str) -> Source:
    item, is_dataset = _expand_snapshot(item), hasattr(item, "data_vars")
    arrays = _select_variables(item, expected, name) if is_dataset else [item]
    for array in arrays:
        _require_numbers(array, name)
    first, sizes = arrays[0], dict(arrays[0].sizes)
    time_dim = _require_time_dim(find_time_dim(first), first.dims, name)
    member_dim, time_name = find_member_dim(first), find_time_coordinate(first, time_dim)
    coords = first.coords.variables  # far cheaper to access than DataArrays
    other_dims = time_dim, member_dim, find_dim(first.dims, TRAJECTORY_NAMES)
    labeled_dims = [dim for dim in first.dims if dim in coords and dim not in other_dims]
    text_dims = tuple(dim for dim in labeled_dims if coords[dim].dtype.kind in "OUST")
    variable_dim = find_dim(text_dims, VARIABLE_NAMES) or next(iter(text_dims), None)
    labels = _read_static_coordinates(first, time_dim)
    filter_attrs = partial(filter_attributes, variable_names=labels.variables)
    if is_dataset:
        dim = "variable" if "variable" not in {*labels.variables, *sizes} else "data variable"
        sizes = {dim: len(arrays)} | sizes
        labels = labels.assign_coords({dim: [str(array.name) for array in arrays]})
        variable_dim = dim if len(arrays) > 1 else variable_dim
    labels.attrs = filter_attrs(item.attrs)
    dtypes = [array.dtype for array in arrays]
    metadata = _build_metadata(sizes, dtypes, time_dim, member_dim, variable_dim)
    metadata = replace(
        metadata,
        space_dims=_order_space_dims(metadata, labels, expected),
        labels=labels,
        name=first.name if len(arrays) == 1 else None,
        time_name=time_name,
        time_attrs=None if time_name is None else filter_attrs(coords[time_name].attrs),
        time_axis=None if time_name is None else TimeAxis.from_coordinate(coords[time_name]),
        variable_attrs={x.name: filter_attrs(x.attrs) for x in arrays} if is_dataset else None,
    )
    is_small = sum(array.size for array in arrays) <= MAX_IN_MEMORY_VALUES
    if len(arrays) == 1 and (is_small or first.variable._in_memory):
        return _split_trajectories(_load_values(first, name).reshape(*sizes.values()), metadata)
    if is_small:
        return _split_trajectories(np.stack([_load_values(x, name) for x in arrays]), metadata)
    indices = product(*(range(sizes[dim]) for dim in metadata.trajectory_dims))
    return [_build_lazy_trajectory(arrays, metadata, index, name) for index in indices], metadata


def _is_on_workers(array: Any) -> bool:
    """Whether the array has Dask chunks that were persisted on a cluster."""
    distributed = sys.modules.get("distributed")
    return bool(array.chunks and distributed and distributed.futures_of(array.data))


def _load_values(array: Any, name: str) -> NDArray[Any]:
    try:
        if array.chunks and not _is_on_workers(array):
            # Within a worker's task, the default scheduler would submit each read to the cluster.
            scheduler = "synchronous" if threads.get_thread_count() == 1 else "threads"
            array = array.compute(scheduler=scheduler)
        return np.asarray(array.values)
    except FileNotFoundError as error:
        raise ChaoscastError(f"cannot read {name}: {error}") from error
    except (OSError, RuntimeError, ValueError) as error:
        source = array.encoding.get("source", name)
        raise ChaoscastError(f"cannot read {source}: it is damaged ({error})") from error


def _build_lazy_trajectory(
    arrays: list[Any], metadata: ArrayMetadata, index: tuple[int, ...], name: str
) -> LazyTrajectory:
    indexers = {x: slice(i, i + 1) for x, i in zip(metadata.trajectory_dims, index, strict=True)}
    axes = [metadata.dims.index(dim) for dim in metadata.internal_dims]
    time_dim, row_shape = metadata.time_dim, _get_row_shape(metadata)

    def read_rows(rows: slice) -> NDArray[Any]:
        parts = [_load_values(x.variable[indexers | {time_dim: rows}], name) for x in arrays]
        block = parts[0] if metadata.variable_attrs is None else np.stack(parts)
        return block.transpose(axes).reshape(-1, *row_shape)

    is_stored = not any(x.variable._in_memory or _is_on_workers(x) for x in arrays)
    return LazyTrajectory(read_rows, range(metadata.sizes[time_dim]), row_shape, is_stored)
