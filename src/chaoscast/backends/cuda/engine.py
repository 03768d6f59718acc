"""The closed loop on a device. Synchronization and the divergence test stay on the host."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from chaoscast.backends.base import Engine, RolloutState
from chaoscast.backends.cpu.engine import CPU, CpuEngine
from chaoscast.backends.cpu.features import FeatureStream
from chaoscast.backends.cpu.loop import LoopIO
from chaoscast.backends.cuda.device import Device
from chaoscast.backends.cuda.features import DeviceFeatures
from chaoscast.backends.cuda.reservoir import DeviceReservoir
from chaoscast.geometry.grid import Grid
from chaoscast.models.parameters import ModelParameters
from chaoscast.runtime import threads
from chaoscast.runtime.progress import ProgressCallback

_MAX_CHUNK_STEPS = 64  # between two transfers, and in one captured graph
_MAX_CHUNK_VALUES = 2**24


class DeviceEngine(CpuEngine):
    """See ``Engine``."""

    def __init__(self, parameters: ModelParameters, grid: Grid, device: Device) -> None:
        super().__init__(parameters, grid)
        self._device, model = device, self.closed_loop.model
        self._partition, readout = model.partition, model.readout
        upload = partial(device.copy_to_device, dtype=model.dtype)
        input_count = self.open_loop.model.partition.input_count
        self._reservoir = DeviceReservoir(
            device, parameters, input_count, model.input_basis, slice(None)
        )
        self._node_weights, weights = upload(model.node_weights), model.passthrough_weights
        self._passthrough = (
            [upload(weights[..., :-1]), upload(weights[..., -1])] if weights.size else []
        )
        self._windows = device.copy_to_device(readout.windows.ravel(), np.int64)
        outputs = model.partition.owner_tile * model.partition.output_count
        self._outputs = device.copy_to_device(outputs + model.partition.output_index)
        self._is_unmasked = upload(~grid.is_masked) if grid.mask else None
        self._clip_range = [upload(bound) for bound in readout.clip_range]
        direction = readout.conserved_direction
        self._direction = upload(direction) if direction.size else None

    def _predict_step(
        self, device: Device, states: Any, snapshot: Any, level: Any
    ) -> tuple[Any, Any]:
        """The next states and prediction, from (member, column + 1)."""
        xp, shape = device.xp, (states.shape[0], self._partition.group_count, -1)
        windows = xp.reshape(xp.take(snapshot, self._windows, axis=1), shape)
        states, features = self._reservoir.update_states(device, states, windows)
        outputs = device.multiply_groups(features, self._node_weights)
        if self._passthrough:
            linear, constant = self._passthrough
            outputs = outputs + device.multiply_groups(windows, linear) + constant
        prediction = xp.take(xp.reshape(outputs, (snapshot.shape[0], -1)), self._outputs, axis=1)
        if self._is_unmasked is not None:
            prediction = prediction * self._is_unmasked
        if self._clip_range:
            prediction = xp.minimum(
                xp.maximum(prediction, self._clip_range[0]), self._clip_range[1]
            )
        if (direction := self._direction) is not None:
            component = device.multiply_groups(prediction[:, None, :], direction[None, None, :])
            prediction = prediction - (component[:, 0, :] - level) * direction
        return states, prediction

    def _run_closed_loop(self, state: RolloutState, step_count: int, io: LoopIO) -> RolloutState:
        (member_count, _, size), members = state.reservoir.shape, slice(None)
        device = self._device.configure_loop(self.step_cost * member_count)
        upload = partial(device.copy_to_device, dtype=self._dtype)
        point_count, column_count = self._partition.point_count, self._partition.grid.column_count
        max_steps = min(_MAX_CHUNK_STEPS, _MAX_CHUNK_VALUES // (member_count * column_count))
        chunk_size = max(1, min(step_count, max_steps))
        states = upload(state.reservoir.reshape(-1, self._partition.group_count, size))
        snapshot = upload(np.pad(state.prediction, [(0, 0), (0, column_count + 1 - point_count)]))
        level = upload(state.conserved_level[:, None])
        series, forcing, perturbations = (
            upload(np.zeros((member_count, chunk_size, width)))
            for width in (
                point_count,
                column_count - point_count,
                point_count * bool(io.perturbations),
            )
        )

        def run_chunk(count: int) -> None:
            current = states
            for step in range(count):
                if io.perturbations:
                    snapshot[:, :point_count] += perturbations[:, step, :]
                if io.forcing:
                    snapshot[:, point_count:column_count] = forcing[:, step, :]
                series[:, step, :] = snapshot[:, :point_count]
                current, prediction = self._predict_step(device, current, snapshot, level)
                snapshot[:, :point_count] = prediction
            states[...] = current

        run_full_chunk = device.capture_graph(lambda: run_chunk(chunk_size))
        for offset in range(0, step_count, chunk_size):
            count = min(chunk_size, step_count - offset)
            for function, buffer in ((io.forcing, forcing), (io.perturbations, perturbations)):
                if function:
                    steps = state.step + offset + np.arange(count)
                    buffer[:, :count, :] = upload(function(members, steps))
            run_full_chunk() if count == chunk_size else run_chunk(count)
            threads.check_cancellation()
            if io.on_output and not io.on_output(
                members, offset, device.copy_to_host(series)[:, :count]
            ):
                break
        return state._replace(
            reservoir=device.copy_to_host(states).reshape(state.reservoir.shape),
            prediction=device.copy_to_host(snapshot)[:, :point_count],
            step=state.step + step_count,
        )


class DeviceBackend:
    """See ``Backend``."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def compile_model(self, parameters: ModelParameters, grid: Grid) -> Engine:
        if parameters.base:  # its steps run in Python, so a device would gain nothing
            return CPU.compile_model(parameters, grid)
        return DeviceEngine(parameters, grid, self._device)

    def map_groups[Result](
        self,
        solve: Callable[..., Result],
        streams: Sequence[FeatureStream],
        report: ProgressCallback,
    ) -> list[Result]:
        return [solve(stream, DeviceFeatures(stream, self._device), report) for stream in streams]
