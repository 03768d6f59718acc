"""Reading tables (text, Excel and Parquet) as DataArrays."""

import io
import re
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from charset_normalizer import from_bytes
from numpy.typing import NDArray
from pandas.io.common import get_handle

from chaoscast.data.missing_codes import replace_missing_codes
from chaoscast.errors import ChaoscastError, ChaoscastWarning
from chaoscast.io import layouts
from chaoscast.io.layouts import ReadOptions
from chaoscast.io.table import Table
from chaoscast.io.table_times import has_month_columns, read_times
from chaoscast.io.text_cells import classify_cell, parse_numbers
from chaoscast.io.text_layout import parse_table
from chaoscast.runtime import memory

# Among all code pages, a header with two non-ASCII bytes is often detected as Arabic.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]
_MEMORY_PER_BYTE = 20
_MIN_SHEET_ROWS = 8  # a shorter sheet beside a longer one holds notes


def read_table(source: Path, choice: ReadOptions) -> Any:
    """A DataArray of shape (time, column) or (time, x), or (time,) for one column."""
    _require_memory(source.stat().st_size)
    if source.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods"):
        sheet, table = _read_workbook(source, choice.variables)
        choice = choice._replace(variables=[name for name in choice.variables if name != sheet])
    elif source.suffix.lower() in (".parquet", ".pq"):
        table = _read_parquet(source)
    else:
        table = parse_table(_read_text(source))
    if choice.time_axis is None and has_month_columns(table):
        return _stack_months(table, source.name)
    return _convert_table(table, choice, source.name)


def _require_memory(byte_count: int) -> None:
    advice = "save it as NetCDF, which is read in blocks"
    memory.require_memory(_MEMORY_PER_BYTE * byte_count, "the table", advice)


def _read_text(source: Path) -> str:
    """Decompress and decode a file, and convert its line ends to LF."""
    with get_handle(source, "rb", compression="infer", is_text=False) as handles:
        max_size = int(memory.get_limit() // _MEMORY_PER_BYTE)
        content = handles.handle.read(max_size if handles.compression["method"] else -1)
    _require_memory(len(content))  # after decompression
    # The high threshold accepts text that is mostly digits and punctuation.
    text = str(from_bytes(content, cp_isolation=_ENCODINGS, threshold=10).best() or "")
    return io.IncrementalNewlineDecoder(None, translate=True).decode(text, final=True)


def _read_workbook(source: Path, variables: list[str]) -> tuple[str | None, Table]:
    """The only sheet that has a table, or the one in ``variables``, and then also its name."""
    options = {"header": None, "dtype": object, "na_filter": False}
    with warnings.catch_warnings(action="ignore"):  # pandas calls calamine with deprecated defaults
        sheets = pd.read_excel(source, None, engine="calamine", **options)
    selected = [name for name in sheets if name in variables and len(sheets) > 1]
    names = [name for name in sheets if len(sheets[name]) >= _MIN_SHEET_ROWS] or list(sheets)
    tables, errors = {}, []
    for name in selected or names:
        cells = sheets[name].loc[:, (sheets[name] != "").any()].replace(r"\s", " ", regex=True)
        try:
            tables[name] = parse_table(
                cells.to_csv(sep="\t", header=False, index=False, lineterminator="\n")
            )
        except ChaoscastError as error:
            errors.append(error)
    if not tables:
        raise errors[0]
    if len(tables) > 1:
        raise ChaoscastError(f"it has the sheets {list(tables)}; select one with --variable")
    return selected[0] if selected else None, tables.popitem()[1]


def _read_parquet(source: Path) -> Table:
    """A stored index becomes the first column."""
    if (cells := pd.read_parquet(source)).empty:
        raise ChaoscastError("the table has no rows of numbers")
    if cells.index.name or not cells.index.equals(pd.RangeIndex(len(cells))):
        cells = cells.reset_index(names=[name or "" for name in cells.index.names])
    return Table(list(map(str, cells.columns)), cells.set_axis(range(1, len(cells) + 1)))


def _convert_table(table: Table, choice: ReadOptions, file_name: str) -> Any:
    axis, first_name = str(choice.time_axis), table.header[0]
    has_axis = axis in ("0", "1") and axis != first_name
    has_dates = all(classify_cell(name) == "date" for name in table.header[1:] or [""])
    has_points = layouts.is_space_name(first_name) and table.is_coordinate(0)
    if axis == "1" if has_axis else has_dates or has_points:
        table = _transpose_table(table)
    time_columns, times = read_times(table, None if has_axis else choice.time_axis)
    columns = _select_columns(table, time_columns, choice.variables)
    names, values = list(columns), table.get_numbers(list(columns.values()))
    is_grid = all(classify_cell(name) == "number" for name in names)
    is_labeled = time_columns and (times.dtype.kind == "M" or not is_grid)
    if not (has_axis or is_labeled or table.is_transposed or layouts.is_time_name(first_name)):
        layouts.require_time_first(values)

    dim = table.header[time_columns[0]] if len(time_columns) == 1 else "time"
    dim = "time" if not dim or dim in names else dim
    order = _get_row_order(table, time_columns[0], times) if time_columns else slice(None)
    coords: dict[str, Any] = {dim: (dim, times[order], {"axis": "T"})} if time_columns else {}
    values = _mask_missing(values[order], file_name)
    if len(names) == 1:
        return xr.DataArray(values[:, 0], coords, [dim], names[0])
    has_header = all(table.header[column] for column in columns.values())
    # Unnamed columns beside year and month columns are separate quantities, not a grid.
    if not is_grid or (table.header[0] == "year" and not has_header):
        return xr.DataArray(values, coords | {"column": names}, [dim, "column"])
    x = parse_numbers(names, ".", lambda i, _: ChaoscastError(f"{names[i]!r} is not a coordinate"))
    has_x = has_header and (x != np.arange(len(x))).any()  # pandas' default labels give no spacing
    return xr.DataArray(values, coords | ({"x": x} if has_x else {}), [dim, "x"])


def _transpose_table(table: Table) -> Table:
    """Make the header the time column, and any labels in the first column the header."""
    labels = table.get_strings(0).str.strip().tolist()
    has_labels = table.is_coordinate(0) or "number" not in map(classify_cell, labels)
    cells = pd.DataFrame(table.get_numbers(range(has_labels, len(table.header))).T)
    header = labels if has_labels else [""] * len(labels)
    if all(classify_cell(name) in ("number", "date") for name in table.header[1:]):
        cells.insert(0, "time", table.header[has_labels:])
        header = ["time", *header]
    return Table(header, cells, table.decimal_mark, is_transposed=True)


def _select_columns(table: Table, time_columns: list[int], variables: list[str]) -> dict[str, int]:
    """The index of each data column by name. A repeated name gets a suffix, as in pandas."""
    indices = [index for index in range(len(table.header)) if index not in time_columns]
    if (
        time_columns
        and indices
        and re.fullmatch(r"(?i)|index|unnamed: 0", table.header[indices[0]])
    ):
        indices = indices[table.is_coordinate(indices[0]) :]  # row numbers
    columns, counts, dtypes = {}, Counter[str](), table.cells.dtypes.tolist()
    for index in indices:
        if variables or dtypes[index].kind in "fiu" or not _is_text(table.get_strings(index)):
            name = table.header[index] or str(index)
            columns[f"{name}.{counts[name]}" if counts[name] else name] = index
            counts[name] += 1
    if not columns or len(columns) < counts.total():
        raise ChaoscastError(f"the header is {table.header[:20]}; expected distinct data columns")
    names = layouts.select_variables(variables, [], list(columns)) if variables else list(columns)
    return {name: columns[name] for name in names}


def _is_text(cells: Any) -> bool:
    """Whether a column holds remarks or identifiers, and nothing that starts like a number."""
    return not cells.str.match(r"\W*\d").any() and "text" in map(classify_cell, cells.unique())


def _get_row_order(table: Table, column: int, times: NDArray[Any]) -> slice:
    """The slice that puts the oldest row first. Raises unless times are strictly monotonic."""
    if not (is_valid := np.isfinite(times)).all():
        raise table.build_error(column, int(is_valid.argmin()), "a time in every row")
    is_reversed = 2 * np.count_nonzero(times[1:] < times[:-1]) >= len(times)
    if not (is_valid := times[1:] < times[:-1] if is_reversed else times[1:] > times[:-1]).all():
        expected = f"{'an earlier' if is_reversed else 'a later'} time than in the previous row"
        raise table.build_error(column, int(is_valid.argmin()) + 1, expected)
    return slice(None, None, -1 if is_reversed else 1)


def _stack_months(table: Table, file_name: str) -> Any:
    """The monthly series in a year × month table, without missing months at either end."""
    years = table.get_numbers([0]).astype(np.int64)
    order = _get_row_order(table, 0, years[:, 0])
    months = (12 * (years[order] - 1970) + np.arange(12)).ravel().astype("M8[M]").astype("M8[us]")
    values = table.get_numbers(range(1, 13))[order].ravel()
    series = _trim_missing(xr.DataArray(values, [("time", months, {"axis": "T"})], name="value"))
    return _trim_missing(series.copy(data=_mask_missing(series.values, file_name)))


def _trim_missing(series: Any) -> Any:
    is_valid = series.notnull().values
    return series[is_valid.argmax() : len(is_valid) - is_valid[::-1].argmax()]


def _mask_missing(values: NDArray[np.float64], file_name: str) -> NDArray[np.float64]:
    """Replace missing-value codes, and warn about blank cells. A blank column is a mask."""
    is_blank = np.isnan(values)
    if is_blank.any() and (count := (is_blank & ~is_blank.all(axis=0)).sum()):
        warnings.warn(f"{file_name} has {count} blank cells, read as NaN", ChaoscastWarning, 2)
    return replace_missing_codes(values, file_name)
