"""Tables of users, items and values, and the way from a user's own ids to positions."""

import unicodedata
import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import dask
import numpy as np
import pandas as pd
import scipy.sparse
from dask.array.core import Array

from ..io.arrays import asarray
from ..io.columns import choose
from ..io.files import ReadOptions, load
from ..io.ids import checked
from ..io.tables import column_of, frame_table, is_frame
from ..io.triplets import Triplets
from ..solvers.internals import is_sparse
from .entries import as_ratings


def is_matrix(table: Any) -> bool:
    return isinstance(table, Array) or is_sparse(table)


def as_triplets(table: Any, columns: Any, duplicates: str) -> tuple[Triplets, bool]:
    """The triplets of a data frame, a file, `read_triplets`' result, or a sparse matrix, whose ids are its positions.
    It also returns whether the table has values."""
    if is_matrix(table):
        table = Triplets(table, *(np.arange(n) for n in table.shape[:2])) if table.ndim == 2 else None
    if isinstance(table, tuple) and len(table) == 3 and hasattr(table[0], "shape"):
        users, items = (checked(ids, noun)[0] for ids, noun in zip(table[1:], ("row_ids", "col_ids"), strict=True))
        if table[0].shape != (len(users), len(items)):
            raise ValueError(f"A matrix of shape {table[0].shape} cannot have {len(users):,} and {len(items):,} ids")
        return Triplets(asarray(table[0] if duplicates == "sum" else as_ratings(table[0])), users, items), True
    if table is None or isinstance(table, np.ndarray):
        raise TypeError("Give a data frame of users, items and values, a file of them, or a sparse matrix")
    try:
        loaded = load(table, "auto", ReadOptions(columns, duplicates=duplicates))
        matrix, *ids = loaded.triplets()
    except ValueError as error:
        error.add_note(
            "The table needs a column of users and one of items. If it takes an argument of the reader, such as "
            "`format` or `encoding`, give that to `read_triplets`, and pass its result in place of the table."
        )
        raise
    if duplicates != "sum":
        matrix = as_ratings(matrix)  # a stored matrix may have been written with its sums
    if is_frame(table):  # a file cannot tell "7" from 7, but a frame can
        layout = frame_table(table)
        for axis, n in enumerate(choose(layout, columns)[:2]):
            if n in layout.texts and ids[axis].dtype.kind == "i":
                ids[axis] = ids[axis].astype(str)
            elif n not in layout.texts and ids[axis].dtype.kind != "i":
                message = f"Ids such as {ids[axis][0]} are neither int64 nor text. They are kept, and listed, as text."
                warnings.warn(message, stacklevel=1)
    return Triplets(matrix, *ids), loaded.has_values


def chosen_names(table: Any, columns: Any) -> list[str]:
    """The names of the columns that are read from a data frame that has names."""
    layout = frame_table(table) if is_frame(table) else None
    return [layout.names[n] for n in choose(layout, columns)] if layout and layout.names else []


def as_list(ids: Any) -> np.ndarray:
    """One id or several. NumPy would make text of the numbers in a list that also has text."""
    if isinstance(ids, Mapping) and any(map(pd.api.types.is_list_like, ids.values())):
        raise TypeError(
            "This dict holds lists. Give the list of ids, or `list(...)` of the dict if its keys are the ids."
        )
    if is_frame(ids) and getattr(ids, "ndim", 2) == 1:  # a Dask series
        ids = ids.compute()
    if is_frame(ids):
        if len(ids.columns) != 1:
            raise TypeError(f"Ids are one column, and this data frame has {len(ids.columns)}. Give the column of ids.")
        ids = column_of(dask.compute(ids)[0], 0).to_pandas()
    if isinstance(ids, np.ndarray | pd.Series | pd.Index | Array):
        return np.asarray(ids).reshape(-1)
    return pd.Index(list(ids) if pd.api.types.is_list_like(ids) else [ids], tupleize_cols=False).to_numpy()


class Names:
    """The ids of one axis. 7 and "7" are the same id, as they are in a file."""

    def __init__(self, ids: np.ndarray) -> None:
        self.ids, self._whole = ids, ids.dtype.kind in "iu"

    def positions(self, wanted: np.ndarray) -> np.ndarray:
        """The position of each id, or -1 for an id that is not known."""
        if self._whole and wanted.dtype.kind in "iuf":
            return self._index.get_indexer(wanted)
        return self._texts.get_indexer(_composed(wanted) if self._composes else pd.Index(_spelled(wanted), object))

    def extended(self, more: np.ndarray) -> "Names":
        if not len(new := more[self.positions(more) < 0]):
            return self
        if self._whole and all(
            text == str(int(text)) if text.lstrip("-").isdecimal() else False for text in _spelled(new)
        ):
            return Names(np.concatenate([self.ids, new.astype(np.int64)]))
        return Names(checked(_spelled(self.ids) + _spelled(new), "The ids")[0])

    @property
    def are_positions(self) -> bool:
        return self._whole and np.array_equal(self.ids, np.arange(len(self.ids)))

    @cached_property
    def _index(self) -> pd.Index:
        return _hashed(pd.Index(self.ids))

    @cached_property
    def _texts(self) -> pd.Index:
        return _hashed(_composed(self.ids) if self._composes else pd.Index(_spelled(self.ids), object))

    @cached_property
    def _composes(self) -> bool:
        """Whether Unicode's two forms of a text are one id. A saved model may have learned them as two."""
        return _composed(self.ids).is_unique


def _hashed(index: pd.Index) -> pd.Index:
    """The index with its hash table. pandas fills that at the first lookup, and other threads may see half of it."""
    index.get_indexer(index[:1].repeat(2))
    return index


def _spelled(ids: np.ndarray) -> list[str]:
    listed = pd.Index(ids).tolist() if ids.dtype.kind == "M" else ids.tolist()
    listed = (
        [label.decode() if isinstance(label, bytes) else label for label in listed]
        if ids.dtype.kind in "OS"
        else listed
    )
    return [str(int(label) if isinstance(label, float) and label.is_integer() else label) for label in listed]


def _composed(ids: np.ndarray) -> pd.Index:
    return pd.Index([unicodedata.normalize("NFC", text) for text in _spelled(ids)], object)


def merged(
    old: scipy.sparse.csr_array,
    rows: np.ndarray,
    cols: np.ndarray,
    values: np.ndarray,
    shape: tuple[int, int],
    add: bool,
) -> scipy.sparse.csr_array:
    """The matrix with new entries. A new value is added to its cell's, or else replaces it. Zeros stay stored."""
    cells = old.tocoo()
    width = np.int64(shape[1])
    stays = slice(None) if add else ~np.isin(cells.row * width + cells.col, rows * width + cols)
    data, *coords = (
        np.concatenate([a[stays], b]) for a, b in zip((cells.data, *cells.coords), (values, rows, cols), strict=True)
    )
    return scipy.sparse.coo_array((data, tuple(coords)), shape).tocsr()
