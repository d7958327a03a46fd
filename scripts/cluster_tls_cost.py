"""Prints what TLS costs the cluster of `--scheduler local`. Clusters with and without it take turns in one run."""

import os
import statistics
import time
from contextlib import ExitStack

import numpy as np
import scipy.sparse
from distributed import Client, wait

import spores_dask as sd
from spores_dask.cluster.credentials import Authority
from spores_dask.cluster.servers import local_cluster

REPEATS = 5


def empty_tasks(client: Client, X: object) -> None:
    for _ in range(20):
        client.submit(abs, -1, pure=False).result()


def transfer(client: Client, X: object) -> None:
    sender, receiver = client.nthreads()
    array = client.submit(np.ones, 12_500_000, workers=[sender], pure=False)
    client.submit(len, array, workers=[receiver]).result()


def als(client: Client, X: object) -> None:
    sd.models.ALS(10, reg=0.001, max_iter=5, tol=0, random_state=0).fit(X)


JOBS = {"20 empty tasks in a row": empty_tasks, "making and moving 100 MB": transfer, "5 sweeps of ALS": als}


def main() -> None:
    ratings = scipy.sparse.random_array((50_000, 5000), density=4e-3, rng=0)
    with ExitStack() as stack:
        sides = []
        for credentials in (None, Authority().new_credentials()):
            client = stack.enter_context(Client(stack.enter_context(local_cluster(credentials, 2))))
            (X,) = sd.persist(sd.asarray(ratings))
            wait(X)
            sides.append((client, X))
        print(f"2 workers on {os.cpu_count()} cores; ALS at rank 10 on 50,000 x 5,000 with 1,000,000 entries")
        for name, job in JOBS.items():
            plain, tls = seconds = [], []
            for _ in range(1 + REPEATS):  # The first round compiles and plans.
                for (client, X), times in zip(sides, seconds, strict=True):
                    with client.as_current():
                        began = time.perf_counter()
                        job(client, X)
                        times.append(time.perf_counter() - began)
            ratios = [closed / opened for opened, closed in zip(plain[1:], tls[1:], strict=True)]
            print(
                f"{name}: {statistics.median(plain[1:]):.3f} s plain, {statistics.median(tls[1:]):.3f} s with TLS, "
                f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            )


if __name__ == "__main__":
    main()
