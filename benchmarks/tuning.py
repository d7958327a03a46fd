"""Four steps on one thread, with each field of `spores.tuning` at a quarter and at four times its default.

python -m benchmarks.tuning [FIELD...] [--rank 64] [--dtype float32]

It prints each step's milliseconds of CPU time with the defaults, and then each variant's time over that.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import numpy as np
import scipy.sparse
from threadpoolctl import threadpool_limits

import spores_dask as sd
from spores_dask.config import Tuning

SHAPE, ENTRIES, CHUNKS = (20_000, 8_000), 500_000, (10_000, 4_000)
STEPS: dict[str, Callable[..., Any]] = {
    "vectors": lambda X, U, V, R, v: X.T @ (X @ v),
    "sampled": lambda X, U, V, R, v: (X * (U @ V.T)) @ V,
    "scatter": lambda X, U, V, R, v: X.T @ (U * (X @ V)),
    "rotated": lambda X, U, V, R, v: (X @ V + U) @ R,
}


def operands(rank: int, dtype: Any) -> list[Any]:
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array(SHAPE, density=ENTRIES / np.prod(SHAPE), rng=rng, dtype=dtype)
    shapes = (SHAPE[0], rank), (SHAPE[1], rank), (rank, rank), (SHAPE[1],)
    return [*dask.persist(sd.asarray(X, CHUNKS), *(sd.asarray(rng.random(shape, dtype)) for shape in shapes))]


def least_seconds(call: Callable[[], Any], tunings: list[dict[str, int]], turns: int = 8) -> list[float]:
    """The tunings take turns, so that a change in the machine's load meets them all."""
    best = [np.inf] * len(tunings)
    for _ in range(turns):
        for at, tuning in enumerate(tunings):
            with dask.config.set({"spores.tuning": tuning}):
                start = time.process_time()
                sd.compute(call())
                best[at] = min(best[at], time.process_time() - start)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("fields", nargs="*", default=Tuning._fields)
    parser.add_argument("--rank", type=int, default=64)
    parser.add_argument("--dtype", choices=("float32", "float64"), default="float64")
    options = parser.parse_args()
    fields = [field.replace("-", "_") for field in options.fields]
    variants = [{field: int(getattr(Tuning(), field) * factor)} for field in fields for factor in (0.25, 4)]
    arrays = operands(options.rank, options.dtype)
    with dask.config.set({"scheduler": "sync", "spores.precision": "input"}), threadpool_limits(1):
        columns = [least_seconds(partial(sd.function(step), *arrays), [{}, *variants]) for step in STEPS.values()]
    print(f"{'':24}", *(f"{name:>8}" for name in STEPS))
    print(f"{'defaults, ms':24}", *(f"{1e3 * column[0]:8.1f}" for column in columns))
    for at, variant in enumerate(variants, 1):
        ((field, value),) = variant.items()
        print(f"{f'{field} {value}':24}", *(f"{column[at] / column[0]:8.2f}" for column in columns))


if __name__ == "__main__":
    main()
