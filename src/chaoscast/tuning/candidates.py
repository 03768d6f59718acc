"""Turning a point of the search into hyperparameters. A setting that the user gave always wins."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chaoscast.data.dataset import Dataset
from chaoscast.geometry.partition import get_partition
from chaoscast.geometry.tiling import Tiling, TilingLike
from chaoscast.models.parameters import count_features, count_rows
from chaoscast.models.settings import DISABLED_PARTS, Hyperparameters
from chaoscast.training import iterative

GivenSettings = dict[str, Any]
ROWS_PER_FEATURE = 30  # more gains little accuracy
MAX_PROXY_SIZE = 500  # nodes of the reservoir with which most settings are searched
_MIN_SAMPLED_TIMES = 50  # after a stride; the tiles of one snapshot are far from independent
_SEARCHED_SETTINGS = (
    *("size", "spectral_radius", "leak", "bias", "input_scale", "input_layout", "features"),
    *("ridge", "noise", "tiling"),
)
_DEFAULTS: GivenSettings = {
    **{"degree": 3, "passthrough": True, "normalize": True, "effort": 1, "seed": 0, "seasons": 0},
    **{"reservoirs": 1, "stride": 1, "shifts": 1, "ridge": 0, "precision": "single"},
    "solver": "direct",
    **DISABLED_PARTS,
}


@dataclass(frozen=True)
class Candidate:
    """Settings in units that carry over between reservoir sizes, layouts and data sets."""

    tiling: TilingLike = "single"
    size: int = 500
    input_layout: str = "dense"
    input_width: float = 2.0
    spectral_radius: float = 0.2
    leak: float = 1.0
    bias: float = 0.3
    features: str = "square-even"
    reflection: bool = False
    conserve_mean: bool = False
    bounded: bool = False
    input_gain: float = 0.2  # input_scale, for standardized data and a node with one input
    relative_noise: float = 1e-3  # over the standard deviation of the data
    ridge_multiplier: float = 1.0  # the ridge, over the smallest that rounding allows
    tendency: bool = False
    linear: bool = False
    component_count: int = False
    min_washout: int = 0
    max_washout: int = 100
    max_size: int = 10**6


def needs_search(given: GivenSettings) -> bool:
    tiling = given.get("tiling")
    return (
        any(name not in given for name in _SEARCHED_SETTINGS)
        or (isinstance(tiling, Tiling) and tiling.halo is None)
        or (given["input_layout"] == "local" and "input_width" not in given)
    )


def resolve_candidate(
    candidate: Candidate,
    given: GivenSettings,
    dataset: Dataset,
    rows_per_feature: int = ROWS_PER_FEATURE,
) -> Hyperparameters:
    """The hyperparameters that a candidate stands for on this data."""
    shared = {k: v for k, v in vars(candidate).items() if k in Hyperparameters.__dataclass_fields__}
    values: GivenSettings = _DEFAULTS | shared | given | {"tiling": candidate.tiling}
    magnitude = _compute_magnitude(values["normalize"], dataset)
    input_count = get_partition(candidate.tiling, dataset.grid).input_count
    fan_in = input_count if values["input_layout"] == "dense" else 1
    values.setdefault(
        "input_scale", round_digits(candidate.input_gain / magnitude / math.sqrt(fan_in))
    )
    values.setdefault("noise", round_digits(candidate.relative_noise * magnitude))
    values.setdefault(
        "washout", _choose_washout(candidate, values["spectral_radius"], values["leak"], dataset)
    )
    settings = choose_sampling(Hyperparameters(**values), given, dataset, rows_per_feature)
    ridge = round_digits(candidate.ridge_multiplier * compute_min_penalty(settings, dataset))
    precision = given.get("precision") or _choose_precision(settings, dataset)
    return replace(settings, ridge=given.get("ridge", ridge), precision=precision)


def choose_sampling(
    settings: Hyperparameters, given: GivenSettings, dataset: Dataset, rows_per_feature: int
) -> Hyperparameters:
    """Set the stride, the shifts and the solver to suit the amount of data."""
    partition = get_partition(settings.tiling, dataset.grid)
    feature_count = count_features(settings, partition)
    target_count = rows_per_feature * feature_count
    settings = replace(settings, stride=given.get("stride", 1), shifts=given.get("shifts", 1))
    row_count = max(1, count_rows(settings, dataset))
    if settings.shared_tiling and "shifts" not in given:
        max_shifts = max(axis.size for axis in partition.axes)
        settings = replace(settings, shifts=min(max_shifts, math.ceil(target_count / row_count)))
    if "stride" not in given:
        max_stride = min(row_count // target_count, sum(dataset.lengths) // _MIN_SAMPLED_TIMES)
        settings = replace(settings, stride=_find_largest_prime(max_stride))
    is_large = partition.group_count * count_rows(settings, dataset) * feature_count**2 > 2e11
    iterates = is_large and _plan_solver(settings, dataset).cost < iterative.MAX_USEFUL_COST
    return replace(settings, solver=given.get("solver", "iterative" if iterates else "direct"))


def choose_trial_solver(
    settings: Hyperparameters, given: GivenSettings, dataset: Dataset
) -> Hyperparameters:
    """A trial need not be exact, so a small one iterates too, where the gain is clear."""
    plan = _plan_solver(settings, dataset)
    iterates = plan.caches_rows and plan.adds_worst_rows and plan.cost < 0.5
    return replace(settings, solver="iterative") if iterates and "solver" not in given else settings


def _plan_solver(settings: Hyperparameters, dataset: Dataset) -> iterative.SolverPlan:
    partition, row_count = (
        get_partition(settings.tiling, dataset.grid),
        count_rows(settings, dataset),
    )
    return iterative.plan_solver(settings, partition, row_count, partition.output_count)


def compute_min_penalty(settings: Hyperparameters, dataset: Dataset) -> float:
    """A ridge near the smallest at which rounding leaves the Gram matrix positive definite."""
    partition = get_partition(settings.tiling, dataset.grid)
    fan_in = partition.input_count if settings.input_layout == "dense" else 1
    gain = (
        settings.input_scale * _compute_magnitude(settings.normalize, dataset) * math.sqrt(fan_in)
    )
    mean_square = min(0.5, (settings.bias**2 + gain**2) / 3)
    row_count = max(1, count_rows(settings, dataset))
    return 3e-15 * row_count * mean_square * math.sqrt(count_features(settings, partition))


def _compute_magnitude(normalize: bool, dataset: Dataset) -> float:
    """The RMS of the values that reach the reservoir."""
    if normalize:
        return 1.0
    statistics = dataset.column_statistics
    return math.sqrt((statistics.variance + statistics.mean**2).mean()) or 1.0


def _choose_washout(
    candidate: Candidate, spectral_radius: float, leak: float, dataset: Dataset
) -> int:
    rate, limit = 1 - leak + leak * spectral_radius, candidate.max_washout
    step_count = 0 if rate == 0 else limit if rate >= 1 else math.ceil(math.log(1e-6, rate))
    return min(
        max(min(step_count, limit), candidate.min_washout), int(np.median(dataset.lengths)) // 3
    )


def _choose_precision(settings: Hyperparameters, dataset: Dataset) -> Any:
    """Double where single's rounding would hide the signal, or where it is cheap and can help."""
    magnitude = _compute_magnitude(settings.normalize, dataset)
    is_offset = (
        not settings.normalize and dataset.compute_pooled_moments()[1].min() < 0.01 * magnitude
    )
    is_exact = settings.noise < 1e-6 * magnitude and dataset.point_count < 32
    return "double" if is_offset or is_exact or not 1e-12 < magnitude < 1e12 else "single"


def _find_largest_prime(limit: int) -> int:
    """A prime stride is unlikely to sample the same phase of a cycle repeatedly."""
    primes = (n for n in range(limit, 1, -1) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return next(primes, 1)


def round_digits(value: float) -> float:
    """To two significant digits."""
    return float(f"{value:.2g}")
