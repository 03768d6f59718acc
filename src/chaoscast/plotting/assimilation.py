"""Observations, their estimate and its band, at one point."""

from __future__ import annotations  # otherwise inspect.signature evaluates the typing-only names

from typing import TYPE_CHECKING, Any

import numpy as np

from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows
from chaoscast.data.reading import Dims, read_dataset
from chaoscast.errors import ChaoscastError, require_integer
from chaoscast.plotting.drawing import escape_label, plot_curve, prepare_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BAND_WIDTH = 1.645  # standard deviations to each side: 90%


def _read_first_trajectory(dataset: Dataset) -> tuple[Any, FloatArray]:
    """The times and the rows, without the gaps that have split them."""
    parts = [
        x for x in zip(dataset.origins, dataset.trajectories, strict=True) if not x[0].trajectory
    ]
    rows, axis = np.concatenate([flatten_rows(x) for _, x in parts]), dataset.metadata[0].time_axis
    if axis is None or axis.times.dtype.kind in "Om":
        origin = axis and axis.compute_offsets_from(axis)
        return np.arange(len(rows)) * (dataset.dt or 1) if origin is None else origin, rows
    return axis.times, rows


def plot_assimilation(
    observations: Any,
    field: Any,
    std: Any = None,
    ax: Axes | None = None,
    *,
    point: int | None = None,
    dims: Dims = None,
    dt: float | None = None,
) -> Axes:
    """Plot the observations at one point against time, with the estimate and its 90% band.

    Parameters
    ----------
    observations : array, xarray or pandas object, or None
        What ``Model.assimilate`` has read, on the same grid as ``field``.
    field, std : array, xarray or pandas object
        What it has returned. Of several trajectories, the first is shown.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on; by default the current axes.
    point : int, optional
        The index in a flattened snapshot. By default, the point with the most observations.
    dims, dt : optional
        The axis names and time step of bare arrays, as in ``ESN.fit``.

    Returns
    -------
    matplotlib.axes.Axes
    """
    dataset = read_dataset(field, dims, dt, name="the field", allow_nan=True)
    (times, rows), series = _read_first_trajectory(dataset), {}
    for name, data in {"observations": observations, "std": std}.items():
        if data is not None:
            other = read_dataset(
                data, dims, dt, name=name, allow_nan=True, reference=dataset.schema
            )
            if other.grid != dataset.grid:
                raise ChaoscastError(f"{name} has grid {other.grid}; expected {dataset.grid}")
            series[name] = _read_first_trajectory(other)
    if point is None:
        point = int(np.isfinite(series.get("observations", (times, rows))[1]).sum(axis=0).argmax())
    point = require_integer("point", point, 0, dataset.point_count - 1)
    labels = dataset.get_column_labels()
    is_named = dataset.point_count == 1 or len(dataset.axis_labels.columns) == dataset.point_count
    label = labels[point] if is_named else dataset.describe_point(point)
    ax, band = prepare_axes(ax, "time", escape_label(label)), None
    if "std" in series:
        width = _BAND_WIDTH * series["std"][1][:, point]
        band = rows[:, point] - width, rows[:, point] + width
    if "observations" in series:
        observed_times, values = series["observations"]
        ax.plot(observed_times, values[:, point], ".", color="0.25", markersize=3, label="observed")
    return plot_curve(times, rows[:, point], ax, band, "estimate" + ", 90% band" * bool(band))
