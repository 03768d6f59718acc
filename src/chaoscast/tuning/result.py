"""What a fit or a transfer produces."""

from dataclasses import dataclass, field

from chaoscast.data.dataset import FloatArray
from chaoscast.tuning.calibration import Models, ProcessNoise
from chaoscast.tuning.validation import Validation


@dataclass(frozen=True, eq=False)
class FitResult:
    models: Models  # one for each reservoir; the first makes every forecast but an ensemble
    process_noise: ProcessNoise = field(default_factory=ProcessNoise)
    validation: Validation | None = None
    alpha: float | None = None  # of the last transfer
    observation_noise: FloatArray | None = None  # (variable,), in the data's units

    @property
    def needs_filter(self) -> bool:
        """Whether histories are noisy, and the model has no memory of its own to average them."""
        model = self.models[0]
        is_memoryless = model.settings.tendency and not model.readout.any()
        return self.observation_noise is not None and is_memoryless
