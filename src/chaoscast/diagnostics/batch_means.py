"""Time averages with batch-means confidence intervals, computed in constant memory."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows
from chaoscast.runtime import threads

BATCH_COUNT = 10  # small, so that each batch spans many correlation times
_MAX_BINS = 400
_BLOCK_VALUES = 2**16  # fits in the CPU cache
_READ_VALUES = 2**19  # values in one read from a file
_MAX_BUFFERED_VALUES = 2**25  # over all threads


@dataclass(frozen=True, eq=False)
class Estimate:
    """A statistic with its sampling uncertainty.

    Attributes
    ----------
    value, error : ndarray
        The statistic and its standard error, of equal shape (0-d for a scalar statistic).
    freedom : int
        Degrees of freedom of `error`.
    """

    value: FloatArray
    error: FloatArray
    freedom: int

    @property
    def half_width(self) -> FloatArray:
        """Half the width of the 95% confidence interval."""
        return self.error * compute_t_quantile(self.freedom)

    @property
    def interval(self) -> FloatArray:
        """Lower and upper bound of the 95% confidence interval, of shape (2, *value.shape)."""
        return np.array([self.value - self.half_width, self.value + self.half_width])


def compute_t_quantile(degrees_of_freedom: float) -> float:
    """Return the half-width of a 95% Student's t interval, in standard errors."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 0.975))


def compute_batch_edges(row_count: int) -> NDArray[np.intp]:
    """Return the bounds of up to ``BATCH_COUNT`` non-empty batches of nearly equal length."""
    return np.unique(np.arange(BATCH_COUNT + 1) * row_count // BATCH_COUNT)


@dataclass(frozen=True, eq=False)
class BatchMeans:
    """The ``sums`` (batch, quantity) over consecutive batches, and the batch ``lengths``."""

    sums: FloatArray
    lengths: NDArray[Any]

    @property
    def count(self) -> int:
        return int(self.lengths.sum())

    @property
    def means(self) -> FloatArray:
        return self.sums.sum(axis=0) / self.lengths.sum()

    def estimate_statistic(
        self, statistic: Callable[[FloatArray], ArrayLike] = np.asarray
    ) -> Estimate:
        """Estimate ``statistic(means)``, with a leave-one-batch-out jackknife error."""
        value, batch_count = np.asarray(statistic(self.means)), len(self.sums)
        if batch_count < 2:
            return Estimate(value, np.full_like(value, np.nan), 0)
        sums, lengths = self.sums.sum(axis=0) - self.sums, self.lengths.sum() - self.lengths
        replicates = np.array([statistic(s / n) for s, n in zip(sums, lengths, strict=True)])
        return Estimate(value, replicates.std(axis=0) * np.sqrt(batch_count - 1), batch_count - 1)


def compute_batch_means(
    dataset: Dataset, sum_block: Callable[[FloatArray], FloatArray], overlap: int = 0
) -> BatchMeans:
    """Apply ``sum_block`` to blocks (time, point) in parallel, and add the results by batch.

    Consecutive blocks share ``overlap`` rows, which ``sum_block`` reads but does not sum over.
    """
    trajectories = [rows for rows in dataset.trajectories if len(rows) > overlap]
    offsets = list(accumulate((len(rows) - overlap for rows in trajectories), initial=0))
    edges, point_count = compute_batch_edges(offsets[-1]), dataset.point_count

    def split_rows(rows: Any, value_count: int) -> Iterator[Any]:
        length = max(value_count // point_count, overlap, 1)
        return (rows[i : i + length + overlap] for i in range(0, len(rows) - overlap, length))

    def sum_batch(bounds: tuple[int, int]) -> Any:
        start, stop = bounds
        indices = range(bisect_right(offsets, start) - 1, bisect_left(offsets, stop))
        spans = ((i, max(start - offsets[i], 0), stop - offsets[i] + overlap) for i in indices)
        chunks = (c for i, a, b in spans for c in split_rows(trajectories[i][a:b], _READ_VALUES))
        blocks = (b for chunk in chunks for b in split_rows(np.asarray(chunk), _BLOCK_VALUES))
        return sum(sum_block(flatten_rows(block)) for block in blocks)

    # With small blocks, the threads would only contend for the GIL.
    is_large = offsets[-1] * point_count > _BLOCK_VALUES * max(len(trajectories) / 4, BATCH_COUNT)
    max_workers = max(1, _MAX_BUFFERED_VALUES // (_READ_VALUES + (overlap + 1) * point_count))
    worker_count = min(threads.get_thread_count(), max_workers) if is_large else 1
    with threads.limit_blas_threads(1):
        sums = threads.parallel_map(sum_batch, list(pairwise(edges.tolist())), worker_count)
    return BatchMeans(np.array(sums), np.diff(edges))


def compute_streaming_means(blocks: Iterable[FloatArray]) -> BatchMeans:
    """Batch a stream of blocks (time, quantity) of unknown length, doubling the bin length."""
    bins: list[FloatArray] = []
    bin_length, row_count = 1, 0
    for rows in blocks:
        while row_count + len(rows) > _MAX_BINS * bin_length:
            bins = [np.sum(bins[i : i + 2], axis=0) for i in range(0, len(bins), 2)]
            bin_length *= 2
        if offset := -row_count % bin_length:
            bins[-1] += rows[:offset].sum(axis=0)
        bins += [rows[i : i + bin_length].sum(axis=0) for i in range(offset, len(rows), bin_length)]
        row_count += len(rows)
    edges = compute_batch_edges(len(bins))
    lengths = np.diff(np.minimum(edges * bin_length, row_count))
    return BatchMeans(np.add.reduceat(np.array(bins), edges[:-1]), lengths)
