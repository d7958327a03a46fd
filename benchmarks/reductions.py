"""Steps that end in, or begin with, a reduction other than a sum: warm time, memory, and growth with the rows.

`python -m benchmarks.reductions` prints the same as a table.
"""

from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
import sparse

import spores_dask as sd
from spores_dask.bench.data import Operands, Size, settled
from spores_dask.bench.meters import metered
from spores_dask.cluster.connections import connected
from spores_dask.cluster.timing import timed_median
from spores_dask.io.arrays import empty_meta

from . import environment

_TOP, _GROWTH, _DEPTH, _CORE = 10, 10, 1000, 8


def kmeans_step(X: Any, U: Any, V: Any) -> Any:
    members = ((X[:, None] - V.T) ** 2).sum(axis=2).argmin(axis=1)[:, None] == da.arange(V.shape[1])
    return (members.T @ X) / da.maximum(members.sum(axis=0), 1)[:, None]


def masked_softmax(X: Any, U: Any, V: Any) -> Any:
    scores = da.where(X != 0, U @ V.T, -np.inf)
    weights = da.exp(scores - scores.max(axis=1, keepdims=True))
    return (weights / weights.sum(axis=1, keepdims=True)) @ V


def log_sum_exp(X: Any, U: Any, V: Any) -> Any:
    scores = U @ V.T
    top = scores.max(axis=1)
    return top + da.log(da.exp(scores - top[:, None]).sum(axis=1))


STEPS: dict[str, Callable[..., Any]] = {
    "recommend": lambda X, U, V: da.where(X != 0, -np.inf, U @ V.T).argtopk(_TOP, axis=1),
    "similar_columns": lambda X, U, V: (X.T @ X).topk(_TOP, axis=1),
    "kmeans_step": kmeans_step,
    "standardized_projection": lambda X, U, V: ((X - X.mean(axis=0)) / X.std(axis=0)) @ V,
    "nan_variance": lambda X, U, V: da.nanvar(X, axis=0),
    "masked_softmax": masked_softmax,
    "kernel_sum": lambda X, U, V: da.exp(-((U[:, None] - V) ** 2).sum(axis=2)).sum(axis=1),
    "log_sum_exp": log_sum_exp,
    "tucker_core": lambda T, U, V, W: da.einsum("ijk,ia,jb,kc->abc", T, U, V, W),
}


def tensor_operands(d: Operands) -> tuple[Any, ...]:
    """X with each entry at a random depth, and a factor for each of the three axes."""

    def deepened(block: Any) -> Any:
        depths = np.random.default_rng(block.nnz).integers(_DEPTH, size=block.nnz)
        return sparse.COO(np.vstack([block.coords, depths]), block.data, (*block.shape, _DEPTH))

    T = d.X.map_blocks(deepened, new_axis=2, chunks=(*d.X.chunks, (_DEPTH,)), meta=empty_meta(3, float, True))
    return settled(T, d.U[:, :_CORE], d.V[:, :_CORE], da.random.default_rng(0).random((_DEPTH, _CORE)))


def measure(name: str, size: Size) -> tuple[float, int]:
    """The seconds of a warm call, and the peak of the resident bytes."""
    with connected(environment.TARGET) as client:
        d = Operands.generate(size)
        step, given = sd.function(STEPS[name]), tensor_operands(d) if name == "tucker_core" else (d.X, d.U, d.V)
        if not (checked := sd.check(STEPS[name](*given))) or not checked.errors:
            raise AssertionError(f"{name}: {checked}")
        peak = metered(lambda: sd.compute(step(*given)), client)[2]["peak_memory"]
        return timed_median(lambda: sd.compute(step(*given)), environment.REPEATS), peak


def growth(name: str) -> float:
    """The time at the chosen size, over that at a tenth of its rows."""
    size = environment.SIZE
    fewer = size._replace(rows=size.rows // _GROWTH, entries=size.entries // _GROWTH)
    return measure(name, size)[0] / measure(name, fewer)[0]


@environment.follows_scenario
class Reductions:
    params, param_names = (list(STEPS),), ("step",)

    def track_time(self, name: str) -> float:
        return measure(name, environment.SIZE)[0]

    def track_peak_memory(self, name: str) -> float:
        return measure(name, environment.SIZE)[1]

    def track_growth(self, name: str) -> float:
        return growth(name)

    track_time.unit, track_peak_memory.unit, track_growth.unit = "seconds", "bytes", "times"  # type: ignore[attr-defined]


if __name__ == "__main__":
    for name in STEPS:
        seconds, peak = measure(name, environment.SIZE)
        print(
            f"{name:24} {seconds:7.3f} s {peak / 2**20:6.0f} MiB {growth(name):5.1f} times that at a tenth", flush=True
        )
