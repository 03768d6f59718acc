"""Every function of a truth and a forecast checks the two sides against each other."""

import numpy as np
import pytest
import xarray as xr

import chaoscast as cc

TRUTH = xr.DataArray(
    np.random.default_rng(0).normal(size=(100, 16)),
    {"x": np.arange(16.0)},
    ("time", "x"),
    attrs={"units": "K"},
)


@pytest.mark.parametrize("score", [cc.compare, cc.valid_time, cc.ensemble_scores])
@pytest.mark.parametrize(
    ("forecast", "message"),
    [
        (TRUTH.assign_coords(x=2 * TRUTH.x), "spacing|coordinate"),
        (TRUTH.assign_coords(x=TRUTH.x + 100), "coordinate"),
        (TRUTH.assign_attrs(units="degC"), "degC"),
        (TRUTH[:, :12], "grid|coordinate"),
    ],
    ids=["spacing", "offset", "units", "size"],
)
def test_mismatched_sides_are_rejected(score, forecast, message):
    with pytest.raises(cc.ChaoscastError, match=message):
        score(TRUTH, forecast.expand_dims(member=2))


@pytest.mark.parametrize("score", [lambda *pair: cc.compare(*pair).valid_times[0], cc.valid_time])
def test_columns_and_integer_index_are_aligned_by_label(score):
    truth = TRUTH[:, :3].to_pandas().set_axis(["a", "b", "c"], axis=1)
    assert score(truth, truth[60:90][["c", "a", "b"]]) == 30
