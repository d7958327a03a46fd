"""Runs a small job again and again, as a list of calls whose arguments are all settled.

Finding each step's operands takes `run_job` far longer than a small job's arithmetic. A *workspace* has a fixed array
for each dense buffer, so a run copies the dense inputs in, notes where the sparse ones lie, and makes the calls.
"""

import math
import weakref
from array import array
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from ..ir.functions import identity_of
from . import compiler, stopwatch
from .boxes import extents, inverse
from .chunks import Tile, read_chunk, write_chunk
from .csr import CsrTile
from .jobs import run_job
from .kernels import values_in_place
from .overflow import History, OutOfRangeError, RangeMonitor
from .pieces import address_of, pattern_words, run_words
from .program import BATCH_BYTES, Box, Fused, Job, Kernel, Slot, Stage, stages_of
from .stages import dense_evaluator
from .store import Store
from .threads import single_threaded_blas

_MOST_CELLS = 2**17  # in a workspace, which so takes about a megabyte
_ROLES = {"extent", "read", "add", "assign", "scratch", "batch"}
_OWN_PIECE = compiler.PieceFormat(is_single=True)


def repeated(job: Job, scalars: tuple[Any, ...]) -> Callable[..., Any]:
    """The job as a function of its inputs, for many calls."""
    if not _fits_workspace(job):
        return partial(run_job, job, scalars)
    idle: list[_Workspace] = []  # there are as many as calls have run at once

    def run(*chunks: Any) -> Any:
        if stopwatch.is_running():
            return run_job(job, scalars, *chunks)
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = _Workspace(job, scalars)
        try:
            return workspace.run(chunks)
        except OutOfRangeError:  # which may be harmless
            return run_job(job, scalars, *chunks)
        finally:
            idle.append(workspace)

    return run


def _whole(job: Job, buffer: int) -> Box:
    return tuple((0, n) for n in job.buffers[buffer].shape)


def _fits_workspace(job: Job) -> bool:
    """Whether the job is small, works on whole arrays that are one chunk each, and makes only dense ones."""
    if not job.passes or job.takes or job.combine or job.extended:
        return False
    if any(0 in buffer.shape for buffer in job.buffers.values()):
        return False
    if any(block.box != _whole(job, block.buffer) for block in job.blocks):
        return False
    if sum(math.prod(buffer.shape) for buffer in job.buffers.values() if not buffer.sparse) > _MOST_CELLS:
        return False
    return all(
        len(slabs) == 1 and all(_can_settle(step, slabs[0], job) for step in work.steps) for work, slabs in job.passes
    )


def _can_settle(step: Stage | Fused, slab: Box, job: Job) -> bool:
    for stage in stages_of(step):
        if stage.method not in ("loop", "blas") or job.buffers[stage.target].sparse:
            return False
        if slab != tuple((0, stage.sizes[label]) for label in stage.split):
            return False
    if not isinstance(step, Kernel):
        is_keyed = any(stage.key for stage in stages_of(step))
        return not (is_keyed or any(job.buffers[op.attr].sparse for stage in stages_of(step) for op in stage.loads))
    if step.block_entries or any(slot.role not in _ROLES for slot in step.slots):
        return False
    iterating = [stage for stage in step.stages if stage.iterated]
    if any(math.prod(stage.sizes[n] for n in stage.iterated_labels[1:]) > _MOST_CELLS for stage in iterating):
        return False
    return not iterating or values_in_place(step, iterating[0])


class _SparseInput:
    """The kernels' words for one sparse input. They are written anew when its chunk has other arrays."""

    def __init__(self, box: Box, dtype: str) -> None:
        self.box, self.dtype = box, np.dtype(dtype)
        self.readers: list[tuple[array[int], bool]] = []  # a kernel's row for the piece, and `Kernel.flat`
        self.format, self.any_order = _OWN_PIECE, True
        self._last: tuple[weakref.ref[np.ndarray], ...] = ()

    def call(self, source: str, table: int) -> None:
        compiler.call(source, self.format, table)

    def point_at(self, piece: Any) -> Any:
        """Returns what has to live until the kernels have run."""
        if isinstance(piece, CsrTile):
            if not self.readers or (run := piece.rows(self.box[0], self.any_order)) is None:
                return self.point_at(piece.entries)
            self._last, self.format, alive = (), run.format._replace(is_single=True), list[object]()
            for row, flat in self.readers:
                for at, word in enumerate(run_words(run, 0, flat, alive)):
                    row[at] = word
            return alive
        values = np.ascontiguousarray(piece.data, self.dtype)
        if not (self._last and self._last[0]() is piece.coords and self._last[1]() is values):
            self._last, self.format = (), _OWN_PIECE
            for row, flat in self.readers:
                for at, word in enumerate([*pattern_words(piece, self.box, flat), address_of(values)]):
                    row[at] = word
            self._last = weakref.ref(piece.coords), weakref.ref(values)
        return piece, values


class _Workspace:
    def __init__(self, job: Job, scalars: tuple[Any, ...]) -> None:
        self.job, self.store, self.monitor = job, Store(job.buffers, frozenset()), RangeMonitor(History())
        self.calls: list[Callable[[], Any]] = []
        self.alive: list[object] = []
        for buffer, value in zip(job.scalars, scalars, strict=True):
            self._allocate(buffer)[...] = np.asarray(value, job.buffers[buffer].dtype)
        self.inputs: dict[int, _SparseInput | np.ndarray] = {}
        for buffer, box, *_ in job.blocks:
            _, dtype, is_sparse, _ = job.buffers[buffer]
            self.inputs[buffer] = _SparseInput(box, dtype) if is_sparse else self._allocate(buffer)
        for work, (slab,) in job.passes:
            for step in work.steps:
                self._add(step, slab)

    def run(self, chunks: tuple[Any, ...]) -> Any:
        job, alive = self.job, []
        for block, chunk in zip(job.blocks, chunks, strict=True):
            place = self.inputs[block.buffer]
            if isinstance(place, _SparseInput):
                alive.append(place.point_at(read_chunk(chunk, block, job.buffers[block.buffer])))
            elif type(chunk) is np.ndarray and chunk.shape == place.shape and chunk.dtype == place.dtype:
                place[...] = chunk
            else:
                tile = read_chunk(chunk, block, job.buffers[block.buffer])
                assert isinstance(tile, Tile)
                place[...] = tile.values
        errors = np.errstate(all="ignore", over="call", under="call", call=self.monitor)
        with errors, single_threaded_blas() if job.single_threaded else nullcontext():
            for call in self.calls:
                call()
            if job.chunk is not None:
                return write_chunk(self.store.dense(job.chunk.buffer, job.chunk.box).copy("K"), job.chunk)
        return {buffer: [Tile(t.values.copy("K"), t.box) for t in self.store.tiles[buffer]] for buffer in job.keep}

    def _allocate(self, buffer: int, order: tuple[int, ...] | None = None) -> np.ndarray:
        """The buffer's array, with its axes laid out in `order`."""
        shape, dtype = self.job.buffers[buffer][:2]
        order = tuple(range(len(shape))) if order is None else order
        values = np.zeros([shape[axis] for axis in order], dtype).transpose(inverse(order))
        self.store.tiles[buffer] = [Tile(values, _whole(self.job, buffer))]
        return values

    def _add(self, step: Stage | Fused, slab: Box) -> None:
        is_monitored = any(stage.reordered for stage in stages_of(step))
        if is_monitored:
            self.calls.append(self.monitor.begin_step)
        if isinstance(step, Kernel):
            self._add_kernel(step, slab)
        else:
            (stage,) = stages_of(step)
            evaluate, target = dense_evaluator(stage, self.store, slab), self._allocate(stage.target)
            self.calls.append(lambda: target.__setitem__(..., evaluate()))
        if is_monitored:
            self.calls.append(self.monitor.raise_if_flagged)

    def _add_kernel(self, kernel: Kernel, slab: Box) -> None:
        """The table is the one that `runtime.kernels` describes, with at most one piece."""
        table = array("q", [0, 0, *[self._word(slot, kernel, slab) for slot in kernel.slots]])
        if (iterating := next((stage for stage in kernel.stages if stage.iterated), None)) is not None:
            row = array("q", [0] * (3 * len(iterating.iterated_labels) - 1))
            rows = array("q", [row.buffer_info()[0]])
            table[0], table[1] = 1, rows.buffer_info()[0]
            source = self.inputs[iterating.ops[iterating.iterated[0]].attr]
            assert isinstance(source, _SparseInput)
            source.readers.append((row, kernel.flat))
            source.any_order &= kernel.is_linear
            self.alive.append(rows)
            self.calls.append(partial(source.call, kernel.source, table.buffer_info()[0]))
        else:
            self.calls.append(partial(compiler.compiled(kernel.source, compiler.OWN_FORMAT), table.buffer_info()[0]))
        self.alive.append(table)

    def _word(self, slot: Slot, kernel: Kernel, slab: Box) -> int:
        """The slot's word. What has to happen to its array before the kernel runs joins the calls."""
        stage = kernel.stages[slot.stage]
        box = stage.box_of(slot.labels, slab)
        if slot.role == "extent":
            return extents(box)[0]
        if slot.role == "batch":
            values = np.zeros(math.prod(stage.sizes[label] for label in stage.iterated_labels[1:]) + BATCH_BYTES)
        elif slot.role == "scratch":
            values = np.zeros(math.prod(extents(box)), self.job.buffers[slot.buffer].dtype)
        elif slot.role == "read":
            values = source = self.store.dense(slot.buffer, box).transpose(slot.order)
            if not source.flags.c_contiguous:
                values = source.copy()
                self.calls.append(partial(np.copyto, values, source))
        else:
            values = self._allocate(slot.buffer, slot.order).transpose(slot.order)
            if slot.role == "add":
                _, dtype, _, reducer = self.job.buffers[slot.buffer]
                self.calls.append(partial(values.fill, identity_of(reducer, dtype)))
        self.alive.append(values)
        return address_of(values)
