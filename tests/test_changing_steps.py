"""`iterate` gives the plain loop's values, whatever its step draws, reads or writes to."""

import itertools
import operator
import random
import types

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from numpy.random import default_rng

import spores_dask as sd
from spores_dask.trace import iteration

from .helpers import dense

v = np.arange(4.0)
A = scipy.sparse.csr_matrix(np.array([[2.0, 1, 0, 0], [0, 3, 1, 0], [1, 0, 4, 0], [0, 0, 2, 1]]))
GRAM = (A.T @ A).toarray()


@pytest.fixture
def steppers(monkeypatch):
    """A list that grows whenever a loop is planned."""
    made, stock = [], iteration.Stepper
    monkeypatch.setattr(iteration, "Stepper", lambda *args: made.append(1) or stock(*args))
    return made


def values(states, count):
    return [dense(sd.compute(state[0])[0]) for state in itertools.islice(states, count)]


def plain_values(step, state, args, count):
    found = []
    for _ in range(count):
        state = step(*state, *args)
        found.append(dense(dask.compute(state[0])[0]).copy())
    return found


@pytest.mark.parametrize(
    "draw",
    [
        *("np.random.rand()", "random.random()", "lazy.normal(size=4)", "a[rng.permutation(4)]"),
        "A[(batch := rng.permutation(4)[:2])].T @ (A[batch] @ a)",
    ],
)
def test_a_loop_draws_what_the_plain_one_draws(draw, steppers):
    def step():
        np.random.seed(0), random.seed(0)
        names = {"np": np, "random": random, "rng": default_rng(0), "lazy": da.random.default_rng(0)}
        return eval(f"lambda a, A: (a / 2 + {draw},)", names)

    np.testing.assert_allclose(values(sd.iterate(step(), (v,), (A,)), 5), plain_values(step(), (v,), (A,), 5))
    assert len(steppers) <= 3


@pytest.mark.parametrize(
    "change",
    ["rate /= 2", "shift[2] += 1", "X.data[0] += 5", "options['more'] = options['more'] + 1", "model.rate += 1",
     "closed[0] += 3", "lazy[0] = 3", "inner += 2"],
)  # fmt: skip
def test_a_change_between_iterations_is_followed(change):
    names = {"np": np, "rate": 1.0, "inner": 1, "shift": np.ones(4), "closed": np.ones(4), "lazy": da.ones(4)}
    names |= {"X": scipy.sparse.eye_array(4, format="csr"), "options": {"more": np.ones(4)}}
    names["model"] = types.SimpleNamespace(rate=1.0)
    text = "X @ a * rate * model.rate + shift + closed + lazy.map_blocks(lambda b: b * inner) + options['more']"
    step = eval(f"lambda a, X, shift, options, model, lazy: {text}", names)
    args = [names[name] for name in ("X", "shift", "options", "model", "lazy")]
    states, expected = sd.iterate(step, (v,), args), v
    for _ in range(3):
        expected = step(expected, *args).compute()
        np.testing.assert_allclose(next(states)[0].compute(), expected)
        exec(change, names)


def test_a_step_may_branch_on_its_state_and_each_way_is_planned_once(steppers):
    def step(a):
        return (a / 3 if a.sum() > 10 else a * 2 + 1,)

    np.testing.assert_allclose(values(sd.iterate(step, (v,)), 8), plain_values(step, (v,), (), 8))
    assert len(steppers) == 2


def test_a_step_that_breaks_resumes_from_its_checkpoint(tmp_path):
    def loop():
        return sd.iterate(
            lambda Q, G: np.linalg.qr(G @ Q)[0], (GRAM,), (GRAM,), checkpoint=tmp_path, checkpoint_every=3
        )

    expected = values(loop(), 5)
    resumed = loop()
    assert resumed.iteration == 3
    np.testing.assert_allclose(values(resumed, 2), expected[3:])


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


@pytest.mark.parametrize(
    ("step", "state", "args", "is_one_plan"),
    [
        (lambda a, A: ((A + scipy.sparse.eye(4)) @ a,), (v,), (A,), True),
        (lambda a, A: ((A * A) @ a,), (v,), (scipy.sparse.csr_array(A),), True),
        (lambda a, A: ((A * A) @ a + A**2 * a,), (v,), (A,), True),
        (lambda a, A: ((A / A.sum(axis=1)).T @ a,), (v,), (A,), True),
        (lambda a, A: (A.multiply(a).dot(a) * A.size / A.nnz,), (v,), (A,), True),
        (lambda a, A: (scipy.sparse.diags(a + 1) * A * a / np.asarray(A.sum(1)).ravel(),), (v,), (A,), True),
        (lambda a, G: (np.linalg.cholesky(G) @ a,), (v,), (GRAM,), True),
        (lambda S: (np.linalg.cholesky(S @ S.T + GRAM),), (GRAM,), (), True),
        (lambda S: (np.take(S, [0, 5, 7, 9]) + S,), (GRAM,), (), True),
        (lambda S: (S * S,), (A,), (), True),
        (lambda S: (S * S,), (A.todense(),), (), True),
        (lambda a, A: (operator.isub(a, A @ a),), (v,), (A,), True),
        (lambda a: (a[::-1] + operator.iadd(a, 1),), (v,), (), True),
        (lambda a: (operator.iadd(a[1:], a[0] + 1).sum() + a,), (v,), (), True),
        (lambda a, b: (a + operator.imul(b, 2),), (v,), (v,), False),
        (lambda a: (np.sort(-a) + a,), (v,), (), False),
    ],
)
def test_numpy_and_scipy_keep_their_meaning_in_a_loop(step, state, args, is_one_plan, steppers):
    expected = plain_values(step, [item.copy() for item in state], [arg.copy() for arg in args], 3)
    np.testing.assert_allclose(values(sd.iterate(step, state, [arg.copy() for arg in args]), 3), expected)
    assert (len(steppers) == 1) == is_one_plan


def test_a_write_to_an_item_that_has_the_memory_of_another_is_refused():
    states = sd.iterate(lambda a, b: (operator.iadd(a, b),) * 2, (v, v + 1))
    next(states)
    with pytest.raises(sd.TracingError, match="shares its memory"):
        next(states)


def test_a_state_that_meets_a_dask_array_is_one():
    def step(a, X):
        a = a.copy()
        a[np.array([0, 2])] = 0
        return (X @ a,)

    X = da.from_array(GRAM)
    np.testing.assert_allclose(values(sd.iterate(step, (v,), (X,)), 2), plain_values(step, (v,), (X,), 2))
