"""An invalid argument raises an error that names the cause, before any long computation."""

import time
import warnings

import numpy as np
import pytest
from designs import SMALL, TILINGS

import chaoscast as cc
from chaoscast.runtime import memory


@pytest.fixture(scope="module")
def data(ks):
    return ks[0, :100]


@pytest.fixture(scope="module")
def model(data):
    return SMALL.fit(data)


def insert_infinity(values):
    values = np.array(values)
    values[17, 3] = np.inf
    return values


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda u: SMALL.fit([u.values, insert_infinity(u)]),
            "inf at trajectory 1, row 17, point 3",
        ),
        (lambda u: SMALL.fit(np.ma.masked_less(u.values, 99)), "only NaN"),
        (lambda u: SMALL.fit(np.zeros((3, 50, 8))), "name its axes"),
        (lambda u: SMALL.fit(np.zeros((50, 8)), dims=("x", "y")), "'time'"),
        (lambda u: SMALL.fit([u.values, u.values[:, :9]]), "different grids"),
        (lambda u: SMALL.fit([]), "empty"),
        (lambda u: SMALL.fit([1.0, 2.0]), "needs a time axis"),
        (lambda u: SMALL.fit("data.nc"), "open_data"),
        (lambda u: SMALL.fit(u.values.astype(str)), "numbers"),
        (lambda u: SMALL.fit(u[:7]), "too short"),
        (lambda u: SMALL.fit(u[[0, 2, 4, 5, 7, 9]]), "even steps, but row 3"),
        (lambda u: SMALL.fit(u[::-1]), "must rise"),
        (lambda u: SMALL.fit([u, u[::2]]), "two values of dt"),
        (lambda u: cc.ESN(size=10**6).fit(u), "GB of memory"),
        (lambda u: SMALL.but(size=10, input_layout="block").fit(u), "at least the 64 inputs"),
        (lambda u: SMALL.but(size=500, ridge=0).fit(u), "raise ridge"),
        (lambda u: SMALL.but(tiling=cc.Tiling(65, 1)).fit(u), "exceeds the grid"),
        (lambda u: SMALL.but(tiling=cc.Tiling((2, 2), 1)).fit(u), "2 values"),
        (lambda u: cc.ESN(leak=1.5), "leak must be at most 1"),
        (lambda u: cc.ESN(size=2.5), "size must be an integer"),
        (lambda u: cc.ESN(noise=float("nan")), "finite"),
        (lambda u: cc.Tiling(boundary="open"), "periodic, reflecting, fixed"),
    ],
)
def test_fit_errors_name_their_cause(data, call, message):
    with pytest.raises(cc.ChaoscastError, match=message):
        call(data)


@pytest.mark.parametrize(
    ("get_history", "steps", "message"),
    [
        (insert_infinity, 1, "history holds inf at row 17"),
        (lambda u: u[::2], 1, "dt 0.5.*trained at dt 0.25"),
        (lambda u: u.values.T, 1, "time must be the first axis"),
        (lambda u: u.values[0], 1, r"one axis.*u\[None\]"),
        (lambda u: u.values[:1], 3, "needs"),
        (lambda u: np.array(1.0), 3, "time axis"),
        (lambda u: [], 3, "empty"),
        (lambda u: u, 0, "steps must be"),
        (lambda u: u.values, True, "steps must be"),
        (lambda u: u, 10**12, "forecast_to_file"),
        (lambda u: SMALL.fit(u).synchronise(u), 1, "another model"),
    ],
)
def test_forecast_errors_name_their_cause(data, model, get_history, steps, message):
    history = get_history(data)
    with pytest.raises(cc.ChaoscastError, match=message):
        model.forecast(history, steps)


def test_transfer_rejects_another_time_step(data, model):
    with pytest.raises(cc.ChaoscastError, match=r"dt 0\.5"):
        model.transfer(data[::2], 1.0)


EXCESSIVE_CALLS = {
    "shifts": lambda model, u: SMALL.but(tiling=TILINGS["shared"], shifts=10**9).fit(u),
    "starts": lambda model, u: model.calibrate(u, starts=10**9),
    "chunk": lambda model, u: model.stream(u, 10**11, chunk=10**11),
    "steps": lambda model, u: cc.lyapunov_spectrum(model, steps=10**12, start=u),
    "steps of a system": lambda model, u: cc.lyapunov_spectrum(cc.Lorenz63(), steps=10**12),
}


@pytest.mark.timeout(60)
@pytest.mark.parametrize("name", EXCESSIVE_CALLS)
def test_an_excessive_count_is_rejected_at_once(data, model, name):
    start_time = time.process_time()
    with pytest.raises(cc.ChaoscastError, match=rf"^{name.split()[0]} .*1(,?000){{3}}"):
        EXCESSIVE_CALLS[name](model, data)
    assert time.process_time() - start_time < 2


def test_a_chunk_that_exceeds_memory_is_rejected_before_iteration(data, model, monkeypatch):
    monkeypatch.setattr(memory, "get_limit", lambda: 8 * 10**9)
    with pytest.raises(cc.ChaoscastError, match=r"chunk.*GB of memory"):
        model.stream(data, 10**8, chunk=10**8)


@pytest.mark.timeout(30)
@pytest.mark.parametrize("size", [512, 1000])
def test_two_snapshots_of_a_large_grid_are_reported_as_too_few(size, monkeypatch):
    monkeypatch.setattr(memory, "get_limit", lambda: 8 * 10**9)
    snapshots = np.random.default_rng(0).normal(size=(2, size, size))
    with (
        warnings.catch_warnings(action="error", category=cc.ChaoscastWarning),
        pytest.raises((cc.ChaoscastError, cc.ChaoscastWarning), match=r"too (short|few)") as info,
    ):
        cc.ESN().fit(snapshots, dims=("time", "y", "x"))
    assert "memory" not in str(info.value)
