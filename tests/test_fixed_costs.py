"""What a fit saves by finding its steps again, and by reading its data in place, must not show in its results."""

import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import dask
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from dask.highlevelgraph import HighLevelGraph
from sklearn.linear_model import Ridge
from threadpoolctl import threadpool_limits

import spores_dask as sd
from spores_dask import models
from spores_dask.io.arrays import lent
from spores_dask.io.features import Feature, design_matrix
from spores_dask.runtime.entries import row_starts
from spores_dask.runtime.threads import _blas, single_threaded_blas
from spores_dask.solvers import steps
from spores_dask.solvers.runners import Runner
from spores_dask.trace.arguments import bound
from spores_dask.trace.steps import LoopStep

from .helpers import Ran, random_sparse

rng = np.random.default_rng(0)
x, y = random_sparse((60, 5), 0.6), rng.normal(size=60)


def ridge(X):
    return models.GLM("gaussian", alpha=0.1, tol=1e-12).fit(X, y)


def scaled(X, v, factor):
    return factor * (X @ v), (X @ v).sum()


def back(X, u):
    return X.T @ u


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_a_second_fit_compiles_nothing_and_sees_a_change_in_place(form):
    X = form(x)
    first = ridge(X)
    before = first.predict(X, lazy=True)
    values = X if form is np.array else X.data
    values[:20] *= -3
    with mock.patch.object(steps, "Rewriting", side_effect=AssertionError):
        second = ridge(X)
    np.testing.assert_allclose(second.coef_, Ridge(6, solver="svd").fit(X @ np.eye(5), y).coef_, atol=1e-6)
    np.testing.assert_allclose(before.compute(), x @ first.coef_ + first.intercept_)
    values[3] = np.nan
    with pytest.raises(ValueError, match="contains NaN"):
        ridge(X)


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_nothing_keeps_the_data_of_a_fit(form):
    X = form(x)
    values = X if form is np.array else X.data
    memory, model = weakref.ref(values if values.base is None else values.base), ridge(X)
    del X, values
    gc.collect()
    assert memory() is None and model.coef_.any()


def test_steps_run_without_graphs_and_their_kept_results_are_dask_arrays():
    runner, X, v = Runner(), lent(scipy.sparse.csr_array(x), (25, 5)), np.arange(5.0)
    for factor in (2.0, -1.0):
        runner.compute(back, X, runner.keep_first(scaled, X, v, factor)[0])
        with mock.patch.object(HighLevelGraph, "__init__", side_effect=AssertionError):
            kept, total = runner.keep_first(scaled, X, v, factor)
            found = runner.compute(back, X, kept)
        np.testing.assert_allclose(total, (x @ v).sum())
        np.testing.assert_allclose(found, factor * x.T @ x @ v)
        np.testing.assert_allclose(dask.compute(kept + 1)[0], factor * x @ v + 1)
    with Ran() as ran:  # a user's callback still sees the tasks
        np.testing.assert_allclose(runner.compute(back, X, kept), found)
    assert ran.names
    kept[:] = 1
    np.testing.assert_allclose(runner.compute(back, X, kept), x.sum(axis=0))


def test_a_column_outside_the_matrix_is_refused():
    X = scipy.sparse.csr_array(x)
    X.indices[-1] = 10**6
    with pytest.raises(ValueError, match="outside that shape"):
        ridge(X)


@pytest.mark.parametrize("height", [2, 7, 100])
@pytest.mark.parametrize(("line", "gap"), [(np.s_[1], (1, 8)), (np.s_[:, 3], (1, 3))])
def test_a_full_line_is_found_and_one_with_a_gap_is_not(height, line, gap):
    values = np.zeros((height, 9))
    values[line] = 1
    assert bound(sd.asarray(scipy.sparse.csr_array(values))).statistics.has_full_lines
    values[gap] = 0
    assert not bound(sd.asarray(scipy.sparse.csr_array(values))).statistics.has_full_lines


@pytest.mark.parametrize("count", [0, 1, 4, 200])
def test_row_starts_are_those_of_a_search(count):
    rows = np.sort(rng.integers(2, 8, count)).astype(np.uint8)
    for first, last in [(2, 8), (-3, 3), (0, 6), (3, 9), (4, 5), (9, 300)]:
        np.testing.assert_array_equal(row_starts(rows, first, last), rows.searchsorted(np.arange(first, last + 1)))


def test_a_design_matrix_of_several_blocks():
    features = [Feature("a", list("xyz"), 1), Feature("b", None), Feature("c", ["only"], 1), Feature("d", list("uv"))]
    a, b, _, d = columns = [rng.integers(low, high, 20_000) for low, high in [(-1, 3), (-2, 3), (0, 1), (-1, 2)]]
    expected = np.column_stack([a == 1, a == 2, b, d == 0, d == 1])
    matrix = design_matrix(features, columns)
    np.testing.assert_array_equal(matrix.toarray(), expected)
    assert matrix.nnz == np.count_nonzero(expected) and matrix.has_canonical_format


def test_a_nearly_full_design_matrix_has_rows_of_one_length():
    features = [Feature("a", list("vwxyz"), 1), Feature("b", None), Feature("c", ["only"], 1)]
    a, b, _ = columns = [rng.integers(low, high, 20_000) for low, high in [(-1, 5), (-9, 9), (0, 1)]]
    matrix = design_matrix(features, columns)
    np.testing.assert_array_equal(matrix.toarray(), np.column_stack([a[:, None] == [1, 2, 3, 4], b]))
    assert set(np.diff(matrix.indptr)) == {2} and (np.diff(matrix.indices.reshape(-1, 2)) > 0).all()


@pytest.mark.parametrize("last", ["late", None])
def test_a_category_shows_what_only_its_last_row_has(last):
    codes = pd.Categorical([*["b", "a"] * 10_000, last], ["unused", "b", "late", "a"])
    frame, y = pd.DataFrame({"kind": codes}), np.r_[[1.0, 3.0] * 10_000, 7.0]
    if last is None:
        with pytest.raises(ValueError, match="missing values, first in the row with the index 20000"):
            models.GLM().fit(frame, y)
    else:
        model = models.GLM().fit(frame, y)
        assert model.feature_names_ == ["kind[late]", "kind[a]"]
        np.testing.assert_allclose(model.coef_, [6, 2], rtol=1e-6)


def multiplied(v, X, turned, shift, factor):
    return (factor * (turned @ (X @ v)) + shift,)


def test_a_second_loop_is_not_traced_and_reads_its_own_data():
    def third_state(X, shift, factor=0.5):
        runner = Runner()
        states = runner.iterate(multiplied, (np.ones(5),), X, runner.transposed(X), shift, factor)
        return [next(states) for _ in range(3)][-1][0].compute()

    def expected(x, shift, factor=0.5):
        return functools.reduce(lambda v, _: multiplied(v, x, x.T, shift, factor)[0], range(3), np.ones(5))

    X = sd.asarray(scipy.sparse.csr_array(x))
    np.testing.assert_allclose(third_state(X, x[0]), expected(x, x[0]))
    np.testing.assert_allclose(third_state(X, x[0], 2.0), expected(x, x[0], 2.0))
    memory = weakref.ref(X.dask[X.name, 0, 0].data)
    del X
    gc.collect()
    assert memory() is None
    with mock.patch.object(LoopStep, "trace", side_effect=AssertionError):
        found = third_state(sd.asarray(scipy.sparse.csr_array(-x[:, ::-1])), x[1])
    np.testing.assert_allclose(found, expected(-x[:, ::-1], x[1]))


def test_blas_gets_its_threads_back_after_the_last_task():
    def threads():
        return {library.get_num_threads() for library in _blas()}

    first, last = single_threaded_blas(), single_threaded_blas()
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as other_thread:
        first.__enter__()
        other_thread.submit(last.__enter__).result()
        first.__exit__(None, None, None)
        assert threads() == {1}
        other_thread.submit(last.__exit__, None, None, None).result()
        assert threads() == {2}
