"""The reservoir step on the array API.

States are (lane, group, node) and windows are (lane, group, input). A step neither reads a value
back nor joins arrays, so it can be captured in a CUDA graph.
"""

from typing import Any

import numpy as np

from chaoscast.backends.cuda.device import Device
from chaoscast.data.dataset import FloatArray
from chaoscast.models.parameters import ModelParameters
from chaoscast.models.reservoir import mark_squared_nodes


class DeviceReservoir:
    """The weights of some ``groups`` on a device; for inputs in a basis, if one is given."""

    def __init__(
        self,
        device: Device,
        parameters: ModelParameters,
        input_count: int,
        input_basis: FloatArray | None,
        groups: slice,
    ) -> None:
        reservoir, dtype = parameters.reservoir, parameters.settings.dtype
        upload, weights = device.copy_to_device, reservoir.input_weights[groups]
        self._block_inputs = None
        if input_basis is not None:
            weights = reservoir.build_input_matrices(input_count) @ input_basis
        elif reservoir.block_starts.size:
            weights = weights[..., 0]
            self._block_inputs = upload(reservoir.compute_block_inputs(input_count))
        sources = reservoir.compute_sources()[groups]
        sources = sources + reservoir.size * np.arange(len(sources))[:, None, None]
        self._input_weights, self._bias = (
            upload(weights, dtype),
            upload(reservoir.bias[groups], dtype),
        )
        self._sources = upload(np.moveaxis(sources, 2, 0).ravel())
        self._recurrent = upload(np.moveaxis(reservoir.recurrent_weights[groups], 2, 0), dtype)
        self._is_squared = upload(mark_squared_nodes(parameters.settings, reservoir.size))
        self._leak = reservoir.leak

    def update_states(self, device: Device, states: Any, windows: Any) -> tuple[Any, Any]:
        """The next states, and their features."""
        xp, lane_count = device.xp, states.shape[0]
        if self._block_inputs is None:
            total = device.multiply_groups(windows, self._input_weights) + self._bias
        else:
            total = xp.take(windows, self._block_inputs, axis=2) * self._input_weights + self._bias
        sources = xp.take(xp.reshape(states, (lane_count, -1)), self._sources, axis=1)
        sources = xp.reshape(sources, (lane_count, *self._recurrent.shape))
        updated = xp.tanh(total + xp.sum(sources * self._recurrent, axis=1))
        if self._leak != 1:
            updated = self._leak * updated + (1 - self._leak) * states
        return updated, xp.where(self._is_squared, updated * updated, updated)
