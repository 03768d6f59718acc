"""Time zones, weekdays, uneven and descending times, through the public API."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from designs import SMALL

import chaoscast as cc

CASES = Path(__file__).parents[1] / "cases"
LINEAR = SMALL.but(
    passthrough=True, normalize=True, ridge=1e-8, washout=0, spectral_radius=0, seasons=0
)


def build_oscillator(index, phases=None):
    phases = 0.3 * np.arange(len(index)) if phases is None else phases
    return pd.DataFrame({"cos": np.cos(phases), "sin": np.sin(phases)}, index)


@pytest.mark.parametrize("length", [1, 100])
@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2021-01-01", periods=400, freq="D", tz="Europe/Berlin"),
        pd.date_range("2021-03-20", periods=400, freq="h", tz="Europe/Berlin"),
        pd.date_range("2021-10-24", periods=400, freq="h", tz="Europe/Berlin"),
        pd.date_range("2001-01-01", periods=400, freq="MS", tz="America/New_York"),
        pd.bdate_range("2021-01-04", periods=400),
        pd.bdate_range("2021-01-04", periods=400, tz="Asia/Tokyo"),
        pd.Index(pd.date_range("2021-01-01", periods=400).date),
    ],
)
def test_forecasts_continue_the_index(tmp_path, index, length):
    table = build_oscillator(index)
    LINEAR.fit(table[:100]).save(tmp_path / "model.nc")
    model, history = cc.load(tmp_path / "model.nc"), table[100 - length : 100]
    forecast = model.forecast(history, 300)
    assert list(map(str, forecast.index)) == list(map(str, index[100:]))
    assert cc.valid_time(table, forecast[:20], units="steps") == 20
    array = xr.DataArray(history.values, {"day": history.index}, ("day", "column"))
    days = model.forecast(array, 300).indexes["day"]
    assert list(map(str, days)) == list(map(str, pd.DatetimeIndex(index[100:])))


def test_daily_data_keeps_its_step_when_the_offset_changes():
    index = pd.date_range("2021-01-01", periods=200, tz="Europe/Berlin").tz_convert(None)
    model = LINEAR.fit(table := build_oscillator(index))
    assert model.dt == 1
    assert model.forecast(table, 500).index[-1] == index[-1] + pd.Timedelta(days=500)


def test_a_forecast_passes_a_skipped_hour():
    index = pd.date_range("2021-01-01 02:30", periods=80, tz="Europe/Berlin")
    forecast = LINEAR.fit(table := build_oscillator(index)).forecast(table, 300)
    assert str(forecast.index[6]) == "2021-03-28 03:00:00+02:00"
    assert str(forecast.index[7]) == "2021-03-29 02:30:00+02:00"


def test_weekdays_are_one_trajectory():
    table = pd.read_csv(CASES / "weekdays_only.csv", parse_dates=["date"], index_col="date")
    esn = SMALL.but(seasons=0)
    forecast = esn.fit(table).forecast(table, 6)
    assert list(forecast.index) == list(pd.bdate_range("2020-03-30", periods=6))
    np.testing.assert_array_equal(forecast, esn.fit(table.values).forecast(table.values, 6))
    with pytest.raises(cc.ChaoscastError, match="weekday"):
        esn.fit(table).forecast(table.resample("D").ffill(), 1)


def test_uneven_times_are_resampled_to_dt():
    times = np.cumsum(np.random.default_rng(0).uniform(0.02, 0.08, 400))
    table = build_oscillator(times, times)
    with pytest.raises(cc.ChaoscastError, match="pass dt="):
        LINEAR.fit(table)
    forecast = LINEAR.fit(table, dt=0.1).forecast(table, 5, dt=0.1)
    np.testing.assert_allclose(np.diff(forecast.index), 0.1)
    np.testing.assert_allclose(forecast["sin"], np.sin(forecast.index), atol=1e-4)
    with pytest.raises(cc.ChaoscastError, match="needs a time coordinate"):
        LINEAR.fit(table, dt=0.1, forcing=times)
    assert LINEAR.fit(table, dt=0.1, forcing=pd.Series(times, times)).dt == 0.1


def test_resampling_does_not_fill_a_gap():
    times = np.cumsum(np.random.default_rng(0).uniform(0.02, 0.08, 400))
    times[200:] += 10
    table = build_oscillator(times, times)
    model = LINEAR.fit(table, dt=0.1)
    forecast = model.forecast(table[:100], 1, dt=0.1)
    np.testing.assert_allclose(forecast["sin"], np.sin(forecast.index), atol=1e-3)


def test_descending_dates_are_reversed():
    table = build_oscillator(pd.date_range("2020-01-03", periods=100, freq="7D"))
    expected = LINEAR.fit(table).forecast(table, 3)
    pd.testing.assert_frame_equal(LINEAR.fit(table[::-1]).forecast(table[::-1], 3), expected)
    with pytest.raises(cc.ChaoscastError, match="must rise"):
        LINEAR.fit(table.reset_index(drop=True)[::-1])


def test_wrf_output_keeps_its_times_and_coordinates():
    data = xr.load_dataset(CASES / "wrf_style_dates_in_xtime.nc").T2
    model = SMALL.but(normalize=True).fit(data)
    forecast = model.forecast(data, 2)
    assert model.dt == 0.125
    assert forecast.XTIME[0] == np.datetime64("2010-06-06")
    np.testing.assert_array_equal(forecast.XLAT, data.XLAT[0])
    np.testing.assert_array_equal(forecast.XLONG, data.XLONG[0])
