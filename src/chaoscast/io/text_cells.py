"""Classification and conversion of the numbers and dates that pandas leaves as strings."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
from numpy.typing import NDArray

from chaoscast.errors import ChaoscastError, ChaoscastWarning
from chaoscast.io.layouts import is_contiguous

MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
SPREADSHEET_ERROR = r"#(?:N/A|[A-Z/0]+[!?])"
_DIGITS = r"(\d[\d.,\xa0\u202f]*|[.,]\d+)"
_CELL_PATTERNS = {
    "date": r"(\d{1,4}[-/.]\d\d?[-/.]\d|\d{8}T\d\d).*|\d{4}[-/]\d\d?|\d\d?/\d{4}|"
    rf"(\d{{1,4}}(st|nd|rd|th)?\W*)?({'|'.join(MONTH_NAMES)})[a-z]*\W+\d.*",
    "number": rf"[-+−]?(inf|{_DIGITS}([ed][-+−]?\d+)?)|\({_DIGITS}\)|{_DIGITS}-",
    "missing": rf"|n/?a|nan|null|none|missing|--?|\*+|{SPREADSHEET_ERROR}",
}
_CELL = re.compile("|".join(f"(?P<{kind}>{p})" for kind, p in _CELL_PATTERNS.items()), re.I)
_AMBIGUOUS_NUMBER = re.compile(r"[-+−(]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*[-)]?")
_LEDGER_NEGATIVE = re.compile(r"^\((.*\d)\)$|^(.*\d)-$")
_YEAR_LAST = r"^\s*(\d\d?)[-/.](\d\d?)[-/.](\d{4})"
_UTC_OFFSET = r"(:\d\d(?:\.\d+)?) ?[-+]\d\d(?::?\d\d)?$"

# Builds the error for a cell, from its index and a description of what was expected.
BuildError = Callable[[int, str], ChaoscastError]


@lru_cache(4096)
def classify_cell(cell: str) -> str:
    """One of "date", "number", "missing" and "text"."""
    return str(match.lastgroup) if (match := _CELL.fullmatch(cell.strip())) else "text"


def infer_decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that cannot be a thousands separator, as in 0,5 or 1.234,5; None if unknown."""
    numbers = (c for c in cells if classify_cell(c) == "number")
    marks = (re.findall("[.,]", c)[-1:] for c in numbers if not _AMBIGUOUS_NUMBER.fullmatch(c))
    return max((mark[0] for mark in marks if mark), default=None)  # "." takes precedence


def parse_numbers(cells: list[str], mark: str | None, build_error: BuildError) -> NDArray[Any]:
    """Parse decimal commas, thousands separators, Fortran exponents and typographic signs.

    ``mark`` is the decimal mark of the rest of the table, for cells that do not determine one.
    """
    mark = infer_decimal_mark(cells) or mark
    # Beside leading minus signs, parentheses and trailing dashes are annotations and not signs.
    if any(map(_LEDGER_NEGATIVE.match, cells)) and not any(
        re.match(r"[-−]\.?\d", c) for c in cells
    ):
        warnings.warn("numbers such as (1) or 1- are read as negative", ChaoscastWarning, 2)
        cells = [_LEDGER_NEGATIVE.sub(r"-\1\2", cell) for cell in cells]
    ambiguous = [] if mark else [i for i, c in enumerate(cells) if _AMBIGUOUS_NUMBER.fullmatch(c)]
    if ambiguous and ("," in cells[ambiguous[0]] or any(map(str.isdigit, cells))):
        raise build_error(ambiguous[0], "a plain number, since this mark may group thousands")
    mark, thousands = (",", r"[.\s']") if mark == "," else (".", r"[,\s']")
    grouped = re.compile(rf"[-+−]?[1-9]\d{{0,2}}({thousands}\d{{3}})+([{mark}]\d*)?")
    translation = str.maketrans({mark: ".", "−": "-", "d": "e", "D": "e", "_": "!"})
    values = np.full(len(cells), np.nan)
    for index, cell in enumerate(cells):
        digits = re.sub(thousands, "", cell) if grouped.fullmatch(cell) else cell
        try:
            values[index] = float(unicodedata.normalize("NFKC", digits).translate(translation))
        except ValueError:
            if classify_cell(cell) != "missing":
                raise build_error(index, "a number (--variable selects columns)") from None
    return values


def parse_dates(cells: Any, build_error: BuildError) -> NDArray[Any]:
    """Parse a Series of strings. An ambiguous day/month order is the one that leaves no gaps."""
    orders = (r"\3-\1-\2", r"\3-\2-\1") if re.match(_YEAR_LAST, cells.iloc[0]) else ()
    iso_cells = [cells.str.replace(_YEAR_LAST, order, regex=True) for order in orders] or [cells]
    candidates = list(map(_convert_to_utc, iso_cells))
    if not (valid := [times for times in candidates if not np.isnat(times).any()]):
        row = max(int(np.isnat(times).argmax()) for times in candidates)
        raise build_error(row, "a date with a four-digit year")
    if (differs := valid[0] != valid[-1]).any():
        valid = [t for t in valid if is_contiguous(t[::-1] if t[0] > t[-1] else t)]
        if len(valid) != 1:
            raise build_error(differs.argmax(), "YYYY-MM-DD: day and month could be either way")
    if re.search(_UTC_OFFSET, cells.iloc[0]):
        # Daily data follows local time across a daylight-saving change; other data follows UTC.
        local = _convert_to_utc(cells.str.replace(_UTC_OFFSET, r"\1", regex=True))
        if len(local) > 1 and np.ptp(local - local.astype("M8[D]")).astype(int) == 0:
            return local
    return valid[0]


def _convert_to_utc(cells: Any) -> NDArray[Any]:
    """Datetimes, with NaT for an invalid cell."""
    with suppress(ValueError):  # Arrow parses strict ISO 8601 several times faster
        return np.asarray(pyarrow.array(cells).cast(pyarrow.timestamp("us")))
    # pandas would swap a month above 12 with the day, guess a century, and accept a bare number.
    is_valid = cells.str.contains(r"\d{4}") & ~cells.str.match(r"\d{4}\W(1[3-9]|[2-9]\d)\W")
    cells = cells.where(is_valid & ~cells.str.fullmatch(r"[-+]?\d*\.?\d*"))
    with warnings.catch_warnings(action="ignore"):
        times = pd.to_datetime(cells, format="mixed", errors="coerce", utc=True, cache=False)
    return np.asarray(times.dt.tz_convert(None))
