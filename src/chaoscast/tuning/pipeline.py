"""The whole fit of complete data: preprocessing, then the choice and training of a model."""

from dataclasses import replace
from typing import Any

from chaoscast.backends.base import Backend
from chaoscast.data.dataset import Dataset
from chaoscast.data.forcing import Physics
from chaoscast.data.meshing import attach_mesh
from chaoscast.data.preprocessor import Preprocessor
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.geometry.tiling import Tiling, drop_axes
from chaoscast.models.linear import LinearModel
from chaoscast.tuning import holdout
from chaoscast.tuning.candidates import GivenSettings, needs_search
from chaoscast.tuning.result import FitResult
from chaoscast.tuning.selection import fit_model
from chaoscast.tuning.tendency_search import allows_tendency, fit_tendency

NO_CYCLES = {"seasons": 0, "trend": False, "periods": False}
_MAX_AUTONOMOUS_FRACTION = 0.01  # of the RMS change, that a tendency leaves


def fit_dataset(
    backend: Backend,
    given: GivenSettings,
    dataset: Dataset,
    forcing: Any = None,
    physics: Physics | None = None,
) -> tuple[FitResult, Preprocessor]:
    """``given`` holds the settings that the user fixed, and ``forcing`` is as the user gave it."""
    tiling, is_searched = given.get("tiling"), needs_search(given)
    if is_searched or isinstance(tiling, Tiling):
        dataset = attach_mesh(dataset)
    preprocessor, prepared = Preprocessor.fit(dataset, forcing, physics, given, is_searched)
    if preprocessor.cycle and not any(map(given.get, NO_CYCLES)):
        # Removing an oscillation that an equation itself produces would hide that equation.
        plain = Preprocessor.fit(
            dataset, forcing, physics, given | NO_CYCLES | {"linear": False}, False
        )
        if _is_autonomous(given, plain[1]):
            preprocessor, prepared = plain
    given = given | preprocessor.settings
    if isinstance(tiling, Tiling):
        given["tiling"] = drop_axes(tiling, dataset.metadata[0].singleton_axes)
    result = fit_model(backend, given, prepared, preprocessor.steps_per_year)
    if not isinstance(result.models[0].base, LinearModel):
        preprocessor = replace(preprocessor, steps_per_year=None)
    return result, preprocessor


def _is_autonomous(given: GivenSettings, dataset: Dataset) -> bool:
    statistics = DataStatistics(holdout.select_excerpt(dataset))
    model = allows_tendency(given, statistics) and fit_tendency(statistics, statistics.dataset, 0.1)
    return bool(model and model.error < _MAX_AUTONOMOUS_FRACTION * model.step_size)
