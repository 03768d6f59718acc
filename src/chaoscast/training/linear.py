"""Fitting the linear base model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from chaoscast.backends.base import NormalEquations
from chaoscast.data.dataset import FloatArray
from chaoscast.geometry.partition import IndexArray
from chaoscast.models.linear import Autoregression, build_regressors
from chaoscast.training import regression

_MIN_RIDGE = 1e-13
_PHASE_AMPLITUDE, _PHASE_COUNT = 0.25 * np.sqrt(2), 12


class LinearSettings(NamedTuple):
    component_count: int  # 0 for the points themselves
    diagonal_order: int  # lags of each component's own past
    order: int  # lags through which components are coupled
    ridge: float  # on the coupling, for each row and unit of variance
    is_seasonal: bool = False
    has_intercept: bool = False

    @property
    def lag_count(self) -> int:
        return max(1, self.order, self.diagonal_order)


class LaggedSeries:
    """The regression rows of a series (time, component) that concatenates several trajectories.

    ``ages`` counts the earlier rows of each row's own trajectory, and ``folds`` assigns each row
    to a block, so that a fit can leave one out.
    """

    def __init__(
        self,
        series: FloatArray,
        forcing: FloatArray,
        ages: IndexArray,
        folds: IndexArray,
        settings: LinearSettings,
    ) -> None:
        self._settings, self._variance = settings, float(np.mean(series**2)) or 1.0
        windows = sliding_window_view(series, settings.lag_count, axis=0).swapaxes(1, 2)
        self._blocks = []
        for fold in range(int(folds.max()) + 1):
            times = np.flatnonzero((ages >= settings.lag_count) & (folds == fold))
            past = windows[times - settings.lag_count]
            regressors = (
                build_regressors(past, forcing[times - 1], settings.order, settings.is_seasonal)
                if len(times)
                else None
            )
            if regressors is not None:
                regressors[:, -1] *= settings.has_intercept
                own = np.ascontiguousarray(
                    past[:, settings.lag_count - settings.diagonal_order :].transpose(2, 1, 0)
                )
                sums = (
                    own @ own.swapaxes(1, 2),
                    own @ series[times].T[..., None],
                    regressors.T @ regressors,
                )
                self._blocks.append((fold, own, regressors, series[times], sums))

    def fit_autoregression(self, ridge: float, excluded_fold: int | None = None) -> Autoregression:
        """Fit each component to its own past, and then the coupling to what that leaves.

        The ridge thereby shrinks the model towards independent components instead of zero.
        """
        blocks = [x for x in self._blocks if x[0] != excluded_fold] or self._blocks
        own_gram, own_cross, gram = (
            np.sum(x, axis=0) for x in zip(*(x[-1] for x in blocks), strict=True)
        )
        row_count = sum(len(block[3]) for block in blocks)
        penalties = _MIN_RIDGE * np.trace(own_gram, axis1=1, axis2=2)[:, None, None] + 1e-100
        diagonal = np.linalg.solve(own_gram + penalties * np.eye(own_gram.shape[1]), own_cross)[
            ..., 0
        ]
        cross = sum(
            (targets.T - (diagonal[:, None] @ own)[:, 0]) @ regressors
            for _, own, regressors, targets, _ in blocks
        )
        equations = NormalEquations(gram, np.asarray(cross), row_count)
        solution, _ = regression.solve_until_regular(
            lambda penalty: next(regression.solve_equations(equations, [penalty], 0.0, False)),
            ridge * row_count * self._variance,
        )
        settings = self._settings
        return Autoregression(
            np.ascontiguousarray(diagonal.T), solution.weights, settings.order, settings.is_seasonal
        )


def stabilize_autoregression(model: Autoregression, steps_per_year: float | None) -> Autoregression:
    """Damp each lag so that no mode grows. Neutral modes, such as cycles and drifts, remain."""
    if (growth := _compute_growth_rate(model, steps_per_year)) <= 1:
        return model
    component_count, weights = len(model.weights), model.weights.copy()
    factors = growth ** -np.arange(model.lag_count, 0.0, -1)
    exponents: Sequence[float] = [
        *factors[model.lag_count - model.order :],
        *[1 / growth] * 2 * model.is_seasonal,
    ]
    weights[:, : len(exponents) * component_count] *= np.repeat(exponents, component_count)
    diagonal = model.diagonal * factors[model.lag_count - len(model.diagonal) :, None]
    return model._replace(diagonal=diagonal, weights=weights)


def _compute_growth_rate(model: Autoregression, steps_per_year: float | None) -> float:
    """The spectral radius of the companion matrix; with seasonal terms, its mean over a year."""
    lag_count, component_count = model.lag_count, len(model.weights)
    if not (model.order or model.is_seasonal):  # one small companion matrix for each component
        matrices = np.tile(np.eye(lag_count, k=1), (component_count, 1, 1))
        matrices[:, -1, lag_count - len(model.diagonal) :] = model.diagonal.T
        return float(np.abs(np.linalg.eigvals(matrices)).max())
    size = lag_count * component_count
    units = np.eye(size + 1, size).reshape(-1, lag_count, component_count)
    input_count = (
        model.weights.shape[1] - (model.order + 2 * model.is_seasonal) * component_count - 1
    )

    def build_companion(phase: float) -> FloatArray:
        forcing = np.zeros((size + 1, input_count))
        if model.is_seasonal:
            forcing[:, -2:] = _PHASE_AMPLITUDE * np.array([np.cos(phase), np.sin(phase)])
        responses = model.predict_next(units, forcing)
        return np.vstack([np.eye(size)[component_count:], (responses[:-1] - responses[-1]).T])

    if not (model.is_seasonal and steps_per_year):
        return float(np.abs(np.linalg.eigvals(build_companion(0))).max())
    phase_count = min(_PHASE_COUNT, round(steps_per_year))
    power, product = round(steps_per_year / phase_count), np.eye(size)
    with np.errstate(all="ignore"):
        for index in range(phase_count):
            product = (
                np.linalg.matrix_power(
                    build_companion(2 * np.pi * (index + 0.5) / phase_count), power
                )
                @ product
            )
    radius = np.abs(np.linalg.eigvals(np.nan_to_num(product).clip(-1e100, 1e100))).max()
    return float(radius ** (1 / (power * phase_count)))
