"""The leading singular values and vectors of a matrix whose columns are centred and scaled in the algebra only."""

from typing import Any

import numpy as np
from dask.array.core import Array
from scipy.sparse.linalg import LinearOperator, eigsh

from .engine import Engine

_WHOLE_BASIS = 128  # up to this many columns, all their products cost less than a search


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

    if width <= max(_WHOLE_BASIS, 2 * count + 1):
        blocks = (np.eye(width, min(_WHOLE_BASIS, width - n), -n) for n in range(0, width, _WHOLE_BASIS))
        V = np.linalg.eigh(np.hstack(list(map(product, blocks))))[1][:, -count:]
    elif product(start := random.uniform(-1, 1, width)).any():
        operator = LinearOperator((width, width), product, dtype=float)
        V = eigsh(operator, count, which="LA", v0=start, tol=tol, ncv=min(width, max(3 * count, 30)))[1]
    else:
        V = np.eye(width, count)
    # An eigenvalue is the square of a singular value, and so has lost the digits of a small one. A norm has not.
    gram, sums = engine.compute(projected_gram, X, mean, V / divisors)
    values = np.sqrt(np.maximum(np.diag(gram), 0))
    order, signs = np.argsort(-values, kind="stable"), np.sign(V[abs(V).argmax(axis=0), range(count)])
    return values[order], (V * signs).T[order], (sums * signs)[order] / X.shape[0]
