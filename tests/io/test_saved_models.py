"""Model files written by released versions load and forecast as they did then."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import chaoscast as cc

MODEL_DIRECTORY = Path(__file__).parents[1] / "saved_models"
MODEL_NAMES = [
    "single",
    "shared",
    "separate",
    "forced",
    "hybrid",
    "masked-seasonal",
    "reservoirs",
    "quantized-int16",
    "quantized-int8",
    "low-rank",
]
# The vector width changes the order of float32 sums, and with it the rounding of 16-bit operands.
DEFAULT_TOLERANCE = 1e-4
TOLERANCES = {"quantized-int8": 2e-3}


def predict_damped_advection(states):
    """The ``physics`` that the hybrid model was trained with."""
    return 0.9 * states + 0.05 * np.roll(states, 1, axis=-1)


def load_model(name, path=None):
    physics = predict_damped_advection if name == "hybrid" else None
    return cc.load(path or MODEL_DIRECTORY / f"format-1-{name}.nc", physics=physics)


def load_reference(name):
    """Return the history, the forcing and the expected forecast of a saved model."""
    path = MODEL_DIRECTORY / f"format-1-{name}.npz"
    if not path.exists():
        rows = np.load(path.with_suffix(".npy"))
        return rows[:-3], None, rows[-3:]
    with np.load(path) as arrays:
        forcing, coordinates = (
            {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}
            for prefix in ("forcing_", "coordinate_")
        )
        history = xr.DataArray(arrays["history"], coordinates) if coordinates else arrays["history"]
        return history, forcing or None, arrays["forecast"]


def test_every_model_file_is_listed():
    names = {path.stem.removeprefix("format-1-") for path in MODEL_DIRECTORY.glob("*.nc")}
    assert names == set(MODEL_NAMES)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_forecast_matches_released_version(name):
    history, forcing, expected = load_reference(name)
    forecast = load_model(name).forecast(history, len(expected), forcing=forcing)
    np.testing.assert_allclose(
        forecast, expected, rtol=0, atol=TOLERANCES.get(name, DEFAULT_TOLERANCE)
    )


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_save_and_reload_preserves_model(name, tmp_path):
    history, forcing, expected = load_reference(name)
    model = load_model(name)
    model.save(tmp_path / "model.nc")
    reloaded = load_model(name, tmp_path / "model.nc")
    for attribute in ("settings", "chosen", "validation", "alpha", "dt", "spacing", "shape"):
        assert getattr(reloaded, attribute) == getattr(model, attribute), attribute
    assert reloaded.describe() == model.describe()
    np.testing.assert_array_equal(
        reloaded.forecast(history, len(expected), forcing=forcing),
        model.forecast(history, len(expected), forcing=forcing),
    )


def test_ensemble_matches_released_version_and_is_preserved_by_reload(tmp_path):
    with np.load(MODEL_DIRECTORY / "format-1-reservoirs.npz") as arrays:
        history, expected = arrays["history"], arrays["ensemble"]
    member_count, step_count, _ = expected.shape
    model = load_model("reservoirs")
    ensemble = model.forecast(history, step_count, members=member_count, seed=3)
    np.testing.assert_allclose(ensemble, expected, rtol=0, atol=DEFAULT_TOLERANCE)

    model.save(tmp_path / "model.nc")
    reloaded = cc.load(tmp_path / "model.nc")
    np.testing.assert_array_equal(
        reloaded.forecast(history, step_count, members=member_count, seed=3), ensemble
    )
