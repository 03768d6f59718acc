"""The subset of terms that is best under a quadratic approximation of the likelihood."""

import numpy as np

from chaoscast.data.dataset import FloatArray

_MAX_MOVES = 400


def select_subset(gram: FloatArray, cross: FloatArray, threshold: float) -> list[int]:
    """The columns S that maximize crossₛᵀ gramₛ⁻¹ crossₛ - ``threshold`` |S|, for a unit diagonal.

    Similar terms stand in for each other, so the search starts from none and from all, and may
    exchange two terms for one.
    """

    def score_columns(columns: list[int]) -> float:
        explained = cross[columns] @ np.linalg.solve(gram[np.ix_(columns, columns)], cross[columns])
        return float(explained) - threshold * len(columns)

    def prune_columns(columns: list[int], protected: int = -1) -> list[int]:
        columns = list(columns)
        while len(columns) > 1:
            inverse = np.linalg.inv(gram[np.ix_(columns, columns)])
            losses = (inverse @ cross[columns]) ** 2 / np.diag(inverse)
            losses[np.equal(columns, protected)] = np.inf
            if losses.min() > threshold:
                break
            del columns[losses.argmin()]
        return columns

    def improve_columns(columns: list[int]) -> list[int]:
        for _ in range(_MAX_MOVES):
            others = (x for x in range(len(cross)) if x not in columns)
            trials = [prune_columns(prune_columns([*columns, x], x)) for x in others]
            best = max(trials, key=score_columns, default=columns)
            if score_columns(best) <= score_columns(columns) + 1e-6:
                break
            columns = best
        return columns

    results = [improve_columns([]), improve_columns(prune_columns(list(range(len(cross)))))]
    return sorted(results[score_columns(results[1]) > score_columns(results[0])])
