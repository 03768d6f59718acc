"""Sections 4.2 and 4.4.2: transfer after a jump in L or in γ."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import chaoscast as cc
from chaoscast.experiments.results import Plot, Results, Table, create_figure, format_verdict
from chaoscast.experiments.runner import ExperimentRunner
from chaoscast.experiments.tasks import Scores
from chaoscast.experiments.transfer_paper import protocol, published
from chaoscast.experiments.transfer_paper.protocol import LEVELS, Scenario, compute_mode_errors

ModeErrors = Mapping[str, Sequence[float]]
_CONSERVED_SUFFIX = ", mean held"
_LABELS_NOTE = (
    '"10%" is a transfer with that share of a training set, and "10% alone" is trained on the same '
    'data from nothing. "No transfer" runs in its own regime, as in the paper.'
)


def _evaluate_transfers(
    source: Scenario, target: Scenario, test: Scenario, levels: Sequence[str], with_dimension: bool
) -> dict[str, Scores]:
    """Train on ``source``, transfer to ``target``, and return statistics of rollouts on ``test``.

    The equation conserves the spatial mean, which drifts in the paper's network. A jump in L is
    therefore repeated with ``conserve_mean=True``.
    """
    models = {}
    for level in levels:
        models[level] = target.transfer_esn(source.fit_esn(), LEVELS[level])
        if source.length != target.length:
            conserving_model = source.fit_esn(esn=protocol.ESN.but(conserve_mean=True))
            models[level + _CONSERVED_SUFFIX] = target.transfer_esn(conserving_model, LEVELS[level])
        models[f"{level} alone"] = target.fit_esn(LEVELS[level])
    models["default, 10%"] = target.transfer_default(source, LEVELS["10%"])
    results = {name: test.compute_statistics(models[name], with_dimension) for name in models}
    return {"no transfer": source.compute_statistics(source.fit_esn(), with_dimension)} | results


def _compare_errors(levels: dict[str, Scores], truth: Scores, reference: ModeErrors) -> str:
    """Return the verdict on the mean spectrum errors, against the published ``reference``."""
    clauses, is_reproduced, is_better = [], True, True
    for level, statistics in levels.items():
        error, expected = compute_mode_errors(statistics, truth).mean(), np.mean(reference[level])
        error_text = "unknown, as every run diverged," if np.isnan(error) else f"{error:.3f}"
        clauses.append(f"{error_text} at {level} (published {expected:.3f})")
        is_reproduced &= protocol.is_accurate(statistics, truth, float(expected))
        is_better &= is_reproduced and error <= expected / 2
    evidence = f"the mean error is {', '.join(clauses)}"
    return f"Better: {evidence}." if is_better else format_verdict(is_reproduced, evidence)


def _tabulate_errors(
    number: int, subject: str, results: dict[str, Scores], truth: Scores, reference: ModeErrors
) -> Table:
    columns: dict[str, list[Any]] = {}
    columns["k"] = [*range(1, 16), "mean", "sampling error", "runs diverged"]
    columns["k"].append("runs that change regime")
    for label, statistics in results.items():
        if errors := reference.get(label):
            columns[f"{label}, published"] = [*errors, np.mean(errors), None, None, None]
        summary = [*protocol.score_spectrum(statistics, truth), statistics["change_count"]]
        columns[label] = [*compute_mode_errors(statistics, truth), *summary]
    levels = {level: results[level] for level in LEVELS if level in results}
    verdict = _compare_errors(levels, truth, reference)
    if any(label.endswith(_CONSERVED_SUFFIX) for label in results):
        levels = {level: results[level + _CONSERVED_SUFFIX] for level in levels}
        conserved_verdict = _compare_errors(levels, truth, reference)
        verdict += f" With the spatial mean held: {conserved_verdict.lower()}"
    note = f"{_LABELS_NOTE} Of {truth['count']} true runs, {truth['change_count']} change regime; "
    note += f"the regime that is compared holds {truth['regime_fraction']:.0%} of their rows."
    header, rows = list(columns), list(zip(*columns.values(), strict=True))
    return Table(f"table-{number}", f"Table {number}: {subject}", header, rows, verdict, note)


def _plot_errors(results: dict[str, Scores], truth: Scores, reference: ModeErrors) -> Any:
    figure, ((left, right),) = create_figure(1, 2, sharey=True)
    modes = np.arange(1, 16)
    for label in (label for label in reference if label in results):
        cc.plot_curve(modes, np.array(reference[label]), left, label=label)
        cc.plot_curve(modes, compute_mode_errors(results[label], truth), right)
    for ax, title in ((left, "published"), (right, "measured")):
        ax.set(title=title, xlabel="mode number $k$", ylabel="relative error", yscale="log")
        ax.label_outer()
    return figure


def _tabulate_dimensions(
    number: int, jump: str, results: dict[str, Scores], reference: Mapping[str, float], level: str
) -> Table:
    error = protocol.compute_dimension_error(results[level], results["DNS"])
    evidence = f"after transfer at {level} it is within {error:.1%} of the DNS's"
    title = f"Table {number}: correlation dimensions after transfer from {jump}"
    header = ["runs", "published", "measured", "± (95%)", "from radius", "to"]
    rows = [
        [label, reference.get(label), *statistics["dimension"], *statistics["radii"]]
        for label, statistics in results.items()
    ]
    return Table(f"table-{number}", title, header, rows, format_verdict(error < 0.05, evidence))


def transfer_length(runner: ExperimentRunner) -> Results:
    """Figures 2 and 6, Tables 2 and 6: transfer from L = 22 to 43."""
    source, target = Scenario(runner, 22), Scenario(runner, 43)
    truth, levels = target.compute_statistics(), runner.select_cases(list(LEVELS))
    results = _evaluate_transfers(source, target, target, levels, with_dimension=True)
    figure, axes = create_figure(1, len(levels), sharey=True)
    for ax, level in zip(axes.flat, levels, strict=True):
        curves = {"DNS, L = 43": truth, "after transfer": results[level]}
        curves["with the mean held"] = results[level + _CONSERVED_SUFFIX]
        curves["ESN, L = 22"] = results["no transfer"]
        protocol.plot_spectra(ax, f"{level} of a training set", curves)
        ax.label_outer()
    yield Plot("figure-2", "Figure 2: spectra after transfer from L = 22 to 43.", figure)
    all_results = {"DNS": truth} | results
    yield _tabulate_dimensions(2, "L = 22 to 43", all_results, published.TABLE_2, "50%")
    comparison = results, truth, published.TABLE_6
    yield _tabulate_errors(6, "relative errors of the spectrum at L = 43", *comparison)
    yield Plot("figure-6", "Figure 6: the errors of Table 6.", _plot_errors(*comparison))


def check_ergodicity(runner: ExperimentRunner) -> Results:
    """Table 7: Table 6 with other training data, against one trajectory of T = 40,000."""
    source, target = Scenario(runner, 22, seed=1), Scenario(runner, 43)
    test = Scenario(runner, 43, seed=1, sample_count=160_000, training_count=0, test_count=1)
    levels = runner.select_cases(list(LEVELS))
    results = _evaluate_transfers(source, target, test, levels, with_dimension=False)
    subject = "the errors of Table 6, against one long trajectory"
    yield _tabulate_errors(7, subject, results, test.compute_statistics(), published.TABLE_7)


def transfer_dispersion(runner: ExperimentRunner) -> Results:
    """Figures 5 and 7, Tables 5 and 8: transfer from γ = 0 to 0.1."""
    source, target = Scenario(runner, 43), Scenario(runner, 43, 0.1)
    truth = target.compute_statistics()
    results = _evaluate_transfers(source, target, target, ["10%"], with_dimension=True)
    all_results, (figure, axes) = {"DNS": truth} | results, create_figure(1, 1, height=4)
    curves = {label: all_results[label] for label in ("DNS", "10%", "10% alone", "no transfer")}
    protocol.plot_spectra(axes[0, 0], str(target), curves)
    yield Plot("figure-5", "Figure 5: spectra after transfer from γ = 0 to 0.1.", figure)
    yield _tabulate_dimensions(5, "γ = 0 to 0.1", all_results, published.TABLE_5, "10%")
    comparison = results, truth, published.TABLE_8
    yield _tabulate_errors(8, "relative errors of the spectrum at γ = 0.1", *comparison)
    yield Plot("figure-7", "Figure 7: the errors of Table 8.", _plot_errors(*comparison))

    rows, errors = [], {}
    for label, statistics in all_results.items():
        errors[label] = abs(statistics["total"] / truth["total"] - 1)
        published_total = published.TOTAL_ENERGIES.get(label, np.nan)
        rows.append([label, published_total, statistics["total"], statistics["total_error"]])
        rows[-1] += [abs(published_total / published.TOTAL_ENERGIES["DNS"] - 1), errors[label]]
    verdict = format_verdict(
        errors["10% alone"] > 2 * max(errors["10%"], truth["total_error"] / truth["total"]),
        f"the paper has transfer twice as accurate as its control; here their errors are "
        f"{errors['10%']:.2%} and {errors['10% alone']:.2%}",
    )
    title = "Section 4.4.2: total energies at γ = 0.1"
    header = ["runs", "published", "mean of u²", "± (95%)", "relative error, published", "measured"]
    note = "The paper does not define its total, so compare the relative errors."
    yield Table("total-energy", title, header, rows, verdict, note)
