"""The ensemble Kalman smoother, as a backward recursion over the filter's transforms."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from chaoscast.assimilation.filter import Cycle, EnsembleFilter
from chaoscast.data.dataset import FloatArray

_MAX_BUFFER_VALUES, _MIN_BUFFER_LENGTH = 2**24, 48


class Estimate(NamedTuple):
    mean: FloatArray  # (time, point)
    std: FloatArray | None  # (time, point)


class _Link(NamedTuple):
    """The part of a ``Cycle`` that the backward pass reads."""

    mean: FloatArray
    anomalies: FloatArray
    weights: FloatArray
    transform: FloatArray
    memory: float
    span: FloatArray | None


def smooth_cycles(
    ensemble_filter: EnsembleFilter, cycles: Iterable[Cycle], damping: float, has_std: bool
) -> Estimate:
    """Estimate each row from all observations.

    A later observation's influence is multiplied by ``damping`` at each step back, which limits
    spurious correlations; 0 gives the filter's own estimate. Memory is bounded: a long record is
    smoothed in overlapping parts.
    """
    point_count, member_count = (
        ensemble_filter.space.point_count,
        ensemble_filter.settings.member_count,
    )
    link_size = member_count * (point_count + member_count * ensemble_filter.patches.count)
    capacity = max(_MIN_BUFFER_LENGTH, _MAX_BUFFER_VALUES // link_size)
    links, parts = list[_Link](), list[FloatArray]()
    for cycle in cycles:
        if len(links) == capacity:
            count = capacity - min(capacity // 3, 400)
            parts.append(_run_backward(ensemble_filter, links, damping, has_std)[:, :count])
            del links[:count]
        (weights, transform), moments = cycle.analysis, (cycle.mean, cycle.anomalies)
        links.append(_Link(*moments, weights[..., :1], transform, cycle.memory, cycle.span))
    result = np.concatenate([*parts, _run_backward(ensemble_filter, links, damping, has_std)], 1)
    return Estimate(result[0], np.sqrt(np.maximum(result[1], 0)) if has_std else None)


def _run_backward(
    ensemble_filter: EnsembleFilter, links: list[_Link], damping: float, has_std: bool
) -> FloatArray:
    """The smoothed means, and with ``has_std`` the variances: (moment, time, point)."""
    patches, identity = ensemble_filter.patches, np.eye(ensemble_filter.settings.member_count)
    result = np.empty((1 + has_std, len(links), len(links[0].mean)))
    # The smoothed mean and covariance, in the coordinates of the analysis anomalies.
    weights, covariance = np.zeros_like(links[0].weights), np.tile(identity, (patches.count, 1, 1))
    for index, link in reversed(list(enumerate(links))):
        result[0, index] = link.mean + patches.combine_points(link.anomalies, weights)[:, 0]
        gain, span = damping * link.memory, link.span
        weights = gain * (link.weights + link.transform @ weights)
        if span is not None:  # the future depends on the past only through the forecast state
            weights = span @ (span.T @ weights)
        if has_std:
            result[1, index] = patches.compute_variances(link.anomalies, covariance)
            change = link.transform @ covariance @ link.transform.mT - identity
            if span is not None:
                change = span @ (span.T @ change @ span) @ span.T
            # Inflation stands partly for model error (memory²), and partly for sampling error (1).
            covariance = identity + damping * gain * change
    return result
