"""Deferred tasks, evaluated on demand and cached on disk under a hash of their arguments."""

import hashlib
import json
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

import chaoscast as cc
from chaoscast.experiments import presets
from chaoscast.io.atomic import write_text

_QUICK_DEFAULT = presets.PATHAK_SHARED.but(size=64, bias=0.3, passthrough=True, noise=1e-3)
_MEMORY_POLL_INTERVAL = 0.05  # seconds


@dataclass(frozen=True, eq=False)
class Task:
    """A deferred call whose arguments may be tasks. Its repr is its cache key."""

    function: Callable[..., Any]
    is_cached: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __repr__(self) -> str:
        keywords = [f"{name}={value!r}" for name, value in sorted(self.kwargs.items())]
        return f"{self.function.__name__}({', '.join([*map(repr, self.args), *keywords])})"


def defer_call(function: Callable[..., Any], is_cached: bool = False) -> Callable[..., Task]:
    """Make ``function`` return a task. By default it is recomputed on every evaluation."""
    return lambda *args, **kwargs: Task(function, is_cached, args, kwargs)


cache_result = partial(defer_call, is_cached=True)  # the result must be data, a model or a dict


@dataclass(frozen=True)
class ExperimentRunner:
    """Evaluates tasks, and scales an experiment's sizes down if ``quick`` is set."""

    cache_directory: Path
    quick: bool
    log_message: Callable[[str], None]

    def scale_samples(self, sample_count: int) -> int:
        """Return the length of a simulation."""
        return sample_count // 40 if self.quick else sample_count

    def scale_steps(self, step_count: int) -> int:
        """Return the length of a forecast."""
        return step_count // 10 if self.quick else step_count

    def scale_esn(self, esn: cc.ESN) -> cc.ESN:
        """Return ``esn``, or in quick mode a small network that needs no search."""
        if not self.quick:
            return esn
        return _QUICK_DEFAULT if esn.size is None else esn.but(size=min(esn.size, 128))

    def select_cases[Case](self, cases: Sequence[Case]) -> Sequence[Case]:
        """Return all cases, or in quick mode only the last."""
        return cases[-1:] if self.quick else cases

    def __call__(self, task: Any) -> Any:
        """Return the result of a task. Any other value is returned unchanged."""
        if not isinstance(task, Task):
            return task
        if not task.is_cached:
            return self._bind_arguments(task)()
        record, data_path = self.get_record(task), self._get_path(task, ".nc")
        if record["kind"] == "values":
            return record["values"]
        if not data_path.exists():  # the user may delete large files to free disk space
            self._execute_task(task)
        return cc.load(data_path) if record["kind"] == "model" else cc.open_data(data_path)

    def get_record(self, task: Task) -> dict[str, Any]:
        """Return a cached task's record, with its ``seconds`` and peak additional ``gigabytes``."""
        if not (path := self._get_path(task, ".json")).exists():
            self._execute_task(task)
        return json.loads(path.read_text(encoding="utf-8"))

    def _get_path(self, task: Task, suffix: str) -> Path:
        key = hashlib.sha256(f"{cc.__version__} {task}".encode()).hexdigest()[:20]
        return self.cache_directory / f"{task.function.__name__}-{key}{suffix}"

    def _bind_arguments(self, task: Task) -> Callable[[], Any]:
        kwargs = {name: self(value) for name, value in task.kwargs.items()}
        return partial(task.function, *map(self, task.args), **kwargs)

    def _execute_task(self, task: Task) -> None:
        result, record = _profile_call(self._bind_arguments(task))
        if isinstance(result, dict):
            record |= {"kind": "values", "values": result}
        elif isinstance(result, cc.Model):
            record["kind"] = "model"
            result.save(self._get_path(task, ".nc"))
        else:
            record["kind"] = "data"
            cc.save_data(result, self._get_path(task, ".nc"))
        text = json.dumps({"task": repr(task)} | record, default=lambda array: array.tolist())
        write_text(self._get_path(task, ".json"), text)
        self.log_message(f"  {task.function.__name__}: {record['seconds']:.1f} s")


def _profile_call(function: Callable[[], Any]) -> tuple[Any, dict[str, Any]]:
    """Return the result, and the call's duration and peak increase in resident memory."""
    process, finished = psutil.Process(), threading.Event()
    start_time, rss = time.perf_counter(), [process.memory_info().rss]

    def sample_memory() -> None:
        while not finished.wait(_MEMORY_POLL_INTERVAL):
            rss.append(process.memory_info().rss)

    threading.Thread(target=sample_memory, daemon=True).start()
    try:
        result = function()
    finally:
        finished.set()
    seconds = time.perf_counter() - start_time
    return result, {"seconds": seconds, "gigabytes": (max(rss) - rss[0]) / 1e9}
