"""Stepping a trained model on one thread, or on several that meet at a barrier."""

from typing import NamedTuple

import numpy as np

from chaoscast.backends.cpu.kernels.barrier import wait_at_barrier
from chaoscast.backends.cpu.kernels.cache_lines import (
    CACHE_LINE_BYTES,
    prefetch_for_read,
    prefetch_for_write,
)
from chaoscast.backends.cpu.kernels.jit import inline_kernel, simd_kernel
from chaoscast.backends.cpu.kernels.nodes import (
    PackedReservoir,
    update_nodes,
    update_nodes_with_readout,
    wrap_window,
)
from chaoscast.backends.cpu.kernels.products import NODE_ALIGNMENT, Array, apply_readout
from chaoscast.backends.cpu.kernels.quantized_products import (
    QuantizationBuffer,
    dispatch_input_weights,
    dispatch_readout,
)
from chaoscast.backends.cpu.kernels.simd import get_width, load, store


class PackedReadout(NamedTuple):
    """How tiles gather their inputs from a snapshot and scatter the next one."""

    weights: Array  # from pack_readout; the passthrough features follow the padded nodes
    exact_weights: Array  # unquantized weights of the first NODE_ALIGNMENT features; or empty
    fused_weights: Array  # from pack_fused_readout, if each lane reads it alone; or empty
    windows: Array  # (tile, input) column indices; one past the last column reads zero
    owner_tile: Array  # (point,)
    output_index: Array  # (point,)
    output_scale: Array  # (point,)
    segment_bounds: Array  # of the node ranges whose readout sums are kept apart
    feature_count: int  # with padding; the last segment extends to here
    conserved_direction: Array  # (point,) unit vector; or empty
    clip_range: Array  # the minimum and the maximum prediction; or empty


class SharedBuffers(NamedTuple):
    """Shared by all threads. Lane ``tile * member_count + member`` is one tile of one member."""

    states: Array  # (2, lane, padded state), the current state first
    sums: Array  # (2, segment, lane, output)
    conserved_level: Array  # (member,)
    barrier: Array


class ThreadBuffers(NamedTuple):
    """Private to one thread."""

    jobs: Array  # rows of (group, first lane, lane count, segment)
    snapshot: Array  # (member, column + 1): the next input
    series: Array  # (member, step, point): any observations on entry, the predictions on exit
    forcing: Array  # (member, step, forcing column)
    perturbations: Array  # (member, step, point), added to each prediction; or with no points
    windows: Array
    features: Array  # (lane, feature) of one segment, so that they stay in the cache
    totals: Array  # (lane, output): the sums over segments
    quantized: QuantizationBuffer


@inline_kernel
def _run_job(
    reservoir: PackedReservoir,
    readout: PackedReadout,
    shared: SharedBuffers,
    local: ThreadBuffers,
    job: Array,
    parity: int,
    has_windows: bool,
    is_predicted: bool,
) -> None:
    group, first_lane, lane_count, segment = job[0], job[1], job[2], job[3]
    first, last = readout.segment_bounds[segment], readout.segment_bounds[segment + 1]
    windows, features, input_count = local.windows, local.features, reservoir.input_count
    member_count, sums = len(local.snapshot), shared.sums[parity, segment][first_lane:]
    # Other cores have read these cache lines, and a store would stall until it owned one.
    for k in range(0, lane_count * sums.shape[1], CACHE_LINE_BYTES // sums.itemsize):
        prefetch_for_write(sums, (0, k))
    for lane in range(0 if has_windows else lane_count):
        index = readout.windows[(first_lane + lane) // member_count]
        snapshot, window = local.snapshot[(first_lane + lane) % member_count], windows[lane]
        for k in range(input_count):
            window[k] = snapshot[index[k]]
        if reservoir.block_weights.size:
            wrap_window(window, input_count)
    if reservoir.dense_weights.shape[2]:
        dense, buffer = reservoir.dense_weights[group], local.quantized
        dispatch_input_weights(
            dense, windows, features, lane_count, first, last, input_count, buffer
        )
    end = readout.feature_count if segment == len(readout.segment_bounds) - 2 else last
    is_fused = is_predicted and len(readout.fused_weights) > 0
    for lane in range(lane_count):
        window, row = windows[lane], features[lane]
        if end > last:  # no segment is longer than this last one, so its padding stays zero
            for k in range(input_count):
                row[last - first + k] = window[k]
            row[last - first + input_count] = 1
        operands = reservoir, group, window, shared.states[parity, first_lane + lane], row
        after = shared.states[1 - parity, first_lane + lane]
        if is_fused:
            fused = readout.fused_weights[group]
            update_nodes_with_readout(operands, after, first, last, fused, end, sums[lane])
        else:
            update_nodes(operands, after, first, last)
    if is_predicted and not is_fused:
        weights = readout.weights[group]
        dispatch_readout(weights, features, sums, lane_count, first, end, local.quantized)
    if is_predicted and segment == 0 and readout.exact_weights.size:
        exact = readout.exact_weights[group]
        apply_readout(exact, features, local.totals, lane_count, first, np.intp(NODE_ALIGNMENT))
        for lane in range(lane_count):
            lane_sums, exact_sums = sums[lane], local.totals[lane]
            for k in range(len(lane_sums)):
                lane_sums[k] += exact_sums[k]


@inline_kernel
def _scatter_outputs(
    readout: PackedReadout, sums: Array, conserved_level: Array, local: ThreadBuffers
) -> None:
    totals, direction, clip_range = local.totals, readout.conserved_direction, readout.clip_range
    member_count, point_count = np.uintp(len(local.snapshot)), len(readout.owner_tile)
    if len(sums) == 1:
        totals = sums[0]
    for lane in range(len(totals) if len(sums) > 1 else 0):
        for k in range(0, totals.shape[1], get_width(totals)):
            total = load(sums, (0, lane, k))
            for segment in range(1, len(sums)):
                total = total + load(sums, (segment, lane, k))
            store(totals, (lane, k), total)
    for member in range(member_count):
        snapshot = local.snapshot[member]
        for point in range(point_count):
            lane = readout.owner_tile[point] * member_count + np.uintp(member)
            snapshot[point] = (
                totals[lane, readout.output_index[point]] * readout.output_scale[point]
            )
        for point in range(point_count if len(clip_range) else 0):
            snapshot[point] = min(max(snapshot[point], clip_range[0]), clip_range[1])
        drift = -conserved_level[member]
        for point in range(len(direction)):
            drift += direction[point] * snapshot[point]
        for point in range(len(direction)):
            snapshot[point] -= drift * direction[point]


@simd_kernel
def run_steps(
    reservoir: PackedReservoir,
    readout: PackedReadout,
    shared: SharedBuffers,
    local: ThreadBuffers,
    first_step: int,
    step_count: int,
    is_observed: bool,
    first_predicted_step: int,
    thread_count: int,
) -> None:
    """Take steps on the first rows of ``local.series``.

    Every thread assembles the whole snapshot for itself, and states and sums alternate between
    two buffers, so one barrier for each step is enough.
    """
    member_count, _, point_count = local.series.shape
    for step in range(step_count):
        parity, is_predicted = (first_step + step) % 2, first_step + step >= first_predicted_step
        for member in range(member_count):
            snapshot, row = local.snapshot[member], local.series[member, step]
            for point in range(local.perturbations.shape[2]):
                snapshot[point] += local.perturbations[member, step, point]
            for k in range(local.forcing.shape[2]):
                snapshot[point_count + k] = local.forcing[member, step, k]
            for point in range(point_count):
                prediction = snapshot[point]
                snapshot[point] = row[point] if is_observed else prediction
                row[point] = prediction
        last_lane = -1
        for index in range(len(local.jobs)):
            # Alternating the order starts a step with the weights that are still cached.
            job = local.jobs[-1 - index if parity else index]
            has_windows = job[1] == last_lane
            _run_job(reservoir, readout, shared, local, job, parity, has_windows, is_predicted)
            last_lane = job[1]
        arrival_count = thread_count * (first_step + step + 1)
        if thread_count > 1 and not wait_at_barrier(shared.barrier, arrival_count):
            return
        if is_predicted:
            sums = shared.sums[parity]
            for k in range(0, sums.size * (thread_count > 1), CACHE_LINE_BYTES // sums.itemsize):
                prefetch_for_read(sums, (0, 0, k))
            _scatter_outputs(readout, sums, shared.conserved_level, local)
