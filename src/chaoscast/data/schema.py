"""The description of a dataset against which every other input is aligned and checked."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, get_args

import numpy as np

from chaoscast.data.labels import (
    CoordinatePair,
    find_column_dim,
    find_permutation,
    format_values,
    infer_coordinate_spacing,
    is_same_coordinate,
    pair_coordinates,
    read_axis_labels,
)
from chaoscast.data.metadata import ArrayMetadata
from chaoscast.data.time_axis import is_same_step
from chaoscast.data.units import is_same_unit
from chaoscast.errors import ChaoscastError, require_choice, require_flag, require_number
from chaoscast.geometry.grid import AxisLabels, Coordinate, CoordinateKind, Grid

Spacing = tuple[float | None, ...]
# Which coordinates may differ from a schema's: none, those of uniform axes, or all.
DomainPolicy = Literal["same", "uniform", "any"]
MODEL_NAME = "the model"


@dataclass(frozen=True, eq=False)
class Schema:
    """Grid, labels, units and steps of a model's training data, or of a reference dataset."""

    grid: Grid
    axis_labels: AxisLabels
    dt: float | None = None
    spacing: Spacing = ()
    skips_weekends: bool | None = None
    forcing_labels: dict[str, AxisLabels] = field(default_factory=dict)  # by forcing name
    name: str = MODEL_NAME  # in error messages

    def align_metadata(
        self, metadata: ArrayMetadata, name: str, domain: DomainPolicy
    ) -> tuple[ArrayMetadata, AxisLabels]:
        """Return the metadata of a labeled input with its permutations, and its checked labels."""
        expected, actual = self.axis_labels, read_axis_labels(metadata)
        pairs = pair_coordinates(expected.coordinates, actual.coordinates)
        permutations = {
            dim: find_permutation([pair for pair in pairs if pair[0].axes == (axis,)])
            for axis, dim in enumerate(metadata.space_dims)
        }
        column_dim = find_column_dim(metadata)
        if (
            expected.columns
            and (columns := metadata.get_internal_coordinate(column_dim)) is not None
        ):
            permutations[column_dim] = find_column_order(expected.columns, columns)
        if reordered := {dim: x for dim, x in permutations.items() if x is not None}:
            metadata = replace(metadata, permutations=reordered)
            actual = read_axis_labels(metadata)
        self.check_columns(actual, name)
        # Another grid shape is reported by the caller, which knows whether it is allowed.
        is_same_shape = metadata.shape == self.grid.shape
        if len(metadata.shape) == len(self.grid.shape) and (is_same_shape or domain != "same"):
            self._check_coordinates(actual, name, domain)
        return metadata, actual

    def check_columns(self, actual: AxisLabels, name: str) -> None:
        """Require the same column names and units."""
        expected = self.axis_labels
        if expected.columns and actual.columns and actual.columns != expected.columns:
            raise self._build_error(name, "the variables", actual.columns, expected.columns)
        count = max(len(actual.units), len(expected.units))
        if {len(actual.units), len(expected.units)} <= {1, count}:
            units = (np.broadcast_to(x.units, count) for x in (actual, expected))
            if not all(map(is_same_unit, *units, strict=True)):
                raise self._build_error(name, "the units", actual.units, expected.units)

    def check_spacing(self, spacing: Spacing, name: str) -> None:
        """Require the same spacing along each axis where both are known."""
        for actual, expected in zip(spacing, self.spacing, strict=False):
            if actual and expected and not is_same_step(actual, expected):
                remedy = ": transfer it to the new domain first, or pass check_spacing=False"
                raise ChaoscastError(
                    f"{name} has spacing {actual:g}, and {self.name} has spacing {expected:g}"
                    + (remedy if self.name == MODEL_NAME else "")
                )

    def _check_coordinates(self, actual: AxisLabels, name: str, domain: DomainPolicy) -> None:
        expected = self.axis_labels
        pairs = pair_coordinates(expected.coordinates, actual.coordinates)
        mismatches = [pair for pair in pairs if not is_same_coordinate(pair[0], pair[1].values)]
        for reference, coordinate in pairs:
            is_geographic = reference.kind in ("latitude", "longitude")
            if not (is_geographic or is_same_unit(reference.units, coordinate.units)):
                subject = f"the coordinate {coordinate.name} in"
                raise self._build_error(name, subject, coordinate.units, reference.units)
        for pair in mismatches:
            if _must_match_labels(pair, expected.is_table or actual.is_table):
                raise self._build_mismatch_error(name, pair)
        for axis, spacing in enumerate(self.spacing):
            uneven = actual.find_nonuniform_coordinate(axis)
            if spacing and uneven and not expected.find_nonuniform_coordinate(axis):
                raise ChaoscastError(
                    f"{name} has the non-uniform coordinate {uneven.name} "
                    f"{format_values(uneven.values)}, and {self.name} has the uniform spacing "
                    f"{spacing:g}; interpolate it to a uniform grid"
                )
        matched_axes = {a.axes for a, b in pairs if not a.is_auxiliary}
        matched_axes -= {a.axes for a, _ in mismatches}
        for axis, signs in enumerate(zip(actual.directions, expected.directions, strict=False)):
            if signs[0] * signs[1] < 0 and (axis,) not in matched_axes:
                raise ChaoscastError(
                    f"the coordinate {actual.axes[axis]} of {name} "
                    f"{'rises' if signs[0] > 0 else 'falls'}, unlike that of {self.name}: "
                    "reverse that axis"
                )
        if domain == "same":
            self.check_spacing(infer_grid_spacing(actual), name)
        for pair in mismatches:
            if domain == "same" or (domain == "uniform" and not pair[0].is_uniform):
                raise self._build_mismatch_error(name, pair)

    def _build_error(self, name: str, subject: str, actual: Any, expected: Any) -> ChaoscastError:
        return ChaoscastError(
            f"{name} has {subject} {format_values(actual)}, where {format_values(expected)} "
            f"are expected by {self.name}"
        )

    def _build_mismatch_error(self, name: str, pair: CoordinatePair) -> ChaoscastError:
        expected, actual = pair
        subject = f"the {actual.name} coordinates"
        error = self._build_error(name, subject, actual.values, expected.values)
        return ChaoscastError(f"{error}; to match by position, drop or reassign them")

    def merge_labels(self, actual: AxisLabels, shape: Any, domain: DomainPolicy) -> AxisLabels:
        """Return the labels of a checked input, completed by those of the schema."""
        expected = self.axis_labels
        inherited = expected.coordinates if shape == self.grid.shape else ()
        if domain == "same":
            coordinates = inherited or actual.coordinates
        else:
            coordinates = actual.coordinates or tuple(
                x for x in inherited if x.kind == "identifier"
            )
        return replace(
            expected if expected.axes else actual,
            columns=expected.columns or actual.columns,
            coordinates=coordinates,
            units=expected.units if any(expected.units) else actual.units,
        )

    def to_json(self) -> dict[str, Any]:
        """Return the model file's entries, apart from the grid."""
        return {
            "naming": _serialize_labels(self.axis_labels),
            "dt": self.dt,
            "spacing": self.spacing,
            "skips_weekends": self.skips_weekends,
            "forcing_labels": {k: _serialize_labels(v) for k, v in self.forcing_labels.items()},
        }

    @classmethod
    def from_json(cls, entries: dict[str, Any], grid: Grid) -> Self:
        """Validate the entries of a model file. Format 1 has only naming, dt and spacing."""
        steps = zip(entries["spacing"], grid.shape, strict=True)
        skips_weekends, forcings = entries.get("skips_weekends"), entries.get("forcing_labels", {})
        return cls(
            grid,
            _parse_labels(entries["naming"], grid),
            _require_step("dt", entries["dt"]),
            tuple(_require_step("spacing", step) for step, _ in steps),
            None if skips_weekends is None else require_flag("skips_weekends", skips_weekends),
            {str(name): _parse_labels(labels, grid) for name, labels in forcings.items()},
        )


def find_column_order(expected: Any, actual: Any) -> Any:
    """Return the indices that put column names in the expected order, as `find_permutation`."""
    first, second = (Coordinate("", (), np.array(list(map(str, x)))) for x in (expected, actual))
    return find_permutation([(first, second)])


def infer_grid_spacing(labels: AxisLabels) -> Spacing:
    """Return the spacing of each space axis that has a uniform index coordinate."""
    indexes = {x.axes[0]: x for x in labels.coordinates if not x.is_auxiliary}
    axes = range(len(labels.axes))
    return tuple(infer_coordinate_spacing(indexes[i]) if i in indexes else None for i in axes)


def _must_match_labels(pair: CoordinatePair, is_table: bool) -> bool:
    """Whether differing coordinates are other columns, rather than another domain."""
    expected, actual = pair
    is_identifier = expected.kind == actual.kind == "identifier" and not expected.is_auxiliary
    is_resized_line = expected.values.shape != actual.values.shape and not is_table
    return is_identifier and not is_resized_line


def _serialize_labels(labels: AxisLabels) -> dict[str, Any]:
    coordinates = [x._asdict() | {"values": x.values.tolist()} for x in labels.coordinates]
    return vars(labels) | {"coordinates": coordinates}


def _parse_labels(entries: dict[str, Any], grid: Grid) -> AxisLabels:
    return AxisLabels(
        tuple(map(str, entries["axes"])),
        tuple(map(int, entries["directions"])),
        tuple(map(str, entries["columns"])),
        bool(entries["is_table"]),
        tuple(_parse_coordinate(entry, grid) for entry in entries.get("coordinates", ())),
        tuple(map(str, entries.get("units", ()))),
    )


def _parse_coordinate(entry: dict[str, Any], grid: Grid) -> Coordinate:
    name, axes, values = (
        str(entry["name"]),
        tuple(map(int, entry["axes"])),
        np.array(entry["values"]),
    )
    shape = tuple(size for axis, size in enumerate(grid.shape) if axis in axes)
    is_auxiliary, is_uniform = (require_flag(x, entry[x]) for x in ("is_auxiliary", "is_uniform"))
    is_valid = len(axes) == len(shape) >= 1 and (is_auxiliary or len(axes) == 1)
    if not is_valid or values.shape != shape or values.dtype.kind not in "fiuU":
        raise ChaoscastError(f"it is damaged: the coordinate {name} does not fit the grid {grid}")
    kind: Any = require_choice("kind", entry["kind"], get_args(CoordinateKind))
    return Coordinate(name, axes, values, kind, str(entry["units"]), is_auxiliary, is_uniform)


def _require_step(name: str, value: Any) -> float | None:
    return None if value is None else require_number(name, value, greater_than=0)
