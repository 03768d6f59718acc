"""A sample of a model's attractor, which is the prior of a filter that knows nothing else."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from chaoscast.assimilation.interpolation import interpolate_in_time
from chaoscast.assimilation.observations import Observations, Sensors
from chaoscast.assimilation.state_space import StateSpace
from chaoscast.backends.base import RolloutInputs
from chaoscast.data.dataset import FloatArray
from chaoscast.data.forced_trajectory import ForcedTrajectory

_RUN_COUNT, _MAX_SAMPLE_COUNT, _MIN_SAMPLE_COUNT, _MAX_SAMPLE_VALUES = 32, 256, 64, 2**24
_MAX_SPIN_UP_STEPS, _MAX_CHUNK_VALUES = 4096, 2**22
_START_NOISE = 0.05  # in standard deviations of the observations
_MIN_VARIANCE_RATIO = 0.2  # of a free run to the observations; less means that it has decayed


class Climatology:
    """The mean and the anomalies (column, sample) of typical states."""

    def __init__(self, states: FloatArray) -> None:
        self.states, self.mean = states, states.mean(axis=1)
        self.anomalies = np.asfortranarray(states - self.mean[:, None])  # samples are drawn whole
        self.variance = np.mean(self.anomalies**2, axis=1)


def count_samples(space: StateSpace) -> int:
    count = _MAX_SAMPLE_VALUES // space.column_count
    return int(np.clip(count, _MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT))


def select_histories(rows: FloatArray, forcing: FloatArray, length: int, count: int) -> list[Any]:
    """Evenly spaced windows of complete ``rows``. The first row stands in for earlier ones."""
    histories = list[Any]()
    for stop in np.linspace(min(length, len(rows)), len(rows), count).round().astype(int):
        window = np.arange(stop - length, stop).clip(0)
        history = ForcedTrajectory(rows[window], forcing[window].__getitem__, range(length))
        histories.append(history if forcing.size else history.values)
    return histories


def sample_climatology(
    space: StateSpace,
    sensors: Sensors,
    records: Sequence[Observations],
    errors: FloatArray | None,
    history_length: int,
) -> Climatology:
    """Run the model freely from rough guesses of the observed states.

    If it diverges or decays, the guesses themselves are the sample.
    """
    values, forcing = max(records, key=lambda record: len(record.values)).select_rows(slice(2000))
    values, rng = sensors.scatter_values(values, space.point_count), np.random.default_rng(0)
    is_observed, is_masked = np.isfinite(values).any(axis=0), space.engine.grid.is_masked
    guesses = interpolate_in_time((values - space.shift) / space.scale)
    spread = float(guesses[:, is_observed].std()) if len(values) > 1 and is_observed.any() else 0
    if 2 * is_observed.sum() < (~is_masked).sum() and space.point_count > _RUN_COUNT:
        guesses[:] = 0  # isolated spikes are further from any attractor than the mean is
    guesses = guesses * space.scale + space.shift
    spread = spread or np.ptp(space.engine.parameters.value_range) / 5

    def synchronize_guesses(count: int) -> FloatArray:
        histories = select_histories(guesses, forcing, history_length, count)
        for history in histories:
            noise = _START_NOISE * spread * rng.normal(size=space.point_count)
            if space.point_count > _RUN_COUNT:  # the model may conserve the spatial mean
                noise -= noise[~is_masked].mean()
            np.asarray(history)[:] += noise * space.scale * ~is_masked
        return space.pack_state(space.engine.synchronize_state(histories))

    states = _run_freely(space, synchronize_guesses(_RUN_COUNT), forcing, errors)
    if states is not None and is_observed.any():
        scaled = states[: space.point_count] / space.scale[:, None]
        temporal = (guesses / space.scale)[:, is_observed].var(axis=0).mean()
        states = (
            states
            if scaled[is_observed].var(axis=1).mean() > _MIN_VARIANCE_RATIO * temporal
            else None
        )
    if states is None:
        states = np.nan_to_num(synchronize_guesses(count_samples(space)), posinf=0, neginf=0)
    return Climatology(states)


def _run_freely(
    space: StateSpace, ensemble: FloatArray, forcing: FloatArray, errors: FloatArray | None
) -> FloatArray | None:
    """States (column, sample) after the members have decorrelated; None if most diverge."""
    engine, rng, step = space.engine, np.random.default_rng(1), 0
    functions = (lambda steps: forcing[steps % len(forcing)],) * _RUN_COUNT if forcing.size else ()
    keys = np.random.SeedSequence(0).generate_state(_RUN_COUNT, np.uint64)
    samples = None if errors is None else engine.project_errors(errors - errors.mean(axis=0))
    inputs = RolloutInputs(functions, samples, keys)
    chunk_size = max(1, _MAX_CHUNK_VALUES // (_RUN_COUNT * space.point_count))

    def advance_members(ensemble: FloatArray, step_count: int) -> FloatArray | None:
        nonlocal step
        state = space.unpack_state(ensemble)._replace(step=step)
        for offset in range(0, step_count, chunk_size):
            count = min(chunk_size, step_count - offset)
            state = engine.advance_state(state, count, inputs, np.float32)[1]
        ensemble, step = space.pack_state(state), step + step_count
        is_diverged = space.find_diverged_members(ensemble) | (state.divergence_step >= 0)
        if is_diverged.sum() > _RUN_COUNT - 2:
            return None
        sources = rng.choice(np.flatnonzero(~is_diverged), is_diverged.sum())
        ensemble[:, is_diverged] = ensemble[:, sources]
        return ensemble

    def measure_variance(rows: FloatArray) -> float:
        return float((rows[: space.point_count] / space.scale[:, None]).var(axis=1).mean())

    interval, decorrelation_steps = 4, 0
    with np.errstate(all="ignore"):
        while step < _MAX_SPIN_UP_STEPS:
            if (advanced := advance_members(ensemble, interval)) is None:
                return None
            previous, current = measure_variance(ensemble), measure_variance(advanced)
            is_decorrelated = measure_variance(advanced - ensemble) > 1.3 * current
            if is_decorrelated and 0.8 * previous < current < 1.25 * previous:
                decorrelation_steps = decorrelation_steps or interval
            ensemble, interval = advanced, 2 * interval
            if decorrelation_steps and step >= 3 * decorrelation_steps:
                break
        snapshots = [ensemble]
        while len(snapshots) * _RUN_COUNT < count_samples(space):
            advanced = advance_members(snapshots[-1], (decorrelation_steps or 256) // 2)
            if advanced is None:
                return None
            snapshots.append(advanced)
    return np.hstack(snapshots)
