"""Time the paper's fit on single-threaded Dask workers, and on as many local threads.

The workers read the data from a NetCDF file, and the local fit has it in memory.
"""

import argparse
import os
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

# These halve the speed of BLAS, which reads them when NumPy is imported.
for variable_name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable_name, None)

import cloudpickle  # noqa: E402
import numpy as np  # noqa: E402
from common import print_table, simulate_cached  # noqa: E402
from distributed import Client, LocalCluster, get_task_stream  # noqa: E402

import chaoscast as cc  # noqa: E402
from chaoscast.experiments import presets  # noqa: E402
from chaoscast.runtime.cluster import Cluster  # noqa: E402

PAPER_ESN = presets.TRANSFER_PAPER_WITH_NOISE
PROJECTED_WORKER_COUNT = 64
NETWORK_BANDWIDTH = 1.25e9  # bytes per second
LOOPBACK_ADDRESSES = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
}


class TaskRound(NamedTuple):
    """One call of ``Cluster.map`` or ``Cluster.map_sum``. The byte counts are per task."""

    function_name: str
    input_bytes: int
    output_bytes: int
    seconds: float


def compile_kernels(data: Any, client: Client | None) -> None:
    PAPER_ESN.but(size=2100, solver="iterative").fit(data[0, :6000], client=client)


def time_fit(data: Any, client: Client | None) -> tuple[cc.Model, float]:
    start_time = time.perf_counter()
    return PAPER_ESN.fit(data, client=client), time.perf_counter() - start_time


def trace_fit(data: Any, client: Client) -> tuple[cc.Model, float, list[TaskRound]]:
    """Return the model, the seconds and the rounds of tasks of a fit on the cluster."""
    rounds = []

    def wrap_method(method: Callable[..., Any]) -> Callable[..., Any]:
        def record_round(
            self: Cluster, function: Any, items: Any, *args: Any, **kwargs: Any
        ) -> Any:
            # A ScatteredValue that has a future is on the cluster already, and is not sent again.
            input_bytes = sum(
                len(cloudpickle.dumps(getattr(item, "value", item)))
                for item in (function, *items[:1])
                if not getattr(item, "future", None)
            )
            start_time = time.perf_counter()
            result = method(self, function, items, *args, **kwargs)
            seconds = time.perf_counter() - start_time
            output = result if isinstance(result, tuple) else result[0]
            arrays = output if isinstance(output, tuple) else [output]
            output_bytes = sum(np.asarray(array).nbytes for array in arrays)
            function = getattr(function, "value", function)
            name = getattr(function, "func", function).__name__.strip("_")
            rounds.append(TaskRound(name, input_bytes, output_bytes, seconds))
            return result

        return record_round

    with mock.patch.multiple(
        Cluster, map=wrap_method(Cluster.map), map_sum=wrap_method(Cluster.map_sum)
    ):
        return *time_fit(data, client), rounds


def print_rounds(rounds: list[TaskRound]) -> None:
    rounds_by_name = defaultdict(list)
    for task_round in rounds:
        rounds_by_name[task_round.function_name].append(task_round)
    rows = [
        [
            name,
            len(group),
            f"{group[0].input_bytes / 1e6:.3f}",
            f"{group[0].output_bytes / 1e6:.3f}",
            f"{sum(task_round.seconds for task_round in group):.1f}",
        ]
        for name, group in rounds_by_name.items()
    ]
    print_table(["task", "rounds", "MB to each task", "MB from each", "seconds in all"], rows)


def print_projection(rounds: list[TaskRound], cluster_seconds: float, worker_count: int) -> None:
    """Assume that tasks scale linearly, inputs are sent serially, and reductions have fan-in 4."""
    parallel_seconds = sum(task_round.seconds for task_round in rounds)
    reduction_transfer_count = 3 * np.log(PROJECTED_WORKER_COUNT) / np.log(4) + 1
    transferred_bytes = sum(
        reduction_transfer_count * task_round.output_bytes
        + PROJECTED_WORKER_COUNT * task_round.input_bytes
        for task_round in rounds
    )
    client_seconds = cluster_seconds - parallel_seconds
    task_seconds = parallel_seconds * worker_count / PROJECTED_WORKER_COUNT
    transfer_seconds = transferred_bytes / NETWORK_BANDWIDTH
    print(
        f"Projected on {PROJECTED_WORKER_COUNT} workers: "
        f"{client_seconds + task_seconds + transfer_seconds:.1f} s, of which {client_seconds:.1f} "
        f"on the client, {task_seconds:.1f} in tasks and {transfer_seconds:.1f} in transfers."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--trajectories", type=int, default=20, help="each of 40,000 samples")
    options = parser.parse_args()
    system = presets.transfer_paper_system(22)
    data = simulate_cached(system, 40_000, trajectories=options.trajectories)
    with (
        LocalCluster(options.workers, threads_per_worker=1, **LOOPBACK_ADDRESSES) as cluster,
        Client(cluster) as client,
        get_task_stream(client) as task_stream,
    ):
        compile_kernels(data, client)
        cluster_model, cluster_seconds, rounds = trace_fit(data, client)
    with cc.use_threads(options.workers):
        compile_kernels(data.load(), None)
        local_model, local_seconds = time_fit(data, None)
    histories = [data.values[0, row - 20 : row] for row in range(1000, 39_000, 100)]
    cluster_predictions, local_predictions = (
        np.array(model.forecast(histories, 1))[:, 0] for model in (cluster_model, local_model)
    )
    error = (local_predictions - data.values[0, 1000:39_000:100]).std()
    difference = (cluster_predictions - local_predictions).std()
    print(
        f"Local {local_seconds:.1f} s, cluster {cluster_seconds:.1f} s in {len(task_stream.data)} "
        f"tasks: {local_seconds / cluster_seconds:.0%} of the speed."
    )
    print(f"Predictions differ by {difference / error:.1%} of their error.")
    print_rounds(rounds)
    print_projection(rounds, cluster_seconds, options.workers)


if __name__ == "__main__":
    main()
