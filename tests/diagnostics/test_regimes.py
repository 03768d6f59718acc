"""Regime detection on Kuramoto-Sivashinsky trajectories."""

import numpy as np
import pytest

import chaoscast as cc

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize("seed", [0, 1])
def test_transition_from_chaos_to_regular_state_is_detected(seed):
    data = cc.KS(43, 96, 0.1).simulate(40_000, trajectories=8, seed=seed, substeps=2)
    regimes = cc.find_regimes(data)
    # Mode 5 averages 0.10 over any thousand rows of the final state, and fluctuates in chaos.
    energy = np.abs(np.fft.rfft(data.values, norm="forward")[..., 5]) ** 2
    is_chaotic = np.abs(energy.reshape(8, 40, 1000).mean(axis=2) - 0.103) > 0.03
    final_starts = {s.trajectory: s.start for s in regimes.segments if s.stop == 40_000}
    assert is_chaotic.sum() > 20
    for index in np.flatnonzero(~is_chaotic[:, -10:].any(axis=1)):
        assert (
            abs(final_starts[index] - 1000 * np.flatnonzero(is_chaotic[index]).max(initial=0))
            < 3500
        )


def test_transition_to_traveling_wave_is_detected():
    data = cc.KS(43, 96).simulate(40_000, trajectories=24, seed=11, substeps=2)
    regimes = cc.find_regimes(data)
    # The Fourier amplitudes are constant in a traveling wave, and vary in chaos.
    amplitudes = np.abs(np.fft.rfft(data.values[:, ::10], norm="forward"))
    variability = amplitudes.reshape(24, 20, 200, -1).std(axis=2).sum(axis=2)
    collapsed = {
        i: 2000 * np.flatnonzero(u > 0.3).max(initial=-1)
        for i, u in enumerate(variability)
        if u[-2:].max() < 0.3
    }
    result = {s.trajectory: s.start for s in regimes.segments if s.regime == 1}
    print(collapsed, result)
    assert regimes.kinds == ["varying", "travelling wave"]
    assert len(collapsed) >= 2
    assert all(abs(result[i] - 1000 - row) < 2500 for i, row in collapsed.items())
    assert all(variability[i, -1] < 0.5 for i in result)
    reference = [0.0258, 0.0262, 0.0395, 0.195, 0.295, 0.138, 0.0678, 0.0434]
    np.testing.assert_allclose(regimes.spectrum(0).energy[1:9], reference, rtol=0.06)


@pytest.mark.parametrize(
    ("system", "dt", "substeps"),
    [(cc.KS(100, 256), 0.25, 1), (cc.KS(), 0.25, 2), (cc.Lorenz63(), 0.02, None)],
)
def test_stationary_chaos_has_one_regime(system, dt, substeps):
    data = system.simulate(30_000, dt, trajectories=8, seed=12, substeps=substeps)
    assert cc.find_regimes(data).kinds == ["varying"]


def test_steady_state_and_amplitude_change_are_located(ks):
    trajectories = list(ks.values.copy())
    trajectories[1][3000:] = trajectories[1][3000]
    trajectories[3] *= 2
    regimes = cc.find_regimes(trajectories)
    assert regimes.kinds == ["varying", "varying", "steady"]
    assert [(s.trajectory, s.regime) for s in regimes.segments] == [
        (0, 0),
        (1, 0),
        (1, 2),
        (2, 0),
        (3, 1),
    ]
    assert regimes.changes[0].start == pytest.approx(3000, abs=regimes.window)
