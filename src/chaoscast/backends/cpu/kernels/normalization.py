"""Rows on their way into and out of the closed loop: scaling, decoding and the divergence test."""

from typing import NamedTuple

import numpy as np

from chaoscast.backends.cpu.kernels.jit import inline_kernel, simd_kernel
from chaoscast.backends.cpu.kernels.products import Array, apply_input_weights


class Normalization(NamedTuple):
    """scaled = (value - shift) / scale, at each point."""

    shift: Array
    scale: Array
    conserved_direction: Array  # (point,) unit vector; or empty
    minimum: float  # of the scaled training data
    maximum: float


@simd_kernel
def normalize_histories(
    histories: Array, normalization: Normalization, scaled: Array, levels: Array, limits: Array
) -> None:
    """Scale (member, step, point), and record each member's conserved level and limits."""
    member_count, step_count, point_count = scaled.shape
    shift, scale, direction, minimum, maximum = normalization
    for member in range(member_count):
        low, high, level = minimum, maximum, 0.0
        for step in range(step_count):
            row, out = histories[member, step], scaled[member, step]
            for point in range(point_count):
                value = (row[point] - shift[point]) / scale[point]
                out[point], low, high = value, min(low, value), max(high, value)
                level += value * direction[point] if len(direction) else 0.0
        # A member has diverged once it is a whole range outside the training data and its history.
        margin = high - low if high > low else max(abs(high), 1.0)
        levels[member] = level / step_count
        limits[member, 0], limits[member, 1] = low - margin, high + margin


@inline_kernel
def _write_rows(scaled: Array, normalization: Normalization, limits: Array, out: Array) -> int:
    """Write up to the first row outside the limits, and return that row's index."""
    shift, scale, low, high = normalization.shift, normalization.scale, limits[0], limits[1]
    for step in range(len(out)):
        row, target, inside_count = scaled[step], out[step], np.intp(0)
        for point in range(len(target)):
            inside_count += np.intp(row[point] >= low) & np.intp(row[point] <= high)
            target[point] = row[point] * scale[point] + shift[point]
        if inside_count < len(target):
            return step
    return len(out)


@simd_kernel
def denormalize_output(
    series: Array,
    decoder: Array | None,
    decoded: Array,
    normalization: Normalization,
    limits: Array,
    divergence_step: Array,
    out: Array,
    offset: int,
    first_step: int,
) -> int:
    """Write (member, step, point) in the data's units to ``out[:, offset:]``.

    A ``decoder`` from ``pack_input_weights`` maps basis coefficients to points, for as many rows at
    once as ``decoded`` holds. ``out`` begins at ``first_step`` of the rollout. Returns how many
    members have not diverged.
    """
    step_count, active_count = series.shape[1], 0
    for member in range(len(series)):
        for start in range(0, step_count if divergence_step[member] < 0 else 0, len(decoded)):
            count, rows = min(len(decoded), step_count - start), series[member][start:]
            if decoder is not None:
                apply_input_weights(decoder, rows, decoded, count, np.intp(0), decoded.shape[1])
                rows = decoded
            target = out[member][offset + start : offset + start + count]
            valid_count = _write_rows(rows, normalization, limits[member], target)
            if valid_count < count:
                divergence_step[member] = first_step + offset + start + valid_count
                break
        active_count += divergence_step[member] < 0
    return active_count
