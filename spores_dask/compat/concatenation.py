"""The patch that lets Dask join COO arrays with dense ones, as an intercept column needs. Stock Dask raises."""

import functools
from typing import Any

import dask.array as da
import numpy as np
import sparse

from .dask_internals import make_array
from .indexing import declared_dense, is_declared_sparse


class _Unseen(sparse.COO):
    """Only a type that a lookup has not met makes it run its pending registration."""


def allow_mixed_concatenation() -> None:
    from dask.array import dispatch

    # Each of these would register Dask's own function again when it first meets another sparse type.
    for lookup in (dispatch.tensordot_lookup, dispatch.numel_lookup, dispatch.nannumel_lookup, dispatch.take_lookup):
        lookup.dispatch(_Unseen)
    stock = dispatch.concatenate_lookup.dispatch(_Unseen)

    def concatenate(arrays: Any, *args: Any, **kwargs: Any) -> Any:
        fill = next((a.fill_value for a in arrays if isinstance(a, sparse.SparseArray)), 0)
        return stock([_filled_with(fill, a) for a in arrays], *args, **kwargs)

    dispatch.concatenate_lookup.register((sparse.COO, sparse.GCXS), concatenate)


def _filled_with(fill: Any, chunk: Any) -> Any:
    is_sparse = isinstance(chunk, sparse.SparseArray)
    if is_sparse and np.array_equal(chunk.fill_value, fill, equal_nan=True):
        return chunk
    values = chunk.todense() if is_sparse else np.asarray(chunk)
    return sparse.COO.from_numpy(values.astype(np.result_type(values, fill), copy=False), fill_value=fill)


def allow_mixed_stacking() -> None:
    stack = da.stack

    @functools.wraps(stack)
    def stacked(seq: Any, *args: Any, **options: Any) -> Any:
        seq = list(seq)
        if len(set(map(is_declared_sparse, seq))) < 2:
            return stack(seq, *args, **options)
        made = stack([declared_dense(own) if is_declared_sparse(own) else own for own in seq], *args, **options)
        return make_array(made.dask, made.name, made.chunks, sparse.zeros((0,) * made.ndim, made.dtype))

    da.stack = stacked
