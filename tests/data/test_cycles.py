"""Selection, removal and continuation of trends and cycles, and the annual phase."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from designs import SMALL, TILINGS
from scipy.signal import lfilter

import chaoscast as cc
from chaoscast.data.annual_phase import detach_phase
from chaoscast.data.forced_trajectory import get_forcing_values
from chaoscast.data.lazy import LazyTrajectory
from chaoscast.data.preprocessor import Preprocessor
from chaoscast.data.reading import read_dataset

CASES = Path(__file__).parents[1] / "cases"
NO_TERMS = {"seasons": 0, "trend": False, "periods": False}
DAMPED = SMALL.but(size=8, passthrough=True, normalize=True, ridge=1e6, washout=0)
NOISES = {
    "white": lambda noise: noise,
    "autoregressive": lambda noise: lfilter([1], [1, -0.95], noise),
    "random walk": np.cumsum,
    "wandering level": lambda noise: noise[::-1] + 0.1 * noise.cumsum(),
}


def fit_preprocessor(data, is_searched=True, forcing=None, **given):
    return Preprocessor.fit(read_dataset(data), forcing, None, given, is_searched)


def build_series(row_count, frequency, seed=0, start="2001-01-01", **options):
    """White noise with dates."""
    index = pd.date_range(start, periods=row_count, freq=frequency, **options)
    return pd.Series(np.random.default_rng(seed).normal(size=row_count), index)


def compute_annual_wave(index):
    return np.cos(2 * np.pi * index.day_of_year.to_numpy() / 365.25 + 1)


def extrapolate_terms(preprocessor, history, step_count):
    dataset = preprocessor.preprocess_data(history, "the history", "history").dataset
    return preprocessor.restore_rows(np.zeros((1, step_count, dataset.point_count)), dataset, 0)[0]


def read_case(name):
    return pd.read_csv(CASES / name, index_col=0, parse_dates=True)


def test_a_curved_trend_and_its_annual_cycle_are_continued():
    data = read_case("trend_plus_season_monthly.csv")
    preprocessor, _ = fit_preprocessor(data[:480])
    assert preprocessor.settings == {"seasons": 1, "trend": True, "periods": False}
    rows = extrapolate_terms(preprocessor, data[:480], 1200)
    np.testing.assert_allclose(rows[:120], data[480:], atol=1)
    assert np.ptp(np.diff(rows[300::12, 0])) < 1e-6  # the slope is constant far from the data
    assert preprocessor.describe_parts()[0].startswith("Quadratic trend: +1.7")


def test_a_daily_cycle_is_found_under_a_wandering_level():
    data = read_case("hourly_daily_cycle_wandering_level.csv")[:2000]
    preprocessor, _ = fit_preprocessor(data)
    assert preprocessor.settings == NO_TERMS | {"periods": (1.0,)}
    swings = np.ptp(extrapolate_terms(preprocessor, data, 96)[-24:], axis=0)
    np.testing.assert_allclose(swings, [8, 3, 5], atol=0.3)


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize(("row_count", "frequency"), [(240, "MS"), (500, "B"), (600, "h")])
def test_red_noise_gets_no_terms(noise, row_count, frequency):
    for seed in range(8):
        series = build_series(row_count, frequency, seed)
        series[:] = NOISES[noise](series.to_numpy())
        assert fit_preprocessor(series)[0].settings == NO_TERMS


def test_smooth_data_on_weekdays_has_no_weekly_cycle():
    series = build_series(900, "B")
    series[:] = lfilter([1], [1, -0.9], series.cumsum())
    assert fit_preprocessor(series)[0].settings["periods"] is False


@pytest.mark.parametrize("row_count", [3, 400])
def test_constant_data_gets_no_terms(row_count):
    assert fit_preprocessor(0 * build_series(row_count, "D") + 0.1)[0].settings == NO_TERMS


def test_an_annual_cycle_is_found_in_under_two_years_only_by_a_search():
    series = build_series(450, "D")
    series += 4 * compute_annual_wave(series.index)
    assert fit_preprocessor(series)[0].settings == NO_TERMS | {"seasons": 1}
    assert fit_preprocessor(series, is_searched=False)[0].settings == NO_TERMS


@pytest.mark.parametrize("has_gaps", [False, True])
def test_all_terms_are_found_together_and_settings_reproduce_them(has_gaps):
    noise = build_series(20_000, "h", tz="Europe/Berlin")
    index = noise.index
    signal = 5 * compute_annual_wave(index) + 1e-3 * np.arange(len(index))
    signal += np.where(index.day_of_week < 5, 6, 2) * ((index.hour >= 8) & (index.hour < 17))
    data = (0.3 * noise + signal)[:-200]
    data = data[np.arange(len(data)) % 1013 > 30] if has_gaps else data
    preprocessor, _ = fit_preprocessor(data)
    # Months count as equal parts of the year, so a second harmonic may correct the phase.
    assert preprocessor.settings in [
        {"seasons": count, "trend": True, "periods": (1.0, 7.0)} for count in (1, 2)
    ]
    # The cycles follow the training data's clock, whatever the zone of the history.
    rows = extrapolate_terms(preprocessor, data.tz_convert("UTC"), 200)
    np.testing.assert_allclose(rows[:, 0], signal[-200:], atol=0.3)
    refitted, _ = fit_preprocessor(data, False, **preprocessor.settings)
    np.testing.assert_array_equal(refitted.cycle.coefficients, preprocessor.cycle.coefficients)
    names = [line.split()[0] for line in preprocessor.describe_parts()]
    assert names == ["Linear", "Annual", "Daily", "Weekly"]


def test_a_weekly_cycle_skips_weekends():
    noise = build_series(310, "B")
    signal = np.array([3.0, 0, 1, 0, -2])[noise.index.day_of_week]
    data = (0.2 * noise + signal)[:298]
    preprocessor, _ = fit_preprocessor(data)
    assert preprocessor.settings == NO_TERMS | {"periods": (7.0,)}
    np.testing.assert_allclose(
        extrapolate_terms(preprocessor, data, 12)[:, 0], signal[298:], atol=0.1
    )


TIMES = {
    "row index": (pd.RangeIndex(220), 1),
    "integers": (pd.Index(1800 + 2 * np.arange(220)), 2),
    "floats": (pd.Index(0.25 * np.arange(220), name="time"), 0.25),
    "durations": (pd.to_timedelta(np.arange(220), "h"), 1 / 24),
    "dates": (pd.date_range("2001", periods=220), 1),
    "360-day dates": (xr.date_range("2001", periods=220, calendar="360_day", use_cftime=True), 1),
}


@pytest.mark.parametrize(("index", "dt"), TIMES.values(), ids=TIMES)
def test_given_terms_survive_saving_transfer_and_chunked_forecasts(index, dt, tmp_path):
    steps = np.arange(220)
    signal = 0.1 * steps + np.sin(2 * np.pi * steps / 12.5) ** 3
    data = pd.Series(signal + 0.01 * np.random.default_rng(0).normal(size=220), index)
    model = DAMPED.but(trend=True, periods=12.5 * dt).fit(data.iloc[:150])
    model.transfer(data.iloc[150:200], alpha=1e6).save(tmp_path / "model.nc")
    model = cc.load(tmp_path / "model.nc")
    assert (model.settings.trend, model.settings.periods) == (True, (12.5 * dt,))
    first, state = model.advance(data.iloc[170:200], 7)
    np.testing.assert_allclose([*first, *model.forecast(state, 13)], signal[200:], atol=0.03)
    with pytest.raises(cc.ChaoscastError, match=r"needs .* as its time coordinate"):
        model.forecast(data.to_numpy(), 3)


def test_invalid_requests_name_their_cause():
    series = build_series(100, "D")
    with pytest.raises(cc.ChaoscastError, match="trend=True needs one kind of time coordinate"):
        DAMPED.but(trend=True).fit(series.to_numpy())
    for period in (1.5, 200):
        with pytest.raises(cc.ChaoscastError, match=f"periods has {period}; expected 2 .* to 100"):
            DAMPED.but(periods=period).fit(series)
    with pytest.raises(cc.ChaoscastError, match="does not go with seasons, trend or periods"):
        DAMPED.but(trend=True).fit(series, physics=np.negative)


def test_a_trend_ties_a_model_to_its_grid(ks):
    model = SMALL.but(trend=True, tiling=TILINGS["shared"]).fit(ks[0, :100])
    with pytest.raises(cc.ChaoscastError, match="ties a model to its grid"):
        model.forecast(ks[0, :100, :20], 3, check_spacing=False)


def test_large_data_stays_lazy():
    series = build_series(1100, "h")
    wave = np.cos(2 * np.pi * series.index.hour.to_numpy() / 24)
    values = np.random.default_rng(0).normal(size=(1100, 2000)) + 3 * wave[:, None]
    data = xr.DataArray(values, {"time": series.index}, ("time", "x"))
    preprocessor, dataset = fit_preprocessor(data)
    assert preprocessor.settings == NO_TERMS | {"periods": (1.0,)}
    assert isinstance(dataset.trajectories[0], LazyTrajectory)
    assert np.asarray(dataset.trajectories[0][500:530]).std() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("frequency", "expected"), [("MS", 12), ("D", 365.2425), ("B", 260.8875)])
def test_the_annual_phase_follows_other_forcing_and_extends_both_ways(frequency, expected):
    series = build_series(round(8 * expected), frequency)
    start, stop = round(1.3 * expected), round(7 * expected)
    preprocessor, dataset = fit_preprocessor(series[start:stop], forcing=2.0)
    assert preprocessor.steps_per_year == pytest.approx(expected)
    assert dataset.grid == preprocessor.add_forcing_columns(preprocessor.schema.grid)
    forcing = pickle.loads(pickle.dumps(dataset.trajectories[0])).evaluate_forcing
    angles = 2 * np.pi * (series.index.day_of_year.to_numpy() + 15 * (frequency == "MS")) / 365.25
    waves = 0.25 * np.sqrt(2) * np.column_stack([0 * angles, np.cos(angles), np.sin(angles)])
    np.testing.assert_allclose(forcing(np.arange(len(series)) - start), waves, atol=0.03)
    dataset = detach_phase(dataset)
    assert get_forcing_values(dataset.trajectories[0]).shape[1] == 1
    assert dataset.grid.forcing_series_count == 1


def test_the_annual_phase_is_attached_only_where_it_is_usable():
    series = build_series(72, "MS")
    assert fit_preprocessor(series, False, linear=True)[0].steps_per_year == 12
    assert fit_preprocessor(series[:40], seasons=1)[0].steps_per_year == 12
    for preprocessor, dataset in (
        fit_preprocessor(series, False),
        fit_preprocessor(series, linear=False),
        fit_preprocessor(series, reflection=True),
        fit_preprocessor(series[:40]),
        fit_preprocessor(series.to_numpy()),
        fit_preprocessor(build_series(72, "QS")),
        Preprocessor.fit(read_dataset(series), None, np.negative, {}, True),
    ):
        assert preprocessor.steps_per_year is None
        assert dataset.grid.forcing_series_count == 0


@pytest.mark.parametrize(
    "change",
    [
        {"trend": [0, 0]},
        {"trend": None},
        {"is_curved": True},
        {"cycles": [[5.0, [1]]]},
        {"cycles": [[7.0, [0]]]},
        {"annual_count": 1},
        {"zone": "Nowhere/Unknown"},
        {"time_kind": "weeks"},
    ],
    ids=str,
)
def test_damaged_entries_are_rejected(change):
    preprocessor, _ = fit_preprocessor(build_series(2000, "D"), trend=True, periods=(7.0,))
    entries = json.loads(json.dumps(preprocessor.to_json() | {"settings": preprocessor.settings}))
    arguments = preprocessor.schema.grid, preprocessor.cycle.coefficients, None
    loaded = Preprocessor.from_json(entries, *arguments)
    assert loaded.cycle.basis == preprocessor.cycle.basis
    assert loaded.steps_per_year == preprocessor.steps_per_year
    entries["cycle_basis"] |= change
    with pytest.raises(cc.ChaoscastError):
        Preprocessor.from_json(entries, *arguments)


@pytest.mark.parametrize("seed", range(4))
def test_a_trend_is_found_under_red_noise_and_an_annual_cycle(seed):
    series = build_series(640, "D", seed)
    series[:] = lfilter([1], [1, -0.5], series) + 0.025 * np.arange(640)
    series += 6 * compute_annual_wave(series.index)
    assert fit_preprocessor(series)[0].settings["trend"]
