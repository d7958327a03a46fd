"""The leading singular values and vectors of a matrix whose columns are centred and scaled in the algebra only."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from dask.array.core import Array
from scipy.sparse.linalg import LinearOperator, eigsh

from ..runtime.threads import single_threaded_blas
from .engine import Engine

_WHOLE_BASIS = 128  # up to this many columns, all their products cost less than a search
_SAME = 1e-7  # eigenvalues that differ by a smaller share count as one
_RESOLVED, _PASSES = 1e-9, 3  # a smaller share of the largest eigenvalue drowns in its rounding, and is sought again


def project(X: Array, mean: Array, V: Array) -> Array:
    return X @ V - mean @ V


def covariance_product(X: Array, mean: Array, V: Array) -> Array:
    T = project(X, mean, V)
    return X.T @ T - (mean if V.ndim == 1 else mean[:, None]) * T.sum(axis=0)


def projected_gram(X: Array, mean: Array, V: Array) -> tuple[Array, Array]:
    T = project(X, mean, V)
    return T.T @ T, T.sum(axis=0)


def leading(
    engine: Engine, X: Array, count: int, mean: np.ndarray, scale: np.ndarray, tol: float, random: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of `(X - mean) / scale`: singular values, right vectors as rows, and the mean of X's projection on each."""
    width, divisors = X.shape[1], scale[:, None]

    def product(V: Any) -> np.ndarray:
        own = scale if V.ndim == 1 else divisors
        return engine.compute(covariance_product, X, mean, V / own) / own

    V = np.empty((width, 0))
    for passes_left in reversed(range(_PASSES)):
        values, W = _eigenvectors(partial(_beside, product, V), width, count - V.shape[1], tol, random)
        sound = values >= (_RESOLVED * values[-1] if passes_left and values[-1] > 0 else -np.inf)
        if (V := np.linalg.qr(np.c_[V, W[:, sound][:, ::-1]])[0]).shape[1] == count:
            break
    # An eigenvalue is the square of a singular value, and so has lost the digits of a small one. A norm has not.
    gram, sums = engine.compute(projected_gram, X, mean, V / divisors)
    values = np.sqrt(np.maximum(np.diag(gram), 0))
    order, signs = np.argsort(-values, kind="stable"), np.sign(V[abs(V).argmax(axis=0), range(count)])
    return values[order], (V * signs).T[order], (sums * signs)[order] / X.shape[0]


def _beside(product: Callable[[Any], np.ndarray], V: np.ndarray, v: np.ndarray, shift: float = 0) -> np.ndarray:
    """The product within what is orthogonal to V. A shift keeps a relative tolerance in reach if nothing is left."""
    w = product(v - V @ (V.T @ v))
    return w - V @ (V.T @ w) + shift * v


def _eigenvectors(
    product: Callable[[Any], np.ndarray], width: int, count: int, tol: float, random: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """The largest values, in rising order, and their vectors."""
    if width <= max(_WHOLE_BASIS, 2 * count + 1):
        blocks = (np.eye(width, min(_WHOLE_BASIS, width - n), -n) for n in range(0, width, _WHOLE_BASIS))
        values, V = np.linalg.eigh(np.hstack(list(map(product, blocks))))
        return values[-count:], V[:, -count:]
    if not product(random.uniform(-1, 1, width)).any():
        return np.zeros(count), np.eye(width, count)
    with single_threaded_blas():  # whose idle threads would spin beside the products
        return _with_repeats(product, width, count, tol, random)


def _with_repeats(
    product: Callable[[Any], np.ndarray], width: int, count: int, tol: float, random: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """One search may find only one vector of a repeated value, so others look beside those."""

    def search(of: Callable[[Any], np.ndarray], wanted: int, tol: float) -> tuple[np.ndarray, np.ndarray]:
        operator, start = LinearOperator((width, width), of, dtype=float), random.uniform(-1, 1, width)
        return eigsh(operator, wanted, which="LA", v0=start, tol=tol, ncv=min(width, 2 * wanted + 12))

    values, V = search(product, count, tol)
    while len(above := values[values > (limit := values[0] * (1 + _SAME) + 1e-13 * values[-1])]):
        beside = partial(_beside, product, V, shift=above[0])
        if search(beside, 1, (1 - values[0] / above[0]) / 50)[0][0] - above[0] <= limit:
            break
        more, W = search(beside, 1, tol)
        place = np.searchsorted(values[1:], more[0] - above[0])
        values, V = np.insert(values[1:], place, more - above[0]), np.insert(V[:, 1:], place, W[:, 0], axis=1)
    return values, V
