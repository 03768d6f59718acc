"""Date arithmetic for NumPy and cftime dates in any calendar. Durations are in days."""

from datetime import date, timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray

DAYS_PER_MONTH = 365.2425 / 12
Dates = NDArray[Any]


def are_dates(values: NDArray[Any]) -> bool:
    """Whether the values are NumPy, cftime or standard-library dates."""
    first = values.flat[0] if values.size else None
    return values.dtype.kind == "M" or isinstance(first, date) or hasattr(first, "calendar")


def count_days(dates: Dates, origin: Any) -> NDArray[np.float64]:
    """Return the days from ``origin`` to each date."""
    durations = dates - origin
    durations = durations.astype("m8[us]") if durations.dtype == object else durations
    return durations / np.timedelta64(1, "D")


def count_epoch_days(dates: Dates) -> NDArray[np.float64]:
    """Return the days since the start of 1970 in the dates' calendar."""
    if dates.dtype != object:
        return count_days(dates, np.datetime64("1970-01-01"))
    midnight = dates[0].replace(hour=0, minute=0, second=0, microsecond=0)
    return count_days(dates, midnight.replace(year=1970, month=1, day=1))


def count_month_days(dates: Dates) -> NDArray[np.float64]:
    """Return the days from the start of 1970 to mid-month, with months of equal length."""
    return (_split_dates(dates)[0] - 12 * 1970 + 0.5) * DAYS_PER_MONTH


def count_months(dt: float) -> int:
    """Return the calendar months in a step of ``dt`` days, or 0 if that is not an integer."""
    months = dt / DAYS_PER_MONTH
    return round(months) if abs(months - round(months)) < 1e-9 else 0


def _split_dates(dates: Dates) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return each date's month since the year 0, the days elapsed in it, and its length."""
    import xarray as xr

    parts = xr.DataArray(dates).dt
    elapsed = parts.day - 1 + ((parts.hour * 60 + parts.minute) * 60 + parts.second) / 86400
    return (12 * parts.year + parts.month - 1).values, elapsed.values, parts.days_in_month.values


def _find_anchor(elapsed: NDArray[Any], lengths: NDArray[Any]) -> tuple[float, float]:
    """Return the fraction of the month (0, 0.5 or 1) that the dates follow, and their scatter."""
    anchors = [0.0, 0.5, 1.0]  # in order of precedence, which decides for a single date
    if elapsed[-1] >= lengths[-1] - 1:
        anchors.reverse()
    elif (elapsed == lengths / 2).all():
        anchors.insert(0, 0.5)
    anchor = min(anchors, key=lambda fraction: np.ptp(elapsed - fraction * lengths))
    return anchor, float(np.ptp(elapsed - anchor * lengths))


def infer_month_indices(dates: Dates) -> NDArray[np.int64] | None:
    """Return each date's month since the year 0, if the dates label calendar months."""
    if len(dates) < 2 or np.median(np.abs(np.diff(count_days(dates, dates[0])))) < 27:
        return None
    months, elapsed, lengths = _split_dates(dates)
    return months if _find_anchor(elapsed, lengths)[1] <= 1 else None


def compute_year_fractions(dates: Dates, dt: float | None) -> NDArray[np.float64]:
    """Return each date's phase in the year, from 0 to 1. Monthly data counts as mid-month."""
    months, elapsed, lengths = _split_dates(dates)
    return (months % 12 + (0.5 if dt and count_months(dt) else elapsed / lengths)) / 12


def extrapolate_dates(dates: Dates, steps: NDArray[np.int64], dt: float) -> Dates:
    """Return the dates that are ``steps`` steps of ``dt`` days after the last."""
    last = dates[-1]
    if not count_months(dt):
        return _add_steps(np.full(len(steps), last), steps, dt)
    # xarray's date_range has no frequency for mid-month dates.
    months, elapsed, lengths = _split_dates(dates)
    months = months[-1] + steps * count_months(dt)
    if dates.dtype == object:
        start = last.replace(day=1, hour=0, minute=0, second=0, microsecond=0)
        starts = np.array([start.replace(year=m // 12, month=m % 12 + 1) for m in months.tolist()])
    else:
        starts = (months - 12 * 1970).astype("M8[M]").astype("M8[us]")
    new_lengths = _split_dates(starts)[2]
    days = elapsed[-1] + _find_anchor(elapsed, lengths)[0] * (new_lengths - lengths[-1])
    seconds = np.rint(86400 * np.minimum(days, new_lengths - 1 + days % 1)).astype(np.int64)
    return _add_steps(starts, seconds, 1 / 86400)


def _add_steps(dates: Dates, steps: NDArray[np.int64], dt: float) -> Dates:
    if dates.dtype == object:
        return dates + steps.astype(object) * timedelta(days=dt)
    nanoseconds = round(dt * 86400e9)
    if nanoseconds < 10**9 and nanoseconds % 1000:
        return dates + steps * np.timedelta64(nanoseconds, "ns")
    # Nanoseconds would overflow in the year 2262.
    step = np.timedelta64(round(nanoseconds / 1000), "us")
    return dates.astype(f"{dates.dtype.kind}8[us]") + steps * step
