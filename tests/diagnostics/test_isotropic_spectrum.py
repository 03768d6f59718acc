import numpy as np
import pytest
import xarray as xr

import chaoscast as cc

NOISE = np.random.default_rng(0).normal(size=(2, 300, 12, 12))


@pytest.mark.parametrize(
    ("shape", "spacing", "mode", "shell"),
    [
        ((16, 16), (0.5, 0.5), (3, 4), 5),
        ((16, 15), (1.0, 2.0), (-4, 0), 4),
        ((12, 48), (1.0, 0.5), (3, 8), 5),
        ((8, 8, 8), (1.0, 1.0, 1.0), (2, -1, 2), 3),
    ],
)
def test_plane_wave_lies_in_the_shell_of_its_wavenumber(shape, spacing, mode, shell):
    phase = np.tensordot(2 * np.pi * np.divide(mode, shape), np.indices(shape), 1)
    wave = 2 * np.cos(np.add.outer(np.arange(40), phase))
    dims = ["time", *"zyx"[-len(shape) :]]
    spectrum = cc.power_spectrum(wave, isotropic=True, dims=dims, spacing=spacing)
    np.testing.assert_allclose(spectrum.energy, 2 * np.eye(len(spectrum.energy))[shell], atol=1e-12)
    wavenumber = 2 * np.pi * np.linalg.norm(np.divide(mode, shape) / spacing)
    assert spectrum.wavenumber[shell] == pytest.approx(wavenumber)


@pytest.mark.parametrize("width", [11, 12])
def test_shells_sum_to_the_mean_square(width):
    data = NOISE[0, :, :, :width] + 1
    spectrum = cc.power_spectrum(data, isotropic=True, dims=("time", "y", "x"))
    assert [spectrum.total, spectrum.energy.sum()] == pytest.approx([np.mean(data**2)] * 2)
    assert spectrum.wavenumber is None


def test_compare_detects_an_error_that_the_last_axis_does_not_show():
    def compare_with_truth(forecast):
        comparison = cc.compare(NOISE[0], forecast, dims=("time", "y", "x"))
        return {row.name.split(",")[0]: row for row in comparison.sections[0].rows}

    correlated = (NOISE[1] + np.roll(NOISE[1], 1, axis=1)) / np.sqrt(2)
    rows = compare_with_truth(correlated)
    assert rows["spectrum error"].verdict != "differs"
    assert rows["isotropic spectrum error"].verdict == "differs"
    assert compare_with_truth(NOISE[1])["isotropic spectrum error"].verdict == "matches"


@pytest.mark.parametrize(
    ("coords", "mask", "message"),
    [
        ({"y": np.arange(12.0) ** 2, "x": range(12)}, 1, "coordinate y"),
        ({"lat": np.arange(12.0), "lon": np.arange(12.0)}, 1, "coordinate lat"),
        ({"y": range(12), "x": range(12)}, np.where(np.eye(12, k=11), np.nan, 1), "masked"),
    ],
)
def test_other_grids_have_no_isotropic_spectrum(coords, mask, message):
    data = xr.DataArray(NOISE[0] * mask, coords, ["time", *coords])
    with pytest.raises(cc.ChaoscastError, match=message):
        cc.power_spectrum(data, isotropic=True)
    assert cc.compare(data, data).sections[0].isotropic_spectra == ()
