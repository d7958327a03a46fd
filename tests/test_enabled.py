import threading

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import sparse
import xarray as xr
from dask.callbacks import Callback

import spores_dask as sd

from .helpers import random_sparse, to_dask

x = random_sparse((12, 8))
X, V = to_dask(x, 5), da.ones((8, 3), chunks=5) * 2


def is_optimized(action):
    functions = []
    with Callback(start=lambda graph: functions.extend(map(repr, graph.values()))):
        action()
    return any("spores_task" in function for function in functions)


def test_it_nests_and_leaves_no_trace():
    assert not is_optimized((X @ V).compute)
    with pytest.raises(KeyError), sd.enabled():
        with sd.enabled():
            assert is_optimized((X @ V).persist)
        assert is_optimized((X @ V).compute) and not is_optimized(lambda: (X @ V).compute(optimize_graph=False))
        np.testing.assert_allclose((X @ V).persist().compute(), x @ np.full((8, 3), 2))
        raise KeyError
    assert not is_optimized((X @ V).compute)
    with dask.config.set({"spores.enabled": True}):
        assert is_optimized((X @ V).compute)


def test_another_threads_exit_does_not_end_ours():
    def brief():
        with sd.enabled():
            pass

    with sd.enabled():
        (thread := threading.Thread(target=brief)).start()
        thread.join()
        assert is_optimized((X @ V).compute)


def test_mixed_collections_keep_their_order_and_chunks_their_types():
    with sd.enabled():
        assert dask.compute(X.sum(), dask.delayed(str)("d"), X.mean()) == (x.sum(), "d", x.mean())
        kept, _, other = dask.persist(
            X.sum(axis=0), dask.delayed(str)("d"), X - da.ones(X.shape) * da.random.random(X.shape)
        )
        assert isinstance(kept.compute(), sparse.COO) and isinstance(other.compute(), np.ndarray)
        squared = (to_dask(x, 4, "csr_matrix") ** 2).map_blocks(lambda block: block.toarray(), meta=np.empty((0, 0)))
        np.testing.assert_array_equal(squared.compute(), x**2)


def test_a_large_loss_through_xarray():
    x = scipy.sparse.random_array((200_000, 100_000), density=1e-5, rng=0).tocsr()
    u, v = (np.random.default_rng(n).random((n, 5)) for n in x.shape)
    X = xr.DataArray(sd.asarray(x, 50_000), dims=("i", "j"))
    U, V = (xr.DataArray(da.from_array(f, (50_000, 5)), dims=(axis, "k")) for f, axis in ((u, "i"), (v, "j")))
    loss = ((X - xr.dot(U, V, dim="k")) ** 2).sum(skipna=False)
    assert sd.explain(loss.data).expanded
    with sd.enabled():
        np.testing.assert_allclose(
            float(loss.compute()), (x * x).sum() - 2 * (u * (x @ v)).sum() + ((u.T @ u) * (v.T @ v)).sum()
        )


def test_on_a_cluster_the_client_plans(client):
    with sd.enabled():
        product = client.persist(to_dask(x, 4, "csr_matrix") * to_dask(x, 4, "csr_matrix"))
        assert client.compute((X @ V).sum()).result() == 6 * x.sum()
    np.testing.assert_array_equal(product.compute().toarray(), x * x)
    assert not any(client.run(lambda: "egglog" in __import__("sys").modules).values())
