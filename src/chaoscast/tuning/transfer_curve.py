"""Forecast quality against the amount of new data, with and without transfer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from chaoscast.backends.residual import encode_dataset
from chaoscast.data.dataset import Dataset, FloatArray
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.diagnostics.evaluation import ForecastWindows
from chaoscast.diagnostics.valid_time import ErrorMetric
from chaoscast.errors import ChaoscastError
from chaoscast.models.parameters import ModelParameters
from chaoscast.models.tendency import TendencyModel
from chaoscast.runtime import progress
from chaoscast.training.online import OnlineRegression
from chaoscast.training.readout import extend_model
from chaoscast.tuning import holdout
from chaoscast.tuning.base_transfer import adapt_base_model, is_base_only
from chaoscast.tuning.candidates import compute_min_penalty
from chaoscast.tuning.evaluator import (
    CandidateEvaluator,
    choose_history_length,
    compute_forecast_errors,
)

_PENALTY_MULTIPLIERS = (1, 1e2, 1e4, 1e6, 1e8, 1e11, 1e14)


@dataclass(frozen=True, eq=False)
class TransferCurve:
    """The result of ``Model.transfer_curve``.

    Attributes
    ----------
    amounts : tuple of int
        The numbers of new snapshots.
    valid_times : dict of str to ndarray, shape (amount, start)
        For "transfer", "from scratch" and "no transfer".
    diverged : dict of str to list of int
        For each amount, the forecasts that diverged. They are included in the valid times.
    units : str
        The units of the valid times.
    longest : float
        The length of each forecast, which no valid time can exceed.
    """

    amounts: tuple[int, ...]
    valid_times: dict[str, FloatArray]
    diverged: dict[str, list[int]]
    units: str
    longest: float

    def __repr__(self) -> str:
        start_count = self.valid_times["transfer"].shape[1]
        lines = [
            f"Valid time in {self.units}, mean ± standard deviation of {start_count} held-out "
            f"starts, of at most {self.longest:.4g}. * marks runs that diverged.",
            f"{'snapshots':>10}" + "".join(f"{name:>20}" for name in self.valid_times),
        ]
        for row, amount in enumerate(self.amounts):
            cells = (
                f"{times[row].mean():.4g} ± {times[row].std():.2g}"
                + "*" * (self.diverged[name][row] > 0)
                for name, times in self.valid_times.items()
            )
            lines.append(f"{amount:>10}" + "".join(f"{cell:>20}" for cell in cells))
        return "\n".join(lines)


def _reset_weights(model: ModelParameters) -> ModelParameters:
    """The same components and lags, with zero coefficients and a zero readout."""
    if isinstance(base := model.base, TendencyModel):
        return replace(model, base=base.replace_terms({}), readout=0 * model.readout)
    assert base
    prior = base.autoregression
    zeros = prior._replace(diagonal=0 * prior.diagonal, weights=0 * prior.weights)
    return replace(model, base=replace(base, autoregression=zeros), readout=0 * model.readout)


def compute_transfer_curve(
    source: ModelParameters,
    dataset: Dataset,
    amounts: Sequence[int] | None,
    step_count: int | None,
    start_count: int,
    metric: ErrorMetric,
    time_unit: tuple[float, str],
    steps_per_year: float | None,
) -> TransferCurve:
    """Scored on the last fifth of the data. The fifth before that chooses each penalty."""
    settings = replace(source.settings, stride=1)
    has_coefficients = settings.linear or settings.tendency
    history_length = min(choose_history_length(source), max(1, max(dataset.lengths) // 10))
    remainder, test = holdout.split_dataset(dataset, history_length)
    evaluator = CandidateEvaluator(DataStatistics(remainder), 1, settings.seed, history_length)
    training, max_steps = evaluator.training, max(test.lengths) - history_length
    if not evaluator.has_holdout or max_steps < 4:
        raise ChaoscastError("the new data is too short to hold any out for a curve")
    total = sum(training.lengths)
    default_amounts = [n for k in range(6) if (n := total // 3**k) > 3 * history_length + 9]
    amounts = sorted(set(amounts or default_amounts))
    if not amounts or amounts[-1] > total:
        raise ChaoscastError(f"the amounts must be within the {total} snapshots not held out")
    step_count = step_count or min(1000, 3 * max_steps // 4)
    windows = ForecastWindows.sample_evenly(test, history_length, step_count, start_count)
    regression = OnlineRegression(replace(source, settings=settings), dataset.grid)

    def compute_errors(model: ModelParameters) -> FloatArray:
        return compute_forecast_errors(evaluator.compile_model(model), windows, metric)

    def fit_models(used: Dataset, has_prior: bool) -> Iterator[ModelParameters | None]:
        sums = regression
        if has_coefficients:  # the readout's targets change with the coefficients
            start = sums.source if has_prior else _reset_weights(sums.source)
            start = adapt_base_model(start, used, None, steps_per_year)[0]
            if is_base_only(start):
                return iter([start])
            sums = OnlineRegression(start, dataset.grid)
            for index, length in enumerate(used.lengths):
                sums.add_rows(used, index, range(settings.washout, length - 1))
        penalty = compute_min_penalty(settings, encode_dataset(source.base, settings.tiling, used))
        return (sums.solve_model(penalty * x, has_prior) for x in _PENALTY_MULTIPLIERS)

    errors: dict[str, list[FloatArray]] = {"transfer": [], "from scratch": []}
    with progress.track_task("Transfer curve", len(amounts)) as report:
        for previous, amount in zip([0, *amounts], amounts, strict=False):
            parts = []
            for index, offset in enumerate(accumulate(training.lengths[:-1], initial=0)):
                parts.append(training.trajectories[index][: max(0, amount - offset)])
                first = max(settings.washout, previous - offset - 1)
                if not has_coefficients:
                    regression.add_rows(training, index, range(first, len(parts[-1]) - 1))
            used = training.replace_trajectories([part for part in parts if len(part)])
            for name, curve in errors.items():
                solved = fit_models(used, name == "transfer")
                models = (extend_model(model, used) for model in solved if model)
                best = max(
                    models,
                    key=lambda x: (evaluator.score_model(x), evaluator.score_model(x, False)),
                )
                curve.append(compute_errors(best))
            report(1)
    errors["no transfer"] = [compute_errors(regression.source)] * len(amounts)
    step, units = time_unit
    return TransferCurve(
        tuple(amounts),
        {name: step * metric.count_valid_steps(np.array(curve)) for name, curve in errors.items()},
        {name: [int(np.isinf(x[:, -1]).sum()) for x in curve] for name, curve in errors.items()},
        units,
        step * step_count,
    )
