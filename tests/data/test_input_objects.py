"""Input objects: dates, gaps, tables, several variables, masks and data on disk."""

import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from designs import GOOD_SHARED, SMALL, TILINGS
from hypothesis import given
from hypothesis import strategies as st

import chaoscast as cc
from chaoscast.data import lazy
from chaoscast.data.reading import read_dataset
from chaoscast.data.scaling import Scaling
from chaoscast.data.time_axis import TimeAxis

LINEAR = SMALL.but(passthrough=True, normalize=True, ridge=1e-4, washout=0, spectral_radius=0)


def build_tiled_esn(size, halo, shared, boundary="periodic"):
    return LINEAR.but(tiling=cc.Tiling(size, halo, shared, boundary))


def build_monthly_data(months=120, points=3):
    """A seasonal cycle about 290, and anomalies that decay by 0.8 a month."""
    rng, anomalies = np.random.default_rng(0), np.zeros((months, points))
    for month in range(1, months):
        anomalies[month] = 0.8 * anomalies[month - 1] + 0.05 * rng.normal(size=points)
    cycle = 290 + 5 * np.cos(2 * np.pi * np.arange(months)[:, None] / 12 + np.arange(points))
    dates = pd.date_range("1990-01-01", periods=months, freq="MS")
    return xr.DataArray(cycle + anomalies, {"date": dates}, ("date", "x"), "sst", {"units": "K"})


@pytest.fixture(scope="module")
def waves():
    """Two variables on different scales, which move one point along y and along x in a step."""
    start = np.random.default_rng(0).normal(size=(2, 9, 14))
    u, v = (np.array([np.roll(a, t, axis) for t in range(60)]) for axis, a in enumerate(start))
    coords = {"time": np.arange(60) / 2, "y": np.arange(9.0), "x": np.arange(14.0)}
    dims = ("time", "y", "x")
    variables = {"u": (dims, 1e-3 * u, {"units": "m/s"}), "v": (dims, 300 + 1e3 * v)}
    return xr.Dataset(variables, coords, {"title": "waves"})


@pytest.mark.parametrize(
    ("start", "frequency", "calendar"),
    [
        ("1999-01-01", "MS", "standard"),
        ("1999-01-31", "ME", "standard"),
        ("1999-03-31", "QE", "standard"),
        ("1999-01-01", "YS", "standard"),
        ("2262-01-01", "6h", "standard"),
        ("0001-01-01", "MS", "noleap"),
        ("0001-01-30", "ME", "360_day"),
        ("0100-02-20", "D", "360_day"),
    ],
)
def test_dates_are_continued_in_their_calendar(start, frequency, calendar):
    options = {"use_cftime": calendar != "standard", "unit": "s"}
    dates = xr.date_range(start, periods=600, freq=frequency, calendar=calendar, **options).values
    step = TimeAxis(dates[:20]).infer_step()
    for length in (1, 2, 15):
        continued = TimeAxis(dates[:length]).extrapolate_times(np.arange(1, 601 - length), step)
        np.testing.assert_array_equal(continued, dates[length:])


def test_the_middles_of_months_stay_middles():
    starts = pd.date_range("2006-04-01", periods=40, freq="MS").values
    middles = starts[:-1] + np.diff(starts) / 2
    axis = TimeAxis(middles[:12])
    np.testing.assert_array_equal(
        axis.extrapolate_times(np.arange(1, 28), axis.infer_step()), middles[12:]
    )


@given(st.lists(st.integers(20, 280), max_size=3, unique=True))
def test_gaps_split_a_trajectory(ks, dropped_rows):
    rows = np.setdiff1d(np.arange(320), dropped_rows)
    segments = np.split(ks.values[0, rows], np.flatnonzero(np.diff(rows) > 1) + 1)
    joined, split = SMALL.fit(ks[0, rows]), SMALL.fit(segments)
    np.testing.assert_array_equal(joined.forecast(ks[0, rows], 5), split.forecast(segments[-1], 5))


def test_scores_find_the_forecast_after_a_gap(ks, shared_model):
    forecast, with_gap = shared_model.forecast(ks[2, :200], 900), ks[2, np.r_[:50, 70:2000]]
    assert cc.valid_time(with_gap, forecast, scale=1) == cc.valid_time(ks[2], forecast, scale=1)
    with pytest.raises(cc.ChaoscastError, match="2 samples since its last gap"):
        shared_model.forecast(ks[2, np.r_[:50, 170:172]], 5)


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([0, 1, 2, 2, 3, 4], "not repeat, but row 3"),
        ([0, 1, 3, 2, 4, 5], "must rise, but row 3 is at 2 after 3"),
        ([0, 1, 2, 2.5, 3.5, 4.5], "even steps, but row 3"),
        ([0, 1, np.nan, 3, 4, 5], "needs a time, but row 2"),
    ],
)
def test_invalid_times_raise_with_the_row(ks, times, message):
    with pytest.raises(cc.ChaoscastError, match=message):
        SMALL.fit(ks[0, :6].assign_coords(time=times))


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(110),
        pd.Index(np.arange(110) / 4, name="t"),
        pd.period_range("2000-01", periods=110, freq="M"),
        pd.date_range("2001-03-21", periods=110, freq="h", tz="Europe/Berlin"),
        pd.date_range("2001-01-01", periods=110, freq="D", tz="Europe/Berlin"),
    ],
)
def test_pandas_input_gives_pandas_output(ks, index):
    table, esn = pd.DataFrame(ks.values[0, :110, :3], index, ["b", "a", "c"]), SMALL.but(seasons=0)
    model = esn.fit(table.iloc[:100])
    expected = pd.DataFrame(model.forecast(table.values[:100], 10), index[100:], table.columns)
    options = {"check_freq": False, "check_index_type": False}
    pd.testing.assert_frame_equal(model.forecast(table.iloc[:100], 10), expected, **options)
    reordered = model.forecast(table.iloc[:100][["a", "b", "c"]], 10)
    pd.testing.assert_frame_equal(reordered, expected[["a", "b", "c"]], **options)
    series = esn.fit(table.a.iloc[:100]).forecast(table.a.iloc[:100], 10)
    assert (series.name, list(series.index)) == ("a", list(index[100:]))
    with pytest.raises(cc.ChaoscastError, match=r"\['b', 'z', 'c'\], where \['b', 'a', 'c'\]"):
        model.forecast(table.rename(columns={"a": "z"}), 1)


def test_a_column_of_dates_is_the_time():
    table = build_monthly_data().to_pandas().reset_index()
    forecast = LINEAR.fit(table[:100]).forecast(table[:100], 20)
    assert list(forecast.date) == list(table.date[100:])


def test_a_seasonal_cycle_is_detected_and_restored(tmp_path):
    data = build_monthly_data()
    LINEAR.but(ridge=1.0).fit(data[:96]).save(tmp_path / "model.nc")
    model = cc.load(tmp_path / "model.nc")
    assert model.settings.seasons == 1
    first, state = model.advance(data[:101], 7)
    forecast = xr.concat([first, model.forecast(state, 12)], "date")
    xr.testing.assert_allclose(forecast, data[101:], atol=0.35)
    assert forecast.attrs == {"units": "K"}
    assert model.evaluate(data[96:], 3).units == "days"
    with pytest.raises(cc.ChaoscastError, match="needs dates"):
        model.forecast(data.values, 3)


@pytest.mark.parametrize("seed", range(5))
def test_no_cycle_is_detected_in_red_noise(seed):
    noise = np.random.default_rng(seed).normal(size=(124, 3))
    red = build_monthly_data().copy(data=sum(noise[lag : 120 + lag] for lag in range(5)))
    assert LINEAR.fit(red).settings.seasons == 0


@pytest.mark.parametrize("tiling", TILINGS.values(), ids=TILINGS)
def test_a_repeated_end_point_is_dropped_and_restored(ks, tiling):
    data = ks[0, :200]
    closed = xr.concat([data, data[:, :1].assign_coords(x=[22.0])], "x")
    esn = SMALL.but(tiling=tiling)
    forecast = esn.fit(closed).forecast(closed, 5)
    xr.testing.assert_identical(forecast[:, :-1], esn.fit(data).forecast(data, 5))
    np.testing.assert_array_equal(forecast[:, -1], forecast[:, 0])
    np.testing.assert_array_equal(cc.power_spectrum(closed).energy, cc.power_spectrum(data).energy)


def test_a_later_trajectory_that_alone_repeats_its_end_is_refused(ks):
    values = ks.values[0, :200]
    closed = np.hstack([values[:, :-1], values[:, :1]])
    with pytest.raises(cc.ChaoscastError, match="different grids"):
        SMALL.fit([values, closed])


def test_the_nodes_of_an_odd_solution_are_not_scaled_by_their_rounding():
    system = cc.KS(44, 128)
    start = np.sin(2 * np.pi * system.x / 44) + np.sin(6 * np.pi * system.x / 44)
    data = system.simulate(200, initial=start)
    scale = Scaling.fit(read_dataset(data), pooled=False).scale
    assert data[:, 64].std() < 1e-8
    assert scale[64] == min(scale[63], scale[65]) > 0.01


def test_fixed_boundaries_and_symmetric_solutions_keep_their_end_points(ks):
    half = ks.values[0, :100, :20]
    for data in (np.pad(half, [(0, 0), (1, 1)]), np.hstack([half, half[:, ::-1]])):
        assert SMALL.fit(data).shape == data.shape[1:]


@pytest.mark.parametrize("shared", [True, False])
def test_variables_on_different_scales_share_a_grid(waves, tmp_path, shared):
    data = [waves.roll(x=k, y=2 * k) for k in range(14)]
    data = data if shared else [build_random_waves(waves, seed) for seed in range(12)]
    build_tiled_esn((4, 3), 1, shared).but(input_scale=1e-3).fit(data).save(tmp_path / "model.nc")
    model, history, future = cc.load(tmp_path / "model.nc"), *split_in_half(waves)
    forecast = model.forecast(history, 5)
    for name in waves:
        assert abs(forecast[name] - future[name][:5]).max() < 0.02 * waves[name].std()
    assert (forecast.attrs, forecast.u.attrs) == (waves.attrs, waves.u.attrs)
    transposed = model.forecast(history[["v", "u"]].transpose("x", "time", "y"), 5)
    xr.testing.assert_identical(transposed, forecast.transpose("x", "time", "y"))
    assert list(transposed) == ["v", "u"]
    model.forecast_to_file(history, 5, tmp_path / "out.nc")
    xr.testing.assert_identical(cc.open_data(tmp_path / "out.nc", ["u", "v"]), forecast)
    descending = history.isel(y=slice(None, None, -1))
    xr.testing.assert_identical(model.forecast(descending, 5).sortby("y"), forecast)
    with pytest.raises(cc.ChaoscastError, match=r"coordinate y .* falls"):
        model.forecast(descending.assign_coords(y=descending.y + 0.5), 5)


def split_in_half(data):
    return data.isel(time=slice(30)), data.isel(time=slice(30, None))


def build_random_waves(waves, seed):
    rng = np.random.default_rng(seed)
    return waves.isel(y=rng.permutation(9), x=rng.permutation(14), time=[0] * 9).pipe(
        lambda snapshots: waves.isel(time=slice(9)).copy(
            data={
                name: [np.roll(snapshots[name][0], t, axis) for t in range(9)]
                for axis, name in enumerate(waves)
            }
        )
    )


@pytest.mark.parametrize(("boundary", "mode"), [("reflecting", "reflect"), ("fixed", "constant")])
def test_each_of_three_axes_has_its_own_boundary(boundary, mode):
    def advance_stencil(u):
        padded = np.pad(np.pad(u, [(0, 0), (1, 1), (0, 0)], mode), [(1, 1), (0, 0), (1, 1)], "wrap")
        return (
            0.5 * padded[:-2, 1:-1, 1:-1]
            + 0.3 * padded[1:-1, 2:, 1:-1]
            + 0.2 * padded[1:-1, :-2, :-2]
        )

    starts = np.random.default_rng(0).normal(size=(60, 4, 5, 6))
    data, dims = [np.array([u, advance_stencil(u)]) for u in starts], ("time", "z", "y", "x")
    esn = build_tiled_esn(2, 1, True, ("periodic", boundary, "periodic")).but(normalize=False)
    forecast = esn.fit(data[1:], dims=dims).forecast(data[0][:1], 2, dims=dims)
    np.testing.assert_allclose(forecast[1], advance_stencil(data[0][1]), atol=1e-3)


@pytest.mark.parametrize("tiling", TILINGS.values(), ids=TILINGS)
@pytest.mark.parametrize("normalize", [True, False])
def test_a_mask_is_a_boundary_and_is_restored(ks, tmp_path, tiling, normalize):
    data = (ks[0, :600] + 5).where((ks.x < 8) | (ks.x > 10))
    LINEAR.but(tiling=tiling, normalize=normalize).fit(data).save(tmp_path / "model.nc")
    model = cc.load(tmp_path / "model.nc")
    first, state = model.advance(data[:300], 1)
    np.testing.assert_array_equal(first[0].isnull(), data[0].isnull())
    assert abs(first - data[300]).max() < 0.1
    # Nothing may grow under the mask: a second step is the same from the forecast itself.
    np.testing.assert_allclose(model.forecast(state, 1), model.forecast(first, 1), atol=1e-8)
    with pytest.raises(cc.ChaoscastError, match=r"a value at point 24 \(x 8.25\)"):
        model.forecast(ks[0, :5], 1)


@pytest.mark.parametrize("row", [0, 7])
def test_a_scattered_missing_value_raises_with_its_position(waves, row):
    data = waves.where(waves.x != 2).copy(deep=True)
    data.v[row, 3, 5] = np.nan
    message = rf"NaN at row {row} \(time {row / 2:g}\), point 173 \(variable v, y 3, x 5\)"
    with pytest.raises(cc.ChaoscastError, match=message):
        cc.value_distribution(data)


def test_errors_on_a_sphere_are_weighted_by_area():
    coords = {"time": np.arange(4), "lat": [0.0, 60.0], "lon": np.arange(10.0)}
    truth = xr.DataArray(np.random.default_rng(0).normal(size=(4, 2, 10)), coords)
    forecast = truth + (truth.lat == 60) * xr.DataArray([0.1, 0.5, 1, 2], {"time": truth.time})
    # A third of the area is at 60 degrees, so the third error is the root of a third.
    assert cc.valid_time(truth, forecast, scale=1, threshold=0.578) == 3
    assert cc.valid_time(truth, forecast, scale=1, threshold=0.577) == 2


def test_the_report_of_a_masked_grid_has_maps_and_motion(waves, tmp_path):
    data = waves.where((waves.x != 2) | (waves.y > 3))
    comparison = cc.compare(data, data.assign(u=2 * data.u))
    std_rows = [next(row for row in part.rows if row.name == "std") for part in comparison.sections]
    assert [part.variable for part in comparison.sections] == ["u", "v"]
    expected = [[data.u.std(), 2 * data.u.std()], [data.v.std()] * 2]
    np.testing.assert_allclose([(row.truth, row.forecast) for row in std_rows], expected)
    comparison.save(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("image/gif") == 1


@pytest.mark.parametrize("extension", [".nc", ".h5", ".zarr", ".npy"])
def test_data_on_disk_gives_the_result_of_data_in_memory(ks, tmp_path, monkeypatch, extension):
    import h5py

    data, path = ks[:2, :400].where(ks.x != ks.x[5]), tmp_path / f"data{extension}"
    esn = GOOD_SHARED.but(size=64, reflection=False, conserve_mean=False, ridge=1e-4, noise=0.01)
    expected = esn.fit(data).forecast(data, 3)
    if extension == ".h5":
        with h5py.File(path, "w") as file:
            file["u"] = data.values
    elif extension == ".zarr":
        data.to_zarr(path, consolidated=False)
    else:
        cc.save_data(data, path)
    for name, module in list(sys.modules.items()):
        if name.startswith("chaoscast.") and hasattr(module, "MAX_IN_MEMORY_VALUES"):
            monkeypatch.setattr(module, "MAX_IN_MEMORY_VALUES", 8)
    opened = cc.open_data(path, dims=data.dims)
    dataset = read_dataset(opened, data.dims)
    assert isinstance(dataset.trajectories[0], lazy.LazyTrajectory)
    forecast = esn.fit(opened, dims=data.dims).forecast(opened, 3, dims=data.dims)
    np.testing.assert_array_equal(forecast, expected)


def test_ginzburg_landau_carries_a_plane_wave():
    system, k = cc.GinzburgLandau(length=8 * np.pi, side=16, b=0.5, c=0.2), 0.25
    x, times = system.coordinates()["x"], np.arange(11.0)[:, None, None]
    frequency = 0.5 * 2 * k**2 + 0.2 * (1 - 2 * k**2)
    wave = np.sqrt(1 - 2 * k**2) * np.exp(1j * (k * (x[:, None] + x) - frequency * times))
    exact = np.stack([wave.real, wave.imag], axis=1)
    np.testing.assert_allclose(system.simulate(11, 1.0, initial=exact[0]), exact, atol=1e-5)
