"""Where the expression as written is accurate, ours is too, or it raises."""

import warnings

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse

import spores_dask as sd
from spores_dask.plan.extract.exact_formulas import ExactFormulas
from spores_dask.runtime import cancellation

from .helpers import as_if_large, optimized, random_sparse, to_dask

pytestmark = pytest.mark.filterwarnings("error::spores_dask.CancellationWarning")


@pytest.fixture(params=["never", "always"])
def kernels(request):
    with as_if_large(request.param):
        yield


def with_full_column(column, columns=150, density=0.01):
    x = random_sparse((len(column), columns), density)
    x[:, 0] = column
    return x


def compare(text, values, chunks=70, rtol=1e-7):
    """Cell by cell, since a lost cell is a small one. Returns the plan."""
    arrays = {name: to_dask(value, chunks, "coo" if name in "XY" else "numpy") for name, value in values.items()}
    array = eval(text, {"np": da, **arrays})
    with np.errstate(all="ignore"):
        expected = eval(text, {"np": np, **values})
    np.testing.assert_allclose(optimized(array)[0], expected, rtol=rtol, atol=1e-11)
    return sd.explain(array)


def builds_no_dense_matrix(plan, x):
    return all(np.prod(stage.shape) * stage.density < x.size / 2 for stage in plan.stages)


@pytest.mark.parametrize(
    "text",
    [
        "np.exp(X - top).sum(axis=0)",
        "np.exp(X - top).sum(axis=1)",
        "np.exp(X - top).sum()",
        "np.exp(X - top) @ V",
        "np.where(X != 0, X, 1 / (len(X) - (X != 0).sum(axis=0))).sum(axis=1)",
        "np.where(X != 0, X, 1 / (len(X) - (X != 0).sum(axis=0))).sum(axis=0)",
        "np.log(abs(X)).sum(axis=0)",
        "(X == 0).sum(axis=1)",
        "(1 / (X + 1)).sum(axis=1)",
    ],
)
def test_a_fill_value_that_no_cell_takes_has_no_effect(text, kernels):
    rng = np.random.default_rng(0)
    x = with_full_column(-45 + rng.random(200))
    assert builds_no_dense_matrix(compare(text, {"X": x, "top": x.max(axis=0), "V": rng.random((150, 3))}), x)


@pytest.mark.parametrize("absent", [0, 1])
@pytest.mark.parametrize(
    "text",
    [
        "((X - m) ** 2).mean(axis=0)",
        "((X - m) ** 4).sum(axis=0)",
        "((X - m) ** 2).sum(axis=1)",
        "(X - m).T @ ((X - m) @ V)",
        "((X - m).T @ (X - m))[:2]",
        "((X[:, None] - V.T - m) ** 2).sum(axis=2)",
    ],
)
def test_a_column_of_time_stamps_keeps_its_spread(text, absent):
    rng = np.random.default_rng(0)
    x = with_full_column(1.7e9 + 60 * rng.random(200))
    x[:absent, 0] = 0
    values = {"X": x, "m": x.mean(axis=0), "V": rng.random((150, 3))}
    with as_if_large():
        plan = compare(text.removesuffix("[:2]"), values, rtol=1e-6)
    assert text.endswith("[:2]") or builds_no_dense_matrix(plan, x)


@pytest.mark.parametrize("layout", ["rows", "columns", "grid"])
@pytest.mark.parametrize("summed", [".sum()", ".sum(axis=0)", ".sum(axis=1)"])
def test_a_loss_near_an_exact_fit_is_computed_again(summed, layout):
    rng = np.random.default_rng(0)
    u, v = (1e3 * rng.random((n, 2)) * (np.arange(n) % 10 == 0)[:, None] for n in (200, 150))
    x = u @ v.T * (1 + 1e-7 * rng.random((200, 150)))
    with as_if_large(layout=layout):
        assert compare("((X - U @ V.T) ** 2)" + summed, {"X": x, "U": u, "V": v}).expanded


def test_dense_distances_far_from_the_origin(kernels):
    a = 1.7e9 + 100 * np.random.default_rng(0).random((90, 30))
    with dask.config.set({"spores.expand-gain": 1}):
        assert compare("((A[:, None] - B) ** 2).sum(axis=2)", {"A": a, "B": a[:40]}, 50, rtol=1e-12).expanded


@pytest.fixture
def as_if_long(monkeypatch):
    """Any recomputing of small arrays counts as long."""
    monkeypatch.setattr(cancellation, "_QUICK_WORK", 0)
    monkeypatch.setattr(cancellation, "_LONG_WORK", 1000)
    with as_if_large(expand_gain=1), warnings.catch_warnings(action="ignore", category=sd.CancellationWarning):
        yield


def nearly_exact_fit():
    rng = np.random.default_rng(0)
    u, v = (1e3 * rng.random((n, 2)) * (np.arange(n) % 10 == 0)[:, None] for n in (200, 150))
    return {"X": u @ v.T * (1 + 1e-9 * rng.random((200, 150))), "U": u, "V": v}


@pytest.mark.parametrize("summed", [".sum()", ".sum(axis=0)", ".sum(axis=1)"])
def test_long_recomputing_is_announced_and_finished(summed, as_if_long):
    with pytest.warns(sd.CancellationWarning, match="takes about"):
        assert compare("((X - U @ V.T) ** 2)" + summed, nearly_exact_fit(), rtol=1e-5).expanded


def test_hopeless_recomputing_is_refused(as_if_long, monkeypatch):
    monkeypatch.setattr(cancellation, "_HOPELESS_WORK", 1000)
    with pytest.raises(sd.AccuracyError, match=r"spores\.expand"):
        compare("((X - U @ V.T) ** 2).sum()", nearly_exact_fit())


def test_rows_that_cancel_as_written_do_not_clear_one_that_lost_its_digits(as_if_long):
    x, v = random_sparse((200, 150), 0.02), np.random.default_rng(0).random((150, 2)) * (np.arange(150) < 9)[:, None]
    u = np.linalg.solve(v.T @ v, (x @ v).T).T
    u[77], v[:9] = 2.0**60, np.round(8 * v[:9]) / 8
    x[77] = u[77] @ v.T
    x[77, 20], v[20] = 3, [1, -1]
    u[:77] = np.linalg.solve(v.T @ v, (x[:77] @ v).T).T
    assert compare("(U @ V.T - X) @ V", {"X": x, "U": u, "V": v}).expanded


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_inf_and_nan_in_the_data_come_out_as_written(value, as_if_long):
    rng = np.random.default_rng(0)
    values = {"X": random_sparse((200, 150), 0.01), "U": rng.random((200, 2)), "V": rng.random((150, 2))}
    values["X"][190, 140] = value
    assert compare("((X - U @ V.T) ** 2).sum()", values).expanded


def test_a_sum_that_cannot_be_recomputed_is_planned_again_or_refused(monkeypatch):
    monkeypatch.setattr(ExactFormulas, "of", lambda *_: None)
    values = nearly_exact_fit()
    X, U, V = (to_dask(value, 61, "coo" if name == "X" else "numpy") for name, value in values.items())
    loss, expected = ((X - U @ V.T) ** 2).sum(), ((values["X"] - values["U"] @ values["V"].T) ** 2).sum()
    with as_if_large():
        with pytest.raises(sd.AccuracyError, match="lost its digits"):
            optimized(loss)
        assert sd.compute(loss)[0] == pytest.approx(expected, rel=1e-5)


def test_a_term_that_overflows_is_computed_as_written():
    rng = np.random.default_rng(0)
    values = {
        "X": random_sparse((200, 150), 0.01),
        "U": 1e160 * rng.random((200, 2)),
        "V": rng.random((150, 2)) / 1e160,
    }
    with as_if_large():
        assert compare("((X - U @ V.T) ** 2).sum()", values).expanded


def test_a_sum_that_also_cancels_as_written_gives_no_warning():
    x, v = (
        scipy.sparse.random_array((100_000, 50_000), density=2e-4, rng=0),
        np.random.default_rng(0).random((50_000, 3)),
    )
    u = np.linalg.solve(v.T @ v, (x @ v).T).T
    gradient = (da.from_array(u) @ v.T - sd.asarray(x)) @ v
    assert sd.explain(gradient).expanded and np.abs(sd.compute(gradient)[0]).max() < 1e-10
    v[0] = np.nan
    assert np.isnan(sd.compute((da.from_array(u) @ v.T - sd.asarray(x)) @ v)[0]).all()


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(
    "text",
    [
        "(X / top * 100 >= 100).sum()",
        "np.floor(100 * X / top).sum(axis=1)",
        "np.ceil(X * 0.1 * 10 / top * top).sum(axis=0)",
        "(100 * X / top).astype(int).sum(axis=1)",
        "np.round(X / top * 50 / 100).sum(axis=1)",
        "(X * 3 / np.outer(top[:, 0], v) * v * top == X * 3).sum(axis=1)",
        "((100 * X / top) // 1).sum()",
        "np.floor(np.log(X + 1) / np.log(v)).sum(axis=0)",
        "((X / 10) ** 3 * 1000 >= X**3).sum()",
        "(np.diag(1 / top[:, 0]) @ X >= 1).sum()",
        "np.floor(np.diag(1 / top[:, 0]) @ X @ np.diag(v) * 7).sum(axis=1)",
    ],
)
def test_arithmetic_under_a_jump_keeps_its_written_order(text, dtype):
    x = np.ceil(random_sparse((120, 90), 0.1) * 200 * np.random.default_rng(1).random((120, 90)))
    values = {"X": x, "top": np.maximum(x.max(axis=1, keepdims=True), 1), "v": 2.0 + np.arange(90) % 9}
    with as_if_large("always" if dtype == "float64" else "never"):
        values = {name: value.astype(dtype) for name, value in values.items()}
        arrays = {name: to_dask(value, 50, "coo" if name == "X" else "numpy") for name, value in values.items()}
        array = eval(text, {"np": da, **arrays})
        np.testing.assert_array_equal(sd.compute(array)[0], eval(text, {"np": np, **values}))
        assert array.name not in sd.explain(array).left_to_dask


def test_a_quotient_by_an_outer_product_is_shown_as_written():
    X, u, v = to_dask(random_sparse((9, 8)), 4), da.arange(1.0, 10), da.arange(1.0, 9)
    assert sd.explain(X / da.outer(u, v)).before.endswith(" = X / (u * v')")


@pytest.mark.parametrize("offset", [0, 1e5, 1e7])
@pytest.mark.parametrize(
    "text",
    [
        "((U @ V.T) ** 2).sum()",
        "((U @ V.T) ** 2).sum(axis=0)",
        "((U @ V.T) ** 2).mean(axis=1)",
        "((X - U @ V.T) ** 2).sum()",
        "((X - U @ V.T) ** 4).T @ w",
        "((U @ V.T) @ (V @ U.T)) @ w",
    ],
)
def test_the_square_of_a_product_that_cancels_keeps_its_digits(text, offset, kernels):
    rng = np.random.default_rng(0)
    u, v = offset + rng.random((400, 2)), rng.random((300, 1)) * [1, -1]
    x = random_sparse((400, 300), 0.01)
    assert builds_no_dense_matrix(compare(text, {"X": x, "U": u, "V": v, "w": rng.random(400)}, rtol=1e-6), x)


@pytest.mark.parametrize("layout", ["rows", "columns", "grid"])
def test_a_sum_over_a_small_sparse_product_is_mended_without_a_warning(layout):
    x = random_sparse((200, 200), 0.05)
    x[:, 0] = x[0] = 0
    x[0, 0] = 1
    with as_if_large("never", layout=layout, expand_gain=1):
        assert compare("(np.eye(200) - X @ X.T).sum(axis=0)", {"X": x}).expanded
        assert compare("(X - X.T @ X).sum(axis=0)", {"X": x}).expanded


def test_a_value_that_is_taken_away_and_added_again_is_planned():
    values = {"X": random_sparse((200, 150), 0.01), "Y": random_sparse((200, 150), 0.01, seed=1)}
    with as_if_large(expand_gain=1):
        assert not compare("(((X == 0) - Y + Y).T @ ((X == 0) - Y + Y)).sum()", values).left_to_dask
