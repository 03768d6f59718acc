"""The parallel reservoirs of Pathak and others, and the tutorial based on them."""

from dataclasses import replace
from typing import Any

import numpy as np

import chaoscast as cc
from chaoscast.experiments import presets, tasks
from chaoscast.experiments.results import Plot, Results, Table, create_figure, format_verdict
from chaoscast.experiments.runner import ExperimentRunner, Task, cache_result, defer_call
from chaoscast.experiments.tasks import HISTORY_LENGTH, HORIZON_COLUMNS, Scores

DT = 0.25
SMALL_SYSTEM, SMALL_EXPONENT = cc.KS(22, 64), 0.05
LARGE_EXPONENT = 0.094
PUBLISHED_HORIZON = 8  # Lyapunov times; the paper states no threshold
_UNITS_NOTE = "Valid times are in Lyapunov times (λ = {}), until the RMS error passes {} σ."
_LARGE_NOTE = _UNITS_NOTE.format(LARGE_EXPONENT, 0.5)


def _plot_forecast(
    model: cc.Model, truth: Any, step_count: int, exponent: float, threshold: float = 0.5
) -> Any:
    expected = truth[HISTORY_LENGTH:][:step_count]
    forecast = tasks.compute_forecast(model, truth[:HISTORY_LENGTH], step_count)
    valid_time = cc.valid_time(expected, forecast, threshold=threshold, lyapunov_exponent=exponent)
    figure, axes = create_figure(3, 1, height=2.2, sharex=True)
    panels = {"truth": expected, "prediction": forecast, "error": forecast - expected.values}
    dt, spacing = DT * exponent, float(truth.x[1])
    for ax, (name, data) in zip(axes.flat, panels.items(), strict=True):
        cc.plot_field(data.values, ax, limits=(-3, 3), label=name, dt=dt, spacing=spacing)
        ax.axvline(valid_time, color="black", linestyle="--")
        ax.set_xlabel("Lyapunov times")
        ax.label_outer()
    return figure


@defer_call
def simulate_tutorial(step_count: int, seed: int) -> Any:
    """Integrate from uniform noise in ±0.6, with one ETDRK4 step per sample."""
    initial = np.random.default_rng(seed).uniform(-0.6, 0.6, SMALL_SYSTEM.points)
    return SMALL_SYSTEM.simulate(step_count, initial=initial, substeps=1).astype(np.float32)


@cache_result
def evaluate_repeated_input(model: cc.Model, truth: Any, step_count: int) -> Scores:
    """Score the tutorial's loop, which inputs the last sample of the history twice."""
    starts = np.linspace(HISTORY_LENGTH, len(truth) - step_count, 100).astype(int)
    histories = [truth.values[[*range(row - HISTORY_LENGTH, row), row - 1]] for row in starts]
    forecasts = tasks.compute_forecast(model, histories, step_count)
    expected = [truth.values[row : row + step_count] for row in starts]
    options: Scores = {"definition": "tutorial", "dt": DT, "lyapunov_exponent": SMALL_EXPONENT}
    times = np.asarray(cc.valid_time(expected, forecasts, **options))
    diverged = np.isnan(forecasts).any(axis=(1, 2)).sum()
    censored = np.sum(times >= (step_count - 0.5) * DT * SMALL_EXPONENT)
    cells = [times.mean(), times.std(), len(times), diverged, censored]
    return {"mean": times.mean(), "cells": cells}


def run_tutorial(runner: ExperimentRunner) -> Results:
    """The tutorial: four reservoirs of 504 nodes at L = 22."""
    steps, split = runner.scale_steps(800), 501 + runner.scale_samples(20_000)
    options = {"definition": "tutorial", "lyapunov_exponent": SMALL_EXPONENT}
    rows, means = list[Any](), []
    for seed in runner.select_cases((2, 1, 0)):
        # The conserved mean sets a drift, so the test data continues the training trajectory.
        data = simulate_tutorial(split + runner.scale_samples(40_000), seed)
        training_data = tasks.slice_data(data, slice(split))
        test_data = tasks.slice_data(data, slice(split, None))
        model = tasks.fit_model(runner.scale_esn(presets.TUTORIAL).but(seed=seed), training_data)
        after_transient = tasks.slice_data(data, slice(500, split))
        default = tasks.fit_model(runner.scale_esn(cc.ESN(seed=seed)), after_transient)
        horizons = {
            "as printed, last sample fed twice": evaluate_repeated_input(model, test_data, steps),
            "fed once": tasks.evaluate_horizon(model, test_data, steps, **options),
            "default": tasks.evaluate_horizon(default, test_data, 2 * steps, **options),
        }
        rows[:0] = [[seed, name, *runner(task)["cells"]] for name, task in horizons.items()]
        means.append([runner(task)["mean"] for task in horizons.values()])
    figure = _plot_forecast(runner(model), runner(test_data), steps, SMALL_EXPONENT, 0.4)
    yield Plot("tutorial", "The tutorial's figure. The line ends the valid time.", figure)
    repeated, corrected, _ = np.mean(means, axis=0)
    evidence = f"the tutorial expects a few Lyapunov times; it is {repeated:.1f} as printed, and "
    evidence += f"{corrected:.1f} with the last sample fed once"
    verdict, header = format_verdict(corrected >= 2, evidence), ["seed", "model", *HORIZON_COLUMNS]
    note = _UNITS_NOTE.format(SMALL_EXPONENT, 0.4)
    yield Table("tutorial", "The tutorial's valid time", header, rows, verdict, note)


def _fit_system(runner: ExperimentRunner, esn: cc.ESN, system: cc.KS) -> Task:
    """Train on the paper's 70,000 samples, with one ETDRK4 step per sample."""
    data = tasks.simulate_system(system, runner.scale_samples(70_000), trajectories=1, substeps=1)
    return tasks.fit_model(runner.scale_esn(esn), data)


def _simulate_test_data(runner: ExperimentRunner, system: cc.KS) -> Task:
    sample_count = runner.scale_samples(20_000 if system.length < 400 else 10_000)
    return tasks.simulate_system(system, sample_count, trajectories=2, substeps=1, seed=1)


def run_single_reservoir(runner: ExperimentRunner) -> Results:
    """Pathak's demonstration of one reservoir at L = 22."""
    test_data, steps = _simulate_test_data(runner, SMALL_SYSTEM), runner.scale_steps(1600)
    networks, rows = {"Pathak's": presets.PATHAK_SINGLE, "default": cc.ESN()}, list[Any]()
    models = {name: _fit_system(runner, esn, SMALL_SYSTEM) for name, esn in networks.items()}
    for name, model in models.items():
        task = tasks.evaluate_horizon(model, test_data, steps, lyapunov_exponent=SMALL_EXPONENT)
        rows.append([name, *runner(task)["cells"]])
    pathak_model, mean = runner(models["Pathak's"]), rows[0][1]
    figure = _plot_forecast(pathak_model, runner(test_data)[0], steps // 2, SMALL_EXPONENT)
    yield Plot("single-reservoir", "One reservoir of 2944 nodes at L = 22.", figure)
    evidence = f"it forecasts {mean:.1f} Lyapunov times; the demo gives no number"
    verdict, header = format_verdict(mean >= 2, evidence), ["model", *HORIZON_COLUMNS]
    note = _UNITS_NOTE.format(SMALL_EXPONENT, 0.5)
    yield Table("single-reservoir", "One reservoir at L = 22", header, rows, verdict, note)


def _create_system(runner: ExperimentRunner, length: int = 200, is_forced: bool = False) -> cc.KS:
    """Use 2.56 points per unit length. Quick mode divides the length by 8."""
    divisor = 8 if runner.quick else 1
    system = cc.KS(length / divisor, length * 256 // 100 // divisor)
    return replace(system, forcing=0.01, forcing_wavelength=100 / divisor) if is_forced else system


def _score_model(runner: ExperimentRunner, model: Task, system: cc.KS) -> Scores:
    """Add "saturation_time", when the median error reaches σ and a forecast looks uncorrelated."""
    start_count = 40 if system.length < 400 else 10  # the variance falls with the length
    options = {"starts": start_count, "lyapunov_exponent": LARGE_EXPONENT}
    test_data, steps = _simulate_test_data(runner, system), runner.scale_steps(800)
    scores = runner(tasks.evaluate_horizon(model, test_data, steps, **options))
    index = min(np.sum(np.less(scores["errors"][1], 1)), steps - 1)
    return scores | {"saturation_time": scores["lead"][index]}


def _plot_error_growth(ax: Any, title: str, curves: dict[str, Scores]) -> None:
    for label, scores in curves.items():
        lead, errors = np.array(scores["lead"]), np.array(scores["errors"])
        cc.plot_error_growth(lead, errors, ax, label=label, units="Lyapunov times")
    ax.set(title=title, yscale="linear", ylim=(0, 1.7))


def run_large_domain(runner: ExperimentRunner) -> Results:
    """Pathak's cluster run: 64 reservoirs of 5000 nodes at L = 200, with and without forcing."""
    rows, times = [], []
    for system in (_create_system(runner), _create_system(runner, is_forced=True)):
        for name, esn in {"Pathak's": presets.PATHAK_PARALLEL, "default": cc.ESN()}.items():
            model = _fit_system(runner, esn, system)
            scores, record = _score_model(runner, model, system), runner.get_record(model)
            costs = record["seconds"], record["gigabytes"]
            rows.append([system.forcing, name, *scores["cells"], scores["saturation_time"], *costs])
            times.append(scores["saturation_time"])
    forced_model = runner(_fit_system(runner, presets.PATHAK_PARALLEL, system))
    truth = runner(_simulate_test_data(runner, system))[0]
    figure = _plot_forecast(forced_model, truth, runner.scale_steps(600), LARGE_EXPONENT)
    yield Plot("cluster-run", "64 reservoirs at L = 200, with forcing.", figure)
    unforced, forced = times[::2]
    evidence = f"about {PUBLISHED_HORIZON} Lyapunov times are reported, with no threshold; the "
    evidence += f"error reaches σ after {unforced:.1f}, and {forced:.1f} with forcing"
    verdict = format_verdict(min(unforced, forced) >= 0.75 * PUBLISHED_HORIZON, evidence)
    header = ["forcing", "model", *HORIZON_COLUMNS, "error reaches σ"]
    header += ["fit, s", "GB beyond the data"]
    title = "The cluster run, on one machine"
    yield Table("cluster-run", title, header, rows, verdict, _LARGE_NOTE)


def compare_tile_counts(runner: ExperimentRunner) -> Results:
    """Error growth against the number of reservoirs, at L = 200 with forcing."""
    system, esn, curves = _create_system(runner, is_forced=True), presets.PATHAK_PARALLEL, {}
    assert isinstance(esn.tiling, cc.Tiling)
    for tile_size in (32, 8) if runner.quick else (64, 32, 16, 8):
        model = _fit_system(runner, esn.but(tiling=replace(esn.tiling, size=tile_size)), system)
        curves[f"{system.points // tile_size} reservoirs"] = _score_model(runner, model, system)
    means = [scores["mean"] for scores in curves.values()]
    curves["default"] = _score_model(runner, _fit_system(runner, cc.ESN(), system), system)
    figure, axes = create_figure(1, 1, height=4)
    _plot_error_growth(axes[0, 0], f"L = {system.length:g}, forced", curves)
    yield Plot("tile-counts", "Error growth against the number of reservoirs.", figure)
    rows = [[name, *scores["cells"]] for name, scores in curves.items()]
    evidence = f"with more reservoirs the valid time goes {', '.join(map('{:.1f}'.format, means))}"
    verdict, header = format_verdict(means == sorted(means), evidence), ["model", *HORIZON_COLUMNS]
    yield Table("tile-counts", "By the number of reservoirs", header, rows, verdict, _LARGE_NOTE)


def compare_domain_sizes(runner: ExperimentRunner) -> Results:
    """Error growth against L from 100 to 1600, with one shared reservoir trained at L = 200."""
    figure, axes = create_figure(1, 2, height=3.6, sharey=True)
    rows, networks = list[Any](), {"Pathak's, shared": presets.PATHAK_SHARED, "default": cc.ESN()}
    for ax, (name, esn) in zip(axes.flat, networks.items(), strict=True):
        model, curves = _fit_system(runner, esn, _create_system(runner)), {}
        for length in (200, 400) if runner.quick else (100, 200, 400, 800, 1600):
            system = _create_system(runner, length)
            label = f"L = {system.length:g}"
            curves[label] = scores = _score_model(runner, model, system)
            rows.append([name, label, *scores["cells"], scores["saturation_time"]])
        _plot_error_growth(ax, name, curves)
    yield Plot("domain-sizes", "Error growth against the length of the domain.", figure)
    times = [row[-1] for row in rows if row[0] != "default"]
    evidence = f"about {PUBLISHED_HORIZON} Lyapunov times are reported at every length; the error "
    evidence += f"reaches σ after {min(times):.1f} to {max(times):.1f}"
    verdict = format_verdict(min(times) >= 0.75 * PUBLISHED_HORIZON, evidence)
    header = ["model", "domain", *HORIZON_COLUMNS, "error reaches σ"]
    yield Table("domain-sizes", "By the length of the domain", header, rows, verdict, _LARGE_NOTE)
