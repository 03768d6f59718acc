"""Noisy, gappy and partial observations, through the public API and the command line."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from designs import GOOD_SHARED, SMALL
from matplotlib.figure import Figure

import chaoscast as cc
from chaoscast.cli.commands import app

NOISE = 0.2


def observe_rows(truth, noise=NOISE, hidden_share=0.0, seed=0):
    rng = np.random.default_rng(seed)
    is_hidden = rng.random(truth.shape) < hidden_share
    return truth + np.where(is_hidden, np.nan, noise * rng.normal(size=truth.shape))


def compute_rms(errors):
    return float(np.sqrt(np.mean(np.square(np.asarray(errors)))))


@pytest.fixture(scope="module")
def runs():
    return cc.KS(points=32).simulate(400, dt=0.5, trajectories=2, seed=3)


@pytest.fixture(scope="module")
def truth(runs):
    return runs[1].drop_vars("trajectory", errors="ignore")


@pytest.fixture(scope="module")
def model(runs):
    """Fitted to clean data."""
    return cc.ESN().fit(runs[0])


@pytest.fixture(scope="module")
def noisy_model(runs):
    observed = observe_rows(runs[0, :160], hidden_share=0.3, seed=1)
    observed[30::25, 5] = 30
    return cc.ESN().fit(observed)


def test_a_fit_separates_the_equation_from_noise_gaps_and_outliers(noisy_model, truth, tmp_path):
    assert noisy_model.observation_noise == pytest.approx([NOISE], rel=0.07)
    assert compute_rms(noisy_model.forecast(truth[:1], 20) - truth[1:21]) < 0.05
    noisy_model.save(tmp_path / "model.nc")
    loaded = cc.load(tmp_path / "model.nc")
    np.testing.assert_array_equal(loaded.observation_noise, noisy_model.observation_noise)


def test_a_transfer_learns_from_noisy_rows(model, truth):
    rows = cc.KS(points=32, dispersion=0.1).simulate(130, dt=0.5, initial=truth.values[-1])
    adapted = model.transfer(observe_rows(rows[:100], 0.1))
    old, new = (compute_rms(x.forecast(rows[:101], 20) - rows[101:121]) for x in (model, adapted))
    assert new < 0.2 * old
    assert adapted.observation_noise == pytest.approx([0.1], rel=0.1)


def test_the_smoother_fills_a_field_with_a_calibrated_band(model, truth):
    observed = observe_rows(truth, hidden_share=0.6)
    observed[100:104] = np.nan
    observed[150::20, 7] = -25
    filtered, std = model.assimilate(observed, uncertainty=True, smooth=False)
    assert 0.85 <= float((abs(filtered - truth) < 1.645 * std).mean()) <= 0.96
    field = model.assimilate(observed)
    xr.testing.assert_identical(field.coords.to_dataset(), truth.coords.to_dataset())
    assert compute_rms(field - truth) < 0.7 * compute_rms(filtered - truth) < 0.05


def test_exact_values_are_kept_and_a_gap_in_time_is_filled(model, truth):
    observed = observe_rows(truth[:80], 0, 0.3).drop_isel(time=range(40, 46))
    field = model.assimilate(observed, observation_noise=0)
    np.testing.assert_array_equal(field.time, truth.time[:80])
    assert float(abs(field - observed).max()) < 1e-12
    assert compute_rms((field - truth)[10:]) < 2e-3


def test_sensors_between_grid_points_determine_the_field(model, truth):
    positions = np.array([1.0, 6.3, 12.1, 17.5, 21.7])
    waves = np.exp(2j * np.pi / 22 * np.outer(np.arange(17), positions))
    values = (np.fft.rfft(truth.values) * np.r_[1, [2] * 15, 1] @ waves).real / 32
    sensors = xr.DataArray(observe_rows(values, 0.05), {"time": truth.time, "x": positions})[:200]
    field = model.assimilate(sensors)
    assert field.dims == truth.dims and compute_rms((field - truth)[50:]) < 0.02
    forecast = model.forecast(sensors.values[:150], 10, positions=positions)
    assert compute_rms(forecast - truth.values[150:160]) < 0.06


def test_too_few_observations_warn_and_give_a_wide_band(model, truth):
    observed = observe_rows(truth.values[:200], 0.05)
    observed[:, 1:], observed[np.arange(200) % 8 > 0] = np.nan, np.nan
    with pytest.warns(cc.ChaoscastWarning, match="lock on"):
        field, std = model.assimilate(observed, uncertainty=True)
    assert compute_rms(field - truth.values[:200]) < 1.1 * truth.std()
    assert np.mean(abs(field - truth.values[:200]) < 1.645 * std) > 0.8


def test_a_noisy_history_is_filtered_and_a_clean_one_is_not(model, truth):
    history, future = observe_rows(truth[:100]), truth[100:120]
    raw = model.forecast(history, 20, observation_noise=0)
    assert compute_rms(model.forecast(history, 20) - future) < 0.4 * compute_rms(raw - future)
    ensemble = model.forecast(history, 20, members=60)
    spread, error = (
        float(ensemble[:, 0].std("member").mean()),
        compute_rms(ensemble[:, 0].mean("member") - future[0]),
    )
    assert 0.3 * error < spread < 3 * error
    expected = model.forecast(truth[:100], 20, observation_noise=0)
    xr.testing.assert_identical(model.forecast(truth[:100], 20), expected)
    early_gap = truth[:100].where(truth.time != 3)
    xr.testing.assert_identical(model.forecast(early_gap, 20), expected)


def test_a_saved_filter_continues_exactly(model, noisy_model, truth, tmp_path):
    observed = observe_rows(truth[:90], hidden_share=0.5)
    state = model.update_filter(observed[:60])[2]
    expected = model.update_filter(observed[60:], state)[0]
    first, _, middle = model.update_filter(observed[60:61], state)
    middle.save(tmp_path / "state.npz")
    loaded = cc.load_filter_state(tmp_path / "state.npz")
    rest, _, last = model.update_filter(observed[61:], loaded)
    xr.testing.assert_allclose(xr.concat([first, rest], "time"), expected, atol=1e-9)
    assert last.row_count == 90
    forecast = model.forecast(observed[61:], 5, filter_state=loaded)
    assert compute_rms(forecast - truth[90:95]) < 0.1
    with pytest.raises(cc.ChaoscastError, match=r"starts at time 31, .* continues at 30\.5"):
        model.update_filter(observed[62:], loaded)
    with pytest.raises(cc.ChaoscastError, match="another model"):
        noisy_model.update_filter(observed[61:], loaded)
    (tmp_path / "state.npz").write_bytes((tmp_path / "state.npz").read_bytes()[:500])
    with pytest.raises(cc.ChaoscastError, match="damaged or not a filter state"):
        cc.load_filter_state(tmp_path / "state.npz")


def test_localization_tracks_a_domain_far_larger_than_the_ensemble(model):
    rows = cc.KS(length=22 * 8, points=32 * 8).simulate(60, dt=0.5, seed=5)
    field = model.assimilate(observe_rows(rows, hidden_share=0.3), members=16, smooth=False)
    assert compute_rms((field - rows)[30:]) < 0.4 * NOISE


def test_the_filter_updates_a_reservoirs_memory(ks):
    model = GOOD_SHARED.but(size=200, spectral_radius=0.3).fit(ks[0, :1500])
    history = observe_rows(ks[2, :60], 0.05, 0.5)
    history[:, :6] = np.nan
    assert compute_rms(model.forecast(history, 4) - ks[2, 60:64]) < 0.04


def test_a_table_with_a_cycle_is_fitted_and_filled_in_its_own_type():
    rng, times = np.random.default_rng(6), pd.date_range("1980-01-01", periods=180, freq="MS")
    values = rng.normal(size=(180, 1)) + 0.1 * rng.normal(size=(180, 2))
    for index in range(1, 180):
        values[index] += 0.7 * values[index - 1]
    values += [20, 0] + [5, 2] * np.cos(np.pi / 6 * np.arange(180))[:, None]
    frame = pd.DataFrame(values, times, ["a", "b"])
    observed = frame.mask(rng.random(frame.shape) < 0.15)
    model = SMALL.but(linear=True, size=10, ridge=1e12).fit(observed)
    observed.iloc[-24:, 1] = np.nan
    field = model.assimilate(observed)
    pd.testing.assert_frame_equal(
        field.where(observed.notna()), observed, check_freq=False, atol=0.1
    )
    is_alone = observed.isna().sum(axis=1) == 1
    assert compute_rms((field - frame)[is_alone]) < 0.25  # the anomalies have a deviation of 1.4
    assert model.forecast(observed, 2).index[0] == pd.Timestamp("1995-01-01")


def test_a_large_stochastic_field_is_filled_from_its_covariance():
    rng = np.random.default_rng(7)
    shocks = np.fft.irfft(np.fft.rfft(rng.normal(size=(500, 120))) * np.exp(-np.arange(61) / 6))
    for index in range(1, 500):
        shocks[index] += 0.6 * np.roll(shocks[index - 1], 2)
    shocks[:, 50] = np.nan
    model = SMALL.but(linear=True, size=10, ridge=1e12).fit(shocks[:450])
    observed = observe_rows(shocks[450:], 0, 0.3)
    field, std = model.assimilate(observed, uncertainty=True)
    np.testing.assert_array_equal(np.isnan(field), np.isnan(shocks[450:]))
    is_hidden = np.isnan(observed) & np.isfinite(field)
    errors = (field - shocks[450:])[is_hidden]
    assert compute_rms(errors) < 0.1 * np.nanstd(shocks)
    assert np.mean(abs(errors) < 1.645 * std[is_hidden]) > 0.85
    difference = model.forecast(observed, 1) - model.forecast(shocks[450:], 1)
    assert np.nanstd(difference) < 0.1 * np.nanstd(shocks)


@pytest.mark.parametrize("is_noise", [False, True])
def test_observation_noise_is_told_from_process_noise(is_noise):
    values = np.random.default_rng(8).normal(size=500)
    for index in range(1, 500):
        values[index] += 0.9 * values[index - 1]
    values = observe_rows(np.sin(0.3 * np.arange(500)), 0.1) if is_noise else values
    model = SMALL.but(size=30, linear=True, ridge=None).fit(values)
    assert model.observation_noise == pytest.approx([0.1 * is_noise], rel=0.2)


def test_the_band_of_a_poor_linear_model_covers_the_truth():
    flow, rng = cc.Kolmogorov(side=16).simulate(250, dt=0.25), np.random.default_rng(0)
    observed = (flow + 0.2 * rng.normal(size=flow.shape)).where(rng.random(flow.shape) > 0.3)
    model = SMALL.but(linear=True, tiling="single", ridge=1e30).fit(observed[:200])
    field, std = model.assimilate(observed[200:], uncertainty=True)
    assert 0.85 < float((abs(field - flow[200:]) < 1.645 * std).mean()) < 0.995


def test_a_weak_static_forcing_is_not_lost_in_noise():
    forced = cc.KS(22, 64, forcing=0.02, forcing_wavelength=22).simulate(1500)
    observed = forced + 0.013 * np.random.default_rng(0).normal(size=forced.shape)
    model = cc.ESN(size=100).fit(observed)
    assert model.tendency is None or "source[u]" in model.tendency.coefficients["u"]


def test_a_few_missing_values_split_the_training_data(ks):
    gappy, history = ks.values[0, :600].copy(), ks.values[1, :50]
    gappy[300, 4] = np.nan
    expected = SMALL.fit([gappy[:300], gappy[301:]]).forecast(history, 3)
    np.testing.assert_array_equal(SMALL.fit(gappy).forecast(history, 3), expected)


@pytest.mark.parametrize(
    ("scale", "options", "message"),
    [
        (np.nan, {}, "only NaN"),
        (np.inf, {}, "inf at row 0"),
        (1, {"observation_noise": [0.1, 0.2]}, "2 values; expected 1"),
        (1, {"observation_noise": -1}, "observation_noise must be at least 0"),
        (1, {"observation_noise": {"v": 1}}, "has the names"),
        (1, {"members": 2}, "members must be an integer of at least 4"),
        (1, {"positions": [1, 2]}, "32 values per row; expected 1 of 2"),
        (1, {"positions": [-3]}, "positions has -3 along axis 0"),
    ],
)
def test_invalid_arguments_name_their_cause(model, truth, scale, options, message):
    with pytest.raises(cc.ChaoscastError, match=message):
        model.assimilate(scale * truth.values[:20], **options)


def test_the_plot_shows_the_observations_the_estimate_and_the_band(truth):
    observed = truth.where(truth.x == truth.x[4]) + 1
    ax = cc.plot_assimilation(observed, truth, 0 * truth + 0.1, Figure().subplots())
    points, estimate = (line.get_ydata() for line in ax.lines)
    np.testing.assert_allclose([points - 1, estimate], [truth[:, 4]] * 2, atol=1e-12)
    top = ax.collections[0].get_paths()[0].vertices[:, 1].max()
    assert top == pytest.approx(float(truth[:, 4].max()) + 0.1645)


def test_the_commands_match_the_library(model, truth, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("model.nc")
    observed = observe_rows(truth[:50], hidden_share=0.5)
    cc.save_data(observed[:40], "first.nc")
    cc.save_data(observed[40:], "next.nc")
    for command in (
        "assimilate model.nc first.nc -o field.nc --std std.nc --plot p.png --save-state s.npz",
        "forecast model.nc --history next.nc --filter-state s.npz --steps 3 -o forecast.nc",
    ):
        assert not app(command.split(), standalone_mode=False)
    field, std, state = model.update_filter(observed[:40], smooth=True)
    forecast = model.forecast(observed[40:], 3, filter_state=state)
    for name, expected in {"field": field, "std": std, "forecast": forecast}.items():
        np.testing.assert_allclose(cc.open_data(f"{name}.nc"), expected, atol=1e-6)
    assert (tmp_path / "p.png").stat().st_size > 1000
