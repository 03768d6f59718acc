"""Each CPU kernel against plain NumPy. test_vector_widths.py reruns this file at other widths."""

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chaoscast.backends.cpu.kernels import nodes, pipeline, products, quantized_products, simd
from chaoscast.backends.cpu.kernels.residual_products import add_residual_products, pack_readouts
from chaoscast.backends.cpu.kernels.tanh import tanh

parametrize_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


compile_kernel = numba.njit(pipeline_class=pipeline.SIMD_KERNEL_COMPILER)


@compile_kernel
def apply_tanh(values, out):
    for start in range(0, len(values), simd.get_width(values)):
        simd.store(out, start, tanh(simd.load(values, start)))


def wrap_subroutine(subroutine):
    """Make a function that only kernels call callable from Python."""
    return compile_kernel(lambda *arguments: subroutine(*arguments))


call_input_weights = wrap_subroutine(quantized_products.dispatch_input_weights)
call_readout = wrap_subroutine(quantized_products.dispatch_readout)
apply_input_weights = wrap_subroutine(products.apply_input_weights)
apply_readout = wrap_subroutine(products.apply_readout)
update_nodes = wrap_subroutine(nodes.update_nodes)
update_nodes_with_readout = wrap_subroutine(nodes.update_nodes_with_readout)


def draw_small_integers(*shapes):
    """Sums of their products are exact in any order, so a single misplaced value is detected."""
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(float) for shape in shapes]


def multiply_quantized_inputs(weights, x):
    packed = products.pack_input_weights(products.pack_integer_pairs(weights[None]), np.float32)[0]
    out = np.zeros((len(x), len(weights)), np.float32)
    buffer = quantized_products.allocate_quantization_buffer(*x.shape)
    call_input_weights(packed, x, out, len(x), 0, len(weights), x.shape[1], buffer)
    return out


def multiply_quantized_readout(weights, x):
    pairs, bounds = products.pack_integer_pairs(weights[None]), np.array([0, x.shape[1]])
    out = np.zeros((len(x), len(weights)), np.float32)
    buffer = quantized_products.allocate_quantization_buffer(*x.shape)
    call_readout(
        products.pack_readout(pairs, np.float32, bounds)[0], x, out, len(x), *bounds, buffer
    )
    return out


@parametrize_dtype
def test_tanh_is_accurate_to_four_ulp(dtype):
    magnitudes = np.r_[np.geomspace(1e-30, 1e30, 4000), np.linspace(0, 25, 7998), np.inf, np.nan]
    values = np.concatenate([magnitudes, -magnitudes]).astype(dtype)
    actual = np.empty_like(values)
    apply_tanh(values, actual)
    np.testing.assert_allclose(actual, np.tanh(values.astype(float)), rtol=4 * np.finfo(dtype).eps)


@parametrize_dtype
@given(lane_count=st.integers(1, 12), block_count=st.integers(1, 6), input_count=st.integers(1, 64))
def test_input_product_matches_numpy(dtype, lane_count, block_count, input_count):
    node_count = block_count * products.NODE_ALIGNMENT
    weights, x = draw_small_integers((node_count, input_count), (lane_count, input_count))
    packed = products.pack_input_weights(weights[None], dtype)[0]
    actual = np.zeros((lane_count, node_count), dtype)
    apply_input_weights(packed, x.astype(dtype), actual, lane_count, 0, node_count)
    np.testing.assert_array_equal(actual, x @ weights.T)


@parametrize_dtype
@given(lane_count=st.integers(1, 12), output_count=st.integers(1, 70))
def test_readout_of_each_segment_matches_numpy(dtype, lane_count, output_count):
    bounds = np.array([0, 128, 192])
    weights, x = draw_small_integers((output_count, 192), (lane_count, 192))
    packed = products.pack_readout(weights[None], dtype, bounds, lane_count == 1)
    actual = np.zeros((lane_count, products.count_packed_outputs(packed)), dtype)
    for start, stop in ((0, 128), (128, 192)):
        segment = np.ascontiguousarray(x[:, start:stop], dtype)
        apply_readout(packed[0], segment, actual, lane_count, start, stop)
        np.testing.assert_array_equal(actual[:, :output_count], segment @ weights[:, start:stop].T)


def test_empty_weights_can_be_packed():
    assert products.pack_readout(np.zeros((1, 64, 0)), np.float32, np.array([0, 64])).size == 0
    assert products.pack_input_weights(np.zeros((1, 64, 0)), np.float32).size == 0


@pytest.mark.parametrize("multiply", [multiply_quantized_inputs, multiply_quantized_readout])
@pytest.mark.parametrize("lane_count", [1, 7])
def test_int8_products_match_numpy(multiply, lane_count):
    rng = np.random.default_rng(0)
    weights = rng.integers(-127, 128, (64, 128), np.int8)
    x = rng.uniform(-1, 1, (lane_count, 128)).astype(np.float32)
    np.testing.assert_allclose(multiply(weights, x), x @ weights.T.astype(float), rtol=0, atol=0.05)


@pytest.mark.parametrize(
    ("multiply", "length"),
    [
        (multiply_quantized_inputs, 4096),
        (
            multiply_quantized_readout,
            products.round_up(quantized_products.MAX_INT8_SUM_LENGTH + 64),
        ),
    ],
)
def test_longest_int8_sum_does_not_overflow(multiply, length):
    actual = multiply(np.full((64, length), -127, np.int8), np.full((1, length), 3, np.float32))
    np.testing.assert_allclose(actual, -127 * 3 * length, rtol=1e-6)


@parametrize_dtype
@pytest.mark.parametrize("layout", ["dense", "block"])
@pytest.mark.parametrize("degree", [2, 3])
def test_state_update_and_fused_readout_match_numpy(dtype, layout, degree):
    rng, count, width = np.random.default_rng(0), 128, nodes.STRIP_WIDTH
    state, window, input_term, block, bias = rng.uniform(-1, 1, (5, count)).astype(dtype)
    state, strip_offsets = np.r_[state[-width:], state], np.arange(width)
    # Axes: (pair, slot, strip of the pair, node of the strip).
    recurrent = rng.uniform(-1, 1, (count // (2 * width), degree, 2, width)).astype(dtype)
    source_starts = rng.integers(count, size=recurrent.shape[:3], dtype=np.uint32)
    input_starts = rng.integers(count - width, size=count // width, dtype=np.uint32)
    readout = rng.normal(size=(nodes.FUSED_OUTPUT_COUNT, count))

    total = (recurrent * state[source_starts[..., None] + strip_offsets]).sum(axis=1).ravel() + bias
    inputs = window[input_starts[:, None] + strip_offsets].ravel()
    total += block * inputs if layout == "block" else 0.5 * input_term
    expected_state = 0.75 * np.tanh(total) + 0.25 * state[width:]
    expected_features = expected_state ** (1 + np.arange(count) % 2)

    weights = nodes.PackedReservoir(
        np.zeros((1, 0, 0, 0), dtype),
        0.5,
        block[None, : count if layout == "block" else 0].copy(),
        input_starts,
        recurrent.reshape(1, -1),
        source_starts.reshape(1, -1, 2),
        bias[None],
        (strip_offsets % 2).astype(dtype),
        0.75,
        degree,
        count,
        count,
    )
    next_state, features, tolerance = np.zeros_like(state), input_term.copy(), np.finfo(dtype).eps
    update_nodes((weights, 0, window, state, features), next_state, 0, count)
    np.testing.assert_allclose(next_state[width:], expected_state, rtol=0, atol=10 * tolerance)
    np.testing.assert_allclose(features, expected_features, rtol=0, atol=10 * tolerance)
    np.testing.assert_array_equal(next_state[:width], next_state[-width:])

    fused_state, outputs = np.zeros_like(state), np.zeros(len(readout), dtype)
    packed = nodes.pack_fused_readout(readout[None], dtype)[0]
    operands = weights, 0, window, state, input_term.copy()
    update_nodes_with_readout(operands, fused_state, 0, count, packed, count, outputs)
    np.testing.assert_array_equal(fused_state, next_state)
    np.testing.assert_allclose(outputs, readout @ expected_features, rtol=0, atol=200 * tolerance)


@given(
    row_count=st.integers(1, 300),
    feature_count=st.integers(1, 70) | st.integers(380, 450),
    output_count=st.integers(1, 70),
    readout_count=st.integers(1, 3),
)
def test_residual_products_match_numpy(row_count, feature_count, output_count, readout_count):
    features, targets, weights = draw_small_integers(
        (row_count, feature_count),
        (row_count, output_count),
        (readout_count * output_count, feature_count),
    )
    readouts, squares = pack_readouts(weights, np.float32), np.empty((row_count, readout_count))
    cases = (targets[:, :0].copy(), 0), (targets, np.tile(targets, readout_count))
    for case_targets, tiled_targets in cases:
        errors, total = tiled_targets - features @ weights.T, np.ones(weights.shape)
        add_residual_products(readouts, features.astype(np.float32), case_targets, total, squares)
        np.testing.assert_array_equal(total, 1 + errors.T @ features)
    expected_squares = (errors**2).reshape(row_count, readout_count, -1).sum(axis=2)
    np.testing.assert_array_equal(squares, expected_squares)
