"""Fitting a readout to data, starting from zero or from a trained one."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from chaoscast.backends.base import Backend, FeatureSource
from chaoscast.backends.cpu import quantization
from chaoscast.backends.cpu.features import FeatureStream
from chaoscast.backends.cpu.row_sums import FeatureCache, count_gram_threads
from chaoscast.backends.cuda.features import DeviceFeatures
from chaoscast.backends.residual import encode_dataset
from chaoscast.data.dataset import Dataset, FloatArray
from chaoscast.data.forced_trajectory import replace_values
from chaoscast.data.scaling import Scaling
from chaoscast.errors import ChaoscastError
from chaoscast.geometry.grid import Grid
from chaoscast.geometry.partition import get_partition
from chaoscast.models.parameters import (
    BaseModel,
    ModelParameters,
    Quantization,
    count_features,
)
from chaoscast.models.reservoir import draw_reservoir
from chaoscast.models.settings import Hyperparameters
from chaoscast.runtime import memory, progress
from chaoscast.training import iterative, regression
from chaoscast.training.recovery import add_recovery_rows
from chaoscast.training.subspace import find_target_basis, select_input_rank

DISABLING_RIDGE = 1e30  # this ridge stands for a readout of zeros
_MAX_PRELOADED_VALUES = 2**26
GroupReadout = tuple[FloatArray, Quantization | None]


def require_feasible(settings: Hyperparameters, dataset: Dataset) -> None:
    """Refuse a fit that has no rows or does not fit in memory, before anything is allocated."""
    if max(dataset.lengths) < settings.washout + 2:
        raise ChaoscastError(
            f"the data is too short: its longest trajectory has {max(dataset.lengths)} samples; "
            f"expected at least {settings.washout + 2} (washout={settings.washout} + 2)"
        )
    if settings.reflection and dataset.grid.column_count > dataset.point_count:
        raise ChaoscastError("reflection cannot be assumed with a forcing or with physics")
    partition = get_partition(settings.tiling, dataset.grid)
    feature_count = count_features(settings, partition)
    fan_in = 1 if settings.input_layout == "block" else partition.input_count
    weight_count = (
        settings.size * (fan_in + 3 * settings.degree) + feature_count * partition.output_count
    )
    gram_bytes = 8 * feature_count**2 * count_gram_threads(feature_count)
    index_bytes = 40 * settings.shifts * partition.tile_count * partition.input_count
    memory.require_memory(
        gram_bytes
        + index_bytes
        + 24 * (partition.group_count * weight_count + 1024 * feature_count),
        f"a fit with size {settings.size}",
        "lower size, or share one reservoir between tiles",
    )


def initialize_model(
    settings: Hyperparameters, dataset: Dataset, base: BaseModel | None = None
) -> ModelParameters:
    """A random reservoir, scaled to some data, with a readout of zeros."""
    require_feasible(settings, encoded := encode_dataset(base, settings.tiling, dataset))
    partition, scaling = get_partition(settings.tiling, encoded.grid), Scaling.create_identity()
    if base:
        scaling = base.scaling
    elif settings.normalize:
        scaling = Scaling.fit(dataset, pooled=bool(settings.shared_tiling))
    shape = partition.group_count, partition.output_count, count_features(settings, partition)
    reservoir, value_range = draw_reservoir(settings, partition), scaling.compute_range(dataset)
    return ModelParameters(
        settings,
        reservoir,
        scaling,
        np.zeros(shape),
        value_range,
        dataset.grid,
        base=base,
        physics=dataset.physics,
    )


def train_model(
    backend: Backend,
    settings: Hyperparameters,
    dataset: Dataset,
    is_ridge_fixed: bool = True,
    base: BaseModel | None = None,
) -> ModelParameters:
    """The ridge fit. Unless the ridge is fixed, it is raised where the solve is singular."""
    source, name = initialize_model(settings, dataset, base), "ridge" if is_ridge_fixed else None
    parameters, ridge = update_readout(backend, source, dataset, settings.ridge, name)
    return replace(parameters, settings=replace(settings, ridge=ridge))


def update_readout(
    backend: Backend,
    source: ModelParameters,
    dataset: Dataset,
    penalty: float,
    fixed_name: str | None,
) -> tuple[ModelParameters, float]:
    """Fit with a penalty on the distance from the source's readout; see ``solve_until_regular``."""
    if penalty >= DISABLING_RIDGE:
        return extend_model(source, dataset), penalty
    return regression.solve_until_regular(
        lambda x: sweep_penalties(backend, source, dataset, [x], True)[0], penalty, fixed_name
    )


def sweep_penalties(
    backend: Backend,
    source: ModelParameters,
    dataset: Dataset,
    penalties: Sequence[float],
    is_final: bool = False,
) -> list[ModelParameters | None]:
    """A model for each penalty from one pass over the data, or None where it is singular.

    Only a final model is worth quantizing and truncating.
    """
    require_feasible(source.settings, encode_dataset(source.base, source.settings.tiling, dataset))
    has_span = source.trajectory_count == 0 or source.basis is not None
    basis, min_rank = find_target_basis(source, dataset) if has_span else (None, 0)
    template = replace(extend_model(source, dataset), basis=basis)
    options = quantization.list_quantizations(template) if is_final and not source.base else []
    training = add_recovery_rows(source, _preload_rows(source.settings, dataset))
    stream = FeatureStream(source, training, basis)
    streams = [stream.select_group(group) for group in range(stream.partition.group_count)]
    with progress.track_task("Fitting", len(streams) * stream.row_count) as report:
        by_group = backend.map_groups(partial(_solve_group, penalties, options), streams, report)

    def assemble_model(results: Sequence[GroupReadout]) -> ModelParameters:
        weights, formats = zip(*results, strict=True)
        readout = np.array(weights) if basis is None else basis @ np.array(weights)
        common = formats[0] if len(set(formats)) == 1 else None
        model = replace(template, readout=readout, quantization=common)
        return replace(
            model, input_rank=select_input_rank(model, min_rank, dataset) if is_final else None
        )

    by_penalty = zip(*by_group, strict=True)
    return [assemble_model(results) if all(results) else None for results in by_penalty]


def _preload_rows(settings: Hyperparameters, dataset: Dataset) -> Dataset:
    """Each group reads all rows, so stored data of a moderate size is read once for all."""
    is_reread = get_partition(settings.tiling, dataset.grid).group_count > 1 and not dataset.cluster
    if not is_reread or sum(dataset.lengths) * dataset.point_count > _MAX_PRELOADED_VALUES:
        return dataset
    return dataset.replace_trajectories(
        [replace_values(x, np.asarray(x)) for x in dataset.trajectories]
    )


def _solve_group(
    penalties: Sequence[float],
    options: list[Quantization],
    stream: FeatureStream,
    source: FeatureSource,
    report: progress.ProgressCallback,
) -> list[GroupReadout | None]:
    settings, prior = stream.parameters.settings, stream.parameters.readout[stream.group]
    prior = prior if stream.basis is None else stream.basis.T @ prior
    remaining = float(stream.row_count)

    def report_pass(row_count: float) -> None:
        # The number of passes is unknown, so each takes a third of what remains of the bar.
        nonlocal remaining
        report(amount := remaining * -math.expm1(-0.4 * row_count / stream.row_count))
        remaining -= amount

    def finish_solution(solution: regression.Solution | None) -> GroupReadout | None:
        if solution is None or not options:
            return solution and (solution.weights, None)
        test_rows = stream.compute_test_rows(quantization.TEST_ROW_COUNT)
        return quantization.select_quantization(options, *solution, *test_rows)

    results: dict[float, GroupReadout | None] = {}
    plan = (
        _plan_iteration(stream, source, len(penalties)) if settings.solver == "iterative" else None
    )
    if plan:
        source = FeatureCache(stream) if plan.caches_rows else source
        solutions = iterative.solve_iteratively(
            source, stream.row_count, plan, penalties, prior, report_pass
        )
        results = {penalty: finish_solution(solution) for penalty, solution in solutions.items()}
    if unsolved := [penalty for penalty in penalties if penalty not in results]:
        equations = source.accumulate_equations(report_pass if plan else report)
        finished = map(finish_solution, regression.solve_equations(equations, unsolved, prior))
        results |= zip(unsolved, finished, strict=True)
    report(remaining if plan else 0)
    return [results[penalty] for penalty in penalties]


def _plan_iteration(
    stream: FeatureStream, source: FeatureSource, penalty_count: int
) -> iterative.SolverPlan | None:
    """None if the direct solve is cheaper. Several penalties each need their own factor."""
    sizes = stream.partition, stream.row_count, penalty_count * stream.output_count
    plan = iterative.plan_solver(stream.parameters.settings, *sizes, is_local=source is stream)
    is_useful = penalty_count == 1 or (
        plan.cost < iterative.MAX_USEFUL_COST
        and iterative.can_hold_factors(stream.feature_count, penalty_count)
    )
    return (
        plan if is_useful and plan.thinning > 1 and not isinstance(source, DeviceFeatures) else None
    )


def unshare_tiles(source: ModelParameters, grid: Grid) -> ModelParameters:
    """The same shared-tile model on one grid, with a copy of its weights for each tile."""
    assert source.settings.shared_tiling
    tiling = replace(source.settings.shared_tiling, shared=False)
    count = get_partition(tiling, grid).group_count
    names = ("input_weights", "recurrent_weights", "recurrent_starts", "bias")
    copies = {name: getattr(source.reservoir, name).repeat(count, axis=0) for name in names}
    settings, readout = (
        replace(source.settings, tiling=tiling, shifts=1),
        source.readout.repeat(count, 0),
    )
    reservoir = replace(source.reservoir, **copies)
    return replace(source, settings=settings, reservoir=reservoir, readout=readout, grid=grid)


def extend_model(source: ModelParameters, dataset: Dataset) -> ModelParameters:
    """The source with the range, grid and trajectory count of new data, ready for a new readout."""
    lows, highs = zip(source.value_range, source.scaling.compute_range(dataset), strict=True)
    return replace(
        source,
        value_range=(min(lows), max(highs)),
        grid=dataset.grid,
        trajectory_count=source.trajectory_count + len(dataset.trajectories),
        basis=None,
        input_rank=None,
        quantization=None,
    )
