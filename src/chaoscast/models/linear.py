"""The linear base model: an autoregression of the leading principal components."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from chaoscast.data.dataset import FloatArray
from chaoscast.data.scaling import Scaling

_PHASE_GAIN = 2.0  # gives the seasonal terms a quarter of the variance of the plain ones


def build_regressors(
    windows: FloatArray, forcing: FloatArray, order: int, is_seasonal: bool
) -> FloatArray:
    """(row, regressor) from windows (row, lag, component), oldest first, and forcing (row, input).

    For seasonal terms, the last two inputs are the cosine and the sine of the annual phase.
    """
    parts = [windows[:, windows.shape[1] - order :].reshape(len(windows), -1)]
    if is_seasonal:
        parts += [windows[:, -1] * (_PHASE_GAIN * forcing[:, [column]]) for column in (-2, -1)]
    return np.concatenate([*parts, forcing, np.ones((len(windows), 1))], axis=1)


class Autoregression(NamedTuple):
    """next = Σ diagonal[lag] * past[lag] + weights @ regressors, in component space."""

    diagonal: FloatArray  # (lag, component), oldest first: each component from its own past
    weights: FloatArray  # (component, regressor)
    order: int  # the lags through which components are coupled
    is_seasonal: bool  # whether the coupling at lag 1 varies with the annual phase

    @property
    def lag_count(self) -> int:
        return max(1, self.order, len(self.diagonal))

    def predict_next(self, windows: FloatArray, forcing: FloatArray) -> FloatArray:
        """(row, component) after each of windows (row, lag, component)."""
        recent = windows[:, windows.shape[1] - len(self.diagonal) :]
        coupled = build_regressors(windows, forcing, self.order, self.is_seasonal) @ self.weights.T
        return coupled + np.einsum("rlc,lc->rc", recent, self.diagonal)


@dataclass(frozen=True, eq=False)
class LinearModel:
    """Predicts scaled anomalies. What the components leave decays independently at each point."""

    scaling: Scaling
    components: FloatArray | None  # (point, component), orthonormal; None for the points themselves
    persistence: FloatArray  # (point,): the lag-1 coefficient of what the components leave
    forcing_basis: FloatArray  # (forcing column, input)
    autoregression: Autoregression
    gain: float  # scales the components to unit mean variance for the reservoir

    @property
    def lag_count(self) -> int:
        return self.autoregression.lag_count

    def project(self, rows: FloatArray) -> FloatArray:
        return rows if self.components is None else rows @ self.components

    def reconstruct(self, series: FloatArray) -> FloatArray:
        return series if self.components is None else series @ self.components.T

    def predict_rows(
        self, rows: FloatArray, windows: FloatArray, forcing: FloatArray
    ) -> FloatArray:
        """The scaled row after each of ``rows``, whose components end the ``windows``."""
        series = self.autoregression.predict_next(windows, forcing @ self.forcing_basis)
        if self.components is None:
            return series
        remainder = rows - self.reconstruct(windows[:, -1])
        return self.reconstruct(series) + self.persistence * remainder

    def build_windows(self, rows: FloatArray) -> FloatArray:
        """(row, lag, component) that end at each row. The first row stands in for earlier ones."""
        lag_count = self.autoregression.lag_count
        series = np.pad(self.project(rows), [(lag_count - 1, 0), (0, 0)], "edge")
        return sliding_window_view(series, lag_count, axis=0).swapaxes(1, 2)
