"""The derivative of a filter's innovations with respect to a tendency's coefficients.

One more trajectory for each coefficient follows the ensemble mean with a slightly different value,
and gets the same Kalman gain. Unlike coefficients in the ensemble's state, this has no sampling
error, works with localization, and yields the information matrix that selects terms.
"""

from collections.abc import Iterator

import numpy as np

from chaoscast.assimilation.filter import Cycle, EnsembleFilter
from chaoscast.assimilation.observations import Observations
from chaoscast.backends.cpu.integrator import Integrator
from chaoscast.data.dataset import FloatArray
from chaoscast.models.tendency import TendencyModel

_PERTURBATION = 1e-7  # of a scaled row, in one step
_MAX_DEVIATION = 1e-2  # beyond it a trajectory is no longer a tangent


class InnovationRegression:
    """Accumulates the Gauss-Newton equations ``information @ change = gradient``.

    ``term_sizes`` are the RMS values of the model's terms, and ``change`` is that of the
    coefficients times those sizes.
    """

    def __init__(
        self, ensemble_filter: EnsembleFilter, model: TendencyModel, term_sizes: FloatArray
    ) -> None:
        self._filter, count = ensemble_filter, len(model.terms)
        self._integrator = Integrator(model, ensemble_filter.space.engine.grid)
        offsets = np.vstack([np.zeros(count), np.diag(_PERTURBATION / term_sizes)])
        self._coefficients = model.coefficients + offsets
        self._information, self._gradient = np.zeros((count, count)), np.zeros(count)

    @property
    def information(self) -> FloatArray:
        return (self._information + self._information.T) / (2 * _PERTURBATION**2)

    @property
    def gradient(self) -> FloatArray:
        return self._gradient / _PERTURBATION

    def run_cycles(self, record: Observations, spin_up: int) -> Iterator[Cycle]:
        """The filter's cycles. Rows after the first ``spin_up`` enter the equations."""
        ensemble_filter, space = self._filter, self._filter.space
        state, count = ensemble_filter.draw_prior(record.values[0]), len(self._coefficients)
        deviations: FloatArray = np.zeros((space.point_count, count - 1))
        for index, (row, forcing) in enumerate(zip(*record, strict=True)):
            yield (cycle := ensemble_filter.update_state(state, row, deviations))
            assert cycle.corrections is not None
            analyzed = deviations - cycle.corrections
            if index >= spin_up:
                # R⁻¹ times an analysis residual is (H P Hᵀ + R)⁻¹ times the innovation.
                weighted = deviations.T * cycle.precisions
                self._information += weighted @ analyzed
                self._gradient += weighted @ np.where(cycle.precisions, row - cycle.mean, 0)
            state = ensemble_filter.advance_cycle(cycle, forcing)
            rows: FloatArray = np.tile((cycle.mean - space.shift) / space.scale, (count, 1))
            rows[1:] += analyzed.T / space.scale
            rows = self._integrator.predict_rows(
                rows, np.tile(forcing, (count, 1)), self._coefficients
            )
            deviations = rows[1:] - rows[0]
            if cycle.is_reset or not np.abs(deviations).max() < _MAX_DEVIATION:
                deviations[:] = 0
            deviations = (deviations * space.scale).T
