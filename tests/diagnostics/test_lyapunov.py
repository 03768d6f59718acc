"""Lyapunov exponents against published values."""

import numpy as np
import pytest

import chaoscast as cc

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Henon(cc.System):
    points, max_step = 2, 1.0

    def random_state(self, rng):
        return rng.uniform(0, 0.1, 2)

    def step(self, states, h):
        x, y = states.T
        return np.column_stack([1 - 1.4 * x**2 + y, 0.3 * x])


def test_exponents_of_low_dimensional_systems():
    lorenz = cc.lyapunov_spectrum(cc.Lorenz63(), 3, 200_000, 0.02)
    np.testing.assert_allclose(lorenz.exponents, [0.9056, 0, -14.572], atol=0.01)
    assert lorenz.exponents.sum() == pytest.approx(-41 / 3, abs=1e-3)
    assert lorenz.kaplan_yorke == pytest.approx(2.062, abs=0.002)
    np.testing.assert_allclose(lorenz.history[-1], lorenz.exponents)
    assert lorenz.times[-1] == pytest.approx(4000)
    henon = cc.lyapunov_spectrum(Henon(), 2, 30_000, 1)
    np.testing.assert_allclose(henon.exponents, [0.419, -1.623], atol=0.006)
    lorenz96 = cc.lyapunov_spectrum(cc.Lorenz96(), 40, 100_000, 0.05)
    print(lorenz, henon, lorenz96)
    assert (lorenz96.exponents > 0.01).sum() == 13
    assert lorenz96.exponents.sum() == pytest.approx(-40, abs=0.01)
    assert lorenz96.kaplan_yorke == pytest.approx(27.1, abs=0.2)


class Rossler(cc.System):
    points, max_step = 3, 0.05

    def random_state(self, rng):
        return rng.normal(size=3)

    def tendency(self, states):
        x, y, z = states.T
        return np.column_stack([-y - z, x + 0.2 * y, 0.2 + z * (x - 5.7)])


def test_exponent_sum_equals_divergence_under_intermittent_contraction():
    result = cc.lyapunov_spectrum(Rossler(), 3, 10_000, 0.2)
    divergence = 0.2 - 5.7 + Rossler().simulate(10_000, 0.2).values[:, 0].mean()
    assert result.exponents.sum() == pytest.approx(divergence, abs=0.04)


KS_22 = [0.048, 0, 0, -0.003, -0.189, -0.256, -0.290, -0.310, -1.963, -1.967]


@pytest.mark.parametrize(
    ("mean", "expected", "dimension"),
    [("fixed", KS_22, 4.2), ("free", [0.048, 0, *KS_22[1:7]], 5.2)],
)
def test_ks_exponents_under_both_conventions(mean, expected, dimension):
    result = cc.lyapunov_spectrum(cc.KS(), len(expected), 30_000, 0.25, mean=mean)
    np.testing.assert_allclose(result.exponents, expected, atol=0.01)
    assert result.kaplan_yorke == pytest.approx(dimension, abs=0.1)
    assert f"mean {mean}" in repr(result)


@pytest.mark.parametrize(("mean", "dimension"), [(None, 4.2), ("free", 5.2)])
def test_model_reproduces_ks_exponents(ks, default_model, mean, dimension):
    result = cc.lyapunov_spectrum(default_model, 7, 20_000, start=ks[1], mean=mean)
    assert result.exponents[0] == pytest.approx(0.048, abs=0.01)
    assert result.kaplan_yorke == pytest.approx(dimension, abs=0.3)


def test_single_reservoir_reproduces_lorenz_exponents():
    data = cc.Lorenz63().simulate(8000, 0.02).values
    model = cc.ESN(size=300).fit(data)
    result = cc.lyapunov_spectrum(model, 2, 50_000, 0.02, start=data)
    np.testing.assert_allclose(result.exponents, [0.9056, 0], atol=0.03)
    assert np.isnan(result.kaplan_yorke)
    with pytest.raises(cc.ChaoscastError, match="pass dt"):
        cc.lyapunov_spectrum(model, start=data)
    with pytest.raises(cc.ChaoscastError, match="only 3 exponents"):
        cc.lyapunov_spectrum(cc.Lorenz63(), 4)


def test_excessive_step_count_is_rejected():
    with pytest.raises(cc.ChaoscastError, match=r"steps.*at most"):
        cc.lyapunov_spectrum(cc.Lorenz63(), steps=10**12)
