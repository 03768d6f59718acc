"""A base model's step, and the coordinates in which a reservoir learns its residual."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from chaoscast.backends.cpu.integrator import Integrator
from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows
from chaoscast.data.forced_trajectory import ForcedTrajectory, get_forcing_values
from chaoscast.data.lazy import LazyTrajectory
from chaoscast.data.scaling import Scaling
from chaoscast.geometry.grid import Grid
from chaoscast.geometry.partition import IndexArray
from chaoscast.geometry.tiling import TilingLike
from chaoscast.models.linear import LinearModel
from chaoscast.models.parameters import BaseModel, ModelParameters
from chaoscast.models.tendency import TendencyModel

_MAX_CACHED_VALUES = 2**26
# For a dataset, its latest tendency and the predictions from each (trajectory, row) so far.
_predictions = WeakKeyDictionary[Dataset, tuple[TendencyModel, dict[tuple[int, int], FloatArray]]]()


class ResidualSpace:
    """Rows are scaled, (row, point). ``grid`` is the reservoir's."""

    def __init__(self, base: BaseModel, grid: Grid) -> None:
        self.base, self.grid = base, grid

    def project_rows(self, rows: FloatArray) -> FloatArray:
        """The part of each row that later steps read as a lag."""
        return rows[:, :0]

    def build_windows(self, rows: FloatArray) -> FloatArray:
        """The lags (row, lag, component) that end at each row."""
        return np.zeros((len(rows), 1, 0))

    def predict_rows(
        self, rows: FloatArray, windows: FloatArray, forcing: FloatArray
    ) -> FloatArray:
        raise NotImplementedError

    def predict_trajectories(self, *arrays: Sequence[FloatArray]) -> FloatArray:
        """``predict_rows`` for lists of its arguments, concatenated."""
        return np.concatenate(list(map(self.predict_rows, *arrays, strict=True)))

    def encode_rows(self, rows: FloatArray) -> FloatArray:
        return rows

    def decode_rows(self, rows: FloatArray) -> FloatArray:
        return rows

    def encode_forcing(self, forcing: FloatArray, increments: FloatArray) -> FloatArray:
        """The reservoir's forcing, given the change that the base model predicts."""
        return forcing

    def encode_dataset(self, dataset: Dataset) -> Dataset:
        """The reservoir's training data, computed lazily.

        Each row's forcing is followed by its target: the base model's error in predicting that row.
        """
        trajectories = []
        for index, source in enumerate(dataset.trajectories):
            times = range(len(source))
            values = LazyTrajectory(
                partial(self._read_rows, source), times, (self.grid.point_count,)
            )
            trajectories.append(
                ForcedTrajectory(values, partial(self._read_targets, dataset, index), times)
            )
        return replace(
            dataset.replace_trajectories(trajectories), grid=self.grid, weights=None, cluster=None
        )

    def _read_rows(self, source: Any, rows: slice) -> FloatArray:
        return self.encode_rows(self.base.scaling.scale_values(flatten_rows(source[rows])))

    def _predict_segment(
        self, dataset: Dataset, index: int, first: int, rows: FloatArray, forcing: FloatArray
    ) -> FloatArray:
        """The predictions from a trajectory's rows, which begin at row ``first``."""
        return self.predict_rows(rows, self.build_windows(rows), forcing)

    def _read_targets(self, dataset: Dataset, index: int, times: IndexArray) -> FloatArray:
        first = max(0, int(times.min()) - self.base.lag_count)
        segment = dataset.trajectories[index][first : int(times.max()) + 1]
        rows, forcing = (
            self.base.scaling.scale_values(flatten_rows(segment)),
            get_forcing_values(segment),
        )
        predictions = self._predict_segment(dataset, index, first, rows, forcing)
        residuals = np.pad(rows[1:] - predictions[:-1], [(1, 0), (0, 0)])
        # A washout can be shorter than the lags, and the errors of padded windows are artifacts.
        residuals[: self.base.lag_count] = 0
        inputs = self.encode_forcing(forcing, predictions - rows)
        return np.hstack([inputs, self.encode_rows(residuals)])[times - first]


class _LinearSpace(ResidualSpace):
    """Tiles read and correct the points."""

    base: LinearModel

    def project_rows(self, rows: FloatArray) -> FloatArray:
        return self.base.project(rows)

    def build_windows(self, rows: FloatArray) -> FloatArray:
        return self.base.build_windows(rows)

    def predict_rows(
        self, rows: FloatArray, windows: FloatArray, forcing: FloatArray
    ) -> FloatArray:
        return self.base.predict_rows(rows, windows, forcing)


class _ComponentSpace(_LinearSpace):
    """A single reservoir reads and corrects the components."""

    def __init__(self, base: LinearModel) -> None:
        shape = base.autoregression.weights.shape[:1]
        super().__init__(base, Grid(shape, forcing_series_count=base.forcing_basis.shape[1]))

    def encode_rows(self, rows: FloatArray) -> FloatArray:
        return self.base.project(rows) * self.base.gain

    def decode_rows(self, rows: FloatArray) -> FloatArray:
        return self.base.reconstruct(rows / self.base.gain)

    def encode_forcing(self, forcing: FloatArray, increments: FloatArray) -> FloatArray:
        return forcing @ self.base.forcing_basis


class TendencySpace(ResidualSpace):
    """The reservoir also reads the tendency's increment, as a forcing field for each variable."""

    base: TendencyModel

    def __init__(self, base: TendencyModel, grid: Grid) -> None:
        field_count = grid.forcing_field_count + grid.variable_count
        super().__init__(base, replace(grid, forcing_field_count=field_count))
        self._data_grid = grid

    def __reduce__(self) -> tuple[Any, ...]:
        return TendencySpace, (self.base, self._data_grid)

    @cached_property
    def integrator(self) -> Integrator:
        return Integrator(self.base, self._data_grid)

    def predict_rows(
        self, rows: FloatArray, windows: FloatArray, forcing: FloatArray
    ) -> FloatArray:
        return self.integrator.predict_rows(rows, forcing)

    def predict_trajectories(self, *arrays: Sequence[FloatArray]) -> FloatArray:
        return self.predict_rows(*map(np.concatenate, arrays))

    def encode_forcing(self, forcing: FloatArray, increments: FloatArray) -> FloatArray:
        return np.hstack([increments * (0.5 / self.base.step_size), forcing])

    def _predict_segment(
        self, dataset: Dataset, index: int, first: int, rows: FloatArray, forcing: FloatArray
    ) -> FloatArray:
        """Every trial of a search reads the same rows, so each is integrated once."""
        if (entry := _predictions.get(dataset)) is None or entry[0] is not self.base:
            entry = _predictions[dataset] = self.base, {}
        cache, keys = entry[1], [(index, first + row) for row in range(len(rows))]
        missing = [row for row, key in enumerate(keys) if key not in cache]
        predictions = self.integrator.predict_rows(rows[missing], forcing[missing])
        # One row whose step diverges must not spoil the whole regression.
        predictions = np.where(
            np.abs(predictions - rows[missing]) < 100, predictions, rows[missing]
        )
        computed = {keys[row]: x for row, x in zip(missing, predictions, strict=True)}
        if len(cache) * dataset.point_count < _MAX_CACHED_VALUES:
            cache |= computed
        return np.array([computed[key] if key in computed else cache[key] for key in keys])


def create_residual_space(base: BaseModel, tiling: TilingLike, grid: Grid) -> ResidualSpace:
    if isinstance(base, TendencyModel):
        return TendencySpace(base, grid)
    return _ComponentSpace(base) if tiling == "single" else _LinearSpace(base, grid)


def encode_dataset(base: BaseModel | None, tiling: TilingLike, dataset: Dataset) -> Dataset:
    """The data that a reservoir is trained on."""
    return (
        create_residual_space(base, tiling, dataset.grid).encode_dataset(dataset)
        if base
        else dataset
    )


def extract_reservoir(parameters: ModelParameters, grid: Grid) -> ModelParameters:
    """The reservoir of a model with a base model, as a model of its own on encoded data."""
    assert parameters.base
    return replace(
        parameters,
        settings=replace(parameters.settings, bounded=False, conserve_mean=False),
        base=None,
        scaling=Scaling.create_identity(),
        value_range=(-1e30, 1e30),
        grid=create_residual_space(parameters.base, parameters.settings.tiling, grid).grid,
    )
