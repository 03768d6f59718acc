"""A spin barrier for threads that synchronize every few microseconds, too often for a lock."""

import sys
from typing import Any

import numpy as np
from numba import types
from numba.core.cgutils import intp_t
from numba.extending import intrinsic
from numpy.typing import NDArray

from chaoscast.backends.cpu.kernels.cache_lines import PAGE_BYTES, allocate_aligned
from chaoscast.backends.cpu.kernels.jit import inline_kernel
from chaoscast.backends.cpu.kernels.simd import emit_pointer

_ARRIVAL_COUNT, _IS_BROKEN = 0, 1  # indices into a barrier
_MAX_SPIN_COUNT = 2000  # before a waiting thread yields the processor
_YIELD_SYMBOL = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
_yield_processor = types.ExternalFunction(_YIELD_SYMBOL, types.int32())


def create_barrier() -> NDArray[np.intp]:
    """Allocate the shared state of a barrier on a separate memory page."""
    return allocate_aligned((8,), np.intp, PAGE_BYTES)


def break_barrier(barrier: NDArray[np.intp]) -> None:
    """Release every waiting thread, after one thread has failed or was cancelled."""
    barrier[_IS_BROKEN] = 1


@intrinsic
def _increment_atomic(typing_context: Any, array: Any, index: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = emit_pointer(context, builder, signature, arguments, intp_t)
        return builder.atomic_rmw("add", pointer, intp_t(1), "acq_rel")

    return types.intp(array, types.intp), lower


@intrinsic
def _load_atomic(typing_context: Any, array: Any, index: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = emit_pointer(context, builder, signature, arguments, intp_t)
        return builder.load_atomic(pointer, "acquire", 8)

    return types.intp(array, types.intp), lower


@inline_kernel
def wait_at_barrier(barrier: NDArray[np.intp], arrival_count: int) -> bool:
    """Arrive, and wait for a cumulative ``arrival_count``. Return False if the barrier breaks."""
    _increment_atomic(barrier, _ARRIVAL_COUNT)
    spin_count = 0
    while _load_atomic(barrier, _ARRIVAL_COUNT) < arrival_count:
        spin_count += 1
        if spin_count > _MAX_SPIN_COUNT:
            if _load_atomic(barrier, _IS_BROKEN):
                return False
            _yield_processor()
    return True
