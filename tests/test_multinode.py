import subprocess
import sys

import pytest

from .namespaces import Hosts, UnavailableError

CLIENT = """
import sys, dask, numpy as np, scipy.sparse, dask.array as da, spores_dask as sd
from distributed import Client
dask.config.set({"spores.strict": True, "spores.machine": {"task": 1e-5, "byte": 1e-11}})
with Client(sys.argv[1], timeout=60) as client:
    client.wait_for_workers(3, timeout=90)
    x = scipy.sparse.random_array((30_000, 20_000), density=1e-3, rng=0).tocsr()
    u, v = (np.random.default_rng(n).random((n, 8)) for n in x.shape)
    X, U, V = dask.persist(sd.asarray(x, 5000), da.from_array(u, 5000), da.from_array(v, 5000))
    loss, gradient = sd.compute(((X - U @ V.T) ** 2).sum(), (U @ V.T - X).T @ U)
    np.testing.assert_allclose(loss, (x * x).sum() - 2 * (u * (x @ v)).sum() + ((u.T @ u) * (v.T @ v)).sum())
    np.testing.assert_allclose(gradient, v @ (u.T @ u) - x.T @ u)
    print(*{worker["host"] for worker in client.scheduler_info()["workers"].values()})
"""


def test_a_scheduler_a_client_and_three_workers_on_separate_hosts(tmp_path):
    try:
        with Hosts(5, tmp_path) as hosts:
            address, dask = f"tcp://{hosts.addresses[0]}:8786", (sys.executable, "-m", "dask")
            hosts.start(0, *dask, "scheduler", "--host", hosts.addresses[0], "--no-dashboard")
            for host in (1, 2, 3):
                hosts.start(host, *dask, "worker", address, "--nthreads", "1", "--no-nanny", "--no-dashboard")
            client = hosts.start(4, sys.executable, "-c", CLIENT, address, stdout=subprocess.PIPE, text=True)
            assert sorted(client.communicate(timeout=240)[0].split()) == hosts.addresses[1:4]
            assert client.returncode == 0
    except UnavailableError as reason:
        pytest.skip(str(reason))
    compiled = [bool(list((tmp_path / str(host)).rglob("spores_*.o"))) for host in range(5)]
    assert compiled == [False, True, True, True, False]
