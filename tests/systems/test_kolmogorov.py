import numpy as np
import pytest
import xarray as xr
from scipy.integrate import solve_ivp
from typer.testing import CliRunner

import chaoscast as cc
from chaoscast.cli.commands import app


def solve_velocity_form(system, u, v, duration):
    """The final vorticity from the momentum equations, with dense differentiation matrices."""
    side, y = system.side, system.coordinates()["y"]
    offsets = np.subtract.outer(range(side), range(side))
    derivative = (offsets != 0) * (-1.0) ** offsets / 2
    derivative /= np.sin(np.pi * offsets / side) + (offsets == 0)  # exact for an odd side
    eigenvalues, basis = np.linalg.eigh(derivative @ derivative)
    laplacian = np.minimum(np.add.outer(eigenvalues, eigenvalues), -1)

    def compute_tendency(_, state):
        velocity = state.reshape(2, side, side)
        along_x, along_y = velocity @ derivative.T, derivative @ velocity
        force = (along_x @ derivative.T + derivative @ along_y) / system.reynolds
        force -= velocity[0] * along_x + velocity[1] * along_y + system.drag * velocity
        force[0] += np.sin(system.forcing_wavenumber * y)[:, None]
        divergence = force[0] @ derivative.T + derivative @ force[1]
        pressure = basis @ (basis.T @ divergence @ basis / laplacian) @ basis.T
        return np.ravel(force - [pressure @ derivative.T, derivative @ pressure])

    solution = solve_ivp(compute_tendency, (0, duration), np.ravel([u, v]), rtol=1e-9, atol=1e-9)
    u, v = solution.y[:, -1].reshape(2, side, side)
    return v @ derivative.T - derivative @ u


@pytest.mark.parametrize("system", [cc.Kolmogorov(63), cc.Kolmogorov(63, 25.0, 0.3, 2)])
def test_vorticity_matches_an_independent_solver(system):
    x, y = np.meshgrid(*system.coordinates().values())
    u, v = np.cos(x + 2 * y) + 0.3 * np.sin(y), -np.cos(x + 2 * y) / 2 + np.sin(x + 1)
    initial = 2.5 * np.sin(x + 2 * y) + np.cos(x + 1) - 0.3 * np.cos(y)
    expected = solve_velocity_form(system, u, v, 0.5)
    assert np.abs(expected - initial).max() > 2
    np.testing.assert_allclose(system.simulate(3, initial=initial)[-1], expected, atol=1e-4)


def test_low_reynolds_number_converges_to_the_laminar_flow():
    vorticity = cc.Kolmogorov(16, reynolds=2, drag=0.5, forcing_wavenumber=3).simulate(1)[0]
    expected = -3 * np.cos(3 * vorticity.y) / (9 / 2 + 0.5)
    xr.testing.assert_allclose(vorticity, expected + 0 * vorticity, atol=1e-6)


def test_simulate_command_passes_every_parameter(tmp_path):
    options = "--side 16 --reynolds 20 --drag 0.1 --forcing-wavenumber 2 --steps 3 -o"
    arguments = f"simulate --system kolmogorov {options}".split()
    assert CliRunner().invoke(app, [*arguments, str(tmp_path / "a.nc")]).exit_code == 0
    expected = cc.Kolmogorov(16, 20, 0.1, 2).simulate(3)
    xr.testing.assert_equal(cc.open_data(tmp_path / "a.nc"), expected)


@pytest.mark.parametrize(
    "parameters",
    [{"side": 12}, {"side": 10**7}, {"reynolds": 0}, {"drag": -1}, {"forcing_wavenumber": 1.5}],
)
def test_invalid_parameter_is_named(parameters):
    with pytest.raises(cc.ChaoscastError, match=next(iter(parameters))):
        cc.Kolmogorov(**parameters)
