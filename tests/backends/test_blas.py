"""The direct BLAS and LAPACK calls, and the width of their integers."""

import ctypes

import numpy as np
import pytest
import scipy
from numba.extending import get_cython_function_address

import chaoscast as cc
from chaoscast.backends.cpu import blas


def test_routines_match_numpy():
    rng = np.random.default_rng(0)
    rows, targets = rng.normal(size=(50, 7)), rng.normal(size=(50, 3))
    gram, cross = np.eye(7), np.ones((3, 7))
    blas.add_gram(gram, rows)
    blas.add_cross(cross, targets, rows)
    expected_gram = np.eye(7) + rows.T @ rows
    np.testing.assert_allclose(np.triu(gram), np.triu(expected_gram))
    np.testing.assert_allclose(cross, 1 + targets.T @ rows)
    assert blas.factorize_cholesky(gram)
    np.testing.assert_allclose(blas.solve_cholesky(gram, cross) @ expected_gram, cross)
    assert not blas.factorize_cholesky(-np.eye(3))


def test_the_integer_type_has_the_width_that_blas_reads():
    """A 32-bit BLAS reads the count as 3; a 64-bit one reads it as negative, and returns 0."""
    address = get_cython_function_address("scipy.linalg.cython_blas", "ddot")
    ddot = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_void_p] * 5)(address)
    count, stride, ones = np.array([3 - 2**32]), np.array([1]), np.ones(3)
    result = ddot(*(x.ctypes.data for x in (count, ones, stride, ones, stride)))
    assert ctypes.sizeof(blas.get_integer_type()) == {3.0: 4, 0.0: 8}[result]


@pytest.fixture
def clear_integer_type():
    blas.get_integer_type.cache_clear()
    yield
    blas.get_integer_type.cache_clear()


@pytest.mark.usefixtures("clear_integer_type")
@pytest.mark.parametrize(("is_ilp64", "byte_count"), [(False, 4), (True, 8)])
def test_the_integer_type_follows_the_build_of_scipy(monkeypatch, is_ilp64, byte_count):
    assert "cython blas ilp64" in scipy.show_config("dicts")["Build Dependencies"]["blas"]
    config = {"Build Dependencies": {"blas": {"cython blas ilp64": is_ilp64}}}
    monkeypatch.setattr(scipy, "show_config", lambda mode: config)
    assert ctypes.sizeof(blas.get_integer_type()) == byte_count


def test_a_dimension_that_overflows_the_integer_type_is_rejected(monkeypatch):
    monkeypatch.setattr(blas, "get_integer_type", lambda: ctypes.c_int32)
    with pytest.raises(cc.ChaoscastError, match=f"{2**31} overflows"):
        blas.add_gram(np.zeros((0, 0)), np.zeros((2**31, 0)))
