"""NetCDF input: missing values, times, groups and truncation."""

import pickle
from pathlib import Path

import cftime
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from designs import SMALL

import chaoscast as cc
from chaoscast.errors import ChaoscastWarning
from chaoscast.io import labeled_files, value_decoding

CASES = Path(__file__).parents[1] / "cases"
VALUES = np.random.default_rng(0).integers(100, 200, size=(30, 4))
DATA = xr.DataArray(VALUES * 1.0, {"time": np.arange(30.0), "x": np.arange(4.0)}, name="u")


def write_encoded(path, values, dtype, attrs, file_format="NETCDF4"):
    with netCDF4.Dataset(path, "w", format=file_format) as file:
        file.createDimension("time", None)
        file.createDimension("x", values.shape[1])
        variable = file.createVariable("u", dtype, ("time", "x"))
        variable.set_auto_maskandscale(False)
        variable[:] = values.astype(dtype)
        variable.setncatts(attrs)
    return path


PACKING = {"scale_factor": np.float32(0.01), "add_offset": np.float32(280)}


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize(
    ("dtype", "attrs", "invalid"),
    [
        ("i2", {}, -32767),
        ("i4", {}, -2147483647),
        ("u2", {}, 65535),
        ("i8", {}, -9223372036854775806),
        ("i2", PACKING, -32767),
        ("i2", {"missing_value": np.int16(-1)}, -32767),
        ("f4", {"missing_value": np.float32(-1)}, 9.969209968386869e36),
        ("f4", {"valid_range": [VALUES.min(), VALUES.max()]}, 250),
        ("f8", {"valid_min": 100.0}, 95),
        ("i2", {"valid_max": np.int16(199)}, 200),
        ("i2", PACKING | {"valid_range": np.int16([VALUES.min(), VALUES.max()])}, 200),
        ("i2", PACKING | {"valid_range": np.float32([281, 281.99])}, 200),
        ("i2", {"scale_factor": -2.0, "valid_max": np.int16(199)}, 200),
        ("i1", {"_Unsigned": "true", "valid_range": np.uint8([0, 199]).view("i1")}, 200),
        ("f4", {}, -999),
        ("f4", {}, 1e20),
    ],
)
def test_missing_values_are_nan_and_counted(tmp_path, monkeypatch, is_lazy, dtype, attrs, invalid):
    if is_lazy:
        monkeypatch.setattr(labeled_files, "MAX_IN_MEMORY_VALUES", 8)
    stored = VALUES.astype(type(invalid))
    stored[[3, 7, 7], [1, 0, 2]] = invalid
    with pytest.warns(ChaoscastWarning, match="has 3 values") as caught:
        data = cc.open_data(write_encoded(tmp_path / "a.nc", stored, dtype, attrs))
    expected = VALUES * attrs.get("scale_factor", 1.0) + attrs.get("add_offset", 0)
    expected[stored == invalid] = np.nan
    assert len(caught) == 1
    np.testing.assert_allclose(pickle.loads(pickle.dumps(data))[2:9], expected[2:9], rtol=1e-6)
    np.testing.assert_allclose(data, expected, rtol=1e-6)
    if "scale_factor" in attrs:
        assert not {"valid_range", "valid_max"} & set(data.attrs)


def test_code_outside_the_sample_of_a_lazy_variable_is_masked_when_read(tmp_path, monkeypatch):
    monkeypatch.setattr(labeled_files, "MAX_IN_MEMORY_VALUES", 8)
    monkeypatch.setattr(value_decoding, "_SAMPLE_BLOCK_SIZE", 4)
    stored = VALUES.copy()
    stored[1, 2] = -999
    data = cc.open_data(write_encoded(tmp_path / "a.nc", stored, "f4", {}))
    with pytest.warns(ChaoscastWarning, match="block of variable 'u' has 1 value"):
        np.testing.assert_array_equal(data.values, np.where(stored < 0, np.nan, stored))


def test_declared_fill_value_is_masked_without_warning(tmp_path):
    data = DATA.where(DATA.x > 0).assign_attrs(valid_range=[0.0, 500.0])
    data.to_netcdf(tmp_path / "a.nc", encoding={"u": {"_FillValue": -999.0}})
    xr.testing.assert_identical(cc.open_data(tmp_path / "a.nc"), data)


def test_complete_integers_keep_their_dtype(tmp_path):
    assert cc.open_data(write_encoded(tmp_path / "a.nc", VALUES, "i2", {})).dtype == np.int16


def test_valid_range_that_excludes_every_value_is_ignored(tmp_path):
    path = write_encoded(tmp_path / "a.nc", VALUES, "f4", {"valid_range": np.int16([900, 990])})
    with pytest.warns(ChaoscastWarning, match="excludes all"):
        np.testing.assert_array_equal(cc.open_data(path), VALUES)


@pytest.mark.parametrize("version", ["CLASSIC", "64BIT_OFFSET", "64BIT_DATA"])
@pytest.mark.parametrize("layout", ["one record variable", "two record variables", "fixed"])
def test_truncated_classic_file_is_rejected(tmp_path, version, layout):
    path, file_format = tmp_path / "a.nc", f"NETCDF3_{version}"
    write_encoded(path, VALUES[:, :3], "i2", {"units": "K", "levels": [1.0, 2.0]}, file_format)
    if layout == "two record variables":
        with netCDF4.Dataset(path, "a") as file:
            file.createVariable("time", "f8", "time")[:] = np.arange(30)
    elif layout == "fixed":
        DATA[:, :3].to_netcdf(path, format=file_format, engine="netcdf4")
    np.testing.assert_array_equal(cc.open_data(path), VALUES[:, :3])
    content = path.read_bytes()
    for length in (len(content) - 4, len(content) // 2, 30):
        (tmp_path / "truncated.nc").write_bytes(content[:length])
        with pytest.raises(cc.ChaoscastError, match="truncated"):
            cc.open_data(tmp_path / "truncated.nc")


@pytest.mark.parametrize("extension", [".nc", ".h5", ".zarr"])
def test_variable_in_a_group_is_found_or_selected(tmp_path, extension):
    def write_tree(name, groups):
        tree, path = xr.DataTree.from_dict(groups), tmp_path / f"{name}{extension}"
        if extension == ".zarr":
            tree.to_zarr(path, consolidated=False)
        else:
            tree.to_netcdf(path, engine="netcdf4")
        return path

    groups = {"/": DATA.coords.to_dataset(), "/model/ocean": DATA.to_dataset()}
    xr.testing.assert_identical(cc.open_data(write_tree("one", groups)), DATA)
    path = write_tree("two", groups | {"/air": xr.Dataset({"u": 2 * DATA, "v": 3 * DATA})})
    with pytest.raises(cc.ChaoscastError, match=r"(?=.*'air/u').*'model/ocean/u'.*--variable"):
        cc.open_data(path)
    with pytest.raises(cc.ChaoscastError, match="model/ocean/u"):
        cc.open_data(path, "u")
    xr.testing.assert_equal(cc.open_data(path, "/air/u"), 2 * DATA)
    expected = xr.Dataset({"u": DATA, "v": 3 * DATA})
    xr.testing.assert_equal(cc.open_data(path, ["model/ocean/u", "v"]), expected)


@pytest.mark.parametrize(
    ("units", "calendar", "expected"),
    [
        ("months since 1960-01-15", "standard", pd.to_datetime(["1960-01-15", "1960-02-15"])),
        ("months since 1960-01", "standard", pd.to_datetime(["1960-01-01", "1960-02-01"])),
        (
            "months since 1960-1-31 12:00:00",
            "gregorian",
            pd.to_datetime(["1960-01-31 12:00", "1960-02-29 12:00"]),
        ),
        (
            "months since 1960-01-16",
            "360_day",
            [cftime.Datetime360Day(1960, m, 16) for m in (1, 2)],
        ),
        ("months since 0001-01-15", "noleap", [cftime.DatetimeNoLeap(1, m, 15) for m in (1, 2)]),
    ],
)
def test_month_units_keep_day_calendar_and_bounds(tmp_path, units, calendar, expected):
    months = np.arange(30.0)
    attrs = {"units": units, "calendar": calendar, "bounds": "edges", "long_name": "month"}
    dataset = DATA.assign_coords(time=("time", months, attrs)).to_dataset()
    dataset["edges"] = ("time", "edge"), months[:, None] + [0, 1]
    dataset.to_netcdf(tmp_path / "a.nc")
    data = cc.open_data(tmp_path / "a.nc")
    assert list(data.indexes["time"][:2]) == list(expected)
    assert data.time.attrs == {"bounds": "edges", "long_name": "month"}


@pytest.mark.parametrize("units", ["years since planting", "months since spin-up", "days since 0"])
def test_undecodable_variable_leaves_other_dates_decoded(tmp_path, units):
    data = DATA.assign_coords(time=pd.date_range("2001-01-01", periods=30))
    xr.Dataset({"u": data, "age": ("x", np.arange(4.0), {"units": units})}).to_netcdf(
        tmp_path / "a.nc"
    )
    xr.testing.assert_identical(cc.open_data(tmp_path / "a.nc"), data)


def test_bounds_are_not_candidates(tmp_path):
    dataset = DATA.rename(time="step").to_dataset()
    dataset["edges"] = ("step", "edge"), np.zeros((30, 2))
    dataset["step_bnds"] = dataset.edges
    dataset.step.attrs["bounds"] = "edges"
    dataset.to_netcdf(tmp_path / "a.nc")
    assert cc.open_data(tmp_path / "a.nc", time_axis="step").name == "u"


@pytest.mark.filterwarnings("ignore::chaoscast.errors.ChaoscastWarning")
def test_wrf_output_has_dates_and_coordinates():
    data = cc.open_data(CASES / "wrf_style_dates_in_xtime.nc")
    model = SMALL.fit(data)
    forecast = model.forecast(data, 2)
    assert model.dt == 0.125
    assert forecast.Time.values[0] == np.datetime64("2010-06-06T00:00")
    assert forecast.XLAT.dims == forecast.XLONG.dims == ("south_north", "west_east")


@pytest.mark.parametrize("dim", ["Time", "record"])
@pytest.mark.parametrize("is_text", [True, False])
def test_vector_of_dates_becomes_the_time_coordinate(tmp_path, dim, is_text):
    dates = pd.date_range("2010-06-01", periods=30, freq="3h")
    times = np.array(dates.strftime("%Y-%m-%d_%H:%M:%S"), "S19") if is_text else dates
    xr.Dataset({"u": ((dim, "x"), VALUES), "Times": (dim, times)}).to_netcdf(tmp_path / "a.nc")
    assert list(cc.open_data(tmp_path / "a.nc").indexes[dim]) == list(dates)


def test_moving_coordinate_keeps_its_time_dimension(tmp_path):
    DATA.assign_coords(latitude=DATA / 10).to_netcdf(tmp_path / "a.nc")
    assert cc.open_data(tmp_path / "a.nc").latitude.dims == ("time", "x")


def test_replaced_file_is_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr(labeled_files, "MAX_IN_MEMORY_VALUES", 8)
    cc.save_data(DATA, tmp_path / "a.nc")
    previous = cc.open_data(tmp_path / "a.nc")
    cc.save_data(2 * previous, tmp_path / "a.nc")
    xr.testing.assert_equal(cc.open_data(tmp_path / "a.nc"), 2 * DATA)
    xr.testing.assert_equal(previous, DATA)
