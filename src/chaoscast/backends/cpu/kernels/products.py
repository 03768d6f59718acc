"""The input and readout matrix products of a reservoir step, on weights that are packed once.

BLAS repacks its operands on every call, which costs as much as the product when there are few
lanes. These kernels also sum each lane in a fixed order, so a forecast does not depend on the
other members of its batch.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from chaoscast.backends.cpu.kernels import simd
from chaoscast.backends.cpu.kernels.cache_lines import copy_aligned
from chaoscast.backends.cpu.kernels.jit import inline_kernel, subroutine
from chaoscast.backends.cpu.kernels.simd import PANEL_REGISTERS, fma, load, load_weights

Array = NDArray[Any]
NODE_ALIGNMENT = 64  # a multiple of every panel width
MIN_BLOCK_LANES = 3  # a block of 3 to 5 lanes shares each load of weights


def round_up(count: int, multiple: int = NODE_ALIGNMENT) -> int:
    """Round ``count`` up to a multiple of ``multiple``."""
    return -(-count // multiple) * multiple


def pad_axis(values: Array, axis: int, multiple: int = NODE_ALIGNMENT) -> Array:
    """Append zeros along ``axis`` until its length is a multiple of ``multiple``."""
    shape = list(values.shape)
    shape[axis] = -shape[axis] % multiple
    return np.concatenate([values, np.zeros(shape, values.dtype)], axis) if shape[axis] else values


def copy_weights(weights: Array, dtype: DTypeLike) -> Array:
    """Return an aligned copy in ``dtype``. Integers keep their dtype; loading converts them."""
    return copy_aligned(weights, weights.dtype if weights.dtype.kind in "iu" else dtype)


def pack_integer_pairs(matrices: Array) -> Array:
    """View each pair of signed integers along the last axis as one unsigned integer."""
    return np.ascontiguousarray(pad_axis(matrices, 2, 2)).view(f"u{2 * matrices.itemsize}")


def pack_input_weights(matrices: Array, dtype: DTypeLike) -> Array:
    """Pack (group, node, input) as (group, panel, input, node) for ``apply_input_weights``."""
    matrices = pad_axis(matrices, 1)
    if matrices.shape[2] and matrices.shape[2] % 64 == 0:
        # Panels at a power-of-two stride evict each other from the cache.
        matrices = np.pad(matrices, [(0, 0), (0, 0), (0, 4)])
    group_count, node_count, input_count = matrices.shape
    panel_width = PANEL_REGISTERS * simd.get_register_width(dtype)
    panels = matrices.reshape(group_count, node_count // panel_width, panel_width, input_count)
    return copy_weights(panels.swapaxes(2, 3), dtype)


def pack_readout(
    matrices: Array, dtype: DTypeLike, bounds: Array, is_single_lane: bool = False
) -> Array:
    """Pack (group, output, feature) as the sequential stream that ``apply_readout`` reads.

    The feature ranges between ``bounds`` are stored consecutively. Each is ordered like the axes
    of the result: (group, bundle, register of features, panel of the bundle, weight). A bundle
    interleaves four panels if ``is_single_lane`` and the padding is small, and is one otherwise.
    """
    group_count, width = len(matrices), simd.get_register_width(dtype)
    bundle_size = 4 if is_single_lane and matrices.shape[1] > 12 * PANEL_REGISTERS else 1
    bundle_rows, length = bundle_size * PANEL_REGISTERS, matrices.shape[2] // width
    matrices = pad_axis(matrices, 1, bundle_rows)
    bundle_count = matrices.shape[1] // bundle_rows  # reshape cannot infer it for empty weights
    bundles = matrices.reshape(group_count, bundle_count, bundle_rows, length, width)
    segments = np.split(bundles.swapaxes(2, 3), bounds[1:-1] * length // bounds[-1], axis=2)
    stream = np.concatenate([segment.reshape(group_count, -1) for segment in segments], axis=1)
    shape = group_count, bundle_count, length, bundle_size, PANEL_REGISTERS * width
    return copy_weights(stream.reshape(shape), dtype)


def count_packed_outputs(packed: Array) -> int:
    """Return the number of outputs, including padding, that ``apply_readout`` writes."""
    return int(packed.shape[1] * packed.shape[3] * PANEL_REGISTERS)


@inline_kernel
def get_element(x: Array, row: int, column: int) -> Any:
    """Return ``x[row, column]`` without Numba's check for negative indices."""
    return x[np.uintp(row), np.uintp(column)]


def _map_lane_blocks(multiply_block: Any) -> Any:
    """Turn ``multiply_block(operands, lane, count)`` into ``(operands, lane_count)``.

    The lanes are split into blocks of nearly equal size.
    """
    multiply_block = inline_kernel(multiply_block)

    def multiply_lanes(operands: Any, lane_count: int) -> None:
        lane = np.intp(0)
        for remaining_blocks in range(-(-lane_count // 5), 0, -1):
            # A constant count compiles a separate loop for each block size.
            if lane_count - lane > 4 * remaining_blocks:
                lane += multiply_block(operands, lane, np.intp(5))
            elif lane_count - lane > 3 * remaining_blocks:
                lane += multiply_block(operands, lane, np.intp(4))
            else:
                lane += multiply_block(operands, lane, np.intp(3))

    return inline_kernel(multiply_lanes)


@_map_lane_blocks
def _apply_input_panel(operands: Any, lane: int, count: int) -> int:
    packed, x, out, panel, column = operands
    a = b = c = d = e = simd.create_accumulator(packed, x)
    for k in range(min(packed.shape[1], x.shape[1])):
        weights = load_weights(packed, (panel, k, 0), x)
        a = fma(weights, get_element(x, lane, k), a)
        b = fma(weights, get_element(x, lane + 1, k), b)
        c = fma(weights, get_element(x, lane + 2, k), c)
        d = fma(weights, get_element(x, lane + 3, k), d) if count > 3 else d
        e = fma(weights, get_element(x, lane + 4, k), e) if count > 4 else e
    for i in range(count):
        simd.store(out, (lane + i, column), (a, b, c, d, e)[i])
    return count


@subroutine
def apply_input_weights(
    packed: Array, x: Array, out: Array, lane_count: int, start: int, stop: int
) -> None:
    """Set out[lane, : stop - start] = W[start:stop] @ x[lane], for one packed group."""
    input_count, panel_width = min(packed.shape[1], x.shape[1]), packed.shape[2]
    if lane_count >= MIN_BLOCK_LANES:
        for panel in range(start // panel_width, stop // panel_width):
            _apply_input_panel((packed, x, out, panel, panel * panel_width - start), lane_count)
        return
    # A single lane accumulates four panels at once to hide the latency of the FMA.
    tail_panel = stop // panel_width - (stop - start) // panel_width % 4
    for lane in range(lane_count):
        for panel in range(start // panel_width, tail_panel, 4):
            a = b = c = d = simd.create_accumulator(packed, x)
            for k in range(input_count):
                value = get_element(x, lane, k)
                a = fma(load_weights(packed, (panel, k, 0), x), value, a)
                b = fma(load_weights(packed, (panel + 1, k, 0), x), value, b)
                c = fma(load_weights(packed, (panel + 2, k, 0), x), value, c)
                d = fma(load_weights(packed, (panel + 3, k, 0), x), value, d)
            simd.store(out, (lane, panel * panel_width - start), _concatenate_panels(a, b, c, d))
        for panel in range(tail_panel, stop // panel_width):
            a = simd.create_accumulator(packed, x)
            for k in range(input_count):
                a = fma(load_weights(packed, (panel, k, 0), x), get_element(x, lane, k), a)
            simd.store(out, (lane, panel * panel_width - start), a)


@inline_kernel
def _concatenate_panels(a: Any, b: Any, c: Any, d: Any) -> Any:
    return simd.concatenate(simd.concatenate(a, b), simd.concatenate(c, d))


@inline_kernel
def _load_panel(packed: Array, offset: int, like: Array) -> Any:
    """Load panel number ``offset`` of a packed readout's stream."""
    return load_weights(packed, (0, 0, offset, 0), like)


@_map_lane_blocks
def _apply_readout_panel(operands: Any, lane: int, count: int) -> int:
    packed, x, out, feature_count, panel, offset = operands
    a = b = c = d = e = simd.create_accumulator(packed, x)
    for k in range(0, feature_count, simd.get_width(x)):
        weights = _load_panel(packed, offset, x)
        a = fma(weights, load(x, (lane, k)), a)
        b = fma(weights, load(x, (lane + 1, k)), b)
        c = fma(weights, load(x, (lane + 2, k)), c)
        d = fma(weights, load(x, (lane + 3, k)), d) if count > 3 else d
        e = fma(weights, load(x, (lane + 4, k)), e) if count > 4 else e
        offset += 1
    for i in range(count):
        simd.store_sums(out, (lane + i, panel * PANEL_REGISTERS), (a, b, c, d, e)[i])
    return count


@subroutine
def apply_readout(
    packed: Array, x: Array, out: Array, lane_count: int, start: int, stop: int
) -> None:
    """Set out[lane] = W[:, start:stop] @ x[lane, : stop - start], for one packed feature range."""
    width, bundle_size = simd.get_width(x), packed.shape[2]
    panel_count, length = len(packed) * bundle_size, (stop - start) // width
    base = start // width * panel_count
    if lane_count >= MIN_BLOCK_LANES:
        for panel in range(panel_count):
            operands = packed, x, out, stop - start, panel, base + panel * length
            _apply_readout_panel(operands, lane_count)
        return
    tail_panel, stride = panel_count - panel_count % 4, length if bundle_size == 1 else 1
    for panel in range(0, tail_panel, 4):
        for lane in range(lane_count):
            a = b = c = d = simd.create_accumulator(packed, x)
            for k in range(length):
                values, offset = load(x, (lane, k * width)), base + panel * length + k * bundle_size
                a = fma(_load_panel(packed, offset, x), values, a)
                b = fma(_load_panel(packed, offset + stride, x), values, b)
                c = fma(_load_panel(packed, offset + 2 * stride, x), values, c)
                d = fma(_load_panel(packed, offset + 3 * stride, x), values, d)
            simd.store_sums(out, (lane, panel * PANEL_REGISTERS), _concatenate_panels(a, b, c, d))
    for panel in range(tail_panel, panel_count):
        for lane in range(lane_count):
            a = simd.create_accumulator(packed, x)
            for k in range(length):
                values = load(x, (lane, k * width))
                a = fma(_load_panel(packed, base + panel * length + k, x), values, a)
            simd.store_sums(out, (lane, panel * PANEL_REGISTERS), a)
