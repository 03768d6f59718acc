"""Noisy or incomplete training data, beside a complete first guess that the usual fit can read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from chaoscast.assimilation.interpolation import (
    interpolate_in_time,
    interpolate_optimally,
    remove_spikes,
)
from chaoscast.assimilation.noise import NoiseBound, bound_noise
from chaoscast.assimilation.observations import (
    Observations,
    assign_variables,
    get_regular_shape,
    is_spatial,
)
from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows
from chaoscast.data.forced_trajectory import get_forcing_values
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.runtime import memory, threads


@dataclass(frozen=True, eq=False)
class ObservedData:
    dataset: Dataset

    @cached_property
    def rows(self) -> list[FloatArray]:
        """(time, point) of each trajectory, with NaN under the mask too."""
        dataset = self.dataset
        size = 64 * sum(dataset.lengths) * dataset.point_count
        memory.require_memory(size, "a fit of noisy or incomplete data", "pass less data")
        return [
            np.where(dataset.grid.is_masked, np.nan, flatten_rows(x)) for x in dataset.trajectories
        ]

    @cached_property
    def noise_bound(self) -> NoiseBound:
        return bound_noise(
            self.rows, assign_variables(self.dataset), get_regular_shape(self.dataset)
        )

    @cached_property
    def moments(self) -> tuple[FloatArray, FloatArray]:
        """(point,): the mean, and the standard deviation about it, pooled over each variable."""
        counts = sum(np.isfinite(x).sum(axis=0) for x in self.rows)
        mean = sum(np.nansum(x, axis=0) for x in self.rows) / np.maximum(counts, 1)
        squares = sum(np.nansum((x - mean) ** 2, axis=0) for x in self.rows)
        variables = assign_variables(self.dataset)
        variance = np.bincount(variables, squares) / np.maximum(np.bincount(variables, counts), 1)
        return mean, np.where(variance > 0, np.sqrt(variance), 1)[variables]

    def build_dataset(self, trajectories: Sequence[FloatArray]) -> Dataset:
        """Complete rows (time, point) with the data's labels."""
        grid = self.dataset.grid
        arrays = (
            np.where(grid.is_masked, 0, x).reshape(-1, *grid.snapshot_shape) for x in trajectories
        )
        return replace(self.dataset, trajectories=tuple(arrays), has_missing=False, cluster=None)

    def interpolate_rows(self, removes_noise: bool) -> Dataset:
        """Fill the gaps without a model."""
        (mean, std), dataset, is_periodic = self.moments, self.dataset, False
        shape, bound = get_regular_shape(dataset), self.noise_bound
        records = list(map(remove_spikes, self.rows)) if removes_noise else self.rows
        if shape and not dataset.grid.mask:
            sample = interpolate_in_time(max(records, key=len)[:1000] - mean) + mean
            is_periodic = set(DataStatistics(self.build_dataset([sample])).boundaries) == {
                "periodic"
            }
        if is_periodic and is_spatial(dataset):  # a short record's mean at each point is noisy
            variables = assign_variables(dataset)
            mean = (np.bincount(variables, mean) / np.bincount(variables))[variables]
        noise = np.where(bound.is_white & removes_noise, bound.std, 0)[assign_variables(dataset)]
        with threads.limit_blas_for_work(len(self.rows[0]) * float(dataset.point_count) ** 2):
            filled = [
                mean
                + std * interpolate_optimally((x - mean) / std, noise / std, shape, is_periodic)
                for x in records
            ]
        return self.build_dataset(filled)

    def read_anomalies(self, guess: Dataset, prepared: Dataset) -> list[Observations]:
        """The observations after the preprocessing that has turned ``guess`` into ``prepared``."""
        return [
            Observations(
                rows + (flatten_rows(after) - flatten_rows(before)), get_forcing_values(after)
            )
            for rows, before, after in zip(
                self.rows, guess.trajectories, prepared.trajectories, strict=True
            )
        ]
