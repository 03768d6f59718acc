"""A linear system that a small model fits almost exactly."""

import numpy as np
import xarray as xr
from designs import SMALL

LINEAR = SMALL.but(
    passthrough=True, ridge=1e-6, input_scale=1e-3, size=30, washout=2, spectral_radius=0.01
)
POINT_COUNT = 24
TIMES, X = np.arange(40) / 4, np.arange(POINT_COUNT) / 2


def simulate_advection(seed, forcing):
    """u <- 0.9 u(x - 1) + forcing, for a forcing that broadcasts to (time, x)."""
    rows = [np.random.default_rng(seed).normal(size=POINT_COUNT)]
    for forcing_row in np.broadcast_to(forcing, (len(TIMES), POINT_COUNT))[:-1]:
        rows.append(0.9 * np.roll(rows[-1], 1) + forcing_row)
    return xr.DataArray(rows, {"time": TIMES, "x": X})
