"""The same regression by conjugate gradients, which never forms the full Gram matrix.

The Gram matrix of a subsample is the preconditioner. Passes over all rows continue until the
fitted values are within a tenth of the residual of the exact ones.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chaoscast.backends.base import FeatureSource
from chaoscast.backends.cpu import blas
from chaoscast.backends.cpu.row_sums import MAX_GRAM_BYTES
from chaoscast.data.dataset import FloatArray
from chaoscast.geometry.partition import Partition
from chaoscast.models.parameters import count_features
from chaoscast.models.settings import Hyperparameters
from chaoscast.runtime import memory, threads
from chaoscast.runtime.progress import ProgressCallback
from chaoscast.training import regression
from chaoscast.training.regression import Solution

MAX_CACHE_BYTES, MAX_STRIDED_CACHE_BYTES = 2**27, 2**30  # of features kept between passes
MAX_USEFUL_COST = 0.9  # relative to the direct solve
_TOLERANCE = 0.005  # on the squared distance to the exact fit, over its squared residual
_MAX_PASSES = 16
_WORST_ROWS_PER_FEATURE = 0.5
_TYPICAL_RANK_PER_FEATURE, _FEW_ROWS_PER_FEATURE = 0.68, 10


class SolverPlan(NamedTuple):
    cost: float  # relative to the direct solve
    thinning: int  # one row in this many goes into the preconditioner
    adds_worst_rows: bool = False  # if that costs less than the passes that it may save
    caches_rows: bool = False


def plan_solver(
    settings: Hyperparameters,
    partition: Partition,
    row_count: int,
    output_count: int,
    is_local: bool = True,
) -> SolverPlan:
    """The cheapest subsample. A smaller one costs less to sum, and needs more passes."""
    feature_count, max_bytes = count_features(settings, partition), float(MAX_CACHE_BYTES)
    if settings.stride > 1 and partition.group_count == 1:
        # A strided row takes several steps to compute, and many times as long as to read.
        max_bytes = min(MAX_STRIDED_CACHE_BYTES, memory.get_thread_share() / 4)
    row_bytes = feature_count * np.dtype(settings.dtype).itemsize
    is_cached = is_local and row_count * row_bytes <= max_bytes
    # Costs are in double-precision multiply-adds, for one row and one feature.
    fan_in = 0 if settings.input_layout == "block" else partition.input_count
    drive_cost = 0 if is_cached else min(settings.stride, 12) * (fan_in + 30) / 2
    pass_cost, plans = drive_cost + max(16, output_count), []
    worst_rows_cost = (_WORST_ROWS_PER_FEATURE + 1 / 3) * feature_count**2 / 2
    # The ridge lowers the effective rank. Rely on that only if rows are few and passes cheap.
    is_optimistic = is_cached and row_count < _FEW_ROWS_PER_FEATURE * feature_count
    rank = feature_count * (_TYPICAL_RANK_PER_FEATURE if is_optimistic else 1)
    for thinning in range(2, min(16, int(row_count / (1.9 * rank))) + 1):
        # Each pass shrinks the squared distance by about the subsample's rank per row.
        pass_count = max(3, math.log(_TOLERANCE) / math.log(thinning * rank / row_count))
        cost = 1 / thinning + pass_count * pass_cost / (feature_count / 2)
        adds_worst_rows = is_local and worst_rows_cost < row_count * pass_cost * pass_count / 2
        plans.append(SolverPlan(cost, thinning, adds_worst_rows, is_cached))
    return min(plans, default=SolverPlan(1.0, 1))


def can_hold_factors(feature_count: int, penalty_count: int) -> bool:
    """Whether a Gram matrix and a factor for each penalty fit in the memory budget."""
    return 8 * (penalty_count + 1) * feature_count**2 <= MAX_GRAM_BYTES


class BlockConjugateGradient:
    """For one penalty. Every output's search direction serves all outputs."""

    def __init__(
        self, start: Solution, penalty: float, gradient: FloatArray, squares: float, share: float
    ) -> None:
        """``share`` is the fraction of the rows that went into the preconditioner."""
        (self.weights, self.factor), self.penalty = start, penalty
        self._gradient, self._squares, self._share = gradient, squares, share
        self._history: list[tuple[FloatArray, FloatArray]] = []

    def update_direction(self) -> bool:
        """Find the next search direction. False once the weights have converged."""
        direction = self._share * regression.solve_cholesky(self.factor, self._gradient)
        if np.vdot(direction, self._gradient) <= _TOLERANCE * self._squares:
            self.weights = self.weights + 0.5 * direction
            return False
        for earlier, earlier_image in self._history:
            direction -= (direction @ earlier_image.T) @ earlier
        # Outputs differ in size by many orders, and a pass rounds relative to each row.
        norms = np.maximum(np.linalg.norm(direction, axis=1, keepdims=True), 1e-300)
        self.direction = direction / norms
        return True

    def update_weights(self, products: FloatArray) -> None:
        """Step along the direction, given the residual products of a pass with it."""
        image = self.penalty * self.direction - products
        curvatures, axes = np.linalg.eigh(self.direction @ image.T)
        is_usable = curvatures > 1e-6 * curvatures[-1]
        whitening = (axes[:, is_usable] / np.sqrt(curvatures[is_usable])).T
        direction, image = whitening @ self.direction, whitening @ image
        steps = self._gradient @ direction.T
        self.weights = self.weights + steps @ direction
        self._gradient = self._gradient - steps @ image
        self._squares -= float(np.vdot(steps, steps))
        self._history.append((direction, image))


def solve_iteratively(
    source: FeatureSource,
    row_count: int,
    plan: SolverPlan,
    penalties: Sequence[float],
    prior: FloatArray,
    report: ProgressCallback,
) -> dict[float, Solution]:
    """The solutions of the penalties that converge. Each pass over the rows serves all of them."""
    equations = source.accumulate_equations(lambda n: report(n * plan.thinning), plan.thinning)
    share, size = equations.row_count / row_count, len(equations.gram)
    # The rows that the subsample predicts worst are of kinds that it lacks, such as a transient's.
    adds_worst_rows = plan.adds_worst_rows and can_hold_factors(size, len(penalties))
    worst_count = int(_WORST_ROWS_PER_FEATURE * size) * adds_worst_rows
    # The preconditioner's penalty must outweigh rounding; a larger one would hide the distance.
    rounding_error = regression.estimate_rounding_error(equations.gram)
    shifts = {x: min(max(share * x, rounding_error), 10 * share * x) for x in penalties}
    solutions = regression.solve_equations(equations, list(shifts.values()), prior, not worst_count)
    starts = {x: solution for x, solution in zip(shifts, solutions, strict=True) if solution}
    if not starts:
        return {}
    readouts = np.array([start.weights for start in starts.values()])
    sums = source.accumulate_residuals(readouts, True, report, worst_count)
    if worst_count:
        with threads.limit_blas_for_work(worst_count * size**2 / 2):
            blas.add_gram(equations.gram, math.sqrt(share) * sums.worst_rows.astype(np.float64))
    active = []
    for (penalty, start), products, squares in zip(starts.items(), *sums[:2], strict=True):
        if worst_count:
            start.factor[...] = equations.gram
            if regression.factorize_gram(start.factor, shifts[penalty]) is None:
                return {}
        gradient = products - penalty * (start.weights - prior)
        active.append(BlockConjugateGradient(start, penalty, gradient, squares, share))
    converged: dict[float, Solution] = {}
    for pass_index in range(_MAX_PASSES + 1):
        remaining = [solver for solver in active if solver.update_direction()]
        converged |= {
            x.penalty: Solution(x.weights, x.factor) for x in active if x not in remaining
        }
        if not (active := remaining) or pass_index == _MAX_PASSES:
            break
        sums = source.accumulate_residuals(
            np.array([x.direction for x in active]), False, report, 0
        )
        for solver, products in zip(active, sums.products, strict=True):
            solver.update_weights(products)
    return converged
