"""A forecast in progress, with what is needed to return its rows in the history's type."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chaoscast.backends.base import Array
from chaoscast.backends.rollout import Rollout
from chaoscast.data.dataset import wrap_result
from chaoscast.data.metadata import ArrayMetadata
from chaoscast.data.preprocessor import PreparedData, Preprocessor
from chaoscast.data.resampling import resample_periodic
from chaoscast.errors import DivergenceWarning
from chaoscast.runtime.progress import ProgressCallback, ignore_progress

CHUNK_VALUES = 2**22


@dataclass(frozen=True, eq=False, repr=False)
class State:
    """Where a forecast stands. It is immutable, so it can be continued any number of times.

    ``Model.synchronise`` and ``Model.advance`` return one, and it serves as a history. Only
    ``steps`` and ``diverged`` are public.
    """

    rollout: Rollout
    history: PreparedData
    metadata: tuple[ArrayMetadata, ...]  # of the result, which may have a member dimension
    preprocessor: Preprocessor

    @property
    def steps(self) -> int:
        """The number of rows forecast so far."""
        return self.rollout.step

    @property
    def diverged(self) -> dict[int, int]:
        """For each member that has diverged, the index of its first row of NaN."""
        return {
            i: step for i, step in enumerate(self.rollout.divergence_step.tolist()) if step >= 0
        }

    def __repr__(self) -> str:
        count = count_members(self)
        return f"<State of {count} members after {self.steps} steps, diverged: {self.diverged}>"


def count_members(state: State) -> int:
    return len(state.rollout.divergence_step)


def get_time_step(state: State) -> float | None:
    return state.preprocessor.schema.dt or state.history.dataset.dt


def iterate_anomalies(
    state: State,
    step_count: int,
    chunk_size: int | None,
    report: ProgressCallback = ignore_progress,
) -> Iterator[tuple[Array, State]]:
    """Chunks (member, step, point) on the history's own grid, each with the state after it."""
    working_grid, grid = state.history.working_grid, state.history.dataset.grid
    dtype = np.result_type(*(metadata.real_dtype for metadata in state.metadata))
    chunk_size = chunk_size or max(
        1, CHUNK_VALUES // (count_members(state) * working_grid.point_count)
    )
    for offset in range(0, step_count, chunk_size):
        rows, rollout = state.rollout.advance(min(chunk_size, step_count - offset), dtype, report)
        if working_grid != grid:
            snapshots = rows.reshape(*rows.shape[:2], *working_grid.snapshot_shape)
            rows = resample_periodic(snapshots, grid.shape).reshape(*rows.shape[:2], -1)
        yield rows, (state := replace(state, rollout=rollout))


def compute_anomalies(
    state: State, step_count: int, report: ProgressCallback = ignore_progress
) -> tuple[Array, State]:
    """``iterate_anomalies`` as one array. A finer working grid is never held for all steps."""
    is_resampled = state.history.working_grid != state.history.dataset.grid
    chunks, states = zip(
        *iterate_anomalies(state, step_count, None if is_resampled else step_count, report),
        strict=True,
    )
    return chunks[0] if len(chunks) == 1 else np.concatenate(chunks, axis=1), states[-1]


def restore_rows(rows: Array, state: State) -> Array:
    """Undo the preprocessing of the rows that ended in a state."""
    return state.preprocessor.restore_rows(rows, state.history.dataset, state.steps - rows.shape[1])


def wrap_rows(rows: Array, state: State) -> Any:
    """The rows that ended in a state, in the history's type."""
    first_step, is_list = state.steps - rows.shape[1], state.history.dataset.is_list
    warn_of_divergence(state, first_step)
    return wrap_result(
        state.metadata, is_list, restore_rows(rows, state), first_step, get_time_step(state)
    )


def warn_of_divergence(state: State, first_step: int) -> None:
    if new := [
        f"member {i} at step {step}" for i, step in state.diverged.items() if step >= first_step
    ]:
        warnings.warn(
            f"{len(new)} of {count_members(state)} forecasts diverged, and are NaN from there on: "
            f"{', '.join(new[:10])}. More training noise usually prevents this",
            DivergenceWarning,
            stacklevel=4,
        )
