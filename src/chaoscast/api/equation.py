"""A learned tendency in the user's units."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from chaoscast.errors import sanitize_text
from chaoscast.io.model_file import ModelRecord
from chaoscast.models.tendency import Factor, TendencyModel, Term


class TendencyTerm(NamedTuple):
    """One term of the equation for ``variable``: ``coefficient`` times ``expression``."""

    variable: str
    expression: str
    coefficient: float


@dataclass(frozen=True, repr=False)
class Tendency:
    """The equation that a model has learned. ``str`` formats it.

    Time and space have the units of ``dt`` and ``spacing``, or are counted in samples and points
    where those are unknown.

    Parameters
    ----------
    terms : tuple of TendencyTerm
        Each has a ``variable``, an ``expression`` such as ``"u u_x"``, and a ``coefficient``.
    explained : float
        The share of the mean square change in one step that it predicts on held-out pairs.
    order, substeps : int
        The integrator. One substep of order 1 is a map from each sample to the next.
    """

    terms: tuple[TendencyTerm, ...]
    explained: float
    order: int
    substeps: int

    @property
    def coefficients(self) -> dict[str, dict[str, float]]:
        """For each variable, the coefficient of each expression."""
        coefficients: dict[str, dict[str, float]] = {}
        for variable, expression, value in self.terms:
            coefficients.setdefault(variable, {})[expression] = value
        return coefficients

    def __repr__(self) -> str:
        lines = []
        for variable, terms in self.coefficients.items():
            parts = (
                f"{'+-'[x < 0]} {abs(x):.5g} {name}".removesuffix(" 1") for name, x in terms.items()
            )
            text = " ".join(parts).removeprefix("+ ")
            lines.append(f"d{variable}/dt = {'-' + text[2:] if text[0] == '-' else text}")
        digits = min(8, max(1, math.ceil(-math.log10(max(1e-12, 1 - self.explained))) - 1))
        lines.append(
            f"It explains {self.explained:.{digits}%} of the change in one step "
            f"(order {self.order}, substeps {self.substeps})."
        )
        return "\n".join(lines)


def _format_difference(name: str, shift: float) -> str:
    return f"({name} {'+' if shift < 0 else '-'} {abs(shift):.5g})" if shift else name


class _UnitConverter:
    """Names a model's factors, and gives the size of one of its units in the user's."""

    def __init__(self, record: ModelRecord, model: TendencyModel) -> None:
        schema, count = record.preprocessor.schema, len(model.offsets)
        labels, axis_count = schema.axis_labels, len(model.is_periodic)
        names = labels.columns if len(labels.columns) == count else [f"u{i}" for i in range(count)]
        self.names = ["u"] if names == ["u0"] else list(map(sanitize_text, names))
        axes = labels.axes if len(labels.axes) == axis_count else "xyz"[:axis_count][::-1]
        self._axes = list(map(sanitize_text, axes))
        directions = labels.directions or (1,) * axis_count
        self._spacing = [
            (h or 1) * (d or 1) for h, d in zip(schema.spacing, directions, strict=False)
        ]
        arrays = model.scaling.broadcast_to_points(schema.grid.point_count)
        first_valid = schema.grid.is_masked.reshape(count, -1).argmin(axis=1)
        self._shifts, self._scales = (
            x.reshape(count, -1)[range(count), first_valid] for x in arrays
        )
        self._model, self._dt = model, schema.dt or 1
        inputs = record.preprocessor.forcing.inputs
        self._fields = [x for x in inputs if x.is_field]
        self._series = [x for x in inputs if not x.is_field]

    def _convert_factor(self, factor: Factor) -> tuple[str, float]:
        model, index = self._model, factor.number
        if factor.kind == "wall":
            return f"wall[{self._axes[index]}]", 1
        if factor.kind == "source":
            return f"source[{self.names[index]}]", 1 / abs(model.source[index]).max()
        if factor.kind == "field":
            column_count = 1 if model.is_periodic else len(model.offsets)
            field = self._fields[index // column_count]
            name = sanitize_text(field.name) + f"[{index % column_count}]" * (column_count > 1)
            return _format_difference(name, field.shift), field.scale
        name, unit = self.names[index], self._scales[index]
        if model.family == "lattice":
            name += f"[{','.join(f'{x:+d}' if x else '0' for x in factor.orders)}]" * any(
                factor.orders
            )
        elif any(factor.orders):
            suffix = "".join(axis * x for axis, x in zip(self._axes, factor.orders, strict=True))
            unit /= math.prod(h**x for h, x in zip(self._spacing, factor.orders, strict=False))
            if factor.is_nonlocal:
                return f"∇⁻²{name}_{suffix}", unit * self._spacing[0] ** 2
            return f"{name}_{suffix}", unit
        return _format_difference(name, 0 if model.offsets[index] else self._shifts[index]), unit

    def convert_term(self, term: Term, coefficient: float) -> TendencyTerm:
        parts = list(map(self._convert_factor, term.factors))
        if term.series >= 0:
            series = self._series[term.series]
            parts.insert(
                0, (_format_difference(sanitize_text(series.name), series.shift), series.scale)
            )
        names = [name for name, _ in parts]
        powers = (
            name + {1: "", 2: "²", 3: "³"}[names.count(name)] for name in dict.fromkeys(names)
        )
        coefficient *= self._scales[term.equation] / self._dt / math.prod(x for _, x in parts)
        return TendencyTerm(self.names[term.equation], " ".join(powers) or "1", float(coefficient))


def convert_tendency(record: ModelRecord, model: object) -> Tendency | None:
    """The equation of a base model, if that is a tendency, in the units of a record's data."""
    if not isinstance(model, TendencyModel):
        return None
    converter = _UnitConverter(record, model)
    terms = sorted(model.get_coefficients().items(), key=lambda item: item[0].equation)
    return Tendency(
        tuple(converter.convert_term(*item) for item in terms),
        1 - (model.error / model.step_size) ** 2,
        *model.scheme[:2],
    )
