"""Fuses stages into one loop over rows. Within a row, stages share one loop over the stored entries
until one needs a result that this loop is still adding up."""

from collections.abc import Callable, Collection

from ...ir.functions import code_of, identity_of
from ...runtime.program import BATCH_LANES, Buffer, Kernel, Slot, Stage
from .arrays import Arguments, Positions
from .elementary import evaluated
from .expressions import MOST_LANES, StageCode, combined, is_series
from .memory import Pointer
from .scopes import Scope
from .values import Position, Value, Variable, constant, loop, where

_AHEAD = 12  # entries: about the latency of the last-level cache
_STREAM_AHEAD, _STREAM_RUN = 128, 32  # entries of a piece that are asked for at the start of each row
_MOST_OPS = 400  # a longer stage takes longer to compile than NumPy to run it


def can_compile(stage: Stage) -> bool:
    # A row times a small matrix is as quick in a kernel as in BLAS, and does not break the loop over rows.
    by_row = len(stage.split) == 1 and stage.split[0] in stage.labels and sorted(stage.sizes)[-2:][0] <= MOST_LANES
    small = (
        stage.method == "blas" and by_row and len(stage.sizes) <= 3 and stage.sizes[stage.split[0]] == max(stage.sizes)
    )
    if not (stage.method == "loop" or small) or not stage.ops[-1].labels + stage.driver_labels:
        return False
    if len(stage.ops) > _MOST_OPS or max(stage.sizes) >= 2**31:
        return False
    if stage.drivers and stage.ops[stage.drivers[0]].labels != stage.driver_labels:
        return False
    return all(op.kind != "map" or code_of(op.attr, op.dtype) for op in stage.ops)


def row_label(stage: Stage) -> int:
    """The label of the outermost loop."""
    outer = (tuple(label for label in op.labels if label in stage.ops[-1].labels) for op in stage.loads)
    return (stage.driver_labels or stage.split or max(outer, key=len))[0]


def write_kernel(stages: tuple[Stage, ...], buffers: dict[int, Buffer], needed_outside: Collection[int]) -> Kernel:
    writer = _KernelWriter(stages, buffers)
    for number, stage in enumerate(stages):
        writer.add(number, private=stage.target not in needed_outside)
    return writer.finish()


def _ignores_rows(stage: Stage, buffers: dict[int, Buffer]) -> bool:
    if len(stage.driver_labels) < 2 or buffers[stage.target].sparse or _batched_ops(stage):
        return False
    dense = (op.labels for op in stage.loads if not buffers[op.attr].sparse)
    return all(row_label(stage) not in labels for labels in (stage.labels, *dense))


def _batched_ops(stage: Stage) -> list[int]:
    """The costly functions that the stage evaluates once for each entry."""
    visited = set(stage.driver_labels)
    once = (
        at for at, op in enumerate(stage.ops) if len(visited) > 1 and visited >= set(op.labels) and len(op.args) == 1
    )
    return [at for at in once if is_series(op := stage.ops[at]) and stage.driver_labels[-1] in op.labels]


class _Entries:
    """A loop over the row's entries, in one piece after another."""

    def __init__(self, writer: "_KernelWriter", batches: bool) -> None:
        self.writer, arguments, row = writer, writer.arguments, writer.index
        self.filled = Variable(row.scope, arguments.number(0), 0) if batches else None
        table = Pointer.at(arguments.table.load(arguments.number(1)), "int64")
        self.piece = loop(row.scope, 0, arguments.table.load(arguments.number(0)))
        self.words = Pointer.at(table.load(self.piece), "int64")
        self.starts = Pointer.at(self.word(0), "int64")
        self.first, last = self.starts.load(row), self.starts.load(row + 1)
        if self.filled is not None:
            self.shift = self.filled.get(self.piece.scope) - self.first
            self.filled.set(self.piece.scope, self.shift + last)
        self.index = loop(self.piece.scope, self.first, last)
        self.along = [self.stream(2 * axis - 1, "int32") for axis in range(1, writer.rank)]
        self.columns = [self.column(axis, self.index) for axis in range(1, writer.rank)]
        self.unfinished: set[int] = set()  # targets that it adds to
        self.after: list[Callable[[], None]] = []

    def word(self, column: int) -> Value:
        return self.words.load(self.writer.arguments.number(column))

    def column(self, axis: int, entry: Value) -> Value:
        return self.along[axis - 1].load(entry).to("int64") + self.word(2 * axis)

    def stream(self, column: int, dtype: str) -> Pointer:
        """An array with an element for each entry. The hardware loses track of several that are each read a
        few entries at a time."""
        pointer, scope = Pointer.at(self.word(column), dtype), self.piece.scope
        if self.writer.is_first_loop and scope.known.setdefault(("stream", column), pointer) is pointer:
            pointer.prefetch(self.first + _STREAM_AHEAD, scope, _STREAM_RUN)
        return pointer

    def close(self) -> None:
        """Asks early for the rows that later entries will gather. A second loop finds them in the cache."""
        writer = self.writer
        for key, (array, axis, length) in writer.arguments.gathered.items():
            if key not in writer.prefetched:
                writer.prefetched.add(key)
                ahead, last = self.index + _AHEAD, self.starts.load(writer.rows) - 1
                row = self.column(axis, where(ahead < last, ahead, last))
                array.prefetch(row * length, self.index.scope, min(length, MOST_LANES))
        self.index.scope.close(writer.index.scope)
        for finish in self.after:
            finish()


class _KernelWriter:
    def __init__(self, stages: tuple[Stage, ...], buffers: dict[int, Buffer]) -> None:
        self.stages, self.buffers, self.root = stages, buffers, Scope()
        self.arguments = Arguments(stages, buffers, self.root)
        self.flat = all(_ignores_rows(stage, buffers) for stage in stages)
        self.rows = self.arguments.number(1) if self.flat else self.arguments.extent(0, row_label(stages[0]))
        self.index = loop(self.root, 0, self.rows)
        self.rank = max(len(stage.driver_labels) for stage in stages)
        self.entries: _Entries | None = None  # the open loop
        self.is_first_loop = True
        self.prefetched: set[object] = set()
        self.after_rows: list[Callable[[], None]] = []
        self.batches: dict[int, Pointer] = {}  # by an operation's identity

    def add(self, number: int, private: bool) -> None:
        stage = self.stages[number]
        if self.entries and any(op.attr in self.entries.unfinished for op in stage.loads):
            self._close_entries()
        row, last, target = row_label(stage), len(stage.ops) - 1, self.buffers[stage.target]
        expressions = StageCode(self.arguments, number, self.index.scope, self._at_entry)
        for at in _batched_ops(stage):
            expressions.batched[at] = self._batch(expressions, at)
        positions, outer = self._enter(stage)
        own = [label for label in stage.labels if label not in positions]
        inner = expressions.bind(own, last, positions, outer, lanes=not target.sparse)
        reduced = tuple(label for label in stage.summed if label not in positions)

        def term() -> Value:
            if reduced:
                return expressions.total(last, stage.reducer, reduced, target.dtype, positions)
            return expressions.value(last, positions).to(target.dtype)

        def plus(total: Value) -> Value:
            if reduced:
                return combined(stage.reducer, total, term())
            return expressions.plus(total, last, stage.reducer, positions)

        if target.sparse:
            values, entry = self._at_entry(Slot("emit", number, stage.target, tuple(own)))
            values.store(self.arguments.offset(number, (-1, *own), positions | {-1: Position(entry)}), inner, term())
        else:
            scatters = any(label in stage.driver_labels[1:] for label in stage.labels)
            in_register = inner is outer and not scatters and (bool(stage.drivers) or row not in stage.labels)
            finished = row in stage.labels and (in_register or not stage.drivers)  # within one turn of the row loop
            assigned = finished and (private or (not stage.drivers and set(stage.split) <= set(stage.labels)))
            array = self.arguments.write(
                number, positions, row if finished and private else None, "assign" if assigned else "add"
            )
            cell = self.arguments.offset(number, tuple(stage.labels[axis] for axis in array.axes), positions)
            if in_register:
                home = self.index.scope if stage.drivers else self.root
                total = Variable(
                    home, constant(identity_of(stage.reducer, target.dtype), target.dtype, home), cell.lanes
                )
                total.set(inner, plus(total.get(inner)))

                def finish() -> None:
                    value = total.get(home)
                    if not assigned:
                        value = combined(stage.reducer, array.pointer.load(cell, home, changes=True), value)
                    array.pointer.store(cell, home, value)

                (self.entries.after if stage.drivers and self.entries else self.after_rows).append(finish)
            else:
                array.pointer.store(
                    cell, inner, term() if assigned else plus(array.pointer.load(cell, inner, changes=True))
                )
        inner.close(outer)
        if stage.drivers and self.entries:
            self.entries.unfinished.add(stage.target)

    def finish(self) -> Kernel:
        self._close_entries()
        self.index.scope.close(self.root)
        for finish in self.after_rows:
            finish()
        slots = tuple(self.arguments.slots), tuple(self.arguments.piece_slots)
        return Kernel(self.root.module(), self.stages, *slots, flat=self.flat)

    def _enter(self, stage: Stage) -> tuple[Positions, Scope]:
        """The positions that the stage is given, and the loop in which it runs."""
        positions = {row_label(stage): Position(self.index)}
        if not stage.drivers:
            return positions, self.index.scope
        entries = self.entries = self.entries or _Entries(self, any(map(_batched_ops, self.stages)))
        return positions | dict(
            zip(stage.driver_labels[1:], map(Position, entries.columns), strict=False)
        ), entries.index.scope

    def _batch(self, expressions: StageCode, at: int) -> Callable[[], Value]:
        """Computes a costly function at each of the row's entries, a whole vector at a time."""
        op = expressions.ops[at]
        if (identity := expressions.identity(at)) not in self.batches:
            batch = self.batches[identity] = self.arguments.batch(expressions.number, identity)
            positions, body = self._enter(expressions.stage)
            entries, row = self.entries, self.index.scope
            assert entries is not None and entries.filled is not None
            batch.store(
                entries.index + entries.shift, body, expressions.value(op.args[0], positions).to(op.attr.dtypes[0])
            )
            self._close_entries()
            filled = entries.filled.get(row)
            batch.store(Position(filled, BATCH_LANES), row, filled.like(1))  # stray subnormal numbers would be slow
            run = Position(loop(row, 0, filled, BATCH_LANES), BATCH_LANES)
            batch.store(run, run.place.scope, evaluated(op.attr.function.code, batch.load(run)))
            run.place.scope.close(row)

        def at_entry() -> Value:
            assert self.entries is not None
            return self.batches[identity].load(self.entries.index + self.entries.shift).to(op.dtype)

        return at_entry

    def _close_entries(self) -> None:
        if self.entries is not None:
            self.entries.close()
            self.entries, self.is_first_loop = None, False

    def _at_entry(self, slot: Slot) -> tuple[Pointer, Value]:
        assert self.entries is not None
        column = 2 * self.rank - 1 + self.arguments.piece_column(slot)
        return self.entries.stream(column, self.buffers[slot.buffer].dtype), self.entries.index
