"""Accuracy and calibration of ensemble forecasts."""

from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from chaoscast.data.alignment import align_trajectories, is_ensemble_of_truth
from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows
from chaoscast.data.reading import Dims
from chaoscast.diagnostics.data_statistics import sample_segments
from chaoscast.diagnostics.valid_time import ErrorMetric, TimeUnits, read_pair, resolve_time_unit
from chaoscast.errors import ChaoscastError
from chaoscast.runtime import threads

_MAX_LEADS, _CLIMATOLOGY_SIZE, _BLOCK_VALUES = 2000, 64, 2**19
_HEADERS = ("lead", "CRPS", "one member", "climatology", "spread", "mean's error", "in 90% band")


@dataclass(frozen=True, eq=False)
class EnsembleScores:
    """Ensemble scores by lead time, from `ensemble_scores`.

    Scores are in units of σ and averaged over the points and the starts. They are NaN from the
    first lead at which a member diverges.

    Attributes
    ----------
    lead : ndarray of shape (lead,)
        The lead times, in `units`.
    units : str
        The name of the time unit.
    members, starts : int
        The ensemble size and the number of ensembles.
    crps : ndarray of shape (lead,)
        The fair continuous ranked probability score, which is unbiased for any ensemble size.
    member_crps : ndarray of shape (lead,)
        The CRPS of a single member, which is its mean absolute error.
    climatology_crps : ndarray of shape (lead,)
        The CRPS of an ensemble of snapshots from the truth.
    spread, error : ndarray of shape (lead,)
        The ensemble standard deviation and the RMS error of the ensemble mean. They are equal
        for a calibrated ensemble.
    coverage : ndarray of shape (lead,)
        The fraction of true values inside the 90% band. The band needs at least 19 members.
    """

    lead: FloatArray
    units: str
    members: int
    starts: int
    crps: FloatArray
    member_crps: FloatArray
    climatology_crps: FloatArray
    spread: FloatArray
    error: FloatArray
    coverage: FloatArray

    def __repr__(self) -> str:
        crps_columns = self.crps, self.member_crps, self.climatology_crps
        table = np.column_stack([self.lead, *crps_columns, self.spread, self.error, self.coverage])
        rows = table[np.unique(np.linspace(0, len(table) - 1, 6).astype(int))]
        starts = f"{self.starts} {'start' if self.starts == 1 else 'starts'}"
        title = f"Ensemble of {self.members} members from {starts}; leads in {self.units}"
        lines = ["".join(f"{value:>13.3g}" for value in row) for row in rows]
        return "\n".join([title, "".join(f"{header:>13}" for header in _HEADERS), *lines])


def ensemble_scores(
    truth: ArrayLike,
    forecast: ArrayLike,
    *,
    units: TimeUnits | None = None,
    lyapunov_exponent: float | None = None,
    dt: float | None = None,
    dims: Dims = None,
) -> EnsembleScores:
    """Score an ensemble forecast at each lead time, up to step 2000.

    Parameters
    ----------
    truth : array_like, xarray or pandas object, or a list of them
        One trajectory of shape (time, *space) for all ensembles, or one for each.
    forecast : array_like or xarray object, or a list of them
        Ensembles with a "member" dimension, on the grid of `truth`.
    units, lyapunov_exponent, dt
        The unit of the lead times, as in `valid_time`.
    dims : sequence of str, optional
        Axis names of an unlabeled `forecast`, such as ``("member", "time", "x")``.

    Returns
    -------
    EnsembleScores
        The CRPS, spread, error and coverage, in units of the σ of `valid_time`.
    """
    expected, ensemble = read_pair(truth, forecast, dims, dt)
    if not is_ensemble_of_truth(expected, ensemble):
        raise ChaoscastError(
            'the forecast needs a dimension "member", and one truth for each ensemble; got '
            f"{ensemble.member_count} members and {len(expected.lengths)} true trajectories"
        )
    pairs, dt = align_trajectories(expected, ensemble), ensemble.dt or expected.dt
    unit = resolve_time_unit(units, dt, lyapunov_exponent, expected.time_units)
    return compute_ensemble_scores(expected, pairs, ensemble.member_count, *unit)


def _compute_mean_absolute_error(members: FloatArray, truth: FloatArray) -> Any:
    """Average over the first axis, member by member to bound the memory."""
    return sum(np.abs(member - truth) for member in members) / len(members)


def _compute_dispersion(sorted_members: FloatArray) -> FloatArray:
    """Return half the mean absolute difference of two members: the CRPS's second term."""
    count = len(sorted_members)
    rank_weights = (2 * np.arange(count) - count + 1) / (count * max(1, count - 1))
    return np.tensordot(rank_weights, sorted_members, 1)


def _compute_quantile(sorted_members: FloatArray, level: float) -> FloatArray:
    """Return the Weibull quantile along the first axis; ``np.quantile`` would sort again."""
    count = len(sorted_members)
    rank, fraction = divmod(min(max(level * (count + 1), 1), count) - 1, 1)
    lower = sorted_members[int(rank)]
    return lower + fraction * (sorted_members[int(rank) + 1] - lower) if fraction else lower


def compute_ensemble_scores(
    truth: Dataset, pairs: list[tuple[Any, Any]], member_count: int, step: float, units: str
) -> EnsembleScores:
    """Score aligned (truth, member) ``pairs``, in which each start's members are consecutive."""
    metric = ErrorMetric.from_definition("rmse", None, None, truth)
    weights = np.ones(truth.point_count) * metric.weights / truth.point_count
    stride = max(1, (row_count := sum(truth.lengths)) // _CLIMATOLOGY_SIZE)
    samples = [flatten_rows(rows[::stride]) for rows in sample_segments(truth, row_count, 1)]
    climatology = np.sort(np.concatenate(samples)[: 2 * _CLIMATOLOGY_SIZE] / metric.scale, axis=0)
    climatology_dispersion = _compute_dispersion(climatology)
    ensembles = list(batched(pairs, member_count, strict=True))

    def score_ensemble(ensemble: tuple[Any, ...], leads: slice) -> FloatArray:
        expected = flatten_rows(ensemble[0][0][leads]) / metric.scale
        members = np.sort([flatten_rows(rows[leads]) / metric.scale for _, rows in ensemble], 0)
        low, high = _compute_quantile(members, 0.05), _compute_quantile(members, 0.95)
        absolute_error = _compute_mean_absolute_error(members, expected)
        scores = (
            absolute_error - _compute_dispersion(members),
            absolute_error,
            _compute_mean_absolute_error(climatology, expected) - climatology_dispersion,
            members.var(axis=0, ddof=1) * (1 + 1 / member_count),
            (members.mean(axis=0) - expected) ** 2,
            np.where(np.isnan(members[-1]), np.nan, (low <= expected) & (expected <= high)),
        )
        return np.array([score @ weights for score in scores])

    def score_block(start: int) -> Any:
        leads = slice(start, min(start + block_length, lead_count))
        return sum(score_ensemble(ensemble, leads) for ensemble in ensembles) / len(ensembles)

    lead_count = min(_MAX_LEADS, *(len(rows) for _, rows in pairs))
    block_length = max(1, _BLOCK_VALUES // (member_count * truth.point_count))
    with threads.limit_blas_threads(1):
        scores = np.hstack(threads.parallel_map(score_block, range(0, lead_count, block_length)))
    scores[3:5] = np.sqrt(scores[3:5])
    lead = step * np.arange(1.0, lead_count + 1)
    return EnsembleScores(lead, units, member_count, len(ensembles), *scores)
