import gc

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import scipy.special

import spores_dask as sd
from spores_dask.ir.functions import FUNCTIONS, named

from .helpers import Ran, as_if_large, assert_optimized, dense, optimized, random_sparse, to_dask
from .random_losses import MATRICES, assert_agrees_with_differences, choices

x = random_sparse((30, 20))
x[4] = 0
u, v = (np.random.default_rng(n).random((n, 3)) + 0.1 for n in x.shape)
X, U, V = to_dask(x, (10, 20)), to_dask(u, (10, 3), "numpy"), to_dask(v, (20, 3), "numpy")
SHIFT = 0.0


def squared_error(U, V, X):
    return ((X - U @ V.T) ** 2).sum() + SHIFT * U.sum()


@pytest.mark.parametrize("step", choices(MATRICES))
def test_each_step_agrees_with_differences_to_second_order(step):
    assert_agrees_with_differences(3 * len(step), step)


@pytest.mark.parametrize("seed", range(8))
def test_random_losses_agree_with_differences(seed):
    assert_agrees_with_differences(seed)


def test_every_row_of_the_table_has_the_derivative_that_differences_give():
    special = ("where", "mask", "cast", "unless_empty", "round", "absorbing", "unless_absorbed")
    for name, row in FUNCTIONS.items():
        for n, formula in enumerate(() if name in special else row.derivatives[: getattr(named(name), "nin", 2)]):
            count, start = getattr(named(name), "nin", 2), 1.2 if name in ("arccosh", "special.zeta") else 0.13
            given = [np.linspace(start, start + 0.7, 5), np.linspace(0.9, 0.35, 5)][:count]

            def of(value, name=name, n=n, given=given):
                arguments = [value if at == n else other for at, other in enumerate(given)]
                if type(value) is np.ndarray:
                    return named(name)(*arguments)
                return da.core.elemwise(named(name), *map(da.asarray, arguments), dtype=float)

            if formula and name != "special.softplus":
                slope = sd.grad(lambda value: (of(value) + value).sum())(given[n]).compute() - 1
                expected = (of(given[n] + 1e-6) - of(given[n] - 1e-6)) / 2e-6
                np.testing.assert_allclose(slope, expected, 1e-6, 1e-7, err_msg=f"{name} by {n}")
    guards = {"signs_hold", "nan_unless_finite"}  # which are added after a gradient is derived
    underived = {name for name, row in FUNCTIONS.items() if row.code and not row.derivatives and not row.any_dtype}
    assert underived == {"isinf", "isfinite", *guards}


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda a: abs(a).sum(), [-1, 0, 1, 1]),
        (lambda a: da.maximum(a, 0).sum(), [0, 0.5, 1, 1]),
        (lambda a: da.clip(a, 0, 2).sum(), [0, 0.5, 0.5, 0.5]),
        (lambda a: a.max(), [0, 0, 0.5, 0.5]),
        (lambda a: a.topk(1).sum(), [0, 0, 1, 0]),
        (lambda a: a.prod(), [0, -4, 0, 0]),
        (lambda a: (a**0.0 + a**2.0).sum(), [-2, 0, 4, 4]),
        (lambda a: da.where(a > 0, da.sqrt(2 * a), 0).sum(), [0, 0, 0.5, 0.5]),
    ],
)
def test_kinks_and_ties(loss, expected):
    assert_optimized(sd.grad(loss)(np.array([-1.0, 0, 2, 2])), expected)


@pytest.mark.parametrize(("rank", "axis"), [(3, 1), (10, 0), (3, None)])
def test_the_largest_of_sampled_products_is_found_whatever_their_rounding(rank, axis):
    s = scipy.sparse.random_array((2000, 1000), density=0.01, rng=0)
    a, b = (np.random.default_rng(0).random((n, rank)) for n in s.shape)
    S, A, B = map(sd.asarray, (s, a, b))
    p, P = s.toarray() * (a @ b.T), S * (A @ B.T)
    hits = p == p.max(axis, keepdims=True)
    assert_optimized(sd.grad(lambda A: (S * (A @ B.T)).max(axis).sum())(A), (hits * s.toarray()) @ b)
    assert_optimized((P.max(axis, keepdims=True) == P).sum(1), hits.sum(1))
    assert_optimized(((-P).min(axis, keepdims=True) < -P).sum(1), (~hits).sum(1))


def test_arguments_in_memory_keep_their_meaning():
    def loss(a):
        return np.linalg.solve(np.linalg.cholesky(a.T @ a), np.take(a, [0, 1, 5])).sum()

    assert sd.value_and_grad(loss)(u)[0].compute() == pytest.approx(loss(u))


@pytest.mark.parametrize("machine", [dask.config.set, as_if_large])
def test_absent_entries_give_no_nan(machine):
    p, on = u @ v.T, x != 0
    norms = np.sqrt(((x * p) ** 2).sum(axis=1, keepdims=True))
    cases = {
        lambda U: da.sqrt(X * (U @ V.T)).sum(): np.sqrt(x / p) / 2,
        lambda U: da.where(X > 0, da.log(X * (U @ V.T)), 0).sum(): on / p,
        lambda U: da.log(X * (U @ V.T))[X > 0].sum(): on / p,
        lambda U: (X * da.log(X / (U @ V.T))).sum(): -x / p,
        lambda U: da.sqrt(((X * (U @ V.T)) ** 2).sum(axis=1)).sum(): x * x * p / np.where(norms, norms, 1),
    }
    with machine():
        for loss, by_product in cases.items():
            assert_optimized(sd.grad(loss)(U), by_product @ v)


def test_by_a_sparse_argument_it_is_taken_at_the_stored_entries():
    stored = scipy.sparse.csr_array(x)
    stored.data[0] = 0
    gradient = sd.grad(squared_error, 2)(u, v, stored)
    assert gradient.compute().nnz == stored.nnz and sd.check(gradient)
    assert_optimized(gradient, 2 * (x != 0) * (stored.toarray() - u @ v.T))
    assert_optimized(sd.grad(lambda A: (X * A).sum())(X @ V @ V.T), x)
    assert type(sd.compute(sd.grad(lambda A: (X * A).sum())(x + 1))[0]) is np.ndarray


def test_the_structure_of_the_arguments_is_kept():
    def loss(p, scale, other):
        return (p["a"][0] * p["a"][1] ** 2).sum() * scale * p["s"] + (other * U).sum(), {"sum": p["a"][0].sum()}

    given = {"a": [U, U], "s": np.float32(3), "none": None}
    (value, aux), (by_p, by_other) = sd.compute(*sd.value_and_grad(loss, (0, -1), has_aux=True)(given, 2, U))
    np.testing.assert_allclose(
        [value, aux["sum"], by_p["s"]], [(6 * u**3 + u * u).sum(), u.sum(), 2 * (u**3).sum()], 1e-6
    )
    np.testing.assert_allclose([*by_p["a"], by_other], [6 * u**2, 12 * u**2, u])
    assert by_p["s"].dtype == np.float32 and by_p["none"] is None
    assert sd.grad(sd.grad(sd.grad(lambda a: a**4)))(2.0).compute() == 48
    assert sd.grad(lambda a: a * sd.grad(lambda b: a * b * b)(a))(3.0).compute() == 54
    assert_optimized(sd.grad(lambda a: (da.concatenate([a, U]) * 2).sum())(da.zeros((2, 3))), np.full((2, 3), 2))


def test_nothing_dense_is_built_and_dasks_own_compute_works():
    big = scipy.sparse.random_array((200_000, 100_000), density=1e-6, rng=0)
    a, b = (np.random.default_rng(0).random((n, 2)) for n in big.shape)
    value, (by_a, by_b) = sd.value_and_grad(squared_error, (0, 1))(a, b, big)
    plan = sd.explain(value, by_a, by_b)
    assert "(U @" not in plan.after and "@" in plan.before and plan.cost_after < 1 and not plan.left_to_dask
    with Ran() as ran:
        value, step = dask.compute(value, a - by_a / 2)
    assert any(name.startswith("spores-stages") for name in ran.names)
    np.testing.assert_allclose(step, a - a @ (b.T @ b) + big @ b)
    with pytest.raises(RuntimeError, match="without a plan"):
        by_b.compute(optimize_graph=False)


def test_a_step_of_dasks_beside_the_loss_does_not_hide_the_argument():
    def loss(U):
        scores = U @ V.sum(axis=0)
        return (scores * (scores > 0).map_blocks(lambda block: block) * U.map_blocks(np.argsort, dtype=int)[:, 0]).sum()

    assert_optimized(sd.grad(loss)(U), np.outer(u.argsort()[:, 0], v.sum(axis=0)))
    np.testing.assert_allclose(sd.grad(squared_error)(U, V, X).cumsum(0).compute(), (2 * (u @ v.T - x) @ v).cumsum(0))


@pytest.mark.parametrize("given", [(U, V, X), (u, v, scipy.sparse.csr_array(x))])
def test_inside_function_and_iterate(given, monkeypatch):
    def descend(U, V, X, rate):
        return U - rate * sd.grad(squared_error)(U, V, X)

    traced, gradient, expected = sd.function(descend), sd.function(sd.grad(squared_error)), u
    for rate in (0.01, 0.02):
        np.testing.assert_allclose(traced(*given, rate).compute(), u - 2 * rate * (u @ v.T - x) @ v)
        assert sd.function(sd.grad(lambda a: a**3))(rate).compute() == pytest.approx(3 * rate**2)
    for _, (found,) in zip(range(3), sd.iterate(descend, given[:1], (*given[1:], 0.01)), strict=False):
        expected = expected - 0.02 * (expected @ v.T - x) @ v
        np.testing.assert_allclose(found.compute(), expected)
    before = gradient(*given).compute()
    monkeypatch.setitem(globals(), "SHIFT", 5.0)
    np.testing.assert_allclose(gradient(*given).compute(), before + 5)


def _normalized(a):
    try:
        return a / float(a.sum())
    except TypeError:
        return a


@pytest.mark.parametrize(
    ("loss", "argument", "message"),
    [
        (lambda a: a.map_blocks(lambda block: block**2).sum(), u, "`lambda`.*map_blocks"),
        (lambda a: a.sum() + da.linalg.norm(a, "nuc"), u, "`delayed`"),
        (lambda a: _normalized(a)[0, 1], u, "catches the error"),
        (lambda a: a.cumsum(0).sum(), u, "cumsum"),
        (lambda a: scipy.special.j0(a).sum(), u, "special.j0"),
        (lambda a: a.sum(axis=0), u, r"scalar loss.*shape \(3,\)"),
        (lambda a: (a.sum(), a), u, "has_aux"),
        (lambda a: (a > 0).sum(), u, "a loss that is a float"),
        (lambda a: a["n"] * a["w"].sum(), {"w": u, "n": 3}, r"argument 0\['n'\], which is an integer"),
        (lambda a: a.sum(), "text", "str is no array"),
        (lambda a: (a * sd.compute(da.asarray(a))[0]).sum(), u, "needs the value"),
        (lambda a: (a * np.asarray(a)).sum(), u, "needs the value"),
    ],
)
def test_mistakes_are_named_at_once(loss, argument, message):
    with pytest.raises(TypeError, match=message):
        sd.grad(loss)(argument)


@pytest.mark.parametrize("loss", [lambda a, b: a.sum(), lambda a, b: (a * da.floor(b) * (b > 0)).sum()])
def test_a_gradient_that_is_always_zero_says_so(loss):
    with pytest.warns(sd.OptimizerWarning, match="gradient by argument 1 is zero"):
        assert not dense(optimized(sd.grad(loss, 1)(u, u))[0]).any()


def test_a_results_memory_is_used_again_only_when_nobody_holds_it():
    A, twice = sd.asarray(np.ones((300_000, 2))).persist(), sd.function(lambda A, n: da.exp(A * 0) * n)
    with as_if_large():
        part = sd.compute(twice(A, 1.0))[0][5:].T
        addresses = [(sd.compute(twice(A, n / 2))[0].ctypes.data, gc.collect())[0] for n in range(3, 14)]
    assert (part == 1).all() and len(set(addresses)) <= 8 and not isinstance(part.base.base, np.ndarray | None)
