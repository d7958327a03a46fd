"""Inf and NaN in the data come out as in the program that was written."""

import numpy as np
import pytest

import spores_dask as sd

from .helpers import as_if_large, optimized, random_sparse, to_dask


def operands(value):
    rng = np.random.default_rng(0)
    values = {name: rng.normal(size=shape) for name, shape in {"U": (40, 3), "V": (30, 3), "w": 30}.items()}
    values["X"] = random_sparse((40, 30))
    for name, place in {"U": (2, 1), "w": 3, "X": (1, 1)}.items():
        values[f"{name}i"] = values[name].copy()
        values[f"{name}i"][place] = value
    return values, {name: to_dask(value, 20, "coo" if "X" in name else "numpy") for name, value in values.items()}


@pytest.mark.parametrize(
    "text",
    [
        "U @ V.T @ wi",
        "Ui @ V.T @ w",
        "(Ui @ V.T).sum()",
        "(U[:, :1] * wi).sum(axis=0)",
        "np.isnan(U @ V.T @ (2 * wi + 1)).sum()",
        "np.isnan(abs(U) @ (abs(V).T @ wi) - abs(U) @ abs(V).T @ wi).sum()",
        "(Xi @ V) @ V[0]",
        "((Xi - U @ V.T) ** 2).sum(axis=1)",
    ],
)
def test_products_that_inf_reaches_keep_their_order(text):
    values, arrays = operands(np.inf)
    with np.errstate(all="ignore"):
        expected = eval(text, {"np": np, **values})
    with as_if_large(dense="always"):
        np.testing.assert_allclose(optimized(eval(text, {"np": np, **arrays}))[0], expected)


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize(
    "text",
    [
        "np.isnan(Ui - Ui).sum()",
        "(Xi - Xi.mean(axis=0)).sum(axis=0)",
        "((Xi + U @ V.T) - Xi).sum(axis=1)",
        "U @ (V.T @ wi) - U @ V.T @ wi",
    ],
)
def test_terms_that_are_not_finite_do_not_cancel(text, value):
    values, arrays = operands(value)
    with np.errstate(all="ignore"):
        expected = eval(text, {"np": np, **values})
    with as_if_large(dense="always"):
        np.testing.assert_allclose(optimized(eval(text, {"np": np, **arrays}))[0], expected, atol=1e-12)


def test_a_loss_on_a_factor_with_inf_is_still_multiplied_out():
    rng = np.random.default_rng(0)
    x, u, v = random_sparse((200, 150), 0.01), rng.random((200, 2)), rng.random((150, 2))
    u[5, 1] = np.inf
    loss = ((to_dask(x, 70) - to_dask(u, 70, "numpy") @ to_dask(v, 70, "numpy").T) ** 2).sum(axis=1)
    with as_if_large():
        assert sd.explain(loss).expanded
        np.testing.assert_allclose(optimized(loss)[0], ((x - u @ v.T) ** 2).sum(axis=1))
