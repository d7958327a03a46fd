"""Reductions other than sums, narrow products, filled inputs, and products of sparse matrices."""

import warnings

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import sparse

import spores_dask as sd
from spores_dask.api.compute import rewriting_of

from .helpers import as_if_large, dense, optimized, random_sparse, to_dask

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SHAPE, CHUNKS = (40, 33), ((13, 20, 7), (21, 12))
REDUCERS = """max min argmax argmin any all count_nonzero prod var std nanmax nanmin nanargmax nanargmin nanprod nanvar
nanstd nanmean nansum"""
OPERANDS = ["X", "-X", "D", "X - v", "np.where(X != 0, U @ V.T, -np.inf)", "(X > 2) + 1", "N"]


def operands():
    rng = np.random.default_rng(0)
    x = random_sparse(SHAPE, 0.05) * rng.choice([-1, 1], SHAPE)
    x[0], x[:, 0], x[1, 1:] = rng.integers(1, 4, 33), -rng.integers(1, 4, 40), 0
    values = {"X": x, "D": rng.integers(0, 3, SHAPE) * 0.5, "U": rng.random((40, 3)), "V": rng.random((33, 3))}
    values |= {"v": rng.integers(0, 4, 33) * 1.0, "N": np.where(x == 3, np.nan, x)}
    chunks = {"U": (CHUNKS[0], 3), "V": (CHUNKS[1], 3), "v": CHUNKS[1:]}
    return values, {n: to_dask(a, chunks.get(n, CHUNKS), "coo" if n in "XN" else "numpy") for n, a in values.items()}


@pytest.mark.parametrize(
    ("axis", "layout", "kernels"), [(0, "rows", "always"), (1, "rows", "always"), (None, "grid", "never")]
)
@pytest.mark.parametrize("operand", OPERANDS)
def test_every_reducer_agrees_with_numpy(operand, axis, layout, kernels):
    values, arrays = operands()
    a, array = eval(operand, {"np": np, **values}), eval(operand, {"np": da, **arrays})
    names = [name for name in REDUCERS.split() if not ("inf" in operand and name[-3:] in ("var", "std", "rod"))]
    with as_if_large(kernels, layout=layout, node_limit=300):
        results = optimized(*(getattr(da, name)(array, axis=axis) for name in names))
    for name, result in zip(names, results, strict=True):
        np.testing.assert_allclose(result, getattr(np, name)(a, axis=axis), atol=1e-12, strict=True, err_msg=name)


@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("operand", OPERANDS)
def test_the_best_few_are_sorted_and_ties_go_to_the_first(operand, layout):
    values, arrays = operands()
    a, array = eval(operand, {"np": np, **values}), eval(operand, {"np": da, **arrays})
    for k, axis in ((3, 1), (-4, 0), (2, 0), (-1, 1)):
        with as_if_large(layout=layout):
            best, positions = optimized(array.topk(k, axis), array.argtopk(k, axis))
        order = np.lexsort((-a, ~np.isnan(a)) if k > 0 else (a,), axis).take(range(abs(k)), axis)
        np.testing.assert_array_equal(positions, order, strict=True)
        np.testing.assert_allclose(best, np.take_along_axis(a, order, axis), strict=True)


def test_positions_are_planned_below_other_steps_too():
    values, arrays = operands()
    (result,) = optimized(arrays["X"].argtopk(-3, 1).sum(axis=0))
    np.testing.assert_array_equal(result, np.argsort(values["X"], stable=True)[:, :3].sum(axis=0))


def test_a_tucker_core_takes_one_pass_over_the_entries():
    rng, n = np.random.default_rng(0), 20_000
    t, factors = sparse.random((n, n, n), nnz=50_000, random_state=0), rng.random((3, n, 4))
    core = da.einsum("ijk,ia,jb,kc->abc", da.from_array(t, (n // 2, n, n), asarray=False).persist(), *factors)
    assert [stage.shape for stage in sd.explain(core).stages if stage.density < 1] == []
    rows = [factor[at] for factor, at in zip(factors, t.coords, strict=True)]
    np.testing.assert_allclose(optimized(core)[0], np.einsum("e,ea,eb,ec->abc", t.data, *rows))


@pytest.mark.parametrize("text", ["X.prod(axis=1)", "np.exp(1 / -X**2).sum(axis=1)", "(1 / (-2 * X)).max(axis=1)"])
def test_absent_cells_meet_overflow_and_signs_as_in_numpy(text):
    x = np.zeros((30, 2000))
    x[:, 5::4] = 5
    with as_if_large():
        (value,) = optimized(eval(text, {"np": da, "X": to_dask(x, (10, 700))}))
    np.testing.assert_allclose(value, eval(text, {"np": np, "X": x}))


def test_edge_cases_end_as_in_numpy():
    x = np.array([[np.nan, np.nan, np.nan], [1, np.nan, np.inf], [2, 3, 5]])
    X, big = to_dask(x, 2), to_dask(np.array([[2**62 + 1, 2**62, 0], [0, -(2**63), 0]]), 2)
    with pytest.raises(ValueError, match="All-NaN slice"):
        sd.compute(da.nanargmax(X, axis=1))
    for array, expected in [
        (da.nanmax(X, axis=1), [np.nan, np.inf, 5]),
        (da.nanvar(X, axis=1, ddof=1), np.nanvar(x, axis=1, ddof=1)),
        (da.nanvar(X, axis=0, ddof=2), [np.nan] * 3),
        (da.nanvar(big > 0, axis=0, ddof=2), [np.inf, np.inf, np.nan]),
        (X.T.argmin(), 0),
        (X.max(axis=(0, 1), keepdims=True), [[np.nan]]),
        (big.topk(2), [[2**62 + 1, 2**62], [0, 0]]),
        (big.min(axis=1), [0, -(2**63)]),
        (da.broadcast_to(X.sum(axis=0), (4, 3)).argmax(axis=0), [0, 0, 0]),
        (da.linalg.norm(big * 1.0, np.inf, axis=0), [2.0**62, 2.0**63, 0]),
    ]:
        np.testing.assert_array_equal(optimized(array)[0], expected)
    with pytest.raises(ValueError, match="zero-size"):
        sd.compute(da.from_array(np.zeros((0, 3))).max(axis=0))


@pytest.mark.parametrize("chunks", [(12, 9), (5, 4)])
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32"])
def test_narrow_products_are_what_dask_gives(dtype, chunks):
    x = (random_sparse((12, 9), 0.4) * (2**15 if dtype == "int32" else 23)).astype(dtype)
    for text in (
        "X @ D.T",
        "X.T @ X",
        "X @ X.T",
        "np.dot(X.T, D)",
        "D @ D.T",
        "np.einsum('ij,ij->i', X, D)",
        "X.sum(0)",
    ):
        stock = eval(
            text,
            {
                "np": da,
                "X": to_dask(x, chunks, "coo" if "dot" in text else "numpy"),
                "D": to_dask(x[::-1], chunks, "numpy"),
            },
        )
        lazy = eval(text, {"np": da, "X": to_dask(x, chunks), "D": to_dask(x[::-1], chunks, "numpy")})
        with as_if_large():
            np.testing.assert_array_equal(optimized(lazy)[0], stock.compute(), strict=True, err_msg=text)


@pytest.fixture(scope="module")
def large():
    x = scipy.sparse.random_array((200_000, 100_000), density=5e-6, rng=0, format="csr")
    return x, sd.asarray(x, (50_000, 100_000))


def visits_entries_only(*arrays):
    plan = sd.explain(*arrays)
    return plan.cost_after < 0.5 and max(np.prod(stage.shape) * stage.density for stage in plan.stages) < 1e7


def test_large_reductions_visit_the_entries_only(large):
    x, X = large
    mean = x.mean(axis=0)
    for array, expected in [
        (X.std(axis=0), np.sqrt((x * x).mean(axis=0) - mean**2)),
        (X.argmax(axis=1), x.argmax(axis=1)),
        (X.topk(2, axis=0).max(axis=0), x.max(axis=0).toarray()),
        (X.any(axis=1), np.diff(x.indptr) > 0),
        ((X + 1).prod(axis=1), np.exp(x.log1p().sum(axis=1))),
    ]:
        assert visits_entries_only(array)
        np.testing.assert_allclose(optimized(array)[0], expected, rtol=1e-9)
    least = (X - mean).min(axis=1)
    assert visits_entries_only(least)
    rows = np.append(x[:, [mean.argmax()]].nonzero()[0], [0, 1])
    np.testing.assert_allclose(optimized(least)[0][rows], (x[rows].toarray() - mean).min(axis=1))


def test_an_input_with_a_fill_value_is_not_made_dense(large):
    x, X = large
    for filled in (sd.persist(da.exp(X))[0], da.exp(X).map_blocks(sparse.COO.copy, meta=X._meta)):
        assert sd.explain(filled.sum(axis=1)).cost_after < 1
        np.testing.assert_allclose(optimized(filled.sum(axis=1))[0], x.expm1().sum(axis=1) + 1e5)
    a = np.array([[np.nan, 0, 2], [np.nan, np.nan, -1]])
    blocks = [sparse.COO.from_numpy(row[None], fill_value=fill) for row, fill in zip(a, (np.nan, -1), strict=True)]
    mixed = da.Array(
        {("mixed", n, 0): block for n, block in enumerate(blocks)}, "mixed", ((1, 1), (3,)), meta=blocks[0]
    )
    np.testing.assert_array_equal(optimized(da.nanmax(mixed, axis=1))[0], [2, -1])


def test_a_masked_softmax_visits_the_edges_only():
    rng, n = np.random.default_rng(0), 100_000
    a = (scipy.sparse.random_array((n, n), density=2e-5, rng=0) + scipy.sparse.eye_array(n)).tocoo()
    h = 20 * rng.normal(size=(n, 4))
    scores = da.where(sd.asarray(a) != 0, da.from_array(h) @ h.T, -np.inf)
    weights = da.exp(scores - scores.max(axis=1, keepdims=True))
    result = (weights / weights.sum(axis=1, keepdims=True)) @ h
    np.maximum.at(top := np.full(n, -np.inf), a.row, s := (h[a.row] * h[a.col]).sum(axis=1))
    w = scipy.sparse.csr_array((np.exp(s - top[a.row]), a.coords))
    assert visits_entries_only(result)
    np.testing.assert_allclose(optimized(result)[0], w @ h / w.sum(axis=1)[:, None], atol=1e-9)


def test_skipping_nan_in_a_large_loss_is_still_algebra(large):
    x, rng = large[0].copy(), np.random.default_rng(0)
    u, v = rng.random((200_000, 3)), rng.random((100_000, 3))
    u[5, 1] = v[7, 0] = x.data[::1000] = np.nan
    squares = (sd.asarray(x) - da.from_array(u) @ v.T) ** 2
    u, v, e = np.where(np.isnan(u).any(1)[:, None], 0, u), np.where(np.isnan(v).any(1)[:, None], 0, v), x.tocoo()
    fitted, inside = (u[e.row] * v[e.col]).sum(axis=1), (e.row != 5) & (e.col != 7)
    total = ((u.T @ u) * (v.T @ v)).sum() + (np.nan_to_num((e.data - fitted) ** 2) - fitted**2)[inside].sum()
    count = 199_999 * 99_999 - np.isnan(e.data[inside]).sum()
    with warnings.catch_warnings(action="error"):
        assert visits_entries_only(da.nansum(squares), da.nanmean(squares))
        np.testing.assert_allclose(
            optimized(da.nansum(squares), da.nanmean(squares)), [total, total / count], rtol=1e-12
        )


@pytest.mark.parametrize("layout", ["rows", "columns", "grid"])
@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ("np.trace(A @ A @ A)", 1),
        ("(B * (A.T @ A)).sum(axis=0)", 1),
        ("B * (A @ A.T)", 1),
        ("(A @ A.T).topk(3)", 0),
        ("(A.T @ B).T.topk(3)", 0),
        ("A.T @ B", 0),
    ],
)
def test_products_of_sparse_matrices(text, stored, layout):
    values = {"A": random_sparse((400, 400), 0.02), "B": random_sparse((400, 400), 0.003, 1)}
    array = eval(text, {"np": da, **{name: to_dask(value, 170) for name, value in values.items()}})
    expected = eval(text.replace(".topk(3)", ""), {"np": np, **values})
    with as_if_large(layout=layout):
        (product,) = [stage for stage in sd.explain(array).stages if stage.method == "sparse product"]
        assert product.density < 0.03 or not stored
        if (text, layout) == ("(A @ A.T).topk(3)", "rows"):  # other cuts go across the lines that are ranked
            assert "RankedProduct" in repr(rewriting_of([array], {}).parts[0].lowered.templates)
        np.testing.assert_allclose(
            dense(optimized(array)[0]), -np.sort(-expected)[:, :3] if "topk" in text else expected
        )


@pytest.mark.parametrize(
    "text", ["np.exp(-((P[:, None] - Q) ** 2).sum(axis=2)) @ b", "np.tanh(P @ Q.T - b).max(axis=1)"]
)
def test_dense_work_streams_through_tiles(text):
    rng = np.random.default_rng(0)
    values = {"P": rng.random((2500, 3)), "Q": rng.random((2011, 3)), "b": rng.random(2011)}
    array = eval(text, {"np": da, **{name: to_dask(value, 1300, "numpy") for name, value in values.items()}})
    assert sd.explain(array).task_bytes < 2**20
    np.testing.assert_allclose(optimized(array)[0], eval(text, {"np": np, **values}))


def test_check_and_explain_know_the_reductions():
    rng = np.random.default_rng(0)
    x = random_sparse((300, 200), 0.05)
    X, U = to_dask(x, (20, 90)), to_dask(rng.random((300, 3)), 20, "numpy")
    mostly_nan = sparse.COO.from_numpy(np.where(np.arange(200) == 199, 1.0, np.where(x, x, np.nan)), fill_value=np.nan)
    N = da.from_array(mostly_nan, (20, 90), asarray=False).persist()
    labels = (X @ X.T).argmax(axis=1)
    for array, shown in [
        (X.argtopk(50, axis=0), "top"),
        (X.std(axis=0), "sqrt"),
        ((labels[:, None] == da.arange(300)).T @ U, "one_hot"),
        (da.nanargmax(N, axis=1), "top"),
        ((X > 0) @ (X > 1).T, "X"),
    ]:
        with as_if_large():
            assert (result := sd.check(array)) and result.errors
            assert shown in sd.explain(array, names={"X": X}).after


@pytest.mark.parametrize("axis", [0, 1, None])
def test_a_condition_on_a_centred_array_is_not_taken_for_its_pattern(axis):
    def total(np, X):
        centred = X - X.mean(axis, keepdims=True)
        return np.exp(np.where(centred != 0, np.tanh(centred), -np.inf)).sum(-1)

    x = random_sparse(SHAPE, 0.05)
    with as_if_large():
        np.testing.assert_allclose(*optimized(total(da, to_dask(x, CHUNKS))), total(np, x))


@pytest.mark.parametrize("k", [1, -1, 4, -4])
@pytest.mark.parametrize("text", ["A @ A.T", "abs(A @ A.T) - np.eye(300)"])
def test_a_ranking_of_a_very_sparse_product(text, k):
    a = random_sparse((300, 400), 0.004) * np.where(np.arange(400) % 2, 1, -1) * np.arange(1, 301)[:, None]
    a[7] = 1  # a row that reaches most cells
    scores = eval(text, {"np": np, "A": a})
    best = np.argsort(-np.sign(k) * scores, axis=1, kind="stable")[:, : abs(k)]
    with as_if_large():
        array = eval(text, {"np": da, "A": to_dask(a, (100, 400))})
        values, positions = optimized(array.topk(k, axis=1), array.argtopk(k, axis=1))
    np.testing.assert_array_equal(positions, best)
    np.testing.assert_array_equal(values, np.take_along_axis(scores, best, 1))


@pytest.mark.parametrize("text", ["(T @ T.T).max(axis=1)", "abs(T @ T.T - da.eye(200_000)).argmax(axis=1)"])
def test_the_extremes_of_a_large_sparse_product_are_among_its_entries(text):
    T = sd.asarray(scipy.sparse.random_array((200_000, 100_000), density=1e-5, rng=0))
    assert all(
        np.prod(stage.shape) * stage.density < 1e8 for stage in sd.explain(eval(text, {"da": da, "T": T})).stages
    )


def test_a_ranking_with_more_places_than_values_has_them_all():
    a, b = random_sparse((40, 30), 0.5), random_sparse((3, 30), 0.5, seed=1)
    scores = to_dask(a, 20) @ to_dask(b, (2, 20)).T
    values, positions = sd.compute(scores.topk(10, axis=1), scores.argtopk(10, axis=1))
    np.testing.assert_array_equal(positions, np.argsort(-a @ b.T, axis=1, kind="stable"))
    np.testing.assert_array_equal(values, -np.sort(-a @ b.T, axis=1))
