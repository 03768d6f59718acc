"""Compare Lyapunov spectra of equations, and of a default model, with published values."""

from typing import Any

import numpy as np
from common import print_table

import chaoscast as cc

# Cvitanović, Davidchack and Siminos
KS_22_EXPONENTS = [0.048, 0, 0, -0.003, -0.189, -0.256, -0.290, -0.310]
# Edson and others
KS_100_EXPONENTS = [0.088, 0.082, 0.070, 0.061, 0.048, 0.041, 0.033, 0.028]
LORENZ_63_EXPONENTS = [0.9056, 0, -14.57]


def build_row(
    name: str, spectrum: Any, published_exponents: list[float], published_dimension: float
) -> list[str]:
    exponents = spectrum.exponents[: len(published_exponents)]
    return [
        name,
        ", ".join(f"{exponent:.3f}" for exponent in exponents),
        f"{np.abs(exponents - published_exponents).max():.3f}",
        f"{spectrum.kaplan_yorke:.2f} ({published_dimension})",
    ]


def main() -> None:
    data = cc.KS().simulate(20_000, seed=10)
    ks_22_spectrum = cc.lyapunov_spectrum(cc.KS(), 10, 40_000)
    model_spectrum = cc.lyapunov_spectrum(cc.ESN(tendency=False).fit(data), 8, 40_000, start=data)
    ks_100_spectrum = cc.lyapunov_spectrum(cc.KS(100, 256), 30, 20_000, mean="free")
    lorenz_spectrum = cc.lyapunov_spectrum(cc.Lorenz63(), 3, 200_000, 0.02)
    rows = [
        build_row("KS 22, mean fixed", ks_22_spectrum, KS_22_EXPONENTS, 4.2),
        build_row("its default model", model_spectrum, KS_22_EXPONENTS, 4.2),
        build_row("KS 100, mean free", ks_100_spectrum, KS_100_EXPONENTS, 22.4),
        build_row("Lorenz-63", lorenz_spectrum, LORENZ_63_EXPONENTS, 2.06),
    ]
    print_table(["system", "exponents", "largest difference", "Kaplan–Yorke (published)"], rows)


if __name__ == "__main__":
    main()
