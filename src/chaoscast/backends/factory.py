"""The back end that a user's arguments ask for."""

from typing import Any, Literal

from chaoscast.backends.base import Backend
from chaoscast.backends.cpu.engine import CPU
from chaoscast.backends.cuda.device import Device, open_cuda_device
from chaoscast.backends.cuda.engine import DeviceBackend
from chaoscast.backends.distributed import DistributedBackend
from chaoscast.errors import ChaoscastError, require_choice
from chaoscast.runtime.cluster import Cluster

DeviceName = Literal["cpu", "cuda"] | None


def select_backend(client: Any, device: DeviceName | Device) -> tuple[Backend, Cluster | None]:
    """The back end, and its cluster if it has one."""
    if device is not None and not isinstance(device, Device):
        require_choice("device", device, ("cpu", "cuda"))
    if device in (None, "cpu"):
        cluster = None if client is None else Cluster(client)
        return CPU if cluster is None else DistributedBackend(cluster), cluster
    if client is not None:
        raise ChaoscastError("a call runs on a cluster or on a GPU, not on both: omit client")
    return DeviceBackend(device if isinstance(device, Device) else open_cuda_device()), None
