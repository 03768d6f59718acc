"""Aligned allocation and software prefetching."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import DTypeLike, NDArray

from chaoscast.backends.cpu.kernels.simd import emit_call, emit_pointer

CACHE_LINE_BYTES, PAGE_BYTES = 64, 4096


def allocate_aligned(
    shape: tuple[int, ...], dtype: DTypeLike, alignment: int = CACHE_LINE_BYTES
) -> NDArray[Any]:
    """Allocate zeros that share no block of ``alignment`` bytes with another array.

    A vector that straddles two cache lines costs two loads.
    """
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + 2 * alignment, np.uint8)
    return buffer[-buffer.ctypes.data % alignment :][:byte_count].view(dtype).reshape(shape)


def copy_aligned(values: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """Return a C-ordered copy that starts on a cache line."""
    copy = allocate_aligned(values.shape, dtype)
    copy[...] = values
    return copy


def _create_prefetch(is_write: bool) -> Callable[..., Any]:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = emit_pointer(context, builder, signature, arguments, ir.IntType(8))
        options = map(ir.IntType(32), (int(is_write), 3, 1))  # 3: all cache levels; 1: data cache
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *options)

    return intrinsic(lambda typing_context, array, index: (types.void(array, index), lower))


# Each takes (array, index), and does not block.
prefetch_for_read, prefetch_for_write = _create_prefetch(False), _create_prefetch(True)
