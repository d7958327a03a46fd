"""`iterate` and the models on worker processes. The tests share one cluster, and those that harm it come last."""

import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from distributed import Client, get_task_stream

import spores_dask as sd
from spores_dask import models
from spores_dask.bench.meters import bytes_sent
from spores_dask.io import archives, pieces
from spores_dask.models import als, storage
from spores_dask.solvers import kept, runners
from spores_dask.trace import checkpoints, iteration

from .helpers import as_if_large
from .test_iterate import STEPS, assert_as_in_numpy, last
from .test_sharding import chosen

TALL = scipy.sparse.random_array((120_000, 1000), density=2.5e-3, rng=0, format="csr")


@pytest.fixture(scope="module")
def client():
    patient = dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"})  # else a killed one may not return
    with patient, Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as started:
        yield started


def on_threads():
    return dask.config.set(scheduler="threads")


def power_steps(x):
    """Slow to settle, so that a repeated or a missing iteration shows. On a cluster its exchanges are routed."""
    start = np.random.default_rng(0).random((x.shape[0], 8))
    with dask.config.set({"spores.exchange": "routed"}):
        return sd.iterate(lambda U, X: U + X @ (X.T @ U) / 1e4, (start,), (x,))


def ran(stream, kind):
    return sum(task["key"][0].startswith(f"spores-{kind}") for task in stream.data)


@pytest.mark.parametrize("name", STEPS)
def test_states_are_those_of_numpy(name, client, monkeypatch):
    monkeypatch.setattr(iteration, "SNAPSHOT_EVERY", 2)
    with as_if_large():
        plan = assert_as_in_numpy(name)
    assert any(stage.tasks > 1 for stage in plan.stages)


def test_a_recommender_a_table_and_pca_give_the_answers_of_threads(client, tmp_path):
    table = pd.DataFrame(dict(zip(("user", "item", "rating"), scipy.sparse.find(TALL[:4000]), strict=True)))
    features = dd.from_pandas(table.assign(item=table.item % 3)[["user", "item"]], 2)

    def answers():
        models.Recommender("explicit", 2, reg=1, bias_reg=2, max_iter=2).fit(table).save(tmp_path / "model", True)
        found = models.load(tmp_path / "model").recommend(table.user[:5], 3)
        glm = models.GLM(categorical="item").fit(features, table.rating)
        return np.r_[found.item, found.score, glm.summary().z, models.PCA(2).fit(TALL[:4000, :50]).singular_values_]

    with get_task_stream() as stream:
        found = answers()
    assert any("spores-" in str(task["key"]) for task in stream.data)
    with on_threads():
        np.testing.assert_allclose(found, answers(), rtol=1e-6)


@pytest.mark.parametrize("is_wide", [False, True])
def test_long_state_stays_and_the_traffic_is_as_predicted(is_wide, client):
    x, random = TALL.T.tocsr() if is_wide else TALL, np.random.default_rng(0)
    start, given = (*(random.random((n, 8)) for n in x.shape), 0.0), (0.1, 0.1, False, 1.0)
    X = sd.asarray(x).persist()
    with dask.config.set({"spores.machine": {"byte": 4e-8}}):
        loop = sd.iterate(als.sweep, start, (X, X.T, *given))
    next(loop)
    before = bytes_sent(client)
    found = last(loop, 2)
    moved = (bytes_sent(client) - before) / 2
    assert len(found[is_wide].chunks[0]) == 2 and moved < found[is_wide].nbytes / 5
    assert 0.5 < moved / loop.explain().bytes_moved < 2
    values = dask.compute(*found)
    with on_threads():
        X = sd.asarray(x)
        for value, expected in zip(values, last(sd.iterate(als.sweep, start, (X, X.T, *given)), 3), strict=True):
            np.testing.assert_allclose(value, expected.compute(), rtol=1e-6, atol=1e-8)


def test_a_square_matrix_gets_a_transposed_copy_where_that_moves_less(client):
    x = scipy.sparse.random_array((60_000, 50_000), density=1e-4, rng=0, format="csr")
    u, v = (np.random.default_rng(0).random((n, 8)) for n in x.shape)

    def step(V, X, U):
        for _ in range(3):
            V = V + (X.T * (V @ U.T)) @ U / 100
        return V

    loop = sd.iterate(step, (v,), (x, u))
    assert "transposed copy of X" in str(loop.explain())
    for _ in range(3):
        entries = x.tocoo()
        entries.data = entries.data * (u[entries.row] * v[entries.col]).sum(axis=1)
        v = v + entries.T @ u / 100
    np.testing.assert_allclose(next(loop)[0].compute(), v)


def test_the_form_is_chosen_with_its_cuts(client):
    random, (m, n) = np.random.default_rng(0), (200_000, 50_000)
    x = scipy.sparse.random_array((m, n), density=2e-5, rng=0)
    u, v, b = random.random((m, 64)), random.random((n, 8)), random.random((8, 64))
    X, U, V, B = dask.persist(*(sd.asarray(array, (50_000, -1)) for array in (x, u, v, b)))
    loss = ((X != 0) * (U @ (V @ B).T - X) ** 2).sum()
    with dask.config.set({"spores.ilp-time-limit": 0}):
        without = sd.explain(loss)
    with dask.config.set({"spores.extraction": "greedy"}):
        assert "chosen: for these partitions" in str(sd.explain(loss))
    plan = sd.explain(loss)
    assert "chosen: for these partitions" in str(plan) and plan.bytes_moved < without.bytes_moved
    assert (n, 64) in [tuple(sorted(stage.shape))[::-1] for stage in without.stages]
    np.testing.assert_allclose(sd.compute(loss)[0], (((u[x.row] * (v @ b)[x.col]).sum(axis=1) - x.data) ** 2).sum())


@pytest.mark.parametrize("suffix", ["npz", "parquet"])
def test_parts_are_read_and_numbered_on_the_workers(suffix, client, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "ON_WORKERS_ABOVE", 0)
    x = scipy.sparse.random_array((90, 20), density=0.6, rng=0, format="csr")
    for n in range(3):
        part = x[30 * n : 30 * n + 30].tocoo()
        table = pd.DataFrame({"user": 7 * (part.row + 30 * n), "item": part.col, "rating": part.data})
        table.to_parquet(tmp_path / f"{n}.parquet") if suffix == "parquet" else scipy.sparse.save_npz(
            tmp_path / f"{n}", part
        )
    X = sd.read_matrix(tmp_path)
    assert len(client.futures_of(X)) == X.npartitions
    np.testing.assert_array_equal(X.compute().todense(), x.toarray())


@pytest.mark.parametrize("name", ["GLM", "MLR"])
def test_linear_models_take_labels_and_weights_on_the_workers(name, client):
    y, weights = np.arange(len(TALL.indptr) - 1) % 3, np.linspace(0, 2, TALL.shape[0])
    model = getattr(models, name)(max_iter=2, tol=0)
    with on_threads():
        expected = model.fit(TALL, y, weights).loss_history_
    found = model.fit(TALL, da.from_array(y, 50_000), da.from_array(weights, 70_000)).loss_history_
    np.testing.assert_allclose(found, expected, rtol=1e-8)
    with pytest.raises(ValueError, match="NaN"):
        model.fit(TALL, da.from_array(np.where(y, y, np.nan)))


def test_a_step_in_scipys_spelling_runs_there_with_its_draws(client):
    def stepper(rng):
        def step(W, H, X):
            W *= X.dot(H) / (W.dot(H.T.dot(H)) + 1e-9)
            kept = rng.random((len(W), 1)) < 0.8
            return W, H * (X.T * (W * kept) + 1e-9) / (H @ (W.T @ (W * kept)) + 1e-9)

        return step

    X, plain = scipy.sparse.csr_matrix(TALL[:400, :50]), stepper(np.random.default_rng(0))
    state = tuple(np.random.default_rng(1).random((n, 2)) for n in X.shape)
    states = sd.iterate(stepper(np.random.default_rng(0)), state, (X,))
    for _ in range(4):
        found, state = next(states), plain(*state, X)
    assert client.futures_of(found[0]) and not states.explain().left_to_dask
    for array, expected in zip(found, state, strict=True):
        np.testing.assert_allclose(array.compute(), expected)


def test_minimize_follows_a_changing_loss_on_worker_processes(client):
    shift = [0.0]

    def callback(progress):
        shift[0] = min(progress.nit, 2) / 2

    found = sd.minimize(lambda a: np.cosh(a - shift[0]).sum(), np.full(3, 4.0), callback=callback)
    np.testing.assert_allclose(found.x, 1, atol=1e-3)


def test_minimize_reaches_the_minimum_on_worker_processes(client):
    x, y = TALL[:4000, :3], np.arange(4000.0) % 3
    result = sd.minimize(lambda w, X, y: ((X @ w - y) ** 2).sum(), np.zeros(3), (x, y))
    np.testing.assert_allclose(result.x, np.linalg.lstsq(x.toarray(), y)[0], rtol=1e-5)


def test_fits_that_are_tasks_do_not_wait_for_each_other(client):
    def fit(rank):
        return models.PCA(rank).fit(scipy.sparse.random_array((200, 5), density=0.5, rng=0)).n_components_

    worker = min(client.nthreads())
    futures = [client.submit(fit, rank, workers=[worker]) for rank in (1, 2, 3)]
    assert [future.result(timeout=120) for future in futures] == [1, 2, 3]


def test_a_loop_waits_on_its_own_client(client):
    with Client(client.scheduler.address, set_as_default=False) as other, dask.config.set(scheduler=other):
        with mock.patch.object(client, "sync", side_effect=AssertionError("the default client was asked")):
            (found,) = last(sd.iterate(lambda a: a + 1, (np.zeros(2),)), 2)
        assert other.futures_of(found) and (found.compute() == 2).all()


def test_workers_read_a_large_checkpoint(client, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "PIECE_BYTES", 2**16)
    monkeypatch.setattr(checkpoints, "PIECE_BYTES", 2**16)
    start = np.arange(60_000.0).reshape(-1, 3)
    for count in (3, 1):
        (found,) = last(sd.iterate(lambda a: a + 1, (start,), checkpoint=tmp_path, checkpoint_every=2), count)
        np.testing.assert_array_equal(found.compute(), start + 3)


def test_routes_are_worked_out_once_and_may_be_spilled(client):
    def spill(dask_worker):
        keys = list(dask_worker.data.fast)
        for _ in keys:
            dask_worker.data.evict()
        return sum(key[0] == "spores-route" and key in dask_worker.data.slow for key in keys)

    expected, loop = last(power_steps(TALL), 3)[0].compute(), power_steps(TALL)
    next(loop)
    assert min(client.run(spill).values()) >= 2  # a route and an index
    with get_task_stream() as stream:
        (found,) = last(loop, 2)
    assert ran(stream, "pick") and not ran(stream, "route")
    np.testing.assert_array_equal(found.compute(), expected)


def test_calls_on_a_persisted_matrix_share_its_routes(client):
    X, v = sd.asarray(TALL).persist(), np.arange(1000.0)
    for scale in (1, 2):
        with dask.config.set({"spores.exchange": "routed"}), get_task_stream() as stream:
            (found,) = sd.compute(X.T @ (X @ da.from_array(scale * v)))
        np.testing.assert_allclose(found, TALL.T @ (TALL @ (scale * v)))
        assert ran(stream, "pick") and bool(ran(stream, "route")) == (scale == 1)


def test_the_graph_stays_flat_and_lost_workers_change_no_digit(client, monkeypatch):
    monkeypatch.setattr(iteration, "SNAPSHOT_EVERY", 4)
    # What earlier tests left to the garbage collector is made again too.
    others = client.run_on_scheduler(lambda dask_scheduler: {key[0] for key in dask_scheduler.tasks})
    expected, loop, sizes = last(power_steps(TALL), 22)[0].compute(), power_steps(TALL), []
    for count in range(1, 23):
        (found,) = next(loop)
        sizes.append(client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
        if count in (14, 19):  # first one, and later both
            for pid in list(client.run(os.getpid).values())[: 1 + (count == 19)]:
                os.kill(pid, signal.SIGKILL)
        if count == 14:
            with get_task_stream() as stream:
                assert found.sum().compute() > 0
            again = {task["key"][0] for task in stream.data if task["key"][0].startswith("spores-stages")}
            assert 0 < len(again - others) <= 4, "each iteration has a name of its own"
            client.wait_for_workers(2, 60)
    assert min(sizes[9:13]) <= min(sizes[5:9])  # the peaks depend on when Dask frees a snapshot
    np.testing.assert_array_equal(found.compute(), expected)


def test_a_loop_outlives_workers_that_go_while_it_saves(client, tmp_path, monkeypatch):
    def sketch(state):
        if loop.iteration == 6 and not killed:
            killed.extend(client.run(os.getpid).values())
            for pid in killed:
                os.kill(pid, signal.SIGKILL)
        return checkpoints.sketch(state)

    client.wait_for_workers(2, 60)
    monkeypatch.setattr(iteration, "SNAPSHOT_EVERY", 4)
    monkeypatch.setattr(iteration, "sketch", sketch)
    killed, start = [], (np.zeros(6), 0.0)
    loop = sd.iterate(lambda a, _: (a + 1, a.sum()), start, checkpoint=tmp_path, checkpoint_every=2)
    _, early = last(loop, 6)
    found, total = last(loop, 2)
    assert killed and not client.futures_of(early) and sd.compute(early, total) == (30, 42)
    np.testing.assert_array_equal(found.compute(), np.full(6, 8))


def test_after_a_restart_a_loop_goes_back_or_says_why_it_cannot(client, tmp_path):
    def step(a, X):
        return a + np.cumsum(X, axis=0)

    client.wait_for_workers(2, 60)
    start, data = np.zeros(6), np.arange(6.0)
    saved = sd.iterate(step, (da.zeros(6).persist(),), (data,), checkpoint=tmp_path, checkpoint_every=2)
    unsaved, lost = (sd.iterate(step, (start,), (X,)) for X in (data, sd.asarray(data).persist()))
    for loop in (saved, unsaved, lost):
        last(loop, 4)
    client.restart()
    for loop in (saved, unsaved):
        np.testing.assert_array_equal(last(loop, 2)[0].compute(), 6 * data.cumsum())
    with pytest.raises(RuntimeError, match="cluster was restarted"):
        next(lost)


def test_a_worker_that_joins_is_put_to_use(client):
    client.wait_for_workers(2, 60)
    loop = power_steps(TALL)
    assert len(next(loop)[0].chunks[0]) == 2
    client.cluster.scale(3)
    client.wait_for_workers(3, 60)
    found = next(U for (U,) in loop if len(U.chunks[0]) == 3 or loop.iteration > 300)
    assert "routed" in chosen(loop.explain())
    assert len({worker for holders in client.who_has(found).values() for worker in holders}) == 3
    value = found.compute()
    with on_threads():
        np.testing.assert_allclose(value, last(power_steps(TALL), loop.iteration)[0].compute())


def test_large_factors_stay_on_the_workers_and_outlive_their_cluster(client, tmp_path, monkeypatch):
    for module, name in ((kept, "GATHERED_BYTES"), (storage, "MAPPED_BYTES"), (kept, "MAPPED_BYTES")):
        monkeypatch.setattr(module, name, 2**16)
    monkeypatch.setattr(runners, "PIECE_BYTES", 2**20)
    model, rows = models.ALS(4, max_iter=2, tol=0, random_state=0), np.array([70_000, 3, 3, 119_999])
    with on_threads():
        expected = pickle.loads(pickle.dumps(model.fit(TALL)))
    model.fit(TALL).save(tmp_path / "model")

    def assert_same(other):
        np.testing.assert_allclose(other.predict(rows, [1, 2, 3, 4]), expected.predict(rows, [1, 2, 3, 4]))
        np.testing.assert_array_equal(other.recommend(rows, 999)[:, -9:] < 0, expected.recommend(rows, 999)[:, -9:] < 0)

    for fitted in (model, models.load(tmp_path / "model")):
        assert_same(fitted)
    assert client.futures_of(model.dask_factors()[0]), "they were gathered"
    before, _ = model.dask_factors()
    client.cluster.close()
    client.close()
    with on_threads(), pytest.raises(RuntimeError, match="client is closed"):
        sd.compute(before)
    assert_same(model)
    np.testing.assert_allclose(model.row_factors_, expected.row_factors_, atol=1e-9)
    assert type(model.row_factors_) is np.ndarray and (model.seen_ != expected.seen_).nnz == 0


def test_closing_a_local_cluster_logs_no_traceback():
    program = Path(__file__).parent / "programs" / "fit_and_close.py"
    done = subprocess.run([sys.executable, program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
