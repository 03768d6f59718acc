"""Overlapping patches, each analyzed with the sensors near it. Cost is linear in the grid."""

import math
from typing import Any, NamedTuple

import numpy as np

from chaoscast.assimilation.observations import Sensors
from chaoscast.assimilation.state_space import StateSpace
from chaoscast.data.dataset import FloatArray
from chaoscast.geometry.partition import IndexArray, get_partition

_PATCH_SPACING = 0.5  # as a fraction of the radius


class Geometry(NamedTuple):
    """Positions in correlation lengths."""

    positions: FloatArray  # (point, axis), not negative
    periods: FloatArray  # (axis,): the length of a periodic axis, and otherwise 0


class Patches:
    """Padded index tables of the sensors that each patch reads, and the columns that it updates.

    A sensor's weight falls to zero at ``radius``. Neighboring patches are blended, so the
    analysis is continuous in space.
    """

    def __init__(
        self, space: StateSpace, sensors: Sensors, geometry: Geometry, radius: float
    ) -> None:
        from scipy import sparse

        (positions, periods), grid = geometry, space.engine.grid
        extents = np.where(periods > 0, periods, positions.max(axis=0) * (1 + 1e-9) + 1e-9)
        widths = extents / np.ceil(extents / (_PATCH_SPACING * radius))
        boxes = np.unique(np.floor(positions[~grid.is_masked] / widths), axis=0)
        centers, self.count = (boxes + 0.5) * widths, len(boxes)
        near = _find_pairs(centers, positions[sensors.nearest_points], periods, radius)
        self.sensors, weights = _pad_rows(*near[:2], _taper_distances(near[2] / radius), self.count)
        self.sensor_weights = np.sqrt(weights)  # (patch, sensor)
        reach = max(1.0, 0.65 * math.sqrt(len(widths)))  # exceeds half the diagonal of a box
        patches, points, distances = _find_pairs(
            centers / widths, positions / widths, periods / widths, reach
        )
        closeness = np.cos(np.pi / 2 * distances / reach) ** 2
        blend = _map_points_to_columns(space) @ sparse.csr_array(
            (closeness, (points, patches)), (grid.point_count, self.count)
        )
        totals = blend.sum(axis=1)
        # Columns with no position, such as a single reservoir's nodes, get the mean transform.
        self.global_columns = np.flatnonzero(totals == 0)
        entries = blend.tocoo()
        shares = entries.data / np.maximum(totals[entries.row], 1e-300)
        self._columns, shares = _pad_rows(entries.col, entries.row, shares, self.count)
        indices = self._columns.ravel(), np.arange(shares.size)
        self._blend = sparse.csr_array((shares.ravel(), indices), (len(totals), shares.size))
        self._blend.eliminate_zeros()
        is_point = (self._columns < grid.point_count) & (shares > 0)
        self._points, shares = _pad_rows(
            np.nonzero(is_point)[0], self._columns[is_point], shares[is_point], self.count
        )
        indices = self._points.ravel(), np.arange(shares.size)
        self._point_blend = sparse.csr_array(
            (shares.ravel(), indices), (grid.point_count, shares.size)
        )

    def combine_members(self, anomalies: FloatArray, weights: FloatArray) -> FloatArray:
        """``anomalies`` (column, member) times each patch's ``weights`` (patch, member, k)."""
        products = anomalies[self._columns] @ weights
        result = self._blend @ products.reshape(-1, weights.shape[2])
        if self.global_columns.size:
            result[self.global_columns] = anomalies[self.global_columns] @ weights.mean(axis=0)
        return result

    def combine_points(self, anomalies: FloatArray, weights: FloatArray) -> FloatArray:
        """``combine_members`` for anomalies of the points alone."""
        return self._point_blend @ (anomalies[self._points] @ weights).reshape(-1, weights.shape[2])

    def compute_variances(self, anomalies: FloatArray, covariances: FloatArray) -> FloatArray:
        """(point,) from anomalies (point, member) and covariances (patch, member, member)."""
        local = anomalies[self._points]
        return self._point_blend @ np.einsum("pcm,pcm->pc", local @ covariances, local).ravel()


class SinglePatch:
    """The interface of ``Patches`` without localization."""

    count = 1

    def combine_members(self, anomalies: FloatArray, weights: FloatArray) -> FloatArray:
        return anomalies @ weights[0]

    combine_points = combine_members

    def compute_variances(self, anomalies: FloatArray, covariances: FloatArray) -> FloatArray:
        return np.einsum("pm,pm->p", anomalies @ covariances[0], anomalies)


def _find_pairs(
    centers: FloatArray, positions: FloatArray, periods: FloatArray, radius: float
) -> tuple[IndexArray, IndexArray, FloatArray]:
    """The center index, position index and distance of each pair within ``radius``."""
    from scipy.spatial import KDTree

    sizes = np.where(periods > 0, periods, 4 * (positions.max() + centers.max() + radius))
    trees = (KDTree(x % sizes, boxsize=sizes) for x in (centers, positions))
    pairs = next(trees).sparse_distance_matrix(next(trees), radius, output_type="ndarray")
    return pairs["i"], pairs["j"], pairs["v"]


def _taper_distances(distances: FloatArray) -> FloatArray:
    """A bell that is 1 at distance 0, and reaches 0 smoothly at distance 1."""
    return (1 - distances**2) ** 4


def _pad_rows(
    rows: IndexArray, indices: IndexArray, weights: FloatArray, row_count: int
) -> tuple[IndexArray, FloatArray]:
    """Tables (row, entry) of the indices and weights in each row, padded with zero weights."""
    order, counts = np.lexsort((indices, rows)), np.bincount(rows, minlength=row_count)
    is_used = np.arange(max(1, int(counts.max()))) < counts[:, None]
    index_table, weight_table = np.zeros(is_used.shape, np.intp), np.zeros(is_used.shape)
    index_table[is_used], weight_table[is_used] = indices[order], weights[order]
    return index_table, weight_table


def _map_points_to_columns(space: StateSpace) -> Any:
    """Sparse (column, point), nonzero at the points where each column of the state is located."""
    from scipy import sparse

    parameters, grid = space.engine.parameters, space.engine.grid
    points, (tile_count, node_count) = np.arange(grid.point_count), space.node_shape
    nodes = sparse.csr_array((tile_count * node_count, grid.point_count))
    if tile_count > 1:
        owners = get_partition(parameters.settings.tiling, grid).owner_tile
        tiles = sparse.csr_array((np.ones(len(points)), (owners, points)))
        nodes = tiles[np.repeat(np.arange(tile_count), node_count)]
    identity, (lag_count, component_count) = sparse.eye_array(len(points)), space.lag_shape
    has_pointwise_lags = component_count == len(points) and not parameters.settings.component_count
    blocks = [identity, nodes, *[identity] * (lag_count * has_pointwise_lags)]
    remainder = space.column_count - sum(block.shape[0] for block in blocks)
    return sparse.vstack([*blocks, sparse.csr_array((remainder, len(points)))], format="csr")
