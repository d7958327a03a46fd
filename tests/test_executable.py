"""Compiled programs give the same values directly, in workspaces, and as Dask's tasks."""

import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from dask.callbacks import Callback

import spores_dask as sd
from spores_dask.execute import binding, executors
from spores_dask.runtime import workspaces
from spores_dask.runtime.memo import IdentityMemo
from spores_dask.runtime.ones import unchanging_values

from .helpers import as_if_large, dense

rng = np.random.default_rng(0)
S = scipy.sparse.random_array((300, 50), density=0.2, rng=rng, format="csr")
w, v, U, V = rng.random(300), rng.random(50), rng.random((300, 4)), rng.random((50, 4))


def hessian_product(X, w, v):
    return X.T @ (w * (X @ v))


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


@pytest.mark.parametrize("kernels", ["auto", "always"])
@pytest.mark.parametrize(
    "step",
    [
        lambda X, w, v, U, V: (hessian_product(X, w, v),),
        lambda X, w, v, U, V: (X.T @ (1 / (1 + np.exp(-(X @ v))) - w) / 300, (X @ v).max(), (X * X).sum()),
        lambda X, w, v, U, V: (V * (X.T @ U) / (V @ (U.T @ U) + 1e-9), (U.T @ X)[:, None, :]),
    ],
)
def test_a_small_call_runs_in_a_workspace_and_builds_no_graph(step, kernels, monkeypatch):
    runs, graphs = counted(monkeypatch, workspaces._Workspace, "run"), counted(monkeypatch, binding.Binding, "add_to")
    traced, X = sd.function(step), sd.asarray(S)
    given = [(w, v, U, V), (2 * w[::-1], v + 1, np.asfortranarray(U), -V)]
    with dask.config.set({"spores.kernels": kernels}):
        results = [sd.compute(*traced(X, *arguments)) for arguments in given]
    for values, arguments in zip(results, given, strict=True):  # the second call has not touched the first one's
        for value, expected in zip(values, step(S.toarray(), *arguments), strict=True):
            np.testing.assert_allclose(dense(value), expected, rtol=1e-12)
    assert len(runs) == 2 and not graphs


@pytest.mark.parametrize("chunks", [(110, 20), (300, 50)])
def test_workspaces_of_several_jobs_follow_every_change_of_their_inputs(chunks, monkeypatch):
    def step(X, w, v):
        means = np.exp(X @ v)
        return X.T @ (means - w), (w * means).sum()

    def check(X, w, v):
        runs.clear()
        for value, expected in zip(sd.compute(*traced(X, w, v)), step(dense(X.compute()), w, v), strict=True):
            np.testing.assert_allclose(value, expected, rtol=1e-11)
        assert len({run[0] for run in runs}) > 1

    runs, traced = counted(monkeypatch, workspaces._Workspace, "run"), sd.function(step)
    X, other = sd.asarray(S, chunks), sd.asarray(S[::-1], chunks)
    chunk = X.dask[X.name, 0, 0]
    with as_if_large("always", layout="rows", tuning={"series-entries": 200}), dask.config.set(num_workers=2):
        check(X, w, v)
        check(X, w[::-1], -v)
        chunk.data[::2] = 0.5
        check(X, w, v)
        chunk.data = np.repeat(chunk.data / 2, 2)[::2]
        check(X, w, v)
        chunk.data[0] = 3
        check(X, w, v)
        check(other, w, v)
        check(X, w, v)


def test_a_workspace_keeps_no_input_alive_and_forgets_a_promise_of_ones():
    traced, X, weights = sd.function(hessian_product), sd.asarray((S != 0) * 1.0, -1), w.copy()
    values = X.dask[X.name, 0, 0].data
    with dask.config.set({"spores.kernels": "always"}):
        with unchanging_values():
            once = sd.compute(traced(X, weights, v))[0]
        values *= 2
        np.testing.assert_allclose(sd.compute(traced(X, weights, v))[0], 4 * once)
    watched = weakref.ref(values), weakref.ref(weights)
    del X, values, weights
    gc.collect()
    assert [each() for each in watched] == [None, None]


def test_a_workspace_leaves_extreme_values_to_extended_precision():
    def product(A, B, v):
        return (A @ B) @ v

    A, B, large = np.full((40, 40), 1e-200), np.full((40, 40), 1e200), np.full(40, 1e200)
    np.testing.assert_allclose(sd.function(product)(sd.asarray(A), B, large).compute(), product(A, B, large))


def test_a_result_sees_no_later_change_and_the_next_call_sees_each():
    traced, X, weights = sd.function(hessian_product), S.copy(), w.copy()
    results, expected = [], []

    def call():
        results.append(traced(X, weights, sd.asarray(v)))
        expected.append(hessian_product(X.toarray(), weights, v))

    call(), call()
    X.data[7] = 100
    call()
    X.indices[X.indptr[1] - 1] += 1 if X.indices[X.indptr[1] - 1] < 49 else 0
    weights *= 2
    call()
    X.indices[:], X.has_sorted_indices = 49 - X.indices, False
    call(), call()
    np.testing.assert_allclose([np.asarray(result) for result in results], expected, rtol=1e-12)


def test_csr_chunks_are_followed_when_they_change_in_place():
    chunk = S.copy()
    X = da.Array({("rows", 0, 0): chunk}, "rows", ((300,), (50,)), meta=scipy.sparse.csr_array((0, 0)))
    traced = sd.function(hessian_product)
    for _ in range(3):
        np.testing.assert_allclose(traced(X, w, v).compute(), hessian_product(chunk.toarray(), w, v), rtol=1e-12)
        chunk.data *= 2
        chunk.indices[:] = (chunk.indices + 1) % 50


def test_a_result_is_an_ordinary_dask_array():
    result, expected = sd.function(hessian_product)(sd.asarray(S), w, v), hessian_product(S, w, v)
    with dask.annotate(retries=3):
        assert not any(layer.annotations for layer in result.dask.layers.values())
    for same in (pickle.loads(pickle.dumps(result)), result.persist(), result + 0, result.copy()):
        np.testing.assert_allclose(same.compute(), expected)
    result[0] = expected[0] = -1
    np.testing.assert_allclose(result.compute(), expected)


def test_callbacks_and_a_chosen_scheduler_see_the_tasks():
    seen, traced = [], sd.function(hessian_product)

    def get(graph, keys, **options):
        seen.append("scheduler")
        return dask.get(graph, keys)

    for compute in (
        lambda: traced(sd.asarray(S), w, v).compute(),
        lambda: sd.compute(hessian_product(sd.asarray(S), w, v))[0],
    ):
        for context in (Callback(pretask=lambda *_: seen.append("callback")), None):
            seen.clear()
            with context or dask.config.set(scheduler=get):
                np.testing.assert_allclose(compute(), hessian_product(S, w, v))
            assert set(seen) == {"callback" if context else "scheduler"}


def test_calls_from_several_threads_keep_apart():
    traced, X = sd.function(hessian_product), sd.asarray(S)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: traced(X, w, n * v).compute(), range(200)))
    np.testing.assert_allclose(results, np.arange(200)[:, None] * hessian_product(S, w, v))


def test_an_error_on_one_thread_ends_the_run_and_the_next_succeeds(monkeypatch):
    A = rng.random((3000, 3))
    total, threads = np.tanh(sd.asarray(A, 500) @ A.T).sum(), set()
    run_job, both = executors.run_job, threading.Barrier(2, timeout=60)

    def failing(*arguments):
        threads.add(threading.current_thread())
        both.wait()
        if threading.current_thread() is not threading.main_thread():
            raise ZeroDivisionError
        return run_job(*arguments)

    with dask.config.set(num_workers=2):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(executors, "run_job", lambda *given: (failing if len(threads) < 2 else run_job)(*given))
            sd.compute(total)
        np.testing.assert_allclose(sd.compute(total)[0], np.tanh(A @ A.T).sum())


def test_callers_that_race_for_a_memo_get_one_value():
    memo, first = IdentityMemo(), []
    second = memo.get([w], lambda: first.append(memo.get([w], list)) or [])
    assert second is first[0] is memo.get([w], list)
