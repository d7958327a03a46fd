"""Calls a compiled kernel on one slab.

A kernel takes one table of words: the number of sparse pieces, the address of their rows' addresses, and one
word for each of its slots. A piece's row holds the address of its row pointers, an address and an
offset for each further axis, and an address for each piece slot. Kernels check nothing, so every
array's dtype, layout and extent is settled here.
"""

import math

import numpy as np

from .boxes import corner, extents
from .compiler import compiled
from .entries import Entries, merge
from .memo import IdentityMemo
from .program import BATCH_LANES, Box, Kernel, Op, Slot, Stage
from .stages import aligned, driving_pieces, emit
from .store import Store

# Below this many entries for each row of each piece, stepping through rows costs more than merging.
MERGE_BELOW = 4

# Only patterns are cached, never values: a chunk's data may be changed in place between calls.
_compressed: IdentityMemo[tuple[np.ndarray, np.ndarray | None]] = IdentityMemo()
_merged: IdentityMemo[tuple[np.ndarray, np.ndarray]] = IdentityMemo()


def run_kernel(kernel: Kernel, store: Store, slab: Box, spans: dict[int, Box]) -> None:
    """`spans` gives, for each target, the box that its tile covers."""
    driven = next((stage for stage in kernel.stages if stage.drivers), None)
    pieces = _pieces(driven, store, slab) if driven else []
    call = _Call(kernel, store, slab, sum(len(piece.data) for piece in pieces))
    words = [call.word(slot, spans) for slot in kernel.slots]
    rows = [call.address(np.array(call.piece_row(driven, piece), np.int64)) for piece in pieces] if driven else []
    function = compiled(kernel.source)
    for batch in [[row] for row in rows] if kernel.by_piece else [rows]:
        function(call.address(np.array([len(batch), call.address(np.array(batch, np.int64)), *words], np.int64)))
    for target, temporary in call.copies:
        target[...] = temporary
    for stage, piece, values in call.emitted:
        store.tiles[stage.target].append(emit(stage, piece, values, slab))


class _Call:
    def __init__(self, kernel: Kernel, store: Store, slab: Box, entries: int) -> None:
        self.kernel, self.store, self.slab, self.entries = kernel, store, slab, entries
        self.alive: list[np.ndarray] = []
        self.copies: list[tuple[np.ndarray, np.ndarray]] = []
        self.emitted: list[tuple[Stage, Entries, np.ndarray]] = []

    def address(self, array: np.ndarray) -> int:
        self.alive.append(array)
        return array.__array_interface__["data"][0]

    def word(self, slot: Slot, spans: dict[int, Box]) -> int:
        stage = self.kernel.stages[slot.stage]
        box = stage.box_of(slot.labels, self.slab)
        if slot.role == "extent":
            return extents(box)[0]
        if slot.role == "read":
            return self.address(self.store.contiguous(slot.buffer, box, slot.order))
        if slot.role == "batch":
            cells = math.prod(extents(stage.box_of(stage.driver_labels[1:], self.slab)))
            return self.address(np.empty(min(cells, self.entries) + BATCH_LANES))
        if slot.role == "scratch":
            return self.address(np.empty(math.prod(extents(box)), self.store.buffers[slot.buffer].dtype))
        whole = stage.box_of(slot.labels, spans[slot.buffer])
        target = self.store.target(slot.buffer, box, whole, slot.order, slot.role == "assign").transpose(slot.order)
        if target.flags.c_contiguous:
            return self.address(target)
        self.copies.append((target, target.copy()))
        return self.address(self.copies[-1][1])

    def piece_row(self, driven: Stage, piece: Entries) -> list[int]:
        box = driven.box_of(driven.driver_labels, self.slab)
        pointers, columns = _compress(piece, box[0])
        row = [self.address(pointers[[0, -1]] if self.kernel.flat else pointers)]
        for axis in range(1, len(box)):
            row += self.address(columns[axis - 1]), piece.origin[axis] - box[axis][0]
        for slot in self.kernel.piece_slots:
            stage, dtype = self.kernel.stages[slot.stage], self.store.buffers[slot.buffer].dtype
            if slot.role == "aligned":
                operand = Op("load", (), slot.labels, dtype, slot.buffer)
                values = np.ascontiguousarray(aligned(stage, operand, piece, self.store, self.slab), dtype)
            else:
                values = np.zeros((len(piece.data), *extents(stage.box_of(slot.labels, self.slab))), dtype)
                self.emitted.append((stage, piece, values))
            row.append(self.address(values))
        return row


def _pieces(stage: Stage, store: Store, slab: Box) -> list[Entries]:
    pieces = [piece for piece in driving_pieces(stage, store, slab) if len(piece.data)]
    box = stage.box_of(stage.driver_labels, slab)
    if len(pieces) < 2 or sum(len(p.data) for p in pieces) >= MERGE_BELOW * len(pieces) * extents(box)[0]:
        return pieces

    def merge_patterns() -> tuple[np.ndarray, np.ndarray]:
        ends = np.cumsum([len(piece.data) for piece in pieces])
        numbered = [p._replace(data=np.arange(end - len(p.data), end)) for p, end in zip(pieces, ends, strict=True)]
        merged = merge(numbered, box, "int64")
        return merged.coords.astype(np.int32), merged.data.astype(np.min_scalar_type(ends[-1]))

    owners = [piece.coords if piece.whole is None else piece.whole for piece in pieces]
    coords, order = _merged.get(owners, merge_patterns, (box, *(piece[2:4] for piece in pieces)))
    return [Entries(coords, np.concatenate([piece.data for piece in pieces]).take(order), corner(box), box)]


def _compress(piece: Entries, rows: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Where each of the slab's rows begins among the piece's entries, and their other coordinates."""
    whole, count = piece.coords if piece.whole is None else piece.whole, len(piece.data)

    def compress() -> tuple[np.ndarray, np.ndarray | None]:
        bounds = np.arange(rows[0], rows[1] + 1) - piece.origin[0]
        ready = whole.dtype == np.int32 and whole.strides[1] == whole.itemsize
        return piece.coords[0].searchsorted(bounds), None if ready else piece.coords[1:].astype(np.int32, order="C")

    pointers, columns = _compressed.get([whole], compress, (rows, piece.origin[0], piece.start, count))
    return pointers, piece.coords[1:] if columns is None else columns
