"""What latitudes and longitudes imply about the axes of a grid."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from chaoscast.geometry.grid import Coordinate

_MAX_GAP_RATIO = 1.5  # of the wrap-around gap to the largest interior gap of a periodic axis


def convert_to_radians(coordinate: Coordinate) -> NDArray[np.float64]:
    values = coordinate.values.astype(np.float64)
    return values if coordinate.units.lower().startswith("rad") else np.radians(values)


def compute_unit_vectors(latitude: Coordinate, longitude: Coordinate) -> NDArray[np.float64]:
    """Return the points on the unit sphere, with x, y and z on a new last axis."""
    phi, theta = convert_to_radians(latitude), convert_to_radians(longitude)
    return np.stack([np.cos(phi) * np.cos(theta), np.cos(phi) * np.sin(theta), np.sin(phi)], -1)


def select_geographic(coordinates: Sequence[Coordinate], axis: int) -> dict[str, Coordinate]:
    """Return the finite latitude and longitude that vary along ``axis``, by kind."""
    return {
        x.kind: x
        for x in coordinates
        if x.kind in ("latitude", "longitude")
        and axis in x.axes
        and np.isfinite(x.values).all()
        and np.ptp(x.values, x.axes.index(axis)).any()
    }


def infer_periodicity(coordinates: Sequence[Coordinate], axis: int) -> bool | None:
    """Return whether ``axis`` circles the globe, or None if it has no geographic coordinate."""
    by_kind = select_geographic(coordinates, axis)
    latitude, longitude = by_kind.get("latitude"), by_kind.get("longitude")
    if longitude is None:
        return False if latitude else None
    if latitude and latitude.axes == longitude.axes:  # a curvilinear grid, or a transect
        points = compute_unit_vectors(latitude, longitude)
    else:
        equator = longitude._replace(values=np.zeros(longitude.values.shape))
        points = compute_unit_vectors(equator, longitude)
    points = np.moveaxis(points, longitude.axes.index(axis), 0)
    gaps = np.linalg.norm(np.roll(points, -1, axis=0) - points, axis=-1).reshape(len(points), -1)
    is_closed = gaps[-1] <= _MAX_GAP_RATIO * gaps[:-1].max(axis=0) + 1e-9
    return len(points) > 2 and bool(is_closed.all())
