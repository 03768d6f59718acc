"""Readouts in a low-rank basis, and closed loops that feed back only its leading vectors."""

import numpy as np
import pytest
from designs import GOOD_SINGLE, SMALL, get_parameters, get_record, replace_parameters
from oracle import Oracle

import chaoscast as cc

LARGE = GOOD_SINGLE.but(size=1800, input_scale=0.01, ridge=1e-6)


@pytest.fixture(scope="module")
def data():
    return cc.KS(22, 128).simulate(9000).values


def get_basis_rank(model):
    return get_parameters(model).basis.shape[1]


@pytest.mark.parametrize("has_options", [False, True])
def test_a_low_rank_fit_and_transfer_match_the_oracle(data, has_options):
    data = data[:1500]
    flags = dict.fromkeys(("passthrough", "normalize", "conserve_mean", "reflection"), has_options)
    model = SMALL.but(size=1100, ridge=1e-2, precision="single", **flags).fit(data)
    assert get_basis_rank(model) < 50
    oracle = Oracle(model, [data]).fit([data])
    np.testing.assert_allclose(model.forecast(data, 8), oracle.forecast(data, 8), atol=1e-4)

    new_data = cc.KS(29, 128).simulate(400).values
    adapted = model.transfer(new_data, 1e-2)
    assert get_basis_rank(adapted) > get_basis_rank(model)
    oracle.settings = adapted.settings
    expected = oracle.transfer([new_data], 1e-2).forecast(new_data, 8)
    np.testing.assert_allclose(adapted.forecast(new_data, 8), expected, atol=1e-4)


def test_noisy_data_has_no_basis(ks):
    noisy = ks.values[0] + 1e-5 * np.random.default_rng(0).normal(size=ks.shape[1:])
    esn = SMALL.but(precision="single")
    assert get_parameters(esn.fit(ks.values[0])).basis is not None
    assert get_parameters(esn.fit(noisy)).basis is None


@pytest.mark.parametrize("has_options", [False, True])
def test_truncation_changes_forecasts_by_far_less_than_their_error(data, has_options):
    model = LARGE.but(passthrough=has_options, conserve_mean=has_options).fit(data[:6000])
    assert get_parameters(model).input_rank < get_basis_rank(model) - 4
    starts = np.arange(6020, 8900, 40)
    histories = [data[start - 20 : start] for start in starts]
    truncated = np.array(model.forecast(histories, 40))
    full = np.array(replace_parameters(model, input_rank=None).forecast(histories, 40))
    for lead in (1, 39):
        change, error = truncated[:, lead] - full[:, lead], full[:, lead] - data[starts + lead]
        assert 0 < change.std() < 0.1 * error.std()
    # The modes that are not fed back are still predicted.
    spectra = (np.abs(np.fft.rfft(x)[..., 1:19]).mean(axis=(0, 1)) for x in (truncated, full))
    np.testing.assert_allclose(*spectra, rtol=0.01)
    np.testing.assert_array_equal(model.forecast(histories[3], 40), truncated[3])
    noise = 0.03 * np.random.default_rng(0).normal(size=(len(starts), 1, 128))
    assert np.isfinite(model.forecast(list(np.array(histories) + noise), 300)).all()


def test_a_model_trained_without_noise_is_not_truncated(data):
    parameters = get_parameters(LARGE.but(noise=0.0, ridge=1e-2).fit(data[:500]))
    assert parameters.basis is not None
    assert parameters.input_rank is None


def test_the_input_rank_is_saved_and_a_transfer_selects_a_new_one(data, tmp_path):
    model = LARGE.but(reservoirs=2).fit(data[:3000])
    model.save(tmp_path / "model.nc")
    loaded = cc.load(tmp_path / "model.nc")
    ranks, loaded_ranks = (
        [parameters.input_rank for parameters in get_record(x).result.models]
        for x in (model, loaded)
    )
    assert loaded_ranks == ranks
    assert all(0 < rank < get_basis_rank(model) for rank in ranks)
    np.testing.assert_array_equal(loaded.forecast(data, 30), model.forecast(data, 30))
    adapted = model.transfer(cc.KS(36, 128).simulate(3000).values, 1e-3)
    assert get_basis_rank(model) <= get_parameters(adapted).input_rank < get_basis_rank(adapted)
