"""What the busiest worker receives in an iteration, as workers are added.

`python -m benchmarks.traffic docs/traffic.png` prints them, and draws the manual's plot.

The workers are threads of this process. The planner is told of links of 1 Gbit/s and of a scheduler that is ten times
as fast as by default, so that it treats this small matrix as it would one of ten times the size.
"""

import itertools
import logging
import sys
from collections.abc import Callable
from typing import Any

import dask
import numpy as np
import scipy.sparse
from distributed import Client
from matplotlib.figure import Figure

import spores_dask as sd
from spores_dask.models import als, pnmf

WORKERS, EXCHANGES = (2, 4, 8, 16), ("auto", "whole")
MACHINE = {"call": 12e-4, "task": 1.2e-4, "hop": 4e-4, "byte": 8e-9}
_COUNTING = {"distributed.admin.low-level-log-length": None}  # a worker then logs every transfer
_IDLE = {  # what so many workers would else do in the background
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.interval": "1h",
    "distributed.worker.memory.monitor-interval": "1h",
    "distributed.admin.tick.interval": "1s",
    "distributed.scheduler.worker-ttl": None,
}


def skewed_problem(rows: int = 100_000, columns: int = 66_000, draws: int = 1_500_000, rank: int = 32) -> Any:
    """A matrix whose rows and columns have Zipf frequencies, in random order, and a factor for each of its axes."""
    rng = np.random.default_rng(0)

    def zipf(length: int, power: float) -> np.ndarray:
        weights = rng.permutation(np.arange(1, length + 1) ** -power)
        return rng.choice(length, draws, p=weights / weights.sum())

    x = scipy.sparse.coo_array((np.ones(draws), (zipf(rows, 0.7), zipf(columns, 1.0))), (rows, columns)).tocsr()
    x.data = rng.uniform(0.1, 0.5, x.nnz)
    return x, *(rng.random((length, rank)) / rank**0.5 for length in x.shape)


def _descend(U: Any, V: Any, X: Any) -> Any:
    error = (X != 0) * (U @ V.T - X)
    return U - 1e-4 * (error @ V), V - 1e-4 * (error.T @ U)


LOOPS: dict[str, Callable[..., Any]] = {
    "ALS": lambda X, U, V: sd.iterate(als.sweep, (U, V, 0.0), (X, X.T, 0.1, 0.1, True, 10.0)),
    "PNMF": lambda X, U, V: sd.iterate(pnmf.update, (U, V.T.copy(), 0.0), (X, 0.0)),
    "gradient descent": lambda X, U, V: sd.iterate(_descend, (U, V), (X,)),
}


def counts(loop: str, workers: int, exchange: str = "auto") -> dict[str, int]:
    """The bytes that the busiest worker receives from the others in one iteration, those that all receive, the bytes
    that the plan predicts for the busiest link, and the tasks that run."""
    x, u, v = skewed_problem()
    options = {"spores.machine": MACHINE, "spores.exchange": exchange, **_COUNTING, **_IDLE}
    local = {"processes": False, "dashboard_address": "127.0.0.1:0", "memory_limit": "16 GB"}
    with (
        dask.config.set(options),
        Client(n_workers=workers, threads_per_worker=1, silence_logs=logging.ERROR, **local) as client,
    ):

        def so_far() -> np.ndarray:
            each = client.cluster.workers.values()
            return np.array([(sum(t["total"] for t in w.transfer_incoming_log), w.state.executed_count) for w in each])

        states = LOOPS[loop](sd.persist(sd.asarray(x, (x.shape[0] // 16, -1)))[0], u, v)
        next(states)
        before = so_far()
        next(states)
        received, tasks = (so_far() - before).T
        found = {"busiest": received.max(), "all": received.sum(), "predicted": states.explain().link_bytes}
        return {name: int(count) for name, count in (found | {"tasks": tasks.sum()}).items()}


class Received:
    params, param_names, unit = (list(LOOPS), [4, 16]), ("loop", "workers"), "bytes"

    def track_busiest_worker(self, loop: str, workers: int) -> int:
        return counts(loop, workers)["busiest"]


def main(path: str) -> None:
    figure = Figure((6, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "workers", "ylabel": "MB into the busiest worker, in an iteration"})
    for (n, loop), exchange in itertools.product(enumerate(LOOPS), EXCHANGES):
        rows = [counts(loop, workers, exchange) for workers in WORKERS]
        for workers, row in zip(WORKERS, rows, strict=True):
            print(f"{loop:17} {exchange:6} {workers:3} workers", row, flush=True)
        style, label = ("o-", loop) if exchange == "auto" else ("x:", f"{loop}, with whole operands")
        axes.plot(WORKERS, [row["busiest"] / 1e6 for row in rows], style, color=f"C{n}", label=label)
    axes.set_xscale("log", base=2)
    axes.set_xticks(WORKERS, list(map(str, WORKERS)))
    axes.set_ylim(0)
    axes.legend(fontsize="small")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
