"""``lyapunov_spectrum``, for equations and for trained models."""

import math
from dataclasses import replace
from functools import cache
from typing import Any, Literal

import numpy as np

from chaoscast.api.model import Model
from chaoscast.backends.base import RolloutInputs, RolloutState
from chaoscast.backends.cpu.engine import CPU
from chaoscast.backends.cpu.packing import compute_conserved_direction
from chaoscast.data.dataset import Dataset, FloatArray
from chaoscast.data.preprocessor import resample_dataset
from chaoscast.data.reading import Dims
from chaoscast.diagnostics.lyapunov import Flow, LyapunovSpectrum, compute_lyapunov_spectrum
from chaoscast.errors import ChaoscastError, require_choice, require_integer, require_number
from chaoscast.models.parameters import ModelParameters
from chaoscast.systems.system import DEFAULT_DT, System

MAX_STEPS = 10**8


def lyapunov_spectrum(
    subject: System | Model,
    count: int = 1,
    steps: int = 20_000,
    dt: float | None = None,
    *,
    start: Any = None,
    mean: Literal["fixed", "free"] | None = None,
    dims: Dims = None,
    seed: int = 0,
) -> LyapunovSpectrum:
    """Estimate the largest Lyapunov exponents of an equation or a model.

    Parameters
    ----------
    subject : System or Model
    count : int, default 1
        The number of exponents.
    steps : int, default 20,000
        The samples to average over, up to 10⁸.
    dt : float, optional
        The time between samples: 0.25 for an equation, and a model's own.
    start : array, xarray or pandas object, optional
        A model's history, or an equation's initial state. An equation starts on its attractor
        by default.
    mean : {"fixed", "free"}, optional
        A conserved spatial mean has an exponent of zero. By default it is held fixed and that
        exponent is left out; if it is free, the dimension is larger by one.
    dims : sequence of str, optional
        The axis names of a bare history.
    seed : int, default 0
        Fixes the initial state and the initial tangent vectors.

    Returns
    -------
    LyapunovSpectrum
        Exponents per unit of time, largest first.

    Examples
    --------
    >>> cc.lyapunov_spectrum(cc.Lorenz63(), count=3, dt=0.02).exponents.round(1)
    array([  0.9,   0. , -14.6])
    """
    count, steps = require_integer("count", count), require_integer("steps", steps, 1, MAX_STEPS)
    seed = require_integer("seed", seed, 0)
    if mean is not None:
        require_choice("mean", mean, ("fixed", "free"))
    if isinstance(subject, System):
        dt = require_number("dt", DEFAULT_DT if dt is None else dt, greater_than=0)
        state = subject.simulate(1, dt, initial=start, seed=seed).values.reshape(-1, subject.points)
        substeps = subject.count_substeps(dt)
        flow = _build_system_flow(subject, state[-1], dt / substeps, mean)
        return compute_lyapunov_spectrum(flow, count, steps * substeps, seed)
    if not isinstance(subject, Model):
        raise ChaoscastError("a Lyapunov spectrum needs a system or a trained model, not data")
    if start is None:
        raise ChaoscastError("a model needs a history to start from: pass start=")
    preprocessor = subject._preprocessor
    if preprocessor.forcing.inputs or preprocessor.forcing.physics_scaling:
        raise ChaoscastError("a model with a forcing or with physics has no spectrum of its own")
    prepared = preprocessor.preprocess_data(start, "the history", "history", None, dims, dt)
    history = prepared.dataset.replace_trajectories([prepared.dataset.trajectories[0][-1000:]])
    if not (dt := history.dt or subject.dt):
        raise ChaoscastError("the model's time step is unknown: pass dt")
    flow = _build_model_flow(
        subject._parameters, resample_dataset(history, prepared.working_grid), dt, mean
    )
    return compute_lyapunov_spectrum(flow, count, steps, seed)


def _build_system_flow(system: System, start: FloatArray, dt: float, mean: str | None) -> Flow:
    """``dt`` is the integrator's internal step."""
    if mean == "fixed" and not system.conserves_mean:
        raise ChaoscastError(f"{type(system).__name__} does not conserve its mean; leave mean out")
    is_fixed = system.conserves_mean and mean != "free"
    get_stepper = cache(lambda step_count: system.stepper(dt * step_count, step_count))

    def advance_states(states: FloatArray, step_count: int) -> FloatArray:
        with np.errstate(all="ignore"):
            states = get_stepper(step_count)(states)
        if not np.abs(states).max() < 1e100:
            raise ChaoscastError(f"the simulation diverged: {system.get_divergence_advice()}")
        return states

    direction = np.full(system.points, system.points**-0.5) if is_fixed else None
    return Flow(
        start, advance_states, dt, len(start) - is_fixed, direction, "fixed" if is_fixed else "free"
    )


def _build_model_flow(
    parameters: ModelParameters, history: Dataset, dt: float, mean: str | None
) -> Flow:
    """The closed loop in double precision. A vector holds prediction, nodes and lags."""
    if mean == "fixed" and parameters.settings.linear:
        raise ChaoscastError(
            'mean="fixed" cannot be combined with a linear base model; leave mean out'
        )
    is_conserved = parameters.settings.conserve_mean or mean == "fixed"
    settings = replace(parameters.settings, precision="double", conserve_mean=is_conserved)
    parameters = replace(parameters, settings=settings, basis=None, quantization=None)
    engine, point_count = CPU.compile_model(parameters, history.grid), history.point_count
    first = engine.synchronize_state(history.trajectories)
    direction = compute_conserved_direction(parameters, history.grid)
    shapes = {name: getattr(first, name).shape[1:] for name in ("prediction", "reservoir", "lags")}
    edges = np.cumsum([math.prod(shape) for shape in shapes.values()])
    # The only forcing that can remain is the annual phase, and zero gives the annual mean.
    width = history.grid.forcing_series_count
    forcing = [lambda steps: np.zeros((len(steps), width))] * bool(width)

    def flatten_state(state: RolloutState) -> FloatArray:
        arrays = [getattr(state, name) for name in shapes]
        return np.hstack([x.reshape(len(x), x.size // len(x)) for x in arrays])

    def advance_states(vectors: FloatArray, step_count: int) -> FloatArray:
        parts = zip(shapes.items(), np.split(vectors, edges[:-1], axis=1), strict=True)
        changes: dict[str, Any] = {name: x.reshape(len(x), *shape) for (name, shape), x in parts}
        state = first.select_members(np.zeros(len(vectors), np.intp))
        state = state._replace(**changes, conserved_level=vectors[:, : len(direction)] @ direction)
        state = engine.advance_state(
            state, step_count, RolloutInputs(tuple(forcing * len(vectors)))
        )[1]
        if (state.divergence_step >= 0).any():
            raise ChaoscastError("the model's free run diverged, so it has no Lyapunov spectrum")
        return flatten_state(state)

    start, is_fixed = flatten_state(first)[0], is_conserved and mean != "free"
    fixed = np.pad(direction, (0, len(start) - point_count)) if is_fixed else None
    return Flow(
        start, advance_states, dt, len(start) - is_fixed, fixed, "fixed" if is_fixed else "free"
    )
