"""Lets Dask concatenate COO arrays with dense ones, as an intercept column needs. Stock Dask raises."""

from typing import Any

import sparse
from dask.array import dispatch


def allow_mixed_concatenation() -> None:
    # The first use of any of these would register Dask's own function again.
    for lookup in (dispatch.tensordot_lookup, dispatch.numel_lookup, dispatch.nannumel_lookup, dispatch.take_lookup):
        lookup.dispatch(sparse.COO)
    stock = dispatch.concatenate_lookup.dispatch(sparse.COO)

    def concatenate(arrays: Any, *args: Any, **kwargs: Any) -> Any:
        alike = [a if isinstance(a, sparse.SparseArray) else sparse.COO.from_numpy(a, fill_value=0) for a in arrays]
        return stock(alike, *args, **kwargs)

    dispatch.concatenate_lookup.register(sparse.COO, concatenate)
