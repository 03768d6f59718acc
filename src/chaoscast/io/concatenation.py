"""Concatenation of xarray objects along time, without loading them and without Dask."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from xarray.backends import BackendArray
from xarray.core import indexing

from chaoscast.data.lazy import MAX_IN_MEMORY_VALUES


class _ConcatenatedArray(BackendArray):
    """Reads only the parts that an index selects."""

    def __init__(self, parts: Sequence[xr.Variable], axis: int) -> None:
        self.parts, self.axis = parts, axis
        self.offsets = np.cumsum([0, *(part.shape[axis] for part in parts)])
        self.shape = (*parts[0].shape[:axis], int(self.offsets[-1]), *parts[0].shape[axis + 1 :])
        self.dtype = np.result_type(*{part.dtype for part in parts})

    def __getitem__(self, key: Any) -> Any:
        support = indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read_block)

    def _read_block(self, key: tuple[Any, ...]) -> NDArray[Any]:
        slices = [index if isinstance(index, slice) else slice(index, index + 1) for index in key]
        rows = range(self.shape[self.axis])[slices[self.axis]]
        blocks = []
        for part, start, stop in zip(self.parts, self.offsets, self.offsets[1:], strict=False):
            first, last = (len(range(rows.start, bound, rows.step)) for bound in (start, stop))
            if selected := rows[first:last]:
                slices[self.axis] = slice(selected[0] - start, selected[-1] - start + 1, rows.step)
                blocks.append(part[tuple(slices)].values)
        if not blocks:
            return np.broadcast_to(np.zeros((), self.dtype), self.shape)[key]
        block = np.concatenate(blocks, self.axis, dtype=self.dtype)
        return block[tuple(slice(None) if isinstance(index, slice) else 0 for index in key)]


def concatenate_lazily(items: Sequence[Any], dim: Hashable) -> Any:
    """Concatenate DataArrays or Datasets that differ only along ``dim``; load a small result."""
    first = items[0]
    if dim not in first.dims:
        return first
    if isinstance(first, xr.Dataset):
        arrays = {name: concatenate_lazily([item[name] for item in items], dim) for name in first}
        return xr.Dataset(arrays, attrs=first.attrs)
    coordinates = [item.coords.to_dataset() for item in items]
    coords = xr.concat(coordinates, dim, coords="minimal", compat="override", join="exact").coords
    values = _ConcatenatedArray([item.variable for item in items], first.get_axis_num(dim))
    variable = xr.Variable(first.dims, indexing.LazilyIndexedArray(values), first.attrs)
    result = xr.DataArray(variable, coords, name=first.name)
    return result.load() if result.size <= MAX_IN_MEMORY_VALUES else result
