"""How well lists of columns, or predicted values, meet cells that were held out."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

PLACES = 10  # of the lists by which models are scored and tuned


class Hits(NamedTuple):
    """The held-out cells that were recommended, for the rows that have held-out cells."""

    found: np.ndarray  # whether each place of each list is such a cell
    wanted: np.ndarray  # how many each row has
    places: int  # that were asked for. A small catalogue fills fewer.

    def precision(self) -> float:
        return float(self.found.sum(axis=1).mean() / self.places)

    def recall(self) -> float:
        return float((self.found.sum(axis=1) / self.wanted).mean())

    def ndcg(self) -> float:
        gains = 1 / np.log2(np.arange(min(self.places, max(self.wanted.max(), self.found.shape[1]))) + 2)
        ideal = gains.cumsum()[np.minimum(self.wanted, self.places) - 1]
        return float((self.found @ gains[: self.found.shape[1]] / ideal).mean())


def rows_with_entries(held: scipy.sparse.csr_array) -> np.ndarray:
    if not held.nnz:
        raise ValueError("There are no held-out entries to measure by")
    return np.flatnonzero(np.diff(held.indptr))


def hits(lists: np.ndarray, held: scipy.sparse.csr_array, places: int) -> Hits:
    """The held-out cells that are in the lists. `held` has a row for each list. A column of -1 is never a hit."""
    rows, cols = held.tocoo().coords
    width = np.int64(held.shape[1])
    found = np.isin(np.arange(len(lists))[:, None] * width + lists, rows * width + cols) & (lists >= 0)
    return Hits(found, np.diff(held.indptr), places)


def root_mean_square(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(errors))))
