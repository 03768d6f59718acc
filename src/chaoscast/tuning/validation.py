"""The record of how a model's settings were chosen, and how they validated."""

import math
import warnings
from dataclasses import dataclass

import numpy as np

from chaoscast.errors import ChaoscastWarning
from chaoscast.models.parameters import ModelParameters
from chaoscast.models.tendency import TendencyModel
from chaoscast.tuning.evaluator import CandidateEvaluator, LongRunResult, compute_loss


@dataclass(frozen=True)
class Validation:
    """How the chosen settings did when fitted without the held-out data.

    They were the best of several candidates, so the errors are slightly optimistic;
    ``Model.evaluate`` on new data is not.

    Attributes
    ----------
    candidates, starts, steps : int
        The numbers of candidates tried, of held-out forecasts, and of steps in each.
    errors : dict of str to (float, float)
        For the model and each baseline, the median RMS error at lead 1 and at lead ``steps``, in
        standard deviations of the data.
    is_held_out : bool
        False if the data was too short to hold any out.
    beats_baselines : bool
        Whether the model beat both persistence and climatology.
    is_stable, free_run_steps, matches_statistics : bool, int, bool
        The outcome of the final model's long run.
    """

    candidates: int
    starts: int
    steps: int
    errors: dict[str, tuple[float, float]]
    is_held_out: bool
    beats_baselines: bool
    is_stable: bool
    free_run_steps: int
    matches_statistics: bool

    @property
    def problems(self) -> list[str]:
        """Reasons not to trust the model's forecasts."""
        problems = []
        if not self.is_stable:
            problems.append(
                f"no candidate ran stably: the best diverged after {self.free_run_steps} steps"
            )
        if not self.is_held_out:
            problems.append("the data is too short to hold any out, so the settings are a guess")
        elif not self.beats_baselines:
            problems.append("no candidate beat both persistence and climatology on held-out data")
        return problems

    def __str__(self) -> str:
        source = "held-out" if self.is_held_out else "training"
        lines = [
            f"Best of {self.candidates} candidates. Median error in standard deviations, from "
            f"{self.starts} starts in {source} data:",
            f"  {'':<22}{'1 step':>10}{f'{self.steps} steps':>12}",
            *(f"  {name:<22}{a:>10.2g}{b:>12.2g}" for name, (a, b) in self.errors.items()),
        ]
        if self.is_stable:
            verdict = "match" if self.matches_statistics else "do not match"
            lines.append(
                f"Free runs of {self.free_run_steps} steps were stable, and "
                f"their statistics {verdict} the data's."
            )
        return "\n".join([*lines, *(f"Warning: {problem}." for problem in self.problems)])


def build_validation(
    evaluator: CandidateEvaluator,
    scored: ModelParameters,
    long_run: LongRunResult,
    trial_count: int,
    has_cycles: bool = False,
) -> Validation:
    """Record the result, and warn if it is not to be trusted.

    With ``has_cycles``, a trend or cycle was removed, and that alone beats a constant climatology.
    """
    errors = {"model": evaluator.compute_errors(scored)}
    errors |= evaluator.baseline_errors
    trivial = [errors["persistence"], errors["climatology"]]
    # Chance alone gains a little on climatology, so the first step must be clearly better too.
    first, climatology_first = (
        math.sqrt(np.mean(errors[name][:, 0] ** 2)) for name in ("model", "climatology")
    )
    has_skill = compute_loss(errors["model"]) < min(map(compute_loss, trivial))
    medians = {name: np.quantile(x, 0.5, axis=0, method="higher") for name, x in errors.items()}
    validation = Validation(
        candidates=trial_count,
        starts=len(evaluator.windows.positions),
        steps=evaluator.windows.step_count,
        errors={name: (float(median[0]), float(median[-1])) for name, median in medians.items()},
        is_held_out=evaluator.has_holdout,
        beats_baselines=has_cycles or (has_skill and first < 0.95 * climatology_first),
        is_stable=long_run.is_stable,
        free_run_steps=long_run.step_count,
        matches_statistics=long_run.mismatch <= 1,
    )
    # An exact tendency was validated on pairs of snapshots, however short the data.
    is_exact = isinstance(scored.base, TendencyModel) and scored.base.is_exact
    if validation.problems and not (is_exact and long_run.is_stable and not evaluator.has_holdout):
        warnings.warn("; ".join(validation.problems), ChaoscastWarning, stacklevel=4)
    return validation
