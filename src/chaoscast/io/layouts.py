"""Inference of a file's layout: which array is the data, and which of its axes is time."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chaoscast.data.metadata import TIME_NAMES, find_dim
from chaoscast.data.sources import Dims, resolve_axis_names
from chaoscast.data.time_axis import TimeAxis
from chaoscast.errors import ChaoscastError

_TIME_PATTERN = re.compile(
    r"(t+|times?|dates?|datetime|datenum|timestamp)([\W_].*|span|save|vec|star|s)?", re.IGNORECASE
)
_SPACE_PATTERN = re.compile(
    r"(x+|y+|z+|lon(gitude)?|lat(itude)?)([\W_].*|grid|vec|star|s)?", re.IGNORECASE
)
_MIN_PERIODIC_POINTS = 12
_MAX_INSPECTED_VALUES = 2**24


class ReadOptions(NamedTuple):
    """The arguments of ``open_data`` that select variables and axes."""

    variables: list[str]
    time_axis: int | str | None
    dims: Dims
    needs_time: bool = True
    file_count: int = 1  # that are opened together, and share the limit on what is loaded


def get_basename(path: object) -> str:
    """Return the name of a variable without its groups."""
    return str(path).rpartition("/")[2]


def is_time_name(name: object) -> bool:
    """Whether ``name`` is a conventional name for a time coordinate."""
    return bool(_TIME_PATTERN.fullmatch(get_basename(name).strip()))


def is_space_name(name: object) -> bool:
    """Whether ``name`` is a conventional name for a spatial coordinate."""
    return bool(_SPACE_PATTERN.fullmatch(get_basename(name).strip()))


def is_contiguous(times: NDArray[Any]) -> bool:
    """Whether ``times`` increase in uniform steps, with no gap."""
    try:
        return len(TimeAxis(times).find_segments()) == 1
    except ChaoscastError:
        return False


def select_variables(
    requested: Sequence[str], candidates: Sequence[str], names: Sequence[str]
) -> list[str]:
    """Return the ``requested`` names, matched case-insensitively, or else the only candidate."""
    if not requested and not candidates:
        raise ChaoscastError("it has no array of numbers")
    if not requested and len(candidates) > 1:
        raise ChaoscastError(
            f"it has the variables {list(candidates)}; select with variable (--variable)"
        )
    selected = []
    for name in requested:
        matches = [name] if name in names else [x for x in names if x.lower() == name.lower()]
        if len(matches) != 1:
            raise ChaoscastError(f"it has no variable {name!r}; expected one of {list(names)}")
        selected += matches
    return selected or list(candidates)


def select_paths(requested: Sequence[str], candidates: list[str], paths: list[str]) -> list[str]:
    """Select variables by "group/name". The group is optional if the name is unique."""
    qualified = []
    for name in (name.removeprefix("/") for name in requested):
        matches = [path for path in paths if get_basename(path).lower() == name.lower()]
        qualified.append(matches[0] if len(matches) == 1 else name)
    selected = list(dict.fromkeys(select_variables(qualified, candidates, paths)))
    if len(set(map(get_basename, selected))) < len(selected):
        raise ChaoscastError(f"the variables {selected} have the same name")
    return selected


def resolve_axis(time_axis: int | str, dims: Sequence[object]) -> int:
    """Return the non-negative index of ``time_axis``, which is an index or one of ``dims``."""
    indices = {str(index): index for index in range(-len(dims), len(dims))}
    indices |= {str(dim): index for index, dim in enumerate(dims) if dim is not None}
    if str(time_axis) not in indices:
        expected = ", ".join(key for key in indices if not key.startswith("-"))
        raise ChaoscastError(
            f"time_axis (--time-axis) must be one of {expected}, not {time_axis!r}"
        )
    return indices[str(time_axis)] % len(dims)


def _has_periodic_rows(matrix: NDArray[Any], require_smooth: bool = False) -> bool:
    """Whether the step from each row's last value to its first is as small as the other steps."""
    if matrix.shape[1] < _MIN_PERIODIC_POINTS:
        return False
    with np.errstate(all="ignore"):
        anomalies = np.nan_to_num(matrix - matrix.mean(axis=1, keepdims=True))
        steps = (np.abs(np.roll(anomalies, -1, axis=1) - anomalies) ** 2).mean(axis=0)
        is_smooth = steps.mean() < 0.25 * (np.abs(anomalies) ** 2).mean()
    return steps[-1] <= 2 * np.quantile(steps[:-1], 0.9) and (is_smooth or not require_smooth)


def require_time_first(matrix: Any) -> None:
    """Raise if the shape or values of an unlabeled matrix suggest that it is space × time."""
    row_count, column_count = matrix.shape
    if row_count == 1 or column_count < _MIN_PERIODIC_POINTS:
        return
    is_ambiguous = row_count < column_count
    if matrix.size <= _MAX_INSPECTED_VALUES:
        values = np.asarray(matrix, np.result_type(matrix.dtype, np.float64))
        is_ambiguous = is_ambiguous or _has_periodic_rows(values.T, require_smooth=True)
        is_ambiguous = is_ambiguous and not _has_periodic_rows(values)
    if is_ambiguous:
        raise ChaoscastError(
            f"its {row_count} × {column_count} matrix may be space × time, and it has no time "
            "coordinate; set time_axis=1 (--time-axis 1) if each column is a time step, or "
            "time_axis=0 if each row is"
        )


def _is_time_vector(name: str, variable: Any, options: ReadOptions) -> bool:
    attrs = variable.attrs
    is_marked = " since " in str(attrs.get("units")) or str(attrs.get("axis")) == "T"
    return is_time_name(name) or name == options.time_axis or is_marked


def _is_space_vector(name: str, variable: Any) -> bool:
    if not is_space_name(name) or variable.size >= _MAX_INSPECTED_VALUES:
        return False
    values = variable.values
    return bool((values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all())


def build_dataset(stored: Mapping[str, Any], options: ReadOptions) -> Any:
    """Build a Dataset from xarray Variables, with the file's vectors as coordinates.

    A dimension that is itself a key of ``stored`` is an attached HDF5 dimension scale.
    """
    import xarray as xr

    arrays = {name: array.squeeze() for name, array in stored.items() if array.size}
    scales = {dim for array in stored.values() for dim in array.dims if dim in arrays}
    vectors = {
        name: array
        for name, array in arrays.items()
        if array.ndim == 1 and array.dtype.kind != "c" and name not in options.variables
        if name in scales or _is_time_vector(name, array, options) or _is_space_vector(name, array)
    }
    candidates = [name for name, array in arrays.items() if array.ndim and name not in vectors]
    multidimensional = [name for name in candidates if arrays[name].ndim > 1]
    names = select_paths(options.variables, multidimensional or candidates, list(arrays))
    selected = [_drop_singleton_axes(stored[name], vectors, options) for name in names]
    first, time_axis = selected[0]
    if not first.ndim or any(array.shape != first.shape for array, _ in selected):
        shapes = {name: arrays[name].shape for name in names}
        raise ChaoscastError(f"the variables must be arrays of one shape, but have {shapes}")
    # The vectors that could be the coordinate of each axis: its scale, or any of its length.
    unattached = [name for name in vectors if name not in first.dims]
    matches = [
        [dim] if dim in vectors else [name for name in unattached if vectors[name].size == size]
        for dim, size in first.sizes.items()
    ]
    times = [name for name, array in vectors.items() if _is_time_vector(name, array, options)]
    if options.dims is not None:
        dims = resolve_axis_names(first.shape, options.dims, "the array")
        time_dim = find_dim(dims, TIME_NAMES)
    else:
        time_axis = _infer_time_axis(first, matches, times) if time_axis is None else time_axis
        dims = _infer_dims(first, matches, times, time_axis)
        time_dim = dims[time_axis]
    coords = {}
    for dim, stored_dim, axis_matches in zip(dims, first.dims, matches, strict=True):
        is_time = dim == time_dim
        step = arrays.get("dt" if is_time else f"d{dim}")
        for name in axis_matches:
            if name == stored_dim or (name in times if is_time else get_basename(name) == dim):
                values, attrs = vectors[name].values, dict(vectors[name].attrs)
                if is_time and dim.lower() not in TIME_NAMES:
                    attrs["axis"] = "T"
                # pandas has no float16 index.
                coords[dim] = (dim, values.astype(float) if values.dtype == "f2" else values, attrs)
                break
        else:
            if step is not None and not step.ndim and step.dtype.kind in "fiu" and step > 0:
                coords[dim] = (dim, float(step) * np.arange(first.sizes[stored_dim]), {})
    variables = {}
    for name, (array, _) in zip(map(get_basename, names), selected, strict=True):
        array.dims = dims
        variables[f"{name} data" if name in dims else name] = array
    return xr.Dataset(variables, coords)


def _drop_singleton_axes(
    array: Any, vectors: Mapping[str, Any], options: ReadOptions
) -> tuple[Any, int | None]:
    """Return a squeezed copy, and its time axis if ``time_axis`` indexes the stored shape."""
    if options.dims is not None and len(options.dims) == array.ndim:
        return array.copy(deep=False), None
    if options.time_axis is None or options.time_axis in vectors:
        return array.squeeze(), None
    time_dim = array.dims[resolve_axis(options.time_axis, [None] * array.ndim)]
    array = array.squeeze([dim for dim in array.dims if array.sizes[dim] == 1 and dim != time_dim])
    return array, array.dims.index(time_dim)


def _infer_time_axis(array: Any, matches: list[list[str]], times: list[str]) -> int:
    time_axes = [axis for axis, names in enumerate(matches) if set(names) & set(times)]
    unmatched_axes = [
        axis for axis, names in enumerate(matches) if not any(map(is_space_name, names))
    ]
    if array.ndim == 1:
        return 0
    if len(time_axes or unmatched_axes) == 1:
        return (time_axes or unmatched_axes)[0]
    if array.ndim == 2 and not time_axes and unmatched_axes:
        require_time_first(array)
        return 0
    raise ChaoscastError(
        f"cannot infer the time axis of its array of shape {array.shape}; set time_axis "
        "(--time-axis), or name all axes with dims (--dims)"
    )


def _infer_dims(
    array: Any, matches: list[list[str]], times: list[str], time_axis: int
) -> tuple[str, ...]:
    dims: list[str] = []
    for axis, names in enumerate(matches):
        if axis == time_axis:
            dims.append(get_basename(names[0]) if array.dims[axis] in names else "time")
            continue
        names = [get_basename(name) for name in sorted(names) if name not in times]
        names = [name for name in names if name not in dims]
        if not names and array.ndim > 2:
            raise ChaoscastError(
                f"axis {axis} of its array of shape {array.shape} could be trajectories or space; "
                "name all axes with dims (--dims)"
            )
        dims.append(names[0] if names else "x")
    return tuple(dims)
