"""A model as text, as ``chaoscast info`` prints it."""

from chaoscast.api.equation import convert_tendency
from chaoscast.errors import sanitize_text
from chaoscast.io.model_file import ModelRecord
from chaoscast.models.linear import LinearModel
from chaoscast.models.parameters import ModelParameters


def _describe_tendency(record: ModelRecord) -> list[str]:
    parameters = record.result.models[0]
    if (tendency := convert_tendency(record, parameters.base)) is None:
        return []
    closure = (
        "predicts its residual" if parameters.readout.any() else "adds nothing: its readout is zero"
    )
    return ["Base model: a learned tendency.", str(tendency), f"The reservoir {closure}."]


def _describe_linear_model(parameters: ModelParameters) -> list[str]:
    if not isinstance(base := parameters.base, LinearModel):
        return []
    regression, subject = base.autoregression, "the points"
    if base.components is not None:
        subject = f"{base.components.shape[1]} leading components"
    seasonal = ", with seasonal coefficients" * regression.is_seasonal
    lags = f"{regression.lag_count} lags{seasonal}"
    lines = [f"Base model: a linear autoregression of {subject} on {lags}."]
    if not parameters.settings.linear:
        if parameters.readout.any():
            return [f"The reservoir models {subject}."]
        return [
            "No model improved on the mean with any trend and cycles, so it falls back to that."
        ]
    if parameters.readout.any():
        return [*lines, "The reservoir predicts its residual."]
    return [
        *lines,
        "No stable reservoir improved on it, so the model falls back to it: the readout is zero.",
    ]


def describe_model(record: ModelRecord) -> str:
    """The grid, the settings and the validation."""
    result, schema, forcing = record.result, record.preprocessor.schema, record.preprocessor.forcing
    dt, *spacing = ("unknown" if x is None else f"{x:g}" for x in (schema.dt, *schema.spacing))
    lines = [
        f"Grid {schema.grid}, spacing {', '.join(spacing)}, dt {dt}.",
        "Settings (* chosen from the data):",
    ]
    for name, value in vars(result.models[0].settings).items():
        lines.append(f"  {' ' if name in record.given else '*'} {name:<16}{value}")
    lines += (
        record.preprocessor.describe_parts()
        + _describe_tendency(record)
        + _describe_linear_model(result.models[0])
    )
    for variable in forcing.inputs:
        name = sanitize_text(variable.name)
        kind = "a field" if variable.is_field else "a number or series"
        lines.append(f"Takes {name}, {kind}, from {variable.low:g} to {variable.high:g}.")
    if forcing.physics_scaling:
        lines.append("A hybrid: it needs its step function, which the file does not hold.")
    if result.alpha is not None:
        lines.append(f"Transferred with alpha {result.alpha:g}.")
    return "\n".join([*lines, str(result.validation or "Not validated: nothing was searched.")])
