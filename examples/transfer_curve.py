"""Fit Kuramoto-Sivashinsky, transfer to dispersion, and plot valid time against data size."""

from matplotlib.figure import Figure

import chaoscast as cc
from chaoscast.experiments import presets

# Fixed settings skip the search; cc.ESN() would select more accurate ones.
esn = presets.PATHAK_SHARED.but(
    size=300, spectral_radius=0.05, bias=0.3, input_layout="local", input_width=5, input_scale=0.2
).but(passthrough=True, noise=1e-3, ridge=1e-8, tiling=cc.Tiling(8, 14, True, "periodic"))
model = esn.fit(cc.KS(length=44, points=128).simulate(1500))

new_data = cc.KS(length=44, points=128, dispersion=0.04).simulate(2500)
curve = model.transfer_curve(new_data, amounts=[40, 80, 200, 800], steps=300, starts=8)
print(curve)

figure = Figure((6, 4), layout="constrained")
cc.plot_transfer_curve(curve, figure.subplots())
cc.save_figure(figure, "transfer-curve.png")
