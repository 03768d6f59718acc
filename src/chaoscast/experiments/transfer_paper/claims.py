"""The claims of sections 3 and 5, for which the paper has no table."""

from itertools import product
from typing import Any

import numpy as np

import chaoscast as cc
from chaoscast.experiments import tasks
from chaoscast.experiments.results import Plot, Results, Table, create_figure, format_verdict
from chaoscast.experiments.runner import ExperimentRunner, cache_result, defer_call
from chaoscast.experiments.transfer_paper import protocol
from chaoscast.experiments.transfer_paper.protocol import ALPHA, ESN, LEVELS, Scenario

_SCORE_COLUMNS = (*tasks.HORIZON_COLUMNS, *protocol.SPECTRUM_COLUMNS)
_UNITS_NOTE = "Valid times are in time units, until the relative error passes 10%."


@cache_result
def compare_spliced_histories(model: cc.Model, truth: Any) -> tasks.Scores:
    """Return the RMS difference, over σ, of predictions whose histories share 1 to 8 last rows."""
    data = truth[:, : tasks.HISTORY_LENGTH + 1].values
    histories, unrelated = data[:, :-1], np.roll(data[:, :-1], 1, axis=0)
    reference = np.array(model.forecast(list(histories), 1))[:, 0]
    differences = []
    for overlap in range(1, 9):
        spliced = np.concatenate([unrelated[:, :-overlap], histories[:, -overlap:]], axis=1)
        prediction = np.array(model.forecast(list(spliced), 1))[:, 0]
        differences.append(np.sqrt(np.mean((prediction - reference) ** 2)) / data.std())
    one_step_error = np.sqrt(np.mean((reference - data[:, -1]) ** 2)) / data.std()
    return {"differences": differences, "one_step_error": one_step_error}


def measure_synchronization(runner: ExperimentRunner) -> Results:
    """Section 3: the reservoir synchronises in 2 to 4 steps."""
    scenario = Scenario(runner, 22)
    result = runner(compare_spliced_histories(scenario.fit_esn(), scenario.select_test_data()))
    steps = 1 + sum(difference > 0.01 for difference in result["differences"])
    verdict = format_verdict(steps <= 4, f"the difference is under 1% of σ after {steps} samples")
    title = "Section 3: how fast the reservoir forgets another trajectory"
    header = ["shared samples", "difference between predictions / σ"]
    rows = list(enumerate(result["differences"], 1))
    note = f"The model's own one-step error is {result['one_step_error']:.1g} σ."
    yield Table("synchronisation", title, header, rows, verdict, note)


def scan_alpha(runner: ExperimentRunner) -> Results:
    """Section 3: the scan over alpha, from L = 22 to 43 at 10%."""
    source, target, count = Scenario(runner, 22), Scenario(runner, 43), LEVELS["10%"]
    scores: dict[float | str, list[Any]] = {}
    for alpha in sorted(runner.select_cases((0.1, 0.01, 0.002, 0.001, ALPHA)), reverse=True):
        scores[alpha] = target.score_model(target.transfer_esn(source.fit_esn(), count, alpha))
    ratio = scores[ALPHA][0] / (max(cells[0] for cells in scores.values()) or 1)
    scores["10% alone"] = target.score_model(target.fit_esn(count))
    scores["default, 10%"] = target.score_model(target.transfer_default(source, count))
    evidence = f"alpha = {ALPHA:g} gives {ratio:.0%} of the scan's best valid time"
    verdict = format_verdict(ratio > 0.8, evidence)
    title = "Section 3: transfer from L = 22 to 43 with 10%, by alpha"
    header, rows = ["alpha", *_SCORE_COLUMNS], [[label, *scores[label]] for label in scores]
    yield Table("alpha-scan", title, header, rows, verdict, _UNITS_NOTE)


def scan_weights(runner: ExperimentRunner) -> Results:
    """Section 3: the scan over β₁ and β₂, and the squares of equation (8)."""
    scenario, count, rows = Scenario(runner, 22), LEVELS["10%"], []
    full_grid = product((0.01, 0.1, 0.5), (0.1, 0.4, 0.9))
    for scale, radius in [(0.01, 0.1), (0.5, 0.9)] if runner.quick else full_grid:
        model = scenario.fit_esn(count, ESN.but(input_scale=scale, spectral_radius=radius))
        rows.append([scale, radius, *scenario.score_model(model)])
    recommended = [time for scale, radius, time, *_ in rows if scale <= 0.1 and radius <= 0.4]
    poor = [time for scale, radius, time, *_ in rows if scale >= 0.1 and radius == 0.9]
    verdict = format_verdict(
        min(recommended) > max(0.7 * max(recommended), *poor),
        f"valid times are {min(recommended):.0f} to {max(recommended):.0f} in the range that the "
        f"paper advises, and {min(poor):.0f} to {max(poor):.0f} where it finds the ESN poor",
    )
    title = "Section 3: by input scale β₁ and spectral radius β₂"
    note = f"At L = 22, on {count} trajectories. {_UNITS_NOTE}"
    yield Table("weight-scan", title, ["β₁", "β₂", *_SCORE_COLUMNS], rows, verdict, note)

    squared = scenario.score_model(scenario.fit_esn(count))
    plain = scenario.score_model(scenario.fit_esn(count, ESN.but(features="plain")))
    evidence = "the paper finds a slight gain; the valid time goes from "
    evidence += f"{plain[0]:.3g} to {squared[0]:.3g}"
    verdict = format_verdict(plain[0] < squared[0] < 1.5 * plain[0], evidence)
    title = "Section 3: with and without the squares of equation (8)"
    rows = [["even nodes squared", *squared], ["plain", *plain]]
    note += " With no bias and no squares the network is an odd function, and u u_x is even."
    yield Table("squares", title, ["features", *_SCORE_COLUMNS], rows, verdict, note)


@defer_call
def select_tail(segments: list[Any], row_count: int) -> Any:
    """Return the last rows of the longest segment."""
    return max(segments, key=len)[-row_count:]


def compare_directions(runner: ExperimentRunner) -> Results:
    """Section 5: transfer is easier when the dimension falls."""
    small, large, regular = Scenario(runner, 22), Scenario(runner, 43), Scenario(runner, 43, 0.1)
    pairs = runner.select_cases([(large, small), (large, regular)])
    amounts = (100, 400) if runner.quick else (100, 400, 1600, 6400, 25_600)
    figure, axes = create_figure(len(pairs), 2, sharex=True, sharey=True)
    jumps = [jump for pair in pairs for jump in (pair, pair[::-1])]
    rows, min_amounts = [], {}
    for ax, (source, target) in zip(axes.flat, jumps, strict=True):
        name, truth = f"{source} → {target}", target.compute_statistics()
        training_data = target.select_training_data(rows=protocol.AFTER_TRANSIENT)
        for method in ("transfer", "alone"):
            errors, min_amounts[name, method] = list[Any](), np.inf
            for amount in reversed(amounts):
                data = select_tail(tasks.select_regime(training_data, target.regime), amount)
                model = tasks.fit_model(runner.scale_esn(ESN), data)
                if method == "transfer":
                    model = tasks.transfer_model(source.fit_esn(), data, ALPHA)
                statistics = target.compute_statistics(model)
                error, _, diverged_count = cells = protocol.score_spectrum(statistics, truth)
                rows.append([name, method, amount, *cells])
                # Every larger amount must be accurate too.
                if protocol.is_accurate(statistics, truth, 0.1) and np.all(np.less(errors, 0.1)):
                    min_amounts[name, method] = amount
                errors.insert(0, np.nan if diverged_count else error)
            cc.plot_curve(np.array(amounts), np.array(errors), ax, label=method, marker="o")
        ax.set(title=name, xlabel="new snapshots", ylabel="spectrum error")
        ax.set(xscale="log", yscale="log", xlim=(amounts[0] / 2, amounts[-1] * 2), ylim=(1e-3, 10))
        ax.label_outer()
    caption = "The dimension falls on the left. A point is missing where a free run diverged."
    yield Plot("directions", f"Section 5: spectrum error against new data. {caption}", figure)
    required = [amount for (_, method), amount in min_amounts.items() if method == "transfer"]
    evidence = "the snapshots needed for a stable spectrum within 10% are " + "; ".join(
        f"{name}, {method}: {f'{amount:,}' if amount < np.inf else f'over {amounts[-1]:,}'}"
        for (name, method), amount in min_amounts.items()
    )
    verdict = format_verdict(all(np.less(required[::2], required[1::2])), evidence)
    title = "Section 5: transfer in both directions, by the amount of new data"
    header = ["jump", "model", "new snapshots", *protocol.SPECTRUM_COLUMNS]
    note = "The new data is one contiguous segment, in the regime that is scored."
    yield Table("directions", title, header, rows, verdict, note)
