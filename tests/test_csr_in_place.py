"""Kernels read SciPy's CSR chunks where they lie, and see what a user changes in them."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse

import spores_dask as sd
from spores_dask.runtime import chunks

from .helpers import as_if_large

RNG = np.random.default_rng(0)
V, W = RNG.random((40, 3)), RNG.random(60)


def program(X, V, w):
    return X.T @ (w[:, None] * (X @ V)), (X * X) @ V, (X != 0) @ V


def matrix(index="int32"):
    X = scipy.sparse.random_array((60, 40), density=0.5, rng=0).toarray()
    X[[0, 7, 8, 59]] = 0
    X = scipy.sparse.csr_array(X)
    X.indices, X.indptr = X.indices.astype(index), X.indptr.astype(index)
    return X


def check(results, X):
    for result, expected in zip(results, program(X.toarray(), V, W), strict=True):
        np.testing.assert_allclose(chunks.to_numpy(result), expected)


@pytest.fixture
def listed(monkeypatch):
    """The chunks whose coordinates were copied."""
    seen, original = [], chunks._coordinates_of_rows
    monkeypatch.setattr(chunks, "_coordinates_of_rows", lambda chunk: seen.append(chunk) or original(chunk))
    return seen


def holding(X, sizes=-1):
    return da.from_array(X, chunks=sizes, asarray=False, name=False).persist()


@pytest.mark.parametrize("index", ["int32", "int64"])
@pytest.mark.parametrize("sizes", [-1, (25, 40), (25, 20)])
def test_kernels_copy_no_coordinates(listed, index, sizes):
    X = matrix(index)
    with as_if_large("always"):
        arrays = sd.optimize(*program(holding(X, sizes), da.from_array(V), da.from_array(W)))
        assert all(array.name.startswith("spores-") for array in arrays)
        check(sd.compute(*arrays), X)
    assert not listed


def shuffle(X):
    X.indices[:] = RNG.permutation(40)[X.indices]


def collide(X):
    X.indices[:] //= 2


def drop(X):
    X.data[::3] = 0
    X.eliminate_zeros()


@pytest.mark.parametrize("change", [shuffle, collide, drop])
@pytest.mark.parametrize("large", [False, True])
def test_a_change_in_place_is_seen(listed, change, large):
    array, step = holding(matrix()), sd.function(program)
    X = array.to_delayed().item().compute()
    with as_if_large("always", **({} if large else {"machine": {}})):
        check(sd.compute(*step(array, V, W)), X)
        assert not listed
        change(X)
        check(sd.compute(*step(array, V, W)), X)


@pytest.mark.parametrize(("at", "column"), [(-1, 40), (0, -1), (30, 2**30)])
def test_a_column_outside_the_shape_is_refused(at, column):
    array = holding(matrix())
    with as_if_large("always"):
        (product,) = sd.optimize(array @ da.from_array(V))
        array.to_delayed().item().compute().indices[at] = column
        with pytest.raises(ValueError, match=r"outside that shape|exceeds|negative"):
            sd.compute(product)
