"""The correlation sum: the fraction of point pairs that are closer than each radius."""

from itertools import combinations_with_replacement

import numpy as np
from numpy.typing import NDArray

from chaoscast.data.dataset import FloatArray, make_read_only
from chaoscast.diagnostics.batch_means import BATCH_COUNT
from chaoscast.diagnostics.kernels.pairs import LOOKUP_SHIFT, PointCloud, accumulate_pair_counts
from chaoscast.runtime import progress, threads

IntArray = NDArray[np.int64]
_TILE_SIZE = 512


def choose_radii(points: FloatArray) -> FloatArray:
    """Return eight radii per octave, up to the lower quartile of the pairwise distances."""
    a, b = np.random.default_rng(0).integers(len(points), size=(2, 4000))
    distances = np.linalg.norm(points[a] - points[b], axis=1)
    max_radius = np.quantile(distances[distances > 0], 0.25) if distances.any() else 1.0
    return max_radius * 2.0 ** (np.arange(-160, 1) / 8)


def count_pairs(points: FloatArray, times: IntArray, theiler: int, radii: FloatArray) -> IntArray:
    """Count exactly, in linear memory, the pairs within each radius and outside ``theiler``.

    The result has shape (batch, batch, radius), and is upper triangular in the batch axes.
    """
    scale = float(np.ptp(points, axis=0).max()) or 1.0
    normalized, center = np.empty(points.shape, np.float32), points.mean(axis=0)
    for i in range(0, len(points), _TILE_SIZE):
        normalized[i : i + _TILE_SIZE] = (points[i : i + _TILE_SIZE] - center) / scale
    norms = np.einsum("ij,ij->i", normalized, normalized)
    edges = np.concatenate([[-np.inf], (radii / scale) ** 2, [np.inf]])
    lookup_keys = (np.arange(0x7F80, dtype=np.uint32) << LOOKUP_SHIFT).view(np.float32)
    lookup = np.searchsorted(edges[1:-1], lookup_keys, side="right")
    tolerance = float(np.finfo(np.float32).eps) * (points.shape[1] + 8)
    points = make_read_only(points)
    cloud = PointCloud(points, norms, times, theiler, edges, radii**2, lookup, tolerance)
    bounds = [len(points) * batch // BATCH_COUNT for batch in range(BATCH_COUNT + 1)]
    counts = np.zeros((BATCH_COUNT, BATCH_COUNT, len(radii) + 1), np.int64)

    def count_batch_pair(batches: tuple[int, int]) -> None:
        rows, columns = (normalized[: bounds[batch + 1]] for batch in batches)
        buffer = np.empty(_TILE_SIZE, np.uint32)
        for i in range(bounds[batches[0]], len(rows), _TILE_SIZE):
            threads.check_cancellation()
            for j in range(max(i, bounds[batches[1]]), len(columns), _TILE_SIZE):
                products = rows[i : i + _TILE_SIZE] @ columns[j : j + _TILE_SIZE].T
                accumulate_pair_counts(cloud, products, (i, j), buffer, counts[batches])
        advance(1)

    jobs = list(combinations_with_replacement(range(BATCH_COUNT), 2))
    with progress.track_task("Counting pairs", len(jobs)) as advance, threads.limit_blas_threads(1):
        threads.parallel_map(count_batch_pair, jobs)
    return counts[..., :-1].cumsum(axis=2)


def estimate_variance(batch_counts: IntArray, weights: FloatArray) -> float:
    """Estimate the sampling variance of ``weights @ log(counts)``, where weights sum to zero.

    The jackknife counts the interaction term of two batches twice, and on a homogeneous attractor
    that term dominates. It is estimated by regression and subtracted once.
    """
    counts = batch_counts.sum(axis=(0, 1))
    excluded = batch_counts.sum(axis=0) + batch_counts.sum(axis=1) - batch_counts.diagonal().T
    jackknife = (BATCH_COUNT - 1) * (np.log(np.maximum(counts - excluded, 1)) @ weights).var()
    i, j = np.triu_indices(BATCH_COUNT, 1)
    terms = batch_counts[i, j] @ (weights / np.maximum(counts, 1))
    design_matrix = np.eye(BATCH_COUNT)[i] + np.eye(BATCH_COUNT)[j]
    residuals = terms - design_matrix @ np.linalg.lstsq(design_matrix, terms)[0]
    interaction = residuals @ residuals / (len(terms) - BATCH_COUNT) * BATCH_COUNT**2 / 2
    return float(max(jackknife - interaction, 0.75 * interaction))
