"""The cells of a table, independent of its file format."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chaoscast.data.time_axis import infer_spacing
from chaoscast.errors import ChaoscastError
from chaoscast.io.text_cells import parse_numbers


def is_uniform(cells: list[str], min_length: int = 8) -> bool:
    """Whether cells are numbers in equal steps, apart from a few gaps. Short runs are chance."""
    with suppress(ValueError):
        values = np.array([cell.replace(",", ".").replace("−", "-") for cell in cells], float)
        if len(values) >= min_length and np.isfinite(values).all():
            steps = np.diff(values)
            is_regular = np.isclose(steps, np.median(steps)) & (steps > 0)
            return bool(is_regular.mean() > 0.9) or infer_spacing(values) is not None
    return False


@dataclass
class Table:
    """``cells`` is a DataFrame indexed by line number. An unnamed column has the header ""."""

    header: list[str]
    cells: Any
    decimal_mark: str | None = "."
    is_transposed: bool = False

    def build_error(self, column: int, row: int, expected: str) -> ChaoscastError:
        name, cell = self.header[column] or column + 1, self.get_strings(column).iloc[row][:40]
        location = f"{'sample' if self.is_transposed else 'line'} {self.cells.index[row]}"
        return ChaoscastError(f"{location}, column {name!r}, is {cell!r}; expected {expected}")

    def get_strings(self, column: int, row_count: int | None = None) -> Any:
        return self.cells.iloc[:row_count, column].astype("str").fillna("")

    def get_numbers(self, columns: Sequence[int]) -> NDArray[np.float64]:
        """Shape (row, column), with NaN for missing cells."""
        cells = self.cells.iloc[:, columns]
        if indices := [i for i, dtype in enumerate(cells.dtypes) if dtype.kind not in "fiu"]:
            # pandas infers types by chunk, so a column may mix strings with parsed numbers.
            mark, objects = self.decimal_mark, cells.iloc[:, indices].to_numpy(object, na_value="")
            strings = [
                c.strip() if type(c) is str else str(c).replace(".", mark or ".")
                for c in objects.flat
            ]

            def build_error(index: int, expected: str) -> ChaoscastError:
                row, column = divmod(index, len(indices))
                return self.build_error(columns[indices[column]], row, expected)

            values = parse_numbers(strings, mark, build_error)
            cells.isetitem(indices, values.reshape(len(cells), -1))
        return np.asarray(cells.to_numpy(np.float64, copy=True))

    def is_coordinate(self, column: int) -> bool:
        return is_uniform(self.get_strings(column, 1000).tolist())
