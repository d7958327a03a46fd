"""The sparse pieces that a kernel runs on, as rows of words.

Only patterns are cached, never values: a chunk's data may be changed in place between calls.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .boxes import corner, extents, overlap
from .csr import CsrTile, RowRun
from .entries import Entries, merge, row_pointers, within
from .memo import IdentityMemo
from .program import Box, Stage
from .stages import iterated_pieces
from .store import Store

# Below this many entries for each row of each piece, stepping through rows costs more than merging.
MERGE_BELOW = 4


class TileRun(NamedTuple):
    """A piece that is a run of a tile's entries."""

    tile: int
    start: int
    entries: int
    words: list[int]  # of its pattern


_compressed: IdentityMemo[tuple[np.ndarray, np.ndarray | None]] = IdentityMemo()
_merged: IdentityMemo[tuple[np.ndarray, np.ndarray]] = IdentityMemo()
_parts: IdentityMemo[list[TileRun] | None] = IdentityMemo()


def address_of(array: np.ndarray) -> int:
    """The address of a contiguous array."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # it is read-only or empty, and takes three times as long
        return array.ctypes.data


def pattern_words(piece: Entries, box: Box, flat: bool) -> list[int]:
    """The address of its row pointers, and an address, an offset and a length for each further axis. They hold for as
    long as the piece's coordinates live."""
    pointers, columns = _compress(piece, box[0], flat)
    words = [address_of(pointers)]
    for axis in range(1, len(box)):
        words += (
            address_of(columns[axis - 1]),
            piece.origin[axis] - box[axis][0],
            piece.box[axis][1] - piece.origin[axis],
        )
    return words


def known_parts(tiles: Sequence[Entries], box: Box, flat: bool) -> list[TileRun] | None:
    """The pieces of a stage's only iterated operand, which the next call finds ready. None if they are copies."""

    def find() -> list[TileRun] | None:
        inside = [(at, tile) for at, tile in enumerate(tiles) if overlap(tile.box, box) is not None]
        if any(tile.whole is not None or overlap(tile.box[1:], box[1:]) != tile.box[1:] for _, tile in inside):
            return None
        pieces = [(at, piece) for at, tile in inside for piece in within([tile], box) if len(piece.data)]
        if _are_thin([len(piece.data) for _, piece in pieces], box):
            return None
        return [TileRun(at, piece.start, len(piece.data), pattern_words(piece, box, flat)) for at, piece in pieces]

    return (
        _parts.get([tile.coords for tile in tiles], find, (box, flat, *[tile[2:4] for tile in tiles])) if tiles else []
    )


def csr_runs(tiles: Sequence[CsrTile], box: Box, any_order: bool) -> list[tuple[RowRun, int]] | None:
    """The box's rows in each tile, with the offset of its columns. None if they cannot be read in place."""
    runs = []
    for tile in tiles:
        if (common := overlap(tile.box, box)) is None:
            continue
        if common[1] != tile.box[1] or (run := tile.rows(box[0], any_order)) is None:
            return None
        if run.entries:
            runs.append((run, tile.box[1][0] - box[1][0]))
    if len(runs) > 1 and len({run.format for run, _ in runs}) > 1:
        return None
    return None if _are_thin([run.entries for run, _ in runs], box) else runs


def run_words(run: RowRun, offset: int, flat: bool, alive: list[object]) -> list[int]:
    """The row of words for a run of CSR rows. They hold for as long as what is added to `alive` lives."""
    pointers = run.pointers[[0, -1]] if flat else run.pointers
    alive += pointers, run
    return [address_of(pointers), address_of(run.columns), offset, run.width, address_of(run.data)]


def _are_thin(counts: Sequence[int], box: Box) -> bool:
    """Whether pieces with so many entries are better merged."""
    return len(counts) > 1 and sum(counts) < MERGE_BELOW * len(counts) * extents(box)[0]


def pieces_of(stage: Stage, store: Store, slab: Box) -> list[Entries]:
    pieces = [piece for piece in iterated_pieces(stage, store, slab) if len(piece.data)]
    box = stage.box_of(stage.iterated_labels, slab)
    if not _are_thin([len(piece.data) for piece in pieces], box):
        return pieces

    def merge_patterns() -> tuple[np.ndarray, np.ndarray]:
        ends = np.cumsum([len(piece.data) for piece in pieces])
        numbered = [p._replace(data=np.arange(end - len(p.data), end)) for p, end in zip(pieces, ends, strict=True)]
        merged = merge(numbered, box, "int64")
        return merged.coords.astype(np.int32), merged.data.astype(np.min_scalar_type(ends[-1]))

    owners = [piece.coords if piece.whole is None else piece.whole for piece in pieces]
    coords, order = _merged.get(owners, merge_patterns, (box, *(piece[2:4] for piece in pieces)))
    return [Entries(coords, np.concatenate([piece.data for piece in pieces]).take(order), corner(box), box)]


def _compress(piece: Entries, rows: tuple[int, int], flat: bool) -> tuple[np.ndarray, np.ndarray]:
    """Where each of the slab's rows begins among the piece's entries, and their other coordinates."""
    whole, count = piece.coords if piece.whole is None else piece.whole, len(piece.data)

    def compress() -> tuple[np.ndarray, np.ndarray | None]:
        if flat:
            along, (first, last) = piece.coords[0], (edge - piece.origin[0] for edge in rows)
            pointers = along.searchsorted(np.array([first, last], np.result_type(along, np.int32)))
        else:
            pointers = row_pointers(piece, rows)
        ready = whole.dtype == np.int32 and whole.strides[1] == whole.itemsize
        return pointers, None if ready else piece.coords[1:].astype(np.int32, order="C")

    pointers, columns = _compressed.get([whole], compress, (rows, flat, piece.origin[0], piece.start, count))
    return pointers, piece.coords[1:] if columns is None else columns
