"""Section 4.3: transfer lengthens the forecasts of single orbits."""

from functools import partial
from typing import Any

import numpy as np

import chaoscast as cc
from chaoscast.experiments.results import Plot, Results, Table, create_figure, format_verdict
from chaoscast.experiments.runner import ExperimentRunner, cache_result
from chaoscast.experiments.tasks import HISTORY_LENGTH, Scores, compute_forecast
from chaoscast.experiments.transfer_paper import protocol
from chaoscast.experiments.transfer_paper.published import TABLE_3_NO_TRANSFER, TABLE_3_TRANSFER

# One trajectory of T = 20,000 to transfer with, which is 5%, and five to predict.
_create_target = partial(protocol.Scenario, sample_count=80_000, training_count=1, test_count=5)


@cache_result
def compute_valid_times(model: cc.Model, truth: Any) -> Scores:
    step_count = truth.sizes["time"] - HISTORY_LENGTH
    forecast = compute_forecast(model, truth[:, :HISTORY_LENGTH], step_count)
    return {"times": cc.valid_time(truth, forecast, definition="relative-l2")}


def forecast_orbits(runner: ExperimentRunner) -> Results:
    """Table 3 and Figure 3: valid times at L = 23 to 29, with and without 5% transfer."""
    source = protocol.Scenario(runner, 22, sample_count=80_000, test_count=0)
    start, steps = protocol.AFTER_TRANSIENT.start, runner.scale_steps(2000)
    test_rows = slice(start, start + HISTORY_LENGTH + steps)
    source_model, rows = source.fit_esn(), list[Any]()
    for length in runner.select_cases(range(23, 30)):
        target, exponent = _create_target(runner, length), protocol.estimate_exponent(length)
        for name, model, published in (
            ("no transfer", source_model, np.mean(TABLE_3_NO_TRANSFER[length])),
            ("5%", target.transfer_esn(source_model, 1), np.mean(TABLE_3_TRANSFER[length])),
            ("5% alone", target.fit_esn(), np.nan),
            ("default, 5%", target.transfer_default(source, 1), np.nan),
        ):
            times = runner(compute_valid_times(model, target.select_test_data(test_rows)))["times"]
            rows.append([length, name, published, exponent * np.mean(times), published / exponent])
            rows[-1] += [np.mean(times), np.std(times), *times]
    before, after, from_scratch, _ = np.reshape([row[3] for row in rows], (-1, 4)).mean(axis=0)
    published_before = np.mean(list(TABLE_3_NO_TRANSFER.values()))
    published_after = np.mean(list(TABLE_3_TRANSFER.values()))
    verdict = format_verdict(
        after > before > published_before / 2,
        f"in the paper's Lyapunov times the mean is {before:.1f} without transfer (published "
        f"{published_before:.1f}), {after:.1f} with it (published {published_after:.1f}), and "
        f"{from_scratch:.1f} from the new data alone",
    )
    header = ["L", "model", "the paper's Lyapunov times, published", "measured"]
    header += ["time units, published", "measured", "spread"]
    header += [f"trajectory {index}" for index in range(1, 6)]
    title = "Table 3: how long the relative error stays under 10%"
    note = f"A forecast is {protocol.DT * steps:g} time units long, so that is the most that it "
    note += "can score. Several of these lengths are not chaotic."
    yield Table("table-3", title, header, rows, verdict, note)

    figure, axes = create_figure(2, 2, height=2.4, sharex=True)
    for column, length in zip(axes.T, (29, 29) if runner.quick else (25, 28), strict=True):
        target = _create_target(runner, length)
        truth = runner(target.select_test_data(test_rows))[1]
        models = {"no transfer": source_model, "5%": target.transfer_esn(source_model, 1)}
        for ax, (name, model) in zip(column, models.items(), strict=True):
            forecast = compute_forecast(runner(model), truth[:HISTORY_LENGTH], steps // 2)
            error = forecast - truth[HISTORY_LENGTH:][: steps // 2].values
            cc.plot_field(error, ax, limits=(-3, 3), label="ESN − DNS")
            ax.set_title(f"L = {length}, {name}")
    yield Plot("figure-3", "Figure 3: the error of the second trajectory's forecast.", figure)
