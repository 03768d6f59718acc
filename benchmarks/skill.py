"""Measure the horizons and transfer of a reservoir alone, on held-out simulations.

Each seed has its own training data and weights. A horizon is the mean over 100 starts, and is
reported with its standard deviation over the starts and its value for each seed.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from common import cache_result, print_table, simulate_cached

import chaoscast as cc
from chaoscast.experiments import presets

KS_22, KS_200, LORENZ_96 = cc.KS(22, 64), cc.KS(200, 512), cc.Lorenz96(40, 10)
type Scores = dict[str, Any]


def time_fit(esn: cc.ESN, data: Any) -> tuple[cc.Model, Scores]:
    start_time = time.process_time()
    model = esn.fit(data)
    seconds = round(time.process_time() - start_time)
    return model, {"fit, CPU s": seconds, "settings": repr(model.settings)}


def measure_horizon(model: cc.Model, test: Any, step_count: int, **options: Any) -> Scores:
    evaluation = model.evaluate(test, step_count, **options)
    valid_times = evaluation.valid_times["model"]
    return {
        "mean": valid_times.mean(),
        "spread": valid_times.std(),
        "history": evaluation.history,
        "diverged": evaluation.diverged,
        "censored": evaluation.censored,
    }


def score_published_benchmark(system: cc.System, seed: int, **settings: Any) -> dict[str, Scores]:
    """Train on 100,000 snapshots, and measure the horizon to an RMS error of 0.5 σ."""
    dt, exponent = (0.25, 0.094) if system == KS_200 else (0.01, 2.27)
    training = system.simulate(12_500, dt, trajectories=8, seed=10 + seed)
    test = simulate_cached(system, 8000, dt, trajectories=8, seed=1)
    model, fit_info = time_fit(cc.ESN(tendency=False, seed=seed, **settings), training)
    scores = {"": fit_info | measure_horizon(model, test, 800, lyapunov_exponent=exponent)}
    if model.history_needed > 1 and "effort" not in settings:
        scores[", cold start"] = measure_horizon(
            model, test, 800, lyapunov_exponent=exponent, history=1
        )
    return scores


def score_default_esn(seed: int) -> dict[str, Scores]:
    model, fit_info = time_fit(
        cc.ESN(tendency=False, seed=seed), KS_22.simulate(20_000, seed=10 + seed)
    )
    test = simulate_cached(KS_22, 20_000, trajectories=8, seed=1)
    return {"": fit_info | measure_horizon(model, test, 2000, definition="relative-l2")}


def score_paper_esn(seed: int) -> dict[str, Scores]:
    system = presets.transfer_paper_system(22)
    data = simulate_cached(system, 40_000, trajectories=30, initial="two-cosines", seed=10)
    model, fit_info = time_fit(presets.TRANSFER_PAPER_WITH_NOISE.but(seed=seed), data[:20])
    test = data[20:, 400:]
    forecasts = model.forecast(test[:, :100], 40_000)
    errors = cc.power_spectrum(forecasts).relative_error(cc.power_spectrum(test))[1:9]
    return {
        "": fit_info | measure_horizon(model, test, 2000, definition="relative-l2"),
        ": worst spectrum error, k = 1…8, %": {"mean": 100 * errors.max()},
    }


def compute_chaotic_spectrum(data: Any) -> Any:
    """Return the power spectrum of the chaotic regime only."""
    regimes = cc.find_regimes(data)
    assert regimes.kinds[0] == "varying", f"the first regime is {regimes.kinds[0]}"
    return cc.power_spectrum(regimes.data(0))


def score_domain_transfer(seed: int) -> dict[str, Scores]:
    """Train at L = 22 on 256 points, and forecast on other domains without further training."""
    model, fit_info = time_fit(
        cc.ESN(tendency=False, seed=seed), cc.KS(22, 256).simulate(20_000, seed=10 + seed)
    )
    truth = simulate_cached(cc.KS(43, 256), 20_000, trajectories=48, seed=1)
    histories = simulate_cached(cc.KS(43, 256), 100, trajectories=24, seed=2)
    model_spectrum = compute_chaotic_spectrum(model.forecast(histories, 10_000))
    errors = model_spectrum.relative_error(compute_chaotic_spectrum(truth))[1:16]
    wide_history = simulate_cached(cc.KS(1600, 4096), 100, seed=2)
    variances = [float(chunk.var()) for chunk in model.stream(wide_history, 10_000, chunk=1000)]
    return {
        "L = 43: spectrum error, k = 1…15, %": fit_info | {"mean": 100 * errors.mean()},
        "L = 1600: variance after 10,000 steps, over the truth's": {
            "mean": variances[-1] / float(wide_history.var())
        },
    }


def score_dispersion_transfer(seed: int) -> dict[str, Scores]:
    """Transfer from γ = 0 to 0.1 at L = 44. Chaos is transient there, so trajectories are short."""
    source_system, target_system = cc.KS(44, 128), cc.KS(44, 128, 0.1)

    def simulate_target(trajectory_count: int, step_count: int, seed: int) -> Any:
        initial = source_system.simulate(1, trajectories=trajectory_count, seed=seed)
        return target_system.simulate(step_count + 100, initial=initial)[:, 100:]

    esn = cc.ESN(tendency=False, seed=seed)
    source_model = esn.fit(source_system.simulate(2500, trajectories=8, seed=10 + seed))
    target_sample = simulate_target(1, 200, 20 + seed)
    models = {
        "transfer with 200 snapshots": source_model.transfer(target_sample),
        "200 snapshots alone": esn.fit(target_sample),
        "20,000 snapshots": esn.fit(simulate_target(40, 500, 30 + seed)),
        "no transfer": source_model,
    }
    # Score only the trajectories in which a small perturbation grows to the error threshold.
    test = simulate_target(400, 1300, 1)
    perturbation = 1e-6 * np.sin(2 * np.pi * 5 * test.x / 44)
    perturbed = target_system.simulate(1300, initial=test[:, 0] + perturbation)
    is_chaotic = cc.valid_time(test, perturbed, definition="relative-l2") < 1200 * 0.25
    print(f"{is_chaotic.sum()} of {len(test)} trajectories are chaotic")
    test = test[is_chaotic][:100]
    options = {"definition": "relative-l2", "history": 30, "starts": len(test)}
    return {
        name: measure_horizon(model, test, 1270, **options) | {"settings": repr(model.settings)}
        for name, model in models.items()
    }


MEMORYLESS = {"spectral_radius": 0, "leak": 1, "linear": False}
# A case returns its scores by a suffix of the row's name.
CASES: dict[str, Callable[[int], dict[str, Scores]]] = {
    "KS 22, searched on 20,000 snapshots": score_default_esn,
    "KS 22, the paper's ESN on 800,000": score_paper_esn,
    "KS 200, searched": partial(score_published_benchmark, KS_200),
    "KS 200, effort 2": partial(score_published_benchmark, KS_200, effort=2),
    "KS 200, no memory": partial(score_published_benchmark, KS_200, **MEMORYLESS),
    "Lorenz-96, searched": partial(score_published_benchmark, LORENZ_96),
    "Lorenz-96, effort 2": partial(score_published_benchmark, LORENZ_96, effort=2),
    "Lorenz-96, no memory": partial(score_published_benchmark, LORENZ_96, **MEMORYLESS),
    "From L = 22 to ": score_domain_transfer,
    "From γ = 0 to 0.1: ": score_dispersion_transfer,
}
SINGLE_SEED_CASES = (score_paper_esn, score_domain_transfer)


def build_row(name: str, scores_by_seed: list[Scores]) -> list[str]:
    cells = [
        ", ".join(f"{scores[key]:.3g}" for scores in scores_by_seed if key in scores)
        for key in ("mean", "spread", "history", "diverged", "censored", "fit, CPU s")
    ]
    return [name, f"{np.mean([scores['mean'] for scores in scores_by_seed]):.3g}", *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=[""], help="substrings of case names")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    rows = []
    for name, score_case in CASES.items():
        if not any(pattern in name for pattern in options.only):
            continue
        case_seeds = seeds[:1] if score_case in SINGLE_SEED_CASES else seeds
        results = [cache_result(f"skill: {name}, {seed}", score_case, seed) for seed in case_seeds]
        rows += [
            build_row(name + suffix, [result[suffix] for result in results if suffix in result])
            for suffix in results[0]
        ]
    header = ["case", "mean", "by seed", "spread over starts", "history", "diverged", "censored"]
    print_table([*header, "fit, CPU s"], rows)


if __name__ == "__main__":
    main()
