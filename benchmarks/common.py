"""Shared benchmark utilities: cached simulations, cached results, timers and Markdown tables."""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import chaoscast as cc

CACHE_DIRECTORY = Path(os.environ.get("CHAOSCAST_BENCHMARK_CACHE", Path(__file__).parent / "cache"))
# Some machines set these, which slow down OpenBLAS and imports. Subprocesses run without them.
SLOW_ENVIRONMENT_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")


def get_cache_path(key: str, suffix: str, subdirectory: str = "") -> Path:
    """Return the cache file for ``key``, whose directory exists."""
    directory = CACHE_DIRECTORY / subdirectory
    directory.mkdir(parents=True, exist_ok=True)
    return directory / (hashlib.sha256(key.encode()).hexdigest()[:16] + suffix)


def simulate_cached(system: cc.System, steps: int, dt: float = 0.25, **options: Any) -> Any:
    """Return the result of ``system.simulate``, cached on disk."""
    path = get_cache_path(repr((system, steps, dt, sorted(options.items()))), ".nc")
    if not path.exists():
        cc.save_data(system.simulate(steps, dt, **options), path)
    return cc.open_data(path)


def time_call(function: Callable[[], Any], repeat_count: int = 1) -> float:
    """Return the minimum wall-clock seconds of ``repeat_count`` calls."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def time_repeated_calls(function: Callable[[], Any], time_limit: float = 0.5) -> float:
    """Return the minimum seconds of three calls, or of as many as fit in ``time_limit`` seconds."""
    duration = time_call(function, 3)
    if duration >= time_limit / 3:
        return duration
    return min(duration, time_call(function, int(time_limit / duration)))


def cache_result(key: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Return ``function(*arguments)``, cached as JSON so that an interrupted run can resume.

    Delete ``results`` in the cache directory to measure again.
    """
    path = get_cache_path(key, ".json", "results")
    if not path.exists():
        result = function(*arguments)
        temporary_path = path.with_suffix(f".{os.getpid()}.partial")
        temporary_path.write_text(json.dumps(result))
        temporary_path.replace(path)
        print(key, result, flush=True)
    return json.loads(path.read_text())


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a Markdown table."""
    for cells in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, cells)), "|")
