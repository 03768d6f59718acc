"""The functions of time that make up a trend and cycles."""

import math
import re
from dataclasses import asdict, dataclass
from datetime import timezone
from typing import Any, Literal, Self, get_args

import numpy as np

from chaoscast.data import calendar
from chaoscast.data.dataset import Dataset, FloatArray
from chaoscast.data.time_axis import TimeAxis, compute_offsets
from chaoscast.errors import (
    ChaoscastError,
    require_choice,
    require_flag,
    require_integer,
    require_number,
)

DAYS_PER_YEAR = 12 * calendar.DAYS_PER_MONTH
TimeKind = Literal["dates", "durations", "numbers", "a row index"]
Harmonics = tuple[int, ...]
_MAX_HARMONIC = 1000  # in a model file
# The trend term is ±1 at the ends of the training data. Beyond this, a parabola continues as its
# tangent, so that long forecasts do not accelerate without bound.
_CURVATURE_RANGE = 2.0


def get_time_kind(dataset: Dataset) -> TimeKind | None:
    """Return what labels the rows, or None unless that is the same for every trajectory."""
    kinds: set[TimeKind | None] = set()
    for _, _, axis, row_index in dataset.origins:
        if axis and axis.is_in_days:
            kinds.add("dates" if axis.has_dates else "durations")
        else:
            kinds.add("numbers" if axis else "a row index" if row_index else None)
    return kinds.pop() if len(kinds) == 1 else None


def get_time_axes(dataset: Dataset) -> list[TimeAxis]:
    """Return the time axis or row index of each trajectory that has one."""
    return [axis for x in dataset.origins if (axis := x.time_axis or x.row_index)]


def get_mean_step(dataset: Dataset) -> float:
    """Return dt, or 1 if it is unknown; 7/5 of it for data on weekdays only."""
    return (dataset.dt or 1.0) * (7 / 5 if get_time_axes(dataset)[0].skips_weekends else 1)


@dataclass(frozen=True)
class CycleBasis:
    """Terms in order: a constant, annual harmonics, harmonics of other periods, the trend.

    Each harmonic is a cosine and a sine. Dates count in days from 1970.
    """

    annual_count: int = 0
    cycles: tuple[tuple[float, Harmonics], ...] = ()  # each period, with its harmonic numbers
    trend: tuple[float, float] | None = None  # the term is (time - trend[0]) / trend[1]
    is_curved: bool = False  # whether the square of that term precedes it
    time_kind: TimeKind = "dates"
    row_step: float = 1.0  # the time between consecutive values of a row index
    zone: str | None = None  # whose clock the cycles follow; None: that of each input

    @classmethod
    def from_dataset(cls, dataset: Dataset, time_kind: TimeKind) -> Self:
        """Return the constant term alone, with the time conventions of a dataset."""
        zone = get_time_axes(dataset)[0].zone
        name = str(zone) if isinstance(zone, timezone) else getattr(zone, "key", None)
        name = name if _is_valid_zone(name) else None
        return cls(time_kind=time_kind, row_step=dataset.dt or 1.0, zone=name)

    @property
    def term_count(self) -> int:
        harmonic_count = self.annual_count + sum(len(numbers) for _, numbers in self.cycles)
        return 1 + 2 * harmonic_count + bool(self.trend) + self.is_curved

    def compute_coordinates(self, axis: TimeAxis, dt: float | None) -> FloatArray:
        """Return (time, 3): the phase in the year, the time, and the time on the local clock."""
        coordinates = np.zeros((len(axis.times), 3))
        if self.annual_count:
            coordinates[:, 0] = calendar.compute_year_fractions(axis.select_clock_times(dt), dt)
        if not (self.cycles or self.trend):
            return coordinates
        if not axis.has_dates:
            times = compute_offsets(axis.times, np.timedelta64(0, "s") if axis.is_in_days else 0)
            times *= self.row_step if self.time_kind == "a row index" else 1
            coordinates[:, 1:] = times[:, None]
        elif dt and calendar.count_months(dt):
            coordinates[:, 1:] = calendar.count_month_days(axis.select_clock_times(dt))[:, None]
        else:
            local_times = axis.times
            if axis.zone is not None:
                index = axis.build_index().tz_convert(self.zone or axis.zone)
                local_times = index.tz_localize(None).to_numpy()
            coordinates[:, 1] = calendar.count_epoch_days(axis.times)
            coordinates[:, 2] = calendar.count_epoch_days(local_times)
        return coordinates

    def evaluate_terms(self, coordinates: FloatArray) -> FloatArray:
        """Return (time, term) for the result of `compute_coordinates`."""
        year_phases, times, local_times = coordinates.T
        phases = [np.outer(year_phases, np.arange(1, self.annual_count + 1))]
        for period, numbers in self.cycles:
            # Whole days and their divisors follow daylight-saving time. Others, like tides, do not.
            is_civil = math.isclose(ratio := max(period, 1 / period), round(ratio))
            phases.append(np.outer((local_times if is_civil else times) / period % 1, numbers))
        angles = 2 * np.pi * np.hstack(phases)
        terms = np.ones((len(coordinates), self.term_count))
        stop = 1 + 2 * angles.shape[1]
        terms[:, 1:stop:2], terms[:, 2:stop:2] = np.cos(angles), np.sin(angles)
        if self.trend:
            terms[:, -1] = (times - self.trend[0]) / self.trend[1]
        if self.is_curved:
            bounded = np.clip(terms[:, -1], -_CURVATURE_RANGE, _CURVATURE_RANGE)
            terms[:, -2] = bounded * (2 * terms[:, -1] - bounded)
        return terms

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, entries: dict[str, Any]) -> Self:
        """Validate the result of `to_json`."""
        cycles = tuple(
            (
                require_number("a period", period, greater_than=0),
                tuple(require_integer("a harmonic", x, 1, _MAX_HARMONIC) for x in numbers),
            )
            for period, numbers in entries["cycles"]
        )
        if (trend := entries["trend"]) is not None:
            origin, scale = trend
            scale = require_number("the trend's scale", scale, greater_than=0)
            trend = require_number("the trend's origin", origin), scale
        if (zone := entries["zone"]) is not None and not _is_valid_zone(zone):
            raise ChaoscastError(f"its cycles follow the time zone {zone!r}, which is unknown")
        time_kind: Any = require_choice("time_kind", entries["time_kind"], get_args(TimeKind))
        annual_count = require_integer("annual_count", entries["annual_count"], 0, _MAX_HARMONIC)
        if annual_count and time_kind != "dates":
            raise ChaoscastError(f"it is damaged: it has an annual cycle of {time_kind}")
        if (is_curved := require_flag("is_curved", entries["is_curved"])) and not trend:
            raise ChaoscastError("it is damaged: is_curved is set without a trend")
        row_step = require_number("row_step", entries["row_step"], greater_than=0)
        return cls(annual_count, cycles, trend, is_curved, time_kind, row_step, zone)


def _is_valid_zone(name: object) -> bool:
    """Whether the name is an IANA key or an offset from UTC."""
    # Pandas would read a name that starts with "dateutil/" as a file path.
    if not (isinstance(name, str) and re.fullmatch(r"[A-Z][\w+:/-]*", name)):
        return False
    import pandas as pd

    try:
        pd.Timestamp(0, tz=name)
    except KeyError, ValueError, OSError:
        return False
    return True
