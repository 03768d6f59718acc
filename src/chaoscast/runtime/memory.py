"""Rejecting an allocation that exceeds the memory limit, before it is attempted."""

from functools import cache

import psutil

from chaoscast.errors import ChaoscastError
from chaoscast.runtime import cgroups, threads

_MAX_MEMORY_FRACTION = 0.8


@cache
def get_limit() -> int:
    """Return the physical memory in bytes, or the process's cgroup limit if that is lower."""
    return int(min(psutil.virtual_memory().total, cgroups.read_memory_limit()))


def get_thread_share() -> float:
    """Return the limit scaled by the caller's fraction of the cores; the others may be in use."""
    return get_limit() * min(1, threads.get_thread_count() / threads.get_core_count())


def require_memory(byte_count: float, operation: str, advice: str) -> None:
    """Raise if ``operation`` needs over 80% of the limit. ``advice`` ends the message."""
    if byte_count > (max_bytes := _MAX_MEMORY_FRACTION * get_limit()):
        raise ChaoscastError(
            f"{operation} needs {byte_count / 1e9:,.1f} GB of memory; "
            f"the limit is {max_bytes / 1e9:,.1f} GB: {advice}"
        )
