"""The user's description of a tiling. It does not import NumPy, so that the CLI starts quickly."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

from chaoscast.errors import ChaoscastError, require_choice, require_flag, require_integer

Boundary = Literal["periodic", "reflecting", "fixed"]


@dataclass(frozen=True)
class Tiling:
    """Overlapping tiles, each predicted by a reservoir that also reads a halo around it.

    A tuple gives one value for each space axis. A value of None is chosen from the data.

    Parameters
    ----------
    size : int or tuple of int, optional
        Points that a tile predicts along each axis; on an unstructured mesh, in all.
    halo : int or tuple of int, optional
        Additional points that a tile reads on each side; on an unstructured mesh, in all.
    shared : bool, optional
        If True, all tiles use one reservoir and one readout; otherwise each has its own.
    boundary : {"periodic", "reflecting", "fixed"} or tuple of these, optional
        What a halo reads past an edge: the opposite side, the interior in reverse, or a constant.

    Examples
    --------
    >>> esn = cc.ESN(tiling=cc.Tiling(size=8, halo=6, shared=True, boundary="periodic"))
    """

    size: int | tuple[int, ...] | None = None
    halo: int | tuple[int, ...] | None = None
    shared: bool | None = None
    boundary: Boundary | tuple[Boundary, ...] | None = None

    def __post_init__(self) -> None:
        validators: dict[str, Callable[[str, Any], Any]] = {
            "size": require_integer,
            "halo": lambda name, value: require_integer(name, value, 0),
            "shared": require_flag,
            "boundary": partial(require_choice, choices=get_args(Boundary)),
        }
        for name, validate in validators.items():
            value, label = getattr(self, name), f"the tiling's {name}"
            if isinstance(value, tuple | list) and name != "shared":
                object.__setattr__(self, name, tuple(validate(label, entry) for entry in value))
            elif value is not None:
                object.__setattr__(self, name, validate(label, value))


TilingLike = Tiling | Literal["single"]


def drop_axes(tiling: Tiling, is_dropped: Sequence[bool]) -> Tiling:
    """Remove the values of some axes from the settings that have one value for every axis."""
    changes: dict[str, Any] = {
        name: tuple(entry for entry, flag in zip(value, is_dropped, strict=True) if not flag)
        for name, value in vars(tiling).items()
        if isinstance(value, tuple) and len(value) == len(is_dropped) and not all(is_dropped)
    }
    return Tiling(**vars(tiling) | changes)


def broadcast_setting(tiling: Tiling, name: str, axis_count: int) -> tuple[Any, ...]:
    """One value of a tiling's setting for each axis."""
    value = getattr(tiling, name)
    if isinstance(value, tuple) and len(value) != axis_count:
        raise ChaoscastError(
            f"the tiling's {name} has {len(value)} values; expected one for each of the data's "
            f"{axis_count} space axes"
        )
    return value if isinstance(value, tuple) else (value,) * axis_count


def collapse_axes(values: Sequence[Any]) -> Any:
    """A scalar for one axis, and a tuple for several."""
    return values[0] if len(values) == 1 else tuple(values)
