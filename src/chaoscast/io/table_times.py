"""Finding the time columns of a table, and converting them to a time coordinate."""

import re
import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from chaoscast.errors import ChaoscastError, ChaoscastWarning
from chaoscast.io import layouts
from chaoscast.io.table import Table
from chaoscast.io.text_cells import MONTH_NAMES, classify_cell, parse_dates

# For each calendar unit: the pattern of its column names, and its minimum and maximum.
_CALENDAR_UNITS = {
    "year": (r"year|yr|yy(yy)?", 1000, 9999),
    "month": (r"month|mon?|mm", 1, 12),
    "day": (r"day|dd|dy", 1, 31),
    "day of year": (r"doy|day.?of.?year|(j|y|julian.?)?day", 1, 366),
    "hour": (r"hour|hr|hh", 0, 24),
    "minute": (r"minute|min?|mm|mn", 0, 59),
    "second": (r"second|sec|ss", 0, 60),
}
_UNIT_SEQUENCES = (
    ("year", "month", "day", "hour", "minute", "second"),
    ("year", "day of year", "hour", "minute", "second"),
)
_YEAR = r"(1[5-9]|2[01])\d\d(\.0)?"  # narrow, to exclude most step counters
_COMPACT_DATE = r"[12]\d{3}(0[1-9]|1[012])([0-3]\d)?|(19|20)\d\d[01]\d[0-3]\d([0-5]\d){1,3}"
_MIN_SERIAL, _MAX_SERIAL = 25569, 55153  # 1970 and 2050, as spreadsheet serial dates


def read_times(table: Table, name: int | str | None) -> tuple[list[int], Any]:
    """The indices of the time columns, and the times; ([], None) if the table has none."""
    header, first_row = table.header, list(map(str, table.cells.iloc[:1].to_numpy(object)[0]))
    dated = [i for i, cell in enumerate(first_row) if classify_cell(cell) == "date"]
    if name is not None:
        if not (columns := _match_names(header, re.escape(str(name)))[:1]):
            raise ChaoscastError(f"time_axis is {name!r}; expected 0, 1 or one of {header[:20]}")
    elif table.is_transposed:
        columns = [0] if header[0] == "time" else []
    elif dated and re.fullmatch(r"\d\d?:[\d:.]+( ?[AP]M)? *", [*first_row, ""][dated[0] + 1]):
        cells = table.get_strings(dated[0]) + " " + table.get_strings(dated[0] + 1)
        return [dated[0], dated[0] + 1], parse_dates(cells, partial(table.build_error, dated[0]))
    elif not dated and (units := _find_named_units(table) or _infer_units(table)):
        times = _assemble_dates(table, units)
        return [*units.values(), *_find_decimal_years(table, times)], times
    else:
        columns = dated or _find_numeric_times(table)
    if len(columns) > 1:
        candidates = [header[column] for column in columns]
        raise ChaoscastError(f"any of {candidates} could be time; set time_axis (--time-axis)")
    return columns, _parse_times(table, columns[0], first_row[columns[0]]) if columns else None


def _match_names(header: list[str], pattern: str) -> list[int]:
    expression = re.compile(pattern, re.IGNORECASE)
    return [column for column, name in enumerate(header) if expression.fullmatch(name)]


def _find_numeric_times(table: Table) -> list[int]:
    header = table.header
    named = [column for column, name in enumerate(header) if layouts.is_time_name(name)]
    # After the first column, "T" may be a temperature.
    named = [i for i in named if len(header[i]) > 2 or not i or table.is_coordinate(i)]
    has_index = (any(header) and not header[0]) or (len(header) > 1 and table.is_coordinate(0))
    return named or _match_names(header, _CALENDAR_UNITS["year"][0])[:1] or [0] * has_index


def _parse_times(table: Table, column: int, first_cell: str) -> NDArray[Any]:
    if classify_cell(first_cell) == "date":
        return parse_dates(table.get_strings(column), partial(table.build_error, column))
    times = table.get_numbers([column])[:, 0]
    if re.fullmatch(_COMPACT_DATE, f"{times[0]:.15g}"):
        cells = pd.Series(times).map("{:.15g}".format)
        if cells.str.fullmatch(_COMPACT_DATE).all():
            cells = (cells + "01").str[:8] + " " + cells.str[8:].str.ljust(6, "0")
            return parse_dates(cells, partial(table.build_error, column))
    name = table.header[column]
    if re.match("(?i)date|time", name) and _MIN_SERIAL < times[0] < times[-1] < _MAX_SERIAL:
        message = f"column {name!r} starts at {times[0]:g} and is read as numbers; if these are "
        warnings.warn(f"{message}spreadsheet dates, save them as YYYY-MM-DD", ChaoscastWarning, 2)
    return times


def _find_named_units(table: Table) -> dict[str, int]:
    """The column of each calendar unit, by name; empty unless there are at least two."""
    for sequence in _UNIT_SEQUENCES:
        units: dict[str, int] = {}
        for unit in sequence:
            matches = _match_names(table.header, _CALENDAR_UNITS[unit][0])
            if (column := next((i for i in matches if i not in units.values()), None)) is None:
                break
            # These may be data (mm of rain, a minimum), unless they are needed to tell rows apart.
            is_optional = unit == "day of year" or table.header[column].lower() in ("mm", "min")
            if is_optional and not table.cells.iloc[:, list(units.values())].duplicated().any():
                break
            units[unit] = column
        if len(units) > 1:
            return units
    return {}


def _infer_units(table: Table) -> dict[str, int]:
    """The calendar units of the leading columns, by their values: 2001 1, 2001 2, and so on."""
    years = table.get_strings(0, 400)
    if years.is_unique or not years.str.fullmatch(_YEAR).all():
        return {}
    for sequence in _UNIT_SEQUENCES:
        with suppress(ChaoscastError):
            for count in range(2, min(len(sequence) + 1, len(table.header))):
                units = {unit: column for column, unit in enumerate(sequence[:count])}
                steps = np.diff(_assemble_dates(table, units)).astype(np.int64)
                if (steps > 0).all() or (steps < 0).all():
                    table.header[0] = table.header[0] or "year"
                    return units
    return {}


def _assemble_dates(table: Table, units: dict[str, int]) -> NDArray[Any]:
    parts: dict[str, Any] = {"month": 1, "day": 1}
    for unit, column in units.items():
        _, minimum, maximum = _CALENDAR_UNITS[unit]
        if unit == "month" and table.get_strings(column, 1).iloc[0].isalpha():
            values = (
                pd.Index(MONTH_NAMES).get_indexer(table.get_strings(column).str[:3].str.lower()) + 1
            )
        else:
            values = table.get_numbers([column])[:, 0]
        if not (is_valid := np.isin(values, range(minimum, maximum + 1))).all():
            expected = f"an integer {unit} from {minimum} to {maximum}"
            raise table.build_error(column, int(is_valid.argmin()), expected)
        parts[unit] = values
    days = pd.to_timedelta(parts.pop("day of year", 1) - 1, "D")
    times = np.asarray(pd.to_datetime(pd.DataFrame(parts), errors="coerce") + days, "M8[us]")
    if np.isnat(times).any():
        raise table.build_error(units["day"], int(np.isnat(times).argmax()), "a day of its month")
    return times


def _find_decimal_years(table: Table, times: NDArray[Any]) -> list[int]:
    """The columns that repeat the date as a fractional year, such as 2001.042."""
    years = 1970 + times.astype("M8[D]").astype(np.int64) / 365.2425
    floats = [column for column, dtype in enumerate(table.cells.dtypes) if dtype.kind == "f"]
    is_year = (np.abs(table.get_numbers(floats) - years[:, None]) < 0.1).all(axis=0)
    return [floats[index] for index in np.flatnonzero(is_year)]


def has_month_columns(table: Table) -> bool:
    """Whether each row holds a year and then its 12 months."""
    names = [name.lower().lstrip("0")[:3] for name in table.header[1:]]
    if len(names) < 12 or not _match_names(table.header[:1], f"|{_CALENDAR_UNITS['year'][0]}"):
        return False
    years = table.get_strings(0, 1000)
    if not years.str.fullmatch(_YEAR).all() or not years.is_unique:
        return False
    is_unnamed = names == [""] * 12 and np.ptp(years.astype(float)) < 2 * len(years)
    return is_unnamed or tuple(names[:12]) == MONTH_NAMES or names == list(map(str, range(1, 13)))
