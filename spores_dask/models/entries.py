"""A matrix's stored entries, zeros among them: their summary, new values for them, and a share to hold out.

As ratings, the repeats of a cell are never added up, and a stored zero counts.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import dask
import numpy as np
import scipy.sparse
from dask.array.core import Array

from ..api.compute import optimize
from ..io.arrays import as_sparse, has_sparse_chunks, repeats_in
from ..solvers.internals import coo, to_coo
from ..solvers.runners import is_lazy, place
from ..solvers.storing import rearranged_sources, stored_as_written

INNER = 2**32  # is added to a model's seed: with the seed of the user's own split, nothing would be left to hold out


class Summary(NamedTuple):
    size: int
    low: float
    high: float
    mean: float
    spread: float  # the standard deviation
    typical: float  # the geometric mean of the positive values


def summary_of(X: Array) -> Summary:
    parts = dask.compute(*map(dask.delayed(_moments), X.to_delayed(optimize_graph=False).ravel()))
    sizes, lows, highs, means, squares, positives, logs = np.array(parts).T
    if not (size := int(sizes.sum())):
        raise ValueError("There are no entries to fit")
    mean = sizes @ means / size
    spread = np.sqrt((squares.sum() + sizes @ (means - mean) ** 2) / size)
    return Summary(
        size, *map(float, (lows.min(), highs.max(), mean, spread, np.exp(logs.sum() / (positives.sum() or 1))))
    )


def _moments(chunk: Any) -> tuple[float, ...]:
    values = to_coo(chunk).data.astype(float, copy=False)
    mean, positive = values.sum() / max(1, len(values)), values[values > 0]
    extremes = values.min(initial=np.inf), values.max(initial=-np.inf)
    return len(values), *extremes, mean, np.square(values - mean).sum(), len(positive), np.log(positive).sum()


def with_values(X: Array, function: Callable[[np.ndarray], np.ndarray], dtype: Any = float) -> Array:
    return as_sparse(X.map_blocks(_with_values, function, dtype=dtype, meta=np.empty((0, 0), dtype)))


def _with_values(chunk: Any, function: Callable[[np.ndarray], np.ndarray]) -> Any:
    entries = to_coo(chunk)
    return coo(entries.coords, function(entries.data), entries.shape)


def lots(rows: np.ndarray, cols: np.ndarray, seed: int) -> np.ndarray:
    """A number from 0 to 1 for each cell, which depends on nothing else. The mixing is SplitMix64's."""
    state = np.full(len(rows), seed, np.uint64)
    for positions in (rows, cols):
        state += (positions.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            state = (state ^ state >> np.uint64(shift)) * np.uint64(factor)
    return state / 2.0**64


def held_out(rows: np.ndarray, cols: np.ndarray, share: float, seed: int, by_row: bool) -> np.ndarray:
    """Which of some different cells to hold out: each by chance, or else that share of each row's but never all."""
    if not by_row:
        return lots(rows, cols, seed) < share
    order = np.lexsort((lots(rows, cols, seed), rows))
    owners, firsts, counts = np.unique(rows[order], return_index=True, return_counts=True)
    quotas = np.minimum(np.floor(share * counts + lots(owners, owners, seed + 1)), counts - 1)
    held = np.empty(len(rows), bool)
    held[order] = np.arange(len(rows)) - np.repeat(firsts, counts) < np.repeat(quotas, counts)
    return held


def split_entries(X: Array, share: float, seed: int, by_row: bool = False) -> tuple[Array, Array]:
    """The entries that stay and those that are held out, as lazy matrices of X's shape. Chunks make no difference."""
    X = X.rechunk({1: -1}) if by_row else X
    starts = [list(itertools.accumulate(sizes, initial=0)) for sizes in X.chunks]
    kept, held = (
        as_sparse(
            X.map_blocks(_part, starts, (share, seed, by_row), side, dtype=X.dtype, meta=np.empty((0, 0), X.dtype))
        )
        for side in (False, True)
    )
    return kept, held


def _part(chunk: Any, starts: list[list[int]], how: tuple[float, int, bool], side: bool, block_id: Any = None) -> Any:
    entries = to_coo(chunk)
    rows, cols = (
        coords.astype(np.int64) + at[n] for coords, at, n in zip(entries.coords, starts, block_id, strict=True)
    )
    chosen = held_out(rows, cols, *how) == side
    return coo(entries.coords.compress(chosen, axis=1), entries.data[chosen], entries.shape)


def repeated_entries(X: Any) -> scipy.sparse.coo_array | None:
    """The entries of a SciPy matrix that lists a cell more than once, and None for anything else."""
    if not scipy.sparse.issparse(X) or X.ndim != 2 or getattr(X, "has_canonical_format", True):
        return None
    entries = scipy.sparse.coo_array(X)
    return entries if entries.tocsr().nnz < entries.nnz else None


def as_ratings(X: Any) -> Any:
    """X with the mean of each cell's ratings, and with its stored zeros. Raises if either cannot be had."""
    if isinstance(X, Array) and (repeats := repeats_in(X, "sum")):
        raise ValueError(
            f"{repeats:,} ratings repeated a cell and were added up, so that a 4 and a 5 would count as a 9. Read the "
            "original table with `duplicates` as 'mean' or 'last', or give a SciPy matrix as it is, whose repeats are "
            "averaged. If the values are counts, give feedback='implicit'."
        )
    if isinstance(X, Array):
        return _with_zeros_kept(X)
    if (entries := repeated_entries(X)) is None:
        return X
    means, counts = (
        scipy.sparse.coo_array((values, entries.coords), entries.shape).tocsr()
        for values in (entries.data.astype(float), np.ones(entries.nnz))
    )
    means.data /= counts.data
    return means


def _with_zeros_kept(X: Array) -> Array:
    """X, stored by Dask's own steps if it rearranges a matrix that stores a zero. A plan might drop that."""
    sources, has_key = rearranged_sources(X)
    if not any(_zeros_and_largest(source)[0] for source in sources):
        return X
    if has_key:
        raise ValueError(
            "The ratings are taken from a sparse matrix that stores zeros, by a Dask array or by `vindex`, "
            "which would lose those. Index it with a NumPy array, or drop the zeros first if they are no ratings."
        )
    return stored_as_written(X)


def with_zeros_observed(X: Array) -> Array:
    """X with a rounding error in place of each stored zero, since the algebra cannot tell a zero from an absent entry.

    The error is large enough to give a row of zeros some factors, by which it differs from a row without ratings.
    """
    made = optimize(X)[0] if is_lazy(X) else X  # an expression is looked at a chunk at a time, and stays one
    if not has_sparse_chunks(made):
        return X
    zeros, largest = _zeros_and_largest(made)
    if not zeros:
        return X
    nearly_zero = X.dtype.type(16 * np.finfo(X.dtype).eps * (largest or 1))
    return place(with_values(made, partial(_replacing_zeros, nearly_zero), X.dtype))


def _zeros_and_largest(X: Array) -> np.ndarray:
    """Whether a matrix stores a zero, and its largest magnitude."""
    chunks = X.to_delayed(optimize_graph=False).ravel()
    return np.max(dask.compute(*map(dask.delayed(_zeros_and_largest_of_chunk), chunks)), axis=0)


def _zeros_and_largest_of_chunk(chunk: Any) -> tuple[bool, float]:
    values = to_coo(chunk).data
    return not values.all(), max(values.max(initial=0), -values.min(initial=0))


def _replacing_zeros(replacement: np.floating, values: np.ndarray) -> np.ndarray:
    return np.where(values == 0, replacement, values)
