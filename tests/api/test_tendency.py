"""The learned tendency, through the public API. The truth comes from SciPy or from cc.KS."""

import json
from pathlib import Path

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from designs import GOOD_SHARED
from scipy.integrate import solve_ivp

import chaoscast as cc
from chaoscast.io.model_file import compute_checksum

KS_TERMS = {"u_xx": -1, "u_xxxx": -1, "u u_x": -1}


def solve_ode(tendency, start, dt, count):
    times = dt * np.arange(count)
    return solve_ivp(
        lambda _, u: tendency(u), times[[0, -1]], start, "DOP853", times, rtol=1e-10, atol=1e-11
    ).y.T


def compute_lorenz(u, rho=28):
    return [10 * (u[1] - u[0]), u[0] * (rho - u[2]) - u[1], u[0] * u[1] - 8 / 3 * u[2]]


def assert_terms(model, expected, tolerance=1e-4):
    actual = model.tendency.coefficients
    assert actual == {name: pytest.approx(terms, rel=tolerance) for name, terms in expected.items()}


@pytest.fixture(scope="module")
def ks_model(ks):
    return cc.ESN().fit(ks[0, :1000])


@pytest.fixture(scope="module")
def lorenz():
    return pd.DataFrame(solve_ode(compute_lorenz, [1, 2, 20], 0.05, 800), columns=[*"xyz"])


@pytest.fixture(scope="module")
def lorenz_model(lorenz):
    return cc.ESN().fit(lorenz[:600], dt=0.05)


def test_a_table_gives_its_equation_in_its_own_units(lorenz, lorenz_model):
    expected = {
        "x": {"x": -10, "y": 10},
        "y": {"x": 28, "y": -1, "x z": -1},
        "z": {"z": -8 / 3, "x y": 1},
    }
    assert_terms(lorenz_model, expected)
    assert str(lorenz_model.tendency).startswith("dx/dt = -10 x + 10 y\n")
    assert str(lorenz_model.tendency) in lorenz_model.describe()
    np.testing.assert_allclose(
        lorenz_model.forecast(lorenz[600:601], 100), lorenz[601:701], atol=0.01
    )


def test_a_large_mean_appears_in_the_expression(lorenz):
    model = cc.ESN().fit(lorenz + np.array([0, 0, 1000]), dt=0.05)
    name = f"(z - {lorenz.z.mean() + 1000:.5g})"
    assert model.tendency.coefficients["y"][f"x {name}"] == pytest.approx(-1, rel=1e-4)


def test_a_stiff_field_gives_its_equation_and_forecasts_from_one_snapshot(ks, ks_model):
    assert_terms(ks_model, {"u": KS_TERMS})
    assert ks_model.tendency.explained > 1 - 1e-10
    assert abs(ks_model.forecast(ks[1, :1], 400).values - ks.values[1, 1:401]).max() < 0.01


def test_coarse_sampling_and_an_oversampled_grid_give_the_same_equation():
    model = cc.ESN().fit(cc.KS(points=256).simulate(100, dt=2.0))
    assert_terms(model, {"u": KS_TERMS}, 1e-3)


def test_a_lattice_gives_its_neighbors():
    start = np.random.default_rng(0).normal(2, 3, 16)
    rows = solve_ode(
        lambda x: (np.roll(x, -1) - np.roll(x, 2)) * np.roll(x, 1) - x + 8, start, 0.05, 400
    )
    assert_terms(
        cc.ESN().fit(rows, dt=0.05), {"u": {"1": 8, "u": -1, "u[-1] u[+1]": 1, "u[-2] u[-1]": -1}}
    )


def test_a_map_is_one_step_of_order_one():
    rows = [[0.1, 0.1]]
    for _ in range(300):
        rows.append([1 - 1.4 * rows[-1][0] ** 2 + rows[-1][1], 0.3 * rows[-1][0]])
    model = cc.ESN().fit(np.array(rows))
    assert (model.tendency.order, model.tendency.substeps) == (1, 1)
    assert_terms(
        model, {"u0": {"1": 1, "u0": -1, "u1": 1, "u0²": -1.4}, "u1": {"u0": 0.3, "u1": -1}}
    )


def test_a_masked_grid_with_walls_gives_its_equation():
    is_sea = np.ones((8, 10), bool)
    is_sea[2:4, 3:6] = False

    def compute_tendency(values):
        u = np.pad(np.where(is_sea, values.reshape(8, 10), np.nan), 1, constant_values=np.nan)
        center = u[1:-1, 1:-1]
        differences = np.array([u[2:, 1:-1], u[:-2, 1:-1], u[1:-1, 2:], u[1:-1, :-2]]) - center
        return np.nan_to_num(np.nansum(differences, axis=0) / 2 + center - center**3).ravel()

    starts = np.random.default_rng(0).normal(size=(11, 80))
    rows = np.array([solve_ode(compute_tendency, x, 0.1, 12) for x in starts]).reshape(
        11, 12, 8, 10
    )
    coordinates = {"lat": 40.0 + np.arange(8), "lon": 10.0 + np.arange(10)}
    data = xr.DataArray(
        np.where(is_sea, rows, np.nan), coordinates, ("trajectory", "time", "lat", "lon")
    )
    model = cc.ESN().fit(data[:10], dt=0.1)
    np.testing.assert_allclose(model.forecast(data[10, :1], 11), data[10, 1:], atol=1e-4)


def test_a_forced_flow_gives_nonlocal_terms_and_a_source():
    data = cc.Kolmogorov(side=24).simulate(300, dt=0.25)
    model = cc.ESN().fit(data[:250])
    (terms,) = model.tendency.coefficients.values()
    assert any("∇⁻²" in name for name in terms) and any("source" in name for name in terms)
    assert (
        np.std(model.forecast(data[250:251], 10).values - data.values[251:261])
        < 1e-3 * data.values.std()
    )


def test_a_source_that_outweighs_the_change_is_found():
    x = np.arange(32) * 2 * np.pi / 32
    starts = 20 * np.cos(x) + np.random.default_rng(0).normal(size=(10, 32))
    rows = np.array([solve_ode(lambda u: 20 * np.cos(x) - u, start, 0.1, 8) for start in starts])
    model = cc.ESN().fit(rows, dims=("trajectory", "time", "x"), dt=0.1)
    np.testing.assert_allclose(model.forecast(rows[0, :1], 200)[-1], 20 * np.cos(x), atol=1e-3)


def test_a_parameter_given_as_forcing_multiplies_terms():
    parameters = [0.0, 0.04, 0.08]
    runs = [cc.KS(36, 96, dispersion=x).simulate(200) for x in [*parameters, 0.06]]
    model = cc.ESN().fit(runs[:3], forcing={"gamma": parameters})
    assert_terms(model, {"u": KS_TERMS | {"u_xxx": -0.04, "(gamma - 0.04) u_xxx": -1}}, 1e-3)
    forecast = model.forecast(runs[3][:1], 150, forcing={"gamma": 0.06})
    assert abs(forecast.values - runs[3].values[1:151]).max() < 0.01


def test_five_snapshots_transfer_a_new_term_and_a_large_alpha_prevents_it(ks_model):
    new = cc.KS(dispersion=0.1).simulate(5)
    assert_terms(ks_model.transfer(new), {"u": KS_TERMS | {"u_xxx": -0.1}}, 1e-3)
    assert abs(ks_model.transfer(new, alpha=1e12).tendency.coefficients["u"]["u_xxx"]) < 1e-6


def test_tracking_shows_the_coefficients_moving(lorenz, lorenz_model):
    later = solve_ode(lambda u: compute_lorenz(u, 35), lorenz.values[119], 0.05, 200)[1:]
    tracker = lorenz_model.online()
    tracker.update(pd.DataFrame(np.vstack([lorenz[:120], later]), columns=[*"xyz"]))
    rho = tracker.coefficients["y", "x"]
    assert rho.index[1] >= 150 and rho.iloc[[0, -1]].tolist() == pytest.approx([28, 35], rel=1e-4)
    assert tracker.model.tendency.coefficients["y"]["x"] == rho.iloc[-1]


def test_a_model_runs_on_a_larger_domain(ks_model):
    wide = cc.KS(44, 128).simulate(101)
    assert abs(ks_model.forecast(wide[:1], 100).values - wide.values[1:]).max() < 1e-3
    assert ks_model.forecast(wide[:1], 3, members=2).shape == (2, 3, 128)
    adapted = ks_model.transfer(cc.KS(44, 128, dispersion=0.05).simulate(400))
    assert_terms(adapted, {"u": KS_TERMS | {"u_xxx": -0.05}}, 1e-3)


def test_a_rollout_continues_exactly_and_survives_saving(ks, ks_model, tmp_path):
    ks_model.save(tmp_path / "model.nc")
    loaded = cc.load(tmp_path / "model.nc")
    first, state = loaded.advance(ks[1, :1], 30)
    np.testing.assert_array_equal(
        np.vstack([first, loaded.forecast(state, 20)]), ks_model.forecast(ks[1, :1], 50)
    )
    assert loaded.tendency == ks_model.tendency


def test_the_chosen_settings_fit_the_same_model_again(ks, ks_model):
    assert ks_model.settings.fit(ks[0, :1000]).tendency == ks_model.tendency


def test_the_lyapunov_exponents_sum_to_the_divergence(lorenz, lorenz_model):
    exponents = cc.lyapunov_spectrum(lorenz_model, 3, 2000, start=lorenz).exponents
    assert exponents.sum() == pytest.approx(-41 / 3, abs=0.05)


def test_a_reservoir_corrects_what_the_library_cannot_express():
    rows = solve_ode(lambda u: np.sin(np.roll(u, -1)) - 0.18 * u, [1, 0, 0.3], 0.5, 1500)
    settings = cc.ESN(
        tendency=True,
        tiling="single",
        size=300,
        spectral_radius=0,
        leak=1,
        bias=0.7,
        input_scale=0.5,
        input_layout="dense",
        features="square-even",
        noise=0,
        ridge=1e-8,
    )
    both, alone = (
        esn.fit(rows[:1200]).evaluate(rows[1200:], 5).errors["model"].mean()
        for esn in (settings, settings.but(ridge=1e30))
    )
    assert both < 0.05 * alone


def test_the_ensemble_of_a_noisy_map_stays_finite():
    """Poisson counts of a Ricker map, whose best polynomial diverges under process noise."""
    series = np.load(Path(__file__).parents[1] / "cases" / "noisy_ricker_counts.npy").astype(float)
    model = cc.ESN(seed=2).fit(series)
    assert np.isfinite(model.forecast(series, 2000, members=10)).all()


def test_it_is_off_for_noise_on_request_and_for_a_full_specification(ks, lorenz):
    with pytest.warns(cc.ChaoscastWarning, match="no candidate beat"):
        assert cc.ESN(size=50).fit(np.random.default_rng(0).normal(size=(200, 2))).tendency is None
    assert cc.ESN(tendency=False, size=50).fit(lorenz[:200]).tendency is None
    model = GOOD_SHARED.but(size=100).fit(ks[0, :200])
    assert model.tendency is None and model.online().coefficients.empty


@pytest.mark.parametrize("conflict", ["linear", "reflection"])
def test_a_conflicting_setting_is_an_error(ks, conflict):
    with pytest.raises(cc.ChaoscastError, match=f"tendency cannot be combined with {conflict}"):
        cc.ESN(tendency=True, **{conflict: True}).fit(ks[0, :200])


@pytest.mark.parametrize(
    "changes",
    [
        {"terms": [[[["variable", 1, [0], False]], -1, 0]], "coefficients": [1]},
        {"terms": [[[["field", 0, [0], False]], -1, 0]], "coefficients": [1]},
        {"terms": [[[], 0, 0]], "coefficients": [1]},
        {"terms": [[[], -1, 1]], "coefficients": [1]},
        {"scheme": [5, 1, False]},
        {"fixed_points": [64]},
        {"is_periodic": []},
    ],
    ids=str,
)
def test_a_file_whose_tendency_exceeds_its_grid_is_refused(ks_model, tmp_path, changes):
    ks_model.save(path := tmp_path / "model.nc")
    with netCDF4.Dataset(path, "a") as file:
        entries = json.loads(file.description)
        file.description = json.dumps(entries | {"tendency": entries["tendency"] | changes})
        file.checksum = compute_checksum(
            file.description, {name: x[...] for name, x in file.variables.items()}
        )
    with pytest.raises(cc.ChaoscastError, match=r"cannot read .*(must be|does not fit)"):
        cc.load(path)
