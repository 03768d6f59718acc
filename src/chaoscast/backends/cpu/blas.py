"""SciPy's BLAS and LAPACK, called in place and without the GIL.

SciPy's Python wrappers hold the GIL and may copy their operands. Symmetric matrices here are
C-ordered float64, and only their upper triangle is read or written.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np
import scipy
from numba.extending import get_cython_function_address

from chaoscast.data.dataset import FloatArray
from chaoscast.errors import ChaoscastError


@cache
def get_integer_type() -> Any:
    """The integer type of SciPy's Cython BLAS, which depends on how SciPy was built."""
    is_ilp64 = scipy.show_config("dicts")["Build Dependencies"]["blas"].get("cython blas ilp64")
    return ctypes.c_int64 if is_ilp64 else ctypes.c_int32


@cache
def _load_routine(library: str, name: str, argument_count: int) -> Any:
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * argument_count)(address)


def _convert_argument(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        assert value.flags.c_contiguous
        return value.ctypes.data
    if isinstance(value, bytes):
        return value
    scalar = ctypes.c_double(value) if isinstance(value, float) else get_integer_type()(value)
    if scalar.value != value:
        raise ChaoscastError(f"a matrix dimension of {value} overflows the integers of BLAS")
    return ctypes.byref(scalar)


def _call_routine(library: str, name: str, *arguments: Any) -> None:
    _load_routine(library, name, len(arguments))(*map(_convert_argument, arguments))


def add_gram(gram: FloatArray, rows: FloatArray) -> None:
    """gram += rows.T @ rows."""
    count, size = rows.shape
    _call_routine("blas", "dsyrk", b"L", b"N", size, count, 1.0, rows, size, 1.0, gram, size)


def add_cross(cross: FloatArray, targets: FloatArray, rows: FloatArray) -> None:
    """cross += targets.T @ rows. NumPy's BLAS has its own threads, which would contend."""
    (count, size), output_count = rows.shape, len(cross)
    operands = 1.0, rows, size, np.ascontiguousarray(targets), output_count, 1.0, cross, size
    _call_routine("blas", "dgemm", b"N", b"T", size, output_count, count, *operands)


def factorize_cholesky(matrix: FloatArray) -> bool:
    """Replace a matrix by its Cholesky factor. False if it is not positive definite."""
    status = np.zeros(1, get_integer_type())
    _call_routine("lapack", "dpotrf", b"L", len(matrix), matrix, len(matrix), status)
    return bool(status[0] == 0)


def solve_cholesky(factor: FloatArray, rows: FloatArray) -> FloatArray:
    """rows @ inverse(matrix), given the matrix's factor."""
    solution, size = np.array(rows, np.float64, order="C"), len(factor)
    status = np.zeros(1, get_integer_type())
    _call_routine("lapack", "dpotrs", b"L", size, len(rows), factor, size, solution, size, status)
    return solution
