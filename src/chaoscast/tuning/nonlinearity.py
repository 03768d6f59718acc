"""Regressions of a first guess's changes on a tendency's terms, by the trapezoid rule."""

from dataclasses import replace

import numpy as np

from chaoscast.backends.cpu.integrator import evaluate_terms
from chaoscast.data.dataset import Dataset, FloatArray
from chaoscast.models.tendency import TendencyModel, Term
from chaoscast.training.snapshot_pairs import SnapshotPairs
from chaoscast.training.sparse_regression import SparseRegression
from chaoscast.training.term_library import build_library

_MAX_PAIRS, _MAX_POINTS, _MAX_CELLS, _MAX_TERMS = 500, 2**16, 128, 70
_MAX_PRESELECTED_LIBRARY = 140
_RANK_TOLERANCE, _BLOCK_COUNT = 1e-4, 10


def _build_regression(model: TendencyModel, guess: Dataset) -> tuple[FloatArray, FloatArray]:
    """The terms (sample, term), and the scaled changes (sample, variable)."""
    variable_count = len(model.offsets)
    cell_count = guess.point_count // variable_count
    count = int(np.clip(_MAX_POINTS // cell_count, 4, _MAX_PAIRS))
    inputs, targets, forcing = SnapshotPairs.sample(guess, model.scaling, count)
    cells = np.arange(0, cell_count, -(-cell_count // _MAX_CELLS))
    values = [evaluate_terms(model, guess.grid, x, forcing, cells) for x in (inputs, targets)]
    changes = (targets - inputs).reshape(-1, variable_count, cell_count)[..., cells]
    return np.mean(values, axis=0).reshape(-1, len(model.terms)), changes.mT.reshape(
        -1, variable_count
    )


def _solve_regression(design: FloatArray, targets: FloatArray) -> FloatArray:
    norms = np.linalg.norm(design, axis=0) + 1e-300
    return np.linalg.lstsq(design / norms, targets, _RANK_TOLERANCE)[0] / norms[:, None]


def regress_coefficients(model: TendencyModel, guess: Dataset) -> TendencyModel:
    """Noise shrinks these coefficients, but their signs hold."""
    (design, changes), coefficients = _build_regression(model, guess), np.zeros(len(model.terms))
    for equation in range(len(model.offsets)):
        columns = [term.equation == equation for term in model.terms]
        coefficients[columns] = _solve_regression(design[:, columns], changes[:, [equation]])[:, 0]
    return replace(model, coefficients=coefficients)


def preselect_terms(template: TendencyModel, guess: Dataset, max_count: int) -> list[Term]:
    """Up to ``max_count`` likely terms of up to second degree, for each of many equations."""
    library = build_library(template, guess.grid, _MAX_PRESELECTED_LIBRARY)
    library = [term for term in library if len(term.factors) <= 2]
    design, changes = _build_regression(template.replace_terms(dict.fromkeys(library, 0.0)), guess)
    regression = SparseRegression(design)
    return [
        library[column]._replace(equation=equation)
        for equation, target in enumerate(changes.T)
        for column in regression.select_columns(target, 4 / len(target), max_count, 1e-9)[0]
    ]


def _sum_typical_squares(residuals: FloatArray) -> FloatArray:
    """Without the largest quarter: products extrapolate badly to states that one block visits."""
    return np.sort(residuals**2, axis=0)[: 1 + 3 * len(residuals) // 4].sum(axis=0) + 1e-300


def measure_nonlinear_gain(template: TendencyModel, guess: Dataset) -> float:
    """The share of the linear terms' squared error that products remove, in the best equation.

    Alternate blocks of rows predict each other, so a linear stochastic record gains nothing.
    """
    library = build_library(template, guess.grid, _MAX_TERMS)
    if not library:
        return 0.0
    model, rows = (
        template.replace_terms(dict.fromkeys(library, 0.0)),
        max(guess.trajectories, key=len),
    )
    size = max(2, len(rows) // _BLOCK_COUNT)
    blocks = [rows[start : start + size] for start in range(0, len(rows) - 1, size)]
    first, second = (
        _build_regression(model, guess.replace_trajectories(blocks[i::2])) for i in (0, 1)
    )
    errors = []
    for degree in (1, 2, 3):
        columns = [len(term.factors) <= degree for term in library]
        residuals = [
            actual - tested[:, columns] @ _solve_regression(design[:, columns], changes)
            for (design, changes), (tested, actual) in ((first, second), (second, first))
        ]
        errors.append(_sum_typical_squares(np.vstack(residuals)))
    # A linear fit that extrapolates poorly is no evidence of nonlinearity.
    baseline = np.minimum(errors[0], _sum_typical_squares(np.vstack([first[1], second[1]])))
    return float(np.max(1 - np.minimum(*errors[1:]) / baseline))
