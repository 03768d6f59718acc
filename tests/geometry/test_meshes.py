"""Points in no order: detection of their neighbors, their partition, and models fitted on them."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from designs import GOOD_SHARED, SMALL
from scipy.ndimage import gaussian_filter
from scipy.spatial.distance import cdist

import chaoscast as cc
from chaoscast.data.meshing import attach_mesh
from chaoscast.data.reading import read_dataset
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.geometry.grid import Grid
from chaoscast.geometry.mesh import Mesh
from chaoscast.geometry.partition import get_partition
from chaoscast.tuning.proposals import propose_candidates

PERMUTATION = np.random.default_rng(0).permutation(64)
CLUSTERED = SMALL.but(
    input_layout="local",
    input_width=1.5,
    passthrough=True,
    normalize=True,
    tiling=cc.Tiling(size=7, halo=20, shared=False, boundary="fixed"),
)


def infer_mesh(data):
    return attach_mesh(read_dataset(data)).grid.mesh


def list_candidates(data):
    return propose_candidates({}, DataStatistics(attach_mesh(read_dataset(data))))


def assert_is_ring(indices):
    assert set(np.diff(indices) % len(indices)) in ({1}, {len(indices) - 1})


@pytest.fixture(scope="module")
def stations():
    """Advected red noise at 150 of the points of a plane, in random order."""
    rng = np.random.default_rng(0)
    values = gaussian_filter(rng.normal(size=(1200, 24, 24)), (0, 1.5, 1.5), mode="wrap")
    for row in range(1, len(values)):
        values[row] = 0.3 * values[row] + 0.95 * np.roll(values[row - 1], 1, axis=1)
    y, x = np.divmod(rng.permutation(14 * 14)[:150], 14)
    coords = {"x": ("station", x), "y": ("station", y)}
    return xr.DataArray(values[:, y, x], coords, ("time", "station"))


def test_ordered_or_unrelated_points_get_no_mesh(ks):
    line, rng = ks[0, :2000], np.random.default_rng(0)
    lorenz = cc.Lorenz96().simulate(1000, 0.05).values
    angles = np.arange(64) * 2 * np.pi / 64
    cases = {
        "labeled": line,
        "bare": line.values,
        "short": line.values[:50],
        "stretched": line.assign_coords(x=np.arange(64) ** 1.5),
        "descending": line[:, ::-1],
        "ring": line.assign_coords(lat=("x", np.sin(angles)), lon=("x", np.cos(angles))),
        "meridian": line.rename(x="lon").assign_coords(lon=(np.degrees(angles) + 90) % 360),
        "weakly correlated": lorenz,
        "concatenated": np.hstack([lorenz, lorenz + 0.1]),
        "white noise": rng.normal(size=(500, 40)),
        "random walks": rng.normal(size=(500, 40)).cumsum(axis=0),
        "constant": np.ones((100, 40)),
    }
    assert [name for name, data in cases.items() if infer_mesh(data)] == []


def test_shuffled_ring_is_recovered(ks):
    shuffled = ks[0, :2000, PERMUTATION]
    bare, angles = shuffled.values, PERMUTATION * 2 * np.pi / 64
    unlabeled = xr.DataArray(bare, dims=("time", "sensor"))
    noise = 0.1 * np.random.default_rng(0).normal(size=bare.shape)
    for data in (
        shuffled,
        bare,
        bare + noise,
        list(bare.reshape(100, 20, 64)),
        unlabeled.assign_coords(x=("sensor", PERMUTATION)),
        unlabeled.assign_coords(x=("sensor", np.cos(angles)), y=("sensor", np.sin(angles))),
        unlabeled.assign_coords(lon=("sensor", np.degrees(angles))),
        pd.DataFrame(bare, columns=[f"s{index**2}" for index in range(64)]),
    ):
        assert_is_ring(PERMUTATION[infer_mesh(data).order])
        (candidate,) = list_candidates(data)
        assert (candidate.tiling.shared, candidate.tiling.boundary) == (True, "periodic")
    assert list_candidates(shuffled) == list_candidates(ks[0, :2000])


def test_shuffled_numbering_is_an_order_only_if_data_agrees(ks):
    lorenz = cc.Lorenz96(64).simulate(2000, 0.05).values[:, PERMUTATION]
    assert_is_ring(PERMUTATION[infer_mesh(pd.DataFrame(lorenz, columns=PERMUTATION)).order])
    identifiers = np.random.default_rng(1).permutation(64)
    table = pd.DataFrame(ks.values[0, :2000][:, PERMUTATION], columns=identifiers)
    assert_is_ring(PERMUTATION[infer_mesh(table).order])


def test_model_on_shuffled_line_equals_ordered_model(ks, tmp_path):
    esn, ordered = GOOD_SHARED.but(size=100, noise=0.0, ridge=1e-2, precision="double"), ks[0, :800]
    shuffled = ordered[:, PERMUTATION]
    expected = esn.fit(ordered).forecast(ordered, 10)
    esn.fit(shuffled).save(tmp_path / "model.nc")
    model = cc.load(tmp_path / "model.nc")
    xr.testing.assert_allclose(model.forecast(shuffled, 10), expected[:, PERMUTATION], atol=1e-6)
    xr.testing.assert_allclose(model.forecast(ordered, 10), expected, atol=1e-6)
    bare = model.forecast(shuffled.values, 10)
    np.testing.assert_allclose(bare, expected[:, PERMUTATION], atol=1e-6)
    adapted = model.transfer(shuffled.values[:200], 1e6)
    np.testing.assert_allclose(adapted.forecast(shuffled.values, 10), bare, atol=1e-2)
    with pytest.raises(cc.ChaoscastError, match="tied to its points"):
        model.forecast(shuffled.values[:, :32], 10)
    with pytest.raises(cc.ChaoscastError, match="coordinates"):
        model.transfer(ordered.assign_coords(x=2 * ordered.x), 1.0)


@pytest.mark.parametrize(("size", "halo"), [(1, 3), (7, 20), (10, 0), (64, 150), (150, 0)])
def test_clusters_predict_every_point_and_read_nearest_points(size, halo):
    positions = np.random.default_rng(0).normal(size=(150, 2))
    grid = Grid((150,), 2, mesh=Mesh.from_positions(positions))
    partition = get_partition(cc.Tiling(size, halo, False, "fixed"), grid)
    windows = partition.build_windows()
    outputs = windows[:, partition.predicted_inputs]
    np.testing.assert_array_equal(outputs[partition.owner_tile, partition.output_index], range(300))
    for tile, window in enumerate(windows[:, : size + halo]):
        distances = cdist(positions, positions[partition.owner_tile[:150] == tile]).min(axis=1)
        assert set(window[window < 150]) == set(np.argsort(distances)[: size + halo])


def test_correlations_find_nearby_stations(stations):
    mesh, positions = infer_mesh(stations.values), np.column_stack([stations.x, stations.y])
    nearest = np.argsort(cdist(mesh.positions, mesh.positions))[:, 1:5]
    assert np.linalg.norm(positions[nearest] - positions[:, None], axis=2).mean() < 1.6


def test_neighbors_cross_date_line_and_pole():
    latitudes = np.repeat([90.0, 60, 30, 0], 12)
    longitudes = np.tile(np.arange(-180.0, 180, 30), 4)
    coords = {"lat": ("cell", latitudes), "lon": ("cell", longitudes)}
    values = np.random.default_rng(0).normal(size=(100, 48))
    data = xr.DataArray(values, coords, ("time", "cell"))
    assert 47 in infer_mesh(data).find_nearest_points(np.array([36]), 3)
    assert np.isfinite(CLUSTERED.fit(data).forecast(data, 3)).all()


@pytest.mark.parametrize("has_coordinates", [True, False])
def test_stations_are_forecast_from_their_neighbors(stations, has_coordinates, tmp_path):
    data = (stations if has_coordinates else stations.drop_vars(["x", "y"])).copy()
    data[:, 5] = np.nan
    assert [x.tiling.shared for x in list_candidates(data) if x.tiling != "single"] == [False]
    model = CLUSTERED.fit(data[:1000])
    errors = model.evaluate(data[1000:], 1).median_errors
    assert errors["model"][0] < 0.7 * errors["persistence"][0]
    model.save(tmp_path / "model.nc")
    forecast = cc.load(tmp_path / "model.nc").forecast(data.values, 5)
    np.testing.assert_array_equal(forecast, model.forecast(data, 5))


def test_unstructured_mesh_refuses_symmetries(stations):
    with pytest.raises(cc.ChaoscastError, match="shared=True; expected shared=False"):
        cc.ESN(tiling=cc.Tiling(shared=True)).fit(stations)
    with pytest.raises(cc.ChaoscastError, match="reflection is True"):
        CLUSTERED.but(reflection=True).fit(stations)


@pytest.mark.parametrize(
    "entry", [[[0], [1]], [0, 1, 2], [[0], [1], [-1]], [[0], [1], [2**40]], [[0.5]] * 3, [[]] * 3]
)
def test_damaged_mesh_is_refused(entry):
    grid = Grid((3,), mesh=Mesh.from_order(np.array([2, 0, 1])))
    entries = json.loads(json.dumps(grid.to_json()))
    assert Grid.from_json(entries) == grid
    with pytest.raises(cc.ChaoscastError, match="mesh does not fit"):
        Grid.from_json(entries | {"mesh": entry})
