"""Progress reporting: long computations open a task, and an optional listener displays it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from chaoscast.runtime.threads import check_cancellation

ProgressCallback = Callable[[float], None]
Listener = Callable[[str, float], AbstractContextManager[ProgressCallback]]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def ignore_progress(increment: float) -> None:
    """Discard ``increment``, but still check for cancellation."""
    check_cancellation()


@contextmanager
def use_listener(listener: Listener | None) -> Iterator[None]:
    """Report the tasks that start inside the block to ``listener``."""
    with _listener.set(listener):
        yield


@contextmanager
def track_task(description: str, total: float) -> Iterator[ProgressCallback]:
    """Yield a callback that takes each completed increment. Nested tasks are not reported."""
    if (listener := _listener.get()) is None:
        yield ignore_progress
        return
    with listener(description, total) as callback, use_listener(None):

        def report_progress(increment: float) -> None:
            check_cancellation()
            callback(increment)

        yield report_progress


@contextmanager
def track_open_ended_task(description: str, expected_steps: int) -> Iterator[Callable[[], None]]:
    """Track an unknown number of steps. Each completes a fixed fraction of the remainder."""
    remainder, fraction = 1.0, min(0.5, 2 / expected_steps)
    with track_task(description, 1.0) as report_progress:

        def report_step() -> None:
            nonlocal remainder
            report_progress(remainder * fraction)
            remainder *= 1 - fraction

        yield report_step
