"""A model's arrays on a cluster: they are fitted on their own client, and closing neither hangs nor loses them."""

import logging
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from distributed import Client, LocalCluster, worker_client

import spores_dask as sd
from spores_dask import models
from spores_dask.cluster import placement
from spores_dask.compat import clusters
from spores_dask.solvers import kept

VALUES = np.arange(60.0).reshape(12, 5)
_task_may_end = threading.Event()


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setattr(kept, "GATHERED_BYTES", 0)
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, protocol="tcp", **options) as started:
        yield started


@pytest.fixture
def connect(cluster):
    def connected(host="127.0.0.1", **options):
        client = Client(cluster.scheduler_address.replace("127.0.0.1", host), timeout=5, **options)
        clients.callback(client.close)
        return client

    with ExitStack() as clients:
        yield connected


def on_the_workers():
    """All but the last column of `VALUES`, as a model with biases keeps its factors."""
    return kept.Kept(placement.kept([da.from_array(VALUES, (5, 3), name=False) + 0])[0][:, :-1])


def in_time(action):
    """Fails where the action would hang."""
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(action).result(60)
    finally:
        pool.shutdown(wait=False)


@pytest.mark.parametrize("way", ["cluster.close", "client.close", "other.shutdown", "other.restart"])
def test_arrays_are_rescued_however_the_scheduler_was_named(cluster, connect, way):
    other, client = Client(cluster, set_as_default=False), connect("localhost")
    end = eval(way, {"cluster": cluster, "client": client, "other": other})  # as `atexit.register` would hold it
    array = on_the_workers()
    end(**{"wait_for_workers": False} if way == "other.restart" else {})
    other.close()
    assert isinstance(array.as_it_is(), np.ndarray)
    np.testing.assert_array_equal(array.whole(), VALUES[:, :-1])


def test_closing_another_client_moves_nothing(connect):
    other, _ = connect(set_as_default=False), connect()
    array = on_the_workers()
    other.close()
    assert isinstance(array.as_it_is(), da.Array)


def test_without_workers_reading_raises_and_closing_warns(cluster, connect):
    client, array = connect(), on_the_workers()
    cluster.scale(0)
    while client.nthreads():
        time.sleep(0.05)
    with pytest.raises(RuntimeError, match="workers have all gone"):
        in_time(array.whole)
    with pytest.warns(RuntimeWarning, match="arrays are lost"):
        in_time(client.close)
    with pytest.raises(RuntimeError, match="cluster that was lost"):
        array.whole()


def occupy():
    _task_may_end.wait(120)


def test_a_busy_worker_delays_no_rescue_and_a_value_that_never_comes_is_given_up(connect, monkeypatch):
    client, array = connect(), on_the_workers()
    _task_may_end.clear()
    busy = client.submit(occupy, priority=1)
    try:
        with monkeypatch.context() as impatient, pytest.raises(TimeoutError):
            impatient.setattr(clusters, "_PATIENCE_SECONDS", 0.1)
            clusters.result_in_time(busy, 0)
        in_time(client.close)
    finally:
        _task_may_end.set()
    np.testing.assert_array_equal(array.whole(), VALUES[:, :-1])


def test_models_fit_on_a_client_that_is_not_the_default(connect):
    X = scipy.sparse.random_array((60, 8), density=0.4, rng=0)
    y = np.arange(60) % 2

    def fitted():
        factors = models.PNMF(2, max_iter=2, tol=0, random_state=0).fit(X).row_factors_
        return factors, models.L2SVM().fit(X, y).coef_

    expected, client = fitted(), connect(set_as_default=False)
    with dask.config.set(scheduler=client):
        found = fitted()
    assert client.run(lambda dask_worker: dask_worker.state.executed_count).popitem()[1] > 0
    for value, right in zip(found, expected, strict=True):
        np.testing.assert_allclose(value, right, rtol=1e-4)


def keep_in_a_task():
    with worker_client() as client, dask.config.set(scheduler=client):  # which has given up its thread already
        return float(placement.kept([da.ones(4, chunks=2)])[0].sum().compute())


def test_waiting_works_in_a_task_and_raises_a_tasks_error(connect):
    assert connect().submit(keep_in_a_task).result(60) == 4
    with pytest.raises(ZeroDivisionError):
        placement.kept([da.ones(4, chunks=2).map_blocks(lambda block: 1 // 0, meta=np.empty(0))])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "ignore:ALS fits its training data")
def test_a_fit_sends_its_start_without_dasks_warning(connect, tmp_path):
    connect()
    X = sd.asarray(scipy.sparse.random_array((8000, 50), density=0.02, rng=0, dtype=np.float32)).persist()
    model = models.ALS(20, max_iter=1, warm_start=True)
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "400kB"}), warnings.catch_warnings():
        warnings.filterwarnings("error", "Sending large graph")
        models.ALS(20, max_iter=1, checkpoint=tmp_path).fit(X)
        assert model.fit(X).fit(X).row_factors_.nbytes > 400_000


def test_only_our_own_calls_send_data_without_dasks_warning(connect):
    connect()
    values = np.random.default_rng(0).random((1500, 1000))
    with warnings.catch_warnings(action="error"):
        assert sd.compute(sd.asarray(values).max())[0] == values.max()
        placement.kept([sd.asarray(values)])
        sd.persist(sd.asarray(values))
    with pytest.warns(UserWarning, match="Sending large graph"):
        sd.asarray(values).persist()
