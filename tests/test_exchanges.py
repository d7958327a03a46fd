"""Whole, routed and grid exchanges. The workers are only described, so their jobs run on this process's threads."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from dask.callbacks import Callback

import spores_dask as sd
from spores_dask.models import als, pnmf
from spores_dask.plan import traffic
from spores_dask.runtime import task
from spores_dask.runtime.chunks import Tile

from .helpers import Ran, dense
from .test_iterate import last
from .test_sharding import assert_descends, chosen, descend, factors, skewed

SLOW = {"entry": 1e-5, "element": 1e-5, "multiply-add": 1e-6, "byte": 1e-5}  # so that small arrays are worth sharding


def on_workers(workers, threads=None, exchange="auto", machine=SLOW, **options):
    given = {"machine": {"workers": workers, "threads": threads or workers, **machine}, "exchange": exchange}
    return dask.config.set({f"spores.{key}": value for key, value in (given | options).items()})


@pytest.fixture
def jobs(monkeypatch):
    """Each job that ran, with its result."""
    ran, run_job = [], task.run_job

    def noted(job, *arguments):
        ran.append((job, result := run_job(job, *arguments)))
        return result

    monkeypatch.setattr(task, "run_job", noted)
    return ran


def results_of(jobs, action):
    return [result for job, result in jobs if job.leg and job.leg.action == action]


def tiles_of(jobs, action):
    tiles = (tile for result in results_of(jobs, action) for part in result.values() for tile in part)
    return [tile for tile in tiles if isinstance(tile, Tile)]


PROGRAMS = {
    "a product": "X @ V",
    "a sum into columns": "X.T @ U",
    "both": "X.T @ (X @ V)",
    "a vector": "X.T @ xp.exp(X @ V[:, 0] / 100)",
    "a factor that is wide": "U.T @ (X / (U @ H + 1))",
    "a sparse result": "X * (U @ V.T)",
    "a pattern that crosses groups": "(lambda E: (E / E.sum()) @ V + (E * E).sum(axis=1)[:, None])(X * xp.exp(U @ H))",
    "two patterns": "(X + Y) @ V + (X * Y) @ V",
    "a factor along both axes": "(X * (V @ V.T)).T @ V + X @ V",
    "a product of entries": "(X * U[:, :1] + 1).prod(axis=0)",
}


@pytest.mark.parametrize("kernels", ["never", "always"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_routed_programs_agree_with_numpy(name, kernels, jobs):
    x, y = skewed((600, 600), 1500).toarray(), skewed((600, 600), 900).toarray().T
    x[150:300] = y[150:300] = 0  # a worker without entries
    u, v = factors(x, 3)
    values = {"X": x / 50, "Y": y, "U": u, "V": v, "H": v.T.copy()}
    arrays = {
        key: sd.asarray(scipy.sparse.csr_array(value), (75, 250)) if key in "XY" else sd.asarray(value, 110)
        for key, value in values.items()
    }
    with on_workers(4, 8, "routed", kernels=kernels, layout="rows", extraction="greedy"):
        (found,) = sd.compute(eval(PROGRAMS[name], {"xp": da, **arrays}))
    np.testing.assert_allclose(dense(found), eval(PROGRAMS[name], {"xp": np, **values}), rtol=1e-10)
    assert results_of(jobs, "work")


def test_columns_are_routed_as_rows_are(jobs):
    x = skewed((600, 700), 1500)
    u, _ = factors(x, 3)
    with on_workers(3, 3, "routed", layout="columns"):
        (found,) = sd.compute((X := sd.asarray(x, (600, 100))) @ (X.T @ sd.asarray(u, 200)))
    np.testing.assert_allclose(found, x @ (x.T @ u))
    assert results_of(jobs, "send") and results_of(jobs, "return")


@pytest.mark.parametrize("threads", [4, 8])
def test_just_the_touched_rows_move(threads, jobs):
    x = skewed((3000, 2000), 6000)
    with on_workers(4, threads, "routed"):
        loop = sd.iterate(lambda V, X: X.T @ (X @ V) / 1e4, factors(x, 4)[1:], (x,))
        (found,) = next(loop)
    np.testing.assert_allclose(found.compute(), x.T @ (x @ factors(x, 4)[1]) / 1e4)
    ends = sorted((slabs[0][0][0], slabs[-1][0][1]) for job, _ in jobs if job.leg for _, slabs in job.passes)
    each = threads // 4
    touched = [len({0, *x[ends[n][0] : ends[n + each - 1][1]].indices}) for n in range(0, threads, each)]
    assert len(ends) == threads and sum(touched) < 2 * 2000
    for action in ("send", "return"):
        assert len(results_of(jobs, action)) == 16
        assert sum(tile.values.size for tile in tiles_of(jobs, action)) == 4 * sum(touched)
    assert 0.8 < loop.explain().link_bytes / (2 * 0.75 * 32 * max(touched)) < 1.25


@pytest.mark.parametrize(("exchange", "name"), [("whole", "by rows;"), ("routed", "routed;"), ("grid", "in a grid")])
def test_each_exchange_can_be_forced(exchange, name, jobs):
    x = skewed((1500, 1000), 6000)
    with on_workers(4, 4, exchange):
        loop = sd.iterate(descend, factors(x, 4), (x,))
        assert name in chosen(loop.explain()).replace(", with a transposed copy", "")
        assert_descends(loop, x, *factors(x, 4))
    assert bool(results_of(jobs, "work")) == (exchange == "routed")


@pytest.mark.parametrize(("workers", "threads"), [(4, 8), (7, 7)])
def test_teams_relay_an_operand_where_edges_are_dear(workers, threads):
    x = skewed((1500, 1000), 6000)
    for edge in (0, 100):
        with on_workers(workers, threads, "whole", SLOW | {"byte": 1e-7, "edge": edge, "task": 1e-5}), Ran() as ran:
            assert_descends(sd.iterate(descend, factors(x, 40), (x,)), x, *factors(x, 40))
        assert any(name.startswith("spores-relay") for name in ran.names) == (edge > 0)


def test_many_tasks_deal_a_transposed_copy_through_teams(monkeypatch):
    def pieces():
        keys = []
        with on_workers(11, machine=SLOW | {"byte": 1e-9}), Callback(pretask=lambda key, *_: keys.append(key)):
            loop = sd.iterate(lambda V, X, U: (X.T * (V @ U.T)) @ U, (v,), (x, u))
            np.testing.assert_allclose(next(loop)[0].compute(), x.T.multiply(v @ u.T) @ u)
        return sum(key[0].startswith("spores-piece") for key in keys)

    x = skewed((600, 900), 6000)
    u, v = factors(x, 3)
    assert pieces() == 11 * 11
    monkeypatch.setattr(traffic, "_DEALT_DIRECTLY", 4)
    assert pieces() == 2 * 11 * 4


@pytest.mark.parametrize(("shape", "widths"), [((20_000, 300), {2}), ((1500, 1500), {4, 8})])
def test_the_width_of_a_grid_follows_what_moves(shape, widths):
    def step(V, X, U):
        for _ in range(2):
            V = V + (X.T * np.tanh(V @ U.T)) @ U / 1e3
        return V

    x = scipy.sparse.random_array(shape, density=0.01, rng=0)
    u, v = factors(x, 3)
    with on_workers(16, 16, "grid", SLOW | {"byte": 1e-4}, layout="mixed", extraction="greedy"):
        loop = sd.iterate(step, (v,), (sd.asarray(x), u))
        np.testing.assert_allclose(next(loop)[0].compute(), step(v, x.toarray(), u))
    groups = loop._stepper.rewriting.parts[0].lowered.schedule.groups
    (width,) = {len(tiling.edges[1]) - 1 for _, tiling in groups if len(tiling.edges) == 2}
    assert width in widths


def test_the_exchange_follows_the_links_and_the_pattern():
    def exchange(x, byte):
        with on_workers(16, machine={"byte": byte, "element": 1e-8}):
            return chosen(sd.iterate(descend, factors(x, 32), (x,)).explain())

    sparse, dense_one = skewed((60_000, 50_000), 300_000), scipy.sparse.random_array((4000, 4000), density=0.05, rng=0)
    assert "routed" in exchange(sparse, 1e-6) and "routed" not in exchange(sparse, 1e-10)
    assert "in a grid" in exchange(dense_one, 1e-5)


def test_sums_are_scattered_where_links_are_slow():
    A, V = np.random.default_rng(0).random((4000, 600)), np.ones((600, 50))
    with on_workers(8, machine=SLOW | {"byte": 1e-3}):
        loop = sd.iterate(lambda V, A: A.T @ np.tanh(A @ V / 1e3), (V,), (A,))
        assert loop.explain().link_bytes < 2.1 * V.nbytes  # each worker reads all of V, and adds an eighth of 8 sums
        np.testing.assert_allclose(next(loop)[0].compute(), A.T @ np.tanh(A @ V / 1e3))


def test_float32_travels_as_float32(jobs):
    x = skewed((3000, 2000), 6000).astype("float32")
    V = factors(x, 4)[1].astype("float32")
    with on_workers(4, 4, "routed", precision="input"):
        found = next(sd.iterate(lambda V, X: X.T @ (X @ V), (V,), (x,)))[0].compute()
    tiles = tiles_of(jobs, "send") + tiles_of(jobs, "return")
    assert {tile.values.dtype.name for tile in tiles} == {"float32"} and results_of(jobs, "return")
    np.testing.assert_allclose(found, x.T @ (x @ V.astype(float)), rtol=1e-5)


@pytest.mark.parametrize("exchange", ["routed", "grid"])
@pytest.mark.parametrize("model", ["ALS", "PNMF"])
def test_the_models_have_the_states_of_one_process(model, exchange):
    X = sd.asarray(skewed((900, 700), 3000))
    U, V = factors(X, 3)

    def states():
        if model == "ALS":
            return sd.iterate(als.sweep, (U, V, 0.0), (X, X.T, 5.0, 5.0, True, 2.0))
        return sd.iterate(pnmf.update, (U, V.T.copy(), 0.0), (X, 1e5))

    expected = dask.compute(*last(states(), 2))
    with on_workers(4, 4, exchange, machine={}, extraction="greedy"):
        for value, right in zip(dask.compute(*last(states(), 2)), expected, strict=True):
            np.testing.assert_allclose(value, right, rtol=1e-7, atol=1e-12)


def test_a_loop_whose_sum_cancels_goes_back_to_whole_operands(jobs):
    u, v = np.zeros((900, 2)), np.zeros((700, 2))
    u[::30], v[::20] = factors(np.empty((30, 35)), 2)
    x = scipy.sparse.csr_array(u @ v.T)
    u[::30] += 1e-7

    def step(V, _, X, U):
        return V / 1, ((X - U @ V.T) ** 2).sum()

    with on_workers(4, 4, "routed", **{"expand-gain": 1}):
        loop = sd.iterate(lambda U, V, _, X: (U, *step(V, _, X, U)), (u, v, 0.0), (x,))
        assert loop.explain().expanded and "routed" in chosen(loop.explain())
        np.testing.assert_allclose(last(loop, 2)[2].compute(), ((x - u @ v.T) ** 2).sum(), rtol=1e-6)
        assert "routed" not in chosen(loop.explain())
