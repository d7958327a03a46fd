import collections
import copy
import dataclasses
import functools
import logging
import math
import numbers
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pandas
import pytest
import scipy.sparse
from sklearn.base import BaseEstimator

import spores_dask as sd
from spores_dask.trace.numpy.agreement import LISTED, REDUCTIONS

from .helpers import assert_optimized, dense, random_sparse, to_dask
from .random_functions import compare

x, v = random_sparse((12, 8)), np.arange(8.0)


def test_it_is_traced_once_and_takes_scalars_and_numpy_at_run_time():
    traces = []

    @sd.function
    def step(X, v, rate=1.0):
        traces.append(X)
        return v - rate * (X.T @ (X @ v)), X.sum()

    for scale in (1.0, 2.5):
        results = step(to_dask(scale * x, 5), v + scale, rate=scale)
        assert all(result.name.startswith("spores-") for result in results)
        np.testing.assert_allclose(results[0].compute(), v + scale - scale**3 * x.T @ x @ (v + scale))
        assert sd.compute(*results)[1] == scale * x.sum()
    assert len(traces) == 1
    step(to_dask(x, 4), v, rate=1.0)
    assert len(traces) == 2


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


@pytest.mark.parametrize("f", [lambda X, a: X if a > 0 else -X, lambda X, a: X * float(X.sum())])
def test_a_branch_on_a_traced_value_is_an_error(f):
    with pytest.raises(sd.TracingError, match="needs the value of a traced argument"):
        sd.function(f)(to_dask(x, 5), 1.0)


def test_a_column_of_scipy_chunks_is_a_vector():
    X = to_dask(x, 4, "csr_matrix")
    (column,) = sd.compute(sd.function(lambda X: X[:, 2] * 2)(X))
    np.testing.assert_array_equal(dense(column), 2 * x[:, 2], strict=True)


def test_a_python_number_meets_narrow_dtypes_as_in_numpy():
    above = sd.function(lambda a, threshold: (a > threshold).sum())
    assert [above(da.full(4, 0.1, dtype="f4"), threshold).compute() for threshold in (0.1, 0.05)] == [0, 4]
    assert sd.function(lambda a, n: ((a - n) > 0).sum())(da.ones(3, dtype="u1"), 2).compute() == 3


def test_masks_hold_and_read_only_views_are_copied():
    total, ones = sd.function(lambda a: a.sum()), np.ones(3)
    assert total(np.ma.array([1.0, 2.0], mask=[0, 1])).compute() == 1
    result = total(np.broadcast_to(ones, ones.shape))
    ones[:] = 0
    assert result.compute() == 3


def test_a_large_lazy_argument_is_fused_inside_a_container():
    X, U = sd.asarray(scipy.sparse.eye_array(300_000)), da.ones((300_000, 2))
    result = sd.function(lambda pair: (pair[0] * pair[1]).sum())((X, U @ U.T))
    assert len(dict(result.dask)) < 100 and dense(result.compute()) == 600_000


def counted(f):
    """The traced function, and a list that grows whenever its body runs."""
    runs = []

    def body(*args, **kwargs):
        runs.append(1)
        return f(*args, **kwargs)

    return sd.function(body), runs


def assert_same(got, expected):
    got, expected = dask.compute(got, expected)
    np.testing.assert_array_equal(dense(got), dense(expected), strict=True)


def test_random_functions_give_what_the_plain_ones_give():
    with dask.config.set({"spores.kernels": "never"}):
        planned = sum((compare(seed, rtol=1e-5) for seed in range(25)), collections.Counter())
    with dask.config.set({"spores.operator-limit": 0}):  # Dask's own tasks agree to the last bit
        exact = sum((compare(seed) for seed in range(40, 100)), collections.Counter())
    assert planned["planned"] > 20 and exact["equal"] > 100 and exact["reused"] > 35
    assert 0 < exact["as written"] < 60 / 4


# Numbers

HASHES, SINGLE, BYTES = np.array([2**63 + 12345, 2**64 - 1], "u8"), np.float32([0.7, 0.9]), np.uint8([1, 200])


@pytest.mark.parametrize(
    ("f", "a", "values"),
    [
        (lambda a, n: a % n, HASHES, (1000, 7, 2**63 + 1)),
        (lambda a, n: a / n**3, np.full(2, 2.0**70), (2**22, 2**40, -(2**30))),
        (lambda a, n: a * ((1 << n) % 1000) + -n // 7, v, (3, 70, 500)),
        (lambda a, t: np.floor(a / t), SINGLE, (0.1, 0.3)),
        (lambda a, t: a >= t, SINGLE, (0.7, 0.9)),
        (lambda a, n: a - n, BYTES, (1, 2, 255)),
        (lambda a, n: a / n, BYTES, (2, 1024)),
        (lambda a, t: da.maximum(da.asarray(a), t), SINGLE, (0.8, 0.1)),
        (lambda a, t: da.where(da.asarray(a) > t, t, a), SINGLE, (0.8, 0.1)),
        (lambda a, t: da.asarray(a).clip(-t, t), SINGLE, (0.8, 0.1)),
        (lambda a, t: a * da.where(t > 0, 1.0, 2.0), v, (0.5, -0.5)),
        (lambda a, t: a / (1 - 0.5**t), v, (1, 2, 3)),
        (lambda a, t: a * np.sqrt(t) * math.floor(t), SINGLE, (4.0, 6.25)),
        (lambda a, t: a * t if isinstance(t, float) and isinstance(t, numbers.Real) else -a, v, (1.0, 2.0)),
        (lambda a, t: a * t, SINGLE, (np.float64(0.5), np.float64(2))),
    ],
)
def test_numbers_follow_python_and_numpy_in_one_trace(f, a, values):
    traced, runs = counted(f)
    for value in values:
        assert_same(traced(a, value), f(a, value))
    assert len(runs) == 1


@pytest.mark.parametrize(
    ("f", "values"),
    [
        (lambda a, n: a * 2**n, (1, -1, 2)),
        (lambda a, t: a * t**0.5, (4.0, -4.0)),
        (lambda a, n: a < n, (5, 300, -1, 5)),
        (lambda a, t: a * math.sqrt(t), (4.0, 9.0)),
        (lambda a, t: a * math.copysign(1, t), (0.0, -0.0)),
        (lambda a, n: a if n % 2 else a + 1, (1, 2)),
        (lambda a, n: n**3, (2, 3_000_000, 3)),
        (lambda a, t: da.asarray(a).map_blocks(lambda block: block * t), (0.5, 2.0)),
        (lambda a, t: da.asarray(a).map_blocks(np.multiply, t), (0.5, 2.0)),
        (lambda a, t: a + da.full(2, t), (0.5, 2.0)),
        (lambda a, n: a * {1: 2, 2: 5}[n], (1, 2)),
        (lambda a, n: a + 1 if type(n) is int else a, (1, 1.0)),
        (lambda a, t: a * np.stack([t, t + 1]), (0.5, 2.0)),
    ],
)
def test_a_number_that_decides_what_the_function_does(f, values):
    traced = sd.function(f)
    for value in values:
        assert_same(traced(BYTES, value), f(BYTES, value))


def test_numbers_raise_what_they_would_and_the_function_may_catch_it():
    def guarded(a, n):
        try:
            return a * (1 / n)
        except ZeroDivisionError:
            return a * 0.0

    traced = sd.function(guarded)
    for n in (2, 0, 4):
        assert_same(traced(v, n), guarded(v, n))
    traced, runs = counted(lambda a, n: a + 100 // n)
    traced(BYTES, 2)
    with pytest.raises(ZeroDivisionError):
        traced(BYTES, 0)
    with pytest.raises(OverflowError):
        traced(BYTES, -1)
    runs.clear()
    assert_same(traced(BYTES, 5), BYTES + 20)
    assert not runs


def test_a_number_still_has_the_methods_of_an_array():
    assert_same(sd.function(lambda a, n: a * n.astype("f4"))(SINGLE, 2), 2 * SINGLE)


def test_dask_is_not_changed_while_tracing():
    def functions():
        return da.asarray, da.from_array, da.where, da.core.elemwise, da.routines.elemwise

    before, during = functions(), []
    sd.function(lambda: during.append(functions()))()
    assert during == [before]


def test_numbers_that_dask_keeps_as_literals_stay_apart():
    X = to_dask(x, 5)
    traced, runs = counted(lambda X, t, u, s: da.where(s > 1, X.clip(0, t), 2 * X.clip(0, u)) + da.maximum(X, s))
    for t, u, s in ((0.5, 0.5, 2), (0.25, 0.75, 0.5), (0.25, 0.75, 3)):
        expected = (x.clip(0, t) if s > 1 else 2 * x.clip(0, u)) + np.maximum(x, s)
        assert_same(traced(X, t, u, np.float32(s)), expected)
    assert len(runs) == 1


def test_a_literal_that_an_assignment_copies_is_that_of_the_call():
    traced = sd.function(f := statement("y = w * 1; y[1:] = da.maximum(w, g)[1:]; return y"))
    for t in (2.5, 4.5):
        assert_same(traced(da.from_array(v, 4), t), f(da.from_array(v, 4), t))


# Assignments


def statement(text):
    names = {"np": np, "da": da}
    exec(f"def f(w, g):\n    {text}", names)
    return names["f"]


def as_written(cause=""):
    return pytest.warns(sd.OptimizerWarning, match=f"{cause}.*runs as written")


@pytest.mark.parametrize(
    "text",
    [
        *("w[0] = 0", "w -= 0.5 * g", "w[:2] *= 2", "w[w > 1] = 0", "head = w[:2]; head += 1", "w.T[0] = 1"),
        *("np.sqrt(w, out=w)", "da.exp(g, out=w)", "w.clip(0, 1); np.add(w, 1, w)", "g.cumsum(0, None, w)"),
        "y = np.outer(w, g); row = y[w.argmax()]; row += 1; return y",
        "try: w[0] = 0\n    except Exception: pass",
        "y = w * 2; z = y; y += g; return z",
        "y = w + 0; head = y[:4]; y[1] = 9; head[2:] *= 3; return np.concatenate([y, head])",
        "y = w + 0; head = y[0:2]; y[3] = 9; head += 1; y[0:2] = head; return y",
        "y = np.outer(w, g); y[1][2] = -1; return y",
        "y = w * 2; y.reshape(2, 4)[0] = 0; return y",
        "y = da.asarray(w); y += 1; y[0] = 5; return y + w",
        "z = w * 2; y = da.asarray(z); y[0] = 5; return y + z",
        "y = np.where(w[0] > 0, w[1], w[2]); z = y; y += 1; return z",
        "return np.add(w.astype('u1') * 30, 200, dtype='i8')",
    ],
)
def test_a_write_that_a_trace_cannot_repeat_runs_as_written(text):
    f, argument, plain = statement(f"{text}\n    return g"), v + 1, v + 1
    traced = sd.function(f)
    with as_written():
        for _ in range(2):
            assert_same(traced(argument, v).compute(), f(plain, v))
            assert_same(argument, plain)


def test_an_assigned_scalar_does_not_wrap_around():
    with as_written(), pytest.raises(OverflowError):
        sd.function(statement("y = w.astype('i1'); y[0] = g; return y"))(v, np.uint32(300))


def test_what_would_exhaust_memory_as_written_is_refused():
    w = np.ones(100_000)
    with pytest.raises(sd.TracingError, match=r"changes an argument.*10,000,000,000 cells"):
        sd.function(statement("w[0] = 0; return np.outer(w, g).sum()"))(w, w + 1)
    assert w.all()
    assert sd.function(statement("y = np.outer(w, g); y -= 1; return y.sum()"))(w, w + 1).compute() == 1e10


@pytest.mark.parametrize(
    "text",
    [
        "y = w.copy(); y[0] = g.sum(); return y",
        "y = w.astype('f4'); y += g; return y",
        "y = w * 2; y[1:] += g[1:]; y[0] -= 1; y[:3] *= 2; return y",
        "y = w * 2; norm = y.T @ y; y /= norm; return y",
        "y = (w * 2).reshape(2, 4); y[0] = 0; return y",
        "y = w.copy(); np.multiply(g, 2, out=y, where=g > 3); return y",
        "y = da.asarray(w) * 2; y += 1; return y + w",
        "y = w[[0, 1]]; y += 1; return y + w[:2]",
        "total = (w > 0).sum(); before = total; total += 0.5; return total + before",
    ],
)
def test_a_write_to_its_own_array_is_numpys(text):
    f = statement(text)
    traced, runs = counted(f)
    for w in (v, v[::-1]):
        assert_same(traced(w, v + 1), f(w, v + 1))
    assert len(runs) == 1


def test_on_dask_arrays_a_write_reaches_the_caller():
    def step(state, X):
        X[0] = -1
        state["w"] -= 1

    traced, state, X = sd.function(step), {"w": da.zeros(2)}, da.ones(2)
    traced(state, X), traced(state, X)
    assert_same(X, np.array([-1.0, 1]))
    assert_same(state["w"], np.full(2, -2.0))
    with as_written("changes an argument"):
        sd.function(lambda state: state.update(w=state["w"] + 1))(state := {"w": v})
    assert_same(state["w"], v + 1)


@pytest.mark.parametrize(
    "text",
    [
        *("np.dot(2.0, w)", "np.clip(w, min=1)", "np.add.reduce(w)", "da.from_array(w, chunks=3)"),
        *("w.fill(0)", "w.sort()", "w.flat[0] = 1", "np.add.at(w, [0], 1)", "total = np.zeros(8); total += w"),
    ],
)
def test_what_numpy_can_do_and_dask_cannot_runs_as_written(text):
    f, argument, plain = statement(f"{text}; return w * 2"), 8 - v, 8 - v
    with as_written():
        assert_same(sd.function(f)(argument, v), f(plain, v))
    assert_same(argument, plain)


def test_one_array_as_two_arguments():
    traced = sd.function(lambda a, b: a * 2 - b if a is not b else a + b)
    X = da.from_array(v, 3)
    for a, b, expected in ((v, v + 1, v - 1), (v, v, 2 * v), (X, X.copy(), v), (X, X, 2 * v), (v, v.copy(), v)):
        assert_same(traced(a, b), expected)


def test_a_matrix_runs_as_written_where_it_is_no_array():
    square = scipy.sparse.csr_matrix(x[:8])
    for f in (lambda X: X * v, lambda X: X**2, lambda X: X.sum(axis=1), lambda X: X.T[0]):
        with as_written("SciPy matrix"):
            assert_same(sd.function(f)(square), f(square))
    assert_same(sd.function(lambda X: (2 * X).T @ (X @ v) * v)(square), 2 * x[:8].T @ x[:8] @ v * v)
    with as_written():
        assert_same(sd.function(lambda X: sd.asarray(X).sum(axis=1))(square), x[:8].sum(axis=1))


# NumPy's and SciPy's meaning

CELLS = np.array([0, 100, 2, 0, 7.5, 1, 100, 0, 3, 2, 0, 1, 5] * 2)


def operands(dtype="f8", kind=np.array):
    cells = (CELLS + 1j * CELLS[::-1] if dtype == "c16" else CELLS).astype(dtype)
    A, Q = cells[:12].reshape(3, 4), cells[1:10].reshape(3, 3)
    return {
        "A": A,
        "X": kind(A),
        "Q": kind(Q),
        "T": cells[:24].reshape(2, 3, 4),
        "w": cells[1:5],
        "i": np.array([2, 0]),
    }


def how_it_runs(expressions, given):
    """Compares with the plain function. Gives "dask", "numpy" if a task is NumPy's own, or "as written"."""
    used = {name: value for name, value in given.items() if name in compile(expressions, "", "eval").co_names}
    names = {"np": np, "da": da, "sd": sd, "copy": copy, "issparse": scipy.sparse.issparse, "__name__": "users"}
    f = eval(f"lambda {', '.join(used)}: ({expressions},)", names)
    with warnings.catch_warnings(action="always", record=True) as caught:
        results = sd.function(f)(**used)
        got, expected = dask.compute(results, f(**used), scheduler="sync")
    for at, (result, right) in enumerate(zip(got, expected, strict=True)):
        np.testing.assert_allclose(dense(result), dense(right), 1e-5, strict=True, err_msg=f"{at} of {expressions}")
    if any("runs as written" in str(warning.message) for warning in caught):
        return "as written"
    tasks = (task for result in results if isinstance(result, da.Array) for task in dict(result.dask).values())
    modules = {getattr(getattr(getattr(task, "func", 0), "func", 0), "__module__", "") for task in tasks}
    return "numpy" if "spores_dask.trace.numpy.agreement" in modules else "dask"


ON_THE_LIST = [
    *(f"np.{name}(A), np.{name}(T, 1)" for name in sorted(REDUCTIONS)),
    "A.var(ddof=1), T.max(axis=(0, 2), keepdims=True), A.T, A.real, A.imag, A.conj(), A.copy(), T.ravel(), A.flatten()",
    "np.zeros_like(A), np.ones_like(A), np.dot(T, A.T), T @ w, np.outer(A, w), np.vdot(A, A), np.trace(A, 1)",
    "np.diag(w, 1), np.diagonal(T, 1), A.astype('c16'), A[:1].squeeze(), np.expand_dims(A, 1), np.round(A, -1)",
    "np.concatenate([np.ones((3, 1)), A], 1), np.stack([w, w], -1), np.hstack([w, w]), np.vstack([w, A])",
    "np.broadcast_to(w, (2, 4)), np.where(A, w, 2), A.clip(1, 5), np.tensordot(A, T, (1, 2)), np.swapaxes(T, 0, 2)",
    "np.moveaxis(T, 0, -1), np.einsum('...j,j', T, w), T.transpose(1, 2, 0), T.reshape(4, -1), A * [1, 2, 3, 4]",
    "np.linalg.norm(A), np.linalg.norm(A, 1), np.linalg.norm(A, 2, 0), T[1, ::-1, None], A[:, i], A[[2, 2]], w[w != 0]",
]


@pytest.mark.parametrize("dtype", ["f8", "f4", "i1", "c16"])
def test_all_that_is_listed_means_the_same_to_dask(dtype):
    text = ", ".join(ON_THE_LIST)
    assert LISTED.keys() - set(compile(text, "", "eval").co_names) == {"getitem"}
    with dask.config.set({"spores.operator-limit": 0}):
        # Dask's sums of products widen narrow integers, which the trial sees.
        assert how_it_runs(text, operands(dtype)) == ("numpy" if dtype == "i1" else "dask")


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("np.linalg.cholesky(A @ A.T)", "f8"),
        ("np.linalg.lstsq(w[:, None] * [1, 1], w)[0]", "f8"),
        ("np.linalg.norm(A, 2), np.linalg.qr(A.T).R, np.cumsum(A, 0), A[1, i]", "f8"),
        ("np.insert(w, 0, 1.5, axis=0), A.var(dtype='i1')", "i1"),
        ("np.dot(A, w), np.einsum('ij->i', A)", "?"),
        ("A.mean(0)", "f2"),
    ],
)
def test_what_is_not_listed_is_a_task_of_numpys(text, dtype):
    assert how_it_runs(text, operands(dtype)) == "numpy"


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        *((text, np.array) for text in ("np.take(A, [0, 1])", "T[0, :, [1, 2]]", "A[i, i]", "w[-9::-1]", "np.sort(w)")),
        *((text, np.array) for text in ("w * np.linalg.svd(A.T)[0].shape[1]", "w / w[w > 1].size", "np.unique(w)")),
        *((text, np.array) for text in ("w * isinstance(w, da.Array)", "w * (type(w) is np.ndarray)")),
        ("np.linalg.cholesky(da.asarray(A @ A.T))", np.array),
        *((text, scipy.sparse.csr_array) for text in ("w / X.size", "w / np.size(X)", "X.nnz * w", "X**-1.0")),
        *((text, scipy.sparse.csr_array) for text in ("w * hasattr(X, 'indptr')", "w * issparse(sd.asarray(X))")),
        *((text, scipy.sparse.csr_matrix) for text in ("[*X][1]", "copy.deepcopy(Q) * Q")),
        ("np.average(X, axis=1, weights=w.astype('i1'))", np.int8),
        ("np.dot(X, w)", lambda A: np.ma.array(A, mask=A == 2)),
    ],
)
def test_what_dask_would_answer_otherwise_runs_as_written(text, kind):
    assert how_it_runs(text, operands(kind=kind)) == "as written"


def test_linear_algebra_and_questions_of_type_are_traced():
    text = "X.T @ (X @ w), np.linalg.norm(X @ w), (sd.asarray(X) if issparse(X) else -X) @ w"
    questions = "issparse(X * 2), issparse(X.sum(0)), np.isscalar(w.sum()), isinstance(w, np.ndarray)"
    questions += ", hasattr(w, 'compute'), hasattr(w, 'chunks'), hasattr(X, 'var')"
    given = operands("f8", scipy.sparse.csr_array)
    with dask.config.set({"spores.kernels": "never"}):
        assert how_it_runs(f"w * sum(2**at * is_so for at, is_so in enumerate([{questions}])), {text}", given) == "dask"


def test_a_function_that_only_dask_arrays_can_run_keeps_their_meaning():
    traced, runs = counted(lambda X, v: ((X + 1) @ v).topk(2) / X.size + np.linalg.norm(X))
    for vector in (v, -v):
        expected = np.sort((x + 1) @ vector)[:-3:-1] / x.size + np.linalg.norm(x)
        np.testing.assert_allclose(traced(scipy.sparse.csr_array(x), vector).compute(), expected)
    assert len(runs) == 1


def test_a_task_of_numpys_leaves_the_rest_planned():
    traced, runs = counted(lambda w: np.cumsum(np.outer(w, w).sum(1), 0) - np.percentile(w, 30))
    for w in (np.ones(100_000), np.full(100_000, 2.0)):
        np.testing.assert_allclose(traced(w).compute(), np.cumsum(w * w.sum()) - w[0])
    assert len(runs) == 1


def test_a_shape_that_the_values_change_is_refused():
    residual = sd.function(lambda A, w: np.linalg.lstsq(A, w)[1])
    np.testing.assert_allclose(residual(np.c_[v, v**2], v**3).compute(), np.linalg.lstsq(np.c_[v, v**2], v**3)[1])
    with pytest.raises(sd.TracingError, match="lstsq"):
        residual(np.c_[v, v], v).compute()


@pytest.mark.parametrize("text", ["return w[g]", "y = w * 1; y[g] = 0; return y", "y = w * 1; y[:2] = w[g]; return y"])
@pytest.mark.filterwarnings("ignore:.*runs as written")
def test_a_position_out_of_range_raises(text):
    traced = sd.function(f := statement(text))
    for w in (v + 1, da.from_array(v + 1, 3)):
        assert_same(traced(w, np.array([7, -8])), f(w, np.array([7, -8])))
        for wrong in (8, -9):
            with pytest.raises(IndexError):
                traced(w, np.array([wrong, 1])).compute()


def test_an_attribute_that_is_set_is_numpys():
    with as_written("sets an array's `shape`"):
        assert_same(sd.function(statement("y = w * 1; y.shape = 2, 4; return y"))(v, v), v.reshape(2, 4))


# Containers and objects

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
        logging.getLogger(__name__).debug("predicting")
        return X @ self.scaled

    __call__ = predict


@pytest.mark.parametrize("kind", [Pair, Mutable, Frozen, types.SimpleNamespace])
def test_a_record_of_arrays_is_traced_once_and_can_be_returned(kind):
    traced, runs = counted(lambda state: kind(w=state.w * state.rate, rate=state.rate))
    for rate in (2.0, 3.0):
        result = traced(kind(w=v + rate, rate=rate))
        assert type(result) is kind
        assert_same(result.w, (v + rate) * rate)
    assert len(runs) == 1


def test_a_record_of_settings_counts_by_value():
    traced, runs = counted(lambda a, settings: a * settings.rate if settings.rate > 0 else a)
    for rate in (2, 2, 2.0, -1.0):
        assert_same(traced(BYTES, Frozen("name", rate)), BYTES * rate if rate > 0 else BYTES)
    assert len(runs) == 3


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


def test_what_the_function_does_not_read_may_change_for_free():
    class Counting(Plain, BaseEstimator):
        runs = 0

        @sd.function
        def apply(self, X):
            self.runs += 1
            return self.predict(X) / table.shape[0]

    model, table = Counting(v, 1.0), np.zeros(1)
    for step in range(3):
        assert_same(model.apply(x), x @ v)
        model.losses.append(step)
        model.rate, table[0] = float("1"), step
    assert model.runs == 1


def test_a_method_may_keep_state():
    class Stepper:
        def __init__(self):
            self.t, self.w = 0, v

        @sd.function
        def decay(self, a, axis):
            self.t += 1
            return a.sum(axis) / self.t

        @sd.function
        def step(self, g):
            self.w = self.w - g

    stepper = Stepper()
    assert [stepper.decay(v, 0).compute() for _ in range(2)] == [28, 14] and stepper.t == 2
    with as_written("stores a traced value"):
        stepper.step(np.ones(8))
    stepper.step(da.ones(8)), stepper.step(da.ones(8))
    assert_same(stepper.w, v - 3)


def test_results_are_the_callers_own():
    traced = sd.function(lambda a: (np.zeros(2), [a], {1}))
    zeros, items, members = traced(v)
    zeros += 1
    items.clear(), members.clear()
    zeros, items, members = traced(v)
    assert not zeros.any() and len(items) == len(members) == 1
    with as_written("stores a traced value"):
        assert_same(sd.function(lambda a: Plain(a + 1, 0))(v).w, v + 1)


# Globals and closures


@pytest.mark.parametrize(
    ("start", "expression", "change"),
    [
        ("c = 2.0", "c", "c = 3.0"),
        ("c = 0.0", "np.copysign(1, c)", "c = -0.0"),
        ("c = np.ones(8)", "c", "c[3] = 5"),
        ("c = np.ones(10_000)", "c.sum()", "c[-1] = 5"),
        ("b = np.ones(1); c = np.broadcast_to(b, 8)", "c", "b[0] = 5"),
        ("c = np.ma.ones(8); c[0] = np.ma.masked", "c.sum()", "c[1] = np.ma.masked"),
        ("c = da.ones(8)", "c", "c[3] = 5"),
        ("c = scipy.sparse.eye_array(8, format='csr')", "c.sum()", "c.data *= 2"),
        ("c = {'a': [1, 2]}", "c['a'][1]", "c['a'][1] = 4"),
        ("c = {1}", "len(c)", "c.add(2)"),
        ("c = types.SimpleNamespace(n=1)", "getattr(c, 'm', 1)", "c.m = 4"),
        ("c = types.ModuleType('settings'); c.n = 1", "c.n", "c.n = 4"),
        ("class c: n = 1", "c.n", "c.n = 4"),
        ("class b: n = 1\nc = b()", "c.n", "c.n = 4"),
        (
            "class b:\n def n(self): return self.k\nclass d(b):\n def n(self): return super().n()\nc = d(); c.k = 1",
            "c.n()",
            "c.k = 2",
        ),
        ("c = 1\ndef helper(): return c", "helper()", "c = 4"),
        ("c = 1\nhelper = sd.function(lambda: c)", "helper()", "c = 4"),
        ("def helper(): return 1", "helper()", "def helper(): return 2"),
        ("c = [1]\ndef helper(d=c): return d[0]", "helper()", "c[0] = 2"),
        ("b = {'k': 1}; c = types.MappingProxyType(b)", "c['k']", "b['k'] = 4"),
        ("c = pandas.DataFrame({'y': np.ones(8)})", "c['y'].to_numpy()", "c.loc[3, 'y'] = 4"),
        ("c = 1", "sum(c for _ in range(2))", "c = 4"),
        ("from operator import attrgetter as g\nclass b: pass\nc = b(); c.n = 1", "g('n')(c)", "c.n = 4"),
        ("import copy\nclass b: pass\nc = b(); c.n = 1", "copy.copy(c).n", "c.n = 4"),
        ("class b:\n def __len__(self): return self.n\nc = b(); c.n = 1", "len(c)", "c.n = 4"),
        ("c = 1\nclass b:\n def __init__(self): self.n = c", "b().n", "c = 4"),
        ("class b: __slots__ = 'n'\nc = b(); c.n = 1", "c.n", "c.n = 4"),
        ("import collections\nclass b(collections.UserDict): pass\nc = b(n=1)", "c['n']", "c['n'] = 4"),
        ("class b(list): pass\nc = b([1])", "c[0]", "c[0] = 4"),
        ("c = np.ones(2)", "c.shape[0]", "c = np.ones(3)"),
        ("c = [1]\ndef helper(): c.append(c.pop())", "(helper() or c[0])", "c[0] = 4"),
        ("class b(Estimator):\n def __init__(self, n): self.n = n\nc = b(1)", "c.get_params()['n']", "c.n = 4"),
        ("", "abs(-2)", "abs = lambda n: 7"),
    ],
)
def test_a_change_outside_is_noticed(start, expression, change):
    names = {"np": np, "da": da, "sd": sd, "scipy": scipy, "pandas": pandas, "types": types, "runs": []}
    names["Estimator"] = BaseEstimator
    exec(f"{start}\ndef f(a):\n    runs.append(1)\n    return a * {expression}", names)
    traced = sd.function(names["f"])
    first = traced(v).compute()
    traced(v)
    names["runs"].clear()
    assert_same(traced(v), first)
    assert not names["runs"]
    exec(change, names)
    assert_same(traced(v), names["f"](v))
    assert (traced(v).compute() != first).any()


def test_only_a_lists_append_is_taken_for_a_log():
    class Bias:
        def add(self, y):
            y += self.value

    def f(a):
        y = a.copy()
        bias.add(y)
        return y

    bias, traced = Bias(), sd.function(f)
    with as_written():
        for bias.value in (1, 2):
            assert_same(traced(v), v + bias.value)


def test_a_traced_helper_may_be_called_on_its_own_too():
    inner = sd.function(lambda a: a * 2)
    outer, runs = counted(lambda a: inner(a) + 1)
    for n in (2, 3):
        inner(v[:n])
        assert_same(outer(v), 2 * v + 1)
    assert len(runs) == 1


def test_a_closure_and_an_import_are_noticed(monkeypatch):
    monkeypatch.setitem(sys.modules, "own_settings", settings := types.ModuleType("own_settings"))

    @sd.function
    def f(a):
        from own_settings import shift

        return a * scale + shift

    for scale, settings.shift in ((1, 0), (2, 0), (2, 5)):
        assert_same(f(v), v * scale + settings.shift)


def test_generators_and_iterators_move_on():
    def results(decorate):
        rng, batches = np.random.default_rng(0), iter(range(10))
        np.random.seed(0)
        steps = (lambda: rng.random(), lambda: np.random.rand(), lambda: next(batches))
        functions = [decorate(lambda a, n, step=step: step() + a[:n]) for step in steps]
        return np.array(dask.compute([f(v, 2) for f in functions for _ in range(3)]))

    assert_same(results(sd.function), results(lambda f: f))


def test_threads_trace_at_once():
    def run(n):
        return sd.function(lambda a, t: da.maximum(da.asarray(a), t))(BYTES, n)

    with ThreadPoolExecutor(4) as pool:
        for n, result in enumerate(pool.map(run, range(12))):
            assert_same(result, np.maximum(BYTES, n))
