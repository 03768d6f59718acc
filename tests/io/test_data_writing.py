"""Output files: masks, attributes, complex values, time zones and text labels."""

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from designs import SMALL

import chaoscast as cc

VALUES = np.sin(0.3 * np.arange(120)[:, None] + np.arange(4))
DATA = xr.DataArray(VALUES, {"time": np.arange(120.0), "x": np.arange(4.0)}, name="u")


@pytest.fixture(params=["save_data", "forecast_to_file"])
def write_forecast(request):
    """A function that fits, writes 30 forecast steps to a path, and returns the forecast."""

    def write_file(history, path):
        model = SMALL.fit(history)
        forecast = model.forecast(history, 30)
        if request.param == "save_data":
            cc.save_data(forecast, path)
        else:
            model.forecast_to_file(history, 30, path)
        return forecast

    return write_file


@pytest.mark.parametrize("extension", [".npy", ".csv"])
@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_masked_elements_are_written_as_nan(tmp_path, extension, dtype):
    data, path = np.ma.masked_greater((10 * VALUES).astype(dtype), 8), tmp_path / f"a{extension}"
    cc.save_data(data, path)
    written = np.load(path) if extension == ".npy" else pd.read_csv(path)
    np.testing.assert_allclose(written, data.astype(float).filled(np.nan), rtol=1e-6)


def test_undecoded_fill_value_is_written_as_nan(tmp_path):
    cc.save_data(DATA.where(DATA.x > 0, -5).assign_attrs(_FillValue=-5), tmp_path / "a.nc")
    xr.testing.assert_equal(cc.open_data(tmp_path / "a.nc"), DATA.where(DATA.x > 0))


def test_stale_and_dangling_attributes_are_omitted(tmp_path, write_forecast):
    stale = {
        "valid_range": np.int16([1000, 30000]),
        "actual_range": [-1.0, 1.0],
        "ancillary_variables": "quality",
        "cell_measures": "area: cell_area",
        "grid_mapping": "crs",
    }
    history = DATA.assign_attrs(stale, units="K").copy(deep=True)
    history.x.attrs = {"bounds": "x_bounds", "units": "m"}
    history.time.attrs = {"actual_range": [0.0, 119.0], "climatology": "edges"}
    forecast = write_forecast(history, tmp_path / "a.nc")
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        np.testing.assert_array_equal(file["u"][:].filled(np.nan), forecast)
        assert {key for item in file.variables.values() for key in item.ncattrs()} <= {
            "units",
            "_FillValue",
        }
    assert "grid_mapping" in history.attrs and "bounds" in history.x.attrs


def test_reference_to_a_written_variable_is_kept(tmp_path, write_forecast):
    write_forecast(DATA.assign_coords(crs=0).assign_attrs(grid_mapping="crs"), tmp_path / "a.nc")
    data = cc.open_data(tmp_path / "a.nc")
    assert data.attrs["grid_mapping"] in data.coords


@pytest.mark.parametrize("extension", [".nc", ".npy"])
@pytest.mark.parametrize("dtype", ["c8", "c16", "f2"])
def test_saved_dtype_round_trips(tmp_path, extension, dtype):
    data = (DATA if dtype == "f2" else DATA + 1j * VALUES[::-1]).astype(dtype)
    cc.save_data(data, tmp_path / f"a{extension}")
    np.testing.assert_array_equal(cc.open_data(tmp_path / f"a{extension}"), data)


@pytest.mark.parametrize("extension", [".nc", ".npy"])
def test_complex_forecast_round_trips(tmp_path, write_forecast, extension):
    forecast = write_forecast(DATA + 1j * VALUES[::-1], tmp_path / f"a{extension}")
    written = np.asarray(cc.open_data(tmp_path / f"a{extension}"))
    np.testing.assert_array_equal(written, forecast.values, strict=True)
    assert written.dtype.kind == "c"


def test_complex_table_is_rejected(tmp_path):
    with pytest.raises(cc.ChaoscastError, match=r"write \.nc or \.npy"):
        cc.save_data(1j * VALUES[:, 0], tmp_path / "a.csv")


def build_zoned_table(start, frequency):
    return pd.DataFrame(
        VALUES, pd.date_range(start, periods=120, freq=frequency, tz="Europe/Paris")
    )


def test_hourly_zoned_times_are_written_with_their_offset(tmp_path, write_forecast):
    history = build_zoned_table("2020-10-19 12:00", "h")  # the forecast spans the end of DST
    forecast = write_forecast(history, tmp_path / "a.csv")
    times = pd.read_csv(tmp_path / "a.csv").iloc[:, 0]
    assert list(times[14:16]) == ["2020-10-25 02:00:00+02:00", "2020-10-25 02:00:00+01:00"]
    write_forecast(history, tmp_path / "a.nc")
    expected = forecast.index.tz_convert(None)
    assert list(cc.open_data(tmp_path / "a.nc").indexes["time"]) == list(expected)


@pytest.mark.parametrize("extension", [".csv", ".nc"])
def test_daily_zoned_times_are_written_as_local_dates(tmp_path, write_forecast, extension):
    write_forecast(build_zoned_table("2020-06-20", "D"), tmp_path / f"a{extension}")
    data = cc.open_data(tmp_path / f"a{extension}")
    assert list(data.indexes[data.dims[0]]) == list(pd.date_range("2020-10-18", periods=30))


def test_reordered_columns_keep_their_labels(tmp_path):
    table = pd.DataFrame(VALUES, columns=list("abcd"))
    model, history = SMALL.fit(table), table[list("cadb")]
    model.forecast_to_file(history, 3, tmp_path / "a.csv")
    written = pd.read_csv(tmp_path / "a.csv", index_col=0)
    np.testing.assert_allclose(written[list("abcd")], model.forecast(table, 3))


def test_auxiliary_time_coordinate_is_written(tmp_path, write_forecast):
    dates = pd.date_range("2010-06-01", periods=120, freq="3h")
    write_forecast(DATA.drop_vars("time").assign_coords(XTIME=("time", dates)), tmp_path / "a.nc")
    assert cc.open_data(tmp_path / "a.nc").XTIME[0] == np.datetime64("2010-06-16")


def test_labels_are_never_formulas(tmp_path):
    cc.save_data(pd.DataFrame(VALUES, columns=["=1+1", "-2+3", "-1.5", "@a"]), tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text().startswith("time,'=1+1,'-2+3,-1.5,'@a\n")
