"""Thread counts, BLAS thread limits, and a thread pool with cancellation."""

import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any

from chaoscast.errors import require_integer
from chaoscast.runtime import cgroups

_MIN_PARALLEL_BLAS_WORK = 2e9  # multiply-adds
_POLL_INTERVAL = 0.2  # seconds
_thread_count: ContextVar[int | None] = ContextVar("thread_count", default=None)
_cancel_events: ContextVar[tuple[threading.Event, ...]] = ContextVar("cancel_events", default=())
_get_cpu_quota = cache(cgroups.read_cpu_quota)


def get_core_count() -> int:
    """Return the number of cores that the CPU affinity and the cgroup's CPU quota allow."""
    return math.ceil(min(os.process_cpu_count() or 1, _get_cpu_quota()))


def get_thread_count() -> int:
    """Return the number of threads that the caller may use."""
    if count := _thread_count.get():
        return count
    setting, core_count = os.environ.get("OMP_NUM_THREADS", ""), get_core_count()
    return min(core_count, int(setting) or core_count) if setting.isdecimal() else core_count


@contextmanager
def use_threads(count: int) -> Iterator[None]:
    """Set the number of threads that chaoscast uses inside a ``with`` block.

    The setting applies to the calling thread only. The default is the number of cores that the
    CPU affinity and the CPU quota allow, or ``OMP_NUM_THREADS`` if that is lower.

    Parameters
    ----------
    count : int
        Number of threads, at least 1.

    Returns
    -------
    context manager
        Restores the previous count on exit.

    Examples
    --------
    >>> with cc.use_threads(1):
    ...     data = cc.KS().simulate(100)
    """
    with _thread_count.set(require_integer("the thread count", count)):
        yield


@cache
def _find_blas_libraries() -> tuple[Any, Any]:
    """Return controllers for the BLAS libraries with a process-wide and a thread-local limit."""
    import scipy.linalg  # noqa: F401  (loads SciPy's BLAS, which is separate from NumPy's)
    from threadpoolctl import ThreadpoolController

    blas = ThreadpoolController().select(user_api="blas")
    paths: dict[bool, list[str]] = {False: [], True: []}
    for info in blas.info():
        kind = info["internal_api"], info.get("threading_layer")
        paths[kind[0] == "mkl" or kind == ("openblas", "openmp")].append(info["filepath"])
    return blas.select(filepath=paths[False]), blas.select(filepath=paths[True])


class _ProcessBlasLimit:
    """Reference-counted limit: the first caller sets it, and the last, in any thread, resets it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._original_counts: dict[Any, int] = {}

    @contextmanager
    def hold_limit(self, controller: Any, count: int) -> Iterator[None]:
        # threadpoolctl makes the thread that sets a limit the owner of OpenBLAS, and ignores all
        # other threads until the owner exits its outermost limiter. Exiting a limiter of no
        # libraries gives up the ownership and leaves the limit in effect.
        release_ownership = controller.select(filepath=[]).limit
        with self._lock, release_ownership():
            if not self._reference_count:
                counts = {library: library.num_threads for library in controller.lib_controllers}
                controller.limit(limits=count)
                # If another thread is the owner, nothing changed, and that thread will restore.
                self._original_counts = {
                    library: original
                    for library, original in counts.items()
                    if library.num_threads != original
                }
            self._reference_count += 1
        try:
            yield
        finally:
            with self._lock, release_ownership():
                self._reference_count -= 1
                if not self._reference_count:
                    for library, original in self._original_counts.items():
                        library.set_num_threads(original)


_process_blas_limit = _ProcessBlasLimit()


@contextmanager
def limit_blas_threads(count: int) -> Iterator[None]:
    """Limit BLAS to ``count`` threads. Of overlapping process-wide limits, the first applies."""
    process_wide, thread_local = _find_blas_libraries()
    with (
        _process_blas_limit.hold_limit(process_wide, count),
        thread_local.limit(limits=count) if thread_local.lib_controllers else nullcontext(),
    ):
        yield


def limit_blas_for_work(multiply_adds: float) -> AbstractContextManager[None]:
    """Use one BLAS thread for small operations: idle threads spin for 0.1 s and slow later work."""
    count = 1 if is_single_threaded(multiply_adds) else get_thread_count()
    # BLAS defaults to every core in the affinity mask, regardless of the CPU quota.
    return nullcontext() if count == os.process_cpu_count() else limit_blas_threads(count)


def is_single_threaded(multiply_adds: float) -> bool:
    """Return whether an operation of this size runs on one BLAS thread."""
    return multiply_adds < _MIN_PARALLEL_BLAS_WORK or get_thread_count() == 1


def check_cancellation() -> None:
    """Raise ``CancelledError`` if an enclosing ``parallel_map`` failed or was interrupted."""
    if any(event.is_set() for event in _cancel_events.get()):
        raise CancelledError


def parallel_map[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    worker_count: int | None = None,
    on_stop: Callable[[], None] | None = None,
) -> list[Result]:
    """Return ``function(item)`` for each item, in order, computed on ``worker_count`` threads.

    The workers divide the caller's thread count between them. The first exception cancels the
    remaining items. ``on_stop`` runs before the pool is joined, to release blocked workers.
    """
    worker_count = min(worker_count or get_thread_count(), len(items)) if len(items) > 1 else 1
    if worker_count == 1:
        return [function(item) for item in items]
    cancel_event, threads_per_worker = threading.Event(), max(1, get_thread_count() // worker_count)

    def process_item(item: Item) -> Result:
        _thread_count.set(threads_per_worker)
        _cancel_events.set((*_cancel_events.get(), cancel_event))
        check_cancellation()
        return function(item)

    with ThreadPoolExecutor(worker_count, "chaoscast") as pool:
        try:
            futures = [pool.submit(copy_context().run, process_item, item) for item in items]
            pending = set(futures)
            while pending:  # on Windows, Ctrl-C cannot interrupt a wait without a timeout
                done, pending = wait(pending, _POLL_INTERVAL, FIRST_EXCEPTION)
                for future in done:
                    future.result()
            return [future.result() for future in futures]
        finally:
            cancel_event.set()
            if on_stop:
                on_stop()
