"""The CPU engine: its explicit state, and the layouts that must not change a result."""

import pickle

import numpy as np
import pytest
from designs import GOOD_SINGLE, SMALL, TILINGS, get_parameters
from hypothesis import given
from hypothesis import strategies as st

import chaoscast as cc
from chaoscast.backends.base import RolloutInputs, RolloutState
from chaoscast.backends.cpu.engine import CPU


def compile_engine(model):
    parameters = get_parameters(model)
    return CPU.compile_model(parameters, parameters.grid)


@pytest.mark.parametrize("precision", ["single", "double"])
@pytest.mark.parametrize(("name", "tile_count"), [("single", 1), ("separate", 7), ("shared", 7)])
def test_a_rollout_state_is_unpadded_and_continues_exactly_after_pickling(
    ks, trajectories, name, tile_count, precision
):
    esn = SMALL.but(tiling=TILINGS[name], precision=precision, conserve_mean=True, ridge=0.1)
    model, histories = esn.fit(trajectories), list(ks.values[:3, 300:340])
    engine, inputs = compile_engine(model), RolloutInputs()
    first, state = engine.advance_state(engine.synchronize_state(histories), 7, inputs)
    assert isinstance(state, RolloutState)
    assert state.reservoir.shape == (3, tile_count, SMALL.size)
    basis = engine.parameters.basis
    assert state.prediction.shape == (3, 64 if basis is None else basis.shape[1])
    assert (state.step, list(state.divergence_step)) == (7, [-1] * 3)

    serialized = pickle.dumps(state)
    second = engine.advance_state(state, 6, inputs)[0]
    expected = np.array(model.forecast(histories, 13))
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(np.hstack([first, second]), expected)
    assert pickle.dumps(state) == serialized  # advance_state does not modify its argument

    other_engine, restored = pickle.loads(pickle.dumps(engine)), pickle.loads(serialized)
    np.testing.assert_array_equal(other_engine.advance_state(restored, 6, inputs)[0], second)
    subset = restored.select_members(np.array([2]))
    np.testing.assert_array_equal(other_engine.advance_state(subset, 6, inputs)[0], second[2:])


@pytest.mark.parametrize(("size", "noise"), [(1000, 0.01), (2100, 0.0)])
def test_threads_that_split_one_reservoir_give_identical_results(ks, size, noise):
    """Only the smaller reservoir has recurrent weights between its segments."""
    data = ks.values[0, :1500] + noise * np.random.default_rng(0).normal(size=(1500, 64))
    data = np.hstack([data, data[::-1, :20]]) if noise else data
    model = GOOD_SINGLE.but(size=size, ridge=10.0).fit(data)
    assert len(compile_engine(model).closed_loop.model.readout.segment_bounds) > 2
    expected = model.forecast([data] * 7, 600)[6]
    for thread_count in (1, 2, 3):
        with cc.use_threads(thread_count):
            np.testing.assert_array_equal(model.forecast(data, 600), expected)


@given(
    output_count=st.integers(5, 8),
    size=st.sampled_from([9, 64, 75, 1100]),
    degree=st.sampled_from([1, 3, 4.5]),
    leak=st.sampled_from([1.0, 0.6]),
    passthrough=st.booleans(),
    precision=st.sampled_from(["single", "double"]),
)
def test_the_fused_readout_of_one_member_equals_a_batch(ks, output_count, **settings):
    data, tiling = ks.values[0, :200, :16], cc.Tiling(output_count, 2, False, "fixed")
    model = SMALL.but(tiling=tiling, ridge=1.0, **settings).fit(data)
    assert compile_engine(model).closed_loop.model.unbatched_readout.fused_weights.size
    np.testing.assert_array_equal(model.forecast(data, 9), model.forecast([data] * 4, 9)[3])
