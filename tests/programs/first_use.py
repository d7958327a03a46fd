"""Starts in a process with little memory, from several threads at once, and prints a plan."""

import resource
import warnings
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import scipy.sparse

import spores_dask as sd

LIMIT = 2**30  # as a container's, which Dask reads in the same place
resource.setrlimit(resource.RLIMIT_RSS, (LIMIT, LIMIT))
warnings.simplefilter("error", sd.OptimizerWarning)
S = scipy.sparse.random_array((2000, 500), density=1e-2, rng=0, format="csr")


def multiply(n):
    v = np.full(500, float(n))
    np.testing.assert_allclose(sd.compute(sd.asarray(S) @ v)[0], S @ v)


with ThreadPoolExecutor(6) as pool:
    list(pool.map(multiply, range(24)))

X, λ = sd.asarray(S), da.random.random(500)
plan = sd.explain(((X - λ) ** 2).sum())
print(plan, plan.relational(), sep="\n")

from spores_dask.config import settings  # noqa: E402 (the threads were to import these first)
from spores_dask.plan.machine import current_machine  # noqa: E402

machine = current_machine(settings())
assert machine.threads * machine.task_memory == LIMIT / 2
