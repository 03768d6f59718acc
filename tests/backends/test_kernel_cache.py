"""The disk cache of compiled kernels, exercised on a temporary copy of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import chaoscast

KERNEL_SOURCE = """
from chaoscast.backends.cpu.kernels.jit import kernel

@kernel
def double_value(value):
    return 2 * value
"""
SCRIPT = """
from chaoscast.backends.cpu.kernels.probe import double_value
assert (double_value(21), double_value(0.25)) == (42, 0.5)
print(len(double_value.stats.cache_hits))
"""


@pytest.fixture
def kernel_directory(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(
        Path(chaoscast.__file__).parent, tmp_path / "chaoscast", ignore=ignored
    )
    (package / "backends/cpu/kernels/probe.py").write_text(KERNEL_SOURCE)
    return package / "backends/cpu/kernels"


def count_cache_hits(root):
    """Call two specializations of the kernel in a new process."""
    environment = os.environ | dict.fromkeys(["PYTHONPATH", "HOME", "XDG_CACHE_HOME"], str(root))
    environment.pop("NUMBA_CACHE_DIR", None)
    return int(subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment))


def test_read_only_installation_compiles_once_per_source_version(kernel_directory, tmp_path):
    (kernel_directory / "__pycache__").touch()  # a file, so that even root cannot write into it
    assert (count_cache_hits(tmp_path), count_cache_hits(tmp_path)) == (0, 2)
    with (kernel_directory / "simd.py").open("a") as other_source:
        other_source.write("# changed\n")
    assert count_cache_hits(tmp_path) == 0


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_corrupt_cache_file_is_recompiled_and_replaced(kernel_directory, tmp_path, suffix):
    count_cache_hits(tmp_path)
    for remaining_fraction in (0, 0.5):
        for path in kernel_directory.glob(f"__pycache__/*.{suffix}"):
            os.truncate(path, int(remaining_fraction * path.stat().st_size))
        assert (count_cache_hits(tmp_path), count_cache_hits(tmp_path)) == (0, 2)


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_unwritable_cache_file_is_skipped(kernel_directory, tmp_path, suffix):
    count_cache_hits(tmp_path)
    for path in list(kernel_directory.glob(f"__pycache__/*.{suffix}")):
        path.unlink()
        path.mkdir()  # even root can neither read nor replace it
    assert count_cache_hits(tmp_path) == 0
