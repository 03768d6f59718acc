"""Write the format-1 fixtures. Run with chaoscast 0.6.1: later releases write another format.

Each ``format-1-NAME.nc`` has an ``.npz`` with the history, the forcing and the forecast of 0.6.1.
``tests/io/test_saved_models.py`` reads them.
"""

import tempfile
from pathlib import Path

import netCDF4
import numpy as np
import xarray as xr

import chaoscast as cc

OUTPUT_DIRECTORY = Path(__file__).parent
HISTORY_LENGTH, STEP_COUNT = 20, 5
BASE_ESN = cc.ESN(
    size=40,
    spectral_radius=0.4,
    degree=3,
    leak=0.9,
    bias=0.2,
    input_scale=0.1,
    input_layout="dense",
    features="square-even",
    passthrough=True,
    normalize=True,
    ridge=1e-3,
    noise=1e-3,
    washout=6,
    stride=1,
    shifts=1,
    reflection=False,
    conserve_mean=False,
    tiling="single",
    precision="single",
)


def save_compressed_model(model, path):
    """Save ``model`` and recompress its variables losslessly with zlib."""
    with tempfile.TemporaryDirectory() as directory:
        model.save(Path(directory) / path.name)
        with (
            netCDF4.Dataset(Path(directory) / path.name) as source,
            netCDF4.Dataset(path, "w") as target,
        ):
            target.setncatts(source.__dict__)
            for name, dimension in source.dimensions.items():
                target.createDimension(name, len(dimension))
            for name, variable in source.variables.items():
                # The shuffle filter would hide repeated float64 values from zlib.
                options = {"zlib": True, "complevel": 9, "shuffle": False} if variable.size else {}
                copy = target.createVariable(name, variable.dtype, variable.dimensions, **options)
                if variable.size:
                    copy[...] = variable[...]


def write_fixture(name, model, history, *, forcing=None, physics=None, member_count=None):
    """Write the model file and its reference arrays."""
    path = OUTPUT_DIRECTORY / f"format-1-{name}.nc"
    save_compressed_model(model, path)
    loaded = cc.load(path, physics)
    forecast = loaded.forecast(history, STEP_COUNT, forcing=forcing)
    np.testing.assert_array_equal(forecast, model.forecast(history, STEP_COUNT, forcing=forcing))
    arrays = {"history": np.asarray(history), "forecast": np.asarray(forecast)}
    arrays |= {f"forcing_{key}": values for key, values in (forcing or {}).items()}
    if isinstance(history, xr.DataArray):
        arrays |= {f"coordinate_{dim}": history[dim].values for dim in history.dims}
    if member_count:
        arrays["ensemble"] = loaded.forecast(history, STEP_COUNT, members=member_count, seed=3)
    np.savez_compressed(path.with_suffix(".npz"), **arrays)


def predict_damped_advection(states):
    """The ``physics`` of the hybrid model."""
    return 0.9 * states + 0.05 * np.roll(states, 1, axis=-1)


def write_small_models():
    rng = np.random.default_rng(0)
    data = cc.KS(22, 64).simulate(1200, seed=0).values[:, ::2]
    training, history = data[:800], data[-HISTORY_LENGTH:]

    tiled_esn = BASE_ESN.but(tiling=cc.Tiling(10, 4, False, "periodic"))
    write_fixture("separate", tiled_esn.fit(training), history)

    hybrid = BASE_ESN.fit(training, physics=predict_damped_advection)
    write_fixture("hybrid", hybrid, history, physics=predict_damped_advection)

    calibrated = BASE_ESN.but(reservoirs=3).fit(training).calibrate(data[800:1100], starts=4)
    write_fixture("reservoirs", calibrated, history, member_count=6)

    forcing = {
        "gain": rng.uniform(-1, 1, 400),
        "offset": rng.uniform(2, 3, 400),
        "source": rng.uniform(-1, 1, (400, 12)),
    }
    forced = np.zeros((400, 12))
    for row in range(399):
        forced[row + 1] = 0.8 * np.roll(forced[row], 1) + 0.3 * forcing["source"][row]
        forced[row + 1] += 0.2 * forcing["gain"][row] - 0.1 * forcing["offset"][row]
    write_fixture(
        "forced",
        BASE_ESN.fit(forced, forcing=forcing),
        forced[100 : 100 + HISTORY_LENGTH],
        forcing={
            key: values[100 : 100 + HISTORY_LENGTH + STEP_COUNT] for key, values in forcing.items()
        },
    )

    dates = xr.date_range("1990-01-01", periods=240, freq="MS")
    phase = 2 * np.pi * np.arange(240)[:, None, None] / 12 + rng.uniform(0, 1, (4, 6))
    values = 285 + 5 * np.cos(phase) + np.sin(2 * phase) + data[:240, :24].reshape(240, 4, 6)
    values[:, 0, :2] = values[:, 2, 3] = np.nan
    coordinates = {"time": dates, "lat": 10.0 * np.arange(4), "lon": 100 + 10.0 * np.arange(6)}
    seasonal = xr.DataArray(values, coordinates)
    model = BASE_ESN.but(seasons=2).fit(seasonal[:200])
    write_fixture("masked-seasonal", model, seasonal[203 : 203 + HISTORY_LENGTH])


def write_quantized_models():
    """Quantization needs 2**19 weights. Repeated columns give readout rows that compress."""
    rng = np.random.default_rng(1)
    data = cc.KS(22, 64).simulate(3000, seed=1).values[:, ::2]
    data = data + 0.05 * rng.normal(size=data.shape)
    # bounded=True prevents a low-rank basis, which has another quantization path.
    esn = BASE_ESN.but(passthrough=False, normalize=False, bounded=True, ridge=0.1)
    for name, point_count, settings in [
        ("int16", 725, {"size": 725, "input_layout": "block", "input_scale": 0.3, "noise": 0.0}),
        ("int8", 1024, {"size": 512, "input_scale": 0.005, "noise": 0.01}),
    ]:
        repeated = data[:, np.sort(rng.integers(32, size=point_count))]
        model = esn.but(**settings).fit(repeated[:-100])
        write_fixture(f"quantized-{name}", model, repeated[-HISTORY_LENGTH:])


def write_low_rank_model():
    """An ``input_rank`` needs size × rank >= 2**16."""
    data = cc.KS(22, 64).simulate(3000, seed=2).values
    esn = BASE_ESN.but(size=1750, input_scale=0.02, spectral_radius=0.1, leak=1.0, ridge=1e-5)
    model = esn.but(passthrough=False, normalize=False, noise=0.02).fit(data[:-100])
    write_fixture("low-rank", model, data[-HISTORY_LENGTH:])


if __name__ == "__main__":
    if cc.__version__ != "0.6.1":
        raise SystemExit(f"chaoscast is at version {cc.__version__}; expected 0.6.1")
    write_small_models()
    write_quantized_models()
    write_low_rank_model()
