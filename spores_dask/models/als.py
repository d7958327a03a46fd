"""Alternating least squares, with a few conjugate-gradient steps for each row in each half of a sweep."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.core import Array
from sklearn.utils.validation import check_is_fitted, check_random_state

from ..exceptions import PoorFitWarning
from ..solvers.cg import ConjugateGradients
from ..solvers.internals import current_client, densified
from ..solvers.kept import Gathered, Kept, kept_of
from ..solvers.runners import drawn, tiny
from .base import all_or_nothing, precision_of
from .batches import RowSource, as_asked
from .entries import as_ratings, with_zeros_observed
from .factors import FactorModel, Product, plain_product

_CG_STEPS, _WHITENED_STEPS = 3, 2
_RELAXATION, _CAUTION = 0.7, 8  # with which MovieTweetings and the benchmarks' counts take the fewest sweeps
_MODESTY = 2  # a row whose move halves its loss goes no further
_ROUNDING = 4  # times the precision: the error of a Gram matrix, as a share of its trace
_SINGLE_RANGE = 1e6  # of typical ratings or confidences. Beyond it, float32 ends at a higher loss.
_SOLVE_ROUNDS, _SOLVED = 200, 1e-9  # for new rows


def weights_and_targets(X: Array, implicit: bool, alpha: Any) -> tuple[Array, Array]:
    return (1 + alpha * X, X > 0) if implicit else (X != 0, X)


def errors(T: Array, U: Array, V: Array, base: Any) -> Array:
    return T - U @ V.T if base is None else T - (base + U @ V.T)


def squared_error(X: Array, U: Array, V: Array, implicit: bool, alpha: Any, mean: Any = None) -> Array:
    W, T = weights_and_targets(X, implicit, alpha)
    return (W * errors(T, U, *facing(V, mean)) ** 2).sum()


def facing(V: Array, mean: Any) -> tuple[Array, Any]:
    """What the other side's terms multiply, and what is added to that. With a mean, the last term is a bias."""
    if mean is None:
        return V, None
    last = np.eye(V.shape[1], dtype=V.dtype)[-1]
    return V * (1 - last) + last, mean + V @ last


def _row_dots(A: Array, B: Array) -> Array:
    return (A * B).sum(axis=1, keepdims=True)


def _descended(
    x: Array,
    residual: Array,
    curved: Callable[[Array], Array],
    steps: int,
    relaxation: float,
    losses: Array | None = None,
) -> Array:
    """The rows of x after some steps of conjugate gradients, in which each row takes its own step lengths.

    A row then goes on by up to `relaxation` times its move, since the other side will follow it. One that has moved far
    for its length is still finding its place, and goes on less. Along the move the loss is a parabola whose lowest
    point is the move's end, so any `relaxation` below 1 still lowers it. A row whose move has taken much of its
    `losses` also goes on less: in a matrix that is fitted almost exactly, it would only swing about its place.
    """
    cg = ConjugateGradients(0, residual, _row_dots, divide=lambda size, previous: size / da.maximum(previous, tiny(x)))
    for _ in range(steps):
        image = curved(cg.direction)
        # Without a penalty, what rounding leaves of a solved row's residual may meet no curvature.
        curvature = _row_dots(cg.direction, image)
        cg.advance(cg.size * (curvature > 0) / da.maximum(curvature, tiny(x)), image)
    if not relaxation:
        return x + cg.x
    move, length = cg.x, _row_dots(x, x)
    share = relaxation * length / (length + _CAUTION * _row_dots(move, move) + tiny(x))
    if losses is not None:
        share = share * da.maximum(1 - _MODESTY * abs(_row_dots(move, residual)) / (losses + tiny(x)), 0)
    return x + (1 + share) * move


def improve_rows(
    X: Array, U: Array, V: Array, penalty: Any, implicit: bool, alpha: Any, mean: Any = None, relaxation: float = 0
) -> Array:
    """Improves the rows of U, each of which has its own least-squares problem."""
    (W, T), (V, base) = weights_and_targets(X, implicit, alpha), facing(V, mean)
    error = errors(T, U, V, base)
    residual = (W * error) @ V - penalty * U
    losses = None if implicit else (W * error**2).sum(axis=1, keepdims=True) + _row_dots(penalty * U, U)
    return _descended(U, residual, lambda P: (W * (P @ V.T)) @ V + penalty * P, _CG_STEPS, relaxation, losses)


def _whitening(V: Array, ridge: Any) -> tuple[Array, Array]:
    """Cholesky's factor of `V.T @ V` with a ridge, and its inverse. The ridge is at least the product's rounding."""
    gram: Any = V.T @ V
    identity: Any = np.eye(len(gram), dtype=V.dtype)
    is_numpy = type(gram) is np.ndarray  # as in the benchmarks' third answer
    if not is_numpy:
        gram, identity = da.asarray(gram).rechunk(-1), da.asarray(identity)
    ridge = da.maximum(_ROUNDING * np.finfo(V.dtype).eps * (gram * identity).sum() + tiny(V) ** 0.5, ridge)
    if is_numpy:
        root: Any = np.linalg.cholesky(gram + ridge * identity)
        return root, np.linalg.inv(root)
    root = da.linalg.cholesky(gram + ridge * identity, lower=True)
    return root, da.linalg.solve_triangular(root, identity, lower=True)


def _improve_whitened(X: Array, U: Array, V: Array, penalty: Any, alpha: Any) -> tuple[Array, Array]:
    """Improves the rows of U for implicit feedback, and gives their loss with their penalty.

    All rows share the part `V.T @ V + penalty` of their curvature. In the coordinates where that is the identity, fewer
    steps do, and each reads only the row's own entries.
    """
    root, inverse = _whitening(V, penalty)
    U, V, extra = U @ root, V @ inverse.T, alpha * X
    residual = ((X > 0) + extra * (1 - U @ V.T)) @ V - U
    U = _descended(U, residual, lambda P: (extra * (P @ V.T)) @ V + P, _WHITENED_STEPS, _RELAXATION)
    fitted = U @ V.T
    return U @ inverse, (extra * (1 - fitted) ** 2 + (X > 0) * (1 - 2 * fitted)).sum() + (U * U).sum()


def sweep(U: Array, V: Array, _: Array, X: Array, by_columns: Array, *rest: Any) -> tuple[Array, Array, Array]:
    """Improves the rows and then the columns, and gives the loss. A penalty is one number, or has a row for each."""
    row_penalty, col_penalty, *feedback = rest
    implicit, alpha = feedback[:2]
    if implicit and np.ndim(row_penalty) == np.ndim(col_penalty) == 0:
        U, _ = _improve_whitened(X, U, V, row_penalty, alpha)
        V, loss = _improve_whitened(by_columns, V, U, col_penalty, alpha)
        return U, V, loss + (row_penalty * U * U).sum()
    improve: Callable[..., Array] = partial(improve_rows, relaxation=_RELAXATION)
    U = improve(X, U, V, row_penalty, *feedback)
    V = improve(by_columns, V, U, col_penalty, *feedback)
    return U, V, objective(X, U, V, by_columns, row_penalty, col_penalty, *feedback)


def objective(X: Array, U: Array, V: Array, _: Array, row_penalty: Any, col_penalty: Any, *feedback: Any) -> Array:
    return squared_error(X, U, V, *feedback) + (row_penalty * U * U).sum() + (col_penalty * V * V).sum()


def solve_rows(U: Array, _: Array, X: Array, V: Array, *rest: Any) -> tuple[Array, Array]:
    """A round for new rows, and by how much it moved them more than solved rows would move."""
    better = improve_rows(X, U, V, *rest)
    return better, abs(better - U).max() - _SOLVED * abs(better).max()


def _row_counts(X: Array) -> tuple[Array]:
    return ((X != 0).sum(axis=1),)


def _counts(X: Array) -> tuple[Array, ...]:
    X = X.astype(float)
    return (X != 0).sum(axis=1), (X != 0).sum(axis=0), (X != 0).sum(), X.sum(), abs(X).sum(), (X * X).sum()


class ALS(FactorModel):
    """Factors a matrix of ratings or counts as `row_factors_ @ col_factors_.T`.

    Args:
        n_components: The rank.
        feedback: "explicit" minimizes the squared error on the observed cells. Those are a sparse matrix's stored
            entries, zeros included, or a dense one's that are not zero. "implicit" fits `x > 0` on all cells,
            each with confidence `1 + alpha * x`.
        alpha: The confidence that one count adds, for implicit feedback.
        reg: The weight of the factors' squared norms in the loss.
        penalty: "plain" L2, or "weighted" by the number of entries in each row and column. "auto" is
            weighted for explicit feedback, and plain for implicit.
        biases: For explicit feedback, adds `mean_`, `row_biases_` and `col_biases_` to the product. The rank may
            then be 0.
        bias_reg: The weight of the squared biases in the loss.
        max_iter: The most sweeps, each over the rows and then the columns.
        tol: Stops when a sweep lowers the loss by less than this share. 0 runs every sweep.
        dtype: In which X and the factors are stored and multiplied. "auto" is float32 for implicit feedback and for a
            float32 X, and otherwise float64.
        optimize: False runs the same source on stock Dask.
        verbose: Shows a progress bar with the loss.
        warm_start: Starts from the factors of the last fit.
        checkpoint: A folder. A fit that was cut off goes on from its last checkpoint there.
        checkpoint_every: The iterations from one checkpoint to the next.
        random_state: Seeds the first factors.
    """

    _needed = ("row_factors_", "col_factors_", "mean_")
    col_factors_, row_biases_, col_biases_ = Gathered(), Gathered(), Gathered()

    def __init__(
        self,
        n_components: int = 10,
        feedback: str = "explicit",
        alpha: float = 1.0,
        reg: float = 0.3,
        *,
        penalty: str = "auto",
        biases: bool = False,
        bias_reg: float = 3.0,
        max_iter: int = 50,
        tol: float = 1e-3,
        dtype: Any = "auto",
        optimize: bool = True,
        verbose: bool = False,
        warm_start: bool = False,
        checkpoint: Any = None,
        checkpoint_every: int = 10,
        random_state: Any = None,
    ) -> None:
        self.dtype = dtype
        self.n_components, self.feedback, self.alpha, self.reg, self.penalty = (
            n_components,
            feedback,
            alpha,
            reg,
            penalty,
        )
        self.biases, self.bias_reg = biases, bias_reg
        self.max_iter, self.tol, self.optimize, self.verbose = max_iter, tol, optimize, verbose
        self.warm_start, self.random_state = warm_start, random_state
        self.checkpoint, self.checkpoint_every = checkpoint, checkpoint_every

    @all_or_nothing
    def fit(self, X: Any, y: Any = None) -> "ALS":
        self._check_loop()
        self._check("n_components", int(not self.biases), whole=True)
        self._check("bias_reg")
        self._check("alpha")
        self._check("reg")
        self._check_choice("feedback", ("explicit", "implicit"))
        self._check_choice("penalty", ("auto", "plain", "weighted"))
        if self.biases and self._implicit:
            raise ValueError("biases are for explicit feedback")
        self._choose_dtype(np.float32 if self._implicit else precision_of(X))
        X, *counts, observed, total, magnitude, squares = self._counted(X)
        observed, runner, counts = max(1, observed), self._runner(self.optimize), list(map(densified, counts))
        mean, variance = float(total / observed), max(0, squares - total**2 / observed) / observed
        size = np.sqrt(variance) / 10 if self.biases else magnitude / observed
        penalties = [self._penalty(count).astype(X.dtype, copy=False) for count in counts]
        if self._implicit and self.penalty != "weighted":
            penalties = [np.array(self.reg, X.dtype)] * 2
        # As arrays, the numbers are no part of the program, so one plan serves all their values.
        constants = X, runner.transposed(X), *penalties, *self._feedback(mean, partial(np.array, dtype=X.dtype))
        terms = self._factors(sweep, objective, self._start(counts, size), constants)
        self._keep_terms(terms)
        self.mean_ = mean
        self._keep_seen(X)
        if not self._implicit and self.loss_history_[-1] > variance * observed:
            self._compare_with_mean(terms, penalties, observed, variance)
        return self

    @all_or_nothing
    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        return self.fit(X).transform(X)

    def transform(self, X: Any, *, lazy: bool = False) -> Any:
        """The factors of new rows, given the fitted columns. With `lazy` they stay on the workers, as a Dask array."""
        return as_asked(self._solved(X)[:, : self._n_features_out].astype(self._dtype, copy=False), lazy)

    def predict(self, rows: Any, cols: Any, *, lazy: bool = False) -> Any:
        """The fitted values of the cells, with `lazy` as a Dask array. For explicit feedback, a row or column that had
        no observation gets the mean rating, plus any bias of the other."""
        return self._cells(rows, cols, 0, lazy)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = self._implicit
        return tags

    def _matrix(self, X: Any, reset: bool, nonnegative: bool = False) -> Array:
        if self._implicit:
            return super()._matrix(X, reset, nonnegative)
        return with_zeros_observed(super()._matrix(as_ratings(X), reset, nonnegative))

    def _counted(self, given: Any) -> tuple[Any, ...]:
        """X and its `_counts`. Values that are beyond float32's reach turn dtype="auto" to float64."""
        X = self._matrix(given, reset=True, nonnegative=self._implicit)
        counts = self._runner(optimize=True).keep_first(_counts, X, count=2 if current_client() else 0)
        typical = np.sqrt(counts[-1] / max(1, counts[2])) * (self.alpha or 1 if self._implicit else 1)
        if not 1 / _SINGLE_RANGE < typical < _SINGLE_RANGE:
            self._auto_dtype = np.float64
        return (X, *counts) if X.dtype == self._dtype else self._counted(given)

    def _restore(self, arrays: dict[str, np.ndarray]) -> None:
        super()._restore(arrays)
        if self._seen is None:
            raise ValueError("it lacks the cells that it saw")

    def _start(self, counts: list[Any], size: float) -> list[Any]:
        """Factors whose product is of about that size."""
        k, random, terms = self.n_components, check_random_state(self.random_state), []
        scale = 0.01 if self._implicit else 2 * np.sqrt(size / max(1, k))
        for side, count in zip(("row", "col"), counts, strict=True):
            start = self._resumed(f"{side}_factors_", (len(count), k))
            if start is None:
                start = drawn(random, "random_sample", (len(count), k + bool(self.biases)))
                start = scale * ((start - 0.5) * (np.arange(k + 1) < k) if self.biases else start)
            elif self.biases:
                biases = self._resumed(f"{side}_biases_", (len(count),))
                start = np.concatenate([start, (np.zeros(len(count)) if biases is None else biases)[:, None]], axis=1)
            terms.append((start * (count > 0)[:, None]).astype(self._dtype, copy=False))
        return [term.rechunk({1: -1}) if isinstance(term, Array) else term for term in terms]

    def _keep_terms(self, terms: list[Any]) -> None:
        for side, factors in zip(("row", "col"), terms, strict=True):
            self.__dict__.pop(f"{side}_biases_", None)
            if self.biases:
                factors, biases = factors[:, :-1], factors[:, -1]
                setattr(self, f"{side}_biases_", Kept(biases))
            setattr(self, f"{side}_factors_", Kept(factors))

    def _compare_with_mean(self, terms: list[Any], penalties: list[Any], observed: float, variance: float) -> None:
        paid = sum(dask.compute(*((penalty * U * U).sum() for penalty, U in zip(penalties, terms, strict=True))))
        if (error := (self.loss_history_[-1] - paid) / observed) > variance * (1 + 1e-6) + 1e-12 * self.mean_**2:
            warnings.warn(
                f"ALS fits its training data worse than their mean does: the RMSE is {np.sqrt(error):.3g} against "
                f"{np.sqrt(variance):.3g}. Lower reg, give biases=True, or use Recommender, which chooses its own.",
                PoorFitWarning,
                stacklevel=4,
            )

    def _solved(self, X: Any) -> Any:
        check_is_fitted(self)
        X = self._matrix(X, reset=False, nonnegative=self._implicit)
        counts = densified(self._runner(optimize=True).keep_first(_row_counts, X)[0])
        V, rank = self._column_terms().astype(float, copy=False), self._n_features_out + ("row_biases_" in vars(self))
        constants = X, V, self._penalty(counts), *self._feedback(self.mean_, float)
        return self._settled(
            solve_rows, [da.zeros((X.shape[0], rank), chunks=(X.chunks[0], -1))], constants, _SOLVE_ROUNDS
        )

    def _sources(self, side: int) -> list[RowSource]:
        if "row_biases_" not in vars(self):
            return super()._sources(side)
        return [*super()._sources(side), RowSource(kept_of(self, ("row_biases_", "col_biases_")[side]))]

    @property
    def _product(self) -> Product:
        if self._implicit:
            return plain_product
        return partial(biased_product if "row_biases_" in vars(self) else _product_or_mean, mean=self.mean_)

    @property
    def _implicit(self) -> bool:
        return self.feedback == "implicit"

    @property
    def _predicts_ratings(self) -> bool:  # type: ignore[override]
        return not self._implicit

    def _feedback(self, mean: float, number: Callable[[float], Any]) -> tuple[bool, Any, Any]:
        return self._implicit, number(self.alpha) if self._implicit else None, number(mean) if self.biases else None

    def _penalty(self, counts: Any) -> Any:
        weighted = self.penalty == "weighted" or (self.penalty == "auto" and not self._implicit)
        penalty = float(self.reg) * (np.maximum(counts, 1) if weighted else np.ones_like(counts, float))[:, None]
        last = np.arange(self.n_components + 1) == self.n_components
        return penalty * ~last + float(self.bias_reg) * last if self.biases else penalty


def biased_product(U: np.ndarray, V: np.ndarray, mean: float) -> tuple[np.ndarray, np.ndarray]:
    """Two factors whose product is the prediction, from terms that end in a bias."""
    return _extended(U[..., :-1], U[..., -1] + mean, 1), _extended(V[..., :-1], 1, V[..., -1])


def _product_or_mean(U: np.ndarray, V: np.ndarray, mean: float) -> tuple[np.ndarray, np.ndarray]:
    """Two factors whose product is that of the terms, or the mean where a row or a column has none."""
    no_row, no_col = (~factors.any(axis=-1) for factors in (U, V))
    return _extended(U, mean * no_row, mean * ~no_row), _extended(V, 1, no_col)


def _extended(factors: np.ndarray, *columns: Any) -> np.ndarray:
    return np.concatenate([factors, *(np.broadcast_to(col, factors.shape[:-1])[..., None] for col in columns)], axis=-1)
