"""The exact Kalman smoother of a linear base model, as a least-squares problem over all rows.

A large field with strong process noise has far more degrees of freedom than an ensemble has
members. Conjugate gradients use its full covariance, and cost less too.
"""

import math

import numpy as np
from numpy.typing import NDArray

from chaoscast.assimilation.interpolation import interpolate_in_time
from chaoscast.assimilation.localization import Geometry
from chaoscast.data.dataset import FloatArray
from chaoscast.geometry.partition import IndexArray
from chaoscast.models.linear import LinearModel, build_regressors
from chaoscast.runtime import threads

MAX_POINTS = 4096
_TAPER_LENGTH = 3.0  # in correlation lengths
_NUGGET = 1e-3  # the share of each point's variance that is uncorrelated
_MAX_ITERATIONS, _TOLERANCE = 100, 1e-5  # the second is the least relative gain of an iteration
_MAX_BLOCK_VALUES = 2**27
_DRAW_COUNT, _STUDENT_FACTOR = 8, 1.13  # makes a 90% band from that many draws


def estimate_covariance(errors: FloatArray, geometry: Geometry | None) -> FloatArray:
    """(point, point) from samples, tapered with distance or else shrunk to its diagonal."""
    errors = errors - errors.mean(axis=0)
    covariance = errors.T @ errors / len(errors)
    variance = np.maximum(np.diag(covariance), 1e-6 * np.diag(covariance).mean() + 1e-300)
    if geometry is None:
        share = min(0.5, 0.1 * len(variance) / len(errors))
        return (1 - share) * covariance + np.diag((share + _NUGGET) * variance)
    for positions, period in zip(geometry.positions.T, geometry.periods, strict=True):
        distances = positions[:, None] - positions
        if period:  # chords keep the taper positive definite
            distances = period / np.pi * np.sin(np.pi * distances / period)
        covariance *= np.exp(-0.5 * (distances / _TAPER_LENGTH) ** 2)
    return covariance + np.diag(_NUGGET * variance)


class VariationalSmoother:
    """All rows are scaled. ``noise`` (point,) is zero where observations are exact."""

    def __init__(self, base: LinearModel, covariance: FloatArray, noise: FloatArray) -> None:
        self._base, self._noise = base, noise
        self._covariance = covariance.astype(np.float32)
        self._precision = np.linalg.inv(covariance).astype(np.float32)

    def _compute_gradient(
        self, rows: FloatArray, forcing: FloatArray, is_affine: bool
    ) -> FloatArray:
        """The gradient of half the squared, weighted one-step errors; or only its linear part."""
        base, regression = self._base, self._base.autoregression
        lag_count, count = regression.lag_count, len(regression.weights)
        padded = np.vstack([np.zeros((lag_count, rows.shape[1])), rows])
        # The mean precedes the record, with the forcing of its first row.
        forcing = np.vstack([forcing[:1], forcing[:-1]])
        windows = base.build_windows(padded[:-1])[lag_count - 1 :]
        errors = rows - base.predict_rows(padded[lag_count - 1 : -1], windows, forcing)
        inputs = forcing @ base.forcing_basis
        if not is_affine:
            errors += base.reconstruct(regression.predict_next(0 * windows, inputs))
        weighted = (errors.astype(np.float32) @ self._precision).astype(float)
        weighted[0] *= 0.1  # the first row may be far from that mean
        series = base.project(weighted)
        lags = np.zeros(windows.shape)
        lags[:, lag_count - len(regression.diagonal) :] = series[:, None] * regression.diagonal
        coupled, width = series @ regression.weights, regression.order * count
        lags[:, lag_count - regression.order :] += coupled[:, :width].reshape(len(rows), -1, count)
        if regression.is_seasonal:
            phases = build_regressors(np.ones((len(rows), 1, 1)), inputs, 0, True)[:, :2, None]
            lags[:, -1] += (
                coupled[:, width : width + 2 * count].reshape(-1, 2, count) * phases
            ).sum(axis=1)
        persisting = weighted * (0 if base.components is None else base.persistence)
        lags[:, -1] -= base.project(persisting)
        totals = np.zeros((len(padded), count))
        for lag in range(lag_count):
            totals[lag : lag + len(rows)] += lags[:, lag]
        gradient = weighted - base.reconstruct(totals[lag_count:])
        gradient[:-1] -= persisting[1:]
        return gradient

    def _invert_blocks(
        self, is_hidden: NDArray[np.bool_]
    ) -> list[tuple[int, IndexArray, FloatArray]]:
        """For each row, the covariance of its holes given the rest. Alone, they converge slowly.

        A point is in a hole if most of the points that it is coupled to are hidden too.
        """
        coupling = np.abs(self._precision)
        np.fill_diagonal(coupling, 0)
        shares = is_hidden.astype(np.float32) @ coupling**2 / (np.sum(coupling**2, axis=0) + 1e-30)
        is_hole, blocks = is_hidden & (shares > 0.5), []
        counts = is_hole.sum(axis=1)
        for row in np.flatnonzero(
            (counts > 1) & (np.cumsum(counts**2) < _MAX_BLOCK_VALUES)
        ).tolist():
            points = np.flatnonzero(is_hole[row])
            blocks.append((row, points, np.linalg.inv(self._precision[np.ix_(points, points)])))
        return blocks

    def smooth_rows(self, values: FloatArray, forcing: FloatArray) -> FloatArray:
        """The most likely (time, point), by preconditioned conjugate gradients."""
        is_seen, rows = np.isfinite(values), interpolate_in_time(values)
        is_free, is_empty = ~is_seen | (self._noise > 0), ~is_seen.any(axis=1)
        weights = is_seen * np.where(self._noise > 0, 1 / np.maximum(self._noise, 1e-100) ** 2, 0)
        diagonal = 1 / (np.diag(self._precision) + weights)

        blocks = self._invert_blocks(~is_seen & ~is_empty[:, None])

        def precondition(residual: FloatArray) -> FloatArray:
            result = residual * diagonal
            for row, points, inverse in blocks:
                result[row, points] = inverse @ residual[row, points].astype(np.float32)
            result[is_empty] = residual[is_empty].astype(np.float32) @ self._covariance
            return result

        residual = -self._compute_gradient(rows, forcing, True) * is_free
        direction = precondition(residual)
        product, total_gain = np.vdot(residual, direction), 0.0
        for _ in range(_MAX_ITERATIONS):
            image = (
                self._compute_gradient(direction, forcing, False) + weights * direction
            ) * is_free
            if not (curvature := np.vdot(direction, image)) > 0:
                break
            rows += (step := product / curvature) * direction
            residual -= step * image
            total_gain += step * product
            if step * product < _TOLERANCE * min(total_gain, is_free.sum()):
                break
            scaled, previous = precondition(residual), product
            product = np.vdot(residual, scaled)
            direction = scaled + product / previous * direction
            threads.check_cancellation()
        return rows

    def estimate_std(self, values: FloatArray, forcing: FloatArray, seed: int) -> FloatArray:
        """The RMS error of the smoother on simulated records with the same gaps."""
        base, rng, squares = self._base, np.random.default_rng([seed, 6]), np.zeros(values.shape)
        root = np.linalg.cholesky(self._covariance.astype(float)).T
        for _ in range(_DRAW_COUNT):
            rows = rng.normal(size=values.shape) @ root
            windows = 0 * base.build_windows(rows[:1])
            for index, inputs in enumerate(forcing[:-1, None]):
                row = rows[index : index + 1]
                windows = np.concatenate([windows[:, 1:], base.project(row)[:, None]], axis=1)
                rows[index + 1] += base.predict_rows(row, windows, inputs)[0]
            observed = rows + self._noise * rng.normal(size=values.shape) + 0 * values
            squares += (self.smooth_rows(observed, forcing) - rows) ** 2
        return _STUDENT_FACTOR / math.sqrt(_DRAW_COUNT) * np.sqrt(squares)
