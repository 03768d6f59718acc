"""The plot function of each result class."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import chaoscast as cc

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_plots_draw_the_data_on_the_given_axes_with_labels(ks, shared_model):
    spectrum = cc.power_spectrum(ks)
    plots = {
        cc.plot_spectrum: spectrum,
        cc.plot_field: ks,
        cc.plot_distribution: cc.value_distribution(ks),
        cc.plot_correlation: cc.time_correlation(ks),
        cc.plot_dimension: cc.correlation_dimension(ks),
        cc.plot_evaluation: shared_model.evaluate(ks[3], 50, starts=4),
        cc.plot_lyapunov: cc.lyapunov_spectrum(cc.Lorenz63(), 2, 500, 0.02),
        cc.plot_regimes: cc.find_regimes(ks),
    }
    for plot, result in plots.items():
        ax = Figure().subplots()
        assert plot(result, ax) is ax
        assert ax.has_data() and ax.get_xlabel() and ax.get_ylabel()
    plotted = cc.plot_spectrum(spectrum, Figure().subplots()).lines[0].get_ydata()
    np.testing.assert_array_equal(plotted[:10], spectrum.energy[1:11])
