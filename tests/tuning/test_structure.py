"""A fit assumes a symmetry or a conservation law only if the data has it."""

import numpy as np
import pytest
from designs import SMALL

import chaoscast as cc

# No search runs, but the data decides on shared tiles, reflection and conserve_mean.
UNCONSTRAINED = SMALL.but(
    size=20, ridge=1.0, tiling=cc.Tiling(1, 1), stride=50, reflection=None, conserve_mean=None
)


def apply_varying_gain(data):
    return data * (1 + 0.3 * np.cos(2 * np.pi * data.x / 44))


# The system, a transformation of its data, and (shared, reflection, conserve_mean).
# None stands for a result that is not checked: the data has that symmetry only approximately.
CASES = {
    "periodic": (cc.KS(44, 128), None, (True, True, True)),
    "dispersive": (cc.KS(100, 256, dispersion=0.02), None, (True, False, True)),
    "forced": (cc.KS(100, 256, forcing=0.01), None, (False, False, True)),
    "cropped": (cc.KS(66, 160), lambda data: data[:, :100], (False, None, False)),
    "varying-gain": (cc.KS(44, 128), apply_varying_gain, (False, None, False)),
    "lorenz96": (cc.Lorenz96(), None, (True, False, False)),
    "lorenz63": (cc.Lorenz63(), None, (False, False, False)),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    system, transform, expected = CASES[request.param]
    data = system.simulate(8000, 0.25 if isinstance(system, cc.KS) else 0.02, seed=1)
    return transform(data) if transform else data, expected


@pytest.mark.parametrize("noise", [0, 0.01])
def test_only_true_assumptions_are_made(case, noise):
    data, (shared, reflection, conserve_mean) = case
    draws = np.random.default_rng(0).normal(size=data.shape)
    settings = UNCONSTRAINED.fit(data + noise * float(data.std()) * draws).settings
    assert (settings.tiling.shared, settings.conserve_mean) == (shared, conserve_mean)
    if reflection is not None:
        assert settings.reflection == reflection
