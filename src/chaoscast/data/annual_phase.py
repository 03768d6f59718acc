"""The phase in the year as two forcing series, for coefficients that vary with the season."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from chaoscast.data import calendar
from chaoscast.data.cycle_basis import DAYS_PER_YEAR, get_mean_step, get_time_axes, get_time_kind
from chaoscast.data.cycles import count_years
from chaoscast.data.dataset import Dataset, FloatArray
from chaoscast.data.forced_trajectory import ForcedTrajectory, ForcingFunction
from chaoscast.errors import ChaoscastError
from chaoscast.geometry.grid import Grid

PHASE_AMPLITUDE = 0.25 * math.sqrt(2)  # gives the standard deviation of a user's scaled forcing
_MIN_YEAR_COUNT = 4.99
_YEAR_LENGTHS = {"360_day": 360, "noleap": 365, "all_leap": 366, "julian": 365.25}


def _get_year_length(dates: calendar.Dates) -> float:
    return _YEAR_LENGTHS.get(getattr(dates[0], "calendar", ""), DAYS_PER_YEAR)


def select_steps_per_year(dataset: Dataset, has_annual_cycle: bool) -> float | None:
    """Return the length of a year in steps, if the data can show a dependence on the season."""
    if get_time_kind(dataset) != "dates" or not dataset.dt:
        return None
    step_count = _get_year_length(get_time_axes(dataset)[0].times) / get_mean_step(dataset)
    if months := calendar.count_months(dataset.dt):
        step_count = 12 / months
    is_sufficient = step_count > 4 and count_years(dataset) >= _MIN_YEAR_COUNT
    return step_count if has_annual_cycle or is_sufficient else None


@dataclass(frozen=True, eq=False)
class _PhaseForcing:
    """A trajectory's other forcing, then the cosine and sine of the phase, at any row."""

    other_forcing: ForcingFunction | None
    first_phase: float
    steps_per_year: float

    def __call__(self, rows: NDArray[np.intp]) -> FloatArray:
        angles = 2 * np.pi * (self.first_phase + rows / self.steps_per_year)
        waves = PHASE_AMPLITUDE * np.column_stack([np.cos(angles), np.sin(angles)])
        return np.hstack([self.other_forcing(rows), waves]) if self.other_forcing else waves


def add_phase_columns(grid: Grid) -> Grid:
    return replace(grid, forcing_series_count=grid.forcing_series_count + 2)


def attach_phase(dataset: Dataset, steps_per_year: float, dt: float | None) -> Dataset:
    """Append the two series to the forcing of each trajectory."""
    if get_time_kind(dataset) != "dates":
        raise ChaoscastError(f"the model depends on the season, so {dataset.name} needs dates")
    trajectories = []
    for values, axis in zip(dataset.trajectories, get_time_axes(dataset), strict=True):
        first = axis.select_clock_times(dt)[:1]
        if dt and calendar.count_months(dt):
            phase = calendar.compute_year_fractions(first, dt)[0]
        else:  # uniform in time, so that a row's phase does not depend on the first row's date
            phase = calendar.count_epoch_days(first)[0] / _get_year_length(first) % 1
        other_forcing = None
        if isinstance(values, ForcedTrajectory):
            values, other_forcing = values.values, values.evaluate_forcing
        forcing = _PhaseForcing(other_forcing, float(phase), steps_per_year)
        trajectories.append(ForcedTrajectory(values, forcing, range(len(values))))
    return replace(dataset, trajectories=tuple(trajectories), grid=add_phase_columns(dataset.grid))


def detach_phase(dataset: Dataset) -> Dataset:
    """Undo `attach_phase`."""
    trajectories = tuple(
        replace(x, evaluate_forcing=other)
        if (other := x.evaluate_forcing.other_forcing)
        else x.values
        for x in dataset.trajectories
    )
    grid = replace(dataset.grid, forcing_series_count=dataset.grid.forcing_series_count - 2)
    return replace(dataset, trajectories=trajectories, grid=grid)
