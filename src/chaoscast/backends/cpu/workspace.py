"""The padded buffers in which a batch of members takes its steps."""

import math
from functools import lru_cache, partial

import numpy as np

from chaoscast.backends.base import Array, RolloutState
from chaoscast.backends.cpu.kernels import barrier, closed_loop
from chaoscast.backends.cpu.kernels.cache_lines import (
    CACHE_LINE_BYTES,
    PAGE_BYTES,
    allocate_aligned,
)
from chaoscast.backends.cpu.kernels.nodes import FUSED_OUTPUT_COUNT
from chaoscast.backends.cpu.kernels.products import MIN_BLOCK_LANES, count_packed_outputs, round_up
from chaoscast.backends.cpu.kernels.quantized_products import allocate_quantization_buffer
from chaoscast.backends.cpu.packing import PackedModel
from chaoscast.models.reservoir import STRIP_WIDTH

MAX_JOB_LANES = 20  # that share one pass over the weights


class Workspace:
    """Buffers for ``chunk_size`` steps at a time. It serves one rollout after another."""

    def __init__(
        self,
        model: PackedModel,
        member_count: int,
        chunk_size: int,
        thread_count: int,
        is_observed: bool,
        is_perturbed: bool,
    ) -> None:
        partition, dtype, size = model.partition, model.dtype, model.reservoir.node_count
        point_count, column_count = partition.point_count, partition.grid.column_count
        lane_count = member_count * partition.tile_count
        is_batched = is_observed or lane_count >= MIN_BLOCK_LANES * partition.group_count
        readout = model.readout if is_batched else model.unbatched_readout
        segment_count = len(readout.segment_bounds) - 1
        fused_count = FUSED_OUTPUT_COUNT if readout.fused_weights.size else 0
        output_count = max(count_packed_outputs(readout.weights), fused_count)
        # Whole cache lines, so that no two threads write to the same one.
        output_count = round_up(output_count, STRIP_WIDTH if segment_count > 1 else 1)
        # A core prefetches within a page, and would take lines from the core that writes them.
        alignment = PAGE_BYTES if thread_count > 1 else CACHE_LINE_BYTES
        allocate = lambda *shape: allocate_aligned(shape, dtype, alignment)  # noqa: E731
        self.shared = closed_loop.SharedBuffers(
            states=allocate(2, lane_count, STRIP_WIDTH + round_up(size)),
            sums=allocate(2, segment_count, lane_count, output_count),
            conserved_level=np.zeros(member_count),
            barrier=barrier.create_barrier(),
        )
        job_lanes = min(MAX_JOB_LANES, lane_count)
        feature_count = readout.feature_count - int(readout.segment_bounds[-2])
        operand_count = max(feature_count, partition.input_count)
        self.buffers = [
            closed_loop.ThreadBuffers(
                jobs=jobs,
                snapshot=allocate(member_count, column_count + 1),
                series=np.zeros((member_count, chunk_size, point_count), dtype),
                forcing=np.zeros((member_count, chunk_size, column_count - point_count), dtype),
                perturbations=np.zeros(
                    (member_count, chunk_size, point_count * is_perturbed), dtype
                ),
                windows=allocate(job_lanes, partition.input_count + STRIP_WIDTH),
                # Rows that lie a power of two apart would evict each other from the cache.
                features=allocate(job_lanes, feature_count + STRIP_WIDTH),
                totals=allocate(lane_count, output_count),
                quantized=allocate_quantization_buffer(job_lanes, operand_count),
            )
            for jobs in _assign_jobs(partition.group_count, lane_count, segment_count, thread_count)
        ]
        self.run_steps = partial(closed_loop.run_steps, model.reservoir, readout, self.shared)
        states = self.shared.states.reshape(2, partition.tile_count, member_count, -1)
        self._states, self._stop = states.swapaxes(1, 2), STRIP_WIDTH + size
        self._predictions = [buffers.snapshot[:, :point_count] for buffers in self.buffers]

    def load_state(self, state: RolloutState, members: slice) -> None:
        states, reservoir = self._states[0], state.reservoir[members]
        states[..., STRIP_WIDTH : self._stop] = reservoir
        states[..., self._stop :] = 0  # an earlier rollout may have left NaN in the padding
        tail = reservoir[..., -STRIP_WIDTH:]
        states[..., STRIP_WIDTH - tail.shape[2] : STRIP_WIDTH] = tail
        self.shared.conserved_level[...] = state.conserved_level[members]
        for prediction in self._predictions:
            prediction[...] = state.prediction[members]

    def view_state(self, step_count: int) -> tuple[Array, Array]:
        """The reservoir and the prediction after some steps."""
        return self._states[step_count % 2][..., STRIP_WIDTH : self._stop], self._predictions[0]


@lru_cache(maxsize=64)
def _assign_jobs(
    group_count: int, lane_count: int, segment_count: int, thread_count: int
) -> list[Array]:
    """For each thread, rows of (group, first lane, lane count, segment)."""
    group_lanes = lane_count // group_count
    block_count = math.ceil(group_lanes / MAX_JOB_LANES)
    if (group_count * segment_count) % thread_count:
        block_count = min(group_lanes, round_up(block_count, thread_count))
    bounds = np.arange(block_count + 1) * group_lanes // block_count
    block, group, segment = np.indices((block_count, group_count, segment_count)).reshape(3, -1)
    jobs = [group, group * group_lanes + bounds[block], np.diff(bounds)[block], segment]
    return np.array_split(np.column_stack(jobs), thread_count)
