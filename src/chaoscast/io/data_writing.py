"""Writers for NetCDF, .npy, CSV and TSV: for a complete array, or for a forecast in chunks."""

from __future__ import annotations  # inspect.signature must not look up the typing-only names

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from chaoscast.data import tables
from chaoscast.data.attributes import filter_attributes
from chaoscast.data.metadata import ArrayMetadata
from chaoscast.data.sources import is_xarray, read_source
from chaoscast.data.time_axis import format_label
from chaoscast.errors import ChaoscastError
from chaoscast.geometry.grid import AxisLabels
from chaoscast.io.atomic import PathLike, replace_atomically
from chaoscast.io.netcdf_lock import lock_netcdf

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

NETCDF_EXTENSIONS = (".nc", ".nc4", ".nc3", ".netcdf", ".cdf")
FORMULA_PREFIXES = tuple("=+-@\t\r")
_SIGNED_NUMBER = re.compile(r"[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")

OutputFormat = Literal["nc", "npy", "csv", "tsv"]
_FORMATS: dict[str, OutputFormat] = {".npy": "npy", ".csv": "csv", ".tsv": "tsv"}
_FORMATS |= dict.fromkeys(NETCDF_EXTENSIONS, "nc")
_SEPARATORS = {"csv": ",", "tsv": "\t"}
# Writes rows of shape (trajectory, time, point), starting at a time index.
_ChunkWriter = Callable[[NDArray[Any], int], None]


def get_output_format(path: PathLike) -> OutputFormat:
    """Return the format for the extension of ``path``, or raise if it cannot be written."""
    if (extension := Path(path).suffix.lower()) not in _FORMATS:
        raise ChaoscastError(f"{path}: an output path must end in .nc, .npy, .csv or .tsv")
    return _FORMATS[extension]


def save_data(
    data: NDArray[Any] | xr.DataArray | xr.Dataset | pd.DataFrame | pd.Series, path: PathLike
) -> None:
    """Write data to a NetCDF, .npy, CSV or TSV file, atomically.

    Values are written unpacked, with NaN for masked elements. Attributes that may no longer
    hold, such as ``valid_range`` or a reference to an absent variable, are omitted.

    Parameters
    ----------
    data : ndarray, DataArray, Dataset, DataFrame or Series
        NetCDF needs a labeled object. CSV and TSV hold one real trajectory of shape (time,) or
        (time, column).
    path : str or path-like
        The extension selects the format: ``.nc``, ``.npy``, ``.csv`` or ``.tsv``.

    Raises
    ------
    ChaoscastError
        If the format cannot hold ``data`` or writing fails. An existing file is then unchanged.

    Examples
    --------
    >>> cc.save_data(model.forecast(history, 100), "forecast.nc")  # doctest: +SKIP
    """
    output_format = get_output_format(path)
    if output_format in _SEPARATORS:
        _save_table(data, path, _SEPARATORS[output_format])
        return
    array: Any = data
    if tables.is_pandas(data):
        array = tables.convert_pandas_to_xarray(data, "data")[0]
    if not hasattr(array, "nbytes"):
        raise ChaoscastError(
            f"{path}: data must be an array or a table, not a {type(data).__name__}; stack a list "
            "of trajectories, or save each to a separate file"
        )
    if output_format == "nc" and not is_xarray(array):
        raise ChaoscastError(f"{path}: NetCDF needs dimension names; save a NumPy array as .npy")
    with replace_atomically(path, array.nbytes) as temporary_path:
        if output_format == "nc":
            _save_netcdf(_prepare_dataset(array), temporary_path)
            return
        if hasattr(array, "data_vars"):
            array = array.to_dataarray() if len(array) > 1 else next(iter(array.values()))
        if np.ma.is_masked(array):
            array = np.where(array.mask, np.nan, array.data)
        with temporary_path.open("wb") as file:
            np.save(file, np.asarray(array), allow_pickle=False)


@contextmanager
def open_row_writer(
    path: PathLike, metadata: ArrayMetadata, steps: int, done: int, dt: float | None
) -> Iterator[Callable[[NDArray[Any]], None]]:
    """Yield a function that appends forecast rows of shape (trajectory, time, point).

    The file holds ``steps`` rows, which start ``done`` steps after the array in ``metadata``.
    """
    output_format, sizes = get_output_format(path), metadata.sizes | {metadata.time_dim: steps}
    byte_count = math.prod(sizes.values()) * metadata.dtype.itemsize
    with replace_atomically(path, byte_count) as temporary_path:
        coords = metadata.build_coordinates(done, steps, dt)
        if output_format == "npy":
            writer = _open_npy_writer(temporary_path, metadata, steps)
        elif output_format == "nc":
            writer = _open_netcdf_writer(temporary_path, metadata, sizes, coords)
        else:
            times = coords[metadata.time_dim][1] if metadata.time_dim in coords else None
            writer = _open_table_writer(temporary_path, metadata, times, _SEPARATORS[output_format])
        with writer as write_chunk:
            row_count = 0

            def append_rows(rows: NDArray[Any]) -> None:
                nonlocal row_count
                write_chunk(rows, row_count)
                row_count += rows.shape[1]

            yield append_rows


def _prepare_dataset(data: Any) -> Any:
    """Return a Dataset that NetCDF can store, without packing, which new values could overflow."""
    dataset = data if hasattr(data, "data_vars") else data.to_dataset(name=data.name or "u")
    dataset = dataset.rename({name: str(name).replace("/", "_") for name in dataset.variables})
    dataset = dataset.drop_encoding()
    for name, variable in list(dataset.variables.items()):
        if getattr(variable.dtype, "tz", None):
            times = _remove_daily_timezone(dataset[name].to_index())
            times = times.tz_convert(None) if times.tz else times  # CF times are in UTC
            dataset[name] = (variable.dims, times.to_numpy(), variable.attrs)
        elif variable.dtype == np.float16:
            dataset[name] = variable.astype(np.float32)
        elif "_FillValue" in variable.attrs and name not in dataset.dims:  # opened undecoded
            dataset[name] = variable.where(variable != variable.attrs["_FillValue"])
    for item in (dataset, *dataset.variables.values()):
        item.attrs = {
            str(key): value if _is_numeric(value) else str(value)
            for key, value in filter_attributes(item.attrs, dataset.variables).items()
            if not str(key).startswith("_")
        }
    return dataset


def _is_numeric(value: Any) -> bool:
    """Whether NetCDF can store an attribute as numbers. Any other is written as text."""
    values = np.array(value, object)
    return values.ndim < 2 and all(
        isinstance(item, Real) and not isinstance(item, bool) for item in values.flat
    )


def _remove_daily_timezone(times: Any) -> Any:
    """Return daily or coarser times in local time, where daylight saving leaves the step even."""
    if getattr(times, "tz", None) is None:
        return times
    if len(times) > 1:
        is_daily = (times[1:] - times[:-1]).min() >= np.timedelta64(23, "h")
    else:
        is_daily = times.is_normalized
    return times.tz_localize(None) if is_daily else times


def _save_netcdf(dataset: Any, path: Path) -> None:
    is_chunked = any(variable.chunks for variable in dataset.variables.values())
    # xarray's own locking omits metadata calls while a Dask client is active.
    with lock_netcdf():
        delayed = dataset.to_netcdf(
            path, engine="netcdf4", auto_complex=True, compute=not is_chunked
        )
    if is_chunked:
        delayed.compute()  # Dask's threads need the lock


@contextmanager
def _open_netcdf_writer(
    path: Path, metadata: ArrayMetadata, sizes: dict[Any, int], coords: dict[Any, Any]
) -> Iterator[_ChunkWriter]:
    """Write the coordinates with xarray, then each chunk with netCDF4, locking only meanwhile."""
    import netCDF4

    def write_chunk(rows: NDArray[Any], start: int) -> None:
        key = {metadata.time_dim: slice(start, start + rows.shape[1])}
        chunk = _prepare_dataset(metadata.to_xarray(rows, {}))
        with lock_netcdf():
            for name, array in chunk.items():
                file[name][tuple(key.get(dim, slice(None)) for dim in array.dims)] = array.values

    point_count = metadata.variable_count * math.prod(metadata.shape)
    no_rows = np.empty((metadata.trajectory_count, 0, point_count), metadata.real_dtype)
    time_coords = {
        key: coords.pop(key) for key in {metadata.time_dim, metadata.time_name} & {*coords}
    }
    template = _prepare_dataset(metadata.to_xarray(no_rows, coords))
    header = _prepare_dataset(template.drop_vars(list(template)).assign_coords(time_coords))
    _save_netcdf(header.reset_coords(), path)
    auxiliary = " ".join(str(name) for name in header.coords if name not in header.dims)
    with lock_netcdf():
        file = netCDF4.Dataset(path, "a", auto_complex=True)
    try:
        with lock_netcdf():
            for dim in [dim for dim in template.dims if dim not in file.dimensions]:
                file.createDimension(dim, sizes[dim])
            for name, array in template.items():
                variable = file.createVariable(name, array.dtype, array.dims, fill_value=False)
                variable.set_auto_maskandscale(False)
                variable.setncatts(array.attrs | ({"coordinates": auxiliary} if auxiliary else {}))
        yield write_chunk
    finally:
        with lock_netcdf():
            file.close()


@contextmanager
def _open_npy_writer(path: Path, metadata: ArrayMetadata, steps: int) -> Iterator[_ChunkWriter]:
    """Write with seeks, because a memory map would keep a long forecast resident."""
    time_axis, data_offset = metadata.dims.index(metadata.time_dim), 0

    def write_chunk(rows: NDArray[Any], start: int) -> None:
        nonlocal data_offset
        values = metadata.restore_axis_order(rows)
        outer_shape, row_shape = values.shape[:time_axis], values.shape[time_axis + 1 :]
        if not start:
            shape = (*outer_shape, steps, *row_shape)
            shape = shape[1:] if metadata.variable_attrs and shape[0] == 1 else shape
            header = {"descr": values.dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            data_offset = file.tell()
        for index, block in enumerate(values.reshape(math.prod(outer_shape), -1)):
            file.seek(data_offset + (index * steps + start) * math.prod(row_shape) * block.itemsize)
            file.write(block.tobytes())

    with path.open("wb") as file:
        yield write_chunk


def _save_table(data: Any, path: PathLike, separator: str) -> None:
    trajectories, metadata = read_source(data, None, AxisLabels(), "data")
    rows = np.asarray(trajectories[0])
    times = metadata.time_axis.build_index() if metadata.time_axis else None
    with (
        replace_atomically(path, rows.nbytes) as temporary_path,
        _open_table_writer(temporary_path, metadata, times, separator) as write_chunk,
    ):
        write_chunk(rows.reshape(1, len(rows), -1), 0)


def _escape_label(label: Any) -> str:
    """Prefix an apostrophe to a label that a spreadsheet would evaluate as a formula."""
    text = format_label(label)
    is_formula = text.startswith(FORMULA_PREFIXES) and not _SIGNED_NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text


@contextmanager
def _open_table_writer(
    path: Path, metadata: ArrayMetadata, times: Any, separator: str
) -> Iterator[_ChunkWriter]:
    import pandas as pd

    def write_chunk(rows: NDArray[Any], start: int) -> None:
        values = np.moveaxis(
            metadata.restore_axis_order(rows), metadata.dims.index(metadata.time_dim), 0
        )
        index = None if times is None else times[start : start + len(values)]
        table = pd.DataFrame(values.reshape(len(values), -1), index, columns)
        options = {"index": times is not None, "index_label": _escape_label(metadata.time_dim)}
        table.to_csv(file, sep=separator, header=not start, na_rep="NaN", **options)

    if metadata.trajectory_count > 1 or metadata.variable_count > 1 or len(metadata.shape) > 1:
        raise ChaoscastError(
            "a table holds one real trajectory along one axis, but the data has sizes "
            f"{metadata.sizes} and dtype {metadata.dtype}; write .nc or .npy"
        )
    dim = next(iter(metadata.space_dims), None)
    labels = [metadata.name or "value"] if dim is None else metadata.get_coordinate(dim)
    columns = list(map(_escape_label, range(metadata.sizes[dim]) if labels is None else labels))
    if times is not None and times.dtype.kind in "MO":
        # Formatted together, so that every chunk has the same precision.
        times = _remove_daily_timezone(pd.Index(times)).astype(str)
    with path.open("w", encoding="utf-8", newline="") as file:
        yield write_chunk
