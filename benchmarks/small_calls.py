"""A warm call of a traced function on a small matrix, with its result, beside SciPy. Both are timed by CPU time.

python -m benchmarks.small_calls
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

import spores_dask as sd

ENTRIES = (2_000, 6_000, 20_000)


def hessian_product(X: Any, w: Any, v: Any) -> Any:
    return X.T @ (w * (X @ v))


def microseconds(calls: dict[str, Callable[[], Any]], turns: int = 50, count: int = 50) -> dict[str, float]:
    """The time of each call in its best turn."""
    best = dict.fromkeys(calls, np.inf)
    for _ in range(turns):
        for name, call in calls.items():
            start = time.process_time()
            for _ in range(count):
                call()
            best[name] = min(best[name], 1e6 * (time.process_time() - start) / count)
    return best


def measure(entries: int) -> dict[str, float]:
    rng, shape = np.random.default_rng(0), (entries // 10, 100)
    matrix = scipy.sparse.random_array(shape, density=0.1, rng=rng, format="csr")
    X, w, v = sd.asarray(matrix).persist(), rng.random(shape[0]), rng.random(shape[1])
    traced = sd.function(hessian_product)
    calls = {
        "SciPy": lambda: hessian_product(matrix, w, v),
        "persisted": lambda: np.asarray(traced(X, w, v)),
        "SciPy argument": lambda: np.asarray(traced(matrix, w, v)),
    }
    for call in calls.values():
        np.testing.assert_allclose(call(), hessian_product(matrix, w, v))
    return microseconds(calls)


def main() -> None:
    for entries in ENTRIES:
        times = measure(entries)
        cells = (f"{name} {spent:.0f} µs ({spent / times['SciPy']:.1f}x)" for name, spent in times.items())
        print(f"{entries:>6,} entries:", ", ".join(cells))


if __name__ == "__main__":
    main()
