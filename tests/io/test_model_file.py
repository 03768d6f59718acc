"""Saving and loading models, and rejecting damaged files."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import xarray as xr
from designs import SMALL, TILINGS, replace_result

import chaoscast as cc
from chaoscast.backends.cpu import quantization
from chaoscast.io import atomic, model_file
from chaoscast.models.parameters import Quantization
from chaoscast.tuning.validation import Validation

MODEL_DIRECTORY = Path(__file__).parents[1] / "saved_models"


@pytest.fixture
def model_path(ks, tmp_path):
    SMALL.fit(ks[0, :200]).save(tmp_path / "model.nc")
    return tmp_path / "model.nc"


def read_description(path):
    with netCDF4.Dataset(path) as file:
        return json.loads(file.description)


def write_description(path, description):
    """Replace the description, with a valid checksum."""
    with netCDF4.Dataset(path, "a") as file:
        file.description = json.dumps(description)
        arrays = {name: variable[...] for name, variable in file.variables.items()}
        file.checksum = model_file.compute_checksum(file.description, arrays)


def read_parameters(path):
    return model_file.read_model(path).result.models[0]


@pytest.mark.parametrize("tiling", TILINGS.values(), ids=TILINGS)
@pytest.mark.parametrize("layout", ["dense", "block"])
def test_a_loaded_model_equals_the_saved_one(ks, tmp_path, tiling, layout):
    esn = SMALL.but(precision="single", normalize=True, noise=1e-3)
    model = esn.but(tiling=tiling, input_layout=layout).fit(ks[0, :500])
    model.save(tmp_path / "model.nc")
    loaded = cc.load(tmp_path / "model.nc")
    assert (loaded.settings, loaded.describe()) == (model.settings, model.describe())
    xr.testing.assert_identical(loaded.forecast(ks[1], 9), model.forecast(ks[1], 9))
    forecasts = [x.transfer(ks[2, :99], 0.1).forecast(ks[1], 9) for x in (loaded, model)]
    xr.testing.assert_identical(*forecasts)


def test_a_quantization_is_stored_and_not_inferred(ks, tmp_path, monkeypatch):
    path = tmp_path / "model.nc"
    with monkeypatch.context() as patch:
        patch.setattr(quantization, "MIN_WEIGHTS", 2**10)
        SMALL.but(precision="single", bounded=True).fit(ks[0, :500]).save(path)
    # At the default threshold, inference would find no quantization for so small a readout.
    description = read_description(path)
    assert description["quantizations"] == [[32767, 0, False]]
    assert read_parameters(path).quantization == Quantization(32767, 0, False)

    monkeypatch.setattr(quantization, "MIN_WEIGHTS", 2**10)
    write_description(path, description | {"quantizations": [None]})
    assert read_parameters(path).quantization is None


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("quantized-int16", Quantization(32767, 0, False)),
        ("quantized-int8", Quantization(127, 64, True)),
        ("single", None),
    ],
)
def test_the_quantization_of_format_1_is_migrated(tmp_path, name, expected):
    old_path, new_path = MODEL_DIRECTORY / f"format-1-{name}.nc", tmp_path / "model.nc"
    assert "quantizations" not in read_description(old_path)
    assert read_parameters(old_path).quantization == expected
    cc.load(old_path).save(new_path)
    assert read_description(new_path)["quantizations"] == [expected and list(expected)]
    assert read_parameters(new_path).quantization == expected


CONCURRENT_SCRIPT = """
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import chaoscast as cc

model, history = cc.load("model.nc"), np.random.default_rng(0).normal(size=(20, 64))
expected = model.forecast(history, 1)


def save_and_load(index):
    for _ in range(15):
        for path in (f"copy-{index}.nc", "model.nc"):
            model.save(path)
            np.testing.assert_array_equal(cc.load(path).forecast(history, 1), expected)


sys.setswitchinterval(1e-5)
with ThreadPoolExecutor(4) as executor:
    list(executor.map(save_and_load, range(4)))
"""


def test_threads_save_and_load_separate_and_shared_paths(model_path):
    """It runs in a subprocess, because the failure is a segfault."""
    command, directory = [sys.executable, "-c", CONCURRENT_SCRIPT], model_path.parent
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert len(list(directory.iterdir())) == 5  # no temporary file remains


def test_a_truncated_file_is_rejected(model_path):
    content, path = model_path.read_bytes(), model_path.with_name("damaged.nc")
    for length in np.linspace(0, len(content) - 1, 25).astype(int):
        path.write_bytes(content[:length])
        with pytest.raises(cc.ChaoscastError, match=r"damaged\.nc.*(truncated|empty)"):
            cc.load(path)


def test_a_flipped_bit_is_rejected_or_has_no_effect(ks, model_path):
    content, expected = model_path.read_bytes(), cc.load(model_path).forecast(ks[1], 2)
    rejected_count = 0
    for offset in np.random.default_rng(0).integers(len(content), size=60):
        damaged, path = bytearray(content), model_path.with_name(f"damaged-{offset}.nc")
        damaged[offset] ^= 0x10
        path.write_bytes(damaged)
        try:
            xr.testing.assert_identical(cc.load(path).forecast(ks[1], 2), expected)
        except cc.ChaoscastError:
            rejected_count += 1
    assert rejected_count > 40


def test_a_newer_format_is_rejected(model_path):
    with netCDF4.Dataset(model_path, "a") as file:
        file.chaoscast_format = model_file.FORMAT_VERSION + 1
    with pytest.raises(cc.ChaoscastError, match=r"newer.*upgrade"):
        cc.load(model_path)


@pytest.mark.parametrize("change", ["index", "size", "shape", "unset"])
def test_inconsistent_contents_are_rejected_despite_a_valid_checksum(model_path, change):
    description = read_description(model_path)
    if change == "index":
        with netCDF4.Dataset(model_path, "a") as file:
            file["link_starts"][0, 0, 0] = 10**9
    elif change == "size":
        description["settings"]["size"] += 1
    elif change == "shape":
        description["shape"] = [10**15]
    else:
        description["settings"]["leak"] = None
    write_description(model_path, description)
    with pytest.raises(cc.ChaoscastError, match=r"damaged|no value") as info:
        cc.load(model_path)
    assert "its checksum" not in str(info.value)


def iterate_key_paths(tree, key_path=()):
    yield key_path
    if isinstance(tree, dict | list):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield from iterate_key_paths(tree[key], (*key_path, key))


def test_any_change_to_the_description_is_rejected_or_harmless(ks, tmp_path):
    path, rng = tmp_path / "model.nc", np.random.default_rng(0)
    history = ks[0, :80].where(ks.x > 0)
    esn = SMALL.but(size=20, tiling=TILINGS["shared"], reservoirs=2, normalize=True)
    model = esn.fit(history, forcing=np.sin(np.arange(80)))
    validation = Validation(9, 4, 10, {"model": (0.1, 0.5)}, True, True, True, 5000, True)
    replace_result(model, validation=validation).save(path)
    original = json.dumps(read_description(path))
    values = [None, -1, 0, 3, 10**30, 1e300, float("nan"), "x", [], [1, 2], {}, True]
    key_paths, rejected_count = list(iterate_key_paths(json.loads(original)))[1:], 0
    for *parent_keys, last_key in key_paths * 2:
        description = node = json.loads(original)
        for key in parent_keys:
            node = node[key]
        node[last_key] = values[rng.integers(len(values))]
        write_description(path, description)
        try:
            with warnings.catch_warnings(action="ignore"):
                model = cc.load(path)
                assert model.describe()
                assert model.forecast(history, 2, forcing=0.0).shape == (2, 64)
        except cc.ChaoscastError:
            rejected_count += 1
    assert rejected_count > len(key_paths)


def test_data_files_and_model_files_are_distinguished(ks, model_path):
    cc.save_data(ks[0, :5], model_path.with_name("data.nc"))
    with pytest.raises(cc.ChaoscastError, match="not a chaoscast model"):
        cc.load(model_path.with_name("data.nc"))
    with pytest.raises(cc.ChaoscastError, match="a model, not data"):
        cc.open_data(model_path)


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt),
        (OSError(28, "No space left on device"), cc.ChaoscastError),
    ],
)
def test_a_failed_write_preserves_the_old_file(model_path, error, expected_type):
    content = model_path.read_bytes()
    with pytest.raises(expected_type), atomic.replace_atomically(model_path) as temporary_path:
        temporary_path.write_bytes(b"partial")
        raise error
    assert model_path.read_bytes() == content
    assert list(model_path.parent.iterdir()) == [model_path]
