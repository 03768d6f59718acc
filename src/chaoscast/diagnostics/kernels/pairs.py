"""Histogram of pairwise distances, estimated in float32 and exact near the bin edges."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chaoscast.backends.cpu.kernels.jit import kernel

LOOKUP_SHIFT = 16  # the leading 16 bits of a float32 index ``PointCloud.bin_lookup``


class PointCloud(NamedTuple):
    """Points, and the precomputed arrays for the float32 estimate of their distances."""

    points: NDArray  # (point, coordinate) in float64
    norms: NDArray  # squared norms of the normalized float32 points
    times: NDArray  # pairs whose times differ by ``theiler`` or less are excluded
    theiler: int
    edges: NDArray  # -inf, the squared radii in normalized units, inf
    squared_radii: NDArray  # in the units of ``points``
    bin_lookup: NDArray  # lower bound on the bin index, by the leading bits of a squared distance
    tolerance: float  # bound on the float32 error, relative to the sum of two squared norms


@kernel
def accumulate_pair_counts(
    cloud: PointCloud, products: NDArray, starts: tuple[int, int], buffer: NDArray, counts: NDArray
) -> None:
    """Add each pair (starts[0] + i, starts[1] + j) to the bin of the next larger radius.

    ``products[i, j]`` holds the float32 dot products and is overwritten. Where rounding could
    change the bin, the distance is recomputed in float64. ``buffer`` is scratch space for a row.
    """
    (row_start, column_start), max_norm = starts, 0.0
    norms, edges, bits = cloud.norms[column_start:], cloud.edges, products.view(np.uint32)
    for j in range(products.shape[1]):
        max_norm = max(max_norm, norms[j])
    for i in range(len(products)):
        row, norm, candidate_count = products[i], cloud.norms[row_start + i], 0
        for j in range(len(row)):
            row[j] = abs(norm + norms[j] - np.float32(2) * row[j])
        cutoff = np.float32(edges[-2] + cloud.tolerance * (norm + max_norm))
        # Branch-free selection of the pairs within the largest radius.
        for j in range(len(row)):
            buffer[np.uintp(candidate_count)] = j
            candidate_count += row[j] <= cutoff
        for j in buffer[:candidate_count]:
            if cloud.times[column_start + j] - cloud.times[row_start + i] <= cloud.theiler:
                continue
            index = cloud.bin_lookup[bits[i, j] >> LOOKUP_SHIFT]
            while row[j] >= edges[index + 1]:
                index += 1
            error_bound = cloud.tolerance * (norm + norms[j])
            if row[j] - edges[index] <= error_bound or edges[index + 1] - row[j] <= error_bound:
                a, b, exact = cloud.points[row_start + i], cloud.points[column_start + j], 0.0
                for k in range(len(a)):
                    exact += (a[k] - b[k]) ** 2
                index = 0
                while index < len(cloud.squared_radii) and exact >= cloud.squared_radii[index]:
                    index += 1
            counts[index] += 1
