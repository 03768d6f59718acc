import os

import pytest
from hypothesis import settings

os.environ["MPLBACKEND"] = "agg"
if "PYTEST_XDIST_WORKER" in os.environ:  # one core each; tests of threads call use_threads
    os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def ks():
    """Four trajectories at L = 22 on 64 points."""
    import chaoscast as cc

    return cc.KS().simulate(6000, trajectories=4, seed=0)


@pytest.fixture(scope="session")
def trajectories(ks):
    """Short arrays of unequal lengths. One is shorter than the washout."""
    return [ks.values[0, :150], ks.values[1, :61], ks.values[2, :5], ks.values[3, :200]]


@pytest.fixture(scope="session")
def shared_model(ks):
    from designs import GOOD_SHARED

    return GOOD_SHARED.fit(ks[:2])


@pytest.fixture(scope="session")
def default_model(ks):
    import chaoscast as cc

    return cc.ESN(size=600).fit(ks[0])
