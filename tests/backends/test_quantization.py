"""Weights that are stored as integers."""

from unittest import mock

import numba
import numpy as np
import pytest
from designs import GOOD_SINGLE, SMALL, get_parameters
from hypothesis import given
from hypothesis import strategies as st
from oracle import Oracle

import chaoscast as cc
from chaoscast.backends.cpu import features as features_module
from chaoscast.backends.cpu import quantization
from chaoscast.backends.cpu.engine import CPU
from chaoscast.backends.cpu.kernels import products, quantized_products
from chaoscast.models.parameters import Quantization


def pack_model(model):
    parameters = get_parameters(model)
    return CPU.compile_model(parameters, parameters.grid).closed_loop.model


def create_oracle(model, data):
    """An oracle with the model's readout."""
    oracle = Oracle(model, [data])
    oracle.readouts = get_parameters(model).readout
    return oracle


def add_noise(data, deviation):
    return data + deviation * np.random.default_rng(0).normal(size=data.shape)


@pytest.mark.parametrize("noise", [0.01, 0.0])
def test_a_large_readout_is_quantized_only_if_the_change_is_negligible(noise):
    row_count = 3000 if noise else 400  # few rows are fitted almost exactly
    data = add_noise(cc.KS(200, 512).simulate(row_count, substeps=1).values, noise)
    tiling = "single" if noise else cc.Tiling(256, 0, False, "periodic")
    esn = SMALL.but(size=1030, input_scale=0.01, precision="single", passthrough=True)
    model = esn.but(tiling=tiling, ridge=1e-3 if noise else 1e-7).fit(data)
    parameters, packed = get_parameters(model), pack_model(model)
    assert parameters.quantization == (Quantization(32767) if noise else None)
    assert packed.reservoir.dense_weights.dtype == np.int8
    assert packed.readout.weights.dtype == (np.int16 if noise else np.float32)
    oracle = create_oracle(model, data)
    expected = oracle.forecast(data[-30:], 2)
    for forecast in model.forecast([data[-30:]] * 9, 2):
        np.testing.assert_allclose(forecast, expected, atol=1e-4)
    if noise:
        features, targets = oracle.build_regression([data], 0)
        gram = features.T @ features + 1e-3 * np.eye(features.shape[1])
        exact = np.linalg.solve(gram, features.T @ targets).T
        change = features @ (parameters.readout[0] - exact).T
        assert change.std() < 0.05 * (features @ exact.T - targets).std()


@pytest.fixture(scope="module")
def wide_data():
    return cc.KS(60, 768).simulate(3000, substeps=1).values


@pytest.mark.parametrize(
    ("point_count", "levels", "pair_dtype"), [(511, 127, np.uint16), (768, 32767, np.uint32)]
)
def test_integer_products_add_little_to_the_error_of_a_noisy_model(
    wide_data, monkeypatch, point_count, levels, pair_dtype
):
    if levels > 127:
        monkeypatch.setattr(quantization, "MAX_INT8_SUM_LENGTH", 0)
    data = add_noise(wide_data[:, :point_count], 0.02)
    model = SMALL.but(size=1030, input_scale=0.01, noise=2e-3, precision="single").fit(data)
    parameters, packed, oracle = (
        get_parameters(model),
        pack_model(model),
        create_oracle(model, data),
    )
    assert (parameters.quantization.levels, parameters.quantization.quantizes_features) == (
        levels,
        True,
    )
    assert (packed.reservoir.dense_weights.dtype, packed.readout.weights.dtype) == (
        np.uint16,
        pair_dtype,
    )
    features, targets = oracle.build_regression([data[:200]], 0)
    exact = get_parameters(model.settings.but(precision="double").fit(data)).readout[0]
    change = features @ (parameters.readout[0] - exact).T
    assert change.std() < 0.05 * (features @ exact.T - targets).std()
    starts = range(30, 2530, 500)
    histories = [data[start - 30 : start] for start in starts]
    batch = model.forecast(histories, 3)
    for start, history, forecast in zip(starts, histories, batch, strict=True):
        expected = oracle.forecast(history, 1)[0]
        assert (forecast[0] - expected).std() < 0.05 * (expected - data[start]).std()
        np.testing.assert_array_equal(model.forecast(history, 3), forecast)


def test_int8_input_weights_do_not_overflow_on_the_largest_inputs():
    input_count = 4096
    weights = products.pack_integer_pairs(np.full((1, 64, input_count), -127, np.int8))
    packed = products.pack_input_weights(weights, np.float32)[0]
    buffer = quantized_products.allocate_quantization_buffer(1, input_count)
    inputs, output = np.full((1, input_count), 3, np.float32), np.zeros((1, 64), np.float32)
    multiply = numba.njit(lambda *arguments: quantized_products.dispatch_input_weights(*arguments))
    multiply(packed, inputs, output, 1, 0, 64, input_count, buffer)
    np.testing.assert_allclose(output, -127 * 3 * input_count, rtol=1e-6)


def test_an_int8_readout_does_not_overflow_on_the_longest_sum():
    length = products.round_up(quantized_products.MAX_INT8_SUM_LENGTH) + products.NODE_ALIGNMENT
    weights = products.pack_integer_pairs(np.full((1, 4, length), -127, np.int8))
    packed = products.pack_readout(weights, np.float32, np.array([0, length]))[0]
    buffer = quantized_products.allocate_quantization_buffer(1, length)
    inputs, output = np.full((1, length), 3, np.float32), np.zeros((1, 4), np.float32)
    multiply = numba.njit(lambda *arguments: quantized_products.dispatch_readout(*arguments))
    multiply(packed, inputs, output, 1, 0, length, buffer)
    np.testing.assert_allclose(output, -127 * 3 * length, rtol=1e-6)


@given(
    seed=st.integers(0, 1000),
    feature_count=st.integers(150, 300),
    exact_count=st.sampled_from([0, 20]),
)
def test_error_feedback_beats_rounding_to_nearest(seed, feature_count, exact_count):
    rng, option = np.random.default_rng(seed), Quantization(127, exact_count)
    rows = rng.normal(size=(2000, 3)) @ rng.normal(size=(3, feature_count))
    rows += 1e-3 * rng.normal(size=rows.shape)
    training, test, weights = rows[:1000], rows[1000:], rng.normal(size=(30, feature_count))
    factor = np.linalg.cholesky(training.T @ training).T
    quantized = quantization.quantize_weights(weights, factor, option)
    steps = option.compute_steps(weights)
    np.testing.assert_allclose(option.compute_steps(quantized), steps)
    integers = (quantized / steps)[:, exact_count:]
    np.testing.assert_allclose(integers, np.rint(integers))
    rounding_error = np.linalg.norm(test @ (np.rint(weights / steps) * steps - weights).T)
    max_ratio = 0.01 if exact_count else 0.4
    assert np.linalg.norm(test @ (quantized - weights).T) < max_ratio * rounding_error


@pytest.mark.parametrize("solver", ["direct", "iterative"])
def test_a_readout_in_a_basis_is_quantized_and_saved(tmp_path, monkeypatch, solver):
    data = cc.KS(22, 128).simulate(5000).values
    esn = GOOD_SINGLE.but(size=1100, input_scale=0.01, ridge=1e-5, solver=solver)
    exact_model = esn.fit(data[:4500])
    monkeypatch.setattr(quantization, "MIN_WEIGHTS_IN_BASIS", 2**15)
    model = esn.fit(data[:4500])
    model.save(tmp_path / "model.nc")
    loaded = cc.load(tmp_path / "model.nc")
    assert pack_model(loaded).unbatched_readout.weights.dtype == np.int16
    histories = [data[start - 20 : start] for start in range(4520, 5000, 10)]
    quantized, exact = (np.array(x.forecast(histories, 30)) for x in (model, exact_model))
    assert 0 < (quantized - exact)[:, 0].std() < 0.05 * (exact[:, 0] - data[4520::10]).std()
    np.testing.assert_array_equal(loaded.forecast(histories[3], 30), quantized[3])
    expected = create_oracle(model, data).forecast(histories[3], 3)
    np.testing.assert_allclose(quantized[3, :3], expected, atol=1e-4)


def test_quantized_fused_readouts_are_equal_alone_and_in_a_batch(ks, monkeypatch):
    data, tiling = ks.values[0, :1500], cc.Tiling(8, 4, False, "periodic")
    esn = SMALL.but(size=200, tiling=tiling, precision="single")
    exact_model = esn.fit(data)
    monkeypatch.setattr(quantization, "MIN_FUSED_WEIGHTS", 2**13)
    pack_reservoir = mock.Mock(wraps=features_module.pack_reservoir)
    monkeypatch.setattr(features_module, "pack_reservoir", pack_reservoir)
    with cc.use_threads(1):
        model = esn.fit(data)
    assert pack_reservoir.call_count == 1  # not once for each tile
    assert pack_model(model).unbatched_readout.fused_weights.dtype == np.int16
    histories = [ks.values[1, start - 20 : start] for start in range(20, 2000, 20)]
    quantized, exact = (np.array(x.forecast(histories, 3)) for x in (model, exact_model))
    errors = exact[:, 0] - ks.values[1, 20:2000:20]
    assert 0 < (quantized - exact)[:, 0].std() < 0.05 * errors.std()
    np.testing.assert_array_equal(model.forecast(histories[3], 3), quantized[3])
