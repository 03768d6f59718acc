"""Alignment of columns, coordinates, units and forcing with a model or with the truth."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from designs import SMALL, TILINGS

import chaoscast as cc
from chaoscast.data.reading import read_dataset
from chaoscast.data.schema import Schema
from chaoscast.data.units import is_same_unit

LINEAR = SMALL.but(
    size=8, passthrough=True, normalize=True, ridge=1e-6, washout=0, spectral_radius=0, seasons=0
)


def generate_values(*shape):
    return np.random.default_rng(0).normal(size=shape)


def fit_and_reload(data, directory, **keywords):
    LINEAR.fit(data, **keywords).save(directory / "model.nc")
    return cc.load(directory / "model.nc")


@pytest.fixture
def sphere():
    coords = {"time": np.arange(200), "lat": [-30.0, 0.0, 30.0], "lon": 45.0 * np.arange(8)}
    return xr.DataArray(generate_values(200, 3, 8), coords, name="tas", attrs={"units": "K"})


@pytest.fixture
def line():
    return xr.DataArray(generate_values(200, 32), {"time": np.arange(200), "x": np.arange(32) / 2})


def center_longitudes(data):
    return data.assign_coords(lon=(data.lon + 180) % 360 - 180).sortby("lon")


@pytest.mark.parametrize(
    "columns",
    [[f"sensor{i}" for i in range(1, 11)], list(range(10)), [7, 101, 205, 307], ["a", "b", "c"]],
)
def test_permuted_columns_are_aligned(tmp_path, columns):
    table = pd.DataFrame(generate_values(200, len(columns)), columns=columns)
    model, order = fit_and_reload(table, tmp_path), [*columns[2:], columns[1], columns[0]]
    expected = model.forecast(table, 3)[order]
    pd.testing.assert_frame_equal(model.forecast(table[order], 3), expected)
    pd.testing.assert_frame_equal(model.forecast([table, table[order]], 3)[1], expected)
    assert cc.valid_time(table, table[order]) == 200
    model.forecast_to_file(table[order], 3, tmp_path / "forecast.csv")
    written = pd.read_csv(tmp_path / "forecast.csv")
    np.testing.assert_allclose(written[list(map(str, order))], expected)
    mixed, ordered = LINEAR.fit([table, table[order]]), LINEAR.fit([table, table])
    pd.testing.assert_frame_equal(mixed.forecast(table, 3), ordered.forecast(table, 3))


@pytest.mark.parametrize(
    ("columns", "other_columns"),
    [
        ([f"sensor{i}" for i in range(1, 11)], [f"sensor{i}" for i in range(2, 12)]),
        ([101, 102, 103], [102, 103, 104]),
        (["temperature"], ["pressure"]),
    ],
)
def test_other_columns_raise_with_both_sides(tmp_path, columns, other_columns):
    table = pd.DataFrame(generate_values(200, len(columns)), columns=columns)
    model, other = fit_and_reload(table, tmp_path), table.set_axis(other_columns, axis=1)
    for call in (
        lambda: model.forecast(other, 1),
        lambda: model.transfer(other, 1.0),
        lambda: model.evaluate(other, 2),
        lambda: cc.valid_time(table, other),
        lambda: LINEAR.fit([table, other]),
    ):
        with pytest.raises(cc.ChaoscastError, match=f"{other_columns[-1]}.*{columns[0]}"):
            call()


def test_default_columns_match_names_by_position():
    table = pd.DataFrame(generate_values(200, 3), columns=["a", "b", "c"])
    model = LINEAR.fit(table)
    forecast = model.forecast(pd.DataFrame(table.values), 2)
    np.testing.assert_array_equal(forecast, model.forecast(table, 2))


def test_longitude_conventions_and_axis_names_are_aligned(tmp_path, sphere):
    model, centered = fit_and_reload(sphere, tmp_path), center_longitudes(sphere)
    expected = center_longitudes(model.forecast(sphere, 3))
    xr.testing.assert_identical(model.forecast(centered, 3), expected)
    model.forecast_to_file(centered, 3, tmp_path / "forecast.nc")
    xr.testing.assert_equal(cc.open_data(tmp_path / "forecast.nc"), expected)
    assert cc.valid_time(sphere, centered) == 200
    renamed = centered.rename(lat="latitude", lon="longitude").transpose("time", "longitude", ...)
    np.testing.assert_array_equal(
        model.forecast(renamed, 3), expected.transpose("time", "lon", ...)
    )


def test_other_latitudes_and_units_raise_with_both_sides(tmp_path, sphere):
    model, shifted = fit_and_reload(sphere, tmp_path), sphere.assign_coords(lat=sphere.lat + 10)
    celsius = sphere.assign_attrs(units="degC")
    for data, message in ((shifted, r"-20, 10, 40.*-30, 0, 30"), (celsius, "'degC'.*'K'")):
        for function in (cc.valid_time, cc.compare, lambda *pair: LINEAR.fit(list(pair))):
            with pytest.raises(cc.ChaoscastError, match=message):
                function(sphere, data)
        with pytest.raises(cc.ChaoscastError, match=message):
            cc.ensemble_scores(sphere, data.expand_dims(member=3))
        with pytest.raises(cc.ChaoscastError, match=message):
            model.forecast(data, 1)
    kelvin = model.forecast(sphere.assign_attrs(units="kelvin"), 2)
    xr.testing.assert_equal(kelvin, model.forecast(sphere, 2))
    assert model.transfer(shifted, 1.0).forecast(shifted, 1).lat[0] == -20
    with pytest.raises(cc.ChaoscastError, match=r"item 1 .* lat .* item 0"):
        model.transfer([sphere, shifted], 1.0)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("m/s", "m s-1", True),
        ("m s**-1", "meters per second", True),
        ("kg/(m^2 s)", "kg m-2 s-1", True),
        ("W/m²", "W.m-2", True),
        ("°C", "degrees_Celsius", True),
        ("degK", "K", True),
        ("mbar", "hPa", True),
        ("1", "dimensionless", True),
        ("Pa", "hPa", False),
        ("m/s", "m s", False),
        ("ms", "m", False),
        ("mW", "MW", False),
        ("0.001", "1", False),
    ],
)
def test_unit_spellings(first, second, expected):
    assert is_same_unit(first, second) == expected


def test_stations_are_aligned_by_auxiliary_coordinates(tmp_path):
    coords = {"lat": ("station", [5.0, 40.0, 12.0]), "lon": ("station", [3.0, 1.0, 9.0])}
    data = xr.DataArray(generate_values(200, 3), coords, ("time", "station"))
    model, order = fit_and_reload(data, tmp_path), [2, 0, 1]
    expected = model.forecast(data, 2)[:, order]
    xr.testing.assert_identical(model.forecast(data[:, order], 2), expected)
    with pytest.raises(cc.ChaoscastError, match="lat coordinates"):
        model.forecast(data.assign_coords(lat=data.lat + 3), 2)


def test_another_spacing_requires_the_opt_out(line):
    model, stretched = LINEAR.fit(line), line.assign_coords(x=2 * line.x)
    for history, keywords in ((stretched, {}), (line.values, {"spacing": 1.0})):
        with pytest.raises(cc.ChaoscastError, match=r"spacing 1,.*0\.5.*check_spacing=False"):
            model.forecast(history, 2, **keywords)
    forecast = model.forecast(stretched, 2, check_spacing=False)
    np.testing.assert_array_equal(forecast, model.forecast(line, 2))
    assert model.transfer(stretched, 1.0).spacing == (1.0,)
    with pytest.raises(cc.ChaoscastError, match=r"spacing 1, and the truth has spacing 0\.5"):
        cc.compare(line, stretched)


def test_shared_tiles_run_on_other_domains(line):
    model = LINEAR.but(tiling=TILINGS["shared"]).fit(line)
    shifted = model.forecast(line.assign_coords(x=line.x + 3.1), 2)
    np.testing.assert_array_equal(shifted, model.forecast(line, 2))
    assert model.forecast(line[:, ::2], 2).shape == (2, 16)


@pytest.mark.parametrize("tiling", TILINGS.values(), ids=TILINGS)
def test_a_chebyshev_grid_is_not_uniform(line, tiling):
    chebyshev = line.assign_coords(x=7.75 * (1 - np.cos(np.pi * np.arange(32) / 31)))
    esn = LINEAR.but(tiling=tiling)
    with pytest.raises(cc.ChaoscastError, match=r"non-uniform.*spacing 0\.5"):
        esn.fit(line).forecast(chebyshev, 1, check_spacing=False)
    with pytest.raises(cc.ChaoscastError, match="x coordinates"):
        esn.fit(chebyshev).forecast(line, 1)
    with pytest.raises(cc.ChaoscastError, match="non-uniform"):
        esn.fit(chebyshev, spacing=0.5)
    masked = read_dataset(chebyshev.expand_dims(y=2).where(xr.DataArray([1, 0], dims="y")))
    assert not masked.drop_masked_points(lines=True).is_uniform


def test_damaged_coordinates_are_rejected(sphere):
    schema = read_dataset(sphere).schema
    entries = json.loads(json.dumps(schema.to_json()))
    entries["naming"]["coordinates"][0]["values"].pop()
    with pytest.raises(cc.ChaoscastError, match="damaged"):
        Schema.from_json(entries, schema.grid)


@pytest.fixture
def forced():
    """A series whose next value is a - b, and the forcing (a, b)."""
    forcing = pd.DataFrame(generate_values(300, 2), columns=["a", "b"])
    return (forcing.a - forcing.b).shift(1, fill_value=0).rename("y"), forcing


def test_forcing_columns_and_rows_are_aligned(tmp_path, forced):
    series, forcing = forced
    model = fit_and_reload(series, tmp_path, forcing=forcing)
    for entry in (forcing[["b", "a"]], forcing[90:], forcing.values[100:]):
        forecast = model.forecast(series[100:150], 10, forcing=entry)
        pd.testing.assert_series_equal(forecast, series[150:160], atol=1e-3)
    with pytest.raises(cc.ChaoscastError, match=r"'a', 'c'.*'a', 'b'"):
        model.forecast(series[:50], 10, forcing=forcing.rename(columns={"b": "c"}))
    with pytest.raises(cc.ChaoscastError, match="no value at time 0"):
        model.forecast(series[:50], 10, forcing=forcing[90:])


def test_a_forcing_field_is_aligned_with_the_data(sphere):
    forcing = sphere.roll(time=5).rename("flux")
    model = LINEAR.fit(sphere, forcing=forcing)
    expected = model.forecast(sphere[:50], 3, forcing=forcing)
    centered = center_longitudes(forcing)
    xr.testing.assert_identical(model.forecast(sphere[:50], 3, forcing=centered), expected)
    for entry in (forcing, centered.values):
        forecast = model.forecast(center_longitudes(sphere[:50]), 3, forcing=entry)
        xr.testing.assert_identical(forecast, center_longitudes(expected))
    with pytest.raises(cc.ChaoscastError, match=r"'degC'.*'K'"):
        model.forecast(sphere[:50], 3, forcing=forcing.assign_attrs(units="degC"))


def test_an_integer_index_aligns_rows():
    table = pd.DataFrame(generate_values(1500, 3))
    assert cc.valid_time(table, table[1300:1400]) == 100
    assert cc.valid_time(table, table.iloc[list(range(1300, 1400))], units="steps") == 100
    with pytest.raises(cc.ChaoscastError, match=r"1300.*0 to 99"):
        cc.valid_time(table[:100], table[1300:1400])


def test_a_masked_forcing_is_not_data(forced):
    series, forcing = forced
    masked = np.ma.masked_array(forcing.a.values, np.arange(300) == 7)
    with pytest.raises(cc.ChaoscastError, match="row 7"):
        LINEAR.fit(series, forcing=masked)


@pytest.mark.parametrize("code", [-99, -9.99, 99.99, -32768, 1e20])
def test_missing_value_codes_in_memory_are_nan(code):
    values = generate_values(200, 3) / 2
    invalid = values.copy()
    invalid[17, 1] = code
    for call in (lambda: cc.time_correlation(invalid), lambda: LINEAR.fit(values, forcing=invalid)):
        with (
            pytest.warns(cc.ChaoscastWarning, match="1 value"),
            pytest.raises(cc.ChaoscastError, match="row 17"),
        ):
            call()


@pytest.mark.parametrize("kind", ["array", "series", "dataarray", "dataset"])
def test_complex_data_gives_complex_forecasts(tmp_path, kind):
    values = np.exp(1j * np.outer(np.arange(205), [0.3, 0.7, 1.1]))
    array = xr.DataArray(values, {"time": np.arange(205)}, ("time", "x"), "u")
    data = {
        "array": values,
        "series": pd.Series(values[:, 0]),
        "dataarray": array,
        "dataset": xr.Dataset({"u": array, "v": 2j * array}),
    }[kind]
    history = data.isel(time=slice(200)) if kind == "dataset" else data[:200]
    forecast = fit_and_reload(history, tmp_path).forecast(history, 5)
    assert type(forecast) is type(data)
    assert cc.valid_time(data[200:] if kind == "array" else data, forecast, units="steps") == 5
    if kind == "dataset":
        forecast, data = forecast.v, data.v
    np.testing.assert_allclose(forecast, data[200:], atol=1e-3)


@pytest.mark.parametrize("attrs", [{"units": "degree_N"}, {"standard_name": "latitude"}])
def test_cf_attributes_give_area_weights(attrs):
    coords = {"time": np.arange(4), "j": ("j", [0.0, 60.0], attrs)}
    truth = xr.DataArray(generate_values(4, 2, 10), coords, ("time", "j", "i"))
    forecast = truth + (truth.j == 60) * xr.DataArray([0.1, 0.5, 1, 2], {"time": truth.time})
    assert cc.valid_time(truth, forecast, scale=1, threshold=0.578) == 3


def test_the_standard_name_realization_marks_an_ensemble(line):
    number = xr.Variable("number", [0, 1, 2], {"standard_name": "realization"})
    ensemble = line.expand_dims(number=3).assign_coords(number=number)
    assert LINEAR.fit(ensemble).shape == (32,)
    np.testing.assert_array_equal(cc.valid_time(line, ensemble), [200] * 3)


def test_results_have_no_stale_attributes(sphere):
    stale = {"valid_range": [-32000, 32000], "actual_range": [0, 1], "valid_min": 0}
    dangling = {"cell_measures": "area: areacella", "ancillary_variables": "flag"}
    data = sphere.assign_attrs(stale | dangling, grid_mapping="crs")
    data.lat.attrs["bounds"] = data.time.attrs["bounds"] = "bnds"
    model = LINEAR.fit(data)
    for forecast in (model.forecast(data, 1), model.forecast(data.to_dataset(), 1).tas):
        assert (forecast.attrs, forecast.lat.attrs, forecast.time.attrs) == ({"units": "K"}, {}, {})
    assert model.forecast(data.assign_coords(crs=0), 1).attrs["grid_mapping"] == "crs"
    assert data.lat.attrs == {"bounds": "bnds"}
