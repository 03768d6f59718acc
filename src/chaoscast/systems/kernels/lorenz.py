"""Classical Runge-Kutta steps of Lorenz's two systems."""

from chaoscast.backends.cpu.kernels.jit import inline_kernel, kernel
from chaoscast.backends.cpu.kernels.products import Array

# (fraction of the step at which the next stage is evaluated, weight of this stage's slope)
_STAGES = ((0.5, 1 / 6), (0.5, 1 / 3), (1.0, 1 / 3), (0.0, 1 / 6))


@inline_kernel
def _compute_tendency(parameters: Array, u: Array, out: Array) -> None:
    if len(parameters) == 3:
        sigma, rho, beta = parameters[0], parameters[1], parameters[2]
        out[0] = sigma * (u[1] - u[0])
        out[1] = u[0] * (rho - u[2]) - u[1]
        out[2] = u[0] * u[1] - beta * u[2]
    else:
        for k in range(len(u)):
            out[k] = (u[k + 1 - len(u)] - u[k - 2]) * u[k - 1] - u[k] + parameters[0]


@kernel
def integrate_states(
    parameters: Array, step: float, substeps: int, states: Array, work: Array, out: Array
) -> None:
    """Advance ``states`` in place, and write out[trajectory, sample] every ``substeps`` steps.

    ``parameters`` is (sigma, rho, beta) for Lorenz-63 and (F,) for Lorenz-96.
    """
    initial, stage, slope = work[0], work[1], work[2]
    for trajectory in range(len(states)):
        u = states[trajectory]
        for sample in range(out.shape[1]):
            for _ in range(substeps):
                for k in range(len(u)):
                    initial[k] = stage[k] = u[k]
                for fraction, weight in _STAGES:
                    _compute_tendency(parameters, stage, slope)
                    for k in range(len(u)):
                        stage[k] = initial[k] + step * fraction * slope[k]
                        u[k] += step * weight * slope[k]
            for k in range(len(u)):
                out[trajectory, sample, k] = u[k]
