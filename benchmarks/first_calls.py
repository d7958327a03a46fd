"""What a first call costs more than a second, in a new process: with an empty cache folder, and then with that warm.

`python -m benchmarks.first_calls` prints the same as a table. The file is also the script of those processes, so it
imports no library before its clock runs.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Any

CACHES = ("empty", "warm")
START = "import, read and a loss"  # over importing Dask and sparse


def _matrix(rows: int, cols: int, entries: int) -> Any:
    """Counts, with an entry in every row and column."""
    import numpy as np
    import scipy.sparse

    rng, turns = np.random.default_rng(0), np.arange(entries)
    cells = turns % rows, rng.permutation(turns % cols)
    return scipy.sparse.csr_array((rng.integers(1, 6, entries).astype(float), cells), (rows, cols))


def _ratings() -> Any:
    return _matrix(16_000, 10_000, 100_000)


def als_fit() -> Callable[[], Any]:
    from spores_dask import asarray
    from spores_dask.models import ALS

    X = asarray(_ratings())
    return lambda: ALS(24, "implicit", max_iter=5, tol=0, random_state=0).fit(X)


def pagerank() -> Callable[[], Any]:
    import dask.array as da

    from spores_dask import asarray, compute

    A = asarray(_matrix(100_000, 100_000, 1_000_000))

    def run() -> Any:
        M, r = A / A.sum(axis=0), da.ones(len(A)) / len(A)
        for _ in range(100):
            r = 0.85 * M @ r + 0.15 / len(A)
        return compute(r)

    return run


def conjugate_gradients() -> Callable[[], Any]:
    import dask.array as da

    from spores_dask import asarray, compute

    X, y = asarray(_matrix(200_000, 100_000, 1_000_000)), da.random.default_rng(0).random(200_000).persist()

    def run() -> Any:
        G, b = X.T @ X + da.eye(X.shape[1]), X.T @ y
        x, r, p = 0 * b, b, b
        for _ in range(10):
            size, curved = r @ r, G @ p
            step = size / (p @ curved)
            x, r = x + step * p, r - step * curved
            p = r + (r @ r) / size * p
        return compute(x)

    return run


PROGRAMS = {"an implicit ALS fit": als_fit, "100 steps of PageRank": pagerank, "10 steps of CG": conjugate_gradients}


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _here(name: str, path: str) -> tuple[float, float]:
    """The seconds of the first call and of the second, which both build their expression."""
    import dask.array as da
    import sparse  # noqa: F401

    def start() -> None:
        import spores_dask as sd

        X = sd.read_matrix(path)
        U, V = (da.random.random((n, 24)) for n in X.shape)
        sd.compute(((X - U @ V.T) ** 2).sum())

    if name == START:
        return _seconds(start), 0.0
    call = PROGRAMS[name]()
    return _seconds(call), _seconds(call)


def measured(name: str) -> dict[str, tuple[float, float]]:
    import scipy.io

    with TemporaryDirectory() as folder:
        scipy.io.mmwrite(path := os.path.join(folder, "ratings.mtx"), _ratings())
        environment = os.environ | {"DASK_SPORES__CACHE_DIR": os.path.join(folder, "cache")}
        command = [sys.executable, "-P", __file__, name, path]
        return {cache: json.loads(subprocess.check_output(command, env=environment)) for cache in CACHES}


class FirstCalls:
    params, param_names, unit = ([*PROGRAMS, START], list(CACHES)), ("program", "cache"), "seconds"

    def setup_cache(self) -> dict[str, Any]:
        return {name: measured(name) for name in self.params[0]}

    setup_cache.timeout = 600  # type: ignore[attr-defined]

    def track_extra_seconds(self, found: dict[str, Any], name: str, cache: str) -> float:
        first, second = found[name][cache]
        return first - second


if __name__ == "__main__" and sys.argv[1:]:
    print(json.dumps(_here(*sys.argv[1:])))
elif __name__ == "__main__":
    for name in FirstCalls.params[0]:
        for cache, (first, second) in measured(name).items():
            print(f"{name:24} {cache:6} {first:5.2f} s, {first - second:5.2f} s more")
