"""A one-minute demo: fit a chaotic field, forecast it, and transfer to a new regime."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import chaoscast as cc

SOURCE = cc.KS(length=22, points=64)
# At a shorter length, such as 66, one trajectory in 40 converges to a wave and biases the spectrum.
TARGET = cc.KS(length=88, points=256, dispersion=0.05)
TRANSFER_SNAPSHOTS = 200
_FORECAST_STEPS, _HISTORY_LENGTH = 1200, 100
_print_line = partial(print, flush=True)


def run_demo(figure_path: Path, snapshot_count: int = 20_000, esn: cc.ESN | None = None) -> None:
    """Print the scores and save the figure. ``snapshot_count`` and ``esn`` can shrink the demo."""
    _print_line(f"Learning Kuramoto-Sivashinsky at L = 22 from {snapshot_count:,} snapshots.")
    training_data, start_time = SOURCE.simulate(snapshot_count, seed=1), time.perf_counter()
    model = (esn or cc.ESN()).fit(training_data)
    _print_line(f"  Chose the settings and fitted in {time.perf_counter() - start_time:.0f} s.")
    figure = Figure((12, 9.5), layout="constrained")
    grid = figure.add_gridspec(1, 2)
    left, right = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    left.suptitle("Learnt at L = 22")
    _report_model(model, SOURCE.simulate(snapshot_count, trajectories=4, seed=2), left)

    _print_line(f"Moving to L = 88 with dispersion 0.05, given {TRANSFER_SNAPSHOTS} snapshots.")
    truth = TARGET.simulate(snapshot_count // 2, trajectories=2, seed=3)
    _print_line(f"  Before the transfer: {_describe_valid_time(model, truth)}.")
    right.suptitle(f"Transferred to L = 88, γ = 0.05 with {TRANSFER_SNAPSHOTS} snapshots")
    _report_model(model.transfer(TARGET.simulate(TRANSFER_SNAPSHOTS, seed=4)), truth, right)
    cc.save_figure(figure, figure_path)
    _print_line(f"Wrote {figure_path}")


def _describe_valid_time(model: cc.Model, truth: Any) -> str:
    scores = model.evaluate(truth, _FORECAST_STEPS, starts=20, definition="relative-l2")
    times = scores.valid_times["model"]
    return f"the error stays under 10% for {times.mean():.0f} ± {times.std():.0f} time units"


def _report_model(model: cc.Model, truth: Any, figure: Any) -> None:
    _print_line(f"  On new data, {_describe_valid_time(model, truth)}.")
    history, future = truth[:, :_HISTORY_LENGTH], truth[:, _HISTORY_LENGTH:]
    forecast = model.forecast(history, future.sizes["time"])
    reference, spectrum = cc.power_spectrum(future), cc.power_spectrum(forecast)
    modes = reference.leading_modes()
    # The expected absolute difference between two independent estimates.
    sampling_error = np.mean(2 / np.sqrt(np.pi) * reference.error[modes] / reference.energy[modes])
    error = spectrum.relative_error(reference)[modes].mean()
    summary = f"The free run's spectrum is within {error:.1%} over {len(modes)} modes"
    _print_line(f"  {summary}; sampling alone gives about {sampling_error:.1%}.")
    *field_axes, spectrum_axes = figure.subplots(4, height_ratios=[1, 1, 1, 1.5])
    expected, predicted = future[0, :_FORECAST_STEPS], forecast[0, :_FORECAST_STEPS]
    valid_time = cc.valid_time(expected, predicted, definition="relative-l2")
    panels = {"truth": expected, "forecast": predicted, "error": predicted - expected}
    for ax, (name, values) in zip(field_axes, panels.items(), strict=True):
        cc.plot_field(values, ax, limits=(-3, 3), label=name)
        ax.axvline(valid_time, color="black", linestyle="--")
    cc.plot_spectrum(reference, spectrum_axes, label="truth")
    cc.plot_spectrum(spectrum, spectrum_axes, label="free run")
