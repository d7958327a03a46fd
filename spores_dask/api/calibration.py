"""`calibrate`: measures the cost model's constants where the plans will run."""

import statistics
import time
import uuid
from functools import partial
from typing import Any

import dask.threaded
import numpy as np
import scipy.sparse
from dask.task_spec import Task, TaskRef

from ..cluster.connections import current_client
from ..cluster.timing import timed_median
from ..runtime.threads import single_threaded_blas

_TASKS, _HOPS = 200, 20
_MOVED_BYTES, _LONG_ENOUGH = (2**21, 2**24), 0.5  # the least and the most bytes, and the seconds that suffice
_ENTRY_VISITS = 1.3  # what the model charges for each entry of a matrix times a vector
_median = partial(timed_median, settle=False)  # no two runs here share a key


def calibrate() -> dict[str, float]:
    """Measures the current cluster, or this process's threads, for a few seconds.

    Returns a value for the `spores.machine` option: `dask.config.set({"spores.machine": calibrate()})`.
    """
    client = current_client()
    get = client.get if client else dask.threaded.get

    def run(count: int, chained: bool) -> None:
        keys = [(f"calibrate-{uuid.uuid4().hex}", n) for n in range(count)]
        needs = [[TaskRef(keys[n - 1])] if chained and n else [] for n in range(count)]
        get(
            {key: Task(key, int, *refs) for key, refs in zip(keys, needs, strict=True)},
            keys[-1:] if chained else keys,
        )

    def all_to_all() -> None:
        first, second = ([(f"calibrate-{uuid.uuid4().hex}", n) for n in range(_TASKS // 2)] for _ in range(2))
        refs = list(map(TaskRef, first))
        get({key: Task(key, int) for key in first} | {key: Task(key, max, *refs) for key in second}, second)

    call = _median(lambda: run(1, False), 7)
    task = max(0.0, _median(lambda: run(_TASKS, False), 3) - call) / _TASKS
    hop = max(0.0, (_median(lambda: run(_HOPS, True), 3) - call) / _HOPS - task)
    rates = client.submit(_rates, pure=False).result() if client else _rates()
    measured = {
        "call": call,
        "task": task,
        "hop": hop,
        **rates,
    }
    if client:
        edges = max(0.0, _median(all_to_all, 1) - call - _TASKS * task) / (_TASKS // 2) ** 2
        measured |= {"edge": edges / task if task else 0.0, **_transfer(client, call)}
    return {key: float(f"{value:.2g}") for key, value in measured.items()}


def _rates() -> dict[str, float]:
    rng, count = np.random.default_rng(0), 2_000_000
    X = scipy.sparse.csr_array((np.ones(count), rng.integers(0, 10_000, count, np.int32), np.arange(0, count + 1, 50)))
    vector, long, tall = np.ones(X.shape[1]), np.ones(count), rng.random((20_000, 20))
    square = rng.random((20, 200))
    with single_threaded_blas():
        return {
            "entry": _median(lambda: X @ vector, 7) / count / _ENTRY_VISITS,
            "element": _median(lambda: long + X.data, 7) / count,
            "multiply-add": _median(lambda: tall @ square, 7) / tall.size / square.shape[1],
        }


def _transfer(client: Any, call: float) -> dict[str, float]:
    """The seconds for a byte between two workers. A slow link is measured with less data."""

    def moving(nbytes: int) -> float:
        data = client.submit(np.ones, nbytes // 8, workers=workers[0], pure=False)
        data.exception()  # waits for it
        start = time.perf_counter()
        client.submit(len, data, workers=workers[-1], pure=False).result()
        return max(0.0, time.perf_counter() - start - call)

    if len(workers := list(client.nthreads())) < 2:
        return {}
    nbytes = _MOVED_BYTES[0]
    while (first := moving(nbytes)) < _LONG_ENOUGH and nbytes < _MOVED_BYTES[1]:
        nbytes *= 2
    return {"byte": statistics.median([first, moving(nbytes), moving(nbytes)]) / nbytes}
