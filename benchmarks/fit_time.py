"""Time default fits in this checkout and in another source tree, and score them.

Usage: fit_time.py TREE DATA_DIRECTORY [NAME ...], with the directory of defaults.py. The trees
alternate in subprocesses of one thread. Times are CPU seconds, and include any compilation, so
run one small case first. The skill is the mean number of steps until the RMS error passes 0.5 σ,
and the RMS error of the first step in σ.
"""

import json
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from common import get_cache_path, print_table

import chaoscast as cc

CHECKOUT = Path(__file__).resolve().parents[1]
HISTORY_LENGTH, START_COUNT = 300, 10


def add_noise(rows: np.ndarray, level: float) -> np.ndarray:
    return rows + level * rows.std() * np.random.default_rng(0).normal(size=rows.shape)


def list_cases(directory: Path) -> dict[str, tuple[Callable[[], np.ndarray], int, int]]:
    """For each case: a function that gives its rows, the training rows, and a forecast's steps."""

    def simulate(system: cc.System, count: int, dt: float) -> Callable[[], np.ndarray]:
        return lambda: system.simulate(count, dt, seed=7).values

    def read_file(name: str) -> np.ndarray:
        return np.asarray(cc.open_data(directory / name), float)

    wide = simulate(cc.KS(32 * np.pi, 1024), 12_000, 0.25)
    return {
        "Lorenz-63": (simulate(cc.Lorenz63(), 14_000, 0.02), 10_000, 1500),
        "Lorenz-63, x alone": (lambda: simulate(cc.Lorenz63(), 10_000, 0.05)()[:, :1], 8000, 400),
        "Lorenz-96": (simulate(cc.Lorenz96(), 6000, 0.05), 4000, 300),
        "KS, 64 points": (simulate(cc.KS(), 14_000, 0.25), 10_000, 2000),
        "KS, 5% noise": (
            lambda: add_noise(simulate(cc.KS(50, 128), 6000, 0.25)(), 0.05),
            4000,
            500,
        ),
        "KS, 1024 points, 10,000 rows": (wide, 10_000, 900),
        "KS, 1024 points, 100 rows": (lambda: wide()[:2100], 100, 900),
        "Ginzburg-Landau, 32²": (simulate(cc.GinzburgLandau(), 3300, 0.1), 2000, 800),
        "laser": (lambda: read_file("santafe_laser.npy").reshape(-1, 1), 3000, 200),
        "air temperature, 9 × 18": (lambda: read_file("air_temperature.nc")[:, ::3, ::3], 2336, 40),
    }


def score_fit(path: str, training_count: int, step_count: int) -> dict[str, float]:
    """This runs in a subprocess that imports one of the trees."""
    warnings.simplefilter("ignore")
    rows = np.load(path)
    dims = {2: ("x",), 3: ("y", "x"), 4: ("variable", "y", "x")}[rows.ndim]
    start = time.process_time()
    model = cc.ESN().fit(rows[:training_count], dims=("time", *dims))
    seconds = time.process_time() - start
    starts = np.linspace(
        training_count + HISTORY_LENGTH, len(rows) - step_count, START_COUNT, dtype=int
    )
    forecasts = model.forecast(
        [rows[x - HISTORY_LENGTH : x] for x in starts], step_count, dims=("time", *dims)
    )
    errors = np.array(forecasts) - [rows[x : x + step_count] for x in starts]
    errors = (
        np.mean(errors.reshape(START_COUNT, step_count, -1) ** 2, axis=2) / rows.var(axis=0).mean()
    )
    horizon = np.logical_and.accumulate(errors < 0.25, axis=1).sum(axis=1).mean()
    return {
        "seconds": seconds,
        "horizon": float(horizon),
        "error": float(errors[:, 0].mean() ** 0.5),
    }


def run_tree(tree: Path, *arguments: object) -> dict[str, float]:
    environment = os.environ | {"PYTHONPATH": str(tree / "src"), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, "--score", *map(str, arguments)]
    return json.loads(
        subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    )


def main() -> None:
    if sys.argv[1] == "--score":
        return print(json.dumps(score_fit(sys.argv[2], *map(int, sys.argv[3:]))))
    trees, table, ratios = (CHECKOUT, Path(sys.argv[1]).resolve()), [], []
    for name, (create_rows, *counts) in list_cases(Path(sys.argv[2])).items():
        if not any(pattern in name for pattern in sys.argv[3:] or [""]):
            continue
        np.save(path := get_cache_path("fit time", ".npy"), create_rows())
        new, old = (run_tree(tree, path, *counts) for tree in trees)
        print(name, new, old, flush=True)
        ratios.append(old["seconds"] / new["seconds"])
        table.append(
            [name, *(f"{new[key]:.3g} / {old[key]:.3g}" for key in new), f"{ratios[-1]:.1f}x"]
        )
    print_table(["data", "fit, s", "valid steps", "first error", "speedup"], table)
    print(
        f"Cells show this checkout / {trees[1]}. Median speedup: {statistics.median(ratios):.1f}x"
    )


if __name__ == "__main__":
    main()
