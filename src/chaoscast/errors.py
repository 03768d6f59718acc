"""Exception and warning classes, and validation of scalar arguments."""

import math
from collections.abc import Collection
from numbers import Integral, Real


class ChaoscastError(ValueError):
    """Invalid data, file or setting. The message names the cause."""


class ChaoscastWarning(UserWarning):
    """A result that may be unreliable. The message names the cause."""


class DivergenceWarning(ChaoscastWarning):
    """A forecast left the range of the training data, and is NaN from that step on."""


def sanitize_text(text: str) -> str:
    """Replace control characters, which a terminal would interpret, with "?"."""
    return "".join(character if character.isprintable() else "?" for character in text)


def require_integer(name: str, value: object, minimum: int = 1, maximum: int = 2**62) -> int:
    """Return ``value`` as an int; raise unless it is an integer within the inclusive bounds."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ChaoscastError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    if int(value) > maximum:
        raise ChaoscastError(f"{name} must be at most {maximum}, not {value!r}")
    return int(value)


def require_number(
    name: str, value: object, *, minimum: float = -math.inf, greater_than: float = -math.inf
) -> float:
    """Return ``value`` as a float; raise unless it is finite and satisfies both lower bounds."""
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ChaoscastError(f"{name} must be a finite number, not {value!r}")
    if (number := float(value)) < minimum:
        raise ChaoscastError(f"{name} must be at least {minimum:g}, not {number:g}")
    if number <= greater_than:
        raise ChaoscastError(f"{name} must be greater than {greater_than:g}, not {number:g}")
    return number


def require_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return ``value``; raise unless it is one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise ChaoscastError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value


def require_flag(name: str, value: object) -> bool:
    """Return ``value`` as a bool; raise unless it is a Python or NumPy boolean."""
    if not isinstance(value, bool) and getattr(value, "dtype", None) != "bool":
        raise ChaoscastError(f"{name} must be True or False, not {value!r}")
    return bool(value)
