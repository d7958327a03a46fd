"""Poisson non-negative matrix factorization, by multiplicative updates."""

from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import Array
from sklearn.utils.validation import check_is_fitted, check_random_state

from ..solvers.kept import Gathered, Kept
from ..solvers.runners import drawn
from .base import all_or_nothing, precision_of
from .batches import as_asked
from .factors import FactorModel
from .spectrum import leading, project

EPS = 1e-100  # keeps empty rows and columns from dividing 0 by 0
_SINGLE_EPS, _SINGLE_LEAST = 1e-30, 1e-15  # in float32, where products of smaller factors would be denormal, and slow
_RELAXATION = 0.8  # nearer 1, the factors' scale swings for longer
_SEED = 1e-9  # of a typical factor: the least of a warm start, since a zero could not grow to meet new entries
_SINGLE_ROUNDING = 1e-6  # of the sums whose difference is the divergence
_SINGLE_RANGE = 1e3  # of typical counts. The divergence of larger ones is a small difference of large sums.
Penalty = tuple[float, float] | None  # the weights of a factor's sum, and of half its squared norm


def eps(like: Array) -> float:
    return _SINGLE_EPS if like.dtype == np.float32 else EPS


def flushed(factor: Array) -> Array:
    return factor * (factor > _SINGLE_LEAST) if factor.dtype == np.float32 else factor


def improved(factor: Array, ratios: Array, sums: Array, penalty: Penalty) -> Array:
    """The minimum of the bound that gives the multiplicative update. With a penalty it is a quadratic's root."""
    if penalty is None:
        return flushed(factor * ratios / (sums + eps(factor)))
    linear = sums + penalty[0]
    return flushed(2 * factor * ratios / (linear + np.sqrt(linear**2 + 4 * penalty[1] * factor * ratios) + eps(factor)))


def relaxed(factor: Array, better: Array) -> Array:
    """Goes on past the bound's minimum. The bound is no higher than at the start up to twice the way for a cell that
    grows, and up to the square of its ratio for one that shrinks. So the loss still falls."""
    return flushed(better * (1 + _RELAXATION * ((better - factor) / (np.maximum(better, factor) + eps(factor)))))


def update_rows(X: Array, W: Array, H: Array, penalty: Penalty = None) -> Array:
    return improved(W, (X / (W @ H + eps(W))) @ H.T, H.sum(axis=1), penalty)


def solve_rows(
    W: Array, moving: Array, _: Array, X: Array, H: Array, penalty: Penalty, tol: float
) -> tuple[Array, ...]:
    """An update of the new rows that still move, which those are after it, and their number.

    Each row stops on its own, so that its factors do not depend on the rows that come with it.
    """
    better = np.where(moving > 0, update_rows(X, W, H, penalty), W)
    moving = (abs(better - W).max(axis=1, keepdims=True) > tol * better.max(axis=1, keepdims=True)).astype(float)
    return better, moving, moving.sum()


def update_both(X: Array, W: Array, H: Array, on_W: Penalty = None, on_H: Penalty = None) -> tuple[Array, Array]:
    W = relaxed(W, update_rows(X, W, H, on_W))
    return W, relaxed(H, improved(H, W.T @ (X / (W @ H + eps(W))), W.sum(axis=0)[:, None], on_H))


def divergence(X: Array, W: Array, H: Array) -> Array:
    """The divergence of X from `W @ H`, without the terms of X alone. The dot product is `(X * log).sum()`, which stock
    Dask fails on."""
    WH = W @ H
    return WH.sum() - np.tensordot(X, da.log(WH + eps(W)), axes=2)


def update(W: Array, H: Array, _: Array, X: Array, constant: float, *penalties: Penalty) -> tuple[Array, Array, Array]:
    W, H = update_both(X, W, H, *penalties)
    return W, H, objective(X, W, H, constant, *penalties)


def objective(X: Array, W: Array, H: Array, constant: float, *penalties: Penalty) -> Array:
    loss = np.maximum(divergence(X, W, H) + constant, 0)
    for factor, penalty in zip((W, H), penalties, strict=False):
        loss = loss if penalty is None else loss + penalty[0] * factor.sum() + penalty[1] / 2 * (factor**2).sum()
    return loss


def nndsvda(left: np.ndarray, right: np.ndarray, mean: float) -> tuple[np.ndarray, np.ndarray]:
    """Boutsidis and Gallopoulos's start: of each term of `left @ right.T`, the larger of its non-negative halves."""
    halves = [(np.maximum(sign * left, 0), np.maximum(sign * right, 0)) for sign in (1, -1)]
    plus, minus = (np.linalg.norm(a, axis=0) * np.linalg.norm(b, axis=0) for a, b in halves)
    chosen = (np.where(plus >= minus, a, b) for a, b in zip(*halves, strict=True))
    W, H = (factor * np.sqrt(np.maximum(plus, minus)) / (np.linalg.norm(factor, axis=0) + EPS) for factor in chosen)
    # a zero would stay one for ever
    W, H = (np.where(factor > 1e-6 * np.sqrt(mean), factor, mean) for factor in (W, H))
    return W, H.T


def _totals(X: Array) -> tuple[Array, Array]:
    X = X.astype(float)
    return X.sum(), (X * da.log(X + EPS)).sum()


class PNMF(FactorModel):
    """Factors counts as `W @ components_`, both non-negative, under the Kullback-Leibler divergence.

    Args:
        n_components: The rank.
        init: "random", "nndsvda" for a start from the SVD, or the two first factors `(W, H)`.
        alpha_W: The weight of W's penalty, which is multiplied by the number of columns, as in scikit-learn.
        alpha_H: The same for `components_` and the rows, or "same".
        l1_ratio: The share of the penalty that is on the sum. The rest is on half the squared norm.
        max_iter: The most iterations, each an update of both factors.
        tol: Stops when an iteration lowers the divergence by less than this share. 0 runs them all.
        dtype: In which X and the factors are stored and multiplied. "auto" is float32 for a float32 X, else float64.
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
        init: Any = "random",
        alpha_W: float = 0.0,
        alpha_H: float | str = "same",
        l1_ratio: float = 0.0,
        max_iter: int = 200,
        tol: float = 1e-4,
        dtype: Any = "auto",
        optimize: bool = True,
        verbose: bool = False,
        warm_start: bool = False,
        checkpoint: Any = None,
        checkpoint_every: int = 10,
        random_state: Any = None,
    ) -> None:
        self.dtype = dtype
        self.n_components, self.max_iter, self.tol, self.optimize = n_components, max_iter, tol, optimize
        self.init, self.alpha_W, self.alpha_H, self.l1_ratio = init, alpha_W, alpha_H, l1_ratio
        self.verbose, self.warm_start, self.random_state = verbose, warm_start, random_state
        self.checkpoint, self.checkpoint_every = checkpoint, checkpoint_every

    @all_or_nothing
    def fit(self, X: Any, y: Any = None) -> "PNMF":
        self._check_loop()
        self._check("n_components", 1, whole=True)
        self._check("alpha_W")
        self._check("l1_ratio", most=1)
        if self.alpha_H != "same":
            self._check("alpha_H")
        self._choose_dtype(precision_of(X))
        X, total, entropy = self._totalled(X)
        start, constant = self._start(X, total / np.prod(X.shape, dtype=float)), float(entropy - total)
        first, constants = [factor.astype(X.dtype, copy=False) for factor in start], (X, constant, *self._penalties(X))
        rounding = _SINGLE_ROUNDING * float(total + abs(entropy)) if X.dtype == np.float32 else 0.0
        self.row_factors_, self.components_ = map(Kept, self._factors(update, objective, first, constants, rounding))
        self._keep_seen(X)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        return self.fit(X).row_factors_.copy()

    def transform(self, X: Any, *, lazy: bool = False) -> Any:
        """The factors of new rows, given the components. With `lazy` they stay on the workers, as a Dask array."""
        return as_asked(self._solved(X), lazy)

    def _solved(self, X: Any) -> Any:
        check_is_fitted(self)
        X = self._matrix(X, reset=False, nonnegative=True)
        start = [da.ones((X.shape[0], width), chunks=(X.chunks[0], -1)) for width in (self._n_features_out, 1)]
        constants = X, self._column_terms().T, self._penalties(X)[0], float(self.tol)
        return self._settled(solve_rows, start, constants, max(self.max_iter, 200)).astype(X.dtype, copy=False)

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

    def _totalled(self, given: Any) -> tuple[Array, float, float]:
        """X and its `_totals`. Values that are beyond float32's reach turn dtype="auto" to float64."""
        X = self._matrix(given, reset=True, nonnegative=True)
        total, entropy = self._runner(optimize=True).compute(_totals, X)
        if abs(entropy) > np.log(_SINGLE_RANGE) * total:
            self._auto_dtype = np.float64
        return (X, total, entropy) if X.dtype == self._dtype else self._totalled(given)

    def _start(self, X: Array, mean: float) -> tuple[Any, Any]:
        (m, n), k, random = X.shape, self.n_components, check_random_state(self.random_state)
        H = self._resumed("components_", (k, n))
        W = self._resumed("row_factors_", (m, k)) if self._id_counts[0] == m else None
        if H is None and not isinstance(self.init, str):
            return self._given((m, k), (k, n))
        if H is None and self.init != "random":
            self._check_choice("init", ("random", "nndsvda"))
            if k > min(m, n):
                raise ValueError(f"init='nndsvda' allows at most {min(m, n)} components for X of shape {X.shape}")
            runner = self._runner(self.optimize)
            right = leading(runner, X, k, np.zeros(n), np.ones(n), 1e-6, random)[1].T
            return nndsvda(runner.compute(project, X, None, right), right, mean)
        size = np.sqrt(mean / k)
        H, W = (
            size * abs(drawn(random, "standard_normal", shape)) if warm is None else np.maximum(warm, _SEED * size)
            for warm, shape in ((H, (k, n)), (W, (m, k)))
        )
        return W, H

    @property
    def _start_is_given(self) -> bool:
        return super()._start_is_given or not isinstance(self.init, str)

    def _given(self, *shapes: tuple[int, int]) -> tuple[Any, Any]:
        if not isinstance(self.init, tuple | list) or tuple(map(np.shape, self.init)) != shapes:
            raise ValueError(f"init must be 'random', 'nndsvda', or two factors of shapes {shapes[0]} and {shapes[1]}")
        W, H = (factor.astype(float) if isinstance(factor, Array) else np.array(factor, float) for factor in self.init)
        if not all(np.isfinite(factor).all() and factor.min() >= 0 and factor.max() > 0 for factor in (W, H)):
            raise ValueError("The factors in init must be finite, not negative, and not all zero")
        return W, H

    def _penalties(self, X: Array) -> list[Penalty]:
        weights = self.alpha_W * X.shape[1], (self.alpha_W if self.alpha_H == "same" else self.alpha_H) * X.shape[0]
        return [
            (float(weight * self.l1_ratio), float(weight * (1 - self.l1_ratio))) if weight else None
            for weight in weights
        ]

    def _saved_parameters(self) -> dict[str, Any]:
        return super()._saved_parameters() | ({} if isinstance(self.init, str) else {"init": "random"})

    def _popularity(self) -> Kept:
        return Kept(self.row_factors_.sum(axis=0) @ self.components_) if self._seen is None else super()._popularity()

    def _has_converged(self, earlier: float, before: float, loss: float) -> bool:
        """Whether the loss has stopped falling. From a random start the loss first falls slowly, and then faster."""
        return before - loss <= min(self.tol * loss, earlier - before if np.isfinite(before) else 0)
