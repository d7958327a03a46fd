"""The patch that lets a sparse array be assigned to, and indexed by a Dask array. Stock Dask raises while it builds
either, since it makes the value or the index sparse too. Only our plans can run them."""

import functools
from typing import Any

import dask.array.core
import dask.array.slicing
import numpy as np
import sparse

from .dask_internals import make_array, meta_of, unchecked_array


def allow_sparse_indexing() -> None:
    convert, gather = dask.array.core.asanyarray, dask.array.slicing.slice_with_int_dask_array_on_axis

    @functools.wraps(convert)
    def converted(*args: Any, like: Any = None, **options: Any) -> Any:
        is_sparse = isinstance(getattr(like, "_meta", None), sparse.SparseArray)
        return convert(*args, like=None if is_sparse else like, **options)

    @functools.wraps(gather)
    def gathered(x: Any, index: Any, axis: int) -> Any:
        if not isinstance(meta_of(x), sparse.SparseArray):
            return gather(x, index, axis)
        made = gather(unchecked_array(x.dask, x.name, x.chunks, np.empty((0,) * x.ndim, x.dtype)), index, axis)
        return make_array(made.dask, made.name, made.chunks, meta_of(x))

    dask.array.core.asanyarray, dask.array.slicing.slice_with_int_dask_array_on_axis = converted, gathered
