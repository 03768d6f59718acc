"""The shape, mask and labels of one snapshot."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chaoscast.errors import require_integer
from chaoscast.geometry.mesh import Mesh

MIN_GRID_POINTS = 12  # fewer points count as unrelated series


@dataclass(frozen=True)
class Grid:
    """Points are numbered variable by variable, and within a variable in C order."""

    shape: tuple[int, ...]
    variable_count: int = 1
    mask: bytes = b""  # a bit for each point, set where there is never a value; or empty
    # Forcing columns follow the points in a row: fields on this grid, then scalar series.
    forcing_field_count: int = 0
    forcing_series_count: int = 0
    mesh: Mesh | None = None  # the positions of the points of a single, unordered axis

    @property
    def point_count(self) -> int:
        return self.variable_count * math.prod(self.shape)

    @property
    def column_count(self) -> int:
        """The number of points and forcing columns."""
        field_columns = self.forcing_field_count * math.prod(self.shape)
        return self.point_count + field_columns + self.forcing_series_count

    @property
    def snapshot_shape(self) -> tuple[int, ...]:
        return (self.variable_count, *self.shape) if self.variable_count > 1 else self.shape

    @property
    def is_unstructured(self) -> bool:
        """Whether the points have a mesh that is not a line, and so no two tiles are congruent."""
        return self.mesh is not None and not self.mesh.is_line

    def sort_points(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Return rows (time, point) with the points of each variable in the order of the mesh."""
        if self.mesh is None:
            return rows
        values = rows.reshape(len(rows), self.variable_count, *self.shape)
        return values[..., self.mesh.order].reshape(rows.shape)

    @cached_property
    def is_masked(self) -> NDArray[np.bool_]:
        """The mask, as a flag for each point."""
        if not self.mask:
            return np.zeros(self.point_count, bool)
        bits = np.frombuffer(self.mask, np.uint8)
        return np.unpackbits(bits, count=self.point_count).astype(bool)

    def to_json(self) -> dict[str, Any]:
        """Return the model file's entries, apart from the mask and the forcing columns."""
        mesh = {"mesh": self.mesh.positions.astype(int).tolist()} if self.mesh else {}
        return {"shape": self.shape, "variables": self.variable_count} | mesh

    @classmethod
    def from_json(cls, entries: dict[str, Any]) -> Grid:
        shape = tuple(require_integer("the grid", size) for size in entries["shape"])
        mesh = Mesh.from_json(entries["mesh"], shape) if "mesh" in entries else None
        return cls(shape, require_integer("variables", entries["variables"]), mesh=mesh)

    def __str__(self) -> str:
        suffix = f" with {self.variable_count} variables" if self.variable_count > 1 else ""
        if self.mesh:
            suffix += " on a reordered line" if self.mesh.is_line else " on a mesh"
        return f"{self.shape}{suffix}"


def pack_mask(is_missing: NDArray[np.bool_]) -> bytes:
    """Pack a flag for each point into a grid's ``mask``."""
    return np.packbits(is_missing).tobytes() if is_missing.any() else b""


CoordinateKind = Literal["latitude", "longitude", "identifier", "position"]


class Coordinate(NamedTuple):
    """Numbers or strings that label one space axis, or each point of several axes."""

    name: str
    axes: tuple[int, ...]  # the space axis of each dimension of ``values``
    values: NDArray[Any]
    kind: CoordinateKind = "identifier"
    units: str = ""
    is_auxiliary: bool = False  # not the index of its axis, such as the latitude of each station
    is_uniform: bool = True  # False if it shows that the points of its axis are unevenly spaced


@dataclass(frozen=True, eq=False)
class AxisLabels:
    """The labels by which other data is aligned with a dataset. Each is empty if unknown."""

    axes: tuple[str, ...] = ()
    directions: tuple[int, ...] = ()  # of each axis: 1 ascending, -1 descending, 0 unknown
    columns: tuple[str, ...] = ()  # names of the variables, or of a table's columns
    is_table: bool = False  # whether adjacent points are unrelated
    coordinates: tuple[Coordinate, ...] = ()
    units: tuple[str, ...] = ()  # of each column, or one entry for all

    def find_nonuniform_coordinate(self, axis: int) -> Coordinate | None:
        """Return a coordinate that shows a space axis to be unevenly spaced, if there is one."""
        return next((x for x in self.coordinates if x.axes == (axis,) and not x.is_uniform), None)
