"""Time the README's headline workloads in this checkout and in another source tree.

The trees run in alternating subprocesses, on the same data and with all cores. Each time is the
minimum over the rounds. Two rounds take about four minutes on two idle cores, once the data is
cached and both trees have compiled their kernels.

    mkdir /tmp/previous && git archive COMMIT | tar -x -C /tmp/previous
    python benchmarks/release.py /tmp/previous
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import SLOW_ENVIRONMENT_VARIABLES, print_table
from contestants import PAPER_ESN, TILED_ESN, time_chaoscast_fit, time_chaoscast_forecast
from work import load_data

import chaoscast as cc

CHECKOUT = Path(__file__).resolve().parents[1]
DATA_NAMES = ("paper", "noisy", "tiles")
STEP_COUNT = 2000
MAX_TIME_RATIO = 1.1


def write_data(data_directory: Path, is_tiny: bool) -> None:
    """Write .npy files, so that both trees get identical arrays without using their own readers."""
    for name in DATA_NAMES:
        values = cc.KS(22, 64).simulate(600, trajectories=2).values if is_tiny else load_data(name)
        np.save(data_directory / f"{name}.npy", values if name == "paper" else values[:1])


def time_workloads(tree: Path, data_directory: Path, is_tiny: bool) -> dict[str, float]:
    """Return seconds per sample or step. This runs in a subprocess that imports from ``tree``."""
    if not Path(cc.__file__).resolve().is_relative_to(tree / "src"):
        raise SystemExit(f"chaoscast was imported from {cc.__file__}; expected {tree / 'src'}")
    clean, noisy, wide = (np.load(data_directory / f"{name}.npy") for name in DATA_NAMES)
    overrides = {"size": 100, "ridge": 100.0} if is_tiny else {}
    single, tiled = PAPER_ESN.but(**overrides), TILED_ESN.but(**overrides)
    step_count = 50 if is_tiny else STEP_COUNT
    return {
        "fit, 5000 nodes, 200,000 samples": time_chaoscast_fit(single, clean),
        "forecast, one trajectory": time_chaoscast_forecast(single, 1, step_count, clean),
        "forecast, ten trajectories": time_chaoscast_forecast(single, 10, step_count, clean),
        "forecast, full-rank noisy data": time_chaoscast_forecast(single, 1, step_count, noisy),
        "fit, 64 tiles of 1000 nodes": time_chaoscast_fit(tiled, wide),
        "forecast, 64 tiles": time_chaoscast_forecast(tiled, 1, step_count, wide),
    }


def time_tree(tree: Path, data_directory: Path, is_tiny: bool) -> dict[str, float]:
    environment = {
        name: value for name, value in os.environ.items() if name not in SLOW_ENVIRONMENT_VARIABLES
    } | {"PYTHONPATH": str(tree / "src")}
    command = [sys.executable, __file__, tree, "--data-directory", data_directory]
    command += ["--tiny"] if is_tiny else []
    process = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE)
    times = json.loads(process.stdout)
    print(f"{tree}: {', '.join(f'{1e6 * seconds:.3g}' for seconds in times.values())}", flush=True)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tree", type=Path, help="a directory that contains src/chaoscast")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--tiny", action="store_true", help="smoke test with 100 nodes")
    parser.add_argument("--data-directory", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    other_tree = options.tree.resolve()
    if not (other_tree / "src" / "chaoscast").is_dir():
        parser.error(f"tree is {other_tree}; expected a directory that contains src/chaoscast")
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}; expected at least 1")
    if options.data_directory:
        print(json.dumps(time_workloads(other_tree, options.data_directory, options.tiny)))
        return

    checkout_rounds, other_rounds = [], []
    schedule = [(CHECKOUT, checkout_rounds), (other_tree, other_rounds)]
    with tempfile.TemporaryDirectory() as data_directory:
        write_data(Path(data_directory), options.tiny)
        for _ in range(options.rounds):
            for tree, rounds in schedule:
                rounds.append(time_tree(tree, Path(data_directory), options.tiny))
            schedule.reverse()  # so that a drift in the machine's load affects both trees equally
    rows = []
    for name in checkout_rounds[0]:
        checkout_time = min(times[name] for times in checkout_rounds)
        other_time = min(times[name] for times in other_rounds)
        ratio = checkout_time / other_time
        ratio_text = f"**{ratio:.2f}**" if ratio > MAX_TIME_RATIO else f"{ratio:.2f}"
        rows.append([name, f"{1e6 * checkout_time:.4g}", f"{1e6 * other_time:.4g}", ratio_text])
    ratio_header = f"time ratio (bold above {MAX_TIME_RATIO})"
    print_table(["µs a sample or step", "this checkout", str(other_tree), ratio_header], rows)


if __name__ == "__main__":
    main()
