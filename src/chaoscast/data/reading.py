"""Conversion of a user's data to a validated `Dataset`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chaoscast.data import missing
from chaoscast.data.dataset import Dataset, FloatArray, Origin
from chaoscast.data.endpoints import drop_repeated_endpoints
from chaoscast.data.labels import read_axis_labels
from chaoscast.data.lazy import map_blocks
from chaoscast.data.metadata import ArrayMetadata
from chaoscast.data.missing_codes import replace_missing_codes
from chaoscast.data.resampling import build_even_axis, interpolate_rows
from chaoscast.data.schema import DomainPolicy, Schema, Spacing, infer_grid_spacing
from chaoscast.data.sources import Dims as Dims
from chaoscast.data.sources import Source, read_source
from chaoscast.data.time_axis import TimeAxisError, UnevenTimesError, is_same_step
from chaoscast.errors import ChaoscastError, require_number
from chaoscast.geometry.grid import AxisLabels, Grid
from chaoscast.runtime.cluster import Cluster

SpacingLike = float | Sequence[float | None] | None
_NO_LABELS = AxisLabels()


def read_dataset(
    data: Any,
    dims: Dims = None,
    dt: float | None = None,
    spacing: SpacingLike = None,
    *,
    name: str = "the data",
    allow_nan: bool = False,
    allow_missing: bool = False,
    reference: Schema | None = None,
    domain: DomainPolicy = "same",
    tail: int | None = None,
    cluster: Cluster | None = None,
) -> Dataset:
    """Read an array, an xarray or pandas object, or a list of them, that errors call ``name``.

    Each item is aligned with ``reference`` and with the items before it; ``domain`` says which
    coordinates may differ. With ``allow_nan`` the values are not checked, and the mask is that of
    ``reference``. With ``allow_missing``, NaN outside the mask marks a value as not observed.
    ``tail`` limits the check of data on disk to its last rows, and implies ``allow_missing``.
    """
    is_list = isinstance(data, list | tuple)
    if is_list and not data:
        raise ChaoscastError(f"{name} is an empty list")
    dt = None if dt is None else require_number("dt", dt, greater_than=0)
    if reference and reference.grid.mesh and domain == "any":
        domain = "uniform"  # the mesh does not describe points with other coordinates
    schema, labels, is_clean = reference, reference.axis_labels if reference else _NO_LABELS, True
    sources, spacings, item_domain = list[Source](), list[Spacing](), domain
    for index, item in enumerate(data if is_list else [data]):
        item_name = f"item {index} of {name}" if is_list else name
        trajectories, metadata = read_source(item, dims, labels, item_name)
        if not all(map(missing.is_clean, trajectories)):
            is_clean = False
            trajectories = [
                replace_missing_codes(x, item_name) if isinstance(x, np.ndarray) else x
                for x in trajectories
            ]
        if metadata.time_axis:
            trajectories, metadata = _regularize_times(
                trajectories, metadata, dt, reference, item_name
            )
        if not reference or reference.grid.shape != metadata.shape:
            trajectories, metadata = drop_repeated_endpoints(trajectories, metadata)
        if metadata.labels is not None:
            if schema:
                metadata, labels = schema.align_metadata(metadata, item_name, item_domain)
            else:
                labels = read_axis_labels(metadata)
            spacings.append(infer_grid_spacing(labels))
            labels = schema.merge_labels(labels, metadata.shape, item_domain) if schema else labels
            if schema and item_domain != "any":
                schema = replace(schema, axis_labels=labels)
            else:
                # The first labeled item defines the domain of the others.
                schema = Schema(Grid(metadata.shape), labels, None, spacings[-1], name=item_name)
                item_domain = "same"
            if metadata.permutations:
                trajectories = [map_blocks(x, partial(_permute, metadata)) for x in trajectories]
        sources.append((trajectories, metadata))
    all_metadata = tuple(metadata for _, metadata in sources)
    grids = {Grid(x.shape, x.variable_count) for x in all_metadata}
    if len(grids) > 1:
        listing = ", ".join(sorted(map(str, grids)))
        raise ChaoscastError(f"the trajectories of {name} have different grids: {listing}")
    grid = grids.pop()
    if reference and reference.grid.mesh:
        if grid.shape != reference.grid.shape:
            raise ChaoscastError(
                f"{name} has grid {grid}; expected {reference.grid}, because {reference.name} is "
                "tied to its points"
            )
        grid = replace(grid, mesh=reference.grid.mesh)
    if reference and not spacings and labels.coordinates:
        labels = reference.merge_labels(_NO_LABELS, grid.shape, domain)
    steps = [x.time_axis.infer_step() for x in all_metadata if x.time_axis and not x.has_row_index]
    segments, origins = zip(*_split_at_gaps(sources), strict=True)
    dataset = Dataset(
        trajectories=segments,
        grid=grid,
        dt=_require_one_step("dt", [dt, *steps], name),
        spacing=_resolve_spacing(spacing, spacings, all_metadata[0], name),
        axis_labels=labels,
        weights=_compute_area_weights(labels, grid) if spacings else None,
        metadata=all_metadata,
        origins=origins,
        is_list=is_list,
        cluster=cluster,
        name=name,
    )
    if reference and reference.grid.snapshot_shape == grid.snapshot_shape:
        if domain == "same":
            reference.check_spacing(dataset.spacing, name)
        if allow_nan:
            return missing.apply_mask(dataset, reference.grid.is_masked)
    if allow_nan or is_clean:
        return dataset
    if not (allow_missing or tail):
        return missing.infer_mask(dataset)
    is_same_grid = reference and reference.grid.snapshot_shape == grid.snapshot_shape
    maskable = reference.grid.is_masked if reference and is_same_grid else reference is None
    return missing.mark_missing(dataset, maskable, tail)


def drop_member_dim(dims: Dims, truth: Any) -> Dims:
    """Return the axes of the truth, given those of an unlabeled forecast or ensemble."""
    first = truth[0] if isinstance(truth, list | tuple) and truth else truth
    if dims is None or isinstance(dims, str) or getattr(first, "ndim", 0) != len(dims) - 1:
        return dims
    return [dim for dim in dims if dim != "member"]


def read_dataset_stream(
    data: Any, dims: Dims = None, dt: float | None = None, spacing: SpacingLike = None
) -> Iterator[Dataset]:
    """Yield a dataset for each chunk of an iterator, or one dataset for any other data."""
    schema = None
    for chunk in data if isinstance(data, Iterator) else [data]:
        dataset = read_dataset(chunk, dims, dt, spacing, reference=schema)
        schema = schema or replace(dataset.schema, name="the first chunk")
        if dataset.grid != schema.grid:
            raise ChaoscastError(f"the stream's grid changes from {schema.grid} to {dataset.grid}")
        yield dataset
    if schema is None:
        raise ChaoscastError("the stream is empty")


def _regularize_times(
    trajectories: list[Any],
    metadata: ArrayMetadata,
    dt: float | None,
    reference: Schema | None,
    name: str,
) -> Source:
    """Put descending dates in ascending order, and resample uneven times to ``dt``."""
    assert metadata.time_axis
    axis = replace(
        metadata.time_axis, weekdays_only=reference.skips_weekends if reference else None
    )
    # Descending numbers may be ages, which are in chronological order already.
    is_changed = axis.is_descending
    if is_changed:
        trajectories, axis = [x[::-1] for x in trajectories], replace(axis, times=axis.times[::-1])
    try:
        axis.infer_step()
    except UnevenTimesError as error:
        if dt is None:
            raise ChaoscastError(f"in {name}, {error}; pass dt= to resample them") from error
        even_axis = build_even_axis(axis, dt, len(trajectories) * math.prod(metadata.shape))
        trajectories = [interpolate_rows(x, axis, even_axis) for x in trajectories]
        axis, is_changed = even_axis, True
    except TimeAxisError as error:
        raise ChaoscastError(f"in {name}, {error}") from error
    if reference and reference.skips_weekends and axis.has_dates and not axis.skips_weekends:
        raise ChaoscastError(
            f"{reference.name} has one row per weekday, and {name} has other rows too"
        )
    sizes = metadata.sizes | {metadata.time_dim: len(axis.times)}
    return trajectories, replace(metadata, sizes=sizes, time_axis=axis, has_changed_rows=is_changed)


def _permute(metadata: ArrayMetadata, block: NDArray[Any], _: slice) -> NDArray[Any]:
    """Apply ``metadata.permutations`` to a block of rows."""
    dims = (metadata.variable_dim, *metadata.space_dims)
    values = block.reshape(-1, metadata.sizes.get(metadata.variable_dim, 1), *metadata.shape)
    for dim, permutation in metadata.permutations.items():
        values = values.take(permutation, 1 + dims.index(dim))
    return values.reshape(block.shape)


def _split_at_gaps(sources: list[Source]) -> Iterator[tuple[Any, Origin]]:
    index = 0
    for trajectories, metadata in sources:
        axis = metadata.time_axis
        segments = [(x, axis.select_rows(x)) for x in axis.find_segments()] if axis else []
        for trajectory in trajectories:
            if not axis:
                yield trajectory, Origin(index, 0, None)
            for rows, times in segments:
                axes = (None, times) if metadata.has_row_index else (times, None)
                yield trajectory[rows], Origin(index, rows.start or 0, *axes)
            index += 1


def _compute_area_weights(labels: AxisLabels, grid: Grid) -> FloatArray | None:
    """Return cos(latitude) at each point, if a coordinate is a latitude in degrees."""
    for coordinate in labels.coordinates:
        if coordinate.kind == "latitude" and np.abs(coordinate.values).max() <= 90:
            shape = [size if i in coordinate.axes else 1 for i, size in enumerate(grid.shape)]
            cosines = np.cos(np.radians(coordinate.values.astype(np.float64))).reshape(shape)
            return np.broadcast_to(cosines, grid.snapshot_shape).ravel()
    return None


def _require_one_step(parameter: str, values: Sequence[float | None], name: str) -> float | None:
    steps = [value for value in values if value is not None]
    for step in steps:
        if not is_same_step(step, steps[0]):
            raise ChaoscastError(f"{name} has two values of {parameter}: {steps[0]:g} and {step:g}")
    return steps[0] if steps else None


def _resolve_spacing(
    spacing: SpacingLike, inferred: list[Spacing], metadata: ArrayMetadata, name: str
) -> Spacing:
    """Combine the ``spacing`` argument with the spacing of each labeled item."""
    axis_count = len(metadata.shape)
    if spacing is None and not inferred:
        return (None,) * axis_count
    steps = list(spacing) if isinstance(spacing, Sequence | np.ndarray) else [spacing] * axis_count
    if len(steps) == len(is_singleton := metadata.singleton_axes) > axis_count:
        steps = [step for step, flag in zip(steps, is_singleton, strict=True) if not flag]
    if len(steps) != axis_count:
        raise ChaoscastError(
            f"spacing has {len(steps)} values, and {name} has {axis_count} space axes"
        )
    steps = [
        None if step is None else require_number("spacing", step, greater_than=0) for step in steps
    ]
    if any(step is not None for step in steps) and metadata.labels is not None:
        labels = read_axis_labels(metadata)
        for axis, step in enumerate(steps):
            if step and (uneven := labels.find_nonuniform_coordinate(axis)):
                raise ChaoscastError(
                    f"spacing is {step:g}, and {name} has the non-uniform coordinate {uneven.name}"
                )
    by_axis = zip(steps, *filter(None, inferred), strict=True)
    return tuple(_require_one_step("the spacing", values, name) for values in by_axis)
