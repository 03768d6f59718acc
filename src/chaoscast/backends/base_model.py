"""The engine of a model with a base model: next = base model + reservoir readout."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from chaoscast.backends.base import Array, RolloutInputs, RolloutState, repeat_on_grid
from chaoscast.backends.cpu.packing import compute_conserved_direction
from chaoscast.backends.residual import TendencySpace, create_residual_space
from chaoscast.data.dataset import FloatArray, flatten_rows
from chaoscast.data.forced_trajectory import ForcedTrajectory, get_forcing_values
from chaoscast.geometry.grid import Grid
from chaoscast.models.parameters import ModelParameters
from chaoscast.runtime import threads
from chaoscast.runtime.progress import ProgressCallback, ignore_progress

_CHUNK_VALUES, _MAX_CHUNK_STEPS = 2**20, 256
_PYTHON_STEP_COST = 3e6  # the multiply-adds that take as long as one step's Python calls


class BaseModelEngine:
    """See ``Engine``. It wraps the reservoir's ``CpuEngine``, or None for a zero readout."""

    def __init__(self, parameters: ModelParameters, grid: Grid, reservoir: Any) -> None:
        assert parameters.base
        self.parameters, self.grid, self._reservoir = parameters, grid, reservoir
        self._space = space = create_residual_space(
            parameters.base, parameters.settings.tiling, grid
        )
        self._clip_range = parameters.value_range if parameters.settings.bounded else None
        self._shift, self._scale = parameters.scaling.broadcast_to_points(grid.point_count)
        length = reservoir.memory_length if reservoir else 1
        self.memory_length = length and max(length, parameters.base.lag_count)
        self._integrator = space.integrator if isinstance(space, TendencySpace) else None
        self._conserved_direction = None
        if parameters.settings.conserve_mean and (
            reservoir or not (self._integrator and self._integrator.conserves_mean)
        ):
            self._conserved_direction = compute_conserved_direction(parameters, grid)
        self._is_compiled = self._integrator and not reservoir and self._conserved_direction is None
        self.step_cost = sum(x.step_cost for x in (reservoir, self._integrator) if x)
        self.step_cost += 0 if self._is_compiled else _PYTHON_STEP_COST

    def __reduce__(self) -> tuple[Any, ...]:
        return BaseModelEngine, (self.parameters, self.grid, self._reservoir)

    def _read_trajectories(self, trajectories: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
        """The scaled rows, their lags, the base model's predictions, and the reservoir's inputs."""
        space, edges = self._space, np.cumsum([len(x) for x in trajectories[:-1]], dtype=int)
        rows = (np.concatenate([flatten_rows(x) for x in trajectories]) - self._shift) / self._scale
        forcing = np.concatenate([get_forcing_values(x) for x in trajectories])
        parts = np.split(rows, edges)
        windows = [space.build_windows(part) for part in parts]
        predictions = space.predict_trajectories(parts, windows, np.split(forcing, edges))
        inputs = space.encode_forcing(forcing, predictions - rows)
        arrays = (np.split(x, edges) for x in (predictions, space.encode_rows(rows), inputs))
        for part, lags, predicted, values, columns in zip(parts, windows, *arrays, strict=True):
            yield (
                part,
                lags,
                predicted,
                ForcedTrajectory(values, columns.__getitem__, range(len(part))),
            )

    def _restore_mean(self, predictions: FloatArray, rows: FloatArray) -> FloatArray:
        if (direction := self._conserved_direction) is None:
            return predictions
        return (
            predictions - np.einsum("rp,p->r", predictions - rows, direction)[:, None] * direction
        )

    def synchronize_state(self, histories: Sequence[Any]) -> RolloutState:
        tails = self._read_trajectories([x[-(self.memory_length or len(x)) :] for x in histories])
        rows, windows, predictions, encoded = zip(*tails, strict=True)
        last_rows, lags, prediction = (
            np.array([x[-1] for x in arrays]) for arrays in (rows, windows, predictions)
        )
        nodes, limits = np.zeros((len(rows), 0, 0)), np.tile([-np.inf, np.inf], (len(rows), 1))
        if self._reservoir:
            state = self._reservoir.synchronize_state(encoded)
            nodes = state.reservoir
            prediction += self._space.decode_rows(state.prediction)
        if self._reservoir or self._integrator:  # a linear model alone is stable by construction
            minimum, maximum = self.parameters.value_range
            low, high = np.array([(min(minimum, x.min()), max(maximum, x.max())) for x in rows]).T
            limits = np.column_stack([2 * low - high, 2 * high - low])
        prediction = self._restore_mean(prediction, last_rows)
        return RolloutState(
            nodes, prediction, lags, np.zeros(len(rows)), limits, np.full(len(rows), -1)
        )

    def compute_residuals(self, trajectory: Any) -> FloatArray:
        rows, _, predictions, encoded = next(self._read_trajectories([trajectory]))
        predictions = predictions[:-1]
        if self._reservoir:
            corrections = self._reservoir.compute_residuals(encoded) + encoded.values[1:]
            predictions = predictions + self._space.decode_rows(corrections)
        return self._restore_mean(predictions, rows[:-1]) - rows[1:]

    def project_errors(self, errors: FloatArray) -> FloatArray:
        return repeat_on_grid(errors, self.parameters.grid, self.grid)

    def advance_state(
        self,
        state: RolloutState,
        step_count: int,
        inputs: RolloutInputs,
        dtype: DTypeLike = np.float64,
        report: ProgressCallback = ignore_progress,
    ) -> tuple[Array, RolloutState]:
        member_count, point_count = state.prediction.shape
        rows = np.empty((member_count, step_count, point_count), dtype)
        chunk_size = int(np.clip(_CHUNK_VALUES // state.prediction.size, 1, _MAX_CHUNK_STEPS))
        with np.errstate(all="ignore"), threads.limit_blas_threads(1):
            for offset in range(0, step_count, chunk_size):
                scaled, state = self._advance_chunk(
                    state, min(chunk_size, step_count - offset), inputs
                )
                rows[:, offset : offset + chunk_size] = scaled * self._scale + self._shift
                report(member_count * scaled.shape[1])
        return rows, state

    def _advance_chunk(
        self, state: RolloutState, step_count: int, inputs: RolloutInputs
    ) -> tuple[Array, RolloutState]:
        """The next scaled rows, and the state after them."""
        members, steps = slice(None), state.step + np.arange(step_count)
        (member_count, lag_count, _), nodes, prediction = (
            state.lags.shape,
            state.reservoir,
            state.prediction,
        )
        rows = np.zeros((member_count, step_count, self.grid.point_count))
        forcing = inputs.evaluate_forcing(members, steps) if inputs.forcing else rows[..., :0]
        if inputs.errors is not None:
            rows += inputs.draw_perturbations(members, steps)
        series = np.pad(state.lags, [(0, 0), (0, step_count), (0, 0)])
        if self._integrator and self._is_compiled:
            prediction = self._integrator.advance_rows(prediction, rows, forcing, self._clip_range)
        for step in range(0 if self._is_compiled else step_count):
            row = rows[:, step]
            row += prediction if self._clip_range is None else prediction.clip(*self._clip_range)
            series[:, lag_count + step] = self._space.project_rows(row)
            prediction = self._space.predict_rows(
                row, series[:, step + 1 : step + 1 + lag_count], forcing[:, step]
            )
            if self._reservoir:
                nodes, correction = self._reservoir.update_reservoir(
                    nodes,
                    self._space.encode_rows(row),
                    self._space.encode_forcing(forcing[:, step], prediction - row),
                )
                prediction += self._space.decode_rows(correction)
            prediction = self._restore_mean(prediction, row)
        low, high = state.limits.T[..., None, None]
        is_outside = ~((rows >= low) & (rows <= high)).all(axis=2)
        first_outside = np.where(is_outside.any(axis=1), state.step + is_outside.argmax(axis=1), -1)
        divergence = np.where(state.divergence_step < 0, first_outside, state.divergence_step)
        rows[(divergence[:, None] >= 0) & (steps >= divergence[:, None])] = np.nan
        lags, step = series[:, step_count:], state.step + step_count
        return rows, state._replace(
            reservoir=nodes, prediction=prediction, lags=lags, divergence_step=divergence, step=step
        )
