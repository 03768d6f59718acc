"""The streamed rows of the regression, against the oracle."""

import numpy as np
import pytest
from designs import GOOD_SINGLE, SMALL, TILINGS, get_parameters
from oracle import Oracle

import chaoscast as cc
from chaoscast.backends.cpu.features import FeatureStream
from chaoscast.data.reading import read_dataset
from chaoscast.runtime.progress import ignore_progress


def argsort_rows(targets):
    return np.lexsort(targets[:, -2:].T)


def collect_rows(model, trajectories, group=0, part_count=1, batch_size=64):
    """The features and the targets, sorted by target."""
    stream = FeatureStream(get_parameters(model), read_dataset(trajectories)).select_group(group)
    rows = np.concatenate(
        [
            np.hstack(batch)
            for part in stream.split_rows(part_count)
            for batch in stream.iterate_batches(part, batch_size, np.float64)
        ]
    )
    assert len(rows) == stream.row_count
    return np.hsplit(rows[argsort_rows(rows)], [stream.feature_count])


@pytest.mark.parametrize("tiling", TILINGS.values(), ids=TILINGS)
@pytest.mark.parametrize(("precision", "tolerance"), [("double", 1e-13), ("single", 1e-6)])
def test_features_and_targets_match_the_oracle(trajectories, tiling, precision, tolerance):
    model = SMALL.but(tiling=tiling, precision=precision, passthrough=True).fit(trajectories)
    group = len(get_parameters(model).readout) - 1
    features, targets = Oracle(model, trajectories).build_regression(trajectories, group)
    order = argsort_rows(targets)
    for part_count in (1, 3):
        actual_features, actual_targets = collect_rows(model, trajectories, group, part_count)
        np.testing.assert_allclose(actual_features, features[order], atol=tolerance, rtol=0)
        np.testing.assert_array_equal(actual_targets, targets[order])


def test_noise_affects_only_the_inputs_and_is_independent_of_batching(ks):
    trajectories = [ks.values[0, :2000], ks.values[0, :2000] + 100]
    model = SMALL.but(noise=0.01, passthrough=True, washout=0).fit(trajectories)
    features, targets = collect_rows(model, trajectories)
    rebatched = collect_rows(model, trajectories, part_count=5, batch_size=17)[0]
    np.testing.assert_allclose(rebatched, features, atol=1e-13)

    noiseless, expected_targets = Oracle(model, trajectories).build_regression(trajectories, 0)
    order = argsort_rows(expected_targets)
    np.testing.assert_array_equal(targets, expected_targets[order])
    noise = ((features - noiseless[order])[:, SMALL.size : -1] / 0.01)[np.argsort(order)]
    assert abs(noise.mean()) < 0.01
    assert noise.std() == pytest.approx(1, abs=0.01)
    assert (noise**4).mean() == pytest.approx(3, abs=0.1)
    # The noise is uncorrelated between times, points and trajectories.
    for shifted in (np.roll(noise, 1, 0), np.roll(noise, 1, 1), np.roll(noise, 1999, 0)):
        assert abs((noise * shifted).mean()) < 0.01


def test_a_residual_pass_returns_the_rows_with_the_largest_errors(ks):
    parameters = get_parameters(GOOD_SINGLE.but(size=100).fit(ks[0, :500]))
    stream = FeatureStream(parameters, read_dataset(ks))
    batches = stream.iterate_batches(stream.split_rows(1)[0], stream.row_count, stream.dtype)
    features, targets = next(batches)
    errors = ((features @ parameters.readout[0].T - targets) ** 2).sum(axis=1)
    with cc.use_threads(3):
        sums = stream.accumulate_residuals(parameters.readout, True, ignore_progress, 7)
    np.testing.assert_allclose(sums.squares, errors.sum(), rtol=1e-3)
    expected = np.sort(features[np.argsort(errors)[-7:]], axis=0)
    np.testing.assert_allclose(np.sort(sums.worst_rows, axis=0), expected, atol=1e-5)
