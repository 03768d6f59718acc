"""Cox and Matthews' ETDRK4 for v' = L v + g rfft(u²) + f, in Fourier space."""

from typing import NamedTuple

from chaoscast.backends.cpu.kernels.jit import inline_kernel, kernel
from chaoscast.backends.cpu.kernels.products import Array
from chaoscast.systems.kernels.fourier import load_entry, multiply_entry, store_entry
from chaoscast.systems.kernels.polyphase import PolyphasePlan, square_signal


class Coefficients(NamedTuple):
    """Complex coefficients per mode. The weights of the nonlinear term include g."""

    full_step: Array  # exp(h L)
    half_step: Array  # exp(h L / 2)
    stage_weight: Array  # within a half step
    first_weight: Array  # of stage 1 in the result
    middle_weight: Array  # of stages 2 and 3
    last_weight: Array  # of stage 4
    half_forcing: Array  # contribution of f over h / 2
    full_forcing: Array  # contribution of f over h


@inline_kernel
def _advance_state(plan: PolyphasePlan, c: Coefficients, v: Array, work: Array) -> None:
    # half_linear and last_base are the parts of stages 3 and 4 that stage 1 already determines.
    total, stage, last_base, half_linear, squared = work[0], work[1], work[2], work[3], work[4]
    fft_buffers = work[5:]
    square_signal(plan, v, squared, fft_buffers)
    for k in range(len(v)):
        z, n, f = load_entry(v, k), load_entry(squared, k), load_entry(c.half_forcing, k)
        linear, term = multiply_entry(c.half_step, k, z, f), multiply_entry(c.stage_weight, k, n)
        a = linear[0] + term[0], linear[1] + term[1]
        base = multiply_entry(c.half_step, k, a, (f[0] - term[0], f[1] - term[1]))
        store_entry(half_linear, k, linear)
        store_entry(stage, k, a)
        store_entry(last_base, k, base)
        linear = multiply_entry(c.full_step, k, z, load_entry(c.full_forcing, k))
        store_entry(total, k, multiply_entry(c.first_weight, k, n, linear))
    square_signal(plan, stage, squared, fft_buffers)
    for k in range(len(v)):
        n = load_entry(squared, k)
        store_entry(stage, k, multiply_entry(c.stage_weight, k, n, load_entry(half_linear, k)))
        store_entry(total, k, multiply_entry(c.middle_weight, k, n, load_entry(total, k)))
    square_signal(plan, stage, squared, fft_buffers)
    for k in range(len(v)):
        n = load_entry(squared, k)
        doubled = n[0] + n[0], n[1] + n[1]
        store_entry(stage, k, multiply_entry(c.stage_weight, k, doubled, load_entry(last_base, k)))
        store_entry(total, k, multiply_entry(c.middle_weight, k, n, load_entry(total, k)))
    square_signal(plan, stage, squared, fft_buffers)
    for k in range(len(v)):
        n = load_entry(squared, k)
        store_entry(v, k, multiply_entry(c.last_weight, k, n, load_entry(total, k)))


@kernel
def integrate_states(
    plan: PolyphasePlan, c: Coefficients, states: Array, work: Array, substeps: int, out: Array
) -> None:
    """Advance ``states`` in place, and write out[register, sample] every ``substeps`` steps.

    Each state is the complex array of one register's trajectories; ``work`` holds seven more.
    """
    for register in range(len(states)):
        v = states[register]
        for sample in range(out.shape[1]):
            for _ in range(substeps):
                _advance_state(plan, c, v, work)
            for k in range(len(v)):
                store_entry(out[register, sample], k, load_entry(v, k))
