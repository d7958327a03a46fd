"""A program that looks for NaN gets NumPy's answer."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import sparse

import spores_dask as sd
from spores_dask.execute import rewriting

from .helpers import as_if_large, assert_optimized, dense, random_sparse, to_dask

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def operands():
    rng = np.random.default_rng(0)
    x, y = random_sparse((30, 20), 0.3), random_sparse((30, 20), 0.3, seed=1)
    x[3] = 0
    d, v = rng.random((30, 20)) - 0.2, rng.random((20, 2))
    w = np.where(np.arange(20) % 7 == 0, np.inf, 2.0)
    v[4, 0] = np.inf
    values = {"X": x, "Y": y, "D": d, "V": v, "w": w}
    return values, {name: to_dask(value, 11, "coo" if name in "XY" else "numpy") for name, value in values.items()}


@pytest.mark.parametrize("kernels", ["never", "always"])
@pytest.mark.parametrize(
    "text",
    [
        "np.nanmean(X / (2 * X))",
        "np.nanstd(X / X.sum(axis=1)[:, None], axis=0)",
        "np.nanmin(X / (2 * X))",
        "np.nanprod(X / X, axis=1)",
        "np.isnan(X * w).sum(axis=0)",
        "np.isfinite(X * np.log(D))",
        "np.nansum(X * np.log(D) + 1, axis=1)",
        "np.nansum(X * np.log(D), axis=1)",
        "np.nan_to_num(X / Y, True, -1.0, 7.0)",
        "np.nan_to_num(X / X.sum(axis=1)[:, None]) @ D.T",
        "np.isnan(X @ V)",
        "np.isnan(X * np.inf).sum()",
        "((X / Y) != (X / Y)).sum()",
        "np.fmax(X / X, -5.0)",
        "np.where(np.isnan(X / Y), 3.0, X / Y < 1)",
        "np.nanmean(np.floor(10 * X / (3 * X)))",
        "np.nanmean((X / X)[2:9], axis=0)",
    ],
)
def test_a_step_that_looks_for_nan_finds_numpys(text, kernels):
    values, arrays = operands()
    with as_if_large(kernels):
        assert_optimized(eval(text, {"np": da, **arrays}), eval(text, {"np": np, **values}))


def test_so_does_one_above_a_step_that_stays_dasks():
    values, arrays = operands()
    text = "np.isnan(np.cumsum(X * np.log(D) + D, axis=1))"
    (found,) = sd.compute(eval(text, {"np": da, **arrays}))
    np.testing.assert_allclose(dense(found), eval(text, {"np": np, **values}))


def test_the_check_and_enabled_see_the_same_answer():
    X = to_dask(random_sparse((30, 20)), 11)
    mean = da.nanmean(X / (2 * X))
    with sd.enabled():
        assert dense(mean.compute()) == pytest.approx(0.5)
    assert sd.check(mean)


@pytest.mark.parametrize("text", ["np.nanmax(X @ X.T, axis=1)", "np.isnan((X * (D @ D.T @ D)).sum(axis=1))"])
def test_a_program_that_speculates_wrongly_raises_or_is_planned_again(text, monkeypatch):
    for name in ("CELLS", "OPERATIONS", "GAIN"):
        monkeypatch.setattr(rewriting, f"_SPECULATE_{name}", 0)
    values, arrays = operands()
    assert "non_finite" in str(sd.explain(eval(text, {"np": da, **arrays})))
    assert_optimized(eval(text, {"np": da, **arrays}), eval(text, {"np": np, **values}))
    values["X"][0, 0], values["D"][0, 0] = np.inf, np.inf
    array = eval(text, {"np": da, "X": to_dask(values["X"], 11), "D": to_dask(values["D"], 11, "numpy")})
    with pytest.raises(sd.AccuracyError, match=r"spores\.speculate"):
        sd.optimize(array)[0].compute()
    np.testing.assert_allclose(dense(sd.compute(array)[0]), eval(text, {"np": np, **values}))


@pytest.mark.parametrize("text", ["X / Y", "X * V[:, 0] * U[:, :1]", "(X * (X - U @ V.T)) ** 2", "X @ X.T", "X @ V"])
def test_looking_for_nan_in_a_large_program_visits_its_entries_only(text):
    X, Y = (sd.asarray(scipy.sparse.random_array((200_000, 100_000), density=1e-6, rng=n)) for n in (0, 1))
    names = {"X": X, "Y": Y, "U": da.random.random((200_000, 4)), "V": da.random.random((100_000, 4))}
    plan = sd.explain(da.nanmean(eval(text, names)))
    assert not plan.left_to_dask.keys() - {names["U"].name, names["V"].name}
    assert all(np.prod(stage.shape) * stage.density < 1e7 for stage in plan.stages)


@pytest.mark.parametrize("fill", [np.nan, 2.0])
@pytest.mark.parametrize("way", ["from_array", "inline", "from_delayed"])
def test_a_lazy_input_with_a_fill_value_stays_sparse(way, fill):
    x = sparse.COO([[0, 5, 150_000], [1, 1, 7]], [1.0, 3.0, 4.0], (200_000, 100_000), fill_value=fill)
    if way == "from_delayed":
        X = da.from_delayed(dask.delayed(x), x.shape, meta=sparse.zeros((0, 0)))
        with pytest.raises(sd.AccuracyError, match="fill value"), sd.enabled():
            da.nansum(X, axis=0).compute()
    else:
        X = da.from_array(x, chunks=(100_000, -1), asarray=False, inline_array=way == "inline")
    expected = np.full(100_000, 200_000 * np.nan_to_num(fill))
    expected[[1, 7]] += 4 - np.array([2, 1]) * np.nan_to_num(fill)
    with dask.config.set({"spores.speculate": way != "from_delayed"}), sd.enabled():
        np.testing.assert_allclose(dense(da.nansum(X, axis=0).compute()), expected)
    np.testing.assert_allclose(dense(sd.compute(da.nansum(X, axis=0))[0]), expected)
