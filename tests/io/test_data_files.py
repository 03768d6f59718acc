"""open_data on the array layouts that other programs write."""

import json
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.io import savemat

import chaoscast as cc

EXTERNAL_DATA_DIRECTORY = Path(__file__).parents[3] / "shared/data"
DATES = pd.date_range("2001-11-01", periods=16, freq="MS")
VALUES = np.round(np.random.default_rng(0).normal(size=(16, 2)), 2)


def save_arrays(path, **arrays):
    if path.suffix == ".npz":
        return np.savez(path, **arrays)
    if path.stem == "v5":
        return savemat(path, arrays)
    is_matlab = path.suffix == ".mat"
    with h5py.File(path, "w", userblock_size=512 if is_matlab else 0) as file:
        for name, array in arrays.items():
            file[name] = np.atleast_2d(array).T if is_matlab else array.astype(">f8")
    return None


parametrize_formats = pytest.mark.parametrize("name", ["a.npz", "v5.mat", "v73.mat", "a.h5"])


@parametrize_formats
@pytest.mark.parametrize("is_transposed", [True, False])
@pytest.mark.parametrize("coordinate_names", [("t", "x"), ("t",), ("x",)])
def test_vectors_determine_axis_order(ks, tmp_path, name, is_transposed, coordinate_names):
    data = ks[0, :90]
    vectors = {"t": data.time.values, "x": data.x.values}
    matrix = data.values.T if is_transposed else data.values
    save_arrays(tmp_path / name, u=matrix, **{key: vectors[key] for key in coordinate_names})
    expected = data.drop_vars(
        [d for key, d in zip("tx", data.dims, strict=True) if key not in coordinate_names]
    )
    xr.testing.assert_identical(cc.open_data(tmp_path / name).transpose("time", "x"), expected)


@parametrize_formats
def test_ambiguous_variables_and_axes_raise(ks, tmp_path, name):
    path, square = tmp_path / name, ks.values[0, :64]
    save_arrays(path, u=square.T, v=square.T, t=ks.time.values[:64], x=ks.x.values)
    with pytest.raises(cc.ChaoscastError, match=r"\['u', 'v'\].*--variable"):
        cc.open_data(path)
    with pytest.raises(cc.ChaoscastError, match="--time-axis"):
        cc.open_data(path, "u")
    dataset = cc.open_data(path, ["U", "v"], time_axis=1).transpose("time", "x")
    np.testing.assert_array_equal(dataset.to_dataarray(), [square, square])
    save_arrays(path, u=ks.values[:2, :20], t=ks.time.values[:20])
    with pytest.raises(cc.ChaoscastError, match=r"trajectories or space.*--dims"):
        cc.open_data(path)


@pytest.mark.parametrize("extension", [".npy", ".csv"])
@pytest.mark.parametrize("row_count", [40, 300])
def test_transposed_unlabeled_matrix_requires_time_axis(ks, tmp_path, extension, row_count):
    path, values = tmp_path / f"a{extension}", ks.values[0, :row_count]
    save = np.save if extension == ".npy" else np.savetxt
    save(path, values)
    np.testing.assert_array_equal(cc.open_data(path), values)
    save(path, values.T)
    with pytest.raises(cc.ChaoscastError, match=r"may be space × time.*--time-axis 1"):
        cc.open_data(path)
    np.testing.assert_array_equal(cc.open_data(path, time_axis=1), values)


@pytest.mark.parametrize("file_format", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_packed_integers_are_saved_unpacked(ks, tmp_path, file_format):
    data = (ks[0, :50] + 280).where(ks.x > 1).assign_attrs(units="K")
    packing = {"dtype": "int16", "scale_factor": 1e-3, "add_offset": 280, "_FillValue": -32768}
    data.to_netcdf(tmp_path / "a.nc", format=file_format, encoding={"u": packing})
    opened = cc.open_data(tmp_path / "a.nc")
    xr.testing.assert_allclose(opened, data, atol=1e-3)
    opened.values *= 2
    cc.save_data(opened, tmp_path / "b.nc")
    xr.testing.assert_identical(cc.open_data(tmp_path / "b.nc"), opened)


def test_time_is_identified_by_units_or_time_axis(tmp_path):
    months = ("T0", np.arange(16) + 0.5, {"units": "months since 2001-11-01", "calendar": "360"})
    xr.Dataset({"u": (("k", "T0"), VALUES.T)}, {"T0": months}).to_netcdf(tmp_path / "a.nc")
    assert list(cc.open_data(tmp_path / "a.nc").T0) == list(DATES)
    xr.Dataset({"u": (("k", "step"), VALUES.T)}).to_netcdf(tmp_path / "b.nc")
    with pytest.raises(cc.ChaoscastError, match=r"\('k', 'step'\).*--time-axis"):
        cc.open_data(tmp_path / "b.nc")
    assert cc.open_data(tmp_path / "b.nc", time_axis="step").dims == ("k", "time")


def test_zarr_store_with_pickle_codec_is_rejected(ks, tmp_path):
    ks[0, :5].to_zarr(tmp_path / "a.zarr", consolidated=False, zarr_format=2)
    xr.testing.assert_identical(cc.open_data(tmp_path / "a.zarr"), ks[0, :5])
    path = tmp_path / "a.zarr/u/.zarray"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"filters": [{"id": "pickle"}]}))
    with pytest.raises(cc.ChaoscastError, match="pickled"):
        cc.open_data(tmp_path / "a.zarr")


@pytest.mark.parametrize(
    "extension",
    [".nc", ".h5", ".mat", ".npz", ".npy", ".csv", ".xlsx", ".parquet", ".gz", ".other"],
)
@pytest.mark.parametrize("content", [b"", b"\x89PNG\r\n\x1a\n" + bytes(range(256))])
def test_empty_or_invalid_file_gives_a_one_line_error(tmp_path, extension, content):
    (tmp_path / f"bad{extension}").write_bytes(content)
    with pytest.raises(cc.ChaoscastError, match=rf"^cannot read .*bad\{extension}: .*$"):
        cc.open_data(tmp_path / f"bad{extension}")


@pytest.mark.skipif(not EXTERNAL_DATA_DIRECTORY.exists(), reason="needs the external data files")
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("kuramoto_sivishinky.mat", {"x": 1024, "time": 251}),
        ("enso_data.csv", {"datetime": 472, "column": 8}),
        ("ostia_monthly.nc", {"time": 54, "latitude": 18, "longitude": 432}),
    ],
)
def test_real_files_open_with_no_options(name, sizes):
    assert dict(cc.open_data(EXTERNAL_DATA_DIRECTORY / name).sizes) == sizes


def test_saving_a_list_raises(ks, tmp_path):
    with pytest.raises(cc.ChaoscastError, match="not a list"):
        cc.save_data(list(ks.values), tmp_path / "runs.npy")
