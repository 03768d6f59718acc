"""Forecasts from a filter's states, scored against the observations that follow."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chaoscast.assimilation.observations import Observations
from chaoscast.backends.base import RolloutInputs
from chaoscast.data.dataset import FloatArray
from chaoscast.geometry.partition import IndexArray
from chaoscast.tuning.assimilator import Assimilator

_HELD_OUT_FRACTION, _MAX_HELD_OUT_ROWS, _SPIN_UP_ROWS, _START_COUNT = 0.2, 600, 100, 40


class Holdout(NamedTuple):
    training: list[Observations]
    record: Observations  # its first rows belong to the training data
    starts: IndexArray  # the index in ``record`` of each forecast's first row
    step_count: int
    scale: FloatArray  # (point,)

    @classmethod
    def split(
        cls, records: Sequence[Observations], correlation_time: int, scale: FloatArray
    ) -> Holdout:
        """Hold out the end of the longest record."""
        longest, *others = sorted(records, key=lambda x: len(x.values), reverse=True)
        length = len(longest.values)
        cut = length - max(2, min(int(_HELD_OUT_FRACTION * length), _MAX_HELD_OUT_ROWS))
        step_count = max(1, min(2 * correlation_time, (length - cut) // 2))
        first = max(0, cut - _SPIN_UP_ROWS)
        starts = np.unique(np.linspace(cut, length - step_count, _START_COUNT).astype(int)) - first
        training = [longest.select_rows(slice(cut)), *others]
        return cls(training, longest.select_rows(slice(first, None)), starts, step_count, scale)

    def measure_errors(self, forecasts: FloatArray) -> FloatArray:
        """The RMS errors (start, lead) at the observed values; NaN if a row has none."""
        truth = self.record.values[self.starts[:, None] + np.arange(self.step_count)]
        squares = np.minimum((np.nan_to_num(forecasts, nan=1e30) - truth) ** 2 / self.scale**2, 25)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return np.sqrt(np.nanmean(squares, axis=2))

    def forecast_from_filter(self, assimilator: Assimilator) -> tuple[FloatArray, FloatArray]:
        """The forecasts (start, lead, point), and the filtered row before each."""
        space, forcing = assimilator.problem.space, self.record.forcing
        states, rows = [], []
        for index, cycle in enumerate(assimilator.filter.run_cycles(self.record), 1):
            if index in self.starts:
                mean = cycle.state.ensemble.mean(axis=1, keepdims=True)
                states.append(space.advance_ensemble(mean, forcing[index - 1]))
                rows.append(cycle.mean)
        functions = tuple(forcing[start:].__getitem__ for start in self.starts if forcing.size)
        state = space.unpack_state(np.hstack(states), is_bounded=True)
        forecasts = space.engine.advance_state(state, self.step_count, RolloutInputs(functions))[0]
        return forecasts, np.array(rows)


def compute_holdout_loss(errors: FloatArray) -> float:
    """The logarithm of the RMS of errors (start, lead)."""
    finite = errors[np.isfinite(errors)]
    return 0.5 * float(np.log(np.mean(finite**2) + 1e-30)) if finite.size else 0.0
