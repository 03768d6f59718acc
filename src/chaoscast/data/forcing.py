"""The inputs of a model other than its state: a user's forcing and a hybrid's physics."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows, iterate_blocks
from chaoscast.data.forced_trajectory import ForcedTrajectory
from chaoscast.data.forcing_input import DEFAULT_NAME, Channel
from chaoscast.errors import ChaoscastError, ChaoscastWarning, require_number
from chaoscast.geometry.grid import Grid
from chaoscast.runtime import memory

Physics = Callable[[FloatArray], Any]
Range = tuple[float, float]
# A small gain keeps the model nearly linear in the forcing between the training values.
_FORCING_GAIN = 0.25
_RANGE_TOLERANCE = 0.02  # as a fraction of the training range


class ForcingVariable(NamedTuple):
    """The scaling and the training range of one forcing variable."""

    name: str
    is_field: bool
    shift: float
    scale: float
    low: float
    high: float


@dataclass(frozen=True)
class Forcing:
    """The columns after a model's points: the physics' prediction, then fields, then series."""

    inputs: tuple[ForcingVariable, ...] = ()
    physics_scaling: tuple[tuple[float, float], ...] = ()  # the shift and scale of each variable

    @classmethod
    def fit(cls, dataset: Dataset, channels: dict[str, list[Channel]], is_hybrid: bool) -> Self:
        inputs = []
        for name, group in channels.items():
            arrays = [x.values[:length] for x, length in zip(group, dataset.lengths, strict=True)]
            mean = float(np.mean([values.mean() for values in arrays]))
            std = float(np.sqrt(np.mean([((values - mean) ** 2).mean() for values in arrays])))
            scale = ((abs(mean) or 1.0) if std <= 1e-12 * abs(mean) else std) / _FORCING_GAIN
            is_field = arrays[0].shape[1] > 1
            inputs.append(ForcingVariable(name, is_field, mean, scale, *_compute_range(arrays)))
        moments = zip(*dataset.compute_pooled_moments(), strict=True) if is_hybrid else ()
        return cls(
            tuple(sorted(inputs, key=lambda variable: not variable.is_field)),
            tuple((float(shift), float(scale) or 1.0) for shift, scale in moments),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the model file's "drivers" entry."""
        return asdict(self)

    @classmethod
    def from_json(cls, entries: dict[str, Any], grid: Grid) -> Self:
        """Validate the "drivers" entry of a model file."""
        inputs = tuple(
            ForcingVariable(str(name), bool(is_field), *(require_number(name, x) for x in numbers))
            for name, is_field, *numbers in entries["inputs"]
        )
        scaling = tuple(
            (require_number("a shift", shift), require_number("a scale", scale, greater_than=0))
            for shift, scale in entries["physics_scaling"]
        )
        if len(scaling) not in (0, grid.variable_count) or any(x.scale <= 0 for x in inputs):
            raise ChaoscastError("it is damaged: its inputs do not fit its grid")
        return cls(inputs, scaling)

    def extend_grid(self, grid: Grid) -> Grid:
        """Return the grid with columns for the inputs."""
        series_count = sum(not variable.is_field for variable in self.inputs)
        field_count = len(self.physics_scaling) + len(self.inputs) - series_count
        if (field_count, series_count) == (grid.forcing_field_count, grid.forcing_series_count):
            return grid
        return replace(grid, forcing_field_count=field_count, forcing_series_count=series_count)

    def order_channels(self, channels: dict[str, list[Channel]], count: int) -> list[list[Channel]]:
        """Return a channel for each input, for each of ``count`` trajectories."""
        names = [variable.name for variable in self.inputs]
        if len(channels) == len(names) == 1 and DEFAULT_NAME in (*channels, *names):
            channels = dict(zip(names, channels.values(), strict=True))
        if set(channels) != set(names):
            raise ChaoscastError(
                f"the model was trained with {_format_names(names)}, and was given "
                f"{_format_names(list(channels))}"
            )
        for variable in self.inputs:
            if (channels[variable.name][0].values.shape[1] > 1) != variable.is_field:
                kind = "a field on the grid" if variable.is_field else "a number or a time series"
                raise ChaoscastError(f"the {variable.name} must be {kind}, as in training")
        return [[channels[name][index] for name in names] for index in range(count)]

    def compute_ranges(
        self, channels: list[list[Channel]], lengths: Sequence[int], tail: int = 0
    ) -> list[Range]:
        """Return each input's range in the first ``lengths`` rows, or in their last ``tail``."""
        return [
            _compute_range([x.values[:n][-tail:] for x, n in zip(group, lengths, strict=True)])
            for group in zip(*channels, strict=True)
        ]

    def extend_ranges(self, ranges: list[Range]) -> Self:
        inputs = (
            variable._replace(low=min(variable.low, low), high=max(variable.high, high))
            for variable, (low, high) in zip(self.inputs, ranges, strict=True)
        )
        return replace(self, inputs=tuple(inputs))

    def warn_outside_range(self, ranges: list[Range]) -> None:
        """Warn of each input that leaves its training range."""
        for variable, (low, high) in zip(self.inputs, ranges, strict=True):
            margin = _RANGE_TOLERANCE * (variable.high - variable.low) + 1e-6 * abs(variable.shift)
            if (is_below := low < variable.low - margin) or high > variable.high + margin:
                warnings.warn(
                    f"the {variable.name} reaches {low if is_below else high:g}, "
                    f"outside the trained range of {variable.low:g} to {variable.high:g}",
                    ChaoscastWarning,
                    stacklevel=5,
                )

    def _evaluate_inputs(self, channels: list[Channel], predictions: Any, rows: Any) -> FloatArray:
        """Return one trajectory's inputs. Past its end they repeat, for validation runs only."""
        arrays = [predictions, *(channel.values for channel in channels)]
        first, *values = (array[np.maximum(rows, 0) % len(array)] for array in arrays)
        pairs = zip(values, self.inputs, strict=True)
        return np.hstack([first, *((x - variable.shift) / variable.scale for x, variable in pairs)])

    def attach_inputs(
        self, dataset: Dataset, channels: list[list[Channel]], physics: Physics | None
    ) -> Dataset:
        """Return the dataset with its inputs. Without ``physics``, those columns are zero."""
        if not (self.inputs or self.physics_scaling):
            return dataset
        trajectories, width = [], dataset.point_count if self.physics_scaling else 0
        if physics:
            byte_count = 8 * width * sum(dataset.lengths)
            memory.require_memory(byte_count, "a hybrid fit", "pass less data")
        for trajectory, group in zip(dataset.trajectories, channels, strict=True):
            predictions = np.zeros((1, width))
            if physics:
                blocks = (flatten_rows(block) for _, block in iterate_blocks(trajectory))
                predictions = np.concatenate(
                    list(map(self.wrap_physics(physics, dataset.grid), blocks))
                )
                if not (is_finite := np.isfinite(predictions).all(axis=1)).all():
                    raise ChaoscastError(f"physics is not finite from row {is_finite.argmin()}")
            function = partial(self._evaluate_inputs, group, predictions)
            trajectories.append(ForcedTrajectory(trajectory, function, range(len(trajectory))))
        grid, grid_physics = (
            self.extend_grid(dataset.grid),
            physics and partial(self.wrap_physics, physics),
        )
        return replace(dataset, trajectories=tuple(trajectories), grid=grid, physics=grid_physics)

    def wrap_physics(self, physics: Physics, grid: Grid) -> Physics:
        """Return the function from rows (state, point) in the user's units to physics inputs."""
        cell_count = grid.point_count // grid.variable_count
        shift, scale = np.repeat(self.physics_scaling, cell_count, axis=0).T

        def predict_rows(rows: FloatArray) -> FloatArray:
            states = np.array(rows, np.float64).reshape(len(rows), *grid.snapshot_shape)
            with np.errstate(all="ignore"):
                predictions = np.asarray(physics(states), np.float64)
            if predictions.shape != states.shape:
                raise ChaoscastError(
                    f"physics must return states of the shape that it gets, {states.shape}, not "
                    f"{predictions.shape}"
                )
            return np.where(grid.is_masked, 0, (flatten_rows(predictions) - shift) / scale)

        return predict_rows


def _format_names(names: list[str]) -> str:
    if names == [DEFAULT_NAME]:
        return "a forcing"
    return f"the forcings {names}" if names else "no forcing"


def _compute_range(arrays: list[FloatArray]) -> Range:
    return min(float(x.min()) for x in arrays), max(float(x.max()) for x in arrays)
