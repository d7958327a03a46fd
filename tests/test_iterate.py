"""`iterate` on threads, beside the same step in NumPy."""

import itertools
import json
from collections.abc import Generator

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse

import spores_dask as sd
from spores_dask import models
from spores_dask.models import base

from .helpers import Ran, as_if_large, dense, random_sparse, to_dask

M, N = 600, 280
_rng = np.random.default_rng(0)
x, y, u, v = random_sparse((M, N), 0.03), _rng.random(M), _rng.random((M, 3)), _rng.random((N, 3))
STEPS = {
    "descent": (lambda w, t, X, y: (w - 1e-3 / (1 + t) * (X.T @ (X @ w - y)), t + 1), (np.zeros(N), 0)),
    "factors": (lambda U, V, X, y: (U - 1e-3 * ((X != 0) * (U @ V.T - X)) @ V, V - 1e-4 * (U @ V.T - X).T @ U), (u, v)),
    "turned": (lambda H, X, y: (np.tanh(H @ X.T @ X / 100),), (v.T,)),
    "swap": (lambda a, b, X, y: (b, a + b + X.sum(axis=1) * y), (y, 2 * y)),
    "constant": (lambda a, b, X, y: (y * 2, a + b), (y, y)),
    "sparse state": (lambda S, X, y: (S * X / 3 + X * y[:, None],), (x,)),
    "fills up": (lambda S, X, y: (S / 2 + y[:, None],), (x,)),
    "left to Dask": (lambda a, X, y: (np.cumsum(a, axis=0) / M + X @ (np.cumsum(y, axis=0) @ X) / 1e6,), (y,)),
    "labels": (lambda z, X, y: ((X @ (X.T @ (y[z][:, None] * u))).argmax(axis=1),), (np.arange(M),)),
    "rows": (lambda w, X, y: (w - 1e-3 * X[5:400:2].T @ (X[5:400:2] @ w - y[5:400:2]),), (np.zeros(N),)),
    "integers that become floats": (lambda w, X, y: (w / 2 + X.sum(axis=0),), (np.arange(N),)),
    "a column": (lambda w, X, y: (w / 2 + X @ (X.T @ w) / 1e3,), (y[:, None],)),
}


def last(states, count):
    return next(itertools.islice(states, count - 1, None))


def assert_as_in_numpy(name, count=3):
    step, state = STEPS[name]
    given = [scipy.sparse.csr_array(value) if value is x else value for value in state]
    states = sd.iterate(step, given, (to_dask(x, (170, 150)), y))
    for found in itertools.islice(states, count):
        state = step(*state, x, y)
        for array, expected in zip(found, state, strict=True):
            assert type(array) is da.Array and array.dtype == np.asarray(expected).dtype
            np.testing.assert_allclose(dense(array.compute()), expected, rtol=1e-9, atol=1e-12)
    return states.explain()


@pytest.mark.parametrize("name", STEPS)
def test_states_are_those_of_numpy(name):
    with as_if_large():
        plan = assert_as_in_numpy(name)
    assert plan.stages and bool(plan.left_to_dask) == (name == "left to Dask")


def test_the_step_is_planned_once_and_constants_are_computed_once():
    traces, blocks = [], []
    X = to_dask(x, (200, N))
    lazy = da.from_array(y, 200).map_blocks(lambda block: blocks.append(1) or block, meta=y[:0])

    def step(w):
        traces.append(1)
        return w - 1e-3 * (X.T @ (X @ w) - X.T @ lazy) / (X * X).sum(axis=0).max()

    with as_if_large():
        states, w = sd.iterate(step, (np.zeros(N),)), np.zeros(N)
        next(states)
        with Ran() as ran:
            (found,) = last(states, 29)
    for _ in range(30):
        w = w - 1e-3 * (x.T @ (x @ w - y)) / (x * x).sum(axis=0).max()
    np.testing.assert_allclose(found.compute(), w)
    assert isinstance(states, Generator) and (len(traces), len(blocks), states.iteration) == (30, 3, 30)
    assert ran.names and all(name.startswith("spores-") and "once" not in name for name in ran.names)
    assert len(found.dask) == 1 and "max" in str(states.explain()).partition("Once")[2].partition("Stages")[0]


def test_a_small_gram_matrix_is_made_once():
    X = da.from_array(_rng.random((20_000, 30)), (5000, 30))
    states = sd.iterate(lambda w, X: X.T @ (X @ w) / 1e5, (np.ones(30),), (X,))
    assert all(np.prod(stage.shape) <= 30 for stage in states.explain().stages)
    np.testing.assert_allclose(next(states)[0].compute(), (X.T @ X.sum(axis=1)).compute() / 1e5)


def test_changing_a_state_does_not_reach_the_loop():
    start, shift = np.zeros(200_000), np.ones(200_000)
    states = sd.iterate(lambda a, shift: np.sqrt(a * a) + shift, (start,), (shift,))
    start[:] = 7
    (first,) = next(states)
    first.compute()[:], sd.compute(first)[0][:], first[0] = 9, 9, 9
    assert (next(states)[0].compute() == 2).all()


@pytest.mark.parametrize(
    ("step", "state", "error", "message"),
    [
        (lambda a: a, y, TypeError, "must be a tuple"),
        (lambda a: a, ("text",), TypeError, "item 0 is str"),
        (lambda a: (a, a), (y,), ValueError, "of 1 arrays, but returned 2"),
        (lambda a: None, (y,), TypeError, "is NoneType"),
        (lambda a: a[1:], (y,), ValueError, r"from shape \(600,\) into \(599,\)"),
        (lambda a: a + a > 1, (y,), TypeError, "from float64 into bool"),
    ],
)
def test_mistakes_are_named_at_once(step, state, error, message):
    with pytest.raises(error, match=message):
        sd.iterate(step, state)


def _halving(S, n, X):
    return S / 2 * (X != 0) + X, n + 1


def test_a_loop_goes_on_from_its_checkpoint_and_from_no_other(tmp_path):
    def loop(data, start=x):
        given = scipy.sparse.csr_array(start), 0
        return sd.iterate(_halving, given, (scipy.sparse.csr_array(data),), checkpoint=tmp_path, checkpoint_every=3)

    states = loop(x)
    states.notes["seen"] = [1]
    expected = dask.compute(*last(states, 8))
    resumed = loop(x)
    assert resumed.iteration == 6 and resumed.notes == {"seen": [1]}
    for array, value in zip(last(resumed, 2), expected, strict=True):
        np.testing.assert_array_equal(dense(array.compute()), dense(value))
    with pytest.raises(ValueError, match=r"another loop: args\[0\] had other values"):
        loop(x[::-1])
    with pytest.raises(ValueError, match=r"another loop.*shapes"):
        loop(x[1:], x[1:])
    (file,) = tmp_path.iterdir()
    np.savez(file, header=json.dumps({"format": "spores-dask checkpoint", "version": 3}))
    with pytest.raises(ValueError, match="version 3, newer than 2"):
        loop(x)
    file.write_bytes(file.read_bytes()[:50])
    with pytest.raises(ValueError, match="damaged"):
        loop(x)


def test_resuming_with_other_numbers_or_another_start_is_refused(tmp_path):
    def loop(start, rate):
        return sd.iterate(
            lambda a, _, r: (a * r, a.argmax()), (start, 0.0), (rate,), checkpoint=tmp_path, checkpoint_every=1
        )

    states = loop(y, 0.5)
    states.notes["best"] = np.int64(3)
    assert last(states, 2)[1].dtype == np.int64
    with pytest.raises(ValueError, match=r"args\[0\] was 0.5, and is 0.9"):
        loop(y, 0.9)
    with pytest.raises(ValueError, match="the first state had other values"):
        loop(7 * y, 0.5)
    assert loop(y, 0.5).notes == {"best": 3}


@pytest.mark.parametrize("name", ["ALS", "PNMF", "GLM", "L2SVM", "MLR"])
def test_a_fit_that_is_cut_off_resumes_with_the_same_result(name, tmp_path, monkeypatch):
    def fit(**options):
        options = ({"n_components": 2, "random_state": 0} if name in ("ALS", "PNMF") else {}) | options
        return getattr(models, name)(max_iter=5, tol=0, **options).fit(x[:, :20], np.arange(M) % 3)

    def counted(bar, **facts):
        losses.append(facts["loss"])
        if len(losses) == 4:
            raise KeyboardInterrupt

    expected, losses = fit(), []
    monkeypatch.setattr(base.tqdm, "set_postfix", counted)
    with pytest.raises(KeyboardInterrupt):
        fit(checkpoint=tmp_path, checkpoint_every=2)
    model = fit(checkpoint=tmp_path, checkpoint_every=2)
    assert len(losses) == 4 + 3 and not list(tmp_path.iterdir())
    np.testing.assert_allclose(model.loss_history_, expected.loss_history_, rtol=1e-12)
