"""Numba decorators with the package's compiler options and a fault-tolerant disk cache."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from chaoscast.backends.cpu.kernels import pipeline

# No kernel allocates, so reference counting (_nrt) would only slow the loops and the compiler.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "_nrt": False,
    "no_cfunc_wrapper": True,
}
_SOURCE_PATHS = sorted(Path(__file__).parents[3].glob("**/kernels/*.py"))
_SOURCE_CHECKSUM = zlib.crc32(b"".join(map(Path.read_bytes, _SOURCE_PATHS)))


class _FaultTolerantCache(FunctionCache):
    """Treats an unreadable entry as a cache miss, and skips an entry that cannot be written.

    Unpickling a corrupt file can raise any exception, hence the broad handlers.
    """

    def load_overload(self, signature: Any, context: Any) -> Any:
        # The base method first imports all of Numba's implementations, which only compiling needs.
        rtsys.initialize(context)  # an unresolved symbol of Numba's runtime would abort
        with suppress(Exception):
            return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        for _ in range(2):
            with suppress(Exception):
                return super().save_overload(signature, compile_result)
            # The index is corrupt, or now refers to a data file that was not written: reset it.
            with suppress(OSError):
                self.flush()


def _create_cached_dispatcher(function: Callable[..., Any], compiler: Any) -> Any:
    # Numba's cache misses a change to a callee in another file, but is keyed by __qualname__.
    function.__qualname__ += f"_{_SOURCE_CHECKSUM:08x}"
    dispatcher: Any = numba.njit(pipeline_class=compiler, **_OPTIONS)(function)
    # The hook imports every installed Numba extension. After a cache miss the compiler does so.
    dispatcher._compilation_chain_init_hook = lambda: None
    with suppress(RuntimeError):  # no writable cache directory
        dispatcher._cache = _FaultTolerantCache(function)
    return dispatcher


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, with a disk cache if a directory is writable."""
    return _create_cached_dispatcher(function, pipeline.KERNEL_COMPILER)


def simd_kernel(function: Callable[..., Any]) -> Any:
    """Like ``kernel``, for explicit vector code, which gains nothing from LLVM's unrolling."""
    return _create_cached_dispatcher(function, pipeline.SIMD_KERNEL_COMPILER)


def subroutine(function: Callable[..., Any], is_inlined: bool = False) -> Any:
    """Compile a function that only kernels call. Python cannot: it has no machine code."""
    options = {"pipeline_class": pipeline.SUBROUTINE_COMPILER, "no_cpython_wrapper": True}
    return numba.njit(forceinline=is_inlined, **options, **_OPTIONS)(function)


def inline_kernel(function: Callable[..., Any]) -> Any:
    """Compile a ``subroutine`` that is always inlined."""
    return subroutine(function, is_inlined=True)
