"""Takes positions out of users' chunks. A selection is *split* off each chunk that holds some of it, then *merged*.

Several axes may be *tied*: their positions are then the coordinates of points. The points lie along the first of
those axes, and the others get length 1.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import sparse

from ..compat.machine_code import jit
from .boxes import extents
from .chunks import coo, is_sparse, known_to_be_ordered, ordered_coo, to_numpy, usable
from .entries import canonical, chunk_row_starts, keys, row_starts
from .program import Box

_FEW = 32  # rows, which are found by bisection
_MANY = 10_000  # entries, whose copying repays compiling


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


def assigned(shape: tuple[int, ...], dropped: tuple[int, ...], value: Any) -> np.ndarray:
    """The cells that a value is assigned to, as they will be."""
    cells = np.empty([n for axis, n in enumerate(shape) if axis not in dropped], value.dtype)
    cells[...] = to_numpy(value)
    return cells.reshape(shape)


def marked(shape: tuple[int], _: None, index: Any) -> np.ndarray:
    """A block's index as a mask. Dask puts the positions that belong to other blocks past its end."""
    index, cells = to_numpy(index), np.zeros(shape, bool)
    cells[index if index.dtype == bool else index[index < len(cells)]] = True
    return cells


def by_dense(index: Callable[..., Any], /, chunk: Any, *indices: Any, **keywords: Any) -> Any:
    """Dask's own indexing, which takes no sparse mask."""
    chunk = ordered_coo(chunk) if isinstance(chunk, sparse.GCXS) else chunk
    return index(chunk, *(to_numpy(part) if is_sparse(part) else part for part in indices), **keywords)


def filtered(axes: Sequence[int], chunk: Any, *masks: np.ndarray) -> Any:
    for axis, mask in zip(axes, masks, strict=True):
        positions = np.flatnonzero(mask)
        is_coo = isinstance(chunk, sparse.COO)
        chunk = _from_entries(chunk, [axis], positions[None]) if is_coo else chunk[(*[slice(None)] * axis, positions)]
    return chunk


def raveled(shape: tuple[int, ...], windows: Sequence[tuple[int, int]], *chunks: Any) -> np.ndarray:
    """The values that masks keep. Chunks of values and of masks alternate, and a window counts the cells of each."""
    pieces = []
    for (low, high), values, mask in zip(windows, chunks[::2], chunks[1::2], strict=True):
        cells = keys(mask.coords, mask.shape, mask.nnz) if is_sparse(mask) else np.flatnonzero(mask)
        cells = cells[(cells >= low) & (cells < high)]
        if is_sparse(values):
            places, entries = _matches(keys(values.coords, values.shape, values.nnz), cells)
            pieces.append(np.zeros(len(cells), values.dtype))
            pieces[-1][places] = values.data[entries]
        else:
            pieces.append(values.ravel()[cells])
    return np.concatenate(pieces).reshape(shape)


def sliced(box: Box, axis: int, positions: range, chunk: Any) -> Any:
    """The part of a chunk that a slice takes. `box` is where the chunk lies in its array."""
    if is_sparse(chunk):
        return split(
            box, (axis,), slice(None), chunk, np.arange(positions.start, positions.stop, positions.step)
        ).values
    start, stop = positions.start - box[axis][0], positions.stop - box[axis][0]
    return _as_declared(chunk, box)[(*[slice(None)] * axis, slice(start, stop if stop >= 0 else None, positions.step))]


def split(box: Box, axes: Sequence[int], window: slice, chunk: Any, *indices: np.ndarray) -> Split:
    """What the chunk holds of the positions in a window of the indices."""
    chunk, (low, high) = _as_declared(chunk, box), np.array([box[axis] for axis in axes]).T[..., None]
    positions = np.stack([index[window] for index in indices])
    places = np.flatnonzero(((positions >= low) & (positions < high)).all(axis=0))
    local = positions[:, places] - low
    if not is_sparse(chunk):
        values = np.moveaxis(np.moveaxis(chunk, axes, range(len(axes)))[tuple(local)], 0, axes[0])
        return Split(places, np.expand_dims(values, tuple(axes[1:])))
    if scipy.sparse.issparse(chunk) and chunk.ndim == 2 and chunk.format == ("csr", "csc")[axes[0]] and len(places):
        chunk, local[0] = chunk[:, local[0]] if axes[0] else chunk[local[0]], np.arange(len(places))
    return Split(places, _from_entries(ordered_coo(chunk), list(axes), local))


def take(boxes: Sequence[Box], axes: Sequence[int], window: slice, *given: Any) -> Any:
    """Splits and merges in one task. A chunk is given for each box, and then the indices."""
    chunks, indices = [_as_declared(*pair) for pair in zip(given, boxes, strict=False)], given[len(boxes) :]
    are_plain = all(type(chunk) is sparse.COO and chunk.ndim == 2 and chunk.fill_value == 0 for chunk in chunks)
    if are_plain and axes == (0,) and chunks[0].dtype != np.float16:
        rows, entries = indices[0][window], sum(chunk.nnz for chunk in chunks)
        if (height := sum(chunk.shape[0] for chunk in chunks)) < entries and len(rows) * entries / height > _MANY:
            return _whole_rows(list(map(ordered_coo, chunks)), np.array([box[0][0] for box in boxes]), rows)
    return merge(
        axes[0], *(split(box, axes, window, chunk, *indices) for box, chunk in zip(boxes, chunks, strict=True))
    )


def _whole_rows(chunks: Sequence[sparse.COO], tops: np.ndarray, rows: np.ndarray) -> sparse.COO:
    """Takes whole rows out of several chunks. Each is copied once, straight to its place."""
    owners, bounds = tops.searchsorted(rows, "right") - 1, np.empty((2, len(rows)), np.int64)
    places = [np.flatnonzero(owners == n) for n in range(len(chunks))]
    for chunk, top, picked in zip(chunks, tops, places, strict=True):
        bounds[:, picked] = _row_starts(chunk)[rows[picked] - top + np.arange(2)[:, None]]
    ends, shape = np.cumsum(bounds[1] - bounds[0]), (len(rows), chunks[0].shape[1])
    coords = np.empty((2, ends[-1]), np.int32 if max(shape) < 2**31 else np.int64)
    data = np.empty(ends[-1], np.result_type(*(chunk.dtype for chunk in chunks)))
    for chunk, picked in zip(chunks, places, strict=True):
        _copy_rows(chunk.coords[1], chunk.data, picked, bounds, ends, coords, data)
    return known_to_be_ordered(coo(coords, data, shape))


@jit
def _copy_rows(columns: Any, values: Any, places: Any, bounds: Any, ends: Any, coords: Any, data: Any) -> None:
    for place in places:
        shift = ends[place] - bounds[1, place]
        for at in range(bounds[0, place], bounds[1, place]):
            coords[0, at + shift], coords[1, at + shift], data[at + shift] = place, columns[at], values[at]


def _row_starts(chunk: sparse.COO) -> np.ndarray:
    """Where each row of a chunk starts. That is kept for the next minibatch."""
    rows, height = chunk.coords[0], chunk.shape[0]
    starts = chunk_row_starts.get([chunk.coords], lambda: row_starts(rows, 0, height))
    return starts if len(starts) == height + 1 else row_starts(rows, 0, height)  # another chunk has the same entries


def _as_declared(chunk: Any, box: Box) -> Any:
    chunk = usable(chunk, box)
    return chunk if chunk.shape == extents(box) else chunk.reshape(extents(box))


def merge(axis: int, *splits: Split) -> Any:
    pieces = [piece for places, piece in splits if len(places)]
    if len(pieces) == 1:
        return pieces[0]
    places = np.concatenate([part.places for part in splits])
    splits = tuple(part for part in splits if len(part.places))
    fills = [piece.fill_value for piece in pieces if is_sparse(piece)]
    if len(fills) < len(pieces) or len(np.unique(fills)) > 1:
        joined = np.concatenate([to_numpy(piece) if is_sparse(piece) else piece for piece in pieces], axis)
        return joined.take(_inverse(places), axis)
    shape = tuple(len(places) if n == axis else size for n, size in enumerate(pieces[0].shape))
    coords: Any = np.concatenate([p.coords for p in pieces], 1, dtype=np.int32 if max(shape) < 2**31 else np.int64)
    data, first, entry = np.concatenate([p.data for p in pieces]), 0, 0
    for piece in pieces:
        coords[axis, entry : entry + piece.nnz] += first
        first, entry = first + piece.shape[axis], entry + piece.nnz
    return _from_entries(coo(coords, data, shape, fills[0]), [axis], _inverse(places)[None])


def _inverse(order: np.ndarray) -> np.ndarray:
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return inverse


def _from_entries(chunk: sparse.COO, axes: list[int], positions: np.ndarray) -> sparse.COO:
    count, sizes = positions.shape[1], [chunk.shape[axis] for axis in axes]
    fits_scipy = chunk.ndim == 2 and chunk.coords.dtype in (np.int32, np.int64) and chunk.dtype != np.float16
    if axes == [0] and fits_scipy and count > _FEW and sizes[0] < chunk.nnz < 2**31:
        return _rows(chunk, positions[0])
    if axes == [0]:  # the entries are sorted by rows, so no pass over them is needed
        rows = chunk.coords[0]
        places, entries = _matches(
            rows, positions[0].astype(rows.dtype) if sizes[0] <= np.iinfo(rows.dtype).max else positions[0]
        )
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


def _rows(chunk: sparse.COO, rows: np.ndarray) -> sparse.COO:
    """Takes some rows of a chunk. SciPy copies whole rows at once."""
    across, starts = chunk.coords[1], _row_starts(chunk)
    view = scipy.sparse.csr_array(chunk.shape, dtype=chunk.dtype)  # whose constructor would copy and check
    view.data, view.indices, view.indptr = chunk.data, across, starts.astype(across.dtype, copy=False)
    taken = view[rows]
    counts, columns, data = np.diff(taken.indptr), taken.indices, taken.data
    coords = np.stack([np.repeat(np.arange(len(rows), dtype=columns.dtype), counts), columns])
    return coo(coords, data, (len(rows), chunk.shape[1]), chunk.fill_value)


def _matches(ordered: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair of equal values, as its place in `wanted` and in `ordered`."""
    low = ordered.searchsorted(wanted)
    counts = ordered.searchsorted(wanted, "right") - low
    shifts = np.repeat(low - (np.cumsum(counts) - counts), counts)
    return np.repeat(np.arange(len(wanted)), counts), shifts + np.arange(len(shifts))
