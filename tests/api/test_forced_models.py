"""Models with a forcing, and hybrids."""

from contextlib import nullcontext

import numpy as np
import pytest
import xarray as xr
from advection import LINEAR, POINT_COUNT, TIMES, X, simulate_advection
from designs import GOOD_SHARED, SMALL, TILINGS
from hypothesis import given
from hypothesis import strategies as st

import chaoscast as cc


def draw_forcing(kind, seed):
    """The forcing as fit takes it, and as it broadcasts to (time, x)."""
    values = 0.1 * np.random.default_rng([seed, 1]).uniform(-1, 1, (len(TIMES), POINT_COUNT))
    # Seed 0 is the test trajectory, which must stay within the trained range.
    field = xr.DataArray(values, {"time": TIMES, "x": X}) * (1 if seed else 0.5)
    argument = {
        "constant": float(field[0, 0]),
        "series": field.values[:, 0],
        "static field": field[0].drop_vars("time"),
        "field": field.T,
    }[kind]
    return argument, {"series": field.values[:, :1], "field": field}.get(kind, argument)


def simulate_forced_trajectories(kind, count):
    forcings, values = zip(*(draw_forcing(kind, seed) for seed in range(count)), strict=True)
    return [simulate_advection(seed, x) for seed, x in enumerate(values)], forcings


@pytest.fixture(scope="module", params=["constant", "series", "static field", "field"])
def forced_data(request):
    return simulate_forced_trajectories(request.param, 60)


@pytest.fixture(scope="module")
def gain_model():
    gains = [-0.1, 0.0, 0.2]
    trajectories = [simulate_advection(seed, gain) for seed, gain in enumerate(gains)]
    return LINEAR.fit(trajectories, forcing={"gain": gains})


@pytest.fixture(scope="module")
def series_models(ks):
    """By the number of forcing series. Each was trained on values from -1 to 1."""
    sines = np.sin(np.arange(300.0)[:, None] * [0.3, 0.5])
    return {n: SMALL.fit(ks.values[0, :300], forcing=sines[:, :n]) for n in (1, 2)}


@pytest.mark.parametrize("tiling", TILINGS.values(), ids=TILINGS)
def test_a_forcing_is_learned_and_acts_on_the_next_sample(tmp_path, tiling, forced_data):
    (truth, *trajectories), (forcing, *forcings) = forced_data
    LINEAR.but(tiling=tiling).fit(trajectories, forcing=forcings).save(tmp_path / "model.nc")
    model = cc.load(tmp_path / "model.nc")
    forecast = model.forecast(truth[:10], 30, forcing=forcing)
    xr.testing.assert_allclose(forecast, truth[10:], atol=1e-3)
    first, state = model.advance(truth[:10], 11, forcing=[forcing])
    xr.testing.assert_identical(xr.concat([first, model.forecast(state, 19)], "time"), forecast)
    assert model.evaluate(truth, 10, starts=3, forcing=forcing).errors["model"].max() < 3e-3


def test_a_search_uses_the_forcing():
    trajectories, forcings = simulate_forced_trajectories("series", 30)
    model = LINEAR.but(ridge=None, tiling=TILINGS["shared"]).fit(trajectories, forcing=forcings)
    assert model.validation.errors["model"][0] < 1e-3 < model.validation.errors["autoregression"][0]


@given(
    member_count=st.sampled_from([None, 1, 3]),
    row_count=st.integers(6, 60),
    steps=st.integers(1, 9),
    extra_row_count=st.integers(0, 3),
    shape=st.sampled_from([None, (), (1,), (2,)]),
    is_shared=st.booleans(),
)
def test_every_forcing_shape_equals_its_explicit_form(
    ks, series_models, member_count, row_count, steps, extra_row_count, shape, is_shared
):
    model, rng = series_models[2 if shape == (2,) else 1], np.random.default_rng(row_count)
    histories = [ks.values[1, i:][:row_count] for i in range(member_count or 1)]
    size = None if shape is None else (row_count + steps + extra_row_count, *shape)
    forcings = [rng.uniform(-0.9, 0.9, size) for _ in histories]
    forcings = forcings[:1] * len(histories) if is_shared else forcings
    history = histories if member_count else histories[0]
    actual = model.forecast(history, steps, forcing=forcings[0] if is_shared else forcings)
    for forecast, rows, forcing in zip(
        actual if member_count else [actual], histories, forcings, strict=True
    ):
        length = row_count + steps
        explicit = np.full(length, forcing) if shape is None else forcing[:length]
        np.testing.assert_array_equal(forecast, next(model.stream(rows, steps, forcing=explicit)))


@pytest.mark.parametrize("second", [0.5, np.linspace(-0.5, 0.5, 33)], ids=["number", "series"])
def test_forcings_are_matched_by_name(ks, second):
    sine, history = np.sin(np.arange(300.0)), ks.values[1, :30]
    model = SMALL.fit(ks.values[0, :300], forcing={"a": sine, "b": sine[::-1]})
    forcing = {"b": second, "a": sine[:33]}
    expected = model.forecast(history, 3, forcing={"a": sine[:33], "b": second})
    np.testing.assert_array_equal(model.forecast(history, 3, forcing=forcing), expected)
    for invalid in ({"a": 0.1}, {"a": 0.1, "c": 0.1}, forcing | {"c": 0.1}, np.zeros((33, 2))):
        with pytest.raises(cc.ChaoscastError, match="was trained with"):
            model.forecast(history, 3, forcing=invalid)


def test_a_labeled_forcing_is_matched_by_time(gain_model):
    series = xr.DataArray(np.linspace(0, 0.1, 40), {"time": TIMES})
    history = simulate_advection(5, series.values[:, None])[7:20]
    xr.testing.assert_identical(
        gain_model.forecast(history, 9, forcing=series),
        gain_model.forecast(history, 9, forcing=series.values[7:]),
    )


@given(chunk_sizes=st.lists(st.sampled_from([1, 2, 7, 130, 300]), min_size=1, max_size=6))
def test_forced_steps_in_any_chunks_equal_one_forecast(ks, series_models, chunk_sizes):
    model, histories = series_models[2], [ks.values[1, :20], ks.values[2, :33]]
    rng, step_count = np.random.default_rng(chunk_sizes), sum(chunk_sizes)
    forcing = [rng.uniform(-0.9, 0.9, (len(x) + step_count, 2)).astype("f4") for x in histories]
    forecast = np.array(next(model.stream(histories, step_count, forcing=forcing)))
    state = model.synchronise(histories, forcing=forcing)
    for steps in chunk_sizes:
        expected = forecast[:, state.steps :][:, :steps]
        rows, state = model.advance(state, steps)
        np.testing.assert_array_equal(rows, expected)
    with pytest.raises(cc.ChaoscastError, match="expected at least"):
        model.advance(state, 1)


@pytest.mark.parametrize("steps", [3, 9000])
def test_a_state_keeps_its_forcing_when_the_array_is_overwritten(ks, series_models, steps):
    model, history, forcing = series_models[1], ks.values[1, :20], np.sin(np.arange(9020.0))
    expected = model.forecast([history] * 2, steps, forcing=forcing)
    state = model.synchronise([history] * 2, forcing=forcing)
    forcing[:] = 0
    np.testing.assert_array_equal(model.forecast(state, steps), expected)


def create_impulse(row, value):
    return np.where(np.arange(70) == row, value, 0.0)


@pytest.mark.parametrize(
    ("forcing", "message"),
    [
        (None, r"trained with the forcings \['gain'\], and was given no forcing"),
        ({"loss": 0.1}, "loss"),
        ([0.1, 0.1], "2 entries for 1 trajectories"),
        (np.zeros(14), "14 time steps.*expected at least 15"),
        (np.zeros((15, POINT_COUNT)), "a number or a time series"),
        (np.zeros((15, 2)), "given the forcings"),
        (np.nan, "finite"),
        *((create_impulse(row, np.nan), "finite") for row in (0, 11, 69)),
        (create_impulse(69, np.inf), "finite"),
    ],
)
def test_an_invalid_forcing_is_named(gain_model, forcing, message):
    with pytest.raises(cc.ChaoscastError, match=message):
        gain_model.forecast(simulate_advection(0, 0).values[:10], 5, forcing=forcing)


def test_an_unforced_model_rejects_a_forcing(ks):
    history = ks.values[0, :60]
    with pytest.raises(cc.ChaoscastError, match="trained with no forcing"):
        SMALL.fit(history).forecast(history, 3, forcing=0.0)


def test_only_forcing_rows_that_are_used_warn(ks, series_models):
    model, history = series_models[1], ks.values[0, :60]
    for forcing in (-1.5, create_impulse(0, 1.5), create_impulse(62, 1.5)):
        with pytest.warns(cc.ChaoscastWarning, match="outside the trained range"):
            model.forecast(history, 3, forcing=forcing)
    model.forecast(history, 3, forcing=create_impulse(63, 1.5))  # a warning would be an error


def test_a_transfer_extends_the_trained_range(gain_model):
    with pytest.warns(cc.ChaoscastWarning, match="reaches 0.3, outside the trained range of -0.1"):
        gain_model.forecast(simulate_advection(0, 0), 5, forcing=0.3)
    adapted = gain_model.transfer(simulate_advection(0, 0.3), 1e-3, forcing=0.3)
    assert "from -0.1 to 0.3" in adapted.describe()


def test_a_state_warns_only_of_the_forcing_that_its_steps_use(gain_model):
    forcing = np.where(np.arange(20) == 13, 0.3, 0.0)
    state = gain_model.advance(simulate_advection(0, 0)[:10], 3, forcing=forcing)[1]
    with pytest.warns(cc.ChaoscastWarning, match="reaches 0.3"):
        state = gain_model.advance(state, 1)[1]
    assert gain_model.advance(state, 6)[1].steps == 10  # another warning would be an error


def test_single_steps_warn_at_the_step_that_leaves_the_trained_range(ks, series_models):
    model, forcing = series_models[1], np.where(np.arange(400) == 320, 1.5, 0.0)
    state = model.synchronise(ks.values[1, :20], forcing=forcing)
    for step in range(310):
        with pytest.warns(cc.ChaoscastWarning, match="1.5") if step == 300 else nullcontext():
            state = model.advance(state, 1)[1]


@pytest.mark.parametrize("tiling", ["single", GOOD_SHARED.tiling], ids=["single", "shared"])
def test_a_hybrid_corrects_its_physics(ks, tmp_path, tiling):
    stepper = cc.KS().stepper(0.25, 2)

    def predict_with_bias(states):
        return 0.98 * stepper(states) + 0.1

    esn = SMALL.but(tiling=tiling, passthrough=True, noise=1e-4, ridge=1e-6)
    esn.fit(ks[0, :3000], physics=predict_with_bias).save(tmp_path / "model.nc")
    model = cc.load(tmp_path / "model.nc", predict_with_bias)
    forecast = model.forecast(ks[1:, :20], 60)
    assert abs(forecast - ks[1:]).max() < 0.05
    state = model.advance(ks[1:, :20], 25)[1]
    xr.testing.assert_identical(model.forecast(state, 35), forecast[:, 25:])
    with pytest.raises(cc.ChaoscastError, match=r"hybrid.*physics"):
        cc.load(tmp_path / "model.nc").forecast(ks[1], 1)
    with pytest.raises(cc.ChaoscastError, match="must return states of the shape"):
        esn.fit(ks[0, :30], physics=lambda states: states[0])
