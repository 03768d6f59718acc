"""Decoding of CF metadata: dates, time coordinates and cell bounds."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from chaoscast.data.calendar import are_dates
from chaoscast.data.metadata import TIME_NAMES
from chaoscast.data.sources import list_time_varying_variables
from chaoscast.io.layouts import is_time_name

_MONTH_UNITS = re.compile(r"months? since (\d{1,4})-(\d\d?)(?:-(\d\d?))?(.*)", re.IGNORECASE)
_MODEL_CALENDARS = ("360_day", "365_day", "366_day", "noleap", "all_leap", "julian")


def list_bounds(variables: Mapping[Any, Any]) -> list[Any]:
    """Return the names of the variables that hold cell bounds."""
    references = {
        str(variable.attrs.get(key))
        for variable in variables.values()
        for key in ("bounds", "climatology")
    }
    return [
        name
        for name, variable in variables.items()
        if str(name).rpartition("/")[2] in references
        or (str(name).endswith(("_bnds", "_bounds")) and variable.shape[1:] == (2,))
    ]


def decode_dataset(encoded: Any) -> Any:
    """Unpack values, decode dates and drop cell bounds. Undecodable times remain numbers."""
    import xarray as xr

    encoded = encoded.drop_vars(list_bounds(encoded.variables))
    is_decodable = {}
    with warnings.catch_warnings(action="ignore", category=xr.SerializationWarning):
        for name, variable in list(encoded.variables.items()):
            if "since" in str(variable.attrs.get("units")):
                try:
                    encoded[name] = converted = _convert_month_units(variable)
                    xr.decode_cf(xr.Dataset({"dates": converted}))
                except ValueError, OverflowError:
                    is_decodable[name] = False
        decode_times: Any = is_decodable or True
        dataset = xr.decode_cf(encoded, decode_times=decode_times, decode_timedelta=False)
    return _promote_time_coordinate(dataset)


def _convert_month_units(variable: Any) -> Any:
    """Convert "months since ...", which CF leaves undefined in most calendars, to seconds."""
    import cftime
    import xarray as xr

    match = _MONTH_UNITS.match(str(variable.attrs["units"]).strip())
    if not match or variable.ndim != 1 or not np.abs(variable.values).max() < 1e6:
        return variable
    calendar: Any = str(variable.attrs.get("calendar")).lower()
    calendar = calendar if calendar in _MODEL_CALENDARS else "proleptic_gregorian"
    units = "seconds since 1970-01-01"
    offsets = np.floor(variable.values + 1e-3).astype(int)
    months = offsets + 12 * int(match[1]) + int(match[2]) - 1
    starts = [
        cftime.datetime(month // 12, month % 12 + 1, 1, calendar=calendar) for month in months
    ]
    month_lengths = np.array([start.daysinmonth for start in starts])
    days = np.minimum(int(match[3] or 1), month_lengths) - 1
    # A fraction such as 0.5 only marks a monthly mean, unless it has an exact length in days or
    # distinguishes the samples within a month.
    if calendar == "360_day" or len(set(offsets)) < len(offsets):
        days = days + (variable.values - offsets) * month_lengths
    time_of_day = cftime.num2date(0, f"days since 1970-01-01{match[4]}", calendar)
    seconds = cftime.date2num(starts, units) + cftime.date2num(time_of_day, units) + 86400 * days
    attrs = variable.attrs | {"units": units, "calendar": calendar}
    return xr.Variable(variable.dims, np.rint(seconds).astype(np.int64), attrs)


def _promote_time_coordinate(dataset: Any) -> Any:
    """Use a vector of times, such as WRF's XTIME, as the missing coordinate of its dimension."""
    dims = [dim for dim in dataset.dims if str(dim).lower() in TIME_NAMES]
    if not dims and not list_time_varying_variables(dataset):
        dims = list(dataset.dims)
    candidates = {
        name: times
        for name, variable in dataset.variables.items()
        if variable.ndim == 1 and variable.dims[0] in dims and variable.dims[0] not in dataset
        if (times := _read_times(str(name), variable)) is not None
    }
    # Prefer valid times to forecast reference times, and dates to numbers.
    for name in sorted(
        candidates, key=lambda name: (not are_dates(candidates[name]), "ref" in name)
    ):
        if len({dataset[other].dims for other in candidates}) == 1:
            dim, attrs = dataset[name].dims[0], {**dataset[name].attrs, "axis": "T"}
            return dataset.set_coords(name).assign_coords({dim: (dim, candidates[name], attrs)})
    return dataset


def _read_times(name: str, variable: Any) -> Any:
    """Return the values of a vector if they are increasing times, else None."""
    if variable.dtype.kind in "fiubc" and name.lower() not in TIME_NAMES:
        return None
    values = variable.values
    if values.dtype.kind in "SU" and is_time_name(name):
        try:
            values = np.strings.replace(values.astype(str), "_", "T").astype("datetime64[us]")
        except ValueError:
            return None
    is_time = are_dates(values) or values.dtype.kind in "fiu"
    return values if is_time and (values[1:] > values[:-1]).all() else None
