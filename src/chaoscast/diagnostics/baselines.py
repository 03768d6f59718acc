"""Reference forecasts against which a model is scored."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows
from chaoscast.data.scaling import Scaling

MAX_ORDER = 12
_MAX_COMPONENTS, _MAX_UNKNOWNS, _MAX_ROWS, _MAX_VALUES = 256, 512, 20_000, 2**23
_DAYS_PER_YEAR = {"360_day": 360, "noleap": 365, "all_leap": 366}


def find_period(dataset: Dataset, max_period: int) -> int | None:
    """Return a period of 2 to ``max_period`` steps: a year, a day, or a peak of autocorrelation."""
    if dataset.dt and dataset.time_units == "days":
        axes = [origin.time_axis for origin in dataset.origins if origin.time_axis]
        calendar = getattr(axes[0].times[0], "calendar", "") if axes else ""
        for days in (_DAYS_PER_YEAR.get(calendar, 365.2425), 1):
            period = round(steps := days / dataset.dt)
            if 2 <= period <= max_period and abs(period - steps) < 0.03 * steps:
                return period
    length = min(_MAX_ROWS, max(50, _MAX_VALUES // dataset.point_count))
    rows = flatten_rows(max(dataset.trajectories, key=len)[-length:])
    rows = rows[:, :: math.ceil(dataset.point_count / 64)]
    anomalies = (rows - rows.mean(axis=0)) / np.where(np.ptp(rows, axis=0), rows.std(axis=0), 1)
    power = (np.abs(np.fft.rfft(anomalies, 2 * len(rows), axis=0)) ** 2).sum(axis=1)
    products = np.fft.irfft(power)[: len(rows)]
    # These sums shrink with the lag, which favors the period over its multiples.
    candidates = products[: min(max_period, len(rows) // 5) + 1]
    if not (candidates < 0).any():
        return None
    first = int(np.argmax(candidates < 0))
    period = first + int(np.argmax(candidates[first:]))
    # A chaotic oscillation loses its phase, so the correlation must persist for three periods.
    covariances = products / np.arange(len(rows), 0, -1)
    return period if covariances[[period, 3 * period]].min() > 0.5 * covariances[0] else None


def _solve_regression(gram: FloatArray, cross: FloatArray) -> FloatArray:
    return np.linalg.solve(gram + (1e-8 * np.trace(gram) + 1e-30) * np.eye(len(gram)), cross)


def _fit_inverse_model(series: Sequence[FloatArray]) -> FloatArray:
    """Fit the lag-one operator on as many leading components as best predict the last fifth."""
    inputs, targets = np.vstack([x[:-1] for x in series]), np.vstack([x[1:] for x in series])
    split, rank = 4 * len(inputs) // 5, inputs.shape[1]
    gram, cross = inputs[:split].T @ inputs[:split], inputs[:split].T @ targets[:split]
    test_gram, test_cross = inputs[split:].T @ inputs[split:], inputs[split:].T @ targets[split:]

    def compute_test_loss(count: int) -> float:
        """Return the squared error on the held-out rows, minus that of predicting zero."""
        block = np.s_[:count, :count]
        operator = _solve_regression(gram[block], cross[block])
        return float(np.sum(operator * (test_gram[block] @ operator - 2 * test_cross[block])))

    count = min(np.unique(np.geomspace(1, rank, 12).round().astype(int)), key=compute_test_loss)
    block = np.s_[:count, :count]
    return _solve_regression((gram + test_gram)[block], (cross + test_cross)[block])


class Baselines:
    """Persistence, the time mean, and two linear models of the leading principal components.

    The autoregression has up to ``order`` lags, and the linear inverse model has one. With a
    ``period`` in steps, histories at least that long also get seasonal persistence.
    """

    def __init__(self, dataset: Dataset, order: int = MAX_ORDER, period: int | None = None) -> None:
        self._period = period
        statistics, row_count = dataset.column_statistics, sum(dataset.lengths)
        std = np.sqrt(np.where(statistics.variance > 0, statistics.variance, 1))
        self._scaling = Scaling(statistics.mean, std)
        stride = max(1, row_count // min(1000, max(50, _MAX_VALUES // dataset.point_count)))
        sample = np.vstack([flatten_rows(rows[::stride]) for rows in dataset.trajectories[:1000]])
        _, singular_values, basis = np.linalg.svd(
            self._scaling.scale_values(sample), full_matrices=False
        )
        rank = int(np.count_nonzero(singular_values > 1e-3 * singular_values[0]))
        rank = max(1, min(rank, _MAX_COMPONENTS, row_count // 5))
        max_order = min(min(_MAX_UNKNOWNS, row_count // 10) // rank, max(dataset.lengths) - 1)
        self._basis, self._order = basis[:rank], (order := max(1, min(order, max_order)))

        moments, segments, segment_rows = np.zeros(((order + 1) * rank,) * 2), [], 0
        max_rows = min(_MAX_ROWS, 2 * _MAX_VALUES // dataset.point_count)
        max_length = max(max_rows // len(dataset.trajectories), 4 * order)
        for rows in (rows for rows in dataset.trajectories if len(rows) > order):
            series = self._scaling.scale_values(flatten_rows(rows[-max_length:])) @ self._basis.T
            lagged = np.hstack([series[i : len(series) - order + i] for i in range(order + 1)])
            moments += lagged.T @ lagged
            if segment_rows < _MAX_ROWS:
                segments.append(series)
                segment_rows += len(series)
        self._weights = _solve_regression(moments[:-rank, :-rank], moments[:-rank, -rank:])
        self._operator = _fit_inverse_model(segments or [np.zeros((2, rank))])

    def _run_model(self, recent: FloatArray, weights: FloatArray, step_count: int) -> FloatArray:
        """Continue ``recent`` (start, time, point) with ``weights`` (order × rank, rank)."""
        basis, order = self._basis[: weights.shape[1]], len(weights) // weights.shape[1]
        series = np.empty((len(recent), order + step_count, len(basis)))
        series[:, :order] = self._scaling.scale_values(recent[:, -order:]) @ basis.T
        with np.errstate(all="ignore"):
            for step in range(step_count):
                window = series[:, step : step + order].reshape(len(series), -1)
                series[:, step + order] = window @ weights
            return series[:, order:] @ basis * self._scaling.scale + self._scaling.shift

    def forecast(self, histories: Sequence[Any], step_count: int) -> dict[str, FloatArray]:
        """Return each baseline's forecast as an array that broadcasts to (start, step, point)."""
        recent = np.array([flatten_rows(history[-self._order :]) for history in histories])
        forecasts = {
            "persistence": recent[:, -1:],
            "climatology": self._scaling.shift,
            "autoregression": self._run_model(recent, self._weights, step_count),
            "linear inverse model": self._run_model(recent, self._operator, step_count),
        }
        if (period := self._period) and min(map(len, histories)) >= period:
            cycles = np.array([flatten_rows(rows[-period:][:step_count]) for rows in histories])
            forecasts["seasonal persistence"] = cycles[:, np.arange(step_count) % period]
        return forecasts
