"""How a recommender fits each kind of feedback: the values that ALS is given, the settings to try, and their score."""

import itertools
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import dask
import numpy as np
from dask.array.core import Array

from ..exceptions import PoorFitWarning
from ..solvers.internals import to_coo
from ..solvers.kept import KeptRows
from ..solvers.runners import place
from .als import ALS
from .batches import Batches, Lookup, RowSource, gathered
from .entries import INNER, Summary, split_entries, with_values
from .factors import FactorScorer
from .measures import PLACES, gains_of
from .ranking import places_of
from .spectrum import leading

USUAL = {"alpha": 10.0, "bias_reg": 3.0, "popularity": 1.0}
_VALIDATION = 0.2  # of the entries
_FEWEST = 50  # held-out entries by which anything is chosen
_MOST_USERS, _MOST_ENTRIES = 10_000, 10**6  # that a score is taken from
_RUNGS = range(-2, 27)  # of reg: rung n is `2**(-n / 2)` of the value at which the factors vanish
_USUAL_RUNG = {"implicit": 5, "explicit": 2}
_GRIDS = {
    "alpha": (0.15, 0.6, 2.5, 10.0, 40.0, 160.0),
    "bias_reg": (0.01, 0.1, 0.5, 1.0, 2.0, 3.0, 5.0, 10.0, 25.0, 100.0),
}
_POPULARITIES = (0.05, 1.0, 3.0)


class Hyperparameters(NamedTuple):
    reg: float
    alpha: float
    bias_reg: float
    popularity: float  # the weight of an item's share of the users, in an implicit score


def confidence(typical: float, values: np.ndarray) -> np.ndarray:
    """The confidence in each count: 1 for a typical count on any scale, and not much more for a huge one."""
    return np.log2(1 + values / typical)


def standardized(summary: Summary, ratings: Any) -> Any:
    """The ratings in standard deviations, so that no scale matters, and from 1 up, since to ALS a zero is
    unobserved."""
    return (ratings - summary.low) / summary.spread + 1


def prepared(X: Array, feedback: str, summary: Summary) -> Array:
    transform = partial(confidence, summary.typical) if feedback == "implicit" else partial(standardized, summary)
    return place(with_values(X, transform))


def fitted(model: ALS, X: Array, settings: Hyperparameters) -> ALS:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PoorFitWarning)  # the factors may rightly vanish
        return model.set_params(reg=settings.reg, alpha=settings.alpha, bias_reg=settings.bias_reg).fit(X)


def _strength(alpha: float, values: np.ndarray) -> np.ndarray:
    return (1 + alpha * values) * (values > 0)


def vanishing_reg(model: ALS, X: Array, mean: float, alpha: float) -> float:
    """The largest singular value of the loss's slope at zero factors, which no larger penalty lets grow."""
    transform = partial(_strength, alpha) if model.feedback == "implicit" else partial(np.add, -mean)
    slope, n = place(with_values(X, transform)), X.shape[1]
    runner, random = model._runner(model.optimize), np.random.RandomState(0)
    (top,), *_ = leading(runner, slope, 1, np.zeros(n), np.ones(n), 1e-3, random)
    return float(f"{top:.3g}") or 1.0  # rounded, so that the order of a sum decides nothing


class HyperparameterSearch:
    """Chooses the settings that are not given, by fits to four fifths of the entries."""

    def __init__(self, model: ALS, X: Array, summary: Summary, given: dict[str, float], seed: int) -> None:
        self.model, self.whole, self.given, self.seed = model, X, given, seed
        self.implicit, self.spread = model.feedback == "implicit", summary.spread
        self.mean = 0.0 if self.implicit else standardized(summary, summary.mean)
        self.share = min(_VALIDATION, _MOST_ENTRIES / summary.size)
        self.trials: dict[tuple[int, float], tuple[float, Hyperparameters]] = {}
        self.other = "alpha" if self.implicit else "bias_reg"  # the setting that is searched beside reg
        self._vanishing = cache(lambda alpha: vanishing_reg(model, self.X, self.mean, alpha))

    def best(self) -> Hyperparameters:
        rung, usual = _USUAL_RUNG[self.model.feedback], USUAL | self.given
        factored = bool(self.model.n_components)
        rungs = _RUNGS if factored and "reg" not in self.given else range(rung, rung + 1)
        grid = (
            _GRIDS[self.other]
            if self.other not in self.given and (factored or not self.implicit)
            else (usual[self.other],)
        )
        value, popularity = usual[self.other], usual["popularity"]
        if (len(rungs) > 1 or len(grid) > 1) and self._hold_out():
            self._descend(rungs[4 * self.implicit + 2 :: 2] or rungs, value)
            rung, value = self._climb(rungs, grid)
            popularity = self.trials[rung, value][1].popularity
        # A rating's noise is the same however many there are, but the weight of implicit entries adds up.
        whole = partial(vanishing_reg, self.model, self.whole, self.mean)
        return self._settings(rung, value, whole if self.implicit or not self.trials else self._vanishing)._replace(
            popularity=popularity
        )

    def _hold_out(self) -> bool:
        shown, held = split_entries(self.whole, self.share, self.seed + INNER)
        self.X, self.held = place(shown), place(held)
        self.held_count, self.rows = _sampled_rows(self.held, self.seed)
        if self.held_count < _FEWEST:
            return False
        if self.implicit:
            self.shares = counts_of(self.X) / self.X.shape[0]
            self._seen, self._held = (Lookup(RowSource.of_entries(X), self.rows) for X in (self.X, self.held))
        return True

    def _descend(self, rungs: range, value: float) -> None:
        """Tries the rungs down from a penalty that is too large. The scores may be level for some rungs before they
        rise."""
        for rung in rungs:
            score = self._score(rung, value)
            if score < (best := self.trials[self._leader()][0]) - 0.02 * abs(best):
                break

    def _climb(self, rungs: range, grid: tuple[float, ...]) -> tuple[int, float]:
        leader = None
        while leader != (leader := self._leader()):
            rung, at = leader[0], grid.index(leader[1])
            # With a larger alpha the best penalty is a smaller share of the vanishing one.
            for by_rung, by_value in ((1, 0), (-1, 0), (self.implicit, 1), (-self.implicit, -1)):
                next_rung = rung + by_rung if rung + by_rung in rungs else rung
                if 0 <= at + by_value < len(grid):
                    self._score(next_rung, grid[at + by_value])
        return leader

    def _leader(self) -> tuple[int, float]:
        """The trial with the best score. Of scores that are equal but for rounding, the first."""
        return max(self.trials, key=lambda trial: float(f"{self.trials[trial][0]:.5g}"))

    def _settings(self, rung: int, value: float, vanishing: Callable[[float], float]) -> Hyperparameters:
        chosen = USUAL | self.given | {self.other: value}
        if "reg" not in chosen:
            chosen["reg"] = vanishing(chosen["alpha"]) * 2 ** (-rung / 2) if self.model.n_components else 0.0
        return Hyperparameters(**chosen)

    def _score(self, rung: int, value: float) -> float:
        if (rung, value) not in self.trials:
            model = fitted(self.model, self.X, settings := self._settings(rung, value, self._vanishing))
            if self.implicit:
                ndcg, popularity = max(zip(self._ndcgs(model), _POPULARITIES, strict=True))
                self.trials[rung, value] = ndcg, settings._replace(popularity=popularity)
            else:
                self.trials[rung, value] = -self.spread * model._rmse(self.held), settings
        return self.trials[rung, value][0]

    def _ndcgs(self, model: ALS) -> list[float]:
        """The score with each of the popularities."""
        arguments = model._scorer(ranks=False), self.shares, self._seen, self._held, *model._lookups(self.rows)
        totals = Batches(_ndcg_totals, *arguments, width=len(self.shares)).results()
        return (np.sum(totals, axis=0) / len(self.rows)).tolist()


def _ndcg_totals(scorer: FactorScorer, shares: np.ndarray, seen: Any, held: Any, factors: np.ndarray) -> list[float]:
    (rows, cols), seen = held.tocoo().coords, KeptRows.pattern_of(seen)
    U, V = (np.pad(side, ((0, 0), (0, 1)), constant_values=1) for side in (factors, scorer.V))
    gains = np.append(gains_of(PLACES), 0)
    ideal, totals = gains.cumsum()[np.minimum(np.diff(held.indptr), PLACES) - 1][rows], []
    for popularity in _POPULARITIES:
        V[:, -1] = popularity * shares
        totals.append((gains[places_of(seen, U, V, rows, cols, PLACES)] / ideal).sum())
    return totals


def _sampled_rows(held: Array, seed: int) -> tuple[int, np.ndarray]:
    """The number of held-out entries, and some of the rows that have any."""
    blocks = held.to_delayed(optimize_graph=False)
    tops = itertools.accumulate(held.chunks[0], initial=0)
    found = [
        dask.delayed(_rows_of_entries)(chunk, top) for row, top in zip(blocks, tops, strict=False) for chunk in row
    ]
    return gathered(dask.delayed(_sample)(seed, *found))[0]


def _rows_of_entries(chunk: Any, top: int) -> np.ndarray:
    return to_coo(chunk).coords[0].astype(np.int64) + top


def _sample(seed: int, *parts: np.ndarray) -> tuple[int, np.ndarray]:
    rows = np.concatenate(parts)
    return len(rows), np.sort(np.random.default_rng(seed).permutation(np.unique(rows))[:_MOST_USERS])


def counts_of(X: Array) -> np.ndarray:
    """The number of each column's stored entries."""
    return ALS._runner(optimize=True).compute(_column_sums, place(with_values(X, np.ones_like)))


def _column_sums(X: Array) -> Array:
    return X.sum(axis=0)
