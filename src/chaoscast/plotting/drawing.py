"""Curves, space-time diagrams and maps in a common style."""

from __future__ import annotations  # otherwise inspect.signature evaluates the typing-only names

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from chaoscast.data.dataset import FloatArray, flatten_rows
from chaoscast.data.reading import Dims, SpacingLike, read_dataset
from chaoscast.data.time_axis import infer_spacing
from chaoscast.errors import ChaoscastError, require_choice, sanitize_text
from chaoscast.io.atomic import PathLike, replace_atomically

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The Okabe-Ito palette. Line styles cycle too, so that curves are distinguishable in grayscale.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_LINE_STYLES = ("-", "--", "-.", ":")
_MAX_PIXELS = 1500
Limits = tuple[float, float]


def escape_label(label: object) -> str:
    """Truncate a user's label, and escape the dollar signs that would start mathtext."""
    text = sanitize_text(str(label))
    return (text if len(text) <= 48 else text[:47] + "…").replace("$", r"\$")


def prepare_axes(ax: Axes | None, *labels: str, **scales: str) -> Axes:
    """Return ``ax``, or the current axes if it is None, with its x and y ``labels`` and scales."""
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.gca()
    ax.set(**dict(zip(("xlabel", "ylabel"), labels, strict=False)), **scales)
    return ax


def plot_curve(
    x: ArrayLike,
    y: ArrayLike,
    ax: Axes | None = None,
    band: tuple[ArrayLike, ArrayLike] | FloatArray | None = None,
    label: str | None = None,
    **style: str | float,
) -> Axes:
    """Plot a curve in the next color-blind-safe color and line style.

    Parameters
    ----------
    x, y : array_like of shape (n,)
        The coordinates of the curve.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on; by default the current axes.
    band : array_like of shape (2, n), optional
        The lower and upper bound of a shaded band.
    label : str, optional
        The legend entry.
    **style : str or float
        Properties of `matplotlib.lines.Line2D`, such as ``marker="o"``.

    Returns
    -------
    matplotlib.axes.Axes
    """
    ax = prepare_axes(ax)
    index = sum(line.get_gid() == "curve" for line in ax.lines)
    color, line_style = COLORS[index % len(COLORS)], _LINE_STYLES[index % len(_LINE_STYLES)]
    label = label and escape_label(label).lstrip("_")
    ax.plot(x, y, line_style, color=color, gid="curve", label=label, **style)  # type: ignore[arg-type]
    if band is not None:
        ax.fill_between(x, band[0], band[1], color=color, alpha=0.22, linewidth=0)
    if label:
        ax.legend(frameon=False)
    return ax


def plot_field(
    data: ArrayLike,
    ax: Axes | None = None,
    *,
    limits: Limits | None = None,
    label: str | None = None,
    dims: Dims = None,
    dt: float | None = None,
    spacing: SpacingLike = None,
) -> Axes:
    """Plot a space-time diagram of the first variable of the first trajectory. NaN is gray.

    Parameters
    ----------
    data : array_like, xarray or pandas object, or a list of them
        Trajectories of shape (time, *space). With several space axes, the middle line along the
        last axis is drawn.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on; by default the current axes.
    limits : tuple of float, optional
        The range of the color scale; by default symmetric about the mean.
    label : str, optional
        The color bar label; by default the name of the variable.
    dims : sequence of str, optional
        Axis names of an unlabeled array.
    dt, spacing : float, optional
        The time step and the grid spacing (or one per axis), if `data` has no coordinates.

    Returns
    -------
    matplotlib.axes.Axes
    """
    dataset = read_dataset(data, dims, dt, spacing, allow_nan=True).select_variable(0)
    rows, size, dt, dx = dataset.trajectories[0], dataset.shape[-1], dataset.dt, dataset.spacing[-1]
    lines = flatten_rows(rows[:: math.ceil(len(rows) / _MAX_PIXELS)])
    lines = lines.reshape(len(lines), -1, size)
    ax = prepare_axes(ax, "time" if dt else "sample", "x" if dx else "point")
    extent = 0, len(rows) * (dt or 1), 0, size * (dx or 1)
    label = label or dataset.get_variable_name(0)
    return _draw_image(ax, lines[:, lines.shape[1] // 2].T, extent, limits, label)


def plot_map(
    snapshot: ArrayLike,
    ax: Axes | None = None,
    *,
    limits: Limits | None = None,
    label: str | None = None,
) -> Axes:
    """Plot one two-dimensional snapshot. NaN is gray.

    Parameters
    ----------
    snapshot : array_like or xarray.DataArray of shape (y, x)
        The values. The axes show a DataArray's coordinates if they are uniform, else indices.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on; by default the current axes.
    limits : tuple of float, optional
        The range of the color scale; by default symmetric about the mean.
    label : str, optional
        The color bar label; by default the name of the DataArray.

    Returns
    -------
    matplotlib.axes.Axes
    """
    import xarray as xr

    if np.ndim(snapshot) != 2:
        raise ChaoscastError(f"snapshot has shape {np.shape(snapshot)}; expected two axes (y, x)")
    array = xr.DataArray(snapshot, dims=getattr(snapshot, "dims", ("y", "x")))
    extent: list[float] = []
    for coordinate in (array[dim].values for dim in array.dims[::-1]):
        coordinate = coordinate if infer_spacing(coordinate) else np.arange(len(coordinate))
        margin = (coordinate[-1] - coordinate[0]) / max(1, len(coordinate) - 1) / 2 or 0.5
        extent += [coordinate[0] - margin, coordinate[-1] + margin]
    ax = prepare_axes(ax, escape_label(array.dims[1]), escape_label(array.dims[0]))
    _draw_image(ax, array.values, extent, limits, label or array.name or "value")
    ax.set(xlim=sorted(extent[:2]), ylim=sorted(extent[2:]))
    return ax


def _draw_image(ax: Axes, values: Any, extent: Any, limits: Limits | None, label: object) -> Axes:
    from matplotlib import colormaps

    if limits is None:
        finite = values[np.isfinite(values)]
        center = float(finite.mean()) if finite.size else 0.0
        half_width = float(np.abs(finite - center).max(initial=0)) or 1.0
        limits = center - half_width, center + half_width
    colormap = colormaps["RdBu_r"].with_extremes(bad="0.6")
    image = ax.imshow(values, colormap, origin="lower", aspect="auto", extent=extent, clim=limits)
    ax.figure.colorbar(image, ax=ax, pad=0.02, label=escape_label(label))
    return ax


def save_figure(figure: Figure, path: PathLike, dpi: int = 110) -> None:
    """Write a figure atomically.

    Parameters
    ----------
    figure : matplotlib.figure.Figure
        The figure to write.
    path : str or path-like
        The output file. Its suffix, such as .png, .pdf or .svg, selects the format.
    dpi : int, default 110
        The resolution of raster output, in dots per inch.
    """
    suffix = Path(path).suffix.lower().lstrip(".")
    require_choice("the suffix of path", suffix, sorted(figure.canvas.get_supported_filetypes()))
    with replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format=suffix, dpi=dpi)
