"""Synthetic training rows that teach a bounded model to leave its bounds.

Data never shows what follows several steps at an extreme, so a clipped rollout would often stay
there.
"""

from typing import Any

import numpy as np

from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows
from chaoscast.data.forced_trajectory import replace_values
from chaoscast.data.scaling import Scaling
from chaoscast.models.parameters import ModelParameters

_HELD_STEP_COUNTS = (6, 20, 1000)
_MAX_ROWS = 5000
# The rows would spoil a more precise model, or one that cannot tell them from a passing extreme.
_MIN_NOISE, _MIN_WASHOUT = 0.005, 10


def hold_at_extremes(
    template: Any, rows: FloatArray, scaling: Scaling, step_count: int
) -> list[FloatArray]:
    """The template's rows twice, ending at the row with the largest and with the smallest value."""
    scaled, is_held = scaling.scale_values(rows), np.arange(len(template))[::-1, None] < step_count
    indices = scaled.max(axis=1).argmax(), scaled.min(axis=1).argmin()
    return [np.where(is_held, rows[index], flatten_rows(template)) for index in indices]


def add_recovery_rows(parameters: ModelParameters, dataset: Dataset) -> Dataset:
    """Append trajectories whose only target, after steps at an extreme, is the mean."""
    settings = parameters.settings
    is_excluded = parameters.base or parameters.physics or dataset.cluster
    is_harmless = settings.noise >= _MIN_NOISE and settings.washout >= _MIN_WASHOUT
    is_first_fit = parameters.trajectory_count == 0  # a transfer's data lacks the true extremes
    if is_excluded or not (
        settings.bounded and settings.tiling == "single" and is_harmless and is_first_fit
    ):
        return dataset
    source = max(dataset.trajectories, key=len)
    rows, template = flatten_rows(source[-_MAX_ROWS:]), source[: settings.washout + 2]
    trajectories = []
    for step_count in _HELD_STEP_COUNTS:
        for values in hold_at_extremes(template, rows, parameters.scaling, step_count + 1):
            values[-1] = rows.mean(axis=0)
            trajectories.append(replace_values(template, values.reshape(-1, *dataset.shape)))
    return dataset.replace_trajectories([*dataset.trajectories, *trajectories])
