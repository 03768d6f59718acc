"""The compiled integrator of a tendency, against SciPy on dense operators."""

import pickle
from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import chaoscast as cc
from chaoscast.backends.cpu.integrator import Integrator, evaluate_terms
from chaoscast.backends.residual import TendencySpace
from chaoscast.data.scaling import Scaling
from chaoscast.geometry.grid import Grid
from chaoscast.models.tendency import Factor, Scheme, TendencyModel, Term
from chaoscast.training.term_library import build_library

GEOMETRIES = [
    ("table", (3,), ()),
    ("lattice", (12,), (True,)),
    ("lattice", (4, 5), (False, True)),
    ("spectral", (15,), (True,)),
    ("spectral", (5, 7), (True, True)),
    ("spectral", (5, 7), (True, False)),
    ("spectral", (3, 5, 3), (True, True, True)),
    ("difference", (6, 4), (True, True)),
    ("difference", (13,), (False,)),
]


def draw_model(family, shape, is_periodic):
    """Random terms of the library, for two variables with a forcing field and a series."""
    rng, is_table = np.random.default_rng(0), family == "table"
    grid = Grid(shape, 1 if is_table else 2, forcing_field_count=1, forcing_series_count=1)
    count, ones = 3 if is_table else 2, (1.0,) * len(is_periodic)
    template = TendencyModel(
        *(Scaling.create_identity(), rng.normal(0, 0.1, count), family, is_periodic, ones, ones),
        *(False, (), np.zeros((0, grid.point_count // count)), (), np.zeros(0)),
        Scheme(4, 32, is_padded=False),
    )
    library = build_library(template, grid, 400)
    indices = [*rng.permutation(12)[:6], *rng.permutation(len(library))[:14]]
    terms = [library[i]._replace(equation=int(rng.integers(count))) for i in indices]
    return template.replace_terms({term: rng.normal(0, 0.005) for term in terms}), grid


def build_axis_operator(family, size, is_periodic, order):
    identity, index = np.eye(size), np.arange(size)
    left, right = (
        identity.take(index + i, 0, mode="wrap" if is_periodic else "clip") for i in (-1, 1)
    )
    first, second = (right - left) / 2, left + right - 2 * identity
    if family == "lattice":
        return np.linalg.matrix_power(right if order > 0 else left, abs(order))
    if family == "spectral" and is_periodic:
        first = np.fft.ifft(
            2j * np.pi * np.fft.fftfreq(size)[:, None] * np.fft.fft(identity, axis=0), axis=0
        ).real
        second = first @ first
    return np.linalg.matrix_power(first, order % 2) @ np.linalg.matrix_power(second, order // 2)


def compute_terms(model, grid, row, forcing):
    """(term, cell), without the coefficients."""
    count, shape = len(model.offsets), grid.shape[: len(model.is_periodic)]

    def build_operator(orders):
        axes = zip(shape, model.is_periodic, orders, strict=True)
        return reduce(np.kron, (build_axis_operator(model.family, *x) for x in axes), np.eye(1))

    def compute_factor(factor):
        if factor.kind == "wall":
            return np.isin(np.indices(shape)[factor.number].ravel(), [0, shape[factor.number] - 1])
        fields = (
            (row.reshape(count, -1) + model.offsets[:, None])
            if factor.kind == "variable"
            else forcing[:-1].reshape(-1, len(row) // count)
        )
        values = build_operator(factor.orders) @ fields[factor.number]
        if factor.is_nonlocal:
            return (
                np.linalg.pinv(sum(map(build_operator, 2 * np.eye(len(shape), dtype=int))), 1e-10)
                @ values
            )
        return values

    ones = np.ones(len(row) // count)
    return np.array(
        [
            np.prod([ones, *map(compute_factor, x.factors)], axis=0)
            * (forcing[-1] if x.series >= 0 else 1)
            for x in model.terms
        ]
    )


def draw_inputs(grid, count):
    columns = np.random.default_rng(1).normal(0, 0.5, (count, grid.column_count))
    return np.split(columns, [grid.point_count], axis=1)


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_terms_and_steps_match_dense_operators(geometry):
    model, grid = draw_model(*geometry)
    rows, forcing = draw_inputs(grid, 3)
    expected = compute_terms(model, grid, rows[2], forcing[2])
    actual = evaluate_terms(model, grid, rows, forcing, np.arange(expected.shape[1]))
    np.testing.assert_allclose(actual[2].T, expected, atol=1e-10)
    weights = (
        np.equal.outer(range(len(model.offsets)), [x.equation for x in model.terms])
        * model.coefficients
    )
    solution = solve_ivp(
        lambda _, u: (weights @ compute_terms(model, grid, u, forcing[2])).ravel(),
        (0, 1),
        rows[2],
        "DOP853",
        rtol=1e-9,
        atol=1e-10,
    )
    np.testing.assert_allclose(
        Integrator(model, grid).predict_rows(rows, forcing)[2], solution.y[:, -1], atol=1e-7
    )


@pytest.mark.parametrize("order", [1, 2, 4])
def test_each_scheme_converges_at_its_order(order):
    model, grid = draw_model("spectral", (5, 7), (True, True))
    model, inputs = replace(model, coefficients=3 * model.coefficients), draw_inputs(grid, 1)
    exact, coarse, fine = (
        Integrator(replace(model, scheme=Scheme(*x, False)), grid).predict_rows(*inputs)
        for x in ((4, 64), (order, 4), (order, 8))
    )
    assert np.log2(np.std(coarse - exact) / np.std(fine - exact)) == pytest.approx(order, abs=0.2)


@pytest.mark.parametrize("geometry", GEOMETRIES[:5:2], ids=str)
def test_members_may_have_their_own_coefficients(geometry):
    model, grid = draw_model(*geometry)
    rows, forcing = draw_inputs(grid, 131)
    coefficients = model.coefficients * np.random.default_rng(2).uniform(
        0, 2, (131, len(model.terms))
    )
    with cc.use_threads(2):
        actual = Integrator(model, grid).predict_rows(rows, forcing, coefficients)
    for i in (0, 64, 130):
        expected = Integrator(replace(model, coefficients=coefficients[i]), grid).predict_rows(
            rows[[i]], forcing[[i]]
        )
        np.testing.assert_allclose(actual[i], expected[0], atol=1e-13)


def test_padding_removes_the_aliasing_of_a_square():
    model, grid = draw_model("spectral", (15,), (True,))
    model = replace(model, offsets=np.zeros(2)).replace_terms(
        {Term((Factor("variable", 0, (0,)),) * 2): 1.0}
    )
    rows, forcing = np.tile(np.cos(2 * np.pi * 6 * np.arange(15) / 15), (1, 2)), np.zeros((1, 16))
    aliased, padded = (
        evaluate_terms(
            replace(model, scheme=Scheme(is_padded=x)), grid, rows, forcing, np.arange(15)
        ).ravel()
        for x in (False, True)
    )
    np.testing.assert_allclose(aliased, rows[0, :15] ** 2, atol=1e-14)
    np.testing.assert_allclose(padded, 0.5, atol=1e-14)


def test_a_residual_space_pickles_without_its_buffers():
    model, grid = draw_model("spectral", (15,), (True,))
    space, (rows, forcing) = TendencySpace(model, grid), draw_inputs(grid, 2)
    expected = space.predict_rows(rows, rows, forcing)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(space)).predict_rows(rows, rows, forcing), expected
    )
