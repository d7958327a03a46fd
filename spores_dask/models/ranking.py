"""Each row's best columns under the scores `U @ V.T`, without holding all of those."""

import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from ..solvers.internals import MOST_PLACES, Top, rank_dense

_TILE_CELLS = 2**22  # scores that NumPy holds at once
_TILE_COLUMNS = 2**14  # a wider tile has so few rows that its product waits for memory
_COMPILED_CELLS = 2**24  # fewer are ranked by NumPy sooner than compiled code is loaded
_FEWEST_PRUNED = 256  # rows, which pay for putting the columns in order
_FIRST_RUN, _GROWTH = 8, 3  # times n columns are scored first, and each run ends so many times further on


def check_count(n: Any, name: str = "n") -> None:
    if not isinstance(n, numbers.Integral) or n < 1:
        raise ValueError(f"{name} must be an integer, 1 or more, not {n!r}")


def best_unseen(seen: scipy.sparse.csr_array, U: np.ndarray, V: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
    """The columns, best first, and their scores. -1 and -inf fill up where a row has fewer than `n` unseen.

    Of equal scores the first column is the better.
    """
    n = int(min(n, len(V)))
    is_compiled = len(U) * len(V) > _COMPILED_CELLS and n <= MOST_PLACES
    is_pruned = len(U) >= _FEWEST_PRUNED and 0 < _GROWTH * _FIRST_RUN * n < len(V)
    columns, scores = (_best_of_longest if is_pruned else _best_of_all)(seen, U, V, n, is_compiled)
    return np.where(scores == -np.inf, -1, columns), scores


def _best_of_longest(
    seen: scipy.sparse.csr_array, U: np.ndarray, V: np.ndarray, n: int, is_compiled: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Scores the columns in runs, the longest first. A row is done once the rest cannot reach its last place."""
    runs, rows = _runs(U, V, _FIRST_RUN * n), np.arange(len(U))
    run, _ = next(runs)
    columns, scores = _best_of_all(seen[:, run], U, V[run], n, is_compiled)
    columns = run[columns]
    for run, reach in runs:
        if not len(rows := rows[~(scores[rows, -1] > reach[rows])]):
            break
        found, values = _best_of_all(seen[rows][:, run], U[rows], V[run], min(n, len(run)), is_compiled)
        gains = values[:, 0] >= scores[rows, -1]
        at = rows[gains]
        found, values = np.c_[columns[at], run[found[gains]]], np.c_[scores[at], values[gains]]
        best = np.lexsort((found, -values))[:, :n]
        columns[at], scores[at] = np.take_along_axis(found, best, axis=1), np.take_along_axis(values, best, axis=1)
    return columns, scores


def places_of(
    seen: scipy.sparse.csr_array, U: np.ndarray, V: np.ndarray, rows: np.ndarray, cols: np.ndarray, n: int
) -> np.ndarray:
    """The place of each of some unseen cells in its row's list, from 0, or `n` if it is not among the first `n`.

    That takes far less than the lists, since most cells are soon beaten `n` times.
    """
    places, cells, scores = np.zeros(len(rows), np.int64), np.arange(len(rows)), np.empty(len(rows), U.dtype)
    for part in np.array_split(cells, 1 + len(cells) * U.shape[1] // _TILE_CELLS):
        scores[part] = np.einsum("ik,ik->i", U[rows[part]], V[cols[part]])
    for run, reach in _runs(U, V, _GROWTH * n):
        if not len(cells := cells[(places[cells] < n) & ~(scores[cells] > reach[rows[cells]])]):
            break
        seen_in_run, rivals = seen[:, run], V[run]
        for part in np.array_split(cells, 1 + len(cells) * len(run) // _TILE_CELLS):
            tile, own, col = rivals @ U[rows[part]].T, scores[part], cols[part]
            beats = (tile > own) | ((tile == own) & (run[:, None] < col))
            beats &= (run[:, None] != col) & ~seen_in_run[rows[part]].T.toarray("C")
            places[part] += beats.sum(axis=0, dtype=np.int32)
    return np.minimum(places, n)


def _runs(U: np.ndarray, V: np.ndarray, first: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Ever longer runs of ever shorter columns. Each comes with a score for each row that neither it nor a later run
    exceeds, which is the product of two lengths."""
    units = np.sqrt(np.einsum("ik,ik->k", U, U, dtype=float))  # in which the bound is tight for most rows
    row_lengths, lengths = _lengths(U, 1 / np.where(units > 0, units, np.inf)), _lengths(V, units)
    order, slack, start, end = np.argsort(-lengths), 1 + 4 * U.shape[1] * np.finfo(np.float32).eps, 0, first
    while start < len(V):
        yield np.sort(order[start:end]), slack * lengths[order[start]] * row_lengths
        start, end = end, _GROWTH * end


def _lengths(factors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(factors, dtype=float) @ np.square(weights))


def _best_of_all(
    seen: scipy.sparse.csr_array, U: np.ndarray, V: np.ndarray, n: int, is_compiled: bool
) -> tuple[np.ndarray, np.ndarray]:
    columns, scores = np.empty((len(U), n), np.int64), np.empty((len(U), n))
    height = max(1, _TILE_CELLS // max(1, min(len(V), max(_TILE_COLUMNS, 16 * n))))
    for top in range(0, len(U) if n else 0, height):
        rows = slice(top, top + height)
        columns[rows], scores[rows] = _best_of_tiles(seen[rows], U[rows], V, n, is_compiled)
    return columns, scores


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
    if len(found) == 1:
        return found[0]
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
