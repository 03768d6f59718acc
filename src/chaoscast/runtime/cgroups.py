"""Memory limits and CPU quotas of this process's Linux control groups (v1 and v2).

A limit on any ancestor applies too: SLURM sets it on the job, above the task's cgroup.
"""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROC_DIRECTORY = Path("/proc/self")


def read_memory_limit() -> float:
    """Return the lowest memory limit in bytes, or infinity if there is none."""
    limits = [
        int(token)
        for directory in _find_directories("memory")
        for token in _read_text(directory, "memory.max", "memory.limit_in_bytes").split()
        if token.isdecimal()  # "max" means unlimited
    ]
    return min(limits, default=math.inf)


def read_cpu_quota() -> float:
    """Return the lowest CPU quota in cores, possibly fractional, or infinity if there is none."""
    quotas = []
    for directory in _find_directories("cpu"):
        match _read_text(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us").split():
            case [quota, period] if quota.isdecimal():  # "max" (v2) and -1 (v1) mean unlimited
                quotas.append(int(quota) / int(period))
    return min(quotas, default=math.inf)


def _read_text(directory: Path, *file_names: str) -> str:
    """Concatenate the files that exist and are readable."""
    contents = []
    for name in file_names:
        try:
            contents.append((directory / name).read_text("utf-8", "surrogateescape"))
        except OSError:
            continue
    return "\n".join(contents)


def _find_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of the process's cgroup for ``controller`` and of its ancestors."""
    cgroup_paths = {}  # by file system type
    for line in _read_text(PROC_DIRECTORY, "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read_text(PROC_DIRECTORY, "mountinfo").splitlines():
        mount_fields, _, file_system_fields = line.partition(" - ")
        file_system, *_, mount_options = file_system_fields.split()
        is_mounted = file_system == "cgroup2" or controller in mount_options.split(",")
        if is_mounted and (cgroup := cgroup_paths.get(file_system)):
            # A container mounts only its subtree, which starts at mount_root.
            mount_root, mount_point = mount_fields.split()[3:5]
            yield Path(mount_point)
            for ancestor in (cgroup, *cgroup.parents):
                if ancestor.parent.is_relative_to(mount_root):
                    yield Path(mount_point, ancestor.relative_to(mount_root))
