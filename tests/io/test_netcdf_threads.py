"""Concurrent file access. It runs in a subprocess, because the failure is a segfault."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import gc, sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xarray as xr

sys.path.insert(0, sys.argv[1])
from designs import SMALL

import chaoscast as cc

values = np.random.default_rng(0).normal(size=(200, 8)).cumsum(axis=0)
data = xr.DataArray(values, {"time": np.arange(200.0), "x": np.arange(8.0)}, name="u")
model = SMALL.but(ridge=10.0).fit(data)
expected = model.forecast(data, 5)
cc.save_data(data, "shared.nc")


def stream_forecast(path):
    model.forecast_to_file(data, 5, path)
    xr.testing.assert_equal(cc.open_data(path), expected)


def save_array(path):
    cc.save_data(data, path)
    xr.testing.assert_equal(cc.open_data(path), data)


def copy_lazily(path):
    cc.save_data(xr.open_dataarray("shared.nc", chunks={"time": 100}), path)
    xr.testing.assert_equal(xr.open_dataarray(path), data)  # closed by garbage collection
    gc.collect(1)


def save_model(path):
    model.save(path)
    xr.testing.assert_equal(cc.load(path).forecast(data, 5), expected)


def repeat_task(index, name):
    for repetition in range(15):
        globals()[name](f"{index}-{repetition}.nc")


sys.setswitchinterval(1e-5)
tasks = sys.argv[2:]
with ThreadPoolExecutor(len(tasks)) as executor:
    list(executor.map(repeat_task, range(len(tasks)), tasks))
"""


@pytest.mark.parametrize(
    "tasks",
    [
        ["stream_forecast", "stream_forecast", "save_array", "copy_lazily"],
        ["save_model", "save_model", "stream_forecast"],
    ],
    ids=["data", "models"],
)
def test_threads_read_and_write_netcdf_concurrently(tmp_path, tasks):
    command = [sys.executable, "-c", SCRIPT, str(Path(__file__).parents[1]), *tasks]
    result = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, timeout=500, check=False
    )
    assert result.returncode == 0, result.stderr
