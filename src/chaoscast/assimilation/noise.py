"""Estimates of white observation noise that need no model."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chaoscast.data.dataset import FloatArray
from chaoscast.geometry.partition import IndexArray

MIN_NOISE = 0.005  # in standard deviations of the data; less is not worth a filter
_ORDERS = (1, 2, 4, 6, 8)
_MAX_SAMPLE_VALUES, _MIN_SAMPLE_COUNT = 2**16, 8
_NORMAL_MEDIAN = 0.6745  # of the absolute value of a standard normal variable
_MIN_FLATNESS, _MAX_UNSHARED_RATIO = 0.8, 0.6


class NoiseBound(NamedTuple):
    """For each variable. Both are NaN or False where too little is observed."""

    std: FloatArray  # an upper bound, within sampling error
    is_white: NDArray[np.bool_]  # whether the spectrum is flat at that level, as that of noise is


@cache
def _get_difference_weights(order: int) -> FloatArray:
    weights = np.array([(-1) ** k * math.comb(order, k) for k in range(order + 1)], float)
    return weights / np.linalg.norm(weights)


@cache
def _get_difference_matrix(size: int) -> FloatArray:
    weights = _get_difference_weights(_ORDERS[-1])
    return np.array(
        [np.pad(weights, (i, size - len(weights) - i)) for i in range(size - len(weights) + 1)]
    )


def measure_roughness(rows: Any) -> float:
    """An upper bound on the noise in the last rows of a complete trajectory, in microseconds."""
    tail = np.asarray(rows[-24:])
    if len(tail) > _ORDERS[-1] + 2:
        lines = tail.reshape(len(tail), -1)
        lines = lines[:, :: lines.shape[1] // 32 + 1]
    elif tail.ndim > 1 and tail.shape[-1] > _ORDERS[-1] + 2:
        lines = tail.reshape(-1, tail.shape[-1])[-8:, :64].T
    else:
        return 0.0
    differences = _get_difference_matrix(len(lines)) @ lines
    return math.sqrt(np.vdot(differences, differences) / differences.size)


def compute_differences(lines: FloatArray, order: int) -> FloatArray:
    """Divided differences of consecutive finite values in lines (line, position).

    They annihilate polynomials below ``order``, and keep the variance of white noise.
    """
    line, position = np.nonzero(np.isfinite(lines))
    values, window = lines[line, position], np.arange(order + 1)
    starts = np.flatnonzero(line[order:] == line[: max(0, len(line) - order)])[:, None]
    if len(values) == lines.size:
        return values[starts + window] @ _get_difference_weights(order)
    starts = starts[:: len(starts) // 4096 + 1]
    nodes = position[starts + window].astype(float)
    if len(nodes) >= 16 * _MIN_SAMPLE_COUNT:  # the densest windows contain the least signal
        is_dense = (spans := nodes[:, -1] - nodes[:, 0]) <= np.quantile(spans, 0.4)
        nodes, starts = nodes[is_dense], starts[is_dense]
    weights = 1 / (nodes[:, :, None] - nodes[:, None] + np.eye(order + 1)).prod(axis=2)
    return np.vecdot(weights, values[starts + window]) / np.linalg.norm(weights, axis=1)


def _estimate_std(differences: FloatArray) -> float:
    """The RMS value without outliers."""
    if len(differences) < _MIN_SAMPLE_COUNT:
        return math.nan
    magnitudes = np.abs(differences)
    inliers = magnitudes[magnitudes <= 3.5 * np.median(magnitudes) / _NORMAL_MEDIAN]
    return math.sqrt(np.mean(inliers**2))


def _bound_by_other_columns(rows: FloatArray) -> FloatArray:
    """The part of each column's changes that the others do not share, as noise is not shared."""
    changes = np.diff(rows[np.isfinite(rows).all(axis=1)][:4096], axis=0)
    count, norms = rows.shape[1], np.linalg.norm(changes, axis=0) + 1e-300
    if len(changes) < 5 * count + 20:
        return np.full(count, np.inf)
    precision = np.linalg.inv((changes / norms).T @ (changes / norms) + 1e-12 * np.eye(count))
    return norms / np.sqrt(2 * (len(changes) - count) * np.diag(precision))


def bound_noise(
    records: Sequence[FloatArray], variables: IndexArray, shape: tuple[int, ...] | None
) -> NoiseBound:
    """The smallest high-order difference in time, or along an axis of a grid of ``shape``.

    ``records`` are (time, sensor), and ``variables`` has the variable of each sensor.
    """
    count = int(variables.max()) + 1
    bound = NoiseBound(np.full(count, np.nan), np.zeros(count, bool))
    longest = sorted(records, key=len, reverse=True)[:16]
    for variable in np.unique(variables):
        columns = np.flatnonzero(variables == variable)
        budget = _MAX_SAMPLE_VALUES // len(longest) // min(count, 16)
        series = columns[:: math.ceil(len(columns) * min(len(longest[0]), 512) / max(budget, 512))]
        groups = [[x[-max(512, budget // len(series)) :, series].T for x in longest]]
        step = math.ceil(len(longest[0]) * len(columns) / budget)
        for axis, size in enumerate(shape or ()):
            snapshots = (x[::step, columns].reshape(-1, *shape or ()) for x in longest)
            groups.append([np.moveaxis(x, axis + 1, -1).reshape(-1, size) for x in snapshots])
        for group in groups:
            levels = np.array(
                [
                    _estimate_std(np.concatenate([compute_differences(x, order) for x in group]))
                    for order in _ORDERS
                ]
            )
            levels = levels[np.isfinite(levels)]
            if levels.size and not bound.std[variable] <= levels.min():
                bound.std[variable] = levels.min()
                is_flat = len(levels) == len(_ORDERS) and levels[-1] > _MIN_FLATNESS * levels[-2]
                bound.is_white[variable] = is_flat and levels[-1] > 0.6 * levels[-3]
    if 1 < count == len(variables):
        unshared = _bound_by_other_columns(longest[0])
        is_lower = unshared < _MAX_UNSHARED_RATIO * bound.std
        bound.std[is_lower], bound.is_white[is_lower] = unshared[is_lower], False
    return bound
