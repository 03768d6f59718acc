"""Exponential Runge-Kutta steps of a learned tendency, on Fourier modes or on points.

A state is complex, (input, mode): the variables, then the forcing fields and the static fields.
Where no axis is transformed, its modes are the cells themselves. A block of members runs as one
grid, with the cells and modes of each member after those of the last, so that short loops and
transforms are vectorized too.
"""

import cmath
from typing import NamedTuple

from rocket_fft import c2r, r2c

from chaoscast.backends.cpu.kernels.jit import inline_kernel, kernel
from chaoscast.backends.cpu.kernels.products import Array

_MAX_GROWTH = 10.0  # of a mode's logarithm in one step; it keeps a poor first guess finite


class Transform(NamedTuple):
    """Buffers for a batch of fields on one grid. The flat arrays are views of the others."""

    axes: Array
    mode_index: Array  # of each retained mode in a flat spectrum
    values: Array  # (field, *grid), with three axes
    flat_values: Array
    spectra: Array
    flat_spectra: Array
    factor: float  # normalizes the forward transform


class Plan(NamedTuple):
    """A channel is a factor's values on the working grid."""

    channel_inputs: Array  # (channel,)
    channel_symbols: Array  # (channel, mode)
    channel_stencils: Array  # (channel,): an index into stencil_starts, or -1
    stencil_starts: Array  # (stencil, cell + 1): compressed sparse rows
    stencil_columns: Array
    stencil_weights: Array
    products: Array  # (term, 6): coefficient, series, equation, and three channels or -1
    modal_terms: Array  # (term, 4): coefficient, series, equation, input
    modal_symbols: Array  # (term, mode)
    cell_weights: Array  # (variable, cell) on the tendency, or no rows
    mode_weights: Array  # (mode,) on the tendency
    offsets: Array  # (variable,)
    static_fields: Array  # (field, cell)
    order: int  # 0 returns the tendency itself, which may have any number of equations
    substeps: int


class Workspace(NamedTuple):
    inputs: Transform  # on the data's grid
    outputs: Transform
    channels: Transform  # on the working grid
    sums: Transform
    channel_modes: Array  # (channel, mode)
    stencil_buffer: Array  # (cell,)
    coefficients: Array  # (term, member or 1), times their forcing series
    states: Array  # (3, input, mode)
    tendencies: Array  # (4, variable, mode)
    weights: Array  # (6, variable, mode)


@inline_kernel
def _transform_forward(buffers: Transform, modes: Array) -> None:
    values, spectra, index = buffers.flat_values, buffers.flat_spectra, buffers.mode_index
    if len(buffers.axes):
        r2c(buffers.values, buffers.spectra, buffers.axes, True, buffers.factor, 1)
    for field in range(len(values)):
        for k in range(len(index)):
            modes[field, k] = spectra[field, index[k]] if len(buffers.axes) else values[field, k]


@inline_kernel
def _transform_backward(buffers: Transform, modes: Array) -> None:
    values, spectra, index = buffers.flat_values, buffers.flat_spectra, buffers.mode_index
    for field in range(len(values)):
        for k in range(len(index)):
            if len(buffers.axes):
                spectra[field, index[k]] = modes[field, k]
            else:
                values[field, k] = modes[field, k].real
    if len(buffers.axes) and len(values):
        c2r(buffers.spectra, buffers.values, buffers.axes, False, 1.0, 1)


@inline_kernel
def _load_row(plan: Plan, values: Array, slot: int, row: Array, forcing: Array) -> None:
    variable_count, cell_count = len(plan.offsets), plan.static_fields.shape[1]
    first_static = len(values) - len(plan.static_fields)
    for field in range(len(values)):
        for i in range(cell_count):
            if field < variable_count:
                value = row[field * cell_count + i] + plan.offsets[field]
            elif field < first_static:
                value = forcing[(field - variable_count) * cell_count + i]
            else:
                value = plan.static_fields[field - first_static, i]
            values[field, slot * cell_count + i] = value


@inline_kernel
def _load_state(plan: Plan, work: Workspace) -> None:
    states = work.states
    _transform_forward(work.inputs, states[0])
    for field in range(len(plan.offsets), states.shape[1]):
        for k in range(states.shape[2]):
            states[1, field, k] = states[2, field, k] = states[0, field, k]


@inline_kernel
def _compute_channels(plan: Plan, work: Workspace, state: Array) -> None:
    modes, values, buffer = work.channel_modes, work.channels.flat_values, work.stencil_buffer
    for channel, field in enumerate(plan.channel_inputs):
        for k in range(state.shape[1]):
            modes[channel, k] = plan.channel_symbols[channel, k] * state[field, k]
    _transform_backward(work.channels, modes)
    for channel, stencil in enumerate(plan.channel_stencils):
        if stencil >= 0:
            starts = plan.stencil_starts[stencil]
            for i in range(len(buffer)):
                total = 0.0
                for j in range(starts[i], starts[i + 1]):
                    total += plan.stencil_weights[j] * values[channel, plan.stencil_columns[j]]
                buffer[i] = total
            for i in range(len(buffer)):
                values[channel, i] = buffer[i]


@inline_kernel
def _add_product(values: Array, term: Array, coefficients: Array, out: Array) -> None:
    size = len(out) // len(coefficients)
    for slot, coefficient in enumerate(coefficients):
        cells = slice(slot * size, (slot + 1) * size)
        total, a, b, c = (
            out[cells],
            values[term[3]][cells],
            values[term[4]][cells],
            values[term[5]][cells],
        )
        if term[5] >= 0:
            for i in range(size):
                total[i] += coefficient * a[i] * b[i] * c[i]
        elif term[4] >= 0:
            for i in range(size):
                total[i] += coefficient * a[i] * b[i]
        else:
            for i in range(size):
                total[i] += coefficient * (a[i] if term[3] >= 0 else 1.0)


@inline_kernel
def _sum_products(plan: Plan, work: Workspace, out: Array) -> None:
    sums = work.sums.flat_values
    sums[:] = 0
    for term in plan.products:
        _add_product(work.channels.flat_values, term, work.coefficients[term[0]], sums[term[2]])
    for variable in range(len(plan.cell_weights)):
        for i in range(sums.shape[1]):
            sums[variable, i] *= plan.cell_weights[variable, i]
    _transform_forward(work.sums, out)
    for variable in range(len(out)):
        for k in range(out.shape[1]):
            z, weight = out[variable, k], plan.mode_weights[k]
            out[variable, k] = complex(z.real * weight, z.imag * weight)


@inline_kernel
def _compute_tendency(plan: Plan, work: Workspace, state: Array, out: Array) -> None:
    """All terms but the diagonal ones, which the weights integrate exactly."""
    _compute_channels(plan, work, state)
    _sum_products(plan, work, out)
    size = out.shape[1] // work.coefficients.shape[1]
    for index, term in enumerate(plan.modal_terms):
        if term[2] != term[3]:
            for slot, coefficient in enumerate(work.coefficients[term[0]]):
                for k in range(slot * size, (slot + 1) * size):
                    out[term[2], k] += (
                        coefficient * plan.modal_symbols[index, k] * state[term[3], k]
                    )


@inline_kernel
def _set_coefficients(terms: Array, values: Array, forcing: Array, slot: int, out: Array) -> bool:
    """Return whether any changed. A series is a negative index into the forcing."""
    has_changed = False
    for term in terms:
        value = values[term[0]] * (forcing[term[1]] if term[1] < 0 else 1.0)
        has_changed |= value != out[term[0], slot]
        out[term[0], slot] = value
    return has_changed


@inline_kernel
def _compute_phi(z: complex) -> tuple[complex, complex, complex]:
    """φ₁, φ₂ and φ₃, by their series where the closed forms would cancel."""
    if z.real**2 + z.imag**2 < 0.25:
        third = 1.0 + 0j
        for n in range(15, 3, -1):
            third = 1 + third * z * (1 / n)
        second = 0.5 + z * third * (1 / 6)
        return 1 + z * second, second, third * (1 / 6)
    inverse = z.conjugate() * (1 / (z.real**2 + z.imag**2))
    first = (cmath.exp(z) - 1) * inverse
    second = (first - 1) * inverse
    return first, second, (second - 0.5) * inverse


@inline_kernel
def _compute_weights(plan: Plan, work: Workspace) -> None:
    weights, h = work.weights, 1 / plan.substeps
    size = weights.shape[2] // work.coefficients.shape[1]
    for variable in range(weights.shape[1]):
        for k in range(weights.shape[2]):
            rate = 0j
            for index, term in enumerate(plan.modal_terms):
                if term[2] == term[3] == variable:
                    rate += work.coefficients[term[0], k // size] * plan.modal_symbols[index, k]
            z = h * complex(min(rate.real, _MAX_GROWTH), rate.imag)
            first, second, third = _compute_phi(z)
            half = _compute_phi(0.5 * z)[0]
            weights[0, variable, k] = 1 + z * first
            if plan.order < 4:
                weights[1, variable, k], weights[2, variable, k] = 1 + z * first, h * first
                weights[3, variable, k] = h * second
            else:
                weights[1, variable, k], weights[2, variable, k] = 1 + 0.5 * z * half, h / 2 * half
                weights[3, variable, k] = h * (first - 3 * second + 4 * third)
                weights[4, variable, k] = h * (2 * second - 4 * third)
                weights[5, variable, k] = h * (4 * third - second)


@inline_kernel
def _advance_substep(plan: Plan, work: Workspace) -> None:
    """Cox and Matthews' scheme of order 1, 2 or 4."""
    v, a, b, n, w = work.states[0], work.states[1], work.states[2], work.tendencies, work.weights
    for stage in range(max(1, plan.order)):
        _compute_tendency(plan, work, work.states[min(stage, 2)], n[stage])
        for i in range(w.shape[1] if plan.order else 0):
            for k in range(w.shape[2]):
                if stage == 0:
                    a[i, k] = w[1, i, k] * v[i, k] + w[2, i, k] * n[0, i, k]
                    if plan.order == 1:
                        v[i, k] = a[i, k]
                elif plan.order == 2:
                    v[i, k] = a[i, k] + w[3, i, k] * (n[1, i, k] - n[0, i, k])
                elif stage == 1:
                    b[i, k] = w[1, i, k] * v[i, k] + w[2, i, k] * n[1, i, k]
                elif stage == 2:
                    slope = n[2, i, k] + n[2, i, k] - n[0, i, k]
                    b[i, k] = w[1, i, k] * a[i, k] + w[2, i, k] * slope
                else:
                    ends = w[3, i, k] * n[0, i, k] + w[5, i, k] * n[3, i, k]
                    v[i, k] = w[0, i, k] * v[i, k] + ends + w[4, i, k] * (n[1, i, k] + n[2, i, k])


@kernel
def advance_rows(
    plan: Plan,
    work: Workspace,
    coefficients: Array,
    forcing: Array,
    predictions: Array,
    rows: Array,
    results: Array,
    low: float,
    high: float,
) -> None:
    """Add each member's prediction, clipped, to its next row, and predict from that row.

    ``rows`` is (member, step, point). ``coefficients`` has one row, or one for each member.
    ``results`` receives each prediction, and is ``predictions`` itself unless the order is 0.
    """
    outputs, cell_count, is_first = work.outputs.flat_values, plan.static_fields.shape[1], True
    block_size = outputs.shape[1] // cell_count
    for first in range(0, len(rows), block_size):
        count = min(block_size, len(rows) - first)
        for step in range(rows.shape[1]):
            has_changed, is_first = is_first, False
            for slot in range(count):
                row, inputs = rows[first + slot, step], forcing[first + slot, step]
                for i, x in enumerate(predictions[first + slot]):
                    row[i] += low if x < low else high if x > high else x
                _load_row(plan, work.inputs.flat_values, slot, row, inputs)
                if slot < work.coefficients.shape[1]:
                    values, out = (
                        coefficients[(first + slot) % len(coefficients)],
                        work.coefficients,
                    )
                    _set_coefficients(plan.products, values, inputs, slot, out)
                    has_changed |= _set_coefficients(plan.modal_terms, values, inputs, slot, out)
            if has_changed and plan.order:
                _compute_weights(plan, work)
            _load_state(plan, work)
            for _ in range(plan.substeps):
                _advance_substep(plan, work)
            _transform_backward(work.outputs, work.states[0] if plan.order else work.tendencies[0])
            for slot in range(count):
                for field in range(len(outputs)):
                    offset = plan.offsets[field] if plan.order else 0.0
                    for i in range(cell_count):
                        value = outputs[field, slot * cell_count + i] - offset
                        results[first + slot, field * cell_count + i] = value
