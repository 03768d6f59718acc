"""The normal equations, summed on a device.

A device needs thousands of lanes, so a trajectory is cut into chunks that are driven in parallel.
Each chunk begins early enough to forget its initial state.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from chaoscast.backends.base import HASH_INCREMENT, HASH_ROUNDS, NormalEquations
from chaoscast.backends.cpu.features import FeatureStream, TrajectorySegment
from chaoscast.backends.cpu.kernels.feature_rows import NOISE_BITS, InputBlock
from chaoscast.backends.cuda.device import Device
from chaoscast.backends.cuda.reservoir import DeviceReservoir
from chaoscast.runtime.progress import ProgressCallback

MAX_STATE_VALUES = 2**24  # of all lanes
MAX_DATA_VALUES = 2**25  # on the device at once
_GRAM_BATCH_SIZE = 2048


class DeviceFeatures:
    """A ``FeatureSource`` for the direct solver. The sums are in double precision."""

    def __init__(self, stream: FeatureStream, device: Device) -> None:
        self._stream, self._device = stream, device
        input_count, groups = stream.partition.input_count, slice(stream.group, stream.group + 1)
        self._reservoir = DeviceReservoir(device, stream.parameters, input_count, None, groups)

    def accumulate_equations(self, report: ProgressCallback, thinning: int = 1) -> NormalEquations:
        xp, basis, row_count = self._device.xp, self._stream.basis, 0
        gram = cross = self._device.copy_to_device(0.0)
        for batch in self._iterate_batches(thinning):
            features, targets = (xp.concat(list(parts)) for parts in zip(*batch, strict=True))
            gram = gram + xp.matrix_transpose(features) @ features
            cross = cross + xp.matrix_transpose(targets) @ features
            row_count += features.shape[0]
            report(features.shape[0])
        gram, cross = map(self._device.copy_to_host, (gram, cross))
        return NormalEquations(gram, cross if basis is None else basis.T @ cross, row_count)

    def _iterate_batches(self, thinning: int) -> Iterator[list[tuple[Any, Any]]]:
        batch, row_count = [], 0
        for segment in self._stream.split_rows(1, thinning)[0]:
            for features, targets in self._iterate_rows(segment):
                batch.append((features, targets))
                if (row_count := row_count + features.shape[0]) >= _GRAM_BATCH_SIZE:
                    yield batch
                    batch, row_count = [], 0
        if batch:
            yield batch

    def _iterate_rows(self, segment: TrajectorySegment) -> Iterator[tuple[Any, Any]]:
        """(features, targets) of each step of the chunks, block by block of the trajectory."""
        device, stream, sampled = self._device, self._stream, segment.times
        xp, settings = device.xp, stream.parameters.settings
        tile_count, warmup = len(stream.tiles), stream.memory_length or 0
        max_chunks = max(1, MAX_STATE_VALUES // (tile_count * settings.size)) if warmup else 1
        block_size = max(1, MAX_DATA_VALUES // stream.partition.grid.column_count)
        carried = device.copy_to_device(np.zeros((tile_count, 1, settings.size), settings.dtype))
        for start in range(0, sampled[-1] + 1, block_size):
            length = min(block_size, sampled[-1] + 1 - start)
            span = max(2 * warmup, math.ceil(length / max_chunks))
            # The first chunk continues from the carried state, so all of its steps count.
            starts = np.arange(0, max(1, length - warmup), span)
            block = _DeviceBlock(
                device, stream.read_block(segment, range(start, start + length + 1))
            )
            states = xp.tile(carried, (len(starts), 1, 1))
            for step in range(min(length, warmup + span)):
                rows, times = starts + step, start + starts + step
                windows = xp.astype(block.gather_inputs(np.minimum(rows, length - 1)), states.dtype)
                states, nodes = self._reservoir.update_states(device, states, windows[:, None, :])
                if rows[-1] == length - 1:
                    carried = states[states.shape[0] - tile_count :, ...]
                is_sampled = (times >= sampled.start) & (
                    (times - sampled.start) % sampled.step == 0
                )
                is_sampled &= (rows < length) & ((starts == 0) | (step >= warmup))
                if is_sampled.any():
                    passthrough = [windows, xp.ones_like(windows[:, :1])] * settings.passthrough
                    lanes = device.copy_to_device(np.flatnonzero(is_sampled.repeat(tile_count)))
                    features = xp.take(
                        xp.concat([nodes[:, 0, :], *passthrough], axis=1), lanes, axis=0
                    )
                    yield (
                        xp.astype(features, xp.float64),
                        block.gather_targets(rows[is_sampled] + 1),
                    )


class _DeviceBlock:
    """An ``InputBlock`` on a device. Results have a lane for each tile of each row."""

    def __init__(self, device: Device, block: InputBlock) -> None:
        self._device, self._input_count = device, block.windows.shape[1]
        xp, upload = device.xp, device.copy_to_device
        self._data, self._predicted_inputs = upload(block.data), upload(block.predicted_inputs)
        padding = [(0, 0), (0, block.data.shape[1] - block.targets.shape[1])]
        self._targets = upload(np.pad(block.targets, padding)) if padding[1][1] else self._data
        self._windows = upload(block.windows.ravel(), np.int64)
        self._gain, self._offset = upload(block.gain.ravel()), upload(block.offset.ravel())
        self._is_inside = upload(block.gain.ravel() != 0, np.float64)
        # The same hash as in the CPU's kernel, so that both fit the same model.
        times = (block.first_time + np.arange(len(block.data)))[:, None] << 32
        state = upload(times, np.uint64) + upload(np.arange(block.data.shape[1]), np.uint64)
        state = upload(block.noise_key) + state * upload(HASH_INCREMENT)
        for shift, multiplier in HASH_ROUNDS:
            state = (state ^ (state >> upload(shift))) * upload(multiplier)
        index = xp.astype(xp.reshape(state >> upload(64 - NOISE_BITS, np.uint64), (-1,)), xp.int64)
        self._noise = xp.reshape(
            xp.take(upload(block.noise_table), index, axis=0), block.data.shape
        )

    def _gather_windows(self, table: Any, rows: Any) -> Any:
        xp = self._device.xp
        return xp.take(xp.take(table, rows, axis=0), self._windows, axis=1)

    def gather_inputs(self, rows: Any) -> Any:
        rows = self._device.copy_to_device(rows)
        values = self._gather_windows(self._data, rows) * self._gain + self._offset
        values += self._gather_windows(self._noise, rows) * self._is_inside
        return self._device.xp.reshape(values, (-1, self._input_count))

    def gather_targets(self, rows: Any) -> Any:
        xp, rows = self._device.xp, self._device.copy_to_device(rows)
        values = self._gather_windows(self._targets, rows) * self._gain + self._offset
        return xp.take(xp.reshape(values, (-1, self._input_count)), self._predicted_inputs, axis=1)
