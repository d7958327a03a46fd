"""The patch that lets Dask join COO arrays with dense ones, as an intercept column needs. Stock Dask raises."""

from typing import Any

import dask.array as da
import numpy as np
import sparse

from .dask_internals import make_array, meta_of
from .indexing import declared_dense, is_declared_sparse
from .wrapping import wrap_in_place


class _Unseen(sparse.COO):
    """A type that no lookup has met. Only a type that a lookup has not met makes it run its pending registration."""


def allow_mixed_concatenation() -> None:
    from dask.array import dispatch

    # Each of these would register Dask's own function again when it first meets another sparse type.
    for lookup in (dispatch.tensordot_lookup, dispatch.numel_lookup, dispatch.nannumel_lookup, dispatch.take_lookup):
        lookup.dispatch(_Unseen)
    stock = dispatch.concatenate_lookup.dispatch(_Unseen)

    def concatenate(arrays: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return stock(arrays, *args, **kwargs)
        except ValueError:  # how it refuses dense chunks, and fill values that differ
            fill = next((chunk.fill_value for chunk in arrays if isinstance(chunk, sparse.SparseArray)), 0)
        return stock([_filled_with(fill, chunk) for chunk in arrays], *args, **kwargs)

    dispatch.concatenate_lookup.register((sparse.COO, sparse.GCXS), concatenate)


def _filled_with(fill: Any, chunk: Any) -> Any:
    is_sparse = isinstance(chunk, sparse.SparseArray)
    if is_sparse and (chunk.fill_value == fill or (chunk.fill_value != chunk.fill_value and fill != fill)):
        return chunk
    values = chunk.todense() if is_sparse else np.asarray(chunk)
    return sparse.COO.from_numpy(values.astype(np.result_type(values, fill), copy=False), fill_value=fill)


def allow_mixed_stacking() -> None:
    wrap_in_place(da.stack, _stack)


def _stack(stock: Any, seq: Any, *args: Any, **options: Any) -> Any:
    seq = list(seq)
    try:
        return stock(seq, *args, **options)
    except ValueError:
        arrays = [da.asarray(array, allow_unknown_chunksizes=True) for array in seq]
        if len(set(map(is_declared_sparse, arrays))) < 2 or any(np.ma.isMaskedArray(meta_of(a)) for a in arrays):
            raise
    made = stock([declared_dense(array) if is_declared_sparse(array) else array for array in arrays], *args, **options)
    return make_array(made.dask, made.name, made.chunks, sparse.zeros((0,) * made.ndim, made.dtype))
