"""What would exhaust the machine is announced first, with its cause. Nothing here is computed."""

import re
import warnings

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import sparse

import spores_dask as sd

M, N = 200_000, 100_000
X = sd.asarray(scipy.sparse.random_array((M, N), density=1e-5, rng=0), (M // 4, N))
U, V = (da.from_array(np.ones((n, 4)), chunks=(50_000, 4)) for n in (M, N))
P = U @ V.T


@pytest.fixture(autouse=True)
def small_machine():
    with dask.config.set({"spores.task-memory": "1GB", "spores.machine": {"threads": 2}}):
        yield


def never(*_, **__):
    raise InterruptedError("the warning comes before this")


def blocks(**meta):
    return da.concatenate([da.from_delayed(dask.delayed(never)(n), (M // 4, N), float, **meta) for n in range(4)])


CLIFFS = {
    r"`cumsum` stays Dask's.*200,000 x 100,000.*149.01 GiB.*select": lambda: P.cumsum(1).sum(),
    r"`sort` stays Dask's.*needs a dense.*`sub`": lambda: (X - P).map_blocks(np.sort).max(),
    r"declared dense.*37.25 GiB.*meta=": lambda: ((blocks() - P) ** 2).sum(),
    r"predicted to take.*tanh.*\(X != 0\)": lambda: da.tanh(X - P).sum(),
}


@pytest.mark.parametrize("message", CLIFFS)
@pytest.mark.parametrize("way", ["compute", "enabled"])
def test_a_cliff_is_announced_before_anything_runs(message, way):
    array = CLIFFS[message]()
    with pytest.warns(sd.OptimizerWarning) as caught, pytest.raises(InterruptedError), sd.enabled():
        (sd.compute if way == "compute" else dask.compute)(array, scheduler=never)
    assert any(re.search(message, str(warning.message)) for warning in caught), [str(w.message) for w in caught]


def test_a_result_that_cannot_be_held_is_announced():
    with pytest.warns(sd.OptimizerWarning, match="The result.*149.01 GiB"), pytest.raises(InterruptedError):
        sd.compute(P.rechunk(5000), scheduler=never)


def test_harmless_work_is_not():
    with warnings.catch_warnings(action="error"):
        sd.optimize(((blocks(meta=sparse.zeros((0, 0))) - P) ** 2).sum())
        sd.optimize(P[:10].cumsum(1), X.map_blocks(lambda block: block, meta=X._meta).sum(), (X @ V).cumsum(0))
        sd.optimize(da.ones((10**6, 10**6), chunks=10**5)[:5, :5], da.random.random((M, N), chunks=4000).cumsum(0))


def test_explain_counts_what_is_left_to_dask():
    plan = sd.explain(P.map_blocks(np.sort).sum())
    ((name, step),) = plan.steps_left.items()
    assert name in plan.left_to_dask and (step.shape, step.nbytes, step.chunk_bytes) == (
        (M, N),
        8 * M * N,
        8 * 50_000**2,
    )
    assert plan.cost_left == step.seconds > 10 and plan.cost_total == plan.cost_after + plan.cost_left
    assert "149.01 GiB in chunks of up to 18.63 GiB" in str(plan) and "for what is left to Dask" in str(plan)
