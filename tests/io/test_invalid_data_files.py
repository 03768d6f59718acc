"""Data files that are truncated, ambiguous or unsafe to load."""

import numpy as np
import pytest
import xarray as xr

import chaoscast as cc


def test_a_pickle_is_never_loaded(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{"a": 1}], object), allow_pickle=True)
    with pytest.raises(cc.ChaoscastError, match=r"objects\.npy"):
        cc.open_data(tmp_path / "objects.npy")


@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF3_CLASSIC", "NETCDF3_64BIT", "npy"])
def test_a_truncated_data_file_is_rejected(ks, tmp_path, file_format):
    if file_format == "npy":
        np.save(path := tmp_path / "data.npy", ks[0])
    else:
        ks[0].to_netcdf(path := tmp_path / "data.nc", format=file_format)
    np.testing.assert_array_equal(cc.open_data(path), ks[0])
    partial_path = path.with_stem("partial")
    partial_path.write_bytes(path.read_bytes()[:-100_000])
    with pytest.raises(cc.ChaoscastError, match=r"partial\.\w+: not a valid"):
        cc.open_data(partial_path)


def test_a_variable_name_is_required_only_if_several_are_candidates(ks, tmp_path):
    data = xr.Dataset({"u": ks[0, :5], "depth": ks.x})
    data.to_netcdf(tmp_path / "one.nc")
    data.assign(v=2 * data.u).to_netcdf(tmp_path / "two.nc")
    assert cc.open_data(tmp_path / "one.nc").name == "u"
    assert cc.open_data(tmp_path / "two.nc", "v").name == "v"
    with pytest.raises(cc.ChaoscastError, match=r"\['u', 'v'\].*--variable"):
        cc.open_data(tmp_path / "two.nc")
