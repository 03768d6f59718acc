"""Lyapunov exponents by QR orthonormalization of finite-difference tangent vectors."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from chaoscast.data.dataset import FloatArray
from chaoscast.diagnostics.batch_means import BatchMeans, compute_batch_edges
from chaoscast.errors import ChaoscastError, ChaoscastWarning, require_integer
from chaoscast.runtime import memory, progress, threads

_PERTURBATION = 1e-7  # finite-difference step, relative to the norm of the state
_MAX_LOG_GROWTH = 3.0  # between orthonormalizations, so that rounding loses no direction
_MIN_RESOLVED_LOG_GROWTH = -13.0
_HISTORY_LENGTH = 200
_MAX_STEPS = 10**9


@dataclass(frozen=True, eq=False)
class Flow:
    """An equation or a trained model as a map on flat state vectors."""

    initial_state: FloatArray
    advance_states: Callable[[FloatArray, int], FloatArray]  # (states (member, entry), step_count)
    dt: float
    exponent_count: int  # the length of the complete spectrum
    conserved_direction: FloatArray | None  # a unit vector, projected out of the tangent vectors
    mean: str  # "fixed" or "free"


@dataclass(frozen=True, eq=False)
class LyapunovSpectrum:
    """The leading Lyapunov exponents, from `lyapunov_spectrum`.

    Attributes
    ----------
    exponents : ndarray of shape (count,)
        Growth rates per time unit, largest first.
    interval : ndarray of shape (2, count)
        Bounds of the 95% confidence intervals.
    times : ndarray of shape (record,)
        Up to 200 averaging times.
    history : ndarray of shape (record, count)
        The estimate after each of `times`.
    mean : {"fixed", "free"}
        Whether the spatial mean was held fixed, which omits its zero exponent.
    is_complete : bool
        Whether `exponents` is the complete spectrum.
    """

    exponents: FloatArray
    interval: FloatArray
    times: FloatArray
    history: FloatArray
    mean: str
    is_complete: bool

    @property
    def kaplan_yorke(self) -> float:
        """The Kaplan-Yorke dimension; NaN if it needs more exponents than were computed."""
        sums = np.cumsum(self.exponents)
        if sums[-1] >= 0:
            return float(len(sums)) if self.is_complete else math.nan
        index = int(np.argmax(sums < 0))
        return index + float(sums[index - 1] / -self.exponents[index]) if index else 0.0

    @property
    def lyapunov_time(self) -> float:
        """The reciprocal of the leading exponent; infinite if that is not positive."""
        return 1 / float(self.exponents[0]) if self.exponents[0] > 0 else math.inf

    def __repr__(self) -> str:
        values = ", ".join(f"{value:.4g}" for value in self.exponents)
        dimension = f"{self.kaplan_yorke:.2f}"
        if math.isnan(self.kaplan_yorke):
            dimension = f"above {len(self.exponents)} (raise count to find it)"
        return (
            f"Lyapunov exponents {values}; the first ± {np.ptp(self.interval[:, 0]) / 2:.2g}. "
            f"Kaplan-Yorke dimension {dimension}, with the spatial mean {self.mean}."
        )


def _orthonormalize_tangents(flow: Flow, tangents: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the orthonormal vectors, and the logarithms of the norms that were divided out."""
    from scipy.linalg import qr

    if (direction := flow.conserved_direction) is not None:
        tangents -= np.outer(tangents @ direction, direction)
    q, r = qr(tangents.T, overwrite_a=True, mode="economic", check_finite=False)
    return q.T, np.log(np.maximum(np.abs(r.diagonal()), 1e-300))


def _integrate_tangents(
    flow: Flow, tangents: FloatArray, step_counts: list[int]
) -> tuple[FloatArray, FloatArray]:
    """Return the total and the minimum log growth (interval, tangent) in consecutive intervals."""
    tangents, state, stride = _orthonormalize_tangents(flow, tangents)[0], flow.initial_state, 1
    state_norm = float(np.linalg.norm(state)) or 1.0
    totals, minima = np.zeros((2, len(step_counts), len(tangents)))
    with progress.track_task("Lyapunov exponents", len(step_counts)) as advance:
        for index, remaining in enumerate(step_counts):
            while steps := min(remaining, stride):
                state_norm = max(0.9 * state_norm, float(np.linalg.norm(state)), 1e-6)
                epsilon = _PERTURBATION * state_norm
                states = flow.advance_states(np.vstack([state, state + epsilon * tangents]), steps)
                basis, growth = _orthonormalize_tangents(flow, (states[1:] - states[0]) / epsilon)
                max_growth = np.abs(growth).max()
                # A sudden contraction loses a direction, so that stride is rejected and repeated.
                if max_growth <= 2 * _MAX_LOG_GROWTH or steps == 1:
                    state, tangents, remaining = states[0], basis, remaining - steps
                    totals[index] += growth
                    minima[index] = np.minimum(minima[index], growth)
                # Strides are powers of two, so that a system builds few distinct integrators.
                if max_growth > _MAX_LOG_GROWTH:
                    stride = max(1, stride // 2)
                elif max_growth < _MAX_LOG_GROWTH / 3 and steps == stride < 1024:
                    stride *= 2
            advance(1)
    return totals, minima


def compute_lyapunov_spectrum(flow: Flow, count: int, steps: int, seed: int) -> LyapunovSpectrum:
    """Average ``count`` exponents over ``steps``, after a transient of ``steps / 10``."""
    require_integer("steps (counting the integrator's substeps)", steps, 1, _MAX_STEPS)
    if count > flow.exponent_count:
        raise ChaoscastError(f"count={count}, but there are only {flow.exponent_count} exponents")
    state_size, record_count = len(flow.initial_state), min(_HISTORY_LENGTH, steps)
    memory.require_memory(64 * count * state_size, f"{count} tangent vectors", "lower count")
    lengths = np.diff(np.arange(record_count + 1) * steps // record_count)
    tangents = np.random.default_rng(seed).normal(size=(count, state_size))
    with threads.limit_blas_threads(1):
        growth, minima = _integrate_tangents(flow, tangents, [-(-steps // 10), *lengths.tolist()])
    if (is_unresolved := minima[1:].min(axis=0) < _MIN_RESOLVED_LOG_GROWTH).any():
        message = (
            f"directions from number {is_unresolved.argmax() + 1} on shrink too fast within one "
            "step to be measured, so their exponents are upper bounds"
        )
        warnings.warn(message, ChaoscastWarning, stacklevel=3)
    growth = growth[1:, np.argsort(-growth[1:].sum(axis=0), kind="stable")]
    starts, durations = compute_batch_edges(record_count)[:-1], lengths * flow.dt
    rates = BatchMeans(
        *(np.add.reduceat(x, starts) for x in (growth, durations))
    ).estimate_statistic()
    times, is_complete = np.cumsum(durations), count == flow.exponent_count
    history = np.cumsum(growth, axis=0) / times[:, None]
    return LyapunovSpectrum(rates.value, rates.interval, times, history, flow.mean, is_complete)
