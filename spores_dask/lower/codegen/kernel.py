"""Fuses stages into one loop over rows. Within a row, stages share one loop over the stored entries
until one needs a sum that this loop is still adding up."""

from collections.abc import Collection

from ...ir.functions import code_of
from ...ir.nodes import FLOAT
from ...runtime.program import BATCH_LANES, Buffer, Kernel, Slot, Stage
from .arrays import Arguments, Array, Positions
from .expressions import MOST_LANES, Expressions, add, on_lanes, zero
from .scopes import Scope, Value, assignment, element, pointer

HEADER = [
    "import math",
    "import numpy as np",
    "from spores_dask.runtime.elementary import exp, log",
    "from spores_dask.runtime.intrinsics import *",
    "",
]
_AHEAD = 12  # entries: about the latency of the last-level cache
_STREAM_AHEAD = 128
_MOST_OPS, _MOST_LABELS = 400, 12  # Python limits how deeply blocks nest


def can_compile(stage: Stage) -> bool:
    # A row times a small matrix is as quick in a kernel as in BLAS, and does not break the loop over rows.
    by_row = len(stage.split) == 1 and stage.split[0] in stage.labels and sorted(stage.sizes)[-2:][0] <= MOST_LANES
    small = (
        stage.method == "blas" and by_row and len(stage.sizes) <= 3 and stage.sizes[stage.split[0]] == max(stage.sizes)
    )
    if not (stage.method == "loop" or small) or not stage.ops[-1].labels + stage.driver_labels:
        return False
    if len(stage.ops) > _MOST_OPS or len(stage.sizes) > _MOST_LABELS or max(stage.sizes) >= 2**31:
        return False
    if stage.drivers and stage.ops[stage.drivers[0]].labels != stage.driver_labels:
        return False
    return all(op.kind != "map" or code_of(op.attr, op.dtype) for op in stage.ops)


def row_label(stage: Stage) -> int:
    """The label of the outermost loop."""
    widest = max((op.labels for op in stage.loads), key=len)
    return (stage.driver_labels or stage.split or widest)[0]


def write_kernel(stages: tuple[Stage, ...], buffers: dict[int, Buffer], needed_outside: Collection[int]) -> Kernel:
    writer = _KernelWriter(stages, buffers)
    for number, stage in enumerate(stages):
        writer.add(number, private=stage.target not in needed_outside)
    return writer.finish()


def _batched_ops(stage: Stage) -> list[int]:
    """The costly functions that the stage evaluates once for each entry."""
    visited = set(stage.driver_labels)
    return [
        at
        for at, op in enumerate(stage.ops)
        if on_lanes(op) and len(visited) > 1 and stage.driver_labels[-1] in op.labels and visited >= set(op.labels)
    ]


class _KernelWriter:
    def __init__(self, stages: tuple[Stage, ...], buffers: dict[int, Buffer]) -> None:
        self.stages, self.buffers = stages, buffers
        self.root = Scope("def kernel(table):")
        self.arguments = Arguments(stages, buffers, self.root)
        self.rows = self.arguments.extent(0, row_label(stages[0]))
        self.row = Scope(f"for i in range({self.rows}):", self.root)
        self.first_loop = True
        self.prefetched: set[str] = set()
        self.rank = max(len(stage.driver_labels) for stage in stages)
        self.entry: Scope | None = None
        self.unfinished: set[int] = set()  # targets of the open loop over entries
        self.after_entries: list[str] = []
        self.after_rows: list[str] = []
        self.has_batches = any(map(_batched_ops, stages))
        self.batches: dict[int, str] = {}  # by an operation's identity

    def add(self, number: int, private: bool) -> None:
        stage = self.stages[number]
        if any(op.attr in self.unfinished for op in stage.loads):
            self._close_entries()
        row, last = row_label(stage), len(stage.ops) - 1
        expressions = Expressions(self.arguments, number, self.row, self._piece_pointer)
        for at in _batched_ops(stage):
            expressions.batched[at] = self._batch(expressions, at)
        positions, outer = self._enter(stage)
        if stage.drivers:
            self.unfinished.add(stage.target)
        target = self.buffers[stage.target]
        own = [label for label in stage.labels if label not in positions]
        inner = expressions.bind(own, last, positions, outer, lanes=target.dtype == FLOAT and not target.sparse)
        summed = tuple(label for label in stage.summed if label not in positions)

        def term() -> str:
            value = (
                expressions.total(last, summed, target.dtype, positions)
                if summed
                else expressions.value(last, positions)
            )
            return value.cast(target.dtype)

        def plus(total: str) -> str:
            return (
                add(total, term(), target.dtype) if summed else expressions.plus(total, last, target.dtype, positions)
            )

        if target.sparse:
            values = self._piece_pointer(Slot("emit", number, stage.target, tuple(own))).code
            offset = self.arguments.offset(number, (-1, *own), positions | {-1: Value("e", outer)})
            inner.lines.append(assignment(values, offset.code, target.dtype, term()))
        else:
            lanes = max((positions[label].lanes for label in own), default=0)
            scatters = any(label in stage.driver_labels[1:] for label in stage.labels)
            in_register = inner is outer and not scatters and (bool(stage.drivers) or row not in stage.labels)
            assigned = private and row in stage.labels and (in_register or not stage.drivers)
            cell = _Cell(self.arguments, number, positions, lanes, row if assigned else None)
            if in_register:
                home, pending = (self.row, self.after_entries) if stage.drivers else (self.root, self.after_rows)
                total = home.variable("s", zero(target.dtype, lanes))
                inner.lines.append(f"{total} = {plus(total)}")
                pending.append(cell.write(total if assigned else add(cell.read(), total, target.dtype)))
            else:
                inner.lines.append(cell.write(term() if assigned else plus(cell.read())))
        inner.close(outer)

    def finish(self) -> Kernel:
        self._close_entries()
        self.row.close(self.root)
        self.root.lines += self.after_rows
        if self.rank:
            width = 2 * self.rank - 1 + len(self.arguments.piece_slots)
            self.root.lines[:0] = [
                "count = table[0]",
                "pieces = pointer(table[1], np.int64)",
                f"width = {width}",
            ]
        source = "\n".join([*HEADER, *self.root.text(), ""])
        return Kernel(source, self.stages, tuple(self.arguments.slots), tuple(self.arguments.piece_slots))

    def _enter(self, stage: Stage) -> tuple[Positions, Scope]:
        """The loop in which the stage runs, and the positions that it gives."""
        outer = self._open_entries() if stage.drivers else self.row
        visited = {label: Value(f"j{n}", outer) for n, label in enumerate(stage.driver_labels[1:], 1)}
        return {row_label(stage): Value("i", self.row), **visited}, outer

    def _batch(self, expressions: Expressions, at: int) -> str:
        """An array of a costly function at each of the row's entries, computed a whole vector at a time."""
        if (identity := expressions.identity(at)) not in self.batches:
            op, batch = expressions.ops[at], self.arguments.batch(expressions.number, identity)
            positions, entry = self._enter(expressions.stage)
            entry.lines.append(f"{batch}[e + shift] = {expressions.value(op.args[0], positions).cast(FLOAT)}")
            self._close_entries()
            values = on_lanes(op).format(f"load({batch}, e, {BATCH_LANES})")
            self.row.lines += [
                f"store({batch}, filled, zeros({BATCH_LANES}))",  # stray subnormal numbers would be slow
                f"for e in range(0, filled, {BATCH_LANES}):",
                f"    store({batch}, e, {values})",
            ]
            self.batches[identity] = batch
        return self.batches[identity]

    def _open_entries(self) -> Scope:
        if self.entry is None:
            piece = Scope("for p in range(0, count * width, width):", self.row)
            piece.lines.append("starts = pointer(pieces[p], np.int64)")
            if self.has_batches:
                self.row.lines.append("filled = 0")
                piece.lines += ["shift = filled - starts[i]", "filled = shift + starts[i + 1]"]
            self.entry = Scope("for e in range(starts[i], starts[i + 1]):", piece)
            for axis in range(1, self.rank):
                piece.lines.append(f"along{axis} = pointer(pieces[p + {2 * axis - 1}], np.int32)")
                self._read_ahead(piece, f"along{axis}")
                piece.lines.append(f"origin{axis} = pieces[p + {2 * axis}]")
                self.entry.lines.append(f"j{axis} = along{axis}[e] + origin{axis}")
        return self.entry

    def _close_entries(self) -> None:
        if self.entry is not None:
            self._prefetch(self.entry)
            self.entry.close(self.row)
            self.row.lines += self.after_entries
            self.first_loop = False
        self.entry, self.unfinished, self.after_entries = None, set(), []

    def _prefetch(self, entry: Scope) -> None:
        """Asks early for the rows that later entries will gather. A second loop finds them in the cache."""
        fresh = {array: row for array, row in self.arguments.gathered.items() if array not in self.prefetched}
        if fresh and entry.parent is not None:
            self.prefetched.update(fresh)
            entry.parent.lines.append(f"last = starts[{self.rows}] - 1")
            entry.lines[:0] = [f"ahead = min(e + {_AHEAD}, last)"] + [
                f"prefetch({array}, (along{axis}[ahead] + origin{axis}) * {length}, {min(length, MOST_LANES)})"
                for array, (axis, length) in fresh.items()
            ]

    def _piece_pointer(self, slot: Slot) -> Value:
        assert self.entry is not None and self.entry.parent is not None
        column = 2 * self.rank - 1 + self.arguments.piece_column(slot)
        code = pointer(f"pieces[p + {column}]", self.buffers[slot.buffer].dtype)
        if code not in self.entry.parent.known:
            self._read_ahead(self.entry.parent, self.entry.parent.constant(code, "d"))
        return Value(self.entry.parent.known[code], self.entry)

    def _read_ahead(self, piece: Scope, stream: str) -> None:
        """The hardware loses track of several pieces that are each read a few entries at a time."""
        if self.first_loop:
            piece.lines.append(f"prefetch({stream}, starts[i] + {_STREAM_AHEAD}, 32)")


class _Cell:
    """The element, or the lanes, of a stage's target at the current positions."""

    def __init__(self, arguments: Arguments, number: int, positions: Positions, lanes: int, row: int | None) -> None:
        self.dtype = arguments.buffers[arguments.stages[number].target].dtype
        array: Array = arguments.write(number, positions, row)
        labels = tuple(arguments.stages[number].labels[axis] for axis in array.axes)
        self.pointer, self.offset, self.lanes = (
            array.pointer,
            arguments.offset(number, labels, positions).code,
            lanes,
        )

    def read(self) -> str:
        if self.lanes:
            return f"load({self.pointer}, {self.offset}, {self.lanes})"
        return element(self.pointer, self.offset, self.dtype)

    def write(self, value: str) -> str:
        if self.lanes:
            return f"store({self.pointer}, {self.offset}, {value})"
        return assignment(self.pointer, self.offset, self.dtype, value)
