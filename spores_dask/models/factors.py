"""What a factored matrix predicts: its cells, and the best unseen columns of its rows."""

import numbers
from typing import Any

import numpy as np
import scipy.sparse

_BATCH_CELLS = 2**22


def check_positions(given: Any, count: int, noun: str) -> np.ndarray:
    positions = np.asarray(given)
    if positions.size and positions.dtype.kind not in "iu":
        raise ValueError(f"{noun}s are given by integer position, not as {positions.dtype}")
    if (outside := positions[(positions < 0) | (positions >= count)]).size:
        raise ValueError(f"{noun} {outside[0]} is out of range: the model has {count:,} {noun}s")
    return positions.astype(np.intp)


def cell_values(U: np.ndarray, V: np.ndarray, unobserved: float) -> np.ndarray:
    """From the factors of each cell's row and column. Those without observations have factors of 0."""
    return np.where(U.any(axis=-1) & V.any(axis=-1), np.einsum("...k,...k->...", U, V), unobserved)[()]


def top_unseen(
    U: np.ndarray, V: np.ndarray, seen: scipy.sparse.csr_array, rows: np.ndarray, n: int
) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(n, numbers.Integral) or n < 1:
        raise ValueError(f"n must be an integer, 1 or more, not {n!r}")
    flat, n = rows.ravel(), min(n, len(V))
    columns, scores = np.empty((len(flat), n), np.int64), np.empty((len(flat), n))
    step = max(1, _BATCH_CELLS // len(V))
    for start in range(0, len(flat), step):
        batch = flat[start : start + step]
        costs = -U[batch] @ V.T
        costs[seen[batch].nonzero()] = np.inf
        best = np.argpartition(costs, n - 1, axis=1)[:, :n]
        best = np.take_along_axis(best, np.take_along_axis(costs, best, axis=1).argsort(axis=1, kind="stable"), axis=1)
        columns[start : start + step], scores[start : start + step] = (
            best,
            -np.take_along_axis(costs, best, axis=1),
        )
    columns[scores == -np.inf] = -1
    return columns.reshape(*rows.shape, n), scores.reshape(*rows.shape, n)
