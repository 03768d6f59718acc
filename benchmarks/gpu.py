"""Time the paper's fit and forecasts on a GPU, beside each peer that has GPU support installed."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import contestants
import numpy as np
from common import print_table, time_call
from contestants import PAPER_ESN, TILED_ESN
from work import load_data

import chaoscast as cc

STEP_COUNT = 10_000
MEMBER_COUNTS = (1, 10, 1000)
TEST_DIRECTORY = Path(__file__).parents[1] / "tests"


def time_chaoscast_fit(esn: cc.ESN, data: np.ndarray) -> float:
    esn.fit(data[0, :2000], device="cuda")
    return time_call(lambda: esn.fit(list(data), device="cuda"), 2) / data[..., 0].size


def time_chaoscast_forecast(esn: cc.ESN, member_count: int, data: np.ndarray) -> float:
    model = esn.fit(data[0], device="cuda")
    histories = list(contestants.slice_histories(data, member_count))
    assert np.isfinite(model.forecast(histories, 200, device="cuda")).all()
    step_count = STEP_COUNT if member_count < 100 else STEP_COUNT // 10
    return time_call(lambda: model.forecast(histories, step_count, device="cuda"), 2) / step_count


def time_orc(timer: Callable[..., float], *arguments: Any) -> float:
    import jax

    assert jax.default_backend() == "gpu", f"JAX backend is {jax.default_backend()}; expected gpu"
    return timer(*arguments)


def time_xesn(data: np.ndarray) -> tuple[float, float]:
    """Return the fit and forecast times. With CuPy installed, xesn requires device arrays."""
    import cupy

    series = cupy.asarray(data[0])

    def time_synchronized_call(function: Callable[[], Any]) -> float:
        return time_call(lambda: (function(), cupy.cuda.runtime.deviceSynchronize()), 2)

    model, data_array = contestants.fit_xesn(PAPER_ESN, series[:2000])
    fit_time = time_synchronized_call(lambda: contestants.fit_xesn(PAPER_ESN, series))
    forecast_time = time_synchronized_call(lambda: model.predict(data_array, 1000, 4))
    return fit_time / len(series), forecast_time / 1000


def try_peer(timer: Callable[..., Any], *arguments: Any) -> Any:
    """Return ``timer(*arguments)``, or report the exception and return None."""
    try:
        return timer(*arguments)
    except Exception as error:
        print(f"skipped: {error!r}", file=sys.stderr)
        return None


def main() -> None:
    PAPER_ESN.but(size=16).fit(np.eye(9), device="cuda")  # fails early if there is no GPU
    device_tests = next(TEST_DIRECTORY.rglob("test_devices.py"))
    subprocess.run([sys.executable, "-m", "pytest", "-q", device_tests], check=True)
    paper_data, tile_data = load_data("full"), load_data("tiles")
    chaoscast_times = {
        "fit, 800,000 samples": time_chaoscast_fit(PAPER_ESN, paper_data),
        "fit, 64 tiles": time_chaoscast_fit(TILED_ESN, tile_data),
        **{
            f"forecast, {count} members": time_chaoscast_forecast(PAPER_ESN, count, paper_data)
            for count in MEMBER_COUNTS
        },
        "forecast, 64 tiles": time_chaoscast_forecast(TILED_ESN, 1, tile_data),
    }
    fit_seconds = 800_000 * chaoscast_times["fit, 800,000 samples"]
    print(f"The paper's fit takes {fit_seconds:.2f} s; the goal is 3.")
    fit_time, step_time = try_peer(time_xesn, paper_data) or (None, None)
    xesn_times = [fit_time, None, *(step_time and n * step_time for n in MEMBER_COUNTS), None]
    orc_calls = [
        (contestants.time_orc_fit, PAPER_ESN, paper_data),
        (contestants.time_orc_fit, TILED_ESN, tile_data),
        *(
            (contestants.time_orc_forecast, PAPER_ESN, count, STEP_COUNT, paper_data)
            for count in MEMBER_COUNTS
        ),
        (contestants.time_orc_forecast, TILED_ESN, 1, STEP_COUNT, tile_data),
    ]
    orc_times = [try_peer(time_orc, *call) for call in orc_calls]
    rows = []
    for (name, chaoscast_time), *peer_times in zip(
        chaoscast_times.items(), xesn_times, orc_times, strict=True
    ):
        speedup = (
            f"{min(filter(None, peer_times)) / chaoscast_time:.1f}x" if any(peer_times) else ""
        )
        times = (chaoscast_time, *peer_times)
        rows.append([name, *(f"{1e6 * time:.3g}" if time else "" for time in times), speedup])
    print_table(["µs a sample or step", "chaoscast", "xesn", "ORC", "over the fastest"], rows)


if __name__ == "__main__":
    try:
        main()
    except cc.ChaoscastError as error:
        sys.exit(f"error: {error}")
