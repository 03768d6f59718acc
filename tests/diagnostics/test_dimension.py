"""Correlation dimensions against analytic and published values."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist

import chaoscast as cc

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Henon(cc.System):
    points, max_step = 2, 1.0

    def random_state(self, rng):
        return rng.uniform(0, 0.1, 2)

    def step(self, states, h):
        x, y = states.T
        return np.column_stack([1 - 1.4 * x**2 + y, 0.3 * x])


def sample_torus(rng, count):
    a, b = rng.uniform(0, 2 * np.pi, (2, count))
    return np.column_stack([(2 + np.cos(b)) * np.cos(a), (2 + np.cos(b)) * np.sin(a), np.sin(b)])


def sample_circle(angles):
    return np.column_stack([np.cos(angles), np.sin(angles)])


@pytest.mark.parametrize("count", [10_000, 30_000])
@pytest.mark.parametrize(
    ("generate_points", "expected", "tolerance"),
    [
        (lambda rng, n: cc.Lorenz63().simulate(n, 0.02, seed=n), 2.05, 0.07),
        (lambda rng, n: Henon().simulate(n, 1, seed=n), 1.21, 0.05),
        (lambda rng, n: sample_circle(rng.uniform(0, 2 * np.pi, n)), 1, 0.02),
        (sample_torus, 2, 0.05),
        (lambda rng, n: 1000 * rng.normal(size=(n, 5)) + 1e6, 5, 0.4),
    ],
    ids=["lorenz", "henon", "circle", "torus", "gaussian"],
)
def test_dimension_matches_reference_value(generate_points, expected, tolerance, count):
    result = cc.correlation_dimension(generate_points(np.random.default_rng(count), count))
    print(result)
    assert result.value == pytest.approx(expected, abs=tolerance)


def test_confidence_interval_coverage():
    rng = np.random.default_rng(1)
    intervals = np.array(
        [cc.correlation_dimension(sample_torus(rng, 2000)).interval for _ in range(300)]
    )
    coverage = ((intervals[:, 0] <= 2) & (intervals[:, 1] >= 2)).mean()
    print(coverage)
    assert 0.9 <= coverage < 1
    assert np.median(np.diff(intervals)) < 0.3


def test_a_delay_embedding_recovers_the_dimension():
    series = cc.Lorenz63().simulate(20_000, 0.05).values[:, 0]
    assert cc.correlation_dimension(series, embedding=5).value == pytest.approx(2.05, abs=0.1)
    with pytest.warns(cc.ChaoscastWarning, match="unless an embedding is given"):
        cc.correlation_dimension(series)


@given(
    count=st.integers(2, 1300),
    width=st.sampled_from([1, 3, 70]),
    theiler=st.integers(0, 30),
    kind=st.sampled_from(["smooth", "integers", "outlier"]),
)
@pytest.mark.filterwarnings("ignore::chaoscast.errors.ChaoscastWarning")
def test_pair_counts_equal_brute_force(count, width, theiler, kind):
    points = 3 * np.random.default_rng(count).normal(size=(count, width))
    points = np.round(points) if kind == "integers" else points
    points[0] += 1e7 * (kind == "outlier")
    trajectories = [points[: count // 2], points[count // 2 :]]
    radii = np.arange(1.0, 41) if kind == "integers" else None  # distances that equal a radius
    result = cc.correlation_dimension(trajectories, theiler=theiler, radii=radii)
    i, j = np.triu_indices(count, 1)
    squares = pdist(points, "sqeuclidean")[
        (j - i > theiler) | ((i < count // 2) != (j < count // 2))
    ]
    expected = np.searchsorted(np.sort(squares), result.radii**2)
    np.testing.assert_array_equal(result.counts, expected)
    np.testing.assert_allclose(result.correlation_sum, expected / len(squares))


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (np.random.default_rng(0).normal(size=(50, 3)), "too few points"),
        (np.random.default_rng(0).normal(size=(6000, 30)) / np.arange(1, 31), "no scaling range"),
        (np.ones((5000, 2)), "coincide"),
    ],
)
def test_missing_scaling_range_gives_nan_and_warning(points, message):
    with pytest.warns(cc.ChaoscastWarning, match=message):
        result = cc.correlation_dimension(points)
    assert np.isnan(result.value)
    assert message in repr(result)


def test_explicit_fit_range_and_short_record_warning():
    rng = np.random.default_rng(0)
    band = sample_circle(rng.uniform(0, 2 * np.pi, 20_000)) * rng.uniform(0.995, 1.005, (20_000, 1))
    assert cc.correlation_dimension(band, fit_range=(1e-4, 1e-3)).value == pytest.approx(2, abs=0.1)
    assert cc.correlation_dimension(band, fit_range=(0.05, 0.5)).value == pytest.approx(1, abs=0.02)
    with pytest.warns(cc.ChaoscastWarning, match="dimension of its path"):
        single_orbit = cc.correlation_dimension(sample_circle(np.linspace(0, 2 * np.pi, 40_000)))
    assert single_orbit.value == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("embedding", [1, 2])
@pytest.mark.filterwarnings("ignore::chaoscast.errors.ChaoscastWarning")
def test_max_points_applies_across_short_trajectories(embedding):
    trajectories = list(np.random.default_rng(0).normal(size=(500, 4, 2)))
    result = cc.correlation_dimension(
        trajectories, embedding=embedding, delay=1, theiler=5, max_points=100
    )
    assert result.points == 100
