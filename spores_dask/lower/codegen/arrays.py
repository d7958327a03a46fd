"""A kernel's arrays: the table of words that `runtime.kernels` fills, addresses, loads and stores.

Generated code checks no dense array, since `runtime.kernels` settles every extent.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...config import Tuning
from ...ir.functions import identity_of
from ...runtime.program import SINGLE, Buffer, Labels, Slot, Stage
from .values import Position, Scope, Shifted, Value, constant, innermost, strips, suffix_of, type_of, widths

_CACHE_LINE = 64


class Pointer(NamedTuple):
    address: Value
    dtype: str

    @classmethod
    def at(cls, word: Value, dtype: str) -> "Pointer":
        return cls(word.converted("inttoptr", "pointer"), dtype)

    def load(self, at: Position | Value, scope: Scope | None = None, changes: bool = False) -> Value:
        """Loads a value, in `scope` or further in. With `changes`, the same load may give something else each time."""
        at = Position(at) if isinstance(at, Value) else at
        masked = [at.mask.scope] if at.mask else []
        scope = innermost(self.address.scope, at.place.scope, scope or at.place.scope, *masked)
        emit, parts = scope.fresh if changes else scope.once, []
        for kind, suffix, address, mask in self._parts(at):
            if mask:
                function = f"{kind} @llvm.masked.load.{suffix}.p0"
                scope.declare(f"declare {function}(ptr, i32, {mask.rpartition(' ')[0]}, {kind})")
                parts.append(emit(f"call {function}(ptr {address}, i32 1, {mask}, {kind} zeroinitializer)"))
            else:
                parts.append(emit(f"load {kind}, ptr {address}, align 1"))
        return Value(parts, self._stored, scope, at.lanes).to(self.dtype)

    def store(self, at: Position | Value, scope: Scope, value: Value) -> None:
        at = Position(at) if isinstance(at, Value) else at
        parts = value.to(self.dtype).to(self._stored).spread(at.lanes).parts
        for (kind, suffix, address, mask), part in zip(self._parts(at), parts, strict=True):
            if mask:
                function = f"void @llvm.masked.store.{suffix}.p0"
                scope.declare(f"declare {function}({kind}, ptr, i32, {mask.rpartition(' ')[0]})")
                scope.lines.append(f"call {function}({kind} {part}, ptr {address}, i32 1, {mask})")
            else:
                scope.lines.append(f"store {kind} {part}, ptr {address}, align 1")

    def prefetch(self, at: Value, scope: Scope, count: int) -> None:
        """Asks for the cache lines of `count` consecutive elements."""
        scope.declare("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        for step in range(0, count, _CACHE_LINE // np.dtype(self.dtype).itemsize):
            scope.lines.append(f"call void @llvm.prefetch.p0(ptr {self._element(at, step)}, i32 0, i32 3, i32 1)")

    def moved(self, elements: Value) -> "Pointer":
        scope = innermost(self.address.scope, elements.scope)
        return self._replace(address=Value([self._element(elements, 0)], "pointer", scope))

    @property
    def _stored(self) -> str:
        return "uint8" if self.dtype == "bool" else self.dtype

    def _element(self, index: Value, further: int) -> str:
        if isinstance(index, Shifted):
            return self.moved(index.shift)._element(index.index, further)
        scope, kind = innermost(self.address.scope, index.scope), type_of(self._stored)
        first = scope.once(f"getelementptr {kind}, ptr {self.address.code}, i64 {index.code}")
        return scope.once(f"getelementptr {kind}, ptr {first}, i64 {further}") if further else first

    def _parts(self, at: Position) -> Iterator[tuple[str, str, str, str]]:
        """Each part's type, the suffix of LLVM's functions for it, its address, and its mask if it has one."""
        part_widths = widths(at.lanes)
        for n, (width, start) in enumerate(zip(part_widths, itertools.accumulate([0, *part_widths]), strict=False)):
            mask = f"{type_of('bool', width)} {at.mask.parts[n]}" if at.mask and not at.is_inside else ""
            yield type_of(self._stored, width), suffix_of(self._stored, width), self._element(at.place, start), mask


STATIC_SIZE = 256  # a size up to this is written into the source, so that loops over it unroll
_STACK_BYTES = 2**16  # of all the rows that a kernel keeps on its stack
LabelPositions = dict[int, Position]


class Array(NamedTuple):
    pointer: Pointer
    axes: tuple[int, ...]  # of the buffer, in the order in which they lie in memory
    written: bool = False


class Arguments:
    def __init__(self, stages: tuple[Stage, ...], buffers: dict[int, Buffer], root: Scope, tuning: Tuning) -> None:
        self.stages, self.buffers, self.root, self.tuning = stages, buffers, root, tuning
        self.table = Pointer(Value(["%table"], "pointer", root), "int64")
        self.slots: list[Slot] = []
        self.piece_slots: list[Slot] = []
        self.written: dict[int, Array] = {}
        self.structures: dict[object, int] = {}  # numbers for sums, by which stages share them
        self.gathered: dict[
            object, tuple[Pointer, int, Value, int]
        ] = {}  # with the iterated axis, a row's length and cells
        self._stack_left = _STACK_BYTES
        self._words: dict[object, Value] = {}
        self._piece_columns: dict[object, int] = {}

    def number(self, value: int) -> Value:
        return constant(value, "int64", self.root)

    def extent(self, stage: int, label: int) -> Value:
        size, split = self.stages[stage].sizes[label], self._split(stage, (label,))
        if size <= STATIC_SIZE and split == (None,):
            return self.number(size)
        return self._word((size, split), Slot("extent", stage, -1, (label,)))

    def read(self, stage: int, buffer: int, labels: Labels, positions: LabelPositions) -> Array:
        if buffer in self.written:
            return self.written[buffer]
        order = _memory_order(labels, positions)
        return Array(self._pointer(Slot("read", stage, buffer, labels, order)), order)

    def block_height(self) -> Value:
        return self._word("block", Slot("height", 0, -1, ()))

    def write(self, stage: int, positions: LabelPositions, role: str) -> Array:
        target, labels = self.stages[stage].target, self.stages[stage].labels
        order = _memory_order(labels, positions)
        return self._written(target, self._pointer(Slot(role, stage, target, labels, order)), order)

    def scratch_row(self, stage: int, positions: LabelPositions, row: int, dtype: str) -> Array:
        """Room for one row of the target, without that label. The dtype is no wider than the target's."""
        target, labels = self.stages[stage].target, self.stages[stage].labels
        order = tuple(axis for axis in _memory_order(labels, positions) if labels[axis] != row)
        across = tuple(labels[axis] for axis in order)
        cells = math.prod(self.stages[stage].sizes[label] for label in across)
        if cells > STATIC_SIZE or (nbytes := cells * np.dtype(dtype).itemsize) > self._stack_left:
            return self._written(
                target, self._pointer(Slot("scratch", stage, target, across))._replace(dtype=dtype), order
            )
        self._stack_left -= nbytes
        room = self.root.allocate(f"[{nbytes} x i8], align {_CACHE_LINE if nbytes >= _CACHE_LINE else 8}")
        return self._written(target, Pointer(Value([room], "pointer", self.root), dtype), order)

    def scratch_block(self, stage: int, positions: LabelPositions, first: Value, end: Value, clear: bool) -> Array:
        """Room for those rows of the target. With `clear`, they start as the reducer's identity."""
        writer = self.stages[stage]
        order = _memory_order(writer.labels, positions)
        across = tuple(writer.labels[axis] for axis in order[1:])
        pointer, length = self._pointer(Slot("block", stage, writer.target, across)), self._cells(stage, across)
        if clear:
            cells = strips(first.scope, (end - first) * length)
            identity = constant(identity_of(writer.reducer, pointer.dtype), pointer.dtype, self.root)
            pointer.store(cells, cells.place.scope, identity)
            cells.place.scope.close(first.scope)
        return self._written(writer.target, pointer.moved(-first * length), order)

    def batch(self, stage: int, identity: int, dtype: str) -> Pointer:
        """Scratch space for one float at each entry of a row."""
        return Pointer.at(self._word(("batch", identity), Slot("batch", stage, -1, ())), dtype)

    def offset(self, stage: int, labels: Labels, positions: LabelPositions) -> Position:
        """Where an element lies in a contiguous array with these labels. Only the last may have lanes."""
        if not labels:
            return Position(self.number(0))
        index = positions[labels[0]].place
        for label in labels[1:]:
            index = index * self.extent(stage, label) + positions[label].place
        return positions[labels[-1]]._replace(place=index)

    def piece_column(self, slot: Slot) -> int:
        """The slot's place among the piece slots."""
        iterated_labels = self.stages[slot.stage].iterated_labels
        key = slot if slot.role == "emit" else (slot.buffer, tuple(map(iterated_labels.index, slot.labels)))
        if key not in self._piece_columns:
            self._piece_columns[key] = len(self.piece_slots)
            self.piece_slots.append(slot)
        return self._piece_columns[key]

    def _split(self, stage: int, labels: Labels) -> tuple[int | None, ...]:
        split = self.stages[stage].split
        return tuple(split.index(label) if label in split else None for label in labels)

    def _pointer(self, slot: Slot) -> Pointer:
        key = (slot.role, slot.buffer, slot.order, self._split(slot.stage, slot.labels))
        dtype = SINGLE if slot.role == "staged" else self.buffers[slot.buffer].dtype
        pointer = Pointer.at(self._word(key, slot), dtype)
        stage = self.stages[slot.stage]
        if slot.order and (row := gathered_row(stage, slot.labels, self.tuning)):
            across = tuple(label for label in slot.labels if label not in stage.iterated_labels)
            self.gathered[key] = pointer, row[0], self._cells(slot.stage, across), row[1]
        return pointer

    def _cells(self, stage: int, labels: Labels) -> Value:
        return math.prod((self.extent(stage, label) for label in labels), start=self.number(1))

    def _written(self, target: int, pointer: Pointer, order: tuple[int, ...]) -> Array:
        self.written[target] = Array(pointer, order, written=True)
        return self.written[target]

    def _word(self, key: object, slot: Slot) -> Value:
        if key not in self._words:
            self._words[key] = self.table.load(self.number(2 + len(self.slots)))
            self.slots.append(slot)
        return self._words[key]


def gathered_row(stage: Stage, labels: Labels, tuning: Tuning) -> tuple[int, int] | None:
    """The iterated operand's axis and the row's length, if each entry picks a row of an array that outgrows the
    cache."""
    visited = [label for label in labels if label in stage.iterated_labels]
    if len(visited) != 1 or visited[0] == stage.iterated_labels[0]:
        return None
    length = math.prod(stage.sizes[label] for label in labels if label != visited[0])
    large = length * stage.sizes[visited[0]] > tuning.cached_cells
    return (stage.iterated_labels.index(visited[0]), length) if large else None


def _memory_order(labels: Labels, positions: LabelPositions) -> tuple[int, ...]:
    """The label with lanes goes last, and before it that of the innermost loop."""
    bound = [positions[label] for label in labels]
    return tuple(sorted(range(len(labels)), key=lambda axis: (bound[axis].lanes, bound[axis].place.scope.depth)))
