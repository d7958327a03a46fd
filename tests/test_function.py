"""`function` with Dask arrays among its arguments. test_scipy_code.py has it on NumPy's and SciPy's alone."""

import collections
import dataclasses
import functools
import math
import numbers
import operator
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse

import spores_dask as sd
from spores_dask.trace import decorator, programs

from .helpers import assert_optimized, dense, random_sparse, to_dask

x, v = random_sparse((12, 8)), np.arange(8.0)


@pytest.fixture
def plans(monkeypatch):
    """A list that grows whenever a tape is replayed for the planner."""
    made, stock = [], programs._compiled
    monkeypatch.setattr(programs, "_compiled", lambda *args: made.append(1) or stock(*args))
    return made


def assert_same(got, expected):
    got, expected = dask.compute(got, expected)
    np.testing.assert_array_equal(dense(got), dense(expected), strict=True)


def statement(text):
    names = {"np": np, "da": da}
    exec(f"def f(w, g):\n    {text}", names)
    return names["f"]


def test_it_is_planned_once_and_takes_scalars_and_numpy_at_run_time(plans):
    runs = []

    @sd.function
    def step(X, v, rate=1.0):
        runs.append(rate)
        return v - rate * (X.T @ (X @ v)), X.sum()

    for scale in (1.0, 2.5):
        results = step(to_dask(scale * x, 5), v + scale, rate=scale)
        assert all(result.name.startswith("spores-") for result in results)
        np.testing.assert_allclose(results[0].compute(), v + scale - scale**3 * x.T @ x @ (v + scale))
        assert sd.compute(*results)[1] == scale * x.sum()
    assert len(plans) == 1 and runs == [1.0, 2.5]
    step(to_dask(x, 4), v, rate=1.0)
    assert len(plans) == 2


def test_a_body_of_nothing_but_algebra_is_skipped_until_something_changes(monkeypatch):
    names, tapes, stock = {"np": np, "rate": 2.0, "calls": 0}, [], decorator.Tape
    monkeypatch.setattr(decorator, "Tape", lambda *args, **options: tapes.append(1) or stock(*args, **options))
    text = "def scaled(y): return rate * y\ndef f(X, V, n): return scaled(np.tanh(X @ V.T)) + n, V.sum()\n"
    exec(
        text + "def counts(X):\n global calls; calls += 1; return X * 2\ndef looks(X, V): return X * len(V[V > 3])",
        names,
    )
    X, traced = to_dask(x, 5), sd.function(names["f"])
    for shift, n, names["rate"], count in (
        (0, 1, 2.0, 1),
        (1, 1, 2.0, 1),
        (2, 3, 2.0, 2),
        (3, 1, 2.0, 2),
        (4, 1, 5.0, 3),
    ):
        V = x[:3] / 50 + shift / 10
        for found, expected in zip(sd.compute(*traced(X, V, n)), names["f"](x, V, n), strict=True):
            np.testing.assert_allclose(found, expected)
        assert len(tapes) == count
    counts, looks = sd.function(names["counts"]), sd.function(names["looks"])
    for shift in range(3):
        counts(X)
        assert_same(looks(X, v + shift), x * (4 + shift))
    assert names["calls"] == 3


def test_the_result_of_a_later_call_can_be_planned_further():
    product, X = sd.function(lambda X, v: X * v), to_dask(x, 5)
    first, later = product(X, v), product(X, v + 1)
    notes = [result.dask.layers[result.name].collection_annotations for result in (first, later)]
    assert notes[0] == notes[1] and type(later._meta) is type(first._meta)
    assert_optimized(later.sum(axis=0), (x * (v + 1)).sum(axis=0))


def test_opaque_steps_are_bound_to_each_call():
    @sd.function
    def shifted(X, v):
        scores = (X @ v)[2:]
        return {"top": (scores - scores.max()) * 2, "same": v}

    X = to_dask(x, 5)
    for vector, result in zip((v, -v), sd.compute(shifted(X, v), shifted(X, -v)), strict=True):
        np.testing.assert_allclose(result["top"], 2 * ((x @ vector)[2:] - (x @ vector)[2:].max()))
        np.testing.assert_array_equal(result["same"], vector)


def test_an_integer_that_is_needed_joins_the_signature():
    total = sd.function(lambda X, axis, power, factor: (X**power).sum(axis=axis) * factor)
    for axis, power in ((0, 2), (1, 3)):
        np.testing.assert_allclose(dense(total(to_dask(x, 5), axis, power, 4).compute()), 4 * (x**power).sum(axis))


def test_a_python_number_does_not_widen_float32():
    assert sd.function(lambda a, b: a * b)(da.ones(3, dtype="f4"), 0.5).compute().dtype == np.float32


def test_later_changes_to_an_argument_are_not_seen():
    argument = v.copy()
    result = sd.function(lambda X, v: X @ v)(to_dask(x, 5), argument)
    argument[:] = 0
    np.testing.assert_allclose(result.compute(), x @ v)


def test_a_column_of_scipy_chunks_is_a_vector():
    X = to_dask(x, 4, "csr_matrix")
    (column,) = sd.compute(sd.function(lambda X: X[:, 2] * 2)(X))
    np.testing.assert_array_equal(dense(column), 2 * x[:, 2], strict=True)


def test_a_python_number_meets_narrow_dtypes_as_in_numpy():
    above = sd.function(lambda a, threshold: (a > threshold).sum())
    assert [above(da.full(4, 0.1, dtype="f4"), threshold).compute() for threshold in (0.1, 0.05)] == [0, 4]
    assert sd.function(lambda a, n: ((a - n) > 0).sum())(da.ones(3, dtype="u1"), 2).compute() == 3


def test_a_large_lazy_argument_is_fused_inside_a_container():
    X, U = sd.asarray(scipy.sparse.eye_array(300_000)), da.ones((300_000, 2))
    result = sd.function(lambda pair: (pair[0] * pair[1]).sum())((X, U @ U.T))
    assert len(dict(result.dask)) < 100 and dense(result.compute()) == 600_000


@pytest.mark.parametrize(
    "f", [lambda X, a: X if X.sum() > 50 * a else -X, lambda X, a: X * float(X.sum()), lambda X, a: X * max(a, 2)]
)
def test_a_branch_gets_its_value(f):
    traced = sd.function(f)
    for a in (0.5, 3.0):
        assert_same(traced(da.from_array(x, 5), a), f(x, a))


HASHES, SINGLE, BYTES = np.array([2**63 + 12345, 2**64 - 1], "u8"), np.float32([0.7, 0.9]), np.uint8([1, 200])


@pytest.mark.parametrize(
    ("f", "a", "values", "most_plans"),
    [
        (lambda a, n: a % n, HASHES, (1000, 7, 2**63 + 1), 3),
        (lambda a, n: a * ((1 << n) % 1000) + -n // 7, v, (3, 70, 500), 2),
        (lambda a, t: np.floor(a / t), SINGLE, (0.1, 0.3), 1),
        (lambda a, t: a >= t, SINGLE, (0.7, 0.9), 1),
        (lambda a, n: a - n, BYTES, (1, 255), 2),
        (lambda a, t: da.maximum(a, t), SINGLE, (0.8, 0.1), 1),
        (lambda a, t: da.where(a > t, t, a), SINGLE, (0.8, 0.1), 1),
        (lambda a, t: a.clip(-t, t), SINGLE, (0.8, 0.1, 0.75), 2),
        (lambda a, t: a / (1 - 0.5**t), v, (1, 2, 3, 4), 2),
        (lambda a, t: a * np.sqrt(t) * math.floor(t), SINGLE, (4.0, 6.25, 9.0), 2),
        (lambda a, t: a * t if isinstance(t, numbers.Real) else -a, v, (1.0, 2.0), 1),
        (lambda a, t: a * t, SINGLE, (np.float64(0.5), np.float64(2)), 1),
        (lambda a, t: a * math.copysign(1, t), v, (0.0, -0.0), 2),
        (lambda a, t: a.map_blocks(lambda block: block * t), v, (0.5, 2.0, 0.5, 2.0), 2),
        (lambda a, t: a + da.full(8, t), v, (0.5, 2.0, 3.0), 2),
    ],
)
def test_numbers_follow_python_and_numpy_in_few_plans(f, a, values, most_plans, plans):
    traced, a = sd.function(f), da.from_array(a)
    for value in values:
        assert_same(traced(a, value), f(a, value))
    assert len(plans) <= most_plans


def test_a_write_to_a_dask_array_reaches_the_caller():
    def step(state, X):
        X[0] = -1
        state["w"] -= 1

    traced, state, X = sd.function(step), {"w": da.zeros(2)}, da.ones(2)
    traced(state, X), traced(state, X)
    assert_same(X, np.array([-1.0, 1]))
    assert_same(state["w"], np.full(2, -2.0))


@pytest.mark.parametrize(
    "text",
    [
        *(
            "w[0] = 0",
            "w -= 0.5",
            "head = w[:2]; head += 1",
            "np.sqrt(w, out=w)",
            "w.sort()",
            "g = g + np.unique(w)[2]",
        ),
        "y = w * 2; z = y; y += 1; return z + g",
        "y = w + 0; head = y[:4]; y[1] = 9; head[2:] *= 3; return np.concatenate([y, head]) + g[0]",
        "before = w * g; w[:] = 0; return before",
        "y = g * w; y[1:] = da.maximum(g, 4)[1:]; return y",
        "y = g * 1; y[np.array([0, 2])] = 5; return y",
        "return g[w > 3] * g[w > 3].shape[0]",
        "return g * isinstance(g, da.Array) * isinstance(w, np.ndarray) * hasattr(g, 'compute')",
        "return g * (type(w) is np.ndarray)",
        "return da.linalg.qr(g[:, None] * w[:1])[1] * g.vindex[[1]]",
    ],
)
def test_numpy_arguments_keep_their_meaning_beside_dask_arrays(text):
    f, argument, plain, g = statement(f"{text}\n    return g * w"), 8 - v, 8 - v, da.from_array(v + 1, 4)
    traced = sd.function(f)
    for _ in range(2):
        result = traced(argument, g)
        assert type(result) is da.Array
        np.testing.assert_allclose(result.compute(), f(plain, g).compute())
        assert_same(argument, plain)


def test_a_scipy_argument_may_have_dasks_meaning_where_it_has_none():
    traced = sd.function(lambda X, v: ((X + 1) @ v).topk(2) + np.exp(X).sum())
    expected = np.sort((x + 1) @ v)[:-3:-1] + np.exp(x).sum()
    np.testing.assert_allclose(traced(scipy.sparse.csr_array(x), da.from_array(v)).compute(), expected)


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.csr_array, sd.asarray])
def test_a_sparse_constant_of_any_format_can_be_added(kind):
    f = sd.function(lambda A, a: (A + scipy.sparse.eye(8) + scipy.sparse.eye(8, format="coo")) @ a)
    np.testing.assert_allclose(f(kind(scipy.sparse.csr_array(x[:8])), da.from_array(v)).compute(), x[:8] @ v + 2 * v)


def test_changing_a_persisted_result_leaves_other_calls_alone():
    X, w, viewed = scipy.sparse.csr_array(x), da.from_array(v), sd.function(lambda X, w: X)
    product, other, changed = sd.function(operator.matmul)(X, w), viewed(X, w).persist(), viewed(X, w).persist()
    for chunk in changed.to_delayed().ravel():
        chunk.compute().data[:] = 0
    assert not changed.compute().todense().any()
    np.testing.assert_allclose(product.compute(), x @ v)
    np.testing.assert_array_equal(other.compute().todense(), x)


def test_a_position_out_of_range_raises():
    traced, w = sd.function(operator.getitem), da.from_array(v + 1, 3)
    assert_same(traced(w, np.array([7, -8])), np.array([8.0, 1]))
    for wrong in (8, -9):
        with pytest.raises(IndexError):
            traced(w, np.array([wrong, 1])).compute()


def test_one_array_as_two_arguments():
    traced, X = sd.function(lambda a, b: a * 2 - b if a is not b else a + b), da.from_array(v, 3)
    for a, b, expected in ((v, v + 1, v - 1), (v, v, 2 * v), (X, X.copy(), v), (X, X, 2 * v)):
        assert_same(traced(a, b), expected)


Pair = collections.namedtuple("Pair", "w rate")


@dataclasses.dataclass
class Mutable:
    w: object
    rate: float


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    w: object
    rate: float


class Plain:
    def __init__(self, w, rate):
        self.w, self.rate, self.losses = w, rate, []

    @property
    def scaled(self):
        return self.w * self.rate

    def predict(self, X):
        return X @ self.scaled

    __call__ = predict


@pytest.mark.parametrize("kind", [Pair, Mutable, Frozen, types.SimpleNamespace])
def test_a_record_of_arrays_is_planned_once_and_can_be_returned(kind, plans):
    traced = sd.function(lambda state: kind(w=state.w * state.rate, rate=state.rate))
    for rate in (2.0, 3.0):
        result = traced(given := kind(w=(w := da.from_array(v + rate)), rate=rate))
        assert type(result) is kind and type(result.w) is da.Array and given.w is w
        assert_same(result.w, (v + rate) * rate)
    assert len(plans) == 1


@pytest.mark.parametrize(
    "decorated",
    [
        lambda model: functools.partial(sd.function(Plain.predict), model),
        lambda model: sd.function(model.predict),
        lambda model: sd.function(model),
        lambda model: sd.function(lambda X: model.predict(X)),
        lambda model: sd.function(functools.partial(Plain.predict, model)),
        lambda model: functools.partial(sd.function(lambda method, X: method(X)), model.predict),
        lambda model: functools.partial(sd.function(lambda all, X: X @ vars(all[0])["w"] * all[0].rate), [model]),
    ],
)
def test_an_object_may_change_between_calls(decorated):
    model, X = Plain(v.copy(), 1.0), to_dask(x, 5)
    predict = decorated(model)
    for change in ("pass", "model.w = model.w + 1", "model.w[0] = 9", "model.rate = 2.0"):
        exec(change)
        assert_same(predict(X), x @ model.w * model.rate)


def test_a_method_may_keep_state():
    class Stepper:
        def __init__(self):
            self.w, self.losses = v, []

        @sd.function
        def step(self, g):
            self.w = self.w - g
            self.losses.append(self.w.sum())

    stepper = Stepper()
    stepper.step(da.ones(8)), stepper.step(da.ones(8))
    assert_same(stepper.w, v - 2)
    assert {type(stepper.w), *map(type, stepper.losses)} == {da.Array} and dask.compute(*stepper.losses) == (20, 12)


def test_a_call_that_waits_does_not_block_another():
    began, done = threading.Event(), threading.Event()

    @sd.function
    def f(a, waits):
        if waits:
            began.set()
            assert done.wait(20)
        return a + 1

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(f, da.from_array(v), True)
        began.wait(20)
        other = f(da.from_array(v), False)
        done.set()
    assert_same(waiting.result(), other)
