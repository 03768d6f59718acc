"""Using a linear base model, alone and with a reservoir on its residual."""

import json
import pickle
from functools import cache

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from designs import SMALL, get_parameters
from scipy.signal import lfilter

import chaoscast as cc
from chaoscast.io import model_file

RESIDUAL = SMALL.but(size=32, linear=True, normalize=True, ridge=10.0, passthrough=True)
KINDS = {"linear": RESIDUAL.but(ridge=1e30), "residual": RESIDUAL}
SOURCE_LAGS, TARGET_LAGS = (1.5, -0.8), (0.4, -0.9)
VARIANTS = {
    "series": {},
    "table": {"reservoirs": 2},
    "field": {"component_count": 4, "seasons": 1, "trend": True, "precision": "single"},
    "shared": {"tiling": cc.Tiling(size=4, halo=2, shared=True, boundary="periodic")},
    "separate": {"tiling": cc.Tiling(size=4, halo=2, shared=False, boundary="periodic")},
}
each_kind = pytest.mark.parametrize("kind", KINDS)
# Tiles change nothing while the readout is zero, so one such case is enough.
CASES = [
    (kind, variant)
    for kind in KINDS
    for variant in VARIANTS
    if (kind, variant) != ("linear", "shared")
]
each_case = pytest.mark.parametrize(("kind", "variant"), CASES)


def simulate_process(shape, seed, lags=SOURCE_LAGS):
    """An autoregression along axis 0, with innovations of unit variance."""
    noise = np.random.default_rng(seed).normal(size=shape)
    return lfilter([1], [1, *np.negative(lags)], noise, axis=0)


def create_data(variant, seed, lags=SOURCE_LAGS, length=800):
    if variant == "series":
        return 10 + simulate_process(length, seed, lags)
    if variant == "table":
        values = simulate_process((length, 2), seed, lags) @ [[1, 20], [0, 50]]
        return pd.DataFrame(values, pd.date_range("2000", periods=length), ["a", "b"])
    angles = np.arange(12) * np.pi / 6
    modes = np.array([wave(k * angles) for k in (1, 2) for wave in (np.cos, np.sin)])
    values = simulate_process((length, 4), seed, lags) @ modes
    values += 0.1 * simulate_process((length, 12), seed + 100, [0.5])
    if variant != "field":
        return xr.DataArray(values, dims=("time", "x"))
    values += 280 + 5 * np.sin(np.arange(length) * 2 * np.pi * 5 / 365.25)[:, None]
    values[:, 5] = np.nan
    times = pd.date_range("2000", periods=length, freq="5D")
    return xr.DataArray(values.reshape(-1, 3, 4), {"time": times}, ("time", "y", "x"))


@cache
def fit_model(kind, variant, lags=SOURCE_LAGS):
    model = KINDS[kind].but(**VARIANTS[variant]).fit(create_data(variant, 0, lags))
    assert get_parameters(model).readout.any() == (kind == "residual")
    return model


def compute_error(model, data):
    """The RMS one-step error."""
    errors = model.evaluate(data, 1, starts=300, history=40).errors["model"]
    return np.sqrt(np.mean(errors**2))


def forecast_least_squares(training, history, lag_count, step_count):
    windows = np.lib.stride_tricks.sliding_window_view(training, lag_count + 1)
    design = np.column_stack([windows[:, :-1], np.ones(len(windows))])
    weights, values = np.linalg.lstsq(design, windows[:, -1])[0], list(history)
    for _ in range(step_count):
        values.append(weights @ [*values[-lag_count:], 1])
    return values[-step_count:]


@each_kind
def test_a_forecast_agrees_with_least_squares(kind):
    history, model = create_data("series", 1)[:50], fit_model(kind, "series")
    expected = forecast_least_squares(create_data("series", 0), history, 2, 20)
    tolerance = 0.05 if kind == "linear" else 0.5
    np.testing.assert_allclose(model.forecast(history, 20), expected, atol=tolerance)


@each_case
def test_loaded_and_unpickled_models_forecast_identically(kind, variant, tmp_path):
    model, history = fit_model(kind, variant), create_data(variant, 1)[:60]
    for original in (model, model.transfer(create_data(variant, 2, TARGET_LAGS, 200), 1.0)):
        original.save(tmp_path / "model.nc")
        for copy in (cc.load(tmp_path / "model.nc"), pickle.loads(pickle.dumps(original))):
            assert (copy.describe(), copy.settings) == (original.describe(), original.settings)
            for members in (None, 3):
                np.testing.assert_array_equal(
                    *(x.forecast(history, 9, members=members) for x in (copy, original))
                )


@pytest.mark.parametrize(
    "change",
    [
        *("base_components", "base_persistence", "base_forcing", "base_diagonal", "base_weights"),
        *(None, [], [7, False, 1], [-1, False, 1], [0, "no", 1], [0, False, 0]),
    ],
    ids=str,
)
def test_a_corrupt_base_model_is_rejected(change, tmp_path):
    fit_model("linear", "field").save(path := tmp_path / "model.nc")
    with netCDF4.Dataset(path, "a") as file:
        if isinstance(change, str):
            file[change][0] = np.nan
        else:
            file.description = json.dumps(json.loads(file.description) | {"base": change})
        arrays = {name: variable[...] for name, variable in file.variables.items()}
        file.checksum = model_file.compute_checksum(file.description, arrays)
    with pytest.raises(cc.ChaoscastError, match=r"cannot read .*(damaged|must be)"):
        cc.load(path)


@each_case
@pytest.mark.parametrize("members", [None, 3])
def test_chunks_equal_the_whole_forecast(kind, variant, members, tmp_path):
    model, history = fit_model(kind, variant), create_data(variant, 1)[:60]
    if variant == "table" and members:
        history = xr.DataArray(history, dims=("time", "variable"))
    expected, axis = np.asarray(model.forecast(history, 30, members=members)), int(bool(members))
    chunks = list(model.stream(history, 30, chunk=7, members=members))
    np.testing.assert_array_equal(np.concatenate(chunks, axis), expected)
    first, state = model.advance(history, 11, members=members)
    rest = model.forecast(state, 19)
    np.testing.assert_array_equal(np.concatenate([first, rest], axis), expected)
    model.forecast_to_file(history, 30, tmp_path / "forecast.npy", members=members)
    np.testing.assert_array_equal(np.load(tmp_path / "forecast.npy"), expected)


@each_case
def test_short_and_batched_histories(kind, variant):
    model, data = fit_model(kind, variant), create_data(variant, 1)[:60]
    expected, shortest = np.asarray(model.forecast(data, 5)), data[-model.history_needed :]
    scale = np.nanstd(expected)
    tolerance = 1e-9 if kind == "linear" else 1e-2
    for forecast in model.forecast([shortest, data], 5):
        np.testing.assert_allclose(forecast, expected, atol=tolerance * scale)
    with pytest.raises(cc.ChaoscastError, match="to synchronize"):
        model.forecast(shortest[1:], 5)
    cold = np.asarray(model.forecast(data[-1:], 5, cold_start=True))
    np.testing.assert_array_equal(np.isnan(cold), np.isnan(expected))


@each_kind
def test_ensembles_cover_the_truth(kind):
    model, data = fit_model(kind, "field"), create_data("field", 1, length=1500)
    starts = range(50, 1490, 20)
    truth = np.array([data[start : start + 5] for start in starts])
    for candidate in (model, model.calibrate(create_data("field", 2))):
        members = np.array(candidate.forecast([data[x - 40 : x] for x in starts], 5, members=19))
        is_inside = (members.min(axis=1) <= truth) & (truth <= members.max(axis=1))
        assert is_inside[~np.isnan(truth)].mean() == pytest.approx(0.9, abs=0.06)


@pytest.mark.parametrize(
    ("kind", "variant", "alpha"),
    [
        ("linear", "table", None),
        ("residual", "series", None),
        ("linear", "field", 10.0),
        *(("residual", variant, 10.0) for variant in ("table", "field", "shared")),
    ],
)
def test_transfer_learns_a_new_regime_and_keeps_the_old(kind, variant, alpha):
    model = fit_model(kind, variant)
    for lags in (TARGET_LAGS, SOURCE_LAGS):
        test = create_data(variant, 3, lags)
        adapted = model.transfer(create_data(variant, 2, lags, 300 if alpha else 800), alpha)
        reference = fit_model("linear", variant, lags)
        assert compute_error(adapted, test) < 1.06 * compute_error(reference, test)
        assert get_parameters(adapted).readout.any() == (kind == "residual")
    test = create_data(variant, 3, TARGET_LAGS)
    assert compute_error(model, test) > 1.3 * compute_error(
        fit_model("linear", variant, TARGET_LAGS), test
    )


def test_alpha_moves_the_coefficients_from_the_source_to_least_squares():
    model, data = fit_model("linear", "series"), 3 + create_data("series", 2, TARGET_LAGS)
    expected = forecast_least_squares(data, data, model.history_needed, 10)
    np.testing.assert_allclose(model.transfer(data, 0).forecast(data, 10), expected, atol=1e-4)
    np.testing.assert_allclose(
        model.transfer(data, 1e15).forecast(data, 10), model.forecast(data, 10)
    )
    adapted = model.transfer(data)
    repeated = model.transfer(data, adapted.alpha)
    np.testing.assert_array_equal(repeated.forecast(data, 10), adapted.forecast(data, 10))


def test_a_transfer_to_very_few_rows_keeps_the_accuracy():
    model, test = fit_model("residual", "series"), create_data("series", 3)
    with pytest.warns(cc.ChaoscastWarning, match="too short"):
        adapted = model.transfer(create_data("series", 4, length=10))
    assert compute_error(adapted, test) < 1.05 * compute_error(model, test)


def test_a_transferred_linear_model_is_stable():
    growing = 10 + 1.03 ** np.arange(100)
    forecast = fit_model("linear", "series").transfer(growing, 0).forecast(growing, 3000)
    assert np.abs(forecast).max() < 1e3 * growing.max()


@pytest.mark.parametrize("method", ["transfer", "transfer_curve", "forecast"])
def test_a_base_model_refuses_another_grid_size(method):
    wider = np.tile(create_data("shared", 1), 2)
    with pytest.raises(cc.ChaoscastError, match="a base model ties a model to its grid"):
        getattr(fit_model("residual", "shared"), method)(wider, *[5] * (method == "forecast"))


@pytest.mark.parametrize(("kind", "variant"), [("linear", "field"), ("residual", "series")])
def test_the_transfer_curve_rises_above_the_source(kind, variant):
    data = create_data(variant, 2, (-1.7, -0.95), 1000)
    curve = fit_model(kind, variant).transfer_curve(data, [2, 400], steps=20, threshold=0.7)
    times = {name: x[-1].mean() for name, x in curve.valid_times.items()}
    assert min(times["transfer"], times["from scratch"]) > 3 * times["no transfer"]


@each_case
def test_tracking_learns_a_new_regime_in_pieces_of_any_size(kind, variant):
    model, stream = fit_model(kind, variant), create_data(variant, 2, TARGET_LAGS, 400)
    whole, pieces = model.online(alpha=1.0), model.online(alpha=1.0)
    whole.update(stream)
    for start in range(0, 400, 37):
        pieces.update(stream[start : start + 37])
    np.testing.assert_allclose(pieces.errors, whole.errors, rtol=1e-4)
    test = create_data(variant, 3, TARGET_LAGS)
    assert compute_error(pieces.model, test) < 0.75 * compute_error(model, test)
    assert np.asarray(pieces.model.forecast(test, 3, members=2)).size


def test_tracking_a_linear_model_keeps_its_accuracy_and_can_be_resumed():
    model, test = fit_model("linear", "series"), create_data("series", 3)
    tracker = model.online()
    assert not tracker.update(create_data("series", 2))
    assert compute_error(tracker.model, test) < 1.02 * compute_error(model, test)
    assert tracker.model.online().alpha == tracker.alpha == 100


@each_kind
@pytest.mark.parametrize("shape", [(), (6,)], ids=["series", "field"])
def test_the_response_to_a_forcing_is_the_true_one(kind, shape):
    forcing, noise = np.random.default_rng(0).choice([-1.0, 1.0], size=(2, 1000, *shape))
    data = lfilter([0, 2], [1, -0.7], forcing + 0.01 * noise, axis=0)
    forcing, data = (xr.DataArray(x, dims=("time", "x")[: x.ndim]) for x in (forcing, data))
    model = KINDS[kind].fit(data[:900], forcing=forcing[:900])
    forecast = model.forecast(data[900:950], 50, forcing=forcing[900:])
    np.testing.assert_allclose(forecast, data[950:], atol=0.15)
    adapted = model.transfer(-data[:200], 1e-3, forcing=forcing[:200])
    forecast = adapted.forecast(-data[900:950], 50, forcing=forcing[900:])
    np.testing.assert_allclose(forecast, -data[950:], atol=0.15)


@each_kind
def test_lyapunov_exponents_are_the_log_moduli_of_the_roots(kind):
    model, history = fit_model(kind, "series"), create_data("series", 1)
    exponents = cc.lyapunov_spectrum(model, 2, 1000, 1, start=history).exponents
    expected = np.log(np.abs(np.roots([1, *np.negative(SOURCE_LAGS)])))
    np.testing.assert_allclose(exponents, expected, atol=0.025)
    with pytest.raises(cc.ChaoscastError, match="leave mean out"):
        cc.lyapunov_spectrum(model, dt=1, start=history, mean="fixed")


@each_kind
def test_a_seasonal_field_has_a_lyapunov_spectrum(kind):
    spectrum = cc.lyapunov_spectrum(fit_model(kind, "field"), 1, 500, start=create_data("field", 1))
    assert 5 * spectrum.exponents[0] == pytest.approx(np.log(0.8) / 2, abs=0.04)


@each_kind
def test_lazy_data_gives_the_same_model(kind):
    data = create_data("field", 0)
    model = KINDS[kind].but(**VARIANTS["field"]).fit(lazy := data.chunk(time=170))
    expected = fit_model(kind, "field").forecast(data, 9)
    xr.testing.assert_allclose(model.forecast(lazy, 9), expected, rtol=1e-6)


@each_kind
def test_no_regression_row_spans_two_trajectories(kind):
    rng, times = np.random.default_rng(0), np.arange(40)
    waves = [np.sin(0.4 * times[:n] + rng.uniform(0, 6)) for n in [40] * 10 + [1, 2, 30]]
    model = KINDS[kind].fit(waves[:-1])
    for candidate in (model, model.transfer(waves[:-1], 1.0)):
        np.testing.assert_allclose(
            candidate.forecast(waves[-1][:20], 10), waves[-1][20:], atol=1e-8
        )


@each_kind
def test_seasonal_coefficients_follow_the_date(kind):
    times, rng = pd.date_range("1990", periods=1500, freq="5D"), np.random.default_rng(0)
    coefficients = 0.9 * np.cos(2 * np.pi * times.day_of_year.to_numpy() / 365.25)
    values = rng.normal(size=len(times))
    for row in range(1, len(values)):
        values[row] += coefficients[row - 1] * values[row - 1]
    data = pd.Series(values, times)
    model = KINDS[kind].but(ridge=max(1e4, KINDS[kind].ridge)).fit(data)
    for candidate in (model, model.transfer(data[:300], 1e3)):
        for row in (730, 766):  # January and July
            history, impulse = data[: row + 1], np.eye(row + 1)[-1]
            response = candidate.forecast(history + impulse, 1) - candidate.forecast(history, 1)
            assert response.item() == pytest.approx(coefficients[row], abs=0.1)
    np.testing.assert_allclose(model.forecast(data[-45:], 9), model.forecast(data, 9), atol=1e-9)
