"""The analysis of the ensemble transform Kalman filter, for a batch of patches."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from chaoscast.data.dataset import FloatArray


class Analysis(NamedTuple):
    """With anomalies X whose product X Xᵀ is the covariance, X @ weights updates a mean."""

    weights: FloatArray  # (patch, member, innovation column)
    transform: FloatArray  # (patch, member, member): X @ transform are the updated anomalies


def compute_analysis(anomalies: FloatArray, innovations: FloatArray) -> Analysis:
    """Return (I + YᵀY)⁻¹ Yᵀ d and the symmetric (I + YᵀY)^(-1/2).

    Y is ``anomalies`` (patch, sensor, member) and d is ``innovations`` (patch, sensor, column),
    both divided by the noise. The smaller of YᵀY and Y Yᵀ is decomposed.
    """
    transposed, (sensor_count, member_count) = anomalies.mT, anomalies.shape[1:]
    if sensor_count >= member_count:
        values, vectors = np.linalg.eigh(transposed @ anomalies)
        inverses = 1 / (1 + np.maximum(values, 0))[:, None]
        weights = (vectors * inverses) @ (vectors.mT @ (transposed @ innovations))
        return Analysis(weights, (vectors * np.sqrt(inverses)) @ vectors.mT)
    values, vectors = np.linalg.eigh(anomalies @ transposed)
    roots, directions = np.sqrt(1 + np.maximum(values, 0))[:, None], transposed @ vectors
    weights = (directions / roots**2) @ (vectors.mT @ innovations)
    reduction = (directions / (roots * (1 + roots))) @ directions.mT
    return Analysis(weights, np.eye(member_count) - reduction)


def compute_global_analysis(
    anomalies: FloatArray, innovations: FloatArray, basis: FloatArray
) -> Analysis:
    """``compute_analysis`` for one patch, given without its axis, several times as fast.

    Its transform is a triangular square root, to the coordinates of ``basis`` (member,
    member - 1). Patches need the symmetric one, since they are blended.
    """
    from scipy.linalg.lapack import dpotrf, dtrtri

    reduced = anomalies @ basis
    precision = reduced.T @ reduced
    precision.flat[:: len(precision) + 1] += 1
    factor, status = dpotrf(precision.T, overwrite_a=True)
    if status:  # rounding has outweighed the identity
        weights, transform = compute_analysis(anomalies[None], innovations[None])
        return Analysis(weights, transform @ basis)
    inverse = dtrtri(factor, overwrite_c=True)[0]
    root = basis @ inverse
    return Analysis((root @ (inverse.T @ (reduced.T @ innovations)))[None], root[None])


@lru_cache(maxsize=4)
def get_centered_bases(count: int, member_count: int) -> FloatArray:
    """Random orthonormal bases (count, member, member - 1) of the vectors that sum to zero."""
    matrices = np.random.default_rng(member_count).normal(size=(count, member_count, member_count))
    matrices[:, :, 0] = 1
    return np.ascontiguousarray(np.linalg.qr(matrices)[0][:, :, 1:])
