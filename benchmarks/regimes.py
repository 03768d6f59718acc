"""Score forcing, hybrids, online adaptation and ensembles on held-out simulations."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from common import cache_result, print_table

import chaoscast as cc

LYAPUNOV_EXPONENT = 0.094
type Scores = dict[str, Any]


def simulate_ks(dispersion: float, trajectory_count: int, step_count: int, seed: int) -> Any:
    """Simulate L = 100 from chaotic states at γ = 0.

    Trajectories should be short, because with dispersion they converge to a regular state.
    """
    initial = cc.KS(100, 256).simulate(1, trajectories=trajectory_count, seed=seed)
    system = cc.KS(100, 256, dispersion)
    return system.simulate(step_count + 200, initial=initial, substeps=2)[:, 200:]


def simulate_chaotic_ks(dispersion: float, seed: int, step_count: int = 900) -> Any:
    """Return up to 32 trajectories in which a perturbation of 1e-5 grows to the error threshold."""
    trajectories = simulate_ks(dispersion, 64, step_count, seed)
    initial = trajectories[:, 0] + 1e-5 * np.sin(2 * np.pi * 11 * trajectories.x / 100)
    perturbed = cc.KS(100, 256, dispersion).simulate(step_count, initial=initial, substeps=2)
    return trajectories[cc.valid_time(trajectories, perturbed) < 0.25 * (step_count - 1)][:32]


def format_valid_times(times: Any) -> str:
    return f"{np.mean(times):.0f} ± {np.std(times):.0f} ({len(times)} starts)"


def measure_horizon(model: cc.Model, test: Any, forcing: Any = None) -> str:
    forecast = model.forecast(test[:, :40], test.sizes["time"] - 40, forcing=forcing)
    return format_valid_times(cc.valid_time(test, forecast))


def score_forcing(seed: int) -> Scores:
    dispersions = [0.0, 0.03, 0.09, 0.12]
    training = [
        trajectory
        for index, dispersion in enumerate(dispersions)
        for trajectory in simulate_ks(dispersion, 8, 1200, seed + index)
    ]
    model = cc.ESN(tendency=False, seed=seed).fit(training, forcing=list(np.repeat(dispersions, 8)))
    reference_model = cc.ESN(tendency=False, seed=seed).fit(simulate_ks(0.06, 32, 1200, seed + 4))
    test = simulate_chaotic_ks(0.06, seed + 5)
    ramp = np.interp(np.arange(840), [40, 440], [0, 0.12])
    states = [simulate_ks(0, 16, 1, seed + 6).values[:, 0]]
    for dispersion in ramp[:-1]:
        states.append(cc.KS(100, 256, dispersion).stepper(0.25, 2)(states[-1]))
    ramp_test = test[:16, :840].copy(data=np.stack(states, axis=1))
    return {
        "unseen γ = 0.06": measure_horizon(model, test, forcing=0.06),
        "a model trained there": measure_horizon(reference_model, test),
        "a ramp from 0 to 0.12 in 100 time units": measure_horizon(model, ramp_test, forcing=ramp),
        "the ramp, told that γ stays 0": measure_horizon(model, ramp_test, forcing=0),
    }


def build_imperfect_physics(system: cc.KS) -> Callable[[np.ndarray], np.ndarray]:
    """Return a step of KS with u_xx multiplied by 1.1, which is the true equation rescaled."""
    stepper = cc.KS(system.length * 1.1**0.5, system.points).stepper(0.25 * 1.1**2, 2)
    return lambda states: 1.1**1.5 * stepper(states / 1.1**1.5)


def score_hybrid(system: cc.KS, seed: int) -> Scores:
    physics, training = build_imperfect_physics(system), system.simulate(20_000, seed=seed)
    test = system.simulate(1240, trajectories=32, seed=seed + 1)
    states = [test.values[:, 39]]
    for _ in range(1200):
        states.append(physics(states[-1]))
    physics_forecast = test[:, 40:].copy(data=np.stack(states[1:], axis=1))
    scores = {"physics alone": format_valid_times(cc.valid_time(test, physics_forecast))}
    for name, tiling in {"one reservoir": "single", "tiles": None}.items():
        esn = cc.ESN(tendency=False, size=500, tiling=tiling, seed=seed)
        scores[f"{name} alone"] = measure_horizon(esn.fit(training), test)
        scores[f"{name}, hybrid"] = measure_horizon(esn.fit(training, physics=physics), test)
    return scores


def score_tracking_and_ensembles(seed: int) -> Scores:
    model = cc.ESN(tendency=False, seed=seed).fit(simulate_ks(0, 16, 1250, seed))
    return score_tracking(model, seed) | score_ensembles(model, seed)


def score_tracking(model: cc.Model, seed: int) -> Scores:
    before_jump = simulate_ks(0, 1, 20_000, seed + 1)[0]
    after_jump = cc.KS(100, 256, 0.1).simulate(501, initial=before_jump, substeps=2)[1:]
    tracker = model.online(forgetting=2000)
    tracker.update(before_jump)
    false_alarm_count = len(tracker.changes)
    tracker.update(after_jump)
    test = simulate_chaotic_ks(0.1, seed + 2, 1200)
    reference_model = cc.ESN(tendency=False, seed=seed).fit(simulate_ks(0.1, 24, 830, seed + 4))
    return {
        "alarms in 20,000 snapshots with no jump": false_alarm_count,
        "snapshots from the jump to each alarm": [
            row - 19_999 for row in tracker.changes[false_alarm_count:]
        ],
        "before the jump": measure_horizon(model, simulate_chaotic_ks(0, seed + 3)),
        "after it, not adapted": measure_horizon(model, test),
        "500 snapshots after it": measure_horizon(tracker.model, test),
        "a model trained on 20,000 after it": measure_horizon(reference_model, test),
    }


def score_ensembles(model: cc.Model, seed: int) -> Scores:
    test = simulate_ks(0, 24, 740, seed + 5)
    ensemble = model.forecast(test[:, :40], 700, members=20)
    scores = cc.ensemble_scores(test, ensemble, lyapunov_exponent=LYAPUNOV_EXPONENT)
    absolute_errors = abs(model.forecast(test[:, :40], 700) - test)
    deterministic_crps = (absolute_errors.mean(("trajectory", "x")) / test.std()).values
    saturation_index = int(np.argmax(scores.error >= 0.9))
    leads = slice(int(np.argmax(scores.lead >= 1)), saturation_index)
    saturation_lead = scores.lead[saturation_index]
    coverage_bins = np.array_split(scores.coverage[leads], round(saturation_lead - 1))
    deterministic_ratio, climatology_ratio = (
        (scores.crps / baseline_crps)[leads].max()
        for baseline_crps in (deterministic_crps, scores.climatology_crps)
    )
    return {
        "the mean's error saturates, Lyapunov times": f"{saturation_lead:.1f}",
        "in the 90% band until then": f"{scores.coverage[leads].mean():.1%}",
        "by Lyapunov time": [round(100 * coverage.mean()) for coverage in coverage_bins],
        "highest CRPS over the single forecast's": f"{deterministic_ratio:.2f}",
        "highest CRPS over climatology's": f"{climatology_ratio:.2f}",
    }


def score_transfer_curve(seed: int) -> Scores:
    model = cc.ESN(tendency=False, size=1000, seed=seed).fit(simulate_ks(0, 8, 600, seed))
    curve = model.transfer_curve(simulate_ks(0.03, 1, 5000, seed + 1), [10, 30, 300], steps=700)
    return {
        f"{name}, {amount} snapshots": format_valid_times(times)
        for name, times_by_amount in curve.valid_times.items()
        for amount, times in zip(curve.amounts, times_by_amount, strict=True)
    } | {"runs that diverged": curve.diverged}


CASES: dict[str, Callable[[int], Scores]] = {
    "forcing": score_forcing,
    "hybrid": partial(score_hybrid, cc.KS(35, 64)),
    "wide_hybrid": partial(score_hybrid, cc.KS(100, 256)),
    "online_and_ensembles": score_tracking_and_ensembles,
    "curve": score_transfer_curve,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--only", default="", help="a substring of the case names to run")
    options, rows = parser.parse_args(), []
    for name, score_case in CASES.items():
        if options.only in name:
            scores = cache_result(f"regimes: {name}, {options.seed}", score_case, options.seed)
            rows += [[name, metric, value] for metric, value in scores.items()]
    print_table(["case", "measure; horizons in time units, to 0.5 σ", "value"], rows)


if __name__ == "__main__":
    main()
