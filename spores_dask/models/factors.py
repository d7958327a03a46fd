"""What ALS and PNMF share: a factored matrix predicts its cells, and the best unseen columns of its rows."""

import numbers
from collections.abc import Callable, Iterator
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.array.core import Array
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from ..io.arrays import asarray
from ..lift.reductions import MOST_PLACES
from .base import Model
from .engine import value_of
from .kept import Gathered, Kept, kept_of

_BATCH_CELLS = 2**22  # scores that NumPy holds at once
_PLANNED_CELLS = 2**26  # fewer are ranked sooner than a plan is made


class FactorModel(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Model):
    """A matrix as `row_factors_ @ col_factors_.T`."""

    row_factors_ = Gathered()
    _columns = "col_factors_", 0  # the attribute with the columns' factors, and its axis of columns

    def dask_factors(self) -> tuple[Array, Array]:
        """`row_factors_` and `col_factors_` as Dask arrays, which are not gathered from the cluster."""
        check_is_fitted(self)
        U, V = (asarray(kept_of(self, name).as_it_is()) for name in ("row_factors_", self._columns[0]))
        return U, V.T if self._columns[1] else V

    def predict_cells(self, rows: Any, cols: Any) -> np.ndarray:
        """The fitted values of the cells at these positions. -1 stands for a row or column that the model does not
        know, which is predicted as one without observations."""
        return self._cells(rows, cols, least=-1)

    def recommend(self, rows: Any, n: int = 10, return_scores: bool = False) -> Any:
        """For each row, its `n` best columns, best first. ALS leaves out those in which the row has an entry, and -1
        fills up where there are fewer."""
        check_is_fitted(self)
        rows = _check_positions(rows, self._shape[0], "row")
        if not isinstance(n, numbers.Integral) or n < 1:
            raise ValueError(f"n must be an integer, 1 or more, not {n!r}")
        flat, V = rows.ravel(), np.moveaxis(getattr(self, self._columns[0]), self._columns[1], 0)
        seen, U, n = self._left_out[flat], kept_of(self, "row_factors_").take(flat), int(min(n, len(V)))
        if self.optimize and len(U) * len(V) > _PLANNED_CELLS and n <= MOST_PLACES:
            columns, scores = self._engine(optimize=True).compute(_best_unseen, asarray(seen), U, V, n)
        else:
            columns, scores = _best_unseen_in_numpy(seen, U, V, n)
        columns, scores = (a.reshape(*rows.shape, n) for a in (np.where(scores == -np.inf, -1, columns), scores))
        return (columns, scores) if return_scores else columns

    def _cells(self, rows: Any, cols: Any, least: int) -> np.ndarray:
        check_is_fitted(self)
        rows = _check_positions(rows, self._shape[0], "row", least)
        cols = _check_positions(cols, self._shape[1], "column", least)
        if rows.shape != cols.shape and rows.ndim == cols.ndim == 1 and 1 not in (rows.size, cols.size):
            raise ValueError(f"rows and cols must be equally long, but have lengths {rows.size:,} and {cols.size:,}")
        name, axis = self._columns
        U, V = kept_of(self, "row_factors_").take(rows), np.moveaxis(kept_of(self, name).take(cols, axis), axis - 1, -1)
        observed = (rows >= 0) & (cols >= 0) & U.any(axis=-1) & V.any(axis=-1)  # the others have factors of 0
        return np.where(observed, np.einsum("...k,...k->...", U, V), self._unobserved_value)[()]

    def _factors(self, states: Iterator[tuple[Any, ...]], has_converged: Callable[..., bool]) -> list[Kept]:
        """Runs a loop whose state is two factors and their loss. `has_converged` is given the last three losses."""
        history, last = getattr(states, "notes", {}).setdefault("losses", []), list[Any]()

        def losses() -> Iterator[tuple[float, bool]]:
            for *last[:], loss in states:
                yield (value := value_of(loss)), has_converged(*[np.inf, np.inf, *history[-2:], value][-3:])

        self._iterate(losses(), history)
        return list(map(Kept, last))

    @property
    def _shape(self) -> tuple[int, int]:
        return kept_of(self, "row_factors_").shape[0], kept_of(self, self._columns[0]).shape[self._columns[1]]

    @property
    def _unobserved_value(self) -> float:
        return 0.0

    @property
    def _left_out(self) -> Any:
        """The cells that are never recommended."""
        return scipy.sparse.csr_array(self._shape)

    @property
    def _n_features_out(self) -> int:
        return kept_of(self, "row_factors_").shape[1]


def _check_positions(given: Any, count: int, noun: str, least: int = 0) -> np.ndarray:
    positions = np.asarray(given)
    if positions.size and positions.dtype.kind not in "iu":
        raise ValueError(f"{noun}s are given by integer position, not as {positions.dtype}")
    if (outside := positions[(positions < least) | (positions >= count)]).size:
        raise ValueError(f"{noun} {outside[0]} is out of range: the model has {count:,} {noun}s")
    return positions.astype(np.intp)


def _best_unseen(seen: Array, U: Array, V: Array, n: int) -> tuple[Array, Array]:
    scores = da.where(seen, -np.inf, U @ V.T)
    return scores.argtopk(n, axis=1), scores.topk(n, axis=1)


def _best_unseen_in_numpy(
    seen: scipy.sparse.csr_array, U: np.ndarray, V: np.ndarray, n: int
) -> tuple[np.ndarray, np.ndarray]:
    columns, scores = np.empty((len(U), n), np.int64), np.empty((len(U), n))
    step = max(1, _BATCH_CELLS // len(V))
    for batch in (slice(start, start + step) for start in range(0, len(U), step)):
        costs = -U[batch] @ V.T
        costs[seen[batch].nonzero()] = np.inf
        best = np.argpartition(costs, n - 1, axis=1)[:, :n]
        best = np.take_along_axis(best, np.take_along_axis(costs, best, axis=1).argsort(axis=1, kind="stable"), axis=1)
        columns[batch], scores[batch] = best, -np.take_along_axis(costs, best, axis=1)
    return columns, scores
