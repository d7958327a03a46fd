"""The leading singular values and vectors of a matrix whose columns are centred and scaled in the algebra only."""

from functools import partial

import numpy as np
from dask.array.core import Array

from ..solvers.internals import single_threaded_blas
from ..solvers.lanczos import Product, largest
from ..solvers.runners import Runner

_RESOLVED, _PASSES = 1e-7, 3  # a smaller share of the largest eigenvalue drowns in its rounding, and is sought again

_FAR = 1e5  # times the least spread that matters: a larger mean would cancel too many digits


def _full_columns(X: Array) -> Array:
    return (X != 0).sum(axis=0) == X.shape[0]


def _shifted(X: Array, offsets: Array) -> tuple[Array]:
    return (X - (X != 0) * offsets,)


def without_offsets(runner: Runner, X: Array, mean: np.ndarray, spreads: np.ndarray) -> tuple[Array, np.ndarray]:
    """X less the means that are far above their columns' `spreads`, and what was taken from each column.

    The optimizer would find that every cell of a product had lost its digits to such a mean, and compute it again.
    Only columns without a zero are shifted, so a sparse X gains no entry. One with a zero deviates by at least its mean
    over the root of its length.
    """
    is_far = abs(mean) > _FAR * spreads
    if is_far.any():
        is_far &= runner.compute(_full_columns, X)
    offsets = (mean * is_far).astype(X.dtype)
    return runner.keep_first(_shifted, X, offsets)[0] if is_far.any() else X, offsets


def _centred(X: Array, mean: Array | None) -> Array:
    return X if mean is None else X - mean


def project(X: Array, mean: Array | None, V: Array) -> Array:
    return _centred(X, mean) @ V


def covariance_product(X: Array, mean: Array | None, V: Array) -> Array:
    C = _centred(X, mean)
    return C.T @ (C @ V)


def projected_gram(X: Array, mean: Array | None, V: Array) -> tuple[Array, Array]:
    T = project(X, mean, V)
    return T.T @ T, T.sum(axis=0)


def centring(runner: Runner, X: Array, mean: np.ndarray) -> tuple[Array, np.ndarray | None]:
    """The first two arguments of the steps above."""
    return (runner.for_dense_sums(X), mean) if mean.any() else (X, None)


def leading(
    runner: Runner, X: Array, count: int, mean: np.ndarray, scale: np.ndarray, tol: float, random: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The leading part of the SVD of `(X - mean) / scale`: singular values, right vectors as rows, and the mean of X's
    projection on each."""
    width, divisors = X.shape[1], scale[:, None]
    X, centre = centring(runner, X, mean)

    def product(V: np.ndarray) -> np.ndarray:
        return runner.compute(covariance_product, X, centre, V / divisors) / divisors

    V = np.empty((width, 0))
    for passes_left in reversed(range(_PASSES)):
        with single_threaded_blas():  # whose idle threads would spin beside the products
            values, W = largest(partial(_beside, product, V), width, count - V.shape[1], tol, random)
        sound = values >= (_RESOLVED * values[-1] if passes_left and values[-1] > 0 else -np.inf)
        if (V := np.linalg.qr(np.c_[V, W[:, sound][:, ::-1]])[0]).shape[1] == count:
            break
    # An eigenvalue is the square of a singular value, and so has lost the digits of a small one. A norm has not.
    gram, sums = runner.compute(projected_gram, X, centre, V / divisors)
    values = np.sqrt(np.maximum(np.diag(gram), 0))
    order, signs = np.argsort(-values, kind="stable"), np.sign(V[abs(V).argmax(axis=0), range(count)])
    return values[order], (V * signs).T[order], (sums * signs)[order] / X.shape[0]


def _beside(product: Product, V: np.ndarray, W: np.ndarray) -> np.ndarray:
    """The product within what is orthogonal to V."""
    if not V.size:
        return product(W)
    images = product(W - V @ (V.T @ W))
    return images - V @ (V.T @ images)
