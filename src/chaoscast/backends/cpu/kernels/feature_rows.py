"""Driving a reservoir with data to compute rows of the regression."""

from typing import NamedTuple

import numpy as np

from chaoscast.backends.base import HASH_INCREMENT, HASH_ROUNDS, Array
from chaoscast.backends.cpu.kernels.jit import inline_kernel, simd_kernel
from chaoscast.backends.cpu.kernels.nodes import PackedReservoir, update_nodes, wrap_window
from chaoscast.backends.cpu.kernels.quantized_products import (
    QuantizationBuffer,
    dispatch_input_weights,
)

NOISE_BITS = 12


class InputBlock(NamedTuple):
    """Consecutive rows of one trajectory. Tiles read data[time, windows] * gain + offset."""

    data: Array  # (time, column)
    targets: Array  # (time, column): usually ``data`` itself
    first_time: int  # the index of the first row in its trajectory
    windows: Array  # (tile, input)
    gain: Array  # (tile, input); zero beyond a fixed boundary
    offset: Array  # (tile, input)
    predicted_inputs: Array  # (output,)
    noise_table: Array  # 2**NOISE_BITS equally likely values
    noise_key: np.uint64


@inline_kernel
def _hash_noise_index(key: np.uint64, time: int, column: int) -> np.uint64:
    """A hash, so that the noise does not depend on the order of work."""
    state = key + np.uint64((time << 32) + column) * HASH_INCREMENT
    for shift, multiplier in HASH_ROUNDS:
        state = (state ^ (state >> shift)) * multiplier
    return state >> np.uint64(64 - NOISE_BITS)


@inline_kernel
def _read_scaled(block: InputBlock, values: Array, tile: int, time: int, k: int) -> float:
    value = values[time - block.first_time, block.windows[tile, k]]
    return value * block.gain[tile, k] + block.offset[tile, k]


@simd_kernel
def compute_feature_rows(
    reservoir: PackedReservoir,
    group: int,
    block: InputBlock,
    times: Array,
    is_sampled: Array,
    states: Array,
    windows: Array,
    scratch: Array,
    buffer: QuantizationBuffer,
    features: Array,
    targets: Array,
) -> None:
    """Feed each tile the samples at ``times``, and write a row wherever ``is_sampled`` is set.

    ``states`` is (tile, 2, padded state), with the current state first. The input term has no
    recurrence, so it is computed for as many times at once as ``windows`` has rows.
    """
    size, input_count, padded_size = reservoir.node_count, reservoir.input_count, scratch.shape[1]
    row_index, zero = 0, np.intp(0)
    for tile in range(len(block.windows)):
        for start in range(0, len(times), len(windows)):
            count = min(len(windows), len(times) - start)
            for lane in range(count):
                time, window = times[start + lane], windows[lane]
                for k in range(input_count):
                    index = _hash_noise_index(block.noise_key, time, block.windows[tile, k])
                    noise = block.noise_table[index] if block.gain[tile, k] else 0.0
                    window[k] = _read_scaled(block, block.data, tile, time, k) + noise
                wrap_window(window, input_count)
            if reservoir.dense_weights.shape[2]:
                dense = reservoir.dense_weights[group]
                dispatch_input_weights(
                    dense, windows, scratch, count, zero, padded_size, input_count, buffer
                )
            for lane in range(count):
                step, window, nodes = start + lane, windows[lane], scratch[lane]
                before, after = states[tile, step % 2], states[tile, 1 - step % 2]
                update_nodes((reservoir, group, window, before, nodes), after, zero, padded_size)
                if not is_sampled[step]:
                    continue
                row, target = features[row_index], targets[row_index]
                for k in range(size):
                    row[k] = nodes[k]
                if len(row) > size:
                    for k in range(input_count):
                        row[size + k] = window[k]
                    row[size + input_count] = 1
                for output, k in enumerate(block.predicted_inputs):
                    target[output] = _read_scaled(block, block.targets, tile, times[step] + 1, k)
                row_index += 1
        if len(times) % 2:
            for k in range(states.shape[2]):
                states[tile, 0, k] = states[tile, 1, k]
