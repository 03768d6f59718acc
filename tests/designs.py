"""Fully specified settings that tests share, so that no search runs."""

from dataclasses import replace

import chaoscast as cc

SMALL = cc.ESN(
    size=75,
    spectral_radius=0.4,
    degree=3,
    leak=1.0,
    bias=0.2,
    input_scale=0.1,
    input_layout="dense",
    input_width=2.0,
    features="square-even",
    passthrough=False,
    normalize=False,
    ridge=1e-3,
    noise=0.0,
    washout=6,
    stride=1,
    shifts=1,
    reflection=False,
    conserve_mean=False,
    tiling="single",
    precision="double",
)
TILINGS = {
    "single": "single",
    "separate": cc.Tiling(size=10, halo=4, shared=False, boundary="periodic"),
    "shared": cc.Tiling(size=10, halo=4, shared=True, boundary="periodic"),
}
GOOD_SHARED = SMALL.but(
    size=500,
    spectral_radius=0.1,
    bias=0.3,
    input_scale=0.2,
    input_layout="local",
    input_width=5.0,
    passthrough=True,
    normalize=True,
    ridge=1e-9,
    noise=1e-4,
    stride=None,
    shifts=None,
    reflection=True,
    conserve_mean=True,
    tiling=cc.Tiling(size=8, halo=15, shared=True, boundary="periodic"),
    precision="single",
)
GOOD_SINGLE = SMALL.but(
    size=1000, spectral_radius=0.1, input_scale=0.03, ridge=1e-7, noise=1e-3, precision="single"
)


def get_record(model):
    """The model's ModelRecord. No other test code reads a private attribute."""
    return model._record


def get_parameters(model):
    """The ModelParameters of the model's first reservoir."""
    return get_record(model).result.models[0]


def replace_result(model, **changes):
    """A copy of the model with some attributes of its FitResult replaced."""
    record = get_record(model)
    return cc.Model(replace(record, result=replace(record.result, **changes)))


def replace_parameters(model, **changes):
    """A copy of a model that has one reservoir, with some ModelParameters replaced."""
    return replace_result(model, models=(replace(get_parameters(model), **changes),))


def destabilize_model(model):
    """A copy of the model whose forecasts diverge."""
    return replace_parameters(model, readout=1.2 * get_parameters(model).readout)
