"""Builds expressions of a sparse Dask array, and works on arrays without entries. sparse has to compile for neither."""

import dask.array as da
import numpy as np
import sparse
from numba.core.event import install_recorder

import spores_dask  # noqa: F401

TEXTS = "X[1:3, ::-2]; X[1]; X[1, 2]; X[:, [3, 0]]; X[None, :0]; X.sum(axis=0); X.T.max(axis=1); (X + 1) * X[:1]"

eye = sparse.COO(np.array([[0, 1], [0, 1]]), np.ones(2), (2, 2), sorted=True, has_duplicates=False)
with install_recorder("numba:compile") as compiling:
    X = da.from_array(eye, chunks=1)
    assert isinstance((X * X.T).sum(axis=0)._meta, sparse.COO) and (X @ da.ones(2)).shape == (2,)
    for fill in (0.0, 2.0):
        X = sparse.COO(np.empty((2, 0), int), np.empty(0), (4, 5), fill_value=fill)
        for text in TEXTS.split("; "):
            found, expected = (eval(text, {"X": array}) for array in (X, np.full((4, 5), fill)))
            np.testing.assert_array_equal(sparse.asnumpy(found), expected, text, strict=True)
    assert eye[1:1].shape == (0, 2) and eye[:, 0:1:-1].shape == (2, 0)
    nan_check = sparse.numba_backend._common.nan_check
    assert nan_check(np.nan, np.empty(0)) and not nan_check(0.0, np.empty(0))
assert not compiling.buffer

# A 0-d array has coordinates of size 0 although it has an entry.
assert sparse.COO(np.empty((0, 1), np.intp), np.array([5.0]), (), sorted=True, has_duplicates=False)[()] == 5
