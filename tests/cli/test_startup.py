"""The configuration of a new process, which calls in this process do not exercise."""

import os
import subprocess
import sys

from designs import SMALL

import chaoscast as cc

LIST_MODULES = """
import atexit, sys
from chaoscast.cli import main
atexit.register(lambda: print(*sys.modules))
main()
"""


def run_python(directory, *arguments, **variables):
    command, environment = [sys.executable, *arguments], os.environ | variables
    return subprocess.check_output(command, cwd=directory, env=environment, encoding="cp1252")


def test_warm_forecast_imports_neither_dask_nor_the_compiler_library(ks, tmp_path):
    cc.save_data(data := ks[0, :300], tmp_path / "data.nc")
    SMALL.fit(data).save(tmp_path / "model.nc")
    arguments = "forecast", "model.nc", "--history", "data.nc", "--steps", "5", "-o", "out.nc"
    for _ in range(2):  # the first run fills the kernel cache
        modules = set(run_python(tmp_path, "-c", LIST_MODULES, *arguments).split())
    assert {"xarray", "numba"} <= modules
    assert not {"dask", "distributed", "matplotlib", "numba.np.linalg"} & modules


def test_output_in_a_legacy_encoding_replaces_missing_characters(ks, tmp_path):
    cc.save_data(ks[0, :100], tmp_path / "data.nc")
    arguments = "-m", "chaoscast", "compare", "data.nc", "data.nc"
    assert "distribution distance / ?" in run_python(
        tmp_path, *arguments, PYTHONIOENCODING="cp1252"
    )
