"""The two ways to compute planned arrays: directly in this process, or by handing their tasks to Dask's scheduler."""

import contextvars
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import dask.local
import dask.threaded
import numpy as np
from dask.array.core import Array, finalize
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.system import CPU_COUNT
from distributed import Future

from ..compat.clusters import allowing, bytes_on_purpose
from ..compat.deferred import has_default_scheduler
from ..ir.inputs import Chunks
from ..lift.layers import depth_first
from ..runtime.boxes import chunk_boxes, overlap, slices
from ..runtime.chunks import Tile, write_chunk
from ..runtime.interruption import abandoned_by, has_other_callbacks
from ..runtime.jobs import HISTORY, run_job
from ..runtime.program import Job
from ..runtime.results import rejoined
from ..runtime.workspaces import MOST_CELLS, repeated
from .binding import Binding, ChunkValues, chunk_values


def direct_threads() -> int:
    """The number of threads for a direct run, or 0 if the user's scheduler, pool or callbacks have to see the tasks."""
    if has_other_callbacks() or dask.config.get("pool", None):
        return 0
    get = dask.threaded.get if has_default_scheduler() else dask.base.get_scheduler(cls=Array)
    if get is dask.threaded.get:
        return dask.config.get("num_workers", None) or CPU_COUNT
    return 1 if get is dask.local.get_sync else 0


class Launch(NamedTuple):
    """A job that is ready to run. A *place* is a position among a run's values: first the launches' results, then the
    chunks that they read."""

    run: Callable[..., Any]
    reads: tuple[int, ...]  # places
    users: tuple[int, ...]  # the launches that read its result
    waits: int  # for so many launches


class Launches(NamedTuple):
    """All the jobs of some arrays, each after those that it reads."""

    launches: tuple[Launch, ...]
    chunks: tuple[tuple[int, tuple[int, ...]], ...]  # for each, the number of its argument or constant, and its index
    constants: tuple[ChunkValues, ...]  # numbered after the arguments
    outputs: tuple[tuple[Any, Chunks], ...]  # the places of each one's chunks, in nested lists, and their sizes
    kept: frozenset[int]  # places that outlive their users
    allocations: tuple[int, ...]  # the places of memory that results are written into
    indices: tuple[tuple[tuple[int, ...], ...], ...]  # of each output's chunks, row by row
    is_serial: bool  # as with one job of stages, where the others only cut an output from its result

    def run(self, arguments: Sequence[Any], threads: int, apart: int = 0) -> list[Any]:
        """The arrays' values, but for the first `apart` of them their chunks. Each argument is given by its chunks."""
        sources = (*arguments, *self.constants)
        values: list[Any] = [None] * len(self.launches)
        values += [sources[source][index] for source, index in self.chunks]
        if self.is_serial:
            for at, (run, reads, _, _) in enumerate(self.launches):
                values[at] = run(*[values[place] for place in reads])
        else:
            _Run(self, values).finish(threads)
        unclaimed = _memory_of([values[place] for place in self.allocations]) if self.allocations else set()
        results: list[Any] = [[values[place] for place in flatten(places)] for places, _ in self.outputs[:apart]]
        return results + [_joined(_picked(places, values), sizes, unclaimed) for places, sizes in self.outputs[apart:]]


def prepare_launches(
    bindings: Sequence[Binding], graph: HighLevelGraph, parameters: Sequence[str], wanted: Sequence[tuple[Any, ...]]
) -> Launches | None:
    """The launches for the wanted layers, each given with its chunks. None unless the jobs make them all, and read
    nothing but arguments, data in the graph, and each other's results."""
    if any(binding.machine.is_cluster for binding in bindings):
        return None
    # A job is a pair of numbers, and a chunk is a name with an index.
    jobs = {(n, at): template for n, binding in enumerate(bindings) for at, template in enumerate(binding.templates)}
    makers = {(bindings[job[0]].results[t.result[0]], t.result[1]): job for job, t in jobs.items() if t.result}
    reads: dict[Any, list[Any]] = {}
    for (n, at), template in jobs.items():
        chunks = [(bindings[n].leaves[slot], index) for slot, index in template.chunks]
        reads[n, at] = [makers.get(chunk, chunk) for chunk in chunks] + [(n, earlier) for earlier in template.after]
    results = [(name, index) for name, sizes in wanted for index in itertools.product(*map(range, map(len, sizes)))]
    if not all(chunk in makers for chunk in results):
        return None
    needed = depth_first([makers[chunk] for chunk in results], lambda item: reads.get(item, ()))
    order, chunks = [item for item in needed if item in jobs], [item for item in needed if item not in jobs]
    constants: dict[str, ChunkValues] = {}
    for name in {name for name, _ in chunks}.difference(parameters):
        if (values := chunk_values(graph, name)) is None:
            return None
        constants[name] = values
    sources = {name: number for number, name in enumerate([*parameters, *constants])}
    places = {item: place for place, item in enumerate([*order, *chunks])}
    users: dict[Any, list[int]] = {item: [] for item in needed}
    for job in order:
        for item in reads[job]:
            users[item].append(places[job])

    cells = MOST_CELLS // max(1, sum(bool(jobs[job].job.passes) for job in order))

    def launch(job: Any) -> Launch:
        scalars = tuple([bindings[job[0]].scalars[slot] for slot in jobs[job].scalars])
        run = repeated(jobs[job].job, scalars, cells) if parameters else partial(run_job, jobs[job].job, scalars)
        run = partial(_cut, jobs[job].job, run) if _only_cuts(jobs[job].job) else run
        waits = sum(item in jobs for item in reads[job])
        return Launch(run, tuple([places[item] for item in reads[job]]), tuple(users[job]), waits)

    def nested(name: str, sizes: Chunks, index: tuple[int, ...] = ()) -> Any:
        if len(index) == len(sizes):
            return places[makers[name, index]] if sizes else [places[makers[name, index]]]
        return [nested(name, sizes, (*index, n)) for n in range(len(sizes[len(index)]))]

    allocations = tuple(places[job] for job in order if jobs[job].job.allocate)
    return Launches(
        tuple(map(launch, order)),
        tuple((sources[name], index) for name, index in chunks),
        tuple(constants.values()),
        tuple((nested(name, sizes), sizes) for name, sizes in wanted),
        frozenset([*allocations, *(places[makers[chunk]] for chunk in results)]),
        allocations,
        tuple(tuple(np.ndindex(*map(len, sizes))) for _, sizes in wanted),
        len(order) <= len(wanted) + 1 or sum(not _only_cuts(jobs[job].job) for job in order) <= 1,
    )


def _only_cuts(job: Job) -> bool:
    """Whether the job takes a chunk of an output from other jobs' results, as it is or as their sum."""
    if job.chunk is None or job.passes or job.blocks or job.extended or job.leg:
        return False
    buffer = job.chunk.buffer
    adds = buffer in job.partial and job.buffers[buffer].reducer == "add"
    return set(job.takes) == {(buffer,)} and (len(job.takes) == 1 or adds)


def _cut(job: Job, run: Callable[..., Any], *results: dict[int, Any]) -> Any:
    """The chunk of such a job, which need not `run` if each result has one tile that holds it, and nothing left the
    range of floats."""
    assert job.chunk is not None
    parts, box, dtype = [], job.chunk.box, job.buffers[job.chunk.buffer].dtype
    for result in results:
        tiles = result[job.chunk.buffer]
        if HISTORY in result or len(tiles) != 1 or type(tiles[0]) is not Tile:
            return run(*results)
        values, held = tiles[0]
        if held != box and overlap(held, box) != box:
            return run(*results)
        parts.append(values if held == box else values[slices(box, held)])
    if len(parts) == 1:
        return write_chunk(parts[0], job.chunk)
    with np.errstate(all="ignore"):
        return write_chunk(np.asarray(reduce(partial(np.add, dtype=dtype), parts)), job.chunk)


@cache
def _pool(size: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size, "spores")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # which has none of the threads


class _Run:
    """One run of several launches. The calling thread works too, so it ends even if the pool's threads are all taken.

    The launch that became ready last goes first, and a result is dropped after its last user, to hold little memory.
    """

    def __init__(self, prepared: Launches, values: list[Any]) -> None:
        self.launches, self.kept, self.values = prepared.launches, prepared.kept, values
        self.waits = [launch.waits for launch in self.launches]
        self.unread = [len(launch.users) for launch in self.launches]
        self.ready = [at for at in reversed(range(len(self.waits))) if not self.waits[at]]
        self.left, self.changed = len(self.launches), threading.Condition()
        self.errors: list[BaseException] = []
        self.abandoned = threading.Event()

    def finish(self, threads: int) -> None:
        with abandoned_by(self.abandoned):
            try:
                for _ in range(min(threads, self.left) - 1):
                    _pool(threads - 1).submit(contextvars.copy_context().run, self._work)
                self._work()
            except BaseException as error:  # Ctrl-C may come at any point
                self._fail(error)
            finally:
                self.values = []  # a helper that has not started must not keep them
            if self.errors:
                raise next((error for error in self.errors if not isinstance(error, Exception)), self.errors[0])

    def _work(self) -> None:
        values = self.values
        try:
            while (at := self._take()) is not None:
                launch = self.launches[at]
                values[at] = launch.run(*[values[place] for place in launch.reads])
                self._release(launch, values)
        except BaseException as error:
            self._fail(error)

    def _take(self) -> int | None:
        with self.changed:
            while self.left and not (self.ready or self.errors):
                self.changed.wait()
            return self.ready.pop() if self.left and not self.errors else None

    def _release(self, launch: Launch, values: list[Any]) -> None:
        with self.changed:
            for place in launch.reads:
                if place < len(self.unread) and place not in self.kept:
                    self.unread[place] -= 1
                    if not self.unread[place]:
                        values[place] = None
            for user in reversed(launch.users):
                self.waits[user] -= 1
                if not self.waits[user]:
                    self.ready.append(user)
            self.left -= 1
            if not self.left:
                self.changed.notify_all()
            elif len(self.ready) > 1:  # this thread takes one itself
                self.changed.notify(len(self.ready) - 1)

    def _fail(self, error: BaseException) -> None:
        with self.changed:
            self.errors.append(error)
            self.changed.notify_all()
        self.abandoned.set()


def are_planned(collections: Sequence[Any]) -> bool:
    return bool(collections) and all(isinstance(array, Array) and _is_planned(array) for array in collections)


def _is_planned(array: Array) -> bool:
    """Whether each of the array's layers is ours, or data."""
    graph = array.dask
    return array.name.startswith("spores-") and all(
        isinstance(layer, MaterializedLayer)
        and not layer.annotations
        and (name.startswith("spores-") or not graph.dependencies[name])
        for name, layer in graph.layers.items()
    )


def joined_in_memory(arrays: Sequence[Array]) -> list[Any] | None:
    """Copies of arrays that are nothing but NumPy's chunks in this process, or else None."""
    found = []
    for array in arrays:
        chunks = chunk_values(array.dask, array.name) or {}
        if len(chunks) != array.npartitions or not all(isinstance(c, np.ndarray | np.generic) for c in chunks.values()):
            return None
        keys = array.__dask_keys__()
        found.append(finalize(_picked(keys, {(array.name, *index): chunk for index, chunk in chunks.items()})))
    return found


def run_on_scheduler(
    arrays: Sequence[Array], scheduler: Any = None, optimize_graph: bool = True, **options: Any
) -> list[Any]:
    """Computes arrays that are planned throughout, without the passes that Dask would make over their graphs."""
    get = dask.base.get_scheduler(scheduler=scheduler, collections=arrays)
    graph, is_local = {}, get in (dask.threaded.get, dask.local.get_sync)
    for layer in {name: layer for array in arrays for name, layer in array.dask.layers.items()}.values():
        graph.update(layer.mapping)
        if is_local and isinstance(next(iter(layer.mapping.values()), None), Future):
            raise RuntimeError("The array's chunks are on a cluster whose client is closed, or is not the current one.")
    allocating = [key for key in graph if key[0].startswith("spores-allocate-")] if is_local else []
    with allowing(0 if is_local else sum(bytes_on_purpose(array.dask) for array in arrays)):
        allocated, *results = get(graph, [allocating, *(array.__dask_keys__() for array in arrays)], **options)
    unclaimed = _memory_of(allocated)
    return [_joined(_as_lists(blocks), array.chunks, unclaimed) for array, blocks in zip(arrays, results, strict=True)]


def _memory_of(allocated: Sequence[dict[int, np.ndarray]]) -> set[int]:
    return {id(array.base) for by_buffer in allocated for array in by_buffer.values()}


def _joined(blocks: list[Any], chunks: Chunks, unclaimed: set[int]) -> Any:
    """The whole array that the blocks make. The caller may change the result. So memory is copied unless this call made
    it, for this result alone."""
    if unclaimed:
        whole = rejoined(zip(flatten(blocks), chunk_boxes(chunks), strict=True), tuple(map(sum, chunks)))
        if (
            whole is not None
            and (memory := id(whole.base if isinstance(whole.base, np.ndarray) else whole)) in unclaimed
        ):
            unclaimed.remove(memory)
            return whole
    return finalize(blocks)


def _picked(places: Any, values: Any) -> Any:
    return [_picked(item, values) if type(item) is list else values[item] for item in places]


def _as_lists(nested: Any) -> Any:
    return [_as_lists(item) for item in nested] if isinstance(nested, list | tuple) else nested
