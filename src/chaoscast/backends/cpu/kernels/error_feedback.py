"""Readout quantization with error feedback: the remaining weights compensate each rounding."""

import numpy as np

from chaoscast.backends.cpu.kernels.jit import kernel
from chaoscast.backends.cpu.kernels.products import Array


@kernel
def quantize_block(
    factor: Array, sums: Array, weights: Array, errors: Array, start: int, head: int, levels: int
) -> None:
    """Round ``weights[start : start + len(sums)]`` in place, from the last row to the first.

    ``weights`` and ``errors`` are (feature, output), and ``factor`` is the upper Cholesky factor
    of the Gram matrix. On entry ``sums`` holds the block's rows of ``factor @ errors`` over all
    later blocks. Rows before ``head`` stay unrounded; the others become integers in ±``levels``.
    """
    stop = start + len(sums)
    for row in range(stop - 1, start - 1, -1):
        feedback = sums[row - start]
        for later_row in range(row + 1, stop):
            for k in range(len(feedback)):
                feedback[k] += factor[row, later_row] * errors[later_row, k]
        for k in range(len(feedback)):
            original = weights[row, k]
            updated = original - feedback[k] / factor[row, row]
            if row >= head:
                # The largest weight defines the quantization step, so it must not change.
                is_largest = abs(original) > levels - 1e-6
                updated = min(max(np.rint(original if is_largest else updated), -levels), levels)
            errors[row, k], weights[row, k] = updated - original, updated
