"""The patch that lets Dask concatenate COO arrays with dense ones, as an intercept column needs. Stock Dask raises."""

from typing import Any

import sparse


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
