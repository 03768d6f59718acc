"""The learned tendency: du/dt as a sparse sum of products of variables and their derivatives.

Time is in samples and space in grid points, so that the coefficients carry over to another domain.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np

from chaoscast.data.dataset import FloatArray
from chaoscast.data.scaling import Scaling
from chaoscast.errors import ChaoscastError, require_choice, require_integer, require_number
from chaoscast.geometry.grid import Grid

# How a factor's orders are read: as derivatives, spectral on periodic axes; as central differences;
# or as offsets to a neighbor. In a table, every point is a variable and there are no axes.
Family = Literal["spectral", "difference", "lattice", "table"]
FactorKind = Literal["variable", "field", "source", "wall"]
MAX_SUBSTEPS, MAX_DEGREE, MAX_ORDER = 64, 3, 6


class Factor(NamedTuple):
    """A variable, a forcing field, a static source or a wall indicator, after a linear operator."""

    kind: FactorKind
    number: int  # among the inputs of its kind; for a wall, the axis
    orders: tuple[int, ...]  # for each axis
    is_nonlocal: bool = False  # whether the inverse Laplacian is applied too


class Term(NamedTuple):
    factors: tuple[Factor, ...]
    series: int = -1  # the forcing series that multiplies it, if any
    equation: int = 0

    @property
    def is_source(self) -> bool:
        return any(factor.kind == "source" for factor in self.factors)


class Scheme(NamedTuple):
    """An exponential Runge-Kutta method. One step of order 1 is a plain map."""

    order: int = 4
    substeps: int = 1
    is_padded: bool = True  # whether quadratic terms are computed without aliasing


@dataclass(frozen=True, eq=False)
class TendencyModel:
    """Predicts scaled rows. Its terms read the scaled variables plus ``offsets``."""

    scaling: Scaling
    offsets: FloatArray  # (variable,)
    family: Family
    is_periodic: tuple[bool, ...]  # for each axis
    bandwidths: tuple[float, ...]  # the highest frequency of each axis, in cycles per point
    aspects: tuple[float, ...]  # the spacing of each axis, relative to the first
    conserves_mean: bool
    fixed_points: tuple[int, ...]  # those that never change, such as walls and land
    source: FloatArray  # (variable, cell), with no rows if no term reads it
    terms: tuple[Term, ...]
    coefficients: FloatArray  # (term,)
    scheme: Scheme = Scheme()  # noqa: RUF009
    step_size: float = 1.0  # the RMS change of the scaled data in one step
    error: float = math.inf  # the RMS one-step error on held-out pairs, in the same units

    lag_count = 1

    @property
    def is_portable(self) -> bool:
        """Whether it can run on another grid."""
        return self.family != "table" and not (self.source.size or self.fixed_points)

    @property
    def is_exact(self) -> bool:
        """Whether it leaves too little of the change for a reservoir to add anything."""
        return self.error < max(3e-7, (1e-6 if self.family == "table" else 1e-4) * self.step_size)

    def replace_terms(self, coefficients: dict[Term, float]) -> Self:
        source = self.source if any(term.is_source for term in coefficients) else self.source[:0]
        values = np.array([*coefficients.values()], float)
        return replace(self, terms=tuple(coefficients), coefficients=values, source=source)

    def get_coefficients(self) -> dict[Term, float]:
        return dict(zip(self.terms, self.coefficients.tolist(), strict=True))

    def to_json(self) -> dict[str, Any]:
        """The model file's entry, apart from the scaling."""
        entries = {name: x for name, x in vars(self).items() if name != "scaling"}
        return {name: x.tolist() if isinstance(x, np.ndarray) else x for name, x in entries.items()}

    @classmethod
    def from_json(cls, entries: dict[str, Any], scaling: Scaling, grid: Grid) -> Self:
        """Validate a model file's entry, since the integrator checks no bounds."""
        family: Any = require_choice("family", entries["family"], get_args(Family))
        shape = () if family == "table" else grid.shape
        variable_count = grid.point_count // math.prod(shape)
        source = np.array(entries["source"], float).reshape(-1, math.prod(shape))
        counts = {"variable": variable_count, "source": len(source), "wall": len(shape)}
        counts["field"] = grid.forcing_field_count * math.prod(grid.shape) // math.prod(shape)
        min_order = -MAX_ORDER * (family == "lattice")

        def read_factor(kind: Any, number: int, orders: list[int], is_nonlocal: bool) -> Factor:
            orders = [require_integer("an order", x, min_order, MAX_ORDER) for x in orders]
            number = require_integer("a factor", number, 0, counts[kind] - 1)
            return Factor(kind, number, tuple(orders), bool(is_nonlocal))

        terms = tuple(
            Term(
                tuple(read_factor(*factor) for factor in factors),
                require_integer("a series", series, -1, grid.forcing_series_count - 1),
                require_integer("an equation", equation, 0, variable_count - 1),
            )
            for factors, series, equation in entries["terms"]
        )
        order, substeps, is_padded = entries["scheme"]
        model = cls(
            scaling,
            np.array(entries["offsets"], float).reshape(variable_count),
            family,
            tuple(map(bool, entries["is_periodic"])),
            tuple(require_number("a bandwidth", x, greater_than=0) for x in entries["bandwidths"]),
            tuple(require_number("an aspect", x, greater_than=0) for x in entries["aspects"]),
            bool(entries["conserves_mean"]),
            tuple(
                require_integer("a fixed point", x, 0, grid.point_count - 1)
                for x in entries["fixed_points"]
            ),
            source,
            terms,
            np.array(entries["coefficients"], float).reshape(len(terms)),
            Scheme(
                require_integer("the order", order, 1, 4),
                require_integer("substeps", substeps, 1, MAX_SUBSTEPS),
                bool(is_padded),
            ),
            require_number("step_size", entries["step_size"], greater_than=0),
            require_number("error", entries["error"], minimum=0),
        )
        per_axis = [model.is_periodic, model.bandwidths, model.aspects]
        per_axis += [factor.orders for term in terms for factor in term.factors]
        if (
            len(shape) > 3
            or any(len(x) != len(shape) for x in per_axis)
            or any(len(term.factors) > MAX_DEGREE for term in terms)
            or not all(np.isfinite(x).all() for x in (model.offsets, source, model.coefficients))
        ):
            raise ChaoscastError("it is damaged: its tendency does not fit its grid")
        return model
