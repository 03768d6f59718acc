"""Weights that are stored as small integers.

Once a step's weights exceed the cache, its speed is that of reading them. Dense input weights are
drawn from 255 levels, so each fits in a byte. A large readout is quantized when it is fitted. A
model that was trained with enough noise also rounds the operands of those weights.
"""

from collections.abc import Sequence

import numpy as np

from chaoscast.backends.base import Array
from chaoscast.backends.cpu.kernels.error_feedback import quantize_block
from chaoscast.backends.cpu.kernels.nodes import FUSED_OUTPUT_COUNT, can_fuse_readout
from chaoscast.backends.cpu.kernels.products import NODE_ALIGNMENT, pack_integer_pairs
from chaoscast.backends.cpu.kernels.quantized_products import (
    INT8_LEVELS,
    INT16_LEVELS,
    MAX_INT8_SUM_LENGTH,
    compute_input_levels,
)
from chaoscast.backends.cpu.kernels.simd import HAS_FEW_REGISTERS
from chaoscast.data.dataset import FloatArray
from chaoscast.geometry.partition import get_partition
from chaoscast.models.parameters import ModelParameters, Quantization
from chaoscast.models.reservoir import INPUT_LEVELS, MAX_SEGMENT_SIZE

NEGLIGIBLE_CHANGE = 0.05  # of a model's own error
TEST_ROW_COUNT = 128
MIN_WEIGHTS = 2**19  # two megabytes in single precision
MIN_WEIGHTS_IN_BASIS = 2**17  # the input weights are as many again, and cannot be bytes
# States and recurrent weights are as many again. With few registers, conversion costs too much.
MIN_FUSED_WEIGHTS = np.inf if HAS_FEW_REGISTERS else 2**18
_BLOCK_SIZE = 32


def convert_to_integers(
    weights: FloatArray, steps: FloatArray | float, levels: int
) -> Array | None:
    """weights / steps, or None unless these are all integers of at most ``levels``."""
    integers = np.rint(weights / steps)
    is_exact = np.abs(integers).max() <= levels and np.abs(integers - weights / steps).max() < 1e-3
    return integers.astype(np.min_scalar_type(-levels)) if is_exact else None


def can_quantize_operands(parameters: ModelParameters) -> bool:
    """Whether the training noise far exceeds the rounding of the inputs to 16 bits."""
    settings, grid = parameters.settings, parameters.grid
    if settings.precision != "single" or grid.column_count > grid.point_count:
        return False  # a forcing has no known range
    levels = compute_input_levels(get_partition(settings.tiling, grid).input_count)
    rounding_error = np.abs(parameters.value_range).max() / levels / np.sqrt(12)
    return bool(rounding_error <= NEGLIGIBLE_CHANGE * settings.noise)


def quantize_input_weights(parameters: ModelParameters, is_paired: bool) -> Array | None:
    """Large dense input weights as bytes; None for any others."""
    weights, settings = parameters.reservoir.input_weights, parameters.settings
    if settings.input_layout != "dense" or weights.size < MIN_WEIGHTS:
        return None
    integers = convert_to_integers(weights, settings.input_scale / INPUT_LEVELS, INPUT_LEVELS)
    return pack_integer_pairs(integers) if is_paired and integers is not None else integers


def list_quantizations(parameters: ModelParameters) -> list[Quantization]:
    """Those that would speed up the closed loop on this processor, the coarsest first."""
    settings, basis, weight_count = parameters.settings, parameters.basis, parameters.readout.size
    group_count, output_count, feature_count = parameters.readout.shape
    if settings.precision != "single":
        return []
    if output_count <= FUSED_OUTPUT_COUNT:
        is_fused = can_fuse_readout(output_count) and basis is None
        return [Quantization(INT16_LEVELS)] * (is_fused and weight_count >= MIN_FUSED_WEIGHTS)
    if basis is not None:
        # In a basis, the passthrough weights would be mixtures of the quantized ones.
        is_large = basis.shape[1] * feature_count >= MIN_WEIGHTS_IN_BASIS
        return [Quantization(INT16_LEVELS)] * (is_large and not settings.passthrough)
    if weight_count < MIN_WEIGHTS:
        return []
    int16 = Quantization(INT16_LEVELS, 0, can_quantize_operands(parameters))
    fits_sum = MAX_SEGMENT_SIZE + feature_count - settings.size <= MAX_INT8_SUM_LENGTH
    if (
        int16.quantizes_features
        and group_count == 1
        and fits_sum
        and settings.size > NODE_ALIGNMENT
    ):
        return [Quantization(INT8_LEVELS, NODE_ALIGNMENT, True), int16]
    return [int16]


def split_readout(
    readout: FloatArray, quantization: Quantization | None
) -> tuple[Array, FloatArray, FloatArray]:
    """(weights, exact leading weights, scale), whose (weights + leading) * scale is the readout."""
    if quantization is None:
        return readout, readout[..., :0], np.ones(readout.shape[:2])
    steps = quantization.compute_steps(readout)
    scaled = readout / steps
    exact = scaled[..., : quantization.exact_count].copy()
    scaled[..., : quantization.exact_count] = 0
    integers = np.rint(scaled).astype(np.min_scalar_type(-quantization.levels))
    weights = pack_integer_pairs(integers) if quantization.quantizes_features else integers
    return weights, exact, steps[..., 0]


def quantize_weights(
    weights: FloatArray, factor: FloatArray, quantization: Quantization
) -> FloatArray:
    """Quantize with error feedback, so that the predictions change little.

    With the regression's Cholesky factor U, a change D moves the predictions by |U Dᵀ|. U is
    triangular, so from the last feature back, each weight can cancel one term of that to within
    half a step. The remainder is large only for the first few features.
    """
    steps, (levels, exact_count, _) = quantization.compute_steps(weights), quantization
    scaled = np.ascontiguousarray((weights / steps).T)
    change = np.zeros_like(scaled)
    for stop in range(len(scaled), 0, -_BLOCK_SIZE):
        start = max(0, stop - _BLOCK_SIZE)
        terms = factor[start:stop, stop:] @ change[stop:]
        quantize_block(factor, terms, scaled, change, start, exact_count, levels)
    return scaled.T * steps


def select_quantization(
    options: Sequence[Quantization],
    weights: FloatArray,
    factor: FloatArray,
    features: FloatArray,
    targets: FloatArray,
) -> tuple[FloatArray, Quantization | None]:
    """Apply the first option that changes the predictions of some test rows negligibly."""
    tolerance = NEGLIGIBLE_CHANGE * np.linalg.norm(features @ weights.T - targets)
    steps = Quantization(INT16_LEVELS).compute_steps(features)
    feature_error = np.linalg.norm((np.rint(features / steps) * steps - features) @ weights.T)
    for quantization in options:
        if not quantization.quantizes_features or feature_error <= tolerance:
            quantized = quantize_weights(weights, factor, quantization)
            if np.linalg.norm(features @ (quantized - weights).T) <= tolerance:
                return quantized, quantization
    return weights, None
