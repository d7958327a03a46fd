"""What a fitted recommender answers, by the user's own ids."""

import warnings
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.utils.validation import check_is_fitted

from ..io.columns import choose
from ..io.tables import column_of, frame_table
from ..solvers.kept import Gathered, KeptRows, kept_of
from .als import biased_product
from .entries import Summary
from .feedback import confidence
from .intake import Intake
from .interactions import Names, as_list, merged
from .pairing import check_order
from .ranking import best_unseen, check_count, most_popular

_BATCH = 2**16  # cells that are predicted at once
_SHRINKAGE = 5  # users: an item with so few has half its similarity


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

    def predict(self, users: Any, items: Any = None) -> np.ndarray:
        """Predicts each pair: the rating within the range of the fit's, or for implicit feedback a score to rank by.

        One id on either side goes with all on the other. An id that the model does not know has no factors or bias.
        A pandas frame of the pairs may stand for both.
        """
        check_is_fitted(self, "item_ids_")
        if items is None:
            if not isinstance(users, pd.DataFrame):
                raise TypeError("predict takes users and items, or a pandas frame of both")
            places = choose(frame_table(users), self._columns_in(users))[:2]
            users, items = (column_of(users, n).to_pandas() for n in places)
        check_order(users=users, items=items)
        users, items = as_list(users), as_list(items)
        rows, cols = self._users.positions(users), self._items.positions(items)
        if len(rows) != len(cols) and 1 not in (len(rows), len(cols)):
            raise ValueError(f"users and items must be equally long, but have lengths {len(rows):,} and {len(cols):,}")
        if (rows < 0).all() and (cols < 0).all() and self._are_swapped(users, items):
            raise ValueError("The model knows these users only as items, and these items only as users. Swap them.")
        for noun, positions in (("users", rows), ("items", cols)):
            if len(positions) > 10 and (positions < 0).all():
                warnings.warn(f"The model knows none of these {noun}, and predicts them as new.", stacklevel=2)
        rows, cols = np.broadcast_arrays(rows, cols)
        parts = (slice(start, start + _BATCH) for start in range(0, max(1, len(rows)), _BATCH))
        return self._within_range(np.concatenate([self._values(self._terms(rows[part]), cols[part]) for part in parts]))

    def recommend(
        self,
        users: Any = None,
        n: int = 10,
        *,
        ratings: Any = None,
        allow: Any = None,
        block: Any = None,
        keep_seen: bool = False,
    ) -> pd.DataFrame:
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
        """
        check_is_fitted(self, "item_ids_")
        check_count(n)
        wanted = as_list([] if users is None else users)
        news = None if ratings is None else self._news(ratings, wanted)
        if users is None:
            wanted = self.user_ids_ if news is None else pd.unique(news[0])
        positions = self._users.positions(wanted)
        terms, rated = self._terms(positions), self._rated(positions)
        if news is not None:
            rated, changed = self._with_news(rated, wanted, *news)
            terms[changed] = self._solved(rated[changed])
        offered, cold = self._offered(allow, block), np.flatnonzero(np.diff(rated.indptr) == 0)
        seen = scipy.sparse.csr_array(rated.shape) if keep_seen else KeptRows.pattern_of(rated)
        V, seen = self._item_side[offered], seen if isinstance(offered, slice) else seen[:, offered]
        U = biased_product(terms, terms[:0], self.mean_)[0]
        columns, scores = best_unseen(self.optimize, seen, U, V, n)
        if len(cold):
            popular = most_popular(seen[cold[:1]], self.item_counts_[offered], n)[0]
            order = np.argsort(-(predicted := V[popular] @ U[cold[0]]), kind="stable")
            columns[cold], scores[cold] = popular[order], predicted[order]
        return self._listed("user", wanted, offered, columns, self._within_range(scores))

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
        found = best_unseen(self.optimize, itself[:, offered], U, (V * trust[:, None])[offered], n)
        return self._listed("query", wanted, offered, *found)

    def _are_swapped(self, users: np.ndarray, items: np.ndarray) -> bool:
        return bool((self._items.positions(users) >= 0).any() and (self._users.positions(items) >= 0).any())

    def _listed(
        self, name: str, wanted: np.ndarray, offered: Any, columns: np.ndarray, scores: np.ndarray
    ) -> pd.DataFrame:
        filled = columns >= 0
        askers, items = np.repeat(wanted, filled.sum(axis=1)), self.item_ids_[offered][columns[filled]]
        askers, items = (ids.astype(object) if ids.dtype.kind == "T" else ids for ids in (askers, items))
        return pd.DataFrame({name: askers, "item": items, "score": scores[filled]})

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

    def _terms(self, positions: np.ndarray) -> np.ndarray:
        terms = np.column_stack([kept_of(self, name).take(positions) for name in ("user_factors_", "user_biases_")])
        return terms * (positions >= 0)[:, None]

    def _values(self, terms: np.ndarray, cols: np.ndarray) -> np.ndarray:
        V = np.column_stack([self.item_factors_[cols], self.item_biases_[cols]]) * (cols >= 0)[:, None]
        return np.einsum("ik,ik->i", *biased_product(terms, V, self.mean_))

    def _within_range(self, scores: np.ndarray) -> np.ndarray:
        return scores if self.feedback == "implicit" else scores.clip(self._summary.low, self._summary.high)

    def _rated(self, positions: np.ndarray) -> scipy.sparse.csr_array:
        known, counts = self._ratings[positions[positions >= 0]], np.zeros(len(positions) + 1, np.int64)
        counts[1:][positions >= 0] = np.diff(known.indptr)
        return scipy.sparse.csr_array((known.data, known.indices, counts.cumsum()), (len(positions), known.shape[1]))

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

    def _solved(self, rated: scipy.sparse.csr_array) -> np.ndarray:
        """The exact terms of some users: one small system of equations for each."""
        k = self.item_factors_.shape[1]
        terms = np.zeros((rated.shape[0], k + 1))
        for n in range(len(terms)):
            items, values = (array[rated.indptr[n] : rated.indptr[n + 1]] for array in (rated.indices, rated.data))
            V = self.item_factors_[items]
            if self.feedback == "implicit":
                extra = self.alpha_ * confidence(self._summary.typical, values)
                system, sums = (
                    self._item_gram + (V.T * extra) @ V + self.reg_ * np.eye(k),
                    (1 + extra) * (values > 0) @ V,
                )
            else:
                V = np.c_[V, np.ones(len(V))]
                penalties = np.diag([self.reg_ * self._summary.spread] * k + [self.bias_reg_])
                system, sums = V.T @ V + penalties, (values - self.mean_ - self.item_biases_[items]) @ V
            terms[n, : len(sums)] = np.linalg.lstsq(system, sums)[0]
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
        return self.item_factors_.T @ self.item_factors_

    @cached_property
    def _directions(self) -> np.ndarray:
        lengths = np.linalg.norm(self.item_factors_, axis=1, keepdims=True)
        return self.item_factors_ / np.where(lengths > 1e-12 * lengths.max(), lengths, np.inf)
