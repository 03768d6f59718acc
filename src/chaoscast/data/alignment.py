"""Alignment of the rows of a forecast with those of the truth."""

from typing import Any

from numpy.typing import NDArray

from chaoscast.data.dataset import Dataset, Origin
from chaoscast.data.time_axis import TimeAxis, format_label, is_same_step
from chaoscast.errors import ChaoscastError

Array = NDArray[Any]


def align_trajectories(truth: Dataset, forecast: Dataset) -> list[tuple[Array, Array]]:
    """Return (truth, forecast) of equal length for each forecast trajectory, from its first row.

    One true trajectory serves any number of forecasts. Rows without labels match by position.
    """
    require_same_grid(truth, forecast)
    truth_count, forecast_count = _count_trajectories(truth), _count_trajectories(forecast)
    member_count = forecast.member_count if is_ensemble_of_truth(truth, forecast) else 1
    if truth_count not in (1, forecast_count // member_count):
        raise ChaoscastError(
            f"the truth has {truth_count} trajectories, and the forecast has {forecast_count}"
        )
    segments: dict[int, list[tuple[Array, Origin]]] = {}
    for rows, origin in zip(truth.trajectories, truth.origins, strict=True):
        segments.setdefault(origin.trajectory, []).append((rows, origin))
    pairs = []
    for rows, origin in zip(forecast.trajectories, forecast.origins, strict=True):
        candidates = segments[origin.trajectory // member_count % truth_count]
        true_rows = _select_true_rows(candidates, origin, truth.dt, forecast.dt)
        pairs.append((true_rows[: len(rows)], rows[: len(true_rows)]))
    return pairs


def _count_trajectories(dataset: Dataset) -> int:
    return dataset.origins[-1].trajectory + 1


def is_ensemble_of_truth(truth: Dataset, forecast: Dataset) -> bool:
    """Whether the forecast consists of ensembles, each with one true trajectory."""
    ensemble_count = _count_trajectories(forecast) // forecast.member_count
    return forecast.member_count > 1 and _count_trajectories(truth) in (1, ensemble_count)


def require_same_grid(truth: Dataset, forecast: Dataset) -> None:
    if truth.grid != forecast.grid:
        raise ChaoscastError(f"the truth has grid {truth.grid}, and the forecast {forecast.grid}")


def select_row_labels(first: Origin, second: Origin) -> tuple[TimeAxis, TimeAxis] | None:
    """Return the axes by which two segments are aligned, or None to align them by position."""
    axes = first.time_axis or first.row_index, second.time_axis or second.row_index
    if not (axes[0] and axes[1]):
        return None
    if first.row_index or second.row_index:
        if any(axis and axis.times.dtype.kind not in "iu" for axis in axes):
            return None
        # Pandas' default index next to other integers, such as years, is not a label.
        row_index = first.row_index or second.row_index
        is_default = row_index and row_index.times[0] == 0
        if is_default and not (first.row_index and second.row_index):
            is_found = first.row_index and axes[1].times[0] in axes[0].times
            return (axes[0], axes[1]) if is_found else None
    return axes[0], axes[1]


def _select_true_rows(
    segments: list[tuple[Array, Origin]], origin: Origin, true_dt: float | None, dt: float | None
) -> Array:
    """Return the rows of the truth from the first time of a forecast, at the forecast's step."""
    rows, true_origin = segments[0]
    if not (axes := select_row_labels(true_origin, origin)):
        if true_dt and dt and not is_same_step(true_dt, dt):
            raise ChaoscastError(f"the truth has dt {true_dt:g}, and the forecast {dt:g}")
        return rows
    true_axis, axis = axes
    if not true_axis.is_comparable(axis):
        raise ChaoscastError("the times of the truth and of the forecast are of different kinds")
    for segment, (_, _, segment_axis, _) in segments[1:]:
        if segment_axis and segment_axis.compute_offsets_from(axis)[0] <= 0:
            rows, true_axis = segment, segment_axis
    if true_origin.row_index or origin.row_index:
        true_dt, dt = true_axis.infer_step(), axis.infer_step()
    true_dt = true_dt or dt or 1.0
    stride = max(1, round((dt or true_dt) / true_dt))
    if not is_same_step(stride * true_dt, dt or true_dt):
        raise ChaoscastError(f"the truth's dt, {true_dt:g}, does not divide the forecast's, {dt:g}")
    if (start := true_axis.find_start_row(axis, true_dt)) is None:
        first, last = map(format_label, true_axis.times[[0, -1]])
        raise ChaoscastError(
            f"the forecast starts at time {format_label(axis.times[0])}, which is not among the "
            f"truth's times ({first} to {last}); pass bare arrays to match by position"
        )
    return rows[start::stride]
