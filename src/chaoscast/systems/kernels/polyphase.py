"""Polyphase FFTs: one signal spans several SIMD lanes, so a single trajectory fills a register.

With P phases, a lane holds every P-th of the N points. In Fourier space, entry k of lane q holds
mode k + q N / P. A DFT across the lanes converts those into the short spectrum of each lane.
"""

import math
from typing import NamedTuple

import numpy as np

from chaoscast.backends.cpu.kernels import simd
from chaoscast.backends.cpu.kernels.cache_lines import copy_aligned
from chaoscast.backends.cpu.kernels.jit import inline_kernel, kernel
from chaoscast.backends.cpu.kernels.products import Array, pad_axis
from chaoscast.systems.kernels import fourier
from chaoscast.systems.kernels.fourier import ComplexVector, load_entry, multiply_entry, store_entry

_WIDTH = simd.get_register_width(np.float64)


class PolyphasePlan(NamedTuple):
    """The first index of ``twiddles`` and ``rotations`` is 0 for the inverse DFT, 1 for forward."""

    phase_count: int
    fft: fourier.FFTPlan  # of one lane
    twiddles: Array
    signs: Array  # of each lane in the butterflies at distance 1 (real part) and 2 (imaginary)
    rotations: Array  # the twiddle factors between those two butterflies


def tile_lanes(values: Array) -> Array:
    """Convert complex (..., phase) to (..., 2, lane), repeating the phases to fill a register."""
    tiled = np.tile(values, _WIDTH // values.shape[-1])
    return copy_aligned(np.stack([tiled.real, tiled.imag], axis=-2), np.float64)


def plan_polyphase_fft(point_count: int) -> PolyphasePlan:
    """Plan a transform of the length that ``plan_fft`` chooses."""
    size = fourier.plan_fft(point_count).size
    count = math.gcd(size, _WIDTH, 4 if size >= 64 else 2)  # loop overhead dominates short FFTs
    fft = fourier.plan_fft(2 * size // count)
    offsets = {1: [0], 2: [0, 1], 4: [0, 2, 1, 3]}[count]  # bit-reversed
    twiddles = np.exp(1j * np.pi / size * np.outer(np.arange(fft.size + 1), offsets))
    signs, rotations = [[1 + 1j, -1 + 1j, 1 - 1j, -1 - 1j]], [[1, 1, 1, 1j], [1, 1, 1, -1j]]
    tables = [twiddles, twiddles.conj()], signs, rotations
    return PolyphasePlan(count, fft, *(tile_lanes(np.array(x)[..., :count]) for x in tables))


class SpectrumLayout:
    """Maps the first ``mode_count`` modes of a real signal to (entry, phase) positions.

    The first and last entries would hold both a mode and its conjugate, whose rounding errors
    would diverge. ``factors`` is therefore 2 for such a mode and 0 for its conjugate.
    """

    def __init__(self, plan: PolyphasePlan, mode_count: int) -> None:
        size, point_count = plan.fft.size, 2 * plan.fft.size * plan.phase_count
        modes = np.arange(size + 1)[:, None] + 2 * size * np.arange(plan.phase_count)
        modes = np.where(2 * modes > point_count, modes - point_count, modes)
        factors = np.where((modes % size == 0) & (2 * modes < point_count), 1 + np.sign(modes), 1)
        self.factors = np.where(np.abs(modes) < mode_count, factors, 0)
        self._modes, self._is_conjugate = np.abs(modes) % mode_count, modes < 0
        nonzero = np.argwhere(self.factors)
        entries, phases = nonzero[np.argsort(self._modes[self.factors != 0])].T
        # (signal, mode, real or imaginary): flat indices into one register's complex array.
        first_lanes = np.arange(0, _WIDTH, plan.phase_count)[:, None, None]
        self._indices = first_lanes + (2 * _WIDTH * entries + phases)[:, None] + [0, _WIDTH]
        signs = np.where(self._is_conjugate[entries, phases, None], [1, -1], 1)
        self._scales = signs / self.factors[entries, phases, None]

    def arrange_modes(self, spectra: Array, factors: Array) -> Array:
        """Convert (..., mode) to (..., entry, phase), multiplied by ``factors``."""
        values = spectra[..., self._modes]
        return factors * np.where(self._is_conjugate, values.conj(), values)

    def pack_spectra(self, spectra: Array) -> Array:
        """Convert (signal, mode) to (register, entry, 2, lane)."""
        entry_count, phase_count = self.factors.shape
        values = pad_axis(self.arrange_modes(spectra, self.factors), 0, _WIDTH // phase_count)
        registers = values.reshape(-1, _WIDTH // phase_count, entry_count, phase_count)
        return tile_lanes(registers.swapaxes(1, 2).reshape(-1, entry_count, _WIDTH))

    def unpack_spectra(self, packed: Array) -> Array:
        """Convert (register, time, entry, 2, lane) to (signal, time, mode)."""
        values = packed.reshape(*packed.shape[:2], -1).take(self._indices, axis=2) * self._scales
        return values.view(complex).swapaxes(1, 2).reshape(-1, packed.shape[1], len(self._scales))


@inline_kernel
def _mix_lanes(plan: PolyphasePlan, z: ComplexVector, distance: int) -> ComplexVector:
    """Apply the butterfly between lanes that are ``distance`` apart: a literal 1 or 2."""
    signs = simd.load(plan.signs, (0, distance - 1, 0))
    real, imag = simd.swap_elements(z[0], distance), simd.swap_elements(z[1], distance)
    return simd.fma(z[0], signs, real), simd.fma(z[1], signs, imag)


@kernel
def square_signal(plan: PolyphasePlan, spectrum: Array, out: Array, buffers: Array) -> None:
    """Apply ``fourier.square_signal`` to modes in a ``SpectrumLayout``."""
    inverse_twiddles, forward_twiddles = plan.twiddles[0], plan.twiddles[1]
    mixed_count = plan.fft.size + 1 if plan.phase_count > 1 else 0
    for k in range(mixed_count):
        z = load_entry(spectrum, k)
        if plan.phase_count == 4:
            z = multiply_entry(plan.rotations, 0, _mix_lanes(plan, z, 2))
        store_entry(out, k, multiply_entry(inverse_twiddles, k, _mix_lanes(plan, z, 1)))
    for k in range(0, mixed_count, plan.fft.size):
        real = load_entry(out, k)[0]
        store_entry(out, k, (real, simd.zero_like(real)))
    fourier.square_signal(plan.fft, out if mixed_count else spectrum, out, buffers)
    for k in range(mixed_count):
        z = _mix_lanes(plan, multiply_entry(forward_twiddles, k, load_entry(out, k)), 1)
        if plan.phase_count == 4:
            z = _mix_lanes(plan, multiply_entry(plan.rotations, 1, z), 2)
        store_entry(out, k, z)
