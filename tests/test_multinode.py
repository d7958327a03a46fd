import json
import os
import subprocess
import sys

import dask
import psutil
import pytest

from .launching import ROOT, until
from .namespaces import Hosts, UnavailableError

CLIENT = """
import sys, dask, numpy as np, scipy.sparse, dask.array as da, spores_dask as sd
from distributed import Client
dask.config.set({"spores.strict": True, "spores.machine": {"task": 1e-5, "byte": 1e-11}})
dask.config.set({"spores.task-memory": "3 MB"})  # Dask may give two of only three tasks to one worker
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


FITS = """
import json, sys, dask, numpy as np, scipy.sparse, spores_dask as sd
from distributed import Client
from spores_dask.bench.meters import bytes_sent
from spores_dask.models.als import sweep
dask.config.set({"spores.strict": True})
with Client(sys.argv[1], timeout=60) as client:
    client.wait_for_workers(3, timeout=90)
    X = sd.asarray(scipy.sparse.random_array((90_000, 4000), density=1e-3, rng=0)).persist()
    start = (*(np.random.default_rng(n).random((n, 8)) for n in X.shape), 0.0)
    calm, harmed = (sd.iterate(sweep, start, (X, X.T, 0.1, 0.1, False, 1.0)) for _ in range(2))
    next(calm)
    before = bytes_sent(client)
    states = [next(calm) for _ in range(3)]
    ratio = (bytes_sent(client) - before) / 3 / calm.explain().bytes_moved
    expected = dask.compute(*states[-1])
    for count in range(4):
        state = next(harmed)
        print(count, flush=True)
        sys.stdin.readline()
    same = all(np.array_equal(a, b) for a, b in zip(dask.compute(*state), expected))
    print(json.dumps([ratio, same, len(client.nthreads())]), flush=True)
"""
IMPATIENT = {"SCHEDULER__WORKER_TTL": "4s", "COMM__TIMEOUTS__CONNECT": "3s", "COMM__TIMEOUTS__TCP": "11s"}


def test_a_fit_over_slow_links_survives_a_killed_worker_and_one_that_is_cut_off(tmp_path, monkeypatch):
    for key, value in IMPATIENT.items():
        monkeypatch.setenv(f"DASK_DISTRIBUTED__{key}", value)
    try:
        with Hosts(5, tmp_path) as hosts:
            print("delayed, limited:", hosts.shape(delay_ms=5, megabits=1000))
            address, dask = f"tcp://{hosts.addresses[0]}:8786", (sys.executable, "-m", "dask")
            hosts.start(0, *dask, "scheduler", "--host", hosts.addresses[0], "--no-dashboard")
            options = "--nthreads", "1", "--no-nanny", "--no-dashboard", "--death-timeout", "90"
            workers = [hosts.start(host, *dask, "worker", address, *options) for host in (1, 2, 3)]
            pipes = {"stdout": subprocess.PIPE, "stdin": subprocess.PIPE, "text": True, "bufsize": 1}
            client = hosts.start(4, "timeout", "240", sys.executable, "-c", FITS, address, **pipes)
            for harm in (workers[0].kill, lambda: None, lambda: hosts.cut_off(2), lambda: None):
                assert client.stdout.readline()
                harm()
                client.stdin.write("\n")
            ratio, same, left = json.loads(client.stdout.readline())
    except UnavailableError as reason:
        pytest.skip(str(reason))
    print("traffic over the prediction:", ratio)
    assert same and left == 1 and 0.5 < ratio < 2


OVER_SSH = """
import spores_dask as sd
with sd.connect() as client:
    print(*sorted(worker["host"] for worker in client.scheduler_info()["workers"].values()))
    print(client.submit(abs, -3).result())
"""


def test_a_cluster_over_openssh_listens_on_one_address_a_host_and_ends_when_it_is_cut_off(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    environment = {
        "PYTHONPATH": os.environ["PYTHONPATH"],
        "DASK_SPORES__CACHE_DIR": dask.config.get("spores.cache-dir"),
    }
    pipes = {"stdout": subprocess.PIPE, "text": True}
    try:
        with Hosts(3, tmp_path) as hosts:
            config = hosts.start_sshd([1, 2], DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP="11s", **environment)
            command = "-m", "spores_dask", "cluster", "--ssh-config", config, "--hosts", "host1", "host2"
            launcher = hosts.start(0, sys.executable, *command, **pipes)
            assert f"tls://{hosts.addresses[1]}:8786, with 1 worker" in launcher.stdout.readline()
            client = hosts.start(0, sys.executable, "-c", OVER_SSH, **pipes)
            assert client.communicate(timeout=240)[0].split() == [hosts.addresses[2], "3"]

            assert hosts.listening(0) == []
            on_head = [socket for socket in hosts.listening(1) if not socket.startswith("127.0.0.1:")]
            assert on_head == [f"{hosts.addresses[1]}:22", f"{hosts.addresses[1]}:8786"]
            assert [socket.split(":")[0] for socket in hosts.listening(2)] == [hosts.addresses[2]] * 3
            assert not [path for n in "12" for path in (tmp_path / n).rglob("*") if _holds_a_key(path)]

            hosts.cut_off(0)
            until(lambda: all(_is_sshd_or_gone(pid) for n in (1, 2) for pid in hosts.pids(n)))
            assert not [path for n in "12" for path in (tmp_path / n).glob("spores-dask-*")]
    except UnavailableError as reason:
        pytest.skip(str(reason))


def _holds_a_key(path):
    return path.is_file() and b"PRIVATE KEY" in path.read_bytes()


def _is_sshd_or_gone(pid):
    try:
        return psutil.Process(pid).name().startswith("sshd")
    except psutil.NoSuchProcess:
        return True
