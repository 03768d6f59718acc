"""The fitted map from a user's data to a model's input, and back."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from chaoscast.data import annual_phase
from chaoscast.data.cycle_basis import CycleBasis
from chaoscast.data.cycles import CycleModel, fit_cycles
from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows
from chaoscast.data.forced_trajectory import replace_values
from chaoscast.data.forcing import Forcing, Physics
from chaoscast.data.forcing_input import Channel, copy_channels, read_forcing
from chaoscast.data.gaps import bridge_gaps
from chaoscast.data.lazy import map_blocks
from chaoscast.data.reading import Dims, SpacingLike, read_dataset
from chaoscast.data.resampling import resample_periodic
from chaoscast.data.schema import MODEL_NAME, DomainPolicy, Schema
from chaoscast.data.time_axis import is_same_step
from chaoscast.errors import ChaoscastError, require_number
from chaoscast.geometry.grid import Grid
from chaoscast.geometry.partition import Tiling, get_partition
from chaoscast.runtime import memory
from chaoscast.runtime.cluster import Cluster

MAX_HISTORY_LENGTH = 2000  # no model reads earlier rows of a history
Role = Literal["history", "observations", "training", "transfer", "stream", "test"]


@dataclass(frozen=True)
class PreparedData:
    """Anomalies with their forcing, on the data's own grid."""

    dataset: Dataset
    working_grid: Grid  # the grid on which the model runs this data
    channels: list[list[Channel]]  # the forcing of each trajectory

    def resample(self) -> Dataset:
        """Return the dataset on the working grid."""
        return resample_dataset(self.dataset, self.working_grid)


@dataclass(frozen=True, eq=False)
class Preprocessor:
    """Checks inputs against the schema, removes trend and cycles, and attaches the forcing."""

    schema: Schema
    cycle: CycleModel | None
    forcing: Forcing
    physics: Physics | None = None  # of a hybrid; never saved
    shared_tiling: Tiling | None = None  # if set, the model may run on other grids
    # Set if the last two forcing series are the cosine and sine of the annual phase.
    steps_per_year: float | None = None

    @classmethod
    def fit(
        cls,
        dataset: Dataset,
        forcing: Any,
        physics: Physics | None,
        given: dict[str, Any],
        is_searched: bool,
    ) -> tuple[Self, Dataset]:
        """Fit to training data, and return that data preprocessed.

        ``given`` holds the settings that the user fixed. Parts that are not given are chosen from
        the data only if the other settings are searched too.
        """
        has_terms = any(map(given.get, ("seasons", "trend", "periods")))
        if physics is not None and (has_terms or not callable(physics)):
            raise ChaoscastError(
                "physics must be a function, and does not go with seasons, trend or periods"
            )
        cycle, steps_per_year = None if physics else fit_cycles(dataset, given, is_searched), None
        # The phase serves the linear base model, and mirrored training takes no forcing.
        if given.get("linear", is_searched) and not (physics or given.get("reflection")):
            has_annual_cycle = bool(cycle and cycle.basis.annual_count)
            steps_per_year = annual_phase.select_steps_per_year(dataset, has_annual_cycle)
        channels, forcing_labels = read_forcing(forcing, dataset, {})
        schema = replace(dataset.schema, forcing_labels=forcing_labels, name=MODEL_NAME)
        fitted_forcing = Forcing.fit(dataset, channels, physics is not None)
        preprocessor = cls(schema, cycle, fitted_forcing, physics, steps_per_year=steps_per_year)
        prepared = preprocessor._transform_dataset(dataset, dataset.grid, channels, "training")
        return preprocessor, prepared.dataset

    @property
    def settings(self) -> dict[str, Any]:
        """The values of the settings that belong to preprocessing."""
        basis = self.cycle.basis if self.cycle else CycleBasis()
        return {
            "seasons": basis.annual_count,
            "trend": bool(basis.trend),
            "periods": tuple(period for period, _ in basis.cycles) or False,
        }

    def describe_parts(self) -> list[str]:
        """Return a line for the trend and for each cycle."""
        return self.cycle.describe_parts() if self.cycle else []

    def add_forcing_columns(self, grid: Grid) -> Grid:
        """Return the grid with columns for the forcing and the annual phase."""
        grid = self.forcing.extend_grid(grid)
        return annual_phase.add_phase_columns(grid) if self.steps_per_year else grid

    def to_json(self) -> dict[str, Any]:
        """Return the model file's entries, apart from the grid and the cycle's coefficients."""
        return self.schema.to_json() | {
            "drivers": self.forcing.to_json(),
            "cycle_basis": self.cycle.basis.to_json() if self.cycle else None,
            "steps_per_year": self.steps_per_year,
        }

    @classmethod
    def from_json(
        cls, entries: dict[str, Any], grid: Grid, coefficients: FloatArray, physics: Physics | None
    ) -> Self:
        """Validate the entries of a model file. ``coefficients`` is (term, point), or empty."""
        forcing = Forcing.from_json(entries["drivers"], grid)
        if physics is not None and not forcing.physics_scaling:
            raise ChaoscastError("it is not a hybrid model, so it takes no physics")
        cycle = CycleModel.from_json(entries, coefficients, grid.point_count)
        if (steps_per_year := entries.get("steps_per_year")) is not None:
            steps_per_year = require_number("steps_per_year", steps_per_year, minimum=2)
        schema = Schema.from_json(entries, grid)
        return cls(schema, cycle, forcing, physics, steps_per_year=steps_per_year)

    def preprocess_data(
        self,
        data: Any,
        name: str,
        role: Role,
        forcing: Any = None,
        dims: Dims = None,
        dt: float | None = None,
        spacing: SpacingLike = None,
        cluster: Cluster | None = None,
        check_spacing: bool = True,
        min_length: int = 0,
    ) -> PreparedData:
        """Read and check an input that errors call ``name``.

        A history, observations and the data of a transfer may hold NaN.
        Of a history, only the rows after its last gap
        are kept; short gaps become NaN if those are fewer than ``min_length``, as they always do
        in observations. Training data may have another spacing and domain than the model, and so
        may any data if ``check_spacing`` is False.
        """
        if self.forcing.physics_scaling and self.physics is None:
            raise ChaoscastError(
                "this is a hybrid model: load it with its step function as physics"
            )
        domain: DomainPolicy = "any"
        if check_spacing and role not in ("training", "transfer"):
            domain = "uniform" if self.is_portable else "same"
        schema, tail = self.schema, MAX_HISTORY_LENGTH if role == "history" else None
        dataset = read_dataset(
            data,
            dims,
            dt,
            spacing,
            name=name,
            allow_missing=role in ("history", "observations", "transfer"),
            reference=schema,
            domain=domain,
            tail=tail,
            cluster=cluster,
        )
        if role == "history":
            last = dataset.select_last_segments()
            is_short = last is not dataset and min(last.lengths) < min_length
            dataset = bridge_gaps(dataset).select_last_segments() if is_short else last
        elif role == "observations":
            dataset = bridge_gaps(dataset)
        self._check_compatibility(dataset)
        grid = self._select_working_grid(dataset)
        channels = (
            {} if forcing is None else read_forcing(forcing, dataset, schema.forcing_labels)[0]
        )
        return self._transform_dataset(dataset, grid, channels, role)

    def transform_training_data(self, dataset: Dataset, forcing: Any) -> Dataset:
        """Preprocess another version of the data that ``fit`` has read."""
        dataset = replace(dataset, grid=self.schema.grid)
        channels = read_forcing(forcing, dataset, self.schema.forcing_labels)[0]
        return self._transform_dataset(dataset, dataset.grid, channels, "training").dataset

    def _transform_dataset(
        self, dataset: Dataset, grid: Grid, named_channels: dict[str, list[Channel]], role: Role
    ) -> PreparedData:
        if self.cycle:
            dataset = self.cycle.compute_anomalies(dataset, self.schema.dt)
        channels = self.forcing.order_channels(named_channels, len(dataset.trajectories))
        if role == "history" and self.forcing.inputs:  # a state outlives the call
            channels = copy_channels(channels)
        physics = self.physics if role in ("training", "transfer", "stream") else None
        dataset = self.forcing.attach_inputs(dataset, channels, physics)
        if self.steps_per_year:
            dataset = annual_phase.attach_phase(dataset, self.steps_per_year, self.schema.dt)
        return PreparedData(dataset, self.add_forcing_columns(grid), channels)

    def update(self, prepared: PreparedData) -> Self:
        """Return the preprocessor of a model that has been adapted to some new data."""
        dataset, schema = prepared.resample(), self.schema
        steps = zip(dataset.spacing, schema.spacing, strict=True)
        spacing = tuple((new or old) if self.shared_tiling else new for new, old in steps)
        grid, labels, dt = dataset.schema.grid, dataset.axis_labels, schema.dt or dataset.dt
        schema = replace(schema, grid=grid, axis_labels=labels, dt=dt, spacing=spacing)
        ranges = self.forcing.compute_ranges(prepared.channels, dataset.lengths)
        return replace(self, schema=schema, forcing=self.forcing.extend_ranges(ranges))

    def check_forcing(self, prepared: PreparedData, first_step: int, step_count: int) -> None:
        """Require the forcing to cover some steps after a history; warn if it is out of range."""
        if not self.forcing.inputs:
            return
        lengths = prepared.dataset.lengths
        ends = [length + first_step + step_count for length in lengths]
        for channels, end in zip(prepared.channels, ends, strict=True):
            for channel in channels:
                if not channel.is_constant and len(channel.values) < end:
                    raise ChaoscastError(
                        f"forcing has {len(channel.values)} time steps from the history's first, "
                        f"and must cover the history and the steps: expected at least {end}"
                    )
        # Earlier rows were checked by earlier calls.
        ranges = self.forcing.compute_ranges(
            prepared.channels, ends, step_count if first_step else 0
        )
        self.forcing.warn_outside_range(ranges)

    def restore_rows(self, rows: NDArray[Any], history: Dataset, first_step: int) -> NDArray[Any]:
        """Add trend, cycles and mask, in place, to (member, step, point) after a history."""
        if self.cycle:
            steps, start = first_step + 1 + np.arange(rows.shape[1]), 0
            repeats = len(rows) // len(history.trajectories)
            for metadata in history.metadata:
                dt, stop = self.schema.dt or history.dt, start + repeats * metadata.trajectory_count
                rows[start:stop] += self.cycle.extrapolate_values(metadata, steps, dt)
                start = stop
        if history.grid.mask:
            rows[..., history.grid.is_masked] = np.nan
        return rows

    def restore_dataset(self, anomalies: Dataset) -> Dataset:
        """Add trend and cycles to trajectories at the times of a dataset's ``origins``."""
        if not self.cycle:
            return anomalies
        negated = replace(self.cycle, coefficients=-self.cycle.coefficients)
        return negated.compute_anomalies(anomalies, self.schema.dt)

    @property
    def is_portable(self) -> bool:
        return self.shared_tiling is not None and not (
            self.schema.grid.mask or self.schema.grid.mesh or self.cycle
        )

    def _check_compatibility(self, dataset: Dataset) -> None:
        """Require the model's time step and mask, and a grid that it can run on."""
        name, dt, grid, expected = dataset.name, self.schema.dt, dataset.grid, self.schema.grid
        if dataset.dt and dt and not is_same_step(dataset.dt, dt):
            raise ChaoscastError(
                f"{name} has dt {dataset.dt:g}, and the model was trained at dt {dt:g}"
            )
        is_series = grid.point_count == 1 != expected.point_count
        is_same_rank = len(grid.shape) == len(expected.shape)
        is_valid_shape = is_same_rank if self.is_portable else grid.shape == expected.shape
        if is_series or not is_valid_shape or grid.variable_count != expected.variable_count:
            advice = (
                "time must be the first axis, and only shared tiles run on other grids (with "
                "linear=False, since a base model ties a model to its grid)"
            )
            if self.shared_tiling and not self.is_portable:
                advice = "a mask, a trend or a cycle ties a model to its grid"
            if is_series:
                advice = "an array with one axis is a series in time, so pass a snapshot as u[None]"
            raise ChaoscastError(f"{name} has grid {grid}, and the model has {expected}: {advice}")
        if grid.mask != expected.mask:
            point = int(
                np.argmax(grid.is_masked ^ (expected.is_masked if expected.mask else False))
            )
            raise ChaoscastError(
                f"{name} holds {'NaN' if grid.is_masked[point] else 'a value'} at "
                f"{dataset.describe_point(point)}, where the model's training data did not"
            )

    def _select_working_grid(self, dataset: Dataset) -> Grid:
        """Return the grid that covers the data's domain at the model's spacing."""
        if not (self.shared_tiling and self.is_portable):
            return dataset.grid
        axes, shape = get_partition(self.shared_tiling, dataset.grid).axes, []
        for axis, spacing, expected in zip(axes, dataset.spacing, self.schema.spacing, strict=True):
            point_count = axis.point_count
            if spacing and expected and not is_same_step(spacing, expected):
                if (
                    axis.boundary != "periodic"
                    or self.forcing.extend_grid(dataset.grid).forcing_field_count
                ):
                    raise ChaoscastError(
                        f"{dataset.name} has spacing {spacing:g}, and the model was trained at "
                        f"{expected:g}; only periodic data with no forcing field or physics can "
                        "be resampled"
                    )
                point_count = round(point_count * spacing / expected)
            if point_count < axis.size:
                raise ChaoscastError(
                    f"{dataset.name} spans {point_count} of the model's points, less than a tile "
                    f"of {axis.size}"
                )
            shape.append(point_count)
        is_same_shape = tuple(shape) == dataset.shape
        return dataset.grid if is_same_shape else replace(dataset.grid, shape=tuple(shape))


def resample_dataset(dataset: Dataset, grid: Grid) -> Dataset:
    """Return the same periodic domain on another number of points."""
    if grid == dataset.grid:
        return dataset
    memory.require_memory(2**14 * grid.point_count, "resampling this data", "check its spacing")

    def resample_block(block: FloatArray, _: slice) -> FloatArray:
        snapshots = flatten_rows(block).reshape(-1, *dataset.grid.snapshot_shape)
        return resample_periodic(snapshots, grid.shape)

    trajectories = [replace_values(x, map_blocks(x, resample_block)) for x in dataset.trajectories]
    steps = zip(dataset.spacing, dataset.shape, grid.shape, strict=True)
    spacing = tuple(step and step * old / new for step, old, new in steps)
    labels = replace(dataset.axis_labels, coordinates=())
    dataset = replace(dataset, grid=grid, spacing=spacing, axis_labels=labels, weights=None)
    return replace(dataset, trajectories=tuple(trajectories))
