"""Sections 4.1 and 4.4.1: a network trained in one regime has that regime's attractor."""

import numpy as np

import chaoscast as cc
from chaoscast.experiments import presets
from chaoscast.experiments.results import Plot, Results, Table, create_figure, format_verdict
from chaoscast.experiments.runner import ExperimentRunner, cache_result
from chaoscast.experiments.transfer_paper import protocol, published
from chaoscast.experiments.transfer_paper.protocol import SPECTRUM_COLUMNS, Scenario, score_spectrum


@cache_result
def compute_leading_exponent(system: cc.KS, step_count: int) -> dict[str, float]:
    spectrum = cc.lyapunov_spectrum(system, 1, step_count)
    return {"value": spectrum.exponents[0], "error": np.ptp(spectrum.interval[:, 0]) / 2}


def measure_exponents(runner: ExperimentRunner) -> Results:
    """Table 1: unstable modes and Lyapunov exponents."""
    rows, ratios, exceptions = [], [], ""
    for length in runner.select_cases(list(published.TABLE_1)):
        system = Scenario(runner, length).system
        mode_count, mode, exponent = published.TABLE_1[length]
        measured = runner(compute_leading_exponent(system, runner.scale_samples(40_000)))
        if measured["value"] > 2 * measured["error"]:
            ratios.append(exponent / measured["value"])
        else:
            exceptions += f"; at L = {length} the measured orbit is not chaotic"
        rows.append([length, mode_count, system.unstable_modes, mode, system.most_unstable_mode])
        rows[-1] += [exponent, protocol.estimate_exponent(length), *measured.values()]
    evidence = f"the published exponents are {min(ratios, default=np.nan):.1f} to "
    evidence += f"{max(ratios, default=np.nan):.1f} times the measured ones{exceptions}"
    verdict = format_verdict(not exceptions and max(ratios) < 1.2, evidence)
    title = "Table 1: unstable modes and the leading exponent"
    header = ["L", "unstable modes, published", "ours", "most unstable, published", "ours"]
    header += ["exponent, published", "formula (15) at i = 0", "measured", "± (95%)"]
    note = "The paper evaluates its formula at i = 0, and the formula's source counts from 1."
    yield Table("table-1", title, header, rows, verdict, note)


def compare_training_noise(runner: ExperimentRunner) -> Results:
    """The paper's network with no training noise, and with it."""
    scenario, rows = Scenario(runner, 22), []
    for name, esn in {"as printed": presets.TRANSFER_PAPER, "noise 0.001": protocol.ESN}.items():
        statistics = scenario.compute_statistics(scenario.fit_esn(esn=esn))
        steps = statistics["divergence_steps"]
        median_time = protocol.DT * np.median(steps) if steps else None
        cells = score_spectrum(statistics, scenario.compute_statistics())
        rows.append([name, statistics["count"], *cells, median_time])
    _, rollout_count, _, _, diverged_count, _ = rows[0]
    evidence = f"as printed, {diverged_count} of {rollout_count} free runs diverge"
    verdict = format_verdict(not diverged_count, evidence)
    header = ["network", "free runs", *SPECTRUM_COLUMNS, "median time to diverge"]
    note = "The paper reports no blow-up. Every other experiment adds noise of 0.001 to the "
    note += "training inputs."
    yield Table("as-printed", "The network as printed, at L = 22", header, rows, verdict, note)


def compare_lengths(runner: ExperimentRunner) -> Results:
    """Figure 1: spectra at L = 22, 29, 35 and 43."""
    (figure, axes), rows, accurate_count = create_figure(2, 2), [], 0
    for ax, length in zip(axes.flat, runner.select_cases(list(published.TABLE_1)), strict=False):
        scenario = Scenario(runner, length)
        models = None, scenario.fit_esn(), scenario.fit_default()
        truth, esn, default = map(scenario.compute_statistics, models)
        curves = {"DNS": truth, "paper's ESN": esn, "default": default}
        protocol.plot_spectra(ax, str(scenario), curves)
        accurate_count += protocol.is_accurate(esn, truth, 0.05)
        cells = score_spectrum(esn, truth) + score_spectrum(default, truth)
        rows.append([length, truth["change_count"], esn["change_count"], *cells])
    yield Plot("figure-1", "Figure 1: the spectra of the equation and of free runs.", figure)
    evidence = f"{accurate_count} of {len(rows)} spectra are within 5% or the sampling error"
    verdict = format_verdict(accurate_count == len(rows), evidence)
    title = "Figure 1 in numbers: mean relative error over k = 1 to 15"
    header = ["L", "DNS runs that change regime", "ESN runs that do", *SPECTRUM_COLUMNS]
    header += [f"default: {name}" for name in SPECTRUM_COLUMNS]
    yield Table("figure-1", title, header, rows, verdict, "The paper gives the curves only.")


def compare_dispersions(runner: ExperimentRunner) -> Results:
    """Figure 4 and Table 4: spectra and dimensions at γ = 0 and 0.1."""
    (figure, axes), rows, errors = create_figure(1, 2), [], []
    for ax, (dispersion, dimensions) in zip(axes.flat, published.TABLE_4.items(), strict=True):
        scenario = Scenario(runner, 43, dispersion)
        models = {"DNS": None, "paper's ESN": scenario.fit_esn(), "default": scenario.fit_default()}
        curves = {name: scenario.compute_statistics(model, True) for name, model in models.items()}
        protocol.plot_spectra(ax, f"γ = {dispersion:g}", curves)
        for (name, result), dimension in zip(curves.items(), (*dimensions, None), strict=True):
            cells = [None] * 3 if name == "DNS" else score_spectrum(result, curves["DNS"])
            rows.append([dispersion, name, dimension, *result["dimension"], *result["radii"]])
            rows[-1] += [result["regime_fraction"], *cells]
        errors.append(protocol.compute_dimension_error(curves["paper's ESN"], curves["DNS"]))
    yield Plot("figure-4", "Figure 4: spectra at L = 43.", figure)
    evidence = f"the ESN's dimension is within {np.max(errors):.1%} of the DNS's"
    verdict = format_verdict(all(np.less(errors, 0.05)), evidence)
    header = ["γ", "runs", "dimension, published", "measured", "± (95%)", "from radius", "to"]
    header += ["share of rows in the regime", *SPECTRUM_COLUMNS]
    note = "The slope drifts with the radius, and the paper does not give its range."
    yield Table("table-4", "Table 4: correlation dimensions at L = 43", header, rows, verdict, note)
