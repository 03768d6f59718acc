"""A tendency's linear operators on one grid: Fourier symbols, and sparse stencils."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from chaoscast.backends.base import Array
from chaoscast.geometry.grid import Grid
from chaoscast.models.tendency import Factor, Family, TendencyModel


class Operators:
    """Periodic axes without a mask are transformed, and the others use stencils."""

    def __init__(
        self,
        grid: Grid,
        family: Family,
        is_periodic: tuple[bool, ...],
        bandwidths: tuple[float, ...],
        aspects: tuple[float, ...],
        is_padded: bool,
    ) -> None:
        from scipy.fft import next_fast_len

        self.shape = shape = () if family == "table" else grid.shape
        self._family, self._is_periodic, self._aspects = family, is_periodic, aspects
        self._is_masked = grid.is_masked.reshape(-1, math.prod(shape)).any(axis=0)
        can_transform = family != "lattice" and not grid.mask
        self.axes = tuple(i for i in range(len(shape)) if is_periodic[i] and can_transform)
        self.is_modal = bool(shape) and len(self.axes) == len(shape)
        working_shape, modes = list(shape), [np.arange(size) for size in shape]
        for axis in self.axes:
            size = shape[axis]
            low, high = -((size - 1) // 2), size // 2
            if family == "spectral":
                high = min(-low, math.floor(bandwidths[axis] * size + 1e-9))
                low = -high
                if self.is_modal:
                    unpadded = min(size, next_fast_len(2 * high + 2, True))
                    padded = next_fast_len(3 * high + 1, True)
                    working_shape[axis] = padded if is_padded else unpadded
            modes[axis] = np.arange(0 if axis == self.axes[-1] else low, high + 1)
        self.working_shape = tuple(working_shape)
        self._modes = [x.ravel() for x in np.meshgrid(*modes, indexing="ij")]
        self.mode_count = math.prod(map(len, modes))
        self._stencils: dict[tuple[int, ...], Any] = {}

    def get_spectrum_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(n // 2 + 1 if (i,) == self.axes[-1:] else n for i, n in enumerate(shape))

    def index_modes(self, shape: tuple[int, ...]) -> Array:
        """The index of each retained mode in the flat spectrum of a grid."""
        index = np.ravel_multi_index(
            self._modes or [np.zeros(1, int)], self.get_spectrum_shape(shape) or (1,), "wrap"
        )
        return index.astype(np.uintp)

    def find_mean_mode(self) -> Array:
        return ~np.any(self._modes, axis=0)

    def compute_symbol(self, factor: Factor) -> Array:
        """The factor's operator along the transformed axes, for each mode."""
        symbol, laplacian = np.ones(self.mode_count, complex), np.zeros(self.mode_count)
        for axis in self.axes:
            k = 2 * np.pi / self.shape[axis] * self._modes[axis]
            first, second = (
                (k, k**2) if self._family == "spectral" else (np.sin(k), 2 - 2 * np.cos(k))
            )
            symbol *= (1j * first) ** (factor.orders[axis] % 2) * (-second) ** (
                factor.orders[axis] // 2
            )
            laplacian -= second / self._aspects[axis] ** 2
        return symbol / np.where(laplacian, laplacian, np.inf) if factor.is_nonlocal else symbol

    def _find_neighbors(self, axis: int, direction: int) -> Array:
        """Each cell's neighbor, or the cell itself beside a wall or a mask."""
        cells = np.arange(math.prod(self.shape))
        position = list(np.unravel_index(cells, self.shape))
        position[axis] = position[axis] + direction
        neighbors = np.ravel_multi_index(
            position, self.shape, "wrap" if self._is_periodic[axis] else "clip"
        )
        return np.where(self._is_masked[neighbors], cells, neighbors)

    def locate_walls(self, axis: int) -> Array:
        """1 for a cell that lacks a neighbor along an axis, and otherwise 0."""
        neighbors = np.array([self._find_neighbors(axis, direction) for direction in (-1, 1)])
        return (neighbors == np.arange(neighbors.shape[1])).any(axis=0).astype(float)

    def build_stencil(self, factor: Factor) -> Any:
        """The factor's operator along the other axes as a sparse matrix, or None."""
        orders = tuple(0 if axis in self.axes else x for axis, x in enumerate(factor.orders))
        if any(orders) and orders not in self._stencils:
            from scipy.sparse import eye_array

            stencil = identity = eye_array(math.prod(self.shape), format="csr")
            for axis, order in enumerate(orders):
                left, right = (identity[self._find_neighbors(axis, x)] for x in (-1, 1))
                if self._family == "lattice":
                    steps = [right if order > 0 else left] * abs(order)
                else:
                    steps = [left + right - 2 * identity] * (order // 2)
                    steps += [(right - left) / 2] * (order % 2)
                for step in steps:
                    stencil = step @ stencil
            self._stencils[orders] = stencil
        return self._stencils.get(orders)


_get_cached_operators = lru_cache(4)(Operators)


def get_operators(model: TendencyModel, grid: Grid) -> Operators:
    geometry = model.family, model.is_periodic, model.bandwidths, model.aspects
    return _get_cached_operators(grid, *geometry, model.scheme.is_padded)
