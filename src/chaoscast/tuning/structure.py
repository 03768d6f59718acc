"""Testing data for translation and reflection symmetry.

A small model with no memory is fitted under the assumption, and its one-step errors on held-out
data show whether the assumption fails. That tests the dynamics, which needs far less data than
testing the statistics would.
"""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from chaoscast.backends.base import NormalEquations
from chaoscast.backends.cpu.engine import CPU
from chaoscast.backends.cpu.features import FeatureStream
from chaoscast.backends.cpu.row_sums import Batch
from chaoscast.data.dataset import FloatArray, flatten_rows
from chaoscast.data.forced_trajectory import replace_values
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.geometry.partition import get_partition
from chaoscast.geometry.tiling import Tiling, collapse_axes
from chaoscast.models.parameters import ModelParameters
from chaoscast.models.settings import Hyperparameters
from chaoscast.runtime import progress
from chaoscast.training import readout, regression
from chaoscast.tuning import holdout
from chaoscast.tuning.candidates import Candidate, resolve_candidate

_BLOCK_COUNT = 10
_MIN_SAMPLES = 20
_MAX_VALUES = 2**21
_MAX_COMPARED_TILES = 8
_RIDGE_FACTORS = (1, 1e3, 1e6, 1e8, 1e10)
_MIN_SKILL = 0.05  # in log squared error, relative to predicting the time mean


def propose_local_tiles(statistics: DataStatistics, shared: bool) -> Candidate:
    """Tiles sized from the correlation length."""
    lengths = statistics.correlation_lengths
    if statistics.dataset.grid.is_unstructured:
        # Along a space-filling curve, the length is the number of points in a correlated patch.
        size = min(64, _round_to_power_of_two(max(8, 2 * lengths[0])))
        sizes, halos, width = [size], [max(24, 2 * size)], 1.5
    elif len(lengths) == 1:
        sizes = [_round_to_power_of_two((1.6 if shared else 3.2) * lengths[0])]
        halos, width = [max(4, round(4.2 * lengths[0]))], max(2.0, round(1.4 * lengths[0], 1))
    else:  # nodes are spread over an area and inputs grow as its square, so all is smaller
        limit = 8 if len(lengths) == 2 else 2
        sizes = [min(limit, _round_to_power_of_two(max(2, x / 2)) * (2 - shared)) for x in lengths]
        halos = [min(limit, max(2, round(length / 2))) for length in lengths]
        width = max(0.5, round(min(lengths) / 8, 1))
    return _build_tiled_candidate(statistics, sizes, halos, shared, width)


def propose_small_tiles(statistics: DataStatistics) -> Candidate:
    """Small shared tiles make many rows of a few snapshots, but not enough for many nodes."""
    axis_count = len(statistics.dataset.shape)
    size, halo = (4, 2) if axis_count < 3 else (2, 1)
    candidate = _build_tiled_candidate(
        statistics, [size] * axis_count, [halo] * axis_count, True, 2.0
    )
    return replace(candidate, spectral_radius=0.0, max_size=128)


def _round_to_power_of_two(value: float) -> int:
    return int(2 ** round(math.log2(max(1, value))))


def _build_tiled_candidate(
    statistics: DataStatistics, sizes: list[int], halos: list[int], shared: bool, width: float
) -> Candidate:
    """With sizes and halos limited by the grid."""
    shape = statistics.dataset.shape
    sizes = [min(size, max(1, n // 4)) for size, n in zip(sizes, shape, strict=True)]
    halos = [min(halo, (n - size) // 2) for halo, n, size in zip(halos, shape, sizes, strict=True)]
    boundary = collapse_axes(statistics.boundaries)
    tiling = Tiling(collapse_axes(sizes), collapse_axes(halos), shared, boundary)
    return Candidate(tiling=tiling, input_layout="local", input_width=width, spectral_radius=0.05)


class SymmetryTests:
    """What may be assumed about some data. If the data cannot tell, nothing may."""

    def __init__(self, statistics: DataStatistics) -> None:
        self._statistics, self._grid = statistics, statistics.dataset.grid
        max_rows = _MAX_VALUES // self._grid.point_count
        row_count = min(4000, max(200, max_rows), max(2 * _MIN_SAMPLES + 4, 4 * max_rows))
        self._training, ends = holdout.split_both_ends(statistics.dataset, row_count // 2)
        self._held_out = [replace_values(x, flatten_rows(x)) for x in ends if len(x) > 1]
        self._sample_count = sum(len(segment) - 1 for segment in self._held_out)
        is_structured = statistics.is_grid and not self._grid.is_unstructured
        self.is_testable = self._sample_count >= _MIN_SAMPLES and is_structured

    def _build_probe_settings(self, shared: bool) -> Hyperparameters:
        tiles = propose_local_tiles(self._statistics, shared)
        probe = replace(
            tiles, size=400, spectral_radius=0, relative_noise=1e-4, ridge_multiplier=1e3
        )
        return resolve_candidate(probe, {}, self._training)

    def _compute_residuals(self, probe: ModelParameters, segments: list[FloatArray]) -> FloatArray:
        return np.concatenate(
            list(map(CPU.compile_model(probe, self._grid).compute_residuals, segments))
        )

    def _fit_centered_probe(self) -> ModelParameters | None:
        """Shared tiles, fitted as if each point had its own intercept, then given their mean.

        An ordinary fit would infer the position from the flow there, and hide most of a forcing.
        """
        dataset, settings = self._training, self._build_probe_settings(shared=True)
        stride = min(settings.stride, max(1, sum(dataset.lengths) // 20))
        probe = readout.initialize_model(replace(settings, stride=stride, shifts=1), dataset)
        stream, feature_means, target_means = FeatureStream(probe, dataset), [], []
        centered = NormalEquations.allocate(stream.feature_count, stream.output_count)
        for tile in stream.tiles:
            tile_stream = stream.select_group(0, range(tile, tile + 1))
            sums = tile_stream.accumulate_equations(progress.ignore_progress)
            means = sums.gram[:, -1] / sums.row_count  # the last feature is the constant
            centered.gram += sums.gram - sums.row_count * np.outer(means, means)
            centered.cross += sums.cross - np.outer(sums.cross[:, -1], means)
            feature_means.append(means)
            target_means.append(sums.cross[:, -1] / sums.row_count)
        (solution,) = regression.solve_equations(centered, [settings.ridge], 0.0)
        if solution is None:
            return None
        weights = solution.weights
        weights[:, -1] += np.mean(target_means, axis=0) - weights @ np.mean(feature_means, axis=0)
        return replace(probe, readout=weights[None])

    @cached_property
    def has_translation(self) -> bool:
        """Whether shared tiles have skill, and neither separate tiles nor corrections add any."""
        if not (self.is_testable and "periodic" in self._statistics.boundaries) or self._grid.mask:
            return False
        return self._has_homogeneous_errors() and self._has_accurate_shared_readout()

    def _has_accurate_shared_readout(self) -> bool:
        """Whether, on a sample of tiles, one readout predicts as well as a readout for each."""
        dataset, settings = self._training, self._build_probe_settings(shared=True)
        probe = readout.initialize_model(replace(settings, stride=1, shifts=1), dataset)
        training = FeatureStream(probe, dataset)
        held_out = FeatureStream(probe, dataset.replace_trajectories(self._held_out))
        penalties = [settings.ridge * factor for factor in _RIDGE_FACTORS]
        pooled = NormalEquations.allocate(training.feature_count, training.output_count)

        def compute_error(equations: NormalEquations, batches: list[Batch]) -> float:
            """The mean log squared error of the batches, at the best penalty."""
            errors = [
                np.mean([np.log(np.mean((x @ fit.weights.T - y) ** 2) + 1e-30) for x, y in batches])
                for fit in regression.solve_equations(equations, penalties, 0.0)
                if fit is not None
            ]
            return float(min(errors, default=math.inf))

        batches, separate_errors = [], []
        rng = np.random.default_rng(0)  # evenly spaced tiles could all lie on one grid line
        for tile in rng.permutation(len(training.tiles))[:_MAX_COMPARED_TILES].tolist():
            streams = [x.select_group(0, range(tile, tile + 1)) for x in (training, held_out)]
            equations = streams[0].accumulate_equations(progress.ignore_progress)
            pooled.gram += equations.gram
            pooled.cross += equations.cross
            batches.append(streams[1].compute_test_rows(held_out.row_count))
            separate_errors.append(compute_error(equations, batches[-1:]))
        mean_error = np.mean([np.log(np.var(y, axis=0).mean() + 1e-30) for _, y in batches])
        shared_error = compute_error(pooled, batches)
        return bool(shared_error < min(np.mean(separate_errors), mean_error - _MIN_SKILL))

    def _has_homogeneous_errors(self) -> bool:
        """True unless a correction for each point, fitted on other rows, improves shared tiles."""
        statistics = self._statistics
        if (probe := self._fit_centered_probe()) is None:
            return False
        errors = self._compute_residuals(probe, self._held_out)
        halves = [np.median(np.abs(half), axis=0) for half in np.array_split(errors, 2)]
        if np.minimum(*halves).max() > 10 * np.median(np.maximum(*halves)):
            return False  # the same point fails at both ends of the record, as a boundary does
        # In a short record a pattern does not move, and neither do the probe's errors.
        min_gain = 0.002 if self._sample_count > 10 * statistics.correlation_time else 1.0
        values = statistics.scaling.scale_values(np.concatenate([x[:-1] for x in self._held_out]))
        # A constant detects a forcing; the neighbors detect coefficients that vary in space.
        neighbors = [np.roll(values, shift, 1) for shift in (0, 1, -1)]
        regressors = np.stack([np.ones_like(values), *neighbors], 2)
        return all(_measure_pointwise_gain(errors, regressors[..., :n]) < min_gain for n in (1, 4))

    @cached_property
    def has_reflection(self) -> bool:
        """Whether the mirror image -u(-x) of held-out data is predicted as well as the data."""
        grid = self._grid
        if not self.is_testable or grid.mask or grid.column_count != math.prod(grid.shape):
            return False
        # Shared tiles cannot represent a forcing, and so would miss its asymmetry.
        probe = readout.train_model(
            CPU, self._build_probe_settings(self.has_translation), self._training, False
        )
        mirror_index = get_partition(probe.settings.tiling, grid).mirror_index
        original, mirrored = (
            np.log((self._compute_residuals(probe, segments) ** 2).mean(axis=1) + 1e-30)
            for segments in (self._held_out, [-x[:, mirror_index] for x in self._held_out])
        )
        if np.median(original) > math.log(0.1):  # a probe with no skill predicts both equally badly
            return False
        excess, error = _estimate_mean(mirrored - original)
        # Random weights fit the two sides unequally, which matters only if they fit well.
        tolerance = 0.5 if np.median(original) < math.log(1e-6) else 0.002
        return excess < tolerance + min(3 * error, 0.02)


def _estimate_mean(values: FloatArray) -> tuple[float, float]:
    """The mean and its standard error, from block means."""
    means = np.array([block.mean() for block in np.array_split(values, _BLOCK_COUNT)])
    return float(means.mean()), float(means.std(ddof=1) / math.sqrt(_BLOCK_COUNT))


def _measure_pointwise_gain(errors: FloatArray, regressors: FloatArray) -> float:
    """By how much, in log squared error, a regression for each point helps on the other half.

    A gain that could be chance counts as zero.
    """
    halves, gains = (slice(0, len(errors) // 2), slice(len(errors) // 2, None)), []
    for train, test in (halves, halves[::-1]):
        x = regressors[train].swapaxes(0, 1)
        gram = x.swapaxes(1, 2) @ x + 1e-6 * x.shape[1] * np.eye(x.shape[2])
        weights = np.linalg.solve(gram, x.swapaxes(1, 2) @ errors[train].T[..., None])[..., 0]
        # What all points have in common is the probe's error, not a property of the position.
        common = errors[test] - regressors[test] @ weights.mean(axis=0)
        local = errors[test] - np.einsum("tpk,pk->tp", regressors[test], weights)
        gains.append(np.log(((common**2).sum(axis=1) + 1e-30) / ((local**2).sum(axis=1) + 1e-30)))
    gain, error = _estimate_mean(np.concatenate(gains))
    return gain if gain > 4 * error else 0.0
