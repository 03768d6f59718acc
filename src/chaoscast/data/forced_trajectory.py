"""Trajectories that keep their forcing when they are sliced."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chaoscast.data.dataset import FloatArray, flatten_rows
from chaoscast.data.lazy import is_stored

# From row indices to the scaled forcing, of shape (time, input).
ForcingFunction = Callable[[NDArray[np.intp]], FloatArray]


@dataclass(frozen=True, eq=False)
class ForcedTrajectory:
    """An array-like of ``values``. Its forcing extends past its last row."""

    values: Any
    evaluate_forcing: ForcingFunction
    rows: range

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return ForcedTrajectory(self.values[index], self.evaluate_forcing, self.rows[index])
        return self.values[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.values, dtype)

    def get_future_forcing(self, steps: NDArray[np.intp]) -> FloatArray:
        """Return the forcing of the rows after the last one, which are numbered from 0."""
        return self.evaluate_forcing(self.rows.stop + steps)


def get_forcing_values(trajectory: Any) -> FloatArray:
    """Return (time, input), with no inputs for an unforced trajectory."""
    if isinstance(trajectory, ForcedTrajectory):
        return trajectory.evaluate_forcing(np.array(trajectory.rows, np.intp))
    return np.empty((len(trajectory), 0))


def append_forcing_columns(trajectory: Any) -> FloatArray:
    """Return (time, column): the points, then the forcing."""
    if isinstance(trajectory, ForcedTrajectory):
        return np.hstack([flatten_rows(trajectory), get_forcing_values(trajectory)])
    return flatten_rows(trajectory)


def make_serializable(trajectory: Any) -> Any:
    """Return a worker's input to `append_forcing_columns`: a file reference, or else the rows."""
    if isinstance(trajectory, ForcedTrajectory):
        return trajectory if is_stored(trajectory.values) else append_forcing_columns(trajectory)
    return trajectory if is_stored(trajectory) else np.asarray(trajectory)


def replace_values(trajectory: Any, values: Any) -> Any:
    """Attach the trajectory's forcing to other values that end at the same row."""
    if not isinstance(trajectory, ForcedTrajectory):
        return values
    stop = trajectory.rows.stop
    return ForcedTrajectory(values, trajectory.evaluate_forcing, range(stop - len(values), stop))
