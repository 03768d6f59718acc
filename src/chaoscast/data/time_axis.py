"""Time coordinates: inference of their step and gaps, and extrapolation."""

from dataclasses import dataclass, replace
from datetime import date, tzinfo
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from chaoscast.data import calendar
from chaoscast.errors import ChaoscastError

STEP_TOLERANCE = 0.05  # as a fraction of a step: coordinates are often printed with few digits
_MAX_CLOCK_CHANGE = 1.001 / 24  # days


class TimeAxisError(ChaoscastError):
    """A time that is missing or out of order. ``row`` counts from 0."""

    def __init__(self, rule: str, times: NDArray[Any], row: int) -> None:
        previous = f" after {format_label(times[row - 1])}" if row else ""
        self.row = row
        self.template = f"{rule}, but {{}} is at {format_label(times[row])}{previous}"
        super().__init__(self.template.format(f"row {row}"))


class UnevenTimesError(TimeAxisError):
    """Times that increase in uneven steps, and can therefore be resampled."""


def format_label(label: Any) -> str:
    """Format a time or another coordinate value without trailing zeros."""
    if isinstance(label, np.datetime64):
        return str(np.datetime_as_string(label, "auto"))
    if isinstance(label, np.floating):
        return f"{label:.10g}"
    return str(label).removesuffix(" 00:00:00")


def is_same_step(first: float, second: float) -> bool:
    """Whether two steps agree to the precision of single-precision coordinates."""
    return abs(first - second) <= 1e-3 * max(abs(first), abs(second))


def compute_offsets(coordinate: NDArray[Any], origin: Any) -> NDArray[np.float64]:
    """Return ``coordinate - origin``; in days for dates and durations."""
    if coordinate.dtype.kind in "mMO":
        return calendar.count_days(coordinate, origin)
    return coordinate.astype(np.float64) - float(origin)


def _estimate_rounding(coordinate: NDArray[Any]) -> float:
    return 2 * float(np.spacing(np.abs(coordinate).max())) if coordinate.dtype.kind == "f" else 0


def infer_spacing(coordinate: NDArray[Any]) -> float | None:
    """Return the spacing of a space coordinate, or None unless it is numeric and uniform."""
    if coordinate.dtype.kind not in "fiu" or len(coordinate) < 2:
        return None
    steps = np.diff(compute_offsets(coordinate, coordinate[0]))
    step = float(steps.mean())
    tolerance = STEP_TOLERANCE * abs(step) + _estimate_rounding(coordinate)
    return abs(step) if step and (np.abs(steps - step) <= tolerance).all() else None


@dataclass(frozen=True, eq=False)
class TimeAxis:
    """A time coordinate of numbers, durations or dates."""

    times: NDArray[Any]  # in UTC if there is a zone
    zone: tzinfo | None = None
    weekdays_only: bool | None = None  # None: infer it from the dates

    def __post_init__(self) -> None:
        if self.times.dtype.kind not in "fium" and not self.has_dates:
            raise ChaoscastError(
                f"the time coordinate must hold numbers or dates, not {self.times[0]!r}"
            )

    @classmethod
    def from_coordinate(cls, coordinate: Any) -> Self:
        """Read a one-dimensional xarray coordinate."""
        import pandas as pd

        zone = getattr(coordinate.dtype, "tz", None)
        times = coordinate.to_index() if zone else coordinate.values
        if zone is None and not (times.dtype == object and isinstance(times[0], date)):
            return cls(times)
        dates = pd.to_datetime(times, utc=True)
        return cls(dates.tz_convert(None).to_numpy(), zone or getattr(times[-1], "tzinfo", None))

    @property
    def has_dates(self) -> bool:
        return calendar.are_dates(self.times)

    @property
    def is_in_days(self) -> bool:
        return self.times.dtype.kind in "mMO"

    @property
    def is_descending(self) -> bool:
        """Whether these are dates from newest to oldest."""
        times = self.times
        return self.has_dates and len(times) > 1 and bool((times[1:] < times[:-1]).all())

    def select_rows(self, rows: Any) -> Self:
        """Return the axis of some rows, which skips weekends if this one does."""
        return replace(self, times=self.times[rows], weekdays_only=self.skips_weekends)

    def build_index(self) -> Any:
        """Return the times, as a zoned pandas index if there is a zone."""
        if self.zone is None:
            return self.times
        import pandas as pd

        return pd.DatetimeIndex(self.times, tz="UTC").tz_convert(self.zone)

    def select_clock_times(self, dt: float | None = None) -> NDArray[Any]:
        """Return ``times`` itself, or the local times if the samples follow the local clock."""
        if self.zone is None:
            return self.times
        local_times = self.build_index().tz_localize(None).to_numpy()
        steps = np.diff(compute_offsets(self.times, self.times[0]))
        if (np.abs(steps).min() if steps.size else dt or 1) >= 1 - _MAX_CLOCK_CHANGE:
            is_local = _count_modal_time(local_times) >= _count_modal_time(self.times)
        else:
            is_local = len(set(np.diff(local_times))) == 1 < len(set(np.diff(self.times)))
        return local_times if is_local else self.times

    @cached_property
    def skips_weekends(self) -> bool | None:
        """Whether the samples are daily on weekdays only; None if the dates do not show it."""
        if self.times.dtype.kind != "M" or self.weekdays_only is False:
            return False
        days = self.select_clock_times().astype("M8[D]")
        steps = np.diff(days).astype(np.int64)
        if not np.is_busday(days).all() or (steps < 1).any():
            return False
        has_weekend = (steps[np.busday_count(days[:-1], days[1:]) == 1] == 3).any()
        return True if has_weekend and np.median(steps) < 3 else self.weekdays_only

    def compute_positions(self) -> NDArray[Any]:
        """Return offsets from the first time, with months or weekdays counted as equal steps."""
        with np.errstate(invalid="ignore"):
            is_finite = np.isfinite(compute_offsets(self.times, self.times[0]))
        if not is_finite.all():
            raise TimeAxisError("every row needs a time", self.times, int(is_finite.argmin()))
        times = self.select_clock_times()
        if self.skips_weekends:
            return np.busday_count(times[0].astype("M8[D]"), times.astype("M8[D]"))
        if self.has_dates and (months := calendar.infer_month_indices(times)) is not None:
            return calendar.DAYS_PER_MONTH * (months - months[0])
        return compute_offsets(times, times[0])

    @cached_property
    def _sampling(self) -> tuple[float | None, list[slice]]:
        times, steps = self.times, np.diff(self.compute_positions())
        if not steps.size:
            return None, [slice(None)]
        if (steps <= 0).any():
            row = int(np.argmax(steps <= 0)) + 1
            rule = "times must rise" if steps[row - 1] else "times must not repeat"
            raise TimeAxisError(rule, times, row)
        if (steps == steps[0]).all():
            return float(steps.mean()), [slice(0, len(times))]
        median = np.quantile(steps, 0.5, method="lower")
        if self.has_dates and abs(median - round(median)) < 1e-9 < round(median):
            # A change to or from daylight-saving time does not change the step of daily data.
            steps = np.where(np.abs(steps - median) <= _MAX_CLOCK_CHANGE, round(median), steps)
        tolerance = STEP_TOLERANCE * median + _estimate_rounding(times)
        is_gap = steps > 1.5 * median + tolerance
        step = float(steps[~is_gap].mean())
        has_drifted = np.abs(np.cumsum(np.where(is_gap, 0, steps - step))) > 4 * tolerance
        for is_uneven in (~is_gap & (np.abs(steps - median) > tolerance), has_drifted):
            if is_uneven.any():
                row = int(is_uneven.argmax()) + 1
                raise UnevenTimesError("times must rise in even steps", times, row)
        bounds = [0, *(np.flatnonzero(is_gap) + 1).tolist(), len(times)]
        return step, [slice(*ends) for ends in pairwise(bounds)]

    def infer_step(self) -> float | None:
        """Return the time between samples, or None for one sample. Uneven times are an error."""
        return self._sampling[0]

    def find_segments(self) -> list[slice]:
        """Return the rows between gaps."""
        return self._sampling[1]

    def is_comparable(self, other: TimeAxis) -> bool:
        """Whether both axes hold numbers, durations, or dates of one calendar."""
        is_numeric = not (self.is_in_days or other.is_in_days)
        return is_numeric or type(self.times[0]) is type(other.times[0])

    def compute_offsets_from(self, other: TimeAxis) -> NDArray[np.float64]:
        """Return each time minus the first time of a comparable axis."""
        if (self.zone is None) == (other.zone is None):
            return compute_offsets(self.times, other.times[0])
        return compute_offsets(self.select_clock_times(), other.select_clock_times()[0])

    def find_start_row(self, other: TimeAxis, dt: float) -> int | None:
        """Return the row at which a comparable axis starts, or None if there is none."""
        distances = np.abs(self.compute_offsets_from(other))
        return int(distances.argmin()) if distances.min() <= 0.1 * dt else None

    def extrapolate_times(self, steps: NDArray[np.int64], dt: float) -> NDArray[Any]:
        """Return the times that are ``steps`` steps of ``dt`` after the last."""
        if not self.is_in_days:
            if self.times.dtype.kind in "iu" and dt.is_integer():
                return int(self.times[-1]) + steps * int(dt)
            return float(self.times[-1]) + steps * dt
        times = self.select_clock_times(dt)
        if dt == 1 and self.skips_weekends:
            last_day = times[-1].astype("M8[D]")
            steps = (np.busday_offset(last_day, steps) - last_day).astype(np.int64)
        dates = calendar.extrapolate_dates(times, steps, dt)
        if times is self.times:
            return dates
        import pandas as pd

        index = pd.DatetimeIndex(dates).tz_localize(self.zone, True, "shift_forward")
        return index.tz_convert(None).to_numpy()

    def extrapolate_axis(self, steps: NDArray[np.int64], dt: float) -> Self:
        """Return `extrapolate_times` as an axis in the same zone."""
        return replace(self, times=self.extrapolate_times(steps, dt))


def _count_modal_time(dates: NDArray[Any]) -> int:
    """Return how many dates share the most frequent time of day."""
    return int(np.unique_counts(dates - dates.astype("M8[D]")).counts.max())
