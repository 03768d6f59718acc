"""Adapting the coefficients of a base model to new data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from chaoscast.backends.base import Engine
from chaoscast.backends.cpu.engine import CPU
from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows
from chaoscast.data.forced_trajectory import get_forcing_values
from chaoscast.diagnostics.data_statistics import sample_segments
from chaoscast.models.linear import LinearModel, build_regressors
from chaoscast.models.parameters import ModelParameters
from chaoscast.models.tendency import TendencyModel
from chaoscast.training.linear import stabilize_autoregression
from chaoscast.tuning.candidates import round_digits
from chaoscast.tuning.tendency_search import adapt_tendency

_RELATIVE_PENALTIES = (1e3, 10, 1, 0.3, 0.1, 0.03, 0.01, 1e-3, 1e-4, 1e-6, 1e-8)  # for each row
_MIN_RELATIVE_PENALTY = 1e-11  # of the largest diagonal entry of the Gram matrix
_CHANCE_GAIN = 4.0  # in the logarithm of the squared error, times the number of rows
_MAX_ROWS, _MAX_VALUES, _FOLD_COUNT = 20_000, 2**24, 5


def is_base_only(model: ModelParameters) -> bool:
    """Whether a transfer leaves the readout at zero."""
    if isinstance(model.base, TendencyModel):
        return model.base.is_exact
    return model.settings.linear and not model.readout.any()


def adapt_base_model(
    source: ModelParameters, dataset: Dataset, penalty: float | None, steps_per_year: float | None
) -> tuple[ModelParameters, float]:
    """Add a ridge fit of the whole model's errors to its linear coefficients.

    A tendency is refitted instead; see ``adapt_tendency``.

    The readout's prediction is part of those errors, so the source's own regime changes nothing.
    A ``penalty`` of None is chosen by blocked cross-validation. The one used is returned too.
    """
    if isinstance(base := source.base, TendencyModel):
        base = adapt_tendency(base, dataset, penalty)
        settings = replace(
            source.settings, conserve_mean=source.settings.conserve_mean and base.conserves_mean
        )
        return replace(
            source, settings=settings, base=base, readout=source.readout * (not base.is_exact)
        ), penalty or 0.0
    if not (base and source.settings.linear):
        return source, penalty or 0.0
    prior, segments = base.autoregression, list(dataset.trajectories)
    if sum(dataset.lengths) > (limit := min(_MAX_ROWS, _MAX_VALUES // dataset.point_count)):
        segments = sample_segments(dataset, max(limit, 8 * source.settings.washout, 400), 2)
    engine = CPU.compile_model(source, dataset.grid)
    parts = [_read_regression_rows(engine, x) for x in segments if len(x) > 1]
    rows = [np.concatenate(x) for x in zip(*parts, strict=True)]
    sums = _sum_products(*rows)
    if penalty is None:
        penalties = [round_digits(x * max(1, len(rows[0]))) for x in _RELATIVE_PENALTIES]
        losses = np.zeros(len(penalties))
        for fold in zip(*(np.array_split(x, _FOLD_COUNT) for x in rows), strict=True):
            others = [x - y for x, y in zip(sums, _sum_products(*fold), strict=True)]
            for index, value in enumerate(penalties):
                diagonal, weights = _solve_changes(others, value)
                fitted = np.einsum("rlc,lc->rc", fold[0], diagonal) + fold[1] @ weights.T
                losses[index] += np.sum((fold[2] - fitted) ** 2)
        # The largest penalty keeps the source, which the others must beat by more than chance.
        losses[0] *= np.exp(-_CHANCE_GAIN / max(1, len(rows[0])))
        penalty = penalties[losses.argmin()]
    diagonal, weights = _solve_changes(sums, penalty)
    weights[:, (prior.order + 2 * prior.is_seasonal) * len(weights) :] /= base.gain
    adapted = prior._replace(diagonal=prior.diagonal + diagonal, weights=prior.weights + weights)
    base = replace(base, autoregression=stabilize_autoregression(adapted, steps_per_year))
    return replace(source, base=base), penalty


def _read_regression_rows(engine: Engine, trajectory: Any) -> list[FloatArray]:
    """Diagonal terms (row, lag, component), regressors and errors, times the base model's gain."""
    model, base = engine.parameters, engine.parameters.base
    assert isinstance(base, LinearModel)
    prior = base.autoregression
    windows = base.gain * base.build_windows(base.scaling.scale_values(flatten_rows(trajectory)))
    forcing = get_forcing_values(trajectory) @ base.forcing_basis
    first = max(prior.lag_count - 1, 0 if is_base_only(model) else model.settings.washout)
    return [
        windows[first:-1, prior.lag_count - len(prior.diagonal) :],
        build_regressors(windows, forcing, prior.order, prior.is_seasonal)[first:-1],
        -base.gain * base.project(engine.compute_residuals(trajectory))[first:],
    ]


def _sum_products(lags: FloatArray, regressors: FloatArray, errors: FloatArray) -> list[FloatArray]:
    """RᵀR, and for each component RᵀS and SᵀS, where S holds its diagonal terms and its error."""
    series = np.concatenate([lags, errors[:, None]], axis=1).transpose(2, 1, 0).copy()
    return [regressors.T @ regressors, series @ regressors, series @ series.swapaxes(1, 2)]


def _solve_changes(sums: Sequence[FloatArray], penalty: float) -> tuple[FloatArray, FloatArray]:
    """The joint ridge fit, by eliminating the regressors that all components share."""
    gram, cross, series_gram = sums
    largest = max(1.0, float(gram.max()), float(series_gram.max()))
    penalty = max(penalty, _MIN_RELATIVE_PENALTY * largest)
    flat = cross.reshape(-1, len(gram))
    solved = np.linalg.solve(gram + penalty * np.eye(len(gram)), flat.T).T.reshape(cross.shape)
    schur = (series_gram - solved @ cross.swapaxes(1, 2))[:, :-1]
    diagonal = np.linalg.solve(schur[..., :-1] + penalty * np.eye(schur.shape[1]), schur[..., -1:])
    return diagonal[..., 0].T, solved[:, -1] - (diagonal * solved[:, :-1]).sum(axis=1)
