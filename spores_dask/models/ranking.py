"""Each row's best columns under the scores `U @ V.T`, without holding all of those.

The measures here say how well such lists, or predicted values, meet cells that were held out.
"""

import numbers
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import scipy.sparse
from dask.array.core import Array

from ..io.arrays import asarray
from ..solvers.internals import MOST_PLACES
from ..solvers.runners import Runner, runner_for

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
    if runner_for(optimize).optimize and len(U) * len(V) > _PLANNED_CELLS and n <= MOST_PLACES:
        columns, scores = Runner().compute(_best_unseen, asarray(seen), U, V, n)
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


PLACES = 10  # of the lists by which models are scored and tuned


class Hits(NamedTuple):
    """The held-out cells that were recommended, for the rows that have held-out cells."""

    found: np.ndarray  # whether each place of each list is such a cell
    wanted: np.ndarray  # how many each row has
    places: int  # that were asked for. A small catalogue fills fewer.

    def precision(self) -> float:
        return float(self.found.sum(axis=1).mean() / self.places)

    def recall(self) -> float:
        return float((self.found.sum(axis=1) / self.wanted).mean())

    def ndcg(self) -> float:
        gains = 1 / np.log2(np.arange(min(self.places, max(self.wanted.max(), self.found.shape[1]))) + 2)
        ideal = gains.cumsum()[np.minimum(self.wanted, self.places) - 1]
        return float((self.found @ gains[: self.found.shape[1]] / ideal).mean())


def rows_with_entries(held: scipy.sparse.csr_array) -> np.ndarray:
    if not held.nnz:
        raise ValueError("There are no held-out entries to measure by")
    return np.flatnonzero(np.diff(held.indptr))


def hits(lists: np.ndarray, held: scipy.sparse.csr_array, places: int) -> Hits:
    """The held-out cells that are in the lists. `held` has a row for each list. A column of -1 is never a hit."""
    rows, cols = held.tocoo().coords
    width = np.int64(held.shape[1])
    found = np.isin(np.arange(len(lists))[:, None] * width + lists, rows * width + cols) & (lists >= 0)
    return Hits(found, np.diff(held.indptr), places)


def root_mean_square(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(errors))))
