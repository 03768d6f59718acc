"""An engine's state as one matrix, so that a filter can form linear combinations of members."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chaoscast.backends.base import Engine, RolloutInputs, RolloutState
from chaoscast.backends.cpu.engine import CPU
from chaoscast.backends.cpu.integrator import Integrator
from chaoscast.data.dataset import FloatArray
from chaoscast.data.forced_trajectory import ForcedTrajectory
from chaoscast.models.tendency import TendencyModel

_DIVERGENCE_RANGE_MULTIPLIER = 3.0


def _find_integrator(engine: Engine) -> Integrator | None:
    """The integrator, if it is the whole model. The engine's overhead is half of a small step."""
    parameters, settings = engine.parameters, engine.parameters.settings
    if (
        not isinstance(parameters.base, TendencyModel)
        or parameters.readout.any()
        or settings.bounded
    ):
        return None
    integrator = Integrator(parameters.base, engine.grid)
    return None if settings.conserve_mean and not integrator.conserves_mean else integrator


class StateSpace:
    """Maps a ``RolloutState`` to an ensemble (column, member) and back.

    The first ``point_count`` columns are the next row in the data's units. The others are the
    model's memory: reservoir nodes, the lags of a base model, and a conserved level.
    """

    def __init__(self, engine: Engine) -> None:
        parameters, self.engine, self.point_count = (
            engine.parameters,
            engine,
            engine.grid.point_count,
        )
        self.shift, self.scale = parameters.scaling.broadcast_to_points(self.point_count)
        self._basis = None if parameters.base else parameters.basis
        # Only the shapes, types and limits of this state are used.
        self._template = template = engine.synchronize_state(
            [self._attach_zero_forcing(self.shift[None])]
        )
        self.node_shape, self.lag_shape = template.reservoir.shape[1:], template.lags.shape[1:]
        self._has_level = bool(parameters.settings.conserve_mean and not parameters.base)
        sizes = self.point_count, math.prod(self.node_shape), math.prod(self.lag_shape)
        self._node_start, self._lag_start, self._level_start = np.cumsum(sizes).tolist()
        self.column_count = self._level_start + self._has_level
        self._integrator = _find_integrator(engine)
        low, high = parameters.value_range
        margin = _DIVERGENCE_RANGE_MULTIPLIER * (high - low)
        self._low, self._high = (
            (self.shift + self.scale * limit)[:, None] for limit in (low - margin, high + margin)
        )

    def replace_substeps(self, count: int | None) -> StateSpace:
        """The same space, in which a tendency takes another number of substeps."""
        parameters = self.engine.parameters
        if count is None or not isinstance(base := parameters.base, TendencyModel):
            return self
        base = replace(base, scheme=base.scheme._replace(substeps=count))
        return StateSpace(CPU.compile_model(replace(parameters, base=base), self.engine.grid))

    def _attach_zero_forcing(self, rows: FloatArray) -> Any:
        width = self.engine.grid.column_count - self.point_count
        if not width:
            return rows
        return ForcedTrajectory(rows, lambda steps: np.zeros((len(steps), width)), range(len(rows)))

    def pack_state(self, state: RolloutState) -> FloatArray:
        member_count = len(state.prediction)
        ensemble = np.empty((self.column_count, member_count))
        rows = state.prediction if self._basis is None else state.prediction @ self._basis.T
        ensemble[: self.point_count] = (rows * self.scale + self.shift).T
        if self.column_count > self.point_count:
            nodes, lags = (x.reshape(member_count, -1).T for x in (state.reservoir, state.lags))
            ensemble[self._node_start : self._lag_start] = nodes
            ensemble[self._lag_start : self._level_start] = lags
            ensemble[self._level_start :] = state.conserved_level
        return ensemble

    def unpack_state(self, ensemble: FloatArray, is_bounded: bool = False) -> RolloutState:
        """The state at step 0. Its members can diverge only if ``is_bounded``, as in a forecast."""
        members, template, count = ensemble.T, self._template, ensemble.shape[1]
        rows = (members[:, : self.point_count] - self.shift) / self.scale
        prediction = rows if self._basis is None else rows @ self._basis
        nodes = members[:, self._node_start : self._lag_start].reshape(count, *self.node_shape)
        lags = members[:, self._lag_start : self._level_start].reshape(count, *self.lag_shape)
        limits = np.empty((count, 2))
        limits[:] = template.limits[0] if is_bounded else (-1e30, 1e30)
        return template._replace(
            reservoir=np.ascontiguousarray(nodes, template.reservoir.dtype),
            prediction=np.ascontiguousarray(prediction, template.prediction.dtype),
            lags=np.ascontiguousarray(lags),
            conserved_level=members[:, -1].copy() if self._has_level else np.zeros(count),
            limits=limits,
            divergence_step=np.full(count, -1),
        )

    def advance_ensemble(self, ensemble: FloatArray, forcing: FloatArray) -> FloatArray:
        """One step. ``forcing`` (column,) belongs to the row that the ensemble holds."""
        if self._integrator:
            rows, inputs = (
                (ensemble.T - self.shift) / self.scale,
                forcing[None].repeat(ensemble.shape[1], 0),
            )
            return (self._integrator.predict_rows(rows, inputs) * self.scale + self.shift).T
        functions = (lambda _: forcing[None],) * ensemble.shape[1] if forcing.size else ()
        state = self.unpack_state(ensemble)
        return self.pack_state(self.engine.advance_state(state, 1, RolloutInputs(functions))[1])

    def find_diverged_members(self, ensemble: FloatArray) -> NDArray[np.bool_]:
        rows = ensemble[: self.point_count]
        return ~((rows >= self._low) & (rows <= self._high)).all(axis=0)
