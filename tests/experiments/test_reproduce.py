"""The papers' experiments, their task cache, and the demo."""

import ast
import csv
import re
from pathlib import Path

import numpy as np
import pytest
from designs import GOOD_SHARED, SMALL

import chaoscast as cc
from chaoscast.experiments import demo, presets, tasks
from chaoscast.experiments.reproduce import EXPERIMENTS, run_experiments
from chaoscast.experiments.runner import ExperimentRunner, cache_result
from chaoscast.experiments.transfer_paper import protocol, published


def read_table(path):
    with path.open(encoding="utf-8") as file:
        return {row[0]: row[1:] for row in csv.reader(file)}


def test_every_experiment_runs_and_a_second_run_uses_the_cache(tmp_path):
    report = run_experiments(output_directory=tmp_path, quick=True).read_text(encoding="utf-8")
    linked_files = set(re.findall(r'(?:src|href)="([^"]+)"', report))
    assert linked_files == {path.name for path in tmp_path.glob("*.*")} - {"index.html"}
    assert {f"table-{number}.csv" for number in range(1, 9)} < linked_files
    assert {f"figure-{number}.png" for number in range(1, 8)} < linked_files
    assert "Not run" not in report
    assert "Reproduced" not in report
    assert read_table(tmp_path / "table-1.csv")["43"][:2] == ["6", "6"]
    errors = read_table(tmp_path / "table-6.csv")
    assert float(errors["mean"][errors["k"].index("50%, published")]) == pytest.approx(0.052, 0.01)

    log = []
    run_experiments(["length-jump", "cluster-run"], tmp_path, quick=True, log_message=log.append)
    assert not any(re.match(r"  \w+: [\d.]+ s", line) for line in log)
    assert read_table(tmp_path / "table-6.csv") == errors
    assert (tmp_path / "index.html").read_text(encoding="utf-8") == report


def test_an_interrupted_task_keeps_its_inputs_cached(tmp_path):
    log, interruptions = [], [True]

    @cache_result
    def get_size(model):
        if interruptions.pop():
            raise KeyboardInterrupt
        return {"size": model.settings.size}

    def create_task(size):
        data = tasks.simulate_system(cc.KS(), 100, trajectories=1)
        return get_size(tasks.fit_model(presets.PATHAK_SINGLE.but(size=size), data))

    with pytest.raises(KeyboardInterrupt):
        ExperimentRunner(tmp_path, True, log.append)(create_task(64))
    interruptions += [False, False]
    runner = ExperimentRunner(tmp_path, True, log.append)
    assert (runner(create_task(64)), runner(create_task(65))) == ({"size": 64}, {"size": 65})
    task_names = [line.split(":")[0].strip() for line in log]
    assert task_names == ["simulate", "fit", "get_size", "fit", "get_size"]


def test_a_directory_with_other_files_or_sizes_is_rejected(tmp_path):
    (tmp_path / "index.html").write_text("user content")
    with pytest.raises(cc.ChaoscastError, match="other files"):
        run_experiments(["exponents"], tmp_path, quick=True)
    (tmp_path / "cache").mkdir()
    with pytest.raises(cc.ChaoscastError, match="another size"):
        run_experiments(["exponents"], tmp_path, quick=True)
    with pytest.raises(cc.ChaoscastError, match=next(iter(EXPERIMENTS))):
        run_experiments(["table-9"], tmp_path)
    assert (tmp_path / "index.html").read_text() == "user content"


def test_diverged_rollouts_are_counted_and_are_not_accurate(ks, tmp_path):
    runner, data = ExperimentRunner(tmp_path, True, print), ks.values.copy()
    truth = tasks.compute_statistics([*data], "first").function([*data], "first")
    data[1, 700:] = np.nan
    statistics = runner(tasks.compute_statistics([*data], "first"))
    assert statistics["divergence_steps"] == [700]
    np.testing.assert_allclose(statistics["energy"], cc.power_spectrum([*data[[0, 2, 3]]]).energy)
    assert protocol.is_accurate(truth, truth, 0.5)
    assert not protocol.is_accurate(statistics, truth, 0.5)


def test_tasks_run_a_model_at_another_spacing(ks, tmp_path):
    model, data = SMALL.fit(ks[0, :300]), ks[1, :300].assign_coords(x=2 * ks.x)
    assert tasks.compute_forecast(model, data, 3).shape == (3, 64)
    runner = ExperimentRunner(tmp_path, True, print)
    assert len(runner(tasks.evaluate_horizon(model, data, 3, starts=4))["lead"]) == 3


def test_halving_the_input_scale_equals_halving_the_data(ks):
    esn, data = presets.TUTORIAL.but(size=96, precision="double"), ks.values[0, :2000]
    scaled_forecast = esn.but(input_scale=0.5).fit(0.5 * data).forecast(0.5 * data, 20)
    np.testing.assert_allclose(esn.fit(data).forecast(data, 20), 2 * scaled_forecast, atol=1e-5)


def test_the_published_exponents_follow_formula_15():
    for length, (*_, exponent) in published.TABLE_1.items():
        assert protocol.estimate_exponent(length) == pytest.approx(exponent, abs=1e-4)


def test_experiments_use_only_the_public_api():
    for path in Path(presets.__file__).parent.rglob("*.py"):
        if path.stem not in ("runner", "reproduce"):  # these write files and render the report
            nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
            for module in (node.module for node in nodes if isinstance(node, ast.ImportFrom)):
                assert not re.match(r"chaoscast\.(?!experiments)", module), (path, module)


def test_the_demo_improves_the_valid_time_by_transfer(tmp_path, capsys):
    demo.run_demo(tmp_path / "demo.png", 3000, GOOD_SHARED)
    valid_times = re.findall(r"under 10% for (\d+)", capsys.readouterr().out)
    source_time, time_before, time_after = map(float, valid_times)
    assert source_time > 60
    assert time_after > 5 * time_before
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
