"""A CUDA device, or a device of any array API library."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from chaoscast.errors import ChaoscastError

_MAX_LAUNCH_BOUND_COST = 2e7  # multiply-adds in a step; a larger one hides its launch latency


class Device:
    """``xp`` is the library's namespace, and ``handle`` one of its devices."""

    def __init__(self, xp: Any, handle: Any = None) -> None:
        self.xp, self._handle = xp, handle

    def copy_to_device(self, values: Any, dtype: DTypeLike | None = None) -> Any:
        return self.xp.asarray(np.array(values, dtype, order="C"), device=self._handle)

    def copy_to_host(self, values: Any) -> NDArray[Any]:
        return np.array(np.from_dlpack(values))

    def multiply_groups(self, inputs: Any, weights: Any) -> Any:
        """(lane, group, output), from (lane, group, input) and (group, output, input)."""
        product = self.xp.permute_dims(inputs, (1, 0, 2)) @ self.xp.matrix_transpose(weights)
        return self.xp.permute_dims(product, (1, 0, 2))

    def configure_loop(self, step_cost: float) -> Device:
        """This device, set up for a closed loop of ``step_cost`` multiply-adds a step."""
        return self

    def capture_graph(self, run_steps: Callable[[], None]) -> Callable[[], None]:
        """Speed up a function that does the same operations on the same arrays at every call."""
        return run_steps


class _CudaDevice(Device):
    def copy_to_device(self, values: Any, dtype: DTypeLike | None = None) -> Any:
        return self.xp.asarray(np.asarray(values, dtype, order="C"))

    def copy_to_host(self, values: Any) -> NDArray[Any]:
        return np.asarray(self.xp.asnumpy(values))

    def configure_loop(self, step_cost: float) -> Device:
        return _CudaGraphDevice(self.xp) if step_cost < _MAX_LAUNCH_BOUND_COST else self


class _CudaGraphDevice(_CudaDevice):
    """Replays many steps with one launch."""

    def __init__(self, xp: Any) -> None:
        super().__init__(xp)
        self._dot = xp.ReductionKernel("T x, T w", "T y", "x * w", "a + b", "y = a", "0", "dots")

    def multiply_groups(self, inputs: Any, weights: Any) -> Any:
        """Without cuBLAS, which CuPy does not call during graph capture."""
        return self._dot(inputs[:, :, None, :], weights, axis=3)

    def capture_graph(self, run_steps: Callable[[], None]) -> Callable[[], None]:
        cuda = self.xp.cuda
        # The graph keeps the addresses of its temporary arrays, so they need their own pool.
        pool, call_count, graph = cuda.MemoryPool(), 0, None

        def launch_graph() -> None:
            nonlocal call_count, graph
            call_count += 1
            if call_count == 1:  # compiles the kernels
                return run_steps()
            if graph is None:
                with cuda.using_allocator(pool.malloc), cuda.Stream(non_blocking=True) as stream:
                    stream.begin_capture()
                    try:
                        run_steps()
                    finally:
                        graph = stream.end_capture()
            graph.launch()

        return launch_graph


def open_cuda_device() -> Device:
    """The current CUDA device, or an error that says what is missing."""
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except ImportError as error:
        message = "the device cuda needs CuPy: install the cuda12 or cuda13 extra"
        raise ChaoscastError(message) from error
    except RuntimeError as error:
        raise ChaoscastError(f"the device is cuda, and there is no usable GPU ({error})") from error
    return _CudaDevice(cupy)
