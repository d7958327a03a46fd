"""Expressions from public bug reports, and spellings that stock Dask gets wrong on some chunk type."""

import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest

import spores_dask as sd

from .catalog.cases import CASES
from .helpers import FORMATS, dense, random_sparse, to_dask

SPELLINGS = """
X@V; X@v; V.T@X.T; w@X; X.T@U; np.dot(X,v); np.tensordot(X,D,axes=2); np.einsum('ij,jk->ik',X,V)
np.einsum('ij,ij->i',X,D); X.T@X; np.trace(X.T@X); X.T@(w[:,None]*X); np.dot(X,V); np.dot(U.T,X); np.dot(X.T,X)
np.tensordot(X,V,axes=1); np.einsum('ij,ik,jk->',X,U,V); X*D; D*X; X*X; X*w[:,None]; X**2; np.square(X); (X!=0)*D
X*np.outer(w,v); np.multiply(X,D); X[:,2]; X*v; X-D; X/D; X/X.sum(1)[:,None]; X-X.mean(0); X.sum(); X.sum(0)
X.sum(1); X.mean(0); X.var(0); X.std(1); np.count_nonzero(X); X-v; 2*X; np.log1p(X); np.sqrt(X); X!=0
X.astype('f4'); X[2:9,1:6]; X[[7,0,3]]; X[3,2]; np.where(X!=0,D,0); X.max(0); np.trace(X[:8]); np.diag(X[:8])
np.concatenate([X,w[:,None]],axis=1); ((X-U@V.T)**2).sum(); (X-U@V.T)@V; ((X!=0)*(U@V.T-X))@V
(X*np.log(U@V.T)).sum(); X.T@X+np.eye(8); np.linalg.norm(X); X+1; np.exp(X); X+X; X.T
"""


@pytest.mark.parametrize("planned", ["always", "auto"])
@pytest.mark.parametrize("name", CASES)
def test_reported_case(name, planned):
    array, expected = CASES[name]()
    with dask.config.set({"spores.dense": planned}):
        value = dense(sd.compute(array)[0])
    assert value.shape == np.shape(expected)
    np.testing.assert_allclose(value, expected, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("chunks", [(4, 4), (4, 8)])
@pytest.mark.parametrize("kind", [*FORMATS, "asarray"])
def test_every_spelling_that_builds_is_right(kind, chunks):
    rng = np.random.default_rng(0)
    values = {
        n: rng.random(shape) + 0.1 for n, shape in {"D": (12, 8), "U": (12, 3), "V": (8, 3), "w": 12, "v": 8}.items()
    }
    arrays = {name: da.from_array(value, chunks=4) for name, value in values.items()}
    values["X"] = random_sparse((12, 8), 0.3) + 2 * np.eye(12, 8) + 2 * np.eye(12, 8, -8)
    arrays["X"] = to_dask(values["X"], chunks, kind.replace("asarray", "csr_matrix"))
    if kind == "asarray":
        arrays["X"] = sd.asarray(arrays["X"])
    wrong = []
    for spelling in filter(None, map(str.strip, SPELLINGS.replace("\n", ";").split(";"))):
        expected = eval(spelling, {"np": np, **values})
        try:
            array = eval(spelling, {"np": da, **arrays})
        except Exception as error:
            wrong += [(spelling, repr(error))] * (kind in ("asarray", "numpy"))
            continue
        try:
            value = dense(sd.compute(array)[0])
            np.testing.assert_allclose(value, expected, rtol=1e-6, strict=True)
        except Exception as error:
            wrong.append((spelling, repr(error)[:200]))
    assert not wrong


def test_mixed_concatenation_outlasts_the_first_use_of_another_sparse_type():
    program = """
import dask
import dask.array as da, numpy as np, sparse, spores_dask as sd
other = da.from_array(sparse.GCXS.from_numpy(np.eye(2)), chunks=1, asarray=False)
da.concatenate([other, other])
joined = da.concatenate([sd.asarray(sparse.eye(2)), da.ones((2, 1))], axis=1)
print(joined.compute().todense().tolist())
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout.strip() == "[[1.0, 0.0, 1.0], [0.0, 1.0, 1.0]]", run.stderr
