"""Time chaoscast and its peers on the same workloads, in one run.

Each library has its own process, and they run one at a time with all cores. A small warm-up call
excludes imports and compilation. Short workloads report the minimum of several calls. Forecasts
are timed in three rounds, because they are the most sensitive to load on a shared machine.
"""

import argparse
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib.metadata import version

import psutil
from common import SLOW_ENVIRONMENT_VARIABLES, print_table
from work import WORKLOADS, load_data


def measure_workload(name: str, contestant: str) -> dict[str, float]:
    """Return the time, and the peak increase of resident memory after loading the data."""
    workload = WORKLOADS[name]
    data, process, stop_event = load_data(workload.data_name), psutil.Process(), threading.Event()
    resident_sizes = [process.memory_info().rss]

    def sample_memory() -> None:
        while not stop_event.wait(0.2):
            resident_sizes.append(process.memory_info().rss)

    threading.Thread(target=sample_memory, daemon=True).start()
    seconds = workload.timers[contestant](data)
    stop_event.set()
    return {"seconds": seconds, "gigabytes": (max(resident_sizes) - resident_sizes[0]) / 1e9}


@cache
def get_executor(contestant: str) -> ProcessPoolExecutor:
    """Return the process that runs all workloads of ``contestant``."""
    for name in SLOW_ENVIRONMENT_VARIABLES:
        os.environ.pop(name, None)
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@cache
def time_contestants(name: str) -> dict[str, float]:
    """Return each contestant's minimum seconds over the rounds."""
    times: dict[str, float] = {}
    for contestant in list(WORKLOADS[name].timers) * WORKLOADS[name].round_count:
        result = get_executor(contestant).submit(measure_workload, name, contestant).result()
        print(f"{name}: {contestant}: {result}", flush=True)
        times[contestant] = min(times.get(contestant, result["seconds"]), result["seconds"])
    return times


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def build_row(name: str) -> list[str]:
    workload = WORKLOADS[name]
    chaoscast_time, target = time_contestants(name)["chaoscast"], workload.target_speedup
    unit_scale = 1 if workload.unit == "s" else 1e6
    source_name, factor = workload.peer_source or (name, 1)
    peer_times = {
        peer: factor * seconds
        for peer, seconds in time_contestants(source_name).items()
        if peer != "chaoscast"
    }
    speedup = min(peer_times.values()) / chaoscast_time
    speedup_text = f"{speedup:.1f}x" if speedup >= 1 else f"{speedup:.2f}x"
    return [
        name,
        workload.unit,
        format_number(unit_scale * chaoscast_time),
        "; ".join(
            f"{peer} {format_number(unit_scale * seconds)}" for peer, seconds in peer_times.items()
        ),
        f"**{speedup_text}, a miss**" if target and speedup < target else speedup_text,
        f"{target}x" if target else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="substrings of workload names")
    options = parser.parse_args()
    names = [name for name in WORKLOADS if any(pattern in name for pattern in options.only)]
    header = ["work", "unit", "chaoscast", "peers", "over the fastest", "goal"]
    print_table(header, [build_row(name) for name in names])
    peers = ("xesn", "reservoirpy", "openreservoircomputing", "exponax", "jax")
    packages = ("numpy", "scipy", "numba", *peers)
    print(", ".join(f"{package} {version(package)}" for package in packages))


if __name__ == "__main__":
    main()
