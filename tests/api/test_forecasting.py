"""Forecasts: their skill, their labels, and their independence of chunks, batches and threads."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from designs import GOOD_SHARED, GOOD_SINGLE, SMALL, destabilize_model
from hypothesis import given
from hypothesis import strategies as st

import chaoscast as cc
from chaoscast.api import state as state_module


@pytest.fixture(scope="module")
def models(ks, shared_model):
    separate = GOOD_SHARED.but(tiling=cc.Tiling(16, 12, False, "periodic"), noise=1e-3, ridge=1e-6)
    return {
        "single": GOOD_SINGLE.but(size=2100, stride=2).fit(ks),
        "separate": separate.fit(ks),
        "shared": shared_model,
    }


@pytest.fixture(params=["single", "separate", "shared"])
def model(request, models):
    return models[request.param]


@pytest.fixture(scope="module")
def test_data():
    return cc.KS().simulate(10_000, trajectories=8, seed=7)


def test_a_long_forecast_has_skill_and_the_true_spectrum(model, test_data):
    forecast = model.forecast(test_data[:, :50], 9950)
    assert cc.valid_time(test_data, forecast).mean() > 50
    errors = cc.power_spectrum(forecast).relative_error(cc.power_spectrum(test_data))
    assert errors[1:9].mean() < 0.06


def test_results_are_independent_of_chunks_batches_and_threads(ks, model):
    histories = [ks.values[i % 4, 100 * i : 100 * i + 8 + i] for i in range(21)]
    expected = np.array(model.forecast(histories, 800))
    first, state = model.advance(histories, 401)
    for _ in range(2):
        np.testing.assert_array_equal(np.hstack([first, model.forecast(state, 399)]), expected)
    np.testing.assert_array_equal(np.hstack(list(model.stream(histories, 800, chunk=77))), expected)
    for thread_count in (1, 2, 3):
        with cc.use_threads(thread_count):
            np.testing.assert_array_equal(model.forecast(histories[20], 800), expected[20])
            np.testing.assert_array_equal(model.forecast(histories[:5], 800), expected[:5])


@given(
    member_count=st.sampled_from([None, 1, 2, 7, 23]),
    row_count=st.integers(6, 50),
    steps=st.integers(1, 9),
    dtype=st.sampled_from([np.float32, np.float64]),
    order=st.sampled_from("CF"),
)
def test_a_later_call_does_not_overwrite_a_forecast(
    ks, models, member_count, row_count, steps, dtype, order
):
    histories = [
        np.array(ks.values[0, i:][:row_count], dtype, order=order) for i in range(member_count or 1)
    ]
    history = histories if member_count else histories[0]
    for model in models.values():
        streamed = next(model.stream(history, steps))
        expected, actual = np.array(streamed), model.forecast(history, steps)
        model.forecast([2 * x for x in histories], steps)  # reuses the same workspace
        assert type(actual) is type(streamed) is type(history)
        assert expected.dtype == dtype
        np.testing.assert_array_equal(np.array(actual), expected, strict=True)


@pytest.mark.parametrize("container", ["array", "list", "xarray"])
def test_single_steps_equal_one_forecast(ks, model, container):
    history = {
        "array": ks.values[0, :30].astype(np.float32),
        "list": list(ks.values[:3, :30]),
        "xarray": ks[:2, :30].transpose("x", "trajectory", "time"),
    }[container]
    states, expected = [model.synchronise(history)], next(model.stream(history, 5))
    for _ in range(5):
        states.append(model.advance(states[-1], 1)[1])
    for step, state in enumerate(states[:-1]):  # after later steps have reused the workspace
        row = model.forecast(state, 1)
        assert state.steps == step
        if container == "xarray":
            xr.testing.assert_identical(row, expected.isel(time=[step]))
        else:
            np.testing.assert_array_equal(row, np.array(expected)[..., [step], :], strict=True)


@pytest.mark.parametrize(("row_count", "steps"), [(6000, 500), (20, 10)])
def test_concurrent_calls_equal_one_batch(ks, model, row_count, steps):
    histories = [ks.values[i % 4, :row_count] for i in range(max(8, 2000 // steps))]
    expected = model.forecast(histories, steps)
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(lambda history: model.forecast(history, steps), histories))
    np.testing.assert_array_equal(results, expected)


def test_a_model_can_be_pickled_after_a_forecast(ks, shared_model):
    expected = shared_model.forecast(ks[0], 5)  # caches a compiled engine in the model
    unpickled = pickle.loads(pickle.dumps(shared_model))
    xr.testing.assert_identical(unpickled.forecast(ks[0], 5), expected)


def test_a_diverged_member_is_reported_and_stays_nan(ks, shared_model):
    model = destabilize_model(shared_model)
    histories = [ks.values[0, :20], 0 * ks.values[0, :20]]
    with pytest.warns(cc.DivergenceWarning, match="member 0 at step") as records:
        (diverged, stable), state = model.advance(histories, 40)
    step = state.diverged[0]
    assert list(state.diverged) == [0]
    assert f"step {step}" in str(records[0].message)
    assert np.abs(diverged[:step]).max() < 10
    assert np.isnan(diverged[step:]).all()
    assert np.isfinite(stable).all()
    assert np.isnan(model.forecast(state, 2)[0]).all()


def test_single_steps_warn_once_of_divergence(ks, shared_model):
    model, history = destabilize_model(shared_model), ks.values[0, :40]
    state = model.synchronise(history)
    with pytest.warns(cc.DivergenceWarning) as records:
        for _ in range(80):
            row, state = model.advance(state, 1)
    assert len(records) == 1
    assert np.isnan(row).all()
    with pytest.warns(cc.DivergenceWarning):
        forecast, final_state = model.advance(history, 80)
    assert state.diverged == final_state.diverged
    assert np.isnan(forecast[-1]).all()
    with pytest.raises(cc.ChaoscastError, match="another model"):
        shared_model.advance(state, 1)
    with pytest.raises(cc.ChaoscastError, match="steps"):
        model.advance(state, 0)


def test_a_diverged_forecast_does_not_affect_the_next_call(ks, shared_model):
    model, history = destabilize_model(shared_model), np.zeros((20, 64))
    expected = model.forecast(history, 40)
    with pytest.warns(cc.DivergenceWarning):
        model.forecast(ks.values[0, :20], 40)
    np.testing.assert_array_equal(model.forecast(history, 40), expected)


def test_a_data_array_keeps_its_labels_and_continues_time(ks, shared_model):
    history = ks[:2, :30].assign_attrs(units="m/s").assign_coords(trajectory=["a", "b"], height=2.0)
    history = history.rename("speed").transpose("x", "trajectory", "time").astype(np.float32)
    forecast, state = shared_model.advance(history, 5)
    assert (forecast.name, forecast.attrs) == ("speed", {"units": "m/s"})
    assert (forecast.dims, forecast.dtype) == (history.dims, np.float32)
    assert list(forecast.trajectory) == ["a", "b"]
    assert float(forecast.height) == 2
    np.testing.assert_array_equal(forecast.time, ks.time[30:35])
    np.testing.assert_array_equal(shared_model.forecast(state, 2).time, ks.time[35:37])
    np.testing.assert_allclose(forecast.transpose(*ks.dims), ks[:2, 30:35], atol=2e-3)


def test_a_dataset_history_returns_a_dataset(ks, shared_model):
    history = ks[0, :30].to_dataset().assign_attrs(title="simulation")
    expected = shared_model.forecast(ks[0, :30], 4).to_dataset().assign_attrs(title="simulation")
    xr.testing.assert_identical(shared_model.forecast(history, 4), expected)


def test_dates_are_continued(ks):
    dates = pd.date_range("2001-01-01", periods=103, freq="6h")
    data = ks[0, :100].assign_coords(time=dates[:100])
    np.testing.assert_array_equal(SMALL.fit(data).forecast(data, 3).time, dates[100:])


def test_a_one_dimensional_history_returns_one_dimension():
    sine = np.sin(0.3 * np.arange(520))
    forecast = SMALL.but(ridge=1e-8).fit(sine[:500]).forecast(sine[:500], 20)
    np.testing.assert_allclose(forecast, sine[500:], atol=1e-3, strict=True)


def test_values_may_exceed_the_range_of_single_precision(ks):
    esn = SMALL.but(precision=None, noise=1e-3)
    rescaled = esn.but(input_scale=1e-61, noise=1e57).fit(1e60 * ks[0])
    np.testing.assert_allclose(
        rescaled.forecast(1e60 * ks[1], 2) / 1e60, esn.fit(ks[0]).forecast(ks[1], 2), atol=1e-3
    )


def test_a_short_history_requires_cold_start(ks, shared_model):
    with pytest.raises(cc.ChaoscastError, match=r"1 samples.*needs \d+ to synchronize"):
        shared_model.forecast(ks[0, 99], 3)
    forecast = shared_model.forecast(ks[0, 99], 3, cold_start=True)
    np.testing.assert_array_equal(forecast.time, ks.time[100:103])
    np.testing.assert_allclose(forecast, ks[0, 100:103], atol=0.2)


def test_bounded_clips_a_forecast_to_the_training_range():
    spikes = np.exp(cc.Lorenz63().simulate(1500, 0.1).values[:, 2] / 5)
    settings = {"size": 200, "spectral_radius": 0.8, "input_scale": 0.5, "noise": 0.0}
    esn = SMALL.but(**settings, ridge=1e-9, passthrough=True, normalize=True)
    histories = list(spikes.reshape(15, 100))
    with pytest.warns(cc.DivergenceWarning):
        esn.fit(spikes).forecast(histories, 300)
    forecasts = np.array(esn.but(bounded=True).fit(spikes).forecast(histories, 300))
    np.testing.assert_allclose([forecasts.min(), forecasts.max()], [spikes.min(), spikes.max()])


@pytest.mark.parametrize(("length", "point_count"), [(44, 128), (44, 256), (33, 75)])
def test_shared_tiles_forecast_other_domains_and_spacings(shared_model, length, point_count):
    truth = cc.KS(length, point_count).simulate(600, trajectories=4)
    forecast = shared_model.forecast(truth[:, :20], 580)
    np.testing.assert_array_equal(forecast.x, truth.x)
    assert cc.valid_time(truth, forecast).mean() > 30


@pytest.mark.parametrize("name", ["single", "separate"])
def test_a_tied_model_rejects_another_spacing_without_the_opt_out(ks, models, name, tmp_path):
    model, data = models[name], ks[0, :100]
    stretched, expected = data.assign_coords(x=1.05 * data.x), model.forecast(data, 2)
    for call in (
        lambda **options: model.forecast(stretched, 2, **options),
        lambda **options: model.advance(stretched, 2, **options)[0],
        lambda **options: next(model.stream(stretched, 2, **options)),
        lambda **options: model.forecast(model.synchronise(stretched, **options), 2),
    ):
        with pytest.raises(cc.ChaoscastError, match=r"spacing.*check_spacing=False"):
            call()
        np.testing.assert_array_equal(call(check_spacing=False), expected)
    with pytest.raises(cc.ChaoscastError, match="spacing"):
        model.forecast_to_file(stretched, 2, tmp_path / "forecast.nc")
    assert not list(tmp_path.iterdir())
    with pytest.raises(cc.ChaoscastError, match="spacing"):
        model.evaluate(stretched, 2, starts=3)
    np.testing.assert_array_equal(
        model.evaluate(stretched, 2, starts=3, check_spacing=False).errors["model"],
        model.evaluate(data, 2, starts=3).errors["model"],
    )


def test_a_transfer_adapts_a_tied_model_to_another_spacing(models):
    adapted = models["single"].transfer(cc.KS(23, 64).simulate(12_000))
    truth = cc.KS(23, 64).simulate(300, seed=1)
    assert cc.valid_time(truth, adapted.forecast(truth[:20], 280)) > 15


@pytest.mark.parametrize("extension", [".nc", ".npy"])
@pytest.mark.parametrize("order", [("trajectory", "time", "x"), ("x", "trajectory", "time")])
@pytest.mark.parametrize("is_labeled", [True, False])
def test_forecast_to_file_equals_forecast(
    ks, shared_model, tmp_path, monkeypatch, extension, order, is_labeled
):
    monkeypatch.setattr(state_module, "CHUNK_VALUES", 2000)
    history = ks[:3, :20].transpose(*order).assign_attrs(units="m/s", flag=True)
    history = history.assign_coords(depth=3.0)
    history, dims = (history, None) if is_labeled else (history.values, order)
    path = tmp_path / f"forecast{extension}"
    state = shared_model.forecast_to_file(history, 45, path, dims=dims)
    actual, expected = cc.open_data(path), shared_model.forecast(history, 45, dims=dims)
    np.testing.assert_array_equal(actual, expected)
    assert state.steps == 45
    if is_labeled and extension == ".nc":
        xr.testing.assert_equal(actual, expected)
        assert actual.attrs["units"] == "m/s"
