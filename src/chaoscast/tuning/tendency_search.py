"""Choosing a tendency's geometry, and dropping it early where it explains little."""

import math
from dataclasses import replace
from operator import itemgetter

import numpy as np

from chaoscast.data.dataset import Dataset
from chaoscast.data.scaling import Scaling
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.geometry.tiling import Tiling
from chaoscast.models.tendency import Family, TendencyModel
from chaoscast.runtime import threads
from chaoscast.training.snapshot_pairs import SnapshotPairs, estimate_bandwidth
from chaoscast.training.tendency import TendencyFitter, count_pairs
from chaoscast.tuning.candidates import GivenSettings

_MAX_OFFSET = (
    5.0  # standard deviations; a larger mean is removed, and a smaller one keeps terms sparse
)
_MAX_FRACTION = 0.6  # of the RMS change, that a useful tendency leaves
_MIN_RESTART_GAIN = 1.0  # in log squared error, for a transfer to discard the source's terms
_MAX_POINTS = 2**22
_RIVAL_SETTINGS = ("linear", "component_count", "reflection", "conserve_mean")


def list_tendency_conflicts(statistics: DataStatistics) -> list[str]:
    """The properties of the data that rule out a tendency."""
    dataset = statistics.dataset
    conflicts = {
        "physics": dataset.physics,
        "points in no order": statistics.is_grid and dataset.grid.mesh,
        "more than 3 space axes": statistics.is_grid and len(dataset.shape) > 3,
        f"more than {_MAX_POINTS} points": dataset.point_count > _MAX_POINTS,
    }
    return [name for name, applies in conflicts.items() if applies]


def allows_tendency(given: GivenSettings, statistics: DataStatistics) -> bool:
    """Whether a search tries one. Settings that describe a particular reservoir rule it out."""
    is_excluded = isinstance(given.get("tiling"), Tiling) or any(map(given.get, _RIVAL_SETTINGS))
    return given.get("tendency", not is_excluded) and not list_tendency_conflicts(statistics)


def create_template(statistics: DataStatistics) -> TendencyModel:
    """A model with no terms, on the data's scales and boundaries."""
    dataset, is_grid = statistics.dataset, statistics.is_grid
    scaling, axis_count = Scaling.fit(dataset, pooled=is_grid), len(dataset.shape) * is_grid
    shift, scale = scaling.broadcast_to_points(dataset.point_count)
    variable_count = dataset.grid.variable_count if is_grid else dataset.point_count
    # Masked points have no shift, so each variable's is that of largest magnitude.
    offsets = np.array([max(x, key=abs) for x in (shift / scale).reshape(variable_count, -1)])
    spacing = dataset.spacing if is_grid and all(dataset.spacing) else ()
    return TendencyModel(
        scaling,
        np.where(abs(offsets) < _MAX_OFFSET, offsets, 0),
        "spectral" if is_grid else "table",
        tuple(x == "periodic" for x in statistics.boundaries) if is_grid else (),
        (0.5,) * axis_count,
        tuple(abs(x / spacing[0]) for x in spacing) or (1.0,) * axis_count,  # type: ignore[operator]
        False,
        (),
        np.zeros((0, dataset.point_count // variable_count)),
        (),
        np.zeros(0),
    )


def _sample_pairs(model: TendencyModel, dataset: Dataset) -> tuple[TendencyModel, SnapshotPairs]:
    """Pairs of the data, and the model with the bandwidths and invariants that they show."""
    variable_count = len(model.offsets)
    pairs = SnapshotPairs.sample(
        dataset, model.scaling, count_pairs(dataset.point_count // variable_count)
    )
    if model.family == "table":
        return model, pairs
    changes = (pairs.targets - pairs.inputs).reshape(len(pairs.inputs), variable_count, -1)
    snapshots = pairs.targets.reshape(-1, variable_count, *dataset.shape)
    bandwidths = tuple(
        estimate_bandwidth(snapshots, axis) if is_periodic else 0.5
        for axis, is_periodic in enumerate(model.is_periodic)
    )
    is_fixed = ~changes.any(axis=0).ravel() & (
        dataset.grid.is_masked | (not all(model.is_periodic))
    )
    return replace(
        model,
        source=model.source.reshape(-1, changes.shape[2]),  # an empty one may be of another grid
        bandwidths=bandwidths,
        conserves_mean=bool(np.abs(changes.mean(axis=2)).max() < 1e-4 * changes.std()),
        fixed_points=tuple(np.flatnonzero(is_fixed).tolist()),
    ), pairs


def _can_show_source(statistics: DataStatistics) -> bool:
    """In a short record the patterns hardly move, and any error looks like a static source."""
    lengths = statistics.dataset.lengths
    return len(lengths) >= 8 or sum(lengths) >= 10 * statistics.correlation_time


def list_families(template: TendencyModel, statistics: DataStatistics) -> list[Family]:
    """The likeliest first."""
    if template.family == "table":
        return ["table"]
    can_transform = any(template.is_periodic) and not statistics.dataset.grid.mask
    families: list[Family] = ["spectral", "difference"] if can_transform else ["difference"]
    return (
        ["lattice", *families]
        if min(statistics.correlation_lengths) < 0.6
        else [*families, "lattice"]
    )


def fit_tendency(
    statistics: DataStatistics, dataset: Dataset, max_fraction: float = _MAX_FRACTION
) -> TendencyModel | None:
    """The best tendency for a part of the statistics' data, unless it leaves too much.

    ``max_fraction`` is of the RMS change. Where snapshots are unrelated, the mean alone leaves 0.7.
    """
    template, pairs = _sample_pairs(create_template(statistics), dataset)
    best_fraction = math.inf
    results: list[tuple[float, TendencyModel]] = []
    with threads.limit_blas_threads(1), np.errstate(all="ignore"):
        for family in list_families(template, statistics):
            fitter = TendencyFitter(
                replace(template, family=family), dataset.grid, pairs, _can_show_source(statistics)
            )
            if not fitter.library:
                continue
            if family in ("table", "lattice"):
                results.append(fitter.validate_model(fitter.fit_map()))
                if results[-1][1].is_exact:
                    results = [fitter.improve_model(results[-1][1])]
                    break
            fraction, guess = fitter.guess_model()
            if fraction < min(1.3 * max_fraction, 1.1 * best_fraction):
                best_fraction = min(best_fraction, fraction)
                results.append(fitter.improve_model(fitter.stabilize_guess(guess), max_fraction))
                if results[-1][1].is_exact:
                    break
    if not results:
        return None
    model = min(results, key=itemgetter(0))[1]
    return model if model.error < max_fraction * model.step_size else None


def refit_coefficients(model: TendencyModel, dataset: Dataset) -> TendencyModel:
    """The same terms, fitted to more data of the same regime, unless they are exact already."""
    if model.is_exact:
        return model
    fitter = TendencyFitter(model, dataset.grid, _sample_pairs(model, dataset)[1], False)
    with threads.limit_blas_threads(1), np.errstate(all="ignore"):
        return fitter.refine_coefficients(model)[0]


def measure_error(model: TendencyModel, dataset: Dataset) -> float:
    """The RMS one-step error on the pairs that a fit to the data would hold out."""
    fitter = TendencyFitter(model, dataset.grid, _sample_pairs(model, dataset)[1], False)
    return fitter.validate_model(model)[1].error


def adapt_tendency(
    source: TendencyModel, dataset: Dataset, penalty: float | None = None
) -> TendencyModel:
    """Refit terms and coefficients to a new regime, starting from the source's.

    They stay as they are unless that predicts held-out pairs better. ``penalty`` is on the
    squared change of the coefficients.
    """
    model, pairs = _sample_pairs(source, dataset)
    fitter = TendencyFitter(model, dataset.grid, pairs, _can_show_source(DataStatistics(dataset)))
    with threads.limit_blas_threads(1), np.errstate(all="ignore"):
        loss, model = fitter.validate_model(model)
        if fitter.library and not model.is_exact:
            # A short or regular record fits many equations, so the nearest to the source is first.
            loss, model = min(
                (loss, model),
                fitter.improve_model(fitter.add_correlated_terms(model), is_local=True),
                key=itemgetter(0),
            )
        if fitter.library and not model.is_exact:
            other_loss, other = fitter.improve_model(
                fitter.stabilize_guess(fitter.guess_model()[1])
            )
            model = other if other_loss < loss - _MIN_RESTART_GAIN else model
        return fitter.shrink_model(model, source, penalty) if penalty else model
