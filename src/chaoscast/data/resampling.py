"""Interpolation of periodic data to another grid, and of uneven times to a constant step."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from chaoscast.data.time_axis import TimeAxis, compute_offsets
from chaoscast.runtime import memory

_MAX_STEP_RATIO = 10  # adaptive solvers enlarge their step by at most this factor


def resample_periodic(values: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Fourier-interpolate the last axes to ``shape``. Modes that do not fit are dropped."""
    from scipy.signal import resample

    for axis, point_count in enumerate(shape, values.ndim - len(shape)):
        if point_count != values.shape[axis]:
            values = resample(values, point_count, axis=axis)
    return values


def build_even_axis(time_axis: TimeAxis, dt: float, row_size: int) -> TimeAxis:
    """Return times in steps of ``dt`` over the range of uneven ones, apart from their gaps."""
    offsets = compute_offsets(time_axis.times, time_axis.times[0])
    row_count = int(offsets[-1] / dt + 1e-9) + 1
    byte_count = 8 * row_size * (row_count + 5 * len(offsets))
    memory.require_memory(byte_count, f"resampling to dt={dt:g}", "pass a larger dt")
    even_axis = time_axis.select_rows(slice(1)).extrapolate_axis(np.arange(row_count), dt)
    new_offsets = compute_offsets(even_axis.times, time_axis.times[0])
    # A step far longer than dt and than both adjacent steps is a gap, and is not filled.
    steps = np.pad(np.diff(offsets), 1)
    is_gap = steps[1:-1] > _MAX_STEP_RATIO * np.maximum(np.maximum(steps[:-2], steps[2:]), dt)
    intervals = np.searchsorted(offsets[1:-1], new_offsets)
    return even_axis.select_rows(~is_gap[intervals] | np.isin(new_offsets, offsets))


def interpolate_rows(values: Any, time_axis: TimeAxis, new_axis: TimeAxis) -> NDArray[Any]:
    """Evaluate a cubic spline at new times. Rows next to a missing value are NaN."""
    from scipy.interpolate import CubicSpline, make_interp_spline

    offsets, new_offsets = (x.compute_offsets_from(time_axis) for x in (time_axis, new_axis))
    values = np.asarray(values, np.float64)
    is_missing = ~np.isfinite(values)
    result = CubicSpline(offsets, np.where(is_missing, 0, values))(new_offsets)
    if is_missing.any():
        # A new time may lie far from the missing row, so it is marked at the nearest ones too.
        result[make_interp_spline(offsets, is_missing.astype(float), 1)(new_offsets) > 0] = np.nan
        rows, *points = np.nonzero(is_missing)
        result[np.searchsorted(new_offsets[:-1], offsets[rows]), *points] = np.nan
    return result
