"""The one declaration of each setting. Validation, help, CLI options and files derive from it."""

import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Never, get_args, get_origin

from chaoscast.errors import (
    ChaoscastError,
    require_choice,
    require_flag,
    require_integer,
    require_number,
)
from chaoscast.geometry.tiling import Tiling, TilingLike

Validator = Callable[[str, Any], Any]


def _declare(description: str, validate: Validator | None = None) -> Any:
    """Flags and literals need no validator, since their annotation implies one."""
    return field(default=None, metadata={"description": description, "validate": validate})


def _check_integer(minimum: int = 1, maximum: int = 2**62) -> Validator:
    return lambda name, value: require_integer(name, value, minimum, maximum)


def _check_number(**bounds: float) -> Validator:
    return lambda name, value: require_number(name, value, **bounds)


def _require_leak(name: str, value: object) -> float:
    if (leak := require_number(name, value, greater_than=0)) > 1:
        raise ChaoscastError(f"{name} must be at most 1, not {leak:g}")
    return leak


def _require_periods(name: str, value: Any) -> object:
    if value is False:
        return False
    periods = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return tuple(require_number(name, period, greater_than=0) for period in periods) or False


def _require_tiling(name: str, value: object) -> object:
    if not isinstance(value, Tiling) and not (isinstance(value, str) and value == "single"):
        raise ChaoscastError(f'{name} must be "single" or a Tiling, not {value!r}')
    return value


@dataclass(frozen=True, kw_only=True)
class Settings[Unset]:
    """``Unset`` is None where a setting may be left to the search, and Never where it may not."""

    size: int | Unset = _declare("Nodes in each reservoir.", _check_integer())
    spectral_radius: float | Unset = _declare(
        "The largest eigenvalue of the recurrent weights A.", _check_number(minimum=0)
    )
    degree: float | Unset = _declare("Connections into each node.", _check_number(minimum=1))
    leak: float | Unset = _declare(
        "1 replaces the state at each step; a smaller value slows the reservoir.", _require_leak
    )
    bias: float | Unset = _declare("The biases b are uniform in ±bias.", _check_number(minimum=0))
    input_scale: float | Unset = _declare(
        "The input weights W are uniform in ±input_scale.", _check_number(greater_than=0)
    )
    input_layout: Literal["dense", "block", "local"] | Unset = _declare(
        "Each node reads every input (dense), one input (block) or a patch (local)."
    )
    input_width: float | Unset = _declare(
        "The typical width of a local patch, in points.", _check_number(greater_than=0)
    )
    features: Literal["square-even", "square-odd", "plain"] | Unset = _declare(
        "Which nodes the readout squares, counting from 1: square-even, square-odd or plain."
    )
    passthrough: bool | Unset = _declare("Append the inputs and a constant to the features.")
    normalize: bool | Unset = _declare("Shift and scale the data to zero mean and unit variance.")
    ridge: float | Unset = _declare(
        "Added to the diagonal of the Gram matrix.", _check_number(minimum=0)
    )
    noise: float | Unset = _declare(
        "Standard deviation of noise on the normalized training inputs.", _check_number(minimum=0)
    )
    washout: int | Unset = _declare(
        "States discarded at the start of each trajectory.", _check_integer(0)
    )
    stride: int | Unset = _declare("Regress on every stride-th sample.", _check_integer())
    shifts: int | Unset = _declare(
        "Offsets within a tile at which shared tiles are trained.", _check_integer(1, 4096)
    )
    reflection: bool | Unset = _declare("Assume that -u(-x) is a solution, and train on it too.")
    conserve_mean: bool | Unset = _declare("Hold a forecast's spatial mean at its history's.")
    bounded: bool | Unset = _declare("Clip predictions to the range of the training data.")
    seasons: int | Unset = _declare(
        "Annual harmonics that are removed from dated data.", _check_integer(0, 24)
    )
    trend: bool | Unset = _declare("Remove a trend in time, and continue it in forecasts.")
    periods: tuple[float, ...] | Literal[False] | Unset = _declare(
        "Periods of other cycles to remove, in the units of dt; False for none.", _require_periods
    )
    tendency: bool | Unset = _declare(
        "Learn a differential equation as base model, and use the reservoir for its residual."
    )
    linear: bool | Unset = _declare(
        "Use a linear autoregression as base model, and the reservoir for its residual."
    )
    component_count: int | Unset = _declare(
        "Model this many leading principal components; False to model the points.",
        lambda name, value: value if value is False else require_integer(name, value),
    )
    tiling: TilingLike | Unset = _declare('"single" or a Tiling.', _require_tiling)
    precision: Literal["single", "double"] | Unset = _declare(
        "single or double, for states and forecasts. The regression is always in double."
    )
    solver: Literal["direct", "iterative"] | Unset = _declare(
        "direct, or iterative for the same regression at less cost on long data."
    )
    reservoirs: int | Unset = _declare(
        "How many to train. The members of an ensemble use them in turn.", _check_integer(1, 100)
    )
    effort: int | Unset = _declare(
        "1 to 10: a wider search, and up to 2000 nodes for each unit.", _check_integer(1, 10)
    )
    seed: int | Unset = _declare(
        "Fixes the weights, the training noise and the search.", _check_integer(0, 2**128)
    )

    def __post_init__(self) -> None:
        for name, validate in _VALIDATORS.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, validate(name, value))


@dataclass(frozen=True)
class Declaration:
    """One setting. ``value_type`` is str for a choice among strings."""

    name: str
    value_type: type
    description: str
    validate: Validator


def _read_declaration(declared: Any) -> Declaration:
    value_type, validate = get_args(declared.type)[0], declared.metadata["validate"]
    if get_origin(value_type) is Literal:
        choices, value_type = get_args(value_type), str
        validate = lambda name, value: require_choice(name, value, choices)  # noqa: E731
    description = declared.metadata["description"]
    return Declaration(declared.name, value_type, description, validate or require_flag)


DECLARATIONS = tuple(map(_read_declaration, fields(Settings)))
_VALIDATORS = {declaration.name: declaration.validate for declaration in DECLARATIONS}


def format_parameters_section() -> str:
    """The entries of a NumPy-style Parameters section, one for each setting."""
    return "\n".join(
        f"{entry.name} : {entry.value_type.__name__}, optional\n"
        + textwrap.indent(textwrap.fill(entry.description, 92), "    ")
        for entry in DECLARATIONS
    )


# The optional parts of a model. They are off unless they are requested or a search selects them.
DISABLED_PARTS = dict.fromkeys(("trend", "periods", "tendency", "linear", "component_count"), False)


def get_given(settings: Settings[Any]) -> dict[str, Any]:
    """The settings that are not None."""
    return {name: value for name, value in vars(settings).items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class Hyperparameters(Settings[Never]):
    """Settings that all have a value."""

    def __post_init__(self) -> None:
        super().__post_init__()
        tiling = vars(self.tiling) if isinstance(self.tiling, Tiling) else {}
        if unset := [name for name, value in (vars(self) | tiling).items() if value is None]:
            raise ChaoscastError(f"these settings have no value: {', '.join(unset)}")

    @property
    def shared_tiling(self) -> Tiling | None:
        """The tiling, if its tiles share one reservoir and readout."""
        return self.tiling if isinstance(self.tiling, Tiling) and self.tiling.shared else None

    @property
    def dtype(self) -> str:
        """The type of the reservoir's states."""
        return "float32" if self.precision == "single" else "float64"
