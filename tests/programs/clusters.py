"""Fill values on clusters whose workers are plain `dask worker` processes. The argument is what comes first."""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import sparse

S = scipy.sparse.random_array((400, 300), density=0.5, rng=0).tocsr()
FILLED = sparse.full((2, 2), 7.0)


@contextmanager
def worker(cluster, name, port=0, **environment):
    options = f"--name {name} --host 127.0.0.1 --worker-port {port} --no-nanny --no-dashboard --nthreads 1".split()
    command = [sys.executable, "-P", "-m", "distributed.cli.dask_worker", cluster.scheduler_address, *options]
    with subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


def empty_cluster():
    from distributed import LocalCluster

    return LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0", silence_logs=100)


def made_on(client, name, fill=7.0):
    return client.submit(sparse.full, (2, 2), fill, workers=[name], pure=False)


def sum_of_squares_in_a_task(X):
    import spores_dask as sd

    plan = str(sd.explain((X * X).sum()))
    return plan, sd.compute((X * X).sum())[0], sd.compute(X.max())[0]


def package_first():
    import spores_dask as sd

    import dask.array as da  # isort: skip
    from distributed import Client, wait
    from distributed.protocol import pickle

    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with empty_cluster() as cluster, worker(cluster, "a"), Client(cluster) as client:
        with worker(cluster, "b", port):
            client.wait_for_workers(2, 120)

            # A cluster that has seen no sparse array is as it would be without the import.
            assert da.ones(10, chunks=2).persist().sum().compute() == 10
            assert client.scatter([S])[0].result().nnz == S.nnz
            assert "spores-dask" not in cluster.scheduler.worker_plugins
            assert not any(client.run(lambda: "spores_dask" in sys.modules).values())

            # Stock Dask alone, before any call of ours.
            assert made_on(client, "a").result().fill_value == 7
            assert np.signbit(made_on(client, "a", -0.0).result().fill_value)
            assert client.submit(getattr, made_on(client, "a"), "fill_value", workers=["b"]).result() == 7
            for direct in (True, False):
                sent = client.scatter(FILLED, direct=direct, hash=False)  # the last one's key is being released
                assert client.submit(getattr, sent, "fill_value").result() == 7
            spilled = made_on(client, "a")
            wait(spilled)
            client.run(lambda dask_worker: [dask_worker.data.evict() for _ in list(dask_worker.data.fast)])
            assert any(client.run(lambda key, dask_worker: key in dask_worker.data.slow, spilled.key).values())
            assert client.submit(getattr, spilled, "fill_value", workers=["a"]).result() == 7
            X = sd.asarray(S, (100, 300)).persist()
            assert da.concatenate([X, da.ones((400, 1))], axis=1).compute().nnz == S.nnz + 400

            np.testing.assert_allclose(sd.compute((X / X.max()).sum())[0], S.sum() / S.max())
            np.testing.assert_allclose(sd.compute((X + 1)[:350].sum())[0], S[:350].sum() + 350 * 300)
            # A plan this small is one task, which the scheduler may give to the same worker every time.
            for factor, name in enumerate("ab", start=2):
                total = client.compute(sd.optimize((factor * X * X).sum())[0], workers=[name])
                np.testing.assert_allclose(total.result(120), factor * (S * S).sum())
            for loaded in client.run(lambda: list(sys.modules)).values():
                assert "spores_dask.runtime.jobs" in loaded
                assert "spores_dask.plan.planner" not in loaded

            # Its futures arrive without a client, and X is large enough to be held in place.
            plan, total, largest = client.submit(sum_of_squares_in_a_task, X).result(120)
            assert f"about {round(S.nnz, -4):,}"[:7] in plan and "on the cluster" in plan, plan
            np.testing.assert_allclose([total, float(largest)], [(S * S).sum(), S.max()])

        # The same port again, and this time without the package.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "spores_dask.py").write_text("raise ImportError('not installed')")
            with worker(cluster, "again", port, PYTHONPATH=folder):
                assert made_on(client, "again").result(120).fill_value == 7

        # With one thread in all, a task that waited for its own tasks without giving way would hang.
        Y = sd.asarray(2 * S, (100, 300)).persist()
        np.testing.assert_allclose(client.submit(sum_of_squares_in_a_task, Y).result(120)[1], 4 * (S * S).sum())

    # Where plain pickle fails, as on an HDF5 dataset, distributed pickles a graph with its own serializers.
    assert pickle.loads(pickle.dumps([FILLED, memoryview(b"needs them")]))[0].fill_value == 7

    async def asynchronously(cluster):
        async with Client(cluster.scheduler_address, asynchronous=True) as client:
            await client.wait_for_workers(1, 120)
            X = client.persist(sd.asarray(S, (100, 300)))
            assert float(await client.compute(X.max())) == S.max()
            assert "on 1 worker with 1 thread" in str(sd.explain(X.sum()))
            with sd.enabled():
                np.testing.assert_allclose(await client.compute((X / X.max()).sum()), S.sum() / S.max())

    with empty_cluster() as cluster, worker(cluster, "a"):
        cluster.wait_for_workers(1, 120)
        asyncio.run(asynchronously(cluster))


def clients_first():
    from distributed import Client

    def delay_plugins(scheduler):
        async def slowly(comm=None, **message):
            await asyncio.sleep(2)
            return await scheduler.register_worker_plugin(comm, **message)

        scheduler.handlers["register_worker_plugin"] = slowly

    async def run(blocking, earlier, cluster):
        async with Client(cluster.scheduler_address, asynchronous=True) as client:
            assert (await made_on(client, "b")).fill_value == 0, "distributed keeps fill values by itself now"
            import spores_dask  # noqa: F401

            later = made_on(client, "b")
            assert earlier.result().fill_value == 7
            assert (await later).fill_value == 7
            assert blocking.submit(getattr, blocking.scatter(FILLED), "fill_value").result() == 7

    with empty_cluster() as one, empty_cluster() as two, worker(one, "a"), worker(two, "b"), Client(one) as client:
        for cluster in (one, two):
            cluster.wait_for_workers(1, 120)
            delay_plugins(cluster.scheduler)
        asyncio.run(run(client, made_on(client, "a"), two))


def triggers():
    """The scheduler is in this process, and the tasks need no worker."""
    import spores_dask as sd

    import dask.array as da  # isort: skip
    import dask  # isort: skip
    from distributed import Client

    requests = []
    answer = threading.Event()

    async def when_workers_answer(comm=None, **message):
        requests.append(message["name"])
        await asyncio.to_thread(answer.wait, 120)
        return {}

    # As if a worker held the GIL: connecting and dense work do not wait for it.
    with empty_cluster() as cluster:
        cluster.scheduler.handlers["register_worker_plugin"] = when_workers_answer
        with Client(cluster.scheduler_address, timeout=60) as client:
            future = client.submit(abs, -1)
            while future.key not in cluster.scheduler.tasks:
                time.sleep(0.01)
            assert not requests
        answer.set()
        hidden = da.from_delayed(dask.delayed(eval)("made by the user's module"), (2, 2), meta=FILLED)
        for count, use in enumerate(
            (
                lambda client: client.persist(hidden),
                lambda client: client.submit(lambda: sparse.eye(2)),
                lambda client: client.submit(len, FILLED),
                lambda client: client.compute(sd.optimize(sd.asarray(S).sum())[0]),
            ),
            start=1,
        ):
            with Client(cluster.scheduler_address) as client:
                while cluster.scheduler.tasks:
                    time.sleep(0.01)
                kept = use(client)  # noqa: F841
                while not cluster.scheduler.tasks:
                    time.sleep(0.01)
                assert requests == ["spores-dask"] * count

    with empty_cluster() as cluster, worker(cluster, "a"), Client(cluster) as client:
        client.wait_for_workers(1, 120)
        del cluster.scheduler.handlers["register_worker_plugin"]
        assert made_on(client, "a").result(120).shape == (2, 2)
        with pytest.raises(RuntimeError, match="did not take"):
            sd.compute((sd.asarray(S) + 1).sum())
        client.run(exec, "import spores_dask", {})
        with Client(cluster):
            np.testing.assert_allclose(sd.compute((sd.asarray(S) + 1).sum())[0], S.sum() + 400 * 300)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
