"""Several paths or a glob: one trajectory if the times are consecutive, otherwise a list."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import chaoscast as cc
from chaoscast.io import concatenation
from chaoscast.io.data_files import join_consecutive

DATA = xr.DataArray(
    np.random.default_rng(0).normal(size=(36, 4)),
    {"time": pd.date_range("2001-01-01", periods=36, freq="MS"), "x": [0.5, 1, 1.5, 2]},
    name="u",
)


@pytest.mark.parametrize("extension", [".nc", ".csv"])
@pytest.mark.parametrize("length", [2, 12])
def test_consecutive_files_are_joined_in_time_order(tmp_path, extension, length):
    paths = [tmp_path / f"part{start}{extension}" for start in range(0, 36, length)]
    for index, path in enumerate(paths):
        cc.save_data(DATA[index * length : (index + 1) * length], path)
    xr.testing.assert_equal(cc.open_data(tmp_path / "part*"), DATA)
    xr.testing.assert_equal(cc.open_data(paths[::-1]), DATA)


def test_snapshots_and_datasets_are_joined():
    dataset = xr.Dataset({"u": DATA, "v": -DATA}, attrs={"title": "test"})
    [joined] = join_consecutive([dataset.isel(time=index) for index in range(36)])
    xr.testing.assert_identical(joined, dataset)


@pytest.mark.parametrize(
    "second",
    [
        DATA[13:],
        DATA[:12],
        DATA[12::2],
        DATA[12:].assign_coords(x=DATA.x + 1),
        DATA[12:].assign_attrs(units="K"),
        DATA[12:].rename("v"),
        DATA[12:].assign_coords(time=np.arange(24)),
        DATA[12:].drop_vars("time"),
    ],
)
def test_other_files_stay_separate(tmp_path, second):
    DATA[:12].to_netcdf(tmp_path / "a.nc")
    second.to_netcdf(tmp_path / "b.nc")
    items = cc.open_data(str(tmp_path / "*.nc"))
    for item, expected in zip(items, [DATA[:12], second], strict=True):
        xr.testing.assert_identical(item, expected)


def test_large_data_is_read_only_when_indexed(monkeypatch):
    monkeypatch.setattr(concatenation, "MAX_IN_MEMORY_VALUES", 10)
    data = DATA.T.copy()
    [joined] = join_consecutive([data[:, :5], data[:, 5:20], data[:, 20:]])
    data[0, 0] = 7  # visible only if the parts have not been copied
    joined = pickle.loads(pickle.dumps(joined))
    for key in (0, -1, slice(3, 30, 4), slice(None, None, -3), slice(0), [2, 21], slice(None)):
        xr.testing.assert_identical(joined[1:, key], data[1:, key])
        xr.testing.assert_identical(joined[0, key], data[0, key])


def test_paths_are_literal_if_they_exist_and_need_no_extension(tmp_path):
    DATA.to_netcdf(tmp_path / "output[1]", format="NETCDF3_CLASSIC")
    xr.testing.assert_equal(cc.open_data(tmp_path / "output[1]"), DATA)
    with pytest.raises(cc.ChaoscastError, match=r"\*\.nc.*no such file"):
        cc.open_data(tmp_path / "*.nc")
    with pytest.raises(cc.ChaoscastError, match="at least one file"):
        cc.open_data([])
