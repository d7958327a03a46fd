"""Compiles a kernel, and one of sparse's functions for two index types. Prints how many of the latter were loaded."""

import dask
import numpy as np
import sparse
from sparse.numba_backend._coo.core import _calc_counts_invidx

import spores_dask as sd

X = sd.asarray(sparse.eye(5))
for dtype in (np.int32, np.int64):
    starts, counts = _calc_counts_invidx(np.array([0, 0, 1, 1, 2], dtype))
    assert (starts.tolist(), counts.tolist()) == ([0, 2, 4], [2, 2, 1])
with dask.config.set({"spores.kernels": "always"}):
    assert sd.compute(X.sum())[0] == 5
print(len(_calc_counts_invidx.stats.cache_hits))
