"""Poisson non-negative matrix factorization, by multiplicative updates."""

from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import Array
from sklearn.utils.validation import check_is_fitted, check_random_state

from .engine import drawn
from .factors import FactorModel
from .kept import Gathered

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


def update(W: Array, H: Array, _: Array, X: Array, constant: float) -> tuple[Array, Array, Array]:
    W, H = update_both(X, W, H)
    return W, H, np.maximum(divergence(X, W, H) + constant, 0)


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
        checkpoint: A folder. A fit that was cut off goes on from its last checkpoint there.
        checkpoint_every: The iterations from one checkpoint to the next.
        random_state: Seeds the first factors.
    """

    _needed = ("row_factors_", "components_")
    _columns = "components_", 1
    components_ = Gathered()

    def __init__(
        self,
        n_components: int = 10,
        *,
        max_iter: int = 200,
        tol: float = 1e-4,
        optimize: bool = True,
        verbose: bool = False,
        warm_start: bool = False,
        checkpoint: Any = None,
        checkpoint_every: int = 10,
        random_state: Any = None,
    ) -> None:
        self.n_components, self.max_iter, self.tol, self.optimize = n_components, max_iter, tol, optimize
        self.verbose, self.warm_start, self.random_state = verbose, warm_start, random_state
        self.checkpoint, self.checkpoint_every = checkpoint, checkpoint_every

    def fit(self, X: Any, y: Any = None) -> "PNMF":
        self._check_loop()
        self._check("n_components", 1, whole=True)
        X = self._matrix(X, reset=True, nonnegative=True)
        (m, n), k, random = X.shape, self.n_components, check_random_state(self.random_state)
        total, entropy = self._engine(optimize=True).compute(_totals, X)
        scale = np.sqrt(total / (m * n * k))
        H = self._resumed("components_", (k, n))
        W = self._resumed("row_factors_", (m, k)) if self._id_counts[0] == m else None
        H = scale * abs(drawn(random, "standard_normal", (k, n))) if H is None else H
        W = scale * abs(drawn(random, "standard_normal", (m, k))) if W is None else W
        states = self._engine(self.optimize).iterate(
            update, (W, H, 0.0), X, float(entropy - total), **self._checkpoints
        )
        self.row_factors_, self.components_ = self._factors(states, self._has_converged)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        return self.fit(X).row_factors_.copy()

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
    def col_factors_(self) -> np.ndarray:
        return self.components_.T

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        return tags

    def _has_converged(self, earlier: float, before: float, loss: float) -> bool:
        """From a random start the loss first falls slowly, and then faster."""
        return before - loss <= min(self.tol * loss, earlier - before if np.isfinite(before) else 0)
