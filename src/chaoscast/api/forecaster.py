"""The forecasting methods of ``Model``."""

from __future__ import annotations  # inspect.signature must not look up the typing-only names

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from chaoscast.api import filtering
from chaoscast.api import state as states
from chaoscast.api.options import ForecastOptions
from chaoscast.api.state import State
from chaoscast.backends.base import Backend, Engine
from chaoscast.backends.cpu.engine import CPU
from chaoscast.backends.factory import DeviceName, select_backend
from chaoscast.backends.rollout import Rollout
from chaoscast.data.dataset import FloatArray
from chaoscast.data.forced_trajectory import replace_values
from chaoscast.data.preprocessor import PreparedData, resample_dataset
from chaoscast.data.reading import Dims, SpacingLike
from chaoscast.diagnostics.evaluation import Evaluation, evaluate_with_baselines
from chaoscast.diagnostics.valid_time import (
    ErrorDefinition,
    ErrorMetric,
    TimeUnits,
    resolve_time_unit,
)
from chaoscast.errors import ChaoscastError, require_integer
from chaoscast.geometry.grid import Grid
from chaoscast.geometry.partition import get_partition
from chaoscast.io.atomic import PathLike
from chaoscast.io.data_writing import open_row_writer
from chaoscast.io.filter_state_file import FilterState
from chaoscast.io.model_file import ModelRecord
from chaoscast.runtime import memory, progress
from chaoscast.tuning.calibration import calibrate_errors

if TYPE_CHECKING:
    import xarray as xr

MAX_CHUNK_SIZE = 10**9


class Forecaster:
    """The base class of ``Model``. It keeps the weights as they were last packed for the CPU."""

    def __init__(self, record: ModelRecord) -> None:
        self._record, self._parameters = record, record.result.models[0]
        self._preprocessor, self._engine = record.preprocessor, dict[Grid, Engine]()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._record,)

    @cached_property
    def history_needed(self) -> int:
        """The fewest samples that synchronize the model."""
        validation, washout = self._record.result.validation, self._parameters.settings.washout
        # Forgetting the initial state more exactly than the model can predict gains nothing.
        tolerance = np.clip(validation.errors["model"][0] if validation else 0, 1e-4, 0.05)
        length = min(
            washout, self._parameters.reservoir.compute_memory_length(tolerance) or washout
        )
        base = self._parameters.base
        return max(
            length * bool(self._parameters.readout.any()),
            base.lag_count if base else 1,
        )

    def _compile_model(self, backend: Backend, grid: Grid) -> Engine:
        if backend is not CPU:
            return backend.compile_model(self._parameters, grid)
        engine = self._engine.get(grid) or CPU.compile_model(self._parameters, grid)
        self._engine = {grid: engine}
        return engine

    def _start_state(
        self,
        backend: Backend,
        history: PreparedData,
        member_count: int | None = None,
        seed: int = 0,
    ) -> State:
        dataset, grid, result = history.dataset, history.working_grid, self._record.result
        tile_count = get_partition(self._parameters.settings.tiling, grid).tile_count
        size = (
            16
            * len(dataset.lengths)
            * (member_count or 1)
            * tile_count
            * self._parameters.settings.size
        )
        memory.require_memory(size, "this batch", "use fewer members")
        engine, tails, metadata = self._compile_model(backend, grid), [], dataset.metadata
        for trajectory in dataset.trajectories:
            tail = np.asarray(trajectory[-(engine.memory_length or len(trajectory)) :])
            if len(tail) < self.history_needed:
                # A reservoir at rest is far from every training state; one that has read the first
                # row repeatedly is near them.
                tail = tail[np.maximum(np.arange(-2 * self.history_needed, 0), -len(tail))]
            tails.append(replace_values(trajectory, tail))
        histories = (
            tails
            if grid == dataset.grid
            else resample_dataset(dataset.replace_trajectories(tails), grid).trajectories
        )
        if member_count is None:
            return State(Rollout.start(engine, histories), history, metadata, self._preprocessor)
        metadata = tuple(entry.add_member_dim(member_count) for entry in metadata)
        engines = [engine, *(backend.compile_model(x, grid) for x in result.models[1:member_count])]
        if (errors := result.process_noise.errors) is None:
            errors = calibrate_errors(result.models, history.resample(), self.history_needed, 16)
        rollout = Rollout.start_ensemble(engines, histories, member_count, errors, seed)
        return State(rollout, history, metadata, self._preprocessor)

    def synchronise(
        self,
        history: Any,
        *,
        forcing: Any = None,
        members: int | None = None,
        seed: int = 0,
        dims: Dims = None,
        dt: float | None = None,
        spacing: SpacingLike = None,
        cold_start: bool = False,
        check_spacing: bool = True,
        client: Any = None,
        device: DeviceName = None,
        observation_noise: Any = None,
        positions: Any = None,
        filter_state: FilterState | None = None,
    ) -> State:
        """Drive the model with a history, and return the state from which a forecast starts.

        A history that has NaN or noise is read by the filter of ``assimilate``.

        Parameters
        ----------
        history : array, xarray or pandas object, list of these, or State
            Rows with time first, as in ``ESN.fit``. Several histories run as one batch.
        forcing : number, array, xarray or pandas object, list or dict, optional
            As in ``ESN.fit``. It covers the history and all steps to come.
        members : int, optional
            Make an ensemble of this size from each history.
        seed : int, default 0
            Fixes the ensemble's perturbations.
        dims, dt, spacing : optional
            The axis names, time step and grid spacing of a bare array, as in ``ESN.fit``.
        cold_start : bool, default False
            Accept a history shorter than ``history_needed``, and repeat its first row.
        check_spacing : bool, default True
            If False, a model that is tied to its grid accepts another spacing or domain.
        client : distributed.Client, optional
            Divide the members among the workers of a Dask cluster.
        device : {"cpu", "cuda"}, optional
            Where the forecast runs.
        observation_noise, positions : optional
            As in ``assimilate``. With ``observation_noise=0``, a complete history is not filtered.
        filter_state : FilterState, optional
            The filter that the history continues; see ``update_filter``.

        Returns
        -------
        State
        """
        if isinstance(history, State):
            if history.rollout.engine.parameters is not self._parameters:
                raise ChaoscastError("this state belongs to another model")
            if forcing is not None or members is not None:
                raise ChaoscastError("a state keeps the forcing and the members that it began with")
            if not (observation_noise is positions is filter_state is None):
                raise ChaoscastError(
                    "a state has read its history: it takes no observation_noise, positions or "
                    "filter_state"
                )
            if client is not None or device is not None:
                raise ChaoscastError("a state runs on the client or the device that it began on")
            return history
        members = None if members is None else require_integer("members", members)
        backend, seed = select_backend(client, device)[0], require_integer("seed", seed, 0)
        min_length = 0 if cold_start else self.history_needed
        if self._record.result.needs_filter or observation_noise is not None:
            min_length = filtering.MAX_FILTERED_HISTORY
        prepared, sensors = filtering.read_rows(
            self._preprocessor,
            history,
            "history",
            positions,
            forcing,
            dims,
            dt,
            spacing,
            check_spacing,
            min_length,
        )
        noise, grid = (
            filtering.read_noise(observation_noise, prepared.dataset),
            prepared.working_grid,
        )
        if prepared.dataset.has_missing and not self._record.result.needs_filter:
            prepared = filtering.drop_irrelevant_rows(
                prepared, self._compile_model(CPU, grid), noise
            )
        is_filtered = bool(prepared.dataset.has_missing or sensors or filter_state)
        if noise is not None:
            is_filtered |= bool(noise.any())
        elif not is_filtered and grid == prepared.dataset.grid:
            is_filtered = filtering.is_noisy(
                self._record, partial(self._compile_model, CPU, grid), prepared.dataset
            )
        if is_filtered:
            run = filtering.FilterRun(
                self._record,
                self._compile_model(CPU, grid),
                prepared,
                sensors,
                self.history_needed,
                noise,
                filter_state,
                seed=seed,
                max_length=None if filter_state else filtering.MAX_FILTERED_HISTORY,
            )
            rollout = run.start_rollout(self._compile_model(backend, grid), members, seed)
            metadata = tuple(
                x.add_member_dim(members) if members else x for x in prepared.dataset.metadata
            )
            return State(rollout, prepared, metadata, self._preprocessor)
        if (length := min(prepared.dataset.lengths)) < self.history_needed and not cold_start:
            has_gap = any(origin.first_row for origin in prepared.dataset.origins)
            raise ChaoscastError(
                f"the history has {length} samples{' since its last gap' * has_gap}, and the model "
                f"needs {self.history_needed} to synchronize: give more, or ask for a cold start"
            )
        return self._start_state(backend, prepared, members, seed)

    def _prepare_state(self, history: Any, steps: int, options: ForecastOptions) -> State:
        steps, state = require_integer("steps", steps), self.synchronise(history, **options)
        self._preprocessor.check_forcing(state.history, state.steps, steps)
        return state

    @overload
    def advance[T: (xr.DataArray, xr.Dataset, NDArray[Any])](
        self, history: T, steps: int, **options: Unpack[ForecastOptions]
    ) -> tuple[T, State]: ...
    @overload
    def advance(
        self, history: Any, steps: int, **options: Unpack[ForecastOptions]
    ) -> tuple[Any, State]: ...
    def advance(
        self, history: Any, steps: int, **options: Unpack[ForecastOptions]
    ) -> tuple[Any, State]:
        """Forecast, and return the state from which the forecast can be continued exactly.

        Parameters
        ----------
        history, steps, **options
            As in ``forecast``.

        Returns
        -------
        forecast : the type of ``history``
        state : State

        Examples
        --------
        >>> first, state = model.advance(history, 400)
        >>> rest = model.forecast(state, 400)
        """
        state = self._prepare_state(history, steps, options)
        row_count = states.count_members(state) * steps
        size = 8 * row_count * state.history.dataset.point_count
        memory.require_memory(size, "this forecast", "use stream or forecast_to_file")
        with progress.track_task("Forecasting", row_count) as report:
            rows, state = states.compute_anomalies(state, steps, report)
        return states.wrap_rows(rows, state), state

    @overload
    def forecast[T: (xr.DataArray, xr.Dataset, NDArray[Any])](
        self, history: T, steps: int, **options: Unpack[ForecastOptions]
    ) -> T: ...
    @overload
    def forecast(self, history: Any, steps: int, **options: Unpack[ForecastOptions]) -> Any: ...
    def forecast(self, history: Any, steps: int, **options: Unpack[ForecastOptions]) -> Any:
        """Predict the samples that follow a history.

        Parameters
        ----------
        history : array, xarray or pandas object, list of these, or State
            At least ``history_needed`` rows, time first. Several histories run as one batch.
            With NaN or noise, the forecast starts from the filtered state; see ``assimilate``.
        steps : int
            The number of samples to predict.
        **options
            The keywords of ``synchronise``, such as ``forcing`` and ``members``.

        Returns
        -------
        the type of ``history``
            ``steps`` rows in the history's units, with its labels and its times continued. Row 0
            follows the history's last row. An ensemble has a ``member`` dimension before time.

        Warns
        -----
        DivergenceWarning
            If a member diverges. It is NaN from there on.

        Examples
        --------
        >>> ensemble = model.forecast(data[-100:], steps=500, members=20)
        """
        return self.advance(history, steps, **options)[0]

    def stream(
        self,
        history: Any,
        steps: int,
        *,
        chunk: int | None = None,
        **options: Unpack[ForecastOptions],
    ) -> Iterator[Any]:
        """Forecast lazily, a chunk at a time.

        Parameters
        ----------
        history, steps, **options
            As in ``forecast``.
        chunk : int, optional
            Rows in each chunk, up to 10⁹. By default a chunk takes a few tens of megabytes.

        Returns
        -------
        iterator of the type of ``history``
            Consecutive parts of what ``forecast`` returns.
        """
        chunk = None if chunk is None else require_integer("chunk", chunk, 1, MAX_CHUNK_SIZE)
        start = self._prepare_state(history, steps, options)
        size = (
            8
            * states.count_members(start)
            * min(chunk or 1, steps)
            * start.history.working_grid.point_count
        )
        memory.require_memory(size, f"a chunk of {chunk} rows", "lower chunk")
        return (states.wrap_rows(*entry) for entry in states.iterate_anomalies(start, steps, chunk))

    def forecast_to_file(
        self, history: Any, steps: int, path: PathLike, **options: Unpack[ForecastOptions]
    ) -> State:
        """Write a forecast of any length to a file, atomically.

        Parameters
        ----------
        history, steps, **options
            As in ``forecast``, but not a list of histories.
        path : str or path
            Ends in .nc, .npy, .csv or .tsv.

        Returns
        -------
        State
            The state after the last row.
        """
        state = start = self._prepare_state(history, steps, options)
        if len(start.metadata) > 1:
            raise ChaoscastError("one file holds one array: stack the histories as trajectories")
        writer = open_row_writer(
            path, start.metadata[0], steps, start.steps, states.get_time_step(start)
        )
        with writer as write_rows, progress.track_task("Forecasting", steps) as report:
            for rows, state in states.iterate_anomalies(start, steps, None):
                write_rows(states.restore_rows(rows, state))
                report(rows.shape[1])
        states.warn_of_divergence(state, start.steps)
        return state

    def evaluate(
        self,
        test_data: Any,
        steps: int,
        *,
        starts: int = 100,
        history: int | None = None,
        definition: ErrorDefinition = "rmse",
        threshold: float | None = None,
        scale: float | None = None,
        units: TimeUnits | None = None,
        lyapunov_exponent: float | None = None,
        forcing: Any = None,
        dims: Dims = None,
        dt: float | None = None,
        spacing: SpacingLike = None,
        check_spacing: bool = True,
    ) -> Evaluation:
        """Forecast from many starts in data that the model has not seen, beside baselines.

        If the model has a seasonal cycle, the errors, σ and the baselines are of the anomalies.

        Parameters
        ----------
        test_data : array, xarray or pandas object, or list of these
        steps : int
            The length of each forecast.
        starts : int, default 100
            The number of evenly spaced forecasts.
        history : int, optional
            Samples before each start. By default all that the model remembers, up to 100, and at
            least ``history_needed``, or half of that if the data is too short otherwise.
        definition, threshold, scale, units, lyapunov_exponent : optional
            The error and the units of time, as in ``valid_time``.
        forcing, dims, dt, spacing, check_spacing : optional
            As in ``synchronise``.

        Returns
        -------
        Evaluation
            Errors of shape (start, lead) and valid times, for the model and each baseline.
        """
        prepared = self._preprocessor.preprocess_data(
            test_data, "the test data", "test", forcing, dims, dt, spacing, None, check_spacing
        )
        dataset, fitted_forcing = prepared.dataset, self._preprocessor.forcing
        fitted_forcing.warn_outside_range(
            fitted_forcing.compute_ranges(prepared.channels, dataset.lengths)
        )
        steps, starts = require_integer("steps", steps), require_integer("starts", starts)
        if history is None:
            memory_length = self._compile_model(CPU, prepared.working_grid).memory_length or 100
            available = max(dataset.lengths) - steps
            history = max(min(memory_length, 100, available), self.history_needed)
            # A long memory's history_needed is a worst case; half of it nearly synchronizes.
            if history > available and 2 * (shortened := 3 * available // 4) >= history:
                history = shortened
        history = require_integer("history", history)
        metric = ErrorMetric.from_definition(definition, threshold, scale, dataset)
        dt = dataset.dt or self._preprocessor.schema.dt
        step, unit_name = resolve_time_unit(units, dt, lyapunov_exponent, dataset.time_units)

        def forecast_batch(histories: Sequence[Any], step_count: int) -> dict[str, FloatArray]:
            batch = replace(dataset.replace_trajectories(histories), metadata=dataset.metadata)
            state = self._start_state(CPU, replace(prepared, dataset=batch))
            return {"model": states.compute_anomalies(state, step_count)[0]}

        errors = evaluate_with_baselines(forecast_batch, dataset, history, steps, starts, metric)
        valid_times = {name: step * metric.count_valid_steps(x) for name, x in errors.items()}
        return Evaluation(
            step * np.arange(1, steps + 1), errors, valid_times, unit_name, str(metric), history
        )
