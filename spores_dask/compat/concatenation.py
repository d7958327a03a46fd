"""The patch that lets Dask join COO arrays with dense ones, as an intercept column needs. Stock Dask raises."""

import functools
from typing import Any

import dask.array as da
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
        alike = [a if isinstance(a, sparse.SparseArray) else sparse.COO.from_numpy(a, fill_value=0) for a in arrays]
        return stock(alike, *args, **kwargs)

    dispatch.concatenate_lookup.register(sparse.COO, concatenate)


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
