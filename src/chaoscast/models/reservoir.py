"""The fixed random weights of a model."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from chaoscast.data.dataset import FloatArray
from chaoscast.errors import ChaoscastError
from chaoscast.geometry.partition import ClusteredAxis, IndexArray, Partition, TiledAxis
from chaoscast.models.settings import Hyperparameters

STRIP_WIDTH = 16  # consecutive nodes that read consecutive sources; part of the file format
INPUT_LEVELS = 127  # on each side of zero, so that a dense input weight fits in a byte
MAX_MEMORY_LENGTH = 2000
MAX_SEGMENT_SIZE = 1024  # nodes whose features and readout stay in the L1 cache
_SEGMENT_ALIGNMENT = 64


def compute_segment_bounds(size: int, max_size: int = MAX_SEGMENT_SIZE) -> IndexArray:
    """Halve the padded nodes until no segment exceeds ``max_size``. The last is the longest."""
    count = 2 ** max(0, math.ceil(math.log2(size / max_size)))
    block_count = math.ceil(size / _SEGMENT_ALIGNMENT)
    return _SEGMENT_ALIGNMENT * (np.arange(count + 1) * block_count // count)


def mark_squared_nodes(settings: Hyperparameters, node_count: int) -> NDArray[np.bool_]:
    # Nodes count from 1, so the even ones have odd indices.
    parity = {"square-even": 1, "square-odd": 0, "plain": -1}[settings.features]
    return np.arange(node_count) % 2 == parity


@dataclass(frozen=True, eq=False)
class Reservoir:
    """r <- (1 - leak) r + leak tanh(A r + W u + b), for each group of tiles.

    In slot s, node j reads node ``(recurrent_starts[j // 16, s] + j % 16) % size``. With the block
    layout W has one column, and node j reads input ``(block_starts[j // 16] + j % 16) % inputs``.
    """

    input_weights: FloatArray  # (group, node, input)
    block_starts: IndexArray  # (strip,), or empty for a full W
    recurrent_weights: FloatArray  # (group, node, slot)
    recurrent_starts: IndexArray  # (group, strip, slot)
    bias: FloatArray  # (group, node)
    leak: float

    @property
    def size(self) -> int:
        return self.bias.shape[1]

    def compute_sources(self) -> IndexArray:
        """(group, node, slot): the node that each recurrent weight reads."""
        strip, offset = np.divmod(np.arange(self.size), STRIP_WIDTH)
        return (self.recurrent_starts[:, strip] + offset[:, None]) % self.size

    def compute_block_inputs(self, input_count: int) -> IndexArray:
        """(node,): the input that each node reads in the block layout."""
        strip, offset = np.divmod(np.arange(self.size), STRIP_WIDTH)
        return (self.block_starts[strip] + offset) % input_count

    def build_input_matrices(self, input_count: int) -> FloatArray:
        """W in full: (group, node, input)."""
        if not self.block_starts.size:
            return self.input_weights
        is_read = self.compute_block_inputs(input_count)[:, None] == np.arange(input_count)
        return self.input_weights * is_read

    def build_recurrent_product(self) -> Callable[[FloatArray], FloatArray]:
        """The function r -> A r, on (group, node)."""
        offsets = self.size * np.arange(len(self.bias))[:, None, None]
        sources = np.ascontiguousarray(np.moveaxis(self.compute_sources() + offsets, 2, 0))
        weights = np.ascontiguousarray(np.moveaxis(self.recurrent_weights, 2, 0))
        return lambda states: np.einsum("sgn,sgn->gn", weights, states.take(sources))

    @cached_property
    def _contraction_bounds(self) -> FloatArray:
        """A bound on what remains of a unit change in every node, after 1, 2, ... steps.

        It holds for any input, because no weight of A is negative and tanh's slope is at most 1.
        """
        multiply, change, bounds = self.build_recurrent_product(), np.ones(self.bias.shape), [1.0]
        while 1e-16 < bounds[-1] < 1e6 and len(bounds) <= MAX_MEMORY_LENGTH:
            change = (1 - self.leak) * change + self.leak * multiply(change)
            bounds.append(float(change.max()))
        return np.array(bounds[1:])

    def compute_memory_length(self, tolerance: float) -> int | None:
        """How many samples determine the state within a tolerance; None if there is no bound."""
        steps = np.flatnonzero(self._contraction_bounds <= tolerance)
        return int(steps[0]) + 1 if steps.size else None


def draw_reservoir(settings: Hyperparameters, partition: Partition) -> Reservoir:
    """Draw the weights from the seed."""
    input_rng, recurrent_rng, bias_rng = np.random.default_rng([settings.seed, 1]).spawn(3)
    size, slot_count = settings.size, math.ceil(settings.degree)
    shape, strips = (partition.group_count, size), np.arange(math.ceil(size / STRIP_WIDTH))
    weights = recurrent_rng.uniform(size=(*shape, slot_count))
    weights[..., -1] *= recurrent_rng.uniform(size=shape) < settings.degree - (slot_count - 1)
    starts = recurrent_rng.integers(size, size=(shape[0], len(strips), slot_count))
    # Threads split a single reservoir by segments. Unconnected segments exchange no states.
    max_size = MAX_SEGMENT_SIZE if settings.tiling == "single" else size
    bounds = np.minimum(compute_segment_bounds(size, max_size), size)
    if len(bounds) > 2:
        segment = np.searchsorted(bounds, STRIP_WIDTH * strips[:, None], "right") - 1
        starts = bounds[segment] + starts * (np.diff(bounds)[segment] - STRIP_WIDTH + 1) // size
    input_weights, block_starts = _draw_input_weights(settings, partition, strips, input_rng)
    bias = bias_rng.uniform(-settings.bias, settings.bias, shape)
    unscaled = Reservoir(input_weights, block_starts, weights, starts, bias, settings.leak)
    radii = _compute_spectral_radii(unscaled, bounds)[..., None] if settings.spectral_radius else 1
    return replace(unscaled, recurrent_weights=weights * (settings.spectral_radius / radii))


def _draw_input_weights(
    settings: Hyperparameters, partition: Partition, strips: IndexArray, rng: np.random.Generator
) -> tuple[FloatArray, IndexArray]:
    input_count, scale = partition.input_count, settings.input_scale
    shape = (partition.group_count, settings.size, input_count)
    if settings.input_layout == "dense":
        levels = rng.integers(-INPUT_LEVELS, INPUT_LEVELS + 1, shape)
        return levels * (scale / INPUT_LEVELS), strips[:0]
    if settings.input_layout == "local":
        weights = rng.uniform(-scale, scale, shape)
        return _localize_weights(weights, settings, partition, rng), strips[:0]
    if settings.size < input_count:
        raise ChaoscastError(
            f"the block layout gives each node one input, so size must be at least the "
            f"{input_count} inputs, not {settings.size}"
        )
    # The extra offset after each cycle keeps an input from reaching only squared nodes.
    starts = STRIP_WIDTH * strips + strips // math.ceil(input_count / STRIP_WIDTH)
    return rng.uniform(-scale, scale, (*shape[:2], 1)), starts % input_count


def _localize_weights(
    weights: FloatArray, settings: Hyperparameters, partition: Partition, rng: np.random.Generator
) -> FloatArray:
    """Give each node a Gaussian patch of the window, mostly over the points that it predicts.

    A local equation couples neighbors, so nodes that mix distant points are wasted. Widths and
    norms vary between nodes, which makes ``input_width`` and ``input_scale`` less critical.
    """
    shape, grid = (*weights.shape[:2], 1), partition.grid
    widths, squares = settings.input_width * rng.lognormal(0, 0.3, shape), np.zeros(shape)
    for axis in partition.axes:
        distances = _draw_patch_distances(axis, shape, settings.input_width / 2, rng)
        squares = (squares[..., None] + distances[..., None, :] ** 2).reshape(*shape[:2], -1)
    exponents = (squares - squares.min(axis=2, keepdims=True)) / widths**2
    exponents = np.tile(exponents, grid.variable_count + grid.forcing_field_count)
    exponents = np.pad(exponents, [(0, 0), (0, 0), (0, grid.forcing_series_count)])
    weights = np.where(exponents < 25, weights * np.exp(-exponents), 0)  # denormals are slow
    norms = settings.input_scale / math.sqrt(3) * rng.lognormal(0, 0.3, shape)
    return weights * (norms / np.linalg.norm(weights, axis=2, keepdims=True))


def _draw_patch_distances(
    axis: TiledAxis, shape: tuple[int, ...], jitter: float, rng: np.random.Generator
) -> FloatArray:
    """(group, node, input): distances, in grid spacings, from a random center for each node."""
    if isinstance(axis, ClusteredAxis):
        spacings = np.maximum(np.median(axis.mesh.spacings[axis.windows], axis=1), 1)
        members, squares = rng.integers(axis.size, size=shape), np.zeros(shape)
        for coordinate in axis.mesh.positions.T:
            positions = (coordinate[axis.windows] / spacings[:, None])[:, None]
            centers = np.take_along_axis(positions, members, 2) + rng.laplace(0, jitter, shape)
            squares = squares + (positions - centers) ** 2
        return np.where(axis.windows[:, None] < 0, np.inf, np.sqrt(squares))
    centers = axis.halo - 0.5 + rng.uniform(0, axis.size, shape)
    centers = np.clip(centers + rng.laplace(0, jitter, shape), 0, axis.window_length - 1)
    distances = np.abs(np.arange(axis.window_length) - centers)
    if axis.boundary == "periodic":
        return np.minimum(distances, np.abs(axis.point_count - distances))
    return distances


def _compute_spectral_radii(reservoir: Reservoir, bounds: IndexArray) -> FloatArray:
    """(group, node): the spectral radius of the node's segment, by power iteration.

    No weight is negative and every node has one, so the radius is a positive eigenvalue. Adding a
    multiple of the identity separates it from complex eigenvalues of the same modulus.
    """
    multiply, vector = reservoir.build_recurrent_product(), np.ones(reservoir.bias.shape)
    radii, converged_count = np.zeros((len(vector), 1)), 0
    shift = 0.1 * reservoir.recurrent_weights.sum(axis=2).mean()
    for _ in range(20_000):
        product = multiply(vector)
        after, before = (np.add.reduceat(x, bounds[:-1], axis=1) for x in (product, vector))
        radii, previous = after / before, radii
        has_converged = np.abs(radii / np.maximum(previous, 1e-300) - 1).max() < 1e-8
        if (converged_count := (converged_count + 1) * has_converged) == 4:
            break
        vector = (product + shift * vector) / (radii + shift).repeat(np.diff(bounds), axis=1)
    return radii.repeat(np.diff(bounds), axis=1)
