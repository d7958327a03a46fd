"""Each row's best columns under the scores `U @ V.T`, without holding all of those."""

import numbers
from typing import Any

import numpy as np
import scipy.sparse

from ..solvers.internals import MOST_PLACES, Top, rank_dense

_TILE_CELLS = 2**22  # scores that NumPy holds at once
_TILE_COLUMNS = 2**14  # a wider tile has so few rows that its product waits for memory
_COMPILED_CELLS = 2**24  # fewer are ranked by NumPy sooner than compiled code is loaded


def check_count(n: Any, name: str = "n") -> None:
    if not isinstance(n, numbers.Integral) or n < 1:
        raise ValueError(f"{name} must be an integer, 1 or more, not {n!r}")


def best_unseen(seen: scipy.sparse.csr_array, U: np.ndarray, V: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
    """The columns, best first, and their scores. -1 and -inf fill up where a row has fewer than `n` unseen.

    Of equal scores the first column is the better.
    """
    n = int(min(n, len(V)))
    columns, scores = np.empty((len(U), n), np.int64), np.empty((len(U), n))
    height = max(1, _TILE_CELLS // max(1, min(len(V), max(_TILE_COLUMNS, 16 * n))))
    is_compiled = len(U) * len(V) > _COMPILED_CELLS and n <= MOST_PLACES
    for top in range(0, len(U) if n else 0, height):
        rows = slice(top, top + height)
        columns[rows], scores[rows] = _best_of_tiles(seen[rows], U[rows], V, n, is_compiled)
    return np.where(scores == -np.inf, -1, columns), scores


def _best_of_tiles(
    seen: scipy.sparse.csr_array, U: np.ndarray, V: np.ndarray, n: int, is_compiled: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The lists of a few rows, from those within each run of columns."""
    (seen_rows, seen_columns), width = seen.nonzero(), _TILE_CELLS // len(U)
    found = []
    for left in range(0, len(V), width):
        tile = (U @ V[left : left + width].T).astype(float, copy=False)
        inside = (seen_columns >= left) & (seen_columns < left + width)
        tile[seen_rows[inside], seen_columns[inside] - left] = -np.inf
        places = min(n, tile.shape[1])
        if is_compiled:
            best = rank_dense(tile, 0, Top(places, True, False))[..., 1].astype(np.int64) - 1
        else:
            best = _largest(tile, places)
        found.append((left + best, np.take_along_axis(tile, best, axis=1)))
    columns, scores = map(np.hstack, zip(*found, strict=True))
    order = np.argsort(-scores, axis=1, kind="stable")[:, :n]
    return np.take_along_axis(columns, order, axis=1), np.take_along_axis(scores, order, axis=1)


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


def _largest(scores: np.ndarray, n: int) -> np.ndarray:
    """The positions of each row's `n` largest scores, in order."""
    best = np.sort(np.argpartition(scores, -n, axis=1)[:, -n:], axis=1)
    chosen = np.take_along_axis(scores, best, axis=1)
    best = np.take_along_axis(best, np.argsort(-chosen, axis=1, kind="stable"), axis=1)
    is_tied = np.count_nonzero(scores >= chosen.min(axis=1, keepdims=True), axis=1) > n  # for the last place
    best[is_tied] = np.argsort(-scores[is_tied], axis=1, kind="stable")[:, :n]
    return best
