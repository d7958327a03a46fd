"""The plan does not depend on the load, on a fork, or on what else uses HiGHS."""

import itertools
import subprocess
import sys
import time

import dask
import dask.array as da
import highspy
import pytest
import scipy.sparse

import spores_dask as sd
from spores_dask.execute import rewriting


@pytest.fixture
def loss():
    X = sd.asarray(scipy.sparse.random_array((200_000, 100_000), density=5e-6, rng=0))
    U, V = da.random.random((200_000, 20)), da.random.random((100_000, 20))
    rewriting.solve.cache_clear()
    yield ((X - U @ V.T) ** 2).sum()
    rewriting.solve.cache_clear()


def test_a_busy_machine_gets_the_same_plan(loss, monkeypatch):
    calm = str(sd.explain(loss))
    rewriting.solve.cache_clear()
    ticks = itertools.count(step=100.0)
    for clock in ("perf_counter", "monotonic", "time"):
        monkeypatch.setattr(time, clock, lambda: next(ticks))
    assert str(sd.explain(loss)) == calm and "best plan so far" not in calm


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("option", ["time-budget", "node-limit", "iteration-limit"])
def test_the_polynomial_form_competes_whatever_the_budget(loss, option):
    with dask.config.set({f"spores.{option}": 0}):
        assert sd.explain(loss).cost_after < 0.1 and sd.optimize(loss)[0].name.startswith("spores-")


def test_a_costly_plan_that_was_cut_short_warns_at_every_use(loss):
    with dask.config.set({"spores.time-budget": 0, "spores.expand": False}):
        for _ in range(2):
            with pytest.warns(sd.OptimizerWarning, match="used up spores.time-budget"):
                sd.optimize(loss)


@pytest.mark.parametrize(
    ("method", "answer"),
    [("run", highspy.HighsStatus.kError), ("getModelStatus", highspy.HighsModelStatus.kInfeasible)],
)
def test_trouble_in_highs_leaves_the_greedy_plan(loss, monkeypatch, method, answer):
    calls = []
    monkeypatch.setattr(highspy.Highs, method, lambda *_: calls.append(method) or answer)
    assert sd.explain(loss).cost_after < 0.1 and calls


PROGRAM = """
import multiprocessing, dask, dask.array as da, highspy, numpy as np, scipy.sparse, spores_dask as sd
dask.config.set({"spores.strict": True, "spores.kernels": "never", "spores.plan-cache": 0})
X = sd.asarray(scipy.sparse.random_array((20_000, 5000), density=1e-2, rng=0))

def solve():
    own = highspy.Highs()
    own.setOptionValue("output_flag", False), own.setOptionValue("threads", 3), own.addVar(0, 1)
    assert own.run() == highspy.HighsStatus.kOk

def planned(rank):
    U, V = da.full((20_000, rank), 0.1).persist(scheduler="sync"), da.from_array(np.full((5000, rank), 0.1))
    loss = ((X - U @ V.T) ** 2).sum()
    plan = sd.explain(loss)
    assert "ilp" in plan.planning_seconds
    return plan.after, plan.cost_after, float(sd.compute(loss, scheduler="sync")[0])

planned(3), solve()
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(planned, (4,)).get(120) == planned(4)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="there is no fork")
def test_a_forked_child_plans_alike_and_the_users_highs_keeps_its_threads():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
