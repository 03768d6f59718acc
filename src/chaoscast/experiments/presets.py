"""The networks of the two papers, as ``ESN`` objects. Override a setting with ``but``."""

import chaoscast as cc

_BASE_ESN = cc.ESN(
    degree=3,
    leak=1.0,
    bias=0.0,
    features="square-even",
    passthrough=False,
    normalize=False,
    noise=0.0,
    stride=1,
    reflection=False,
    conserve_mean=False,
    tiling="single",
)

# Alam, Ott and Timofeyev. They do not state the degree. Without training noise this diverges.
TRANSFER_PAPER = _BASE_ESN.but(
    size=5000, spectral_radius=0.1, input_scale=0.01, input_layout="dense", ridge=5e-6, washout=4
)
TRANSFER_PAPER_WITH_NOISE = TRANSFER_PAPER.but(noise=1e-3)
TRANSFER_PAPER_ALPHA = 5e-3


def transfer_paper_system(length: float, dispersion: float = 0.0) -> cc.KS:
    """Return the transfer paper's equation: finite differences on 256 points at any length.

    Parameters
    ----------
    length : float
        Domain length L.
    dispersion : float, default 0.0
        Coefficient γ of the term u_xxx.

    Returns
    -------
    KS
        The Kuramoto-Sivashinsky system.
    """
    return cc.KS(length, 256, dispersion, "finite-difference")


# The next three were published for data scaled by 0.5, which equals halving input_scale.
_PATHAK = _BASE_ESN.but(spectral_radius=0.6, input_layout="block", ridge=1e-4, washout=32)

# The ReservoirComputing.jl tutorial: L = 22 on 64 points.
TUTORIAL = _PATHAK.but(
    size=504,
    input_scale=0.25,
    features="square-odd",
    washout=500,
    tiling=cc.Tiling(size=16, halo=4, shared=False, boundary="periodic"),
)
# Pathak and others: their parallel reservoirs, at 2.56 points per unit length.
PATHAK_PARALLEL = _PATHAK.but(
    size=5000,
    input_scale=0.5,
    tiling=cc.Tiling(size=8, halo=6, shared=False, boundary="periodic"),
)
PATHAK_SHARED = PATHAK_PARALLEL.but(
    tiling=cc.Tiling(size=8, halo=6, shared=True, boundary="periodic"), stride=None
)
# Their demonstration of one reservoir, on unscaled data: L = 22 on 64 points.
PATHAK_SINGLE = _PATHAK.but(size=2944, input_scale=0.5)
