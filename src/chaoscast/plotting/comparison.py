"""``compare``, and its result as text, JSON and HTML."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from chaoscast.data.reading import Dims, SpacingLike
from chaoscast.diagnostics import valid_time
from chaoscast.diagnostics.attractor_comparison import AttractorComparison
from chaoscast.diagnostics.dataset_comparison import SIDES, DatasetComparison
from chaoscast.errors import ChaoscastError, sanitize_text
from chaoscast.io.atomic import PathLike, write_text


def compare(
    truth: ArrayLike,
    forecast: ArrayLike,
    *,
    names: tuple[str, str] = ("truth", "forecast"),
    definition: valid_time.ErrorDefinition = "rmse",
    threshold: float | None = None,
    scale: float | None = None,
    units: valid_time.TimeUnits | None = None,
    lyapunov_exponent: float | None = None,
    dims: Dims = None,
    dt: float | None = None,
    spacing: SpacingLike = None,
) -> Comparison:
    """Test whether a forecast from any model follows the truth and reproduces its attractor.

    Parameters
    ----------
    truth, forecast : array_like, xarray or pandas object, or a list of them
        Trajectories of shape (time, *space) on the same grid. Lengths, times and the number of
        trajectories may differ, and `forecast` may end in NaN. On a non-uniform grid the spectrum
        and the spatial correlation are omitted, with a note.
    names : tuple of str, default ("truth", "forecast")
        The names of the two sides in the report's title.
    definition, threshold, scale, units, lyapunov_exponent
        As in `valid_time`, which is computed if the two sides have times in common.
    dims : sequence of str, optional
        Axis names of unlabeled arrays.
    dt, spacing : float, optional
        The time step and the grid spacing (or one per axis), if the data has no coordinates.

    Returns
    -------
    Comparison
        The valid times, and each long-run statistic with its noise floor.

    Raises
    ------
    ChaoscastError
        If the grids, coordinates, labels or units of the two sides differ.

    Examples
    --------
    >>> data = cc.KS().simulate(6000, trajectories=2)
    >>> cc.compare(data[0], data[1]).save("report.html")
    """
    expected, predicted = valid_time.read_pair(truth, forecast, dims, dt, spacing)
    dt = predicted.dt or expected.dt
    unit = valid_time.resolve_time_unit(units, dt, lyapunov_exponent, expected.time_units)
    metric = valid_time.ErrorMetric.from_definition(definition, threshold, scale, expected)
    comparison = Comparison(expected, predicted, metric, *unit)
    comparison.names = str(names[0]), str(names[1])
    return comparison


def get_report_format(path: PathLike) -> str:
    """Return "html" or "json" according to the suffix of ``path``."""
    if (suffix := Path(path).suffix.lower()) not in (".html", ".htm", ".json"):
        raise ChaoscastError(f"{path}: a report must end in .html or .json, not {suffix!r}")
    return "json" if suffix == ".json" else "html"


class Comparison(DatasetComparison):
    """The result of `compare`. It prints as a table, and displays as HTML in a notebook.

    Attributes
    ----------
    verdict : str
        The conclusion, in one sentence.
    valid_times : ndarray of shape (trajectory,)
        The valid time of each forecast trajectory in `units`; empty without times in common.
    units : str
        The name of the time unit.
    sections : list of AttractorComparison
        The long-run statistics of each variable: over all data, or per regime of both sides.
    ensemble : EnsembleScores or None
        The ensemble scores, if the forecast has a "member" dimension.
    notes : list of str
        Divergences, regimes and omitted results.
    names : tuple of str
        The names of the truth and of the forecast.
    """

    names: tuple[str, str]

    @staticmethod
    def _format_table(section: AttractorComparison) -> list[list[str]]:
        """Return the header and the rows of a section's table as strings."""
        table = [["statistic", "truth", "forecast", "difference", "noise floor", "verdict"]]
        for row in section.rows:
            values = (row.truth, 4), (row.forecast, 4), (row.difference, 2), (row.noise_floor, 2)
            cells = ("" if math.isnan(value) else f"{value:.{digits}g}" for value, digits in values)
            table.append([row.name, *cells, row.verdict])
        return table

    def __repr__(self) -> str:
        lines = [self.verdict, *filter(None, [self.valid_time_summary]), *self.notes]
        lines += ["", *str(self.ensemble).splitlines()] if self.ensemble else []
        for section in self.sections:
            table, (true_count, count) = self._format_table(section), section.samples
            width = max(len(cells[0]) for cells in table)
            lines += ["", f"{section.title}: {true_count:,} true and {count:,} forecast samples"]
            for name, *cells, verdict in table:
                lines.append(f"{name:<{width}}{''.join(f'{c:>12}' for c in cells)}  {verdict}")
            lines += section.notes
        return "\n".join(map(sanitize_text, lines))

    def _repr_html_(self) -> str:
        from chaoscast.plotting import page

        return page.get_template_environment().get_template("summary.html").render(comparison=self)

    def to_dict(self) -> dict[str, Any]:
        """Convert every number and curve to JSON-compatible Python values.

        Returns
        -------
        dict
            With the keys "names", "verdict", "notes", "valid_time", "diverged", "regimes",
            "ensemble" and "sections". Arrays become lists, and NaN becomes None.
        """
        segments = [s._asdict() | {"side": x} for x in SIDES for s in self._get_segments(x)]
        sections = [
            asdict(section) | {"rows": [asdict(r) | {"verdict": r.verdict} for r in section.rows]}
            for section in self.sections
        ]
        valid_times = {"values": self.valid_times, "units": self.units, "until": str(self.metric)}
        report = {
            "names": self.names,
            "verdict": self.verdict,
            "notes": self.notes,
            "valid_time": valid_times,
            "diverged": [{"trajectory": i, "row": row} for i, row in self.divergences.items()],
            "regimes": {"kinds": self.regimes.kinds, "segments": segments},
            "ensemble": self.ensemble and asdict(self.ensemble),
            "sections": sections,
        }
        text = json.dumps(report, default=lambda array: np.asarray(array).tolist())
        return json.loads(text, parse_constant=lambda _: None)

    def save(self, path: PathLike) -> None:
        """Write the report atomically.

        Parameters
        ----------
        path : str or path-like
            A name ending in .html for a self-contained page, or in .json for `to_dict`.
        """
        if get_report_format(path) == "json":
            write_text(path, json.dumps(self.to_dict()))
        else:
            from chaoscast.plotting import page

            write_text(path, page.render_report(self))
