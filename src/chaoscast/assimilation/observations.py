"""Observed rows, and the linear operator from a field to its sensors."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows
from chaoscast.data.forced_trajectory import get_forcing_values
from chaoscast.geometry.grid import MIN_GRID_POINTS, AxisLabels, Grid
from chaoscast.geometry.partition import IndexArray

_STENCIL_SIZE = 6  # points of the interpolating polynomial along each axis


class Observations(NamedTuple):
    """One trajectory. NaN is a value that was not observed."""

    values: FloatArray  # (time, sensor)
    forcing: FloatArray  # (time, forcing column)

    def select_rows(self, rows: slice) -> Observations:
        return Observations(self.values[rows], self.forcing[rows])


def read_observations(dataset: Dataset) -> list[Observations]:
    """The trajectories of a dataset, with NaN at its masked points."""
    return [
        Observations(
            np.where(dataset.grid.is_masked, np.nan, flatten_rows(x)), get_forcing_values(x)
        )
        for x in dataset.trajectories
    ]


def count_variables(grid: Grid, labels: AxisLabels) -> int:
    """Each field is a variable, and so is each of several unrelated series."""
    has_neighbors = grid.mesh is not None or not labels.is_table
    is_grid = has_neighbors and math.prod(grid.shape) >= MIN_GRID_POINTS
    return grid.variable_count if is_grid else grid.point_count


def is_spatial(dataset: Dataset) -> bool:
    """Whether the points sample fields, rather than unrelated series."""
    return count_variables(dataset.grid, dataset.axis_labels) < dataset.point_count


def get_regular_shape(dataset: Dataset) -> tuple[int, ...] | None:
    """The shape of the grid, if adjacent indices are adjacent in space."""
    return dataset.shape if is_spatial(dataset) and not dataset.grid.mesh else None


def assign_variables(dataset: Dataset) -> IndexArray:
    """For each point, the index of its variable. Each column of a table is a variable."""
    points = np.arange(dataset.point_count)
    return points // math.prod(dataset.shape) if is_spatial(dataset) else points


@dataclass(frozen=True, eq=False)
class Sensors:
    """Without ``matrix``, there is one sensor at each point."""

    nearest_points: IndexArray  # (sensor,)
    variables: IndexArray  # (sensor,): sensors of one variable have the same noise
    matrix: Any = None  # sparse (sensor, point)

    @classmethod
    def create_pointwise(cls, variables: IndexArray) -> Self:
        return cls(np.arange(len(variables)), variables)

    @property
    def variable_count(self) -> int:
        return int(self.variables.max()) + 1

    def observe_fields(self, fields: FloatArray) -> FloatArray:
        """(sensor, column) from (point, column)."""
        return fields if self.matrix is None else self.matrix @ fields

    def scatter_values(self, values: FloatArray, point_count: int) -> FloatArray:
        """(time, point) with each sensor's values at its nearest point, and NaN elsewhere."""
        if self.matrix is None:
            return values
        rows = np.full((len(values), point_count), np.nan)
        rows[:, self.nearest_points] = values
        return rows

    def average_by_variable(self, sums: FloatArray, counts: FloatArray) -> FloatArray:
        """(variable,) from sums and counts (sensor,); NaN for a variable with no count."""
        total, count = (np.bincount(self.variables, x) for x in (sums, counts))
        return np.divide(total, count, out=np.full(len(total), np.nan), where=count > 0)

    def move_to_positions(
        self, indices: FloatArray, grid: Grid, is_periodic: tuple[bool, ...]
    ) -> Self:
        """Sensors of every variable at fractional grid ``indices`` (position, axis)."""
        from scipy import sparse

        count = len(indices)
        cells, weights = np.zeros((count, 1), np.intp), np.ones((count, 1))
        for index, size, wraps in zip(indices.T, grid.shape, is_periodic, strict=True):
            # Beside a mask, only the enclosing cell is certain to hold values.
            nodes, factors = _build_stencil(index, size, wraps, 2 if grid.mask else _STENCIL_SIZE)
            cells = (cells[:, :, None] * size + nodes[:, None]).reshape(count, -1)
            weights = (weights[:, :, None] * factors[:, None]).reshape(count, -1)
        offsets = np.arange(grid.variable_count)[:, None, None] * math.prod(grid.shape)
        points = (offsets + cells).reshape(-1, cells.shape[1])
        weights = np.tile(weights, (grid.variable_count, 1)) * ~grid.is_masked[points]
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)
        rows = np.repeat(np.arange(len(points)), points.shape[1])
        matrix = sparse.csr_array(
            (weights.ravel(), (rows, points.ravel())), (len(points), grid.point_count)
        )
        nearest = points[np.arange(len(points)), weights.argmax(axis=1)]
        return replace(
            self, nearest_points=nearest, variables=self.variables[nearest], matrix=matrix
        )


def _build_stencil(
    indices: FloatArray, size: int, is_periodic: bool, width: int
) -> tuple[IndexArray, FloatArray]:
    """The nodes and weights (position, node) of Lagrange interpolation along one axis."""
    width = min(width, size)
    first = np.floor(indices).astype(np.intp) - (width - 1) // 2
    nodes = (first if is_periodic else first.clip(0, size - width))[:, None] + np.arange(width)
    weights = np.ones(nodes.shape)
    for node in range(width):
        for other in set(range(width)) - {node}:
            weights[:, node] *= (indices - nodes[:, other]) / (node - other)
    return nodes % size, weights
