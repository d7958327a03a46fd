"""What makes a first call short: plans on disk, repeated parts, and the floor."""

import json
import os
import pickle
import shutil
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import dask
import dask.array as da
import numpy as np
import pytest

import spores_dask as sd
from spores_dask import disk_cache
from spores_dask.config import Settings
from spores_dask.execute import plan_cache, records, rewriting
from spores_dask.plan import planner
from spores_dask.plan.schedule.tiling import Tiler
from spores_dask.plan.search import egraph

from .helpers import as_if_large, assert_optimized, optimized, random_sparse, to_dask
from .random_expressions import check
from .test_processes import run

x, v = random_sparse((30, 20)), np.linspace(-1, 1, 20)
X, V = to_dask(x, (10, 20)), to_dask(v, 20, "numpy")


@pytest.fixture
def plans(tmp_path):
    """The folder of an empty disk cache that is turned on."""
    with as_if_large(cache_dir=str(tmp_path), plan_cache="10 MB", extraction="greedy"):
        yield tmp_path / "plans"


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


@pytest.fixture
def searches(monkeypatch):
    """Checks an array as a new process would compute it, and says whether that had to plan."""
    calls = counted(monkeypatch, rewriting, "plan")

    def has_to(array=None, expected=None):
        rewriting.solve.cache_clear(), calls.clear()
        assert_optimized(*((X.T @ (X @ V), x.T @ x @ v) if array is None else (array, expected)))
        return bool(calls)

    return has_to


def test_a_new_process_needs_no_search_and_gets_the_same_answer(tmp_path):
    first, second = (json.loads(run("kept_plans.py", DASK_SPORES__CACHE_DIR=str(tmp_path))) for _ in range(2))
    assert first[1] >= 2 and first[2] == ["egglog", "highspy"]
    assert second == [first[0], 0, []]


def test_random_programs_run_on_plans_that_were_read_back(plans, monkeypatch):
    rewriting.solve.cache_clear()
    saved = counted(monkeypatch, plan_cache, "_save")
    ways = list(map(check, seeds := range(8)))
    for name, fresh in saved:
        read = plan_cache._load(name)
        assert [template.packed.job for template in read.templates] == [template.job for template in fresh.templates]
        assert records.dumps(read) == records.dumps(fresh) and read.schedule == fresh.schedule
    rewriting.solve.cache_clear()
    monkeypatch.setattr(rewriting, "plan", None)
    assert list(map(check, seeds)) == ways and len(saved) > 4


def test_records_keep_every_type_and_refuse_others():
    value = (1, 1.0, True, 0.0, -0.0, np.inf, 2**70, "1", b"1", None, Fraction(1, 3), range(3), [()], {(1,): {2}})
    value += (frozenset({1}), np.float32(0.1), np.int64(1), np.True_, Settings())
    assert repr(records.loads(records.dumps(value))) == repr(value)
    assert records.dumps(frozenset([0, 8])) == records.dumps(frozenset([8, 0]))
    for foreign in (print, np.zeros(2), os.stat(".")):
        with pytest.raises(TypeError, match="no record"):
            records.dumps((foreign,))


@pytest.mark.parametrize(
    "text", ["", "[]", "7", '[["tuple",5]]', '[["eval"]]', '[["config:Settings"]]', '[["config:os"]]']
)
def test_other_text_is_no_records(text):
    with pytest.raises(ValueError):
        records.loads(text.encode())


def test_another_problem_gets_another_plan(plans, searches):
    assert searches() and not searches()
    assert searches((X > 0.5) @ V, (x > 0.5) @ v)
    assert not searches((X > 2.5) @ V, (x > 2.5) @ v)  # a scalar is an argument
    assert searches((X > -0.5) @ V, (x > -0.5) @ v)  # unless it changes what is sparse
    for values, chunks in ((x, 20), (x[:20], (10, 20)), (x.astype(np.int32), (10, 20)), (x * (x > 3), (10, 20))):
        other = to_dask(values, chunks)
        assert searches(other.T @ (other @ V), values.T @ values @ v)
    for option in ({"spores.layout": "columns"}, {"spores.expand": False}, {"spores.machine.threads": 2}):
        with dask.config.set(option):
            assert searches()
    assert not searches()


def test_other_source_gets_other_plans_and_source_that_changed_under_us_none(plans, searches, monkeypatch, tmp_path):
    source = shutil.copytree(plan_cache._SOURCE, tmp_path / "source", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(plan_cache, "_SOURCE", source)
    monkeypatch.setattr(plan_cache, "__file__", str(source / "execute" / "plan_cache.py"))
    monkeypatch.setattr(plan_cache, "_code_digest", plan_cache._code_digest.__wrapped__)
    assert searches() and not searches()
    for name in ("lower/jobs.py", "plan/search/relations.egg"):
        (source / name).write_bytes((source / name).read_bytes() + b"\n")
        assert searches() and searches()
        monkeypatch.setattr(plan_cache, "IMPORTED_AT", (source / name).stat().st_mtime)
        assert searches() and not searches()
        time.sleep(0.02)  # file times are coarse


def test_a_damaged_or_foreign_file_is_a_miss_and_is_replaced(plans, searches):
    searches(X @ V, x @ v)
    (other,) = plans.iterdir()
    searches()
    (path,) = set(plans.iterdir()) - {other}
    good = path.read_bytes()
    sealed = (pickle.dumps(1), zlib.compress(b"[1]"), zlib.compress(b"{"))
    bad = [b"", good[:-1], good[:-9] + bytes([good[-9] ^ 1]) + good[-8:], other.read_bytes()]
    for contents in bad + [disk_cache._digest(path.stem, body) + body for body in sealed]:
        path.write_bytes(contents)
        assert searches() and not searches()
    path.unlink(), path.mkdir()
    assert searches() and searches() and set(plans.iterdir()) == {path, other}


def test_writers_and_readers_at_once_see_whole_files(plans, searches, monkeypatch):
    saved = counted(monkeypatch, plan_cache, "_save")
    searches()
    ((name, fresh),) = saved
    with ThreadPoolExecutor(4) as pool:
        read = pool.map(lambda _: plan_cache._save(name, fresh) or plan_cache._load(name), range(40))
        assert {plan.token for plan in read} == {fresh.token}
    assert [path.stem for path in plans.iterdir()] == [name]


def test_the_plans_that_were_used_longest_ago_make_room(plans, searches):
    programs = [(X @ V, x @ v), (X @ abs(V), x @ abs(v)), (X @ da.exp(V), x @ np.exp(v))]
    for age, program in enumerate(programs[:2]):
        known = set(plans.glob("*"))
        searches(*program)
        os.utime(*set(plans.iterdir()) - known, (age, age))
    assert not searches(*programs[0])
    with dask.config.set({"spores.plan-cache": (limit := 1.2 * sum(file.stat().st_size for file in plans.iterdir()))}):
        assert searches(*programs[2])
    assert sum(file.stat().st_size for file in plans.iterdir()) <= limit
    assert [searches(*program) for program in programs] == [False, True, False]


@pytest.mark.parametrize("size", [0, False, "100 B"])
def test_a_cache_that_is_off_or_too_small_keeps_nothing(plans, searches, size):
    with dask.config.set({"spores.plan-cache": size}):
        assert searches() and searches() and not list(plans.glob("*"))


@pytest.mark.parametrize("size", [-1, "much", True, [1]])
def test_a_bad_size_is_refused(size):
    with dask.config.set({"spores.plan-cache": size}), pytest.raises(ValueError, match="plan-cache must be a size"):
        sd.compute(X @ V)


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="there are no such permissions")
def test_the_folder_is_private_and_may_be_read_only(plans, searches, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("read-only")  # which no mode would be for root

    searches()
    assert not any(path.stat().st_mode & 0o077 for path in (plans, *plans.iterdir()))
    with monkeypatch.context() as read_only:
        read_only.setattr(os, "utime", refuse), read_only.setattr(os, "mkdir", refuse)
        assert not searches() and searches(X @ V, x @ v) and len(list(plans.iterdir())) == 1
    plans.chmod(0o777)
    assert searches()


def steps(X, v, count):
    for _ in range(count):
        v = (X.T @ X) @ v / 500 + 1
    return v


def test_a_repeated_step_is_saturated_and_cut_once(monkeypatch):
    work = counted(monkeypatch, egraph, "_grown"), counted(monkeypatch, Tiler, "best")
    counts, costs = [], []
    for count in (6, 12):
        rewriting.solve.cache_clear()
        with as_if_large():
            assert_optimized(array := steps(X, V, count), steps(x, v, count))
            plan = sd.explain(array)
        counts.append(list(map(len, work))), costs.append(plan.cost_after / count)
        for calls in work:
            calls.clear()
    assert counts[0] == counts[1] and min(counts[0]) > 0
    assert costs[1] < 1.1 * costs[0]


def test_regions_that_differ_only_in_what_they_share_are_not_taken_for_each_other():
    a, b, c = (np.random.default_rng(seed).random((20, 20)) for seed in range(3))
    A, B, C = (to_dask(array, 20, "numpy") for array in (a, b, c))
    with as_if_large():
        found = optimized(A @ B @ V + A @ C @ V, A @ B @ V + C @ A @ V, B @ C @ V + A @ C @ V, C @ A @ V + C @ B @ V)
    expected = a @ (b + c), a @ b + c @ a, (b + a) @ c, c @ (a + b)
    np.testing.assert_allclose(found, [matrix @ v for matrix in expected])


@pytest.mark.parametrize(
    ("text", "is_searched"), [("(X.sum(axis=1) + 1).sum()", False), ("X.sum()", False), ("X.T @ X @ V", True)]
)
def test_the_search_stops_near_the_floor_and_loses_little(monkeypatch, text, is_searched):
    x, v = random_sparse((4, 400), 0.4), np.ones(400)
    array = eval(text, {"X": to_dask(x, (2, 400)), "V": to_dask(v, 400, "numpy")})
    with as_if_large():
        assert_optimized(array, eval(text, {"X": x, "V": v}))
        plan = sd.explain(array)
        rewriting.solve.cache_clear(), monkeypatch.setattr(planner, "floor_of", lambda *_: 0)
        whole = sd.explain(array)
    rewriting.solve.cache_clear()
    assert ("saturation" in plan.planning_seconds) == is_searched and "saturation" in whole.planning_seconds
    assert plan.cost_after <= 1.2 * whole.cost_after
