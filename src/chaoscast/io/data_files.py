"""Opening data files of any format, and joining those whose times are consecutive."""

import glob
import os
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from chaoscast.data.sources import Dims, find_time_dim, is_xarray
from chaoscast.errors import ChaoscastError
from chaoscast.io import array_files, labeled_files
from chaoscast.io.atomic import PathLike, require_readable
from chaoscast.io.data_writing import NETCDF_EXTENSIONS
from chaoscast.io.layouts import ReadOptions, is_contiguous

_READERS = {
    **dict.fromkeys(NETCDF_EXTENSIONS, ("NetCDF file", labeled_files.read_netcdf)),
    ".zarr": ("Zarr store", labeled_files.read_zarr),
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), ("HDF5 file", array_files.read_hdf5)),
    ".npy": ("numeric .npy file", array_files.read_npy),
    ".npz": ("numeric .npz file", array_files.read_npz),
    ".mat": ("MATLAB file", array_files.read_matlab),
}
_SIGNATURES = dict.fromkeys((b"CDF\x01", b"CDF\x02", b"CDF\x05"), ".nc") | {b"\x89HDF": ".h5"}


def open_data(
    path: PathLike | Iterable[PathLike],
    variable: str | Sequence[str] | None = None,
    *,
    time_axis: int | str | None = None,
    dims: Dims = None,
) -> Any:
    """Open NetCDF, Zarr, HDF5, NumPy, MATLAB, Excel or Parquet files, or text tables.

    The extension selects the format. A file with an unknown extension is read as a text table,
    unless it has the signature of NetCDF or HDF5. Large arrays stay on disk until they are used.

    Parameters
    ----------
    path : path-like or iterable of path-like
        One or more files or glob patterns. Files whose times continue each other are joined.
    variable : str or sequence of str, optional
        The variables or table columns to read; ``"group/name"`` for one in a NetCDF or HDF5
        group. For a workbook with several tables, include the name of the sheet.
    time_axis : int or str, optional
        The time axis, by name or by index from 0, or the name of a table's time column.
    dims : sequence of str, optional
        The names of all axes of an unlabeled array, such as ``("trajectory", "time", "x")``.

    Returns
    -------
    xarray.DataArray, xarray.Dataset, numpy.ndarray or list of these
        A DataArray, which for a table has shape (time, column) or (time,); a Dataset if several
        array variables are named; an ndarray for .npy. A list, with one item per trajectory, if
        the files do not join into one. Missing values are NaN.

    Raises
    ------
    ChaoscastError
        If a file is unreadable or ambiguous. The message lists the candidates and names the
        parameter that selects one.

    Examples
    --------
    >>> sst = cc.open_data("sst_*.nc", "sst")  # doctest: +SKIP
    >>> indices = cc.open_data("indices.xlsx", ["nino3", "nino4"])  # doctest: +SKIP
    """
    names = [variable] if isinstance(variable, str) else list(dict.fromkeys(variable or ()))
    patterns = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not patterns:
        raise ChaoscastError(f"path is {path!r}; expected at least one file")
    paths = [match for pattern in patterns for match in expand_glob(os.fspath(pattern))]
    options = ReadOptions(names, time_axis, dims, file_count=len(paths))
    items = join_consecutive([_read_file(match, options) for match in paths])
    return items[0] if len(items) == 1 else items


def open_forcing(path: PathLike) -> Any:
    """Open one file like ``open_data``, but accept a variable with no time dimension."""
    return _read_file(path, ReadOptions([], None, None, False))


def expand_glob(pattern: str) -> list[str]:
    """The sorted matches. An existing path is literal, even if it contains brackets."""
    matches = [] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
    return sorted(matches) or [pattern]


def _read_file(path: PathLike, options: ReadOptions) -> Any:
    extension = Path(path).suffix.lower()
    source = require_readable(path, extension == ".zarr")
    format_name = "data file"
    try:
        format_name, read = _select_reader(source, extension)
        return read(source, options)
    except ChaoscastError as error:
        raise ChaoscastError(f"cannot read {path}: {error}") from error
    except Warning:  # raised under the filter "error", and not a parse failure
        raise
    except Exception as error:  # the parsers raise many types, including tokenize's
        cause = str(getattr(error, "strerror", None) or error).partition("\n")[0]
        raise ChaoscastError(f"cannot read {path}: not a valid {format_name} ({cause})") from error


def _select_reader(source: Path, extension: str) -> tuple[str, Callable[[Path, ReadOptions], Any]]:
    if extension not in _READERS:
        with source.open("rb") as file:
            extension = _SIGNATURES.get(file.read(4), extension)
    if extension in _READERS:
        return _READERS[extension]
    from chaoscast.io.table_files import read_table  # imports pandas

    return "table", read_table


def join_consecutive(items: list[Any]) -> list[Any]:
    """Concatenate the opened files whose times continue each other.

    Parameters
    ----------
    items : list of xarray.DataArray, xarray.Dataset or numpy.ndarray
        Two items are joined if they have the same variables, units and grid, and the second
        starts one time step after the first ends. Items are sorted by time unless they overlap.

    Returns
    -------
    list
        One item per trajectory; ``items`` itself if none are joined. Large data stays on disk.
    """
    if len(items) < 2 or not all(map(is_xarray, items)):
        return items
    from chaoscast.io.concatenation import concatenate_lazily

    parts = [_expand_scalar_time(item) for item in items]
    dim = find_time_dim(parts[0])
    if not all(dim in part.indexes and part.sizes[dim] for part in parts):
        return items
    try:
        ordered = sorted(parts, key=lambda part: part[dim].values[0])
        if all(left[dim].values[-1] < right[dim].values[0] for left, right in pairwise(ordered)):
            parts = ordered
    except TypeError:  # numbers and dates, or dates in different calendars
        return items
    groups = [parts[:1]]
    for part in parts[1:]:
        if _continues_times(groups[-1], part, dim) and _has_same_layout(groups[-1][0], part, dim):
            groups[-1].append(part)
        else:
            groups.append([part])
    if len(groups) == len(items):
        return items
    return [concatenate_lazily(group, dim) if len(group) > 1 else group[0] for group in groups]


def _expand_scalar_time(item: Any) -> Any:
    """Give a single snapshot a time dimension of length 1."""
    return item.expand_dims("time") if "time" in item.coords and not item["time"].ndim else item


def _continues_times(group: list[Any], item: Any, dim: Any) -> bool:
    """Whether the time steps at the boundary are uniform."""
    previous_times = np.concatenate([part[dim].values[-2:] for part in group[-2:]])[-2:]
    return is_contiguous(np.concatenate([previous_times, item[dim].values[:2]]))


def _has_same_layout(first: Any, second: Any, dim: Any) -> bool:
    """Whether variables, units and all coordinates other than time are equal."""

    def get_units(item: Any) -> dict[Any, Any]:
        arrays = getattr(item, "data_vars", None) or {item.name: item}
        return {name: array.attrs.get("units") for name, array in arrays.items()}

    no_rows = {dim: slice(0)}
    return get_units(first) == get_units(second) and first[no_rows].equals(second[no_rows])
