"""A plot function for each result class."""

from __future__ import annotations  # otherwise inspect.signature evaluates the typing-only names

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from chaoscast.data.dataset import FloatArray
from chaoscast.plotting.drawing import COLORS, escape_label, plot_curve, prepare_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from chaoscast.diagnostics.correlations import Correlation
    from chaoscast.diagnostics.dimension import Dimension
    from chaoscast.diagnostics.distribution import Distribution
    from chaoscast.diagnostics.ensemble_scores import EnsembleScores
    from chaoscast.diagnostics.evaluation import Evaluation
    from chaoscast.diagnostics.lyapunov import LyapunovSpectrum
    from chaoscast.diagnostics.regimes import Regimes
    from chaoscast.diagnostics.spectrum import Spectrum
    from chaoscast.tuning.transfer_curve import TransferCurve


def _mask_nonpositive(values: FloatArray) -> FloatArray:
    """Replace by NaN the values that a logarithmic axis cannot show."""
    return np.where((values > 0) & np.isfinite(values), values, np.nan)


def plot_error_growth(
    lead: FloatArray,
    errors: FloatArray,
    ax: Axes | None = None,
    *,
    label: str | None = None,
    threshold: float | None = None,
    units: str = "steps",
) -> Axes:
    """Plot the median error against lead time, with a band from the 10th to the 90th percentile.

    Parameters
    ----------
    lead : ndarray of shape (lead,)
        The lead times, in `units`.
    errors : ndarray of shape (start, lead) or (lead,)
        The normalized errors.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on; by default the current axes.
    label : str, optional
        The legend entry.
    threshold : float, optional
        The error at which to draw a horizontal line.
    units : str, default "steps"
        The name of the time unit, for the axis label.

    Returns
    -------
    matplotlib.axes.Axes
    """
    ax = prepare_axes(ax, f"lead time ({units})", "normalised error", yscale="log")
    quantiles = np.quantile(np.atleast_2d(errors), [0.1, 0.5, 0.9], axis=0, method="nearest")
    low, median, high = _mask_nonpositive(quantiles)
    plot_curve(lead, median, ax, (low, high), label)
    if threshold is not None:
        ax.axhline(threshold, color="0.4", linewidth=0.8)
    return ax


def plot_evaluation(evaluation: Evaluation, ax: Axes | None = None) -> Axes:
    """Plot the error growth of a model and of its baselines.

    Parameters
    ----------
    evaluation : Evaluation
        The result of `Model.evaluate`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on; by default the current axes.

    Returns
    -------
    matplotlib.axes.Axes
    """
    ax = prepare_axes(ax)
    for name, errors in evaluation.errors.items():
        plot_error_growth(evaluation.lead, errors, ax, label=name, units=evaluation.units)
    ax.set_ylim(top=min(ax.get_ylim()[1], 10))
    return ax


def plot_ensemble(scores: EnsembleScores, ax: Axes | None = None, *, crps: bool = True) -> Axes:
    """Plot ensemble scores against lead time.

    Parameters
    ----------
    scores : EnsembleScores
        The result of `ensemble_scores`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on; by default the current axes.
    crps : bool, default True
        If True, plot the CRPS of the ensemble, of one member and of climatology. If False, plot
        the spread and the error of the ensemble mean.

    Returns
    -------
    matplotlib.axes.Axes
    """
    ylabel = "CRPS / σ" if crps else "RMS / σ"
    ax = prepare_axes(ax, f"lead time ({scores.units})", ylabel, yscale="log")
    curves = {"spread": scores.spread, "error of the mean": scores.error}
    if crps:
        curves = {"ensemble": scores.crps, "one member": scores.member_crps}
        curves["climatology"] = scores.climatology_crps
    for label, values in curves.items():
        plot_curve(scores.lead, _mask_nonpositive(values), ax, label=label)
    return ax


def plot_transfer_curve(curve: TransferCurve, ax: Axes | None = None) -> Axes:
    """Plot the mean valid time, with its standard error, against the amount of new data.

    Parameters
    ----------
    curve : TransferCurve
        The result of `Model.transfer_curve`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on; by default the current axes.

    Returns
    -------
    matplotlib.axes.Axes
    """
    ax = prepare_axes(ax, "new snapshots", f"valid time ({curve.units})", xscale="log")
    for label, times in curve.valid_times.items():
        mean, error = times.mean(axis=1), times.std(axis=1) / math.sqrt(times.shape[1])
        plot_curve(curve.amounts, mean, ax, (mean - error, mean + error), label, marker="o")
    ax.set_xticks(curve.amounts, [f"{amount:,}" for amount in curve.amounts])
    ax.set_xticks([], minor=True)
    ax.set_ylim(bottom=0)
    return ax


def plot_spectrum(spectrum: Spectrum, ax: Axes | None = None, *, label: str | None = None) -> Axes:
    """Plot the energy of the modes k > 0 with its 95% band, down to 1e-8 of the maximum.

    Parameters
    ----------
    spectrum : Spectrum
        The result of `power_spectrum`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on; by default the current axes.
    label : str, optional
        The legend entry.

    Returns
    -------
    matplotlib.axes.Axes
    """
    ax = prepare_axes(ax, "mode number $k$", "energy $e_k$", xscale="log", yscale="log")
    energy = spectrum.energy
    modes = np.arange(1, 2 + np.flatnonzero(energy[1:] >= 1e-8 * energy[1:].max())[-1])
    band = _mask_nonpositive(spectrum.interval[:, modes])
    return plot_curve(modes, _mask_nonpositive(energy[modes]), ax, band, label)


def plot_distribution(
    distribution: Distribution, ax: Axes | None = None, *, label: str | None = None
) -> Axes:
    """Plot the probability density with its 95% band, on a logarithmic axis.

    Parameters
    ----------
    distribution : Distribution
        The result of `value_distribution`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on; by default the current axes.
    label : str, optional
        The legend entry.

    Returns
    -------
    matplotlib.axes.Axes
    """
    ax = prepare_axes(ax, "value", "probability density", yscale="log")
    density = _mask_nonpositive(distribution.density.value)
    band = np.maximum(distribution.density.interval, density / 10)
    return plot_curve(distribution.centres, density, ax, band, label)


def plot_correlation(
    correlation: Correlation, ax: Axes | None = None, *, label: str | None = None
) -> Axes:
    """Plot an autocorrelation function with its 95% band.

    Parameters
    ----------
    correlation : Correlation
        The result of `time_correlation` or `space_correlation`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on; by default the current axes.
    label : str, optional
        The legend entry.

    Returns
    -------
    matplotlib.axes.Axes
    """
    ax = prepare_axes(ax, "lag", "correlation")
    ax.axhline(0, color="0.8", linewidth=0.8)
    return plot_curve(correlation.lag, correlation.value, ax, correlation.interval, label)


def plot_dimension(
    dimension: Dimension, ax: Axes | None = None, *, label: str | None = None, slopes: bool = True
) -> Axes:
    """Plot the curve behind a correlation dimension, at the radii with at least 30 pairs.

    Parameters
    ----------
    dimension : Dimension
        The result of `correlation_dimension`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on; by default the current axes.
    label : str, optional
        The legend entry.
    slopes : bool, default True
        If True, plot the local slopes, with the fitted dimension as a bar over its range. If
        False, plot the correlation sum.

    Returns
    -------
    matplotlib.axes.Axes
    """
    radii = dimension.radii[mask := dimension.counts >= 30]
    if not slopes:
        ax = prepare_axes(ax, "radius", "correlation sum", xscale="log", yscale="log")
        return plot_curve(radii, dimension.correlation_sum[mask], ax, label=label)
    ax = prepare_axes(ax, "radius", "local slope", xscale="log")
    color = plot_curve(radii, dimension.local_slopes[mask], ax, label=label).lines[-1].get_color()
    if not math.isnan(dimension.value):
        ax.fill_between(dimension.fitted_range, *dimension.interval, color=color, alpha=0.22, lw=0)
        ax.plot(dimension.fitted_range, [dimension.value] * 2, color=color, linewidth=2.5)
    return ax


def plot_lyapunov(spectrum: LyapunovSpectrum, ax: Axes | None = None) -> Axes:
    """Plot the convergence of each Lyapunov exponent with averaging time.

    Parameters
    ----------
    spectrum : LyapunovSpectrum
        The result of `lyapunov_spectrum`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on; by default the current axes.

    Returns
    -------
    matplotlib.axes.Axes
    """
    ax = prepare_axes(ax, "averaging time", "Lyapunov exponent")
    ax.axhline(0, color="0.8", linewidth=0.8)
    for history in spectrum.history.T:
        plot_curve(spectrum.times, history, ax)
    return ax


def plot_regimes(regimes: Regimes, ax: Axes | None = None, *, rows: Sequence[str] = ()) -> Axes:
    """Plot a horizontal bar for each trajectory, colored by regime.

    Parameters
    ----------
    regimes : Regimes
        The result of `find_regimes`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on; by default the current axes.
    rows : sequence of str, optional
        The name of each trajectory; by default its index.

    Returns
    -------
    matplotlib.axes.Axes
    """
    ax = prepare_axes(ax, "sample", "trajectory")
    for regime, kind in enumerate(regimes.kinds):
        indices, starts, stops, _ = np.array([s for s in regimes.segments if s.regime == regime]).T
        color = COLORS[(regime + 2) % len(COLORS)]
        ax.barh(indices, stops - starts, left=starts, color=color, label=f"{regime}: {kind}")
    ax.locator_params("y", nbins=12, steps=None, integer=True)
    if rows:
        labels: dict[float, str] = dict(enumerate(map(escape_label, rows)))
        ax.yaxis.set_major_formatter(lambda y, _: labels.get(y, ""))
    ax.invert_yaxis()
    ax.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=3)
    return ax
