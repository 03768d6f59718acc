"""The spatial structures with which a search begins."""

from dataclasses import replace

from chaoscast.data.dataset import Dataset
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.errors import ChaoscastError
from chaoscast.geometry.partition import get_partition
from chaoscast.geometry.tiling import Tiling, broadcast_setting
from chaoscast.training import readout
from chaoscast.tuning.candidates import Candidate, GivenSettings, needs_search, resolve_candidate
from chaoscast.tuning.structure import SymmetryTests, propose_local_tiles, propose_small_tiles


def require_searchable(given: GivenSettings, dataset: Dataset) -> None:
    """What no choice can fix is an error before any search."""
    if max(dataset.lengths) < 2:
        raise ChaoscastError("the data is too short: a trajectory needs at least 2 samples")
    can_share = not dataset.grid.is_unstructured
    if given.get("reflection") and not can_share:
        raise ChaoscastError(
            "reflection is True; expected False, because the points are on an unstructured mesh"
        )
    if isinstance(tiling := given.get("tiling", "single"), Tiling):
        tiling = _fill_tiling(tiling, Tiling(dataset.shape, 0, can_share, "periodic"))
        for name in ("size", "halo"):
            values = broadcast_setting(tiling, name, len(dataset.shape))
            if any(value > n for value, n in zip(values, dataset.shape, strict=True)):
                raise ChaoscastError(
                    f"the tiling's {name}, {getattr(tiling, name)}, exceeds the grid "
                    f"{dataset.shape}"
                )
    elif "tiling" not in given:  # the search may choose tiles of any size
        tiling = Tiling(1 if can_share else min(64, *dataset.shape), 0, can_share, "fixed")
    smallest = Candidate(tiling, size=1, input_layout="block", spectral_radius=0)
    readout.require_feasible(resolve_candidate(smallest, given, dataset), dataset)


def _fill_tiling(tiling: Tiling, defaults: object) -> Tiling:
    return Tiling(**vars(defaults) | {k: v for k, v in vars(tiling).items() if v is not None})


def propose_candidates(given: GivenSettings, statistics: DataStatistics) -> list[Candidate]:
    """One candidate for each kind of tiling that the data and the user allow."""
    tiling, dataset, symmetry = given.get("tiling"), statistics.dataset, SymmetryTests(statistics)
    if not needs_search(given) and (tiling == "single" or None not in vars(tiling).values()):
        candidates = [Candidate(tiling=given["tiling"])]
    elif isinstance(tiling, Tiling):
        shared = symmetry.has_translation if tiling.shared is None else tiling.shared
        tiled = propose_local_tiles(statistics, shared)
        candidates = [replace(tiled, tiling=_fill_tiling(tiling, tiled.tiling))]
    elif not statistics.is_grid:
        candidates = [Candidate()]
    elif tiling is None and symmetry.has_translation:
        candidates = [propose_local_tiles(statistics, True)]
    else:
        tiled = propose_local_tiles(statistics, False)
        input_count, row_count = (
            get_partition(tiled.tiling, dataset.grid).input_count,
            sum(dataset.lengths),
        )
        is_wide = tiling is None and dataset.point_count > 16 * input_count
        # A single reservoir reads a mesh in the stored order, where patches are not local.
        single = Candidate() if dataset.grid.mesh else replace(tiled, tiling="single")
        candidates = [single] * (not is_wide) + [tiled] * (tiling is None)
        if tiling is None and row_count < 3 * input_count and not dataset.grid.is_unstructured:
            # Too few snapshots to fit even a linear map for each tile, so tiles must share one.
            candidates = [
                *candidates[: row_count > input_count // 3],
                propose_small_tiles(statistics),
            ]
    # Each test takes time, so it runs only if its result is needed.
    reflection = "reflection" not in given and symmetry.has_reflection
    conserve_mean = "conserve_mean" not in given and statistics.conserves_mean
    return [
        replace(
            candidate,
            reflection=reflection and not (dataset.grid.mesh and candidate.tiling == "single"),
            conserve_mean=conserve_mean,
        )
        for candidate in candidates
    ]
