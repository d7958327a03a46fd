"""Poisson non-negative matrix factorization, by multiplicative updates."""

from collections.abc import Iterator
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import Array
from sklearn.utils.validation import check_is_fitted, check_random_state

from .factors import FactorModel

EPS = 1e-100  # keeps empty rows and columns from dividing 0 by 0


def update_rows(X: Array, W: Array, H: Array) -> Array:
    return W * ((X / (W @ H + EPS)) @ H.T) / (H.sum(axis=1) + EPS)


def update_both(X: Array, W: Array, H: Array) -> tuple[Array, Array]:
    W = update_rows(X, W, H)
    return W, H * (W.T @ (X / (W @ H + EPS))) / (W.sum(axis=0)[:, None] + EPS)


def divergence(X: Array, W: Array, H: Array) -> Array:
    """Without the terms of X alone. The dot product is `(X * log).sum()`, which stock Dask fails on."""
    WH = W @ H
    return WH.sum() - np.tensordot(X, da.log(WH + EPS), axes=2)


def _totals(X: Array) -> tuple[Array, Array]:
    return X.sum(), (X * da.log(X + EPS)).sum()


class PNMF(FactorModel):
    """Factors counts as `W @ components_`, both non-negative, under the Kullback-Leibler divergence.

    Args:
        n_components: The rank.
        max_iter: The most iterations, each an update of both factors.
        tol: Stops when an iteration lowers the divergence by less than this share. 0 runs them all.
        optimize: False runs the same source on stock Dask.
        verbose: Shows a progress bar with the loss.
        warm_start: Starts from the factors of the last fit.
        random_state: Seeds the first factors.
    """

    _needed = ("row_factors_", "components_")

    def __init__(
        self,
        n_components: int = 10,
        *,
        max_iter: int = 200,
        tol: float = 1e-4,
        optimize: bool = True,
        verbose: bool = False,
        warm_start: bool = False,
        random_state: Any = None,
    ) -> None:
        self.n_components, self.max_iter, self.tol, self.optimize = n_components, max_iter, tol, optimize
        self.verbose, self.warm_start, self.random_state = verbose, warm_start, random_state

    def fit(self, X: Any, y: Any = None) -> "PNMF":
        self.fit_transform(X)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        self._check_loop()
        self._check("n_components", 1, whole=True)
        X = self._matrix(X, reset=True, nonnegative=True)
        (m, n), k, random = X.shape, self.n_components, check_random_state(self.random_state)
        total, entropy = self._engine(optimize=True).compute(_totals, X)
        scale = np.sqrt(total / (m * n * k))
        H = self._resumed("components_", (k, n))
        W = self.row_factors_ if H is not None and len(self.row_factors_) == m else None
        H = scale * np.abs(random.standard_normal((k, n))) if H is None else H
        W = scale * np.abs(random.standard_normal((m, k))) if W is None else W
        self._iterate(self._updates(X, W, H, entropy - total))
        return self.row_factors_.copy()

    def transform(self, X: Any) -> np.ndarray:
        """The factors of new rows, given the fitted components."""
        check_is_fitted(self)
        X, engine = self._matrix(X, reset=False, nonnegative=True), self._engine(self.optimize)
        W = np.ones((X.shape[0], len(self.components_)))
        # Each row stops on its own, so that its factors do not depend on the rows that come with it.
        moving = np.ones((len(W), 1), bool)
        for _ in range(max(self.max_iter, 200)):
            W, before = np.where(moving, engine.compute(update_rows, X, W, self.components_), W), W
            moving = np.abs(W - before).max(axis=1, keepdims=True) > self.tol * W.max(axis=1, keepdims=True)
            if not moving.any():
                break
        return W

    def inverse_transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return X @ self.components_

    @property
    def col_factors_(self) -> np.ndarray:  # type: ignore[override]
        return self.components_.T

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        return tags

    def _updates(self, X: Array, W: np.ndarray, H: np.ndarray, constant: float) -> Iterator[tuple[float, bool]]:
        engine, before, fallen = self._engine(self.optimize), np.inf, 0.0
        while True:
            W, H = self.row_factors_, self.components_ = engine.compute(update_both, X, W, H)
            loss = max(0.0, float(engine.compute(divergence, X, W, H) + constant))
            # From a random start the loss first falls slowly, and then faster.
            yield loss, before - loss <= min(self.tol * loss, fallen)
            before, fallen = loss, before - loss
