"""The commands, called in this process."""

import json
import signal
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer
import xarray as xr
from designs import SMALL, destabilize_model

import chaoscast as cc
from chaoscast.cli import main
from chaoscast.cli.commands import app

FIXED_SETTINGS = (
    "--size 40 --spectral-radius 0.1 --leak 1 --bias 0.1 --input-scale 0.1 --ridge 1e-3 "
    "--input-layout dense --features plain --noise 0 --tiling single"
)


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """Run a command line in tmp_path, and return its exit status and its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run_command(command_line):
        monkeypatch.setattr(sys, "argv", ["chaoscast", *command_line.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output, code = "".join(capsys.readouterr()), exit_info.value.code
        return (1, output + code) if isinstance(code, str) else (code, output)

    return run_command


@pytest.fixture
def run_successfully(run_cli):
    """Run a command line that must exit with status 0, and return its output."""

    def run_command(command_line):
        status, output = run_cli(command_line)
        assert status == 0, output
        return output

    return run_command


@pytest.fixture
def input_files(ks, shared_model, tmp_path):
    shared_model.save(tmp_path / "model.nc")
    cc.save_data(ks[2, :100], tmp_path / "history.nc")
    cc.save_data(ks[2, :100:2], tmp_path / "coarse.nc")
    cc.save_data(ks[:2, :50], tmp_path / "three.npy")
    cc.save_data(ks[0, :1], tmp_path / "one.npy")
    cc.save_data(ks[0, :50].where(ks.time[:50] != 1, np.inf), tmp_path / "inf.nc")
    (tmp_path / "text.nc").write_text("not data")


@pytest.fixture
def consecutive_files(ks, tmp_path):
    """Split 300 rows over part_0.nc to part_2.nc, and return the rows."""
    SMALL.fit(ks[1, :300]).save(tmp_path / "small.nc")
    for index in range(3):
        cc.save_data(ks[0, 100 * index : 100 * (index + 1)], tmp_path / f"part_{index}.nc")
    return ks[0, :300]


def assert_same_forecast(path, expected_model, history, **keywords):
    expected = expected_model.forecast(history, 5, **keywords)
    xr.testing.assert_identical(cc.load(path).forecast(history, 5, **keywords), expected)


def test_commands_match_the_library(run_successfully):
    run_successfully("simulate --steps 1500 --trajectories 2 --seed 4 -o data.nc")
    data = cc.KS().simulate(1500, trajectories=2, seed=4)
    xr.testing.assert_identical(cc.open_data("data.nc"), data)

    run_successfully("fit data.nc --size 200 --tiling shared --halo 12 --no-reflection -o model.nc")
    model = cc.ESN(size=200, tiling=cc.Tiling(halo=12, shared=True), reflection=False).fit(data)
    output = run_successfully("info model.nc")
    assert output.strip() == model.describe()
    assert "* noise" in output
    assert "* size" not in output

    run_successfully("forecast model.nc --history data.nc --steps 300 -o out.nc")
    xr.testing.assert_identical(cc.open_data("out.nc"), model.forecast(data, 300))

    run_successfully("simulate --steps 301 --initial data.nc -o truth.nc")
    assert "Valid time" in run_successfully("compare truth.nc out.nc -o report.json")
    times = json.loads(Path("report.json").read_text(encoding="utf-8"))["valid_time"]["values"]
    assert times == list(cc.valid_time(cc.open_data("truth.nc"), cc.open_data("out.nc")))
    assert min(times) > 20

    run_successfully("simulate --steps 200 --dispersion 0.1 -o new.npy")
    run_successfully("transfer model.nc new.npy --alpha 1e-6 -o adapted.nc")
    assert_same_forecast("adapted.nc", model.transfer(np.load("new.npy"), 1e-6), data)


def test_forcing_physics_and_members(run_successfully, ks):
    Path("physics.py").write_text("def step(states):\n    return 0.5 * states\n")
    np.savez("a.npz", u=ks.values[0, :99].T, t=ks.time[:99])
    np.save("series.npy", np.sin(np.arange(120)))
    inputs = "--forcing a=series.npy --forcing b=2 --physics physics.py:step"
    output = run_successfully(f"fit a.npz {FIXED_SETTINGS} --reservoirs 2 {inputs} -o hybrid.nc")
    assert "Read a.npz: x 64, time 99; u; time from 0 to 24.5" in output
    run_successfully(f"forecast hybrid.nc --history a.npz --steps 5 --members 2 {inputs} -o out.nc")
    forcing = {"a": np.load("series.npy"), "b": 2}
    model = cc.load("hybrid.nc", lambda states: 0.5 * states)
    expected = model.forecast(cc.open_data("a.npz"), 5, members=2, forcing=forcing)
    xr.testing.assert_equal(cc.open_data("out.nc"), expected)


def test_track_and_curve(run_successfully, input_files, ks):
    cc.save_data(ks[2, 100:400].copy(data=ks.values[2, 100:400, ::-1]), "later.nc")
    output = run_successfully("track model.nc history.nc lat*.nc --forgetting 500 -o tracked.nc")
    assert "The regime changed by row 4 of later.nc" in output
    assert "from scratch" in run_successfully("curve model.nc later.nc --amounts 50 -o curve.png")
    assert Path("curve.png").exists()


@pytest.mark.parametrize("paths", ["part_0.nc part_1.nc part_2.nc", "part_*.nc"])
def test_consecutive_files_are_one_trajectory(run_successfully, consecutive_files, paths):
    output = run_successfully(f"transfer small.nc {paths} --alpha 0.1 -o out.nc")
    assert "Read 3 files (part_0.nc to part_2.nc): time 300" in output
    expected = cc.load("small.nc").transfer(consecutive_files, 0.1)
    assert_same_forecast("out.nc", expected, consecutive_files)


def test_a_gap_between_files_separates_trajectories(run_successfully, consecutive_files):
    run_successfully("transfer small.nc part_0.nc part_2.nc --alpha 0.1 -o out.nc")
    expected = cc.load("small.nc").transfer([consecutive_files[:100], consecutive_files[200:]], 0.1)
    assert_same_forecast("out.nc", expected, consecutive_files)


def test_one_forcing_per_file_separates_trajectories(run_successfully, consecutive_files):
    run_successfully(f"fit part_*.nc {FIXED_SETTINGS} --forcing 0,1,2 -o out.nc")
    trajectories = [consecutive_files[start : start + 100] for start in (0, 100, 200)]
    expected = cc.load("out.nc").settings.fit(trajectories, forcing=[0, 1, 2])
    assert_same_forecast("out.nc", expected, consecutive_files, forcing=1)


def test_a_forcing_glob_is_joined_like_the_data(run_successfully, consecutive_files):
    forcing = np.sin(consecutive_files.time).rename("wind")
    for index in range(3):
        forcing[100 * index : 100 * (index + 1)].to_netcdf(f"wind_{index}.nc")
    run_successfully(f"fit part_*.nc {FIXED_SETTINGS} --forcing wind_*.nc -o out.nc")
    expected = cc.load("out.nc").settings.fit(consecutive_files, forcing=forcing)
    assert_same_forecast("out.nc", expected, consecutive_files[:200], forcing={"forcing": forcing})


def test_forecast_and_compare_accept_globs(run_successfully, consecutive_files):
    run_successfully("forecast small.nc --history part_[01].nc --steps 20 -o out.nc")
    expected = cc.load("small.nc").forecast(consecutive_files[:200], 20)
    xr.testing.assert_equal(cc.open_data("out.nc"), expected)
    assert "Valid time" in run_successfully("compare part_*.nc out.nc")


def test_no_check_spacing_accepts_another_spacing(run_cli, consecutive_files):
    history = consecutive_files.assign_coords(x=2 * consecutive_files.x)
    cc.save_data(history, "wide.nc")
    command_line = "forecast small.nc --history wide.nc --steps 5 -o out.nc"
    status, output = run_cli(command_line)
    assert (status, "spacing" in output.splitlines()[-1]) == (1, True)
    assert run_cli(f"{command_line} --no-check-spacing")[0] == 0
    expected = cc.load("small.nc").forecast(history, 5, check_spacing=False)
    xr.testing.assert_equal(cc.open_data("out.nc"), expected)


@pytest.mark.filterwarnings("ignore::chaoscast.errors.ChaoscastWarning")
def test_dt_resamples_uneven_times(run_successfully):
    times = np.cumsum(np.random.default_rng(0).uniform(0.05, 0.15, 400))
    pd.DataFrame({"time": times, "u": np.sin(times)}).to_csv("uneven.csv", index=False)
    run_successfully(f"fit uneven.csv --dt 0.1 {FIXED_SETTINGS} -o out.nc")
    assert cc.load("out.nc").dt == pytest.approx(0.1)


def test_fit_has_an_option_without_a_default_for_every_setting():
    options = typer.main.get_command(app).commands["fit"].params
    defaults = {option.name: option.default for option in options}
    assert all(defaults[field.name] is None for field in fields(cc.ESN))


def test_version_and_help(run_successfully):
    assert run_successfully("--version").strip() == cc.__version__
    assert "length-jump" in run_successfully("reproduce --list")
    help_text = run_successfully("fit --help")
    assert all(name in help_text for name in ("xlsx", "Parquet", "gzip"))


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("fit missing.nc -o out.nc", "missing.nc: there is no such file"),
        ("fit missing_*.nc -o out.nc", "missing_*.nc: there is no such file"),
        ("fit text.nc -o out.nc", "text.nc: not a valid NetCDF file"),
        ("fit inf.nc -o out.nc", "inf.nc holds inf at row 4"),
        ("fit three.npy -o out.nc", "name its axes"),
        ("fit history.nc --size 1000000 -o out.nc", "GB of memory"),
        ("fit history.nc --leak 2 -o out.nc", "leak must be at most 1"),
        ("fit history.nc -o ./history.nc", "also an input"),
        ("fit hist*.nc -o history.nc", "also an input"),
        ("fit history.nc -o nowhere/out.nc", "directory does not exist"),
        ("fit history.nc --tiling single --halo 2 -o out.nc", "takes no"),
        ("fit history.nc --forcing 1 --forcing 2 -o out.nc", "repeats the name 'forcing'"),
        ("forecast model.nc --history coarse.nc --steps 5 -o out.nc", "dt 0.5"),
        ("forecast model.nc --history one.npy --steps 5 -o out.nc", "cold start"),
        ("forecast model.nc --history history.nc --steps 5 -o out.txt", "must end in"),
        ("forecast model.nc --history history.nc --steps 10000000000000 -o out.nc", "GB is free"),
        ("forecast history.nc --history history.nc --steps 5 -o out.nc", "not a chaoscast model"),
        ("transfer model.nc history.nc -o model.nc", "also an input"),
        ("track model.nc history.nc --forcing 1,2 -o out.nc", "--forcing has 2 values"),
        ("compare history.nc coarse.nc -o out.txt", "must end in .html or .json"),
        ("simulate --steps 5 --system lorenz63 --length 3 -o out.nc", "lorenz63 has no length"),
        ("simulate --steps 2000 --length 200 --points 32 -o out.nc", "simulation diverged"),
        ("demo -o out.doc", "extension of --output"),
        ("info text.nc", "truncated, damaged or not a chaoscast model"),
    ],
)
def test_an_error_is_one_line_and_modifies_no_file(
    run_cli, input_files, tmp_path, command_line, message
):
    original_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, output = run_cli(command_line)
    assert status == 1
    assert output.splitlines()[-1].startswith("error: ")
    assert message in output.splitlines()[-1]
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_contents


@pytest.mark.filterwarnings("always::chaoscast.errors.DivergenceWarning")
def test_divergence_exits_with_status_3(run_cli, input_files, shared_model):
    destabilize_model(shared_model).save("unstable.nc")
    status, output = run_cli("forecast unstable.nc --history history.nc --steps 200 -o out.npy")
    assert status == 3
    assert "warning: 1 of 1 forecasts diverged" in output
    assert np.isnan(np.load("out.npy")[-1]).all()


def test_importing_the_commands_loads_no_heavy_library():
    code = (
        "import sys, chaoscast, chaoscast.cli.commands;"
        "assert not {'numba', 'xarray', 'matplotlib', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("ridge", [1.0, 1e30], ids=["residual", "linear"])
def test_commands_run_a_base_model(run_successfully, consecutive_files, ridge):
    options = f"{FIXED_SETTINGS} --ridge {ridge} --linear --component-count 5 --trend --periods 9"
    run_successfully(f"fit part_0.nc {options} -o model.nc")
    first, second = consecutive_files[:100], consecutive_files[100:200]
    model = cc.load("model.nc").settings.fit(first)
    assert (model.settings.periods, model.settings.trend) == ((9,), True)
    assert_same_forecast("model.nc", model, first)
    output = run_successfully("info model.nc")
    assert "autoregression of 5 leading components" in output
    assert ("predicts its residual" in output) == (ridge == 1)
    run_successfully("forecast model.nc --history part_0.nc --steps 5 -o forecast.nc")
    np.testing.assert_array_equal(cc.open_data("forecast.nc"), model.forecast(first, 5))
    run_successfully("transfer model.nc part_1.nc --alpha 1 -o adapted.nc")
    assert_same_forecast("adapted.nc", model.transfer(second, 1), second)
    run_successfully("track model.nc part_1.nc -o tracked.nc")
    (tracker := model.online()).update(second)
    assert_same_forecast("tracked.nc", tracker.model, second)
