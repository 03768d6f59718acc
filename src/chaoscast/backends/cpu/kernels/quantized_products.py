"""Matrix products with weights from ``pack_integer_pairs`` and inputs quantized to int16.

An integer multiplication has twice the throughput of converting the weights to floats.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from chaoscast.backends.cpu.kernels import products
from chaoscast.backends.cpu.kernels.cache_lines import PAGE_BYTES, allocate_aligned
from chaoscast.backends.cpu.kernels.jit import inline_kernel
from chaoscast.backends.cpu.kernels.products import Array
from chaoscast.backends.cpu.kernels.simd import PAIR_FACTOR

INT16_LEVELS, INT8_LEVELS = 32767, 127
MAX_INT8_SUM_LENGTH = 1984  # with padding, the most features that four int32 accumulators can sum


class QuantizationBuffer(NamedTuple):
    """Scratch space for the quantized operand of a product."""

    values: Array  # (lane, value) int16
    pairs: Array  # a uint32 view of the same memory
    steps: Array  # (lane,) quantization step


def allocate_quantization_buffer(lane_count: int, value_count: int) -> QuantizationBuffer:
    """Allocate one thread's buffer, on separate pages to avoid false sharing."""
    values = allocate_aligned((lane_count, products.round_up(value_count)), np.int16, PAGE_BYTES)
    steps = allocate_aligned((lane_count,), np.float32, PAGE_BYTES)
    return QuantizationBuffer(values, values.view(np.uint32), steps)


def compute_input_levels(input_count: int) -> int:
    """Return the largest input level at which a dot product with int8 weights fits in int32."""
    return min(INT16_LEVELS, (2**31 - 1) // (INT8_LEVELS * input_count))


_compute_input_levels = inline_kernel(compute_input_levels)


@intrinsic
def _select_operand(typing_context: Any, packed: Any, floats: Any, pairs: Any) -> Any:
    """Return ``pairs`` if ``packed`` holds integer pairs, and ``floats`` otherwise."""
    result, index = (pairs, 2) if packed.dtype in types.unsigned_domain else (floats, 1)
    return result(packed, floats, pairs), lambda context, builder, _, arguments: arguments[index]


@inline_kernel
def _quantize_rows(x: Array, buffer: Any, lane_count: int, count: int, levels: int) -> None:
    if buffer is None:  # Numba prunes the rest before it infers types, which saves compilation
        return
    for lane in range(lane_count):
        values, quantized = x[lane, :count], buffer.values[lane, :count]
        # Float magnitudes order like their bit patterns, and an integer maximum vectorizes.
        bits = np.int32(0)
        for k in range(len(values)):
            bits = max(bits, np.int32(np.float32(values[k]).view(np.int32) & 0x7FFFFFFF))
        step = np.float32(max(float(np.int32(bits).view(np.float32)), 1e-30) / levels)
        buffer.steps[lane], inverse = step, np.float32(1) / step
        for k in range(len(values)):
            quantized[k] = np.int32(np.rint(values[k] * inverse))


@inline_kernel
def _dequantize_rows(out: Array, buffer: Any, lane_count: int, count: int, factor: float) -> None:
    if buffer is None:
        return
    for lane in range(lane_count):
        values, step = out[lane, :count], np.float32(buffer.steps[lane] / factor)
        for k in range(len(values)):
            values[k] *= step


@inline_kernel
def dispatch_input_weights(
    packed: Array,
    x: Array,
    out: Array,
    lane_count: int,
    start: int,
    stop: int,
    input_count: int,
    buffer: QuantizationBuffer,
) -> None:
    """Call ``apply_input_weights``, on quantized ``x`` if the weights are integer pairs."""
    used_buffer = _select_operand(packed, None, buffer)
    _quantize_rows(x, used_buffer, lane_count, input_count, _compute_input_levels(input_count))
    operand = _select_operand(packed, x, buffer.pairs)
    products.apply_input_weights(packed, operand, out, lane_count, start, stop)
    _dequantize_rows(out, used_buffer, lane_count, stop - start, 1.0)


@inline_kernel
def dispatch_readout(
    packed: Array, x: Array, out: Array, lane_count: int, start: int, stop: int, buffer: Any
) -> None:
    """Call ``apply_readout``, on quantized ``x`` if the weights are integer pairs."""
    used_buffer = _select_operand(packed, None, buffer)
    _quantize_rows(x, used_buffer, lane_count, stop - start, np.intp(INT16_LEVELS))
    operand = _select_operand(packed, x, buffer.pairs)
    start, stop = _select_operand(packed, (start, stop), (start // 2, stop // 2))
    products.apply_readout(packed, operand, out, lane_count, start, stop)
    factor = PAIR_FACTOR if packed.itemsize == 4 else 1.0
    _dequantize_rows(out, used_buffer, lane_count, out.shape[1], factor)
