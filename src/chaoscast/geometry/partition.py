"""A tiling as index tables. A single reservoir is one tile with no halo."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from chaoscast.errors import ChaoscastError
from chaoscast.geometry.grid import Grid
from chaoscast.geometry.mesh import Mesh
from chaoscast.geometry.tiling import Tiling, TilingLike, broadcast_setting

IndexArray = NDArray[np.intp]


@dataclass(frozen=True)
class TiledAxis:
    point_count: int
    size: int
    halo: int
    boundary: str

    @property
    def window_length(self) -> int:
        return self.size + 2 * self.halo

    @property
    def tile_count(self) -> int:
        return math.ceil(self.point_count / self.size)

    def compute_interior(self) -> IndexArray:
        """The indices within a window of the points that its tile predicts."""
        return self.halo + np.arange(self.size)

    def compute_owners(self) -> tuple[IndexArray, IndexArray]:
        """For each point, the tile that predicts it and its index among that tile's outputs."""
        owners = np.arange(self.point_count) // self.size
        return owners, np.arange(self.point_count) - self.compute_origins()[owners]

    def compute_origins(self, shift: int = 0) -> IndexArray:
        """Each tile's first point. If tiles do not divide the axis, the last overlaps another."""
        last = max(self.point_count - self.size, 0)
        origins = np.minimum(np.arange(0, self.point_count, self.size), last) + shift
        return origins if self.boundary == "periodic" else np.minimum(origins, last)

    def compute_windows(self, shift: int) -> IndexArray:
        """(tile, input) indices along the axis, with -1 beyond a fixed boundary."""
        index = self.compute_origins(shift)[:, None] + np.arange(-self.halo, self.size + self.halo)
        if self.boundary == "periodic":
            return index % self.point_count
        if self.boundary == "fixed":
            return np.where((index >= 0) & (index < self.point_count), index, -1)
        period = max(2 * self.point_count - 2, 1)
        return np.minimum(index % period, -index % period)

    def compute_mirror(self) -> IndexArray:
        index = np.arange(self.point_count)
        return -index % self.point_count if self.boundary == "periodic" else index[::-1]


@dataclass(frozen=True)
class ReorderedAxis(TiledAxis):
    """The tiles of a line whose points are stored in another order."""

    mesh: Mesh

    def compute_owners(self) -> tuple[IndexArray, IndexArray]:
        (owners, offsets), ranks = super().compute_owners(), np.argsort(self.mesh.order)
        return owners[ranks], offsets[ranks]

    def compute_windows(self, shift: int) -> IndexArray:
        return np.append(self.mesh.order, -1)[super().compute_windows(shift)]

    def compute_mirror(self) -> IndexArray:
        return self.mesh.order[super().compute_mirror()][np.argsort(self.mesh.order)]


@dataclass(frozen=True)
class ClusteredAxis(TiledAxis):
    """Clusters of ``size`` points. A window is a cluster, then the ``halo`` nearest points."""

    mesh: Mesh

    @property
    def window_length(self) -> int:
        return self.size + self.halo

    @cached_property
    def _order(self) -> IndexArray:
        return self.mesh.sort_into_clusters(self.size)

    @cached_property
    def windows(self) -> IndexArray:
        """(tile, input) point indices, with -1 where the mesh has too few points."""
        windows = np.full((self.tile_count, self.window_length), -1)
        for tile, window in enumerate(windows):
            members = self._order[tile * self.size : (tile + 1) * self.size]
            # An incomplete last cluster takes its nearest points, and so overlaps other tiles.
            nearest = self.mesh.find_nearest_points(members, len(window) - len(members))
            window[: len(members) + len(nearest)] = np.concatenate([members, nearest])
        return windows

    def compute_interior(self) -> IndexArray:
        return np.arange(self.size)

    def compute_owners(self) -> tuple[IndexArray, IndexArray]:
        return np.divmod(np.argsort(self._order), self.size)

    def compute_windows(self, shift: int) -> IndexArray:
        return self.windows


def _build_axes(tiling: TilingLike, grid: Grid) -> list[TiledAxis]:
    if not isinstance(tiling, Tiling):  # a single reservoir reads the points in the stored order
        return [TiledAxis(count, count, 0, "periodic") for count in grid.shape]
    if tiling.shared and grid.is_unstructured:
        raise ChaoscastError(
            "the tiling has shared=True; expected shared=False, because the points are on an "
            "unstructured mesh"
        )
    values = (broadcast_setting(tiling, x, len(grid.shape)) for x in ("size", "halo", "boundary"))
    rows = list(zip(grid.shape, *values, strict=True))
    if grid.mesh is None:
        return [TiledAxis(*row) for row in rows]
    ((point_count, size, halo, boundary),) = rows
    axis_type = ReorderedAxis if grid.mesh.is_line else ClusteredAxis
    return [axis_type(point_count, size, halo, boundary, grid.mesh)]


def _ravel_product(indices: list[IndexArray], shape: list[int]) -> IndexArray:
    """Flat indices of the Cartesian product of one index array for each axis."""
    return np.ravel(np.ravel_multi_index(np.ix_(*indices), shape))


class Partition:
    """The tables of one tiling on one grid. Points, tiles and inputs are numbered in C order.

    A group is a set of tiles with the same weights: all of them if shared, and otherwise one.
    """

    def __init__(self, tiling: TilingLike, grid: Grid) -> None:
        shape, variable_count = grid.shape, grid.variable_count
        self.axes = axes = _build_axes(tiling, grid)
        self.grid, self.point_count = grid, grid.point_count
        self.window_shape = [axis.window_length for axis in axes]
        field_count = variable_count + grid.forcing_field_count
        self.input_count = field_count * math.prod(self.window_shape) + grid.forcing_series_count
        self.output_count = variable_count * math.prod(axis.size for axis in axes)
        tile_counts = [axis.tile_count for axis in axes]
        self.tile_count = math.prod(tile_counts)
        self.group_count = 1 if isinstance(tiling, Tiling) and tiling.shared else self.tile_count

        def ravel_variables(indices: list[IndexArray], sizes: list[int]) -> IndexArray:
            return _ravel_product([np.arange(variable_count), *indices], [variable_count, *sizes])

        owners, offsets = map(list, zip(*(axis.compute_owners() for axis in axes), strict=True))
        # For each point, the tile that predicts it and its index among that tile's outputs.
        self.owner_tile = np.tile(_ravel_product(owners, tile_counts), variable_count)
        self.output_index = ravel_variables(offsets, [axis.size for axis in axes])
        interior = [axis.compute_interior() for axis in axes]
        self.predicted_inputs = ravel_variables(interior, self.window_shape)
        self.mirror_index = ravel_variables([axis.compute_mirror() for axis in axes], list(shape))

    def build_windows(self, shift_count: int = 1) -> IndexArray:
        """(tile, input) column indices; ``column_count`` beyond a fixed edge and under the mask.

        With several shifts, the tiling is repeated at that many offsets within a tile.
        """
        return np.concatenate([self._build_shifted(i / shift_count) for i in range(shift_count)])

    def _build_shifted(self, fraction: float) -> IndexArray:
        grid = self.grid
        index = np.arange(grid.variable_count + grid.forcing_field_count)[None]
        is_outside = np.zeros(index.shape, bool)
        for axis in self.axes:
            windows = axis.compute_windows(int(fraction * axis.size + 1e-9))[None, :, None, :]
            shape = (len(index) * windows.shape[1], -1)
            index = (index[:, None, :, None] * axis.point_count + windows).reshape(shape)
            is_outside = (is_outside[:, None, :, None] | (windows < 0)).reshape(shape)
        is_masked = np.pad(grid.is_masked, (0, grid.column_count - grid.point_count))[index]
        series = np.arange(grid.column_count - grid.forcing_series_count, grid.column_count)
        index = np.where(is_outside | is_masked, grid.column_count, index)
        return np.hstack([index, np.tile(series, (len(index), 1))])


get_partition = lru_cache(maxsize=32)(Partition)
