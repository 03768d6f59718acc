"""Semi-implicit Euler steps with a factorized cyclic pentadiagonal matrix."""

from typing import NamedTuple

import numpy as np

from chaoscast.backends.cpu.kernels.jit import kernel
from chaoscast.backends.cpu.kernels.products import Array
from chaoscast.backends.cpu.kernels.simd import (
    create_loader,
    fma,
    get_register_width,
    store,
    zero_like,
)

# The solve is a dependency chain, so a second register hides the instruction latency.
_load_row = create_loader(2)
LANE_COUNT = 2 * get_register_width(np.float64)


class CyclicFactors(NamedTuple):
    """L U factors of the matrix without its last two rows and columns, and the border terms."""

    lower: Array  # (inner, 2) the first and second subdiagonals of L, negated
    upper: Array  # (inner, 3) 1 / diag(U), then the two superdiagonals times -1 / diag(U)
    border_points: Array  # column indices of the nonzeros in the last two rows
    border: Array  # (2, border point) the last two unknowns as a combination of those points
    correction: Array  # (inner, 2) contribution of the last two unknowns to the others


@kernel
def integrate_states(
    factors: CyclicFactors, flux_weight: float, forcing: Array, u: Array, substeps: int, out: Array
) -> None:
    """Advance u (point, lane), in place, and write out[lane, sample] every ``substeps`` steps."""
    point_count, inner_size = len(u), len(u) - 2
    lower, upper, border_points, border, correction = factors
    zero = zero_like(_load_row(u, (0, 0)))
    for sample in range(out.shape[1]):
        for _ in range(substeps):
            left, center = _load_row(u, (point_count - 1, 0)), _load_row(u, (0, 0))
            first = center
            lag1 = lag2 = zero
            for j in range(point_count):
                right = _load_row(u, (j + 1, 0)) if j + 1 < point_count else first
                # The difference of the two fluxes factorizes.
                value = fma(
                    (left - right) * flux_weight, left + center + right, center + forcing[j]
                )
                if j < inner_size:
                    value = fma(lag1, lower[j, 0], fma(lag2, lower[j, 1], value))
                store(u, (j, 0), value)
                left, center, lag1, lag2 = center, right, value, lag1
            lag1 = lag2 = zero
            for offset in range(inner_size):
                i = np.uintp(inner_size - 1 - offset)
                value = _load_row(u, (i, 0)) * upper[i, 0]
                lag1, lag2 = fma(lag1, upper[i, 1], fma(lag2, upper[i, 2], value)), lag1
                store(u, (i, 0), lag1)
            second_last = last = zero
            for k in range(len(border_points)):
                value = _load_row(u, (border_points[k], 0))
                second_last = fma(value, border[0, k], second_last)
                last = fma(value, border[1, k], last)
            for j in range(inner_size):
                value = fma(second_last, correction[j, 0], _load_row(u, (j, 0)))
                store(u, (j, 0), fma(last, correction[j, 1], value))
            store(u, (inner_size, 0), second_last)
            store(u, (inner_size + 1, 0), last)
        for lane in range(len(out)):
            for j in range(point_count):
                out[lane, sample, j] = u[j, lane]
