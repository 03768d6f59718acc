"""Choosing the linear base model by blocked cross-validation of its forecasts."""

from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows
from chaoscast.data.forced_trajectory import get_forcing_values
from chaoscast.data.scaling import Scaling
from chaoscast.diagnostics.data_statistics import DataStatistics, sample_segments
from chaoscast.errors import ChaoscastError
from chaoscast.models.linear import LinearModel
from chaoscast.runtime import threads
from chaoscast.training.linear import LaggedSeries, LinearSettings, stabilize_autoregression
from chaoscast.tuning.candidates import GivenSettings
from chaoscast.tuning.evaluator import weight_leads

_COMPONENT_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256)
_ORDERS = (0, 1, 2, 3, 4, 6, 8, 13, 16, 26, 32, 50, 64, 100, 170, 200)
_RIDGES = (10.0, 1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 1e-4, 1e-6, 1e-9, 1e-12)
_MAX_ROWS, _MAX_VALUES = 20_000, 2**24
_MAX_STATE_SIZE = 800  # lags × components; the stability test takes its cube
_MAX_FORCING_INPUTS = 32
_FOLD_COUNT, _START_COUNT, _MAX_LEADS = 5, 400, 48
_MIN_GAIN = 0.002  # in the mean log error, for another setting to be accepted
_LAG_PENALTY = 0.3  # on the loss, for each lag and row
_PERSISTENCE_PRIOR_ROWS = 200  # the weight of the pooled estimate at each point
_MAX_SCALE_RATIO = 30  # between the points of one field


def _find_components(rows: FloatArray, max_count: int) -> FloatArray:
    """Orthonormal (column, component) of decreasing variance, without those of rounding alone."""
    from scipy.linalg import eigh

    is_wide = rows.shape[1] > len(rows)
    matrix = rows @ rows.T if is_wide else rows.T @ rows
    subset = max(0, len(matrix) - max_count), len(matrix) - 1
    variances, vectors = eigh(matrix, subset_by_index=subset, check_finite=False)
    is_resolved = (variances > 1e-12 * variances[-1]) | (variances == variances[-1])
    vectors = vectors[:, is_resolved][:, ::-1]
    return np.ascontiguousarray(np.linalg.qr(rows.T @ vectors)[0] if is_wide else vectors)


class LinearFitter:
    """One dataset in scaled units, with its principal components."""

    def __init__(self, statistics: DataStatistics, dataset: Dataset, max_components: int) -> None:
        """The scaling comes from ``statistics``, and everything else from ``dataset``."""
        shift, scale = statistics.scaling.broadcast_to_points(dataset.point_count)
        pooled = Scaling.fit(statistics.dataset, pooled=True).broadcast_to_points(len(scale))[1]
        ratios = (scale / pooled)[~dataset.grid.is_masked]
        # The points of a field share a unit, so their errors count alike.
        is_field = statistics.is_grid and ratios.max() < _MAX_SCALE_RATIO * ratios.min()
        self._scaling = Scaling(shift, pooled * ratios.mean() if is_field else scale)
        segments = list(dataset.trajectories)
        if sum(dataset.lengths) > (max_rows := min(_MAX_ROWS, max(50, _MAX_VALUES // len(scale)))):
            segments = sample_segments(dataset, max_rows, 2)
        self.rows = self._scaling.scale_values(np.vstack([flatten_rows(x) for x in segments]))
        self.ages = np.concatenate([np.arange(len(x)) for x in segments])
        self.folds = np.arange(len(self.rows)) * _FOLD_COUNT // len(self.rows)
        forcing = np.vstack([get_forcing_values(x) for x in segments])
        self._forcing_basis = self._reduce_forcing(forcing, dataset.grid.forcing_series_count)
        self.forcing = forcing @ self._forcing_basis
        self.components = _find_components(self.rows, max_components)
        self._series = self.rows @ self.components

    @staticmethod
    def _reduce_forcing(forcing: FloatArray, series_count: int) -> FloatArray:
        """Project forcing fields on their leading components. Series stay, and come last."""
        field_count = forcing.shape[1] - series_count
        basis = np.eye(forcing.shape[1], series_count, -field_count)
        if not field_count:
            return basis
        components = _find_components(forcing[:, :field_count], _MAX_FORCING_INPUTS) / np.sqrt(
            field_count
        )
        return np.hstack([np.pad(components, [(0, series_count), (0, 0)]), basis])

    def get_series(self, component_count: int) -> FloatArray:
        return self._series[:, :component_count] if component_count else self.rows

    def fit_remainder(self, component_count: int) -> tuple[FloatArray, FloatArray]:
        """What some components leave of the rows, and its lag-1 coefficient at each point."""
        remainder = (
            self.rows - self.get_series(component_count) @ self.components[:, :component_count].T
        )
        later = np.flatnonzero(self.ages)
        products = np.einsum("tp,tp->p", remainder[later], remainder[later - 1])
        squares = np.einsum("tp,tp->p", remainder, remainder) + 1e-100
        weight = len(later) / (len(later) + _PERSISTENCE_PRIOR_ROWS)
        return remainder, weight * products / squares + (
            1 - weight
        ) * products.sum() / squares.sum()

    def build_lagged(self, settings: LinearSettings) -> LaggedSeries:
        return LaggedSeries(
            self.get_series(settings.component_count), self.forcing, self.ages, self.folds, settings
        )

    def fit_model(self, settings: LinearSettings, steps_per_year: float | None) -> LinearModel:
        count = min(settings.component_count, self.components.shape[1])
        settings = settings._replace(component_count=count)
        autoregression = self.build_lagged(settings).fit_autoregression(settings.ridge)
        has_remainder = count and (settings.order or settings.diagonal_order)
        return LinearModel(
            scaling=self._scaling,
            components=np.ascontiguousarray(self.components[:, :count]) if count else None,
            persistence=self.fit_remainder(count)[1]
            if has_remainder
            else np.zeros(self.rows.shape[1]),
            forcing_basis=self._forcing_basis,
            autoregression=stabilize_autoregression(autoregression, steps_per_year),
            gain=float(np.mean(self.get_series(count) ** 2) or 1) ** -0.5,
        )


class LinearSearch:
    """Chooses the components, lags and ridge on all of the data, one setting at a time."""

    def __init__(
        self,
        statistics: DataStatistics,
        given: GivenSettings,
        steps_per_year: float | None,
        max_order: int = _ORDERS[-1],
    ) -> None:
        dataset, given_count = statistics.dataset, given.get("component_count")
        self._statistics, self._steps_per_year = statistics, steps_per_year
        row_count, point_count = sum(dataset.lengths), dataset.point_count
        if given_count and given_count > min(row_count, point_count):
            raise ChaoscastError(
                f"component_count is {given_count}; expected at most the data's {row_count} rows "
                f"and {point_count} points"
            )
        max_count = given_count or min(_COMPONENT_COUNTS[-1], max(1, row_count // 4))
        self._fitter = fitter = LinearFitter(statistics, dataset, max_count)
        rank = fitter.components.shape[1]
        counts = [x for x in _COMPONENT_COUNTS if x < rank] + [rank] * (rank < point_count)
        self._counts = counts + [0] * (point_count <= 64) or [0]
        if given_count is not None or not counts:
            self._counts = [min(rank, given_count or 0)]
        length = int(fitter.ages.max()) + 1
        self._max_order = max(1, min(max_order, length // 4, len(fitter.rows) // 8))
        lead_count = min(max(4 * statistics.correlation_time, 12), _MAX_LEADS, length // 10)
        self._leads = np.arange(max(1, lead_count))
        # A start needs the longest history of any candidate, and a truth in its trajectory.
        starts = np.flatnonzero(
            fitter.ages[: len(fitter.ages) - self._leads[-1]] >= self._max_order
        )
        starts = starts[
            fitter.ages[starts + self._leads[-1]] == fitter.ages[starts] + self._leads[-1]
        ]
        self._starts = starts[:: max(1, len(starts) // _START_COUNT)]
        self._compute_remainder_errors = cache(self._measure_remainder)
        self._get_lagged = lru_cache(maxsize=1)(fitter.build_lagged)
        self._compute_loss = cache(self._cross_validate)
        self.settings = LinearSettings(self._counts[-1], 0, 0, _RIDGES[0])
        if given.get("linear", True):
            with threads.limit_blas_threads(1):
                self._search_settings()

    def _search_settings(self) -> None:
        count = 0 if 0 in self._counts else min(self._counts, key=lambda x: abs(x - 32))
        self.settings = LinearSettings(
            count, 1, int(self._is_feasible(LinearSettings(count, 1, 1, 0))), 0.01
        )
        ladders: dict[str, Any] = {
            "diagonal_order": _ORDERS,
            "ridge": _RIDGES,
            "order": _ORDERS[:12],
        }
        ladders |= {"component_count": self._counts, "has_intercept": (False, True)}
        ladders |= {"is_seasonal": (False, True)[: 1 + bool(self._steps_per_year)]}
        for _ in range(3):
            before = self.settings
            for name, values in ladders.items():
                self._search_setting(self.settings._replace(**{name: x}) for x in values)
            if self.settings == before:
                break

    def _is_feasible(self, settings: LinearSettings) -> bool:
        width = self._fitter.get_series(settings.component_count).shape[1]
        regressor_count = width * (settings.order + 2 * settings.is_seasonal)
        return (
            settings.lag_count <= self._max_order
            and (
                settings.lag_count * width <= _MAX_STATE_SIZE
                or not regressor_count + settings.lag_count - 1
            )
            and regressor_count <= min(_MAX_STATE_SIZE, len(self._fitter.rows))
        )

    def _search_setting(self, candidates: Iterable[LinearSettings]) -> None:
        """Take the best of some candidates, which are ordered from the simplest to the richest."""
        best, failure_count = None, 0
        for candidate in filter(self._is_feasible, list(candidates)):
            if best is None or self._compute_loss(candidate) < self._compute_loss(best) - _MIN_GAIN:
                best, failure_count = candidate, 0
            # A long lag can help where shorter ones do not, but a large model is costly to try.
            elif (
                failure_count := failure_count + 1
            ) >= 2 and candidate.order * candidate.component_count > 100:
                break
        if best and self._compute_loss(best) < self._compute_loss(self.settings) + _MIN_GAIN:
            self.settings = best

    def _measure_remainder(self, component_count: int) -> FloatArray:
        """The summed squared error at each lead of what the components leave."""
        if not component_count:
            return np.zeros(len(self._leads))
        remainder, persistence = self._fitter.fit_remainder(component_count)
        last = remainder[self._starts - 1]
        errors = (
            remainder[self._starts + lead] - last * persistence ** (lead + 1)
            for lead in self._leads
        )
        return np.array([np.vdot(error, error) for error in errors])

    def _cross_validate(self, settings: LinearSettings) -> float:
        """The weighted mean over leads of the log RMS error, each block fitted without itself."""
        fitter, lagged = self._fitter, self._get_lagged(settings._replace(ridge=0))
        series = fitter.get_series(settings.component_count)
        history = sliding_window_view(series, settings.lag_count, axis=0).swapaxes(1, 2)
        squares = self._compute_remainder_errors(settings.component_count) + 1e-20
        for fold in np.unique(fitter.folds[self._starts]):
            threads.check_cancellation()
            model, starts = (
                lagged.fit_autoregression(settings.ridge, fold),
                self._starts[fitter.folds[self._starts] == fold],
            )
            values = np.pad(
                history[starts - settings.lag_count], [(0, 0), (0, len(self._leads)), (0, 0)]
            )
            with np.errstate(all="ignore"):
                for lead in self._leads:
                    windows = values[:, lead : lead + settings.lag_count]
                    values[:, settings.lag_count + lead] = model.predict_next(
                        windows, fitter.forcing[starts - 1 + lead]
                    )
                errors = values[:, settings.lag_count :] - series[starts[:, None] + self._leads]
                squares = squares + np.einsum("slc,slc->l", errors, errors)
        loss = np.nan_to_num(np.log(squares) / 2, nan=np.inf, posinf=np.inf) @ weight_leads(
            len(squares)
        )
        # The best of many candidates wins partly by chance, and the richer ones vary most.
        loss += _LAG_PENALTY * (settings.order + settings.diagonal_order) / len(series)
        # The components and cycles were fitted to the excluded blocks too, which favors rich
        # models where rows are few.
        coupling_count = series.shape[1] * (settings.order + 2 * settings.is_seasonal)
        parameter_count = settings.component_count + settings.diagonal_order + coupling_count
        return float(loss + (parameter_count / len(series)) ** 2)

    def fit_model(self, dataset: Dataset | None = None) -> LinearModel:
        """The chosen model, fitted to all of the data or to a part of it."""
        fitter, settings = self._fitter, self.settings
        if dataset is not None:
            fitter = LinearFitter(self._statistics, dataset, max(1, settings.component_count))
        return fitter.fit_model(settings, self._steps_per_year)
