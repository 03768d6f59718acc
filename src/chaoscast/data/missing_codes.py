"""Detection of sentinel values that stand for missing data, such as -999 and 1e20."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chaoscast.errors import ChaoscastWarning

_MAGNITUDES = (
    *(99.9, 99.99, 99.999, 999, 999.9, 999.99, 999.999, 9999, 9999.9, 9999.99, 99999, 99999.9),
    *(999999, 9999999, 32767, 2**31, 9.99e8, 1e20, 1e30, 9.99e33, 1e34, 1e35, 1e36, 1e37, 1e38),
    *(9.969209968386869e36, 3.4028235e38),  # NetCDF's default fill; the largest float32
)
_NEGATIVE_CODES = (-9.99, -9.999, -99, -8888, -32768, *(-magnitude for magnitude in _MAGNITUDES))
# Compared in float32, so that a code still matches after a conversion between precisions.
_CODES = np.array([*_NEGATIVE_CODES, *_MAGNITUDES, 65535], np.float32)
_MIN_INTEGER_CODE = 10**5
_MIN_RANGE_SAMPLES = 4
_MIN_SIGN_SAMPLES = 20


def replace_missing_codes(values: NDArray[Any], name: str = "data") -> NDArray[Any]:
    """Replace missing-value codes by NaN, and issue one warning with their count.

    A value is replaced only if it is a conventional code and lies far outside the range of the
    other values in its column, so data that ranges through -99 is unchanged.

    Parameters
    ----------
    values : ndarray, shape (time, ...)
        Never modified. May contain NaN.
    name : str
        The argument or file that the warning refers to.

    Returns
    -------
    ndarray
        ``values`` itself if it has no codes, at the cost of one minimum and one maximum per
        column. Otherwise a floating-point copy.
    """
    if values.dtype.kind not in "fiu" or not values.ndim or not values.size:
        return values
    # Reducing a few contiguous columns along axis 0 is slow, so try the global extrema first.
    if values.size < 32 * len(values) and values.min() > -9.9 and values.max() < 99:
        return values
    extrema = np.stack([np.fmin.reduce(values), np.fmax.reduce(values)]).reshape(2, -1)
    is_suspect = _match_codes(extrema).any(axis=0)
    if not is_suspect.any():
        return values
    columns = values.reshape(len(values), -1)[:, is_suspect].astype(np.float64)
    is_missing = _find_outlying_codes(columns, extrema[:, ~is_suspect])
    if not is_missing.any():
        return values
    codes = ", ".join(f"{code:g}" for code in np.unique(columns[is_missing]))
    warnings.warn(
        f"{name} has {is_missing.sum()} values equal to a missing-value code ({codes}); "
        "they are read as NaN",
        ChaoscastWarning,
        stacklevel=2,
    )
    result = values.astype(values.dtype if values.dtype.kind == "f" else np.float64, order="C")
    result.reshape(len(values), -1)[:, is_suspect] = np.where(is_missing, np.nan, columns)
    return result


def _match_codes(values: NDArray[Any]) -> NDArray[np.bool_]:
    # Large codes are integers, but float32 would round their fractional neighbors to them.
    is_exact = (np.abs(values) < _MIN_INTEGER_CODE) | (values == np.round(values))
    with np.errstate(over="ignore"):
        return np.isin(values.astype(np.float32), _CODES) & is_exact


def _find_outlying_codes(columns: NDArray[Any], other_extrema: NDArray[Any]) -> NDArray[np.bool_]:
    """Mask of the codes that are further from their column's range than that range is wide."""
    is_code = _match_codes(columns)
    valid = np.where(is_code | np.isinf(columns), np.nan, columns)
    valid_count: Any = np.isfinite(valid).sum(axis=0)
    lower, upper = np.fmin.reduce(valid), np.fmax.reduce(valid)
    # A column with too few values for a range, such as a land point, uses that of the array.
    bounds = np.concatenate([lower, upper, other_extrema.ravel()])
    lower = np.where(valid_count < _MIN_RANGE_SAMPLES, np.fmin.reduce(bounds), lower)
    upper = np.where(valid_count < _MIN_RANGE_SAMPLES, np.fmax.reduce(bounds), upper)
    distance = np.maximum(lower - columns, columns - upper)
    # A negative code in a non-negative quantity needs less distance: -99 among counts up to 300.
    has_wrong_sign = (columns < 0) & (lower >= 0) & (valid_count >= _MIN_SIGN_SAMPLES)
    threshold = np.where(has_wrong_sign, 0.1, 1.0) * (upper - lower)
    # The second bound keeps a pressure of 999.9 among values from 1005 to 1010.
    return is_code & (distance > np.maximum(threshold, np.abs(columns) / 4))
