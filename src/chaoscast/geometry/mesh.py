"""The positions of points that lie along one space axis in no spatial order."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from chaoscast.errors import ChaoscastError

IndexArray = NDArray[np.intp]
MAX_DIMENSION_COUNT = 6
# Integer positions have exact squared distances, so every platform builds the same tiles.
_MAX_POSITION = 2**24


@dataclass(frozen=True)
class Mesh:
    """Integer positions, as hashable bytes. With one dimension, they only order a line or ring."""

    packed_positions: bytes
    dimension_count: int

    @classmethod
    def from_positions(cls, positions: NDArray[Any]) -> Self:
        """Quantize finite positions (point, dimension), which have one unit for all dimensions."""
        offsets = positions - positions.min(axis=0)
        integers = np.rint(offsets / (offsets.max() or 1) * _MAX_POSITION)
        return cls(integers.astype("<i4").tobytes(), positions.shape[1])

    @classmethod
    def from_order(cls, order: IndexArray) -> Self:
        """Build the line that visits the points with the indices ``order``."""
        return cls(np.argsort(order).astype("<i4").tobytes(), 1)

    @classmethod
    def from_json(cls, entry: Any, shape: tuple[int, ...]) -> Self:
        """Validate a model file's ``positions.tolist()`` against the shape of its grid."""
        positions = np.array(entry)
        has_shape = positions.ndim == 2 and positions.shape[:1] == shape
        if not (
            has_shape
            and positions.dtype.kind == "i"
            and positions.shape[1] <= MAX_DIMENSION_COUNT
            and 0 <= positions.min() <= positions.max() <= _MAX_POSITION
        ):
            raise ChaoscastError(f"it is damaged: its mesh does not fit the grid {shape}")
        return cls(positions.astype("<i4").tobytes(), positions.shape[1])

    @cached_property
    def positions(self) -> NDArray[np.float64]:
        """(point, dimension)."""
        integers = np.frombuffer(self.packed_positions, "<i4")
        return integers.reshape(-1, self.dimension_count).astype(np.float64)

    @property
    def is_line(self) -> bool:
        return self.dimension_count == 1

    @cached_property
    def order(self) -> IndexArray:
        """The point indices along the line, or along a space-filling curve."""
        if self.is_line:
            return np.argsort(self.positions[:, 0], kind="stable")
        return self.sort_into_clusters(1)

    def sort_into_clusters(self, size: int) -> IndexArray:
        """Order the points so that each ``size`` consecutive ones are compact, by bisection."""
        order, edges = np.arange(len(self.positions)), np.array([0, len(self.positions)])
        while (counts := np.diff(edges)).max() > size:
            points, starts = self.positions[order], edges[:-1]
            extents = np.maximum.reduceat(points, starts) - np.minimum.reduceat(points, starts)
            parts = np.repeat(np.arange(len(counts)), counts)
            keys = points[np.arange(len(points)), extents.argmax(axis=1)[parts]]
            order = order[np.lexsort((keys, parts))]
            # The first half holds whole clusters, so only the last cluster can be incomplete.
            edges = np.union1d(edges, starts + -(-counts // size) // 2 * size)
        return order

    def find_nearest_points(self, members: IndexArray, count: int) -> IndexArray:
        """Return the ``count`` other points nearest to any of ``members``, or all if fewer."""
        from scipy.spatial import KDTree

        points = self.positions[members]
        rank = min(len(members) + count, len(self.positions))
        radius = self._tree.query(points[0], [rank])[0][0]
        radius += np.linalg.norm(points - points[0], axis=1).max() + 1
        others = np.setdiff1d(self._tree.query_ball_point(points[0], radius), members)
        distances = KDTree(points).query(self.positions[others])[0]
        return others[np.argsort(distances, kind="stable")[:count]]

    def query_neighbors(self, count: int) -> tuple[NDArray[np.float64], IndexArray]:
        """Return distances and indices (point, rank) of each point and its ``count`` nearest."""
        ranks = range(1, min(count + 1, len(self.positions)) + 1)
        return self._tree.query(self.positions, list(ranks))

    @cached_property
    def spacings(self) -> NDArray[np.float64]:
        """The distance from each point to its fourth neighbor, as on a square lattice."""
        return self.query_neighbors(4)[0][:, -1]

    @cached_property
    def _tree(self) -> Any:
        from scipy.spatial import KDTree

        return KDTree(self.positions)

    def __repr__(self) -> str:
        return f"<Mesh of {len(self.positions)} points in {self.dimension_count} dimensions>"
