"""Adapting a model to a stream as it arrives."""

from __future__ import annotations  # inspect.signature must not look up the typing-only names

import math
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from chaoscast.api.equation import convert_tendency
from chaoscast.api.options import LayoutOptions
from chaoscast.backends.cpu.engine import CPU
from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows
from chaoscast.data.forced_trajectory import ForcedTrajectory, append_forcing_columns
from chaoscast.data.lazy import LazyTrajectory
from chaoscast.data.time_axis import TimeAxis, compute_offsets, format_label
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.errors import ChaoscastError, require_number
from chaoscast.io.model_file import ModelRecord
from chaoscast.models.parameters import ModelParameters
from chaoscast.models.tendency import TendencyModel
from chaoscast.training.online import OnlineRegression, estimate_memory_length
from chaoscast.training.readout import DISABLING_RIDGE, extend_model
from chaoscast.training.regression import solve_until_regular
from chaoscast.tuning import calibration
from chaoscast.tuning.base_transfer import adapt_base_model, is_base_only
from chaoscast.tuning.change_detection import ChangeDetector
from chaoscast.tuning.result import FitResult
from chaoscast.tuning.tendency_search import measure_error

if TYPE_CHECKING:
    import pandas as pd

_BLOCK_SIZE = 50  # rows between solves; fixed, so that the size of the updates changes nothing
_ALPHA_OVER_RIDGE = 100
_ERROR_FACTOR = 1.5  # between the errors of two blocks, beyond what sampling explains


class Tracker[Model]:
    """Adapts a copy of a model to one stream. ``Model.online`` returns one.

    Attributes
    ----------
    changes : list of int
        The rows, counted from the start of the stream, at which a change of regime was detected.
    forgetting, alpha : float
        As given to ``Model.online``. ``alpha`` is raised if rounding makes a solve singular.
    """

    def __init__(
        self,
        record: ModelRecord,
        forgetting: float | None,
        alpha: float | None,
        create_model: Callable[[ModelRecord], Model],
    ) -> None:
        source, validation = record.result.models[0], record.result.validation
        if forgetting is not None:
            require_number("forgetting", forgetting, minimum=_BLOCK_SIZE)
        ridge = source.settings.ridge if source.settings.ridge < DISABLING_RIDGE else 1.0
        alpha = _ALPHA_OVER_RIDGE * ridge if alpha is None else alpha
        self.forgetting, self.alpha = forgetting, require_number("alpha", alpha, minimum=0)
        lag_count = source.base.lag_count if source.base else 0
        memory_length = estimate_memory_length(source) + lag_count
        self._warmup_length = max(source.settings.washout, lag_count - 1)
        # A stream cannot guarantee a symmetry in advance.
        self._source = replace(
            source, settings=replace(source.settings, reflection=False, stride=1, reservoirs=1)
        )
        self._record, self._create_model, self._memory_length = record, create_model, memory_length
        self._detector = ChangeDetector(validation.errors["model"][0] if validation else None)
        self.changes, self._errors = list[int](), list[float]()
        self._template: Dataset | None = None
        self._time_axis: TimeAxis | None = None
        self._trajectory, self._muted_until = -1, 0
        self._tendencies = {0: source.base} if source.settings.tendency else {}
        # A tendency is refitted to a block whose error exceeds this.
        self._refit_error = _ERROR_FACTOR * getattr(source.base, "error", 0.0)

    @property
    def coefficients(self) -> pd.DataFrame:
        """A tendency's coefficients in the data's units, at each row of the stream that moved them.

        The columns are (variable, expression). It is empty if the model has no tendency.
        """
        import pandas as pd

        tendencies = (convert_tendency(self._record, x) for x in self._tendencies.values())
        rows = [{term[:2]: term.coefficient for term in x.terms} for x in tendencies if x]
        table = pd.DataFrame(rows, pd.Index(self._tendencies, name="row")).fillna(0)
        table.columns = pd.MultiIndex.from_tuples(table.columns, names=["variable", "expression"])
        return table

    @property
    def errors(self) -> FloatArray:
        """Each row's RMS one-step error when it arrived, in the model's scaled units.

        It is NaN while the reservoir synchronizes.
        """
        return np.array(self._errors)

    def update(self, piece: Any, forcing: Any = None, **layout: Unpack[LayoutOptions]) -> bool:
        """Read the next rows of the stream.

        Parameters
        ----------
        piece : array, xarray or pandas object
            Any number of rows, time first. A gap in their times starts a new trajectory.
        forcing, **layout : optional
            As in ``ESN.fit``.

        Returns
        -------
        bool
            Whether the regime changed within these rows.
        """
        preprocessor, change_count = self._record.preprocessor, len(self.changes)
        # The first piece may come from a new domain, and the later ones must match it.
        role: Any = "training" if self._template is None else "stream"
        prepared = preprocessor.preprocess_data(piece, "the piece", role, forcing, **layout)
        dataset = prepared.resample()
        if dataset.origins[-1].trajectory:
            raise ChaoscastError("a stream is one trajectory, and this piece has several")
        if self._template is not None and dataset.grid != self._template.grid:
            raise ChaoscastError(
                f"the stream's grid changes from {self._template.grid} to {dataset.grid}"
            )
        is_continued = self._is_continuation(dataset.origins[0].time_axis)
        if self._template is None:
            self._template, self._regression = dataset, OnlineRegression(self._source, dataset.grid)
            self._engine = CPU.compile_model(self._regression.source, dataset.grid)
            self._recent_models = deque([self._regression.source], maxlen=3)
            self._extremes = flatten_rows(dataset.trajectories[0][:1]).repeat(2, axis=0)
        self._record = replace(self._record, preprocessor=preprocessor.update(prepared))
        for index, trajectory in enumerate(dataset.trajectories):
            if index or not is_continued:
                self._start_trajectory(dataset.grid.column_count)
            while len(trajectory):
                count = _BLOCK_SIZE - self._length % _BLOCK_SIZE
                self._add_rows(append_forcing_columns(trajectory[:count]))
                trajectory = trajectory[count:]
        self._time_axis = dataset.origins[-1].time_axis
        return len(self.changes) > change_count

    def _is_continuation(self, time_axis: TimeAxis | None) -> bool:
        dt = self._record.preprocessor.schema.dt
        if not (self._time_axis and time_axis and dt):
            return self._trajectory >= 0
        expected = self._time_axis.extrapolate_times(np.array([1]), dt)[0]
        step_count = 1 + compute_offsets(time_axis.times[:1], expected)[0] / dt
        if step_count < 0.5:
            raise ChaoscastError(
                f"the piece starts at time {format_label(time_axis.times[0])}, and the stream has "
                f"reached {format_label(self._time_axis.times[-1])}"
            )
        return bool(step_count < 1.5)

    def _start_trajectory(self, column_count: int) -> None:
        if self._trajectory >= 0:
            self._regression.add_rows(*self._get_pending_rows())
        self._trajectory += 1
        self._length, self._first_pending = 0, self._source.settings.washout
        self._recent = np.empty((0, column_count))

    def _get_pending_rows(self) -> tuple[Dataset, int, range]:
        """The stream, its trajectory's index, and the times that are not yet in the regression.

        Rows keep their index in the stream, which keys their noise. Only recent ones can be read.
        """
        assert self._template
        recent, point_count = self._recent, self._template.point_count
        first, times = self._length - len(recent), range(self._length)
        trajectory: Any = LazyTrajectory(
            lambda rows: recent[rows.start - first : rows.stop - first, :point_count],
            times,
            (point_count,),
        )
        if recent.shape[1] > point_count:
            trajectory = ForcedTrajectory(
                trajectory, lambda rows: recent[(rows - first) % len(recent), point_count:], times
            )
        dataset = self._template.replace_trajectories([trajectory] * (self._trajectory + 1))
        return dataset, self._trajectory, range(self._first_pending, self._length - 1)

    def _add_rows(self, rows: FloatArray) -> None:
        """Add rows that end at or before the end of a block."""
        self._recent = np.vstack([self._recent[-(2 * _BLOCK_SIZE + self._memory_length) :], rows])
        self._length += len(rows)
        values = np.vstack([self._extremes, rows[:, : self._extremes.shape[1]]])
        self._extremes = np.array([values.min(axis=0), values.max(axis=0)])
        dataset = self._get_pending_rows()[0]
        residuals = self._engine.compute_residuals(
            dataset.trajectories[-1][-len(rows) - self._memory_length :]
        )
        errors = np.append(np.nan, np.sqrt((residuals**2).mean(axis=1)))[-len(rows) :]
        # Bursts of chaos are local and a new regime is not, so the detector takes a geometric mean.
        log_errors = np.log(np.abs(residuals[:, ~dataset.grid.is_masked]) + 1e-12).mean(axis=1)
        pairs = zip(errors.tolist(), np.append(0, log_errors)[-len(rows) :].tolist(), strict=True)
        for time, (error, log_error) in enumerate(pairs, self._length - len(rows)):
            is_synchronized = time > min(self._memory_length, self._warmup_length)
            self._errors.append(error if is_synchronized else math.nan)
            is_monitored = is_synchronized and len(self._errors) > self._muted_until
            if is_monitored and self._detector.detect_change(log_error):
                self.changes.append(len(self._errors) - 1)
                self._detector, self._muted_until = (
                    ChangeDetector(None),
                    len(self._errors) + 2 * _BLOCK_SIZE,
                )
                if self.forgetting:  # the old regime would bias the fit long after it had decayed
                    self._regression.scale_sums(0)
                    self._first_pending = max(self._first_pending, time)
        if self._length % _BLOCK_SIZE == 0:
            self._refit_tendency(
                dataset.replace_trajectories([dataset.trajectories[-1][-_BLOCK_SIZE:]])
            )
            self._regression.scale_sums(math.exp(-_BLOCK_SIZE / (self.forgetting or math.inf)))
            self._regression.add_rows(*self._get_pending_rows())
            self._first_pending = max(self._first_pending, self._length - 1)
            self._recent_models.append(self._solve_model())
            self._engine = CPU.compile_model(self._recent_models[-1], dataset.grid)

    def _refit_tendency(self, block: Dataset) -> None:
        """Adopt a tendency that predicts a block clearly better, and restart the readout on it."""
        source = self._regression.source
        if not isinstance(source.base, TendencyModel):
            return
        error = measure_error(source.base, block)
        if error <= self._refit_error:
            return
        adapted = adapt_base_model(source, block, None, None)[0]
        assert isinstance(adapted.base, TendencyModel)
        self._refit_error = _ERROR_FACTOR * error
        if _ERROR_FACTOR * adapted.base.error < error:
            self._regression, self._refit_error = OnlineRegression(adapted, block.grid), 0.0
            self._tendencies[len(self._errors)] = adapted.base

    def _solve_model(self) -> ModelParameters:
        if self._source.settings.tendency and is_base_only(self._regression.source):
            return self._regression.source
        pending = self._get_pending_rows()
        solve = partial(self._regression.solve_model, pending=pending if pending[2] else None)
        model, self.alpha = solve_until_regular(solve, self.alpha)
        return model

    @property
    def model(self) -> Model:
        """The model that all rows so far give."""
        if (template := self._template) is None:
            return self._create_model(self._record)
        extremes = template.replace_trajectories([self._extremes])
        recent = template.replace_trajectories(
            [self._get_pending_rows()[0].trajectories[-1][-len(self._recent) :]]
        )
        model = extend_model(self._solve_model(), extremes)
        is_conserved = model.settings.conserve_mean and (
            len(self._recent) < 3 or DataStatistics(recent).conserves_mean
        )
        settings = replace(model.settings, conserve_mean=is_conserved)
        model = replace(
            model, settings=settings, trajectory_count=model.trajectory_count + self._trajectory
        )
        # The oldest retained readout has not seen the last 100 rows, which can calibrate it.
        earlier = extend_model(self._recent_models[0], extremes)
        history_length = min(self._memory_length, max(40, settings.washout))
        unseen_count = 2 * _BLOCK_SIZE + self._length % _BLOCK_SIZE
        unseen = recent.replace_trajectories(
            [recent.trajectories[0][-unseen_count - history_length :]]
        )
        can_calibrate = len(self._recent) >= history_length + calibration.MIN_ROWS
        calibrate = partial(calibration.calibrate_errors, [earlier], unseen, history_length, 16)
        result = FitResult(
            (model,),
            calibration.ProcessNoise(calibrate if can_calibrate else None),
            alpha=self.alpha,
        )
        return self._create_model(replace(self._record, result=result))
