"""Conversion of pandas objects to and from xarray."""

import sys
from collections.abc import Callable
from datetime import date
from typing import Any

import numpy as np

from chaoscast.data.metadata import TIME_NAMES
from chaoscast.data.time_axis import TimeAxis
from chaoscast.errors import ChaoscastError

COLUMN_DIM = "column"


def is_pandas(data: Any) -> bool:
    """Whether ``data`` is a DataFrame or Series, without importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame | pandas.Series)


def has_row_index(table: Any) -> bool:
    """Whether the index only numbers the rows, and therefore gives no time step."""
    is_range = type(table.index).__name__ == "RangeIndex" and table.index.step == 1
    return is_range and _find_time_column(table) is None


def _holds_date_objects(values: Any) -> bool:
    return values.dtype == object and len(values) > 0 and isinstance(values.array[0], date)


def _find_time_column(table: Any) -> Any:
    if table.ndim == 1 or table.index.dtype.kind not in "iu":
        return None
    date_columns = [
        name
        for index, (name, dtype) in enumerate(table.dtypes.items())
        if dtype.kind == "M" or (dtype.kind == "O" and _holds_date_objects(table.iloc[:, index]))
    ]
    named_columns = [name for name in table.columns if str(name).lower() in TIME_NAMES]
    return next(iter(date_columns or named_columns), None)


def convert_pandas_to_xarray(table: Any, name: str) -> tuple[Any, Callable[[Any], Any]]:
    """Return a DataArray, and the function that converts a result back to the table's type."""
    import pandas as pd
    import xarray as xr

    time_column, is_range = _find_time_column(table), has_row_index(table)
    values = pd.DataFrame(table if time_column is None else table.set_index(time_column))
    index, columns = values.index, values.columns
    if index.nlevels > 1 or columns.nlevels > 1 or not columns.is_unique:
        raise ChaoscastError(f"{name} must have a single-level index and distinct column names")
    if invalid := [column for column, dtype in values.dtypes.items() if dtype.kind not in "fiubc"]:
        raise ChaoscastError(
            f"{name} has the columns {invalid}, which are not numbers; drop them, or parse dates"
        )
    times = index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
    if _holds_date_objects(index):
        times = TimeAxis.from_coordinate(index).build_index()
    dtypes = {x if x.kind == "c" or x == np.float32 else np.float64 for x in values.dtypes}
    data = values.to_numpy(np.result_type(np.float32, *dtypes), na_value=np.nan)
    times = times if getattr(times, "tz", None) else np.asarray(times)
    coords = {"time": ("time", times), COLUMN_DIM: columns.to_numpy()}
    array = xr.DataArray(data, coords, ("time", COLUMN_DIM))

    def convert_to_pandas(result: Any) -> Any:
        rows = result.indexes["time"]
        if is_range:
            rows = pd.RangeIndex(rows[0], rows[-1] + 1)
        elif isinstance(index, pd.PeriodIndex):
            rows = rows.to_period(index.freq)
        elif type(index[0]) is date:
            rows = pd.Index(rows.date)
        output = pd.DataFrame(result.values, rows.rename(index.name), columns)
        if table.ndim == 1:
            return output.iloc[:, 0].rename(table.name)
        return output if time_column is None else output.reset_index()[table.columns]

    return (array if table.ndim == 2 else array.rename(table.name)), convert_to_pandas
