"""Missing-value codes become NaN, and valid values never do."""

import numpy as np
import pytest

import chaoscast as cc
from chaoscast.data.missing_codes import replace_missing_codes

NOISE = np.random.default_rng(0).uniform(-1, 1, size=(50, 3, 2))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("code", [-99, -9.99, 99.99, -999, -9999, -32768, 1e20, 9.96921e36])
def test_codes_are_replaced_and_counted(code, dtype):
    values = NOISE.astype(dtype, order="F")
    values[3, 0, 0] = values[:, 2, 1] = code
    values[4, 0, 0] = np.nan
    with pytest.warns(cc.ChaoscastWarning, match="history has 51 values") as records:
        result = replace_missing_codes(values, "history")
    assert (len(records), result.dtype, values[3, 0, 0]) == (1, dtype, dtype(code))
    np.testing.assert_array_equal(result, np.where(values == dtype(code), np.nan, values))


def test_several_codes_in_a_non_negative_integer_column():
    values = np.array([*range(0, 300, 10), -99, -9999])
    with pytest.warns(cc.ChaoscastWarning, match=r"2 values .*\(-9999, -99\)"):
        result = replace_missing_codes(values)
    np.testing.assert_array_equal(result, np.where(values < 0, np.nan, values))


@pytest.mark.parametrize(
    "values",
    [
        NOISE,
        np.arange(-120, 120),
        np.arange(-99.0, 0),
        np.arange(-120.0, 120)[None],
        np.array([1005, 1006, 1007, 1008, 1009, 999.9]),
        np.array([-32768, -20000, 0, 15000, 30000, 32767], np.int16),
        np.full((9, 2), -999.0),
        np.full(9, np.nan),
        np.empty((0, 2)),
    ],
)
def test_valid_values_are_returned_without_a_copy(values):
    assert replace_missing_codes(values) is values


def test_a_fractional_neighbor_of_a_large_code_is_kept():
    values = np.append(NOISE[:, 0, 0], 9_999_999.2)
    assert replace_missing_codes(values) is values
