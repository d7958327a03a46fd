"""Alternating least squares, with a few conjugate-gradient steps for each row in each half of a sweep."""

import warnings
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.array.core import Array
from sklearn.utils.validation import check_is_fitted, check_random_state

from ..cluster.connections import current_client
from ..compat.indexing import densified
from ..io.arrays import as_rows, lazy_pattern
from ..io.pieces import repeats_in
from .engine import drawn
from .factors import FactorModel
from .kept import Gathered, Pattern
from .storage import MAPPED_BYTES

_CG_STEPS = 3
_TINY = 1e-300
_SOLVE_ROUNDS, _SOLVED = 200, 1e-9  # for new rows


def weights_and_targets(X: Array, implicit: bool, alpha: Any) -> tuple[Array, Array]:
    return (1 + alpha * X, X > 0) if implicit else (X != 0, X)


def squared_error(X: Array, U: Array, V: Array, implicit: bool, alpha: Any) -> Array:
    W, T = weights_and_targets(X, implicit, alpha)
    return (W * (T - U @ V.T) ** 2).sum()


def improve_rows(X: Array, U: Array, V: Array, penalty: Array, implicit: bool, alpha: Any) -> Array:
    """Each row of U has its own least-squares problem, and takes its own step lengths."""
    W, T = weights_and_targets(X, implicit, alpha)
    direction = residual = (W * (T - U @ V.T)) @ V - penalty * U
    size = (residual * residual).sum(axis=1, keepdims=True)
    for _ in range(_CG_STEPS):
        curved = (W * (direction @ V.T)) @ V + penalty * direction
        step = size / da.maximum((direction * curved).sum(axis=1, keepdims=True), _TINY)
        U, residual = U + step * direction, residual - step * curved
        size, previous = (residual * residual).sum(axis=1, keepdims=True), size
        direction = residual + size / da.maximum(previous, _TINY) * direction
    return U


def sweep(U: Array, V: Array, _: Array, X: Array, by_columns: Array, *rest: Any) -> tuple[Array, Array, Array]:
    row_penalty, col_penalty, *feedback = rest
    U = improve_rows(X, U, V, row_penalty, *feedback)
    V = improve_rows(by_columns, V, U, col_penalty, *feedback)
    return U, V, squared_error(X, U, V, *feedback) + (row_penalty * U * U).sum() + (col_penalty * V * V).sum()


def _counts(X: Array) -> tuple[Array, ...]:
    return (X != 0).sum(axis=1), (X != 0).sum(axis=0), (X != 0).sum(), X.sum(), abs(X).sum()


def _pattern(X: Array) -> scipy.sparse.csr_array:
    rows = as_rows(X)
    return scipy.sparse.csr_array((np.ones(rows.nnz, bool), rows.indices, rows.indptr), rows.shape)


class ALS(FactorModel):
    """Factors a matrix of ratings or counts as `row_factors_ @ col_factors_.T`.

    Args:
        n_components: The rank.
        feedback: "explicit" minimizes the squared error on the observed cells. A zero, stored or not,
            is unobserved: shift a scale on which 0 is a rating. "implicit" fits `x > 0` on all cells,
            each with confidence `1 + alpha * x`.
        alpha: The confidence that one count adds, for implicit feedback.
        reg: The weight of the factors' squared norms in the loss.
        penalty: "plain" L2, or "weighted" by the number of entries in each row and column. "auto" is
            weighted for explicit feedback, and plain for implicit.
        max_iter: The most sweeps, each over the rows and then the columns.
        tol: Stops when a sweep lowers the loss by less than this share. 0 runs every sweep.
        optimize: False runs the same source on stock Dask.
        verbose: Shows a progress bar with the loss.
        warm_start: Starts from the factors of the last fit.
        checkpoint: A folder. A fit that was cut off goes on from its last checkpoint there.
        checkpoint_every: The iterations from one checkpoint to the next.
        random_state: Seeds the first factors.
    """

    _needed = ("row_factors_", "col_factors_", "mean_")
    col_factors_ = Gathered()

    def __init__(
        self,
        n_components: int = 10,
        feedback: str = "explicit",
        alpha: float = 1.0,
        reg: float = 0.3,
        *,
        penalty: str = "auto",
        max_iter: int = 50,
        tol: float = 1e-3,
        optimize: bool = True,
        verbose: bool = False,
        warm_start: bool = False,
        checkpoint: Any = None,
        checkpoint_every: int = 10,
        random_state: Any = None,
    ) -> None:
        self.n_components, self.feedback, self.alpha, self.reg, self.penalty = (
            n_components,
            feedback,
            alpha,
            reg,
            penalty,
        )
        self.max_iter, self.tol, self.optimize, self.verbose = max_iter, tol, optimize, verbose
        self.warm_start, self.random_state = warm_start, random_state
        self.checkpoint, self.checkpoint_every = checkpoint, checkpoint_every

    def fit(self, X: Any, y: Any = None) -> "ALS":
        self._check_loop()
        self._check("n_components", 1, whole=True)
        self._check("alpha")
        self._check("reg")
        self._check_choice("feedback", ("explicit", "implicit"))
        self._check_choice("penalty", ("auto", "plain", "weighted"))
        if not self._implicit and isinstance(X, Array) and (repeats := repeats_in(X, "sum")):
            warnings.warn(
                f"{repeats:,} ratings repeated a cell and were added up, so that a 4 and a 5 are fitted as a 9. Read "
                "them with `duplicates` as 'mean' or 'last', or fit counts as implicit feedback.",
                stacklevel=2,
            )
        X = self._matrix(X, reset=True, nonnegative=self._implicit)
        *counts, observed, total, magnitude = self._engine(optimize=True).keep_first(_counts, X, count=2)
        observed, random, engine = max(1, observed), check_random_state(self.random_state), self._engine(self.optimize)
        counts = list(map(densified, counts))
        scale = 0.01 if self._implicit else 2 * np.sqrt(magnitude / observed / self.n_components)
        factors = []
        for name, own in zip(("row_factors_", "col_factors_"), counts, strict=True):
            start = self._resumed(name, (len(own), self.n_components))
            start = scale * drawn(random, "random_sample", (len(own), self.n_components)) if start is None else start
            factors.append(start * (own > 0)[:, None])
        constants = X, engine.transposed(X), *map(self._penalty, counts), *self._feedback
        states = engine.iterate(sweep, (*factors, 0.0), *constants, **self._checkpoints)
        self.row_factors_, self.col_factors_ = self._factors(
            states, lambda *losses: losses[-2] - losses[-1] <= self.tol * losses[-1]
        )
        self.mean_ = float(total / observed)
        # A cluster may be gone before the first recommendation.
        self._seen: Any = X if current_client() is None else Pattern(*lazy_pattern(X), X.shape[1])
        return self

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        return self.fit(X).transform(X)

    def transform(self, X: Any) -> np.ndarray:
        """The factors of new rows, given the fitted columns."""
        check_is_fitted(self)
        X = self._matrix(X, reset=False, nonnegative=self._implicit)
        penalty, engine = self._penalty(self._engine(optimize=True).compute(_counts, X)[0]), self._engine(self.optimize)
        U = np.zeros((X.shape[0], self.col_factors_.shape[1]))
        for _ in range(_SOLVE_ROUNDS):
            U, before = engine.compute(improve_rows, X, U, self.col_factors_, penalty, *self._feedback), U
            if np.abs(U - before).max() <= _SOLVED * np.abs(U).max():
                break
        return U

    def predict(self, rows: Any, cols: Any) -> np.ndarray:
        """The fitted values of the cells. For explicit feedback, a row or column that had no
        observation gets the mean rating."""
        return self._cells(rows, cols, least=0)

    @property
    def seen_(self) -> scipy.sparse.csr_array:
        """Which cells of the training matrix were stored."""
        if isinstance(self._seen, Array | Pattern):
            self._seen = _pattern(self._seen) if isinstance(self._seen, Array) else self._seen.whole()
        return self._seen

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | ({"_seen": self.seen_} if hasattr(self, "_seen") else {})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = self._implicit
        return tags

    @property
    def _left_out(self) -> Any:
        return self._seen if isinstance(self._seen, Pattern) else self.seen_

    @property
    def _unobserved_value(self) -> float:
        return 0.0 if self._implicit else self.mean_

    @property
    def _implicit(self) -> bool:
        return self.feedback == "implicit"

    @property
    def _feedback(self) -> tuple[bool, float]:
        return self._implicit, float(self.alpha)

    def _stored(self) -> dict[str, Any]:
        return super()._stored() | {"seen_indptr": self._left_out.indptr, "seen_indices": self._left_out.indices}

    def _restore(self, arrays: dict[str, np.ndarray]) -> None:
        super()._restore(arrays)
        if len(indptr := arrays["seen_indptr"]) != len(self.row_factors_) + 1:
            raise ValueError("it lists the seen cells of another number of rows")
        self._seen = Pattern(indptr, indices := arrays["seen_indices"], len(self.col_factors_))
        if indices.nbytes <= MAPPED_BYTES:
            self._seen = self._seen.whole()

    def _penalty(self, counts: Any) -> Any:
        weighted = self.penalty == "weighted" or (self.penalty == "auto" and not self._implicit)
        return float(self.reg) * (np.maximum(counts, 1) if weighted else np.ones_like(counts, float))[:, None]
