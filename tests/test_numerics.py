"""What a result means: docs/results.md."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import sparse

import spores_dask as sd
from spores_dask.runtime import vectorized

from .helpers import as_if_large, assert_optimized, dense, optimized, random_sparse, to_dask


@pytest.fixture(params=["never", "always"])
def kernels(request):
    with as_if_large(request.param):
        yield


def test_an_absent_entry_is_an_exact_zero(kernels):
    x = random_sparse((12, 9), 0.3)
    x[3] = 0
    hostile = np.where(x == 0, np.resize([np.inf, np.nan, 0], x.shape), 2.0)
    X, H, w = to_dask(x, 5), to_dask(hostile, 5, "numpy"), np.where(x.any(axis=1), 1.0, np.inf)
    assert_optimized((X * H).sum(axis=0), 2 * x.sum(axis=0))
    assert_optimized(X / H, x / 2)
    assert_optimized((X * w[:, None]).sum(axis=1), x.sum(axis=1))
    assert_optimized(to_dask(x[0], 5) * H[0], 2 * x[0])


def test_inf_and_nan_at_stored_entries_spread(kernels):
    x = np.array([[1, 0], [0, np.inf], [np.nan, 0]])
    np.testing.assert_array_equal(optimized(to_dask(x, 2) @ np.ones(2))[0], [1, np.inf, np.nan])


def test_integers_and_booleans_keep_their_own_arithmetic(kernels):
    x = np.array([[100, 0], [0, 2]], np.int8)
    X = to_dask(x, 1)
    assert_optimized(X * np.int8(2) * 1.0, [[-56, 0], [0, 4]])
    assert_optimized(((X > 0) + (X > 1)).sum(), 2)
    assert optimized(to_dask(np.diag([2**62 + 1, 2]), 1).sum())[0] == 2**62 + 3


def test_float32_sums_accumulate_in_float64(kernels):
    x = np.full((1000, 1000), 0.1, np.float32)
    (total,) = optimized(to_dask(x, 1000).sum())
    assert total.dtype == np.float32 and total == np.float32(x.sum(dtype=float))


@pytest.mark.parametrize("index", [np.int32, np.int64])
@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.csr_matrix, scipy.sparse.csc_array])
def test_duplicates_unsorted_entries_and_stored_zeros(kind, index, kernels):
    chunk = kind((np.array([1.0, 2, 3, 0, 4]), np.array([2, 0, 2, 1, 0], index), np.array([0, 3, 3, 5], index)), (3, 3))
    x, X = chunk.toarray(), da.from_array(chunk, chunks=3, asarray=False)
    assert_optimized(X * X, x * x)
    assert_optimized((sd.asarray(chunk) != 0).sum(), (x != 0).sum())


def test_fill_values_empty_chunks_and_empty_axes(kernels):
    x = random_sparse((8, 6))
    filled = da.from_array(sparse.COO.from_numpy(x + 1, fill_value=1), chunks=((3, 0, 5), (6,)), asarray=False)
    assert_optimized((filled * filled).sum(axis=0), ((x + 1) ** 2).sum(axis=0))
    assert_optimized(to_dask(0 * x, 4) @ np.ones(6), np.zeros(8))
    np.testing.assert_array_equal(dense(sd.compute(to_dask(x[:0], 4).sum(axis=0))[0]), np.zeros(6))


def test_a_huge_sparse_array_with_a_fill_value_is_not_made_dense():
    (result,) = sd.compute(da.exp(2 * sd.asarray(scipy.sparse.eye_array(100_000))))
    assert (result.nnz, result.fill_value, result[0, 0]) == (100_000, 1, np.exp(2))


def test_a_chunk_that_belies_its_array_is_reported():
    X = to_dask(random_sparse((8, 6)), 4).map_blocks(lambda block: block[:2], meta=sparse.zeros((0, 0)))
    with pytest.raises(ValueError, match="a chunk has shape"):
        sd.compute(X.sum())


def test_the_checking_mode_reports_a_difference(monkeypatch):
    X = sd.asarray(scipy.sparse.random_array((4000, 3000), density=1e-3, rng=0))
    U, V = da.random.random((4000, 3)), da.random.random((3000, 3))
    result = sd.check(((X - U @ V.T) ** 2).sum(), X.T @ U)
    assert result and len(result.errors) == 2
    monkeypatch.setitem(vectorized._ARITHMETIC, "sub", np.add)
    with (
        dask.config.set({"spores.check": True, "spores.kernels": "never"}),
        pytest.warns(sd.OptimizerWarning, match="DIFFER"),
    ):
        sd.compute((X * (X - U @ V.T)).sum())


@pytest.mark.parametrize(
    "text",
    [
        "(X * np.log(U @ V.T - 1)).sum(axis=1)",
        "((X != 0) * (1 / (1 + np.exp(-U @ V.T)) - X)) @ V",
        "(X * np.exp(np.log(U @ V.T) / 2) + X * np.log(U @ V.T)).sum(axis=0)",
        "X.T @ np.exp(X @ V / 50)",
    ],
)
def test_exp_and_log_in_vectors_on_rows_of_any_length(text):
    rng = np.random.default_rng(0)
    x = random_sparse((300, 200), 0.01)
    x[0], x[1], x[2, :8], x[3, :9] = 1, 0, 1, 1
    values = {"X": x, "U": rng.random((300, 9)) + 0.4, "V": rng.random((200, 9)) + 0.4}
    arrays = {name: to_dask(value, 90, "coo" if name == "X" else "numpy") for name, value in values.items()}
    array = eval(text, {"np": da, **arrays})
    with as_if_large("always"):
        costly = [stage for stage in sd.explain(array).stages if "exp(" in stage.formula or "log(" in stage.formula]
        assert costly and all(stage.method.startswith("kernel") for stage in costly)
        assert_optimized(array, eval(text, {"np": np, **values}))
