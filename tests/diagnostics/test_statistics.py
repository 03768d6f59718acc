"""Batch means, spectra, distributions and correlations."""

from unittest import mock

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter
from scipy.stats import kurtosis, skew

import chaoscast as cc
from chaoscast.data.reading import read_dataset
from chaoscast.data.resampling import resample_periodic
from chaoscast.diagnostics import batch_means
from chaoscast.diagnostics.batch_means import compute_batch_means, compute_streaming_means


def create_chebyshev_data(row_count=400):
    values = np.random.default_rng(0).normal(size=(row_count, 32))
    return xr.DataArray(values, {"x": -np.cos(np.linspace(0, np.pi, 32))}, ("time", "x"))


def generate_red_noise(rng, shape, coefficient=0.9):
    """Unit variance, and a correlation of coefficient ** lag along the first axis."""
    white = rng.normal(size=(shape[0] + 200, *shape[1:]))
    return lfilter([np.sqrt(1 - coefficient**2)], [1, -coefficient], white, axis=0)[200:]


@given(points=st.integers(2, 40), rows=st.integers(1, 900))
def test_spectrum_matches_direct_fft(points, rows):
    u = np.random.default_rng(rows).normal(1, 2, (rows, points))
    spectrum = cc.power_spectrum(u, spacing=0.5)
    np.testing.assert_allclose(spectrum.energy, (np.abs(np.fft.rfft(u) / points) ** 2).mean(axis=0))
    assert spectrum.total == pytest.approx((u**2).mean())
    assert spectrum.wavenumber[1] == pytest.approx(2 * np.pi / (0.5 * points))
    np.testing.assert_allclose(cc.power_spectrum(2 * u).relative_error(spectrum), 3)


@given(split_indices=st.lists(st.integers(0, 5000), max_size=6))
def test_streaming_means_are_independent_of_chunking(split_indices):
    rows = np.random.default_rng(0).normal(size=(5000, 2))
    expected, chunked = (
        compute_streaming_means([rows]).estimate_statistic(),
        compute_streaming_means(np.split(rows, sorted(split_indices))).estimate_statistic(),
    )
    np.testing.assert_allclose(chunked.interval, expected.interval, atol=1e-12)
    np.testing.assert_allclose(expected.value, rows.mean(axis=0))


def test_empty_stream_has_zero_count():
    assert compute_streaming_means([]).count == 0


@given(
    lengths=st.lists(st.integers(1, 60), min_size=1, max_size=5),
    overlap=st.integers(0, 9),
    threads=st.integers(1, 3),
)
def test_batches_partition_rows_in_order(lengths, overlap, threads):
    rng = np.random.default_rng(0)
    trajectories = [rng.normal(size=(length, 3)) for length in [*lengths, overlap + 1]]

    def compute_products(rows):
        return rows[: max(0, len(rows) - overlap)] * rows[overlap:]

    with (
        mock.patch.multiple(batch_means, _BLOCK_VALUES=6, _READ_VALUES=33),
        cc.use_threads(threads),
    ):
        means = compute_batch_means(
            read_dataset(trajectories), lambda block: compute_products(block).sum(axis=0), overlap
        )
    expected = np.concatenate([compute_products(rows) for rows in trajectories])
    assert means.count == len(expected) and len(means.sums) == min(10, len(expected))
    assert np.ptp(means.lengths) <= 1
    expected = np.add.reduceat(expected, np.cumsum(means.lengths) - means.lengths)
    np.testing.assert_allclose(means.sums, expected, atol=1e-12)


def test_statistics_are_the_same_on_any_number_of_threads():
    rng = np.random.default_rng(0)
    u = generate_red_noise(rng, (9000, 128))
    members = xr.DataArray(rng.normal(size=(20, 500, 128)), dims=("member", "time", "x"))

    def compute_statistics(threads):
        with cc.use_threads(threads):
            curves = [f(u) for f in (cc.power_spectrum, cc.time_correlation, cc.space_correlation)]
            curves.append(cc.value_distribution(u).density)
            return [*(x.interval for x in curves), cc.ensemble_scores(u[:500], members).crps]

    for single_threaded, multithreaded in zip(
        compute_statistics(1), compute_statistics(3), strict=True
    ):
        np.testing.assert_array_equal(single_threaded, multithreaded)


@pytest.mark.parametrize("value", [0.0, -3.0, 1e20])
def test_distribution_of_constant_data(value):
    values = cc.value_distribution(np.full((30, 4), value))
    assert (values.mean.value, values.std.value) == (pytest.approx(value), 0)
    assert values.density.value @ np.diff(values.edges) == pytest.approx(1)


def test_confidence_intervals_have_nominal_coverage():
    rng, is_covered = np.random.default_rng(0), {}
    for _ in range(400):
        u = generate_red_noise(rng, (2000, 8))
        spectrum, values = cc.power_spectrum(u), cc.value_distribution(u)
        correlation = cc.time_correlation(u, max_lag=5)
        checks = {
            "energy": (spectrum.interval[:, 2], 1 / 8),
            "total": (spectrum.total_interval, 1),
            "mean": (values.mean.interval, 0),
            "kurtosis": (values.kurtosis.interval, 3),
            "tail": (values.quantiles[0.99].interval, 2.3263),
            "space": (cc.space_correlation(u).interval[:, 1], 0),
            "time": (correlation.interval[:, 5], 0.9**5),
        }
        for name, ((low, high), expected) in checks.items():
            is_covered.setdefault(name, []).append(low <= expected <= high)
    coverage = {name: np.mean(result) for name, result in is_covered.items()}
    print(coverage)
    assert all(0.9 <= fraction <= 0.98 for fraction in coverage.values()), coverage


def test_the_distribution_agrees_with_scipy():
    values = 300 + 1000 * np.random.default_rng(0).gamma(3, size=(5000, 4))
    result = cc.value_distribution(values)
    moments = [
        estimate.value for estimate in (result.mean, result.std, result.skewness, result.kurtosis)
    ]
    np.testing.assert_allclose(
        moments, [values.mean(), values.std(), skew(values, None), 3 + kurtosis(values, None)]
    )
    np.testing.assert_allclose(
        result.density.value, np.histogram(values, result.edges, density=True)[0]
    )
    assert result.quantiles[0.99].value == pytest.approx(np.quantile(values, 0.99), rel=0.003)


def test_correlation_scales_are_in_the_datas_units():
    u = generate_red_noise(np.random.default_rng(0), (3000, 200))
    assert cc.time_correlation(u, dt=0.5).scale == pytest.approx(-0.5 / np.log(0.9), rel=0.05)
    assert cc.space_correlation(u.T, spacing=2).scale == pytest.approx(-2 / np.log(0.9), rel=0.05)


@given(before=st.integers(7, 40), after=st.integers(7, 40))
def test_resampling_is_exact_for_resolved_modes(before, after):
    def sample_wave(points):
        return 1 + np.sin(3 * 2 * np.pi * np.arange(points) / points + 0.3)

    np.testing.assert_allclose(
        resample_periodic(sample_wave(before), (after,)), sample_wave(after), atol=1e-12
    )
    noise = np.random.default_rng(0).normal(size=before)
    np.testing.assert_allclose(
        resample_periodic(resample_periodic(noise, (before + after,)), (before,)), noise, atol=1e-12
    )


@pytest.mark.parametrize(
    "statistic",
    [cc.power_spectrum, cc.space_correlation, lambda data: cc.find_regimes(data).spectrum(0)],
)
def test_spatial_statistics_reject_a_nonuniform_grid(statistic):
    with pytest.raises(cc.ChaoscastError, match="uniform"):
        statistic(create_chebyshev_data())


@pytest.mark.parametrize(
    ("statistic", "arguments", "message"),
    [
        (cc.value_distribution, {"bins": 10**12}, "bins must be at most 1000"),
        (cc.time_correlation, {"max_lag": 10**12}, "max_lag must be at most 99"),
        (cc.correlation_dimension, {"radii": range(1, 10**12)}, "expected at most 1000"),
        (cc.correlation_dimension, {"embedding": 10**12}, "embedding must be at most"),
        (cc.correlation_dimension, {"embedding": 2, "delay": 10**12}, "delay must be at most"),
        (cc.correlation_dimension, {"theiler": 2**62}, "theiler must be at most"),
        (cc.correlation_dimension, {"max_points": 10**12}, "max_points must be at most"),
    ],
)
def test_excessive_sizes_are_rejected_with_the_limit(statistic, arguments, message):
    with pytest.raises(cc.ChaoscastError, match=message):
        statistic(np.random.default_rng(0).normal(size=(100, 3)), **arguments)
