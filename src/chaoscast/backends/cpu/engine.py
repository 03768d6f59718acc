"""Synchronization and rollout of a model on the CPU."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from chaoscast.backends.base import (
    Array,
    Engine,
    FeatureSource,
    RolloutInputs,
    RolloutState,
    repeat_on_grid,
)
from chaoscast.backends.base_model import BaseModelEngine
from chaoscast.backends.cpu.features import FeatureStream
from chaoscast.backends.cpu.kernels.normalization import (
    Normalization,
    denormalize_output,
    normalize_histories,
)
from chaoscast.backends.cpu.kernels.products import pack_input_weights, round_up
from chaoscast.backends.cpu.loop import CpuLoop, LoopIO
from chaoscast.backends.cpu.packing import PackedModel
from chaoscast.backends.cpu.row_sums import count_gram_threads
from chaoscast.backends.cpu.workspace import MAX_JOB_LANES
from chaoscast.backends.residual import extract_reservoir
from chaoscast.data.dataset import FloatArray, flatten_rows
from chaoscast.data.forced_trajectory import get_forcing_values
from chaoscast.geometry.grid import Grid
from chaoscast.models.parameters import ModelParameters
from chaoscast.runtime import threads
from chaoscast.runtime.progress import ProgressCallback, ignore_progress


class CpuEngine:
    """See ``Engine``. Data drives the model on points; the closed loop runs in its basis."""

    def __init__(self, parameters: ModelParameters, grid: Grid) -> None:
        self.parameters, self.grid, self._dtype = parameters, grid, parameters.settings.dtype
        epsilon = float(np.finfo(self._dtype).eps)
        self.memory_length = parameters.reservoir.compute_memory_length(epsilon)
        self._physics = parameters.physics and parameters.physics(grid)
        self.open_loop = CpuLoop(PackedModel(parameters, grid, None))
        self._decoder: Array | None = None
        if parameters.basis is not None:
            self._decoder = pack_input_weights(parameters.basis[None], self._dtype)[0]
        shift, scale = parameters.scaling.broadcast_to_points(grid.point_count)
        minimum, maximum = map(float, parameters.value_range)
        direction = self.open_loop.model.readout.conserved_direction
        self._normalization = Normalization(shift, scale, direction, minimum, maximum)

    def __reduce__(self) -> tuple[Any, ...]:
        """Packed weights suit one kind of processor, so another process packs its own."""
        return CpuEngine, (self.parameters, self.grid)

    @cached_property
    def closed_loop(self) -> CpuLoop:
        if self.parameters.basis is None:
            return self.open_loop
        return CpuLoop(PackedModel(self.parameters, self.grid, self.parameters.basis))

    @property
    def step_cost(self) -> float:
        return self.closed_loop.model.step_cost

    def synchronize_state(self, histories: Sequence[Any]) -> RolloutState:
        tails = [history[-(self.memory_length or len(history)) :] for history in histories]
        members_by_length = defaultdict[int, list[int]](list)
        for member, tail in enumerate(tails):
            members_by_length[len(tail)].append(member)
        batches = list(members_by_length.values())
        states = [self._drive_reservoir([tails[member] for member in x]) for x in batches]
        state = states[0]
        if len(states) > 1:
            state = concatenate_states(states).select_members(np.argsort(np.concatenate(batches)))
        if (basis := self.parameters.basis) is None:
            return state._replace(step=0)
        # Row by row, because BLAS sums in another order for another batch size.
        coefficients = np.array([row @ basis for row in state.prediction], self._dtype)
        return state._replace(prediction=coefficients, step=0)

    def _drive_reservoir(self, trajectories: Sequence[Any], on_output: Any = None) -> RolloutState:
        """Drive from rest with trajectories of one length."""
        rows = np.array([flatten_rows(trajectory) for trajectory in trajectories])
        member_count, step_count, point_count = rows.shape
        model = self.open_loop.model
        state = RolloutState(
            np.zeros(
                (member_count, model.partition.tile_count, model.reservoir.node_count), self._dtype
            ),
            np.zeros((member_count, point_count), self._dtype),
            np.zeros((member_count, 0, 0)),
            np.empty(member_count),
            np.empty((member_count, 2)),
            np.full(member_count, -1),
        )
        scaled = np.empty(rows.shape, self._dtype)
        normalize_histories(rows, self._normalization, scaled, state.conserved_level, state.limits)
        io = LoopIO(on_output, observations=scaled)
        if self.grid.column_count > point_count:
            forcing = np.array([get_forcing_values(trajectory) for trajectory in trajectories])
            if self._physics:
                predicted = self._physics(rows.reshape(-1, point_count))
                forcing[..., :point_count] = predicted.reshape(rows.shape)
            io = io._replace(forcing=lambda members, steps: forcing[members, steps])
        return self.open_loop.run_steps(state, step_count, io)

    def update_reservoir(
        self, reservoir: Array, rows: Array, forcing: Array
    ) -> tuple[Array, Array]:
        """One step on scaled rows (member, point): the next states, and the scaled output."""
        unused = np.zeros(len(rows))
        state = RolloutState(reservoir, rows.astype(self._dtype), unused, unused, unused, unused)  # type: ignore[arg-type]
        return self._advance_once(state, forcing)[:2]

    def _advance_once(self, state: RolloutState, forcing: Array) -> RolloutState:
        return self._run_closed_loop(
            state, 1, LoopIO(forcing=lambda members, _: forcing[members, None])
        )

    def compute_residuals(self, trajectory: Any) -> FloatArray:
        residuals = -self.parameters.scaling.scale_values(flatten_rows(trajectory))

        def add_predictions(members: slice, offset: int, predictions: Array) -> bool:
            residuals[offset : offset + predictions.shape[1]] += predictions[0]
            return True

        self._drive_reservoir([trajectory], add_predictions)
        return residuals[1:]

    def project_errors(self, errors: FloatArray) -> FloatArray:
        if self.parameters.basis is not None:
            return errors @ self.parameters.basis
        return repeat_on_grid(errors, self.parameters.grid, self.grid)

    def advance_state(
        self,
        state: RolloutState,
        step_count: int,
        inputs: RolloutInputs,
        dtype: DTypeLike = np.float64,
        report: ProgressCallback = ignore_progress,
    ) -> tuple[Array, RolloutState]:
        first_step, limits, divergence = state.step, state.limits, state.divergence_step.copy()
        rows = np.empty((len(limits), step_count, self.grid.point_count), dtype)
        decoded_count = 0 if self._decoder is None else round_up(self.grid.point_count)

        def write_output(members: slice, offset: int, predictions: Array) -> bool:
            report(predictions.shape[0] * predictions.shape[1])
            decoded = np.empty((MAX_JOB_LANES, decoded_count), self._dtype)
            source = np.ascontiguousarray(predictions), self._decoder, decoded, self._normalization
            target = limits[members], divergence[members], rows[members], offset, first_step
            return bool(denormalize_output(*source, *target))

        forcing = inputs.evaluate_forcing if inputs.forcing else None
        perturbations = None if inputs.errors is None else inputs.draw_perturbations
        run_steps = self._run_hybrid_steps if self._physics else self._run_closed_loop
        state = run_steps(state, step_count, LoopIO(write_output, forcing, perturbations))
        for member in np.flatnonzero(divergence >= 0):
            rows[member, max(0, divergence[member] - first_step) :] = np.nan
        return rows, state._replace(divergence_step=divergence, step=first_step + step_count)

    def _run_closed_loop(self, state: RolloutState, step_count: int, io: LoopIO) -> RolloutState:
        return self.closed_loop.run_steps(state, step_count, io)

    def _run_hybrid_steps(self, state: RolloutState, step_count: int, io: LoopIO) -> RolloutState:
        """The user's physics runs in Python, so the loop takes one step at a time."""
        assert self._physics and io.on_output and io.forcing
        members, (low, high) = slice(None), state.limits.T[..., None]
        for offset in range(step_count):
            steps, prediction = np.array([state.step]), state.prediction.copy()
            if io.perturbations:
                prediction += io.perturbations(members, steps)[:, 0]
            if not io.on_output(members, offset, prediction[:, None]):
                break
            # A member that has diverged must not make the user's function fail.
            clipped = np.clip(np.nan_to_num(prediction), low, high)
            values = clipped * self._normalization.scale + self._normalization.shift
            forcing = io.forcing(members, steps)[:, 0]
            forcing[:, : self.grid.point_count] = self._physics(values)
            state = self._advance_once(state._replace(prediction=prediction), forcing)
        return state


def concatenate_states(states: Sequence[RolloutState]) -> RolloutState:
    """Join batches of members. The step is that of the first."""
    arrays = zip(*(state[:-1] for state in states), strict=True)
    return RolloutState._make([*map(np.concatenate, arrays), states[0].step])


class CpuBackend:
    """See ``Backend``."""

    def compile_model(self, parameters: ModelParameters, grid: Grid) -> Engine:
        if parameters.base is None:
            return CpuEngine(parameters, grid)
        reservoir = extract_reservoir(parameters, grid)
        engine = CpuEngine(reservoir, reservoir.grid) if parameters.readout.any() else None
        return BaseModelEngine(parameters, grid, engine)

    def map_groups[Result](
        self,
        solve: Callable[[FeatureStream, FeatureSource, ProgressCallback], Result],
        streams: Sequence[FeatureStream],
        report: ProgressCallback,
    ) -> list[Result]:
        worker_count = min(len(streams), count_gram_threads(streams[0].feature_count))
        blas_limit = threads.limit_blas_threads(threads.get_thread_count() // worker_count)
        with blas_limit if worker_count > 1 else nullcontext():
            return threads.parallel_map(lambda x: solve(x, x, report), streams, worker_count)


CPU = CpuBackend()
