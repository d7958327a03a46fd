"""A kernel's arguments: the table of words that `runtime.kernels` fills, and addresses within arrays."""

import math
from typing import NamedTuple

from ...runtime.program import Buffer, Labels, Slot, Stage
from .memory import Pointer
from .scopes import Scope
from .values import Position, Value, constant

STATIC_SIZE = 256  # a size up to this is written into the source, so that loops over it unroll
_CACHED_CELLS = 2**16  # an array of this size stays in the second-level cache
Positions = dict[int, Position]


class Array(NamedTuple):
    pointer: Pointer
    axes: tuple[int, ...]  # of the buffer, in the order in which they lie in memory
    written: bool = False


class Arguments:
    def __init__(self, stages: tuple[Stage, ...], buffers: dict[int, Buffer], root: Scope) -> None:
        self.stages, self.buffers, self.root = stages, buffers, root
        self.table = Pointer(Value(["%table"], "pointer", root), "int64")
        self.slots: list[Slot] = []
        self.piece_slots: list[Slot] = []
        self.written: dict[int, Array] = {}
        self.structures: dict[object, int] = {}  # numbers for sums, by which stages share them
        self.gathered: dict[object, tuple[Pointer, int, int]] = {}  # with the driver's axis and the length of a row
        self._words: dict[object, Value] = {}
        self._piece_columns: dict[object, int] = {}

    def number(self, value: int) -> Value:
        return constant(value, "int64", self.root)

    def extent(self, stage: int, label: int) -> Value:
        size, split = self.stages[stage].sizes[label], self._split(stage, (label,))
        if size <= STATIC_SIZE and split == (None,):
            return self.number(size)
        return self._word((size, split), Slot("extent", stage, -1, (label,)))

    def read(self, stage: int, buffer: int, labels: Labels, positions: Positions) -> Array:
        if buffer in self.written:
            return self.written[buffer]
        order = _memory_order(labels, positions)
        return Array(self._pointer(Slot("read", stage, buffer, labels, order)), order)

    def write(self, stage: int, positions: Positions, row: int | None, role: str) -> Array:
        """With `row`, the target is scratch space that holds one row, and lacks that label."""
        target, labels = self.stages[stage].target, self.stages[stage].labels
        order = _memory_order(labels, positions)
        if row is None:
            slot = Slot(role, stage, target, labels, order)
        else:
            order = tuple(axis for axis in order if labels[axis] != row)
            slot = Slot("scratch", stage, target, tuple(labels[axis] for axis in order))
        self.written[target] = Array(self._pointer(slot), order, written=True)
        return self.written[target]

    def batch(self, stage: int, identity: int) -> Pointer:
        """Scratch space for one float at each entry of a row."""
        return Pointer.at(self._word(("batch", identity), Slot("batch", stage, -1, ())), "float64")

    def offset(self, stage: int, labels: Labels, positions: Positions) -> Position:
        """Where an element lies in a contiguous array with these labels. Only the last may have lanes."""
        if not labels:
            return Position(self.number(0))
        index = positions[labels[0]].place
        for label in labels[1:]:
            index = index * self.extent(stage, label) + positions[label].place
        return positions[labels[-1]]._replace(place=index)

    def piece_column(self, slot: Slot) -> int:
        """The slot's place among the piece slots."""
        driver = self.stages[slot.stage].driver_labels
        key = slot if slot.role == "emit" else (slot.buffer, tuple(map(driver.index, slot.labels)))
        if key not in self._piece_columns:
            self._piece_columns[key] = len(self.piece_slots)
            self.piece_slots.append(slot)
        return self._piece_columns[key]

    def _split(self, stage: int, labels: Labels) -> tuple[int | None, ...]:
        split = self.stages[stage].split
        return tuple(split.index(label) if label in split else None for label in labels)

    def _pointer(self, slot: Slot) -> Pointer:
        key = (slot.role, slot.buffer, slot.order, self._split(slot.stage, slot.labels))
        pointer = Pointer.at(self._word(key, slot), self.buffers[slot.buffer].dtype)
        if slot.order and (row := gathered_row(self.stages[slot.stage], tuple(slot.labels[n] for n in slot.order))):
            self.gathered[key] = pointer, *row
        return pointer

    def _word(self, key: object, slot: Slot) -> Value:
        if key not in self._words:
            self._words[key] = self.table.load(self.number(2 + len(self.slots)))
            self.slots.append(slot)
        return self._words[key]


def gathered_row(stage: Stage, labels: Labels) -> tuple[int, int] | None:
    """The driver's axis and the row's length, if each entry picks a row of a matrix that outgrows the cache."""
    visited = [label for label in labels if label in stage.driver_labels]
    if len(visited) != 1 or visited[0] == stage.driver_labels[0]:
        return None
    length = math.prod(stage.sizes[label] for label in labels if label != visited[0])
    large = length > 1 and length * stage.sizes[visited[0]] > _CACHED_CELLS
    return (stage.driver_labels.index(visited[0]), length) if large else None


def _memory_order(labels: Labels, positions: Positions) -> tuple[int, ...]:
    """The label with lanes goes last, and before it that of the innermost loop."""
    bound = [positions[label] for label in labels]
    return tuple(sorted(range(len(labels)), key=lambda axis: (bound[axis].lanes, bound[axis].place.scope.depth)))
