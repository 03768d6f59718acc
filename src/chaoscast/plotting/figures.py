"""Figures of the truth and a forecast: time series, space-time diagrams, maps, animations."""

import base64
import io
from typing import NamedTuple

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows
from chaoscast.plotting.drawing import Limits, escape_label, plot_curve, plot_field, plot_map

FIGURE_WIDTH = 5.2  # inches
_MAX_SERIES, _MAX_FRAMES = 4, 40
Panel = tuple[str, FloatArray, Limits]  # title, values (time, *space), color limits


class InlineImage(NamedTuple):
    caption: str
    subtype: str  # of the MIME type
    base64_data: str


def encode_figure(caption: str, figure: Figure) -> InlineImage:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=150, metadata={"Software": None})
    return InlineImage(caption, "png", base64.b64encode(buffer.getvalue()).decode())


class SegmentPlotter:
    """Draws one variable of two ``segments`` (truth, forecast) on the grid of ``truth``."""

    def __init__(self, truth: Dataset, segments: list, variable: int, show_error: bool) -> None:
        self._truth, self._show_error = truth, show_error
        self._pair = truth.replace_trajectories(segments).select_variable(variable)
        metadata, name = truth.metadata[0], truth.get_variable_name(variable)
        attrs = (metadata.variable_attrs or {}).get(name, getattr(metadata.labels, "attrs", {}))
        self._label = f"{name} ({attrs['units']})" if "units" in attrs else name
        # The color scale spans the whole truth, so that it is the same in every figure.
        self._center = float(truth.compute_pooled_moments()[0][variable])
        extremes = np.array([truth.column_statistics.low, truth.column_statistics.high])
        extremes = np.where(truth.grid.is_masked, self._center, extremes)
        extremes = np.split(extremes, truth.grid.variable_count, axis=1)[variable]
        self._half_width = float(np.abs(extremes - self._center).max())

    def _format_lead(self, row: int) -> str:
        dt = self._truth.dt
        return f"{(row + 1) * dt:.4g} {self._truth.time_units}" if dt else f"{row + 1} steps"

    def _build_panels(self, rows: slice) -> list[Panel]:
        """Return the panels for ``rows``: NaN where masked, and the middle plane of a 3-D grid."""
        pair, half_width = self._pair, self._half_width
        is_masked = pair.grid.is_masked.reshape(pair.shape)
        arrays = (flatten_rows(t[rows]).reshape(-1, *pair.shape) for t in pair.trajectories)
        truth, forecast = (np.where(is_masked, np.nan, array) for array in arrays)
        limits = self._center - half_width, self._center + half_width
        panels = [("truth", truth, limits), ("forecast", forecast, limits)]
        if self._show_error:
            error = forecast - truth
            limit = min(half_width, np.abs(error[np.isfinite(error)]).max(initial=0)) or half_width
            panels.append(("forecast − truth", error, (-limit, limit)))
        plane: tuple = (slice(None), *(size // 2 for size in pair.shape[:-2]))
        return [(title, values[plane], limits) for title, values, limits in panels]

    def draw_space_time(self, caption: str) -> InlineImage:
        panels, dt, spacing = self._build_panels(slice(None)), self._truth.dt, self._truth.spacing
        figure = Figure((FIGURE_WIDTH, 1.55 * len(panels) + 0.4), layout="constrained")
        axes = figure.subplots(len(panels), sharex=True)
        for ax, (title, values, limits) in zip(axes, panels, strict=True):
            plot_field(values, ax, limits=limits, label=self._label, dt=dt, spacing=spacing)
            ax.set_title(title, fontsize="medium", loc="left")
            ax.label_outer()
        return encode_figure(caption, figure)

    def draw_series(self, caption: str) -> InlineImage:
        truth, count = self._truth, min(self._pair.point_count, _MAX_SERIES)
        labels = (truth if truth.grid.variable_count == 1 else self._pair).get_column_labels()
        xlabel = f"time ({truth.time_units})" if truth.dt else "sample"
        figure = Figure((FIGURE_WIDTH, 1.3 * count + 1), layout="constrained")
        for column, ax in enumerate(figure.subplots(count, sharex=True, squeeze=False)[:, 0]):
            for name, rows in zip(("truth", "forecast"), self._pair.trajectories, strict=True):
                times = np.arange(1, len(rows) + 1) * (truth.dt or 1.0)
                plot_curve(times, flatten_rows(rows)[:, column], ax, label=None if column else name)
            ax.set(xlabel=xlabel, ylabel=escape_label(labels[column]))
            ax.label_outer()
        figure.axes[0].legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
        return encode_figure(caption, figure)

    def _build_map_figure(self, panels: list[Panel]) -> Figure:
        """Draw the first snapshot of each panel: in one column if the grid is wide, else in two."""
        import xarray as xr

        metadata, shape = self._truth.metadata[0], self._pair.shape[-2:]
        dims, is_wide = metadata.space_dims[-2:], shape[1] > 1.5 * shape[0]
        axes = zip(dims, map(metadata.get_coordinate, dims), shape, strict=True)
        coords = {dim: labels[:size] for dim, labels, size in axes if labels is not None}
        layout = (len(panels), 1) if is_wide else ((len(panels) + 1) // 2, 2)
        height = 1.45 * layout[0] + 0.6 if is_wide else 2.1 * layout[0] + 0.4
        figure = Figure((FIGURE_WIDTH, height), layout="constrained")
        for index, (title, values, limits) in enumerate(panels, 1):
            ax = figure.add_subplot(*layout, index)
            plot_map(xr.DataArray(values[0], coords, dims), ax, limits=limits, label=" ")
            ax.set_title(title, fontsize="medium", loc="left")
            if is_wide:
                ax.label_outer()
        return figure

    def draw_maps(self, is_end: bool) -> InlineImage:
        """Draw the last snapshot if ``is_end``, else the one at a third of the segment."""
        row = -1 if is_end else min(self._pair.lengths) // 3
        figure = self._build_map_figure(self._build_panels(slice(row, row + 1 or None)))
        figure.suptitle(escape_label(self._label), fontsize="medium")
        caption = f"After {self._format_lead(row)}."
        caption = "The last snapshot; only statistics can agree." if is_end else caption
        return encode_figure(caption + " Middle plane." * (len(self._pair.shape) > 2), figure)

    def draw_animation(self) -> InlineImage:
        from PIL import Image

        length = min(self._pair.lengths)
        stride = -(-length // _MAX_FRAMES)
        figure = self._build_map_figure(panels := self._build_panels(slice(0, length, stride)))
        canvas, frames = FigureCanvasAgg(figure), []
        images = [image for ax in figure.axes for image in ax.images]
        for index, lead in enumerate(map(self._format_lead, range(0, length, stride))):
            for image, (_, values, _) in zip(images, panels, strict=True):
                image.set_data(values[index])
            figure.suptitle(f"{escape_label(self._label)} after {lead}", fontsize="medium")
            canvas.draw()
            figure.set_layout_engine("none")  # all frames keep the layout of the first
            frames.append(Image.fromarray(np.array(canvas.buffer_rgba())[..., :3]))
        buffer = io.BytesIO()
        frames[0].save(buffer, "gif", save_all=True, append_images=frames[1:], duration=250, loop=0)
        data = base64.b64encode(buffer.getvalue()).decode()
        return InlineImage("Animation of the start of the first trajectory.", "gif", data)
