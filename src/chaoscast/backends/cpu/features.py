"""The rows of the regression, streamed: features of driven states, and the next samples."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, cached_property
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import numpy as np

from chaoscast.backends.base import Array
from chaoscast.backends.cpu import quantization
from chaoscast.backends.cpu.kernels.cache_lines import allocate_aligned
from chaoscast.backends.cpu.kernels.feature_rows import (
    NOISE_BITS,
    InputBlock,
    compute_feature_rows,
)
from chaoscast.backends.cpu.kernels.nodes import PackedReservoir
from chaoscast.backends.cpu.kernels.products import round_up
from chaoscast.backends.cpu.kernels.quantized_products import allocate_quantization_buffer
from chaoscast.backends.cpu.packing import pack_reservoir
from chaoscast.backends.cpu.row_sums import Batch, RowSource
from chaoscast.backends.residual import encode_dataset, extract_reservoir
from chaoscast.data.dataset import Dataset, FloatArray, make_read_only
from chaoscast.data.forced_trajectory import append_forcing_columns, make_serializable
from chaoscast.geometry.partition import get_partition
from chaoscast.models.parameters import ModelParameters, count_features, count_rows
from chaoscast.models.reservoir import STRIP_WIDTH

_TIME_BATCH_SIZE = 20
_MAX_BLOCK_VALUES = 2**21  # converted at once


@cache
def _compute_gaussian_table() -> FloatArray:
    count = 2**NOISE_BITS
    quantiles = np.array([NormalDist().inv_cdf((i + 0.5) / count) for i in range(count)])
    return quantiles / quantiles.std()


class TrajectorySegment(NamedTuple):
    """The states after the samples at ``times`` of one trajectory, or of its mirror image."""

    trajectory: int
    is_mirrored: bool
    times: range


class _LazyReservoir:
    """Packs the weights once for all groups, and again in each process that unpickles it."""

    def __init__(self, parameters: ModelParameters, input_count: int) -> None:
        self._arguments = parameters, input_count

    def __reduce__(self) -> tuple[Any, ...]:
        return _LazyReservoir, self._arguments

    @cached_property
    def packed(self) -> PackedReservoir:
        parameters, input_count = self._arguments
        # In a fit, integer weights gain nothing unless the inputs are integers too.
        is_quantized = quantization.can_quantize_operands(parameters)
        integers = quantization.quantize_input_weights(parameters, True) if is_quantized else None
        return pack_reservoir(parameters, input_count, None, integers)


class FeatureStream(RowSource):
    """The rows that some data gives the first group of tiles; see ``select_group``.

    Targets are expressed in ``basis`` (output, rank), if that is given. A reservoir that
    does not provably forget is assumed to within ``max_memory_length`` rows, if that is given.
    """

    def __init__(
        self,
        parameters: ModelParameters,
        dataset: Dataset,
        basis: FloatArray | None = None,
        max_memory_length: int | None = None,
    ) -> None:
        if parameters.base:
            encoded = encode_dataset(parameters.base, parameters.settings.tiling, dataset)
            parameters, dataset = extract_reservoir(parameters, dataset.grid), encoded
        self.parameters, self.basis, settings = parameters, basis, parameters.settings
        # For each trajectory, the index of the first row that is held, and the rows.
        self._trajectories = {index: (0, rows) for index, rows in enumerate(dataset.trajectories)}
        self._segments = [
            TrajectorySegment(index, is_mirrored, range(settings.washout, n - 1, settings.stride))
            for index, n in enumerate(dataset.lengths)
            for is_mirrored in (False, True)[: 1 + settings.reflection]
        ]
        self.partition = partition = get_partition(settings.tiling, dataset.grid)
        self.feature_count = count_features(settings, partition)
        self.output_count = partition.output_count if basis is None else basis.shape[1]
        self.row_count, self.dtype = count_rows(settings, dataset), settings.dtype
        epsilon = float(np.finfo(self.dtype).eps)
        self.memory_length = (
            parameters.reservoir.compute_memory_length(epsilon) or max_memory_length
        )
        self._reservoir = _LazyReservoir(parameters, partition.input_count)
        self._noise_table = settings.noise * _compute_gaussian_table()
        seeds = np.random.SeedSequence([settings.seed, 2, parameters.trajectory_count])
        self._noise_keys = seeds.generate_state(2 * len(dataset.lengths), np.uint64).reshape(-1, 2)

        windows = partition.build_windows(settings.shifts if settings.shared_tiling else 1)
        shift, scale = parameters.scaling.broadcast_to_points(partition.point_count)
        forcing = np.arange(partition.point_count, dataset.grid.column_count)  # already scaled
        self._gain = np.concatenate([1 / scale, np.ones(len(forcing)), [0]])[windows]
        self._offset = np.pad(-shift / scale, (0, len(forcing) + 1))[windows]
        windows = windows % dataset.grid.column_count
        mirrored = np.append(partition.mirror_index, forcing)[windows]
        self._windows = windows.astype(np.uint32), mirrored.astype(np.uint32)
        self.group, self.tiles = 0, range(len(windows) // partition.group_count)

    def select_group(self, group: int, tiles: range | None = None) -> Self:
        """The rows of another group, or only those of some of its ``tiles``."""
        stream, count = copy.copy(self), len(self.tiles)
        stream.group, stream.tiles = group, tiles or range(group * count, (group + 1) * count)
        return stream

    def select_segments(self, segments: list[TrajectorySegment]) -> Self:
        """Some of the rows, with no more of the data than they need, to send to a worker."""
        stream, bounds = copy.copy(self), defaultdict[int, list[int]](list)
        for index, _, times in segments:
            bounds[index] += [self._find_warmup_start(times), times[-1] + 2]
        stream._segments, stream._trajectories = segments, {}
        for index, needed in bounds.items():
            rows = self._trajectories[index][1][min(needed) : max(needed)]
            stream._trajectories[index] = min(needed), make_serializable(rows)
        stream.row_count = len(self.tiles) * sum(len(segment.times) for segment in segments)
        return stream

    def compute_test_rows(self, row_count: int) -> Batch:
        """The last rows without training noise. The first may be a transient with large errors."""
        stream = copy.copy(self)
        stream._noise_table = 0 * self._noise_table
        part = self.split_rows(max(1, self.row_count // row_count))[-1]
        return next(stream.iterate_batches(part, row_count, np.float64))

    def _find_warmup_start(self, times: range) -> int:
        return max(0, times[0] + 1 - self.memory_length) if self.memory_length else 0

    def split_rows(self, part_count: int, thinning: int = 1) -> list[list[TrajectorySegment]]:
        """A trajectory is cut only if the reservoir provably forgets its initial state."""
        segments = [segment._replace(times=segment.times[::thinning]) for segment in self._segments]
        capacity = quota = math.ceil(sum(len(segment.times) for segment in segments) / part_count)
        parts: list[list[TrajectorySegment]] = [[]]
        for segment in segments:
            while segment.times:
                if capacity <= 0:
                    parts.append([])
                    capacity = quota
                times = segment.times[:capacity] if self.memory_length else segment.times
                parts[-1].append(segment._replace(times=times))
                segment = segment._replace(times=segment.times[len(times) :])
                capacity -= len(times)
        return parts

    def iterate_batches(
        self, part: list[TrajectorySegment], batch_size: int, dtype: Any
    ) -> Iterator[Batch]:
        partition, padded_size = self.partition, round_up(self.parameters.settings.size)
        batch_size = min(batch_size, len(self.tiles) * sum(len(segment.times) for segment in part))
        features = np.empty((batch_size, self.feature_count), dtype)
        targets = np.empty((batch_size, partition.output_count))
        buffers = (
            np.zeros((_TIME_BATCH_SIZE, partition.input_count + STRIP_WIDTH), self.dtype),
            allocate_aligned((_TIME_BATCH_SIZE, padded_size), self.dtype),
            allocate_quantization_buffer(_TIME_BATCH_SIZE, partition.input_count),
        )

        def get_batch(count: int) -> Batch:
            projected = targets[:count] if self.basis is None else targets[:count] @ self.basis
            return features[:count], projected

        offset, reservoir = 0, self._reservoir.packed
        for segment in part:
            loaded, block = range(0), None
            for tiles, states, times, is_sampled in self._plan_calls(segment, batch_size):
                row_count = len(states) * int(is_sampled.sum())
                if offset + row_count > batch_size:
                    yield get_batch(offset)
                    offset = 0
                start, stop = int(times[0]), int(times[-1]) + 2
                if block is None or start < loaded.start or stop > loaded.stop:
                    # A read from disk has a fixed cost, so one serves several calls.
                    prefetch_stop = start + _MAX_BLOCK_VALUES // partition.point_count
                    loaded = range(start, max(stop, min(prefetch_stop, segment.times[-1] + 2)))
                    block = self.read_block(segment, loaded)
                compute_feature_rows(
                    *(reservoir, self.group, _select_tiles(block, tiles), times, is_sampled),
                    *(states, *buffers, features[offset:], targets[offset:]),
                )
                offset += row_count
        if offset:
            yield get_batch(offset)

    def _plan_calls(
        self, segment: TrajectorySegment, max_rows: int
    ) -> Iterator[tuple[slice, Array, Array, Array]]:
        """(tiles, states, times, is_sampled) of kernel calls that each write at most max_rows."""
        sampled, padded_size = segment.times, STRIP_WIDTH + round_up(self.parameters.settings.size)
        first, last, stride = sampled[0], sampled[-1], sampled.step
        block_rows = max(1, _MAX_BLOCK_VALUES // (self.partition.point_count * stride))
        time_count = min(len(sampled), max_rows, block_rows)
        span, tile_count = time_count * stride, max_rows // time_count
        for tile in range(0, len(self.tiles), tile_count):
            shape = (min(tile_count, len(self.tiles) - tile), 2, padded_size)
            states = allocate_aligned(shape, self.dtype)
            # The first call ends on a sampled time, so the warm-up needs no call of its own.
            for stop in range(first + 1 + span - stride, last + span + 1, span):
                start = self._find_warmup_start(sampled) if stop - span <= first else stop - span
                times = np.arange(start, min(stop, last + 1))
                lead = np.where(times < first, first - times, (first - times) % stride)
                # A sample that is forgotten before the next sampled time is skipped.
                if (is_needed := lead < (self.memory_length or last + 1)).any():
                    tiles = slice(tile, tile + tile_count)
                    yield tiles, states, times[is_needed], lead[is_needed] == 0

    def read_block(self, segment: TrajectorySegment, times: range) -> InputBlock:
        """Some rows of a segment's trajectory, as this group's tiles read them."""
        first, trajectory = self._trajectories[segment.trajectory]
        rows = trajectory[times.start - first : times.stop - first]
        data, side = make_read_only(append_forcing_columns(rows)), int(segment.is_mirrored)
        # The rows of a base model's residual end with their own targets.
        targets = data[:, self.partition.grid.column_count :]
        tiles = slice(self.tiles.start, self.tiles.stop)
        return InputBlock(
            data=data,
            targets=make_read_only(targets.copy()) if targets.size else data,
            first_time=times.start,
            windows=self._windows[side][tiles],
            gain=self._gain[tiles] * (1 - 2 * side),
            offset=self._offset[tiles],
            predicted_inputs=self.partition.predicted_inputs,
            noise_table=self._noise_table,
            noise_key=self._noise_keys[segment.trajectory, side],
        )


def _select_tiles(block: InputBlock, tiles: slice) -> InputBlock:
    gain, offset = block.gain[tiles], block.offset[tiles]
    return block._replace(windows=block.windows[tiles], gain=gain, offset=offset)
