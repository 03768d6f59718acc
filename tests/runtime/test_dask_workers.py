"""Adaptive, paused and killed workers of a LocalCluster on loopback."""

import operator
import os
import pickle
import threading
import time
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
from distributed import Client, LocalCluster, get_worker
from distributed.core import Status

import chaoscast as cc
from chaoscast.runtime import cluster as cluster_module
from chaoscast.runtime.cluster import Cluster, ScatteredValue

pytestmark = pytest.mark.timeout(90)


@contextmanager
def start_client(**options):
    with (
        LocalCluster(
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            threads_per_worker=1,
            memory_limit=None,
            silence_logs=50,
            **{"n_workers": 1, "processes": False} | options,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setattr(cluster_module, "PAUSE_TIMEOUT", 1.0)
    monkeypatch.setattr(cluster_module, "_POLL_INTERVAL", 0.1)
    with start_client() as client:
        yield client


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


def set_worker_status(client, status):
    client.run(lambda dask_worker: setattr(dask_worker, "status", status))
    workers = client.cluster.scheduler.workers.values()
    wait_until(lambda: all(worker.status == status for worker in workers))


def test_map_keeps_the_order_and_map_sum_adds(client):
    cluster, completed = Cluster(client), []
    assert cluster.map(operator.neg, [3, 1, 2], completed.append) == [-3, -1, -2]
    assert sorted(completed) == [0, 1, 2]
    assert cluster.map_sum(lambda item: (item, 1), range(19)) == (171, 19)
    assert cluster.thread_count == 1
    assert pickle.loads(pickle.dumps(cluster)) is None


@pytest.mark.parametrize("error_type", [TimeoutError, ValueError])
def test_an_exception_in_a_task_propagates(client, error_type):
    def raise_error(message):
        raise error_type(message)

    with pytest.raises(error_type, match="from the task"):
        Cluster(client).map(raise_error, ["from the task"])


def test_an_adaptive_cluster_scales_up_from_zero():
    with start_client(n_workers=0) as client:
        client.cluster.adapt(minimum=0, maximum=1, interval="100ms")
        system = cc.Lorenz63()
        assert system.simulate(20, client=client).identical(system.simulate(20))
        cluster = Cluster(client)
        wait_until(lambda: not client.nthreads())
        assert cluster.map(operator.neg, [1, 2]) == [-1, -2]


def test_paused_workers_give_an_error_that_names_the_cause(client):
    cluster, function, item = Cluster(client), ScatteredValue(operator.neg), ScatteredValue(1)
    assert cluster.map(function, [item]) == [-1]
    set_worker_status(client, Status.paused)
    for call in (
        partial(cc.Lorenz63().simulate, 20, client=client),
        partial(cluster.map, operator.neg, [1]),  # blocked while scattering
        partial(cluster.map, function, [item]),  # blocked in the task queue
    ):
        with pytest.raises(cc.ChaoscastError, match=r"paused .* memory_limit"):
            call()


def test_a_call_continues_when_a_worker_resumes(client, monkeypatch):
    monkeypatch.setattr(cluster_module, "PAUSE_TIMEOUT", 60.0)
    cluster = Cluster(client)
    set_worker_status(client, Status.paused)
    timer = threading.Timer(0.5, set_worker_status, (client, Status.running))
    timer.start()
    assert cluster.map(operator.neg, [1]) == [-1]
    timer.join()


def test_a_paused_worker_may_finish_a_long_task(client):
    def pause_and_sleep(seconds):
        worker = get_worker()
        worker.loop.add_callback(setattr, worker, "status", Status.paused)
        time.sleep(seconds)
        return seconds

    assert Cluster(client).map(pause_and_sleep, [3]) == [3]


def test_scattered_values_report_their_size(client):
    array = np.zeros((1000, 250))
    function = ScatteredValue(partial(lambda weights, item: weights.size, array))
    item = ScatteredValue({"rows": [array[:, ::2]]})
    Cluster(client).map(function, [item])
    sizes = client.nbytes(summary=False)
    assert sizes[function.future.key] == pytest.approx(array.nbytes, rel=0.01)
    assert sizes[item.future.key] == pytest.approx(array.nbytes / 2, rel=0.01)


def test_inputs_lost_with_a_worker_are_scattered_again(tmp_path):
    def exit_once(item):
        if item == 2 and not (tmp_path / "exited").exists():
            (tmp_path / "exited").touch()
            os._exit(1)
        return -item

    with start_client(processes=True) as client:
        completed = []
        assert Cluster(client).map(exit_once, [1, 2, 3], completed.append) == [-1, -2, -3]
    assert sorted(completed) == [0, 1, 2]
