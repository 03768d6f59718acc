"""Stepwise selection of the columns of a least-squares problem."""

import math
from collections.abc import Sequence

import numpy as np

from chaoscast.data.dataset import FloatArray
from chaoscast.geometry.partition import IndexArray

_RIDGE = 1e-10  # on the norm of unit columns; it grows with the index, so that ties go to the first
_MAX_ELIMINATED = 120  # of more columns, a forward selection comes first


class SparseRegression:
    """One factorization of a design (sample, column), for any number of targets."""

    def __init__(self, design: FloatArray) -> None:
        from scipy.linalg import qr

        norms = np.linalg.norm(design, axis=0)
        self.norms = np.where(norms > 1e-13 * math.sqrt(len(design)), norms, np.inf)
        self._q, self._r = qr(design / self.norms, mode="economic", check_finite=False)

    def select_columns(
        self,
        target: FloatArray,
        penalty: float,
        max_count: int,
        min_error: float,
        start: Sequence[int] | None = None,
    ) -> tuple[IndexArray, FloatArray]:
        """The columns and coefficients that minimize log(error² + min_error²) + penalty * count.

        With ``start``, it chooses only among those columns and the best one to add to them.
        """
        projection = self._q.T @ target
        outside = np.sum((target - self._q @ projection) ** 2) + len(target) * min_error**2
        columns = np.flatnonzero(np.isfinite(self.norms))
        if start is not None:
            columns = np.sort(self._select_forward(projection, len(start) + 1, start))
        elif len(columns) > _MAX_ELIMINATED:
            columns = np.sort(self._select_forward(projection, min(2 * max_count, _MAX_ELIMINATED)))
        ridge = np.diag(_RIDGE * (1 + columns))
        q, r = np.linalg.qr(np.vstack([self._r[:, columns], ridge]))
        rotated = q[: len(projection)].T @ projection
        error = outside + np.sum((np.pad(projection, (0, len(columns))) - q @ rotated) ** 2)
        # The rows of R⁻¹ are downdated, because the Gram matrix would square the condition number.
        inverse, best = np.linalg.inv(r), (math.inf, columns[:0], np.zeros(0))
        while True:
            coefficients = inverse @ rotated
            loss = math.log(error) + penalty * len(columns)
            if len(columns) <= max_count and loss < best[0]:
                best = loss, columns, coefficients / self.norms[columns]
            if not len(columns):
                return best[1:]
            squares = np.einsum("ij,ij->i", inverse, inverse)
            index = np.argmin(coefficients**2 / squares)
            error += coefficients[index] ** 2 / squares[index]
            removed, is_kept = inverse[index], np.arange(len(columns)) != index
            inverse, columns = inverse[is_kept], columns[is_kept]
            inverse -= np.outer(inverse @ removed / squares[index], removed)

    def _select_forward(
        self, residual: FloatArray, count: int, start: Sequence[int] = ()
    ) -> IndexArray:
        """Orthogonal least squares: each step adds the column that removes the most error."""
        remaining, selected = self._r.copy(), []
        for step in range(count):
            squares = np.einsum("ij,ij->j", remaining, remaining)
            gains = np.where(
                squares > _RIDGE**2, (residual @ remaining) ** 2 / (squares + 1e-300), 0
            )
            index = start[step] if step < len(start) else int(gains.argmax())
            if squares[index] <= _RIDGE**2:
                continue
            selected.append(index)
            direction = remaining[:, index] / math.sqrt(squares[index])
            remaining -= np.outer(direction, direction @ remaining)
            residual = residual - direction * (direction @ residual)
        return np.array(selected, np.intp)
