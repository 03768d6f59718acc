"""The device back end against the CPU and the oracle: on the array API, and on a GPU if present.

array-api-strict is NumPy restricted to the standard. Like CuPy, it refuses to mix its arrays with
the host's.
"""

import sys
from types import SimpleNamespace

import array_api_strict
import numpy as np
import pytest
from designs import GOOD_SINGLE, SMALL, TILINGS, destabilize_model, get_parameters, replace_result
from oracle import Oracle

import chaoscast as cc
from chaoscast.backends.cuda import features
from chaoscast.backends.cuda.device import Device, open_cuda_device
from chaoscast.training import subspace
from chaoscast.tuning.calibration import ProcessNoise


class StrictDevice(Device):
    """Counts the copies between host and device."""

    def __init__(self):
        super().__init__(array_api_strict, array_api_strict.Device("device1"))
        self.copy_count = 0

    def copy_to_device(self, values, dtype=None):
        self.copy_count += 1
        return super().copy_to_device(values, dtype)

    def copy_to_host(self, values):
        self.copy_count += 1
        return super().copy_to_host(values.to_device(array_api_strict.Device("CPU_DEVICE")))

    def capture_graph(self, run_steps):
        def run_without_copies():
            expected_count = self.copy_count
            run_steps()
            assert self.copy_count == expected_count, "a CUDA graph cannot capture a copy"

        return run_without_copies


@pytest.fixture(params=["array-api", "cuda"])
def device(request):
    if request.param == "array-api":
        yield (strict_device := StrictDevice())
        assert strict_device.copy_count, "the test did not use the device"
        return
    try:
        open_cuda_device()
    except cc.ChaoscastError as error:
        pytest.skip(str(error))
    yield "cuda"


VARIANTS = {
    "default": {},
    "block": {"input_layout": "block", "passthrough": True, "stride": 3, "normalize": True},
    "leaky": {"spectral_radius": 1.2, "leak": 0.5, "reflection": True, "conserve_mean": True},
}


@pytest.mark.parametrize("tiling", TILINGS.values(), ids=TILINGS)
@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_fit_transfer_and_forecast_match_the_cpu_and_the_oracle(ks, device, tiling, variant):
    data = [ks.values[0, :230], ks.values[1, :61], ks.values[2, :5]]
    history, new_data = ks.values[0, 500:540], [ks.values[3, :80]]
    esn = SMALL.but(tiling=tiling, **variant)
    models = {x: esn.fit(data, device=x) for x in ("cpu", device)}
    oracle = Oracle(models["cpu"], data).fit(data)
    for is_transferred in (False, True):
        if is_transferred:
            models = {x: model.transfer(new_data, 5e-3, device=x) for x, model in models.items()}
            oracle.transfer(new_data, 5e-3)
        forecasts = {x: model.forecast(history, 4, device=x) for x, model in models.items()}
        np.testing.assert_allclose(forecasts[device], forecasts["cpu"], atol=1e-8)
        for key, model in models.items():
            np.testing.assert_allclose(get_parameters(model).readout, oracle.readouts, atol=1e-7)
            np.testing.assert_allclose(forecasts[key], oracle.forecast(history, 4), atol=1e-8)


@pytest.mark.parametrize("radius", [0.1, 1.2])
def test_noise_masks_and_forcing_match_the_cpu(ks, device, radius, monkeypatch):
    monkeypatch.setattr(features, "MAX_DATA_VALUES", 131 * 65)  # several blocks
    data = ks.values[0, :400].reshape(-1, 4, 16).copy()
    data[:, 1, 3] = np.nan
    tiling = cc.Tiling((2, 5), (1, 2), True, ("fixed", "periodic"))
    esn = SMALL.but(tiling=tiling, noise=0.05, spectral_radius=radius, bounded=True, shifts=2)
    options = {"dims": ("time", "y", "x"), "forcing": np.sin(np.arange(700.0))}
    cpu_model, device_model = esn.fit(data, **options), esn.fit(data, **options, device=device)
    np.testing.assert_allclose(
        get_parameters(device_model).readout, get_parameters(cpu_model).readout, atol=1e-7
    )
    actual = cpu_model.forecast(data, 8, **options, device=device)
    np.testing.assert_allclose(actual, cpu_model.forecast(data, 8, **options), atol=1e-9)


def test_a_long_low_rank_forecast_can_be_continued_and_saved(ks, device, tmp_path, monkeypatch):
    monkeypatch.setattr(subspace, "MIN_TRUNCATED_WEIGHTS", 0)
    model = GOOD_SINGLE.but(size=600).fit(ks[0], device=device)
    assert get_parameters(model).input_rank < get_parameters(model).basis.shape[1]
    histories = [ks.values[1, :50], ks.values[2, :50]]
    forecast = np.array(model.forecast(histories, 200, device=device))
    first, state = model.advance(histories, 70, device=device)
    np.testing.assert_array_equal(np.hstack([first, model.forecast(state, 130)]), forecast)
    model.save(tmp_path / "model.nc")
    cpu_forecast = np.array(cc.load(tmp_path / "model.nc").forecast(histories, 20))
    np.testing.assert_allclose(forecast[:, :20], cpu_forecast, atol=0.01)
    np.testing.assert_allclose(forecast[0, :10], ks.values[1, 50:60], atol=0.1)


@pytest.mark.parametrize("is_hybrid", [False, True])
def test_ensembles_match_the_cpu(ks, device, is_hybrid):
    data, physics = ks.values[0, :300], cc.KS(length=23).stepper() if is_hybrid else None
    noise = ProcessNoise(0.01 * np.random.default_rng(0).normal(size=(9, 64)))
    model = replace_result(SMALL.but(reservoirs=2).fit(data, physics=physics), process_noise=noise)
    expected = model.forecast(data, 5, members=3)
    assert not np.allclose(expected[0], expected[2], atol=1e-6)
    actual = model.forecast(data, 5, members=3, device=device)
    np.testing.assert_allclose(actual, expected, atol=1e-8)


def test_divergence_is_reported(ks, shared_model, device):
    with pytest.warns(cc.DivergenceWarning, match="member 0"):
        forecast = destabilize_model(shared_model).forecast(ks.values[0, :50], 300, device=device)
    assert np.isfinite(forecast[0]).all()
    assert np.isnan(forecast[-1]).all()


def test_fit_transfer_and_forecast_each_use_the_device(trajectories):
    devices = [StrictDevice() for _ in range(3)]
    model = SMALL.fit(trajectories, device=devices[0])
    model.transfer(trajectories, 1.0, device=devices[1])
    model.forecast(trajectories[0], 3, device=devices[2])
    assert all(device.copy_count for device in devices)


def test_a_missing_gpu_is_an_error_and_not_a_fallback(trajectories, monkeypatch):
    def raise_driver_error():
        raise RuntimeError("cudaErrorInsufficientDriver")

    model, runtime = SMALL.fit(trajectories), SimpleNamespace(getDeviceCount=raise_driver_error)
    mock_cupy = SimpleNamespace(cuda=SimpleNamespace(runtime=runtime))
    for cupy, message in ((None, "needs CuPy"), (mock_cupy, "no usable GPU.*Driver")):
        monkeypatch.setitem(sys.modules, "cupy", cupy)
        for call in (
            lambda: SMALL.fit(trajectories, device="cuda"),
            lambda: model.transfer(trajectories, 1.0, device="cuda"),
            lambda: model.forecast(trajectories[0], 1, device="cuda"),
        ):
            with pytest.raises(cc.ChaoscastError, match=message):
                call()
    with pytest.raises(cc.ChaoscastError, match="one of cpu, cuda"):
        SMALL.fit(trajectories, device="gpu")


@pytest.mark.parametrize("tiling", TILINGS.values(), ids=TILINGS)
def test_a_residual_reservoir_equals_the_cpu_one(ks, device, tiling):
    esn = SMALL.but(linear=True, component_count=6, noise=0.01, ridge=1.0, tiling=tiling)
    data, forcing = ks[0, :200], np.sin(np.arange(200))
    actual, expected = (
        esn.fit(data, forcing=forcing, device=x).forecast(data[:50], 5, forcing=forcing, device=x)
        for x in (device, None)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-8)
