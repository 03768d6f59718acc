"""Simulate, fit and forecast on Dask workers. Any Dask cluster can replace the LocalCluster."""

from distributed import Client, LocalCluster

import chaoscast as cc
from chaoscast.experiments import presets

# By default, Dask serves its dashboards on every network interface.
LOOPBACK_ADDRESSES = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
}

if __name__ == "__main__":
    with (
        LocalCluster(2, threads_per_worker=1, **LOOPBACK_ADDRESSES) as cluster,
        Client(cluster) as client,
    ):
        data = cc.KS(length=22, points=64).simulate(5000, trajectories=4, client=client)
        model = presets.TUTORIAL.but(noise=1e-3).fit(data[:2], client=client)
        forecasts = model.forecast(data[2:, :600], steps=600, client=client)
    print("Valid times:", cc.valid_time(data[2:], forecasts))
