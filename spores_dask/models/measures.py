"""How well a model's lists, or its predicted values, meet cells that were held out. Only totals come to the client.

A *scorer* holds the columns' side of a model. Its `best(terms, seen, n)` gives the lists of some rows and their scores,
and its `values(terms, rows, cols)` the predictions for some of their cells.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from ..solvers.kept import KeptRows
from .batches import Batches, Lookup, Shared

PLACES = 10  # of the lists by which models are scored and tuned
_NOTHING_HELD = "There are no held-out entries to measure by"


class Hits(NamedTuple):
    """The measures of the lists of the rows that have held-out cells. The first three are means."""

    precision: float
    recall: float
    ndcg: float
    coverage: float  # the share of the columns that are in some list, if that was asked for


def hits(
    scorer: Shared,
    terms: Sequence[Lookup],
    seen: Lookup,
    held: Lookup,
    places: int,
    width: int,
    *,
    renumbered: np.ndarray | None = None,
    lists_held: bool = False,
    covering: bool = False,
) -> Hits:
    """Measures the rows' lists among `width` columns.

    Args:
        renumbered: The position in `held` of each of the model's columns, or -1. By default they are the same.
        lists_held: Whether a held-out cell may be listed although it was seen.
        covering: Whether to find the coverage, for which the columns that each batch lists come to the client.
    """
    arguments = scorer, renumbered, places, lists_held, covering, held, seen, *terms
    sums, listed = zip(*Batches(_hit_totals, *arguments, width=width).results(), strict=True)
    rows, *totals = np.sum(sums, axis=0)
    if not rows:
        raise ValueError(_NOTHING_HELD)
    precision, recall, ndcg = (float(total / rows) for total in totals)
    return Hits(precision, recall, ndcg, len(np.unique(np.concatenate(listed))) / width if covering else np.nan)


def _hit_totals(
    scorer: Any,
    renumbered: np.ndarray | None,
    places: int,
    lists_held: bool,
    covering: bool,
    held: Any,
    seen: Any,
    *terms: np.ndarray,
) -> tuple[tuple[float, ...], np.ndarray]:
    """The number of rows with held-out cells and the sums of their measures, and if `covering` the listed columns."""
    if not len(rows := np.flatnonzero(np.diff(held.indptr))):
        return (0, 0, 0, 0), rows
    held, seen = held[rows], KeptRows.pattern_of(seen[rows])
    seen = seen > KeptRows.pattern_of(held) if lists_held else seen
    lists = scorer.best(np.column_stack([part[rows] for part in terms]), seen, places)[0]
    listed = np.unique(lists[lists >= 0]) if covering else np.empty(0, np.int64)
    lists = lists if renumbered is None else np.where(lists < 0, -1, renumbered[lists])
    found, wanted = _are_held(lists, held), np.diff(held.indptr)
    gains = gains_of(min(places, max(wanted.max(), found.shape[1])))
    ideal = gains.cumsum()[np.minimum(wanted, places) - 1]
    counts = found.sum(axis=1)
    ndcg = (found @ gains[: found.shape[1]] / ideal).sum()
    return (len(rows), counts.sum() / places, (counts / wanted).sum(), ndcg), listed


def gains_of(places: int) -> np.ndarray:
    """What a held-out cell gains in each place of a list."""
    return 1 / np.log2(np.arange(places) + 2)


def _are_held(lists: np.ndarray, held: scipy.sparse.csr_array) -> np.ndarray:
    """Whether each place of each row's list is one of its held-out cells. A column of -1 never is."""
    rows, cols = held.tocoo().coords
    width = np.int64(held.shape[1])
    cells, listed = np.sort(rows * width + cols), np.arange(len(lists))[:, None] * width + lists
    return (cells.take(cells.searchsorted(listed), mode="clip") == listed) & (lists >= 0)


def rms_error(scorer: Shared, terms: Sequence[Lookup], held: Lookup, renumbered: np.ndarray | None = None) -> float:
    """The root of the mean squared error. `renumbered` has the model's column for each of `held`'s, or -1."""
    count, total = np.sum(Batches(_error_totals, scorer, renumbered, held, *terms).results(), axis=0)
    if not count:
        raise ValueError(_NOTHING_HELD)
    return float(np.sqrt(total / count))


def _error_totals(scorer: Any, renumbered: np.ndarray | None, held: Any, *terms: np.ndarray) -> tuple[int, float]:
    cells = held.tocoo()
    cols = cells.col if renumbered is None else renumbered[cells.col]
    return cells.nnz, np.square(scorer.values(np.column_stack(terms), cells.row, cols) - cells.data, dtype=float).sum()
