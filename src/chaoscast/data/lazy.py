"""Trajectories that are read or computed a block of rows at a time."""

import math
import mmap
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_IN_MEMORY_VALUES = 2**24  # larger data is read lazily


@dataclass(frozen=True, eq=False)
class LazyTrajectory:
    """An array-like with time first. Slicing reads nothing; ``np.asarray`` reads."""

    read_rows: Callable[[slice], NDArray[Any]]
    rows: range
    row_shape: tuple[int, ...]
    is_stored: bool = False  # whether ``read_rows`` references a file instead of holding the data

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.row_shape

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return replace(self, rows=self.rows[index])
        if isinstance(index, tuple):
            return map_blocks(self[index[0]], lambda block, _: block[:, *index[1:]])
        row = self.rows[index]
        return self.read_rows(slice(row, row + 1, 1))[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        rows = self.rows
        if not rows:
            return np.empty(self.shape, dtype)
        if rows.step < 0:
            return np.asarray(self[::-1], dtype)[::-1]
        return np.asarray(self.read_rows(slice(rows.start, rows.stop, rows.step)), dtype)


def is_stored(trajectory: Any) -> bool:
    """Whether a worker that receives the trajectory can read its rows from disk."""
    return isinstance(trajectory, LazyTrajectory) and trajectory.is_stored


def map_blocks(trajectory: Any, transform: Callable[[NDArray[Any], slice], NDArray[Any]]) -> Any:
    """Apply ``transform(block, rows)`` to a trajectory; lazily if it is large."""
    if math.prod(trajectory.shape) <= MAX_IN_MEMORY_VALUES // 8:
        return transform(np.asarray(trajectory), slice(None))

    def read_rows(rows: slice) -> NDArray[Any]:
        return transform(np.asarray(trajectory[rows]), rows)

    row_shape = read_rows(slice(0, 1)).shape[1:]
    return LazyTrajectory(read_rows, range(len(trajectory)), row_shape, is_stored(trajectory))


def wrap_memmap(view: NDArray[Any]) -> Any:
    """Make a view of a large memmap lazy, so that its pages are released after each read."""
    memmap: Any = view
    while isinstance(memmap.base, np.ndarray):
        memmap = memmap.base
    is_large = isinstance(memmap.base, mmap.mmap) and len(memmap.base) > 8 * MAX_IN_MEMORY_VALUES
    if not (is_large and getattr(memmap, "mode", "") == "r" and hasattr(mmap, "MADV_DONTNEED")):
        return view
    reader = _MemmapReader(view, memmap)
    return LazyTrajectory(reader, range(len(view)), view.shape[1:], bool(memmap.filename))


@dataclass(eq=False)
class _MemmapReader:
    """Reads rows of a view of a memmap. It is pickled as a path, an offset and strides."""

    view: NDArray[Any]
    memmap: Any

    def __call__(self, rows: slice) -> NDArray[Any]:
        view = self.view[rows]
        block = np.empty(view.shape, view.dtype)
        # With time on an inner axis, even one row touches pages throughout the file.
        axis = int(np.argmax(np.abs(view.strides) * (np.array(view.shape) > 1)))
        step = max(1, min(2**27 // max(1, abs(view.strides[axis])), view.shape[axis]))
        for start in range(0, view.shape[axis], step):
            index = (*[slice(None)] * axis, slice(start, start + step))
            block[index] = view[index]
            self.memmap.base.madvise(mmap.MADV_DONTNEED)
        return block

    def __getstate__(self) -> tuple[Any, ...]:
        view, memmap = self.view, self.memmap
        offset = memmap.offset + view.ctypes.data - memmap.ctypes.data
        return memmap.filename, view.shape, view.dtype, offset, view.strides

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        path, shape, dtype, offset, strides = state
        self.memmap = np.memmap(path, mode="r")
        self.view = np.ndarray(shape, dtype, self.memmap, offset, strides)
