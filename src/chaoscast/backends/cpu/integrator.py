"""A learned tendency compiled for one grid."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from chaoscast.backends.base import Array
from chaoscast.backends.cpu.kernels import tendency as kernels
from chaoscast.backends.cpu.operators import Operators, get_operators
from chaoscast.data.dataset import FloatArray
from chaoscast.geometry.grid import Grid
from chaoscast.models.tendency import MAX_DEGREE, Factor, Scheme, TendencyModel
from chaoscast.runtime import threads

_MIN_PARALLEL_COST = 5e7  # multiply-adds: a few milliseconds
_MAX_CALL_COST = 1e10  # between checks for an interrupt
_BLOCK_CELLS, _MAX_BLOCK_SIZE = 1024, 128  # a block's buffers stay in the cache
_MAX_TERM_VALUES = 2**20


class Integrator:
    """Advances scaled rows (member, point) by one sample, under the forcing of those rows."""

    def __init__(self, model: TendencyModel, grid: Grid) -> None:
        self.model, self._operators = model, (operators := get_operators(model, grid))
        self.conserves_mean = model.conserves_mean and operators.is_modal
        self._cell_count, variable_count = math.prod(operators.shape), len(model.offsets)
        self._output_count = variable_count if model.scheme.order else len(model.terms)
        self._forcing_count = grid.column_count - grid.point_count
        has_walls = any(x.kind == "wall" for term in model.terms for x in term.factors)
        walls = map(operators.locate_walls, range(len(operators.shape) * has_walls))
        self._static_fields = np.array([*model.source, *walls]).reshape(-1, self._cell_count)
        first_static = (grid.column_count - grid.forcing_series_count) // self._cell_count
        self._input_count = first_static + len(self._static_fields)
        self._first_inputs = {"variable": 0, "field": variable_count, "source": first_static}
        self._first_inputs["wall"] = first_static + len(model.source)

        self._has_series = any(term.series >= 0 for term in model.terms)
        self._channels: dict[Factor, int] = {}
        self._products, self._modal_terms = list[list[int]](), list[list[int]]()
        has_modal_terms = operators.is_modal and model.scheme.order and not model.fixed_points
        for index, (factors, series, equation) in enumerate(model.terms):
            entry = [index, series - grid.forcing_series_count if series >= 0 else 0, equation]
            if has_modal_terms and len(factors) == 1:
                self._modal_terms.append([*entry, self._find_input(factors[0])])
            else:
                entry += [self._channels.setdefault(x, len(self._channels)) for x in factors]
                self._products.append(entry + [-1] * (MAX_DEGREE - len(factors)))
        # In multiply-adds of a matrix product that take as long.
        pass_count = len(self._products) + 10 * (len(self._channels) + self._output_count)
        evaluation_count = 1 + model.scheme.order * model.scheme.substeps
        self.step_cost = 10.0 * evaluation_count * pass_count * math.prod(operators.working_shape)
        self._idle = defaultdict[tuple[int, bool], list[tuple[kernels.Plan, kernels.Workspace]]](
            list
        )

    def _find_input(self, factor: Factor) -> int:
        return self._first_inputs[factor.kind] + factor.number

    def _build_plan(self, block_size: int) -> kernels.Plan:
        model, operators, channels = self.model, self._operators, list(self._channels)
        mode_weights = np.ones(operators.mode_count)
        if self.conserves_mean:
            mode_weights[operators.find_mean_mode()] = 0
        cell_weights = np.ones((0, self._cell_count))
        if model.fixed_points and model.scheme.order:
            cell_weights = np.ones((self._output_count, self._cell_count))
            cell_weights.flat[list(model.fixed_points)] = 0

        def stack_symbols(factors: list[Factor], weights: FloatArray | float) -> Array:
            symbols = np.array([operators.compute_symbol(x) for x in factors], np.complex128)
            return np.tile(symbols.reshape(-1, operators.mode_count) * weights, block_size)

        return kernels.Plan(
            np.array([self._find_input(factor) for factor in channels], np.intp),
            stack_symbols(channels, 1.0),
            *_pack_stencils(operators, channels, block_size),
            np.array(self._products, np.intp).reshape(-1, 3 + MAX_DEGREE),
            np.array(self._modal_terms, np.intp).reshape(-1, 4),
            stack_symbols([model.terms[x[0]].factors[0] for x in self._modal_terms], mode_weights),
            np.tile(cell_weights, block_size),
            np.tile(mode_weights, block_size),
            np.array(model.offsets, float),
            self._static_fields,
            *model.scheme[:2],
        )

    def _allocate_workspace(self, block_size: int, is_uniform: bool) -> kernels.Workspace:
        """``is_uniform`` is whether all members of a block have the same coefficients."""
        operators, mode_count = self._operators, block_size * self._operators.mode_count

        def allocate_transform(count: int, shape: tuple[int, ...]) -> kernels.Transform:
            leading = count * block_size, *[1] * (3 - len(shape))
            values = np.zeros((*leading, *shape))
            spectra = np.zeros((*leading, *operators.get_spectrum_shape(shape)), complex)
            size = math.prod(spectra.shape[1:])
            return kernels.Transform(
                np.array(operators.axes, np.int64) + len(leading),
                np.add.outer(
                    size * np.arange(block_size, dtype=np.uintp), operators.index_modes(shape)
                ).ravel(),
                values,
                values.reshape(count, block_size * math.prod(shape)),
                spectra,
                spectra.reshape(count, block_size * size),
                1 / math.prod(shape[axis] for axis in operators.axes),
            )

        return kernels.Workspace(
            allocate_transform(self._input_count, operators.shape),
            allocate_transform(self._output_count, operators.shape),
            allocate_transform(len(self._channels), operators.working_shape),
            allocate_transform(self._output_count, operators.working_shape),
            np.zeros((len(self._channels), mode_count), complex),
            np.zeros(block_size * math.prod(operators.working_shape)),
            np.zeros((len(self.model.terms), 1 if is_uniform else block_size)),
            np.zeros((3, self._input_count, mode_count), complex),
            *(np.zeros((count, self._output_count, mode_count), complex) for count in (4, 6)),
        )

    def advance_rows(
        self,
        predictions: FloatArray,
        rows: FloatArray,
        forcing: FloatArray,
        clip_range: tuple[float, float] | None = None,
        coefficients: FloatArray | None = None,
    ) -> FloatArray:
        """Add a rollout from ``predictions`` to ``rows`` (member, step, point), in place.

        It returns the predictions after the last step. ``coefficients`` is (term,) or
        (member, term), and replaces the model's.
        """
        (member_count, step_count, _), cost = rows.shape, self.step_cost * rows.shape[1]
        results = predictions = np.array(predictions, float, order="C")
        if not self.model.scheme.order:
            results = np.empty((member_count, self._output_count * self._cell_count))
        forcing = np.array(forcing, float, order="C")
        forcing = forcing.reshape(member_count, step_count, self._forcing_count)
        values = self.model.coefficients if coefficients is None else coefficients
        values = np.array(values, float, order="C", ndmin=2)
        is_uniform = len(values) == 1 and not self._has_series
        job_count = math.ceil(member_count * cost / _MAX_CALL_COST)
        if member_count * cost > _MIN_PARALLEL_COST:
            job_count = max(job_count, threads.get_thread_count())
        job_size = max(1, math.ceil(member_count / max(1, job_count)))
        block_count = math.ceil(
            job_size / min(_MAX_BLOCK_SIZE, max(1, _BLOCK_CELLS // self._cell_count))
        )
        block_size = math.ceil(job_size / block_count)
        idle = self._idle[block_size, is_uniform]

        def run_job(first: int) -> None:
            try:
                buffers = idle.pop()
            except IndexError:
                buffers = (
                    self._build_plan(block_size),
                    self._allocate_workspace(block_size, is_uniform),
                )
            members = slice(first, first + job_size)
            arrays = (x[members] for x in (forcing, predictions, rows, results))
            limits = clip_range or (-math.inf, math.inf)
            kernels.advance_rows(
                *buffers, values[members] if len(values) > 1 else values, *arrays, *limits
            )
            idle.append(buffers)

        threads.parallel_map(run_job, range(0, member_count, job_size))
        return results

    def predict_rows(
        self, rows: FloatArray, forcing: FloatArray, coefficients: FloatArray | None = None
    ) -> FloatArray:
        """The row after each of ``rows``; see ``advance_rows``."""
        zeros = np.zeros((len(rows), 1, rows.shape[1]))
        return self.advance_rows(rows, zeros, forcing, None, coefficients)


def _pack_stencils(
    operators: Operators, factors: list[Factor], block_size: int
) -> tuple[Array, Array, Array, Array]:
    """The stencil arrays of a ``Plan``, repeated along the diagonal for each member."""
    indices, starts, columns, weights = [], list[Array](), [np.zeros(0)], [np.zeros(0)]
    cell_count, slots, entry_count = math.prod(operators.shape), np.arange(block_size)[:, None], 0
    for stencil in map(operators.build_stencil, factors):
        indices.append(-1 if stencil is None else len(starts))
        if stencil is not None:
            starts.append(entry_count + np.append(0, stencil.indptr[1:] + stencil.nnz * slots))
            columns.append((stencil.indices + cell_count * slots).ravel())
            weights.append(np.tile(stencil.data, block_size))
            entry_count += block_size * stencil.nnz
    return (
        np.array(indices, np.intp),
        np.array(starts, np.uintp).reshape(-1, block_size * cell_count + 1),
        np.concatenate(columns).astype(np.uintp),
        np.concatenate(weights),
    )


def evaluate_terms(
    model: TendencyModel, grid: Grid, rows: FloatArray, forcing: FloatArray, cells: Array
) -> FloatArray:
    """Each term without its coefficient, at some cells of each row: (row, cell, term)."""
    size, parts = int(np.clip(_MAX_TERM_VALUES / grid.point_count, 1, 32)), []
    for first in range(0, len(model.terms), size):
        terms = [x._replace(equation=i) for i, x in enumerate(model.terms[first : first + size])]
        scheme = Scheme(0, 1, model.scheme.is_padded)
        part = replace(model, terms=tuple(terms), coefficients=np.ones(len(terms)), scheme=scheme)
        values = Integrator(part, grid).predict_rows(rows, forcing)
        parts.append(values.reshape(len(rows), len(terms), -1)[..., cells])
    return np.concatenate(parts, axis=1).swapaxes(1, 2)
