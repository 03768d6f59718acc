"""The distributed back end, with a scheduler and two worker processes on loopback."""

import os
import pickle
import subprocess
import sys
from functools import partial

import cloudpickle
import numpy as np
import psutil
import pytest
import xarray as xr
from designs import SMALL, TILINGS, get_parameters
from distributed import Client, LocalCluster, get_task_stream
from threadpoolctl import threadpool_info

import chaoscast as cc
from chaoscast.backends.cpu.features import FeatureStream
from chaoscast.data import lazy, sources
from chaoscast.data.reading import read_dataset
from chaoscast.runtime import threads
from chaoscast.runtime.cluster import Cluster

NOISY = SMALL.but(noise=0.01, normalize=True)
LOOPBACK_OPTIONS = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
}


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "silence_logs": 50, **LOOPBACK_OPTIONS}
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def data(ks):
    return [ks.values[0, :1500], ks.values[1, :61], ks.values[2, :5], ks.values[3, :700]]


def compute_distance(model, reference, trajectory):
    """The distance between one-step predictions, relative to the reference's error."""
    histories = [trajectory[start - 20 : start] for start in range(20, len(trajectory), 10)]
    actual, expected = (np.array(x.forecast(histories, 1))[:, 0] for x in (model, reference))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected - trajectory[20::10])


@pytest.mark.parametrize("tiling", TILINGS.values(), ids=TILINGS)
@pytest.mark.parametrize(("solver", "tolerance"), [("direct", 1e-6), ("iterative", 0.1)])
def test_fit_and_transfer_match_local_results(client, data, tiling, solver, tolerance):
    esn = NOISY.but(tiling=tiling, reflection=True)
    local = esn.but(solver="direct").fit(data)
    with get_task_stream(client) as tasks:
        remote = esn.but(solver=solver).fit(data, client=client)
    assert 0 < len(tasks.data) < 60
    assert compute_distance(remote, local, data[0]) < tolerance
    adapted = local.transfer(data[3], 0.1, client=client)
    assert compute_distance(adapted, local.transfer(data[3], 0.1), data[3]) < 1e-6


@pytest.mark.parametrize("thread_count", [1, 3, 11])
@pytest.mark.parametrize("radius", [0.4, 1.2])
def test_the_readout_is_independent_of_the_worker_count(
    client, data, thread_count, radius, monkeypatch
):
    monkeypatch.setattr(Cluster, "thread_count", thread_count)
    esn = NOISY.but(tiling=TILINGS["separate"], spectral_radius=radius, stride=2)
    forcing = [np.cos(np.arange(len(trajectory))) for trajectory in data]
    local, remote = (esn.fit(data, forcing=forcing, client=x) for x in (None, client))
    np.testing.assert_allclose(
        get_parameters(remote).readout, get_parameters(local).readout, atol=1e-6
    )


@pytest.mark.parametrize("storage", ["nc", "npy", "dask"])
def test_workers_read_stored_data_directly(client, ks, tmp_path, storage, monkeypatch):
    for module in (lazy, sources):
        monkeypatch.setattr(module, "MAX_IN_MEMORY_VALUES", 1000)
    path = tmp_path / ("data.npy" if storage == "npy" else "data.nc")
    cc.save_data(ks, path)
    stored = np.load(path, mmap_mode="r") if storage == "npy" else xr.open_dataarray(path)
    stored = stored.chunk(time=1000) if storage == "dask" else stored
    esn = NOISY.but(precision="single")
    local, remote = esn.fit(ks), esn.fit(stored, dims=ks.dims, client=client)
    assert compute_distance(remote, local, ks.values[0]) < 0.01
    stream = FeatureStream(get_parameters(local), read_dataset(stored, ks.dims))
    assert len(cloudpickle.dumps(stream.select_segments(stream.split_rows(2)[0]))) < ks.nbytes / 30


def test_a_part_of_in_memory_data_serializes_only_its_rows(ks):
    stream = FeatureStream(get_parameters(NOISY.fit(ks)), read_dataset(ks))
    assert len(pickle.dumps(stream.select_segments(stream.split_rows(7)[3]))) < ks.nbytes / 6


def test_infinity_in_stored_data_is_located(client, ks, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_IN_MEMORY_VALUES", 1000)
    ks.where((ks.time != ks.time[4321]) | (ks.x != ks.x[5]), np.inf).to_netcdf(tmp_path / "data.nc")
    with pytest.raises(cc.ChaoscastError, match="row 4321"):
        NOISY.fit(xr.open_dataarray(tmp_path / "data.nc"), client=client)


def test_the_search_selects_the_same_settings_as_locally(client):
    data = cc.Lorenz63().simulate(1200, 0.05)
    esn = cc.ESN(
        size=60,
        input_layout="dense",
        features="square-even",
        leak=1.0,
        tiling="single",
        tendency=False,
    )
    with cc.use_threads(1):
        with get_task_stream(client) as tasks:
            remote = esn.fit(data, client=client)
        local = esn.fit(data)
    assert remote.settings == local.settings
    assert remote.validation.candidates == local.validation.candidates
    assert len({task["worker"] for task in tasks.data}) == 2


def test_a_search_that_exceeds_memory_is_rejected(client):
    with pytest.raises(cc.ChaoscastError, match="GB of memory"):
        cc.ESN(size=10**6).fit(cc.Lorenz63().simulate(600, 0.05), client=client)


def test_simulations_and_ensembles_equal_local_results(client, ks):
    simulate = partial(cc.KS().simulate, 50, trajectories=5, seed=3)
    assert simulate(client=client).identical(simulate())
    model = NOISY.but(reservoirs=2).fit(ks[0, :500], forcing=np.arange(500.0) % 7)
    options = {"members": 5, "forcing": np.arange(120.0) % 7}
    with get_task_stream(client) as tasks:
        first, state = model.advance(ks.values[1, :100], 7, client=client, **options)
        second = model.forecast(state, 5)
    assert len(tasks.data) == 8
    expected = model.forecast(ks.values[1, :100], 12, **options)
    np.testing.assert_array_equal(np.concatenate([first, second], axis=1), expected)


def test_each_task_has_one_thread(client):
    def get_thread_counts(_):
        blas_counts = {x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"}
        return threads.get_thread_count(), blas_counts

    client.run(lambda: os.environ.pop("OMP_NUM_THREADS", None))
    assert Cluster(client).map(get_thread_counts, [0, 1]) == [(1, {1})] * 2


def test_the_test_cluster_listens_only_on_loopback(client):
    processes = [psutil.Process(), *map(psutil.Process, client.run(os.getpid).values())]
    connections = [x for process in processes for x in process.net_connections()]
    assert {x.laddr.ip for x in connections if x.status == "LISTEN"} == {"127.0.0.1"}


def test_the_command_line_uses_a_scheduler(client, ks, tmp_path):
    NOISY.fit(ks[0]).save(tmp_path / "model.nc")
    cc.save_data(ks[1, :300], tmp_path / "data.nc")
    arguments = "transfer model.nc data.nc -o new.nc --alpha 1 --scheduler"
    command = [sys.executable, "-m", "chaoscast", *arguments.split(), client.scheduler.address]
    with get_task_stream(client) as tasks:
        subprocess.run(command, cwd=tmp_path, check=True)
    assert tasks.data
    assert cc.load(tmp_path / "new.nc").alpha == 1


def test_invalid_clients_are_rejected(client, data):
    address = client.scheduler.address
    closed = Client(address, set_as_default=False)
    closed.close()
    for invalid, message in ((address, "must be a distributed.Client"), (closed, "closed")):
        with pytest.raises(cc.ChaoscastError, match=message):
            NOISY.fit(data, client=invalid)
    with pytest.raises(cc.ChaoscastError, match="not on both"):
        NOISY.fit(data, client=client, device="cuda")


@pytest.mark.parametrize("tiling", ["single", TILINGS["separate"]], ids=["rows", "tiles"])
def test_a_fit_recovers_from_a_killed_worker(client, data, tiling, tmp_path):
    def install_fault(marker_path):
        """The first worker to finish a sum kills itself before it returns the result."""
        original = FeatureStream.accumulate_equations

        def accumulate_and_exit(*arguments):
            FeatureStream.accumulate_equations = original
            equations = original(*arguments)
            try:
                marker_path.touch(exist_ok=False)
            except FileExistsError:
                return equations
            psutil.Process().kill()

        FeatureStream.accumulate_equations = accumulate_and_exit

    client.wait_for_workers(2)
    initial_pids = set(client.run(os.getpid).values())
    client.run(install_fault, tmp_path / "killed")
    esn = NOISY.but(tiling=tiling)
    assert compute_distance(esn.fit(data, client=client), esn.fit(data), data[0]) < 1e-6
    client.wait_for_workers(2)
    assert len(initial_pids - set(client.run(os.getpid).values())) == 1


@pytest.mark.parametrize(("ridge", "tiling"), [(1.0, "single"), (1e30, "separate")])
def test_a_base_model_equals_the_local_one(ks, client, tmp_path, ridge, tiling):
    esn = NOISY.but(linear=True, component_count=6, ridge=ridge, tiling=TILINGS[tiling])
    cc.save_data(ks[0, :400], tmp_path / "data.nc")
    with xr.open_dataarray(tmp_path / "data.nc", chunks={"time": 150}) as stored:
        data, options = [stored, ks[1, :100]], {"forcing": [0.0, 1.0]}
        local, remote = (esn.fit(data, client=x, **options) for x in (None, client))
        pairs = [(local, remote)]
        pairs += [
            (
                local.transfer(data, 1.0, **options),
                remote.transfer(data, 1.0, client=client, **options),
            )
        ]
    for expected, actual in pairs:
        arguments = [ks[2, :50], ks[3, :50]], 5
        np.testing.assert_allclose(
            actual.forecast(*arguments, client=client, members=2, **options),
            expected.forecast(*arguments, members=2, **options),
            atol=1e-6,
        )
