"""A recommender that works by the user's own ids, and chooses its own regularisation."""

from typing import Any, Self

import numpy as np
import scipy.sparse
from dask.array.core import Array
from sklearn.utils.validation import check_is_fitted, check_random_state

from ..io.arrays import as_float, as_rows, asarray, is_in_memory, lazy_rows
from ..io.triplets import Triplets
from ..solvers.internals import current_client
from ..solvers.kept import Kept, KeptRows, kept_of
from ..solvers.runners import place
from .als import ALS
from .base import all_or_nothing
from .batches import Lookup, RowSource
from .entries import Summary, summary_of
from .feedback import Hyperparameters, HyperparameterSearch, counts_of, fitted, prepared
from .interactions import Names, chosen_names, merged
from .measures import PLACES, Hits, hits, rms_error
from .serving import Serving

_RATINGS = ("indptr", "indices", "data")
_UNSWEPT = 0.01  # of the entries: so many may be added before all factors are fitted again
_MOST_SOLVED = 500  # entries of one update, beyond which sweeps take less time than solving their rows one by one
_ROUNDS = 2  # over the users and items of a small update


class Recommender(Serving):
    """Matrix factorization by alternating least squares. Users and items go by the ids that the table gives them.

    Args:
        feedback: "implicit" learns which items a user will have, and ranks them. Values add confidence, by their
            logarithm. "explicit" predicts ratings on any scale, zero included, with a mean and biases.
        n_components: The rank. With 0, only popularity or the biases are left.
        reg: The weight of the squared factors in the loss, in which ratings have a standard deviation of 1. "auto"
            here and in the next two is chosen on a fifth of the entries; `choice_` says what was chosen, and
            `trials_` lists all that was tried.
        alpha: For implicit feedback, the confidence that a typical value adds.
        bias_reg: For explicit feedback, the weight of the squared biases.
        columns: A table's user, item and any value, where their names do not tell.
        max_iter: The sweeps of each fit.
        dtype: In which the factors are stored and multiplied. "auto" is float32 for implicit feedback, else float64.
        optimize: False runs the same source on stock Dask.
        verbose: Shows the progress of the last fit.
        random_state: Seeds the first factors and the validation split.
    """

    _needed = (
        *("user_ids_", "item_ids_", "user_factors_", "item_factors_", "user_biases_", "item_biases_", "item_counts_"),
        *("mean_", "value_summary_", "reg_", "alpha_", "bias_reg_", "popularity_"),
    )
    popularity_: float
    n_unswept_ = 0  # the entries that were added since all factors were last fitted

    def __init__(
        self,
        feedback: str = "implicit",
        n_components: int = 32,
        *,
        reg: float | str = "auto",
        alpha: float | str = "auto",
        bias_reg: float | str = "auto",
        columns: Any = None,
        max_iter: int = 15,
        dtype: Any = "auto",
        optimize: bool = True,
        verbose: bool = False,
        random_state: Any = 0,
    ) -> None:
        self.dtype = dtype
        self.feedback, self.n_components, self.columns = feedback, n_components, columns
        self.reg, self.alpha, self.bias_reg = reg, alpha, bias_reg
        self.max_iter, self.optimize, self.verbose, self.random_state = max_iter, optimize, verbose, random_state

    @all_or_nothing
    def fit(self, table: Any, y: Any = None) -> Self:
        """Fits the model. `table` is a data frame or a file of users, items and perhaps values, `read_triplets`'
        result, or a sparse matrix, whose ids are then its positions. A pandas frame's values may also come as `y`.

        Repeated counts are added up, and repeated ratings averaged.
        """
        self._check_choice("feedback", ("implicit", "explicit"))
        self._check("n_components", whole=True)
        self._check("max_iter", 1, whole=True)
        given = {name: setting for name in ("reg", "alpha", "bias_reg") if (setting := getattr(self, name)) != "auto"}
        for name in given:
            self._check(name)
        triplets = self._triplets(table, y, reset=True)
        X, summary = self._entries(triplets.matrix)
        if self.feedback == "explicit" and not summary.spread:
            raise ValueError(
                f"Every value is {summary.low:g}, so there are no ratings to learn. Use feedback='implicit'."
            )
        seed = int(check_random_state(self.random_state).randint(2**31))
        values = prepared(X, self.feedback, summary)
        search = HyperparameterSearch(
            self._als(seed), values, summary, {name: float(value) for name, value in given.items()}, seed
        )
        settings = search.best()
        choice = self._described(settings, search, given)
        self._learn(self._als(seed, self.verbose), triplets, X, values, summary, settings)
        self.column_names_ = np.array(
            chosen_names(table, self.columns if y is None or self.columns is None else self.columns[:2]), str
        )
        fields = [(name, float) for name in (*Hyperparameters._fields, "score")]
        self.choice_, self.trials_ = (
            choice,
            np.array([(*settings, score) for score, settings in search.trials.values()], fields),
        )
        return self

    @all_or_nothing
    def update(self, table: Any, y: Any = None) -> Self:
        """Adds entries, which may have new users and items, and goes on from the present factors and settings.

        A new count is added to its cell's, and a new rating replaces the old. They are joined on the client. A few
        entries change only their own users and items. All factors are fitted again once a hundredth is new.
        """
        check_is_fitted(self, "item_ids_")
        news = self._triplets(table, y)
        cells = as_rows(news.matrix).astype(float).tocoo()
        if not cells.nnz:
            raise ValueError("There are no entries to fit")
        self._check_values(cells.data.min(), cells.data.max())
        users, items = self._users.extended(news.row_ids), self._items.extended(news.col_ids)
        rows, cols = users.positions(news.row_ids)[cells.row], items.positions(news.col_ids)[cells.col]
        shape = len(users.ids), len(items.ids)
        ratings = merged(self._all_ratings(), rows, cols, cells.data, shape, self._duplicates == "sum")
        values = ratings.data  # whose spread and typical value stay, since they are the settings' units
        summary = self._summary._replace(size=len(values), low=values.min(), high=values.max(), mean=values.mean())
        if cells.nnz > min(_MOST_SOLVED, _UNSWEPT * len(values) - self.n_unswept_):
            self._sweep_again(Triplets(asarray(ratings), users.ids, items.ids), summary)
            return self
        self._solve_again(ratings, np.unique(rows), np.unique(cols))
        self._forget_caches()
        self._ratings, self.user_ids_, self.item_ids_ = ratings, users.ids, items.ids
        self._users, self._items = users, items
        self.value_summary_, self.n_unswept_ = np.array(summary), self.n_unswept_ + cells.nnz
        return self

    def score(self, table: Any, y: Any = None) -> float:
        """The score on held-out entries: NDCG@10 for implicit feedback, and minus the RMSE for explicit."""
        check_is_fitted(self, "item_ids_")
        test = self._triplets(table, y)
        return self._hits(test, PLACES).ndcg if self.feedback == "implicit" else -self._rmse(test)

    def _solve_again(self, ratings: scipy.sparse.csr_array, rows: np.ndarray, cols: np.ndarray) -> None:
        """Solves some users and items in turn, and the users last. The others stay as they are."""
        sides = []
        for noun, count, at, rated in (
            ("user", ratings.shape[0], rows, ratings[rows]),
            ("item", ratings.shape[1], cols, ratings[:, cols].T.tocsr()),
        ):
            factors, biases = getattr(self, f"{noun}_factors_"), getattr(self, f"{noun}_biases_")
            added = 0, count - len(factors)
            sides.append((at, rated, np.pad(factors, (added, (0, 0))), np.pad(biases, added)))
        for side in (*(0, 1) * _ROUNDS, 0):
            (at, rated, factors, biases), (_, _, others, their_biases) = sides[side], sides[1 - side]
            gram = others.T @ others if self.feedback == "implicit" else None
            terms = self._solved(rated, others, their_biases, gram)
            factors[at], biases[at] = terms[:, :-1], terms[:, -1]
        (*_, self.user_factors_, self.user_biases_), (*_, self.item_factors_, self.item_biases_) = sides
        self.item_counts_ = np.bincount(ratings.indices, minlength=ratings.shape[1]).astype(np.int64, copy=False)
        if self.feedback == "implicit":
            self.item_biases_ = self.popularity_ * self.item_counts_ / ratings.shape[0]

    def _sweep_again(self, data: Triplets, summary: Summary) -> None:
        """Fits all factors, from the present ones."""
        model, random = self._als(0, self.verbose).set_params(warm_start=True), np.random.default_rng(0)
        X, shape, unit = place(data.matrix), data.matrix.shape, self._unit(summary)
        for side, noun, count in zip(("row", "col"), ("user", "item"), shape, strict=True):
            factors, biases = getattr(self, f"{noun}_factors_") / unit**0.5, getattr(self, f"{noun}_biases_") / unit
            fresh = 0.01 * abs(factors).max(initial=0) * random.random((count - len(factors), factors.shape[1]))
            setattr(model, f"{side}_factors_", np.vstack([factors, fresh]))
            setattr(model, f"{side}_biases_", np.pad(biases, (0, len(fresh))))
        model.n_features_in_ = shape[1]
        settings = Hyperparameters(self.reg_, self.alpha_, self.bias_reg_, self.popularity_)
        self._learn(model, data, X, prepared(X, self.feedback, summary), summary, settings)

    def _forget_caches(self) -> None:
        for name in self._CACHES:
            self.__dict__.pop(name, None)

    @property
    def _auto_dtype(self) -> type:  # type: ignore[override]
        return np.float32 if self.feedback == "implicit" else np.float64

    def _all_ratings(self) -> scipy.sparse.csr_array:
        return self._ratings.whole() if isinstance(self._ratings, KeptRows) else self._ratings

    def _rmse(self, test: Triplets) -> float:
        rows, cols = self._positions(test.row_ids, test.col_ids)
        held = RowSource.of_entries(test.matrix).filled_rows()
        return rms_error(self._scorer(), self._lookups(rows[held.positions]), held, cols)

    def _hits(self, test: Triplets, places: int, covering: bool = False) -> Hits:
        held = RowSource.of_entries(test.matrix).filled_rows()
        rows, cols = self._users.positions(test.row_ids[held.positions]), Names(test.col_ids).positions(self.item_ids_)
        rated = Lookup(RowSource(self._ratings), rows)
        return hits(
            self._scorer(), self._lookups(rows), rated, held, places, len(cols), renumbered=cols, covering=covering
        )

    def _entries(self, matrix: Array) -> tuple[Array, Summary]:
        summary = summary_of(X := place(as_float(matrix)))
        self._check_values(summary.low, summary.high)
        return X, summary

    def _als(self, seed: int, verbose: bool = False) -> ALS:
        model = ALS(self.n_components, self.feedback, penalty="plain", biases=self.feedback == "explicit", tol=0)
        model._runner, model.dtype = self._runner, self._dtype
        return model.set_params(max_iter=self.max_iter, optimize=self.optimize, verbose=verbose, random_state=seed)

    def _learn(
        self, model: ALS, data: Triplets, X: Array, values: Array, summary: Summary, settings: Hyperparameters
    ) -> None:
        """Fits to the `values` that were prepared from X, which is the data's matrix where the fit runs."""
        (m, n), counts = X.shape, counts_of(X)
        unit, implicit = self._unit(summary), self.feedback == "implicit"
        learned = list(map(Kept, (np.empty((m, 0)), np.empty((n, 0)), np.zeros(m), settings.popularity * counts / m)))
        if self.n_components or not implicit:
            fitted(model, values, settings)
            learned[:2] = (kept_of(model, f"{side}_factors_").scaled(unit**0.5) for side in ("row", "col"))
        if not implicit:
            learned[2:] = (kept_of(model, f"{side}_biases_").scaled(unit) for side in ("row", "col"))
        if current_client() is None:
            ratings = as_rows(X)
        elif is_in_memory(data.matrix):
            ratings = as_rows(data.matrix).astype(float, copy=False)
        else:
            ratings = KeptRows(n, *lazy_rows(X, with_values=True))
        self._forget_caches()
        self._ratings, self.user_ids_, self.item_ids_ = ratings, data.row_ids, data.col_ids
        self.user_factors_, self.user_biases_ = learned[::2]
        self.item_factors_, self.item_biases_ = (kept.whole() for kept in learned[1::2])
        self.mean_ = 0.0 if implicit else summary.mean
        self.item_counts_, self.value_summary_ = counts.astype(np.int64), np.array(summary)
        self.reg_, self.alpha_, self.bias_reg_, self.popularity_ = settings
        self.loss_history_ = getattr(model, "loss_history_", np.empty(0))
        self.n_iter_, self.n_unswept_ = len(self.loss_history_), 0

    def _unit(self, summary: Summary) -> float:
        """The unit of the values that ALS is given."""
        return 1.0 if self.feedback == "implicit" else summary.spread

    def _described(self, settings: Hyperparameters, search: HyperparameterSearch, given: dict[str, Any]) -> str:
        names = ["reg", search.other, *["popularity"] * search.implicit]
        listed = ", ".join(f"{name}={getattr(settings, name):.3g}" for name in names)
        if not search.trials:
            cause = (
                ""
                if given.keys() >= {*names[:2]} or not self.n_components
                else ": there are too few entries to choose by"
            )
            return f"Took {listed}{cause}."
        best = max(score for score, _ in search.trials.values())
        measure = f"NDCG@{PLACES}" if search.implicit else "RMSE"
        return (
            f"Chose {listed}, the best of {len(search.trials)} fits: {measure} {abs(best):.4g} on "
            f"{search.held_count:,} held-out entries."
        )

    def _stored(self) -> dict[str, Any]:
        return super()._stored() | {f"ratings_{name}": getattr(self._ratings, name) for name in _RATINGS}

    def _restore(self, arrays: dict[str, np.ndarray]) -> None:
        super()._restore(arrays)
        shape = len(self.user_ids_), len(self.item_ids_)
        if shape != (kept_of(self, "user_factors_").shape[0], len(self.item_factors_)):
            raise ValueError("its ids and its factors differ in number")
        self._ratings = KeptRows.restored(shape, *(arrays[f"ratings_{name}"] for name in _RATINGS))
