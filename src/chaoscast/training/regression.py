"""The one regression: W = (C + α W₀)(G + α I)⁻¹, with G = R Rᵀ and C = X Rᵀ.

W₀ = 0 gives the ridge fit, and a trained readout as W₀ gives the transfer update.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from chaoscast.backends.base import NormalEquations
from chaoscast.backends.cpu import blas
from chaoscast.data.dataset import FloatArray
from chaoscast.errors import ChaoscastError
from chaoscast.runtime import threads


class Solution(NamedTuple):
    weights: FloatArray  # (output, feature)
    factor: FloatArray  # the Cholesky factor of G + α I


def estimate_rounding_error(gram: FloatArray) -> float:
    """A few times the most that rounding moves an eigenvalue by."""
    return 1.5e-16 * float(gram.trace())


def factorize_gram(gram: FloatArray, penalty: float) -> FloatArray | None:
    """The Cholesky factor of G + α I, in place; None if rounding makes that singular."""
    is_marginal = penalty < estimate_rounding_error(gram)
    gram.flat[:: len(gram) + 1] += penalty
    with threads.limit_blas_for_work(len(gram) ** 3 / 6):
        if not blas.factorize_cholesky(gram):
            return None
    # No exact eigenvalue is below α. One that rounding leaves near zero would inflate the readout.
    return None if is_marginal and _estimate_min_eigenvalue(gram) < 0.01 * penalty else gram


def _estimate_min_eigenvalue(factor: FloatArray) -> float:
    """By inverse iteration, which finds an isolated eigenvalue in a few steps."""
    vector: FloatArray = np.random.default_rng(0).normal(size=(1, len(factor)))
    for _ in range(3):
        vector = solve_cholesky(factor, vector / np.linalg.norm(vector))
    return float(1 / np.linalg.norm(vector))


def solve_cholesky(factor: FloatArray, rows: FloatArray) -> FloatArray:
    """rows (G + α I)⁻¹, given the factor."""
    with threads.limit_blas_for_work(len(rows) * factor.size):
        return blas.solve_cholesky(factor, rows)


def solve_equations(
    equations: NormalEquations,
    penalties: Sequence[float],
    prior: FloatArray | float,
    overwrite: bool = True,
) -> Iterator[Solution | None]:
    """W for each penalty, or None if singular. With ``overwrite``, the last one destroys G."""
    for count, penalty in enumerate(penalties, 1):
        threads.check_cancellation()
        gram = equations.gram if overwrite and count == len(penalties) else equations.gram.copy()
        if (factor := factorize_gram(gram, penalty)) is None:
            yield None
        else:
            yield Solution(solve_cholesky(factor, equations.cross + penalty * prior), factor)


def solve_until_regular[Result](
    solve: Callable[[float], Result | None], penalty: float, fixed_name: str | None = None
) -> tuple[Result, float]:
    """Multiply the penalty by 10 while ``solve`` finds it singular, and return the one used.

    A penalty that the user fixed as ``fixed_name`` is not changed, and raises an error instead.
    """
    while (result := solve(penalty)) is None:
        if fixed_name or not np.isfinite(penalty):
            raise ChaoscastError(
                f"the regression is singular with {fixed_name or 'ridge'} = {penalty:g}: raise "
                f"{fixed_name or 'ridge'}, or leave it unset"
            )
        penalty = float(f"{10 * (penalty or 1e-12):.6g}")
    return result, penalty
