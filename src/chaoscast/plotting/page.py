"""The HTML report of a comparison, with inline images. The templates escape all text."""

import warnings
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from chaoscast.diagnostics.attractor_comparison import AttractorComparison
from chaoscast.diagnostics.dataset_comparison import DatasetComparison
from chaoscast.plotting import plots
from chaoscast.plotting.drawing import escape_label
from chaoscast.plotting.figures import FIGURE_WIDTH, InlineImage, SegmentPlotter, encode_figure

_MAX_VARIABLES = 4
Chart = tuple[str, Axes]  # caption, axes


@cache
def get_template_environment() -> Environment:
    """Return the Jinja environment of the package's templates."""
    loader = PackageLoader("chaoscast.plotting")
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)


def render_report(comparison: DatasetComparison) -> str:
    """Render the self-contained HTML page."""

    def encode_charts(charts: Iterator[Chart]) -> list[InlineImage]:
        return [encode_figure(caption, ax.figure) for caption, ax in charts]  # type: ignore[arg-type]

    valid_steps = int(comparison.valid_steps.max(initial=0))
    length = max(20 * comparison.statistics.correlation_time, 3 * valid_steps)
    # A constant forecast leaves logarithmic axes empty, and the font may lack a label's glyph.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        overview = [*_draw_trajectories(comparison, length)]
        overview += encode_charts(_draw_scores(comparison, length))
        curves = [encode_charts(_draw_curves(comparison, s)) for s in comparison.sections]
    template = get_template_environment().get_template("page.html")
    return template.render(comparison=comparison, overview=overview, curves=curves)


def _create_axes() -> Axes:
    return Figure((FIGURE_WIDTH, 3.5), layout="constrained").subplots()


def _draw_trajectories(comparison: DatasetComparison, length: int) -> Iterator[InlineImage]:
    """Draw the first and the last ``length`` rows of the first trajectory, for each variable."""
    truth, is_grid = comparison.truth, comparison.statistics.is_grid
    pair = truth.trajectories[0], comparison.forecast.trajectories[0]
    aligned = comparison.pairs[0] if comparison.pairs else pair
    spans = [("The start of the first trajectory.", [rows[:length] for rows in aligned], False)]
    if min(map(len, pair)) > 2 * length:
        spans += [("Its end, where only statistics can agree.", [t[-length:] for t in pair], True)]
    for variable in range(min(truth.grid.variable_count, _MAX_VARIABLES)):
        for caption, segments, is_end in spans:
            plotter = SegmentPlotter(truth, segments, variable, aligned is not pair and not is_end)
            if not is_grid or len(truth.shape) == 1:
                yield plotter.draw_space_time(caption) if is_grid else plotter.draw_series(caption)
            else:
                yield plotter.draw_maps(is_end)
                yield from [] if is_end or variable else [plotter.draw_animation()]


def _draw_scores(comparison: DatasetComparison, length: int) -> Iterator[Chart]:
    """Draw the error growth over ``length`` steps, the ensemble scores and the regimes."""
    if comparison.errors:
        length, threshold = min(length, *map(len, comparison.errors)), comparison.metric.threshold
        errors = np.array([curve[:length] for curve in comparison.errors])
        lead, ax = comparison.step * np.arange(1.0, length + 1), _create_axes()
        plots.plot_error_growth(lead, errors, ax, threshold=threshold, units=comparison.units)
        yield "Median error, its 80% band over the trajectories, and the valid-time threshold.", ax
    if scores := comparison.ensemble:
        yield "The ensemble's CRPS; lower is better.", plots.plot_ensemble(scores, _create_axes())
        coverage = f"The 90% band contains {np.nanmean(scores.coverage):.0%} of the true values."
        ax = plots.plot_ensemble(scores, _create_axes(), crps=False)
        yield f"A calibrated spread equals the error. {coverage}", ax
    if comparison.regimes.count > 1:
        names = [f"{side} {index}" for side, index in comparison.sources]
        yield "Regimes.", plots.plot_regimes(comparison.regimes, _create_axes(), rows=names)


def _draw_curves(comparison: DatasetComparison, section: AttractorComparison) -> Iterator[Chart]:
    """Draw each curve of ``section`` for the truth and the forecast on shared axes."""
    truth = comparison.truth
    is_table = truth.point_count > 1 and not comparison.statistics.is_grid
    value = "standardised value" if is_table else escape_label(section.variable)
    lag = f"lag ({truth.time_units if truth.dt else 'samples'})"
    distance = "distance" if truth.spacing[-1] else "distance (points)"
    plot_sum, dimensions = partial(plots.plot_dimension, slopes=False), section.dimensions
    charts: list[tuple[str, Any, tuple[Any, ...], str | None]] = [
        ("Power spectrum.", plots.plot_spectrum, section.spectra, None),
        ("Isotropic spectrum.", plots.plot_spectrum, section.isotropic_spectra, "shell $|k|$"),
        ("Distribution of values.", plots.plot_distribution, section.distributions, value),
        ("Correlation in time.", plots.plot_correlation, section.time_correlations, lag),
        ("Correlation in space.", plots.plot_correlation, section.space_correlations, distance),
        ("Correlation sum: the fraction of pairs within each radius.", plot_sum, dimensions, None),
        ("Its local slope; the bar is the fit.", plots.plot_dimension, dimensions, None),
    ]
    for caption, plot, pair, xlabel in charts:
        if pair:
            ax = plot(pair[1], plot(pair[0], _create_axes(), label="truth"), label="forecast")
            ax.set_xlabel(xlabel or ax.get_xlabel())
            yield caption, ax
