"""Error metrics, and the time for which a forecast's error stays below a threshold."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from chaoscast.data.alignment import align_trajectories, require_same_grid
from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows, iterate_blocks
from chaoscast.data.reading import Dims, SpacingLike, drop_member_dim, read_dataset
from chaoscast.data.scaling import Scaling
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.errors import ChaoscastError, require_choice, require_number

ErrorDefinition = Literal["rmse", "tutorial", "relative-l2"]
TimeUnits = Literal["time", "steps", "lyapunov"]
_DEFAULT_THRESHOLDS = {"rmse": 0.5, "tutorial": 0.4, "relative-l2": 0.1}


def get_area_weights(dataset: Dataset) -> float | FloatArray:
    """Return each point's weight in a score: its area, or 0 if masked. The mean weight is 1."""
    if dataset.weights is None and not dataset.grid.mask:
        return 1.0
    weights = ~dataset.grid.is_masked * (1.0 if dataset.weights is None else dataset.weights)
    return weights / weights.mean()


@dataclass(frozen=True)
class ErrorMetric:
    """An error definition, and the threshold above which a forecast is invalid."""

    definition: str
    threshold: float
    scale: float | FloatArray  # σ, as a scalar or per point
    weights: float | FloatArray = 1.0  # of each point's squared error, with mean 1

    @classmethod
    def from_definition(
        cls, definition: str, threshold: float | None, scale: float | None, truth: Dataset
    ) -> ErrorMetric:
        """Validate the arguments, and estimate σ from ``truth`` if ``scale`` is None."""
        require_choice("definition", definition, _DEFAULT_THRESHOLDS)
        threshold = _DEFAULT_THRESHOLDS[definition] if threshold is None else threshold
        threshold = require_number("threshold", threshold, greater_than=0)
        if definition == "relative-l2":
            return cls(definition, threshold, 1.0, get_area_weights(truth))
        sigma = (
            _estimate_scale(truth)
            if scale is None
            else require_number("scale", scale, greater_than=0)
        )
        return cls(definition, threshold, sigma, get_area_weights(truth))

    def compute_errors(self, truth: FloatArray, forecast: FloatArray) -> FloatArray:
        """Return the error of each row of (..., point); infinite for a row with NaN."""
        with np.errstate(all="ignore"):
            gain, norm = np.sqrt(self.weights), truth.shape[-1]
            difference = (forecast - truth) / (self.scale / gain)
            squares = np.einsum("...p,...p", difference, difference)
            if self.definition == "relative-l2":
                norm = np.einsum("...p,...p", gain * truth, gain * truth)
            errors = np.where(squares == 0, 0, np.sqrt(squares / norm))
        return np.where(np.isnan(errors), np.inf, errors)

    def compute_trajectory_errors(self, truth: NDArray[Any], forecast: NDArray[Any]) -> FloatArray:
        """Apply ``compute_errors`` block by block to two trajectories of equal length."""
        blocks = ((flatten_rows(b) for _, b in iterate_blocks(rows)) for rows in (truth, forecast))
        return np.concatenate(list(map(self.compute_errors, *blocks, strict=True)))

    def count_valid_steps(self, errors: FloatArray) -> NDArray[np.intp]:
        """Count the leading errors along the last axis that are within the threshold."""
        return np.logical_and.accumulate(errors <= self.threshold, axis=-1).sum(axis=-1)

    def __str__(self) -> str:
        if self.definition == "relative-l2":
            return f"relative L2 error above {self.threshold:g}"
        return f"RMS error above {self.threshold:g} σ"


def _estimate_scale(truth: Dataset) -> FloatArray:
    """Return σ per point: the standard deviation of its variable, or of its column in a table.

    A non-uniform time mean is trivial to predict, so its spread over the grid is excluded.
    """
    if not truth.compute_pooled_moments()[1].any():
        raise ChaoscastError("the truth is constant, so σ is 0; pass the error scale as scale=")
    scaling = Scaling.fit(truth, pooled=not truth.axis_labels.is_table)
    scale = scaling.broadcast_to_points(truth.point_count)[1].reshape(truth.grid.variable_count, -1)
    for index in range(0 if truth.axis_labels.is_table else len(scale)):
        if DataStatistics(variable := truth.select_variable(index)).has_nonuniform_mean:
            variances = variable.column_statistics.variance[~variable.grid.is_masked]
            scale[index] = np.sqrt(variances.mean())
    return scale.ravel()


def resolve_time_unit(
    units: str | None, dt: float | None, lyapunov_exponent: float | None, name: str = "time units"
) -> tuple[float, str]:
    """Return one step in ``units``, and the unit name. None selects the best available units."""
    if units is None:
        units = "lyapunov" if lyapunov_exponent is not None else "steps" if dt is None else "time"
    if require_choice("units", units, ("time", "steps", "lyapunov")) == "steps":
        return 1.0, "steps"
    if dt is None:
        raise ChaoscastError(f'units of "{units}" need dt or a time coordinate, but dt is None')
    if units == "time":
        return dt, name
    return dt * require_number(
        "lyapunov_exponent", lyapunov_exponent, greater_than=0
    ), "Lyapunov times"


def read_pair(
    truth: ArrayLike, forecast: ArrayLike, dims: Dims, dt: float | None, spacing: SpacingLike = None
) -> tuple[Dataset, Dataset]:
    """Read both sides of a score, and check the forecast's grid and labels against the truth's."""
    expected = read_dataset(truth, drop_member_dim(dims, truth), dt, spacing, name="the truth")
    predicted = read_dataset(
        forecast, dims, dt, spacing, name="the forecast", allow_nan=True, reference=expected.schema
    )
    require_same_grid(expected, predicted)
    return expected, predicted


def valid_time(
    truth: ArrayLike,
    forecast: ArrayLike,
    *,
    definition: ErrorDefinition = "rmse",
    threshold: float | None = None,
    scale: float | None = None,
    units: TimeUnits | None = None,
    lyapunov_exponent: float | None = None,
    dt: float | None = None,
    dims: Dims = None,
) -> float | FloatArray:
    """Compute the lead time of the last row before the error first exceeds a threshold.

    Parameters
    ----------
    truth, forecast : array_like, xarray or pandas object, or a list of them
        Trajectories of shape (time, *space) on the same grid. Rows are matched by time if both
        have a time coordinate, and otherwise by position. NaN in `forecast` ends its valid time.
    definition : {"rmse", "tutorial", "relative-l2"}, default "rmse"
        The RMS error against 0.5 σ, the RMS error against 0.4 σ, or the L2 error against 10% of
        the truth's norm at the same time.
    threshold : float, optional
        Replaces the 0.5, 0.4 or 0.1 of `definition`.
    scale : float, optional
        σ in data units; by default the standard deviation of each variable of `truth`. Where
        the time mean clearly varies over the grid, only the variation in time counts.
    units : {"time", "steps", "lyapunov"}, optional
        By default "lyapunov" if `lyapunov_exponent` is given, else "time" if the time step is
        known, else "steps".
    lyapunov_exponent : float, optional
        The leading exponent per time unit, which converts time to Lyapunov times.
    dt : float, optional
        The time step, if the data has no time coordinate.
    dims : sequence of str, optional
        Axis names of unlabeled arrays.

    Returns
    -------
    float or ndarray of shape (trajectory,)
        The valid time in `units`; an array for a list or for several trajectories. A forecast
        that never exceeds the threshold gets its full length, which is a lower bound.

    Examples
    --------
    >>> truth = np.tile([2.0, -2.0], (100, 1))
    >>> cc.valid_time(truth, truth + 0.03 * np.arange(1, 101)[:, None], scale=2)
    33.0
    """
    expected, predicted = read_pair(truth, forecast, dims, dt)
    metric = ErrorMetric.from_definition(definition, threshold, scale, expected)
    step, _ = resolve_time_unit(units, predicted.dt or expected.dt, lyapunov_exponent)
    errors = [metric.compute_trajectory_errors(*p) for p in align_trajectories(expected, predicted)]
    times = step * np.array([metric.count_valid_steps(curve) for curve in errors])
    is_array = len(times) > 1 or predicted.is_list or predicted.metadata[0].trajectory_dims
    return times if is_array else float(times[0])
