"""The back end for a Dask cluster. Workers run the CPU code, and return sums or rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from chaoscast.backends.base import (
    Array,
    Engine,
    FeatureSource,
    NormalEquations,
    ResidualSums,
    RolloutInputs,
    RolloutState,
)
from chaoscast.backends.cpu.engine import CPU, concatenate_states
from chaoscast.backends.cpu.features import FeatureStream
from chaoscast.data.dataset import FloatArray
from chaoscast.geometry.grid import Grid
from chaoscast.models.parameters import ModelParameters
from chaoscast.runtime.cluster import Cluster, ScatteredValue
from chaoscast.runtime.progress import ProgressCallback, ignore_progress


class DistributedEngine:
    """Synchronizes on the client, and divides the members of a rollout among the workers."""

    def __init__(self, local: Engine, cluster: Cluster) -> None:
        self._cluster, self._task = cluster, ScatteredValue(partial(_advance_members, local))
        self.parameters, self.grid = local.parameters, local.grid
        self.memory_length, self.step_cost = local.memory_length, local.step_cost
        self.synchronize_state, self.project_errors = local.synchronize_state, local.project_errors
        self.compute_residuals = local.compute_residuals

    def advance_state(
        self,
        state: RolloutState,
        step_count: int,
        inputs: RolloutInputs,
        dtype: DTypeLike = np.float64,
        report: ProgressCallback = ignore_progress,
    ) -> tuple[Array, RolloutState]:
        members = np.arange(len(state.reservoir))
        parts = np.array_split(members, min(len(members), self._cluster.thread_count))
        tasks = [
            (state.select_members(x), step_count, inputs.select_members(x), dtype) for x in parts
        ]
        results = self._cluster.map(self._task, tasks, lambda i: report(step_count * len(parts[i])))
        rows, states = zip(*results, strict=True)
        return np.concatenate(rows), concatenate_states(states)


def _advance_members(engine: Engine, arguments: tuple[Any, ...]) -> tuple[Array, RolloutState]:
    return engine.advance_state(*arguments)


class DistributedFeatures:
    """A ``FeatureSource`` whose rows stay on the workers, in one part for each thread."""

    def __init__(self, stream: FeatureStream, cluster: Cluster) -> None:
        self._cluster, self._row_count = cluster, stream.row_count
        parts = stream.split_rows(cluster.thread_count)
        self._parts = [ScatteredValue(stream.select_segments(part)) for part in parts]

    def accumulate_equations(self, report: ProgressCallback, thinning: int = 1) -> NormalEquations:
        gram, cross, count = self._cluster.map_sum(partial(_sum_equations, thinning), self._parts)
        report(count)
        return NormalEquations(np.require(gram, requirements=["C", "A", "W"]), cross, count)

    def accumulate_residuals(
        self, readouts: FloatArray, has_targets: bool, report: ProgressCallback, worst_count: int
    ) -> ResidualSums:
        """No worst rows are sent back."""
        sums = self._cluster.map_sum(partial(_sum_residuals, readouts, has_targets), self._parts)
        report(self._row_count)
        return ResidualSums(*sums)


def _sum_equations(thinning: int, stream: FeatureStream) -> tuple[Any, ...]:
    return tuple(vars(stream.accumulate_equations(ignore_progress, thinning)).values())


def _sum_residuals(readouts: FloatArray, has_targets: bool, stream: FeatureStream) -> ResidualSums:
    return stream.accumulate_residuals(readouts, has_targets, ignore_progress, 0)


class DistributedBackend:
    """See ``Backend``."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster

    def compile_model(self, parameters: ModelParameters, grid: Grid) -> Engine:
        return DistributedEngine(CPU.compile_model(parameters, grid), self.cluster)

    def map_groups[Result](
        self,
        solve: Callable[[FeatureStream, FeatureSource, ProgressCallback], Result],
        streams: Sequence[FeatureStream],
        report: ProgressCallback,
    ) -> list[Result]:
        """A task is a whole group if there are enough groups, and otherwise a part of its rows."""
        if len(streams) < self.cluster.thread_count:
            return [solve(x, DistributedFeatures(x, self.cluster), report) for x in streams]
        first = streams[0].select_segments(streams[0].split_rows(1)[0])
        task = partial(_solve_group, solve, first)
        return self.cluster.map(task, range(len(streams)), lambda _: report(first.row_count))


def _solve_group(solve: Callable[..., Any], first: FeatureStream, group: int) -> Any:
    stream = first.select_group(group)
    return solve(stream, stream, ignore_progress)
