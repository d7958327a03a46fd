"""`scripts/fuzz` runs many more."""

from collections import Counter

from .random_expressions import JOINS, check


def test_random_programs_agree_with_numpy():
    ways = Counter(map(check, range(100)))
    assert ways["planned"] > 30 and ways["expanded"] > 1 and ways["function"] > 10, ways


def test_random_programs_agree_with_numpy_in_kernels():
    assert Counter(check(seed, "always") for seed in range(100, 116))["planned"] > 4


def test_random_joins_agree_with_numpy():
    ways = Counter(check(seed, "never" if seed % 4 else "always") for seed in range(JOINS, JOINS + 12))
    assert ways["selected"] + ways["partly by Dask"] > 5, ways


def test_random_programs_agree_with_numpy_on_worker_processes(client):
    assert Counter(map(check, range(200, 216)))["planned"] > 4
