"""Memory limits and CPU quotas, read from mock cgroup and proc directories."""

import math
import os
from contextlib import nullcontext

import pytest

import chaoscast as cc
from chaoscast.runtime import cgroups, memory, threads

V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def mock_cgroups(tmp_path, monkeypatch):
    """Write /proc/self/cgroup, the mounts as {directory: (root, controllers)}, and limit files."""

    def write_files(membership, mounts, files):
        lines = ["22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"]
        for directory, (root, controllers) in mounts.items():
            source = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 cgroup2 rw"
            lines.append(f"30 22 0:26 {root} {tmp_path / directory} rw shared:4 - {source}")
        files = files | {"proc/cgroup": membership, "proc/mountinfo": "\n".join(lines)}
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(cgroups, "PROC_DIRECTORY", tmp_path / "proc")
    monkeypatch.setattr(memory, "get_limit", memory.get_limit.__wrapped__)
    monkeypatch.setattr(threads, "_get_cpu_quota", cgroups.read_cpu_quota)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return write_files


def test_v2_limits_of_a_slurm_job_apply_to_its_tasks(mock_cgroups):
    files = {
        "v2/slurm/memory.max": 900_000_000,
        "v2/slurm/cpu.max": "800000 100000",
        "v2/slurm/job_7/memory.max": 500_000_000,
        "v2/slurm/job_7/cpu.max": "250000 100000",
        "v2/slurm/job_7/task_0/memory.max": "max",
        "v2/slurm/job_7/task_0/cpu.max": "max 100000",
        "v2/slurm/job_8/memory.max": 1000,
    }
    mock_cgroups("0::/slurm/job_7/task_0", {"v2": ("/", "")}, files)
    assert memory.get_limit() == 500_000_000
    assert threads.get_thread_count() == 3
    with pytest.raises(cc.ChaoscastError, match=r"the limit is 0\.4 GB"):
        cc.KS().simulate(2_000_000)


def test_v1_controllers_have_separate_hierarchies(mock_cgroups):
    files = {
        "memory/memory.limit_in_bytes": V1_UNLIMITED,
        "memory/slurm/job_7/memory.limit_in_bytes": 500_000_000,
        "memory/slurm/job_7/step_0/memory.limit_in_bytes": V1_UNLIMITED,
        "memory/batch/memory.limit_in_bytes": 1000,
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 100_000,
        "cpu/batch/cpu.cfs_quota_us": 200_000,
        "cpu/batch/cpu.cfs_period_us": 50_000,
    }
    mounts = {"memory": ("/", "memory"), "cpu": ("/", "cpu,cpuacct"), "unified": ("/", "")}
    membership = "5:memory:/slurm/job_7/step_0\n4:cpu,cpuacct:/batch\n3:cpuset:/other\n0::/"
    mock_cgroups(membership, mounts, files)
    assert (memory.get_limit(), threads.get_thread_count()) == (500_000_000, 4)


@pytest.mark.parametrize(
    ("membership", "root", "expected"),
    [
        ("/docker/abc", "/docker/abc", 700),
        ("/docker/abc/worker", "/docker/abc", 300),
        ("/", "/", 700),
        ("/unrelated", "/docker/abc", 700),
    ],
)
def test_a_container_mounts_only_its_subtree(mock_cgroups, membership, root, expected):
    files = {"v2/memory.max": 700, "v2/worker/memory.max": 300}
    mock_cgroups(f"0::{membership}", {"v2": (root, "")}, files)
    assert memory.get_limit() == expected


def test_a_fractional_quota_gives_one_thread(mock_cgroups):
    mock_cgroups("0::/", {"v2": ("/", "")}, {"v2/cpu.max": "20000 100000"})
    assert threads.get_thread_count() == 1


def test_a_quota_limits_blas_in_large_operations(mock_cgroups, monkeypatch):
    mock_cgroups("0::/", {"v2": ("/", "")}, {"v2/cpu.max": "400000 100000"})
    monkeypatch.setattr(threads, "limit_blas_threads", nullcontext)
    with threads.limit_blas_for_work(1e12) as count:
        assert count == 4


def test_a_platform_without_cgroups_has_no_limits(mock_cgroups):
    assert cgroups.read_memory_limit() == cgroups.read_cpu_quota() == math.inf
    assert threads.get_thread_count() == 64
