"""The axes and labels of a user's object, which let a result be returned as the same type."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chaoscast.data.time_axis import TimeAxis
from chaoscast.errors import ChaoscastError

TIME_NAMES = ("time", "t")
MEMBER_NAMES = ("member", "realization", "realisation", "ensemble")
TRAJECTORY_NAMES = ("trajectory", "run")
VARIABLE_NAMES = ("variable", "channel", "component")


def find_dim(dims: tuple[Any, ...], names: tuple[str, ...]) -> Any:
    """Return the one dimension that has one of ``names``, in any letter case, or None."""
    matches = [dim for dim in dims if str(dim).lower() in names]
    if len(matches) > 1:
        raise ChaoscastError(f"found the {names[0]} dimensions {matches}; expected at most one")
    return matches[0] if matches else None


@dataclass(frozen=True, eq=False)
class ArrayMetadata:
    """The axes and labels of one array, which holds one trajectory or several.

    Internally, complex data has the real parts of all variables, then their imaginary parts.
    """

    sizes: dict[Any, int]  # in the user's order
    dtype: np.dtype[Any]  # of results; may be complex
    time_dim: Any
    trajectory_dims: tuple[Any, ...]  # ``member_dim`` is last
    member_dim: Any
    variable_dim: Any  # None unless there are several variables and also space axes
    space_dims: tuple[Any, ...]  # in the internal order, without those of length 1
    closed_dims: tuple[Any, ...] = ()  # periodic axes whose last point repeats the first
    # For each reordered dimension, the user's index of each internal index.
    permutations: dict[Any, NDArray[np.intp]] = field(default_factory=dict)
    labels: Any = None  # of labeled input: an xarray Dataset of the time-independent coordinates
    name: Any = None
    time_attrs: dict[str, Any] | None = None
    time_axis: TimeAxis | None = None
    time_name: Any = None  # of the coordinate that holds the times, such as WRF's XTIME
    has_row_index: bool = False  # whether ``time_axis`` is a RangeIndex, which gives no dt
    has_changed_rows: bool = False  # whether the rows were reversed or resampled
    variable_attrs: dict[Any, dict[str, Any]] | None = None  # if the input is an xarray Dataset
    to_pandas: Callable[[Any], Any] | None = None  # if the input is a pandas object

    @cached_property
    def dims(self) -> tuple[Any, ...]:
        return tuple(self.sizes)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of the grid; (1,) for a single series."""
        return tuple(self.sizes[dim] - (dim in self.closed_dims) for dim in self.space_dims) or (1,)

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    @property
    def real_dtype(self) -> np.dtype[Any]:
        """The dtype of the internal rows of a result."""
        return np.finfo(self.dtype).dtype

    @property
    def variable_count(self) -> int:
        return self.sizes.get(self.variable_dim, 1) * (1 + self.is_complex)

    @cached_property
    def trajectory_count(self) -> int:
        return math.prod(self.sizes[dim] for dim in self.trajectory_dims)

    @property
    def ensemble_size(self) -> int:
        return self.sizes.get(self.member_dim, 1)

    def add_member_dim(self, count: int) -> ArrayMetadata:
        """Add an ensemble dimension. Results for pandas input then become DataArrays."""
        if self.member_dim is not None:
            raise ChaoscastError(
                f"the history has members already; rename {self.member_dim!r} to 'trajectory'"
            )
        leading_dims = self.dims[: self.variable_attrs is not None] + self.trajectory_dims
        sizes = {dim: self.sizes[dim] for dim in leading_dims} | {"member": count} | self.sizes
        dims = (*self.trajectory_dims, "member")
        return replace(self, sizes=sizes, trajectory_dims=dims, member_dim="member", to_pandas=None)

    @property
    def singleton_axes(self) -> list[bool]:
        """For each of the user's space axes, whether it has length 1 and is therefore dropped."""
        other_dims = (*self.trajectory_dims, self.time_dim, self.variable_dim)
        dims = self.dims[self.variable_attrs is not None :]
        return [self.sizes[dim] == 1 for dim in dims if dim not in other_dims]

    @cached_property
    def internal_dims(self) -> list[Any]:
        """All dimensions in the internal order, with the dropped ones last."""
        dims = (*self.trajectory_dims, self.time_dim, self.variable_dim, *self.space_dims)
        return [dim for dim in dict.fromkeys([*dims, *self.dims]) if dim is not None]

    def get_coordinate(self, dim: Any) -> NDArray[Any] | None:
        """Return the labels of a dimension other than time, in the user's order, or None."""
        has_labels = self.labels is not None and dim in self.labels.variables
        return self.labels.variables[dim].values if has_labels else None

    def get_internal_coordinate(self, dim: Any) -> NDArray[Any] | None:
        """Return `get_coordinate` in the internal point order."""
        values = self.get_coordinate(dim)
        return None if values is None else self.select_points(values, [dim])

    def select_points(self, values: NDArray[Any], dims: Any) -> NDArray[Any]:
        """Put axes named ``dims`` in the internal point order, without repeated end points."""
        for axis, dim in enumerate(dims):
            if dim in self.permutations:
                values = values.take(self.permutations[dim], axis)
            elif dim in self.closed_dims:
                values = values.take(range(self.sizes[dim] - 1), axis)
        return values

    def restore_axis_order(self, values: NDArray[Any]) -> NDArray[Any]:
        """Convert (trajectory, time, point) to the user's axes, point order and dtype."""
        if self.is_complex:
            real, imaginary = np.split(values, 2, axis=-1)
            values = (real + 1j * imaginary).astype(self.dtype, copy=False)
        dims, sizes = self.internal_dims, self.sizes | {self.time_dim: -1}
        values = values.reshape([sizes[dim] - (dim in self.closed_dims) for dim in dims])
        for dim, permutation in self.permutations.items():
            values = values.take(np.argsort(permutation), dims.index(dim))
        if self.closed_dims:
            values = np.pad(values, [(0, int(dim in self.closed_dims)) for dim in dims], "wrap")
        return values.transpose([dims.index(dim) for dim in self.dims])

    def build_coordinates(
        self, first_step: int, step_count: int, dt: float | None
    ) -> dict[Any, Any]:
        """Return the coordinates of forecast rows; zoned times are a zoned pandas index."""
        coords = {} if self.labels is None else dict(self.labels.coords)
        dt = 1.0 if self.has_row_index else dt
        if self.time_axis is not None and dt is not None:
            steps = first_step + 1 + np.arange(step_count)
            times = self.time_axis.extrapolate_axis(steps, dt).build_index()
            coords[self.time_dim] = coords[self.time_name] = (self.time_dim, times, self.time_attrs)
        return coords

    def to_xarray(self, values: NDArray[Any], coords: dict[Any, Any]) -> Any:
        """Convert (trajectory, time, point) to a DataArray, or a Dataset if the input was one."""
        import xarray as xr

        values, attrs = self.restore_axis_order(values), getattr(self.labels, "attrs", {})
        if self.variable_attrs is None:
            return xr.DataArray(values, coords, self.dims, self.name, attrs)
        pairs = zip(self.variable_attrs, values, strict=True)
        variables = {name: (self.dims[1:], x, self.variable_attrs[name]) for name, x in pairs}
        return xr.Dataset(variables, {k: v for k, v in coords.items() if k != self.dims[0]}, attrs)

    def wrap_record(self, values: NDArray[Any]) -> Any:
        """Convert (trajectory, time, point) at the object's own times to its type."""
        values = values.astype(self.real_dtype, copy=False)
        if self.labels is None:
            return self.restore_axis_order(values)
        coords = dict(self.labels.coords)
        if self.time_axis is not None:
            times = self.time_dim, self.time_axis.build_index(), self.time_attrs
            coords[self.time_dim] = coords[self.time_name] = times
        result = self.to_xarray(values, coords)
        return self.to_pandas(result) if self.to_pandas else result

    def wrap_rows(self, values: NDArray[Any], first_step: int, dt: float | None) -> Any:
        """Convert forecast rows (trajectory, time, point) to the type of the user's object."""
        if self.labels is None:
            return self.restore_axis_order(values)
        result = self.to_xarray(values, self.build_coordinates(first_step, values.shape[1], dt))
        return self.to_pandas(result) if self.to_pandas else result
