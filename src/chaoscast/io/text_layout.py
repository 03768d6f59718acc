"""Locating a table in text, from samples of its first and last lines. pandas parses the rows."""

import csv
import io
import re
import warnings
from statistics import mode
from typing import Any

import numpy as np
import pandas as pd

from chaoscast.errors import ChaoscastError
from chaoscast.io import layouts
from chaoscast.io.table import Table, is_uniform
from chaoscast.io.text_cells import SPREADSHEET_ERROR, classify_cell, infer_decimal_mark

Row = list[str]
_COMMENT = re.compile(rf" *(?:%|(?!{SPREADSHEET_ERROR})#).*")
_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum|mean|average):?")
_SAMPLE_LINE_COUNT = 100


def parse_table(text: str) -> Table:
    """Parse text with LF line ends, without the titles, comments and notes around the table."""
    lines = _sample_lines(text)
    separator = _infer_separator(lines)
    rows = _split_lines(lines, separator)
    start, header = _locate_data(rows, separator)
    sample = list(filter(_is_data, rows[start:]))
    width = max(_count_cells(header), mode(map(_count_cells, sample)))
    # An apostrophe keeps a spreadsheet from evaluating a name as a formula.
    header = [re.sub(r"^'(?=[-=+@\t\r])", "", name) for name in header] + [""] * width
    has_labels = classify_cell(sample[0][0]) == "text"  # "total" may then name a variable
    body = text[sum(map(len, lines[:start])) : _find_footer(text, separator, width, has_labels)]
    if "#" in body or "%" in body:
        body = re.sub(rf"\n{_COMMENT.pattern}", "\n", body)

    sample_cells = [cell for row in sample[:20] for cell in row[:50]]
    is_point_implied = "," not in "".join(sample_cells) and (separator != ";" or "." not in body)
    mark = infer_decimal_mark(sample_cells) or ("." if is_point_implied else None)
    cells = _read_cells(body, separator, mark, max(width, *map(len, sample)), start)
    cells = _drop_empty_rows(cells, body, separator, width)
    if any(header) and cells[width - 1].dtype.kind == "O":  # concatenated files repeat the header
        cells = cells[(cells[0].fillna("") != header[0]) | (cells[width - 1] != header[width - 1])]
    if cells.empty:
        raise ChaoscastError("the table has no rows of numbers")

    columns = [i for i in range(width) if header[i] or any(any(r[i : i + 1]) for r in sample)]
    if line := cells.drop(columns=columns).first_valid_index():
        raise ChaoscastError(f"line {line} has more than {len(columns)} values")
    return Table([header[i] for i in columns], cells[columns], mark)


def _read_cells(body: str, separator: str, mark: str | None, width: int, start: int) -> Any:
    """A DataFrame indexed by line number; of strings if the decimal ``mark`` is unknown."""
    try:
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            warnings.simplefilter("error", pd.errors.ParserWarning)  # cells would be dropped
            cells = pd.read_csv(
                io.BytesIO(body.encode()),
                sep=r"\s+" if separator == " " else separator,
                names=range(width),
                index_col=False,
                decimal="," if mark == "," != separator else ".",
                dtype=None if mark else "str",
                skipinitialspace=width == 1 or f"{separator} " in body[: 2**14],  # 30% slower
                skip_blank_lines=False,
            )
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        cause = re.sub(r"(?<=line )\d+", lambda line: str(int(line[0]) + start), str(error))
        raise ChaoscastError(cause.rpartition("error: ")[2].strip()) from None
    return cells.set_axis(cells.index + start + 1)


def _sample_lines(text: str) -> list[str]:
    """The lines before the first that starts with a number, and enough to infer the layout."""
    match = re.search(r'(?m)^[ "]*[-+.(]?\d', text[: 2**18])
    offset = match.start() if match else 0
    line_length = text.find("\n", len(text) // 2) - text.rfind("\n", 0, len(text) // 2)
    end = text.find("\n", offset + 2**14 + 8 * max(line_length, 0)) + 1 or None
    return re.findall(r".*\n|.+", text[:end])[: text.count("\n", 0, offset) + _SAMPLE_LINE_COUNT]


def _split_lines(lines: list[str], separator: str) -> list[Row]:
    """One row per line. If a quoted cell spans lines, all but the last of them are []."""
    lines = [line.expandtabs().strip() if separator == " " else line.strip("\n") for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = {reader.line_num - 1: list(map(str.strip, row)) for row in reader}  # noqa: B035
    return [rows.get(index, []) for index in range(len(lines))]


def _count_cells(row: Row) -> int:
    """The length of a row without its trailing empty cells."""
    return next((length for length in range(len(row), 0, -1) if row[length - 1]), 0)


def _is_data(row: Row) -> bool:
    """Whether a row has mostly numbers and dates, or some of each."""
    kinds = list(map(classify_cell, row[:: 1 + len(row) // 32]))
    has_majority = kinds.count("number") + kinds.count("date") >= max(kinds.count("text"), 1)
    return (has_majority or {"date", "number"} <= set(kinds)) and not _COMMENT.match(row[0])


def _infer_separator(lines: list[str]) -> str:
    """The first candidate that splits most data lines into the same number of cells."""
    for separator in filter("".join(lines).__contains__, "\t;|, "):
        widths = [len(row) for row in _split_lines(lines, separator)[::-1] if _is_data(row)]
        if widths and mode(widths) > 1 and 2 * widths.count(mode(widths)) >= len(widths):
            return separator
    return "\t"


def _locate_data(rows: list[Row], separator: str) -> tuple[int, Row]:
    """The index of the first data row, and the header or []."""
    if not (data := {index: row for index, row in enumerate(rows) if _is_data(row)}):
        raise ChaoscastError("the table has no rows of numbers")
    layout = {i: (classify_cell(row[0]), _count_cells(row)) for i, row in data.items()}
    kind, width = mode(reversed(layout.values()))
    start = next(i for i, (k, n) in layout.items() if k == kind and n >= min(width, 2 + width // 2))
    while start - 1 in data and len(data[start - 1]) >= width:  # has blank or invalid cells
        start -= 1
    header = _select_header([row for row in rows[:start] if any(row)], width, separator)
    below = [index for index in data if index > start]
    if not header and below and _is_numeric_header(data[start], [data[i][0] for i in below]):
        return below[0], data[start]
    # R writes no heading for the row names.
    return start, ["", *header] if len(header) == width - 1 > 0 else header


def _select_header(rows: list[Row], width: int, separator: str) -> Row:
    """The last row, or the one above a row of units; [] if that is only a title."""
    *_, upper, row = [""], [""], *rows
    if _COMMENT.match(row[0]):
        row = upper if len(set(row)) < len(row) == len(upper) else row  # units repeat
        row = [row[0].lstrip("#% "), *row[1:]][separator == " " and len(row[0]) == 1 :]
        return row if len(row) == width else []
    has_names = _count_cells(upper) == len(set(upper[:width])) == width > 1 and all(upper[1:width])
    if has_names and not _COMMENT.match(upper[0]) and not _is_data(upper):
        return row if layouts.is_time_name(row[0]) > layouts.is_time_name(upper[0]) else upper
    return row if _count_cells(row) >= width - 1 and 2 * sum(map(bool, row)) >= width else []


def _is_numeric_header(row: Row, first_column: Row) -> bool:
    """Whether a row of numbers or dates holds labels, judging also by the cells below its first."""
    kind = classify_cell(first_column[0])
    has_name = classify_cell(row[0]) == "text" and not re.search(r"\d\W\d| \d", row[0])
    has_index = not row[0] and (kind == "date" or is_uniform(first_column, 2))
    has_coordinate = is_uniform(row[1:]) or set(map(classify_cell, row[1:])) == {"date"}
    return has_coordinate or has_index or (has_name and kind in ("number", "date"))


def _find_footer(text: str, separator: str, width: int, has_labels: bool) -> int:
    """The offset of the end of the last data row, before any totals and notes."""
    end = len(text)
    while start := text.rfind("\n", 0, end) + 1:
        [row] = _split_lines([text[start:end]], separator)
        if any(row) and len(row) >= min(width, 2) and (has_labels or not _TOTAL.fullmatch(row[0])):
            is_text = width > 1 and classify_cell(row[0]) == "text"
            if not is_text or (_is_data(row) and 2 * len(row) > width):
                break
        end = start - 1
    return end


def _drop_empty_rows(cells: Any, body: str, separator: str, width: int) -> Any:
    """Also raise for a short row, which pandas pads with NaN. Both end in NaN."""
    indices = np.flatnonzero(cells[width - 1].isna()).tolist()
    has_all_cells = not indices or body.count(separator) == len(cells) * (cells.shape[1] - 1)
    if not indices or (has_all_cells and separator != " " and not cells[0].hasnans):
        return cells
    if len(lines := body.split("\n")) != len(cells):  # quoted cells span lines
        return cells.dropna(how="all")
    rows = dict(zip(indices, _split_lines([lines[i] for i in indices], separator), strict=True))
    for index, row in rows.items():
        # The last row of a year × month table may end at the current month.
        is_last_year = index == len(cells) - 1 and width > 12 and re.match(r"[12]\d{3}$", row[0])
        if any(row) and len(row) < width and not is_last_year:
            raise ChaoscastError(f"line {cells.index[index]} has {len(row)} cells, not {width}")
    # pandas writes a missing value in a single column as "".
    return cells.drop([cells.index[i] for i in rows if not any(rows[i]) and lines[i] != '""'])
