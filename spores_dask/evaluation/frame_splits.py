"""Splits the lines of a data frame. A Dask frame gets the split of one in memory, and only counts leave its workers.

Each line gets a *key*, which is its cell's lot or its time, and the held-out lines are those on one side of a bound.
"""

import itertools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import dask
import numpy as np
import pandas as pd

from ..io.columns import NUMBER, choose, positions
from ..io.tables import Table, column_of, frame_table
from ..models.entries import held_out, lots

_SAMPLES = 256  # of each part's keys, between which the bound is sought
Call = Callable[..., Any]  # calls a function on its arguments, at once or as a task


def split_frame(frame: Any, share: float, by: str, time: Any, columns: Any, seed: int) -> tuple[Any, Any]:
    """The lines to train on, and those that are held out."""
    lazy = dask.is_dask_collection(frame)
    frame = frame.persist() if lazy else frame
    table = frame_table(frame)
    wanted = [time_column(table, time)] if by == "time" else choose(table, columns)[:2]
    call, parts = (_later, frame.to_delayed()) if lazy else (operator.call, [frame])
    found = [[call(_column, part, n, by) for part in parts] for n in wanted]
    masks = (
        _latest(call, found[0], share) if by == "time" else _drawn(call, found[0], found[1], share, seed, by == "user")
    )
    masks = list(dask.persist(*masks)) if lazy else masks
    held, lines = np.sum(dask.compute(*(call(_counted, mask) for mask in masks)), axis=0)
    if held in (0, lines):
        raise ValueError(f"This split of {lines:,} lines by {by} leaves none to {'train on' if held else 'hold out'}")
    sides = ([call(_filtered, *pair, side) for pair in zip(parts, masks, strict=True)] for side in (False, True))
    if not lazy:
        (train,), (test,) = sides
        return train, test
    import dask.dataframe as dd

    train, test = (dd.from_delayed(side, frame._meta) for side in sides)
    return train, test


def time_column(table: Table, time: Any) -> int:
    if time is not None:
        return positions(table, [time])[0]
    found = [
        n for n, name in enumerate(table.names or ()) if re.search(r"(?i)(^|\W|_)(time(stamp)?|date(time)?|ts)$", name)
    ]
    if len(found) != 1:
        raise ValueError(f"Cannot tell which of the columns {table.names} is the time. Give `time`.")
    return found[0]


def _later(function: Callable[..., Any], *arguments: Any) -> Any:
    return dask.delayed(function)(*arguments)


def _column(part: Any, n: int, by: str) -> pd.Series:
    if (column := column_of(part, n).to_pandas()).isna().any():
        raise ValueError(f"Some lines lack {'a time' if by == 'time' else 'a user or an item'}")
    return column


def _counted(mask: np.ndarray) -> tuple[int, int]:
    return int(mask.sum()), len(mask)


def _filtered(part: Any, held: np.ndarray, side: bool) -> Any:
    return part[held == side] if isinstance(part, pd.DataFrame) else part.filter(held == side)


class _Cut(NamedTuple):
    """The key at some rank among all keys."""

    key: Any
    below: int  # keys that are smaller
    equal: int
    size: int  # of all keys


def _cut_at(call: Call, keys: Sequence[Any], rank: Callable[[int], int]) -> Any:
    """The `_Cut` at the rank `rank(size)`, from 0. Only the keys between two samples that enclose it are gathered."""
    keys = [call(np.sort, part) for part in keys]
    span = call(_enclosing, rank, *(call(_sample, part) for part in keys))
    return call(_cut_within, rank, *(call(_within, part, span) for part in keys))


def _sample(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some of the sorted keys, with the first and the last, and their positions."""
    places = np.unique(np.linspace(0, len(keys) - 1, min(len(keys), _SAMPLES)).round().astype(np.int64))
    return keys[places], places


def _enclosing(rank: Callable[[int], int], *samples: tuple[np.ndarray, np.ndarray]) -> tuple[Any, Any]:
    if not (samples := tuple(sample for sample in samples if len(sample[0]))):
        raise ValueError("The data frame has no lines to split")
    wanted = rank(sum(int(places[-1]) + 1 for _, places in samples))
    candidates = np.unique(np.concatenate([keys for keys, _ in samples]))
    most_below = sum(np.append(places, places[-1] + 1)[keys.searchsorted(candidates)] for keys, places in samples)
    least_up_to = sum(np.append(0, places + 1)[keys.searchsorted(candidates, "right")] for keys, places in samples)
    return candidates[most_below <= wanted][-1], candidates[least_up_to > wanted][0]


def _within(keys: np.ndarray, span: tuple[Any, Any]) -> tuple[int, int, np.ndarray, np.ndarray]:
    """The number of all keys, that of those below the span, and the different keys within it with their counts."""
    low, high = (int(keys.searchsorted(span[0])), int(keys.searchsorted(span[1], "right"))) if len(keys) else (0, 0)
    return len(keys), low, *np.unique(keys[low:high], return_counts=True)


def _cut_within(rank: Callable[[int], int], *parts: tuple[int, int, np.ndarray, np.ndarray]) -> _Cut:
    sizes, belows, keys, counts = zip(*(part for part in parts if part[0]), strict=True)
    distinct, places = np.unique(np.concatenate(keys), return_inverse=True)
    totals = np.bincount(places, np.concatenate(counts)).astype(np.int64)
    ends = sum(belows) + totals.cumsum()
    at = ends.searchsorted(rank(sum(sizes)), "right")
    return _Cut(distinct[at], int(ends[at] - totals[at]), int(totals[at]), sum(sizes))


def _latest(call: Call, times: Sequence[Any], share: float) -> list[Any]:
    """For each part, a mask of the latest lines. Lines of one moment stay together."""
    numeric = call(all, [call(_spells_numbers, part) for part in times])
    moments = [call(_moments, part, numeric) for part in times]
    cut = _cut_at(call, moments, lambda size: min(int(size - share * size), size - 1))
    return [call(_are_late, part, cut, share) for part in moments]


def _spells_numbers(times: pd.Series) -> bool:
    return times.dtype.kind in "iufM" or bool(times.astype(str).str.fullmatch(NUMBER.pattern).all())


def _moments(times: pd.Series, numeric: bool) -> np.ndarray:
    if times.dtype.kind not in "iufM":
        try:
            texts = times.astype(str)
            times = pd.to_numeric(texts) if numeric else pd.to_datetime(texts, format="ISO8601", utc=True)
        except ValueError:
            raise ValueError(
                f"Times such as {times[0]!r} must be numbers, dates, or text as in 2024-01-31 13:00"
            ) from None
    return (times.dt.tz_convert(None) if isinstance(times.dtype, pd.DatetimeTZDtype) else times).to_numpy()


def _are_late(moments: np.ndarray, cut: _Cut, share: float) -> np.ndarray:
    """Holds out the cut's own moment too if that comes closer to the share, and leaves lines on both sides."""
    if not len(moments):
        return np.zeros(0, bool)
    later, wanted = cut.size - cut.below - cut.equal, share * cut.size
    if cut.below and (not later or abs(later + cut.equal - wanted) <= abs(later - wanted)):
        return moments >= cut.key
    return moments > cut.key


def _drawn(call: Call, users: Sequence[Any], items: Sequence[Any], share: float, seed: int, by_user: bool) -> list[Any]:
    """For each part, a mask of the lines whose cells are drawn."""
    parts = list(zip(_numbered(call, users), _numbered(call, items), strict=True))
    groups = _by_user(call, [call(_distinct_cells, *part) for part in parts])
    if by_user:
        bounds = call(_merged_bounds, *(call(_bounds_of_users, cells, share, seed) for cells in groups))
    else:
        keys = [call(_lots_of, cells, seed) for cells in groups]
        bounds = call(_bound_of_all, _cut_at(call, keys, lambda size: min(round(share * size), size - 1)), share)
    return [call(_are_drawn, *part, bounds, seed) for part in parts]


def _numbered(call: Call, ids: Sequence[Any]) -> list[Any]:
    """For each part, the position of each line's id among all the different ids in order."""
    local = [call(pd.Series.factorize, part) for part in ids]
    tables = call(_ranks, *(call(operator.getitem, part, 1) for part in local))
    return [call(_renumbered, part, call(operator.getitem, tables, n)) for n, part in enumerate(local)]


def _ranks(*distinct: pd.Index) -> list[np.ndarray]:
    filled = [pd.Series(ids) for ids in distinct if len(ids)] or [pd.Series(distinct[0])]
    ranks = pd.concat(filled, ignore_index=True).factorize(sort=True)[0]
    return np.split(ranks, list(itertools.accumulate(map(len, distinct[:-1]))))


def _renumbered(factorized: tuple[np.ndarray, pd.Index], table: np.ndarray) -> np.ndarray:
    return table[factorized[0]]


def _distinct_cells(rows: np.ndarray, cols: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame({"row": rows, "col": cols}).drop_duplicates()


def _by_user(call: Call, cells: list[Any]) -> list[Any]:
    """The different cells of all parts, in groups that have all of their users' cells."""
    if len(cells) == 1:
        return cells
    import dask.dataframe as dd

    table = dd.from_delayed(cells, _distinct_cells(np.empty(0, np.intp), np.empty(0, np.intp)))
    groups = table.shuffle("row", ignore_index=True, shuffle_method="tasks").to_delayed()
    return [call(pd.DataFrame.drop_duplicates, group) for group in groups]


def _lots_of(cells: pd.DataFrame, seed: int) -> np.ndarray:
    return lots(cells["row"].to_numpy(), cells["col"].to_numpy(), seed)


def _bound_of_all(cut: _Cut, share: float) -> float:
    """The least lot that stays."""
    return np.inf if round(share * cut.size) == cut.size else float(cut.key)


def _bounds_of_users(cells: pd.DataFrame, share: float, seed: int) -> pd.Series:
    """Each user's least lot that stays. Every user keeps a cell."""
    staying = cells[~held_out(cells["row"].to_numpy(), cells["col"].to_numpy(), share, seed, by_row=True)]
    return pd.Series(_lots_of(staying, seed)).groupby(staying["row"].to_numpy()).min()


def _merged_bounds(*bounds: pd.Series) -> np.ndarray:
    merged = np.empty(sum(map(len, bounds)))
    for part in bounds:
        merged[part.index.to_numpy(np.intp)] = part.to_numpy()
    return merged


def _are_drawn(rows: np.ndarray, cols: np.ndarray, bounds: np.ndarray | float, seed: int) -> np.ndarray:
    return lots(rows, cols, seed) < (bounds[rows] if isinstance(bounds, np.ndarray) else bounds)
