"""Pairs the rows of X with those of the series beside it: by position, and never against an index."""

from typing import Any

import dask
import numpy as np


def in_step(X: Any, *vectors: Any) -> list[Any]:
    """The arguments, with Dask's frames and series computed so that their rows still match. Its default shuffle on one
    machine, which a merge or a sort uses, gives them in another order each time."""
    values = [X, *vectors]
    if lazy := [n for n, value in enumerate(values) if hasattr(type(value), "to_dask_array")]:
        with dask.config.set({"dataframe.shuffle.method": "tasks"}):
            for n, value in zip(lazy, dask.persist(*(values[n] for n in lazy)), strict=True):
                values[n] = value
    check_order(*values)
    return values


def check_order(*values: Any) -> None:
    """Raises if two of the frames and series share labels of their index, but not at the same positions."""
    indexed = [value for value in values if hasattr(type(value), "loc")]
    for other in indexed[1:]:
        if _have_equal_parts(indexed[0], other):
            continue
        first, second = dask.compute(indexed[0].index, other.index)
        if len(first) != len(second) or first.equals(second) or (_counts_lines(first) and _counts_lines(second)):
            continue
        if first.to_flat_index().isin(second.to_flat_index()).any():
            raise ValueError(
                "The frames and series of this call have labels of their index in common, but in another order, so "
                "their rows can be paired in two ways. To pair by index, give `y.loc[X.index]`, or sort each by its "
                "index. To pair by position, give `np.asarray(y)`. The same goes for any other series."
            )


def _have_equal_parts(first: Any, second: Any) -> bool:
    """Whether two of Dask's frames have the same index in each partition, which their workers can tell."""
    if not (dask.is_dask_collection(first) and dask.is_dask_collection(second)):
        return False
    if first.npartitions != second.npartitions:
        return False
    pairs = zip(first.to_delayed(), second.to_delayed(), strict=True)
    return all(dask.compute(*(dask.delayed(_have_equal_index)(*pair) for pair in pairs)))


def _have_equal_index(first: Any, second: Any) -> bool:
    return bool(first.index.equals(second.index))


def _counts_lines(index: Any) -> bool:
    """Whether the index counts from 0, perhaps anew for each partition or file, and so says no more than a position."""
    if index.dtype.kind not in "iu":
        return False
    labels = np.asarray(index)
    return bool(((labels == 0) | (np.diff(labels, prepend=-1) == 1)).all())
