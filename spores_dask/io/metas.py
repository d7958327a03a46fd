"""The empty arrays by which Dask knows the type of a chunk."""

from typing import Any

import numpy as np
import sparse


def empty_meta(ndim: int, dtype: Any, is_sparse: bool) -> Any:
    shape = (0,) * ndim
    if not is_sparse:
        return np.empty(shape, dtype)
    coords = np.empty((ndim, 0), np.intp)
    return sparse.COO(coords, np.empty(0, dtype), shape=shape, sorted=True, has_duplicates=False)
