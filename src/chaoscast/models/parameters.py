"""Everything that training produces, as plain arrays."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chaoscast.data.dataset import Dataset, FloatArray, GridPhysics
from chaoscast.data.scaling import Scaling
from chaoscast.geometry.grid import Grid
from chaoscast.geometry.partition import Partition, get_partition
from chaoscast.models.linear import LinearModel
from chaoscast.models.reservoir import Reservoir
from chaoscast.models.settings import Hyperparameters
from chaoscast.models.tendency import TendencyModel

BaseModel = LinearModel | TendencyModel


class Quantization(NamedTuple):
    """Each output's weights are multiples of one step, and the largest is ``levels`` steps."""

    levels: int
    exact_count: int = 0  # leading features whose weights are not quantized
    quantizes_features: bool = False  # whether the features are rounded to 16 bits too

    def compute_steps(self, weights: FloatArray) -> FloatArray:
        largest = np.abs(weights[..., self.exact_count :]).max(axis=-1, keepdims=True)
        return np.where(largest > 0, largest, 1) / self.levels


@dataclass(frozen=True, eq=False)
class ModelParameters:
    """A trained network. Its arrays are never written."""

    settings: Hyperparameters
    reservoir: Reservoir
    scaling: Scaling
    readout: FloatArray  # (group, output, feature)
    value_range: tuple[float, float]  # of the scaled training data
    grid: Grid
    trajectory_count: int = 0  # trained on so far; it keys the noise of a transfer
    basis: FloatArray | None = None  # (point, rank): orthonormal, spans a single readout's columns
    input_rank: int | None = None  # the closed loop feeds back only this many basis vectors
    quantization: Quantization | None = None  # of the readout
    base: BaseModel | None = None  # the reservoir then predicts its residual
    physics: GridPhysics | None = None  # of a hybrid; never saved


def count_features(settings: Hyperparameters, partition: Partition) -> int:
    """The nodes, and with passthrough the inputs and a constant."""
    return settings.size + (partition.input_count + 1 if settings.passthrough else 0)


def count_rows(settings: Hyperparameters, dataset: Dataset) -> int:
    """The number of regression rows of one readout."""
    time_count = sum(len(range(settings.washout, n - 1, settings.stride)) for n in dataset.lengths)
    tile_count = get_partition(settings.tiling, dataset.grid).tile_count * settings.shifts
    return time_count * (tile_count if settings.shared_tiling else 1) * (1 + settings.reflection)
