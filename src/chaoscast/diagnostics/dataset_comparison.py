"""The analysis behind ``compare``: divergence, valid times, regimes and long-run statistics."""

from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chaoscast.data.alignment import align_trajectories, is_ensemble_of_truth
from chaoscast.data.dataset import Dataset, flatten_rows, iterate_blocks
from chaoscast.data.time_axis import is_same_step
from chaoscast.diagnostics.attractor_comparison import AttractorComparison, compare_attractors
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.diagnostics.ensemble_scores import compute_ensemble_scores
from chaoscast.diagnostics.regimes import Segment, detect_regimes
from chaoscast.diagnostics.valid_time import ErrorMetric
from chaoscast.errors import ChaoscastError
from chaoscast.runtime import progress

SIDES = "truth", "forecast"
_MIN_ROWS = 8


class DatasetComparison:
    """All results of comparing two datasets on the same grid. The forecast may end in NaN."""

    def __init__(
        self, truth: Dataset, forecast: Dataset, metric: ErrorMetric, step: float, units: str
    ) -> None:
        self.metric, self.step, self.units, self.notes = metric, step, units, list[str]()
        try:
            self.pairs = align_trajectories(truth, forecast)
        except ChaoscastError as error:
            self.pairs = []
            self.notes.append(f"No valid time, because {str(error).split(';')[0]}.")
        self.errors = [metric.compute_trajectory_errors(*pair) for pair in self.pairs]
        self.valid_steps = np.array(list(map(metric.count_valid_steps, self.errors)), np.intp)
        self.valid_times = step * self.valid_steps
        self.truth, self.forecast = truth, forecast = _subsample_to_common_step(truth, forecast)
        self.ensemble, member_count = None, forecast.member_count
        if self.pairs and is_ensemble_of_truth(truth, forecast):
            self.ensemble = compute_ensemble_scores(truth, self.pairs, member_count, step, units)

        lengths = [_count_finite_rows(rows) for rows in forecast.trajectories]
        self.divergences = {i: lengths[i] for i, n in enumerate(forecast.lengths) if lengths[i] < n}
        if diverged := [f"{index} at row {row}" for index, row in self.divergences.items()]:
            self.notes.append(
                f"{len(diverged)} of {len(lengths)} forecast trajectories diverged or turn to NaN "
                f"({', '.join(diverged[:10])}). The statistics cover only the rows before that."
            )
        indices = [index for index, length in enumerate(lengths) if length >= _MIN_ROWS]
        predicted = [forecast.trajectories[index][: lengths[index]] for index in indices]
        # Regimes are detected jointly; ``sources`` maps each of their trajectories to its side.
        self.sources = [("truth", index) for index in range(len(truth.lengths))]
        self.sources += [("forecast", index) for index in indices]
        self.statistics, self.sections = DataStatistics(truth), list[AttractorComparison]()
        combined = truth.replace_trajectories([*truth.trajectories, *predicted])
        self.regimes = detect_regimes(combined, self.statistics)
        if predicted and max(truth.lengths) >= _MIN_ROWS:
            self._add_sections(predicted)
        else:
            self.notes.append("There are too few rows for statistics.")

    def _add_sections(self, predicted: list[NDArray[Any]]) -> None:
        """Compare each variable in each regime that both sides visit, or else over all data."""
        truth, regimes, subsets = self.truth, self.regimes, {}
        sides = range(len(truth.lengths)), range(len(truth.lengths), len(self.sources))
        if (count := regimes.count) > 1:
            self.notes += [f"There are {count} regimes, and an average across them would fit none."]
            for regime, kind in enumerate(regimes.kinds):
                title = f"Regime {regime} ({kind})"
                shares = [self._describe_share(regime, side) for side in SIDES]
                self.notes.append(f"{title} is {' and '.join(shares)}.")
                if all(data := [regimes.data(regime, side) for side in sides]):
                    subsets[title] = data
        subsets = subsets or {"All data": [list(truth.trajectories), predicted]}
        variable_count = truth.grid.variable_count
        is_uniform = truth.is_uniform and self.forecast.is_uniform
        with progress.track_task("Comparing", len(subsets) * variable_count) as advance:
            for (title, data), index in product(subsets.items(), range(variable_count)):
                name = truth.get_variable_name(index)
                pair = [truth.replace_trajectories(side).select_variable(index) for side in data]
                heading = f"{title}, {name}" if variable_count > 1 else title
                self.sections.append(compare_attractors(heading, name, pair, is_uniform))
                advance(1)

    def _get_segments(self, side: str) -> list[Segment]:
        """Return the regime segments of "truth" or "forecast", with that side's indices."""
        labeled = ((*self.sources[s.trajectory], s) for s in self.regimes.segments)
        return [s._replace(trajectory=index) for source, index, s in labeled if source == side]

    def _describe_share(self, regime: int, side: str) -> str:
        indices, starts, stops, labels = np.array(self._get_segments(side)).T
        share = np.average(labels == regime, weights=stops - starts)
        spans = [f"{indices[i]} from row {starts[i]}" for i in np.flatnonzero(labels == regime)]
        listing = f" (trajectory {', '.join(spans[:6])}{', ...' * (len(spans) > 6)})"
        return f"{share:.0%} of the {side}{listing if regime and spans else ''}"

    @property
    def verdict(self) -> str:
        """The conclusion, in one sentence."""
        if self.divergences:
            return "The forecast diverged, or has missing values."
        expected, predicted = ({s.regime for s in self._get_segments(side)} for side in SIDES)
        if "steady" in (self.regimes.kinds[regime] for regime in predicted - expected):
            return "The forecast dies out, and the truth does not."
        if predicted - expected:
            return "The forecast visits a regime that the truth does not."
        verdicts = [row.verdict for section in self.sections for row in section.rows]
        if not (total := len(verdicts) - verdicts.count("unknown")):
            return "There is too little data to judge the statistics."
        if differing := verdicts.count("differs"):
            return f"Sampling does not explain the difference in {differing} of {total} statistics."
        if expected - predicted:
            return "The statistics agree, but the forecast misses a regime that the truth visits."
        return f"None of {total} statistics differs by clearly more than sampling explains."

    @property
    def valid_time_summary(self) -> str | None:
        """The mean valid time as a sentence; None if the two sides have no times in common."""
        if not len(times := self.valid_times):
            return None
        bound = "at least " if (self.valid_steps == list(map(len, self.errors))).any() else ""
        spread = f" ± {times.std():.2g} over {len(times)} trajectories" if len(times) > 1 else ""
        return f"Valid time: {bound}{times.mean():.4g} {self.units}{spread} (until {self.metric})."


def _subsample_to_common_step(truth: Dataset, forecast: Dataset) -> tuple[Dataset, ...]:
    """Subsample the side with the smaller ``dt``, so that a lag is the same time on both."""
    if not (dt := max(truth.dt or 0, forecast.dt or 0)):
        return truth, forecast
    datasets = []
    for dataset in (truth, forecast):
        stride = round(dt / (step := dataset.dt or dt))
        if not is_same_step(stride * step, dt):
            raise ChaoscastError(
                f"the truth has dt {truth.dt:g}, and the forecast {forecast.dt:g}: one must be a "
                "multiple of the other"
            )
        trajectories = tuple(rows[::stride] for rows in dataset.trajectories)
        datasets.append(replace(dataset, trajectories=trajectories, dt=dt))
    return tuple(datasets)


def _count_finite_rows(trajectory: NDArray[Any]) -> int:
    """Count the rows before the first that contains NaN or has overflowed."""
    for start, block in iterate_blocks(trajectory):
        if not (is_finite := (np.abs(flatten_rows(block)) < 1e30).all(axis=1)).all():
            return start + int(is_finite.argmin())
    return len(trajectory)
