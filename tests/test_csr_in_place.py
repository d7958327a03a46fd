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


@pytest.mark.parametrize("change", [shuffle, collide])
@pytest.mark.parametrize("large", [False, True])
def test_linear_kernels_take_entries_in_any_order(listed, change, large):
    X, step = matrix("int64"), sd.function(lambda X, V: X.T @ (W[:, None] * (X @ V)))
    change(X)
    with as_if_large("always", dense="always", **({} if large else {"machine": {}})):
        np.testing.assert_allclose(step(X, V), program(X.toarray(), V, W)[0])
        np.testing.assert_allclose(sd.compute(step(holding(X), V))[0], program(X.toarray(), V, W)[0])
    assert not listed


@pytest.mark.parametrize(
    ("index", "name", "at", "value"),
    [
        ("int32", "indices", -1, 40),
        ("int32", "indices", 0, -1),
        ("int32", "indices", 30, 2**30),
        ("int64", "indices", 30, 2**32 + 1),
        ("int32", "indptr", 3, -5),
        ("int64", "indptr", 3, 2**40),
    ],
)
@pytest.mark.parametrize("text", ["X @ V", "X.T @ (X @ V)", "(X * X) @ V"])
def test_an_index_outside_the_shape_is_refused(text, index, name, at, value):
    array = holding(matrix())
    with as_if_large("always"):
        (product,) = sd.optimize(eval(text, {"X": array, "V": da.from_array(V)}))
        X = array.to_delayed().item().compute()
        X.indices, X.indptr = X.indices.astype(index), X.indptr.astype(index)
        getattr(X, name)[at] = value
        with pytest.raises(ValueError, match=r"outside (its|that) shape|exceeds|negative"):
            sd.compute(product)
