"""The candidate terms of a tendency."""

import itertools
import math
from collections.abc import Iterable, Iterator

from chaoscast.backends.cpu.operators import get_operators
from chaoscast.geometry.grid import Grid
from chaoscast.models.tendency import MAX_ORDER, Factor, TendencyModel, Term

_MAX_CHANNEL_VALUES = 2**26


def _list_orders(model: TendencyModel, total: int) -> list[tuple[int, ...]]:
    """The derivatives of a total order, or on a lattice the neighbors at that distance."""
    values = range(-total * (model.family == "lattice"), total + 1)
    candidates = itertools.product(values, repeat=len(model.is_periodic))
    return [orders for orders in candidates if sum(map(abs, orders)) == total]


def _multiply_groups(*groups: list[Factor]) -> Iterator[Term]:
    return (Term(tuple(sorted(factors))) for factors in itertools.product(*groups))


def _iterate_classes(model: TendencyModel, grid: Grid) -> Iterator[Iterable[Term]]:
    """Classes of terms, from the most common to the least."""
    operators, variables = get_operators(model, grid), range(len(model.offsets))
    origin = (0,) * len(operators.shape)
    by_order = [
        [Factor("variable", i, x) for i in variables for x in _list_orders(model, total)]
        for total in range(MAX_ORDER + 1)
    ]
    values, first, second = by_order[:3]
    near = values + first
    if operators.is_modal and len(origin) > 1:
        near += [factor._replace(is_nonlocal=True) for factor in first]
    field_count = grid.forcing_field_count * math.prod(grid.shape) // math.prod(operators.shape)
    fields = [Factor("field", i, origin) for i in range(field_count)]
    walls = [
        Factor("wall", i, origin) for i, x in enumerate(model.is_periodic) if grid.mask or not x
    ]
    is_lattice = model.family == "lattice"
    linear = [Term(()), *_multiply_groups(near + second + fields + walls)]
    linear += _multiply_groups([] if is_lattice else by_order[3] + by_order[4])

    def multiply_by_series(terms: Iterable[Term]) -> Iterator[Term]:
        return (x._replace(series=i) for x in terms for i in range(grid.forcing_series_count))

    yield linear
    yield _multiply_groups(near, near)
    yield multiply_by_series(linear)
    yield _multiply_groups(walls + fields, near + second)
    yield _multiply_groups(values, values, values)
    yield _multiply_groups(near + second, second)
    yield multiply_by_series(_multiply_groups(near, near))
    yield _multiply_groups(values, values, first + second)
    yield _multiply_groups(values, first, first)
    if len(origin) == 1:  # a line has few terms, so it affords higher orders
        yield _multiply_groups(near + second, near + second, near + second)
        if not is_lattice:
            yield _multiply_groups(near + second, by_order[3])
            yield _multiply_groups(by_order[5] + by_order[6])


def build_library(model: TendencyModel, grid: Grid, max_count: int) -> list[Term]:
    """Every class of terms that fits within ``max_count`` and the memory for their factors."""
    library: dict[Term, None] = {}
    max_factor_count = _MAX_CHANNEL_VALUES // math.prod(get_operators(model, grid).working_shape)
    for terms in _iterate_classes(model, grid):
        # A product of three factors is generated up to six times.
        extended = library | dict.fromkeys(itertools.islice(terms, 6 * max_count + 1))
        factor_count = len({factor for term in extended for factor in term.factors})
        if len(extended) <= max_count and factor_count <= max_factor_count:
            library = extended
        elif not library:
            break
    return list(library)
