"""The time loop on the CPU, and its division among threads."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from chaoscast.backends.base import Array, RolloutState
from chaoscast.backends.cpu.kernels.barrier import break_barrier
from chaoscast.backends.cpu.kernels.products import round_up
from chaoscast.backends.cpu.packing import PackedModel
from chaoscast.backends.cpu.workspace import MAX_JOB_LANES, Workspace
from chaoscast.geometry.partition import IndexArray
from chaoscast.runtime import threads

# Maps some members and step numbers to (member, step, value).
InputFunction = Callable[[slice, IndexArray], Array]
# Receives some members, a step offset and their predictions (member, step, point). False stops.
OutputCallback = Callable[[slice, int, Array], bool]

# Costs are in multiply-adds, of which a core does about 50,000 in a microsecond.
_MIN_BARRIER_COST = 80_000  # for each thread and step
_MIN_THREADED_COST = 5e7
_MAX_KERNEL_CALL_COST = 2e9  # bounds the latency of Ctrl-C
_MAX_IDLE_WORKSPACES = 4


class LoopIO(NamedTuple):
    """The inputs and the output of a time loop. Observations replace the fed-back predictions."""

    on_output: OutputCallback | None = None
    forcing: InputFunction | None = None
    perturbations: InputFunction | None = None
    observations: Array | None = None  # (member, step, point)


class CpuLoop:
    def __init__(self, model: PackedModel) -> None:
        self.model = model
        # For a short rollout, allocating a workspace takes longer than the steps.
        self._idle_workspaces: dict[tuple[int, int, int, bool, bool], Workspace] = {}

    def run_steps(self, state: RolloutState, step_count: int, io: LoopIO) -> RolloutState:
        """The state after some steps. Its divergence fields are left to ``io.on_output``."""
        partition, member_count = self.model.partition, len(state.reservoir)
        reservoir, prediction = np.empty_like(state.reservoir), np.empty_like(state.prediction)
        is_short = self.model.step_cost * member_count * step_count <= _MIN_THREADED_COST
        core_count = 1 if is_short else threads.get_thread_count()
        batch_size = math.ceil(MAX_JOB_LANES * partition.group_count / partition.tile_count)
        # Members need no barrier, so threads split one only when there are too few members.
        batch_count = min(member_count, round_up(math.ceil(member_count / batch_size), core_count))
        job_count = partition.tile_count * (len(self.model.readout.segment_bounds) - 1)
        useful_count = int(self.model.step_cost / _MIN_BARRIER_COST)
        thread_count = max(1, min(core_count // batch_count, job_count, useful_count))

        def run_batch(bounds: tuple[int, int]) -> None:
            members, size = slice(*bounds), bounds[1] - bounds[0]
            max_chunk_size = int(_MAX_KERNEL_CALL_COST / (self.model.step_cost * size))
            chunk_size = max(1, min(step_count, 256, max_chunk_size))
            key = (
                size,
                chunk_size,
                thread_count,
                io.observations is not None,
                bool(io.perturbations),
            )
            workspace = self._idle_workspaces.pop(key, None) or Workspace(self.model, *key)
            workspace.load_state(state, members)
            _run_chunks(workspace, members, state.step, step_count, io)
            reservoir[members], prediction[members] = workspace.view_state(step_count)
            if thread_count == 1 and self.model.step_cost * size * chunk_size <= _MIN_THREADED_COST:
                if len(self._idle_workspaces) >= _MAX_IDLE_WORKSPACES:
                    self._idle_workspaces.clear()
                self._idle_workspaces[key] = workspace

        edges = (member_count * index // batch_count for index in range(batch_count + 1))
        threads.parallel_map(run_batch, list(pairwise(edges)), core_count)
        return state._replace(
            reservoir=reservoir, prediction=prediction, step=state.step + step_count
        )


def _run_chunks(
    workspace: Workspace, members: slice, first_step: int, step_count: int, io: LoopIO
) -> None:
    thread_count, chunk_size = len(workspace.buffers), workspace.buffers[0].series.shape[1]
    is_observed, is_stopped = io.observations is not None, False
    # Synchronization needs only the last prediction.
    first_predicted = step_count - 1 if is_observed and io.on_output is None else 0

    def stop_threads() -> None:
        nonlocal is_stopped
        is_stopped = True
        break_barrier(workspace.shared.barrier)

    def run_thread(rank: int) -> None:
        buffers = workspace.buffers[rank]
        for offset in range(0, step_count, chunk_size):
            count = min(chunk_size, step_count - offset)
            steps = np.arange(first_step + offset, first_step + offset + count)
            if io.observations is not None:
                buffers.series[:, :count] = io.observations[members, offset : offset + count]
            if io.forcing:
                buffers.forcing[:, :count] = io.forcing(members, steps)
            if io.perturbations:
                buffers.perturbations[:, :count] = io.perturbations(members, steps)
            workspace.run_steps(buffers, offset, count, is_observed, first_predicted, thread_count)
            threads.check_cancellation()
            if is_stopped:
                return
            predictions = buffers.series[:, :count]
            if rank == 0 and io.on_output and not io.on_output(members, offset, predictions):
                return stop_threads()

    threads.parallel_map(run_thread, range(thread_count), thread_count, stop_threads)
