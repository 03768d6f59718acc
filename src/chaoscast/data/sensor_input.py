"""Observations from sensors at arbitrary positions, and the empty field that they sample."""

from typing import Any, NamedTuple

import numpy as np

from chaoscast.data.dataset import FloatArray, flatten_rows
from chaoscast.data.gaps import bridge_gaps
from chaoscast.data.reading import Dims, read_dataset
from chaoscast.data.schema import Schema
from chaoscast.errors import ChaoscastError
from chaoscast.geometry.grid import Coordinate


class SensorInput(NamedTuple):
    field: Any  # zeros on the model's grid, at the sensors' times and in their type
    dims: Dims  # of a bare field
    values: FloatArray  # (time, sensor), variable by variable
    indices: FloatArray  # (position, axis): fractional indices into the grid


def _get_index_coordinates(schema: Schema) -> dict[int, Coordinate]:
    return {x.axes[0]: x for x in schema.axis_labels.coordinates if not x.is_auxiliary}


def infer_positions(data: Any, schema: Schema, max_count: int) -> FloatArray | None:
    """The positions of an xarray object's points, if they are a list of up to ``max_count``.

    Its coordinates must have the names of the model's axes.
    """
    coordinates = _get_index_coordinates(schema).values()
    if not hasattr(data, "coords") or len(coordinates) != len(schema.grid.shape):
        return None
    if any(x.name not in data.coords or x.values.dtype.kind not in "fiu" for x in coordinates):
        return None
    arrays = [data.coords[x.name] for x in coordinates]
    is_list = all(
        x.ndim == 1 and x.dims == arrays[0].dims and x.dtype.kind in "fiu" for x in arrays
    )
    if not is_list or arrays[0].size > max_count or schema.axis_labels.is_table:
        return None
    return np.column_stack(arrays).astype(float)


def _locate_positions(positions: Any, schema: Schema) -> FloatArray:
    """Fractional indices of positions in the model's coordinates, its spacing, or else points."""
    shape, coordinates = schema.grid.shape, _get_index_coordinates(schema)
    try:
        indices = np.array(positions, float)
    except TypeError, ValueError:
        raise ChaoscastError(f"positions must be numbers, not {positions!r}") from None
    indices = indices[:, None] if indices.ndim == 1 == len(shape) else indices
    if indices.shape[1:] != (len(shape),) or not indices.size:
        raise ChaoscastError(
            f"positions has shape {np.shape(positions)}; expected (sensor count, {len(shape)})"
        )
    for axis, (column, size) in enumerate(zip(indices.T, shape, strict=True)):
        values = np.arange(size) * (schema.spacing[axis] or 1.0)
        if axis in coordinates and coordinates[axis].values.dtype.kind in "fiu":
            values = coordinates[axis].values.astype(float)
        # The cell after the last point exists on a periodic axis.
        values = np.append(values, 2 * values[-1] - values[-2])
        order = np.argsort(values)
        if not (is_inside := (column >= values.min()) & (column <= values.max())).all():
            raise ChaoscastError(
                f"positions has {column[is_inside.argmin()]:g} along axis {axis}; expected "
                f"{values.min():g} to {values.max():g}"
            )
        column[:] = np.interp(column, values[order], order)
    return indices


def read_sensors(
    data: Any, positions: Any, schema: Schema, name: str, dims: Dims, dt: float | None
) -> SensorInput:
    """Read (time, sensor), or (time, variable, sensor) for a model of several variables."""
    grid, labels = schema.grid, schema.axis_labels
    if grid.mesh or labels.is_table or grid.point_count == 1:
        raise ChaoscastError(f"positions requires a regular grid, and the model has {grid}")
    if isinstance(data, list | tuple):
        raise ChaoscastError(f"with positions, {name} must be one trajectory, not a list")
    indices = _locate_positions(positions, schema)
    if dims is None and isinstance(data, np.ndarray) and data.ndim == 3:
        dims = "time", "variable", "sensor"
    if hasattr(data, "data_vars") and set(labels.columns) == set(map(str, data.data_vars)):
        data = data[list(labels.columns)]
    if hasattr(data, "coords"):  # repeated end points of a grid are dropped, but not of sensors
        data = data.drop_vars([x.name for x in labels.coordinates], errors="ignore")
    dataset = bridge_gaps(read_dataset(data, dims, dt, name=name, allow_nan=True))
    metadata, values = (
        dataset.metadata[0],
        np.concatenate([*map(flatten_rows, dataset.trajectories)]),
    )
    expected = 1, grid.variable_count * len(indices)
    if (actual := (metadata.trajectory_count, dataset.point_count)) != expected:
        raise ChaoscastError(
            f"{name} has {actual[0]} trajectories of {actual[1]} values per row; expected 1 of "
            f"{expected[1]} ({len(indices)} positions, {grid.variable_count} variables)"
        )
    if np.isinf(values).any():
        raise ChaoscastError(f"{name} holds inf at row {np.isinf(values).any(axis=1).argmax()}")
    row = np.where(grid.is_masked, np.nan, 0).reshape(grid.snapshot_shape)
    field: Any = np.repeat(row[None], len(values), axis=0)
    axes = labels.axes or tuple(f"x{axis}" for axis in range(len(grid.shape)))
    names = "time", *["variable"] * (grid.variable_count > 1), *axes
    if metadata.labels is not None:
        import xarray as xr

        coords: dict[str, Any] = {
            x.name: ([axes[i] for i in x.axes], x.values, {"units": x.units} if x.units else {})
            for x in labels.coordinates
        }
        if metadata.time_axis and not metadata.has_row_index:
            coords["time"] = metadata.time_axis.build_index()
        if grid.variable_count > 1 and labels.columns:
            coords["variable"] = list(labels.columns)
        field = xr.DataArray(field, coords, names, metadata.name)
        if metadata.variable_attrs and "variable" in coords:
            field = field.to_dataset("variable")
    return SensorInput(field, names if metadata.labels is None else None, values, indices)
