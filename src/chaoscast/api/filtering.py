"""The path from a user's noisy or incomplete rows to a filter, and from that to a forecast."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from chaoscast.assimilation.climatology import Climatology
from chaoscast.assimilation.filter import EnsembleState, FilterProblem
from chaoscast.assimilation.noise import MIN_NOISE, bound_noise, measure_roughness
from chaoscast.assimilation.observations import (
    Observations,
    Sensors,
    assign_variables,
    get_regular_shape,
    read_observations,
)
from chaoscast.assimilation.smoother import Estimate
from chaoscast.backends.base import Engine
from chaoscast.backends.rollout import Rollout
from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows, wrap_dataset
from chaoscast.data.forced_trajectory import replace_values
from chaoscast.data.preprocessor import PreparedData, Preprocessor
from chaoscast.data.reading import Dims, SpacingLike
from chaoscast.data.sensor_input import SensorInput, infer_positions, read_sensors
from chaoscast.data.time_axis import format_label
from chaoscast.errors import ChaoscastError, require_number
from chaoscast.geometry.grid import MIN_GRID_POINTS
from chaoscast.geometry.partition import get_partition
from chaoscast.geometry.tiling import Tiling
from chaoscast.io.filter_state_file import FilterState
from chaoscast.io.model_file import ModelRecord
from chaoscast.runtime import memory, progress, threads
from chaoscast.tuning.assimilator import Assimilator, build_problem
from chaoscast.tuning.linear_assimilator import LinearAssimilator

MAX_FILTERED_HISTORY = 1000
_MAX_DETERMINISTIC_ERROR = 0.05  # in standard deviations, after one step
_CHECKED_ROWS = 100


def read_rows(
    preprocessor: Preprocessor,
    data: Any,
    role: Literal["history", "observations"],
    positions: Any = None,
    forcing: Any = None,
    dims: Dims = None,
    dt: float | None = None,
    spacing: SpacingLike = None,
    check_spacing: bool = True,
    min_length: int = 0,
) -> tuple[PreparedData, SensorInput | None]:
    """``preprocess_data``. Of sensors at positions, it is the empty field that is preprocessed."""
    name, schema, sensors = f"the {role}", preprocessor.schema, None
    if positions is None and hasattr(data, "coords"):
        # More points than that may be another domain, which some models can run on.
        is_tied = role == "observations" and not preprocessor.is_portable
        count = math.prod(schema.grid.shape)
        positions = infer_positions(
            data, schema, (count if is_tied else min(count, MIN_GRID_POINTS)) - 1
        )
    if positions is not None:
        sensors = read_sensors(data, positions, schema, name, dims, dt)
        data, dims, spacing = sensors.field, sensors.dims, None
    arguments = forcing, dims, dt, spacing, None, check_spacing, min_length
    return preprocessor.preprocess_data(data, name, role, *arguments), sensors


def drop_irrelevant_rows(
    prepared: PreparedData, engine: Engine, noise: FloatArray | None
) -> PreparedData:
    """Mark histories as complete if their NaN are further back than the model remembers."""
    dataset, length = prepared.dataset, engine.memory_length
    if length is None or (noise is not None and noise.any()):
        return prepared
    if not all(np.isfinite(x[-length:]).all() for x in dataset.trajectories):
        return prepared
    return replace(prepared, dataset=replace(dataset, has_missing=False))


def read_noise(noise: Any, dataset: Dataset) -> FloatArray | None:
    """A user's standard deviations as (variable,): one number, a sequence, or a mapping by name."""
    if noise is None:
        return None
    count = int(assign_variables(dataset).max()) + 1
    if isinstance(noise, Mapping) or hasattr(noise, "to_dict"):
        given = {str(name): value for name, value in dict(noise).items()}
        names = list(dataset.axis_labels.columns or [dataset.get_variable_name(0)])
        if set(given) != set(names):
            raise ChaoscastError(f"observation_noise has the names {list(given)}; expected {names}")
        noise = [given[name] for name in names]
    values = np.ravel(np.array(noise, object)).tolist()
    if len(values) not in (1, count):
        raise ChaoscastError(
            f"observation_noise has {len(values)} values; expected 1 or {count}, one per variable"
        )
    return np.resize([require_number("observation_noise", x, minimum=0) for x in values], count)


def is_noisy(record: ModelRecord, compile_model: Callable[[], Engine], dataset: Dataset) -> bool:
    """Whether complete histories have noise that a filter would remove. Clean ones cost little."""
    result, tail = record.result, dataset.trajectories[0][-_CHECKED_ROWS:]
    parameters = result.models[0]
    if not result.needs_filter:
        if result.observation_noise is not None:  # it has learned to read noisy rows
            return False
        error = result.validation.errors["model"][0] if result.validation else math.inf
        if error > _MAX_DETERMINISTIC_ERROR:
            return False
        threshold = max(MIN_NOISE, 3 * error) * float(parameters.scaling.scale.min())
        if measure_roughness(tail) < threshold:
            return False
    rows, variables = flatten_rows(tail), assign_variables(dataset)
    bound = bound_noise([rows], variables, get_regular_shape(dataset))
    if result.observation_noise is not None:
        return not (bound.std < 0.2 * result.observation_noise).all() and len(rows) > 1
    # Clean data can be as rough as noise, but the model then predicts it.
    scale = parameters.scaling.broadcast_to_points(dataset.point_count)[1]
    residuals = (
        compile_model().compute_residuals(replace_values(tail, rows))[len(rows) // 2 :] * scale
    )
    if not (bound.is_white.any() and residuals.size):
        return False
    misfit = np.sqrt(np.mean(np.nan_to_num(residuals) ** 2, axis=0))[bound.is_white[variables]]
    level = bound.std[variables][bound.is_white[variables]]
    std = max(np.ptp(parameters.value_range) / 6, 1e-300) * scale[bound.is_white[variables]]
    return bool(np.mean(misfit / level) > 0.5 and np.mean(level / std) > max(MIN_NOISE, 3 * error))


@dataclass(frozen=True, eq=False)
class FilterRun:
    """One call's observations, and the filter that reads them."""

    record: ModelRecord
    engine: Engine
    prepared: PreparedData
    sensor_input: SensorInput | None
    history_length: int
    noise: FloatArray | None = None
    start: FilterState | None = None
    member_count: int | None = None
    seed: int = 0
    max_length: int | None = None  # earlier rows are ignored

    def __post_init__(self) -> None:
        dataset = self.prepared.dataset
        if self.prepared.working_grid != dataset.grid:
            raise ChaoscastError(
                f"{dataset.name} has spacing {dataset.spacing}; assimilation requires the model's "
                f"spacing {self.record.preprocessor.schema.spacing}"
            )
        row_count = sum(min(x, self.max_length or x) for x in dataset.lengths)
        memory.require_memory(
            48 * row_count * dataset.point_count, "assimilation", "pass fewer rows"
        )
        if self.start is not None:
            self._check_continuation(self.start)

    def _check_continuation(self, start: FilterState) -> None:
        dataset = self.prepared.dataset
        if not isinstance(start, FilterState):
            raise ChaoscastError(f"filter_state must be a FilterState, not {type(start).__name__}")
        if start.model_checksum != self._checksum:
            raise ChaoscastError("filter_state belongs to another model or grid")
        if self.noise is not None or self.member_count is not None:
            raise ChaoscastError(
                "filter_state keeps the observation_noise and members it began with"
            )
        self._require_one_trajectory()
        if start.next_time and (axis := dataset.origins[0].time_axis):
            is_next = (actual := format_label(axis.times[0])) == start.next_time
            if not axis.is_in_days and self._time_step:
                is_next = (
                    abs(float(actual) - _parse_number(start.next_time)) < 0.1 * self._time_step
                )
            if not is_next:
                raise ChaoscastError(
                    f"{dataset.name} starts at time {actual}, and filter_state continues at "
                    f"{start.next_time}; give rows of NaN for times that were not observed"
                )

    def _require_one_trajectory(self) -> None:
        dataset = self.prepared.dataset
        if (count := len(dataset.trajectories)) != 1:
            raise ChaoscastError(
                f"a filter state follows one trajectory, and {dataset.name} has {count}, counting "
                "the parts between long gaps"
            )

    @property
    def _time_step(self) -> float | None:
        return self.record.preprocessor.schema.dt or self.prepared.dataset.dt

    @cached_property
    def _checksum(self) -> int:
        parameters = self.engine.parameters
        arrays = parameters.readout, parameters.scaling.scale, self.engine.grid.snapshot_shape
        coefficients = getattr(parameters.base, "coefficients", ())
        return zlib.crc32(b"".join(np.asarray(x, "<f8").tobytes() for x in (*arrays, coefficients)))

    @cached_property
    def _sensors(self) -> Sensors:
        sensors, grid = (
            Sensors.create_pointwise(assign_variables(self.prepared.dataset)),
            self.engine.grid,
        )
        if self.sensor_input is None:
            return sensors
        parameters = self.engine.parameters
        is_periodic = getattr(parameters.base, "is_periodic", ()) or (False,) * len(grid.shape)
        if isinstance(tiling := parameters.settings.tiling, Tiling) and not parameters.base:
            is_periodic = tuple(x.boundary == "periodic" for x in get_partition(tiling, grid).axes)
        return sensors.move_to_positions(self.sensor_input.indices, grid, is_periodic)

    @cached_property
    def _records(self) -> list[Observations]:
        dataset, rows = self.prepared.dataset, slice(self.max_length and -self.max_length, None)
        if self.sensor_input is None:
            return read_observations(
                dataset.replace_trajectories([x[rows] for x in dataset.trajectories])
            )
        # The field holds zeros less the trend and cycles, and ends with the sensors' last row.
        values = self.sensor_input.values[-sum(dataset.lengths) :]
        parts = np.split(values, np.cumsum(dataset.lengths)[:-1])
        return [
            Observations(
                part + self._sensors.observe_fields(np.nan_to_num(field).T).T, forcing
            ).select_rows(rows)
            for part, (field, forcing) in zip(parts, read_observations(dataset), strict=True)
        ]

    @cached_property
    def _problem(self) -> FilterProblem:
        dataset, start = self.prepared.dataset, self.start
        if not (start or any(np.isfinite(x.values).any() for x in self._records)):
            raise ChaoscastError(f"{dataset.name} holds only NaN; expected some observed values")
        return build_problem(
            self.engine,
            self.record.result.process_noise.errors,
            dataset,
            self._sensors,
            self._records,
            self.history_length,
            Climatology(start.climatology) if start else None,
        )

    @cached_property
    def _assimilator(self) -> Assimilator:
        if start := self.start:
            return Assimilator(self._problem, start.settings, start.observation_noise, start.seed)
        options = self.noise, self.record.result.observation_noise, self.member_count, self.seed
        return Assimilator.tune(self._problem, self.prepared.dataset, self._records, *options)

    @cached_property
    def _linear_assimilator(self) -> LinearAssimilator | None:
        if self.start or self.member_count:
            return None
        return LinearAssimilator.create(
            self._problem, self.prepared.dataset, self._records, self.noise
        )

    def _run_ensembles(
        self, has_std: bool, is_smoothed: bool
    ) -> list[tuple[Estimate, EnsembleState]]:
        start, row_count = (
            self.start.state if self.start else None,
            sum(self.prepared.dataset.lengths),
        )
        with (
            threads.limit_blas_threads(1),
            progress.track_task("Assimilating", row_count) as report,
        ):
            return [
                self._assimilator.estimate_rows(x, start, has_std, is_smoothed, report)
                for x in self._records
            ]

    def _wrap_estimates(self, estimates: list[Estimate]) -> tuple[Any, Any]:
        dataset, (means, stds) = self.prepared.dataset, zip(*estimates, strict=True)
        field = self.record.preprocessor.restore_dataset(replace(dataset, trajectories=means))
        std = None if stds[0] is None else wrap_dataset(replace(dataset, trajectories=stds))
        return wrap_dataset(field), std

    def estimate_field(self, has_std: bool, is_smoothed: bool) -> tuple[Any, Any]:
        """The field and its standard deviation or None, in the user's type."""
        if is_smoothed and (linear := self._linear_assimilator):
            estimates = [linear.estimate_rows(x, has_std, self.seed) for x in self._records]
        else:
            estimates = [estimate for estimate, _ in self._run_ensembles(has_std, is_smoothed)]
        return self._wrap_estimates(estimates)

    def update_state(self, is_smoothed: bool) -> tuple[Any, Any, FilterState]:
        """``estimate_field``, with a state that another call can continue."""
        self._require_one_trajectory()
        ((estimate, state),) = self._run_ensembles(True, is_smoothed)
        field, std = self._wrap_estimates([estimate])
        assimilator, axis, next_time = (
            self._assimilator,
            self.prepared.dataset.origins[0].time_axis,
            None,
        )
        if axis and self._time_step:
            next_time = format_label(axis.extrapolate_times(np.array([1]), self._time_step)[0])
        return (
            field,
            std,
            FilterState(
                state,
                assimilator.settings,
                assimilator.noise,
                assimilator.problem.climatology.states,
                assimilator.seed,
                self._checksum,
                next_time,
            ),
        )

    def _filter_history(
        self, trajectory: Any, record: Observations, has_members: bool
    ) -> FloatArray:
        """An ensemble (column, member) for the row after a history; or its mean alone."""
        start = self.start.state if self.start else None
        if linear := self._linear_assimilator:
            rows = linear.estimate_rows(
                record.select_rows(slice(-self.history_length - _CHECKED_ROWS, None))
            ).mean
        elif (
            has_members
            or start
            or self.sensor_input
            or self._assimilator.noise.any()
            or len(record.values) < self.history_length
        ):
            cycle = self._assimilator.run_filter(record, start)
            return self._assimilator.filter.advance_cycle(cycle, record.forcing[-1]).ensemble
        else:  # observed values are exact, so they drive the model with only the gaps filled
            rows = self._assimilator.estimate_rows(record)[0].mean
        state = self.engine.synchronize_state([replace_values(trajectory, rows)])
        return self._problem.space.pack_state(state)

    def start_rollout(self, engine: Engine, member_count: int | None, seed: int) -> Rollout:
        """The filter's mean after each history, or ``member_count`` draws from its ensemble."""
        trajectories, rng = self.prepared.dataset.trajectories, np.random.default_rng([seed, 5])
        with threads.limit_blas_threads(1):
            ensembles = [
                _draw_members(self._filter_history(*pair, bool(member_count)), member_count, rng)
                for pair in zip(trajectories, self._records, strict=True)
            ]
        state = self._problem.space.unpack_state(np.hstack(ensembles), is_bounded=True)
        histories = [x for x in trajectories for _ in range(member_count or 1)]
        errors = self.record.result.process_noise.errors if member_count else None
        return Rollout.resume(engine, state, histories, errors, seed)


def _parse_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _draw_members(ensemble: FloatArray, count: int | None, rng: np.random.Generator) -> FloatArray:
    """The mean, some of the members, or Gaussian draws if there are too few."""
    mean, available = ensemble.mean(axis=1, keepdims=True), ensemble.shape[1]
    if count is None:
        return mean
    if count <= available:
        return ensemble[:, rng.permutation(available)[:count]]
    return mean + (ensemble - mean) @ rng.normal(size=(available, count)) / math.sqrt(
        max(1, available - 1)
    )
