"""Forecast Lorenz-63 with an ensemble, and plot its scores by lead time."""

from matplotlib.figure import Figure

import chaoscast as cc

training, truth = cc.Lorenz63().simulate(3000, dt=0.05, trajectories=2)
model = cc.ESN(size=100, noise=1e-3).fit(training)

starts = range(100, 2500, 200)
ensembles = model.forecast([truth[:start] for start in starts], steps=400, members=20)
scores = cc.ensemble_scores([truth] * len(starts), ensembles)
print(scores)

figure = Figure((6, 4), layout="constrained")
cc.plot_ensemble(scores, figure.subplots())
cc.save_figure(figure, "ensemble.png")
