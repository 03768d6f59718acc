from pathlib import Path

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.io import loadmat

import chaoscast as cc

REFERENCE_FILE = Path(__file__).parents[3] / "shared/data/kuramoto_sivishinky.mat"
parametrize_dispersion = pytest.mark.parametrize("dispersion", [0.0, 0.3])


def create_smooth_state(system):
    angle = 2 * np.pi * system.x / system.length
    return np.cos(2 * angle) * (1 + np.sin(angle)) + 0.1


def compute_final_state(system, time, substeps=None):
    return system.simulate(2, time, initial=create_smooth_state(system), substeps=substeps).values[
        -1
    ]


def compute_orders(errors):
    return np.log2(np.array(errors[:-1]) / errors[1:])


@parametrize_dispersion
@pytest.mark.parametrize(("scheme", "order"), [("etdrk4", 4), ("finite-difference", 1)])
def test_scheme_has_its_temporal_order(scheme, order, dispersion):
    system = cc.KS(22, 24, dispersion, scheme)  # coarse, so that no mode is stiff at these steps
    final_states = [
        compute_final_state(system, 2.0, substeps) for substeps in (128, 256, 512, 1024)
    ]
    np.testing.assert_allclose(
        compute_orders(np.abs(np.diff(final_states, axis=0)).max(axis=1)), order, atol=0.25
    )


@parametrize_dispersion
def test_finite_differences_converge_to_the_spectral_solution_at_second_order(dispersion):
    exact = compute_final_state(cc.KS(22, 64, dispersion), 1.0)
    errors = [
        np.abs(
            compute_final_state(cc.KS(22, 64 * n, dispersion, "finite-difference"), 1.0, 100_000)[
                ::n
            ]
            - exact
        ).max()
        for n in (1, 2, 4)
    ]
    np.testing.assert_allclose(compute_orders(errors), 2, atol=0.1)


@pytest.mark.parametrize("points", [64, 70, 75, 106, 128, 132])
def test_ks_schemes_match_numpy(points):
    """Both schemes, with dispersion and forcing, on even and odd grids and large prime factors."""
    settings = {"dispersion": 0.2, "forcing": 0.3, "forcing_wavelength": 11}
    system = cc.KS(22, points, **settings)
    forcing, dx = 0.3 * np.cos(2 * np.pi * system.x / 11), 22 / points
    ik = 2j * np.pi * np.fft.rfftfreq(points, dx)

    def compute_tendency(_, u):
        linear = -(ik**2 + 0.2 * ik**3 + ik**4) * np.fft.rfft(u)
        return np.fft.irfft(linear - ik * np.fft.rfft(u**2) / 2, points) + forcing

    exact = solve_ivp(
        compute_tendency, (0, 1), create_smooth_state(system), "LSODA", rtol=1e-10, atol=1e-11
    ).y[:, -1]
    np.testing.assert_allclose(compute_final_state(system, 1.0), exact, atol=1e-6)

    shifts = [np.roll(np.eye(points), n, axis=1) for n in range(-2, 3)]
    second = (shifts[1] - 2 * shifts[2] + shifts[3]) / dx**2
    third = (shifts[4] - 2 * shifts[3] + 2 * shifts[1] - shifts[0]) / (2 * dx**3)
    matrix, u = (
        shifts[2] + 0.001 * (second + 0.2 * third + second @ second),
        create_smooth_state(system),
    )
    for _ in range(100):
        flux = (u**2 + u * np.roll(u, -1) + np.roll(u, -1) ** 2) / 6
        u = np.linalg.solve(matrix, u - 0.001 * ((flux - np.roll(flux, 1)) / dx - forcing))
    finite_difference = cc.KS(22, points, scheme="finite-difference", **settings)
    np.testing.assert_allclose(compute_final_state(finite_difference, 0.1), u, atol=1e-11)


@pytest.mark.skipif(not REFERENCE_FILE.exists(), reason="the reference data is not available")
def test_reproduces_a_published_simulation():
    reference = loadmat(REFERENCE_FILE)["uu"].T
    trajectory = cc.KS(32 * np.pi, 1024).simulate(251, 0.4, initial=reference[0])
    assert float(trajectory.time[-1]) == pytest.approx(100)
    np.testing.assert_allclose(trajectory, reference, atol=1e-6, rtol=0)


def test_finite_differences_give_the_reference_spectrum():
    data = cc.KS(22, 256, scheme="finite-difference").simulate(
        8000, trajectories=32, initial="two-cosines"
    )
    reference = [0.0401, 0.308, 0.227, 0.106, 0.0158, 0.00477, 0.00073, 0.000135]
    np.testing.assert_allclose(cc.power_spectrum(data[:, 400:]).energy[1:9], reference, rtol=0.05)


@pytest.mark.parametrize("dt", [0.01, 0.25, 3.0])
def test_the_default_step_is_accurate_for_any_dt(dt):
    np.testing.assert_allclose(
        compute_final_state(cc.KS(), dt), compute_final_state(cc.KS(), dt, 3000), atol=1e-6
    )


def test_unstable_mode_stays_conjugate_symmetric():
    """Mode 16 grows here, and the polyphase layout stores it in an edge entry."""
    system = cc.KS(110, 128, 0.05)
    trajectory = system.simulate(4000, 0.25, substeps=2).values
    restarted = system.simulate(5, 0.25, initial=trajectory[-5], substeps=2)
    np.testing.assert_allclose(restarted, trajectory[-5:], atol=1e-10)


def test_unstable_modes_match_the_published_table():
    systems = [cc.KS(length) for length in (22, 29, 35, 43)]
    assert [system.unstable_modes for system in systems] == [3, 4, 5, 6]
    assert [round(s.most_unstable_mode, 2) for s in systems] == [2.48, 3.26, 3.94, 4.84]


def test_two_cosines_match_the_published_family():
    system = cc.KS(22, 64)
    basis = np.cos(np.outer(np.arange(1, 7), system.x) * np.pi / 22)
    states = system.simulate(1, trajectories=40, initial="two-cosines").values[:, 0]
    weights = np.linalg.lstsq(basis.T, states.T, rcond=None)[0]
    np.testing.assert_allclose(basis.T @ weights, states.T, atol=1e-12)
    assert set((weights > 1e-9).sum(axis=0)) == {1, 2}
    assert (weights > 1e-9).any(axis=1).all()


@pytest.mark.parametrize(
    "system", [cc.KS(), cc.KS(44, 128), cc.KS(scheme="finite-difference"), cc.Lorenz96()]
)
def test_a_trajectory_does_not_depend_on_its_batch(system):
    batch = system.simulate(20, 0.05, trajectories=19, seed=3)
    np.testing.assert_array_equal(batch[0], system.simulate(20, 0.05, seed=3))
    np.testing.assert_array_equal(batch[18], system.simulate(20, 0.05, initial=batch[18, 0]))
    assert len(np.unique(batch[:, 0, 0])) == 19
    assert float(batch[:, 0].std()) > 0.9  # already on the attractor


def test_snapshot_continues_its_time_coordinate(ks):
    trajectory = cc.KS().simulate(10, initial=ks[1, 100])
    np.testing.assert_array_equal(trajectory.time, ks.time[100:110])
    np.testing.assert_allclose(trajectory, ks[1, 100:110], atol=1e-11)


def test_cluster_simulation_equals_local_simulation():
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": None}
    with distributed.Client(processes=False, **options) as client:
        actual = cc.KS().simulate(20, trajectories=19, client=client)
    np.testing.assert_array_equal(actual, cc.KS().simulate(20, trajectories=19))


@pytest.mark.parametrize("system", [cc.KS(), cc.Lorenz63(), cc.GinzburgLandau(8, 8)])
def test_stepper_matches_simulate_and_preserves_its_input(system):
    expected = system.simulate(2, 0.05, trajectories=19).values
    states = expected[:, 0].copy(order="F")
    np.testing.assert_array_equal(system.stepper(0.05)(states), expected[:, 1])
    np.testing.assert_array_equal(states, expected[:, 0])


def test_ginzburg_landau_plane_wave_rotates_at_its_exact_frequency():
    system = cc.GinzburgLandau(16, 16)
    x, k = system.coordinates()["x"], 2 * np.pi / 16
    frequency = system.b * k**2 + system.c * (1 - k**2)
    wave = np.sqrt(1 - k**2) * np.exp(1j * (k * x - frequency * np.arange(2)[:, None]))
    expected = np.repeat(np.stack([wave.real, wave.imag], axis=1)[:, :, None], 16, axis=2)
    np.testing.assert_allclose(system.simulate(2, 1.0, initial=expected[0]), expected, atol=1e-5)


class Pendulum(cc.System):
    points, max_step, transient = 2, 0.01, 0.0

    def random_state(self, rng):
        return rng.uniform(size=2)

    def tendency(self, states):
        return np.column_stack([states[:, 1], -np.sin(states[:, 0])])


@pytest.mark.parametrize(
    ("system", "tendency"),
    [
        (
            cc.Lorenz63(),
            lambda u: [10 * (u[1] - u[0]), u[0] * (28 - u[2]) - u[1], u[0] * u[1] - 8 / 3 * u[2]],
        ),
        (cc.Lorenz96(7, 10), lambda u: (np.roll(u, -1) - np.roll(u, 2)) * np.roll(u, 1) - u + 10),
        (Pendulum(), lambda u: [u[1], -np.sin(u[0])]),
    ],
)
def test_ode_systems_match_scipy(system, tendency):
    trajectory = system.simulate(6, 0.1).values
    exact = solve_ivp(lambda _, u: tendency(u), (0, 0.5), trajectory[0], rtol=1e-11, atol=1e-11).y[
        :, -1
    ]
    np.testing.assert_allclose(trajectory[-1], exact, atol=2e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cc.KS(100, 256).simulate(200, 20.0, substeps=1), "diverged.*increase substeps"),
        (lambda: cc.KS(200, 32).simulate(2000), "diverged.*increase points"),
        (lambda: cc.KS().simulate(10**12), "GB of memory"),
        (lambda: cc.KS().simulate(1, trajectories=10**12), "GB of memory"),
        (lambda: cc.Lorenz63().simulate(1, trajectories=10**9), "GB of memory"),
        (lambda: cc.Lorenz96(10**13).simulate(1), "GB of memory"),
        (lambda: cc.KS(points=10**12), "GB of memory"),
        (lambda: cc.GinzburgLandau(side=10**7), "GB of memory"),
        (lambda: cc.KS().simulate(2, substeps=10**12), "substeps.*100000000"),
        (lambda: cc.KS().simulate(2, dt=1e308), r"dt=1e\+308; expected at most 2.5e\+06"),
        (lambda: cc.KS().stepper(dt=1e12), r"dt=1e\+12; expected at most"),
        (lambda: cc.KS().simulate(10**6, dt=1e6), "point updates"),
        (lambda: cc.KS().stepper()(np.zeros((2, 63))), "states have 63 points"),
        (lambda: cc.KS().simulate(5, initial=np.ma.masked_equal(np.arange(64), 3)), "finite"),
        (lambda: cc.KS().simulate(5, initial=np.zeros(63)), r"shape \(63,\)"),
        (lambda: cc.KS().simulate(5, initial=np.full(64, np.nan)), "finite"),
        (lambda: cc.KS().simulate(5, initial="random"), "two-cosines"),
        (lambda: cc.KS().simulate(5, dt=0), "dt.*greater than 0"),
        (lambda: cc.KS(scheme="euler"), "etdrk4.*finite-difference"),
        (lambda: cc.KS(forcing=0.01, forcing_wavelength=100), "must divide"),
    ],
)
@pytest.mark.timeout(120)
def test_errors_name_their_cause(call, message):
    with pytest.raises(cc.ChaoscastError, match=message):
        call()
