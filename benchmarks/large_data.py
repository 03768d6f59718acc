"""Measure the peak resident memory of ``chaoscast fit`` on a 10 GB file."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from common import CACHE_DIRECTORY

import chaoscast as cc

SYSTEM = cc.KS(100, 256)
TRAJECTORY_COUNT, CHUNK_LENGTH = 8, 10_000


def write_data(path: Path, gigabytes: float) -> None:
    """Simulate and write the trajectories one chunk at a time."""
    import netCDF4

    row_count = round(gigabytes * 1e9 / (8 * TRAJECTORY_COUNT * SYSTEM.points))
    sizes = {"trajectory": TRAJECTORY_COUNT, "time": row_count, "x": SYSTEM.points}
    with netCDF4.Dataset(path, "w") as file:
        for name, size in sizes.items():
            file.createDimension(name, size)
        file.createVariable("x", "f8", "x")[:] = SYSTEM.x
        times = file.createVariable("time", "f8", "time")
        values = file.createVariable("u", "f8", tuple(sizes), fill_value=False)
        chunk = SYSTEM.simulate(1, trajectories=TRAJECTORY_COUNT)
        for start in range(0, row_count, CHUNK_LENGTH):
            stop = min(start + CHUNK_LENGTH, row_count)
            chunk = SYSTEM.simulate(stop - start + 1, initial=chunk, substeps=1)
            values[:, start:stop] = chunk[:, 1:]
            times[start:stop] = chunk.time[1:]


def measure_fit(data_path: Path, model_path: Path) -> None:
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "chaoscast", "fit", data_path, "-o", model_path]
    process = subprocess.Popen(command)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start_time
    assert status == 0, f"chaoscast fit has wait status {status}; expected 0"
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"{data_path.stat().st_size / 1e9:.1f} GB fitted in {seconds:.0f} s "
        f"({usage.ru_utime + usage.ru_stime:.0f} CPU s), with a peak of {peak_bytes / 1e9:.2f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=10)
    parser.add_argument("--write", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    data_path, model_path = CACHE_DIRECTORY / "large.nc", CACHE_DIRECTORY / "large-model.nc"
    if options.write:
        write_data(data_path, options.gigabytes)
        return
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    try:
        # A subprocess writes the data, because the fit would inherit this process's peak memory.
        subprocess.run([sys.executable, __file__, *sys.argv[1:], "--write"], check=True)
        measure_fit(data_path, model_path)
    finally:
        data_path.unlink(missing_ok=True)
    test = SYSTEM.simulate(5000, trajectories=2, seed=1, substeps=1)
    print(cc.load(model_path).evaluate(test, 800, starts=20, lyapunov_exponent=0.094))


if __name__ == "__main__":
    main()
