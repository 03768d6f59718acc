"""Valid times, baselines and ensemble scores."""

import numpy as np
import pytest
import xarray as xr
from scipy.signal import lfilter

import chaoscast as cc
from chaoscast.data.reading import read_dataset
from chaoscast.diagnostics.baselines import find_period
from chaoscast.diagnostics.ensemble_scores import _compute_quantile
from chaoscast.diagnostics.evaluation import evaluate_with_baselines
from chaoscast.diagnostics.valid_time import ErrorMetric


def generate_red_noise(rng, shape, coefficient=0.9):
    """Unit variance, and a correlation of coefficient ** lag along the first axis."""
    white = rng.normal(size=(shape[0] + 200, *shape[1:]))
    return lfilter([np.sqrt(1 - coefficient**2)], [1, -coefficient], white, axis=0)[200:]


def test_valid_time_by_each_definition():
    truth = np.tile([2.0, -2.0], (100, 1))
    forecast = truth + 0.03 * np.arange(1, 101)[:, None]
    assert cc.valid_time(truth, forecast) == 33
    assert cc.valid_time(truth, forecast, definition="tutorial", dt=0.5) == 13
    assert cc.valid_time(truth, forecast, definition="relative-l2") == 6
    assert cc.valid_time(truth, forecast, threshold=0.1, scale=1) == 3
    assert cc.valid_time(truth, forecast, dt=0.5, lyapunov_exponent=0.1) == pytest.approx(1.65)
    assert cc.valid_time(truth, truth) == 100
    forecast[4] = np.nan
    assert list(cc.valid_time(truth, [forecast, truth])) == [4, 100]
    with pytest.raises(cc.ChaoscastError, match="need dt"):
        cc.valid_time(truth, forecast, units="time")


def test_valid_time_aligns_time_coordinates(ks):
    assert cc.valid_time(ks[0], ks[0, 1000:1040]) == 10
    assert cc.valid_time(ks[0], ks[0, 1000:1040:4]) == 10
    assert cc.valid_time(ks.values[0], ks.values[0, 1000:1040]) == 0
    with pytest.raises(cc.ChaoscastError, match="not among the truth's times"):
        cc.valid_time(ks[0, :500], ks[0, 1000:1040])


def test_evaluate_matches_direct_forecast(ks, shared_model):
    test = ks[3, :712]
    scores = shared_model.evaluate(test, 700, history=12)
    forecast = shared_model.forecast(test[:12], 700)
    assert list(scores.valid_times["model"]) == [cc.valid_time(test, forecast)]
    expected = np.sqrt(((test[12:] - test[11]) ** 2).mean("x")) / test.std()
    np.testing.assert_allclose(scores.errors["persistence"][0], expected)

    scores = shared_model.evaluate(ks[2:], 100, starts=37, lyapunov_exponent=0.05)
    assert scores.errors["model"].shape == (37, 100)
    assert (scores.censored, scores.diverged, scores.lead[-1]) == (37, 0, 1.25)
    model, persistence, climatology, linear = (
        scores.median_errors[n][2]
        for n in ("model", "persistence", "climatology", "autoregression")
    )
    assert model < linear < persistence < climatology == pytest.approx(1, abs=0.1)
    assert "Lyapunov times" in repr(scores)


def test_the_autoregression_is_optimal_for_a_linear_process(shared_model):
    u = generate_red_noise(np.random.default_rng(0), (40_000, 8), 0.5)
    errors = shared_model.evaluate(u, 1, starts=2000).errors["autoregression"]
    assert np.sqrt((errors**2).mean()) == pytest.approx(np.sqrt(1 - 0.5**2), rel=0.02)


@pytest.mark.parametrize("members", [2, 10, 19, 20, 39, 64])
def test_ensemble_band_uses_weibull_quantiles(members):
    trajectories = np.sort(np.random.default_rng(members).normal(size=(members, 3, 4)), axis=0)
    for level in (0.05, 0.95):
        expected = np.quantile(trajectories, level, axis=0, method="weibull")
        np.testing.assert_allclose(_compute_quantile(trajectories, level), expected)


def test_sigma_excludes_a_nonuniform_time_mean():
    anomalies = generate_red_noise(np.random.default_rng(0), (2000, 40), 0.8)
    truth = anomalies + np.linspace(250, 300, 40)
    forecast = truth + 0.01 * np.arange(1, 2001)[:, None]
    expected = int(50 * np.sqrt(anomalies.var(axis=0).mean()))
    assert cc.valid_time(truth, forecast) == expected
    assert list(cc.compare(truth, forecast).valid_times) == [expected]


@pytest.mark.parametrize("length", [10, 40, 100, 200, 400, 1000, 3000])
def test_sigma_of_ks_is_pooled_at_any_record_length(ks, length):
    for truth in ks.values[:, : 6 * length].reshape(-1, length, 64):
        metric = ErrorMetric.from_definition("rmse", None, None, read_dataset(truth))
        np.testing.assert_allclose(metric.scale, truth.std())


def evaluate_baselines(data, steps):
    dataset = read_dataset(data)
    metric = ErrorMetric.from_definition("rmse", None, 1, dataset)
    errors = evaluate_with_baselines(lambda *_: {}, dataset, 1, steps, 200, metric)
    return {name: np.sqrt((values**2).mean(axis=0)) for name, values in errors.items()}


def test_seasonal_persistence_is_exact_for_periodic_data():
    cycle = np.random.default_rng(0).normal(size=(17, 3))
    errors = evaluate_baselines(np.tile(cycle, (30, 1)), 40)
    np.testing.assert_array_equal(errors["seasonal persistence"], 0)


@pytest.mark.parametrize(
    ("frequency", "calendar", "expected"),
    [("MS", "standard", 12), ("6h", "standard", 4), ("D", "360_day", 360), ("8D", "noleap", 46)],
)
def test_period_is_taken_from_dates(frequency, calendar, expected):
    times = xr.date_range("2000-01-01", periods=900, freq=frequency, calendar=calendar)
    data = xr.DataArray(np.random.default_rng(0).normal(size=900), {"time": times})
    assert find_period(read_dataset(data), 400) == expected


def test_aperiodic_data_has_no_seasonal_persistence(ks):
    assert "seasonal persistence" not in evaluate_baselines(ks[0], 5)
    assert find_period(read_dataset(np.ones((100, 3))), 50) is None


def test_inverse_model_is_near_optimal_for_a_low_rank_process():
    rng = np.random.default_rng(0)
    patterns = np.linalg.qr(rng.normal(size=(100, 3)))[0].T * 10
    data = generate_red_noise(rng, (600, 3)) @ patterns + 0.5 * rng.normal(size=(600, 100))
    errors = evaluate_baselines(data, 1)
    optimum = np.sqrt(3 * (1 - 0.9**2) + 0.5**2)
    assert errors["linear inverse model"][0] == pytest.approx(optimum, rel=0.06)
    assert errors["linear inverse model"][0] < min(errors["autoregression"], errors["persistence"])
