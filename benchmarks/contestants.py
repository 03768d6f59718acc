"""The fits and forecasts that ``speed.py`` times, each in its library's fastest configuration.

Each ``time_*`` function takes data (trajectory, time, point) and returns seconds per sample or
per step. A peer's forecast time does not depend on its weights, so it is fitted to few samples.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from common import time_call, time_repeated_calls

import chaoscast as cc
from chaoscast.experiments import presets

PAPER_ESN = presets.TRANSFER_PAPER_WITH_NOISE
TILED_ESN = PAPER_ESN.but(
    size=1000,
    spectral_radius=0.6,
    input_layout="block",
    input_scale=0.5,
    ridge=1e-4,
    noise=0.0,
    washout=32,
    tiling=cc.Tiling(size=8, halo=6, shared=False, boundary="periodic"),
)
HISTORY_LENGTH = 40
# For the peers that store all states. Their time per sample does not depend on the sample count.
MAX_PEER_SAMPLES = 40_000
_MODEL_CACHE: dict[Any, Any] = {}


def slice_histories(data: np.ndarray, member_count: int) -> np.ndarray:
    return np.array([data[0, start : start + HISTORY_LENGTH] for start in range(member_count)])


def fit_cached(fit_model: Callable[..., Any], esn: cc.ESN, series: np.ndarray) -> Any:
    """Cache the last model, so that consecutive workloads with the same model fit it once."""
    key = (fit_model, esn, series.shape, float(series[0, 0]))
    if key not in _MODEL_CACHE:
        _MODEL_CACHE.clear()
        _MODEL_CACHE[key] = fit_model(esn, series)
    return _MODEL_CACHE[key]


def get_repeat_count(esn: cc.ESN, data: np.ndarray) -> int:
    return 5 if esn.tiling == "single" and data[..., 0].size * esn.size**2 < 2e10 else 1


def time_chaoscast_fit(esn: cc.ESN, data: np.ndarray) -> float:
    esn.but(size=100, solver="iterative").fit(data[0, :2000])
    # Large weights use separate kernels, which must also be compiled before timing.
    esn.but(size=min(esn.size, 2100), ridge=1.0).fit(data[0, :100])
    return time_call(lambda: esn.fit(list(data)), get_repeat_count(esn, data)) / data[..., 0].size


def time_chaoscast_forecast(
    esn: cc.ESN, member_count: int, step_count: int, data: np.ndarray
) -> float:
    model = fit_cached(cc.ESN.fit, esn, data[0])
    histories = list(slice_histories(data, member_count))
    assert np.isfinite(model.forecast(histories, step_count)).all()
    return time_repeated_calls(lambda: model.forecast(histories, step_count)) / step_count


def time_chaoscast_search(esn: cc.ESN, data: np.ndarray) -> float:
    """Return the seconds of a searched fit to 10,000 snapshots that reaches the paper's horizon."""
    cc.ESN(size=50).fit(data[1, :300])
    models = []
    duration = time_call(lambda: models.append(esn.fit(data[0, :10_000])))
    evaluation = models[0].evaluate(data[1], 1200, starts=20, definition="relative-l2", dt=0.25)
    horizon = evaluation.valid_times["model"].mean()
    assert horizon > 105, f"horizon is {horizon}; expected more than 105"
    return duration


def fit_xesn(esn: cc.ESN, series: np.ndarray) -> Any:
    """Return the model and ``series`` as the DataArray that xesn takes."""
    import xarray as xr
    import xesn
    from threadpoolctl import threadpool_limits

    warnings.simplefilter("ignore")
    uniform = {"distribution": "uniform", "random_seed": 0}
    settings = {
        "n_reservoir": esn.size,
        "leak_rate": 1.0,
        "tikhonov_parameter": esn.ridge,
        "input_kwargs": uniform | {"factor": esn.input_scale, "normalization": "multiply"},
        "adjacency_kwargs": uniform
        | {"factor": esn.spectral_radius, "normalization": "multiply", "is_sparse": True}
        | {"connectedness": 3, "format": "csr"},
        "bias_kwargs": uniform | {"factor": 0.0},
    }
    point_count = series.shape[1]
    data_array = xr.DataArray(series.T, {"x": range(point_count), "time": range(len(series))})
    if esn.tiling == "single":
        model = xesn.ESN(point_count, point_count, **settings)
    else:
        model = xesn.LazyESN({"x": 8}, {"x": 6}, "periodic", persist=True, **settings)
    model.build()
    # Dask runs one tile per core, so more BLAS threads would oversubscribe the cores.
    with threadpool_limits(None if esn.tiling == "single" else 1):
        model.train(data_array, n_spinup=esn.washout, batch_size=min(len(series), 20_000))
    return model, data_array


def time_xesn_fit(esn: cc.ESN, data: np.ndarray) -> float:
    series = data.reshape(-1, data.shape[2])
    fit_xesn(esn.but(size=100), series[:200])
    return time_call(lambda: fit_xesn(esn, series), get_repeat_count(esn, data)) / len(series)


def time_xesn_forecast(esn: cc.ESN, member_count: int, step_count: int, data: np.ndarray) -> float:
    """xesn has no batches, so the time of one member is multiplied by ``member_count``."""
    is_single = esn.tiling == "single"
    model, data_array = fit_cached(fit_xesn, esn, data[0, : 2000 if is_single else 300])
    step_count = min(step_count, 500) if is_single else 10
    duration = time_repeated_calls(lambda: model.predict(data_array, step_count, 4).values)
    return duration / step_count * member_count


def fit_reservoirpy(esn: cc.ESN, trajectories: list[np.ndarray]) -> Any:
    """Return the reservoir and the readout."""
    from reservoirpy.mat_gen import uniform
    from reservoirpy.nodes import Reservoir, Ridge

    reservoir = Reservoir(
        esn.size,
        sr=esn.spectral_radius,
        input_scaling=esn.input_scale,
        input_connectivity=1.0,
        rc_connectivity=3 / esn.size,
        Win=uniform,
        dtype=np.float32,
        seed=0,
    )
    readout = Ridge(esn.ridge, fit_bias=False)
    reservoir.initialize(trajectories[0])
    reservoir.Win = np.ascontiguousarray(reservoir.Win, np.float32)
    # Ridge.worker takes one chunk at a time, so that the states fit in memory.
    chunks = [
        trajectory[start : start + 20_001]
        for trajectory in trajectories
        for start in range(0, len(trajectory) - 1, 20_000)
    ]
    readout.initialize(np.zeros((1, esn.size)), trajectories[0])
    readout.master(
        readout.worker(np.asarray(reservoir.run(chunk[:-1].astype(np.float32)), float), chunk[1:])
        for chunk in chunks
    )
    return reservoir, readout


def time_reservoirpy_fit(esn: cc.ESN, data: np.ndarray) -> float:
    trajectories = list(data[: max(1, MAX_PEER_SAMPLES // data.shape[1])])
    fit_reservoirpy(esn.but(size=100), [trajectories[0][:200]])
    duration = time_call(lambda: fit_reservoirpy(esn, trajectories), get_repeat_count(esn, data))
    return duration / sum(map(len, trajectories))


def fit_reservoirpy_float32(esn: cc.ESN, series: np.ndarray) -> Any:
    reservoir, readout = fit_reservoirpy(esn, [series])
    readout.Wout = np.asfortranarray(readout.Wout, np.float32)
    readout.bias = readout.bias.astype(np.float32)
    return reservoir, readout


def time_reservoirpy_forecast(
    esn: cc.ESN, member_count: int, step_count: int, data: np.ndarray
) -> float:
    """ReservoirPy has no batches, so the time of up to two members is scaled."""
    reservoir, readout = fit_cached(fit_reservoirpy_float32, esn, data[0, :500])
    timed_member_count = min(member_count, 2)

    def run_forecasts() -> None:
        for history in slice_histories(data, timed_member_count).astype(np.float32):
            reservoir.state = {"out": np.zeros(esn.size, np.float32)}
            for value in history[-4:-1]:
                reservoir.step(value)
            value = history[-1]
            for _ in range(step_count):
                value = readout.step(reservoir.step(value))
            assert value.dtype == np.float32

    return time_repeated_calls(run_forecasts) / step_count * member_count / timed_member_count


def prepare_orc_fit(esn: cc.ESN, series: np.ndarray) -> Callable[[], Any]:
    """Initialize an OpenReservoirComputing model, and return a function that trains it."""
    import jax

    jax.config.update("jax_enable_x64", True)
    from orc.forecaster import ESNForecaster, train_RCForecaster

    tiling_options = {} if esn.tiling == "single" else {"chunks": 64, "locality": 6}
    model = ESNForecaster(
        series.shape[1],
        esn.size,
        leak_rate=1.0,
        bias=0.0,
        embedding_scaling=esn.input_scale,
        Wr_density=3 / esn.size,
        Wr_spectral_radius=esn.spectral_radius,
        **tiling_options,
    )
    series = jax.numpy.asarray(series)
    return lambda: jax.block_until_ready(
        train_RCForecaster(model, series, spinup=esn.washout, beta=esn.ridge)[0]
    )


def time_orc_fit(esn: cc.ESN, data: np.ndarray) -> float:
    """Weight initialization is not timed. There are at least two calls, as the first compiles."""
    series = data.reshape(-1, data.shape[2])[:MAX_PEER_SAMPLES]
    repeat_count = max(2, get_repeat_count(esn, data))
    return time_call(prepare_orc_fit(esn, series), repeat_count) / len(series)


def fit_orc(esn: cc.ESN, series: np.ndarray) -> Any:
    return prepare_orc_fit(esn, series)()


def time_orc_forecast(esn: cc.ESN, member_count: int, step_count: int, data: np.ndarray) -> float:
    """Return the lower of the float32 and float64 times."""
    model = fit_cached(fit_orc, esn, data[0, :100])
    histories = slice_histories(data, member_count)[:, -4:]
    return min(
        time_orc_rollout(model, histories.astype(dtype), min(step_count, 500))
        for dtype in (np.float32, np.float64)
    )


def time_orc_rollout(model: Any, histories: np.ndarray, step_count: int) -> float:
    """Time a forecast in the precision of ``histories``."""
    import equinox
    import jax

    def cast_leaf(leaf: Any) -> Any:
        return leaf.astype(histories.dtype) if equinox.is_inexact_array(leaf) else leaf

    model = jax.tree.map(cast_leaf, model)
    initial_state = cast_leaf(model.driver.default_state())

    def forecast_member(history: Any) -> Any:
        return model.forecast(step_count, model.force(history, initial_state)[-1])

    is_batch = len(histories) > 1
    run_forecast = jax.jit(jax.vmap(forecast_member) if is_batch else forecast_member)
    inputs = histories if is_batch else histories[0]
    assert run_forecast(inputs).dtype == histories.dtype
    return time_repeated_calls(lambda: run_forecast(inputs).block_until_ready()) / step_count
