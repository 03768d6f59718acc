"""Reading model files of earlier formats."""

from chaoscast.backends.cpu.quantization import convert_to_integers, list_quantizations
from chaoscast.models.parameters import ModelParameters, Quantization


def infer_quantization(model: ModelParameters) -> Quantization | None:
    """Format 1 did not record a readout's quantization, so it is recognized from the weights."""
    weights = model.readout if model.basis is None else model.basis.T @ model.readout
    for option in list_quantizations(model):
        quantized = weights[..., option.exact_count :]
        if convert_to_integers(quantized, option.compute_steps(weights), option.levels) is not None:
            return option
    return None
