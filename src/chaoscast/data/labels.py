"""Extraction of the labels of an array, and comparison of coordinates."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chaoscast.data.metadata import VARIABLE_NAMES, ArrayMetadata
from chaoscast.data.tables import COLUMN_DIM
from chaoscast.data.time_axis import STEP_TOLERANCE, format_label, infer_spacing
from chaoscast.geometry.grid import AxisLabels, Coordinate, CoordinateKind

CoordinatePair = tuple[Coordinate, Coordinate]  # expected, actual
_MIN_NUMBERED_COLUMNS = 8
_DEFAULT_NAMES = ("None", "0", "value")  # of a series that the user did not name
_GEOGRAPHIC_PATTERNS: dict[CoordinateKind, str] = {
    "latitude": "lat|latitude|degrees?_?n(orth)?",
    "longitude": "lon|longitude|degrees?_?e(ast)?",
}


def classify_coordinate(name: Any, variable: Any) -> CoordinateKind:
    """Classify an xarray coordinate by its values, name, units and standard name."""
    if variable.dtype.kind not in "fiu":
        # Headers such as "x=0.25" are positions.
        return "position" if re.search(r"\d\.\d", str(variable.values.flat[-1])) else "identifier"
    words = name, variable.attrs.get("units"), variable.attrs.get("standard_name")
    for kind, pattern in _GEOGRAPHIC_PATTERNS.items():
        if any(re.fullmatch(pattern, str(word), re.IGNORECASE) for word in words):
            return kind
    is_irregular = variable.ndim == 1 and variable.dtype.kind != "f"
    is_irregular = is_irregular and (name == COLUMN_DIM or not infer_spacing(variable.values))
    return "identifier" if is_irregular else "position"


def read_coordinate(name: Any, variable: Any, dims: Sequence[Any]) -> Coordinate:
    """Read an xarray coordinate whose dimensions are among the space dimensions ``dims``."""
    axes = tuple(axis for axis, dim in enumerate(dims) if dim in variable.dims)
    values = variable.values.transpose([variable.dims.index(dims[axis]) for axis in axes])
    if values.dtype.kind not in "fiu":
        values = np.array([str(value) for value in values.flat]).reshape(values.shape)
    kind, units = classify_coordinate(name, variable), str(variable.attrs.get("units", ""))
    return Coordinate(str(name), axes, values.copy(), kind, units, name not in dims)


def infer_coordinate_spacing(coordinate: Coordinate) -> float | None:
    """Return the spacing of a one-dimensional coordinate. Longitudes may wrap around."""
    spacing = infer_spacing(coordinate.values)
    if spacing is None and coordinate.kind == "longitude":
        return infer_spacing(np.unwrap(coordinate.values.astype(np.float64), period=360))
    return spacing


def _is_uniform(coordinate: Coordinate) -> bool:
    is_position = coordinate.kind in _GEOGRAPHIC_PATTERNS or coordinate.name in ("x", "y", "z")
    values = coordinate.values
    if values.ndim > 1 or _is_text(coordinate) or (coordinate.is_auxiliary and not is_position):
        return True
    return bool((values == values[0]).all() or infer_coordinate_spacing(coordinate))


def _is_text(coordinate: Coordinate) -> bool:
    return coordinate.values.dtype.kind == "U"


def _is_numbered(labels: Sequence[str]) -> bool:
    """Whether labels such as u0, u1, ... number the points of a line."""
    matches = [re.fullmatch(r"(.*?)(\d+(?:\.\d+)?)(\D*)", label) for label in labels]
    parts = [match.groups() for match in matches if match]
    if len(parts) < max(len(labels), _MIN_NUMBERED_COLUMNS) or len({x[::2] for x in parts}) > 1:
        return False
    return infer_spacing(np.array([float(x[1]) for x in parts])) is not None


def find_column_dim(metadata: ArrayMetadata) -> Any:
    """Return the dimension of the variables, or else the first space dimension of strings."""
    if metadata.variable_dim is not None:
        return metadata.variable_dim
    pairs = ((dim, metadata.get_coordinate(dim)) for dim in metadata.space_dims)
    return next((dim for dim, x in pairs if x is not None and x.dtype.kind not in "fiu"), None)


def read_axis_labels(metadata: ArrayMetadata) -> AxisLabels:
    """Return the labels of a labeled array, in the internal order."""
    dims, coordinates = metadata.space_dims, []
    for name, variable in metadata.labels.variables.items():
        if variable.ndim and set(variable.dims) <= set(dims) and name != "units":
            coordinate = read_coordinate(name, variable, dims)
            values = metadata.select_points(coordinate.values, [dims[i] for i in coordinate.axes])
            coordinate = coordinate._replace(values=values)
            coordinates.append(coordinate._replace(is_uniform=_is_uniform(coordinate)))
    directions, table_dims = [0] * len(dims), []
    for coordinate in (x for x in coordinates if not x.is_auxiliary):
        (axis,), values = coordinate.axes, coordinate.values
        if not _is_text(coordinate):
            directions[axis] = int(values[-1] > values[0]) - int(values[-1] < values[0])
        elif not _is_numbered(values.tolist()):
            table_dims.append(dims[axis])
    column_dim = find_column_dim(metadata)
    columns = () if dims else _read_series_name(metadata)
    if column_dim in (metadata.variable_dim, *table_dims):
        names = metadata.get_internal_coordinate(column_dim)
        columns = columns if names is None else tuple(map(str, names))
    return AxisLabels(
        axes=tuple(map(str, dims)),
        directions=tuple(directions),
        columns=columns,
        is_table=bool(table_dims),
        coordinates=tuple(coordinates),
        units=_read_units(metadata, column_dim),
    )


def _read_series_name(metadata: ArrayMetadata) -> tuple[str, ...]:
    """Return the label of a single column, if it has one."""
    variables = metadata.labels.variables
    keys = (key for key in (COLUMN_DIM, *VARIABLE_NAMES) if key in variables)
    name = next((variables[x].values.item() for x in keys if variables[x].size == 1), metadata.name)
    return () if str(name) in _DEFAULT_NAMES else (str(name),)


def _read_units(metadata: ArrayMetadata, column_dim: Any) -> tuple[str, ...]:
    variables = metadata.labels.variables
    if metadata.variable_attrs is not None:
        units = [attrs.get("units", "") for attrs in metadata.variable_attrs.values()]
    elif "units" in variables and variables["units"].dims == (column_dim,):
        units = variables["units"].values.tolist()
    else:
        units = [metadata.labels.attrs.get("units", "")]
    order = metadata.permutations.get(column_dim, range(len(units))) if len(units) > 1 else [0]
    return tuple(str(units[index]).strip() for index in order)


def pair_coordinates(
    expected: Sequence[Coordinate], actual: Sequence[Coordinate]
) -> list[CoordinatePair]:
    """Pair the index coordinates by axis, and the auxiliary ones by name or geographic kind."""

    def get_key(x: Coordinate) -> tuple[Any, ...]:
        return x.axes, x.is_auxiliary and (x.kind if x.kind in _GEOGRAPHIC_PATTERNS else x.name)

    pairs = []
    for reference in expected:
        matches = [x for x in actual if get_key(x) == get_key(reference)]
        pair = reference, next((x for x in matches if x.name == reference.name), reference)
        if pair[1] is reference and matches:
            pair = reference, matches[0]
        if matches and _is_text(pair[0]) == _is_text(pair[1]):
            pairs.append(pair)
        elif matches and all(_is_text(x) or _is_integer_id(x) for x in pair):
            first, second = (x._replace(values=x.values.astype(str)) for x in pair)
            pairs.append((first, second))
    return pairs


def _is_integer_id(coordinate: Coordinate) -> bool:
    """Whether a coordinate holds identifiers other than pandas' default of 0, 1, ..."""
    values = coordinate.values
    return coordinate.kind == "identifier" and not np.array_equal(
        np.sort(values), range(len(values))
    )


def is_same_coordinate(expected: Coordinate, values: NDArray[Any]) -> bool:
    """Whether ``values`` equal a coordinate to within rounding; longitudes modulo 360."""
    if values.shape != expected.values.shape:
        return False
    if (is_equal := np.array_equal(expected.values, values)) or _is_text(expected):
        return is_equal
    reference = expected.values.astype(np.float64)
    errors = values - reference
    if expected.kind == "longitude":
        errors = (errors + 180) % 360 - 180
    levels = np.unique(reference[np.isfinite(reference)])
    step = np.diff(levels).min() if len(levels) > 1 else 0
    tolerance = STEP_TOLERANCE * step + 1e-6 * np.abs(levels).max(initial=0)
    if not expected.is_auxiliary:
        tolerance = min(tolerance, 0.4 * step)
    return bool(((np.abs(errors) <= tolerance) | (np.isnan(reference) & np.isnan(values))).all())


def find_permutation(pairs: Sequence[CoordinatePair]) -> NDArray[np.intp] | None:
    """Return the indices that reorder one axis to match the expected coordinates.

    The result is None if they match already, or if no unique permutation makes them match.
    """
    pairs = [pair for pair in pairs if not pair[0].is_auxiliary] or pairs
    if any(a.values.shape != b.values.shape for a, b in pairs):
        return None
    if all(is_same_coordinate(expected, actual.values) for expected, actual in pairs):
        return None
    expected_keys, actual_keys = (
        [np.round(x.values + 0.0, 3) % 360 if x.kind == "longitude" else x.values for x in side]
        for side in zip(*pairs, strict=True)
    )
    if len(set(zip(*expected_keys, strict=True))) < len(expected_keys[0]):
        return None
    indices = np.lexsort(actual_keys)[np.argsort(np.lexsort(expected_keys))]
    is_match = all(is_same_coordinate(a, b.values[indices]) for a, b in pairs)
    return indices if is_match else None


def format_values(values: Any) -> str:
    """Format labels for an error message, with the middle of a long list omitted."""
    words = [repr(str(x)) if isinstance(x, str) else format_label(x) for x in np.ravel(values)]
    return f"[{', '.join(words if len(words) <= 12 else [*words[:4], '...', *words[-2:]])}]"
