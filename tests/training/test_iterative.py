"""The iterative solver: its accuracy relative to the residual, and its cost."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from designs import GOOD_SHARED, GOOD_SINGLE, get_parameters
from oracle import Oracle

import chaoscast as cc
from chaoscast.backends.cpu.engine import CPU
from chaoscast.backends.cpu.features import FeatureStream
from chaoscast.backends.cpu.row_sums import RowSource
from chaoscast.data.reading import read_dataset
from chaoscast.geometry.partition import get_partition
from chaoscast.runtime import memory
from chaoscast.training import iterative, readout, regression


@pytest.fixture
def solver_plans(monkeypatch):
    """The plan of each iterative solve. A solve that would fall back to the direct one fails."""
    plans, solve_iteratively = [], iterative.solve_iteratively

    def solve_and_record(source, row_count, plan, penalties, *arguments):
        solutions = solve_iteratively(source, row_count, plan, penalties, *arguments)
        assert set(solutions) == set(penalties), "the iteration did not converge"
        plans.append(plan)
        return solutions

    monkeypatch.setattr(iterative, "solve_iteratively", solve_and_record)
    return plans


def compute_rows(parameters, data):
    stream = FeatureStream(parameters, read_dataset(data))
    return next(stream.iterate_batches(stream.split_rows(1)[0], stream.row_count, np.float64))


def assert_near_exact(actual, exact, features, targets):
    """The fitted values differ from the exact ones by less than a tenth of the residual."""
    residual = np.linalg.norm(features @ exact.T - targets)
    assert np.linalg.norm(features @ (actual - exact).T) < 0.1 * residual


def enable_iteration(parameters):
    return replace(parameters, settings=replace(parameters.settings, solver="iterative"))


def patch_method(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.mark.parametrize("is_transfer", [False, True])
@pytest.mark.parametrize("is_cached", [False, True])
def test_the_solution_is_near_the_oracle(ks, monkeypatch, solver_plans, is_transfer, is_cached):
    monkeypatch.setattr(iterative, "MAX_CACHE_BYTES", 2**40 * is_cached)
    esn, data = (
        GOOD_SINGLE.but(size=300, noise=0.0, ridge=1e-5, solver="iterative"),
        list(ks.values),
    )
    model = esn.fit(data[:1] if is_transfer else data)
    prior, penalty = 0, esn.ridge
    if is_transfer:
        prior, penalty = get_parameters(model).readout[0], 1e-2
        model = model.transfer(data, penalty)
    assert [plan.caches_rows for plan in solver_plans] == [is_cached] * (1 + is_transfer)
    features, targets = Oracle(model, data).build_regression(data, 0)
    inverse = np.linalg.inv(features.T @ features + penalty * np.eye(esn.size))
    exact = prior + (targets - (features @ prior.T if is_transfer else 0)).T @ features @ inverse
    assert_near_exact(get_parameters(model).readout[0], exact, features, targets)


def test_strided_tiles_are_driven_once_and_need_few_passes(ks, monkeypatch, solver_plans):
    monkeypatch.setattr(iterative, "MAX_CACHE_BYTES", 0)
    monkeypatch.setattr(memory, "get_thread_share", lambda: 8e9)
    esn = GOOD_SHARED.but(stride=11, noise=1e-5, tiling=cc.Tiling(4, 14, True, "periodic"))
    exact = get_parameters(esn.but(solver="direct").fit(ks[0]))
    with (
        patch_method(RowSource, "accumulate_residuals") as accumulate_residuals,
        patch_method(FeatureStream, "iterate_batches") as iterate_batches,
        cc.use_threads(1),
    ):
        actual = get_parameters(esn.but(solver="iterative").fit(ks[0]))
    assert len(solver_plans) == iterate_batches.call_count == 1
    assert 0 < accumulate_residuals.call_count < 10
    rows = compute_rows(replace(exact, trajectory_count=0), ks[0])  # with the fit's noise
    assert_near_exact(actual.readout[0], exact.readout[0], *rows)


def test_rows_are_cached_only_locally_and_with_enough_memory(shared_model, monkeypatch):
    parameters = get_parameters(shared_model)
    settings = replace(parameters.settings, size=2000, stride=5)
    arguments = settings, get_partition(settings.tiling, parameters.grid), 60_000, 8
    monkeypatch.setattr(memory, "get_thread_share", lambda: 8e9)
    assert iterative.plan_solver(*arguments).caches_rows
    assert not iterative.plan_solver(*arguments, is_local=False).caches_rows
    monkeypatch.setattr(memory, "get_thread_share", lambda: 1e9)
    assert not iterative.plan_solver(*arguments).caches_rows


def test_one_iteration_solves_several_penalties(ks, monkeypatch, solver_plans):
    dataset, penalties = read_dataset(ks), [1e-5, 1e-2, 10.0]
    source = get_parameters(GOOD_SINGLE.but(size=300, noise=0.0, solver="direct").fit(ks[0, :200]))
    expected = readout.sweep_penalties(CPU, source, dataset, penalties)
    plan = iterative.SolverPlan(0.5, 8, adds_worst_rows=True)
    monkeypatch.setattr(iterative, "plan_solver", mock.Mock(return_value=plan))
    results = readout.sweep_penalties(CPU, enable_iteration(source), dataset, penalties)
    assert solver_plans == [plan]
    rows = compute_rows(source, ks)
    for actual, exact in zip(results, expected, strict=True):
        assert_near_exact(actual.readout[0], exact.readout[0], *rows)


def test_the_iteration_converges_at_a_ridge_below_the_rounding_error(ks, solver_plans):
    esn = GOOD_SINGLE.but(size=600, noise=0.0, bias=0.3, input_scale=1e-3, precision="double")
    source = get_parameters(esn.but(solver="direct").fit(ks[0, :200]))
    source = enable_iteration(replace(source, readout=0 * source.readout))
    features, targets = compute_rows(source, ks)
    ridge = 0.11 * regression.estimate_rounding_error(features.T @ features)
    (actual,) = readout.sweep_penalties(CPU, source, read_dataset(ks), [ridge])
    assert len(solver_plans) == 1
    left, values, right = np.linalg.svd(features, full_matrices=False)
    exact = (targets.T @ left * values / (values**2 + ridge)) @ right
    assert_near_exact(actual.readout[0], exact, features, targets)
