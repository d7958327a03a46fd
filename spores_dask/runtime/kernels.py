"""Calls a compiled kernel on one slab.

A kernel takes one table of words: the number of sparse pieces, the address of their rows' addresses, and one
word for each of its slots. A piece's row holds the words of its pattern, and an address for each piece slot.
Kernels check only the indices of CSR chunks, so every array's dtype, layout and extent is settled here.
"""

import math
from array import array

import numpy as np

from . import compiler
from .boxes import extents
from .csr import CsrTile
from .entries import Entries
from .ones import are_ones
from .overflow import report_flags
from .pieces import address_of, csr_runs, known_parts, pattern_words, pieces_of, run_words
from .program import BATCH_BYTES, SINGLE, Box, Kernel, Op, Slot, Stage
from .stages import aligned, emit
from .store import Store

_BLOCK_CELLS = 2**21  # in the scratch space of a block of rows


def run_kernel(kernel: Kernel, store: Store, slab: Box, spans: dict[int, Box]) -> None:
    """Runs a kernel on a slab. `spans` gives, for each target, the box that its tile covers."""
    call, table = KernelCall(kernel, store, slab), array("q", [0, 0])
    call.alive += call.write_pieces(table)
    table.extend([call.word(slot, spans) for slot in kernel.slots])
    compiler.call(kernel.source, call.format, table.buffer_info()[0])
    report_flags()
    for target, temporary in call.copies:
        target[...] = temporary
    for target, subtotals in call.staged:
        target += subtotals
    for stage, piece, values in call.emitted:
        store.tiles[stage.target].append(emit(stage, piece, values, slab))


def values_in_place(kernel: Kernel, iterating: Stage) -> bool:
    """Whether all that the kernel needs at each entry is the value that its one iterated operand stores there."""
    operand = iterating.ops[iterating.iterated[0]]
    if len(iterating.iterated) > 1 or operand.labels != iterating.iterated_labels:
        return False
    return all(
        (slot.role, slot.buffer, slot.labels) == ("aligned", operand.attr, kernel.stages[slot.stage].iterated_labels)
        for slot in kernel.piece_slots
    )


class KernelCall:
    """The words of a kernel on one slab, with all that has to live for as long as they are used."""

    def __init__(self, kernel: Kernel, store: Store, slab: Box) -> None:
        self.kernel, self.store, self.slab = kernel, store, slab
        self.entries = self.height = 0  # of the slab, and the rows of a block
        self.format = compiler.OWN_FORMAT
        self.is_in_place = True  # or else the sparse pieces are copies
        self.alive: list[object] = []
        self.scratch: list[np.ndarray] = []
        self.copies: list[tuple[np.ndarray, np.ndarray]] = []
        self.staged: list[tuple[np.ndarray, np.ndarray]] = []
        self.emitted: list[tuple[Stage, Entries, np.ndarray]] = []

    def address(self, values: np.ndarray) -> int:
        self.alive.append(values)
        return address_of(values)

    def write_pieces(self, table: "array[int]") -> list[object]:
        """Writes the table's first two words, and returns the arrays that they lead to. This comes first, since other
        words depend on the number of entries."""
        rows = [array("q", row) for row in self._piece_rows()]
        pieces = array("q", [row.buffer_info()[0] for row in rows])
        table[0], table[1] = len(rows), pieces.buffer_info()[0]
        self.format = self.format._replace(is_single=len(rows) == 1 and not self.kernel.block_entries)
        return [pieces, rows]

    def _piece_rows(self) -> list[list[int]]:
        if (iterating := next((stage for stage in self.kernel.stages if stage.iterated), None)) is None:
            return []
        box = iterating.box_of(iterating.iterated_labels, self.slab)
        if (rows := self._rows_in_place(iterating, box)) is None:
            self.is_in_place = False
            self.alive.append(pieces := pieces_of(iterating, self.store, self.slab))
            self.entries = sum(len(piece.data) for piece in pieces)
            rows = [pattern_words(piece, box, self.kernel.flat) + self._value_words(piece) for piece in pieces]
        if self.kernel.block_entries:
            self.height = self._block_height(box[0][1] - box[0][0])
        return rows

    def word(self, slot: Slot, spans: dict[int, Box]) -> int:
        role, stage, store = slot.role, self.kernel.stages[slot.stage], self.store
        box = stage.box_of(slot.labels, self.slab)
        if role == "read":
            return self.address(store.contiguous(slot.buffer, box, slot.order))
        if role == "extent":
            return box[0][1] - box[0][0]
        if role == "height":
            return self.height
        if role == "batch":
            cells = math.prod(extents(stage.box_of(stage.iterated_labels[1:], self.slab)))
            self.scratch.append(np.empty(min(cells, self.entries) + BATCH_BYTES))
            return address_of(self.scratch[-1])
        if role in ("scratch", "block"):
            cells = math.prod(extents(box)) * (self.height if role == "block" else 1)
            self.scratch.append(store.memory((role, slot.buffer), (cells,), store.buffers[slot.buffer].dtype))
            return address_of(self.scratch[-1])
        whole = stage.box_of(slot.labels, spans[slot.buffer])
        target = store.target(slot.buffer, box, whole, slot.order, role == "assign").transpose(slot.order)
        if role == "staged":
            is_last = box != whole or all(
                span[1] == last[1] for span, last in zip(self.slab, spans[slot.buffer], strict=True)
            )
            return self.address(self._subtotals(slot.buffer, target, is_last))
        if target.flags.c_contiguous:
            return self.address(target)
        self.copies.append((target, target.copy()))
        return self.address(self.copies[-1][1])

    def _subtotals(self, buffer: int, target: np.ndarray, is_last: bool) -> np.ndarray:
        """The float32 subtotals of a staged sum. They join the target after the last slab that adds to this region of
        it."""
        if (subtotals := self.store.subtotals.pop(buffer, None)) is None:
            subtotals = self.store.memory(("staged", buffer), target.shape, SINGLE, np.zeros)
        if is_last:
            self.staged.append((target, subtotals))
        else:
            self.store.subtotals[buffer] = subtotals
        return subtotals

    def _rows_in_place(self, iterating: Stage, box: Box) -> list[list[int]] | None:
        """The pieces' rows, if the kernel reads the tiles of one sparse buffer as they are. Of tiles with coordinates,
        only the values' addresses are new since an earlier call."""
        operand, store = iterating.ops[iterating.iterated[0]], self.store
        if operand.attr in store.partial or not values_in_place(self.kernel, iterating):
            return None
        tiles, dtype, rows = store.tiles[operand.attr], store.buffers[operand.attr].dtype, []
        if any(type(tile) is CsrTile for tile in tiles):
            return self._csr_rows(tiles, box) if all(type(tile) is CsrTile for tile in tiles) else None
        if (parts := known_parts(tiles, box, self.kernel.flat)) is None:
            return None
        for tile, start, _, words in parts:
            values = np.ascontiguousarray(tiles[tile].data, dtype)
            rows.append([*words, self.address(values) + start * values.itemsize])
        self.entries = sum([part.entries for part in parts])
        self.format = self.format._replace(has_ones=are_ones(tiles[part.tile].data for part in parts))
        return rows

    def _csr_rows(self, tiles: list[CsrTile], box: Box) -> list[list[int]] | None:
        if (runs := csr_runs(tiles, box, self.kernel.is_linear)) is None:
            return None
        self.entries = sum([run.entries for run, _ in runs])
        stored = runs[0][0].format if runs else self.format
        self.format = stored._replace(has_ones=are_ones(run.data for run, _ in runs))
        return [run_words(run, offset, self.kernel.flat, self.alive) for run, offset in runs]

    def _value_words(self, piece: Entries) -> list[int]:
        words = []
        for slot in self.kernel.piece_slots:
            stage, dtype = self.kernel.stages[slot.stage], self.store.buffers[slot.buffer].dtype
            if slot.role == "aligned":
                operand = Op("load", (), slot.labels, dtype, slot.buffer)
                values = np.ascontiguousarray(aligned(stage, operand, piece, self.store, self.slab), dtype)
            else:
                values = np.zeros((len(piece.data), *extents(stage.box_of(slot.labels, self.slab))), dtype)
                self.emitted.append((stage, piece, values))
            words.append(self.address(values))
        return words

    def _block_height(self, rows: int) -> int:
        stages, blocks = self.kernel.stages, [slot for slot in self.kernel.slots if slot.role == "block"]
        cells = sum([math.prod(extents(stages[slot.stage].box_of(slot.labels, self.slab))) for slot in blocks])
        count = max(1, math.ceil(self.entries / self.kernel.block_entries), math.ceil(rows * cells / _BLOCK_CELLS))
        return math.ceil(rows / count)
