"""Default fits to series that need a long memory, a linear model, a trend or a cycle."""

from pathlib import Path

import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.stats import skew

import chaoscast as cc

CASES = Path(__file__).parents[1] / "cases"


def compute_mean_horizon(model, series, first_start, step_count):
    starts = np.linspace(first_start, len(series) - step_count, 20).astype(int)
    forecasts = model.forecast([series[start - 300 : start] for start in starts], step_count)
    truth = series[starts[:, None] + np.arange(step_count)]
    errors = np.abs(np.array(forecasts) - truth).reshape(len(starts), -1) / series.std()
    return np.logical_and.accumulate(errors < 0.5, axis=1).sum(axis=1).mean()


def test_mackey_glass_is_forecast_for_hundreds_of_steps_and_keeps_its_variance():
    series = np.load(CASES / "mackey_glass_tau17.npy")
    model = cc.ESN().fit(series[:2000])
    assert compute_mean_horizon(model, series, 2300, 2000) > 500
    assert model.forecast(series[:2000], 10_000)[-3000:].std() == pytest.approx(series.std(), 0.05)


def test_two_sines_are_continued():
    data = cc.open_data(CASES / "two_sines_quasiperiodic.csv")
    forecast = cc.ESN().fit(data[:500]).forecast(data[:500], 100).values
    assert forecast.ravel()[0] == pytest.approx(0.3374, abs=1e-4)
    assert np.abs(forecast - data[500:].values).max() < 0.01 * float(data.std())


def test_a_small_reservoir_keeps_a_neuron_bursting():
    series = np.load(CASES / "hindmarsh_rose_bursting.npy")[:5000]
    voltage = cc.ESN(size=200).fit(series).forecast(series, 5000)[:, 0]
    assert ((voltage[1:] > 1) & (voltage[:-1] <= 1)).sum() == pytest.approx(73, abs=10)


def test_a_trend_and_an_annual_cycle_are_continued_without_a_warning():
    data = cc.open_data(CASES / "trend_plus_season_monthly.csv")[:480]
    model = cc.ESN().fit(data)
    forecast = model.forecast(data, 120).values.ravel()
    assert forecast[-1] == pytest.approx(388.9, abs=1)
    assert np.ptp(forecast[-12:]) == pytest.approx(5, abs=0.7)
    assert "falls back" in model.describe()


def test_daily_cycles_persist_on_a_wandering_level():
    data = cc.open_data(CASES / "hourly_daily_cycle_wandering_level.csv")[:2000]
    forecast = cc.ESN().fit(data).forecast(data, 96).values
    assert np.ptp(forecast[-24:], axis=0) == pytest.approx([8, 3, 5], rel=0.15)


def test_identical_points_at_the_poles_give_a_stable_model():
    parts = [cc.open_data(CASES / f"identical_pole_points_part{index}.nc") for index in (1, 2)]
    model = cc.ESN(size=200).fit(parts)
    assert model.validation.is_stable
    assert np.abs(model.forecast(parts[1], 2000)).max() < 2 * np.abs(parts[1]).max()


def test_an_ensemble_of_a_noisy_record_keeps_its_statistics_and_is_calibrated():
    series = lfilter([1], [1, -1.3, 0.5], np.random.default_rng(0).normal(size=3000))
    training = series[:1500]
    model = cc.ESN().fit(training)
    assert "falls back" in model.describe()

    def compute_statistics(values):
        lagged = np.mean(values[..., 3:] * values[..., :-3]) / np.mean(values**2)
        return values.std(), lagged, np.quantile(np.abs(values), 0.98)

    members = model.forecast(training, 2000, members=10)
    assert compute_statistics(members) == pytest.approx(compute_statistics(training), rel=0.12)
    starts = np.arange(1600, 2990, 7)
    ensembles = model.forecast([series[start - 50 : start] for start in starts], 3, members=60)
    low, high = np.quantile(ensembles, [0.05, 0.95], axis=1)
    truth = series[starts[:, None] + np.arange(3)]
    assert np.mean((low < truth) & (truth < high)) == pytest.approx(0.88, abs=0.06)


def test_an_ensemble_of_a_skewed_record_keeps_its_skewness():
    series = lfilter([1], [1, -0.7], np.random.default_rng(0).exponential(size=1000) ** 2)
    members = cc.ESN().fit(series).forecast(series, 2000, members=5)
    assert skew(members, axis=None) == pytest.approx(skew(series), rel=0.3)
    assert members.min() > -0.5 * series.std()


@pytest.mark.parametrize("seed", range(3))
def test_a_bounded_model_leaves_its_bounds(seed):
    series = cc.Lorenz63().simulate(3000, 0.05, seed=seed).values[:, 2]
    settings = {"size": 200, "spectral_radius": 0.9, "leak": 1, "input_scale": 0.5, "bias": 0.7}
    model = cc.ESN(**settings, bounded=True, seed=seed).fit(series)
    for extreme in (series.min(), series.max()):
        forecast = model.forecast(np.append(series[:300], np.full(30, extreme)), 500)[-200:]
        assert forecast.std() > 0.3 * series.std()
        assert np.mean((forecast < series.min() + 1e-3) | (forecast > series.max() - 1e-3)) < 0.2


@pytest.mark.parametrize("spectral_radius", [0, 0.9])
def test_a_bound_costs_a_precise_model_no_accuracy(spectral_radius):
    series = cc.Lorenz63().simulate(2000, 0.02, seed=0).values
    esn = cc.ESN(size=200, spectral_radius=spectral_radius, leak=1, input_scale=0.2, bias=0.3)
    esn = esn.but(ridge=1e-9, noise=1e-5, tiling="single", input_layout="dense", features="plain")
    free, bounded = (
        esn.but(bounded=x).fit(series).forecast(series[:1000], 20) for x in (False, True)
    )
    np.testing.assert_allclose(bounded, free, atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_a_transferred_linear_model_has_skill_and_a_calibrated_band(seed):
    noise = np.random.default_rng(seed).normal(size=3000)
    source, target = (lfilter([1], [1, -x, 0.5], noise) for x in (0.6, 1.3))
    model = cc.ESN().fit(source[:600]).transfer(target[600:900])
    assert model.validation.beats_baselines
    starts = np.arange(1000, 2990, 7)
    ensembles = model.forecast([target[start - 50 : start] for start in starts], 1, members=60)
    low, high = np.quantile(ensembles, [0.05, 0.95], axis=1)[..., 0]
    assert np.mean((low < target[starts]) & (target[starts] < high)) == pytest.approx(0.88, abs=0.1)
