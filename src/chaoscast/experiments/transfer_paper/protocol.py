"""The paper's data and networks, and the error metrics of a spectrum."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import chaoscast as cc
from chaoscast.experiments import presets, tasks
from chaoscast.experiments.runner import ExperimentRunner, Task
from chaoscast.experiments.tasks import Scores

ESN, ALPHA = presets.TRANSFER_PAPER_WITH_NOISE, presets.TRANSFER_PAPER_ALPHA
DT = 0.25
LEVELS = {"10%": 2, "25%": 5, "50%": 10}  # trajectories of new data
# The initial condition (16) can be discontinuous, which would dominate a trajectory's high modes.
AFTER_TRANSIENT = slice(400, None)
MODES = slice(1, 16)
SPECTRUM_COLUMNS = ("spectrum error", "sampling error", "free runs diverged")


def estimate_exponent(length: float) -> float:
    """Evaluate formula (15) at i = 0, which the paper takes as the leading Lyapunov exponent."""
    return 0.093 + 0.94 * 0.39 / length


@dataclass(frozen=True)
class Scenario:
    """One L and γ, by default with 20 training and 10 test trajectories of T = 10,000."""

    runner: ExperimentRunner
    length: int
    dispersion: float = 0.0
    seed: int = 0
    sample_count: int = 40_000
    training_count: int = 20
    test_count: int = 10

    def __str__(self) -> str:
        return f"L = {self.length}" + (f", γ = {self.dispersion:g}" if self.dispersion else "")

    @property
    def system(self) -> cc.KS:
        if self.runner.quick:
            return cc.KS(self.length, 96, self.dispersion, "finite-difference")
        return presets.transfer_paper_system(self.length, self.dispersion)

    @property
    def regime(self) -> tasks.Regime:
        """The scored regime. At γ = 0.1, chaos is a transient before the state in the paper."""
        return "last" if self.dispersion else "first"

    def _select_data(self, trajectories: slice, rows: slice) -> Task:
        count = self.training_count + self.test_count
        options = {"trajectories": count, "initial": "two-cosines", "seed": self.seed}
        step_count = self.runner.scale_samples(self.sample_count)
        data = tasks.simulate_system(self.system, step_count, **options)
        return tasks.slice_data(data, trajectories, rows)

    def select_training_data(self, count: int | None = None, rows: slice = slice(None)) -> Task:
        """Select the first ``count`` training trajectories, by default all."""
        return self._select_data(slice(count or self.training_count), rows)

    def select_test_data(self, rows: slice = AFTER_TRANSIENT) -> Task:
        return self._select_data(slice(self.training_count, None), rows)

    def fit_esn(self, count: int | None = None, esn: cc.ESN = ESN) -> Task:
        """Train the paper's network from scratch on ``count`` trajectories."""
        return tasks.fit_model(self.runner.scale_esn(esn), self.select_training_data(count))

    def transfer_esn(self, source_model: Task, count: int, alpha: float = ALPHA) -> Task:
        return tasks.transfer_model(source_model, self.select_training_data(count), alpha)

    def fit_default(self) -> Task:
        """Train chaoscast's default model on the same trajectories."""
        data = self.select_training_data(rows=AFTER_TRANSIENT)
        return tasks.fit_model(self.runner.scale_esn(cc.ESN()), data)

    def transfer_default(self, source: Scenario, count: int) -> Task:
        data = self.select_training_data(count, AFTER_TRANSIENT)
        alpha = ALPHA if self.runner.quick else None
        return tasks.transfer_model(source.fit_default(), data, alpha)

    def compute_statistics(self, model: Task | None = None, with_dimension: bool = False) -> Scores:
        """Return the statistics of the test data, or of a model's rollouts from it."""
        truth = tasks.compute_statistics(self.select_test_data(), self.regime, True)
        if model is None:
            return self.runner(truth)
        rollouts = tasks.compute_rollouts(model, self.select_test_data())
        reference = truth if with_dimension else None
        task = tasks.compute_statistics(rollouts, self.regime, with_dimension, reference)
        return self.runner(task)

    def score_model(self, model: Task) -> list[Any]:
        """Return the cells of ``HORIZON_COLUMNS``, in time units, and ``SPECTRUM_COLUMNS``."""
        truth = tasks.select_regime(self.select_test_data(), self.regime)
        step_count = self.runner.scale_steps(1500)
        horizon = tasks.evaluate_horizon(model, truth, step_count, definition="relative-l2")
        spectrum_cells = score_spectrum(self.compute_statistics(model), self.compute_statistics())
        return self.runner(horizon)["cells"] + spectrum_cells


def compute_mode_errors(statistics: Scores, truth: Scores) -> Any:
    """Evaluate formula (17), the relative error of the energy, for k = 1 to 15."""
    return np.abs(np.divide(statistics["energy"][MODES], truth["energy"][MODES]) - 1)


def compute_dimension_error(statistics: Scores, truth: Scores) -> float:
    """Return the relative error of the correlation dimension."""
    return abs(statistics["dimension"][0] / truth["dimension"][0] - 1)


def score_spectrum(statistics: Scores, truth: Scores) -> list[Any]:
    """Return the cells of ``SPECTRUM_COLUMNS``. A perfect model scores the sampling error."""
    standard_error = np.hypot(statistics["error"][MODES], truth["error"][MODES])
    sampling_error = np.mean(standard_error / truth["energy"][MODES])
    mean_error = compute_mode_errors(statistics, truth).mean()
    return [mean_error, sampling_error, len(statistics["divergence_steps"])]


def is_accurate(statistics: Scores, truth: Scores, tolerance: float) -> bool:
    """Whether nothing diverged, and the error is within ``tolerance`` or the sampling error."""
    error, sampling_error, diverged_count = score_spectrum(statistics, truth)
    return not diverged_count and bool(error <= max(tolerance, sampling_error))


def plot_spectra(ax: Any, title: str, curves: dict[str, Scores]) -> None:
    """Plot modes 1 to 20 with 95% intervals from ten batches."""
    for label, statistics in curves.items():
        energy = np.array(statistics["energy"][1:21])
        band = energy + 2.26 * np.outer([-1, 1], statistics["error"][1:21])
        cc.plot_curve(np.arange(1, 21), energy, ax, band=band, label=label)
    ax.set(title=title, xlabel="mode number $k$", ylabel="energy $e_k$", xscale="log", yscale="log")
    ax.set_ylim(bottom=max(ax.get_ylim()[0], 1e-8))
