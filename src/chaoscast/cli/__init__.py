"""The command line: parses options, calls the library and prints the results."""

import atexit
import gc
import io
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from chaoscast.errors import ChaoscastError, sanitize_text
from chaoscast.runtime import progress

_GC_THRESHOLD = 100_000  # allocations between collections


@contextmanager
def _show_progress_bar(description: str, total: float) -> Iterator[progress.ProgressCallback]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

    columns = ("{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(description, total=total)
        yield lambda increment: bar.advance(task, increment)


def _exit_on_signal(signal_number: int, _: object) -> None:
    """Unwind the stack like Ctrl-C, so that partial files are removed."""
    # A hangup can arrive twice, from the shell and the kernel, and must not abort the cleanup.
    signal.signal(signal_number, signal.SIG_IGN)
    sys.exit(128 + signal_number)


class _DaskBlocker:
    """An import hook under which Dask appears not to be installed."""

    def find_spec(self, name: str, *_: object) -> None:
        if name in ("dask", "distributed"):
            raise ModuleNotFoundError(f"{name} is imported only with --scheduler", name=name)


def _reduce_startup_time() -> None:
    """Configure a new process, in which imports take most of a short command's time."""
    # Imports create a million long-lived objects, which each collection would traverse again.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    # xarray imports Dask whenever it is installed. Only a cluster or the user's code needs it.
    if not any(argument.startswith(("--scheduler", "--physics")) for argument in sys.argv):
        sys.meta_path.insert(0, _DaskBlocker())


def main() -> None:
    """Run a command. An error in the input prints one line and exits with status 1."""
    if "xarray" not in sys.modules:  # otherwise another program has called this function
        _reduce_startup_time()
    from chaoscast.cli.commands import app

    signal.signal(signal.SIGTERM, _exit_on_signal)
    # Windows has no SIGHUP, and nohup ignores it.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, _exit_on_signal)
    # Output that Windows redirects has a legacy encoding, which lacks characters such as σ.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="replace")
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
    try:
        with progress.use_listener(_show_progress_bar if sys.stderr.isatty() else None):
            app(prog_name="chaoscast")
    except (ChaoscastError, OSError) as error:
        sys.exit(f"error: {sanitize_text(str(error))}")
    except MemoryError:
        sys.exit("error: out of memory")
