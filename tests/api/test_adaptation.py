"""Transfer with a given alpha, online adaptation, and the transfer curve."""

import numpy as np
import pytest
import xarray as xr
from advection import LINEAR, POINT_COUNT, simulate_advection
from designs import SMALL, TILINGS
from hypothesis import given, settings
from hypothesis import strategies as st

import chaoscast as cc

parametrize_tilings = pytest.mark.parametrize("tiling", TILINGS.values(), ids=TILINGS)


@parametrize_tilings
def test_transfer_preserves_the_source_and_its_scaling(ks, tiling):
    source = SMALL.but(tiling=tiling, normalize=True).fit(ks[0, :500])
    expected = source.forecast(ks[1], 3)
    adapted = source.transfer(2 * ks[2, :200], alpha=1e-3)
    xr.testing.assert_identical(source.forecast(ks[1], 3), expected)
    assert np.abs(adapted.forecast(ks[1], 3) - expected).max() > 1e-3
    np.testing.assert_allclose(
        source.transfer(2 * ks[2, :200], 1e14).forecast(ks[1], 3), expected, atol=1e-7
    )


@parametrize_tilings
@settings(max_examples=3)
@given(split_indices=st.lists(st.integers(1, 219), max_size=6, unique=True))
def test_a_stream_without_forgetting_equals_one_transfer(ks, tiling, split_indices):
    model = SMALL.but(tiling=tiling, noise=1e-2).fit(ks[0, :300])
    stream, tracker = 1.2 * ks[1, np.r_[:130, 140:230]], model.online(alpha=0.1)
    for rows in np.split(np.arange(220), sorted(split_indices)):
        tracker.update(stream[rows])
    expected = model.transfer(stream, 0.1).forecast(ks[2, :20], 5)
    xr.testing.assert_allclose(tracker.model.forecast(ks[2, :20], 5), expected, atol=1e-7)
    with pytest.raises(cc.ChaoscastError, match="stream has reached"):
        tracker.update(stream[-1:])


def test_a_regime_change_is_detected_and_learned(ks, shared_model):
    new_data = cc.KS(dispersion=0.05).simulate(3000, initial=ks[2, 599])[1:]
    tracker = shared_model.online(forgetting=2000)
    assert not tracker.update(ks[2, :600])
    assert tracker.update(new_data[:300])
    assert len(tracker.changes) == 1
    assert 600 <= tracker.changes[0] < 610
    assert tracker.errors[-50:].mean() < tracker.errors[600:620].mean() / 20
    source_time, adapted_time = (
        model.evaluate(new_data[300:], 400, starts=8).valid_times["model"].mean()
        for model in (shared_model, tracker.model)
    )
    assert adapted_time > 3 * source_time


def test_forgetting_follows_a_drifting_coefficient():
    tracker, rows = LINEAR.fit(simulate_advection(0, 0.0)).online(50), [np.zeros(POINT_COUNT)]
    innovations = np.random.default_rng(0).normal(size=(1500, POINT_COUNT))
    for coefficient, innovation in zip(np.linspace(0.9, 0.5, 1500), innovations, strict=True):
        rows.append(coefficient * np.roll(rows[-1], 1) + innovation)
    tracker.update(np.array(rows))
    impulses = np.eye(POINT_COUNT)[:, None, :].repeat(3, axis=1)
    response = tracker.model.forecast(impulses, 1, dims=("trajectory", "time", "x"))
    assert np.diagonal(np.roll(response[:, 0], -1, axis=1)).mean() == pytest.approx(0.52, abs=0.06)
    assert not tracker.changes


def test_transfer_beats_training_from_scratch_on_few_snapshots(shared_model):
    data = cc.KS(dispersion=0.01).simulate(3000, seed=5)
    curve = shared_model.transfer_curve(
        data, [25, 1500], steps=400, starts=8, definition="relative-l2"
    )
    times = {name: values.mean(axis=1) for name, values in curve.valid_times.items()}
    assert times["transfer"][0] > times["from scratch"][0]
    assert min(times["transfer"][1], times["from scratch"][1]) > 2 * times["no transfer"][1]
    with pytest.raises(cc.ChaoscastError, match="within the 1920 snapshots"):
        shared_model.transfer_curve(data, [2000])
