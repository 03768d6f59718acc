"""Neighbors for points in no spatial order: from their coordinates, or else from correlations."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from chaoscast.data.dataset import Dataset, FloatArray
from chaoscast.geometry import geography
from chaoscast.geometry.grid import MIN_GRID_POINTS, AxisLabels, Coordinate
from chaoscast.geometry.mesh import MAX_DIMENSION_COUNT, IndexArray, Mesh

_CARTESIAN_NAMES = ("x", "y", "z", "easting", "northing")
_MAX_CORRELATED_POINTS = 2048
_MIN_EMBEDDED_POINTS = 32  # fewer fit in the window of one tile
_MIN_SAMPLES, _MAX_SAMPLES, _MAX_TRAJECTORIES = 40, 2000, 200
_MAX_INDEX_LAG = 4  # the most correlated point of a wave, or of interleaved variables
_MIN_CONTRAST = 0.2
_NEIGHBOR_COUNT = 16


def attach_mesh(dataset: Dataset) -> Dataset:
    """Return the dataset with a mesh if its one space axis is unordered, or else unchanged."""
    if len(dataset.shape) > 1 or dataset.shape[0] < MIN_GRID_POINTS:
        return dataset
    positions = _read_positions(dataset.axis_labels.coordinates)
    mesh = _infer_from_data(dataset) if positions is None else _infer_from_positions(positions)
    return replace(dataset, grid=replace(dataset.grid, mesh=mesh)) if mesh else dataset


def _read_positions(coordinates: tuple[Coordinate, ...]) -> FloatArray | None:
    """Return (point, dimension), or None if no coordinate is known to hold positions."""
    numeric = [
        x
        for x in coordinates
        if x.values.dtype.kind in "fiu" and np.isfinite(x.values).all() and np.ptp(x.values)
    ]
    by_kind = geography.select_geographic(numeric, 0)
    if len(by_kind) == 2:
        return geography.compute_unit_vectors(by_kind["latitude"], by_kind["longitude"])
    if "longitude" in by_kind:
        angles = geography.convert_to_radians(by_kind["longitude"]) % (2 * math.pi)
        if _is_monotonic(unwrapped := np.unwrap(angles)):
            return unwrapped[:, None]
        ascending = np.sort(angles)
        gaps = np.diff(ascending, prepend=ascending[-1] - 2 * math.pi)
        # The line starts after the largest gap, so that a region may span the prime meridian.
        return (angles[:, None] - ascending[gaps.argmax()]) % (2 * math.pi)
    # An index of whole numbers may only enumerate the points.
    indexes = [x for x in numeric if not x.is_auxiliary and (x.values % 1).any()]
    cartesian = [x for x in numeric if x.name.lower() in _CARTESIAN_NAMES]
    if not any(x.is_auxiliary for x in cartesian):
        cartesian = []
    # An index that rises or falls throughout is the line itself, such as a depth or an arc length.
    lines = [
        x for x in indexes if _is_monotonic(x.values) and x.name.lower() not in _CARTESIAN_NAMES
    ]
    selected = lines or cartesian or list(by_kind.values()) or indexes
    columns = [x.values.astype(np.float64) for x in selected[:MAX_DIMENSION_COUNT]]
    return np.column_stack(columns) if columns else None


def _is_monotonic(values: Any) -> bool:
    return bool((values[1:] >= values[:-1]).all() or (values[1:] <= values[:-1]).all())


def _infer_from_positions(positions: FloatArray) -> Mesh | None:
    if positions.shape[1] == 1:
        is_sorted = _is_monotonic(positions[:, 0])
        return None if is_sorted else Mesh.from_order(np.argsort(positions[:, 0], kind="stable"))
    mesh = Mesh.from_positions(positions)
    distances, neighbors = mesh.query_neighbors(_NEIGHBOR_COUNT)
    if _has_adjacent_neighbors(np.arange(len(positions)), neighbors[:, : _MAX_INDEX_LAG + 1]):
        return None
    order = _find_chain(_assemble_graph(distances, neighbors))
    return mesh if order is None else Mesh.from_order(order)


def _has_adjacent_neighbors(order: IndexArray, neighbors: IndexArray) -> bool:
    """Whether nearly all ``neighbors`` (point, rank) are a few indices away in ``order``."""
    ranks = np.argsort(order)
    lags = np.abs(ranks[neighbors] - ranks[:, None])
    return bool((np.minimum(lags, len(order) - lags) <= _MAX_INDEX_LAG).mean() > 0.95)


def _assemble_graph(distances: FloatArray, neighbors: IndexArray) -> Any:
    from scipy.sparse import csr_array

    count, degree = neighbors.shape
    # A weight of zero would mean no edge between identical points.
    entries = distances.ravel() + 1e-9, neighbors.ravel(), degree * np.arange(count + 1)
    return csr_array(entries, shape=(count, count))


def _find_chain(graph: Any) -> IndexArray | None:
    """Return the points in order if the minimum spanning tree is a path, as on a line or ring."""
    from scipy.sparse import csgraph

    tree = csgraph.minimum_spanning_tree(graph)
    degrees = np.bincount(np.concatenate(tree.nonzero()), minlength=tree.shape[0])
    if degrees.max() > 2 or tree.nnz != len(degrees) - 1:
        return None
    order = csgraph.breadth_first_order(tree, degrees.argmin(), False, return_predecessors=False)
    return order.astype(np.intp)


def _sample_rows(dataset: Dataset) -> tuple[FloatArray, FloatArray]:
    """Return evenly spaced values and their increments in time, each as (sample, point)."""
    trajectories = [x for x in dataset.trajectories if len(x) > 1]
    trajectories = trajectories[:: math.ceil(len(trajectories) / _MAX_TRAJECTORIES) or 1]
    variable_count, point_count = dataset.grid.variable_count, dataset.shape[0]
    stride = math.ceil(sum(map(len, trajectories)) * variable_count / _MAX_SAMPLES)
    samples = []
    for rows in (slice(0, -1, stride), slice(1, None, stride)):
        blocks = [np.asarray(x[rows], np.float64) for x in trajectories]
        samples.append(np.concatenate(blocks).reshape(-1, variable_count, point_count))
    values, increments = (_standardize(x) for x in (samples[0], samples[1] - samples[0]))
    return values.reshape(-1, point_count), increments.reshape(-1, point_count)


def _standardize(samples: FloatArray) -> FloatArray:
    """Scale each column to a mean of 0 and a norm of 1. A constant column becomes 0."""
    centered = samples - samples[0]
    centered -= centered.mean(axis=0)
    return centered / np.maximum(np.linalg.norm(centered, axis=0), 1e-300)


def _correlate_points(samples: FloatArray) -> FloatArray:
    """Return the correlation matrix, with zeros on its diagonal."""
    standardized = _standardize(samples).astype(np.float32)
    correlations = standardized.T @ standardized
    np.fill_diagonal(correlations, 0)
    return correlations


def _is_smooth(samples: FloatArray) -> bool:
    """Whether adjacent points are far closer than distant ones. It needs no correlation matrix."""
    lags = 1, samples.shape[1] // 3
    adjacent, distant = (np.mean((samples[:, lag:] - samples[:, :-lag]) ** 2) for lag in lags)
    return bool(adjacent < 0.3 * distant)


def _is_informative(order: IndexArray, correlations: FloatArray) -> bool:
    """Whether points that are close in ``order`` correlate more strongly than arbitrary pairs."""
    strengths, lags = np.abs(correlations), range(1, _MAX_INDEX_LAG + 1)
    mean = strengths.sum() / (len(order) * (len(order) - 1))
    excess = max(strengths[order[lag:], order[:-lag]].mean() for lag in lags) - mean
    significant_excess = 4.5 * strengths.std() / math.sqrt(len(order))
    return bool(excess >= min(0.5 * (strengths.max(axis=1).mean() - mean), significant_excess))


def _measure_contrast(samples: FloatArray) -> float:
    """By how much the neighbors found in one half outdo arbitrary pairs in the other half."""
    first, second = map(_correlate_points, np.array_split(samples, 2))
    return float(second[np.arange(len(first)), first.argmax(axis=1)].mean() - second.mean())


def _find_numbering(labels: AxisLabels) -> IndexArray | None:
    """Return the order that sorts a numeric index coordinate, if there is one."""
    indexes = (x.values for x in labels.coordinates if not x.is_auxiliary)
    return next((np.argsort(x, kind="stable") for x in indexes if x.dtype.kind != "U"), None)


def _infer_from_data(dataset: Dataset) -> Mesh | None:
    point_count, labels = dataset.shape[0], dataset.axis_labels
    sample_count = sum(dataset.lengths) - len(dataset.lengths)
    if point_count > _MAX_CORRELATED_POINTS or sample_count < _MIN_SAMPLES:
        return None
    series = _sample_rows(dataset)
    # The columns of a table count as unrelated, so even their given order needs a mesh.
    if not labels.is_table and _is_smooth(series[0]):
        return None
    matrices = [_correlate_points(x) for x in series]
    if not labels.is_table and any(_is_informative(np.arange(point_count), x) for x in matrices):
        return None
    if (order := _find_numbering(labels)) is not None:
        # Shuffled numbers order a line only if the most correlated points have close numbers.
        strongest = (np.argsort(-np.abs(x))[:, :2] for x in matrices)
        if any(_has_adjacent_neighbors(order, x) for x in strongest):
            return Mesh.from_order(order)
    contrasts = [_measure_contrast(x) for x in series]
    is_varying = series[0].any(axis=0)
    if not np.max(contrasts) >= _MIN_CONTRAST or is_varying.sum() < MIN_GRID_POINTS:
        return None
    varying, constant = np.flatnonzero(is_varying), np.flatnonzero(~is_varying)
    graphs = [
        _build_correlation_graph(matrices[i][np.ix_(varying, varying)])
        for i in np.argsort(contrasts)[::-1]
        if contrasts[i] >= _MIN_CONTRAST
    ]
    for graph in graphs:
        if (chain := _find_chain(graph)) is not None:
            return Mesh.from_order(np.concatenate([varying[chain], constant]))
    if len(varying) < _MIN_EMBEDDED_POINTS:
        return None
    embedding = _embed_graph(graphs[0])
    # Masked and constant points form a cluster outside the others, and so stay out of halos.
    positions = np.full((point_count, embedding.shape[1]), 2 * np.abs(embedding).max())
    positions[varying] = embedding
    return Mesh.from_positions(positions)


def _build_correlation_graph(correlations: FloatArray) -> Any:
    """Connect each point to the most correlated others, at the distance of standardized series."""
    distances = np.sqrt(np.maximum(1 - correlations.astype(np.float64), 0))
    np.fill_diagonal(distances, np.inf)
    neighbors = np.argsort(distances, kind="stable")[:, : _NEIGHBOR_COUNT // 2]
    return _assemble_graph(np.take_along_axis(distances, neighbors, 1), neighbors)


def _embed_graph(graph: Any) -> FloatArray:
    """Return (point, dimension) whose distances approximate the shortest paths (Isomap)."""
    from scipy.linalg import eigh
    from scipy.sparse import csgraph

    paths = csgraph.shortest_path(graph, "D", directed=False)
    squares = np.minimum(paths, 2 * paths[np.isfinite(paths)].max()) ** 2
    squares -= squares.mean(axis=0)
    squares -= squares.mean(axis=1, keepdims=True)
    leading = len(paths) - MAX_DIMENSION_COUNT, len(paths) - 1
    values, vectors = eigh(-squares / 2, subset_by_index=leading)
    count = max(2, int((values > 0.1 * values[-1]).sum()))
    return (vectors * np.sqrt(np.maximum(values, 0)))[:, -count:]
