"""Single-pass accumulation of moments and histogram counts."""

import numpy as np
from numpy.typing import NDArray

from chaoscast.backends.cpu.kernels.jit import kernel


@kernel
def accumulate_histogram(
    rows: NDArray, center: NDArray, gain: NDArray, power_sums: NDArray, counts: NDArray
) -> None:
    """Add x = (rows - center) * gain to ``power_sums`` (4, column) and ``counts`` over [-1, 1]."""
    first, second, third, fourth = power_sums[0], power_sums[1], power_sums[2], power_sums[3]
    bins_per_unit, last_bin = len(counts) / 2, len(counts) - 1.0
    for row_index in range(len(rows)):
        row = rows[row_index]
        # The power sums have a separate loop so that it vectorizes.
        for k in range(len(row)):
            x = (row[k] - center[k]) * gain[k]
            first[k] += x
            second[k] += x * x
            third[k] += x * x * x
            fourth[k] += (x * x) * (x * x)
        for k in range(len(row)):
            position = ((row[k] - center[k]) * gain[k] + 1) * bins_per_unit
            counts[np.uintp(np.intp(min(position, last_bin) if position > 0 else 0.0))] += 1
