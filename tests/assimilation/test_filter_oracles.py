"""The analysis, the smoothers and the noise estimates against exact results."""

import numpy as np
import pytest
from designs import get_parameters, get_record

import chaoscast as cc
from chaoscast.assimilation.analysis import (
    compute_analysis,
    compute_global_analysis,
    get_centered_bases,
)
from chaoscast.assimilation.interpolation import interpolate_in_time, interpolate_optimally
from chaoscast.assimilation.noise import bound_noise
from chaoscast.assimilation.observations import Sensors
from chaoscast.assimilation.variational import VariationalSmoother
from chaoscast.data.scaling import Scaling
from chaoscast.geometry.grid import Grid
from chaoscast.models.linear import Autoregression, LinearModel


@pytest.mark.parametrize("sensor_count", [3, 20])
@pytest.mark.parametrize("is_global", [False, True])
def test_the_analysis_equals_the_kalman_update(sensor_count, is_global):
    rng = np.random.default_rng(0)
    anomalies = rng.normal(size=(sensor_count, 8))
    anomalies -= anomalies.mean(axis=1, keepdims=True)
    innovations, covariance = rng.normal(size=(sensor_count, 1)), anomalies @ anomalies.T
    gain = covariance @ np.linalg.inv(covariance + np.eye(sensor_count))
    if is_global:
        weights, transform = compute_global_analysis(
            anomalies, innovations, get_centered_bases(1, 8)[0]
        )
    else:
        weights, transform = compute_analysis(anomalies[None], innovations[None])
    updated = anomalies @ transform[0]
    np.testing.assert_allclose(anomalies @ weights[0], gain @ innovations, atol=1e-10)
    np.testing.assert_allclose(updated @ updated.T, covariance - gain @ covariance, atol=1e-10)


def condition_gaussian(mean, covariance, values, noise):
    """The mean and standard deviation of a flat Gaussian vector, given its finite ``values``."""
    seen = np.flatnonzero(np.isfinite(values))
    total = covariance[np.ix_(seen, seen)] + noise**2 * np.eye(len(seen))
    gain = np.linalg.solve(total, covariance[seen]).T
    variance = np.diag(covariance - gain @ covariance[seen])
    return mean + gain @ (values - mean)[seen], np.sqrt(np.abs(variance))


def build_prior(run_model, noise_covariance, row_count):
    """The mean and covariance of the rows that a linear ``run_model`` makes of its noise."""
    size = row_count * len(noise_covariance)
    mean = run_model(np.zeros((row_count, len(noise_covariance)))).ravel()
    response = np.array([run_model(x.reshape(row_count, -1)).ravel() - mean for x in np.eye(size)])
    return mean, response.T @ np.kron(np.eye(row_count), noise_covariance) @ response


def run_linear_model(base, forcing, noise):
    rows = np.zeros((len(noise) + 1, noise.shape[1]))
    for index in range(len(noise)):
        past = np.vstack([0 * rows[:3], rows[: index + 1]])
        inputs = forcing[[max(index - 1, 0)]]
        rows[index + 1] = (
            base.predict_rows(past[-1:], base.build_windows(past)[-1:], inputs)[0] + noise[index]
        )
    return rows[1:]


def test_the_filter_and_smoother_equal_kalmans_on_a_linear_gaussian_system():
    rng, matrix = np.random.default_rng(1), np.array([[0.8, 0.3], [-0.3, 0.8]])
    rows = rng.normal(size=(1500, 2)) @ [[1, 0.5], [0, 0.5]]
    for index in range(1, len(rows)):
        rows[index] += matrix @ rows[index - 1]
    model = cc.ESN(linear=True, size=20, ridge=1e12).fit(rows[:1400])
    parameters, errors = get_parameters(model), get_record(model).result.process_noise.errors
    (shift, scale), noise = parameters.scaling.broadcast_to_points(2), 0.7
    observed = rows[1400:1460] + noise * rng.normal(size=(60, 2))
    observed[rng.random(observed.shape) < 0.3] = np.nan
    mean, covariance = build_prior(
        lambda x: run_linear_model(parameters.base, np.zeros((60, 0)), x) * scale + shift,
        np.cov(errors.T, ddof=0),
        60,
    )
    # After 20 rows, the two have forgotten their different priors.
    field, std = model.assimilate(observed, uncertainty=True, observation_noise=noise)
    expected = condition_gaussian(mean, covariance, observed.ravel(), noise)
    for actual, exact in zip((field, std), expected, strict=True):
        np.testing.assert_allclose(actual[20:].ravel(), exact[40:], atol=2e-3)
    field, std = model.assimilate(observed, uncertainty=True, observation_noise=noise, smooth=False)
    past = np.where(np.arange(120) < 82, observed.ravel(), np.nan)
    for actual, exact in zip(
        (field, std), condition_gaussian(mean, covariance, past, noise), strict=True
    ):
        np.testing.assert_allclose(actual[40], exact[80:82], atol=2e-3)


@pytest.mark.parametrize("noise", [0.0, 0.3])
@pytest.mark.parametrize("is_projected", [False, True])
def test_the_variational_smoother_equals_kalmans(noise, is_projected):
    rng, count = np.random.default_rng(2), 2 if is_projected else 4
    regression = Autoregression(
        0.15 * rng.normal(size=(3, count)), 0.15 * rng.normal(size=(count, 4 * count + 3)), 2, True
    )
    components = np.linalg.qr(rng.normal(size=(4, 2)))[0] if is_projected else None
    base = LinearModel(
        Scaling.create_identity(), components, rng.random(4) / 2, np.eye(2), regression, 1.0
    )
    forcing, root = 0.3 * rng.normal(size=(30, 2)), np.eye(4) + 0.3 * rng.normal(size=(4, 4))
    values = run_linear_model(base, forcing, rng.normal(size=(30, 4)) @ root)
    values[5:][rng.random((25, 4)) < 0.4], values[20:22] = np.nan, np.nan
    prior = build_prior(lambda x: run_linear_model(base, forcing, x), root.T @ root, 30)
    mean, std = (x.reshape(30, 4) for x in condition_gaussian(*prior, values.ravel(), noise))
    smoother = VariationalSmoother(base, root.T @ root, np.full(4, noise))
    np.testing.assert_allclose(smoother.smooth_rows(values, forcing)[8:], mean[8:], atol=0.05)
    is_hidden = np.isnan(values)
    ratios = smoother.estimate_std(values, forcing, 0)[is_hidden] / std[is_hidden]
    assert ratios.mean() == pytest.approx(1.1, abs=0.12)


@pytest.mark.parametrize("hidden_share", [0, 0.6])
def test_the_noise_bound_finds_the_noise_of_each_variable_despite_outliers(hidden_share):
    rng = np.random.default_rng(3)
    values = np.sin(np.arange(3000)[:, None] * [0.1, 0.13, 0.2]) + [0.05, 0.3, 0] * rng.normal(
        size=(3000, 3)
    )
    values[::500] += 40
    values[rng.random(values.shape) < hidden_share] = np.nan
    bound = bound_noise([values], np.arange(3), None)
    np.testing.assert_allclose(bound.std, [0.05, 0.3, 0], rtol=0.15, atol=1e-4)
    assert bound.is_white.tolist() == [True, True, False]


@pytest.mark.parametrize("is_periodic", [False, True])
def test_optimal_interpolation_beats_interpolation_in_time(is_periodic):
    truth = np.sin(np.arange(200)[:, None] * 0.9 + np.arange(24) * np.pi / 6)
    values = np.where(np.random.default_rng(4).random(truth.shape) < 0.3, np.nan, truth)
    filled = interpolate_optimally(values, np.zeros(24), (24,), is_periodic)
    np.testing.assert_array_equal(filled[np.isfinite(values)], values[np.isfinite(values)])
    assert (filled - truth).std() < 0.1 * (interpolate_in_time(values) - truth).std()


def test_sensors_interpolate_each_variable_across_a_periodic_edge():
    def evaluate_fields(y, x):
        return np.concatenate([np.ravel(np.sin(x * np.pi / 8) * y**2), np.ravel(y + 0 * x)])

    indices = np.array([[0.25, 15.5], [7.5, 3.3], [9, 0]])
    sensors = Sensors.create_pointwise(np.repeat([0, 1], 160))
    sensors = sensors.move_to_positions(indices, Grid((10, 16), 2), (False, True))
    actual = sensors.observe_fields(evaluate_fields(*np.indices((10, 16))))
    np.testing.assert_allclose(actual, evaluate_fields(*indices.T), atol=2e-3)
    assert sensors.variables.tolist() == [0, 0, 0, 1, 1, 1]
