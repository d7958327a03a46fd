"""Each row's best columns under the scores `U @ V.T`, without holding all of those."""

import numbers
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.array.core import Array

from ..io.arrays import asarray
from ..solvers.internals import MOST_PLACES, Top, rank_dense
from ..solvers.runners import Runner, runner_for

_BATCH_CELLS = 2**22  # scores that NumPy holds at once
_COMPILED_CELLS = 2**24  # fewer are ranked by NumPy sooner than compiled code is loaded
_PLANNED_CELLS = 2**26  # fewer are ranked sooner than a plan is made


def check_count(n: Any, name: str = "n") -> None:
    if not isinstance(n, numbers.Integral) or n < 1:
        raise ValueError(f"{name} must be an integer, 1 or more, not {n!r}")


def best_unseen(
    optimize: bool, seen: scipy.sparse.csr_array, U: np.ndarray, V: np.ndarray, n: int
) -> tuple[np.ndarray, np.ndarray]:
    """The columns, best first, and their scores. -1 and -inf fill up where a row has fewer than `n` unseen.

    Of equal scores the first column is the better. A task cannot plan, and so gives `optimize` as False.
    """
    n = int(min(n, len(V)))
    if runner_for(optimize).optimize and len(U) * len(V) > _PLANNED_CELLS and n <= MOST_PLACES:
        columns, scores = Runner().compute(_best_unseen, asarray(seen), U, V, n)
    else:
        columns, scores = _best_unseen_in_slabs(seen, U, V, n)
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


def _best_unseen_in_slabs(
    seen: scipy.sparse.csr_array, U: np.ndarray, V: np.ndarray, n: int
) -> tuple[np.ndarray, np.ndarray]:
    columns, scores = np.empty((len(U), n), np.int64), np.empty((len(U), n))
    step = max(1, _BATCH_CELLS // max(1, len(V)))
    is_compiled = len(U) * len(V) > _COMPILED_CELLS and n <= MOST_PLACES
    for rows in (slice(start, start + step) for start in range(0, len(U) * bool(n), step)):
        slab = (U[rows] @ V.T).astype(float, copy=False)
        slab[seen[rows].nonzero()] = -np.inf
        columns[rows] = rank_dense(slab, 0, Top(n, True, False))[..., 1] - 1 if is_compiled else _largest(slab, n)
        scores[rows] = np.take_along_axis(slab, columns[rows], axis=1)
    return columns, scores


def _largest(scores: np.ndarray, n: int) -> np.ndarray:
    """The positions of each row's `n` largest scores, in order."""
    best = np.sort(np.argpartition(scores, -n, axis=1)[:, -n:], axis=1)
    chosen = np.take_along_axis(scores, best, axis=1)
    best = np.take_along_axis(best, np.argsort(-chosen, axis=1, kind="stable"), axis=1)
    is_tied = np.count_nonzero(scores >= chosen.min(axis=1, keepdims=True), axis=1) > n  # for the last place
    best[is_tied] = np.argsort(-scores[is_tied], axis=1, kind="stable")[:, :n]
    return best
