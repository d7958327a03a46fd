"""What ALS and PNMF share: a factored matrix predicts its cells, and the best unseen columns of its rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse
from dask.array.core import Array
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from ..io.arrays import as_rows, asarray, lazy_rows
from ..io.columns import id_names
from ..solvers.internals import current_client
from ..solvers.kept import Gathered, KeptRows, kept_of
from ..solvers.runners import StepFunction, value_of
from .base import Model
from .entries import INNER, split_entries
from .pairing import check_order
from .ranking import PLACES, best_unseen, check_count, hits, most_popular, root_mean_square, rows_with_entries

_HIDDEN = 0.2  # of each new row's entries, for its score
_LIST_WIDTH = 5  # the most columns of a frame that may be a list of entries, and not a matrix


class FactorModel(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Model):
    """A matrix as `row_factors_ @ col_factors_.T`. The rows' *terms* are their factors, and any bias after those."""

    row_factors_ = Gathered()
    _columns = "col_factors_", 0  # the attribute with the columns' factors, and its axis of columns
    _predicts_ratings = False
    _seen: Any = None  # the training matrix, or its pattern. PNMF in format version 1 has none.

    def dask_factors(self) -> tuple[Array, Array]:
        """`row_factors_` and `col_factors_` as Dask arrays, which are not gathered from the cluster."""
        check_is_fitted(self)
        U, V = (asarray(kept_of(self, name).as_it_is()) for name in ("row_factors_", self._columns[0]))
        return U, V.T if self._columns[1] else V

    def predict_cells(self, rows: Any, cols: Any) -> np.ndarray:
        """The fitted values of the cells at these positions. -1 stands for a row or column that the model does not
        know, which is predicted as one without observations."""
        return self._cells(rows, cols, least=-1)

    def recommend(
        self, rows: Any, n: int = 10, return_scores: bool = False, *, exclude_seen: bool | None = None
    ) -> Any:
        """The `n` best columns of each row, best first. A row without entries gets the most popular.

        `exclude_seen` leaves out the columns in which the row has an entry, and -1 fills up where there are fewer.
        It does so unless it is False.
        """
        check_is_fitted(self)
        rows = _check_positions(rows, self._shape[0], "row")
        check_count(n)
        flat, excluding = rows.ravel(), exclude_seen is None or exclude_seen
        seen = self._seen_rows[flat] if excluding else scipy.sparse.csr_array((len(flat), self._shape[1]))
        columns, scores = (a.reshape(*rows.shape, a.shape[1]) for a in self._best(self._terms(flat, 0), seen, n))
        return (columns, scores) if return_scores else columns

    def score(self, X: Any, y: Any = None, *, new_rows: bool | None = None) -> float:
        """Minus the RMSE for explicit feedback, and otherwise NDCG@10, on entries that the model is not shown.

        X is either held-out cells of the fitted rows, as `evaluation.split` gives them, or new rows, as scikit-learn's
        search tools give them. Of those a fifth of the entries is hidden, and predicted from the rest. Without
        `new_rows`, X's height and cells tell which it is.
        """
        check_is_fitted(self)
        X = self._matrix(X, reset=False)
        if self._are_new(X) if new_rows is None else new_rows:
            shown, X = split_entries(X, _HIDDEN, INNER, by_row=True)
            rows = rows_with_entries(held := as_rows(X))
            terms, seen = self._solved(shown)[rows], KeptRows.pattern_of(as_rows(shown)[rows])
        elif X.shape != self._shape:
            raise ValueError(f"Cells of the fitted rows must be a matrix of shape {self._shape}, not {X.shape}")
        else:
            rows = rows_with_entries(held := as_rows(X))
            terms, seen = self._terms(rows, 0), self._seen_rows[rows]
            seen = seen > KeptRows.pattern_of(held[rows])  # so that the training matrix has a score too
        if not self._predicts_ratings:
            return hits(self._best(terms, seen, PLACES)[0], held[rows], PLACES).ndcg()
        cells = held[rows].tocoo()
        return -root_mean_square(self._values(terms[cells.row], self._terms(cells.col, 1)) - cells.data)

    @property
    def seen_(self) -> scipy.sparse.csr_array:
        """Which cells of the training matrix were stored."""
        if isinstance(rows := self._seen_rows, KeptRows):
            self._seen = rows.whole()
        return self._seen

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | ({} if self._seen is None else {"_seen": self.seen_})

    def _solved(self, X: Any) -> np.ndarray:
        """The terms of new rows."""
        raise NotImplementedError

    def _matrix(self, X: Any, reset: bool, nonnegative: bool = False) -> Array:
        names = [str(name) for name in getattr(X, "columns", ())]
        if len(names) <= _LIST_WIDTH and id_names(names):
            raise ValueError(
                f"{type(self).__name__} takes a matrix, and the columns {names} are those of a list of entries. Give "
                "`read_triplets(X).matrix`, or use Recommender. If X is the matrix itself, give `np.asarray(X)`."
            )
        return super()._matrix(X, reset, nonnegative)

    def _are_new(self, X: Array) -> bool:
        if X.shape != self._shape or self._seen is None:
            return True
        cells = KeptRows.pattern_of(as_rows(X))
        if (shared := cells.multiply(self.seen_).nnz) in (0, cells.nnz, self.seen_.nnz):
            return False
        by_chance = cells[np.random.default_rng(0).permutation(X.shape[0])].multiply(self.seen_).nnz
        if abs(shared - by_chance) > by_chance / 2 + 5 * np.sqrt(shared + by_chance):
            raise ValueError(
                f"X has as many rows as the fit had, and {shared:,} of its cells, where new rows would have about "
                f"{by_chance:,}. Give new_rows=False if these are the fitted rows, and else new_rows=True. In a "
                "search, use three folds or more."
            )
        return True

    def _keep_seen(self, X: Array) -> None:
        # A cluster may be gone before the first recommendation.
        self._seen = X if current_client() is None else KeptRows(X.shape[1], *lazy_rows(X))

    @property
    def _seen_rows(self) -> Any:
        """What gives the pattern of some rows, by indexing."""
        if self._seen is None:
            check_is_fitted(self)
            raise NotFittedError(
                "This model was saved without the cells that it saw. Fit it again, or give exclude_seen=False."
            )
        if isinstance(self._seen, Array):
            self._seen = KeptRows.pattern_of(as_rows(self._seen))
        return self._seen

    def _stored(self) -> dict[str, Any]:
        if self._seen is None:
            return super()._stored()
        return super()._stored() | {"seen_indptr": self._seen_rows.indptr, "seen_indices": self._seen_rows.indices}

    def _restore(self, arrays: dict[str, np.ndarray]) -> None:
        super()._restore(arrays)
        if "seen_indptr" in arrays:
            self._seen = KeptRows.restored(self._shape, arrays["seen_indptr"], arrays["seen_indices"])

    def _terms(self, positions: np.ndarray, side: int) -> np.ndarray:
        """The terms of rows, or of columns if `side` is 1. Those at -1 are zero, as are those without observations."""
        name, axis = self._columns if side else ("row_factors_", 0)
        return np.moveaxis(kept_of(self, name).take(positions, axis), axis - 1, -1) * (positions >= 0)[..., None]

    def _values(self, U: np.ndarray, V: np.ndarray) -> np.ndarray:
        return np.einsum("...k,...k->...", *self._as_product(U, V))

    def _as_product(self, U: np.ndarray, V: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Two factors whose product is the prediction, from the terms."""
        return U, V

    def _best(self, U: np.ndarray, seen: scipy.sparse.csr_array, n: int) -> tuple[np.ndarray, np.ndarray]:
        empty = np.flatnonzero(~U.any(axis=1))
        kept_of(self, self._columns[0]).whole()  # once, and not for each request
        U, V = self._as_product(U, self._terms(np.arange(self._shape[1]), 1))
        columns, scores = best_unseen(self.optimize, seen, U, V, n)
        if len(empty) and np.ptp(V @ U[empty[0]]) == 0:
            columns[empty] = most_popular(seen[empty], self._popularity(), n)
        return columns, scores

    def _popularity(self) -> np.ndarray:
        return np.bincount(self.seen_.indices, minlength=self._shape[1])

    def _cells(self, rows: Any, cols: Any, least: int) -> np.ndarray:
        check_is_fitted(self)
        check_order(rows=rows, cols=cols)
        rows = _check_positions(rows, self._shape[0], "row", least)
        cols = _check_positions(cols, self._shape[1], "column", least)
        if rows.shape != cols.shape and rows.ndim == cols.ndim == 1 and 1 not in (rows.size, cols.size):
            raise ValueError(f"rows and cols must be equally long, but have lengths {rows.size:,} and {cols.size:,}")
        return self._values(self._terms(rows, 0), self._terms(cols, 1))[()]

    def _factors(
        self, step: StepFunction, start: Sequence[Any], constants: Sequence[Any], has_converged: Callable[..., bool]
    ) -> list[Any]:
        """Runs a loop whose state is two factors and their loss, and whose first constant is X.

        `has_converged` is given the last three losses.
        """
        X = constants[0]
        checkpoint = self._checkpoint_of(X, *start) if self._start_is_given else self._checkpoint_of(X)
        saving = {"checkpoint": checkpoint, "checkpoint_every": self.checkpoint_every} if checkpoint else {}
        states = self._runner(self.optimize).iterate(step, (*start, X.dtype.type(0)), *constants, **saving)
        history, last = getattr(states, "notes", {}).setdefault("losses", []), list[Any]()

        def losses() -> Iterator[tuple[float, bool]]:
            for *last[:], loss in states:
                yield (value := value_of(loss)), has_converged(*[np.inf, np.inf, *history[-2:], value][-3:])

        self._iterate(losses(), history, checkpoint)
        return last

    @property
    def _start_is_given(self) -> bool:
        return self.warm_start and "row_factors_" in vars(self)

    @property
    def _shape(self) -> tuple[int, int]:
        return kept_of(self, "row_factors_").shape[0], kept_of(self, self._columns[0]).shape[self._columns[1]]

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
