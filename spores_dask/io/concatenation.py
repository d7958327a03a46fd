"""Lets Dask concatenate COO arrays with dense ones, as an intercept column needs. Stock Dask raises."""

from typing import Any

import sparse
from dask.array.dispatch import concatenate_lookup, tensordot_lookup


def allow_mixed_concatenation() -> None:
    tensordot_lookup.dispatch(sparse.COO)  # its first use would register Dask's own function again
    stock = concatenate_lookup.dispatch(sparse.COO)

    def concatenate(arrays: Any, *args: Any, **kwargs: Any) -> Any:
        alike = [a if isinstance(a, sparse.SparseArray) else sparse.COO.from_numpy(a, fill_value=0) for a in arrays]
        return stock(alike, *args, **kwargs)

    concatenate_lookup.register(sparse.COO, concatenate)
