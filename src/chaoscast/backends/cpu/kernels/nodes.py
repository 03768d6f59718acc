"""The reservoir state update, shared by training and forecasting.

Recurrent weights are stored in *strips*: 16 consecutive nodes read 16 consecutive source nodes,
with one weight each. This turns the gathers of a sparse product into vector loads. So that a strip
can wrap around, a state row starts with a copy of its last 16 nodes, and an input window ends with
a copy of its first 16 inputs. The kernels process a *pair* of strips at a time.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from chaoscast.backends.cpu.kernels import simd
from chaoscast.backends.cpu.kernels.jit import inline_kernel, subroutine
from chaoscast.backends.cpu.kernels.products import Array, copy_weights, pad_axis
from chaoscast.backends.cpu.kernels.simd import HAS_FEW_REGISTERS, fma, load, store
from chaoscast.backends.cpu.kernels.tanh import tanh

STRIP_WIDTH = 16
PAIR_NODES = 2 * STRIP_WIDTH
FUSED_OUTPUT_COUNT = 8  # outputs whose accumulators stay in registers during the state update
_READOUT_LAG = 2  # pairs by which the fused readout trails the update, to hide tanh's latency
_load_strip = simd.create_loader(count=STRIP_WIDTH)
_load_pair = simd.create_loader(count=PAIR_NODES)
_load_fused_readout = simd.create_weight_loader(FUSED_OUTPUT_COUNT)


class PackedReservoir(NamedTuple):
    """Reservoir weights in the kernels' layout. A group is one independent reservoir."""

    dense_weights: Array  # from pack_input_weights; the input axis is empty for the block layout
    dense_scale: float  # multiplies the dense input product
    block_weights: Array  # (group, node) weight of a node's single input; empty if dense
    block_starts: Array  # (strip,) input index of the strip's first node
    recurrent_weights: Array  # (group, pair × slot × PAIR_NODES) recurrent weights
    source_starts: Array  # (group, pair × slot, 2) source index of each strip in a state row
    bias: Array  # (group, node); the node axis is empty if the bias is zero
    square_mask: Array  # (STRIP_WIDTH,) 1 where the feature is the squared state, otherwise 0
    leak: float
    degree: int  # recurrent weights per node
    node_count: int  # node count without padding
    input_count: int  # input count


# The weights, the group, and one lane's input window, state and features.
type NodeOperands = tuple[PackedReservoir, int, Array, Array, Array]


@inline_kernel
def wrap_window(window: Array, input_count: int) -> None:
    """Append a copy of the first ``STRIP_WIDTH`` inputs to ``window[:input_count]``."""
    for k in range(STRIP_WIDTH):
        window[input_count + k] = window[k]


@inline_kernel
def _gather_pair(values: Array, first_index: int, second_index: int) -> Any:
    return simd.concatenate(_load_strip(values, first_index), _load_strip(values, second_index))


@inline_kernel
def _add_recurrent_term(
    total: Any, weights: PackedReservoir, group: int, state: Array, pair: int, degree: int
) -> Any:
    recurrent_weights, starts = weights.recurrent_weights[group], weights.source_starts[group]
    for slot in range(degree):
        index = np.uintp(pair * degree + slot)
        sources = _gather_pair(state, starts[index][0], starts[index][1])
        total = fma(_load_pair(recurrent_weights, index * np.uintp(PAIR_NODES)), sources, total)
    return total


@inline_kernel
def _compute_preactivation(operands: NodeOperands, pair: int, offset: int) -> Any:
    """Return the argument of tanh for one pair, whose dense input term is ``features[offset:]``."""
    weights, group, window, state, features = operands
    bias, block_weights, node = weights.bias[group], weights.block_weights[group], pair * PAIR_NODES
    if len(block_weights):
        starts = weights.block_starts
        inputs = _gather_pair(window, starts[np.uintp(2 * pair)], starts[np.uintp(2 * pair + 1)])
        total = _load_pair(block_weights, node) * inputs
    else:
        total = _load_pair(features, offset) * weights.dense_scale
    if len(bias):
        total = total + _load_pair(bias, node)
    if weights.degree == 3:  # the default degree, as a constant so that the loop is unrolled
        return _add_recurrent_term(total, weights, group, state, pair, np.intp(3))
    return _add_recurrent_term(total, weights, group, state, pair, weights.degree)


@inline_kernel
def _activate_pair(
    weights: PackedReservoir, total: Any, state: Array, out: Array, node: int
) -> Any:
    """Write one pair's next state to ``out`` from its preactivation, and return its features."""
    activation, leak, square_mask = tanh(total), weights.leak, load(weights.square_mask, 0)
    if leak != 1:
        activation = fma(activation, leak, _load_pair(state, STRIP_WIDTH + node) * (1 - leak))
    store(out, STRIP_WIDTH + node, activation)
    return activation * fma(square_mask, activation, 1 - square_mask)


@inline_kernel
def _wrap_state(state: Array, node_count: int, stop: int) -> None:
    """Copy the last nodes to the start of the row, if the update up to ``stop`` included them."""
    for k in range(max(0, STRIP_WIDTH - node_count), STRIP_WIDTH if stop >= node_count else 0):
        state[k] = state[node_count + k]


@subroutine
def update_nodes(operands: NodeOperands, next_state: Array, start: int, stop: int) -> None:
    """Update nodes ``start:stop`` of one lane, and write ``features[: stop - start]``.

    With a dense layout, ``features`` holds the input term on entry.
    """
    weights, _, _, state, features = operands
    for pair in range(start // PAIR_NODES, stop // PAIR_NODES):
        node = pair * PAIR_NODES
        total = _compute_preactivation(operands, pair, node - start)
        store(features, node - start, _activate_pair(weights, total, state, next_state, node))
    _wrap_state(next_state, weights.node_count, stop)


def can_fuse_readout(output_count: int) -> bool:
    """Return whether the outputs fill more than half of the fused readout's accumulators."""
    return FUSED_OUTPUT_COUNT // 2 < output_count <= FUSED_OUTPUT_COUNT


def pack_fused_readout(readout: Array, dtype: DTypeLike) -> Array:
    """Pack (group, output, feature) as the stream that ``update_nodes_with_readout`` reads."""
    shape = len(readout), FUSED_OUTPUT_COUNT, -1, simd.get_register_width(dtype)
    registers = pad_axis(readout, 1, FUSED_OUTPUT_COUNT).reshape(shape)
    return copy_weights(registers.swapaxes(1, 2), dtype).reshape(len(readout), -1)


@subroutine
def update_nodes_with_readout(
    operands: NodeOperands,
    next_state: Array,
    start: int,
    stop: int,
    readout: Array,
    end: int,
    out: Array,
) -> None:
    """Fuse ``update_nodes`` with ``apply_readout`` on features ``start:end``.

    The results are bitwise the same, and loading the readout overlaps with the latency of tanh.
    """
    weights, _, _, state, features = operands
    # With 16 registers, one loop for the recurrent term and the readout would spill.
    for pair in range(start // PAIR_NODES, stop // PAIR_NODES if HAS_FEW_REGISTERS else 0):
        offset = pair * PAIR_NODES - start
        store(features, offset, _compute_preactivation(operands, pair, offset))
    sums = simd.zero_like(_load_fused_readout(readout, 0, features))
    for pair in range(start // PAIR_NODES, end // PAIR_NODES + _READOUT_LAG):
        node = pair * PAIR_NODES
        if node < stop:
            if HAS_FEW_REGISTERS:
                total = _load_pair(features, node - start)
            else:
                total = _compute_preactivation(operands, pair, node - start)
            store(features, node - start, _activate_pair(weights, total, state, next_state, node))
        feature = (pair - _READOUT_LAG) * PAIR_NODES
        if feature >= start:
            for k in range(0, PAIR_NODES, simd.get_width(features)):
                panel = _load_fused_readout(readout, FUSED_OUTPUT_COUNT * (feature + k), features)
                sums = fma(panel, load(features, feature - start + k), sums)
    simd.store_sums(out, 0, sums)
    _wrap_state(next_state, weights.node_count, stop)
