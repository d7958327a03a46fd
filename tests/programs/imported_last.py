"""Takes what it needs of Dask and sparse first, then imports the package, and checks what that has changed."""

import inspect
import pickle
import sys
import warnings

import dask.array as da
import dask.dataframe
import distributed
import numpy as np
import sparse
from dask.array import stack
from dask.array.linalg import cholesky, inv, solve
from numba.core.dispatcher import Dispatcher


def bindings():
    """What each name of these libraries' modules and classes stands for."""
    libraries = ("dask", "distributed", "sparse", "numpy")
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in libraries]
    classes = {value for module in modules for value in vars(module).values() if type(value) is type}
    return {(owner, name): value for owner in (*modules, *classes) for name, value in vars(owner).items()}


before = {place: value for place, value in bindings().items() if callable(value)}
compiled = {value: (set(vars(value)), value._cache) for value in before.values() if isinstance(value, Dispatcher)}
functions = stack, solve, inv, cholesky, da.asanyarray, da.Array.__setitem__, dask.base.collections_to_expr
signatures, errors = list(map(inspect.signature, functions)), np.geterr()

import spores_dask as sd  # noqa: E402

after = bindings()
rebound = [place for place, value in before.items() if after[place] is not value and place[0] is not distributed.Client]
assert not rebound, rebound
assert compiled and all((set(vars(value)), value._cache) == state for value, state in compiled.items())
assert all(pickle.loads(pickle.dumps(function)) is function for function in functions)
assert list(map(inspect.signature, functions)) == signatures and np.geterr() == errors

# A 0-d array has coordinates of size 0 although it has an entry. Nothing has indexed a sparse array yet.
assert sparse.COO(np.empty((0, 1), np.intp), np.array([5.0]), ())[()] == 5

warnings.simplefilter("error", sd.OptimizerWarning)
x, a = np.eye(4), np.random.default_rng(0).random((5, 3, 3))
a = a @ a.swapaxes(1, 2) + np.eye(3)
X, A = sd.asarray(sparse.COO.from_numpy(x)), da.from_array(a)
found = sd.compute(stack([X, da.ones((4, 4))]), solve(A, da.ones(3)), inv(A), cholesky(A, lower=True))
expected = np.stack([x, np.ones((4, 4))]), np.linalg.solve(a, np.ones(3)), np.linalg.inv(a), np.linalg.cholesky(a)
for value, right in zip(found, expected, strict=True):
    np.testing.assert_allclose(sparse.asnumpy(value), right)
