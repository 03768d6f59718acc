import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chaoscast.training.snapshot_pairs import estimate_bandwidth
from chaoscast.training.sparse_regression import SparseRegression


@given(st.integers(0, 10**6), st.sampled_from([20, 150]), st.integers(0, 6))
def test_the_true_columns_are_recovered_at_any_scale(seed, column_count, true_count):
    rng = np.random.default_rng(seed)
    scales = 10 ** rng.uniform(-5, 5, column_count)
    design = (rng.normal(size=(400, column_count)) + 3 * rng.normal(size=(400, 1))) * scales
    expected = np.sort(rng.permutation(column_count)[:true_count])
    target = design[:, expected] @ (1 / scales[expected])
    columns, values = SparseRegression(design).select_columns(target, 0.1, 20, 1e-6)
    np.testing.assert_array_equal(columns, expected)
    np.testing.assert_allclose(values * scales[expected], 1)


def test_of_identical_columns_the_first_is_selected():
    column = np.random.default_rng(0).normal(size=(50, 1))
    columns, values = SparseRegression(column * [0, 1, 1]).select_columns(
        2 * column[:, 0], 0.1, 3, 1e-6
    )
    assert (columns.tolist(), values.tolist()) == ([1], [pytest.approx(2)])


@pytest.mark.parametrize(("noise", "expected"), [(0, 10 / 128), (1e-3, 10 / 128), (100, 63 / 128)])
def test_the_bandwidth_ends_at_the_noise_floor(noise, expected):
    rng = np.random.default_rng(0)
    snapshots = np.fft.irfft(rng.normal(size=(200, 1, 11)), 128) + noise * rng.normal(
        size=(200, 1, 128)
    )
    assert estimate_bandwidth(snapshots, 0) == expected
