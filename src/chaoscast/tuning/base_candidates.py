"""The reservoir that accompanies a base model: on its residual, or with a zero readout."""

from dataclasses import replace

from chaoscast.backends.residual import encode_dataset
from chaoscast.data.dataset import Dataset
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.geometry.tiling import Tiling
from chaoscast.models.parameters import BaseModel, ModelParameters
from chaoscast.models.tendency import TendencyModel
from chaoscast.training import readout
from chaoscast.tuning.candidates import Candidate, GivenSettings, resolve_candidate
from chaoscast.tuning.proposals import propose_candidates
from chaoscast.tuning.structure import propose_local_tiles

# Nodes of a reservoir with a zero readout, which a tracker or a transfer can still train.
_LINEAR_IDLE_SIZE, _TENDENCY_IDLE_SIZE = 100, 300


def attach_base(candidate: Candidate, base: BaseModel | None) -> Candidate:
    """The candidate with the settings that a base model implies."""
    if base is None:
        return candidate
    if isinstance(base, TendencyModel):
        conserve_mean = base.conserves_mean and len(base.offsets) == 1
        return replace(candidate, tendency=True, conserve_mean=conserve_mean)
    regression = base.autoregression
    count = base.components is not None and base.components.shape[1]
    is_linear = bool(regression.order or len(regression.diagonal))
    return replace(
        candidate, linear=is_linear, component_count=count, min_washout=regression.lag_count - 1
    )


def propose_residual(
    base: BaseModel, given: GivenSettings, statistics: DataStatistics, is_idle: bool = False
) -> Candidate:
    """Tiles beside walls have their own weights, unless the readout ``is_idle``."""
    structure, tiling = Candidate(input_gain=0.5), given.get("tiling")
    if isinstance(tiling, Tiling):
        structure = replace(propose_candidates(given, statistics)[0], reflection=False)
    elif isinstance(base, TendencyModel) and statistics.is_grid and tiling is None:
        structure = propose_local_tiles(statistics, shared=is_idle or all(base.is_periodic))
    return attach_base(structure, base)


def build_base_only(
    base: BaseModel, given: GivenSettings, statistics: DataStatistics, dataset: Dataset
) -> ModelParameters:
    """A model of the base alone, for ``dataset``."""
    candidate = replace(propose_residual(base, given, statistics, True), size=_LINEAR_IDLE_SIZE)
    if candidate.tendency:  # with no memory, it needs no history and adapts from two snapshots
        candidate = replace(candidate, size=_TENDENCY_IDLE_SIZE, spectral_radius=0.0)
    encoded = encode_dataset(base, candidate.tiling, dataset)
    settings = resolve_candidate(candidate, {"ridge": readout.DISABLING_RIDGE} | given, encoded)
    return readout.extend_model(readout.initialize_model(settings, dataset, base), dataset)
