"""Takes positions out of users' chunks. A selection is *split* off each chunk that holds some of it, then *merged*.

Several axes may be *tied*: their positions are then the coordinates of points. The points lie along the first of
those axes, and the others get length 1.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import sparse

from .chunks import coo, is_sparse, ordered_coo, to_numpy
from .entries import canonical, keys


class Split(NamedTuple):
    places: np.ndarray  # among the positions that were asked for, in order
    values: Any


def checked(size: int, *blocks: Any) -> np.ndarray:
    """An index as positions from 0. Dask's own gather answers one that is out of range with some other item."""
    index = np.concatenate([to_numpy(block).ravel() for block in blocks])
    if (outside := index[(index < -size) | (index >= size)]).size:
        raise IndexError(f"index {outside[0]} is out of bounds for an axis with size {size}")
    index = index.astype(np.int64)
    return np.where(index < 0, index + size, index)


def true_cells(mask: Any) -> np.ndarray:
    """The positions in a block of a 1-d mask."""
    if isinstance(mask, sparse.COO) and not mask.fill_value:
        return np.sort(mask.coords[0][mask.data]).astype(np.int64)
    return np.flatnonzero(to_numpy(mask))


def sliced(chunk: Any, axis: int, positions: range) -> Any:
    if is_sparse(chunk):
        return split(chunk, (axis,), (0,), np.arange(positions.start, positions.stop, positions.step)).values
    stop = positions.stop if positions.stop >= 0 else None
    return chunk[(*[slice(None)] * axis, slice(positions.start, stop, positions.step))]


def split(chunk: Any, axes: Sequence[int], starts: Sequence[int], *positions: np.ndarray) -> Split:
    """`starts` are the chunk's own first positions along the axes."""
    local = np.stack(positions) - np.array(starts)[:, None]
    places = np.flatnonzero(((local >= 0) & (local < np.array(chunk.shape)[list(axes), None])).all(axis=0))
    local = local[:, places]
    if not is_sparse(chunk):
        chunk = np.asarray(chunk) if isinstance(chunk, np.matrix) else chunk
        values = np.moveaxis(np.moveaxis(chunk, axes, range(len(axes)))[tuple(local)], 0, axes[0])
        return Split(places, np.expand_dims(values, tuple(axes[1:])))
    if scipy.sparse.issparse(chunk) and chunk.ndim == 2 and chunk.format == ("csr", "csc")[axes[0]]:
        lines = chunk[:, local[0]] if axes[0] else chunk[local[0]]
        chunk, local[0] = lines, np.arange(len(places))
    return Split(places, _from_entries(ordered_coo(chunk), list(axes), local))


def merge(axis: int, *splits: Split) -> Any:
    pieces = [piece for places, piece in splits if len(places)]
    if len(pieces) == 1:
        return pieces[0]
    places = np.concatenate([own.places for own in splits])
    fills = [piece.fill_value for piece in pieces if is_sparse(piece)]
    if len(fills) < len(pieces) or len(np.unique(fills)) > 1:
        joined = np.concatenate([to_numpy(piece) if is_sparse(piece) else piece for piece in pieces], axis)
        if any(isinstance(piece, np.ma.MaskedArray) for piece in pieces):
            joined = np.ma.concatenate(pieces, axis)
        return joined.take(_inverse(places), axis)
    shape = tuple(len(places) if n == axis else size for n, size in enumerate(pieces[0].shape))
    coords, data = np.concatenate([p.coords for p in pieces], 1, dtype=np.int64), np.concatenate([p.data for p in pieces])
    firsts = np.cumsum([0, *(piece.shape[axis] for piece in pieces)])[:-1]
    coords[axis] += np.repeat(firsts, [piece.nnz for piece in pieces])
    return _from_entries(coo(coords, data, shape, fills[0]), [axis], _inverse(places)[None])


def _inverse(order: np.ndarray) -> np.ndarray:
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return inverse


def _from_entries(chunk: sparse.COO, axes: list[int], positions: np.ndarray) -> sparse.COO:
    count, sizes = positions.shape[1], [chunk.shape[axis] for axis in axes]
    if axes == [0]:  # the entries are sorted by rows, so no pass over them is needed
        rows = chunk.coords[0]
        places, entries = _matches(rows, positions[0].astype(rows.dtype) if sizes[0] <= np.iinfo(rows.dtype).max else positions[0])
    else:
        order = np.argsort(wanted := keys(positions, sizes, count), kind="stable")
        entries, found = _matches(wanted[order], keys([chunk.coords[axis] for axis in axes], sizes, chunk.nnz))
        places = order[found]
    coords = chunk.coords.take(entries, axis=1).astype(np.int64, copy=False)
    coords[axes[1:]], coords[axes[0]] = 0, places
    shape = tuple(count if axis == axes[0] else 1 if axis in axes else n for axis, n in enumerate(chunk.shape))
    data = chunk.data[entries]
    if axes != [0]:
        coords, data = canonical(coords, data, tuple((0, n) for n in shape))[:2]
    return coo(coords, data, shape, chunk.fill_value)


def _matches(ordered: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair of equal values, as its place in `wanted` and in `ordered`."""
    low = ordered.searchsorted(wanted)
    counts = ordered.searchsorted(wanted, "right") - low
    shifts = np.repeat(low - (np.cumsum(counts) - counts), counts)
    return np.repeat(np.arange(len(wanted)), counts), shifts + np.arange(len(shifts))


def first_equals(values: Sequence[Any], among: Sequence[Any]) -> np.ndarray:
    """For each value, its rank among the distinct ones of `among`, or -1 if it equals none of them."""
    own, others = (np.concatenate([to_numpy(block).ravel() for block in blocks]) for blocks in (values, among))
    distinct = np.unique(others)
    ranks = np.minimum(distinct.searchsorted(own), len(distinct) - 1)
    return np.where(distinct[ranks] == own, ranks, -1)
