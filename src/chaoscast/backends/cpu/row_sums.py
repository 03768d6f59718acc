"""Multithreaded sums over the rows of the regression, whether streamed or cached."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from chaoscast.backends.base import Array, NormalEquations, ResidualSums
from chaoscast.backends.cpu import blas
from chaoscast.backends.cpu.kernels.residual_products import add_residual_products, pack_readouts
from chaoscast.data.dataset import FloatArray
from chaoscast.runtime import threads
from chaoscast.runtime.progress import ProgressCallback

Batch = tuple[Array, FloatArray]  # (row, feature) and (row, output)
MAX_GRAM_BYTES = 2**29  # of all threads together; beyond it, BLAS's threads share one matrix
_GRAM_BATCH_SIZE, _RESIDUAL_BATCH_SIZE = 1024, 240
_MAX_COPIED_ROWS = 256  # more cost more in page faults than a product gains


def count_gram_threads(feature_count: int) -> int:
    """How many threads may each hold a Gram matrix."""
    return max(1, min(threads.get_thread_count(), MAX_GRAM_BYTES // (8 * feature_count**2)))


class RowSource(ABC):
    """A ``FeatureSource`` on this machine."""

    feature_count: int
    output_count: int
    row_count: int
    dtype: str

    @abstractmethod
    def split_rows(self, part_count: int, thinning: int = 1) -> list[Any]:
        """Every ``thinning``-th row, in parts of about equal work."""

    @abstractmethod
    def iterate_batches(self, part: Any, batch_size: int, dtype: Any) -> Iterator[Batch]:
        """The rows of one part. A batch may be overwritten by the next."""

    def accumulate_equations(self, report: ProgressCallback, thinning: int = 1) -> NormalEquations:
        size = self.feature_count
        is_small = self.row_count / thinning * size * (size + 200) < 1e8
        parts = self.split_rows(1 if is_small else count_gram_threads(size), thinning)
        return self.accumulate_parts(parts, report)

    def accumulate_parts(self, parts: list[Any], report: ProgressCallback) -> NormalEquations:
        """Sum some parts, each on one thread."""

        def accumulate_part(part: Any) -> NormalEquations:
            equations = NormalEquations.allocate(self.feature_count, self.output_count)
            for features, targets in self.iterate_batches(part, _GRAM_BATCH_SIZE, np.float64):
                features = np.ascontiguousarray(features)
                blas.add_gram(equations.gram, features)
                blas.add_cross(equations.cross, targets, features)
                equations.row_count += len(features)
                report(len(features))
            return equations

        with threads.limit_blas_threads(max(1, threads.get_thread_count() // len(parts))):
            total, *others = threads.parallel_map(accumulate_part, parts)
        while others:
            total += others.pop()
        return total

    def accumulate_residuals(
        self, readouts: FloatArray, has_targets: bool, report: ProgressCallback, worst_count: int
    ) -> ResidualSums:
        stacked = readouts.reshape(-1, self.feature_count)

        def accumulate_part(part: Any) -> tuple[FloatArray, FloatArray, _WorstRows]:
            products, squares = np.zeros(stacked.shape), np.zeros(len(readouts))
            worst = _WorstRows(worst_count, self.feature_count, self.dtype)
            packed = pack_readouts(stacked, self.dtype)
            for features, targets in self.iterate_batches(part, _RESIDUAL_BATCH_SIZE, self.dtype):
                row_squares = np.empty((len(features), len(readouts)))
                targets = np.ascontiguousarray(targets if has_targets else targets[:, :0])
                add_residual_products(packed, features, targets, products, row_squares)
                squares += row_squares.sum(axis=0)
                worst.add_rows(features, row_squares[:, 0])
                report(len(features))
            return products, squares, worst

        with threads.limit_blas_threads(1):  # targets are projected on a basis as they are read
            sums = threads.parallel_map(
                accumulate_part, self.split_rows(threads.get_thread_count())
            )
        products, squares, (worst, *others) = zip(*sums, strict=True)
        for other in others:
            worst.add_rows(other.rows, other.errors)
        return ResidualSums(
            np.sum(products, axis=0).reshape(readouts.shape), np.sum(squares, axis=0), worst.rows
        )


class _WorstRows:
    """The rows with the largest errors so far."""

    def __init__(self, count: int, feature_count: int, dtype: str) -> None:
        self.rows, self.errors = np.zeros((count, feature_count), dtype), np.zeros(count)

    def add_rows(self, rows: Array, errors: FloatArray) -> None:
        if len(self.errors):
            sources = np.flatnonzero(errors > self.errors.min())
            sources = sources[np.argsort(-errors[sources])][: len(self.errors)]
            slots = np.argsort(self.errors)[: len(sources)]
            is_larger = errors[sources] > self.errors[slots]
            sources, slots = sources[is_larger], slots[is_larger]
            self.rows[slots], self.errors[slots] = rows[sources], errors[sources]


class FeatureCache(RowSource):
    """Rows that are computed once and kept in memory, for a solver that reads them often."""

    def __init__(self, source: RowSource) -> None:
        self.feature_count, self.output_count = source.feature_count, source.output_count
        self.row_count, self.dtype = source.row_count, source.dtype

        def compute_part(part: Any) -> list[Batch]:
            # One batch holds all rows, so its buffer is not overwritten.
            return list(source.iterate_batches(part, self.row_count, self.dtype))

        parts = threads.parallel_map(compute_part, source.split_rows(threads.get_thread_count()))
        self._batches = [batch for part in parts for batch in part]

    def split_rows(self, part_count: int, thinning: int = 1) -> list[list[Batch]]:
        thinned, offset = [], 0
        for features, targets in self._batches:
            rows = slice(-offset % thinning, None, thinning)
            thinned.append((features[rows], targets[rows]))
            offset += len(features)
        return [thinned[index::part_count] for index in range(min(part_count, len(thinned)))]

    def iterate_batches(self, part: list[Batch], batch_size: int, dtype: Any) -> Iterator[Batch]:
        """Rows that need no conversion come all at once, and may be strided."""
        for features, targets in part:
            step = self.row_count if features.dtype == dtype else min(batch_size, _MAX_COPIED_ROWS)
            for start in range(0, len(features), step):
                rows = slice(start, start + step)
                yield np.asarray(features[rows], dtype), targets[rows].copy()
