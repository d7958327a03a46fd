"""Splits entries into those to train on and those to hold out."""

import numbers
import os
from typing import Any

import numpy as np
import scipy.sparse
from dask.array.core import Array
from sklearn.utils.validation import check_random_state

from ..io.arrays import as_rows, asarray
from ..io.tables import is_frame
from ..io.triplets import Triplets
from ..models.entries import repeated_entries, split_entries
from .frame_splits import split_frame

_WAYS = ("entry", "user", "time")


def split(
    data: Any,
    test_size: float = 0.2,
    by: str = "entry",
    *,
    time: Any = None,
    columns: Any = None,
    random_state: Any = 0,
) -> tuple[Any, Any]:
    """`(train, test)`, each of the kind of `data`. A matrix keeps its shape, and Dask's data stays lazy.

    Args:
        data: A data frame of users, items and perhaps more, `read_triplets`' result, or a matrix.
        test_size: The share to hold out. A matrix's entries are each drawn with this chance.
        by: "entry" draws among all cells. "user" draws that share of each user's, and leaves each user at least one.
            Repeats of a cell stay together in both. "time" holds out the latest lines of a data frame.
        time: The column of times: numbers, dates, or text in ISO 8601. By default the one named so.
        columns: A data frame's user and item, where their names do not tell.
        random_state: Seeds the draw.
    """
    if by not in _WAYS:
        raise ValueError(f"by must be one of {', '.join(_WAYS)}, not {by!r}")
    if not (isinstance(test_size, numbers.Real) and 0 < test_size < 1):
        raise ValueError(f"test_size must be a share between 0 and 1, not {test_size!r}")
    if time is not None and by != "time":
        raise ValueError("time has no effect without by='time'")
    if isinstance(data, str | os.PathLike):
        raise TypeError("split takes data, not a path. Read it with read_triplets, or as a data frame.")
    share, seed = float(test_size), int(check_random_state(random_state).randint(2**31))
    if is_frame(data):
        return split_frame(data, share, by, time, columns, seed)
    if by == "time":
        raise ValueError("A matrix has no times. Split a data frame that has them.")
    if isinstance(data, tuple):
        train, test = (Triplets(matrix, *data[1:]) for matrix in split(data[0], share, by, random_state=random_state))
        return train, test
    if (X := asarray(data)).ndim != 2:
        raise ValueError(f"split needs a matrix, not an array of shape {X.shape}")
    train, test = split_entries(X, share, seed, by == "user")
    if isinstance(data, Array):
        return train, test
    if (entries := repeated_entries(data)) is None:
        return as_rows(train), as_rows(test)
    # Repeats stay as they are, since only the model knows whether to add them up.
    rows, cols = as_rows(test).tocoo().coords
    width = np.int64(X.shape[1])
    held = np.isin(entries.row * width + entries.col, rows * width + cols)
    train, test = (
        scipy.sparse.coo_array((entries.data[side], (entries.row[side], entries.col[side])), X.shape)
        for side in (~held, held)
    )
    return train, test
