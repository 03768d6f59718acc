"""Real FFTs of one signal per SIMD lane.

Numba cannot call NumPy's FFT, and a call from Python costs more than a short transform. A complex
array has shape (entry, 2, lane): the real parts, then the imaginary parts.
"""

from typing import Any, NamedTuple

import numpy as np

from chaoscast.backends.cpu.kernels.jit import inline_kernel, kernel
from chaoscast.backends.cpu.kernels.products import Array
from chaoscast.backends.cpu.kernels.simd import fma, load, store

ComplexVector = tuple[Any, Any]  # real and imaginary parts
_RADICES = (4, 2, 3, 5, 7, 11, 13)
_ZERO = (-0.0, -0.0)  # LLVM folds fma(a, b, -0.0) to a * b, which +0.0 does not allow


class FFTPlan(NamedTuple):
    """A real transform of ``2 * size`` points, computed as a complex transform of ``size``."""

    radices: Array
    roots: Array  # exp(-pi i k / size)
    size: int


def plan_fft(point_count: int) -> FFTPlan:
    """Plan the smallest even length >= ``point_count`` that has no prime factor above 13."""
    size = -(-point_count // 2)
    radices, quotient = [], size
    for radix in _RADICES:
        while quotient % radix == 0:
            radices.append(radix)
            quotient //= radix
    if quotient > 1:
        return plan_fft(2 * size + 2)
    radices.sort(key=lambda radix: radix == 2)  # the last pass needs no twiddle factors
    roots = np.exp(-1j * np.pi * np.arange(2 * size) / size)
    return FFTPlan(np.array(radices, np.intp), roots, size)


@inline_kernel
def load_entry(array: Array, k: int) -> ComplexVector:
    """Load complex entry ``k`` of every lane."""
    return load(array, (k, 0, 0)), load(array, (k, 1, 0))


@inline_kernel
def store_entry(array: Array, k: int, z: ComplexVector) -> None:
    """Store complex entry ``k`` of every lane."""
    store(array, (k, 0, 0), z[0])
    store(array, (k, 1, 0), z[1])


@inline_kernel
def multiply_entry(array: Array, k: int, z: ComplexVector, c: Any = _ZERO) -> ComplexVector:
    """Return array[k] z + c, with a separate factor for each lane."""
    w = load_entry(array, k)
    return fma(z[0], w[0], c[0]) - z[1] * w[1], fma(z[0], w[1], fma(z[1], w[0], c[1]))


@inline_kernel
def _apply_twiddle(w: complex, z: ComplexVector, c: Any = _ZERO) -> ComplexVector:
    """Return w z + c for a scalar w, whose negation costs no vector instruction."""
    return fma(z[0], w.real, fma(z[1], -w.imag, c[0])), fma(z[0], w.imag, fma(z[1], w.real, c[1]))


@inline_kernel
def _apply_butterfly(a: ComplexVector, b: ComplexVector) -> tuple[ComplexVector, ComplexVector]:
    """Return a + b and a - b."""
    return (a[0] + b[0], a[1] + b[1]), (a[0] - b[0], a[1] - b[1])


@inline_kernel
def _run_radix4_pass(x: Array, y: Array, roots: Array, block_count: int, span: int) -> None:
    stride = block_count * span
    for block in range(block_count):
        exponent = 2 * block * span
        w1, w2, w3 = roots[exponent], roots[2 * exponent], roots[3 * exponent]
        for k in range(span):
            i, j = block * span + k, 4 * block * span + k
            a, b = _apply_butterfly(load_entry(x, i), load_entry(x, i + 2 * stride))
            c, d = _apply_butterfly(load_entry(x, i + stride), load_entry(x, i + 3 * stride))
            store_entry(y, j, (a[0] + c[0], a[1] + c[1]))
            store_entry(y, j + span, _apply_twiddle(w1, (b[0] + d[1], b[1] - d[0])))
            store_entry(y, j + 2 * span, _apply_twiddle(w2, (a[0] - c[0], a[1] - c[1])))
            store_entry(y, j + 3 * span, _apply_twiddle(w3, (b[0] - d[1], b[1] + d[0])))


@inline_kernel
def _run_pass(x: Array, y: Array, roots: Array, block_count: int, span: int, radix: int) -> None:
    stride = block_count * span
    for block in range(block_count):
        for output in range(radix):
            twiddle = roots[2 * block * span * output]
            for k in range(span):
                i, exponent = block * span + k, 0
                total = load_entry(x, i)
                for term in range(1, radix):
                    exponent += output if exponent + output < radix else output - radix
                    root = roots[2 * stride * exponent]
                    total = _apply_twiddle(root, load_entry(x, i + term * stride), total)
                store_entry(y, (radix * block + output) * span + k, _apply_twiddle(twiddle, total))


@kernel
def _compute_fft(plan: FFTPlan, buffers: Array, current: int) -> int:
    """Apply Stockham's complex FFT to ``buffers[current]``. Return the result's buffer index."""
    block_count, span = plan.size, 1
    for radix in plan.radices:
        x, y = buffers[current], buffers[1 - current]
        block_count //= radix
        if radix == 4:
            _run_radix4_pass(x, y, plan.roots, block_count, span)
        elif radix == 2:
            for k in range(span):
                total, difference = _apply_butterfly(load_entry(x, k), load_entry(x, k + span))
                store_entry(y, k, total)
                store_entry(y, k + span, difference)
        else:
            _run_pass(x, y, plan.roots, block_count, span, radix)
        current, span = 1 - current, span * radix
    return current


@inline_kernel
def _split_spectrum(root: complex, spectrum: Array, k: int, mirror_index: int) -> ComplexVector:
    """Convert between a real signal's spectrum and that of its even + i odd points."""
    z, mirror = load_entry(spectrum, k), load_entry(spectrum, mirror_index)
    even = z[0] + mirror[0], z[1] - mirror[1]
    return _apply_twiddle(root, (z[1] + mirror[1], mirror[0] - z[0]), even)


@inline_kernel
def square_signal(plan: FFTPlan, spectrum: Array, out: Array, buffers: Array) -> None:
    """Set out = 2 rfft(u²) for the unnormalized u = irfft(spectrum). Both have size + 1 modes."""
    size, values = plan.size, buffers[0]
    # The inverse transform is the forward transform of the conjugate; squaring cancels the sign.
    for k in range(size):
        store_entry(values, k, _split_spectrum(plan.roots[k], spectrum, size - k, k))
    current = _compute_fft(plan, buffers, np.intp(0))
    values = buffers[current]
    for k in range(size):
        even, odd = load_entry(values, k)
        store_entry(values, k, (even * even, odd * odd))
    values = buffers[_compute_fft(plan, buffers, current)]
    store_entry(values, size, load_entry(values, 0))
    for k in range(size + 1):
        store_entry(out, k, _split_spectrum(plan.roots[k], values, k, size - k))
