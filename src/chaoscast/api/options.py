"""Keyword arguments that several public methods share."""

from typing import Any, TypedDict

from chaoscast.backends.factory import DeviceName
from chaoscast.data.reading import Dims, SpacingLike
from chaoscast.io.filter_state_file import FilterState


class LayoutOptions(TypedDict, total=False):
    """What a bare array cannot tell; see ``ESN.fit``."""

    dims: Dims
    dt: float | None
    spacing: SpacingLike


class FilterOptions(LayoutOptions, total=False):
    """See ``Model.assimilate``."""

    observation_noise: Any
    positions: Any
    members: int | None
    seed: int
    forcing: Any


class ForecastOptions(LayoutOptions, total=False):
    """See ``Model.synchronise``."""

    forcing: Any
    members: int | None
    seed: int
    cold_start: bool
    check_spacing: bool
    client: Any
    device: DeviceName
    observation_noise: Any
    positions: Any
    filter_state: FilterState | None
