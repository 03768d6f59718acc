"""Conversion of stored values: missing values to NaN, and complex numbers to their dtype."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chaoscast.data.missing_codes import replace_missing_codes
from chaoscast.errors import ChaoscastWarning

_RANGE_KEYS = ("valid_range", "valid_min", "valid_max")
_SAMPLE_BLOCK_COUNT = 8
_SAMPLE_BLOCK_SIZE = 2**17
_QUANTILE_COUNT = 32
_IMAGINARY_TOLERANCE = 1e-5  # relative; covers an inverse FFT in single precision


def sample_values(array: Any) -> NDArray[Any]:
    """Read a flat sample of a large array, in contiguous blocks from its start to its end."""
    shape = np.array(array.shape)
    strides = [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
    block_shape = np.clip(_SAMPLE_BLOCK_SIZE // np.array(strides), 1, shape)
    starts = np.linspace(0, shape // block_shape - 1, _SAMPLE_BLOCK_COUNT).astype(int) * block_shape
    starts[-1] = shape - block_shape
    starts = np.unique(starts, axis=0)
    keys = [tuple(map(slice, start, start + block_shape, strict=True)) for start in starts]
    return np.concatenate([np.ravel(array[key]) for key in keys])


def is_nearly_real(values: NDArray[Any]) -> bool:
    """Whether the values are complex with an imaginary part that is only rounding error."""
    if values.dtype.kind != "c":
        return False
    real, imaginary = (np.fmax.reduce(np.abs(part), None) for part in (values.real, values.imag))
    return bool(imaginary <= _IMAGINARY_TOLERANCE * real)


def _map_values(variable: Any, function: Callable[[Any], Any], dtype: Any) -> Any:
    """Apply an elementwise, picklable function to a Variable; lazily if it is on disk."""
    from xarray.coding.common import lazy_elemwise_func

    if variable._in_memory:
        return variable.copy(data=function(variable.values))
    return variable.copy(data=lazy_elemwise_func(variable._data, function, dtype))


def decode_complex(variable: Any) -> Any:
    """Convert the compound type in which NetCDF and MATLAB store complex numbers."""
    if variable.dtype.names not in (("r", "i"), ("real", "imag")):
        return variable
    dtype = np.result_type(variable.dtype[0], np.complex64)
    return _map_values(variable, partial(_combine_parts, dtype=dtype), dtype)


def _combine_parts(parts: NDArray[Any], dtype: Any) -> NDArray[Any]:
    result = np.empty(parts.shape, dtype)
    result.real, result.imag = (parts[name] for name in parts.dtype.names or ())
    return result


def decode_values(variable: Any, name: str, time_axis: int, is_netcdf: bool) -> Any:
    """Return an unpacked Variable with NaN for missing values, and warn with their count.

    A variable that is on disk stays there; its counts and codes come from a sample.
    """
    if variable.dtype.kind not in "fiuc" or not variable.size or not variable.ndim:
        return variable
    if variable._in_memory:
        values, label = variable.values, name
    else:
        values = sample_values(variable)
        label = f"a sample of {values.size:,} values of {name}"
    if variable.dtype.kind == "c":
        return (
            _map_values(variable, np.real, values.real.dtype)
            if is_nearly_real(values)
            else variable
        )
    codes = _get_default_fill(variable) if is_netcdf else []
    limits = _get_valid_range(variable)
    if limits and np.isnan(_mask_values(values, [], limits)).all() and np.isfinite(values).any():
        message = f"the valid range {limits} excludes all of {label}, so it is ignored"
        warnings.warn(message, ChaoscastWarning, stacklevel=2)
        limits = None
    masked = _mask_values(values, codes, limits) if codes or limits else values
    if missing_count := np.count_nonzero(np.isnan(masked) & ~np.isnan(values)):
        warnings.warn(
            f"{label} has {missing_count} values that equal NetCDF's default fill value or lie "
            "outside the valid range; they are read as NaN",
            ChaoscastWarning,
            stacklevel=2,
        )
    if variable._in_memory:
        time_first = np.moveaxis(masked if missing_count else values, time_axis, 0)
        result = np.moveaxis(replace_missing_codes(time_first, name), 0, time_axis)
        variable = variable.copy(data=result)
    else:
        valid = replace_missing_codes(masked, label)
        codes += np.unique(masked[np.isnan(valid) & ~np.isnan(masked)]).tolist()
        valid = np.sort(valid[np.isfinite(valid)])
        quantiles = np.append(valid[:: max(1, valid.size // _QUANTILE_COUNT)], valid[-1:])
        function = partial(_mask_block, codes=codes, limits=limits, quantiles=quantiles, name=name)
        variable = _map_values(variable, function, function(values[:0]).dtype)
    if {"scale_factor", "add_offset"} & variable.encoding.keys():
        variable.attrs = {k: v for k, v in variable.attrs.items() if k not in _RANGE_KEYS}
    return variable


def _mask_values(
    values: NDArray[Any], codes: list[Any], limits: tuple[float, float] | None
) -> NDArray[Any]:
    is_missing = np.zeros(values.shape, bool)
    for code in codes:
        is_missing |= values == code
    if limits:  # Python floats are compared in the precision of the values
        with np.errstate(over="ignore"):
            is_missing |= (values < limits[0]) | (values > limits[1])
    if values.dtype.kind == "f" and not is_missing.any():
        return values
    return np.where(is_missing, np.nan, values)


def _mask_block(
    values: NDArray[Any],
    codes: list[Any],
    limits: tuple[float, float] | None,
    quantiles: NDArray[Any],
    name: str,
) -> NDArray[Any]:
    """Mask a block as it is read. Codes that the sample lacked are found by its ``quantiles``."""
    values = _mask_values(np.asarray(values), codes, limits)
    if not quantiles.size:
        return values
    outliers = values[(values < quantiles[0]) | (values > quantiles[-1])]
    masked = replace_missing_codes(np.append(outliers, quantiles), f"a block of {name}")
    return _mask_values(
        values, np.unique(outliers[np.isnan(masked[: outliers.size])]).tolist(), None
    )


def _get_default_fill(variable: Any) -> list[Any]:
    """Return the unpacked value of unwritten NetCDF elements, if the default applies."""
    import netCDF4
    import xarray as xr

    encoding = variable.encoding
    dtype = np.dtype(encoding.get("dtype", variable.dtype))
    if "_FillValue" in encoding or "_Unsigned" in encoding or dtype.itemsize == 1:
        return []
    fill = np.array([netCDF4.default_fillvals[dtype.str[1:]]], dtype)
    packing = {key: encoding[key] for key in ("scale_factor", "add_offset") if key in encoding}
    return xr.decode_cf(xr.Dataset({"fill": ("index", fill, packing)}))["fill"].values.tolist()


def _get_valid_range(variable: Any) -> tuple[float, float] | None:
    """Return the limits from valid_range, valid_min and valid_max, in unpacked units."""
    attrs, encoding = variable.attrs, variable.encoding
    stored = {key: np.ravel(attrs[key]) for key in _RANGE_KEYS if key in attrs}
    stored = {key: value for key, value in stored.items() if value.dtype.kind in "fiu"}
    bounds = [stored.get("valid_min", [-np.inf]), stored.get("valid_max", [np.inf])]
    limits = np.array(stored.get("valid_range", np.concatenate(bounds)), np.float64)
    if not stored or limits.size != 2:
        return None
    dtype = np.dtype(encoding.get("dtype", variable.dtype))
    if str(encoding.get("_Unsigned")).lower() == "true":
        limits[limits < 0] += 2 ** (8 * dtype.itemsize)
    if {"scale_factor", "add_offset"} & encoding.keys():
        scale = np.ravel(encoding.get("scale_factor", 1))[0]
        # CF states the range in packed units, but NCEP's floats beside integers are unpacked.
        if dtype.kind == "f" or all(value.dtype.kind != "f" for value in stored.values()):
            limits = limits * scale + encoding.get("add_offset", 0)
        margin = 0 if dtype.kind == "f" else abs(scale) / 2
        limits = np.sort(limits)
        limits += np.array([-1, 1]) * (margin + 2e-7 * np.abs(limits))  # float32 rounding
    return float(limits.min()), float(limits.max())
