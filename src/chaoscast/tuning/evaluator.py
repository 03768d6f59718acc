"""Scoring a trained candidate by its rollouts."""

import copy
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from chaoscast.backends.base import Engine
from chaoscast.backends.cpu.engine import CPU
from chaoscast.backends.rollout import Rollout, forecast_rows
from chaoscast.data.dataset import FloatArray, flatten_rows
from chaoscast.data.forced_trajectory import replace_values
from chaoscast.diagnostics.baselines import Baselines
from chaoscast.diagnostics.batch_means import compute_streaming_means
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.diagnostics.evaluation import ForecastWindows
from chaoscast.diagnostics.valid_time import ErrorMetric, get_area_weights
from chaoscast.models.parameters import ModelParameters
from chaoscast.models.tendency import TendencyModel
from chaoscast.training.recovery import hold_at_extremes
from chaoscast.tuning import holdout
from chaoscast.tuning.long_run import LongRunStatistics

UNSTABLE = -math.inf
_PERTURBATION = 0.03  # of each point's standard deviation
_RECOVERY_STEPS, _LONG_RUN_STEPS, _SATURATED_STEPS = 200, 5000, 20
_MAX_CHUNK_VALUES = 2**23
_MAX_GRID_VALUES = 2**20  # forecast for one score, on two axes or more
_MAX_SERIES_HISTORY = 300
_MAX_DETERMINISTIC_ERROR = 0.2  # after one step, in standard deviations
_MIN_ACTIVITY = 0.3  # of the data's quietest window, below which a rollout has died out
_MAX_CLIPPED_FRACTION = 0.2
_JACKKNIFE_GROUPS = 8
_RECORD_START_COUNT, _RECORD_STEPS = 128, 600
_LONG_RUN_COST, _EXACT_RUN_COST = 6e10, 1e10  # multiply-adds: under a second


class LongRunResult(NamedTuple):
    is_stable: bool
    step_count: int
    mismatch: float  # the worst statistic's error over its tolerance; NaN if unstable
    is_degenerate: bool = False  # it dies out where the data does not, or sticks at a bound

    @property
    def is_usable(self) -> bool:
        return self.is_stable and not self.is_degenerate


def weight_leads(lead_count: int) -> FloatArray:
    """Weights that give each octave of lead times the same share."""
    weights = 1 / np.arange(1, lead_count + 1)
    return weights / weights.sum()


def compute_loss(errors: FloatArray) -> float:
    """The log of the RMS error over starts, averaged over leads. It compares kinds of model."""
    squares = np.mean(np.minimum(errors, 5) ** 2, axis=0)
    return float(np.log(squares + 1e-24) @ weight_leads(len(squares))) / 2


def compute_skill(errors: FloatArray) -> float:
    """Minus the mean log error over starts and leads, with errors in standard deviations.

    For exponential error growth this rises with the valid time, but has far less variance. All
    errors above 1 count the same.
    """
    return float(-np.log(np.clip(errors, 1e-12, 1)).mean())


def choose_history_length(parameters: ModelParameters) -> int:
    """The history with which to validate a model whose memory is already fixed."""
    return max(parameters.settings.washout, parameters.base.lag_count if parameters.base else 1)


def compute_forecast_errors(
    engine: Engine, windows: ForecastWindows, metric: ErrorMetric
) -> FloatArray:
    """(start, lead)."""

    def forecast_batch(histories: Sequence[Any], step_count: int) -> dict[str, FloatArray]:
        return {"model": forecast_rows(engine, histories, step_count)}

    return windows.compute_errors(forecast_batch, metric)["model"]


class CandidateEvaluator:
    """Held-out forecast windows, and the tests that every candidate takes on them."""

    def __init__(
        self, statistics: DataStatistics, effort: int, seed: int, history_length: int | None = None
    ) -> None:
        self.dataset = dataset = statistics.dataset
        self.statistics, self._effort, self._seed = statistics, effort, seed
        # A field's state is all observed. A few series may hide one that only their past reveals.
        self.max_washout = (
            100
            if statistics.is_grid
            else int(np.clip(10 * statistics.correlation_time, 100, _MAX_SERIES_HISTORY))
        )
        if history_length is None:
            long_history = min(max(200, self.max_washout), max(dataset.lengths) // 4)
            history_length = 40 if statistics.is_grid else max(40, long_history)
        history_length = max(1, min(history_length, max(dataset.lengths) // 3))
        self.training, held_out = holdout.split_dataset(dataset, history_length)
        self._errors = WeakKeyDictionary[ModelParameters, FloatArray]()
        self.has_holdout = max(held_out.lengths) - history_length >= 4
        self._held_out_count = sum(length - history_length for length in held_out.lengths)
        self.is_scarce = self.has_holdout and self._held_out_count < 20
        if not self.has_holdout:  # stability can still be tested, from the training rows
            self.training = held_out = dataset
        is_grid, max_steps = statistics.is_grid, (max(held_out.lengths) - history_length) // 2
        step_count = max(4 * statistics.correlation_time + 4, 0 if is_grid else 24)
        step_count = max(1, min(step_count, 120, max_steps))
        # A wide field holds many independent patches, and needs fewer starts.
        lengths = statistics.correlation_lengths if is_grid else dataset.shape
        self.patch_count = math.prod(dataset.shape) / math.prod(max(1.0, 2 * x) for x in lengths)
        count = int(np.clip(600 / self.patch_count, 4, 64)) * min(effort, 2)
        if len(dataset.shape) > 1:
            count = min(
                count, max(4, _MAX_GRID_VALUES * effort // (step_count * dataset.point_count))
            )
        count *= 1 if is_grid else 2  # a few series are cheap to run, and vary most
        # Starts that are much closer than a correlation time repeat each other.
        count = min(count, max(32, 3 * self._held_out_count // statistics.correlation_time))
        self.windows = ForecastWindows.sample_evenly(held_out, history_length, step_count, count)
        self._metric = ErrorMetric("rmse", 0.5, statistics.scaling.scale, get_area_weights(dataset))

    def limit_cost(self, parameters: ModelParameters) -> CandidateEvaluator:
        """A copy with fewer and shorter windows, for a model that needs no close comparison."""
        step_budget = _EXACT_RUN_COST / 4 / self.compile_model(parameters).step_cost
        windows, limited = self.windows, copy.copy(self)
        count = int(np.clip(step_budget / windows.step_count, 2, min(32, len(windows.positions))))
        step_count = int(min(max(4, step_budget / count), windows.step_count))
        limited.windows = ForecastWindows.sample_evenly(
            windows.dataset, windows.history_length, step_count, count
        )
        limited._errors = WeakKeyDictionary()
        vars(limited).pop("baseline_errors", None)
        return limited

    def compile_model(self, parameters: ModelParameters) -> Engine:
        return CPU.compile_model(parameters, self.dataset.grid)

    def compute_errors(
        self, parameters: ModelParameters, engine: Engine | None = None
    ) -> FloatArray:
        """The RMS error (start, lead), in each point's standard deviations."""
        if parameters not in self._errors:
            engine = engine or self.compile_model(parameters)
            self._errors[parameters] = compute_forecast_errors(engine, self.windows, self._metric)
        return self._errors[parameters]

    def estimate_chance_gain(self, *errors: FloatArray) -> float:
        """The difference in loss between two models that chance and selection can explain."""
        groups = np.array_split(np.arange(len(errors[0])), min(_JACKKNIFE_GROUPS, len(errors[0])))
        if len(groups) < 2:
            return 0.5
        losses = np.array(
            [[compute_loss(np.delete(x, group, axis=0)) for x in errors] for group in groups]
        )
        standard_error = np.diff(losses).std() * math.sqrt(len(groups) - 1)
        # Starts within a correlation time of each other are not independent, as that assumes.
        sample_count = self._held_out_count / max(2, self.statistics.correlation_time)
        return float(max(2 * standard_error, 0.005 + 1 / sample_count))

    def is_deterministic(self, parameters: ModelParameters) -> bool:
        """Whether a model leaves so little unexplained that its rollout should stay active."""
        arrays = self.compute_errors(parameters), self.baseline_errors["persistence"]
        error, persistence_error = (float(np.median(errors[:, 0])) for errors in arrays)
        return bool(error < min(_MAX_DETERMINISTIC_ERROR, persistence_error / 4))

    @cached_property
    def baseline_errors(self) -> dict[str, FloatArray]:
        baselines = Baselines(self.training, self.windows.history_length)
        return self.windows.compute_errors(baselines.forecast, self._metric)

    @cached_property
    def _perturbed_histories(self) -> list[Any]:
        """Histories off the attractor: with white noise, and with more amplitude than usual."""
        histories = next(self.windows.iterate_batches())[0]
        histories = histories[
            :: max(1, len(histories) // int(np.clip(64 / self.patch_count, 2, 8)))
        ]
        rng, scaling = np.random.default_rng([self._seed, 3]), self.statistics.scaling
        values = np.array([flatten_rows(history) for history in histories])
        values += _PERTURBATION * scaling.scale * rng.normal(size=values.shape)
        # A record of a few dozen noisy snapshots has not sampled its extremes.
        is_undersampled = self.is_scarce and self.statistics.correlation_time < 5
        values[1::2] += (1.5 if is_undersampled else 3 * _PERTURBATION) * (
            values[1::2] - scaling.shift
        )
        values = np.where(self.dataset.grid.is_masked, 0, values)
        return list(map(replace_values, histories, values, strict=True))

    @cached_property
    def _saturated_histories(self) -> list[Any]:
        """Two histories that end held at the data's extremes, which a bounded model must leave."""
        history = self._perturbed_histories[0]
        rows = flatten_rows(max(self.dataset.trajectories, key=len)[-_LONG_RUN_STEPS:])
        held = hold_at_extremes(history, rows, self.statistics.scaling, _SATURATED_STEPS)
        return [replace_values(history, values) for values in held]

    def _list_histories(self, parameters: ModelParameters, max_count: int = 16) -> list[Any]:
        is_bounded = parameters.settings.bounded and not self.statistics.is_grid
        return self._perturbed_histories[:max_count] + (
            self._saturated_histories if is_bounded else []
        )

    @cached_property
    def _activity(self) -> tuple[int, float]:
        """A window length, and the data's smallest standard deviation in time over such windows."""
        rows = max(self.dataset.trajectories, key=len)[
            -max(50, _MAX_CHUNK_VALUES // 8 // self.dataset.point_count) :
        ]
        length = max(2, min(_LONG_RUN_STEPS // 10, len(rows) // 4))
        windows = flatten_rows(rows[len(rows) % length :]).reshape(
            -1, length, self.dataset.point_count
        )
        return length, float(self._measure_activity(windows).min())

    def _measure_activity(self, windows: FloatArray) -> FloatArray:
        return np.sqrt(np.mean(windows.var(axis=1) / self.statistics.scaling.scale**2, axis=1))

    def _has_died_out(self, rows: FloatArray) -> bool:
        """Whether any member of (member, step, point) ends up at rest."""
        length, min_activity = self._activity
        return bool(self._measure_activity(rows[:, -length:]).min() < _MIN_ACTIVITY * min_activity)

    def _is_stuck(self, parameters: ModelParameters, rows: FloatArray) -> bool:
        """Whether any member ends up held by a bound, more often than the data is."""
        length = self._activity[0]
        if not parameters.settings.bounded:
            return False
        # A rollout that would have diverged stays at a bound, or alternates between them.
        (low, high), scale_values = parameters.value_range, parameters.scaling.scale_values
        data = flatten_rows(max(self.dataset.trajectories, key=len)[-4 * length :])
        fraction, expected = (
            (np.abs(scale_values(x) - (low + high) / 2) > 0.4999 * (high - low))
            .any(axis=-1)
            .mean(axis=-1)
            for x in (rows[:, -length:], data)
        )
        return bool(fraction.max() > expected + _MAX_CLIPPED_FRACTION)

    def run_perturbed(self, engine: Engine) -> FloatArray | None:
        """Rollouts from perturbed histories, or None if any diverges or sticks at a bound.

        Rounding errors take long to grow along an unstable direction; a perturbation does not.
        """
        is_cheap = not (
            self.statistics.is_grid or engine.parameters.base or engine.parameters.physics
        )
        step_count = _RECOVERY_STEPS * (5 if is_cheap else 1)
        rollout, parts = Rollout.start(engine, self._list_histories(engine.parameters)), []
        for count in (step_count // 5, step_count - step_count // 5):  # most failures come early
            rows, rollout = rollout.advance(count, np.float32)
            if (rollout.divergence_step >= 0).any():
                return None
            parts.append(rows)
        rows = np.concatenate(parts, axis=1)
        return None if self._is_stuck(engine.parameters, rows) else rows

    def score_model(
        self, parameters: ModelParameters | None, check_stability: bool = True
    ) -> float:
        """The skill of its forecasts, halved if its rollouts die out; or UNSTABLE."""
        if parameters is None:
            return UNSTABLE
        engine = self.compile_model(parameters)
        if np.isinf(errors := self.compute_errors(parameters, engine)).any():
            return UNSTABLE
        if not check_stability:
            return self._compute_skill(errors)
        if (rows := self.run_perturbed(engine)) is None:
            return UNSTABLE
        can_die_out = self.statistics.is_grid or not self.is_deterministic(parameters)
        return self._compute_skill(errors) / (1 + (not can_die_out and self._has_died_out(rows)))

    def _compute_skill(self, errors: FloatArray) -> float:
        """The error of a few series is often near zero by chance, so starts are pooled first."""
        if not self.statistics.is_grid and len(errors) >= 4:
            errors = np.sqrt(
                np.mean(
                    np.minimum(errors[: len(errors) // 4 * 4], 2).reshape(4, -1, errors.shape[1])
                    ** 2,
                    axis=0,
                )
            )
        return compute_skill(errors)

    @cached_property
    def _long_run_statistics(self) -> LongRunStatistics:
        return LongRunStatistics(self.statistics)

    def _check_record_starts(self, engine: Engine) -> LongRunResult | None:
        """The failure, if any, of short runs from all over the record.

        A model's own attractor, and the held-out rows, can both miss a rare event.
        """
        length = self.windows.history_length
        windows = ForecastWindows.sample_evenly(self.dataset, length, 1, _RECORD_START_COUNT)
        for histories, _ in windows.iterate_batches():
            rows, rollout = Rollout.start(engine, histories).advance(_RECORD_STEPS, np.float32)
            if (steps := rollout.divergence_step[rollout.divergence_step >= 0]).size:
                return LongRunResult(False, int(steps.min()), math.nan)
            if self._is_stuck(engine.parameters, rows):
                return LongRunResult(True, _RECORD_STEPS, math.inf, is_degenerate=True)
        return None

    def check_long_run(
        self,
        parameters: ModelParameters,
        can_die_out: bool = True,
        errors: FloatArray | None = None,
    ) -> LongRunResult:
        """Run from perturbed histories for long, and compare the statistics with the data's.

        ``errors`` are drawn as process noise.
        """
        engine, statistics = self.compile_model(parameters), self._long_run_statistics
        is_checked = errors is None and not self.statistics.is_grid and parameters.readout.any()
        if is_checked and (failure := self._check_record_starts(engine)):
            return failure
        # A small system visits its rare states seldom, but it is also cheap to run for longer.
        affordable = _LONG_RUN_COST / (engine.step_cost * _LONG_RUN_STEPS)
        histories = self._list_histories(parameters, max(2, int(4 * affordable)))
        repeats = int(np.clip(affordable / len(histories), 1, 20)) * min(self._effort, 2)
        step_count = (1 if parameters.physics or parameters.base else repeats) * _LONG_RUN_STEPS
        recovery_steps = _RECOVERY_STEPS
        if isinstance(base := parameters.base, TendencyModel):
            budget = _EXACT_RUN_COST if base.is_exact else _LONG_RUN_COST * self._effort
            step_count = int(np.clip(budget / engine.step_cost / len(histories), 100, step_count))
            if base.is_exact:
                # The system's own equation need not recover from a perturbation, or stay active
                # after a transient, so it only has to stay bounded from the data's own states.
                histories = next(self.windows.iterate_batches())[0][: len(histories)]
                recovery_steps, can_die_out = 1, True
        rollout, is_stuck, has_died_out = Rollout.start(engine, histories), False, False
        if errors is not None:
            rollout = Rollout.start_ensemble([engine], histories, 1, errors, self._seed)
        rollout = rollout.advance(recovery_steps, np.float32)[1]
        value_count = step_count * len(histories) * self.dataset.point_count
        chunk_count = max(10, math.ceil(value_count / _MAX_CHUNK_VALUES))

        def iterate_series() -> Iterator[FloatArray]:
            nonlocal rollout, is_stuck, has_died_out
            for _ in range(chunk_count):
                rows, rollout = rollout.advance(max(step_count // chunk_count, statistics.lag + 1))
                if (rollout.divergence_step >= 0).any():
                    return
                is_stuck = is_stuck or self._is_stuck(parameters, rows)
                has_died_out = not can_die_out and self._has_died_out(rows)
                tails = rows[:, -_LONG_RUN_STEPS // 10 :]
                yield np.mean([statistics.compute_series(tail) for tail in tails], axis=0)

        means = compute_streaming_means(iterate_series())
        if (steps := rollout.divergence_step[rollout.divergence_step >= 0]).size:
            return LongRunResult(False, int(steps.min()), math.nan)
        return LongRunResult(
            True, step_count, statistics.compute_mismatch(means), is_stuck or has_died_out
        )
