"""What ALS and PNMF share: a factored matrix predicts its cells, and the best unseen columns of its rows."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import dask
import numpy as np
import scipy.sparse
from dask.array.core import Array
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from ..api.compute import optimize
from ..io.arrays import as_rows, asarray, has_sparse_chunks, is_in_memory, lazy_rows
from ..io.columns import id_names
from ..solvers.internals import FitCheckpoint, current_client
from ..solvers.kept import Gathered, Kept, KeptRows, kept_of
from ..solvers.runners import StepFunction, is_lazy, place, value_of
from ..solvers.storing import made_up
from .base import Model
from .batches import Batches, Lookup, PerRow, RowSource, Shared, on_list
from .entries import INNER, split_entries
from .measures import PLACES, Hits, hits, rms_error
from .pairing import check_order, lazy_pairs
from .ranking import best_unseen, check_count, most_popular

_HIDDEN = 0.2  # of each new row's entries, for its score
_LIST_WIDTH = 5  # the most columns of a frame that may be a list of entries, and not a matrix
_CELLS = 2**16  # that are predicted at once
_LONGEST_SPAN = 20  # iterations over which a fall of the loss is told from rounding
_DTYPES = "float32", "float64"
Product = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]  # two factors, from the two sides' terms


def plain_product(U: np.ndarray, V: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return U, V


def cell_values(product: Product, U: np.ndarray, V: np.ndarray, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
    """The predictions for some cells, from the terms of rows and columns. Column -1 has none."""
    values = []
    for start in range(0, max(1, len(rows)), _CELLS):
        at_rows, at_cols = rows[start : start + _CELLS], cols[start : start + _CELLS]
        values.append(np.einsum("ik,ik->i", *product(U[at_rows], V[at_cols] * (at_cols >= 0)[:, None])))
    return np.concatenate(values)


class FactorScorer(NamedTuple):
    """The columns' side of a model, as `measures` describes a scorer."""

    product: Product
    V: np.ndarray
    popularity: np.ndarray | Callable[[], np.ndarray] | None

    def best(self, terms: np.ndarray, seen: scipy.sparse.csr_array, n: int) -> tuple[np.ndarray, np.ndarray]:
        empty = np.flatnonzero(~terms.any(axis=1))
        U, V = self.product(terms, self.V)
        columns, scores = best_unseen(seen, U, V, n)
        if len(empty) and self.popularity is not None and np.ptp(V @ U[empty[0]]) == 0:
            popularity = self.popularity() if callable(self.popularity) else self.popularity
            columns[empty] = most_popular(seen[empty], popularity, n)
        return columns, scores

    def values(self, terms: np.ndarray, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        return cell_values(self.product, terms, self.V, rows, cols)


def _lists(scorer: FactorScorer, n: int, count: int, seen: Any, *terms: np.ndarray) -> tuple[np.ndarray, ...]:
    """The rows' best columns and, if `count` is 2, their scores."""
    seen = scipy.sparse.csr_array((len(terms[0]), len(scorer.V))) if seen is None else seen
    return scorer.best(np.column_stack(terms), seen, n)[:count]


def paired_values(scorer: Any, cols: np.ndarray, *terms: np.ndarray) -> np.ndarray:
    """The prediction for each row in one column."""
    return scorer.values(np.column_stack(terms), np.arange(len(cols)), cols)


def _overlap(cells: scipy.sparse.csr_array, seen: scipy.sparse.csr_array) -> tuple[int, int, int]:
    return KeptRows.pattern_of(cells).multiply(seen).nnz, cells.nnz, seen.nnz


class FactorModel(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Model):
    """A matrix as `row_factors_ @ col_factors_.T`. The rows' *terms* are their factors, and any bias after those."""

    n_components: int
    _auto_dtype: Any = np.float64
    row_factors_ = Gathered()
    _columns = "col_factors_", 0  # the attribute with the columns' factors, and its axis of columns
    _predicts_ratings = False
    _seen: Any = None  # the training matrix, or its pattern. PNMF in format version 1 has none.

    def dask_factors(self) -> tuple[Array, Array]:
        """`row_factors_` and `col_factors_` as Dask arrays, which are not gathered from the cluster."""
        check_is_fitted(self)
        U, V = (asarray(kept_of(self, name).as_it_is()) for name in ("row_factors_", self._columns[0]))
        return U, V.T if self._columns[1] else V

    def predict_cells(self, rows: Any, cols: Any, *, lazy: bool = False) -> Any:
        """The fitted values of the cells at these positions. -1 stands for a row or column that the model does not
        know, which is predicted as one without observations. With `lazy` they are a Dask array."""
        return self._cells(rows, cols, -1, lazy)

    def recommend(
        self,
        rows: Any,
        n: int = 10,
        return_scores: bool = False,
        *,
        exclude_seen: bool | None = None,
        lazy: bool = False,
    ) -> Any:
        """The `n` best columns of each row, best first. A row without entries gets the most popular.

        `exclude_seen` leaves out the columns in which the row has an entry, and -1 fills up where there are fewer.
        It does so unless it is False. With `lazy` the columns and the scores are Dask arrays.
        """
        check_is_fitted(self)
        rows = _check_positions(rows, self._shape[0], "row")
        check_count(n)
        flat, n = rows.ravel(), int(min(n, self._shape[1]))
        seen = Lookup(RowSource(self._seen_rows), flat) if exclude_seen is None or exclude_seen else None
        dtypes, scorer = (np.int64, float) if return_scores else (np.int64,), self._scorer()
        batches = Batches(_lists, scorer, n, len(dtypes), seen, *self._lookups(flat), width=self._shape[1])
        found: list[Any]
        if lazy:
            tasks = batches.tasks()
            found = [batches.as_array([task[at] for task in tasks], (n,), dtype) for at, dtype in enumerate(dtypes)]
        elif batches.is_short and not scorer.is_remote:
            found = list(batches.on_client())
        else:
            found = list(map(np.concatenate, zip(*batches.results(), strict=True)))
        found = [array.reshape(*rows.shape, n) for array in found]
        return tuple(found) if return_scores else found[0]

    def score(self, X: Any, y: Any = None, *, new_rows: bool | None = None) -> float:
        """Minus the RMSE for explicit feedback, and otherwise NDCG@10, on entries that the model is not shown.

        X is either held-out cells of the fitted rows, as `evaluation.split` gives them, or new rows, as scikit-learn's
        search tools give them. Of those a fifth of the entries is hidden, and predicted from the rest. Without
        `new_rows`, X's height and cells tell which it is.
        """
        check_is_fitted(self)
        X = place(self._matrix(X, reset=False))  # whose entries are read one by one
        if self._are_new(X) if new_rows is None else new_rows:
            shown, hidden = split_entries(X, _HIDDEN, INNER, by_row=True)
            held = RowSource.of_entries(hidden).filled_rows()
            terms = [Lookup(RowSource(Kept(self._solved(shown), gather=False)), held.positions)]
            if self._predicts_ratings:
                return -rms_error(self._scorer(ranks=False), terms, held)
            seen = Lookup(RowSource.of_entries(shown), held.positions)
            return hits(self._scorer(), terms, seen, held, PLACES, self._shape[1]).ndcg
        if X.shape != self._shape:
            raise ValueError(f"Cells of the fitted rows must be a matrix of shape {self._shape}, not {X.shape}")
        # Seen cells may be listed if they are in X, so that the training matrix has a score too.
        return -self._rmse(X) if self._predicts_ratings else self._hits(X, PLACES, lists_held=True).ndcg

    def _rmse(self, X: Array) -> float:
        held = RowSource.of_entries(X).filled_rows()
        return rms_error(self._scorer(ranks=False), self._lookups(held.positions), held)

    def _hits(self, X: Array, places: int, lists_held: bool = False, covering: bool = False) -> Hits:
        held = RowSource.of_entries(X).filled_rows()
        terms, seen = self._lookups(held.positions), Lookup(RowSource(self._seen_rows), held.positions)
        return hits(self._scorer(), terms, seen, held, places, self._shape[1], lists_held=lists_held, covering=covering)

    @property
    def seen_(self) -> scipy.sparse.csr_array:
        """Which cells of the training matrix were stored."""
        if isinstance(rows := self._seen_rows, KeptRows):
            self._seen = rows.whole()
        return self._seen

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | ({} if self._seen is None else {"_seen": self.seen_})

    def _solved(self, X: Any) -> Any:
        """The terms of new rows. On a cluster they are a Dask array."""
        raise NotImplementedError

    def _settled(self, step: StepFunction, start: Sequence[Any], constants: Sequence[Any], rounds: int) -> Any:
        """The first item of a loop's state, once its last item is no longer above 0. The first constant is X."""
        runner, state = self._runner(self.optimize), (*start, np.array(1.0))
        if current_client() is None:  # where a traced step is called sooner than a loop is planned
            state, others = dask.compute(state, constants[1:])
            for _ in range(rounds):
                state = runner.compute(_with_x_first(step, len(state)), constants[0], *state, *others)
                if not state[-1] > 0:
                    break
            return state[0]
        constants = [asarray(value) if isinstance(value, np.ndarray) else value for value in constants]
        for _, last in zip(range(rounds), runner.iterate(step, state, *constants), strict=False):
            if not value_of(last[-1]) > 0:
                break
        return last[0]

    def _matrix(self, X: Any, reset: bool, nonnegative: bool = False) -> Array:
        names = [str(name) for name in getattr(X, "columns", ())]
        if len(names) <= _LIST_WIDTH and id_names(names):
            raise ValueError(
                f"{type(self).__name__} takes a matrix, and the columns {names} are those of a list of entries. Give "
                "`read_triplets(X).matrix`, or use Recommender. If X is the matrix itself, give `np.asarray(X)`."
            )
        return super()._matrix(X, reset, nonnegative)

    def _choose_dtype(self, wanted: type) -> None:
        """Settles what dtype="auto" stands for. A fit that was cut off in float64 goes on in float64."""
        self._auto_dtype = wanted
        if self.checkpoint is not None and wanted is np.float32:
            settings = self._checkpoint_settings()
            single, double = (FitCheckpoint.is_in(self.checkpoint, settings | {"dtype": name}) for name in _DTYPES)
            self._auto_dtype = np.float64 if double and not single else wanted

    def _typical_step(self, X: Array) -> Any:
        U, V = (made_up((rows, max(1, self.n_components))) for rows in X.chunks)
        weighted = X * (U @ V.T)
        return weighted @ V, weighted.T @ U

    def _checked(self, X: Array, reset: bool, nonnegative: bool = False) -> Array:
        if reset:  # a matrix that the client has already needs no pattern on the cluster, and outlives it
            self._seen = X if current_client() is not None and is_in_memory(X) and has_sparse_chunks(X) else None
        return super()._checked(X, reset, nonnegative)

    def _are_new(self, X: Array) -> bool:
        if X.shape != self._shape or self._seen is None:
            return True
        cells, seen = RowSource.of_entries(X), Lookup(RowSource(self._seen_rows), np.arange(X.shape[0]))

        def overlap(rows: np.ndarray) -> list[int]:
            return np.sum(Batches(_overlap, Lookup(cells, rows), seen).results(), axis=0).tolist()

        shared, *counts = overlap(seen.positions)
        if shared in (0, *counts):
            return False
        by_chance = overlap(np.random.default_rng(0).permutation(X.shape[0]))[0]
        if abs(shared - by_chance) > by_chance / 2 + 5 * np.sqrt(shared + by_chance):
            raise ValueError(
                f"X has as many rows as the fit had, and {shared:,} of its cells, where new rows would have about "
                f"{by_chance:,}. Give new_rows=False if these are the fitted rows, and else new_rows=True. In a "
                "search, use three folds or more."
            )
        return True

    def _keep_seen(self, X: Array) -> None:
        if self._seen is None:
            X = optimize(X)[0] if is_lazy(X) else X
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

    def _sources(self, side: int) -> list[RowSource]:
        """The parts of the terms of the rows, or of the columns if `side` is 1."""
        name, axis = self._columns if side else ("row_factors_", 0)
        return [RowSource(kept_of(self, name), transposed=bool(axis))]

    def _lookups(self, rows: Any) -> list[Lookup]:
        return [Lookup(source, rows) for source in self._sources(0)]

    def _terms(self, positions: np.ndarray, side: int) -> np.ndarray:
        """The terms of rows, or of columns if `side` is 1. Those at -1 are zero, as are those without observations."""
        terms = np.column_stack([source.fetch(positions.ravel()) for source in self._sources(side)])
        return terms.reshape(*positions.shape, terms.shape[1])

    def _column_terms(self) -> Any:
        """The terms of all columns, as a Dask array if the current cluster has them."""
        parts = [source.wherever() for source in self._sources(1)]
        terms = np.concatenate([part if part.ndim == 2 else part[:, None] for part in parts], axis=1)
        return terms.rechunk({1: -1}) if isinstance(terms, Array) else terms

    @property
    def _product(self) -> Product:
        """What gives two factors whose product is the prediction."""
        return plain_product

    def _scorer(self, ranks: bool = True) -> Shared:
        sources = self._sources(1)

        def make(in_tasks: bool) -> Any:
            if not in_tasks:
                V = np.column_stack([source.fetch_all() for source in sources])
                return FactorScorer(self._product, V, lambda: self._popularity().whole())
            V = on_list(np.column_stack, [source.delayed_all() for source in sources])
            popularity = RowSource(self._popularity()).delayed_all() if ranks else None
            return dask.delayed(FactorScorer)(self._product, V, popularity)

        return Shared(make, any(source.is_remote for source in sources))

    def _popularity(self) -> Kept:
        if isinstance(seen := self._seen_rows, KeptRows):
            return seen.column_counts()
        return Kept(np.bincount(seen.indices, minlength=self._shape[1]))

    def _cells(self, rows: Any, cols: Any, least: int, lazy: bool) -> Any:
        check_is_fitted(self)
        checks = [
            partial(_check_positions, count=count, noun=noun, least=least)
            for count, noun in zip(self._shape, ("row", "column"), strict=True)
        ]
        if any(map(dask.is_dask_collection, (rows, cols))):
            rows, cols = (
                given.map_blocks(check, meta=np.empty((0,) * given.ndim, np.intp))
                for given, check in zip(lazy_pairs(rows=rows, cols=cols), checks, strict=True)
            )
        else:
            check_order(rows=rows, cols=cols)
            rows, cols = checks[0](rows), checks[1](cols)
        if rows.shape != cols.shape and rows.ndim == cols.ndim == 1 and 1 not in (rows.size, cols.size):
            raise ValueError(f"rows and cols must be equally long, but have lengths {rows.size:,} and {cols.size:,}")
        scorer = self._scorer(ranks=False)
        if lazy or isinstance(rows, Array) or scorer.is_remote or any(part.is_remote for part in self._sources(0)):
            shape = np.broadcast_shapes(rows.shape, cols.shape)
            flat_rows, flat_cols = (array.ravel() for array in np.broadcast_arrays(rows, cols))
            batches = Batches(paired_values, scorer, PerRow(flat_cols), *self._lookups(flat_rows))
            if lazy:
                dtype = self._values(*(self._terms(np.arange(0), side) for side in (0, 1))).dtype
                return batches.as_array(batches.tasks(), (), dtype).reshape(shape)
            if not batches.is_short:
                return np.concatenate(batches.results()).reshape(shape)[()]
        return self._values(self._terms(rows, 0), self._terms(cols, 1))[()]

    def _values(self, U: np.ndarray, V: np.ndarray) -> np.ndarray:
        return np.einsum("...k,...k->...", *self._product(U, V))

    def _factors(
        self,
        step: StepFunction,
        objective: StepFunction,
        start: Sequence[Any],
        constants: Sequence[Any],
        rounding: float = 0.0,
    ) -> list[Any]:
        """Runs a loop whose state is two factors and their loss, and whose first constant is X. `objective` gives that
        loss from X, the factors and the other constants. Losses that differ by less than `rounding` may be equal."""
        X, runner = constants[0], self._runner(self.optimize)
        checkpoint = self._checkpoint_of(X, *start) if self._start_is_given else self._checkpoint_of(X)
        saving = {"checkpoint": checkpoint, "checkpoint_every": self.checkpoint_every} if checkpoint else {}
        if checkpoint:
            checkpoint.loss_of = lambda *factors: runner.compute(objective, X, *factors, *constants[1:])
        states = runner.iterate(step, (*start, X.dtype.type(0)), *constants, **saving)
        history, last = getattr(states, "notes", {}).setdefault("losses", []), list[Any]()

        def losses() -> Iterator[tuple[float, bool]]:
            for *last[:], loss in states:
                value = value_of(loss)
                seems_done = self._has_converged(*[np.inf, np.inf, *history[-2:], value][-3:])
                yield value, seems_done and _is_level(history, value, self.tol * value, rounding)

        self._iterate(losses(), history, checkpoint)
        return last

    def _has_converged(self, earlier: float, before: float, loss: float) -> bool:
        """Whether the fit ends, given its last three losses."""
        return before - loss <= self.tol * loss

    @property
    def _start_is_given(self) -> bool:
        return self.warm_start and "row_factors_" in vars(self)

    @property
    def _shape(self) -> tuple[int, int]:
        return kept_of(self, "row_factors_").shape[0], kept_of(self, self._columns[0]).shape[self._columns[1]]

    @property
    def _n_features_out(self) -> int:
        return kept_of(self, "row_factors_").shape[1]


def _is_level(history: list[float], loss: float, gain: float, rounding: float) -> bool:
    """Whether the loss has fallen by at most `gain` an iteration, over so many that rounding cannot hide a fall."""
    if not rounding or rounding <= gain:
        return True
    span = int(np.ceil(rounding / gain)) if rounding < _LONGEST_SPAN * gain else _LONGEST_SPAN
    return len(history) >= span and history[-span] - loss <= span * gain


@cache
def _with_x_first(step: StepFunction, count: int) -> StepFunction:
    """A loop's step, whose state has `count` items, as a runner calls one that is not in a loop."""
    return lambda X, *rest: step(*rest[:count], X, *rest[count:])


def _check_positions(given: Any, count: int, noun: str, least: int = 0) -> np.ndarray:
    positions = np.asarray(given)
    if positions.size and positions.dtype.kind not in "iu":
        raise ValueError(f"{noun}s are given by integer position, not as {positions.dtype}")
    if (outside := positions[(positions < least) | (positions >= count)]).size:
        raise ValueError(f"{noun} {outside[0]} is out of range: the model has {count:,} {noun}s")
    return positions.astype(np.intp)
