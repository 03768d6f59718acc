"""Ensembles: their calibration, their continuation and their reservoirs."""

import pickle

import numpy as np
import pytest
import xarray as xr
from designs import SMALL, replace_result
from scipy.signal import lfilter

import chaoscast as cc
from chaoscast.tuning.calibration import ProcessNoise

# With so few rows for each node, in-sample errors are far smaller than out-of-sample ones.
OVERFITTED = SMALL.but(size=300, input_scale=0.03, ridge=1e-4, noise=1e-3)


@pytest.fixture(scope="module")
def red_noise():
    """Five AR(1) series with coefficient 0.6 and correlated innovations."""
    draws = np.random.default_rng(0).normal(size=(5999, 6))
    innovations = np.vstack([np.zeros(5), draws[:, :5] + draws[:, 5:]])
    values = lfilter([1], [1, -0.6], innovations, axis=0)
    return xr.DataArray(values, {"time": np.arange(6000), "series": list("abcde")})


def test_a_searched_model_is_calibrated(red_noise, tmp_path):
    cc.ESN(size=20, reservoirs=2).fit(red_noise[:3000]).save(tmp_path / "model.nc")
    model = cc.load(tmp_path / "model.nc")
    histories = [red_noise[row - 110 : row] for row in range(3200, 5900, 15)]
    forecasts = model.forecast(histories, 10, members=30)
    scores = cc.ensemble_scores(red_noise, forecasts)
    assert forecasts[0].dims == ("member", "time", "series")
    assert 0.85 < scores.coverage.mean() < 0.95
    np.testing.assert_allclose(scores.spread, scores.error, rtol=0.2)
    # The exact value for Gaussian innovations, whose variance is 0.64 of the series'.
    assert scores.crps[0] == pytest.approx(0.8 / np.sqrt(np.pi), rel=0.1)
    assert scores.crps[0] < min(scores.member_crps[0], scores.climatology_crps[0])


@pytest.fixture(scope="module", params=["ks", "red noise"])
def coverage_case(request):
    """The ESN, independent trajectories, and the number of steps at their ends to forecast."""
    if request.param == "ks":
        return OVERFITTED, cc.KS().simulate(2040, trajectories=12, seed=3).values, 40
    draws = np.random.default_rng(1).normal(size=(12, 803, 24))
    esn = SMALL.but(size=150, normalize=True, passthrough=True, input_scale=0.3, bias=0.5, ridge=1)
    return esn, lfilter([1], [1, -0.95], draws, axis=1), 3


def train_model(origin, esn, source_data, training, path):
    """A model whose last training data is ``training``. Nothing is searched or calibrated."""
    if origin == "transfer":
        return esn.fit(source_data).transfer(training, alpha=esn.ridge)
    if origin == "tracker":
        tracker = esn.fit(source_data).online(alpha=esn.ridge)
        tracker.update(training)
        return tracker.model
    model = esn.fit(training)
    if origin == "load":
        model.save(path)
        return cc.load(path)
    return pickle.loads(pickle.dumps(model)) if origin == "pickle" else model


@pytest.mark.filterwarnings("ignore::chaoscast.errors.DivergenceWarning")
@pytest.mark.parametrize("origin", ["fit", "load", "pickle", "transfer", "tracker"])
def test_an_uncalibrated_ensemble_from_its_training_data_covers_the_truth(
    coverage_case, origin, tmp_path
):
    (esn, trajectories, steps), coverages = coverage_case, []
    for trajectory in trajectories:
        (source_data, training), truth = np.split(trajectory[:-steps], 2), trajectory[-steps:]
        model = train_model(origin, esn, source_data, training, tmp_path / "model.nc")
        ensemble = model.forecast(training, steps, members=40)
        assert np.isnan(ensemble).mean() < 0.1  # an overfitted model may lose a member
        low, high = np.nanquantile(ensemble, [0.05, 0.95], axis=0)
        coverages.append(((low <= truth) & (truth <= high)).mean())
    assert 0.8 < np.mean(coverages) < 0.98


def test_the_default_spread_is_independent_of_later_changes_to_the_data(ks):
    data, history = ks.values[0, :1000].copy(), ks.values[1, :30]
    expected = OVERFITTED.fit(data).forecast(history, 3, members=4)
    model = OVERFITTED.fit(data)
    data[:] = 0
    np.testing.assert_array_equal(model.forecast(history, 3, members=4), expected)


def test_members_continue_exactly_and_reach_files_and_reports(ks, shared_model, tmp_path):
    history, model = ks[2:, :30], shared_model.calibrate(ks[2, 3000:], starts=4)
    ensemble = model.forecast(history, 50, members=3)
    assert ensemble.dims == ("trajectory", "member", "time", "x")
    assert 0 < ensemble.std("member").max() < 0.1
    state = model.advance(history, 20, members=3)[1]
    xr.testing.assert_identical(model.forecast(state, 30), ensemble[:, :, 20:])
    assert not ensemble.equals(model.forecast(history, 50, members=3, seed=1))
    model.forecast_to_file(history, 50, tmp_path / "ensemble.nc", members=3)
    comparison = cc.compare(ks[2:, :200], cc.open_data(tmp_path / "ensemble.nc"))
    np.testing.assert_array_equal(
        comparison.ensemble.crps, cc.ensemble_scores(ks[2:, :200], ensemble).crps
    )
    assert list(comparison.valid_times) == [12.5] * 6
    assert comparison.to_dict()["ensemble"]["starts"] == 2


def test_an_ensemble_without_enough_rows_to_calibrate_is_an_error(ks):
    with pytest.raises(cc.ChaoscastError, match="calibrate"):
        SMALL.fit(ks[0, :12]).forecast(ks[1, :30], 5, members=3)


def test_members_cycle_through_the_reservoirs_after_a_transfer(ks):
    esn = SMALL.but(passthrough=True)
    model = esn.but(reservoirs=2).fit(ks[0, :300]).transfer(ks[1, :200], 0.1)
    unperturbed = replace_result(model, process_noise=ProcessNoise(np.zeros((1, 64))))
    members = unperturbed.forecast(ks[2, :20], 3, members=3)
    for member, seed in zip(members, (0, 1, 0), strict=True):
        single = esn.but(seed=seed).fit(ks[0, :300]).transfer(ks[1, :200], 0.1)
        xr.testing.assert_allclose(member, single.forecast(ks[2, :20], 3))
