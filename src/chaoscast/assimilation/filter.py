"""A localized square-root ensemble Kalman filter over the state of any engine."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chaoscast.assimilation.analysis import (
    Analysis,
    compute_analysis,
    compute_global_analysis,
    get_centered_bases,
)
from chaoscast.assimilation.climatology import Climatology
from chaoscast.assimilation.localization import Geometry, Patches, SinglePatch
from chaoscast.assimilation.observations import Observations, Sensors
from chaoscast.assimilation.state_space import StateSpace
from chaoscast.data.dataset import FloatArray

OUTLIER_THRESHOLD = 4.0  # in predicted standard deviations of an innovation
_ROTATION_COUNT = 7
_NEGLIGIBLE_VARIANCE = 1e-6  # of process noise, relative to the observations'
_MAX_VARIANCE_INFLATION, _INFLATION_RATE = 1.5, 0.2
_MAX_INFLATED_SHARE = 0.5  # of the climatological variance
_MISFIT_SIGNIFICANCE = 4.5  # standard errors
_LOST_VARIANCE = 0.3  # of the climatological variance
_MISFIT_SAMPLE_SIZE, _MISFIT_CLIP, _MAX_MISFIT = 40, 9.0, 2.2


@dataclass(frozen=True)
class FilterSettings:
    member_count: int
    noise: tuple[float, ...]  # of each variable: all of an observation that the model cannot follow
    inflation: float = 1.0  # multiplies the adaptive inflation
    process_gain: float = 1.0  # multiplies the model's process noise
    model_error: float = 0.0  # the share of a climatological state that is mixed in at each step
    radius: float | None = None  # of the localization, in correlation lengths
    substeps: int | None = None  # of a tendency, if fewer than its own are accurate enough


@dataclass(frozen=True, eq=False)
class FilterProblem:
    """What a filter needs besides its settings."""

    space: StateSpace
    sensors: Sensors
    climatology: Climatology
    errors: FloatArray | None  # the model's process noise (sample, point), scaled
    geometry: Geometry | None  # None if the state cannot be localized

    @cached_property
    def process_noise(self) -> FloatArray | None:
        """Centered samples (sample, point) in the data's units."""
        if self.errors is None:
            return None
        return (self.errors.mean(axis=0) - self.errors) * self.space.scale

    @cached_property
    def sensor_variance(self) -> FloatArray:
        """The climatological variance of each sensor."""
        anomalies = self.climatology.anomalies[: self.space.point_count]
        variance = np.mean(self.sensors.observe_fields(anomalies) ** 2, axis=1)
        return np.maximum(variance, 1e-12 * self.space.scale[self.sensors.nearest_points] ** 2)


class EnsembleState(NamedTuple):
    """A filter between two rows: the forecast of the next one, before process noise."""

    ensemble: FloatArray  # (column, member)
    weight_norm: float = 0.0  # the running mean of the squared analysis weights
    misfit: float = 1.0  # the running mean of the squared, standardized innovations
    step: int = 0


class Cycle(NamedTuple):
    """The analysis of one row."""

    mean: FloatArray  # (point,)
    anomalies: FloatArray  # (point, member); their product is the covariance
    analysis: Analysis  # from the forecast anomalies to these
    memory: float  # the share of the previous analysis anomalies in the forecast anomalies
    span: FloatArray | None  # (member, rank): the row space of a small forecast, before noise
    innovations: FloatArray  # (sensor,): NaN where nothing was observed
    variances: FloatArray  # (sensor,): of the forecast
    precisions: FloatArray  # (sensor,): of the noise; zero if missing, and lowered for an outlier
    is_reset: bool  # whether the innovations contradicted the spread, and it was increased
    state: EnsembleState  # before the model's step
    corrections: FloatArray | None  # (column, k): the Kalman gain times the given deviations


def _find_row_space(anomalies: FloatArray) -> FloatArray:
    """An orthonormal basis (member, rank)."""
    norms = np.sqrt(np.vecdot(anomalies, anomalies))[:, None] + 1e-300
    _, values, vectors = np.linalg.svd(anomalies / norms, full_matrices=False)
    return vectors[values > 1e-8].T


class EnsembleFilter:
    """Random draws depend only on ``seed`` and the step, so a run can be continued exactly."""

    def __init__(self, problem: FilterProblem, settings: FilterSettings, seed: int = 0) -> None:
        self.problem, self.settings, self._seed = problem, settings, seed
        self.space, self.sensors, count = (
            problem.space.replace_substeps(settings.substeps),
            problem.sensors,
            settings.member_count,
        )
        self.noise_variance = np.square(settings.noise)[self.sensors.variables]
        self.patches: Patches | SinglePatch = SinglePatch()
        if settings.radius and problem.geometry:
            self.patches = Patches(self.space, self.sensors, problem.geometry, settings.radius)
        self._norm = 1 / math.sqrt(count - 1)
        self._noise, self._noise_root = problem.process_noise, None
        self.is_full_rank = self.space.column_count < count - 1
        if self._noise is not None:
            self._noise = self._noise * settings.process_gain
            relative = np.mean(self._noise**2, axis=0)[self.sensors.nearest_points]
            if (relative < _NEGLIGIBLE_VARIANCE * self.noise_variance).all():
                self._noise = None
            elif self.space.column_count + self.space.point_count < count - 1:
                self._noise_root = np.linalg.qr(self._noise / math.sqrt(len(self._noise)), "r").T
        variance = problem.climatology.variance[: self.space.point_count] / self.space.scale**2
        self._saturation_weights = (self._norm / self.space.scale) ** 2 / (variance.sum() or 1)
        self._lost_misfit = _LOST_VARIANCE * float(
            np.mean(problem.sensor_variance / self.noise_variance)
        )
        self._bit_generator = np.random.PCG64(seed)
        self._seed_state, self._rng = (
            self._bit_generator.state,
            np.random.Generator(self._bit_generator),
        )

    def _seek_generator(self, step: int) -> np.random.Generator:
        self._bit_generator.state = self._seed_state
        self._bit_generator.advance((step + 1) * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128)
        return self._rng

    def draw_prior(self, first_row: FloatArray) -> EnsembleState:
        """Climatological states, moved toward the first row with the whole sample's covariance.

        The row is given a hundredth of its weight, because the filter then reads it again.
        """
        climatology, count = self.problem.climatology, self.settings.member_count
        rng, sample_count = self._seek_generator(-1), climatology.anomalies.shape[1]
        anomalies: FloatArray = climatology.anomalies / math.sqrt(sample_count - 1)
        mean = climatology.mean
        if not self.is_full_rank:
            point_count = self.space.point_count
            innovations = first_row - self.sensors.observe_fields(mean[:point_count])
            variance = 10 * self.noise_variance + 0.1 * self.problem.sensor_variance
            precisions = np.isfinite(innovations) / variance
            observed = self.sensors.observe_fields(anomalies[:point_count])
            weights, transform = self._analyze_row(
                observed, np.nan_to_num(innovations)[:, None], precisions, 0
            )
            mean = mean + self.patches.combine_members(anomalies, weights)[:, 0]
            anomalies = self.patches.combine_members(anomalies, transform)
        members = np.resize(rng.permutation(sample_count), count)
        draws = anomalies[:, members] * math.sqrt(sample_count - 1)
        return EnsembleState(mean[:, None] + draws - draws.mean(axis=1, keepdims=True))

    def _analyze_row(
        self, anomalies: FloatArray, innovations: FloatArray, precisions: FloatArray, step: int
    ) -> Analysis:
        """From the sensors' anomalies (sensor, member) and innovations (sensor, column)."""
        roots, bases = (
            np.sqrt(precisions),
            get_centered_bases(_ROTATION_COUNT + 1, anomalies.shape[1]),
        )
        # Without a random rotation, a square-root filter puts its variance into a few members.
        basis, rotation = bases[-1], bases[step * step // 3 % _ROTATION_COUNT].T
        if isinstance(self.patches, Patches):
            local = self.patches.sensors
            factors = (roots[local] * self.patches.sensor_weights)[..., None]
            weights, transform = compute_analysis(
                anomalies[local] * factors, innovations[local] * factors
            )
            return Analysis(weights, transform @ (basis @ rotation))
        factors = roots[:, None]
        weights, transform = compute_global_analysis(
            anomalies * factors, innovations * factors, basis
        )
        return Analysis(weights, transform @ rotation)

    def run_cycles(
        self, record: Observations, state: EnsembleState | None = None
    ) -> Iterator[Cycle]:
        """Analyze each row. ``advance_cycle`` of the last one is the state to continue from."""
        state = state or self.draw_prior(record.values[0])
        cycle = None
        for index, row in enumerate(record.values):
            if cycle:
                state = self.advance_cycle(cycle, record.forcing[index - 1])
            yield (cycle := self.update_state(state, row))

    def advance_cycle(self, cycle: Cycle, forcing: FloatArray) -> EnsembleState:
        ensemble = self.space.advance_ensemble(cycle.state.ensemble, forcing)
        return cycle.state._replace(ensemble=ensemble, step=cycle.state.step + 1)

    def update_state(
        self, state: EnsembleState, row: FloatArray, deviations: FloatArray | None = None
    ) -> Cycle:
        """Add model error and inflation to a forecast, and analyze a row.

        The gain is also applied to each column of ``deviations`` (sensor, k).
        """
        ensemble, is_reset = self._replace_diverged(state)
        point_count, settings = self.space.point_count, self.settings
        mean = ensemble.sum(axis=1) / settings.member_count
        inflation = 1 + settings.inflation * state.weight_norm / settings.member_count
        anomalies = ensemble - mean[:, None]
        rows = anomalies[:point_count]
        saturation = np.vecdot(rows, rows) @ self._saturation_weights
        limit = min(_MAX_VARIANCE_INFLATION, max(1, _MAX_INFLATED_SHARE / (saturation + 1e-300)))
        inflation = math.sqrt(min(inflation, limit))
        anomalies *= inflation * self._norm
        span = _find_row_space(anomalies) if self.is_full_rank else None
        if state.step and (self._noise is not None or settings.model_error):
            self._add_model_error(mean, anomalies, self._seek_generator(2 * state.step))
        innovations = row - self.sensors.observe_fields(mean[:point_count])
        is_seen = innovations == innovations
        filled, seen_count = np.where(is_seen, innovations, 0), np.count_nonzero(is_seen)
        observed = self.sensors.observe_fields(anomalies[:point_count])
        variances = np.vecdot(observed, observed)
        squares, misfit = filled**2 / (variances + self.noise_variance), state.misfit
        max_misfit = _MAX_MISFIT
        if seen_count:
            rate = min(1.0, seen_count / _MISFIT_SAMPLE_SIZE)
            misfit += rate * (np.minimum(squares, _MISFIT_CLIP).sum() / seen_count - misfit)
            # Under strong noise, even a lost state adds little to the innovations.
            chance = _MISFIT_SIGNIFICANCE * math.sqrt(2 * rate / seen_count)
            max_misfit = min(max_misfit, 1 + max(chance, self._lost_misfit))
        if seen_count and misfit > max_misfit:
            self._widen_spread(anomalies, filled, variances, is_seen, state.step)
            observed = self.sensors.observe_fields(anomalies[:point_count])
            variances = np.vecdot(observed, observed)
            squares = filled**2 / (variances + self.noise_variance)
            misfit, is_reset = (1 + max_misfit) / 2, True
        precisions = is_seen / self.noise_variance
        if squares.max() > OUTLIER_THRESHOLD**2:
            # The pull of an outlier falls with the cube of its distance.
            excess = np.maximum(squares / OUTLIER_THRESHOLD**2, 1) ** 2 - 1
            precisions = is_seen / (
                self.noise_variance + excess * (variances + self.noise_variance)
            )
        columns = filled[:, None] if deviations is None else np.column_stack([filled, deviations])
        weights, transform = self._analyze_row(observed, columns, precisions, state.step)
        if deviations is not None:
            corrections = self.patches.combine_members(anomalies, weights[..., 1:])
        ensemble = self.patches.combine_members(
            anomalies, weights[..., :1] + transform / self._norm
        )
        ensemble += mean[:, None]
        mean = ensemble[:point_count].sum(axis=1) / settings.member_count
        anomalies = (ensemble[:point_count] - mean[:, None]) * self._norm
        norm = float(np.vdot(weights[..., 0], weights[..., 0])) / len(weights)
        norm = state.weight_norm + _INFLATION_RATE * (norm - state.weight_norm)
        state = EnsembleState(ensemble, norm, misfit, state.step)
        memory = 0.0 if is_reset else 1 / inflation
        analysis = Analysis(weights, transform)
        return Cycle(
            mean,
            anomalies,
            analysis,
            memory,
            span,
            innovations,
            variances,
            precisions,
            is_reset,
            state,
            None if deviations is None else corrections,
        )

    def _replace_diverged(self, state: EnsembleState) -> tuple[FloatArray, bool]:
        """The ensemble, with climatological states for diverged members; and whether any were."""
        if not (is_diverged := self.space.find_diverged_members(state.ensemble)).any():
            return state.ensemble, False
        ensemble, climatology = state.ensemble.copy(), self.problem.climatology
        draws = self._draw_anomalies(self._seek_generator(2 * state.step + 1))[:, is_diverged]
        if 2 * is_diverged.sum() > len(is_diverged):
            ensemble[:, is_diverged] = climatology.mean[:, None] + draws / self._norm
        else:
            ensemble[:, is_diverged] = ensemble[:, ~is_diverged].mean(axis=1, keepdims=True) + draws
        return ensemble, True

    def _draw_anomalies(self, rng: np.random.Generator) -> FloatArray:
        """Centered anomalies (column, member) with the climatological covariance."""
        return self._draw_columns(self.problem.climatology.anomalies, rng)

    def _draw_columns(self, samples: FloatArray, rng: np.random.Generator) -> FloatArray:
        count = self.settings.member_count
        draws = samples.T[rng.integers(samples.shape[1], size=count)]
        draws -= draws.sum(axis=0) / count
        draws *= self._norm
        return draws.T

    def _add_model_error(
        self, mean: FloatArray, anomalies: FloatArray, rng: np.random.Generator
    ) -> None:
        if share := self.settings.model_error:
            persistence, center = math.sqrt(1 - share**2), self.problem.climatology.mean
            mean[:] = center + persistence * (mean - center)
            anomalies[:] = persistence * anomalies + share * self._draw_anomalies(rng)
        if self._noise_root is not None:
            # Draws that are orthogonal to the anomalies add exactly the noise's covariance.
            count, rank = self.settings.member_count, self._noise_root.shape[1]
            columns = np.hstack([np.ones((count, 1)), anomalies.T, rng.normal(size=(count, rank))])
            anomalies[: len(self._noise_root)] += (
                self._noise_root @ np.linalg.qr(columns)[0][:, -rank:].T
            )
        elif self._noise is not None:
            anomalies[: self.space.point_count] += self._draw_columns(self._noise.T, rng)

    def _widen_spread(
        self,
        anomalies: FloatArray,
        innovations: FloatArray,
        variances: FloatArray,
        is_seen: NDArray[np.bool_],
        step: int,
    ) -> None:
        """Add climatological anomalies that explain the excess of the innovations' variance."""
        scale = self.problem.sensor_variance[is_seen]
        squares = innovations[is_seen] ** 2 / scale
        expected = np.mean((variances + self.noise_variance)[is_seen] / scale)
        actual = np.minimum(squares, 25 * np.median(squares)).mean()
        share = np.clip(actual - expected, expected, 1) if expected < 1 else 1.0
        anomalies += math.sqrt(share) * self._draw_anomalies(self._seek_generator(2 * step + 1))
