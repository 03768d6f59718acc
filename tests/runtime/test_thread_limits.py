"""Thread counts, BLAS limits and the thread pool."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import scipy.linalg  # noqa: F401  (loads SciPy's BLAS before the limits are set)
from designs import SMALL
from threadpoolctl import LibController, ThreadpoolController, threadpool_info, threadpool_limits

import chaoscast as cc
from chaoscast.runtime import threads


def get_blas_counts():
    return {info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"}


@pytest.fixture
def three_blas_threads():
    """Set the count from a thread that then exits, so that no thread owns the limit."""
    with ThreadPoolExecutor(1) as pool:
        limiter = pool.submit(threadpool_limits, 3, "blas").result()
    assert get_blas_counts() == {3}
    yield
    with ThreadPoolExecutor(1) as pool:
        pool.submit(limiter.restore_original_limits).result()


@pytest.fixture
def other_thread():
    """Run a function in one persistent thread, and return its result."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def measure_limit(count):
    with threadpool_limits(count, "blas"):
        return get_blas_counts()


def test_threadpool_limits_works_in_other_threads_after_a_fit(three_blas_threads, other_thread, ks):
    SMALL.fit(ks[0, :300])
    assert other_thread(measure_limit, 2) == {2}
    assert get_blas_counts() == {3}


@pytest.mark.parametrize("is_first_in_first_out", [True, False])
def test_overlapping_limits_restore_the_count(
    three_blas_threads, other_thread, is_first_in_first_out
):
    first, second = ExitStack(), ExitStack()
    first.enter_context(threads.limit_blas_threads(1))
    other_thread(second.enter_context, threads.limit_blas_threads(1))
    exits = [first.close, lambda: other_thread(second.close)]
    exits.pop(0 if is_first_in_first_out else 1)()
    assert get_blas_counts() == {1}
    exits.pop()()
    assert get_blas_counts() == {3}
    assert measure_limit(2) == other_thread(measure_limit, 2) == {2}


def test_an_expired_limit_of_another_thread_is_not_restored(three_blas_threads, other_thread):
    user_limit = ExitStack()
    other_thread(lambda: user_limit.enter_context(threadpool_limits(1, "blas")))
    with threads.limit_blas_threads(2):
        other_thread(user_limit.close)
    assert get_blas_counts() == {3}


def test_an_enclosing_limit_keeps_its_count_and_ownership(three_blas_threads, other_thread):
    with threadpool_limits(2, "blas"):
        with threads.limit_blas_threads(1):
            assert get_blas_counts() == {1}
        assert get_blas_counts() == other_thread(measure_limit, 1) == {2}
    assert get_blas_counts() == {3}


class MockMkl(LibController):
    """A library whose limit is thread-local."""

    user_api, internal_api = "blas", "mkl"

    def __init__(self):
        self.filepath, self.prefix, self.state = "libmkl_rt.so", "libmkl_rt", threading.local()

    def get_num_threads(self):
        return getattr(self.state, "count", 4)

    def set_num_threads(self, count):
        self.state.count = count

    def get_version(self):
        return None


def test_thread_local_limits_are_restored_in_each_thread(other_thread, monkeypatch):
    library = MockMkl()
    monkeypatch.setattr(
        ThreadpoolController, "__init__", lambda self: setattr(self, "lib_controllers", [library])
    )
    monkeypatch.setattr(threads, "_find_blas_libraries", threads._find_blas_libraries.__wrapped__)
    second = ExitStack()
    with threads.limit_blas_threads(1):
        other_thread(second.enter_context, threads.limit_blas_threads(2))
        assert (library.num_threads, other_thread(library.get_num_threads)) == (1, 2)
    other_thread(second.close)
    assert (library.num_threads, other_thread(library.get_num_threads)) == (4, 4)


@pytest.mark.parametrize(("setting", "expected"), [("2", 2), ("99", 8), ("0", 8), ("x", 8)])
def test_omp_num_threads_lowers_the_thread_count(monkeypatch, setting, expected):
    monkeypatch.setattr(threads, "get_core_count", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    with cc.use_threads(5):
        assert threads.get_thread_count() == 5
    assert threads.get_thread_count() == expected


def test_workers_divide_the_thread_count():
    with cc.use_threads(6):
        results = threads.parallel_map(lambda item: (item, threads.get_thread_count()), "abc")
    assert results == [("a", 2), ("b", 2), ("c", 2)]


def test_a_failure_cancels_the_other_workers():
    def process_item(index):
        while index == 0:
            threads.check_cancellation()
        raise KeyError(index)

    with cc.use_threads(2), pytest.raises(KeyError):
        threads.parallel_map(process_item, [0, 1])
