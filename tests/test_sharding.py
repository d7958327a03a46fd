"""Where a loop's values lie. Plans are made for workers that are only described."""

import dask
import numpy as np
import pytest
import scipy.sparse

import spores_dask as sd
from spores_dask.models import als

from .test_iterate import last


def on_workers(count):
    return dask.config.set({"spores.machine": {"workers": count, "threads": count}})


def skewed(shape, draws):
    """A matrix whose first rows and last columns hold most of the entries."""
    rows, columns = np.random.default_rng(0).random((2, draws)) ** 3 * np.array(shape)[:, None]
    coords = rows.astype(int), shape[1] - 1 - columns.astype(int)
    return scipy.sparse.coo_array((np.ones(draws), coords), shape).tocsr()


def factors(x, rank):
    return tuple(np.random.default_rng(axis).random((length, rank)) for axis, length in enumerate(x.shape))


def descend(U, V, X):
    error = (X != 0) * (U @ V.T - X)
    return U - 1e-6 * (error @ V), V - 1e-6 * (error.T @ U)


def assert_descends(loop, x, U, V):
    entries = x.tocoo()
    for _ in range(2):
        residuals = (U[entries.row] * V[entries.col]).sum(axis=1) - entries.data
        error = scipy.sparse.csr_array((residuals, entries.coords), x.shape)
        U, V = U - 1e-6 * (error @ V), V - 1e-6 * (error.T @ U)
    for found, expected in zip(last(loop, 2), (U, V), strict=True):
        np.testing.assert_allclose(found.compute(), expected)


def chosen(plan):
    return next(line for line in str(plan).splitlines() if "chosen:" in line)


@pytest.mark.parametrize("is_wide", [False, True])
def test_a_few_rounds_of_tasks_are_not_worth_sending_the_long_state_around(is_wide):
    x = scipy.sparse.random_array((120_000, 1000), density=2.5e-3, rng=0, format="csr")
    X = sd.asarray(x.T.tocsr() if is_wide else x)
    state = factors(X, 8)
    with on_workers(2):
        plan = sd.iterate(als.sweep, (*state, 0.0), (X, X.T, 0.1, 0.1, False, 1.0)).explain()
    assert plan.bytes_moved < state[is_wide].nbytes / 5
    assert ("on the transpose" in chosen(plan)) == is_wide and "transposed copy" not in chosen(plan)


def test_a_transposed_copy_may_add_some_traffic_if_it_saves_much_time():
    x = skewed((200_000, 50_000), 2_000_000)
    with on_workers(16):
        plan = sd.iterate(descend, factors(x, 16), (x,)).explain()
    assert "with a transposed copy" in chosen(plan)


@pytest.mark.parametrize(("shape", "doubled"), [((1000, 120_000), False), ((50_000, 60_000), True)])
def test_a_wide_matrix_gives_the_same_states_in_either_orientation(shape, doubled):
    x = skewed(shape, 400_000)
    with on_workers(4):
        loop = sd.iterate(descend, factors(x, 8), (x,))
        assert "X', a transposed copy of X" in str(loop.explain())
        assert ("with a transposed copy" in chosen(loop.explain())) == doubled
        assert_descends(loop, x, *factors(x, 8))
