"""The interface between a model's parameters and the hardware that runs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from chaoscast.data.dataset import FloatArray, flatten_rows
from chaoscast.data.forced_trajectory import ForcingFunction
from chaoscast.geometry.grid import Grid
from chaoscast.geometry.partition import IndexArray
from chaoscast.models.parameters import ModelParameters
from chaoscast.runtime.progress import ProgressCallback, ignore_progress

Array = NDArray[Any]
# SplitMix64: its increment, and the shift and multiplier of each mixing round.
HASH_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
HASH_ROUNDS = (
    (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)),
    (np.uint64(27), np.uint64(0x94D049BB133111EB)),
)


class RolloutState(NamedTuple):
    """A batch of members between two steps. Unpadded, picklable and never modified."""

    reservoir: Array  # (member, tile, node)
    prediction: Array  # (member, point or basis vector): the next row, scaled
    lags: FloatArray  # (member, lag, component): the past that a base model reads
    conserved_level: FloatArray  # (member,): the prediction's conserved component
    limits: FloatArray  # (member, 2): the scaled range outside which a member has diverged
    divergence_step: NDArray[np.int64]  # (member,): the first step that is NaN, or -1
    step: int = 0

    def select_members(self, members: IndexArray) -> RolloutState:
        return RolloutState._make([*(array[members] for array in self[:-1]), self.step])


class RolloutInputs(NamedTuple):
    """The forcing and the process noise of each member, as functions of the step."""

    forcing: tuple[ForcingFunction, ...] = ()
    errors: FloatArray | None = None  # (sample, point or basis vector) to draw perturbations from
    keys: Array = np.zeros(0, np.uint64)  # (member,)

    def select_members(self, members: IndexArray) -> RolloutInputs:
        forcing = tuple(self.forcing[member] for member in members) if self.forcing else ()
        return RolloutInputs(forcing, self.errors, self.keys[members if self.keys.size else []])

    def evaluate_forcing(self, members: slice, steps: IndexArray) -> Array:
        """(member, step, forcing column)."""
        return np.array([function(steps) for function in self.forcing[members]])

    def draw_perturbations(self, members: slice, steps: IndexArray) -> Array:
        """(member, step, point), chosen by a hash so that batching and chunking change nothing."""
        assert self.errors is not None
        state: Array = self.keys[members, None] + steps.astype(np.uint64)
        for shift, multiplier in HASH_ROUNDS:
            state = (state ^ (state >> shift)) * multiplier
        return self.errors[(state >> np.uint64(32)) % np.uint64(len(self.errors))]


def repeat_on_grid(rows: FloatArray, source: Grid, target: Grid) -> FloatArray:
    """Extend rows (row, point) periodically, or crop them, to another grid."""
    sizes = zip(target.shape, source.shape, strict=True)
    index: Any = np.ix_(*(np.arange(size) % period for size, period in sizes))
    return flatten_rows(rows.reshape(len(rows), source.variable_count, *source.shape)[:, :, *index])


@dataclass
class NormalEquations:
    """Sums over regression rows. Only the upper triangle of ``gram`` is valid."""

    gram: FloatArray  # (feature, feature)
    cross: FloatArray  # (output, feature)
    row_count: int = 0

    @classmethod
    def allocate(cls, feature_count: int, output_count: int) -> Self:
        return cls(np.zeros((feature_count,) * 2), np.zeros((output_count, feature_count)))

    def __iadd__(self, other: Self) -> Self:
        self.gram += other.gram
        self.cross += other.cross
        self.row_count += other.row_count
        return self


class ResidualSums(NamedTuple):
    """Sums over regression rows R, for the residuals E of each of several readouts."""

    products: FloatArray  # E Rᵀ: (readout, output, feature)
    squares: FloatArray  # (readout,): the sum of E²
    worst_rows: Array  # the features of the rows with the first readout's largest residuals


class FeatureSource(Protocol):
    """The regression rows of one group of tiles, wherever they are computed."""

    def accumulate_equations(self, report: ProgressCallback, thinning: int = 1) -> NormalEquations:
        """Sum every ``thinning``-th row."""

    def accumulate_residuals(
        self, readouts: FloatArray, has_targets: bool, report: ProgressCallback, worst_count: int
    ) -> ResidualSums:
        """Sum for E = X - W R, or for E = -W R without targets."""


class Engine(Protocol):
    """A model compiled for one grid: the only code that knows a packed layout."""

    parameters: ModelParameters
    grid: Grid
    memory_length: int | None  # rows of history that determine the state; None if unbounded

    @property
    def step_cost(self) -> float:
        """Multiply-adds for one step of one member."""

    def synchronize_state(self, histories: Sequence[Any]) -> RolloutState:
        """Drive the model from rest with each history."""

    def advance_state(
        self,
        state: RolloutState,
        step_count: int,
        inputs: RolloutInputs,
        dtype: DTypeLike = np.float64,
        report: ProgressCallback = ignore_progress,
    ) -> tuple[Array, RolloutState]:
        """The next rows (member, step, point) in the data's units, and the state after them."""

    def compute_residuals(self, trajectory: Any) -> FloatArray:
        """Scaled one-step errors (time, point) of every row but the first."""

    def project_errors(self, errors: FloatArray) -> FloatArray:
        """Map scaled errors (sample, point) of the training grid to a state's coordinates."""


class Backend(Protocol):
    """Where a call runs. It is passed as an argument."""

    def compile_model(self, parameters: ModelParameters, grid: Grid) -> Engine:
        """Pack a model for rollouts on a grid."""

    def map_groups[Result](
        self,
        solve: Callable[[Any, FeatureSource, ProgressCallback], Result],
        streams: Sequence[Any],
        report: ProgressCallback,
    ) -> list[Result]:
        """Call ``solve(stream, source, report)`` for the ``FeatureStream`` of each group.

        ``source`` sums the stream's rows on this back end.
        """
