"""Searched fits and transfers, through the public API. benchmarks/stability.py has more cases."""

import tracemalloc
import warnings

import numpy as np
import pytest
import xarray as xr
from designs import GOOD_SHARED
from scipy.ndimage import gaussian_filter
from scipy.signal import lfilter

import chaoscast as cc


def compute_valid_time(model, data, steps, starts=10, **options):
    return model.evaluate(data, steps, starts=starts, **options).valid_times["model"].mean()


@pytest.fixture(scope="module")
def reservoir_model(ks):
    return cc.ESN(size=600, tendency=False).fit(ks[0])


def test_a_ks_model_is_stable_and_has_skill_and_the_true_spectrum(ks, reservoir_model):
    settings = reservoir_model.settings
    assert (settings.tiling.shared, settings.reflection, settings.conserve_mean) == (True,) * 3
    assert reservoir_model.validation.is_stable
    assert reservoir_model.validation.matches_statistics
    truth = cc.KS().simulate(25_000, trajectories=4, seed=9)
    assert compute_valid_time(reservoir_model, truth, 1200, 30, definition="relative-l2") > 105
    expected, actual = map(cc.power_spectrum, (truth, reservoir_model.stream(ks, 25_000)))
    assert actual.relative_error(expected)[expected.leading_modes()].mean() < 0.03


def test_the_validation_is_saved(reservoir_model, tmp_path):
    reservoir_model.save(tmp_path / "model.nc")
    loaded = cc.load(tmp_path / "model.nc")
    assert (loaded.validation, loaded.chosen) == (
        reservoir_model.validation,
        reservoir_model.chosen,
    )


@pytest.mark.parametrize(
    ("system", "dt", "noise", "min_steps"),
    [
        (cc.Lorenz63(), 0.02, 0, 400),
        (cc.Lorenz63(), 0.02, 0.01, 100),
        (cc.Lorenz96(16), 0.05, 0, 20),
    ],
    ids=["lorenz63", "noisy-lorenz63", "lorenz96"],
)
def test_lorenz_systems_are_learned_in_other_units(system, dt, noise, min_steps):
    data, dims = 1000 * system.simulate(20_000, dt, trajectories=3) + 300, ("trajectory", "time")
    training = data[0, :8000]
    draws = np.random.default_rng(0).normal(size=training.shape)
    model = cc.ESN(size=400).fit(training + noise * float(training.std()) * draws)
    forecast = model.forecast(data[1], 100_000)
    assert abs((forecast.mean("time") - data.mean(dims)) / data.std(dims)).mean() < 0.05
    assert abs(forecast[-20_000:].std("time") / data.std(dims) - 1).mean() < 0.03
    assert compute_valid_time(model, data[1:], 1000, 30, units="steps") > min_steps


def test_given_settings_are_kept_and_the_search_is_reproducible(ks):
    given = {"size": 150, "spectral_radius": 0.33, "noise": 2e-3, "features": "square-odd"}
    esn, data = cc.ESN(**given, seed=5, tiling=cc.Tiling(halo=9)), ks[0, :1500]
    model = esn.fit(data)
    assert {name: getattr(model.settings, name) for name in given} == given
    assert (model.settings.seed, model.settings.tiling.halo) == (5, 9)
    assert None not in vars(model.settings).values()
    assert esn.fit(data).settings == model.settings
    refitted = model.settings.fit(data)
    assert refitted.validation is None
    xr.testing.assert_identical(refitted.forecast(data, 20), model.forecast(data, 20))


def test_trials_side_by_side_choose_the_same_settings():
    data, models = cc.Lorenz63().simulate(600, 0.05), []
    for count in (1, 3):
        with cc.use_threads(count):
            models.append(cc.ESN(size=60, tendency=False).fit(data))
    assert models[0].settings == models[1].settings
    assert models[0].validation.candidates == models[1].validation.candidates > 20


def test_few_noisy_snapshots_of_a_masked_grid_get_shared_tiles():
    draws, dims = np.random.default_rng(0).normal(size=(80, 12, 32)), ("time", "y", "x")
    data = gaussian_filter(draws, (0, 1, 1), mode="wrap")
    for row in range(1, 80):
        data[row] += 0.9 * np.roll(data[row - 1], 1, axis=1)
    data[:, :3, :3] = np.nan
    model = cc.ESN().fit(data[:40], dims=dims)
    errors = model.evaluate(data[40:], 1, dims=dims).median_errors
    assert model.settings.tiling.shared
    assert errors["model"][0] < 0.75 * errors["persistence"][0]


def test_many_short_trajectories_give_a_model_with_skill(ks):
    model = cc.ESN(size=300).fit(list(ks.values[:2].reshape(-1, 30, 64)))
    assert compute_valid_time(model, ks[3], 800) > 50


def test_data_too_short_to_validate_gives_a_warning(ks):
    with pytest.warns(cc.ChaoscastWarning, match="too short to hold any out"):
        cc.ESN(tendency=False).fit(ks[0, :12])


def test_white_noise_gives_a_warning():
    with pytest.warns(cc.ChaoscastWarning, match="no candidate beat both"):
        model = cc.ESN(size=100).fit(np.random.default_rng(0).normal(size=(2000, 3)))
    assert "no candidate beat" in model.describe()


def test_settings_that_always_diverge_give_a_warning(ks):
    tiling = cc.Tiling(1, 6, True)
    esn = GOOD_SHARED.but(noise=0.0, ridge=1e-9, tiling=tiling, bias=None, input_width=2)
    with pytest.warns(cc.ChaoscastWarning, match="no candidate ran stably"):
        esn.fit(ks[0])


def test_constant_columns_stay_constant():
    data = np.column_stack([cc.Lorenz63().simulate(2000, 0.02), np.full(2000, 7.0), np.zeros(2000)])
    forecast = cc.ESN(size=100).fit(data).forecast(data, 500)
    np.testing.assert_allclose(forecast[:, 3:], np.tile([7, 0], (500, 1)), atol=1e-6)


def test_peak_memory_does_not_grow_with_effort():
    data, peaks, trial_counts = cc.Lorenz63().simulate(3000, 0.02), [], []
    cc.ESN(size=300, tendency=False).fit(data)  # compilation allocates memory too
    for effort in (2, 6):
        tracemalloc.start()
        trial_counts.append(
            cc.ESN(size=300, effort=effort, tendency=False).fit(data).validation.candidates
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert trial_counts[1] >= trial_counts[0] > 20
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize("seed", range(6))
def test_a_few_dozen_rows_of_red_noise_give_a_stable_model(seed):
    series = lfilter([1], [1, -1.4, 0.5], np.random.default_rng(seed).normal(size=(70, 2)), axis=0)
    with warnings.catch_warnings(action="ignore"):  # the model may not beat persistence
        model = cc.ESN().fit(series[30:59])
    assert model.validation.is_stable
    assert np.abs(model.forecast(series, 100)).max() < 3 * np.abs(series).max()


def test_transfer_selects_alpha_drops_reflection_and_beats_the_source(reservoir_model):
    system = cc.KS(66, 192, dispersion=0.05)
    adapted = reservoir_model.transfer(system.simulate(200))
    assert (adapted.settings.reflection, adapted.settings.conserve_mean) == (False, True)
    assert adapted.alpha > 0
    assert adapted.validation.is_stable
    test_data = system.simulate(3000, seed=1)
    source_time = compute_valid_time(reservoir_model, test_data, 600)
    assert compute_valid_time(adapted, test_data, 600) > max(60, 3 * source_time)


def test_transfer_keeps_only_the_assumptions_that_hold(reservoir_model):
    settings = reservoir_model.transfer(cc.KS(44, 128).simulate(300), 1e-6).settings
    assert (settings.tiling.shared, settings.reflection, settings.conserve_mean) == (True,) * 3
    forced = cc.KS(44, 128, forcing=0.05).simulate(3000, trajectories=2)
    with pytest.warns(cc.ChaoscastWarning, match="each tile now has its own readout"):
        adapted = reservoir_model.transfer(forced[0])
    assert (adapted.settings.tiling.shared, adapted.settings.reflection) == (False, False)
    assert compute_valid_time(adapted, forced[1], 600) > 40
    drifting = forced[0, :300] + 0.1 * np.sin(forced.time[:300] / 5)
    assert not adapted.transfer(drifting, 1.0).settings.conserve_mean
