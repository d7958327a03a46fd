"""Whitening: directions of the coefficients and the intercept in which a linear model's Hessian is the identity.

The Gram matrix squares the columns' condition number, and so loses the directions in which nearly parallel columns
differ. Those are measured again by products with X, which do not square it.
"""

from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.array.core import Array
from scipy.linalg import lapack

from ..compat.dask_internals import meta_of
from ..io.arrays import as_chunk, as_sparse, joined_row
from ..runtime.chunks import is_sparse
from ..runtime.threads import single_threaded_blas
from .runners import Runner, is_lazy, place

OUT_OF_RANGE = "A column of X is so large or so small that its squares overflow or vanish. Scale it."
_RESOLVED = 1e-9  # of the scaled Gram matrix's largest eigenvalue: a smaller one has too few digits
_DEPENDENT = 1e-14  # of the columns that a direction adds up: a smaller sum is rounding
_MOST_ROUNDS = 6  # of measuring again, each of which resolves three more digits
_BATCH = 32  # directions in one product


def gram(X: Array, weights: Array) -> tuple[Array, Array, Array]:
    weights = weights.astype(float)
    return X.T @ (weights[:, None] * X), X.T @ weights, weights.sum()


def gram_matrix(runner: Runner, X: Array, weights: Array) -> np.ndarray:
    """`X.T @ (weights * X)` with a last column of ones in X."""
    products, sums, total = runner.compute(gram, X, weights)
    return np.block([[products, sums[:, None]], [sums[None], np.reshape(total, (1, 1))]])


def weighted_scores(X: Array, weights: Array, coef: Array, intercept: Array) -> tuple[Array, Array]:
    found = weights[:, None] * (X @ coef + intercept)
    return found, found.sum(axis=0)


def by_columns(X: Array, values: Array) -> Array:
    return X.T @ values


def squares_are_in_range(sums: np.ndarray, squares: np.ndarray) -> Any:
    """Whether the weighted sums of the columns' squares have neither overflowed nor vanished."""
    return (np.isfinite(squares) & ~((squares == 0) & (abs(sums) > 1e-250))).all()


def columns_of(X: Array, columns: np.ndarray) -> Array:
    """`X[:, columns]`, persisted if X is. SciPy picks sparse ones, since pydata/sparse would first compile for many
    seconds."""
    if is_lazy(X):
        return X[:, columns]
    if not is_sparse(meta_of(X)):
        return place(X[:, columns].rechunk({1: -1}))
    meta = np.empty((0, 0), X.dtype)
    picked = da.blockwise(
        _picked, "ik", X, "ij", new_axes={"k": len(columns)}, concatenate=False, meta=meta, columns=columns
    )
    return place(as_sparse(picked))


def _picked(row_of_chunks: list[Any], columns: np.ndarray) -> Any:
    return as_chunk(joined_row(row_of_chunks)[:, columns])


def _inverse_root(scaled: np.ndarray) -> np.ndarray | None:
    """The inverse of a Cholesky factor, if that proves all eigenvalues to be resolved. Finding those takes ten times as
    long."""
    if not len(scaled):
        return None
    with single_threaded_blas(), np.errstate(all="ignore"):
        factor, failed = lapack.dpotrf(scaled)
        if failed:
            return None
        root = lapack.dtrtri(factor)[0]
        return root if _RESOLVED * np.vdot(root, root) * abs(scaled).sum(axis=1).max(initial=1) < 1 else None


class Directions(NamedTuple):
    """The directions that whitening finds. Each array has a column for a direction, and a row for a parameter."""

    whitened: np.ndarray  # times its transpose, this is the inverse of the Hessian
    flat: np.ndarray  # in which the columns are dependent, for columns of unit length
    remeasured: bool  # whether the Gram matrix fell short


class Hessian:
    """`X.T @ (weights * X)` with a last column of ones in X, plus a diagonal of `penalties`."""

    def __init__(self, runner: Runner, X: Array, weights: Any, penalties: np.ndarray) -> None:
        self.runner, self.X, self.weights, self.penalties = runner, X, weights, penalties
        self.matrix = gram_matrix(runner, X, weights) + np.diag(penalties)
        if not squares_are_in_range(self.matrix[-1, :-1], np.diag(self.matrix)[:-1]):
            raise ValueError(OUT_OF_RANGE)
        lengths = np.sqrt(np.diag(self.matrix))
        self.lengths = np.where(lengths > 0, lengths, 1)
        self._last: tuple[np.ndarray, Directions] | None = None  # that a fit found, and its standard errors need again

    def times(self, directions: np.ndarray) -> np.ndarray:
        """The product, in two steps, since as one it could be planned by way of the Gram matrix."""
        count = directions.shape[1]
        width = 4 if count <= 4 else _BATCH  # each width needs its own plan
        padded, images = np.pad(directions, ((0, 0), (0, -count % width))), []
        for batch in np.hsplit(padded, padded.shape[1] // width):
            coef, intercept = batch[:-1].copy(), batch[-1].copy()
            scores, totals = self.runner.keep_first(weighted_scores, self.X, self.weights, coef, intercept)
            images.append(np.vstack([self.runner.compute(by_columns, self.X, scores), totals]))
        return np.hstack(images)[:, :count] + self.penalties[:, None] * directions

    def directions(self, free: np.ndarray) -> Directions:
        """Directions that move only the `free` parameters, by block Gram-Schmidt in the Hessian's metric."""
        if self._last is None or not np.array_equal(free, self._last[0]):
            self._last = free.copy(), self._orthonormalized(free)
        return self._last[1]

    def _orthonormalized(self, free: np.ndarray) -> Directions:
        lengths = self.lengths[free]
        scaled = self.matrix[np.ix_(free, free)] / lengths / lengths[:, None]
        every = np.zeros((len(free), len(lengths)))
        if (root := _inverse_root(scaled)) is not None:
            every[free] = root / lengths[:, None]
            return Directions(every, every[:, :0], False)
        values, vectors = np.linalg.eigh(scaled)
        every[free] = vectors / lengths[:, None]
        resolved = values > _RESOLVED * values.max(initial=1)
        whitened, weak, flat = every[:, resolved] / np.sqrt(values[resolved]), every[:, ~resolved], []
        for _ in range(_MOST_ROUNDS):
            if not weak.size:
                break
            images = self.times(weak)
            norms = np.sqrt(np.maximum(np.einsum("ij,ij->j", weak, images), 0))
            curved = norms > _DEPENDENT * self._sizes(weak)
            flat.append(weak[:, ~curved])
            weak, images = weak[:, curved] / norms[curved], images[:, curved] / norms[curved]
            overlap = whitened.T @ images
            values, vectors = np.linalg.eigh(weak.T @ images - overlap.T @ overlap)
            clear = values > np.maximum(1e-6, _DEPENDENT * self._sizes(weak) @ abs(vectors))
            weak = (weak - whitened @ overlap) @ vectors
            whitened, weak = np.hstack([whitened, weak[:, clear] / np.sqrt(values[clear])]), weak[:, ~clear]
        dependent = np.linalg.qr(self.lengths[:, None] * np.hstack([*flat, weak]))[0] * free[:, None]
        return Directions(whitened, dependent / self.lengths[:, None], not resolved.all())

    def _sizes(self, directions: np.ndarray) -> np.ndarray:
        return np.linalg.norm(self.lengths[:, None] * directions, axis=0)
