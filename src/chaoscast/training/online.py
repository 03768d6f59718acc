"""Normal equations that grow as the rows of a stream arrive, and that can decay."""

from dataclasses import replace

import numpy as np

from chaoscast.backends.base import NormalEquations
from chaoscast.backends.cpu.features import FeatureStream, TrajectorySegment
from chaoscast.data.dataset import Dataset
from chaoscast.geometry.grid import Grid
from chaoscast.geometry.partition import get_partition
from chaoscast.models.parameters import ModelParameters
from chaoscast.runtime import memory, progress
from chaoscast.training import regression


def estimate_memory_length(parameters: ModelParameters) -> int:
    """The rows that determine a reservoir's state; three washouts if there is no bound."""
    settings = parameters.settings
    proven = parameters.reservoir.compute_memory_length(float(np.finfo(settings.dtype).eps))
    return proven or max(100, 3 * settings.washout)


class OnlineRegression:
    """The normal equations of each group of a model, on one grid."""

    def __init__(self, source: ModelParameters, grid: Grid) -> None:
        self.source = replace(source, basis=None, input_rank=None, quantization=None)
        self.memory_length = estimate_memory_length(source)
        _, output_count, feature_count = source.readout.shape
        group_count = get_partition(source.settings.tiling, grid).group_count
        size = 8 * (group_count + 3) * feature_count**2
        memory.require_memory(size, "adapting this model", "use transfer")
        self._equations = [
            NormalEquations.allocate(feature_count, output_count) for _ in source.readout
        ]

    def scale_sums(self, factor: float) -> None:
        for equations in self._equations:
            equations.gram *= factor
            equations.cross *= factor

    def _accumulate_rows(
        self, dataset: Dataset, trajectory: int, times: range, group: int
    ) -> NormalEquations:
        sides = (False, True)[: 1 + self.source.settings.reflection]
        part = [TrajectorySegment(trajectory, is_mirrored, times) for is_mirrored in sides]
        stream = FeatureStream(self.source, dataset, None, self.memory_length).select_group(group)
        return stream.accumulate_parts([part], progress.ignore_progress)

    def add_rows(self, dataset: Dataset, trajectory: int, times: range) -> None:
        """Add the rows that predict the samples after those at ``times``."""
        for group, equations in enumerate(self._equations if times else ()):
            equations += self._accumulate_rows(dataset, trajectory, times, group)

    def solve_model(
        self,
        penalty: float,
        has_prior: bool = True,
        pending: tuple[Dataset, int, range] | None = None,
    ) -> ModelParameters | None:
        """The model, or None if singular. ``pending`` rows count for this solve only."""
        readouts = []
        for group, equations in enumerate(self._equations):
            if pending:
                total = self._accumulate_rows(*pending, group)
                total += equations
                equations = total
            prior = self.source.readout[group] * has_prior
            (solution,) = regression.solve_equations(equations, [penalty], prior, bool(pending))
            if solution is None:
                return None
            readouts.append(solution.weights)
        return replace(self.source, readout=np.array(readouts))
