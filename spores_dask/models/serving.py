"""What a fitted recommender answers, by the user's own ids."""

import warnings
from functools import cached_property
from typing import Any, NamedTuple

import dask
import numpy as np
import pandas as pd
import scipy.sparse
from dask.array.core import Array
from sklearn.utils.validation import check_is_fitted

from ..io.columns import choose
from ..io.tables import column_of, frame_table, is_frame
from ..solvers.kept import Gathered, KeptRows, kept_of
from .als import biased_product
from .batches import Batches, Lookup, PerRow, RowSource, Shared, as_delayed
from .entries import Summary
from .factors import cell_values, paired_values
from .feedback import confidence
from .intake import Intake
from .interactions import Names, as_list, merged
from .pairing import check_order, lazy_pairs
from .ranking import best_unseen, check_count, most_popular

_SHRINKAGE = 5  # users: an item with so few has half its similarity
_DEFINITE = 1e-6  # of a system's trace: with a smaller penalty, rounding may leave it singular


class ItemScorer(NamedTuple):
    """The items' side of a recommender, as `measures` describes a scorer."""

    V: np.ndarray  # as `biased_product` gives it
    mean: float
    counts: np.ndarray
    bounds: tuple[float, float]  # of a prediction
    keep_seen: bool

    def best(self, terms: np.ndarray, rated: scipy.sparse.csr_array, n: int, offered: Any = slice(None)) -> Any:
        """The lists, as positions among the items that `offered` picks."""
        cold = np.flatnonzero(np.diff(rated.indptr) == 0)
        seen = scipy.sparse.csr_array(rated.shape) if self.keep_seen else KeptRows.pattern_of(rated)
        V, seen = self.V[offered], seen if isinstance(offered, slice) else seen[:, offered]
        U = biased_product(terms, terms[:0], self.mean)[0]
        columns, scores = best_unseen(seen, U, V, n)
        if len(cold):
            popular = most_popular(seen[cold[:1]], self.counts[offered], n)[0]
            order = np.argsort(-(predicted := V[popular] @ U[cold[0]]), kind="stable")
            columns[cold], scores[cold] = popular[order], predicted[order]
        return columns, scores.clip(*self.bounds)

    def values(self, terms: np.ndarray, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        return cell_values(self._product, terms, self.V, rows, cols).clip(*self.bounds)

    def _product(self, terms: np.ndarray, V: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        V[:, -2] = 1  # which multiplies the mean and the user's bias, also for an unknown item
        return biased_product(terms, terms[:0], self.mean)[0], V


def _lists(scorer: ItemScorer, offered: Any, n: int, rated: Any, *terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return scorer.best(np.column_stack(terms), rated, n, offered)


def _listed(name: str, askers: np.ndarray, items: np.ndarray, columns: np.ndarray, scores: np.ndarray) -> pd.DataFrame:
    filled = columns >= 0
    askers, items = np.repeat(askers, filled.sum(axis=1)), items[columns[filled]]
    askers, items = (ids.astype(object) if ids.dtype.kind == "T" else ids for ids in (askers, items))
    return pd.DataFrame({name: askers, "item": items, "score": scores[filled]})


def _frame_of_lists(users: np.ndarray, items: np.ndarray, *arguments: Any) -> pd.DataFrame:
    return _listed("user", users, items, *_lists(*arguments))


def _as_column(ids: Any) -> Any:
    """Ids in one dimension. Dask's stay lazy, and a series keeps its index."""
    if isinstance(ids, Array):
        return ids.ravel()
    if isinstance(ids, pd.Series) or (dask.is_dask_collection(ids) and ids.ndim == 1):
        return ids
    if (isinstance(ids, pd.DataFrame) or dask.is_dask_collection(ids)) and len(ids.columns) == 1:
        return ids[ids.columns[0]]
    return as_list(ids)


def _lazy_positions(names: Names, ids: Array) -> Array:
    return ids.map_blocks(_positions_in, as_delayed(Names(names.ids)), meta=np.empty(0, np.intp))


def _positions_in(ids: np.ndarray, names: Names) -> np.ndarray:
    return names.positions(as_list(ids))


class Serving(Intake):
    """The predictions and recommendations of a fitted model. A score is `mean_` plus two biases plus the product of two
    factors. A user's *terms* are its factors and bias."""

    user_factors_, user_biases_ = Gathered(), Gathered()
    item_factors_: np.ndarray
    item_biases_: np.ndarray
    item_counts_: np.ndarray
    value_summary_: np.ndarray
    mean_: float
    reg_: float
    alpha_: float
    bias_reg_: float
    _ratings: Any  # SciPy's matrix, or `KeptRows`
    _CACHES = ("_users", "_items", "_item_side", "_item_gram", "_directions")

    def predict(self, users: Any, items: Any = None, *, lazy: bool = False) -> Any:
        """Predicts each pair: the rating within the range of the fit's, or for implicit feedback a score to rank by.

        One id on either side goes with all on the other. An id that the model does not know has no factors or bias.
        A data frame of the pairs may stand for both. Ids in Dask's arrays, series or frames stay on the workers. With
        `lazy` the result does too, as a Dask array.
        """
        check_is_fitted(self, "item_ids_")
        if items is None:
            users, items = self._pairs_in(users)
        if any(map(dask.is_dask_collection, (users, items))):
            users, items = lazy_pairs(users=_as_column(users), items=_as_column(items))
            rows, cols = _lazy_positions(self._users, users), _lazy_positions(self._items, items)
            rows, cols = dask.persist(rows, cols)
            if not all(dask.compute((rows >= 0).any(), (cols >= 0).any())):  # so the first ids show what is wrong
                self._positions(*map(as_list, dask.compute(users[:1000], items[:1000])))
        else:
            check_order(users=users, items=items)
            rows, cols = self._positions(as_list(users), as_list(items))
            if len(rows) != len(cols) and 1 not in (len(rows), len(cols)):
                raise ValueError(
                    f"users and items must be equally long, but have lengths {len(rows):,} and {len(cols):,}"
                )
            rows, cols = np.broadcast_arrays(rows, cols)
        batches = Batches(paired_values, self._scorer(), PerRow(cols), *self._lookups(rows))
        if lazy:
            return batches.as_array(batches.tasks(), (), float)
        return batches.on_client() if batches.is_short else np.concatenate(batches.results())

    def _pairs_in(self, frame: Any) -> list[Any]:
        if not (is_frame(frame) and hasattr(frame, "iloc")):
            raise TypeError("predict takes users and items, or a frame of both, of pandas or Dask")
        places = choose(frame_table(frame), self._columns_in(frame))[:2]
        if isinstance(frame, pd.DataFrame):
            return [column_of(frame, n).to_pandas() for n in places]
        return [frame[frame.columns[n]] if n < len(frame.columns) else frame.index.to_series() for n in places]

    def _positions(self, users: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, cols = self._users.positions(users), self._items.positions(items)
        if (rows < 0).all() and (cols < 0).all() and self._are_swapped(users, items):
            raise ValueError("The model knows these users only as items, and these items only as users. Swap them.")
        for noun, positions in (("users", rows), ("items", cols)):
            if len(positions) > 10 and (positions < 0).all():
                warnings.warn(f"The model knows none of these {noun}, and predicts them as new.", stacklevel=3)
        return rows, cols

    def recommend(
        self,
        users: Any = None,
        n: int = 10,
        *,
        ratings: Any = None,
        allow: Any = None,
        block: Any = None,
        keep_seen: bool = False,
        lazy: bool = False,
    ) -> Any:
        """Each user's `n` best items, as a frame of `user`, `item` and `score`, best first.

        Args:
            users: One id or several. By default those in `ratings`, or else all. A user without any known item gets
                the most popular.
            n: How many for each. A user gets fewer if fewer are left.
            ratings: What the users have rated since the fit, or ever if they are new: a table, or for one user a
                dict by item or a list of items. The model stays as it is.
            allow: Only these items may be recommended.
            block: These may not.
            keep_seen: Whether a user's own items may be recommended.
            lazy: Gives a Dask frame, whose lists are made on the workers.
        """
        check_is_fitted(self, "item_ids_")
        check_count(n)
        wanted = as_list([] if users is None else users)
        news = None if ratings is None else self._news(ratings, wanted)
        if users is None:
            wanted = self.user_ids_ if news is None else pd.unique(news[0])
        positions = self._users.positions(wanted)
        rated, terms = Lookup(RowSource(self._ratings), positions), self._lookups(positions)
        if news is not None:
            entries, changed = self._with_news(rated.source.fetch(positions), wanted, *news)
            values, rows = np.column_stack([part.source.fetch(positions) for part in terms]), np.arange(len(wanted))
            values[changed] = self._solved(entries[changed], self.item_factors_, self.item_biases_, self._item_gram)
            rated, terms = Lookup(RowSource(entries), rows), [Lookup(RowSource(values), rows)]
        offered = self._offered(allow, block)
        items = self.item_ids_[offered]
        arguments = self._scorer(keep_seen), offered, n, rated, *terms
        if lazy:
            import dask.dataframe as dd

            frames = Batches(_frame_of_lists, PerRow(wanted), items, *arguments, width=len(items))
            meta = _listed("user", wanted[:0], items, np.empty((0, 0), int), np.empty((0, 0)))
            return dd.from_delayed(frames.tasks(), meta, verify_meta=False)
        batches = Batches(_lists, *arguments, width=len(items))
        results = [batches.on_client()] if batches.is_short else batches.results()
        return _listed("user", wanted, items, *map(np.concatenate, zip(*results, strict=True)))

    def similar_items(self, items: Any, n: int = 10, *, allow: Any = None, block: Any = None) -> pd.DataFrame:
        """Each item's `n` nearest others, as a frame of `query`, `item` and `score`, best first.

        The score is the cosine of their factors, times `count / (count + 5)` for the other's count of users, because
        the factors of a rare item say little.
        """
        check_is_fitted(self, "item_ids_")
        check_count(n)
        positions, offered = self._items.positions(wanted := as_list(items)), self._offered(allow, block)
        if (positions < 0).any():
            raise ValueError(f"The model knows no item {wanted[positions < 0][:1].tolist()[0]!r}")
        if (without := ~self._directions[positions].any(axis=1)).any():
            raise ValueError(
                f"The item {wanted[without][:1].tolist()[0]!r} has no factors, so nothing is similar to it. Its "
                "entries say nothing, or the model's `reg` is too large or its `n_components` is 0."
            )
        shape, trust = (len(wanted), len(self.item_ids_)), self.item_counts_ / (self.item_counts_ + _SHRINKAGE)
        itself = scipy.sparse.csr_array((np.ones(len(wanted), bool), positions, np.arange(len(wanted) + 1)), shape)
        U, V = (
            np.c_[self._directions[positions], np.full(len(wanted), 1e-9)],
            np.c_[self._directions, np.ones(shape[1])],
        )
        V, rows = (V * trust[:, None])[offered], np.arange(len(wanted))
        lookups = Lookup(RowSource(itself[:, offered]), rows), Lookup(RowSource(U), rows)
        results = Batches(best_unseen, *lookups, V, n, width=len(V)).results()
        return _listed("query", wanted, self.item_ids_[offered], *map(np.concatenate, zip(*results, strict=True)))

    def _are_swapped(self, users: np.ndarray, items: np.ndarray) -> bool:
        return bool((self._items.positions(users) >= 0).any() and (self._users.positions(items) >= 0).any())

    def _offered(self, allow: Any, block: Any) -> Any:
        """What picks the items that may be listed."""
        if allow is None and block is None:
            return slice(None)
        may = np.full(len(self.item_ids_), allow is None)
        for name, ids in (("allow", allow), ("block", block)):
            found = self._items.positions(as_list([] if ids is None else ids))
            if len(found) and (found < 0).all():
                warnings.warn(f"The model knows none of the items in `{name}`", stacklevel=3)
            may[found[found >= 0]] = name == "allow"
        return np.flatnonzero(may)

    def _lookups(self, positions: Any) -> list[Lookup]:
        """The parts of the users' terms."""
        return [Lookup(RowSource(kept_of(self, name)), positions) for name in ("user_factors_", "user_biases_")]

    def _scorer(self, keep_seen: bool = False) -> Shared:
        bounds = (-np.inf, np.inf) if self.feedback == "implicit" else (self._summary.low, self._summary.high)
        return Shared(lambda _: ItemScorer(self._item_side, self.mean_, self.item_counts_, bounds, keep_seen))

    def _with_news(
        self,
        rated: scipy.sparse.csr_array,
        wanted: np.ndarray,
        users: np.ndarray,
        items: np.ndarray,
        values: np.ndarray,
    ) -> tuple[scipy.sparse.csr_array, np.ndarray]:
        """The rated entries with the new ones merged in, and the rows that have changed."""
        self._check_values(values.min(initial=0), values.max(initial=0))
        if len(pd.unique(wanted)) < len(wanted):
            raise ValueError("With ratings, each user may be named only once")
        rows, cols = Names(wanted).positions(users), self._items.positions(items)
        known = (rows >= 0) & (cols >= 0)
        if len(values) and (rows < 0).all():
            warnings.warn("None of the ratings is by one of these users", stacklevel=3)
        if unknown := np.count_nonzero((rows >= 0) & (cols < 0)):
            warnings.warn(
                f"{unknown:,} ratings are of items that the model does not know, and say nothing", stacklevel=3
            )
        updated = merged(rated, rows[known], cols[known], values[known], rated.shape, self._duplicates == "sum")
        return updated, np.unique(rows[known])

    def _solved(self, rated: scipy.sparse.csr_array, factors: np.ndarray, biases: np.ndarray, gram: Any) -> np.ndarray:
        """The exact terms of some users given the items' terms, or of items given the users': one small system of
        equations for each. Only implicit feedback reads the factors' Gram matrix."""
        k = factors.shape[1]
        terms = np.zeros((rated.shape[0], k + 1))
        least = self.reg_ if self.feedback == "implicit" else min(self.reg_ * self._summary.spread, self.bias_reg_)
        for n in range(len(terms)):
            others, values = (array[rated.indptr[n] : rated.indptr[n + 1]] for array in (rated.indices, rated.data))
            V = factors[others]
            if self.feedback == "implicit":
                extra = self.alpha_ * confidence(self._summary.typical, values)
                system, sums = gram + (V.T * extra) @ V + self.reg_ * np.eye(k), (1 + extra) * (values > 0) @ V
            else:
                V = np.c_[V, np.ones(len(V))]
                penalties = np.diag([self.reg_ * self._summary.spread] * k + [self.bias_reg_])
                system, sums = V.T @ V + penalties, (values - self.mean_ - biases[others]) @ V
            is_definite = least > _DEFINITE * np.trace(system)
            terms[n, : len(sums)] = np.linalg.solve(system, sums) if is_definite else np.linalg.lstsq(system, sums)[0]
        return terms

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in self._CACHES}

    @property
    def _summary(self) -> Summary:
        return Summary(*self.value_summary_.tolist())

    @cached_property
    def _item_side(self) -> np.ndarray:
        terms = np.c_[self.item_factors_, self.item_biases_]
        return biased_product(terms[:0], terms, self.mean_)[1]

    @cached_property
    def _item_gram(self) -> np.ndarray:
        V = self.item_factors_.astype(float, copy=False)
        return V.T @ V

    @cached_property
    def _directions(self) -> np.ndarray:
        lengths = np.linalg.norm(self.item_factors_, axis=1, keepdims=True)
        return self.item_factors_ / np.where(lengths > 1e-12 * lengths.max(), lengths, np.inf)
