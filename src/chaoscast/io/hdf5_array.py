"""Lazy access to HDF5 datasets through xarray's backend interface."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from xarray.backends import BackendArray
from xarray.core import indexing

from chaoscast.io.netcdf_lock import lock_netcdf


@dataclass
class Hdf5Array(BackendArray):
    """A picklable reference to a dataset. MATLAB files are ``is_transposed``."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_transposed: bool

    def __getitem__(self, key: Any) -> Any:
        support = indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read_block)

    def _read_block(self, key: tuple[Any, ...]) -> Any:
        # Outside of wheels, h5py and netCDF4 share one HDF5 library.
        with lock_netcdf(), h5py.File(self.path) as file:
            block = file[self.name][key[::-1] if self.is_transposed else key]
        return np.asarray(block.T if self.is_transposed else block, self.dtype)
