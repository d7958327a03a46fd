"""Importing the package changes no result of other code."""

import inspect
import pickle
import sys
import types
import warnings

import dask
import dask.array as da
import numpy as np
import pytest
import sparse
from dask.delayed import Delayed

import spores_dask as sd
from spores_dask.compat.patching import wrap_in_place

from .helpers import dense, random_sparse, to_dask
from .test_processes import run

x = random_sparse((6, 4), 0.5)


def test_what_was_imported_first_is_the_same_object_and_gives_the_same_values():
    run("imported_last.py")


def test_sparse_compiles_nothing_for_arrays_without_entries(tmp_path):
    run("without_entries.py", DASK_SPORES__CACHE_DIR=str(tmp_path))


def scaled(value, factor=2, *, shift=0):
    return abs(value) * factor + shift


def test_a_function_that_is_wrapped_in_place_keeps_its_defaults_its_signature_and_its_name():
    signature = inspect.signature(scaled)
    wrap_in_place(scaled, lambda stock, *args, **options: [stock(*args, **options)], abs=lambda value: -value)
    wrap_in_place(scaled, lambda stock, *args, **options: 2 * stock(*args, **options))
    assert scaled(3) == [-6, -6] and scaled(3, factor=1, shift=1) == [-2, -2] and abs(3) == 3
    assert inspect.signature(scaled) == signature and pickle.loads(pickle.dumps(scaled)) is scaled


def test_stacks_that_stock_dask_makes_are_its_own():
    arrays = [to_dask(x, 3), sparse.COO.from_numpy(2 * x)]
    stacked = da.stack(arrays)
    assert stacked.name == inspect.unwrap(da.stack)(arrays).name
    np.testing.assert_array_equal(dense(stacked.compute()), [x, 2 * x])
    with pytest.raises(ValueError, match="same shape"):
        da.stack([to_dask(x, 3), da.ones(3)])


def test_sparse_chunks_of_text_are_joined():
    words = np.array(["a", "", "b", ""])
    np.testing.assert_array_equal(da.from_array(sparse.COO.from_numpy(words), 2).compute().todense(), words)


def test_chunks_with_other_fill_values_are_joined():
    X = to_dask(x, 3)
    joined = da.concatenate([X + np.nan, X + 1, da.ones(x.shape), X + np.nan]).compute()
    np.testing.assert_array_equal(dense(joined), np.concatenate([x + np.nan, x + 1, np.ones(x.shape), x + np.nan]))


def test_only_assignments_pass_over_a_sparse_like():
    X = to_dask(x, 3)
    with pytest.raises(TypeError):
        da.core.asanyarray([1.0], like=X)
    X[X > 2] = 0
    np.testing.assert_array_equal(dense(sd.compute(X)[0]), np.where(x > 2, 0, x))


def test_an_assigned_value_may_come_from_a_delayed_call():
    A = da.zeros(4, chunks=2)
    A[1:] = da.from_delayed(dask.delayed(np.arange)(3.0), (3,), float)
    np.testing.assert_array_equal(A.compute(), [0, 0, 1, 2])


@pytest.fixture
def expression_array(monkeypatch):
    """A collection that passes for one of the dask-array package's."""
    monkeypatch.setitem(sys.modules, "dask_array", types.ModuleType("dask_array"))
    kind = type("Array", (Delayed,), {"__module__": "dask_array._collection"})
    return kind("seven", {"seven": 7})


def test_arrays_of_the_dask_array_package_bring_a_warning_only_where_we_are_asked(expression_array):
    with sd.enabled(), pytest.warns(sd.OptimizerWarning, match="dask-array package are not optimized"):
        assert expression_array.compute() == 7
    with pytest.warns(sd.OptimizerWarning, match="dask-array package are not optimized"):
        assert sd.compute(to_dask(x, 3).sum(), {"other": expression_array}) == (x.sum(), {"other": 7})
    with warnings.catch_warnings(action="error"):
        assert expression_array.compute() == 7
