"""`function` and `iterate` give the plain values or raise, whatever the function draws, reads or writes to."""

import contextvars
import cProfile
import itertools
import operator
import os
import random
import runpy
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from numpy.random import default_rng

import spores_dask as sd
from spores_dask.trace import steady

from .helpers import dense

v = np.arange(4.0)


def values(states, count):
    return [dense(sd.compute(state[0])[0]) for state in itertools.islice(states, count)]


def plain_values(step, state, args, count):
    found = []
    for _ in range(count):
        state = step(*state, *args)
        found.append(dense(dask.compute(state[0])[0]).copy())
    return found


def compiled(expression):
    """A function of `a` and `n` with freshly seeded generators, and the list that counts its runs."""
    np.random.seed(0), random.seed(0), da.random.seed(0)
    names = {**globals(), "__name__": "script", "runs": [], "rng": default_rng(0), "lazy": da.random.default_rng(0)}
    names |= {"self": types.SimpleNamespace(rng=random.Random(0)), "seeds": np.random.SeedSequence(0)}
    exec(f"def f(a, n=4):\n    runs.append(1)\n    return {expression} + a[:n]", names)
    return names["f"], names["runs"]


SEEDED = [
    "np.random.rand()",
    "rng.random(4)",
    "random.random()",
    "self.rng.random()",
    "da.random.random(4)",
    "lazy.normal(size=4)",
    "scipy.stats.norm.rvs(size=4)",
    "default_rng(seeds.spawn(1)[0]).random()",
]
UNSEEDED = [
    "default_rng().random()",
    "np.random.RandomState().rand()",
    "random.Random().random()",
    "random.SystemRandom().random()",
    "da.random.default_rng().random(4)",
    "scipy.sparse.random_array((1, 4), density=1).toarray()[0]",
    "int.from_bytes(os.urandom(6))",
    "time.perf_counter()",
]


@pytest.mark.parametrize("draw", SEEDED)
def test_function_draws_what_the_plain_one_draws(draw):
    def results(decorate):
        f = decorate(compiled(draw)[0])
        return np.array([dask.compute(f(v, 4))[0] for _ in range(3)])

    np.testing.assert_allclose(results(sd.function), results(lambda f: f))


@pytest.mark.parametrize("draw", UNSEEDED)
def test_function_draws_anew_at_each_call(draw):
    f = sd.function(compiled(draw)[0])
    assert len({f(v).compute()[0] for _ in range(3)}) == 3


@pytest.mark.parametrize("draw", SEEDED + UNSEEDED)
def test_a_loop_refuses_to_repeat_a_draw(draw):
    states = sd.iterate(compiled(draw)[0], (np.arange(4),))  # integers, so that it is traced twice
    (first,) = values(states, 1)
    if draw in SEEDED:
        np.testing.assert_allclose(first, dask.compute(compiled(draw)[0](v))[0])
    with pytest.raises(sd.TracingError, match="draws random numbers"):
        next(states)


@pytest.mark.parametrize("draw", ["default_rng(0).random(4)", "da.random.default_rng(0).random(4)"])
def test_a_generator_that_is_seeded_inside_is_traced_once(draw):
    f, runs = compiled(draw)
    traced = sd.function(f)
    found = [traced(v).compute(), traced(v).compute(), *values(sd.iterate(f, (v,)), 2)]
    assert len(runs) == 2
    np.testing.assert_allclose(found, dask.compute(f(v), f(v), f(v), f(f(v))))


def test_a_draw_in_a_task_that_would_run_once_is_refused():
    with pytest.raises(sd.TracingError, match="only once"):
        sd.iterate(lambda a: a + da.from_delayed(dask.delayed(np.random.rand)(4), (4,), float), (v,))


def test_files_settings_and_libraries_are_read_again(tmp_path, monkeypatch):
    file, variable, source = tmp_path / "rate", contextvars.ContextVar("rate"), tmp_path / "site-packages" / "rates.py"
    source.parent.mkdir()
    source.write_text("RATE = 0\ndef rate(): return RATE")
    monkeypatch.syspath_prepend(source.parent)
    library = __import__("rates")
    monkeypatch.setitem(sys.modules, "rates", library)
    readers = [
        lambda a: a * float(file.read_text()),
        lambda a: a * float(os.environ["RATE"]),
        lambda a: a * dask.config.get("rate"),
        lambda a: a * variable.get(),
        lambda a: a * eval("RATE"),
        lambda a: a * globals()["RATE"],
        lambda a: a * library.RATE,
        lambda a: a * library.rate(),
        lambda a: a * runpy.run_path(str(tmp_path / "settings.py"))["RATE"],
    ]
    functions = list(map(sd.function, readers))
    for rate in (2, 3):
        file.write_text(str(rate)), variable.set(rate), (tmp_path / "settings.py").write_text(f"RATE = {rate}")
        monkeypatch.setenv("RATE", str(rate)), monkeypatch.setitem(globals(), "RATE", rate)
        library.RATE = rate
        with dask.config.set(rate=rate):
            np.testing.assert_array_equal([f(v).compute() for f in functions], [v * rate] * len(functions))


def test_a_helper_sees_a_numbers_type_and_an_arrays_text():
    def scale(number):
        return 2 if type(number) is int else 3

    np.testing.assert_array_equal(sd.function(lambda a, n: a * scale(n))(da.asarray(v), 1).compute(), 2 * v)
    with pytest.warns(sd.OptimizerWarning, match="makes text"):
        assert sd.function(lambda a: a + len(str(a)))(v).compute()[0] == len(str(v))


def test_a_profiler_goes_on_after_a_trace():
    with cProfile.Profile() as profile:
        sd.function(lambda a: a + 1)(v)
        values([], 0)
    assert any(getattr(entry.code, "co_name", "") == "values" for entry in profile.getstats())


@pytest.mark.parametrize(
    "change",
    [
        "rate = 0.5",
        "shift[2] = 0",
        "X.data[0] = 5",
        "options['rate'] = 0.5",
        "options['more'] = np.zeros(4)",
        "model.rate = 0.5",
        "closed[0] = 3",
        "lazy[0] = 3",
        "inner = 2",
    ],
)
@pytest.mark.parametrize("steps", [0, 2])
def test_a_change_between_iterations_is_refused(change, steps):
    names = {"np": np, "rate": 1.0, "inner": 1, "shift": np.ones(4), "closed": np.ones(4), "lazy": da.ones(4)}
    names |= {"X": scipy.sparse.eye_array(4, format="csr"), "options": {"rate": 1.0, "more": np.ones(4)}}
    names["model"] = types.SimpleNamespace(rate=1.0)
    text = "X @ a * rate * options['rate'] * model.rate + shift + closed + lazy.map_blocks(lambda b: b * inner)"
    step = eval(f"lambda a, X, shift, options, model, lazy: {text} + options['more']", names)
    states = sd.iterate(step, (v,), [names[name] for name in ("X", "shift", "options", "model", "lazy")])
    np.testing.assert_array_equal(values(states, steps), [v + 4, v + 8][:steps])
    exec(change, names)
    with pytest.raises(sd.TracingError, match="has changed"):
        next(states)


def test_a_change_that_does_not_reach_the_result_is_let_pass():
    def step(a, X):
        log.began = time.time()
        return (np.cumsum(X @ a) * (0.5 if log.count < 9 else 1) + sd.asarray(np.ones(4)),)

    log, X = types.SimpleNamespace(count=0), scipy.sparse.csr_array((np.ones(2), [1, 0], [0, 2, 2, 2, 2]), (4, 4))
    states = sd.iterate(step, (v,), (X,))
    for log.count, expected in enumerate(plain_values(step, (v,), (X,), 3)):
        np.testing.assert_allclose(next(states)[0].compute(), expected)
        X.sort_indices()


def test_a_steady_function_refuses_another_trace():
    f = steady(lambda a: a * min(rate, 2), "The loss")
    for rate in (2, 3):  # noqa: B007
        np.testing.assert_array_equal(f(v).compute(), 2 * v)
    rate = 1
    with pytest.raises(sd.TracingError, match="The loss computes something else"):
        f(v)


def add_one(block):
    block += 1
    return block


@pytest.mark.parametrize(
    ("step", "size"),
    [
        (lambda a: a.map_blocks(add_one, meta=np.empty(0)), 2),
        (lambda a: a.map_blocks(add_one, meta=np.empty(0)), 200_000),
        (lambda a: a.map_blocks(lambda block, block_id=None: add_one(block), dtype=float), 2),
        (lambda a: a.map_blocks(operator.iadd, 1, dtype=float), 2),
        (lambda a: da.apply_along_axis(add_one, 0, a, dtype=float, shape=a.shape), 2),
        (lambda a: da.from_delayed(dask.delayed(add_one)(a.to_delayed(False)[0]), a.shape, float), 2),
    ],
)
def test_a_block_that_is_changed_in_place_is_a_copy(step, size):
    start = da.zeros(size).persist()
    kept = [state[0] for state in itertools.islice(sd.iterate(step, (start,)), 3)]
    once = sd.function(step)(start)
    assert [array.compute()[0] for array in (start, *kept, once, once)] == [0, 1, 2, 3, 1, 1]


def test_a_sparse_block_that_is_changed_in_place_is_a_copy():
    def double(block):
        block.data *= 2
        return block

    states = sd.iterate(lambda S: S.map_blocks(double, meta=S._meta), (sd.asarray(scipy.sparse.eye_array(2)),))
    assert [dense(state[0].compute())[0, 0] for state in list(itertools.islice(states, 3))] == [2, 4, 8]


A = scipy.sparse.csr_matrix(np.array([[2.0, 1, 0, 0], [0, 3, 1, 0], [1, 0, 4, 0], [0, 0, 2, 1]]))
GRAM = (A.T @ A).toarray()


@pytest.mark.parametrize(
    ("step", "state", "args"),
    [
        (lambda a, A: (A.T @ (A @ a),), (v,), (A,)),
        (lambda a, A: ((A + scipy.sparse.eye(4)) @ a,), (v,), (A,)),
        (lambda a, A: ((A * A) @ a,), (v,), (scipy.sparse.csr_array(A),)),
        (lambda a, G: (np.linalg.cholesky(G) @ a,), (v,), (GRAM,)),
        (lambda S: (np.linalg.cholesky(S @ S.T + GRAM),), (GRAM,), ()),
        (lambda a, A: (operator.isub(a, A @ a),), (v,), (A,)),
    ],
)
def test_numpy_and_scipy_keep_their_meaning_in_a_loop(step, state, args):
    expected = plain_values(step, [item.copy() for item in state], args, 2)
    np.testing.assert_allclose(values(sd.iterate(step, state, args), 2), expected)


@pytest.mark.parametrize(
    ("step", "state", "args"),
    [
        (lambda a, A: (A / A.sum(axis=1)).T @ a, (v,), (A,)),
        (lambda a, A: (A * A) @ a, (v,), (A,)),
        (lambda a, A: A**2 @ a, (v,), (A,)),
        (lambda a, A: a * A.size, (v,), (A,)),
        (lambda a, A: a * A.nnz, (v,), (A,)),
        (lambda S: np.take(S, [0, 5, 7, 9]) + S, (GRAM,), ()),
        (lambda S: np.linalg.cholesky(sd.asarray(S)), (GRAM,), ()),
        (lambda a: a + isinstance(a, da.Array), (v,), ()),
        (lambda a, b: a * b, (v,), (v.view(type("Metres", (np.ndarray,), {})),)),
        (lambda S: S * S, (A,), ()),
        (lambda S: S * S, (A.todense(),), ()),
        (lambda a, b: a + operator.imul(b, 2), (v,), (v,)),
        (lambda a, b: (operator.iadd(a, b),) * 2, (v, v), ()),
        (lambda a: a[::-1] + operator.iadd(a, 1), (v,), ()),
    ],
)
def test_a_loop_refuses_what_would_get_dasks_meaning(step, state, args):
    with pytest.raises(sd.TracingError, match="which a trace cannot repeat"):
        sd.iterate(step, state, args)


def test_a_state_that_meets_a_dask_array_is_one():
    def step(a, X):
        a = a.copy()
        a[np.array([0, 2])] = 0
        return (X @ a,)

    X = da.from_array(GRAM)
    np.testing.assert_allclose(values(sd.iterate(step, (v,), (X,)), 2), plain_values(step, (v,), (X,), 2))


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.csr_array, sd.asarray])
def test_a_sparse_constant_of_any_format_can_be_added(kind):
    f = sd.function(lambda A, a: (A + scipy.sparse.eye(4) + scipy.sparse.eye(4, format="coo")) @ a)
    np.testing.assert_allclose(f(kind(A), v).compute(), A @ v + 2 * v)


def test_the_product_of_a_csr_matrix_takes_any_shapes():
    with pytest.warns(sd.OptimizerWarning, match="as written"):
        found = sd.function(lambda A, V: A * V)(A[:3], GRAM[:, :2])
    np.testing.assert_allclose(found.compute(), A[:3] @ GRAM[:, :2])


def test_a_trace_that_waits_does_not_block_another_call():
    began, done = threading.Event(), threading.Event()

    @sd.function
    def f(a, waits):
        if waits:
            began.set()
            assert done.wait(20)
        return a + 1

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(f, v, True)
        began.wait(20)
        other = f(v, False)
        done.set()
    np.testing.assert_array_equal(waiting.result().compute(), other.compute())
