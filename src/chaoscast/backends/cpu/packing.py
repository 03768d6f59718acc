"""A model's weights in the layouts that the kernels read."""

import math
from functools import cached_property

import numpy as np

from chaoscast.backends.base import Array
from chaoscast.backends.cpu import quantization
from chaoscast.backends.cpu.kernels.cache_lines import copy_aligned
from chaoscast.backends.cpu.kernels.closed_loop import PackedReadout
from chaoscast.backends.cpu.kernels.nodes import (
    PackedReservoir,
    can_fuse_readout,
    pack_fused_readout,
)
from chaoscast.backends.cpu.kernels.products import (
    NODE_ALIGNMENT,
    pack_input_weights,
    pack_readout,
    pad_axis,
    round_up,
)
from chaoscast.data.dataset import FloatArray
from chaoscast.geometry.grid import Grid
from chaoscast.geometry.partition import get_partition
from chaoscast.models.parameters import ModelParameters
from chaoscast.models.reservoir import (
    INPUT_LEVELS,
    MAX_SEGMENT_SIZE,
    STRIP_WIDTH,
    compute_segment_bounds,
    mark_squared_nodes,
)

_MAX_SEGMENT_WEIGHTS = 2**21  # so that threads can split a small reservoir with many inputs
_CACHED_WEIGHTS = 2**17  # about what one core's cache holds
_NODE_COST = 24  # multiply-adds


def pack_reservoir(
    parameters: ModelParameters,
    input_count: int,
    input_basis: FloatArray | None = None,
    integer_weights: Array | None = None,
) -> PackedReservoir:
    """``integer_weights`` replace dense input weights; ``input_basis`` projects the inputs."""
    settings, reservoir = parameters.settings, parameters.reservoir
    dtype, (group_count, size, slot_count) = settings.dtype, reservoir.recurrent_weights.shape
    dense, block = reservoir.input_weights, reservoir.input_weights[:, :0, 0]
    if input_basis is not None:
        dense = reservoir.build_input_matrices(input_count) @ input_basis
        input_count = input_basis.shape[1]
    elif reservoir.block_starts.size:
        dense, block = dense[:, :, :0], dense[:, :, 0]
    recurrent = pad_axis(reservoir.recurrent_weights, 1)
    recurrent = recurrent.reshape(group_count, -1, 2 * STRIP_WIDTH, slot_count).swapaxes(2, 3)
    # A strip that would pass the last node starts in the copy in front of the state instead.
    wraps = reservoir.recurrent_starts > max(size - STRIP_WIDTH, 0)
    strip_alignment = NODE_ALIGNMENT // STRIP_WIDTH
    starts = pad_axis(STRIP_WIDTH + reservoir.recurrent_starts - wraps * size, 1, strip_alignment)
    starts = starts.reshape(group_count, -1, 2, slot_count).swapaxes(2, 3)
    bias = reservoir.bias if reservoir.bias.any() else reservoir.bias[:, :0]
    return PackedReservoir(
        dense_weights=pack_input_weights(
            dense if integer_weights is None else integer_weights, dtype
        ),
        dense_scale=1.0 if integer_weights is None else settings.input_scale / INPUT_LEVELS,
        block_weights=copy_aligned(pad_axis(block, 1), dtype),
        block_starts=pad_axis(reservoir.block_starts, 0, strip_alignment).astype(np.uint32),
        recurrent_weights=copy_aligned(recurrent, dtype).reshape(group_count, -1),
        source_starts=np.ascontiguousarray(starts.reshape(group_count, -1, 2), np.uint32),
        bias=copy_aligned(pad_axis(bias, 1), dtype),
        square_mask=copy_aligned(mark_squared_nodes(settings, STRIP_WIDTH), dtype),
        leak=reservoir.leak,
        degree=slot_count,
        node_count=size,
        input_count=input_count,
    )


def compute_conserved_direction(parameters: ModelParameters, grid: Grid) -> FloatArray:
    """The scaled unit vector along which the spatial mean changes; empty if that is free."""
    scale = parameters.scaling.broadcast_to_points(grid.point_count)[1]
    direction = np.where(grid.is_masked, 0, scale)
    return direction / np.linalg.norm(direction) if parameters.settings.conserve_mean else scale[:0]


class PackedModel:
    """A model packed for one grid. With a basis, it maps coefficients instead of points."""

    def __init__(self, parameters: ModelParameters, grid: Grid, basis: FloatArray | None) -> None:
        settings, size = parameters.settings, parameters.settings.size
        self.dtype, partition = settings.dtype, get_partition(settings.tiling, grid)
        self.input_basis = None if basis is None else basis[:, : parameters.input_rank]
        # A model with a basis is exact to single precision, and its synchronization stays so.
        is_paired = parameters.basis is None and quantization.can_quantize_operands(parameters)
        integers = (
            quantization.quantize_input_weights(parameters, is_paired) if basis is None else None
        )
        self.reservoir = pack_reservoir(
            parameters, partition.input_count, self.input_basis, integers
        )
        nodes, passthrough = parameters.readout[..., :size], parameters.readout[..., size:]
        direction = compute_conserved_direction(parameters, grid)
        if basis is not None:
            if settings.passthrough:
                linear = passthrough[..., :-1] @ basis[:, : parameters.input_rank]
                passthrough = np.concatenate([linear, passthrough[..., -1:]], axis=2)
            nodes, passthrough = basis.T @ nodes, basis.T @ passthrough
            direction = direction @ basis if direction.size else direction
            partition = get_partition("single", Grid(basis.shape[1:]))
        self.partition, self.node_weights, self.passthrough_weights = partition, nodes, passthrough

        # A quantization applies to the coordinates that the readout was fitted in.
        is_faster = parameters.quantization in quantization.list_quantizations(parameters)
        applied = parameters.quantization if is_faster and basis is parameters.basis else None
        joined = pad_axis(np.concatenate([pad_axis(nodes, 2), passthrough], axis=2), 2)
        self._weights, exact, scale = quantization.split_readout(joined, applied)
        scale = scale[partition.owner_tile % partition.group_count, partition.output_index]
        # Segments depend on the size alone, so the sums are the same for any thread count.
        fan = partition.input_count + partition.output_count
        max_size = min(MAX_SEGMENT_SIZE, max(2 * NODE_ALIGNMENT, _MAX_SEGMENT_WEIGHTS // fan))
        if partition.tile_count == 1 and size * fan > _CACHED_WEIGHTS:
            max_size = min(max_size, max(NODE_ALIGNMENT, math.ceil(size / 2)))
        segment_bounds = compute_segment_bounds(size, max_size)
        self._feature_bounds = np.append(segment_bounds[:-1], joined.shape[2])
        # In a basis, a batch of lanes is limited by arithmetic and not by memory.
        weights = self._weights if basis is None else self._weights.astype(self.dtype)
        self.readout = PackedReadout(
            weights=pack_readout(weights, self.dtype, self._feature_bounds),
            exact_weights=pack_readout(exact, self.dtype, np.array([0, NODE_ALIGNMENT])),
            fused_weights=np.zeros((0, 0), self.dtype),
            windows=partition.build_windows()[:, : self.reservoir.input_count].astype(np.uint32),
            owner_tile=partition.owner_tile.astype(np.uintp),
            output_index=partition.output_index.astype(np.uintp),
            output_scale=np.where(partition.grid.is_masked, 0, scale).astype(self.dtype),
            segment_bounds=segment_bounds,
            feature_count=joined.shape[2],
            conserved_direction=direction,
            clip_range=np.array(parameters.value_range if settings.bounded else (), self.dtype),
        )
        fan_in = self.reservoir.input_count if self.reservoir.dense_weights.size else 0
        node_cost = _NODE_COST + settings.degree + fan_in + partition.output_count
        tile_cost = round_up(size) * node_cost + 50 * partition.input_count
        self.step_cost = partition.tile_count * tile_cost

    @cached_property
    def unbatched_readout(self) -> PackedReadout:
        """The layout for too few lanes to share each load of the weights."""
        if can_fuse_readout(self.partition.output_count):
            return self.readout._replace(
                fused_weights=pack_fused_readout(self._weights, self.dtype)
            )
        weights = pack_readout(self._weights, self.dtype, self._feature_bounds, True)
        return self.readout._replace(weights=weights)
