"""The leading singular values and vectors of a matrix whose columns are centred and scaled in the algebra only."""

from functools import partial
from typing import Any

import numpy as np
from dask.array.core import Array

from ..solvers.lanczos import Product, largest
from ..solvers.runners import Runner, is_lazy

_RESOLVED, _PASSES = 1e-7, 3  # a smaller share of the largest eigenvalue drowns in its rounding, and is sought again
_SINGLE_RESOLVED = 1e-4  # the same share, for float32 products

_FAR = 1e5  # times the least spread that matters: a larger mean would cancel too many digits


def _full_columns(X: Array) -> Array:
    return (X != 0).sum(axis=0) == X.shape[0]


def _shifted(X: Array, offsets: Array) -> tuple[Array]:
    return (X - (X != 0) * offsets,)


def without_offsets(runner: Runner, X: Array, mean: np.ndarray, spreads: np.ndarray) -> tuple[Array, np.ndarray]:
    """X less the means that are far above their columns' `spreads`, and what was taken from each column.

    The optimizer would find that every cell of a product had lost its digits to such a mean, and compute it again.
    Only columns without a zero are shifted, so a sparse X gains no entry. One with a zero deviates by at least its mean
    over the root of its length. A lazy X stays lazy.
    """
    is_far = abs(mean) > _FAR * spreads
    if is_lazy(X):
        offsets = (mean * is_far).astype(X.dtype)
        return X - offsets if is_far.any() else X, offsets
    if is_far.any():
        is_far &= runner.compute(_full_columns, X)
    offsets = (mean * is_far).astype(X.dtype)
    return runner.keep_first(_shifted, X, offsets)[0] if is_far.any() else X, offsets


def _centred(X: Array, mean: Array | None) -> Array:
    return X if mean is None else X - mean


def project(X: Array, mean: Array | None, V: Array) -> Array:
    return _centred(X, mean) @ V


def covariance_product(X: Array, mean: Array | None, V: Array) -> tuple[Array]:
    C = _centred(X, mean)
    return (C.T @ (C @ V),)


def projected_moments(X: Array, mean: Array | None, V: Array) -> tuple[Array, Array]:
    T = project(X, mean, V)
    return (T**2).sum(axis=0), T.sum(axis=0)


def centring(runner: Runner, X: Array, mean: np.ndarray) -> tuple[Array, np.ndarray | None]:
    """The first two arguments of the steps above."""
    return (runner.for_dense_sums(X), mean) if mean.any() else (X, None)


def leading(
    runner: Runner,
    X: Array,
    count: int,
    mean: np.ndarray,
    scale: np.ndarray,
    tol: float,
    random: np.random.RandomState,
    tries_gram: bool = False,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The leading part of the SVD of `(X - mean) / scale`: singular values, right vectors as rows, and the mean of X's
    projection on each.

    With `tries_gram` the search first runs on `_gram`. It is done again with X centred in float64 if the values that it
    finds are too small beside the largest, or beside the mean.
    """
    width, divisors, V = X.shape[1], scale[:, None], None
    if tries_gram:
        product, most_noise = _gram(runner, X, mean, divisors), float(np.finfo(np.float32).eps)
        values, W = largest(product, width, count, tol, random, runner.spread, most_noise)
        if values[0] >= resolved_share(X) * (values[-1] + X.shape[0] * np.square(mean / scale).sum()):
            V = W[:, ::-1]
    X, centre = centring(runner, X, mean)
    if V is None:
        V = _resolved(runner, _covariance(runner, X, centre, divisors), width, count, tol, random)
    # An eigenvalue is the square of a singular value, and so has lost the digits of a small one. A norm has not.
    squares, sums = runner.compute(projected_moments, X, centre, V / divisors)
    values = np.sqrt(squares)
    order, signs = np.argsort(-values, kind="stable"), np.sign(V[abs(V).argmax(axis=0), range(count)])
    return values[order], (V * signs).T[order], (sums * signs)[order] / X.shape[0]


def resolved_share(X: Array) -> float:
    """The least share of the largest eigenvalue that products in X's precision find well enough."""
    return _SINGLE_RESOLVED if X.dtype == np.float32 else _RESOLVED


def _gram(runner: Runner, X: Array, mean: np.ndarray, divisors: np.ndarray) -> Product:
    """The product with the covariance, as that with `X.T @ X` in X's precision less the mean's part. It takes a third
    less time than `_covariance`, in which every cell is checked for cancellation."""
    held_divisors, offsets = runner.spread(divisors), runner.spread(np.sqrt(X.shape[0]) * mean[:, None] / divisors)

    def product(V: Any) -> Any:
        scaled = (V / held_divisors).astype(X.dtype, copy=False)
        return runner.record(covariance_product, X, None, scaled)[0] / held_divisors - offsets @ (offsets.T @ V)

    return product


def _covariance(runner: Runner, X: Array, centre: np.ndarray | None, divisors: np.ndarray) -> Product:
    held_divisors, held_centre = runner.spread(divisors), None if centre is None else runner.spread(centre)
    return lambda V: runner.record(covariance_product, X, held_centre, V / held_divisors)[0] / held_divisors


def _resolved(
    runner: Runner, product: Product, width: int, count: int, tol: float, random: np.random.RandomState
) -> np.ndarray:
    """The leading eigenvectors. Those that a far larger one drowned are sought again beside it."""
    V = np.empty((width, 0))
    for passes_left in reversed(range(_PASSES)):
        remaining = partial(_beside, product, runner.spread(V)) if V.size else product
        values, W = largest(remaining, width, count - V.shape[1], tol, random, runner.spread)
        W = W[:, values >= (_RESOLVED * values[-1] if passes_left and values[-1] > 0 else -np.inf)][:, ::-1]
        if (V := np.linalg.qr(np.c_[V, W])[0] if V.size else W).shape[1] == count:
            break
    return V


def _beside(product: Product, V: Any, W: Any) -> Any:
    """The product within what is orthogonal to V."""
    images = product(W - V @ (V.T @ W))
    return images - V @ (V.T @ images)
