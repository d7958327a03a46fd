"""The empty arrays by which Dask knows a chunk's type."""

from typing import Any

import numpy as np

from ..runtime.chunks import coo


def empty_meta(ndim: int, dtype: Any, is_sparse: bool) -> Any:
    shape = (0,) * ndim
    return coo(np.empty((ndim, 0), np.intp), np.empty(0, dtype), shape) if is_sparse else np.empty(shape, dtype)


def sparse_or_dense(values: np.ndarray, is_sparse: bool) -> Any:
    return coo(np.argwhere(values).T.copy(), values[values != 0], values.shape) if is_sparse and values.ndim else values
