"""Where a loop's values lie. Plans are made for workers that are only described."""

import dask
import numpy as np
import pytest
import scipy.sparse

import spores_dask as sd
from spores_dask.models import als

from .test_iterate import last


def on_workers(count, byte=2e-9):
    return dask.config.set({"spores.machine": {"workers": count, "threads": count, "byte": byte}})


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
def test_on_slow_links_the_long_state_is_not_sent_around(is_wide):
    x = scipy.sparse.random_array((120_000, 1000), density=2.5e-3, rng=0, format="csr")
    X = sd.asarray(x.T.tocsr() if is_wide else x)
    state = factors(X, 8)
    with on_workers(2, 4e-8):
        plan = sd.iterate(als.sweep, (*state, 0.0), (X, X.T, 0.1, 0.1, False, 1.0)).explain()
    assert plan.bytes_moved < state[is_wide].nbytes / 5
    assert ("on the transpose" in chosen(plan)) == is_wide and "transposed copy" not in chosen(plan)


@pytest.mark.parametrize(("shape", "doubled"), [((1000, 120_000), False), ((50_000, 60_000), True)])
def test_a_wide_matrix_gives_the_same_states_in_either_orientation(shape, doubled):
    x = skewed(shape, 400_000)
    with on_workers(4), dask.config.set({"spores.machine.entry": 1e-8}):
        loop = sd.iterate(descend, factors(x, 8), (x,))
        assert "X', a transposed copy of X" in str(loop.explain())
        assert ("with a transposed copy" in chosen(loop.explain())) == doubled
        assert_descends(loop, x, *factors(x, 8))


def test_the_two_axes_of_a_square_matrix_are_each_cut_by_their_own_entries():
    x = skewed((70_000, 70_000), 500_000)
    with on_workers(4):
        loop = sd.iterate(descend, factors(x, 32), (x,))
        assert_descends(loop, x, *factors(x, 32))
        rows, columns = (factor.chunks[0] for factor in next(loop))
    assert len(rows) == len(columns) == 4
    assert 2 * rows[0] < rows[-1] and columns[0] > 2 * columns[-1]


def test_a_state_that_goes_round_a_square_matrix_ties_its_axes():
    x, start = skewed((70_000, 70_000), 500_000) / 1e3, np.ones((70_000, 4))
    with on_workers(4):
        (found,) = last(sd.iterate(lambda V, X: X.T @ V, (start,), (x,)), 2)
    assert len(found.chunks[0]) == 4 and 2 * found.chunks[0][0] < found.chunks[0][-1]
    np.testing.assert_allclose(found.compute(), x.T @ (x.T @ start))


def test_a_state_whose_ties_are_hidden_in_a_step_of_dask_is_still_sharded():
    x, start = skewed((70_000, 1000), 500_000), np.ones((70_000, 4))

    def step(A, B, X):
        return A + X @ (X.T @ A) / 1e9, B.map_blocks(np.sqrt, dtype=float)

    with on_workers(4):
        A, B = next(sd.iterate(step, (start, 4 * start), (x,)))
    assert A.chunks == B.chunks and len(B.chunks[0]) == 4 and (B.compute() == 2).all()
