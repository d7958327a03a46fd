"""Each row's best columns under the scores `U @ V.T`, without holding all of those."""

import numbers
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.array.core import Array

from ..io.arrays import asarray
from ..lift.reductions import MOST_PLACES
from .engine import Engine

_BATCH_CELLS = 2**22  # scores that NumPy holds at once
_PLANNED_CELLS = 2**26  # fewer are ranked sooner than a plan is made


def check_count(n: Any, name: str = "n") -> None:
    if not isinstance(n, numbers.Integral) or n < 1:
        raise ValueError(f"{name} must be an integer, 1 or more, not {n!r}")


def best_unseen(
    optimize: bool, seen: scipy.sparse.csr_array, U: np.ndarray, V: np.ndarray, n: int
) -> tuple[np.ndarray, np.ndarray]:
    """The columns, best first, and their scores. -1 and -inf fill up where a row has fewer than `n` unseen."""
    n = int(min(n, len(V)))
    if optimize and len(U) * len(V) > _PLANNED_CELLS and n <= MOST_PLACES:
        columns, scores = Engine(optimize=True).compute(_best_unseen, asarray(seen), U, V, n)
    else:
        columns, scores = _best_unseen_in_numpy(seen, U, V, n)
    return np.where(scores == -np.inf, -1, columns), scores


def most_popular(seen: scipy.sparse.csr_array, popularity: np.ndarray, n: int) -> np.ndarray:
    """Each row's unseen columns of the highest popularity. Of equals, the first comes first."""
    counts, n = np.diff(seen.indptr), min(n, len(popularity))
    order = np.argsort(-popularity, kind="stable")
    columns = np.tile(order[:n], (len(counts), 1))
    for row in np.flatnonzero(counts):
        top = order[: n + counts[row]]
        free = top[~np.isin(top, seen.indices[seen.indptr[row] : seen.indptr[row + 1]], kind="table")][:n]
        columns[row, : len(free)], columns[row, len(free) :] = free, -1
    return columns


def _best_unseen(seen: Array, U: Array, V: Array, n: int) -> tuple[Array, Array]:
    scores = da.where(seen, -np.inf, U @ V.T)
    return scores.argtopk(n, axis=1), scores.topk(n, axis=1)


def _best_unseen_in_numpy(
    seen: scipy.sparse.csr_array, U: np.ndarray, V: np.ndarray, n: int
) -> tuple[np.ndarray, np.ndarray]:
    columns, scores = np.empty((len(U), n), np.int64), np.empty((len(U), n))
    step = max(1, _BATCH_CELLS // max(1, len(V)))
    for batch in (slice(start, start + step) for start in range(0, len(U) * bool(n), step)):
        costs = -U[batch] @ V.T
        costs[seen[batch].nonzero()] = np.inf
        best = np.argpartition(costs, n - 1, axis=1)[:, :n]
        best = np.take_along_axis(best, np.take_along_axis(costs, best, axis=1).argsort(axis=1, kind="stable"), axis=1)
        columns[batch], scores[batch] = best, -np.take_along_axis(costs, best, axis=1)
    return columns, scores
