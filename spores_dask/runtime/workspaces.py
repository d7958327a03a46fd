"""Runs a job again and again, as a list of calls whose arguments are all settled.

Finding each step's operands takes `run_job` some tenths of a millisecond, during which other threads wait for the GIL.
A *workspace* has a fixed array for each dense value that the job makes, and the table of each kernel on each slab. A
run only writes into those tables where the inputs lie, and makes the calls.
"""

import math
import weakref
from array import array
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import sparse

from . import compiler, stopwatch
from .boxes import extents, overlap, slices
from .chunks import Tile, read_chunk, write_chunk
from .entries import Entries
from .interruption import stop_if_unwanted
from .jobs import run_job, with_spans
from .kernels import KernelCall, values_in_place
from .ones import promise
from .overflow import History, OutOfRangeError, RangeMonitor
from .pieces import address_of
from .program import Block, Box, Fused, Job, Kernel, Pass, Slot, Stage, stages_of
from .stages import dense_evaluator
from .store import Store, aligned_array
from .threads import single_threaded_blas

MOST_CELLS = 2**19  # in the workspaces of all jobs of a plan, which so keep about four megabytes
_BY_ENTRIES = ("height", "block", "batch")  # the roles of the words that depend on the sparse inputs
_SKIPPED = 7  # runs that go without the workspace, after one that it has had to give up


class _UnsettledError(Exception):
    """Raised if a job's calls cannot be settled beforehand, or would keep too much memory."""


def repeated(job: Job, scalars: tuple[Any, ...], most_cells: int) -> Callable[..., Any]:
    """The job as a function of its inputs, for many calls."""
    if not _may_settle(job):
        return partial(run_job, job, scalars)
    idle: list[_Workspace] = []  # there are as many as calls have run at once
    skips = 0.0

    def run(*chunks: Any) -> Any:
        nonlocal skips
        if skips > 0 or stopwatch.is_running():
            skips -= 1
            return run_job(job, scalars, *chunks)
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = None
        try:
            workspace = workspace or _Workspace(job, scalars, most_cells)
            return workspace.run(chunks)
        except _UnsettledError:
            skips = math.inf
        except OutOfRangeError:  # which may be harmless
            skips = _SKIPPED
        finally:
            if workspace:
                idle.append(workspace)
        return run_job(job, scalars, *chunks)

    return run


def _may_settle(job: Job) -> bool:
    """Whether the job reads nothing but chunks, and makes only dense arrays, by kernels and by NumPy's arithmetic."""
    if not job.passes or job.takes or job.combine or job.extended or job.leg or job.rounded:
        return False
    if any(0 in buffer.shape for buffer in job.buffers.values()):
        return False
    return all(_may_settle_step(step, len(slabs), job) for work, slabs in job.passes for step in work.steps)


def _may_settle_step(step: Stage | Fused, slabs: int, job: Job) -> bool:
    stages = stages_of(step)
    if any(stage.method not in ("loop", "blas") or job.buffers[stage.target].sparse for stage in stages):
        return False
    if not isinstance(step, Kernel):
        return slabs == 1 and not (stages[0].key or any(job.buffers[op.attr].sparse for op in stages[0].loads))
    iterating = next((stage for stage in stages if stage.iterated), None)
    is_staged = any(slot.role == "staged" for slot in step.slots)
    return not is_staged and (iterating is None or values_in_place(step, iterating))


class _FixedStore(Store):
    """A store whose arrays are kept from run to run. What would be done to them is added to `calls` instead."""

    def __init__(self, job: Job, most_cells: int) -> None:
        super().__init__(job.buffers, frozenset())
        self.calls: list[Callable[[], Any]] = []
        self.copied: set[int] = set()  # the buffers whose arrays those calls read
        self.alive: list[np.ndarray] = []
        self._cells_left = most_cells

    def reserve(self, cells: int) -> None:
        self._cells_left -= cells
        if self._cells_left < 0:
            raise _UnsettledError

    def dense(self, buffer: int, box: Box) -> np.ndarray:
        touching = [(tile, part) for tile in self.tiles[buffer] if (part := overlap(tile.box, box)) is not None]
        if len(touching) == 1 and touching[0][1] == box:
            return touching[0][0].values[slices(box, touching[0][0].box)]
        if (buffer, box, ()) not in self._gathered:
            values = self._gathered[buffer, box, ()] = self._fresh(buffer, extents(box), blank=True)
            for tile, part in touching:
                self._copy(buffer, values[slices(part, box)], tile.values[slices(part, tile.box)])
        return self._gathered[buffer, box, ()]

    def contiguous(self, buffer: int, box: Box, order: tuple[int, ...]) -> np.ndarray:
        if (values := self.dense(buffer, box).transpose(order)).flags.c_contiguous:
            return values
        if (buffer, box, order) not in self._gathered:
            self._gathered[buffer, box, order] = self._fresh(buffer, values.shape, blank=True)
            self._copy(buffer, self._gathered[buffer, box, order], values)
        return self._gathered[buffer, box, order]

    def memory(self, key: Any, shape: Sequence[int], dtype: str, make: Any = np.empty) -> np.ndarray:
        self.reserve(math.prod(shape))
        self.alive.append(values := aligned_array(np.empty, shape, dtype))
        return values

    def _fresh(self, buffer: int, shape: Sequence[int], blank: bool, again: bool = False) -> np.ndarray:
        values = self.memory(buffer, shape, self.buffers[buffer].dtype)
        if not blank:
            self.calls.append(partial(values.fill, self.identity(buffer)))
        return values

    def _copy(self, buffer: int, target: np.ndarray, source: np.ndarray) -> None:
        self.copied.add(buffer)
        self.calls.append(partial(np.copyto, target, source))


class _DenseInput:
    """A dense chunk's place. Kernels read it where it lies, unless something else needs it in the fixed array."""

    def __init__(self, block: Block, fixed: np.ndarray) -> None:
        self.block, self.shape, self.dtype = block, fixed.shape, fixed.dtype
        self.fixed: np.ndarray | None = fixed  # which is dropped untouched, unless the chunk has to be copied
        self.words: list[tuple[array[int], int, int]] = []  # a table, a place in it, and the bytes into the chunk

    def note(self, table: "array[int]", at: int) -> None:
        """Remembers the table's word if it is an address within the fixed array."""
        assert self.fixed is not None
        if 0 <= (offset := table[at] - address_of(self.fixed)) < self.fixed.nbytes:
            self.words.append((table, at, offset))

    def point_at(self, values: np.ndarray) -> Any:
        """Returns what has to live until the kernels have run."""
        if self.fixed is not None:
            self.fixed[...] = values
            return None
        if not values.flags.carray:
            values = np.require(values, requirements=("C", "A"))
        address = address_of(values)
        for table, at, offset in self.words:
            table[at] = address + offset
        return values


class _SettledKernel:
    """A kernel on one slab. The words for its sparse pieces are written by `point_at`."""

    def __init__(self, kernel: Kernel, store: _FixedStore, slab: Box, spans: dict[int, Box]) -> None:
        self.kernel, self.slab, self.spans = kernel, slab, spans
        call = KernelCall(kernel, store, slab)
        words = [0 if slot.role in _BY_ENTRIES else call.word(slot, spans) for slot in kernel.slots]
        if call.copies:
            raise _UnsettledError
        self.table, self.format = array("q", [0, 0, *words]), call.format
        self.alive: list[object] = []

    @property
    def slots(self) -> list[tuple[int, Slot]]:
        """Each with its place in the table."""
        return list(enumerate(self.kernel.slots, 2))

    def point_at(self, store: Store) -> KernelCall:
        """Points at the store's sparse tiles. The words hold for as long as the result lives."""
        call = KernelCall(self.kernel, store, self.slab)
        self.alive = call.write_pieces(self.table)
        for at, slot in self.slots:
            if slot.role in _BY_ENTRIES:
                self.table[at] = call.word(slot, self.spans)
        self.format = call.format
        return call

    def __call__(self) -> None:
        compiler.call(self.kernel.source, self.format, self.table.buffer_info()[0])


class _Workspace:
    def __init__(self, job: Job, scalars: tuple[Any, ...], most_cells: int) -> None:
        self.job, self.store, self.monitor = job, _FixedStore(job, most_cells), RangeMonitor(History())
        self.kernels: list[_SettledKernel] = []
        self.dense: dict[int, _DenseInput] = {}  # by the positions of their blocks
        self.sparse = [at for at, block in enumerate(job.blocks) if job.buffers[block.buffer].sparse]
        self._pointed: list[weakref.ref[Any] | None] = []  # what the kernels' words for the sparse chunks rest on
        self._most_scratch, self._scratch = most_cells, list[np.ndarray]()  # which those words keep pointing into
        for buffer, value in zip(job.scalars, scalars, strict=True):
            self.store.tiles[buffer].append(Tile(np.array(value, job.buffers[buffer].dtype), ()))
        for at, block in enumerate(job.blocks):
            if not job.buffers[block.buffer].sparse:
                fixed = np.empty(extents(block.box), job.buffers[block.buffer].dtype)
                self.store.tiles[block.buffer].append(Tile(fixed, block.box))
                self.dense[at] = _DenseInput(block, fixed)
        for work, slabs in job.passes:
            self._add_pass(work, slabs)
        self.result = None if job.chunk is None else self.store.dense(job.chunk.buffer, job.chunk.box)
        self.store.copied.update(job.keep, [] if job.chunk is None else [job.chunk.buffer])
        for place in self.dense.values():
            if place.block.buffer in self.store.copied:
                self.store.reserve(math.prod(place.shape))
            else:
                place.fixed, self.store.tiles[place.block.buffer] = None, []

    def run(self, chunks: tuple[Any, ...]) -> Any:
        job, alive = self.job, [self._point_at_sparse(chunks)]
        for at, place in self.dense.items():
            values = chunks[at]
            if type(values) is not np.ndarray or values.shape != place.shape or values.dtype != place.dtype:
                values = read_chunk(values, place.block, job.buffers[place.block.buffer]).values  # type: ignore[union-attr]
            alive.append(place.point_at(values))
        errors = np.errstate(all="ignore", over="call", under="call", call=self.monitor)
        with errors, single_threaded_blas() if job.single_threaded else nullcontext():
            for call in self.store.calls:
                call()
            if job.chunk is not None and self.result is not None:
                return write_chunk(self.result.copy("K"), job.chunk)
        return {buffer: [Tile(t.values.copy("K"), t.box) for t in self.store.tiles[buffer]] for buffer in job.keep}

    def _point_at_sparse(self, chunks: tuple[Any, ...]) -> Any:
        """Writes the kernels' words for the sparse chunks, unless those have the arrays of the last run. Returns what
        has to live until the kernels have run."""
        arrays = self._arrays_of(chunks)
        if len(arrays) == len(self._pointed) > 0 and all(
            last is new or (last is not None and new is not None and last() is new)
            for last, new in zip(self._pointed, arrays, strict=True)
        ):
            return None
        self._pointed, self._scratch, store, are_unchanged = [], [], Store(self.job.buffers, frozenset()), True
        for at in self.sparse:
            block, chunk = self.job.blocks[at], chunks[at]
            store.tiles[block.buffer].append(tile := read_chunk(chunk, block, self.job.buffers[block.buffer]))
            are_unchanged &= bool(arrays) and type(tile) is Entries and _is_chunk_itself(tile, chunk)
        calls = [kernel.point_at(store) for kernel in self.kernels]
        scratch = [values for call in calls for values in call.scratch]
        if are_unchanged and all(call.is_in_place for call in calls) and _cells_of(scratch) <= self._most_scratch:
            self._pointed, self._scratch = [None if each is None else weakref.ref(each) for each in arrays], scratch
        return calls

    def _arrays_of(self, chunks: tuple[Any, ...]) -> list[Any]:
        """The arrays of the sparse chunks, and any promise about their values. Nothing, unless all are plain COO."""
        arrays: list[Any] = [promise()]
        for at in self.sparse:
            chunk = chunks[at]
            if (
                type(chunk) is not sparse.COO
                or chunk.fill_value != 0
                or chunk.shape != extents(self.job.blocks[at].box)
            ):
                return []
            arrays += chunk.coords, chunk.data
        return arrays

    def _add_pass(self, work: Pass, slabs: tuple[Box, ...]) -> None:
        calls = self.store.calls
        for slab, spans in with_spans(work, slabs):
            if slab != slabs[0]:
                calls.append(stop_if_unwanted)
            for step in work.steps:
                is_monitored = any(stage.reordered for stage in stages_of(step))
                if is_monitored:
                    calls.append(self.monitor.begin_step)
                if isinstance(step, Kernel):
                    self._add_kernel(step, slab, spans)
                else:
                    self._add_stage(stages_of(step)[0], slab)
                if is_monitored:
                    calls.append(self.monitor.raise_if_flagged)
            for buffer in spans.keys() - work.outputs:
                self.store.drop(buffer)

    def _add_kernel(self, kernel: Kernel, slab: Box, spans: dict[int, Box]) -> None:
        settled = _SettledKernel(kernel, self.store, slab, spans)
        for at, slot in settled.slots:
            for place in self.dense.values():
                if slot.role == "read" and slot.buffer == place.block.buffer:
                    place.note(settled.table, at)
        self.kernels.append(settled)
        self.store.calls.append(settled)

    def _add_stage(self, stage: Stage, slab: Box) -> None:
        if self.store.tiles[stage.target]:  # an earlier pass has added to it
            raise _UnsettledError
        self.store.copied.update(op.attr for op in stage.loads)
        evaluate, box = dense_evaluator(stage, self.store, slab), stage.box_of(stage.labels, slab)
        target = self.store.target(stage.target, box, box, tuple(range(len(box))), assigned=True)
        self.store.calls.append(lambda: target.__setitem__(..., evaluate()))


def _is_chunk_itself(tile: Entries, chunk: Any) -> bool:
    return tile.coords is chunk.coords and tile.data is chunk.data and tile.data.flags.c_contiguous


def _cells_of(arrays: Sequence[np.ndarray]) -> int:
    """The cells of the arrays' memory, which some of them share."""
    return sum({address_of(values): values.size for values in arrays}.values())
