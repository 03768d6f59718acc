"""The process-wide lock for direct calls to netCDF4, which is not thread-safe."""

from contextlib import AbstractContextManager
from typing import Any


def lock_netcdf() -> AbstractContextManager[Any]:
    """Return the reentrant lock that xarray holds during its own netCDF4 calls.

    Hold it for every call on a ``netCDF4.Dataset`` or its variables, including the constructor
    and ``close``. Do not compute a Dask array or wait for another thread while holding it: that
    thread may need the lock to read a file.
    """
    from xarray.backends.netCDF4_ import NETCDF4_PYTHON_LOCK

    return NETCDF4_PYTHON_LOCK
