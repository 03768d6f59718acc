"""Fast, stable echo state network emulators of chaotic fields."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.7.0"

if TYPE_CHECKING:
    from chaoscast.api.equation import Tendency
    from chaoscast.api.lyapunov import lyapunov_spectrum
    from chaoscast.api.model import ESN, Model, load
    from chaoscast.api.state import State
    from chaoscast.api.tracker import Tracker
    from chaoscast.diagnostics.correlations import space_correlation, time_correlation
    from chaoscast.diagnostics.dimension import correlation_dimension
    from chaoscast.diagnostics.distribution import value_distribution
    from chaoscast.diagnostics.ensemble_scores import ensemble_scores
    from chaoscast.diagnostics.regimes import find_regimes
    from chaoscast.diagnostics.spectrum import power_spectrum
    from chaoscast.diagnostics.valid_time import valid_time
    from chaoscast.errors import ChaoscastError, ChaoscastWarning, DivergenceWarning
    from chaoscast.geometry.tiling import Tiling
    from chaoscast.io.data_files import open_data
    from chaoscast.io.data_writing import save_data
    from chaoscast.io.filter_state_file import load_filter_state
    from chaoscast.plotting.assimilation import plot_assimilation
    from chaoscast.plotting.comparison import compare
    from chaoscast.plotting.drawing import plot_curve, plot_field, plot_map, save_figure
    from chaoscast.plotting.plots import (
        plot_correlation,
        plot_dimension,
        plot_distribution,
        plot_ensemble,
        plot_error_growth,
        plot_evaluation,
        plot_lyapunov,
        plot_regimes,
        plot_spectrum,
        plot_transfer_curve,
    )
    from chaoscast.runtime.threads import use_threads
    from chaoscast.systems.ginzburg_landau import GinzburgLandau
    from chaoscast.systems.kolmogorov import Kolmogorov
    from chaoscast.systems.ks import KS
    from chaoscast.systems.lorenz import Lorenz63, Lorenz96
    from chaoscast.systems.system import System

# Names load on first use, so that importing the package does not import Numba or xarray.
_MODULES = {
    "geometry.tiling": ["Tiling"],
    "errors": ["ChaoscastError", "ChaoscastWarning", "DivergenceWarning"],
    "api.equation": ["Tendency"],
    "api.lyapunov": ["lyapunov_spectrum"],
    "io.data_files": ["open_data"],
    "io.data_writing": ["save_data"],
    "io.filter_state_file": ["load_filter_state"],
    "plotting.assimilation": ["plot_assimilation"],
    "api.model": ["ESN", "Model", "load"],
    "api.tracker": ["Tracker"],
    "api.state": ["State"],
    "diagnostics.ensemble_scores": ["ensemble_scores"],
    "plotting.comparison": ["compare"],
    "plotting.drawing": ["plot_curve", "plot_field", "plot_map", "save_figure"],
    "plotting.plots": [
        *("plot_correlation", "plot_dimension", "plot_distribution", "plot_error_growth"),
        *("plot_evaluation", "plot_lyapunov", "plot_regimes", "plot_spectrum"),
        *("plot_ensemble", "plot_transfer_curve"),
    ],
    "runtime.threads": ["use_threads"],
    "diagnostics.correlations": ["space_correlation", "time_correlation"],
    "diagnostics.dimension": ["correlation_dimension"],
    "diagnostics.distribution": ["value_distribution"],
    "diagnostics.regimes": ["find_regimes"],
    "diagnostics.spectrum": ["power_spectrum"],
    "diagnostics.valid_time": ["valid_time"],
    "systems.ginzburg_landau": ["GinzburgLandau"],
    "systems.kolmogorov": ["Kolmogorov"],
    "systems.ks": ["KS"],
    "systems.lorenz": ["Lorenz63", "Lorenz96"],
    "systems.system": ["System"],
}
__all__ = sorted(name for names in _MODULES.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
