"""Plans for partitions and for clusters."""

import sys

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from distributed import wait

import spores_dask as sd
from spores_dask.bench.cases import als_masked_gradient
from spores_dask.bench.data import SIZES, Operands, Size
from spores_dask.io.arrays import as_rows

from .helpers import random_sparse, to_dask

CLUSTER = {"spores.machine": {"workers": 8, "threads": 8}}


def masked_gradient_by_hand(d):
    X, U, V = as_rows(d.X).tocoo(), d.U.compute(), d.V.compute()
    errors = scipy.sparse.csr_array(((U[X.row] * V[X.col]).sum(axis=1) - X.data, X.coords), X.shape)
    return errors @ V + 0.1 * U


@pytest.mark.parametrize(("shape", "layout"), [((400_000, 500), "by rows"), ((500, 400_000), "by columns")])
def test_the_layout_follows_the_partitions(shape, layout):
    X = sd.asarray(scipy.sparse.random_array(shape, density=0.01, rng=0), 25_000) * 1
    X = X.map_blocks(lambda block: block, meta=X._meta)
    U, V = (da.random.random((n, 50), chunks=(25_000, 50)) for n in shape)
    with dask.config.set(CLUSTER):
        plan = sd.explain((X * da.log(U @ V.T)).sum())
    assert f"chosen: as written, {layout}" in str(plan) and plan.tasks > 8 and plan.bytes_moved > 0


def test_many_small_chunks_make_few_tasks():
    d = Operands.generate(SIZES["quick"]._replace(entries=200_000, chunks=(500, 500)))
    (gradient,) = sd.optimize(als_masked_gradient(d))
    assert len(gradient.dask) < 1600 + 80 + 20 + 80 + 100
    np.testing.assert_allclose(gradient.compute(), masked_gradient_by_hand(d), atol=1e-9)


def test_the_memory_ceiling_steers_the_plan_and_warns():
    U = to_dask(np.random.default_rng(0).random((3000, 4)), (500, 4), "numpy")
    E = da.exp(U @ U.T)
    normalized, e = (E / E.sum()) ** 2 @ U, np.exp(U.compute() @ U.compute().T)
    with dask.config.set({"spores.task-memory": "4 MB", "spores.expand": False}):
        plan = sd.explain(da.tanh(E / E.sum()) @ U)
        assert plan.task_bytes < 4e6 and "chosen: as written, by rows, recomputing" in str(plan)
        np.testing.assert_allclose(sd.compute(da.tanh(E / E.sum()) @ U)[0], np.tanh(e / e.sum()) @ U.compute())
    with (
        dask.config.set({"spores.task-memory": 100}),
        pytest.warns(sd.OptimizerWarning, match="No plan fits"),
    ):
        sd.optimize(normalized)


def test_x_stays_in_place_and_workers_need_only_the_runtime(client):
    d = Operands.generate(Size(4000, 2000, 1_500_000, (500, 1000), 4))
    expected = masked_gradient_by_hand(d)

    def moved():
        return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())

    np.testing.assert_allclose(sd.compute(als_masked_gradient(d))[0], expected, atol=1e-9)
    before = moved()
    for step in range(5):
        client.amm.run_once()  # drops spare copies
        wait(sd.persist(als_masked_gradient(d) * (step + 2)))
    assert moved() - before < 5e6  # X has 20 MB
    assert not any(client.run(lambda: {"egglog", "highspy"} & sys.modules.keys()).values())
    measured = sd.calibrate()
    assert 1e-3 < measured["call"] < 1 and all(
        1e-12 < measured[rate] < 1e-6 for rate in ("entry", "element", "multiply-add")
    )
    assert "byte" in measured and 0 <= measured["edge"] < 10


def test_a_fill_value_survives_the_move_between_workers(client):
    x = random_sparse((40, 30))
    shifted = (to_dask(x, 5) + 1).persist()
    np.testing.assert_allclose(sd.compute(shifted.T @ shifted.sum(axis=1))[0], (x + 1).T @ (x + 1).sum(axis=1))


def test_scipy_chunks_on_the_cluster_that_are_declared_dense(client):
    x = random_sparse((8, 8))
    X = da.from_delayed(dask.delayed(scipy.sparse.csr_matrix)(x), x.shape, float)
    with dask.config.set({"spores.dense": "auto"}):
        np.testing.assert_array_equal(sd.compute(X * X)[0].toarray(), x * x)
        wait(X := X.persist())
        assert "sparse with about" in str(sd.explain(X * X))
        assert sd.compute((X * X).sum())[0] == (x * x).sum()


def test_a_worker_without_the_package_or_with_another_version_says_so(client):
    total = to_dask(random_sparse((9, 9)), 9).sum()
    client.run(exec, "import spores_dask.version as v; v.BUILD = v.VERSION + '+other'", {})
    with pytest.raises(RuntimeError, match=r"This worker has spores_dask [\d.]+\+other"):
        sd.compute(total)
    client.run(
        exec,
        "import sys; sys.modules.update({n: None for n in sys.modules if n.startswith('spores_dask')})",
        {},
    )
    with pytest.raises(RuntimeError, match="not installed on this worker"):
        sd.compute(total + 1)
