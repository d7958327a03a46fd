"""Sparse pieces of an array, and the set operations on them."""

import bisect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .boxes import corner, extents, overlap
from .memo import IdentityMemo
from .program import Box, Range

chunk_row_starts: IdentityMemo[np.ndarray] = IdentityMemo()  # of all rows of a chunk, by its coordinates


class Entries(NamedTuple):
    """The stored entries inside `box`: sorted row by row, without duplicates.

    `coords` count from `origin`, so that cutting rows off a chunk copies nothing. `whole` is then the
    chunk's own coordinate array, of which `coords` is the slice that begins at `start`.
    """

    coords: np.ndarray
    data: np.ndarray
    origin: tuple[int, ...]
    box: Box
    whole: np.ndarray | None = None
    start: int = 0

    def positions(self, axis: int, zero: int = 0) -> np.ndarray:
        """The entries' positions along an axis of the array, counted from `zero`."""
        return np.add(self.coords[axis], self.origin[axis] - zero, dtype=np.int64)


def keys(coords: Sequence[np.ndarray] | np.ndarray, shape: Sequence[int], count: int) -> np.ndarray:
    """One integer for each of `count` entries, ordered as the entries are row by row."""
    fits = math.prod(shape) < 2**63
    key = np.zeros(count, np.int64 if fits else object)
    for positions, size in zip(coords, shape, strict=True):
        key *= size
        key += positions.astype(key.dtype, copy=False)
    return key


def row_starts(rows: np.ndarray, first: int, last: int) -> np.ndarray:
    """Where the rows from `first` to `last` begin among entries with these ascending rows. It takes one pass, where a
    search for each row would take several times as long."""
    if not len(rows):
        return np.zeros(last - first + 1, np.int64)
    starts = np.concatenate([[0], np.flatnonzero(rows[1:] != rows[:-1]) + 1, [len(rows)]])
    if len(starts) == last - first + 1 and first <= int(rows[0]) and int(rows[-1]) < last:
        return starts
    present = rows[starts[:-1]].astype(np.int64).clip(first - 1, last)
    return starts.repeat(np.diff(present, prepend=first - 1, append=last))


def row_pointers(piece: Entries, rows: Range) -> np.ndarray:
    """Where these rows of the array begin among the piece's entries, and where the last one ends."""
    first, last = rows[0] - piece.origin[0], rows[1] - piece.origin[0]
    starts = chunk_row_starts.known([piece.coords if piece.whole is None else piece.whole])
    if starts is None or first < 0 or last >= len(starts):
        return row_starts(piece.coords[0], first, last)
    return np.subtract(starts[first : last + 1], piece.start, dtype=np.int64).clip(0, len(piece.data))


def canonical(coords: np.ndarray, data: np.ndarray, box: Box) -> Entries:
    """Entries in any order, counted from the box's corner. Duplicates are added up."""
    key = keys(coords, extents(box), len(data))
    if not (key[1:] > key[:-1]).all():
        order = np.argsort(key, kind="stable")
        key, coords, data = key[order], coords.take(order, axis=1), data[order]
        firsts = np.flatnonzero(np.concatenate([[True], key[1:] != key[:-1]]))
        if len(firsts) < len(key):
            coords, data = coords.take(firsts, axis=1), np.add.reduceat(data, firsts, dtype=data.dtype)
    return Entries(coords, data, corner(box), box)


def one_in_each_row(columns: np.ndarray, box: Box) -> Entries:
    """True at one column of each of the box's rows."""
    coords = np.empty((2, len(columns)), np.int32)
    coords[0], coords[1] = np.arange(len(columns), dtype=np.int32), columns
    return Entries(coords, np.ones(len(columns), bool), (box[0][0], 0), box)


def crop(piece: Entries, box: Box) -> Entries:
    """The entries inside `box`, which lies within the piece's own."""
    if box == piece.box:
        return piece
    # NumPy's own search would first copy coordinates that came unaligned from the network.
    low, high = (bisect.bisect_left(piece.coords[0], edge - piece.origin[0], key=int) for edge in box[0])
    coords, data = piece.coords[:, low:high], piece.data[low:high]
    if box[1:] == piece.box[1:]:
        whole = piece.coords if piece.whole is None else piece.whole
        return Entries(coords, data, piece.origin, box, whole, piece.start + low)
    inside = np.ones(len(data), bool)
    for positions, zero, (first, last) in zip(coords[1:], piece.origin[1:], box[1:], strict=True):
        inside &= (positions >= first - zero) & (positions < last - zero)
    return Entries(coords.compress(inside, axis=1), data[inside], piece.origin, box)


def within(tiles: Sequence[Any], box: Box) -> list[Entries]:
    """The pieces of sparse tiles that lie inside `box`. A tile is `Entries`, or has some."""
    touching = [(tile, common) for tile in tiles if (common := overlap(tile.box, box)) is not None]
    return [crop(tile if isinstance(tile, Entries) else tile.entries, common) for tile, common in touching]


def merge(pieces: Sequence[Entries], box: Box, dtype: str) -> Entries:
    """Pieces inside `box` as one, counted from its corner. Where they overlap they are added up."""
    if len(pieces) == 1 and pieces[0].origin == corner(box):
        return pieces[0] if pieces[0].box == box else Entries(*pieces[0][:3], box)
    coords = np.empty((len(box), sum(len(piece.data) for piece in pieces)), np.int64)
    at = 0
    for piece in pieces:
        for axis, (low, _) in enumerate(box):
            coords[axis, at : at + len(piece.data)] = piece.positions(axis, low)
        at += len(piece.data)
    data = np.concatenate([np.empty(0, dtype), *(piece.data for piece in pieces)], dtype=dtype)
    return canonical(coords, data, box)


def permute(piece: Entries, axes: Sequence[int]) -> Entries:
    """The piece with the given axes, in that order. Axes that are left out are summed over."""
    if list(axes) == list(range(len(piece.box))):
        return piece
    box = tuple(piece.box[axis] for axis in axes)
    return canonical(np.stack([piece.positions(axis, piece.box[axis][0]) for axis in axes]), piece.data, box)


def shifted(piece: Entries, axis: int, offset: int, is_new: bool) -> Entries:
    """The piece, moved along an axis. A new axis has length 1."""
    origin, box = list(piece.origin), list(piece.box)
    if is_new:
        origin.insert(axis, 0)
        box.insert(axis, (0, 1))
        piece = Entries(np.insert(piece.coords, axis, 0, axis=0), piece.data, (), ())
    origin[axis] += offset
    box[axis] = box[axis][0] + offset, box[axis][1] + offset
    return piece._replace(origin=tuple(origin), box=tuple(box))


def look_up(pieces: Sequence[Entries], onto: Entries, axes: Sequence[int], dtype: str) -> np.ndarray:
    """A sparse array's values at the entries of `onto`. Axis n of the array is axis `axes[n]` of `onto`."""
    box = tuple(onto.box[axis] for axis in axes)
    nearby = within(pieces, box)
    if len(nearby) == 1 and list(axes) == list(range(len(onto.box))):
        other = nearby[0]
        if other.origin == onto.origin and (other.coords is onto.coords or np.array_equal(other.coords, onto.coords)):
            return other.data
    source = merge(nearby, box, dtype)
    if not len(source.data):
        return np.zeros(len(onto.data), dtype)
    have = keys(source.coords, extents(box), len(source.data))
    want = keys([onto.positions(axis, onto.box[axis][0]) for axis in axes], extents(box), len(onto.data))
    found = np.minimum(have.searchsorted(want), len(have) - 1)
    return np.where(have[found] == want, source.data[found], source.data.dtype.type(0))
