"""The default fit on two-dimensional Ginzburg–Landau turbulence, beside xesn's LazyESN.

xesn is tuned with small reservoirs on the last fifth of the training data. Its tuning time is not
counted: its final reservoirs are sized to take about as long as chaoscast's entire fit.
"""

import itertools
import time
import warnings
from typing import Any

import numpy as np
from common import cache_result, print_table, simulate_cached

import chaoscast as cc

SYSTEM, DT = cc.GinzburgLandau(), 0.1
STEP_COUNT, START_COUNT, HISTORY_LENGTH = 800, 20, 20
XESN_DIMENSIONS = ("y", "x", "variable", "time")


def compute_seam_ratio(trajectory: np.ndarray, tile_size: int) -> float:
    """Return the mean squared difference of neighbors across tile edges, over that within tiles.

    Of the two space axes, the ratio that is further from 1 is returned.
    """
    ratios = []
    for axis in (-1, -2):
        differences = np.moveaxis((trajectory - np.roll(trajectory, 1, axis)) ** 2, axis, 0)
        by_tile = differences.reshape(len(differences) // tile_size, tile_size, -1)
        mean_by_offset = by_tile.mean(axis=(0, 2))
        ratios.append(mean_by_offset[0] / mean_by_offset[1:].mean())
    return float(max(ratios, key=lambda ratio: abs(ratio - 1)))


def slice_segments(data: Any, count: int, step_count: int) -> list[Any]:
    """Return evenly spaced segments, each a history and then ``step_count`` rows."""
    length = HISTORY_LENGTH + step_count
    starts = np.linspace(0, len(data) - length, count).astype(int)
    return [data[start : start + length] for start in starts]


def score_chaoscast(training: Any, test: Any) -> dict[str, Any]:
    start_time = time.process_time()
    model = cc.ESN(tendency=False).fit(training)
    seconds = time.process_time() - start_time
    segments = slice_segments(test, START_COUNT, STEP_COUNT)
    forecasts = model.forecast([segment[:HISTORY_LENGTH] for segment in segments], STEP_COUNT)
    long_run = model.forecast(test[:HISTORY_LENGTH].astype(np.float32), 20_000).values[10_000:]
    tile_size = model.settings.tiling.size[0]
    return {
        "seconds": seconds,
        "times": cc.valid_time(segments, forecasts).tolist(),
        "settings": repr(model.settings),
        "variance": float(long_run.var() / test.var()),
        "seams": compute_seam_ratio(long_run[::5], tile_size),
        "true seams": compute_seam_ratio(test.values, tile_size),
    }


def score_xesn(
    training: Any, segments: list[Any], size: int, settings: tuple[Any, ...]
) -> dict[str, Any]:
    import xesn

    tile_size, halo, input_scale, spectral_radius, ridge = settings
    uniform = {"distribution": "uniform", "random_seed": 0}
    model = xesn.LazyESN(
        {"y": tile_size, "x": tile_size, "variable": 2},
        {"y": halo, "x": halo, "variable": 0},
        "periodic",
        n_reservoir=size,
        leak_rate=1.0,
        tikhonov_parameter=ridge,
        input_kwargs=uniform | {"factor": input_scale, "normalization": "svd"},
        adjacency_kwargs=uniform
        | {"factor": spectral_radius, "normalization": "multiply", "is_sparse": True}
        | {"connectedness": 3, "format": "csr"},
        bias_kwargs=uniform | {"factor": 0.5},
        persist=True,
    )
    start_time = time.process_time()
    model.build()
    model.train(training.transpose(*XESN_DIMENSIONS), n_spinup=HISTORY_LENGTH)
    seconds, valid_times = time.process_time() - start_time, []
    for segment in segments:
        truth = segment.values[HISTORY_LENGTH:]
        output = model.predict(segment.transpose(*XESN_DIMENSIONS), len(truth), HISTORY_LENGTH - 1)
        forecast = output.values.transpose(3, 2, 0, 1)[1:]
        valid_times.append(cc.valid_time(truth, forecast, dims=segment.dims, dt=DT))
    return {"seconds": seconds, "times": valid_times}


def main() -> None:
    warnings.simplefilter("ignore")
    training, test = (simulate_cached(SYSTEM, 4000, DT, seed=seed) for seed in (1, 2))
    result = cache_result("grids: chaoscast", score_chaoscast, training, test)
    tuning_data = training[:3200], slice_segments(training[3200:], 1, 40)
    trials = {
        settings: cache_result(f"grids: xesn {settings}", score_xesn, *tuning_data, 500, settings)
        for settings in itertools.product((4,), (1, 2), (0.5, 2.0), (0.05,), (1e-8, 1e-5))
    }
    best_settings = max(trials, key=lambda settings: np.mean(trials[settings]["times"]))
    # xesn's fit time is about proportional to size ** 1.6.
    size = 100 * round(5 * (result["seconds"] / trials[best_settings]["seconds"]) ** 0.6)
    segments = slice_segments(test, 3, 80)  # xesn's steps are slow, and its horizon is short
    xesn_result = cache_result(
        f"grids: xesn {best_settings}, {size}", score_xesn, training, segments, size, best_settings
    )
    results = {"chaoscast": result, f"xesn, {size} nodes, {best_settings}": xesn_result}
    rows = [
        [
            name,
            f"{scores['seconds']:.0f}",
            f"{np.mean(scores['times']):.1f} ± {np.std(scores['times']):.1f}",
            len(scores["times"]),
        ]
        for name, scores in results.items()
    ]
    print_table(["model", "fit, CPU s", "valid time", "starts"], rows)
    print({name: result[name] for name in ("variance", "seams", "true seams", "settings")})


if __name__ == "__main__":
    main()
