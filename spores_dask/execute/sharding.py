"""Chooses how a loop's tasks shard its long axes, and reshards arrays to match."""

import bisect
import copy
import itertools
import math
import operator
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import dask
import numpy as np
from dask.array.core import Array
from dask.core import flatten
from dask.highlevelgraph import MaterializedLayer
from dask.task_spec import Task, TaskRef

from ..cluster.placement import Addresses, Place, is_data, of_layer, pinned
from ..compat.dask_internals import declaration, meta_of
from ..config import suspended
from ..io.arrays import empty_meta
from ..ir.inputs import Chunks, Input, rounded
from ..ir.loops import Edges, Loop, ShardedAxis, sizes
from ..plan.machine import Machine
from ..runtime import keeping, selection
from ..runtime.boxes import chunk_boxes
from ..runtime.task import Portable

_UNCHANGED, _SAMPLED, _SLICED = Portable(keeping.unchanged), Portable(keeping.sampled), Portable(selection.sliced)
_DEALT, _SIDE_BY_SIDE = map(Portable, (keeping.dealt, keeping.side_by_side))
_SAMPLES = 20_000, 100  # in all, and at least for each thread
_LINE_ENTRIES = 4  # the dense work for a row or column, in entries
_CELL_OPERATIONS, _COPIES = 10, 3  # in an iteration, for each cell that the loop keeps
_SNAP = 0.04  # of a task's work: a cut this near a chunk's edge moves there, which splits no chunk
_SHORT_CELLS = 2**21  # below this, an array along the shorter axis is sent whole to all tasks
_CHUNKS_PER_THREAD = 8  # of a transposed copy in one process, which show the planner its skew


class Sample(NamedTuple):
    """A sample of a sparse matrix: the sorted rows and the sorted columns of some entries, and how many each stands
    for."""

    positions: np.ndarray
    weight: float

    def edges(self, axis: int, length: int, count: int, near: Sequence[int] = ()) -> Edges:
        """The edges of pieces with equal work."""
        points = np.unique([0, *self.positions[axis], *near, length])
        work = self.before(axis, points) + _LINE_ENTRIES * points
        wanted = np.linspace(0, work[-1], count + 1)
        edges = np.interp(wanted, work, points).round().astype(np.int64)
        for edge in near:
            edges[1:-1][np.abs(wanted[1:-1] - work[points.searchsorted(edge)]) < _SNAP * work[-1] / count] = edge
        return tuple(np.unique(edges).tolist())

    def before(self, axis: int, edges: Any) -> np.ndarray:
        return self.positions[axis].searchsorted(edges) * self.weight


NO_ENTRIES = Sample(np.empty((2, 0), np.int64), 0.0)


def sample_of(matrix: Array, entries: int, machine: Machine) -> Sample:
    step = max(1, entries // max(_SAMPLES[0], _SAMPLES[1] * machine.threads))
    blocks = zip(flatten(matrix.__dask_keys__()), chunk_boxes(matrix.chunks), strict=True)
    name = f"spores-sample-{uuid.uuid4().hex}"
    tasks = {(name, n): Task((name, n), _SAMPLED, box, step, TaskRef(key)) for n, (key, box) in enumerate(blocks)}
    with suspended():
        found = dask.base.get_scheduler(cls=Array)(dict(matrix.dask) | tasks, list(tasks))
    return Sample(np.sort(np.concatenate(found, axis=1), axis=1), step)


def choose_axes(anchor: Input, sample: Sample, kept: Sequence[Input], machine: Machine) -> tuple[ShardedAxis, ...]:
    """Chooses how a loop shards its axes. The `anchor` is the largest array. In one process nothing has to move, so any
    sharding will do."""
    if not (machine.is_cluster and anchor.shape):
        return ()
    lengths = dict(enumerate(anchor.shape[:2])) if sample.weight else {int(np.argmax(anchor.shape)): max(anchor.shape)}
    axes: dict[int, ShardedAxis] = {}
    for axis, length in sorted(lengths.items(), key=lambda pair: -pair[1]):
        cells = sum(leaf.stored * (1 + leaf.sparse) for leaf in kept if length in leaf.shape)
        near = list(itertools.accumulate(anchor.chunks[axis]))[:-1]
        edges = sample.edges(min(axis, 1), length, task_count(cells, machine), near)
        axes.setdefault(length, ShardedAxis(edges, _SHORT_CELLS * bool(axes)))
    return tuple(axes.values())


def task_count(cells: float, machine: Machine) -> int:
    """The scheduler starts tasks one by one, so the count that ends soonest grows with the root of the work."""
    work = cells * _CELL_OPERATIONS * machine.element / machine.task
    count = max(1, int(min(machine.threads, work, 2 * math.sqrt(work))))
    return count * max(1, math.ceil(8 * _COPIES * cells / count / machine.task_memory))


def beside_tasks(leaf: Input, loop: Loop, machine: Machine, keeps_chunks: bool) -> Input:
    """An input as the loop will hold it. With `keeps_chunks`, chunks are only split, and never joined, which would copy
    them."""
    chunks = loop.chunks(leaf.shape, leaf.sparse)
    if not keeps_chunks:
        entries = None if leaf.entries is None else rounded([leaf.stored / len(chunks[0])] * len(chunks[0]))
        return leaf._replace(chunks=chunks, entries=entries, placement=machine.loop_placement)
    pairs = zip(leaf.chunks, chunks, strict=True)
    finer = tuple(sizes(tuple(sorted({0, *itertools.accumulate(a), *itertools.accumulate(b)}))) for a, b in pairs)
    if leaf.entries is not None and finer != leaf.chunks:
        counts = np.reshape(leaf.entries, [len(lengths) for lengths in leaf.chunks]).astype(float)
        for axis, (old, new) in enumerate(zip(leaf.chunks, finer, strict=True)):
            owners = np.searchsorted(np.cumsum(old), np.cumsum(new))
            shares = np.divide(new, np.take(old, owners))
            counts = np.moveaxis(np.moveaxis(counts, axis, -1)[..., owners] * shares, -1, axis)
        leaf = leaf._replace(entries=rounded(counts.ravel()))
    return leaf._replace(chunks=finer, placement=machine.loop_placement)


def transposed_copy(leaf: Input, sample: Sample, loop: Loop, machine: Machine) -> Input:
    """What `transposed` would make."""
    height, width = leaf.shape[::-1]
    count = machine.threads * (1 if machine.is_cluster else _CHUNKS_PER_THREAD)
    edges = loop.edges(height) or sample.edges(1, height, count)
    entries = rounded(np.diff(sample.before(1, edges)))
    return leaf._replace(chunks=(sizes(edges), (width,)), entries=entries, placement=machine.loop_placement)


def user_chunks(leaf: Input) -> Chunks:
    """An input's chunks, with the axes of length 1."""
    by_axis = dict(zip(leaf.axes, leaf.chunks, strict=True))
    return tuple(by_axis.get(axis, (1,)) for axis in range(leaf.ndim))


def resharded(array: Array, chunks: Chunks) -> Array:
    """The array in other chunks. Dask's own rechunk makes `sparse` compile for seconds, so chunks that only have to be
    split are split here."""
    old, new = ([list(itertools.accumulate(lengths, initial=0)) for lengths in both] for both in (array.chunks, chunks))
    if array.chunks == chunks or not array.ndim:
        return array
    if old[1:] != new[1:] or not set(old[0]) <= set(new[0]) or 0 in chunks[0]:
        return array.rechunk(chunks, method="tasks")
    name, tasks = f"spores-split-{uuid.uuid4().hex}", {}
    for index, box in zip(np.ndindex(tuple(map(len, chunks))), chunk_boxes(chunks), strict=True):
        n = bisect.bisect_right(old[0], box[0][0]) - 1
        key, source, whole = (name, *index), TaskRef((array.name, n, *index[1:])), (tuple(old[0][n : n + 2]), *box[1:])
        tasks[key] = (
            Task(key, _UNCHANGED, source) if whole == box else Task(key, _SLICED, whole, 0, range(*box[0]), source)
        )
    return of_layer(MaterializedLayer(tasks), name, chunks, meta_of(array), array)


def places_of(name: str, chunks: Chunks, loop: Loop, sparse: bool) -> dict[Any, Place]:
    """The place of the task that reads each chunk. An array that is not sharded has none."""
    shape = tuple(map(sum, chunks))
    if (axis := loop.sharded_axis(shape, sparse)) is None:
        return {}
    edges = loop.edges(shape[axis]) or ()
    blocks = zip(np.ndindex(tuple(map(len, chunks))), chunk_boxes(chunks), strict=True)
    return {(name, *index): (bisect.bisect(edges[1:-1], box[axis][0]), len(edges) - 1) for index, box in blocks}


def pinned_to_workers(array: Array, loop: Loop, addresses: Addresses, sparse: bool) -> Array:
    """The array, pinned to its tasks' workers under a name of its own, so that Dask takes it for no other loop's. What
    it is made from is made there too."""
    name = f"spores-held-{uuid.uuid4().hex}"
    tasks = {
        (name, *key[1:]): Task((name, *key[1:]), _UNCHANGED, TaskRef(key)) for key in flatten(array.__dask_keys__())
    }
    moved = of_layer(MaterializedLayer(tasks), name, array.chunks, meta_of(array), array)
    for layer_name, layer in list(moved.dask.layers.items()) if addresses else ():
        if declaration(layer).get("shape") == array.shape and not (
            layer.annotations or is_data(moved.dask, layer_name, True)
        ):
            layer = moved.dask.layers[layer_name] = copy.copy(layer)
            layer.annotations = (
                pinned(places_of(layer_name, declaration(layer)["chunks"], loop, sparse), addresses) or None
            )
    return moved


def transposed(matrix: Array, made: Input, loop: Loop, addresses: Addresses, threads: int) -> Array:
    """Each task transposes some rows of chunks where they lie, and deals a piece to each chunk of the copy."""
    name, edges = f"spores-transposed-{uuid.uuid4().hex}", tuple(itertools.accumulate(made.chunks[0], initial=0))
    sources, tasks, pieces = places_of(matrix.name, matrix.chunks, loop, True), dict[Any, Task](), list[list[Any]]()
    places = places_of(name, made.chunks, loop, True)
    blocks = zip(flatten(matrix.__dask_keys__()), chunk_boxes(matrix.chunks), strict=True)
    by_task = itertools.groupby(blocks, lambda pair: sources.get(pair[0], pair[0][1] * threads // matrix.numblocks[0]))
    for n, (_, group) in enumerate(by_task):
        keys, boxes = zip(*group, strict=True)
        dealing = name.replace("transposed", "deal"), n
        tasks[dealing] = Task(dealing, _DEALT, boxes, edges, *map(TaskRef, keys))
        pieces.append([(name.replace("transposed", "piece"), n, i) for i in range(len(edges) - 1)])
        tasks |= {key: Task(key, operator.getitem, TaskRef(dealing), key[2]) for key in pieces[-1]}
    for i, row in enumerate(zip(*pieces, strict=True)):
        tasks[name, i, 0] = Task((name, i, 0), _SIDE_BY_SIDE, *map(TaskRef, row))
    layer = MaterializedLayer(tasks, pinned(places, addresses) or None)
    return of_layer(layer, name, made.chunks, empty_meta(2, matrix.dtype, True), matrix)
