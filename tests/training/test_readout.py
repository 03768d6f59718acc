"""Fits, transfers and their forecasts, against the oracle."""

import tracemalloc

import numpy as np
import pytest
import xarray as xr
from designs import SMALL, TILINGS, get_parameters
from hypothesis import given
from hypothesis import strategies as st
from oracle import Oracle

import chaoscast as cc
from chaoscast.training import regression


@pytest.mark.parametrize("tiling", TILINGS.values(), ids=TILINGS)
@pytest.mark.parametrize(("precision", "tolerance"), [("double", 1e-8), ("single", 3e-4)])
def test_fit_transfer_and_forecast_match_the_oracle(ks, trajectories, tiling, precision, tolerance):
    model = SMALL.but(tiling=tiling, precision=precision).fit(trajectories)
    oracle, history = Oracle(model, trajectories).fit(trajectories), ks.values[0, 500:540]
    for is_transferred in (False, True):
        if is_transferred:
            new_data = [cc.KS(dispersion=0.1).simulate(120).values]
            model, oracle = model.transfer(new_data, 5e-3), oracle.transfer(new_data, 5e-3)
        readout, forecast = get_parameters(model).readout, model.forecast(history, 6)
        np.testing.assert_allclose(readout, oracle.readouts, atol=10 * tolerance)
        np.testing.assert_allclose(forecast, oracle.forecast(history, 6), atol=tolerance)


@given(
    size=st.integers(1, 90),
    point_count=st.integers(5, 21),
    tiling=st.builds(
        cc.Tiling,
        size=st.integers(1, 5),
        halo=st.integers(0, 4),
        shared=st.booleans(),
        boundary=st.sampled_from(["periodic", "reflecting", "fixed"]),
    )
    | st.just("single"),
    input_layout=st.sampled_from(["dense", "block", "local"]),
    features=st.sampled_from(["square-even", "square-odd", "plain"]),
    spectral_radius=st.sampled_from([0.0, 0.01, 0.5, 1.2]),
    degree=st.sampled_from([1, 2.5, 7]),
    leak=st.sampled_from([1.0, 0.6]),
    passthrough=st.booleans(),
    normalize=st.booleans(),
    reflection=st.booleans(),
    conserve_mean=st.booleans(),
    washout=st.integers(0, 5),
    stride=st.sampled_from([1, 2, 13]),
)
@pytest.mark.filterwarnings("error")
def test_any_settings_match_the_oracle(size, point_count, reflection, **settings):
    rng, tiling = np.random.default_rng(size), settings["tiling"]
    data = [rng.normal(3, 2, (length, point_count)) for length in (60, 9, 35)]
    data = [rows - rows.mean(axis=1, keepdims=True) + 3 for rows in data]
    model = SMALL.but(
        size=max(size, 21) if settings["input_layout"] == "block" else size,
        reflection=reflection and (tiling == "single" or tiling.boundary == "periodic"),
        ridge=3.0,
        **settings,
    ).fit(data)
    oracle = Oracle(model, data).fit(data)
    np.testing.assert_allclose(model.forecast(data[0], 3), oracle.forecast(data[0], 3), atol=1e-9)
    radii = np.abs(np.linalg.eigvals(oracle.recurrent_matrices)).max(axis=1)
    np.testing.assert_allclose(radii, settings["spectral_radius"], rtol=1e-3)


@pytest.mark.parametrize(
    ("min_eigenvalue", "is_regular"), [(-1.1, False), (-0.999, False), (-0.5, True)]
)
def test_a_penalty_that_rounding_nearly_cancels_is_singular(min_eigenvalue, is_regular):
    gram = np.diag([1e17, min_eigenvalue, *np.zeros(200)])
    assert (regression.factorize_gram(gram, 1.0) is not None) == is_regular


def test_shifts_equal_training_on_translated_data(ks):
    data, esn = ks.values[0, :80], SMALL.but(tiling=cc.Tiling(8, 4, True, "periodic"))
    actual = esn.but(shifts=4).fit(data).forecast(data, 3)
    expected = esn.fit([np.roll(data, -shift, axis=1) for shift in (0, 2, 4, 6)]).forecast(data, 3)
    np.testing.assert_allclose(actual, expected, atol=1e-8)


def test_a_singleton_axis_does_not_change_a_forecast(ks):
    data, dims = ks.values[0, :200], ("time", "y", "x")
    expected = SMALL.but(tiling=TILINGS["separate"]).fit(data).forecast(data, 4)
    for axis, size, halo in ((1, (1, 10), (0, 4)), (2, (10, 1), (4, 0))):
        expanded = np.expand_dims(data, axis)
        model = SMALL.but(tiling=cc.Tiling(size, halo, False, "periodic")).fit(expanded, dims=dims)
        actual = model.forecast(expanded, 4, dims=dims).squeeze()
        np.testing.assert_allclose(actual, expected, atol=1e-10)


def test_the_seed_determines_the_model(ks):
    first, repeated, other = (
        SMALL.but(noise=0.01, seed=seed).fit(ks[0]).forecast(ks[1], 2) for seed in (1, 1, 2)
    )
    xr.testing.assert_identical(first, repeated)
    assert np.abs(first - other).max() > 1e-3


def test_peak_memory_does_not_grow_with_the_data(ks):
    peaks = []
    for trajectory_count in (2, 2, 20):  # the first fit also compiles
        tracemalloc.start()
        SMALL.but(size=200).fit([ks.values[0]] * trajectory_count)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]
