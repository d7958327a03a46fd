"""Gradients where a slope is infinite or NaN, or a step has a kink, although the loss has a derivative."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from scipy import special

import spores_dask as sd

from .helpers import as_if_large, optimized

NAN, INF = np.nan, np.inf
GAPS = np.array([1, NAN, 3])
ROWS, TARGET = np.array([[1.0, 2], [NAN, 1], [3, 1]]), np.array([1.0, 2, 3])
WHOLE, FAR = ~np.isnan(ROWS).any(axis=1), np.array([1, INF, 2])
EMPTY_ROW, SYSTEMS = np.array([[1.0, 2], [0, 0]]), np.stack([np.eye(2) + 1, np.eye(2) * NAN])


def by_differences(f, x, step=1e-6):
    x = np.asarray(x, float)
    with np.errstate(all="ignore"):
        slopes = [(f(x + move) - f(x - move)) / (2 * step) for move in step * np.eye(x.size).reshape(-1, *x.shape)]
    return np.reshape(slopes, x.shape)


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def softmax(z):
    odds = np.exp(z - z.max())
    return odds / odds.sum()


HIDDEN = {
    "slice": (lambda x: np.sqrt(x)[1:].sum(), [0, 1, 4]),
    "list": (lambda x: np.log(x)[np.array([1, 2])].sum(), [0, 1, 4]),
    "one cell": (lambda x: np.log(x)[2], [-1, 0, 4]),
    "diagonal": (lambda x: np.trace(np.log(x)), [[1, 0], [-1, 2]]),
    "nanvar": (lambda w: np.nanvar(GAPS * w), 2),
    "nanstd": (lambda w: np.nanstd(GAPS * w), 2),
    "nanmax": (lambda w: np.nanmax(np.tanh(GAPS * w / 9)), 2),
    "nanprod": (lambda w: np.nanprod(GAPS * w), 2),
    "nansum of a product": (lambda w: np.nansum((ROWS @ w - TARGET) ** 2), [0.5, -1]),
    "fmax": (lambda w: np.fmax(GAPS * w, 3).sum(), 2),
    "max": (lambda x: np.log(x * [0, 1, 1]).max(), [1, 2, 3]),
    "where on a product": (lambda w: np.where(WHOLE, (ROWS @ w - TARGET) ** 2, 0).sum(), [0.5, -1]),
    "mask on a product": (lambda w: np.tanh(ROWS @ w)[WHOLE].mean(), [0.5, -1]),
    "two layers": (lambda w: (np.tanh(ROWS @ w) @ w).sum(axis=1)[::2].sum(), [[0.5, -1], [0.1, 0.2]]),
    "two masks": (lambda x: (lambda y: y[1] + np.where(x > 2, y, 0).sum())(np.log(x)), [0, 1, 4]),
    "weight of 0": (lambda x: (np.array([0, 1]) * np.sqrt(abs(x))).sum(), [0, 4]),
    "sigmoid": (lambda z: sigmoid(z).sum(), [-1000, 0, 1000]),
    "log of sigmoid": (lambda z: np.log(sigmoid(z)).sum(), [-500, 0]),
    "cloglog": (lambda z: -np.expm1(-np.exp(z)).sum(), [1000, 0]),
    "bump": (lambda x: np.exp(-1 / x**2).sum(), [0, 1]),
    "infinite distance": (lambda w: np.exp(-w * FAR).sum(), 0.5),
    "infinite feature": (lambda w: np.logaddexp(0, -np.c_[FAR, TARGET] @ w).sum(), [0.5, 0.1]),
    "temperature": (lambda t: softmax(-FAR / t)[0], 0.5),
    "impossible paths": (lambda x: np.logaddexp(np.logaddexp(x[0], x[1]), x[2]), [-INF, -INF, 2]),
    "clipped logarithm": (lambda x: np.maximum(np.log(x * [0, 1]), -100).sum(), [1, 2]),
    "root of a hinge": (lambda x: np.sqrt(np.maximum(x, 0)).sum(), [-1, 4]),
    "root of a product with 0": (lambda x: np.sqrt(x * [0, 1]).sum(), [1, 4]),
    "root of an empty row": (lambda w: ((EMPTY_ROW @ w) ** 0.3).sum(), [1, 4]),
    "clipped angle": (lambda x: np.arccos(np.clip(x, -1, 1)).sum(), [2, 0.5]),
    "entropy": (lambda z: special.entr(softmax(z)).sum(), [-1000, 0, 1]),
    "xlogy": (lambda z: special.xlogy(np.array([0, 1.0, 1]), softmax(z)).sum(), [-1000, 0, 1]),
    "squared norm": (lambda w: np.linalg.norm(w) ** 2 + w.sum(), [0, 0]),
    "cubed norm": (lambda w: np.linalg.norm(w, 3) ** 3 + w.sum(), [0, 0]),
    "solve": (lambda w: np.nansum(np.linalg.solve(SYSTEMS * w[0], w[None, :, None] * np.ones((2, 1, 1)))), [1, 2]),
    # These have no derivative. Central differences give the slope 0, which is among those of the tip.
    "tip of norms": (lambda x: np.linalg.norm(x, axis=1).sum(), [[3, 4], [0, 0]]),
    "tip of std": (lambda x: x.std(ddof=1), [1, 1, 1]),
    "tip of a quadratic form": (lambda w: np.sqrt(w @ SYSTEMS[0] @ w), [0, 0]),
    "distances": (lambda x: np.sqrt(((x[:, None] - x) ** 2).sum(axis=2)).sum(), [[0, 1], [2, 3], [5, 1]]),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_zero_wins_over_a_slope_that_is_not_finite(name):
    loss, at = HIDDEN[name]
    (found,) = optimized(sd.grad(loss)(np.array(at, float)))
    np.testing.assert_allclose(found, by_differences(loss, at), 1e-5, 1e-7, equal_nan=False)


@pytest.mark.parametrize("name", ["where on a product", "sigmoid", "squared norm", "nanvar", "infinite distance"])
def test_and_so_it_does_in_the_second_derivative(name):
    loss, at = HIDDEN[name]
    at = np.array(at, float)
    (found,) = optimized(sd.grad(lambda x: sd.grad(loss)(x).sum())(at))
    expected = by_differences(lambda x: by_differences(loss, x, 1e-4).sum(), at, 1e-4)
    np.testing.assert_allclose(found, expected, 1e-4, 1e-5, equal_nan=False)


def test_a_slope_that_nothing_hides_is_kept():
    assert list(sd.grad(lambda x: np.sqrt(x).sum())(np.array([0.0, 4])).compute()) == [INF, 0.25]
    assert np.isnan(sd.grad(lambda w: (ROWS @ w)[1:].sum())(np.ones(2)).compute()[0])


def test_a_residual_of_zero_keeps_its_curvature():
    def loss(x):
        return ((np.sqrt(x) - 2)[1:] ** 2).sum()

    np.testing.assert_allclose(sd.grad(lambda x: sd.grad(loss)(x).sum())(np.array([0.0, 4])).compute(), [0, 1 / 8])


@pytest.mark.parametrize("options", [{}, {"precision": "input"}])
def test_the_sigmoid_in_float32(options):
    with dask.config.set({f"spores.{name}": value for name, value in options.items()}):
        (found,) = optimized(sd.grad(lambda z: sigmoid(z).sum())(np.array([-100, 0], "float32")))
    np.testing.assert_allclose(found, [0, 0.25], atol=1e-12)


@pytest.mark.parametrize(
    "softplus",
    [
        lambda z: np.maximum(z, 0) + np.log1p(np.exp(-abs(z))),
        lambda z: np.fmax(0, z) + np.log(1 + np.exp(-np.fabs(z))),
        lambda z: z + np.clip(-z, 0, None) + np.log1p(np.exp(-abs(z))),
        lambda z: z - np.minimum(z, 0) + np.log1p(np.exp(-abs(z))),
        lambda z: np.where(z >= 0, z, 0) + np.log1p(np.exp(-abs(z))),
        lambda z: z * (z > 0) + np.log1p(np.exp(-abs(z))),
        lambda z: np.maximum(z, 0) + np.log1p(np.exp(np.where(z < 0, z, -z))),
        lambda z: (z + abs(z)) / 2 + np.log1p(np.exp(-abs(z))),
    ],
)
def test_the_stable_cross_entropy_is_smooth_at_zero(softplus):
    def loss(w):
        z = 2 * w + offset
        return (softplus(z) - z * y).sum()

    offset, y, w = np.array([0, 0, 1.0, -2]), np.array([1.0, 0, 0, 1]), np.zeros(4)
    first, second = optimized(sd.grad(loss)(w), sd.grad(lambda w: sd.grad(loss)(w).sum())(w))
    np.testing.assert_allclose([first, second], [2 * (sigmoid(offset) - y), 4 * sigmoid(offset) * sigmoid(-offset)])


@pytest.mark.parametrize("kernels", ["never", "always"])
def test_large_products_leave_out_rows_with_nan(kernels):
    rng = np.random.default_rng(0)
    x = scipy.sparse.random_array((150, 120), density=0.05, rng=0).toarray()
    u, v = rng.random((150, 2)), rng.random((120, 2))
    u[3], kept = NAN, np.arange(150) != 3
    X, U, error = sd.asarray(scipy.sparse.csr_array(x)), sd.asarray(u), (u @ v.T - x)[kept]
    p = sigmoid(u @ v.T)[kept]
    cases = {
        lambda V: da.where(kept[:, None], (U @ V.T - X) ** 2, 0).sum(): 2 * error,
        lambda V: da.nansum(((U @ V.T - X) ** 2).sum(axis=1)): 2 * error,
        lambda V: da.nansum(X * sigmoid(U @ V.T)): x[kept] * p * (1 - p),
    }
    with as_if_large(kernels):
        for loss, by_product in cases.items():
            np.testing.assert_allclose(optimized(sd.grad(loss)(v))[0], by_product.T @ u[kept], equal_nan=False)


def test_a_hidden_loss_still_builds_nothing_dense():
    X = sd.asarray(scipy.sparse.random_array((200_000, 100_000), density=1e-6, rng=0))
    U, V, kept = da.ones((200_000, 2)) + da.arange(2), np.ones((100_000, 2)), da.arange(200_000) % 2 == 0
    for loss in (
        lambda V: da.where(kept, ((U @ V.T - X) ** 2).sum(axis=1), 0).sum(),
        lambda V: da.tanh(da.linalg.norm(U @ V.T - X)),
        lambda V: (X * sigmoid(U @ V.T)).sum(),
    ):
        assert sd.explain(sd.grad(loss)(V)).cost_after < 1
