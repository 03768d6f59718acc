"""The model file: one NetCDF file of plain arrays, with the settings as JSON."""

import json
import math
import zlib
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from chaoscast.assimilation.observations import count_variables
from chaoscast.backends.base import Array
from chaoscast.backends.residual import create_residual_space
from chaoscast.data.forcing import Physics
from chaoscast.data.preprocessor import Preprocessor
from chaoscast.data.scaling import Scaling
from chaoscast.errors import ChaoscastError, require_flag, require_integer, require_number
from chaoscast.geometry.grid import Grid, pack_mask
from chaoscast.geometry.partition import get_partition
from chaoscast.geometry.tiling import Tiling
from chaoscast.io.atomic import PathLike, replace_atomically, require_readable
from chaoscast.io.migrations import infer_quantization
from chaoscast.io.netcdf_lock import lock_netcdf
from chaoscast.models.linear import Autoregression, LinearModel
from chaoscast.models.parameters import BaseModel, ModelParameters, Quantization, count_features
from chaoscast.models.reservoir import STRIP_WIDTH, Reservoir
from chaoscast.models.settings import DISABLED_PARTS, Hyperparameters
from chaoscast.models.tendency import TendencyModel
from chaoscast.runtime import memory
from chaoscast.tuning.calibration import ProcessNoise
from chaoscast.tuning.result import FitResult
from chaoscast.tuning.validation import Validation

FORMAT_VERSION = 2
_COMMON_DIMENSIONS: dict[str, tuple[str, ...]] = {
    "input_weights": ("group", "node", "input"),
    "block_starts": ("block_strip",),
    "link_weights": ("group", "node", "slot"),
    "link_starts": ("group", "strip", "slot"),
    "bias": ("group", "node"),
    "readout": ("group", "output", "feature"),
    "basis": ("output", "rank"),
    "shift": ("variable",),
    "scale": ("variable",),
    "mask": ("masked_point",),
    "cycle": ("term", "point"),
    "spread": ("sample", "sample_point"),
}
_BASE_DIMENSIONS = {
    "base_components": ("base_point", "basis_component"),
    "base_persistence": ("base_point",),
    "base_forcing": ("forcing_column", "forcing_input"),
    "base_diagonal": ("lag", "component"),
    "base_weights": ("component", "regressor"),
}
_DIMENSIONS = _COMMON_DIMENSIONS | _BASE_DIMENSIONS
_GROUP_ARRAYS = ("input_weights", "link_weights", "link_starts", "bias", "readout")
Arrays = dict[str, Array]


@dataclass(frozen=True, eq=False)
class ModelRecord:
    """Everything that a model consists of."""

    result: FitResult
    given: tuple[str, ...]  # the settings that the user fixed
    preprocessor: Preprocessor

    def __post_init__(self) -> None:
        first = self.result.models[0]
        is_portable = not first.base or (
            isinstance(first.base, TendencyModel) and first.base.is_portable
        )
        tiling = first.settings.shared_tiling if is_portable else None
        object.__setattr__(self, "preprocessor", replace(self.preprocessor, shared_tiling=tiling))


def _get_stored_type(name: str) -> str:
    return "<i8" if name.endswith(("starts", "mask")) else "<f8"


def compute_checksum(description: str, arrays: Arrays) -> int:
    checksum = zlib.crc32(description.encode())
    for name in filter(arrays.__contains__, _DIMENSIONS):
        checksum = zlib.crc32(
            np.asarray(arrays[name], _get_stored_type(name)).ravel().data, checksum
        )
    return checksum


def write_model(record: ModelRecord, path: PathLike) -> None:
    """Write a model, atomically."""
    import netCDF4

    result, preprocessor = record.result, record.preprocessor
    first, errors = result.models[0], result.process_noise.errors
    by_model = [
        (
            x.reservoir.input_weights,
            x.reservoir.recurrent_weights,
            x.reservoir.recurrent_starts,
            x.reservoir.bias,
            x.readout,
        )
        for x in result.models
    ]
    arrays = dict(zip(_GROUP_ARRAYS, map(np.concatenate, zip(*by_model, strict=True)), strict=True))
    arrays |= {
        "block_starts": first.reservoir.block_starts,
        "basis": np.zeros((first.readout.shape[1], 0)) if first.basis is None else first.basis,
        "shift": first.scaling.shift,
        "scale": first.scaling.scale,
        "mask": np.flatnonzero(first.grid.is_masked),
        "cycle": preprocessor.cycle.coefficients if preprocessor.cycle else np.zeros((0, 1)),
        "spread": np.zeros((0, first.grid.point_count)) if errors is None else errors,
    }
    tendency = first.base.to_json() if isinstance(first.base, TendencyModel) else None
    if base := first.base if isinstance(first.base, LinearModel) else None:
        components = (
            np.zeros((len(base.persistence), 0)) if base.components is None else base.components
        )
        values = components, base.persistence, base.forcing_basis, *base.autoregression[:2]
        arrays |= zip(_BASE_DIMENSIONS, values, strict=True)
    sensor_noise = result.observation_noise
    entries = {
        "base": base and [*base.autoregression[2:], base.gain],
        "tendency": tendency,
        "settings": asdict(first.settings),
        "given": record.given,
        "alpha": result.alpha,
        "observation_noise": None if sensor_noise is None else sensor_noise.tolist(),
        "validation": result.validation and asdict(result.validation),
        "value_range": first.value_range,
        "trajectories_seen": first.trajectory_count,
        "input_ranks": [model.input_rank for model in result.models],
        "quantizations": [model.quantization for model in result.models],
    }
    description = json.dumps(entries | preprocessor.schema.grid.to_json() | preprocessor.to_json())
    with (
        replace_atomically(path) as temporary,
        lock_netcdf(),
        netCDF4.Dataset(temporary, "w") as file,
    ):
        file.chaoscast_format = FORMAT_VERSION
        file.description, file.checksum = description, compute_checksum(description, arrays)
        for name in arrays:
            dimensions = _DIMENSIONS[name]
            for dimension, size in zip(dimensions, arrays[name].shape, strict=True):
                if dimension not in file.dimensions:
                    file.createDimension(dimension, size)
            variable = file.createVariable(name, _get_stored_type(name)[1:], dimensions)
            if arrays[name].size:
                variable[...] = arrays[name]


def read_model(path: PathLike, physics: Physics | None = None) -> ModelRecord:
    """Read a model. The kernels check no bounds, so everything is validated here."""
    import netCDF4

    source = require_readable(path)
    try:
        with lock_netcdf(), netCDF4.Dataset(source) as file:
            file.set_auto_maskandscale(False)
            if "chaoscast_format" not in file.ncattrs():
                raise ChaoscastError("it is not a chaoscast model")
            if (version := int(file.chaoscast_format)) > FORMAT_VERSION:
                raise ChaoscastError(
                    f"it has format {version}, which is newer than this chaoscast reads "
                    f"({FORMAT_VERSION}); upgrade chaoscast"
                )
            names = _DIMENSIONS if "base_weights" in file.variables else _COMMON_DIMENSIONS
            size = sum(8 * math.prod(file[name].shape) for name in names)
            memory.require_memory(size, "it", "load it on a larger machine")
            arrays = {name: np.asarray(file[name][...], _get_stored_type(name)) for name in names}
            if compute_checksum(description := file.description, arrays) != file.checksum:
                raise ChaoscastError("it is damaged: its checksum is wrong")
        return _build_record(version, json.loads(description), arrays, physics)
    except ChaoscastError as error:
        raise ChaoscastError(f"cannot read {path}: {error}") from error
    except Exception as error:  # a damaged description fails in many ways
        cause = getattr(error, "strerror", None) or error
        raise ChaoscastError(
            f"cannot read {path}: it is truncated, damaged or not a chaoscast model ({cause})"
        ) from error


def _build_record(
    version: int, entries: dict[str, Any], arrays: Arrays, physics: Physics | None
) -> ModelRecord:
    tiling = entries["settings"]["tiling"]
    settings = Hyperparameters(
        **DISABLED_PARTS
        | entries["settings"]
        | {"tiling": tiling if tiling == "single" else Tiling(**tiling)}
    )
    grid = Grid.from_json(entries)
    memory.require_memory(100 * grid.point_count, "its grid", "the file is probably damaged")
    grid = replace(grid, mask=pack_mask(np.isin(np.arange(grid.point_count), arrays["mask"])))
    preprocessor = Preprocessor.from_json(entries, grid, arrays["cycle"], physics)
    grid, scaling = (
        preprocessor.add_forcing_columns(grid),
        Scaling(arrays["shift"], arrays["scale"]),
    )
    has_base = settings.linear or settings.component_count or "base_weights" in arrays
    base: BaseModel | None = None
    if settings.tendency:
        base = TendencyModel.from_json(entries["tendency"], scaling, grid)
    elif has_base:
        base = _build_base_model(entries["base"], scaling, grid, arrays)
    _require_consistent(settings, grid, base, arrays)
    low, high = (require_number("the range", value) for value in entries["value_range"])
    models, unset = [], [None] * settings.reservoirs
    stored = zip(
        entries.get("input_ranks", unset), entries.get("quantizations", unset), unset, strict=True
    )
    for index, (rank, quantization, _) in enumerate(stored):
        input_weights, *others, readout = (
            np.split(arrays[x], settings.reservoirs)[index] for x in _GROUP_ARRAYS
        )
        model = ModelParameters(
            settings=replace(settings, seed=settings.seed + index),
            reservoir=Reservoir(input_weights, arrays["block_starts"], *others, settings.leak),  # type: ignore[call-arg,arg-type]
            scaling=scaling,
            base=base,
            readout=readout,
            value_range=(low, high),
            grid=grid,
            trajectory_count=require_integer("trajectories_seen", entries["trajectories_seen"]),
            basis=arrays["basis"] if arrays["basis"].size else None,
            input_rank=None if rank is None else require_integer("an input rank", rank),
            quantization=quantization and Quantization._make(quantization),
            physics=physics and partial(preprocessor.forcing.wrap_physics, physics),
        )
        models.append(
            replace(model, quantization=infer_quantization(model)) if version == 1 else model
        )
    if (validation := entries["validation"]) is not None:
        errors = {name: (float(a), float(b)) for name, (a, b) in validation["errors"].items()}
        if not errors["model"][0] >= 0:
            raise ChaoscastError("it is damaged: its validation has no error")
        validation = Validation(**validation | {"errors": errors})
    alpha = None if entries["alpha"] is None else require_number("alpha", entries["alpha"])
    noise = ProcessNoise(arrays["spread"] if arrays["spread"].size else None)
    return ModelRecord(
        FitResult(tuple(models), noise, validation, alpha, _read_noise(entries, preprocessor)),
        tuple(name for name in vars(settings) if name in entries["given"]),
        preprocessor,
    )


def _read_noise(entries: dict[str, Any], preprocessor: Preprocessor) -> Array | None:
    if (values := entries.get("observation_noise")) is None:
        return None
    if len(values) != count_variables(preprocessor.schema.grid, preprocessor.schema.axis_labels):
        raise ChaoscastError("it is damaged: observation_noise does not fit its grid")
    return np.array([require_number("observation_noise", x, minimum=0) for x in values])


def _build_base_model(
    entry: list[Any], scaling: Scaling, grid: Grid, arrays: Arrays
) -> LinearModel:
    components, persistence, forcing_basis, diagonal, weights = map(
        arrays.__getitem__, _BASE_DIMENSIONS
    )
    order, is_seasonal = require_integer("order", entry[0], 0), require_flag("seasonal", entry[1])
    count, input_count = components.shape[1] or grid.point_count, forcing_basis.shape[1]
    is_valid = (
        weights.shape == (count, (order + 2 * is_seasonal) * count + input_count + 1)
        and (len(components), len(forcing_basis))
        == (grid.point_count, grid.column_count - grid.point_count)
        and diagonal.shape[1:] == (count,)
        and persistence.shape == (grid.point_count,)
        and input_count >= 2 * is_seasonal
        and all(np.isfinite(arrays[name]).all() for name in _BASE_DIMENSIONS)
    )
    if not is_valid:
        raise ChaoscastError("it is damaged: its base model does not fit its grid")
    regression = Autoregression(diagonal, weights, order, is_seasonal)
    gain = require_number("gain", entry[2], greater_than=0)
    return LinearModel(
        scaling,
        components if components.size else None,
        persistence,
        forcing_basis,
        regression,
        gain,
    )


def _require_consistent(
    settings: Hyperparameters, grid: Grid, base: BaseModel | None, arrays: Arrays
) -> None:
    reservoir_grid = create_residual_space(base, settings.tiling, grid).grid if base else grid
    partition, is_block = (
        get_partition(settings.tiling, reservoir_grid),
        settings.input_layout == "block",
    )
    strip_count, point_count = math.ceil(settings.size / STRIP_WIDTH), grid.point_count
    is_pointwise = base is not None or not settings.shared_tiling or arrays["mask"].size > 0
    valid_sizes = {
        "group": [partition.group_count * settings.reservoirs],
        "sample": range(2**20),
        "sample_point": [point_count],
        "node": [settings.size],
        "input": [1 if is_block else partition.input_count],
        "block_strip": [strip_count if is_block else 0],
        "strip": [strip_count],
        "slot": [math.ceil(settings.degree)],
        "output": [partition.output_count],
        "feature": [count_features(settings, partition)],
        "rank": range(point_count + 1 if settings.tiling == "single" and not base else 1),
        "variable": [1, grid.variable_count, *[point_count] * is_pointwise],
        "masked_point": range(point_count),
        "term": range(2**20),
        "point": [1, point_count],
    }
    upper_bounds = {"block_starts": partition.input_count, "link_starts": settings.size}
    upper_bounds |= {"link_weights": 2**62, "mask": point_count}
    for name, dimensions in _COMMON_DIMENSIONS.items():
        values = arrays[name]
        has_shape = all(n in valid_sizes[d] for n, d in zip(values.shape, dimensions, strict=True))
        is_valid = (
            (values >= 0) & (values < upper_bounds[name])
            if name in upper_bounds
            else np.isfinite(values)
        )
        if not (has_shape and is_valid.all()) or (name == "scale" and (values <= 0).any()):
            raise ChaoscastError(f"it is damaged: {name} does not fit its settings")
