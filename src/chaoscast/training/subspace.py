"""The low-dimensional subspace in which a smooth field moves.

A readout is a combination of its targets, so its rank is at most theirs. Working in their span
makes the fit and the closed loop of a single reservoir several times cheaper.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from chaoscast.backends.cpu.engine import CPU
from chaoscast.backends.cpu.quantization import NEGLIGIBLE_CHANGE, TEST_ROW_COUNT
from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows
from chaoscast.geometry.partition import get_partition
from chaoscast.models.parameters import ModelParameters
from chaoscast.runtime import threads

MIN_TRUNCATED_WEIGHTS = 2**16  # fewer input weights cost too little to be worth the test
_MIN_RELATIVE_RMS = 1e-7  # a weaker direction is lost in single precision
_MAX_RANK_FRACTION = 0.7
_MAX_TESTED_RANKS = 8


def find_target_basis(source: ModelParameters, dataset: Dataset) -> tuple[FloatArray | None, int]:
    """An orthonormal basis of the scaled targets and the source's basis, by decreasing variance.

    Also returns the number of its vectors in which the data varies more than the training noise.
    The basis is None if it would gain nothing.
    """
    settings, grid, point_count = source.settings, dataset.grid, dataset.point_count
    acts_on_points = source.base or grid.mask or settings.bounded or grid.column_count > point_count
    is_eligible = settings.tiling == "single" and settings.precision == "single"
    if acts_on_points or not (is_eligible and 32 <= point_count <= min(settings.size, 2048)):
        return None, 0
    max_rank, compute = _MAX_RANK_FRACTION * point_count, partial(_compute_covariance, source)
    targets = dataset.replace_trajectories(
        [x[settings.washout + 1 :] for x in dataset.trajectories]
    )
    with threads.limit_blas_for_work(point_count**2 * (sum(dataset.lengths) + 4 * point_count)):
        # A few rows are enough to show that most data has full rank.
        sample = dataset.replace_trajectories([next(targets.iterate_blocks())])
        if _find_eigenvectors(compute(sample)).shape[1] > max_rank:
            return None, 0
        covariance = np.sum(targets.map_partitions(compute), axis=0)
        # The closed loop corrects the mean along the scale vector, so that must be in the span.
        scale = source.scaling.broadcast_to_points(point_count)[1][:, None]
        for vectors in (scale if settings.conserve_mean else None, source.basis):
            if vectors is not None:
                unit = vectors / np.linalg.norm(vectors, axis=0)
                covariance += np.trace(covariance) / point_count * (unit @ unit.T)
        if not 0 < (basis := _find_eigenvectors(covariance)).shape[1] <= max_rank:
            return None, 0
        noise = settings.noise**2 * sum(targets.lengths) * (1 + settings.reflection)
        return basis, int((np.einsum("pr,pr->r", basis, covariance @ basis) > noise).sum())


def _compute_covariance(source: ModelParameters, dataset: Dataset) -> FloatArray:
    mirror_index = get_partition("single", dataset.grid).mirror_index
    covariance = np.zeros((dataset.point_count,) * 2)
    for block in dataset.iterate_blocks():
        for rows in (block, -block[:, mirror_index]) if source.settings.reflection else (block,):
            scaled = source.scaling.scale_values(rows) if source.settings.normalize else rows
            covariance += scaled.T @ scaled
    return covariance


def _find_eigenvectors(covariance: FloatArray) -> FloatArray:
    variances, vectors = np.linalg.eigh(covariance)
    is_resolved = variances > _MIN_RELATIVE_RMS**2 * variances.sum()
    return np.ascontiguousarray(vectors[:, is_resolved][:, ::-1])


def select_input_rank(parameters: ModelParameters, min_rank: int, dataset: Dataset) -> int | None:
    """The fewest basis vectors to feed back that change predictions negligibly; None for all.

    A model learns to ignore directions in which the training noise outweighs the data. It still
    predicts them, so the tail of its spectrum stays, but its input weights need not read them.
    """
    settings, basis = parameters.settings, parameters.basis
    if basis is None or min_rank >= basis.shape[1]:
        return None
    if settings.size * basis.shape[1] < MIN_TRUNCATED_WEIGHTS:
        return None
    # The last rows, because the first may be a transient with large errors.
    rows = max(dataset.trajectories, key=len)[-TEST_ROW_COUNT - settings.washout :]
    scaled = parameters.scaling.scale_values(flatten_rows(rows))
    shift, scale = parameters.scaling.broadcast_to_points(dataset.point_count)
    engine = CPU.compile_model(replace(parameters, quantization=None), parameters.grid)

    def predict_rows(rank: int) -> FloatArray:
        truncated = scaled @ basis[:, :rank] @ basis[:, :rank].T
        return (engine.compute_residuals(truncated * scale + shift) + truncated[1:])[
            settings.washout :
        ]

    first, expected = max(1, min_rank), predict_rows(basis.shape[1])
    tolerance = NEGLIGIBLE_CHANGE * np.linalg.norm(expected - scaled[settings.washout + 1 :])
    offsets = np.unique(np.geomspace(1, basis.shape[1] + 1 - first, _MAX_TESTED_RANKS).astype(int))
    ranks = (first - 1 + offsets[:-1]).tolist()
    return next((x for x in ranks if np.linalg.norm(predict_rows(x) - expected) <= tolerance), None)
