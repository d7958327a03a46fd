"""What makes a matrix one of ratings: repeats of a cell are never added up, and a stored zero is a rating."""

from functools import partial
from typing import Any

import dask
import numpy as np
import scipy.sparse
from dask.array.core import Array

from ..api.enabled import suspended
from ..compat.dask_internals import meta_of
from ..io.arrays import repeats_in
from ..runtime.chunks import is_sparse, to_coo
from .engine import place
from .entries import with_values


def repeated_entries(X: Any) -> scipy.sparse.coo_array | None:
    """The entries of a SciPy matrix that lists a cell more than once, and None for anything else."""
    if not scipy.sparse.issparse(X) or X.ndim != 2 or getattr(X, "has_canonical_format", True):
        return None
    entries = scipy.sparse.coo_array(X)
    return entries if entries.tocsr().nnz < entries.nnz else None


def without_sums(X: Any) -> Any:
    """X with the mean of each cell's ratings. Raises if they have already been added up."""
    if isinstance(X, Array) and (repeats := repeats_in(X, "sum")):
        raise ValueError(
            f"{repeats:,} ratings repeated a cell and were added up, so that a 4 and a 5 would count as a 9. Read the "
            "original table with `duplicates` as 'mean' or 'last', or give a SciPy matrix as it is, whose repeats are "
            "averaged. If the values are counts, give feedback='implicit'."
        )
    if (entries := repeated_entries(X)) is None:
        return X
    means, counts = (
        scipy.sparse.coo_array((values, entries.coords), entries.shape).tocsr()
        for values in (entries.data.astype(float), np.ones(entries.nnz))
    )
    means.data /= counts.data
    return means


def with_zeros_observed(X: Array) -> Array:
    """X with a rounding error in place of each stored zero, since the algebra cannot tell a zero from an absent entry.

    The error is large enough to give a row of zeros some factors, by which it differs from a row without ratings.
    """
    if not is_sparse(meta_of(X)):
        return X
    with suspended():
        parts = dask.compute(*map(dask.delayed(_zeros_and_largest), X.to_delayed(optimize_graph=False).ravel()))
    zeros, largest = np.max(parts, axis=0)
    if not zeros:
        return X
    nearly_zero = X.dtype.type(16 * np.finfo(X.dtype).eps * (largest or 1))
    return place(with_values(X, partial(_replacing_zeros, nearly_zero), X.dtype))


def _zeros_and_largest(chunk: Any) -> tuple[bool, float]:
    values = to_coo(chunk).data
    return not values.all(), max(values.max(initial=0), -values.min(initial=0))


def _replacing_zeros(replacement: np.floating, values: np.ndarray) -> np.ndarray:
    return np.where(values == 0, replacement, values)
