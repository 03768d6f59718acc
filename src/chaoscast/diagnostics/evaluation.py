"""Forecast errors over many starts, shared by the hyperparameter search and ``evaluate``."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from typing import Any, Self

import numpy as np

from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows
from chaoscast.diagnostics.baselines import MAX_ORDER, Baselines, find_period
from chaoscast.diagnostics.valid_time import ErrorMetric
from chaoscast.errors import ChaoscastError
from chaoscast.runtime import progress

ArraysByName = dict[str, FloatArray]
# Maps (histories, step_count) to forecasts that broadcast to (start, step, point).
Forecaster = Callable[[Sequence[Any], int], ArraysByName]
_BATCH_VALUES = 2**23


@dataclass(frozen=True, eq=False)
class ForecastWindows:
    """Start ``positions`` (trajectory index, first forecast row) with a history and a truth."""

    dataset: Dataset
    positions: list[tuple[int, int]]
    history_length: int
    step_count: int

    @classmethod
    def sample_evenly(cls, dataset: Dataset, history: int, steps: int, count: int) -> Self:
        """Select up to ``count`` distinct starts, evenly spaced over all trajectories."""
        start_counts = np.array([max(0, n - history - steps + 1) for n in dataset.lengths])
        if not start_counts.any():
            raise ChaoscastError(
                f"the data is too short: the longest trajectory has {max(dataset.lengths)} rows; "
                f"expected at least {history + steps} (history={history} + steps={steps})"
            )
        count, ends = min(count, int(start_counts.sum())), np.cumsum(start_counts)
        offsets = (2 * np.arange(count) + 1) * ends[-1] // (2 * count)
        indices = np.searchsorted(ends, offsets, side="right")
        rows = offsets - (ends - start_counts)[indices] + history
        return cls(dataset, list(zip(indices.tolist(), rows.tolist(), strict=True)), history, steps)

    def iterate_batches(self) -> Iterator[tuple[list[Any], FloatArray]]:
        """Yield (histories, truths) in batches of about ``_BATCH_VALUES`` values."""
        dataset, history, steps = self.dataset, self.history_length, self.step_count
        batch_size = max(1, _BATCH_VALUES // ((history + steps) * dataset.point_count))
        for batch in batched(self.positions, batch_size, strict=False):
            windows = [dataset.trajectories[i][row - history : row + steps] for i, row in batch]
            truths = np.array([flatten_rows(window[history:]) for window in windows])
            yield [window[:history] for window in windows], truths

    def compute_errors(self, forecaster: Forecaster, metric: ErrorMetric) -> ArraysByName:
        """Return the errors (start, step) of each forecast that ``forecaster`` returns."""
        errors: dict[str, list[FloatArray]] = {}
        for histories, truths in self.iterate_batches():
            for name, forecast in forecaster(histories, self.step_count).items():
                errors.setdefault(name, []).append(metric.compute_errors(truths, forecast))
        return {name: np.concatenate(batches) for name, batches in errors.items()}


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Scores of a model and its baselines from the same starts, from `Model.evaluate`.

    The dictionary keys are "model", "persistence", "climatology", "autoregression", "linear inverse
    model" and, if the data has a period, "seasonal persistence".

    Attributes
    ----------
    lead : ndarray of shape (lead,)
        The lead times, in `units`.
    errors : dict of str to ndarray of shape (start, lead)
        The normalized errors; infinite after a forecast diverges.
    valid_times : dict of str to ndarray of shape (start,)
        The valid times, in `units`.
    units : str
        The name of the time unit.
    criterion : str
        The condition that ends the valid time.
    history : int
        The number of samples before each start that the model is given.
    """

    lead: FloatArray
    errors: ArraysByName
    valid_times: ArraysByName
    units: str
    criterion: str
    history: int

    @property
    def median_errors(self) -> ArraysByName:
        """The median error over the starts, of shape (lead,). Diverged forecasts rank last."""
        return {name: np.quantile(e, 0.5, 0, method="higher") for name, e in self.errors.items()}

    @property
    def diverged(self) -> int:
        """The number of model forecasts that diverged."""
        return int(np.isinf(self.errors["model"][:, -1]).sum())

    @property
    def censored(self) -> int:
        """The number of model forecasts that are still valid at the last lead."""
        return int((self.valid_times["model"] >= self.lead[-1]).sum())

    def __repr__(self) -> str:
        times = self.valid_times
        lines = [
            f"Valid time in {self.units} ({self.criterion}), mean ± standard deviation of "
            f"{len(times['model'])} starts, each after {self.history} samples:",
            *(f"  {name:<21}{t.mean():8.4g} ± {t.std():.2g}" for name, t in times.items()),
            f"  {self.diverged} runs diverged, and {self.censored} were valid to the end.",
        ]
        return "\n".join(lines)


def evaluate_with_baselines(
    model: Forecaster, dataset: Dataset, history: int, steps: int, count: int, metric: ErrorMetric
) -> ArraysByName:
    """Return the errors (start, step) of the model and of the baselines, from ``count`` starts.

    A model file contains no data, so the baselines are fitted to ``dataset`` by two-fold
    cross-validation: each half of the starts uses only the rows outside that half.
    """

    def forecast_all(baselines: Baselines, histories: Sequence[Any], steps: int) -> ArraysByName:
        forecasts = model([rows[-history:] for rows in histories], steps)
        advance(len(histories))
        return forecasts | baselines.forecast(histories, steps)

    # Every start needs one period of history, which may take up to half of the possible starts.
    period = find_period(dataset, max(0, max(dataset.lengths) - steps) // 2)
    history_length = max(history, min(MAX_ORDER, max(dataset.lengths) - steps), period or 0)
    windows = ForecastWindows.sample_evenly(dataset, history_length, steps, count)
    middle, folds, trajectories = len(windows.positions) // 2, [], dataset.trajectories
    with progress.track_task("Evaluating", len(windows.positions)) as advance:
        for positions in filter(None, (windows.positions[:middle], windows.positions[middle:])):
            (first, start), (last, stop) = positions[0], positions[-1]
            before = [*trajectories[:first], trajectories[first][:start]]
            after = [trajectories[last][stop + steps :], *trajectories[last + 1 :]]
            training = dataset.replace_trajectories(list(filter(len, before + after)))
            baselines = Baselines(training, min(history_length, MAX_ORDER), period)
            forecast = partial(forecast_all, baselines)
            folds.append(replace(windows, positions=positions).compute_errors(forecast, metric))
    return {name: np.concatenate([fold[name] for fold in folds]) for name in folds[0]}
