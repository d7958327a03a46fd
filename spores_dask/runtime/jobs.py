"""Runs one job, directly or as the body of a Dask task."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from ..exceptions import AccuracyError
from . import routes
from .chunks import Tile, read_chunk, write_chunk
from .entries import Entries
from .interruption import stop_if_unwanted
from .kernels import run_kernel
from .overflow import History, OutOfRangeError, RangeMonitor, in_extended_precision
from .products import rank_product
from .program import SINGLE, Box, Job, Kernel, Pass, RankedProduct, stages_of
from .results import allocate
from .stages import run_stage
from .stopwatch import timed_job, timed_steps
from .store import Store
from .threads import single_threaded_blas

HISTORY = -1  # its key in a job's result, beside those of the buffers


@timed_job
def run_job(job: Job, scalars: tuple[Any, ...], *inputs: Any) -> Any:
    if job.allocate:
        return {buffer: allocate(job.buffers[buffer], order) for buffer, order in job.allocate}
    # A list holds several chunks that are kept together on a worker.
    inputs = tuple(item for given in inputs for item in (given if type(given) is list else [given]))
    histories = [result[HISTORY] for result in inputs[len(job.blocks) :] if HISTORY in result]
    underflowed = any(history.underflowed for history in histories)
    if not (job.extended or any(history.extended for history in histories)):
        with suppress(OutOfRangeError):
            return _run(job, scalars, inputs, History(underflowed))
    try:
        return _run(in_extended_precision(job), scalars, inputs, History(underflowed, extended=True))
    except OutOfRangeError:
        raise AccuracyError(
            "A product of sparse matrices was reordered, and left the range of floats in that order. "
            "Scale its factors nearer to 1."
        ) from None


def _run(job: Job, scalars: tuple[Any, ...], inputs: tuple[Any, ...], earlier: History) -> Any:
    if job.leg and job.passes:
        job = routes.compacted(job, inputs[-1])
    store, monitor = Store(job.buffers, job.partial), RangeMonitor(earlier)
    for buffer, value in zip(job.scalars, scalars, strict=True):
        store.tiles[buffer].append(Tile(np.asarray(value, job.buffers[buffer].dtype), ()))
    for block, chunk in zip(job.blocks, inputs, strict=False):
        store.tiles[block.buffer].append(read_chunk(chunk, block, job.buffers[block.buffer]))
    for buffers, result in zip(job.takes, inputs[len(job.blocks) :], strict=True):
        for buffer in buffers:
            if isinstance(result[buffer], np.ndarray):
                store.shared[buffer] = result[buffer]
            else:
                store.tiles[buffer] += [_widened(tile, job.buffers[buffer].dtype) for tile in result[buffer]]
    if job.leg and job.leg.action in ("list", "index"):
        return routes.worked_out(job.leg, store, inputs)
    # Rewritten operations would warn about values that the expression as written never has.
    errors = np.errstate(all="ignore", over="call", under="call", call=monitor)
    with errors, single_threaded_blas() if job.single_threaded else nullcontext():
        with routes.following(job, store, inputs[-1]) if job.leg else nullcontext():
            for work, slabs in job.passes:
                _run_pass(work, slabs, store, monitor)
        if job.chunk is not None:
            return write_chunk(store.region(job.chunk.buffer, job.chunk.box), job.chunk)
        combined = {buffer: [_as_tile(store.region(buffer, box), box)] for buffer, box in job.combine}
    kept: dict[int, Any] = {buffer: list(map(_detached, store.tiles[buffer])) for buffer in job.keep} | combined
    for buffer in job.rounded:
        kept[buffer] = list(map(_rounded, kept[buffer]))
    if monitor.underflowed or earlier.extended:
        kept[HISTORY] = History(monitor.underflowed, earlier.extended)
    return kept


def _run_pass(work: Pass, slabs: tuple[Box, ...], store: Store, monitor: RangeMonitor) -> None:
    for slab, spans in with_spans(work, slabs):
        stop_if_unwanted()
        for step in timed_steps(work.steps):
            if reordering := [stage for stage in stages_of(step) if stage.reordered]:
                monitor.begin_step()
            if isinstance(step, Kernel):
                run_kernel(step, store, slab, spans)
            elif isinstance(step, RankedProduct):
                rank_product(step, store, slab, spans[step.stages[1].target])
            else:
                run_stage(step, store, slab, spans[step.target])
            if reordering:
                monitor.end_step(reordering, store, slab)
        for buffer in spans.keys() - work.outputs:
            store.drop(buffer)
    store.end_pass()


def with_spans(work: Pass, slabs: tuple[Box, ...]) -> Iterator[tuple[Box, dict[int, Box]]]:
    """Each slab, with the box that each target's tile covers while it runs."""
    whole = tuple([(first[0], last[1]) for first, last in zip(slabs[0], slabs[-1], strict=True)])
    stages = work.stages
    for slab in slabs:
        yield slab, {stage.target: whole if stage.target in work.outputs else slab for stage in stages}


def _as_tile(region: np.ndarray | Entries, box: Box) -> Tile | Entries:
    return _detached(region) if isinstance(region, Entries) else Tile(region, box)


def _rounded(tile: Tile) -> Tile:
    """The tile in float32, unless that cannot hold it."""
    with suppress(FloatingPointError), np.errstate(all="ignore", over="raise"):
        return Tile(tile.values.astype(SINGLE), tile.box) if tile.values.dtype == float else tile
    return tile


def _widened(tile: Any, dtype: str) -> Any:
    """A tile that may have travelled as float32, in its buffer's dtype."""
    if isinstance(tile, Tile) and tile.values.dtype == SINGLE:
        return Tile(tile.values.astype(dtype, copy=False), tile.box)
    return tile


def _detached(tile: Any) -> Any:
    """A tile that does not drag the chunk that it was cut from across the network."""
    return Entries(*tile[:4]) if isinstance(tile, Entries) and tile.whole is not None else tile
