"""Works on sparse arrays that have no entry, and checks that each listed function of sparse's is spared compiling."""

import sys
from unittest import mock

import numpy as np
import sparse
from numba.core.event import install_recorder

from spores_dask.compat.empty_arrays import _ANSWERS

TEXTS = "X[1:3, ::-2]; X[1]; X[1, 2]; X[:, [3, 0]]; X[None, :0]; X.sum(axis=0); X.T.max(axis=1); (X + 1) * X[:1]"

asked = {}
for module, _, name in (path.rpartition(".") for path in _ANSWERS):
    if function := getattr(sys.modules[f"sparse.numba_backend.{module}"], name, None):
        function._compile_for_args = asked[name] = mock.Mock(wraps=function._compile_for_args)

with install_recorder("numba:compile") as compiling:
    for fill in (0.0, 2.0):
        X = sparse.COO(np.empty((2, 0), int), np.empty(0), (4, 5), fill_value=fill)
        for text in TEXTS.split("; "):
            found, expected = (eval(text, {"X": own}) for own in (X, np.full((4, 5), fill)))
            np.testing.assert_array_equal(sparse.asnumpy(found), expected, text, strict=True)
    assert (sparse.zeros((0, 0)) @ np.empty(0)).shape == (0,)
    nan_check = sys.modules["sparse.numba_backend._common"].nan_check
    assert nan_check(np.nan, np.empty(0)) and not nan_check(0.0, np.empty(0))
assert not compiling.buffer and [name for name, own in asked.items() if not own.called] == []
