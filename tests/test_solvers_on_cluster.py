"""The solvers' loops on workers. These are threads, and the tests that harm them come last. A task costs some
milliseconds, so most fits are cut short, and compared with the same iterations in this process."""

import gc
import logging
import time

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from distributed import Client
from sklearn.exceptions import ConvergenceWarning

import spores_dask as sd
from spores_dask import models
from spores_dask.cluster.placement import recount, worker_addresses
from spores_dask.execute.remote import recorder
from spores_dask.execute.remote.arrays import RemoteArray, persisted, read
from spores_dask.ir.sharding import WHOLE, Sharding
from spores_dask.runtime import task
from spores_dask.solvers import objectives
from spores_dask.solvers.runners import place

WIDE = scipy.sparse.random_array((300, 1200), density=0.02, rng=0, format="csr")
SCORES = WIDE @ np.random.default_rng(0).normal(size=1200)
COUNTS, CLASSES = np.round(np.exp(SCORES / 4)), np.digitize(SCORES, [-1, 1])


@pytest.fixture(scope="module")
def client():
    quiet = {
        "distributed.worker.profile.enabled": False,
        "distributed.admin.system-monitor.interval": "1h",
        "distributed.admin.system-monitor.gil.enabled": False,
        "distributed.worker.memory.monitor-interval": "1h",
        "distributed.admin.tick.interval": "1s",
    }
    options = {"processes": False, "dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL}
    with dask.config.set(quiet), Client(n_workers=2, threads_per_worker=1, **options) as started:
        yield started


@pytest.fixture(autouse=True)
def small_arrays_are_sharded():
    machine = {"entry": 1e-4, "element": 1e-4, "multiply-add": 1e-4, "byte": 1e-5}
    with dask.config.set({"spores.machine": machine, "spores.kernels": "never", "spores.ilp-time-limit": 0.02}):
        yield


def on_threads():
    return dask.config.set({"scheduler": "sync", "spores.machine": {}})


class Watch:
    """Notes the calls of compiled steps in each graph that a solver sends, and the cells of the arrays it fetches."""

    def __init__(self, monkeypatch):
        def fetching(owner, thunks=()):
            self.calls.append(len(owner._calls))
            values = fetch(owner, thunks)
            self.fetched += [sum(map(np.size, values))] if values else []
            return values

        self.calls, self.fetched, fetch = [], [], recorder.Recorder.fetch
        monkeypatch.setattr(recorder.Recorder, "fetch", fetching)


def test_remote_arrays_do_as_numpy_does_in_any_sharding(client):
    def algebra(a, b, column):
        Q, R = np.linalg.qr(a)
        return [
            np.where(a > 0.5, a * column, -b) / b.max() + (a - b).mean(axis=0),
            a.sum(axis=1, keepdims=True) * np.vdot(a, b),
            np.concatenate([a.T, b.T]) @ a,
            Q @ R + Q @ (Q.T @ b),
            abs(np.linalg.qr(b.astype(np.float32), "r")),
            (a > 2).any() | (b > 0).all(),
        ]

    given = [np.random.default_rng(n).random((11, width)) for n, width in enumerate((4, 4, 1))]
    rows, others, columns = (
        Sharding((0,), ((0, 2, 7, 11),)),
        Sharding((0,), ((0, 5, 11),)),
        Sharding((1,), ((0, 1, 4),)),
    )
    for shardings in [(WHOLE, WHOLE), (rows, rows), (rows, others), (WHOLE, others), (columns, rows), (rows, columns)]:
        owner = recorder.Recorder(client)
        a, b = (+RemoteArray.of_numpy(owner, *pair) for pair in zip(given, shardings, strict=False))
        results = algebra(a, b, given[2])
        assert all(type(result) is RemoteArray for result in results)
        for found, expected in zip(read(*results), algebra(*given), strict=True):
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
        np.testing.assert_array_equal(persisted([b])[0].compute(), given[1])


FITS = {
    "ridge": (lambda: models.GLM("poisson", alpha=1e-4, max_iter=2, tol=0), COUNTS),
    "lasso": (lambda: models.GLM("gaussian", alpha=4e-2, l1_ratio=0.9, max_iter=2, tol=0), SCORES),
    "classes": (lambda: models.MLR(30, max_iter=3, tol=0), CLASSES),
}


@pytest.mark.parametrize("name", FITS)
def test_a_linear_model_fetches_only_numbers_and_its_result(name, client, monkeypatch):
    make, y = FITS[name]
    with on_threads():
        expected = make().fit(WIDE, y)
    watch = Watch(monkeypatch)
    found = make().fit(WIDE, y)
    np.testing.assert_allclose(found.loss_history_, expected.loss_history_, rtol=1e-6)
    np.testing.assert_allclose(found.coef_, expected.coef_, atol=1e-6)
    assert len(watch.fetched) == 1 and expected.coef_.any()
    assert name == "lasso" or max(watch.calls) > 1


def test_steps_and_folds_share_one_copy_of_a_dense_matrix(client, monkeypatch):
    def fetch(owner, thunks=()):
        tasks = client.cluster.scheduler.tasks.values()
        held.append(sum(task.nbytes for task in list(tasks) if task.who_has and task.prefix.name == "spores-held"))
        return original(owner, thunks)

    x, held, original = np.random.default_rng(0).normal(size=(300, 40)), [], recorder.Recorder.fetch
    model = models.GLM("gaussian", alpha=[10.0], cv=2, tol=1e-2)
    with on_threads():
        expected = model.fit(x, SCORES).cv_deviance_
    monkeypatch.setattr(recorder.Recorder, "fetch", fetch)
    gc.collect()
    np.testing.assert_allclose(model.fit(x, SCORES).cv_deviance_, expected)
    assert x.nbytes <= max(held) < 1.5 * x.nbytes


def test_nearly_parallel_columns_are_whitened_there_too(client):
    x = np.random.default_rng(0).normal(size=(200, 3))
    x[:, 2] = x[:, 1] + 1e-6 * x[:, 2]
    y = x @ [1, 2e5, -2e5] + np.random.default_rng(1).normal(size=200)
    expected = np.linalg.lstsq(np.c_[x, np.ones(200)], y)[0]
    np.testing.assert_allclose(models.GLM("gaussian", alpha=0).fit(x, y).coef_, expected[:3], rtol=1e-4)


def test_the_basis_of_pca_stays_on_the_workers(client, monkeypatch):
    watch, x = Watch(monkeypatch), WIDE * np.arange(1, 1201) ** -0.5
    found = models.PCA(3, tol=1e-3).fit(x)
    centred = x.toarray() - x.mean(axis=0)
    np.testing.assert_allclose(found.singular_values_, np.linalg.svd(centred, compute_uv=False)[:3], rtol=1e-5)
    assert watch.fetched[-1] == 3 * 1200 and max(watch.fetched[:-1]) < 1200 and max(watch.calls) > 1


def least_squares(p, X, y):
    return ((X @ p["w"] + p["b"] - y) ** 2).sum() + (p["w"] ** 2).sum() + p["b"] ** 2


def assert_as_on_threads(method, count, callback=None):
    def run(callback):
        with pytest.warns(ConvergenceWarning, match="max_iter"):
            start = {"w": np.zeros(1200), "b": 0.0}
            return sd.minimize(least_squares, start, (WIDE, SCORES), method, max_iter=count, callback=callback)

    with on_threads():
        expected = run(None)
    found = run(callback)
    np.testing.assert_allclose(found.loss_history, expected.loss_history)
    for name, value in dask.compute(found.x)[0].items():
        np.testing.assert_allclose(value, expected.x[name], atol=1e-8)
    return found


@pytest.mark.parametrize("method", ["newton-cg", "l-bfgs"])
def test_minimize_spreads_its_parameters(method, client, monkeypatch):
    monkeypatch.setattr(objectives, "CLIENT_BYTES", 8)
    watch, result = Watch(monkeypatch), assert_as_on_threads(method, 3)
    holders = {worker for workers in client.who_has(result.x["w"]).values() for worker in workers}
    assert len(holders) == 2 and not watch.fetched


def test_minimize_leaves_a_saddle_there_too(client):
    with dask.config.set({"spores.machine": {}}):
        result = sd.minimize(lambda p: (p[0] * p[1] - 1) ** 2 + (p[0] - p[1]) ** 2, (0.0, 0.0), tol=1e-3)
    assert result.success and abs(result.x[0]) == pytest.approx(1, 1e-2) and type(result.x[0]) is np.float64


def test_a_loss_that_changes_is_followed(client):
    def run():
        weight = [1.0]
        with pytest.warns(ConvergenceWarning, match="max_iter"):
            loss, change = lambda w: (da.exp(w) - weight[-1] * w).sum(), lambda _: weight.append(1.5)
            return sd.minimize(loss, np.full(3, 2.0), max_iter=3, callback=change)

    with on_threads():
        expected = run().loss_history
    found = run()
    np.testing.assert_allclose(found.loss_history, expected)
    assert found.fun == pytest.approx((np.exp(found.x) - 1.5 * found.x).sum())


def test_a_step_is_planned_again_if_its_plan_cannot_be_right(client, monkeypatch):
    def run_job(job, *arguments):
        if job.passes and not job.extended:
            refused.append(job)
            raise sd.AccuracyError("Only extended precision is right.", precision="extended")
        return run(job, *arguments)

    refused, run = [], task.run_job
    monkeypatch.setattr(task, "run_job", run_job)
    with dask.config.set({"spores.machine": {}}):
        result = sd.minimize(lambda w: ((w - 1) ** 2).sum(), np.full(1, 3.0), method="l-bfgs")
    assert result.x == pytest.approx(1) and len(refused) == 1 < result.nfev


def test_loops_and_the_steps_around_a_fit_are_planned_again_too(client, monkeypatch):
    def run_job(job, *arguments):
        if job.passes and not job.extended:
            refused.append(job)
            raise sd.AccuracyError("Only extended precision is right.", precision="extended")
        return run(job, *arguments)

    refused, run, narrow = [], task.run_job, WIDE[:, :4].toarray()
    monkeypatch.setattr(task, "run_job", run_job)
    X, centred = sd.asarray(WIDE[:, :4]).persist(), narrow - narrow.mean(axis=0)
    with dask.config.set({"spores.machine": {}}):
        model = models.PCA(2).fit(X)
        projected, stored = model.transform(X, lazy=True), place(X.T @ X)
        refused.clear()
        loop = sd.iterate(lambda v, X: X.T @ (X @ v), (np.ones(4),), (X,))
        (state,) = [next(loop) for _ in range(3)][-1]
    assert len(refused) == 1
    np.testing.assert_allclose(state.compute(), np.linalg.matrix_power(narrow.T @ narrow, 3).sum(axis=1))
    np.testing.assert_allclose(model.singular_values_, np.linalg.svd(centred, compute_uv=False)[:2])
    np.testing.assert_allclose(projected.compute(), centred @ model.components_.T, atol=1e-12)
    np.testing.assert_allclose(stored.compute().todense(), narrow.T @ narrow)


def test_tasks_are_not_stolen_from_their_worker(client):
    worker, futures = worker_addresses(client)[0], {}
    for name in ("spores-waiting", "waiting"):
        keys = [f"{name}-{n}" for n in range(6)]
        futures[name] = client.map(time.sleep, [0.1] * 6, key=keys, workers=[worker], allow_other_workers=True)
    while not all(future.done() for group in futures.values() for future in group):
        client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.extensions["stealing"].balance())
        time.sleep(0.05)
    ours, others = ({holders[0] for holders in client.who_has(group).values()} for group in futures.values())
    assert ours == {worker} != others


def lose(client, count):
    """Ends workers without letting them hand over their results."""
    for name in list(client.cluster.workers)[:count]:
        client.cluster.sync(client.cluster.workers.pop(name).close, executor_wait=False)
        del client.cluster.worker_spec[name]


def test_spilled_lost_and_new_workers_change_no_result(client, monkeypatch):
    def spill(dask_worker):
        while dask_worker.data.fast:
            dask_worker.data.evict()
        return len(dask_worker.data.slow)

    def disturb(result):
        counts.append(result.nit)
        if result.nit == 1:
            assert all(client.run(spill).values())
        elif result.nit in (2, 4):  # before the first snapshot, and after it
            lose(client, 1)
            client.cluster.scale(2 if result.nit == 2 else 3)
            client.wait_for_workers(len(client.cluster.worker_spec), 60)
            recount(client)

    monkeypatch.setattr(recorder, "SNAPSHOT_EVERY", 5)
    monkeypatch.setattr(objectives, "CLIENT_BYTES", 8)
    counts = []
    result = assert_as_on_threads("l-bfgs", 6, disturb)
    assert counts == [1, 2, 3, 4, 5, 6], "it started again"
    assert len(result.x["w"].chunks[0]) == 3
    del result
    gc.collect()
    deadline = time.monotonic() + 20
    while client.cluster.scheduler.tasks and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not client.cluster.scheduler.tasks


def test_a_fit_starts_again_when_both_copies_of_its_state_are_lost(client, monkeypatch):
    def snapshot(owner, thunks):
        copies = take(owner, thunks)
        if not lost:
            lost.append(len(client.cluster.workers))
            lose(client, lost[0])
            client.cluster.scale(2)
            client.wait_for_workers(2, 60)
        return copies

    lost, take, (make, y) = [], recorder.Recorder.snapshot, FITS["ridge"]
    monkeypatch.setattr(recorder, "SNAPSHOT_EVERY", 4)
    monkeypatch.setattr(recorder.Recorder, "snapshot", snapshot)
    found = make().fit(WIDE, y)
    with on_threads():
        np.testing.assert_allclose(found.coef_, make().fit(WIDE, y).coef_, atol=1e-6)
    assert lost
