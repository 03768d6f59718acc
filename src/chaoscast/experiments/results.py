"""The tables and figures that an experiment yields."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure


class Table(NamedTuple):
    """``name`` is the file stem. A cell is a string, a number, or None for no value."""

    name: str
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    verdict: str
    note: str = ""


class Plot(NamedTuple):
    """``name`` is the file stem."""

    name: str
    caption: str
    figure: Figure


Results = Iterator[Table | Plot]


def format_verdict(is_reproduced: bool, evidence: str) -> str:
    """Return the verdict on a published claim."""
    return f"{'Reproduced' if is_reproduced else 'Not reproduced'}: {evidence}."


def create_figure(rows: int, columns: int, height: float = 3.2, **options: Any) -> Any:
    """Return a figure and its axes, of shape (rows, columns). ``height`` is per row, in inches."""
    figure = Figure((max(6.0, 4.0 * columns), height * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)
