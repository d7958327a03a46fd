"""Splits entries into those to train on and those to hold out."""

import numbers
import os
import re
from typing import Any

import dask
import numpy as np
import pandas as pd
import scipy.sparse
from dask.array.core import Array
from sklearn.utils.validation import check_random_state

from ..io.arrays import as_rows, asarray
from ..io.columns import NUMBER, choose, positions
from ..io.tables import Table, column_of, frame_table, is_frame
from ..io.triplets import Triplets
from ..models.entries import held_out, lots, repeated_entries, split_entries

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
    """`(train, test)`, each of the kind of `data`. A matrix keeps its shape, and a Dask array stays lazy.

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
        return _split_frame(data, share, by, time, columns, seed)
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


def _split_frame(frame: Any, share: float, by: str, time: Any, columns: Any, seed: int) -> tuple[Any, Any]:
    """Splits a data frame into training and test rows. Only the ids, or the times, come to the client."""
    lazy = dask.is_dask_collection(frame)
    frame = frame.persist() if lazy else frame
    table = frame_table(frame)
    wanted = [time_column(table, time)] if by == "time" else choose(table, columns)[:2]
    parts = (
        [_picked(frame, wanted)]
        if not lazy
        else dask.compute(*(dask.delayed(_picked)(partition, wanted) for partition in frame.to_delayed()))
    )
    found = [pd.concat(pieces, ignore_index=True) for pieces in zip(*parts, strict=True)]
    if any(column.isna().any() for column in found):
        raise ValueError(f"Some lines lack {'a time' if by == 'time' else 'a user or an item'}")
    held = _latest(found[0], share) if by == "time" else _drawn(found[0], found[1], share, seed, by == "user")
    if held.all() or not held.any():
        raise ValueError(
            f"This split of {len(held):,} lines by {by} leaves none to {'train on' if held.any() else 'hold out'}"
        )
    if not lazy:
        return _filtered(frame, ~held), _filtered(frame, held)
    import dask.dataframe as dd

    masks = np.split(held, np.cumsum([len(part[0]) for part in parts[:-1]], dtype=int))
    train, test = (
        dd.from_delayed(
            [dask.delayed(_filtered)(part, mask == side) for part, mask in zip(frame.to_delayed(), masks, strict=True)],
            frame._meta,
        )
        for side in (False, True)
    )
    return train, test


def _picked(frame: Any, wanted: Any) -> list[pd.Series]:
    return [column_of(frame, n).to_pandas() for n in wanted]


def _filtered(frame: Any, mask: np.ndarray) -> Any:
    return frame[mask] if isinstance(frame, pd.DataFrame) else frame.filter(mask)


def time_column(table: Table, time: Any) -> int:
    if time is not None:
        return positions(table, [time])[0]
    found = [
        n for n, name in enumerate(table.names or ()) if re.search(r"(?i)(^|\W|_)(time(stamp)?|date(time)?|ts)$", name)
    ]
    if len(found) != 1:
        raise ValueError(f"Cannot tell which of the columns {table.names} is the time. Give `time`.")
    return found[0]


def _latest(times: pd.Series, share: float) -> np.ndarray:
    """A mask of the latest lines. Lines of one moment stay together."""
    if times.dtype.kind not in "iufM":
        try:
            texts = times.astype(str)
            numeric = texts.str.fullmatch(NUMBER.pattern).all()
            times = pd.to_numeric(texts) if numeric else pd.to_datetime(texts, format="ISO8601", utc=True)
        except ValueError:
            raise ValueError(
                f"Times such as {times[0]!r} must be numbers, dates, or text as in 2024-01-31 13:00"
            ) from None
    moments = times.factorize(sort=True)[0]
    later = len(times) - np.bincount(moments).cumsum()  # than each moment
    return moments > abs(later[:-1] - share * len(times)).argmin() if len(later) > 1 else moments > 0


def _drawn(users: pd.Series, items: pd.Series, share: float, seed: int, by_user: bool) -> np.ndarray:
    rows, cols = (ids.factorize(sort=True)[0] for ids in (users, items))
    _, firsts, cells = np.unique(rows * (cols.max(initial=0) + 1) + cols, return_index=True, return_inverse=True)
    rows, cols = rows[firsts], cols[firsts]
    if by_user:
        return held_out(rows, cols, share, seed, by_row=True)[cells]
    return (lots(rows, cols, seed).argsort().argsort() < round(share * len(rows)))[cells]
