"""Running tasks on the user's Dask cluster. Each task uses one thread."""

import operator
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from functools import reduce
from itertools import batched
from typing import Any

from chaoscast.errors import ChaoscastError
from chaoscast.runtime import progress, threads

PAUSE_TIMEOUT = 30.0  # seconds for which every worker may be paused and idle
_POLL_INTERVAL = 1.0  # seconds
_MAX_ATTEMPTS = 10
_REDUCTION_FAN_IN = 4


class _Payload:
    """Opaque wrapper of a scattered value. Dask would interpret a list or a tuple as a task."""

    def __init__(self, value: Any) -> None:
        from distributed.protocol.pickle import dumps

        buffers: list[Any] = []  # out of band, so that arrays are not copied
        header = dumps(value, protocol=5, buffer_callback=buffers.append)
        self.value = value
        self._byte_count = len(header) + sum(memoryview(buffer).nbytes for buffer in buffers)

    def __sizeof__(self) -> int:
        """Dask uses this size to schedule tasks near their inputs and to spill data to disk."""
        return self._byte_count


class ScatteredValue:
    """A value that stays on the cluster between calls, and is scattered again if it is lost."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.future: Any = None


def _run_task(function: _Payload, item: _Payload) -> Any:
    with threads.use_threads(1), threads.limit_blas_threads(1):
        return function.value(item.value)


def _add_tuples(*terms: tuple[Any, ...]) -> tuple[Any, ...]:
    """Add elementwise. The terms are not modified, because Dask may run a task twice."""
    return tuple(reduce(operator.add, elements) for elements in zip(*terms, strict=True))


class Cluster:
    """The workers of a ``distributed.Client``. Construction waits for a running worker."""

    def __init__(self, client: Any) -> None:
        if not all(hasattr(client, name) for name in ("scatter", "nthreads", "scheduler_info")):
            raise ChaoscastError(f"client must be a distributed.Client, not {client!r}")
        if client.status != "running":
            raise ChaoscastError(f"client has status {client.status!r}; expected 'running'")
        if client.asynchronous:
            raise ChaoscastError("client is asynchronous; expected a synchronous Dask client")
        self._client = client
        self._wait_for_worker()

        def get_version() -> str:  # nested, so that a worker without chaoscast can unpickle it
            try:
                return f"chaoscast {__import__('chaoscast').__version__}"
            except ImportError:
                return "no chaoscast"

        for worker, version in client.run(get_version, on_error="ignore").items():
            if version != get_version():
                raise ChaoscastError(f"the worker {worker} has {version}; expected {get_version()}")

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle as None, because a worker submits no tasks."""
        return type(None), ()

    @property
    def thread_count(self) -> int:
        """The number of tasks that can run concurrently."""
        return max(1, sum(self._client.nthreads().values()))

    def map(
        self, function: Any, items: Sequence[Any], on_done: Callable[[int], None] = lambda _: None
    ) -> list[Any]:
        """Return ``function(item)`` for each item, in order. Each may be a ``ScatteredValue``.

        ``on_done`` is called once with the index of each item, as it completes.
        """
        results: dict[int, Any] = {}

        def run_pending(function: ScatteredValue, items: list[ScatteredValue]) -> list[Any]:
            pending = [index for index in range(len(items)) if index not in results]
            futures = self._submit_tasks(function, [items[index] for index in pending])
            for position, result in self._iterate_results(futures):
                results[pending[position]] = result
                on_done(pending[position])
            return [results[index] for index in range(len(items))]

        return self._retry_tasks(run_pending, function, items)

    def map_sum(self, function: Any, items: Sequence[Any]) -> tuple[Any, ...]:
        """Return the elementwise sum of the tuples from ``map``, reduced on the workers."""

        def reduce_results(function: ScatteredValue, items: list[ScatteredValue]) -> Any:
            futures = self._submit_tasks(function, items)
            while len(futures) > 1:
                futures = [
                    self._client.submit(_add_tuples, *group, pure=False)
                    for group in batched(futures, _REDUCTION_FAN_IN, strict=False)
                ]
            return next(self._iterate_results(futures))[1]

        return tuple(self._retry_tasks(reduce_results, function, items))

    def _submit_tasks(self, function: ScatteredValue, items: list[ScatteredValue]) -> list[Any]:
        self._scatter_values([function], broadcast=True)
        self._scatter_values(items, broadcast=False)
        submit = self._client.submit
        return [submit(_run_task, function.future, item.future, pure=False) for item in items]

    def _scatter_values(self, values: list[ScatteredValue], broadcast: bool) -> None:
        """Scatter the values that are not on the cluster."""
        missing = [item for item in values if not item.future or item.future.status != "finished"]
        if not missing:
            return
        payloads = [_Payload(item.value) for item in missing]
        try:
            futures = self._client.scatter(
                payloads, broadcast=broadcast, hash=False, timeout=_POLL_INTERVAL
            )
        except (TimeoutError, ValueError) as error:
            # With no running worker, scattering times out and broadcasting raises ValueError.
            if isinstance(error, ValueError) and self._has_running_worker():
                raise
            raise CancelledError from error
        for item, future in zip(missing, futures, strict=True):
            item.future = future

    def _get_workers(self) -> list[dict[str, Any]]:
        return list(self._client.scheduler_info(n_workers=-1).get("workers", {}).values())

    def _has_running_worker(self) -> bool:
        return any(worker["status"] == "running" for worker in self._get_workers())

    def _wait_for_worker(self) -> None:
        """Wait on an empty task, because an adaptive cluster starts workers only for tasks."""
        if not self._has_running_worker():
            with progress.track_task("Waiting for a worker", 1):
                next(self._iterate_results([self._client.submit(int, pure=False)]))

    def _iterate_results(self, futures: list[Any]) -> Iterator[tuple[int, Any]]:
        """Yield (index, result) in completion order. Raise if paused workers block all progress."""
        completed: queue.SimpleQueue[Any] = queue.SimpleQueue()
        indices = {future.key: index for index, future in enumerate(futures)}
        while futures:  # consumed, so that each result is released once it has been fetched
            futures.pop().add_done_callback(completed.put)
        paused_seconds = 0.0
        while indices:
            try:
                future = completed.get(timeout=_POLL_INTERVAL)
            except queue.Empty:
                paused_seconds = paused_seconds + _POLL_INTERVAL if self._is_paused() else 0.0
                if paused_seconds >= PAUSE_TIMEOUT:
                    raise ChaoscastError(
                        f"every Dask worker has been paused for {PAUSE_TIMEOUT:g} s, because its "
                        "memory use is near its memory_limit: raise the limit, or free memory"
                    ) from None
            else:
                yield indices.pop(future.key), future.result()

    def _is_paused(self) -> bool:
        """Return whether all workers are paused, with no executing task that could free memory."""
        workers = self._get_workers()
        return bool(workers) and all(
            worker["status"] == "paused"
            and not worker["metrics"].get("task_counts", {}).get("executing")
            for worker in workers
        )

    def _retry_tasks[Result](
        self, run_tasks: Callable[..., Result], function: Any, items: Sequence[Any]
    ) -> Result:
        """Dask reruns a dead worker's tasks, but cancels those whose inputs the worker held."""
        from distributed import KilledWorker
        from distributed.comm import CommClosedError

        function, *values = (
            item if isinstance(item, ScatteredValue) else ScatteredValue(item)
            for item in (function, *items)
        )
        for attempt in range(_MAX_ATTEMPTS):
            try:
                if attempt:
                    self._wait_for_worker()
                return run_tasks(function, values)
            except CancelledError, CommClosedError:
                if self._client.status != "running":
                    raise ChaoscastError("the connection to the Dask scheduler was lost") from None
            except KilledWorker:
                break
        raise ChaoscastError(
            "the Dask workers died repeatedly, most likely out of memory: "
            "raise memory_limit, or use fewer threads per worker"
        )
