"""The tasks that experiments share: simulation, training and scoring."""

import warnings
from collections import Counter
from functools import partial
from typing import Any, Literal

import numpy as np

import chaoscast as cc
from chaoscast.experiments.runner import cache_result, defer_call

Regime = Literal["first", "last"]  # the regime in which most trajectories begin, or end
Scores = dict[str, Any]
HISTORY_LENGTH = 32
HORIZON_COLUMNS = ("valid time", "spread over starts", "starts", "diverged", "valid to the end")

# Divergence and poor scaling ranges are results of an experiment, and are tabulated.
_ignore_warnings = partial(warnings.catch_warnings, action="ignore", category=cc.ChaoscastWarning)

simulate_system = cache_result(cc.KS.simulate)
fit_model = cache_result(cc.ESN.fit)
transfer_model = cache_result(cc.Model.transfer)


@defer_call
def slice_data(data: Any, *index: slice) -> Any:
    """Load ``data[index]`` into memory."""
    return data[index].load()


def compute_forecast(model: cc.Model, history: Any, step_count: int) -> Any:
    """Forecast at any grid spacing, as the transfer paper does after a change of L."""
    with _ignore_warnings():
        return model.forecast(history, step_count, check_spacing=False)


@defer_call
def compute_rollouts(model: cc.Model, truth: Any) -> Any:
    """Forecast from the start of each true trajectory, for its full length."""
    histories = [trajectory[:HISTORY_LENGTH] for trajectory in truth]
    return compute_forecast(model, histories, max(map(len, truth)))


def _find_segments(trajectories: list[Any], regime: Regime) -> tuple[list[Any], int]:
    """Return the segments in ``regime``, and the number of trajectories that change regime."""
    regimes, lengths = cc.find_regimes(trajectories), Counter[int]()
    for index, start, stop, label in regimes.segments:
        if start == 0 if regime == "first" else stop == len(trajectories[index]):
            lengths[label] += stop - start
    segments, margin = [], regimes.window
    for index, start, stop, label in regimes.segments:
        if label == lengths.most_common(1)[0][0]:
            end = stop - margin * (stop < len(trajectories[index]))
            segments.append(trajectories[index][start + margin * (start > 0) : end])
    return segments, len({segment.trajectory for segment in regimes.changes})


@defer_call
def select_regime(trajectories: Any, regime: Regime) -> list[Any]:
    """Return the segments in ``regime``, without a margin at each regime change."""
    return _find_segments(list(trajectories), regime)[0]


@cache_result
def compute_statistics(
    trajectories: Any, regime: Regime, with_dimension: bool = False, reference: Any = None
) -> Scores:
    """Return the spectrum, and optionally the correlation dimension, within one regime.

    Diverged trajectories are counted and excluded; if all diverged, the statistics are NaN. The
    dimension is fitted over the radii of the ``reference`` statistics.
    """
    first_nan = [np.flatnonzero(np.isnan(np.asarray(item[:, 0])))[:1] for item in trajectories]
    finite = [item for item, rows in zip(trajectories, first_nan, strict=True) if not rows.size]
    result: Scores = {"count": len(first_nan), "divergence_steps": np.concatenate(first_nan)}
    result |= dict.fromkeys(("regime_fraction", "change_count", "total", "total_error"), np.nan)
    result |= dict.fromkeys(("energy", "error"), np.full(len(trajectories[0][0]) // 2 + 1, np.nan))
    result |= dict.fromkeys(("dimension", "radii"), (np.nan, np.nan))
    if not finite:
        return result
    segments, result["change_count"] = _find_segments(finite, regime)
    spectrum = cc.power_spectrum(segments)
    result |= {"energy": spectrum.energy, "error": spectrum.error, "total": spectrum.total}
    result["total_error"] = np.ptp(spectrum.total_interval) / 2
    result["regime_fraction"] = spectrum.samples / sum(map(len, finite))
    if with_dimension:
        radii = reference["radii"] if reference and np.isfinite(reference["radii"]).all() else None
        with _ignore_warnings():
            fit = cc.correlation_dimension(segments, fit_range=radii, max_points=40_000)
        result |= {"dimension": [fit.value, np.ptp(fit.interval) / 2], "radii": fit.fitted_range}
    return result


@cache_result
def evaluate_horizon(model: cc.Model, truth: Any, step_count: int, **options: Any) -> Scores:
    """Run ``model.evaluate`` with ``options``. The result's "cells" match ``HORIZON_COLUMNS``."""
    options |= {"history": HISTORY_LENGTH, "check_spacing": False}
    with _ignore_warnings():
        result = model.evaluate(truth, step_count, **options)
    times = result.valid_times["model"]
    cells = [times.mean(), times.std(), len(times), result.diverged, result.censored]
    quantiles = np.quantile(result.errors["model"], [0.1, 0.5, 0.9], axis=0, method="nearest")
    return {"mean": times.mean(), "cells": cells, "lead": result.lead, "errors": quantiles}
