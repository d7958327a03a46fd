"""Computes a loss and a loop. Prints their values, how many plans it searched for, and which libraries it needed."""

import json
import sys

import numpy as np
import scipy.sparse
from numba.core.event import install_recorder

import spores_dask as sd
from spores_dask.execute import rewriting
from spores_dask.plan.search import egraph

searched, plan = [], rewriting.plan
rewriting.plan = lambda problem: searched.append(problem) or plan(problem)

S = scipy.sparse.random_array((20_000, 5000), density=1e-2, rng=0, format="csr")
u, v = (np.random.default_rng(0).random((n, 4)) for n in S.shape)
with install_recorder("numba:compile") as compiling:
    X, U, V = sd.asarray(S), sd.asarray(u), sd.asarray(v)
    loss = sd.compute(((X - U @ V.T) ** 2).sum())[0]
    (state,) = sd.compute(*next(sd.iterate(lambda V, X: X.T @ (X @ V), (V,), (X,))))
np.testing.assert_allclose(loss, (S.data**2).sum() - 2 * (u * (S @ v)).sum() + ((u.T @ u) * (v.T @ v)).sum())
np.testing.assert_allclose(state, S.T @ (S @ v))
needed = {
    "egglog": egraph._bindings.cache_info().currsize,
    "highspy": "highspy" in sys.modules,
    "numba": compiling.buffer,
}
assert "egglog" not in sys.modules
if needed["egglog"]:
    import egglog

    assert egglog.bindings.EGraph and str(egglog.EGraph().extract(egglog.i64(1) + 2)) == "i64(3)"
print(json.dumps([[loss, state.sum()], len(searched), [name for name, is_needed in needed.items() if is_needed]]))
