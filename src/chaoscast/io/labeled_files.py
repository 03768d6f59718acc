"""Readers for NetCDF and Zarr, and the selection of variables from any decoded file."""

import json
import math
import re
import warnings
from pathlib import Path, PurePosixPath
from typing import Any

from chaoscast.data.lazy import MAX_IN_MEMORY_VALUES
from chaoscast.data.metadata import TIME_NAMES
from chaoscast.data.sources import find_time_dim
from chaoscast.errors import ChaoscastError
from chaoscast.io.cf_metadata import decode_dataset
from chaoscast.io.layouts import ReadOptions, resolve_axis, select_paths
from chaoscast.io.netcdf_classic import require_complete_file
from chaoscast.io.netcdf_lock import lock_netcdf
from chaoscast.io.value_decoding import decode_complex, decode_values

_DEFAULT_FLOAT_FILL = 9.969209968386869e36
# xarray.open_groups ignores decode_cf=False, so each decoder is disabled separately.
_OPEN_OPTIONS: dict[str, Any] = dict.fromkeys(
    (
        "mask_and_scale",
        "decode_times",
        "decode_timedelta",
        "decode_coords",
        "concat_characters",
        "cache",
    ),
    False,
)
_first_inodes: dict[Path, int] = {}


def read_netcdf(path: Path, options: ReadOptions) -> Any:
    """Read the selected variables of a NetCDF file, from any of its groups."""
    import xarray as xr

    require_complete_file(path)
    with lock_netcdf():
        # xarray shares one handle per path and arguments, so a replaced file would be read from
        # the old handle. `clobber` has no effect on reading; here it only changes the cache key.
        inode = path.stat().st_ino
        clobber = _first_inodes.setdefault(path, inode) == inode or inode
        groups = xr.open_groups(path, engine="netcdf4", clobber=clobber, **_OPEN_OPTIONS)
        try:
            if "chaoscast_format" in groups["/"].attrs:
                raise ChaoscastError("it is a model, not data; use chaoscast.load")
            return select_data(groups, options, is_netcdf=True)
        finally:
            for group in groups.values():
                group.close()  # xarray reopens the file for lazy reads


def read_zarr(path: Path, options: ReadOptions) -> Any:
    """Read the selected variables of a Zarr store, from any of its groups."""
    import xarray as xr

    try:
        import zarr  # noqa: F401
    except ImportError as error:
        raise ChaoscastError("Zarr needs the zarr package: pip install zarr") from error
    for directory, subdirectories, names in path.walk(follow_symlinks=True):
        for name in {".zarray", ".zmetadata", "zarr.json"}.intersection(names):
            text = json.dumps(metadata := json.loads((directory / name).read_bytes()))
            if re.search(r'"(id|name)": "(numcodecs\.)?pickle"', text, re.IGNORECASE):
                raise ChaoscastError("it contains pickled data, which could execute code")
            if "shape" in metadata and ".zgroup" not in names and directory != path:
                subdirectories.clear()  # an array's subdirectories hold only chunks
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        groups = xr.open_groups(path, engine="zarr", **_OPEN_OPTIONS)
    return select_data(groups, options)


def select_data(groups: dict[str, Any], options: ReadOptions, is_netcdf: bool = False) -> Any:
    """Decode and return the selected variables of encoded Datasets, keyed by group path.

    The result is a DataArray for one variable, else a Dataset. It is loaded if it is small.
    """
    dataset = _select_variables(_decode_groups(groups), options)
    first = next(iter(dataset.values()))
    time_dim = find_time_dim(first)
    if options.time_axis is not None:
        dim = first.dims[resolve_axis(options.time_axis, first.dims)]
        if time_dim is None:
            dataset = _mark_time_dim(dataset, dim)
        elif time_dim != dim:
            raise ChaoscastError(f"time_axis (--time-axis) is {dim}, but {time_dim} is time")
    elif options.needs_time and time_dim is None and not set(TIME_NAMES) & set(first.coords):
        raise ChaoscastError(
            f"none of the dimensions {first.dims} of {first.name} is marked as time; "
            "set time_axis (--time-axis)"
        )
    time_dim = find_time_dim(dataset[first.name])
    dataset = _simplify_coordinates(dataset, time_dim)
    if options.file_count * sum(array.size for array in dataset.values()) <= MAX_IN_MEMORY_VALUES:
        dataset = dataset.load()
    for name, array in list(dataset.items()):
        time_axis = array.dims.index(time_dim) if time_dim in array.dims else 0
        dataset[name] = decode_values(array.variable, f"variable {name!r}", time_axis, is_netcdf)
    return dataset[first.name] if len(dataset) == 1 else dataset


def _decode_groups(groups: dict[str, Any]) -> dict[str, Any]:
    """Decode each group, with the dimension coordinates that it inherits from its ancestors."""
    decoded = {}
    for path, group in groups.items():
        for ancestor in (groups[str(parent)] for parent in PurePosixPath(path).parents):
            inherited = {
                dim: ancestor.variables[dim]
                for dim, size in group.sizes.items()
                if dim not in group and dim in ancestor.indexes and ancestor.sizes[dim] == size
            }
            group = group.assign_coords(inherited)
            group.attrs = ancestor.attrs | group.attrs
        variables = {name: decode_complex(array.variable) for name, array in group.items()}
        decoded[path] = decode_dataset(group.assign(variables))
    return decoded


def _select_variables(groups: dict[str, Any], options: ReadOptions) -> Any:
    import xarray as xr

    locations = {
        f"{path}/{name}".lstrip("/"): (group, name)
        for path, group in groups.items()
        for name in group.data_vars
    }
    arrays = {path: group[name] for path, (group, name) in locations.items()}
    numeric = [path for path, array in arrays.items() if array.dtype.kind in "fiubc" and array.ndim]
    candidates = (
        [path for path in numeric if options.time_axis in arrays[path].dims]
        or [path for path in numeric if find_time_dim(arrays[path]) is not None]
        or numeric
    )
    in_root = [path for path in candidates if "/" not in path]
    selected = []
    for path in select_paths(options.variables, in_root or candidates, list(arrays)):
        group, name = locations[path]
        grid_mappings = str(arrays[path].attrs.get("grid_mapping", "")).replace(":", " ").split()
        selected.append(group.set_coords([key for key in grid_mappings if key in group])[[name]])
    try:
        return xr.merge(selected, join="exact", compat="override", combine_attrs="override")
    except xr.AlignmentError as error:
        raise ChaoscastError(f"the variables {options.variables} differ in coordinates") from error


def _mark_time_dim(dataset: Any, dim: Any) -> Any:
    """Mark ``dim`` as time. It is renamed only if it has no coordinate to hold the attribute."""
    if dim not in dataset.coords:
        return dataset.drop_vars("time", errors="ignore").rename_dims({dim: "time"})
    return dataset.assign_coords({dim: dataset[dim].assign_attrs(axis="T")})


def _simplify_coordinates(dataset: Any, time_dim: Any) -> Any:
    """Remove the time dimension from constant coordinates, such as WRF's XLAT, and mask fills."""
    for name in [name for name in dataset.coords if name not in dataset.dims]:
        variable = dataset.variables[name]
        if time_dim in variable.dims and variable.ndim > 1 and variable.size:
            stride = math.ceil(variable.size / MAX_IN_MEMORY_VALUES)
            snapshot = variable[{time_dim: 0}].compute()
            if variable[{time_dim: slice(None, None, stride)}].broadcast_equals(snapshot):
                variable = snapshot
        if variable.dtype.kind == "f" and variable.size <= MAX_IN_MEMORY_VALUES:
            is_written = variable.astype(float) != _DEFAULT_FLOAT_FILL
            variable = variable.copy(data=variable.where(is_written).values)
        dataset = dataset.assign_coords({name: variable})
    return dataset
