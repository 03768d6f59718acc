"""Simulate one of DAPPER's cases, and time its square-root filter with the true equation.

Usage: assimilation_dapper.py lorenz96|ks SEED OUTPUT.npz, in an environment that has dapper.
"""

import importlib
import sys
import time

import dapper
import numpy as np
from dapper.da_methods import EnKF
from dapper.stats import Stats
from dapper.tools import progressbar

CASES = {"lorenz96": ("Lorenz96.sakov2008", 1.01), "ks": ("KS.bocquet2019", 1.02)}
CYCLE_COUNT, MEMBER_COUNT = 3000, 40


def main() -> None:
    (module, inflation), seed, path = CASES[sys.argv[1]], int(sys.argv[2]), sys.argv[3]
    progressbar.disable_progbar = True
    model = importlib.import_module(f"dapper.mods.{module}").HMM
    model.tseq.BurnIn, model.tseq.Ko = 0, CYCLE_COUNT - 1
    dapper.set_seed(seed + 1)  # it refuses 0
    truth, observations = model.simulate()

    def run_filter() -> tuple[EnKF, float]:
        method = EnKF("Sqrt", N=MEMBER_COUNT, infl=inflation, rot=True)
        start_time = time.process_time()
        method.assimilate(model, truth, observations, liveplots=False)
        return method, time.process_time() - start_time

    method, seconds = run_filter()
    # Its statistics are its only output, but they take much of its time.
    Stats.assess = lambda *_, **__: None
    np.savez(
        path,
        truth=truth[model.tseq.kko],
        observations=np.array(list(observations), float),
        estimate=method.stats.mu.a,
        seconds=seconds,
        bare_seconds=run_filter()[1],
    )


if __name__ == "__main__":
    main()
