"""The residuals of several readouts on a feature matrix, multiplied by that matrix.

Both products are computed while a block of rows is in the cache. BLAS would repack it for each.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from chaoscast.backends.cpu.kernels import products, simd
from chaoscast.backends.cpu.kernels.cache_lines import allocate_aligned
from chaoscast.backends.cpu.kernels.jit import inline_kernel, simd_kernel
from chaoscast.backends.cpu.kernels.products import Array, get_element, pad_axis

_BLOCK_ROWS = 40
_FLUSH_ROWS = 6 * _BLOCK_ROWS  # rows that are accumulated in the precision of the features
_ROW_PADDING = 16  # rows at a power-of-two stride evict each other from the cache
_TILE_OUTPUTS = 4  # outputs whose accumulators stay in registers
_load_panel = simd.create_loader(simd.PANEL_REGISTERS)


class PackedReadouts(NamedTuple):
    """Packed weights and one thread's scratch arrays. Outputs of all readouts are concatenated."""

    weights: Array
    rows: Array  # (row, feature)
    errors: Array  # (row, output) prediction - target
    sums: Array  # (output, feature)


def pack_readouts(weights: Array, dtype: DTypeLike) -> PackedReadouts:
    """Pack ``weights`` of shape (output, feature) for ``add_residual_products``."""
    weights = pad_axis(pad_axis(weights, 0, _TILE_OUTPUTS), 1)
    output_count, stride = len(weights), weights.shape[1] + _ROW_PADDING
    shapes = (_BLOCK_ROWS, stride), (_BLOCK_ROWS, output_count), (output_count, stride)
    packed = products.pack_readout(weights[None], dtype, np.array([0, weights.shape[1]]))[0]
    return PackedReadouts(packed, *(allocate_aligned(shape, dtype) for shape in shapes))


@inline_kernel
def _add_block(readouts: PackedReadouts, features: Array, targets: Array, squares: Array) -> None:
    weights, rows, errors, sums = readouts
    (row_count, output_count), feature_count = targets.shape, rows.shape[1] - _ROW_PADDING
    for row in range(row_count):
        source, destination = features[row], rows[row]
        for k in range(len(source)):
            destination[k] = source[k]
    products.apply_readout(weights, rows, errors, row_count, np.intp(0), feature_count)
    for row in range(row_count):
        for readout in range(squares.shape[1]):
            outputs, total = errors[row, readout * output_count :], 0.0
            for k in range(output_count):
                error = outputs[k] - targets[row, k]
                outputs[k], total = error, total + error * error
            squares[row, readout] = total
    for column in range(0, feature_count, simd.PANEL_REGISTERS * simd.get_width(rows)):
        for output in range(0, len(sums), _TILE_OUTPUTS):
            a = b = c = d = simd.create_accumulator(rows, rows)
            for row in range(row_count):
                panel = _load_panel(rows, (row, column))
                a = simd.fma(panel, get_element(errors, row, output), a)
                b = simd.fma(panel, get_element(errors, row, output + 1), b)
                c = simd.fma(panel, get_element(errors, row, output + 2), c)
                d = simd.fma(panel, get_element(errors, row, output + 3), d)
            for i in range(_TILE_OUTPUTS):
                index = output + i, column
                simd.store(sums, index, _load_panel(sums, index) - (a, b, c, d)[i])


@simd_kernel
def add_residual_products(
    readouts: PackedReadouts, features: Array, targets: Array, total: Array, squares: Array
) -> None:
    """Add Eᵀ features to ``total``, where E = targets - features Wᵀ.

    ``squares`` (row, readout) receives the sums of E². ``targets`` without columns means zeros.
    """
    for offset in range(0, len(features), _FLUSH_ROWS):
        for start in range(offset, min(offset + _FLUSH_ROWS, len(features)), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            _add_block(readouts, features[block], targets[block], squares[block])
        for output in range(len(total)):
            destination, source = total[output], readouts.sums[output]
            for k in range(len(destination)):
                destination[k] += source[k]
                source[k] = 0
