"""A forecast in progress: histories or ensembles, on one reservoir or several."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from chaoscast.backends.base import Array, Engine, RolloutInputs, RolloutState
from chaoscast.data.dataset import FloatArray
from chaoscast.data.forced_trajectory import ForcedTrajectory
from chaoscast.geometry.partition import IndexArray
from chaoscast.models.linear import LinearModel
from chaoscast.runtime.progress import ProgressCallback, ignore_progress


class _Part(NamedTuple):
    """The members that one reservoir runs."""

    engine: Engine
    state: RolloutState
    inputs: RolloutInputs
    members: IndexArray


def _generate_keys(seed: int, member_count: int) -> Array:
    return np.random.SeedSequence([seed, 4]).generate_state(member_count, np.uint64)


def _build_perturbations(engine: Engine, errors: FloatArray) -> FloatArray:
    """A reservoir's errors get a random sign, which removes their bias.

    A linear model's are centered instead, which keeps the skewness of a noisy record.
    """
    samples = engine.project_errors(errors)
    if isinstance(engine.parameters.base, LinearModel):
        return samples.mean(axis=0) - samples  # errors are predictions less the truth
    return np.concatenate([samples, -samples])


class Rollout:
    """Immutable, so that it can be continued any number of times."""

    def __init__(self, parts: Sequence[_Part]) -> None:
        self._parts, self.engine, self.step = parts, parts[0].engine, parts[0].state.step
        self.divergence_step = self._merge_parts([part.state.divergence_step for part in parts])

    @classmethod
    def start(cls, engine: Engine, histories: Sequence[Any]) -> Rollout:
        """One member for each history."""
        return cls.resume(engine, engine.synchronize_state(histories), histories)

    @classmethod
    def resume(
        cls,
        engine: Engine,
        state: RolloutState,
        histories: Sequence[Any],
        errors: FloatArray | None = None,
        seed: int = 0,
    ) -> Rollout:
        """Continue given members. ``histories`` has one entry for each, which gives its forcing."""
        forcing = tuple(x.get_future_forcing for x in histories if isinstance(x, ForcedTrajectory))
        inputs = RolloutInputs(forcing)
        if errors is not None:
            keys = _generate_keys(seed, len(histories))
            inputs = RolloutInputs(forcing, _build_perturbations(engine, errors), keys)
        return cls([_Part(engine, state, inputs, np.arange(len(histories)))])

    @classmethod
    def start_ensemble(
        cls,
        engines: Sequence[Engine],
        histories: Sequence[Any],
        member_count: int,
        errors: FloatArray,
        seed: int,
    ) -> Rollout:
        """Members use the engines in turn, and get one of ``errors`` at each step."""
        history_index, member_index = np.divmod(
            np.arange(len(histories) * member_count), member_count
        )
        keys = _generate_keys(seed, len(member_index))
        engines, parts = engines[:member_count], []
        for index, engine in enumerate(engines):
            members = np.flatnonzero(member_index % len(engines) == index)
            (_, state, inputs, _), sources = (
                cls.start(engine, histories)._parts[0],
                history_index[members],
            )
            forcing = inputs.select_members(sources).forcing
            inputs = RolloutInputs(forcing, _build_perturbations(engine, errors), keys[members])
            parts.append(_Part(engine, state.select_members(sources), inputs, members))
        return cls(parts)

    def advance(
        self,
        step_count: int,
        dtype: DTypeLike = np.float64,
        report: ProgressCallback = ignore_progress,
    ) -> tuple[Array, Rollout]:
        """The next rows (member, step, point), and the rollout after them."""
        rows, parts = [], []
        for engine, state, inputs, members in self._parts:
            part_rows, state = engine.advance_state(state, step_count, inputs, dtype, report)
            rows.append(part_rows)
            parts.append(_Part(engine, state, inputs, members))
        return self._merge_parts(rows), Rollout(parts)

    def _merge_parts(self, arrays: Sequence[Array]) -> Array:
        if len(arrays) == 1:
            return arrays[0]
        order = np.argsort(np.concatenate([part.members for part in self._parts]))
        return np.concatenate(arrays)[order]


def forecast_rows(engine: Engine, histories: Sequence[Any], step_count: int) -> Array:
    """(history, step, point) after each history."""
    return Rollout.start(engine, histories).advance(step_count)[0]
