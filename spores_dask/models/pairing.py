"""Pairs the rows of X with those of the series beside it: by position, and never against an index."""

import itertools
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.core import Array

from .joins import Join


def in_step(X: Any, **vectors: Any) -> list[Any]:
    """The arguments, with Dask's frames and series computed so that their rows still match. Its default shuffle on one
    machine, which a merge or a sort uses, gives them in another order each time."""
    if isinstance(X, Join):
        facts, *others = in_step(X.facts, **vectors)
        return [Join(facts, X.tables), *others]
    values = {"X": X, **vectors}
    if lazy := {name: value for name, value in values.items() if hasattr(type(value), "to_dask_array")}:
        with dask.config.set({"dataframe.shuffle.method": "tasks"}):
            values.update(zip(lazy, dask.persist(*lazy.values()), strict=True))
    check_order(**values)
    return list(values.values())


def lazy_pairs(**values: Any) -> list[Array]:
    """Arrays, series and single values as Dask arrays of one shape, in the same chunks. None leaves its workers."""
    arrays = []
    for value in in_step(None, **values)[1:]:
        array = value.map_partitions(np.asarray) if hasattr(type(value), "to_dask_array") else value
        if not isinstance(array, Array):
            array = da.from_array(np.asarray(array), chunks=-1, name=False)
        arrays.append(array.compute_chunk_sizes() if np.isnan(array.shape).any() else array)
    if all(array.ndim == 1 and array.size != 1 for array in arrays) and len({array.size for array in arrays}) > 1:
        lengths = " and ".join(f"{array.size:,}" for array in arrays)
        raise ValueError(f"{' and '.join(values)} must be equally long, but have lengths {lengths}")
    arrays = da.broadcast_arrays(*arrays)
    chunks = max(arrays, key=lambda array: array.npartitions).chunks
    return [array.rechunk(chunks) for array in arrays]


def check_order(**values: Any) -> None:
    """Raises if two of the frames and series share labels of their index, but not at the same positions."""
    indexed = [name for name, value in values.items() if hasattr(type(value), "loc")]
    for leader, other in itertools.combinations(indexed, 2):
        if _have_equal_parts(values[leader], values[other]):
            continue
        first, second = dask.compute(values[leader].index, values[other].index)
        if len(first) != len(second) or first.equals(second) or (_counts_lines(first) and _counts_lines(second)):
            continue
        if not (shared := first.to_flat_index().isin(second.to_flat_index())).any():
            continue
        if shared.all() and second.is_unique:
            series, frame = (
                f"{name}.compute()" if dask.is_dask_collection(values[name]) else name for name in (other, leader)
            )
            by_index = f"To pair by index, give `{series}.loc[{frame}.index]`."
        else:
            by_index = "The indexes cannot pair them, since some labels are repeated or are in only one."
        raise ValueError(
            f"{leader} and {other} have labels of their index in common, but in another order. {by_index} "
            f"To pair by position, give `np.asarray({other})`."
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
