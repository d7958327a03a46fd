"""Puts arrays where a `Sharding` says that they lie."""

import bisect
import copy
import itertools
import operator
import uuid
from collections.abc import Sequence
from typing import Any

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
from ..ir.inputs import Chunks, Input
from ..ir.sharding import Sharding
from ..plan.machine import Machine
from ..plan.sharding import Sample
from ..plan.traffic import dealing_team
from ..runtime import keeping, selection
from ..runtime.boxes import chunk_boxes
from ..runtime.task import Portable

_UNCHANGED, _SAMPLED, _SLICED = Portable(keeping.unchanged), Portable(keeping.sampled), Portable(selection.sliced)
_DEALT, _DEALT_ON, _SIDE_BY_SIDE = map(Portable, (keeping.dealt, keeping.dealt_on, keeping.side_by_side))
_MERGED_SAMPLES = Portable(keeping.merged_samples)
_SAMPLES = 20_000, 100  # in all, and at least for each thread


def sample_of(matrix: Array, entries: int, machine: Machine) -> Sample:
    step = max(1, entries // max(_SAMPLES[0], _SAMPLES[1] * machine.threads))
    blocks = zip(flatten(matrix.__dask_keys__()), chunk_boxes(matrix.chunks), strict=True)
    name = f"spores-sample-{uuid.uuid4().hex}"
    shape = matrix.shape if machine.workers > 1 else ()
    tasks = {
        (name, n): Task((name, n), _SAMPLED, box, step, shape, TaskRef(key)) for n, (key, box) in enumerate(blocks)
    }
    merging = {name: Task(name, _MERGED_SAMPLES, shape, *map(TaskRef, tasks))}
    with suspended():
        ((positions, *packed),) = dask.base.get_scheduler(cls=Array)(dict(matrix.dask) | tasks | merging, [name])
    return Sample(positions, step, tuple(np.unpackbits(bits, axis=1).view(bool) for bits in packed))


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


def places_of(name: str, chunks: Chunks, sharding: Sharding) -> dict[Any, Place]:
    """The place of the task that reads each chunk. An array that is not sharded has none."""
    if not sharding.split:
        return {}
    blocks = zip(np.ndindex(tuple(map(len, chunks))), chunk_boxes(chunks), strict=True)
    return {(name, *index): sharding.place([low for low, _ in box]) for index, box in blocks}


def pinned_to_workers(array: Array, sharding: Sharding, addresses: Addresses) -> Array:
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
            layer.annotations = pinned(places_of(layer_name, declaration(layer)["chunks"], sharding), addresses) or None
    return moved


def transposed(
    matrix: Array, source: Sharding, made: Input, target: Sharding, addresses: Addresses, threads: int
) -> Array:
    """The transposed copy of a matrix. Each task transposes some rows of chunks where they lie, and deals a piece to
    each chunk of the copy. Many tasks deal by way of teams, of which each member deals on to one band of the chunks."""
    token, edges = uuid.uuid4().hex, tuple(itertools.accumulate(made.chunks[0], initial=0))
    name, tasks = f"spores-transposed-{token}", dict[Any, Task]()
    sources, places = places_of(matrix.name, matrix.chunks, source), places_of(name, made.chunks, target)
    blocks = zip(flatten(matrix.__dask_keys__()), chunk_boxes(matrix.chunks), strict=True)
    by_task = itertools.groupby(blocks, lambda pair: sources.get(pair[0], pair[0][1] * threads // matrix.numblocks[0]))
    parts = [tuple(zip(*group, strict=True)) for _, group in by_task]
    team = dealing_team(min(len(parts), len(edges) - 1))
    bands = [edges[n : n + team + 1] for n in range(0, len(edges) - 1, team)]

    def deal(function: Portable, cuts: Sequence[int], *arguments: Any, place: Place | None = None) -> list[TaskRef]:
        dealing = f"spores-deal-{token}", len(tasks)
        tasks[dealing] = Task(dealing, function, tuple(cuts), *arguments)
        places.update({dealing: place} if place else {})
        keys = [(f"spores-piece-{token}", dealing[1], n) for n in range(len(cuts) - 1)]
        tasks.update({key: Task(key, operator.getitem, TaskRef(dealing), key[2]) for key in keys})
        return list(map(TaskRef, keys))

    band_edges = [*(band[0] for band in bands), edges[-1]]
    pieces = [deal(_DEALT, band_edges, boxes, *map(TaskRef, keys)) for keys, boxes in parts]
    if team > 1:
        teams, pieces = [pieces[n : n + team] for n in range(0, len(pieces), team)], []
        for n, members in enumerate(teams):
            pieces.append([])
            for at, band in enumerate(bands):
                place = places.get((name, at * team + n % (len(band) - 1), 0))
                pieces[-1] += deal(_DEALT_ON, band, *(member[at] for member in members), place=place)
    for n, row in enumerate(zip(*pieces, strict=True)):
        tasks[name, n, 0] = Task((name, n, 0), _SIDE_BY_SIDE, *row)
    layer = MaterializedLayer(tasks, pinned(places, addresses) or None)
    return of_layer(layer, name, made.chunks, empty_meta(2, matrix.dtype, True), matrix)
