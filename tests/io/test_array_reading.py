"""NumPy, MATLAB and HDF5 input: complex values, axes, dates and missing-value codes."""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

import chaoscast as cc
from chaoscast.errors import ChaoscastWarning
from chaoscast.io import array_files, labeled_files

CASES = Path(__file__).parents[1] / "cases"
VALUES = np.random.default_rng(0).normal(size=(30, 5))
COMPLEX_VALUES = VALUES + 1j * VALUES[::-1]
TIMES = 0.5 * np.arange(30)
CONTAINERS = ["a.npz", "v5.mat", "v73.mat", "a.h5"]


def write_arrays(path, **arrays):
    if path.suffix == ".npy":
        np.save(path, arrays["u"])
    elif path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.stem == "v5":
        savemat(path, arrays)
    else:
        with h5py.File(path, "w", userblock_size=512) as file:
            for name, array in arrays.items():
                stored = np.atleast_2d(array).T if path.suffix == ".mat" else array
                if path.suffix == ".mat" and np.iscomplexobj(array):
                    stored = np.rec.fromarrays([stored.real, stored.imag], names="real,imag")
                file[name] = stored
    return path


@pytest.fixture(params=[False, True], ids=["in_memory", "lazy"])
def memory_threshold(request, monkeypatch):
    if request.param:
        for module in (array_files, labeled_files):
            monkeypatch.setattr(module, "MAX_IN_MEMORY_VALUES", 8)


@pytest.mark.usefixtures("memory_threshold")
@pytest.mark.parametrize("name", [*CONTAINERS, "a.npy"])
@pytest.mark.parametrize(
    ("stored", "expected"), [(COMPLEX_VALUES, COMPLEX_VALUES), (VALUES + 1e-8j, VALUES)]
)
def test_complex_array_is_real_only_if_imaginary_part_is_rounding(tmp_path, name, stored, expected):
    data = cc.open_data(write_arrays(tmp_path / name, u=stored, t=TIMES, energy=VALUES[:, 0]))
    np.testing.assert_array_equal(np.asarray(data), expected, strict=True)


@pytest.mark.parametrize("name", CONTAINERS)
def test_complex_variable_is_a_candidate_and_blocks_no_other(tmp_path, name):
    path = write_arrays(tmp_path / name, psi=COMPLEX_VALUES, u=VALUES, t=TIMES)
    with pytest.raises(cc.ChaoscastError, match=r"\['psi', 'u'\]"):
        cc.open_data(path)
    np.testing.assert_array_equal(cc.open_data(path, "u"), VALUES)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("complex_field.mat", complex), ("real_field_with_rounding_imaginary_part.mat", float)],
)
def test_complex_matlab_cases(name, dtype):
    data = cc.open_data(CASES / name)
    assert (dict(data.sizes), data.dtype, data[0, 0]) == ({"time": 40, "x": 16}, dtype, 1)


@pytest.mark.parametrize("name", CONTAINERS)
@pytest.mark.parametrize(
    ("stored", "time_axis"),
    [
        (VALUES[None], 1),
        (VALUES.T[None], 2),
        (VALUES.T[:, None], 2),
        (VALUES[..., None], -3),
        (VALUES.T[..., None], -2),
    ],
)
def test_time_axis_indexes_the_stored_shape(tmp_path, name, stored, time_axis):
    data = cc.open_data(write_arrays(tmp_path / name, u=stored), time_axis=time_axis)
    np.testing.assert_array_equal(data.transpose("time", "x"), VALUES)


@pytest.mark.parametrize("name", CONTAINERS)
def test_dims_keep_coordinate_vectors(tmp_path, name):
    data = cc.open_data(write_arrays(tmp_path / name, u=VALUES, t=TIMES), dims=("time", "x"))
    np.testing.assert_array_equal(data.time, TIMES)


def test_matlab_struct_members_are_found(tmp_path):
    savemat(tmp_path / "a.mat", {"result": {"u": VALUES.T, "t": TIMES, "title": "test"}})
    np.testing.assert_array_equal(cc.open_data(tmp_path / "a.mat", "result/u").time, TIMES)


@pytest.mark.parametrize("name", ["v5.mat", "v73.mat"])
def test_matlab_datenum_becomes_dates(tmp_path, name):
    path = write_arrays(tmp_path / name, u=VALUES, time=730486 + np.arange(30) / 24)
    expected = pd.date_range("2000-01-01", periods=30, freq="h")
    assert list(cc.open_data(path).indexes["time"]) == list(expected)


@pytest.mark.usefixtures("memory_threshold")
@pytest.mark.parametrize("name", [*CONTAINERS, "a.npy"])
@pytest.mark.parametrize(("dtype", "code"), [("f8", -999), ("f4", 1e20), ("i2", -32768)])
def test_missing_value_codes_are_nan_and_counted(tmp_path, name, dtype, code):
    stored = (10 * VALUES).astype(dtype)
    stored[[2, 9], [1, 3]] = code
    with pytest.warns(ChaoscastWarning, match="has 2 values"):
        data = cc.open_data(write_arrays(tmp_path / name, u=stored, t=TIMES))
    np.testing.assert_array_equal(data, np.where(stored == code, np.nan, stored))


@pytest.mark.parametrize("dtype", ["f2", "f8"])
@pytest.mark.parametrize("scaled_dims", [("time", "x"), ("time",), ("x",)])
@pytest.mark.parametrize("dims", [("time", "x"), ("x", "time")])
def test_hdf5_dimension_scales_label_the_axes(tmp_path, dtype, scaled_dims, dims):
    values = VALUES[:5].astype(dtype)  # square, so that lengths cannot identify the axes
    coords = {"time": TIMES[:5], "x": np.arange(5.0)}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["u"] = values if dims[0] == "time" else values.T
        file["u"].attrs["standard_name"] = "speed"
        for dim in scaled_dims:
            file[dim] = coords[dim].astype(dtype)
            file[dim].make_scale(dim)
            file["u"].dims[dims.index(dim)].attach_scale(file[dim])
    data = cc.open_data(tmp_path / "a.h5")
    assert (data.dims, data.attrs) == (dims, {"standard_name": "speed"})
    np.testing.assert_array_equal(data.transpose("time", "x"), values)
    for dim in scaled_dims:
        np.testing.assert_array_equal(data[dim], coords[dim])


def test_hdf5_scale_is_time_by_its_units(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["u"], file["epoch"], file["depth"] = VALUES.T, np.arange(30), np.arange(5)
        file["epoch"].attrs["units"] = "days since 2001-01-01"
        for axis, name in enumerate(["depth", "epoch"]):
            file[name].make_scale()
            file["u"].dims[axis].attach_scale(file[name])
    data = cc.open_data(tmp_path / "a.h5")
    assert data.dims == ("depth", "epoch")
    assert data.epoch[1] == np.datetime64("2001-01-02")
