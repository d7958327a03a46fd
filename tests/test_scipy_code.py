"""On NumPy and SciPy arguments, `function` does what the plain function does."""

import collections
import contextlib
import pickle
import time
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import dask
import numba
import numpy as np
import pytest
import scipy.sparse as sp

import spores_dask as sd
from spores_dask.execute import journal
from spores_dask.runtime import chunks
from spores_dask.trace import programs

from .helpers import as_if_large, dense, random_sparse
from .random_functions import compare

x, rng = random_sparse((12, 8), 0.4), np.random.default_rng(0)
U, V, v = rng.random((12, 3)), rng.random((8, 3)), np.arange(1.0, 9)


IMPORTS = """
import io, json, pandas as pd, scipy.io, scipy.linalg, scipy.sparse.csgraph, scipy.sparse.linalg, sklearn.preprocessing
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax
"""


def compiled(text):
    """A function of X, U, V and v, which returns its last statement."""
    *lines, last = text.split("; ")
    names = {**globals(), "__name__": "script"}
    exec(IMPORTS, names)
    exec("def f(X, U, V, v):\n" + "".join(f"    {line}\n" for line in (*lines, f"return {last}")), names)
    return names["f"]


def assert_as_plain(text, kind=sp.csr_matrix):
    """Returns the count of plans that ran."""
    f, given, plain = compiled(text), *([kind(x), U.copy(), V.copy(), v.copy()] for _ in range(2))
    with journal.recording() as plans, dask.config.set({"spores.kernels": "never"}):
        found = sd.function(f)(*given)
    for value, right in zip((found, *given), (f(*plain), *plain), strict=True):
        assert type(value) is type(right)
        np.testing.assert_allclose(dense(value), dense(right), atol=1e-12, strict=True)
    return len(plans)


def test_random_programs_do_what_the_plain_ones_do():
    with dask.config.set({"spores.kernels": "never"}):
        counts = sum(map(compare, range(60)), collections.Counter())
    assert counts["planned"] > 45


@pytest.mark.parametrize(
    "text",
    [
        "X.multiply(U @ V.T).power(2).tocsr().dot(V)",
        "(X - U.dot(V.T)).A.sum(0) + X.toarray().max(0)",
        "X.T * (X * V) + (X.T * X) ** 2 * V",
        "v * X.T + np.asarray(X.sum(1)).ravel()",
        "U.T * np.asmatrix(U @ V.T) + X.sum(0)",
        "(sp.diags(U.sum(1)) @ X + sp.eye(12, 8)) @ V",
        "sp.hstack([X, 2 * X]) @ np.vstack([V, V])",
        "sp.vstack([sp.hstack([U, X], format='csr'), np.ones((1, 11))]).toarray()",
        "(X.T @ (X * 2)).toarray() + 2 * ((X * 3).T @ X[::-1]).toarray().T",
        "(X / (U @ V.T - 1)).data + np.multiply(X.T.multiply(V @ U.T).data, X.data)",
        "i, j = X.nonzero(); sp.csr_matrix((X.data / (U[i] * V[j]).sum(1), (i, j)), X.shape) @ V",
        "(U @ V.T)[X.nonzero()] - X.data",
        "X = X.copy(); X.data = np.log1p(X.data) * v[X.indices]; X @ v",
        "softmax(U @ V.T, axis=1) @ V + logsumexp(X @ V, axis=1)[:, None]",
        "cdist(U, V, 'sqeuclidean').argmin(axis=1)",
        "y = V @ (U.T @ U); y += 1; y[y > 4] = 1; V *= X.T @ U / y; V",
        "G = np.zeros((8, 3)); np.add.at(G, X.indices, U[X.tocoo().row] * 2); G",
        "V[np.array([[0, 1], [1, 7]])].sum(2)",
        "softmax(np.arange(6.0).reshape(2, 3), axis=1) + sp.eye(2).tocsr() @ np.ones((2, 3))",
        "while np.abs(v).sum() > 1: v = X.T @ (X @ v) / 1e4; v",
    ],
)
def test_scipys_spellings_are_planned(text):
    assert assert_as_plain(text)


@pytest.mark.parametrize(
    "text",
    [
        "np.unique(X @ v)[:3] @ (U.T @ U)",
        "y = v * 2; y.shape = 2, 4; y.sum(0)",
        "y = v * 2; v.flat[0] = 5; y + v",
        "y = X @ v; X.data *= 2; X.indices[:] = 7 - X.indices; y + X @ v",
        "y = U @ V.T; np.random.default_rng(0).shuffle(y); y",
        "y = v * 2; np.random.default_rng(0).random(out=y); y",
        "D = E = U @ V.T; D += sp.csr_array(X); E",
        "scipy.linalg.solve(U.T @ U, V.T, overwrite_b=True)",
        "sklearn.preprocessing.normalize(X * 2) @ sklearn.preprocessing.scale(V * 2)",
        "pd.DataFrame(U @ V.T).std().to_numpy() + (pd.Series(v * 2) * (v + 1)).to_numpy()",
        "pickle.loads(pickle.dumps(X * 2)) @ pickle.loads(pickle.dumps(v * 2))",
        "len(json.dumps([(v * 2).sum(), (v * 2).tolist()]) + f'{v * 2} {v.mean():.2f}')",
        "sp.issparse(X * 2) + 2 * isinstance(X @ v, np.ndarray) + 4 * np.isscalar(v @ v) + 8 * hasattr(v, 'compute')",
        "type(v * 2) is np.ndarray",
        "sum(ThreadPoolExecutor(2).map(lambda row: X @ row, (V * 2).T))",
        "(v.astype('i1') * 100).sum() + (X != 0).astype('i1') @ np.full(8, 100, 'i1')",
        "np.ma.masked_less(v * 2, 5).mean()",
        "X.toarray() @ np.r_[np.inf, v[1:]]",
        "(X.toarray() / (v - 1)).sum(1)",
        "np.nansum(np.log(v - 2) - np.log(v - 2) + 1)",
        "D = X.toarray(); (D / D.sum() * (D / D)).sum()",
        "w = np.asarray(v); w = w.copy() if w is v else w; w += 1; w",
        "B = X.T @ X; S = B.power(2); w = np.array(B.data); S.nnz; sp.csc_array((w, B.indices, B.indptr)) @ v",
        "B = X[:, ::-1]; w = B.data * v[B.indices]; B.max(1); w",
        "B = X[:, ::-1]; S = abs(B); B.data * 1",
        "scipy.sparse.linalg.splu(sp.csc_array(X.T @ X + sp.eye(8))).solve(v * 2)",
        "scipy.sparse.csgraph.reverse_cuthill_mckee((X.T @ X).tocsr())",
        "scipy.io.mmwrite(file := io.BytesIO(), X * 2); len(file.getvalue() + bytes(v * 2))",
        "V[v > 3] + V[np.arange(-5, 0)]",
        "pd.Series(v).groupby(v // 3).sum().to_numpy()",
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_what_cannot_be_planned_is_a_break(text):
    assert_as_plain(text)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("X @ U", ValueError),
        ("X + 1", NotImplementedError),
        ("(v * 2)[np.array([8])]", IndexError),
        ("V[v[1:] > 3]", IndexError),
        ("X / 0", ZeroDivisionError),
        ("y = (v * 2).astype(int); y += 0.5; y", TypeError),
        ("with np.errstate(divide='raise'): 1 / (v - 1); 0", FloatingPointError),
        ("np.linalg.inv(V.T @ V * 0)", np.linalg.LinAlgError),
    ],
)
def test_an_error_is_raised_at_its_line(text, error):
    f = compiled(text)

    def guarded(*args):
        try:
            f(*args)
        except error:
            return "caught"

    assert sd.function(guarded)(sp.csr_matrix(x), U, V, v) == guarded(sp.csr_matrix(x), U, V, v) == "caught"


@pytest.mark.parametrize("action", ["error", "ignore"])
def test_a_warning_meets_the_filters_of_its_line(action):
    def f(a):
        with warnings.catch_warnings(action=action), contextlib.suppress(RuntimeWarning):
            return np.log(a - 1)

    with warnings.catch_warnings(action="always", record=True) as caught:
        np.testing.assert_equal(sd.function(f)(v), f(v))
    assert not caught


@pytest.mark.parametrize("holder", [list, iter, lambda W: (row for row in W), lambda W: dict(enumerate(W)).values()])
def test_a_write_is_seen_whatever_holds_the_view(holder):
    def f(W, rows):
        before = W * 2
        next(iter(rows))[:] = 0
        return before

    W = np.ones((300, 2))
    np.testing.assert_equal(sd.function(f)(W, holder(W)), 2)
    assert not W[0].any()


def test_compiled_code_gets_real_arrays():
    total = numba.njit(lambda a: a[0] + a[1])
    assert sd.function(lambda a: total(a * 2))(v) == 6


class Model:
    def __init__(self, X, U, V):
        self.X, self.U, self.V, self.history = X, U, V, []

    def step(self):
        self.U = self.U * (self.X @ self.V) / (self.U @ (self.V.T @ self.V))
        self.history.append((len(self.history), self.U.sum(0)))
        return np.linalg.norm(self.X - self.U @ self.V.T)


def test_what_is_stored_anywhere_is_real_afterwards_also_after_an_error():
    hidden, model, plain = (
        collections.defaultdict(list),
        *(Model(sp.csr_array(x + np.eye(8)[0]), U, V) for _ in range(2)),
    )
    keep, X, last = hidden[0].append, model.X, {}

    @sd.function
    def step(model, fails):
        keep((model.V * 2,))
        last["V"] = model.V * 2
        return model.step() + 0 / (not fails)

    np.testing.assert_allclose(step(model, False), plain.step())
    assert type(hidden[0][0][0]) is type(model.history[0][1]) is np.ndarray
    with pytest.raises(ZeroDivisionError):
        step(model, True)
    plain.step()
    assert type(last["V"]) is np.ndarray
    assert model.X is X and model.V is V and type(model.U) is np.ndarray
    np.testing.assert_allclose(model.U, plain.U)


def test_a_matrix_is_read_where_it_lies_and_a_change_is_seen(monkeypatch):
    X, product = sp.csr_array(x), sd.function(lambda X, v: X.T @ (X @ v))
    closed = sd.function(lambda v: X.T @ (X @ v))
    with as_if_large("always"), journal.recording() as plans:
        with monkeypatch.context() as patch:
            patch.setattr(sp.csr_array, "copy", None), patch.setattr(chunks, "_coordinates_of_rows", None)
            for _ in range(2):
                np.testing.assert_allclose([product(X, v), closed(v)], [X.T @ (X @ v)] * 2)
                X.data *= 2
        X.indices[:], X.has_sorted_indices = 7 - X.indices, False
        np.testing.assert_allclose([product(X, v), closed(v)], [X.T @ (X @ v)] * 2)
    assert len(plans) == 9


def test_a_vast_product_is_never_built():
    n = 100_000
    model = Model(sp.eye_array(n, format="csr"), np.ones((n, 2)), np.ones((n, 2)))
    with dask.config.set({"spores.dense": "auto"}):
        tracemalloc.start()
        try:
            error, peak = sd.function(model.step)(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert error == pytest.approx((n - 1) ** 0.5) and peak < 2**28


def test_the_entries_of_a_vast_product_are_listed_as_scipy_would():
    n = 100_000
    X = sp.csr_array(([1.0, 0, 2, 3], [5, 2, 5, 1], [0, 3, *[4] * (n - 1)]), (n, n))
    R = sd.function(lambda X, u: X.multiply(np.outer(u + 1, u)))(X, np.arange(float(n)))
    assert type(R) is sp.coo_array
    np.testing.assert_equal([*R.coords, R.data], [[0, 0, 0, 1], [5, 2, 5, 1], [5, 0, 10, 6]])


@pytest.mark.parametrize(
    "text",
    [
        "U + X.multiply(U @ V.T).data @ X.data",
        "U + (sp.diags(U[:, 0]) @ X).data[0] + (X * U[0, 0]).nnz",
        "i, j = X.nonzero(); Q = sp.csr_matrix((U[i, 0] * X.data, (i, j)), X.shape); Q @ V + Q.data @ X.data",
    ],
)
def test_a_step_of_a_loop_sees_the_entries_that_scipy_stores(text):
    f, X, start = compiled(text), sp.csr_matrix(x), U * (np.arange(12) > 3)[:, None]
    (found,) = next(sd.iterate(lambda U: f(X, U, V, v), (start,)))
    np.testing.assert_allclose(dense(found), f(X, start, V, v))


def test_a_matrix_from_triplets_has_a_gradient():
    i, j = np.array([0, 3, 3, 11, 0]), np.array([7, 1, 1, 0, 2])
    gradient = sd.grad(lambda w: (U * (sp.csc_array((w**2, (i, j)), shape=(12, 8)) @ V)).sum())(v[:5])
    np.testing.assert_allclose(gradient.compute(), 2 * v[:5] * (U[i] * V[j]).sum(1))


def test_a_loop_over_rows_gets_real_ones_and_its_writes_are_seen():
    def f(X, W):
        before, lazy = X @ W, 0
        for at in range(len(W)):
            row, entries = W[at], X.data[X.indptr[at] : X.indptr[at + 1]]
            row += entries
            entries[:], lazy = 2, lazy + ("Lazy" in object.__repr__(row))
        return before, X @ W, lazy

    given, plain = ((sp.eye_array(1000, format="csr"), np.ones((1000, 40))) for _ in range(2))
    with dask.config.set({"spores.dense": "auto"}):
        *found, lazy = sd.function(f)(*given)
    np.testing.assert_equal(found, list(f(*plain)[:2]))
    assert 0 < lazy < 200


def test_a_break_that_builds_a_large_array_names_its_line():
    with pytest.warns(sd.OptimizerWarning, match=r"shape \(3000, 3000\).*`np.asarray` needs") as caught:
        sd.function(compiled("y = np.outer(v, v); np.asarray(y).sum()"))(None, None, None, np.ones(3000))
    assert (caught[0].filename, caught[0].lineno) == ("<string>", 3)


@pytest.mark.parametrize("slowed", ["_planned", "written"])
def test_the_faster_way_runs(slowed, monkeypatch):
    """The clock moves only as this test says."""
    now, seen, stock = [0.0], [], programs._planned
    monkeypatch.setattr(time, "perf_counter", lambda: now.__setitem__(0, now[0] + 1) or now[0])
    monkeypatch.setattr(programs, "_planned", lambda *args: slow(slowed == "_planned", -0.9) or stock(*args))

    def slow(is_slow, otherwise):
        now[0] += 100 if is_slow else otherwise

    @sd.function
    def f(a):
        seen.append(isinstance(a, np.ndarray) and "Lazy" not in object.__repr__(a))
        slow(seen[-1] and slowed == "written", 0)
        return np.tanh(a) * 2

    a = np.ones(2**16)
    with dask.config.set({"spores.dense": "auto"}), warnings.catch_warnings(action="error"):
        for _ in range(6):
            np.testing.assert_allclose(f(a), np.tanh(a) * 2)
        assert seen[-2:] == [slowed == "_planned"] * 2
        f(v), f(v)
    assert seen[-2:] == [False, True]


def test_a_decorated_function_can_be_sent_and_called_from_threads():
    model = Model(sp.csr_array(x), U, V)
    f = pickle.loads(cloudpickle.dumps(sd.function(lambda model, n: model.X @ (model.V * n))))
    with ThreadPoolExecutor(4) as pool:
        for n, result in enumerate(pool.map(f, [model] * 12, range(12))):
            assert type(result) is np.ndarray
            np.testing.assert_allclose(result, x @ V * n)
    assert model.V is V
