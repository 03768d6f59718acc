"""The kernels, compiled in a subprocess for a processor with narrower registers."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from designs import SMALL

import chaoscast as cc
from chaoscast.backends.cpu.kernels.simd import REGISTER_BYTES

CALL_SCRIPT = """
import pickle, sys
from chaoscast.backends.cpu.kernels.simd import HAS_FEW_REGISTERS, REGISTER_BYTES
results = [function(*arguments) for function, *arguments in pickle.load(sys.stdin.buffer)]
pickle.dump(((REGISTER_BYTES, HAS_FEW_REGISTERS), results), sys.stdout.buffer)
"""

# Features, register bytes, and whether there are only 16 registers. On x86, LLVM ignores "+neon"
# and emits SSE for the NEON layout: the same vector types, panel widths and fused loop.
LAYOUTS = {"neon": ("+neon", 16, False), "avx2": ("+avx,+avx2,+fma", 32, True)}
pytestmark = pytest.mark.parametrize(
    "layout",
    [
        pytest.param(name, marks=pytest.mark.skipif(size >= REGISTER_BYTES, reason="not narrower"))
        for name, (_, size, _) in LAYOUTS.items()
    ],
)


def run_python(layout, *arguments, stdin=b""):
    features = LAYOUTS[layout][0]
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, *arguments]
    process = subprocess.run(command, input=stdin, env=environment, capture_output=True)
    assert process.returncode == 0, (process.stdout + process.stderr).decode(errors="replace")
    return process.stdout


def assert_same_results(layout, calls, tolerance):
    """Make each (function, *arguments) call here first, so that every cache is populated."""
    expected = [function(*arguments) for function, *arguments in calls]
    output = run_python(layout, "-c", CALL_SCRIPT, stdin=cloudpickle.dumps(calls))
    actual_registers, actual = pickle.loads(output)
    assert actual_registers == LAYOUTS[layout][1:]
    for actual_result, expected_result in zip(actual, expected, strict=True):
        assert np.isfinite(expected_result).all()
        np.testing.assert_allclose(actual_result, expected_result, rtol=0, atol=tolerance)


def test_kernels_match_numpy(layout):
    run_python(layout, "-m", "pytest", "-q", Path(__file__).with_name("test_cpu_kernels.py"))


def test_pickled_steppers_and_systems_use_the_local_vector_width(layout):
    systems = [cc.KS(22, points, 0.2, forcing=0.3) for points in (64, 70, 75, 106, 128, 132)]
    systems += [cc.KS(scheme="finite-difference"), cc.Lorenz96(), cc.GinzburgLandau(8, 8)]
    calls = []
    for system in systems:
        states = system.simulate(1, trajectories=19).values[:, 0]
        calls.append((system.stepper(), states))
        calls.append((lambda system, states: system.simulate(3, initial=states), system, states))
    assert_same_results(layout, calls, 1e-10)


def test_fit_and_forecast_do_not_depend_on_the_vector_width(layout, ks):
    def fit_and_forecast(network, data):
        return network.fit(data).forecast(data[-50:], 5)

    network = SMALL.but(leak=0.9, passthrough=True, ridge=1e-2)
    tiled = network.but(tiling=cc.Tiling(size=8, halo=4, shared=False, boundary="periodic"))
    calls = [(fit_and_forecast, variant, ks.values[0, :1000]) for variant in (network, tiled)]
    assert_same_results(layout, calls, 1e-7)
