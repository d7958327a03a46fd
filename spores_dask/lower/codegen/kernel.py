"""Fuses stages into one loop over rows. Within a row, stages share one loop over the stored entries
until one needs a result that this loop is still adding up.

A *blocked* kernel takes a block of rows at a time, in several *sweeps*. A sparse sweep finishes the block in one piece
before it starts on the next, so that the operands of that piece's columns stay in the cache.

A long float32 sum into columns may be *staged*: it is added up in float32, and a sample of the rows move the subtotals
of their columns on to float64. So however many entries a column has, a subtotal holds about a hundred of them.
"""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from ...config import Tuning
from ...ir.functions import code_of, identity_of
from ...ir.nodes import FLOAT
from ...plan.schedule.groups import accesses
from ...runtime.program import BATCH_BYTES, LONG_SUM, SINGLE, Buffer, Kernel, Slot, Stage, is_long
from .arrays import Arguments, LabelPositions, Pointer
from .elementary import evaluated
from .entries import EntryLoop, PieceLoop
from .expressions import StageCode, combined, is_series
from .values import Position, Scope, Value, Variable, constant, least, loop, where

_SMALL_MATRIX = 256  # rows and columns
_SAMPLED_ROWS, _GOLDEN = 128, 2654435769  # one row in so many moves its subtotals; 2**32 over the golden ratio
_MOST_OPS = 400  # a longer stage takes longer to compile than NumPy to run it


def can_compile(stage: Stage, tuning: Tuning) -> bool:
    # A row times a small matrix is as quick in a kernel as in BLAS, and does not break the loop over rows.
    by_row = len(stage.split) == 1 and stage.split[0] in stage.labels and sorted(stage.sizes)[-2:][0] <= _SMALL_MATRIX
    small = (
        stage.method == "blas" and by_row and len(stage.sizes) <= 3 and stage.sizes[stage.split[0]] == max(stage.sizes)
    )
    small &= math.prod(sorted(stage.sizes)[:-1]) * np.dtype(stage.ops[-1].dtype).itemsize <= tuning.matrix_bytes
    if not (stage.method == "loop" or small or _joins_rows(stage)) or not stage.ops[-1].labels + stage.iterated_labels:
        return False
    if len(stage.ops) > _MOST_OPS or max(stage.sizes) >= 2**31:
        return False
    if stage.iterated and stage.ops[stage.iterated[0]].labels != stage.iterated_labels:
        return False
    return all(op.kind != "map" or code_of(op.attr, op.dtype) for op in stage.ops)


def _joins_rows(stage: Stage) -> bool:
    """Whether the stage is a `take` that is split along its key, which is longer than its table."""
    if stage.method != "take" or not stage.split:
        return False
    return stage.ops[stage.ops[-1].args[0]].labels == stage.split[:1] and stage.sizes[stage.split[0]] > stage.sizes[-1]


def can_stage(stage: Stage, buffers: dict[int, Buffer]) -> bool:
    """Whether a stage's float32 sum into columns can be staged. A scalar is sooner widened."""
    into_columns = [label in stage.labels for label in stage.iterated_labels] == [False, True]
    return into_columns and len(stage.labels) > 1 and _widens(stage, buffers) and not buffers[stage.target].sparse


def row_label(stage: Stage) -> int:
    """The label of the outermost loop."""
    if key := stage.key:
        return key.labels[0]
    outer = (tuple(label for label in op.labels if label in stage.ops[-1].labels) for op in stage.loads)
    return (stage.iterated_labels or stage.split or max(outer, key=len))[0]


def write_kernel(
    stages: tuple[Stage, ...],
    buffers: dict[int, Buffer],
    needed_outside: Collection[int],
    tuning: Tuning,
    blocked: bool = False,
    staged: Collection[int] = (),
) -> Kernel:
    writer = _KernelWriter(stages, buffers, blocked, staged, tuning)
    for numbers in _sweeps(stages) if writer.blocked else [list(range(len(stages)))]:
        writer.sweep(numbers, needed_outside)
    return writer.finish()


def _ignores_rows(stage: Stage, buffers: dict[int, Buffer]) -> bool:
    if len(stage.iterated_labels) < 2 or buffers[stage.target].sparse or _batched_ops(stage):
        return False
    dense = (op.labels for op in stage.loads if not buffers[op.attr].sparse)
    return all(row_label(stage) not in labels for labels in (stage.labels, *dense))


def _is_linear(stage: Stage) -> bool:
    """Whether two entries in one cell add to the target what their sum would. A batch has no room for duplicates."""
    operand, degrees = stage.ops[stage.iterated[0]], list[float]()
    for op in stage.ops:
        below = [degrees[arg] for arg in op.args]
        if op.kind == "load":
            degrees.append(op.attr == operand.attr)
        elif op.kind == "mul":
            degrees.append(sum(below))
        elif not any(below):
            degrees.append(0)
        else:
            is_sum = op.kind in ("add", "sub", "neg") or (op.kind == "reduce" and op.attr[0] == "add")
            keeps = len(set(below)) == 1 if is_sum else op.kind == "div" and not below[1]
            degrees.append(below[0] if keeps else math.inf)
    return degrees[-1] == 1 and stage.reducer == "add" and "float" in operand.dtype and not _batched_ops(stage)


def _batched_ops(stage: Stage) -> list[int]:
    """The costly functions that the stage evaluates once for each entry."""
    visited = set(stage.iterated_labels)
    once = (
        at for at, op in enumerate(stage.ops) if len(visited) > 1 and visited >= set(op.labels) and len(op.args) == 1
    )
    return [at for at in once if is_series(op := stage.ops[at]) and stage.iterated_labels[-1] in op.labels]


def _sweeps(stages: Sequence[Stage]) -> list[list[int]]:
    """The stages, in runs that are all sparse or all dense. None reads a sum that its own sweep is adding up."""
    sweeps: list[list[int]] = []
    for number, stage in enumerate(stages):
        before = [stages[n] for n in sweeps[-1]] if sweeps else []
        waits = any(op.attr == other.target for other in before for op in stage.loads if other.iterated)
        if not before or waits or bool(stage.iterated) != bool(before[0].iterated):
            sweeps.append([])
        sweeps[-1].append(number)
    return sweeps


def _reads_columns(stage: Stage, buffers: dict[int, Buffer]) -> bool:
    """Whether the stage gathers or scatters."""
    dense = (labels for buffer, labels in accesses(stage) if not buffers[buffer].sparse)
    return any(label in stage.iterated_labels[1:] for labels in dense for label in labels)


def _widens(stage: Stage, buffers: dict[int, Buffer]) -> bool:
    return (stage.ops[-1].dtype, buffers[stage.target].dtype, stage.reducer) == (SINGLE, FLOAT, "add")


def _sums_in_runs(stage: Stage, buffers: dict[int, Buffer]) -> bool:
    """Whether the stage adds float32 terms along a row's entries, into a float64 total. A scalar is sooner widened."""
    has_lanes = bool(stage.iterated) and bool(set(stage.labels) - set(stage.iterated_labels))
    return _widens(stage, buffers) and has_lanes and not set(stage.iterated_labels[1:]) & set(stage.labels)


def _has_few_runs(stage: Stage) -> bool:
    """Whether the subtotals of a row's runs are few enough to be added up in float32 as well."""
    return math.prod(stage.sizes[label] for label in stage.summed) <= LONG_SUM**2


def _added(array: Pointer, cell: Position, scope: Scope, plus: Callable[[Value], Value]) -> Value:
    before = array.load(cell, scope, changes=True)
    return where(cell.mask, plus(before), before) if cell.mask and cell.is_inside else plus(before)


class _KernelWriter:
    def __init__(
        self,
        stages: tuple[Stage, ...],
        buffers: dict[int, Buffer],
        blocked: bool,
        staged: Collection[int],
        tuning: Tuning,
    ) -> None:
        self.stages, self.buffers, self.staged, self.root = stages, buffers, staged, Scope()
        self.arguments = Arguments(stages, buffers, self.root, tuning)
        self.flat = all(_ignores_rows(stage, buffers) for stage in stages)
        self.blocked = blocked and not self.flat
        self.rows = self.arguments.number(1) if self.flat else self.arguments.extent(0, row_label(stages[0]))
        self.block, self.block_end = self.arguments.number(0), self.rows
        if self.blocked:
            height = self.arguments.block_height()
            self.block = loop(self.root, 0, self.rows, height.code)
            self.block_end = least(self.block + height, self.rows)
        self.rank = max(len(stage.iterated_labels) for stage in stages)
        self.entries: EntryLoop | None = None  # the open loop
        self.after_rows: list[Callable[[], None]] = []

    def sweep(self, numbers: Sequence[int], needed_outside: Collection[int]) -> None:
        """One loop over the block's rows."""
        stages = [self.stages[number] for number in numbers]
        self.piece = PieceLoop(self.arguments, self.block.scope) if self.blocked and stages[0].iterated else None
        self.index = loop(self.piece.scope if self.piece else self.block.scope, self.block, self.block_end)
        self.in_runs, self.is_first_loop = any(_sums_in_runs(stage, self.buffers) for stage in stages), True
        self.reads_columns = any(_reads_columns(stage, self.buffers) for stage in stages)
        self.prefetched, self.batches = set[object](), dict[int, Pointer]()  # the latter by an operation's identity
        self.arguments.gathered.clear()
        later = {op.attr for stage in self.stages[numbers[-1] + 1 :] for op in stage.loads}
        for number, stage in zip(numbers, stages, strict=True):
            self._add(number, private=stage.target not in needed_outside, outlives_row=stage.target in later)
        self._close_entries()
        if moving := [number for number in numbers if self._is_staged(self.stages[number])]:
            self._move_subtotals(moving)
        self.index.scope.close(self.block.scope)

    def finish(self) -> Kernel:
        self.block.scope.close(self.root)
        for finish in self.after_rows:
            finish()
        slots = tuple(self.arguments.slots), tuple(self.arguments.piece_slots)
        is_linear = all(_is_linear(stage) for stage in self.stages if stage.iterated)
        return Kernel(self.root.module(), self.stages, *slots, flat=self.flat, is_linear=is_linear)

    def _add(self, number: int, private: bool, outlives_row: bool) -> None:
        stage = self.stages[number]
        if self.entries and any(op.attr in self.entries.unfinished for op in stage.loads):
            self._close_entries()
        row, last, target = row_label(stage), len(stage.ops) - 1, self.buffers[stage.target]
        expressions = StageCode(self.arguments, number, self.index.scope, self._at_entry)
        for at in _batched_ops(stage):
            expressions.batched[at] = self._batch(expressions, at)
        positions, outer = self._enter(stage)
        if key := stage.key:
            outer = expressions.bind_group(key, positions)
        unbound = [label for label in stage.labels if label not in positions]
        inner = expressions.bind(unbound, last, positions, outer, lanes=not target.sparse)
        reduced = tuple(label for label in stage.summed if label not in positions)

        def term(dtype: str = target.dtype) -> Value:
            if reduced:
                summing = dtype if is_long(stage, stage.reducer, reduced) else stage.ops[last].dtype
                return expressions.total(last, stage.reducer, reduced, summing, positions).to(dtype)
            return expressions.value(last, positions).to(dtype)

        def plus(total: Value) -> Value:
            if reduced:
                return combined(stage.reducer, total, term(total.dtype))
            return expressions.plus(total, last, stage.reducer, positions)

        if target.sparse:
            values, entry = self._at_entry(Slot("emit", number, stage.target, tuple(unbound)))
            values.store(
                self.arguments.offset(number, (-1, *unbound), positions | {-1: Position(entry)}), inner, term()
            )
        else:
            scatters = bool(key) or any(label in stage.iterated_labels[1:] for label in stage.labels)
            in_register = inner is outer and not scatters and (bool(stage.iterated) or row not in stage.labels)
            finished = row in stage.labels and not self.piece and (in_register or not stage.iterated)  # in one turn
            assigned = finished and (private or (not stage.iterated and set(stage.split) <= set(stage.labels)))
            if private and finished and not outlives_row:
                is_single = _sums_in_runs(stage, self.buffers) and _has_few_runs(stage)
                array = self.arguments.scratch_row(number, positions, row, SINGLE if is_single else target.dtype)
            elif private and self.blocked and row in stage.labels:
                array = self.arguments.scratch_block(number, positions, self.block, self.block_end, clear=not assigned)
            elif self._is_staged(stage):
                array = self.arguments.write(number, positions, "staged")
            else:
                array = self.arguments.write(number, positions, "assign" if assigned else "add")
            cell = self.arguments.offset(number, tuple(stage.labels[axis] for axis in array.axes), positions)
            if in_register:
                self._accumulate(stage, array.pointer, cell, inner, plus, assigned)
            else:
                array.pointer.store(cell, inner, term() if assigned else _added(array.pointer, cell, inner, plus))
        inner.close(self.index.scope if key else outer)
        if stage.iterated and self.entries:
            self.entries.unfinished.add(stage.target)

    def _is_staged(self, stage: Stage) -> bool:
        return stage.target in self.staged and not self.flat

    def _move_subtotals(self, numbers: Sequence[int]) -> None:
        """Moves the subtotals of some rows' columns on to float64. The rows are sampled by a hash, which no period in
        the pattern can dodge."""
        is_sampled = (self.index * _GOLDEN & 2**32 - 1) < 2**32 // _SAMPLED_ROWS
        scope = loop(self.index.scope, 0, is_sampled.to("int64")).scope
        row = Value(self.index.parts, self.index.dtype, scope)
        entries = EntryLoop(
            self.piece or PieceLoop(self.arguments, scope), row, self.rank, in_runs=False, is_first=False
        )
        entries.index.scope.keep_plain()
        for number in numbers:
            stage, body = self.stages[number], entries.index.scope
            positions = dict(zip(stage.iterated_labels, map(Position, (row, *entries.columns)), strict=True))
            unbound = [label for label in stage.labels if label not in positions]
            inner = StageCode(self.arguments, number, scope, self._at_entry).bind(
                unbound, len(stage.ops) - 1, positions, body
            )
            (subtotals, axes, _), (totals, _, _) = (
                self.arguments.write(number, positions, role) for role in ("staged", "add")
            )
            cell = self.arguments.offset(number, tuple(stage.labels[axis] for axis in axes), positions)
            subtotal, total = (array.load(cell, inner, changes=True) for array in (subtotals, totals))
            totals.store(cell, inner, total + subtotal.to(FLOAT))
            subtotals.store(cell, inner, subtotal.like(0))
            inner.close(body)
        entries.close()
        scope.close(self.index.scope)

    def _accumulate(
        self, stage: Stage, array: Pointer, cell: Position, body: Scope, plus: Callable[[Value], Value], assigned: bool
    ) -> None:
        """Reduces in registers, and writes to the array once the loop has ended."""
        entries = self.entries if stage.iterated else None
        enclosing, dtype = self.index.scope if entries else self.root, array.dtype
        total = running = Variable(enclosing, constant(identity_of(stage.reducer, dtype), dtype, enclosing), cell.lanes)
        if entries and _sums_in_runs(stage, self.buffers):
            run, running = entries.run, Variable(entries.run, constant(0, SINGLE, enclosing), cell.lanes)
            entries.after_run.append(lambda: total.set(run, total.get(run) + running.get(run).to(dtype)))
        running.set(body, plus(running.get(body)))

        def finish() -> None:
            value = total.get(enclosing)
            if not assigned:
                value = combined(stage.reducer, array.load(cell, enclosing, changes=True), value)
            array.store(cell, enclosing, value)

        (entries.after if entries else self.after_rows).append(finish)

    def _enter(self, stage: Stage) -> tuple[LabelPositions, Scope]:
        """The positions that the stage is given, and the loop in which it runs."""
        positions = {row_label(stage): Position(self.index)}
        if not stage.iterated:
            return positions, self.index.scope
        if self.entries is None:
            piece = self.piece or PieceLoop(self.arguments, self.index.scope)
            self.entries = EntryLoop(piece, self.index, self.rank, self.in_runs, self.is_first_loop)
            if self.is_first_loop:
                self.entries.check(self.rows, self.reads_columns)
            if self.reads_columns:  # a vector's gather is no quicker, and few rows are long enough to unroll
                self.entries.index.scope.keep_plain()
        columns = zip(stage.iterated_labels[1:], map(Position, self.entries.columns), strict=False)
        return positions | dict(columns), self.entries.index.scope

    def _batch(self, expressions: StageCode, at: int) -> Callable[[], Value]:
        """Computes a costly function at each of the row's entries, a whole vector at a time."""
        op = expressions.ops[at]
        if (identity := expressions.identity(at)) not in self.batches:
            batch = self.batches[identity] = self.arguments.batch(expressions.number, identity, op.attr.dtypes[0])
            positions, body = self._enter(expressions.stage)
            assert self.entries is not None
            (count, place), row = self.entries.counted(), self.index.scope
            batch.store(place, body, expressions.value(op.args[0], positions))
            self._close_entries()
            filled, lanes = count.get(row), BATCH_BYTES // np.dtype(batch.dtype).itemsize
            batch.store(Position(filled, lanes), row, filled.like(1))  # stray subnormal numbers would be slow
            run = Position(loop(row, 0, filled, lanes), lanes)
            batch.store(run, run.place.scope, evaluated(op.attr.function.code, batch.load(run)))
            run.place.scope.close(row)

        def at_entry() -> Value:
            assert self.entries is not None
            return self.batches[identity].load(self.entries.counted()[1]).to(op.dtype)

        return at_entry

    def _close_entries(self) -> None:
        """A second loop over the row finds the gathered rows in the cache."""
        if self.entries is None:
            return
        for key, gathered in self.arguments.gathered.items():
            if key not in self.prefetched:
                self.prefetched.add(key)
                self.entries.prefetch(*gathered, self.rows)
        self.entries.close()
        self.entries, self.is_first_loop = None, False

    def _at_entry(self, slot: Slot) -> tuple[Pointer, Value]:
        assert self.entries is not None
        column = 3 * self.rank - 2 + self.arguments.piece_column(slot)
        return self.entries.stream(column, self.buffers[slot.buffer].dtype), self.entries.index
