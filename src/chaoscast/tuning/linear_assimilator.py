"""When the variational smoother replaces the ensemble, and with what noise."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from chaoscast.assimilation.filter import FilterProblem
from chaoscast.assimilation.noise import bound_noise
from chaoscast.assimilation.observations import Observations, get_regular_shape
from chaoscast.assimilation.smoother import Estimate
from chaoscast.assimilation.variational import MAX_POINTS, VariationalSmoother, estimate_covariance
from chaoscast.backends.rollout import Rollout
from chaoscast.data.dataset import Dataset, FloatArray
from chaoscast.data.forced_trajectory import ForcedTrajectory
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.models.linear import LinearModel
from chaoscast.runtime import threads
from chaoscast.tuning import filter_search
from chaoscast.tuning.linear_search import LinearSearch

_MIN_RELATIVE_ERROR = 0.25  # of one step, above which a linear approximation loses little
_CHECKED_ROWS, _WITHHELD_SHARE, _MIN_WITHHELD_COUNT = 100, 0.1, 50
_MIN_POINTS, _RUN_COUNT, _RUN_LENGTH = 32, 8, 400


def suits_variational_smoother(problem: FilterProblem) -> bool:
    """Whether the model is dominated by its process noise, and too large for an exact ensemble."""
    space = problem.space
    is_linear = isinstance(space.engine.parameters.base, LinearModel)
    error = np.mean(
        filter_search.compute_process_std(problem) / filter_search.compute_climate_std(problem)
    )
    return bool(
        (is_linear or (space.point_count > _MIN_POINTS and error > _MIN_RELATIVE_ERROR))
        and problem.sensors.matrix is None
        and space.point_count <= MAX_POINTS
        and filter_search.is_stochastic(problem)
        and filter_search.count_exact_members(problem) is None
    )


def _linearize_model(
    problem: FilterProblem, dataset: Dataset, forcing: FloatArray
) -> tuple[LinearModel, FloatArray] | None:
    """A linear model of runs of the model with its noise, and its scaled errors on them."""
    space, grid = problem.space, dataset.schema.grid
    state = space.unpack_state(problem.climatology.states[:, -_RUN_COUNT:], is_bounded=True)
    history = ForcedTrajectory(forcing[:0], lambda steps: forcing[steps % len(forcing)], range(0))
    histories = [history if forcing.size else None] * _RUN_COUNT
    rows = Rollout.resume(space.engine, state, histories, problem.errors).advance(_RUN_LENGTH)[0]
    runs = [x[np.isfinite(x).all(axis=1)] for x in rows]
    if not (runs := [x for x in runs if len(x) > _RUN_LENGTH // 8]):
        return None
    simulated = dataset.replace_trajectories([x.reshape(-1, *grid.snapshot_shape) for x in runs])
    statistics = DataStatistics(replace(simulated, grid=grid, has_missing=False))
    base = LinearSearch(statistics, {"linear": True}, None, 2).fit_model()
    errors = [
        (base.predict_rows(x, base.build_windows(x), x[:, :0])[:-1] - x[1:])[base.lag_count :]
        for x in map(base.scaling.scale_values, runs)
    ]
    return base, np.concatenate(errors)


class LinearAssimilator:
    """``noise`` is (variable,). By default, it is the white noise that the model's errors lack."""

    def __init__(
        self,
        problem: FilterProblem,
        dataset: Dataset,
        records: Sequence[Observations],
        noise: FloatArray | None,
        base: LinearModel,
        errors: FloatArray,
    ) -> None:
        variables, self._is_masked = problem.sensors.variables, dataset.grid.is_masked
        self._shift, self._scale = base.scaling.broadcast_to_points(len(variables))
        self._forcing_count = len(base.forcing_basis)
        if noise is None:
            shape = get_regular_shape(dataset)
            observed = bound_noise([x.values for x in records], variables, shape)
            own = bound_noise([errors * self._scale], variables, shape).std
            excess = observed.std**2 - own**2
            noise = np.sqrt(np.where(observed.is_white & (excess > own**2), excess, 0))
        covariance = estimate_covariance(errors, problem.geometry)
        self._noise = noise[variables] / self._scale
        self._smoother = VariationalSmoother(base, covariance, self._noise)

    @classmethod
    def create(
        cls,
        problem: FilterProblem,
        dataset: Dataset,
        records: Sequence[Observations],
        noise: FloatArray | None,
    ) -> Self | None:
        """None unless it suits the problem. A model without a linear base model is linearized."""
        if not suits_variational_smoother(problem):
            return None
        base, errors = problem.space.engine.parameters.base, problem.errors
        if isinstance(base, LinearModel) and errors is not None:
            return cls(problem, dataset, records, noise, base, errors)
        linearized = _linearize_model(problem, dataset, records[0].forcing)
        return cls(problem, dataset, records, noise, *linearized) if linearized else None

    def estimate_rows(self, record: Observations, has_std: bool = False, seed: int = 0) -> Estimate:
        values = np.where(self._is_masked, 0, (record.values - self._shift) / self._scale)
        values[~np.isfinite(record.values).any(axis=1)] = np.nan
        forcing, smoother = record.forcing[:, : self._forcing_count], self._smoother
        with threads.limit_blas_for_work(values.size * values.shape[1]):
            mean = smoother.smooth_rows(values, forcing) * self._scale + self._shift
            if not has_std:
                return Estimate(mean, None)
            variance = smoother.estimate_std(values, forcing, seed) ** 2
            variance += self._measure_excess(
                values[-_CHECKED_ROWS:], forcing[-_CHECKED_ROWS:], seed
            )
        return Estimate(mean, np.sqrt(variance) * self._scale)

    def _measure_excess(self, values: FloatArray, forcing: FloatArray, seed: int) -> float:
        """The scaled error variance at withheld observations that the model does not account for.

        The smoother's own variance holds only if the model is right, and one that was fitted to
        noisy, interpolated rows is not.
        """
        draws = np.random.default_rng([seed, 7]).random(values.shape)
        is_withheld = np.isfinite(values) & ~self._is_masked & (draws < _WITHHELD_SHARE)
        if is_withheld.sum() < _MIN_WITHHELD_COUNT:
            return 0.0
        others = np.where(is_withheld, np.nan, values)
        squares = (self._smoother.smooth_rows(others, forcing) - values) ** 2
        expected = self._smoother.estimate_std(others, forcing, seed) ** 2 + self._noise**2
        return max(0.0, float(np.mean((squares - expected)[is_withheld])))
