"""Readers for NumPy, MATLAB and HDF5 files, whose arrays have no dimension names."""

import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from chaoscast.data.lazy import MAX_IN_MEMORY_VALUES
from chaoscast.data.metadata import TIME_NAMES
from chaoscast.data.missing_codes import replace_missing_codes
from chaoscast.io import labeled_files, layouts
from chaoscast.io.cf_metadata import list_bounds
from chaoscast.io.layouts import ReadOptions
from chaoscast.io.netcdf_lock import lock_netcdf
from chaoscast.io.value_decoding import decode_complex, is_nearly_real, sample_values
from chaoscast.runtime import memory

_MEMORY_ADVICE = "save it as NetCDF, HDF5 or .npy, which are read lazily"
_HDF5_INTERNAL_ATTRIBUTES = ("CLASS", "NAME", "DIMENSION_", "REFERENCE_LIST", "MATLAB_", "_Netcdf")
_DATENUM_RANGE = (657438, 803535)  # the years 1800 to 2199
_UNIX_EPOCH_DATENUM = 719529


def read_npy(path: Path, options: ReadOptions) -> Any:
    """Memory-map a .npy file. It is copied only if it contains missing-value codes."""
    values: Any = np.lib.format.open_memmap(path, "r")
    if not values.ndim or not values.size or values.dtype.kind not in "fiubc":
        return values
    time_axis = 0
    if options.dims is not None:
        dims = list(options.dims)[: values.ndim]
        time_axis = next((i for i, dim in enumerate(dims) if str(dim).lower() in TIME_NAMES), 0)
    elif options.time_axis is not None:
        values = np.moveaxis(
            values, layouts.resolve_axis(options.time_axis, [None] * values.ndim), 0
        )
    elif values.ndim == 2 and values.dtype.kind != "b":
        layouts.require_time_first(values)
    if values.size <= MAX_IN_MEMORY_VALUES:
        values = values.real if is_nearly_real(values) else values
        time_first = replace_missing_codes(np.moveaxis(values, time_axis, 0), path.name)
        return np.moveaxis(time_first, 0, time_axis)
    sample = sample_values(values.T if values.flags.f_contiguous else values)
    masked = replace_missing_codes(sample, f"a sample of {sample.size:,} values of {path.name}")
    if masked is sample:
        return values.real if is_nearly_real(sample) else values
    memory.require_memory(16 * values.size, "masking it", "replace its missing-value codes by NaN")
    return np.where(np.isin(values, np.unique(sample[np.isnan(masked)])), np.nan, values)


def read_npz(path: Path, options: ReadOptions) -> Any:
    """Read the selected arrays of a .npz file, without unpickling anything."""
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        entries = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
        memory.require_memory(2 * sum(entry.file_size for entry in entries), "it", _MEMORY_ADVICE)
        for entry in entries:
            with archive.open(entry) as file:
                try:
                    arrays[entry.filename[:-4]] = _build_variable(np.lib.format.read_array(file))
                except ValueError as error:
                    if "allow_pickle" not in str(error):  # object arrays are skipped
                        raise
    return _select_data(arrays, options)


def read_matlab(path: Path, options: ReadOptions) -> Any:
    """Read the selected arrays of a MATLAB v4, v5 or v7.3 file."""
    import h5py
    from scipy.io import loadmat, whosmat

    if h5py.is_hdf5(path):
        arrays = _open_hdf5_variables(path, is_matlab=True)
    else:
        value_count = sum(math.prod(shape) for _, shape, _ in whosmat(path))
        memory.require_memory(16 * value_count, "it", _MEMORY_ADVICE)
        arrays = dict(_flatten_struct(loadmat(path, struct_as_record=False)))
    return _select_data(arrays, options, is_matlab=True)


def _flatten_struct(struct: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in struct.items():
        while isinstance(value, np.ndarray) and value.dtype == object and value.size == 1:
            value = value.item()  # a scalar struct or cell
        if hasattr(value, "_fieldnames"):
            yield from _flatten_struct(vars(value), f"{prefix}{name}/")
        elif isinstance(value, np.ndarray) and value.dtype.kind in "fiubc" and name[:2] != "__":
            yield prefix + name, _build_variable(value)


def read_hdf5(path: Path, options: ReadOptions) -> Any:
    """Read the selected datasets of an HDF5 file, as NetCDF if a NetCDF library wrote it."""
    import h5py

    with lock_netcdf(), h5py.File(path) as file:
        items: list[Any] = []
        file.visititems(lambda _, item: items.append(item))
        is_netcdf = "_NCProperties" in file.attrs or any(
            "_Netcdf4Dimid" in item.attrs for item in items
        )
        # netCDF4 segfaults on float16.
        has_float16 = any(getattr(item, "dtype", None) in ("<f2", ">f2") for item in items)
    if is_netcdf and not has_float16:
        return labeled_files.read_netcdf(path, options)
    return _select_data(_open_hdf5_variables(path, is_matlab=False), options)


def _open_hdf5_variables(path: Path, is_matlab: bool) -> dict[str, Any]:
    """Return a lazy Variable for each dataset, with its dimension scales as dimension names."""
    import h5py
    from xarray import Variable
    from xarray.core.indexing import LazilyIndexedArray

    from chaoscast.io.hdf5_array import Hdf5Array

    def add_dataset(name: str, item: Any) -> None:
        if not isinstance(item, h5py.Dataset) or not item.size or name.startswith("#"):
            return
        is_placeholder = "but not a netCDF variable" in str(item.attrs.get("NAME"))
        if is_placeholder or item.attrs.get("MATLAB_class") == b"char" or item.dtype.hasobject:
            return
        shape = item.shape[::-1] if is_matlab else item.shape
        array = Hdf5Array(path.absolute(), name, shape, item.dtype.newbyteorder("="), is_matlab)
        dims = [f"axis {axis}" for axis in range(item.ndim)]
        for axis, scales in enumerate(item.dims if item.ndim else ()):
            if len(scales) and scales[0].shape == (shape[axis],) and scales[0].name[1:] not in dims:
                dims[axis] = scales[0].name[1:]
        variables[name] = decode_complex(
            Variable(dims, LazilyIndexedArray(array), _read_attributes(item))
        )

    with lock_netcdf(), h5py.File(path) as file:
        steps = {name: np.asarray(file.attrs[name]) for name in ("dt", "dx") if name in file.attrs}
        variables = {name: _build_variable(step) for name, step in steps.items()}
        file.visititems(add_dataset)
    return variables


def _read_attributes(dataset: Any) -> dict[str, Any]:
    attrs = {}
    for key in dataset.attrs:
        if not key.startswith(_HDF5_INTERNAL_ATTRIBUTES):
            try:
                value = dataset.attrs[key]
            except OSError, TypeError:  # a type that h5py does not support
                continue
            if isinstance(value, bytes):
                attrs[key] = value.decode(errors="replace")
            elif np.asarray(value).dtype.kind in "fiubU":
                attrs[key] = value
    return attrs


def _build_variable(values: Any) -> Any:
    import xarray as xr

    return xr.Variable([f"axis {axis}" for axis in range(values.ndim)], values)


def _select_data(variables: dict[str, Any], options: ReadOptions, is_matlab: bool = False) -> Any:
    bounds = list_bounds(variables)
    variables = {
        name: _decode_datenum(variable, name, options)
        if is_matlab or "datenum" in name
        else variable
        for name, variable in variables.items()
        if variable.dtype.kind in "fiubcM" and name not in bounds
    }
    dataset = layouts.build_dataset(variables, options)
    return labeled_files.select_data(
        {"/": dataset}, ReadOptions(list(dataset), None, None, file_count=options.file_count)
    )


def _decode_datenum(variable: Any, name: str, options: ReadOptions) -> Any:
    """Convert a time vector to dates if all of its values are MATLAB serial date numbers."""
    is_time = layouts.is_time_name(name) or name == options.time_axis
    is_vector = variable.size in variable.shape and variable.dtype.kind in "fiu"
    if not (is_time and is_vector) or "units" in variable.attrs or name in options.variables:
        return variable
    days = variable.values.astype(np.float64)
    if not ((days >= _DATENUM_RANGE[0]) & (days < _DATENUM_RANGE[1])).all():
        return variable
    # A datenum resolves about 10 microseconds.
    milliseconds = np.rint((days - _UNIX_EPOCH_DATENUM) * 86_400_000).astype(np.int64)
    return variable.copy(data=milliseconds.astype("datetime64[ms]").astype("datetime64[us]"))
