"""Periodic boundaries and shared tiles are proposed only where there is evidence for them."""

import numpy as np
import pytest
import xarray as xr
from scipy.ndimage import gaussian_filter

import chaoscast as cc
from chaoscast.data.reading import read_dataset
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.tuning.proposals import propose_candidates


def simulate_advection(shape, shifts=1, row_count=1200):
    """Red noise on a torus, moved along the last axis by ``shifts`` points for each latitude."""
    noise = np.random.default_rng(0).normal(size=(row_count, *shape))
    values = gaussian_filter(noise, (0, 1, 1), mode="wrap")
    sources = (np.arange(shape[1]) - np.broadcast_to(shifts, shape[0])[:, None]) % shape[1]
    for row in range(1, row_count):
        values[row] += 0.9 * np.take_along_axis(values[row - 1], sources, 1)
    return xr.DataArray(values, dims=("time", "y", "x"))


def compute_statistics(data):
    return DataStatistics(read_dataset(data))


def list_tilings(data):
    candidates = propose_candidates({}, compute_statistics(data))
    return [x.tiling for x in candidates if isinstance(x.tiling, cc.Tiling)]


@pytest.mark.parametrize(
    ("longitudes", "expected"),
    [
        (np.arange(16) * 22.5, "periodic"),
        ((np.arange(16) * 22.5 + 180) % 360, "periodic"),
        (np.arange(16) * 5.0, "fixed"),
        (np.arange(16) * 20.0, "fixed"),
        ((np.arange(16) * 5.0 + 330) % 360, "fixed"),
    ],
)
def test_coordinates_override_periodic_data(longitudes, expected):
    data, latitudes = simulate_advection((12, 16), row_count=100), np.linspace(-55, 55, 12)
    assert compute_statistics(data).boundaries == ("periodic", "periodic")
    indexed = data.rename(y="lat", x="lon").assign_coords(lat=latitudes, lon=longitudes)
    lon, lat = np.meshgrid(longitudes, latitudes)
    curvilinear = data.assign_coords(lat=(("y", "x"), lat), lon=(("y", "x"), lon))
    for labeled in (indexed, curvilinear):
        assert compute_statistics(labeled).boundaries == ("fixed", expected)


def test_shared_cycle_does_not_make_a_region_periodic():
    region = simulate_advection((24, 32))[:, :12, :16]
    cycle = 5 * np.sin(np.arange(len(region)) / 60)[:, None, None]
    amplitudes = np.where(np.arange(12) == 6, 0.3, 1.0)[:, None]
    assert compute_statistics(region + amplitudes * cycle).boundaries == ("fixed", "fixed")


def test_tiles_are_shared_only_where_dynamics_are_homogeneous():
    # A slow cycle makes the record short relative to its correlation time.
    cycle = np.sin(np.arange(1200) / 300)[:, None, None]
    assert [x.shared for x in list_tilings(simulate_advection((12, 16)) + cycle)] == [True]
    jets = simulate_advection((12, 16), np.repeat([1, -1], 6))
    assert [x.shared for x in list_tilings(jets + cycle)] == [False]


def test_white_noise_is_no_evidence_of_symmetry():
    noise = np.random.default_rng(0).normal(size=(1000, 24))
    assert not any(x.shared for x in list_tilings(noise))


@pytest.mark.parametrize("row_count", [200, 2000])
@pytest.mark.parametrize(("system", "dt"), [(cc.KS(), 0.25), (cc.Lorenz96(), 0.05)])
def test_homogeneous_systems_share_periodic_tiles(system, dt, row_count):
    (tiling,) = list_tilings(system.simulate(row_count, dt))
    assert (tiling.shared, tiling.boundary) == (True, "periodic")
