"""The tasks of the leaves that lifting added: selections from the user's arrays, and their indices."""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, Task, TaskRef

from ..compat.dask_internals import as_tasks
from ..lift.derived import Copied, Derived, Exposed, IndexArray, Taken, index_name
from ..lift.indices import Index, known
from ..runtime import selection
from ..runtime.boxes import chunk_boxes
from ..runtime.task import Portable

_CHECKED, _SLICED = Portable(selection.checked), Portable(selection.sliced)
_SPLIT, _MERGE, _TAKE = Portable(selection.split), Portable(selection.merge), Portable(selection.take)
_FILTERED, _RAVELED = Portable(selection.filtered), Portable(selection.raveled)
_ASSIGNED, _MARKED = Portable(selection.assigned), Portable(selection.marked)


def add_derived(graph: HighLevelGraph, derived: Mapping[str, Derived]) -> None:
    for name, recipe in derived.items():
        match recipe:
            case IndexArray():
                tasks = [_index(name, recipe)]
            case Taken():
                tasks = list(_taken(name, recipe))
            case Copied():
                tasks = list(_copied(graph, name, recipe))
            case Exposed():
                tasks = list(_raveled(recipe) if recipe.flat else _filtered(recipe))
        notes = getattr(graph.layers.get(name), "collection_annotations", None)
        graph.layers[name] = MaterializedLayer(mapping := {task.key: task for task in tasks}, None, notes)
        graph.dependencies[name] = {key[0] for task in tasks for key in task.dependencies if key not in mapping}


def _index(name: str, array: IndexArray) -> Any:
    if array.of.layer is None:
        return DataNode((name, 0), known(array.of))
    return Task((name, 0), _CHECKED, array.of.size, *(TaskRef((array.of.layer, n)) for n in range(array.blocks)))


def _taken(name: str, taken: Taken) -> Iterator[Task]:
    """A chunk that is elsewhere is split where it lies, and only the pieces move."""
    first, edges = taken.axes[0], [[0, *itertools.accumulate(sizes)] for sizes in taken.source_chunks]
    windows = list(itertools.pairwise([0, *itertools.accumulate(taken.chunks)]))
    hit = [_blocks_hit(taken, edges, *window) for window in windows]
    indices = [TaskRef((index_name(index), 0)) for index in taken.indices]
    positions = taken.indices[0].positions
    grid = (
        range(len(windows) if n == first else 1 if n in taken.axes else len(bounds) - 1)
        for n, bounds in enumerate(edges)
    )
    for block in itertools.product(*grid):
        (low, high), splits, boxes, chunks = windows[block[first]], [], [], []
        for along in hit[block[first]]:
            at = [along[taken.axes.index(n)] if n in taken.axes else place for n, place in enumerate(block)]
            chunk, box = (
                TaskRef((taken.source, *at)),
                [(bounds[n], bounds[n + 1]) for bounds, n in zip(edges, at, strict=True)],
            )
            if isinstance(positions, range) and len(indices) == 1:
                yield Task((name, *block), _SLICED, tuple(box), first, positions[low:high], chunk)
            else:
                key = (name.replace("take", "split"), *block, *along)
                splits.append(Task(key, _SPLIT, tuple(box), taken.axes, slice(low, high), chunk, *indices))
                boxes.append(tuple(box))
                chunks.append(chunk)
        if splits and (taken.in_memory or len(splits) == 1):
            yield Task((name, *block), _TAKE, tuple(boxes), taken.axes, slice(low, high), *chunks, *indices)
        elif splits:
            yield from splits
            yield Task((name, *block), _MERGE, first, *(split.ref() for split in splits))


def _blocks_hit(taken: Taken, edges: list[list[int]], low: int, high: int) -> list[tuple[int, ...]]:
    """The chunks, along the axes that are indexed, that may hold the positions from `low` to `high`."""

    def blocks(axis: int, index: Index) -> np.ndarray:
        assert index.positions is not None
        positions = index.positions[low:high]
        return (
            np.searchsorted(
                edges[axis], positions[:1] if len(taken.axes) == 1 and type(positions) is range else positions, "right"
            )
            - 1
        )

    counts = [len(edges[axis]) - 1 for axis in taken.axes]
    if any(index.layer for index in taken.indices):
        return list(itertools.product(*map(range, counts)))
    flat = np.unique(np.ravel_multi_index(list(map(blocks, taken.axes, taken.indices)), counts))
    return list(zip(*(indices.tolist() for indices in np.unravel_index(flat, counts)), strict=True))


def _copied(graph: HighLevelGraph, name: str, copied: Copied) -> Iterator[Any]:
    layers = (copied.source, *graph.dependencies[copied.source])
    tasks = as_tasks(graph.layers[copied.source], {key for layer in layers for key in graph.layers[layer]})
    pending = [key for key, _ in copied.blocks.values()]
    while pending:
        if (task := tasks.pop(pending.pop(), None)) is not None:
            pending += task.dependencies
            yield task
    for block, box in zip(sorted(copied.blocks), chunk_boxes(copied.chunks), strict=True):
        key, dropped = copied.blocks[block]
        shape = tuple(high - low for low, high in box)
        yield Task((name, *block), _MARKED if dropped is None else _ASSIGNED, shape, dropped, TaskRef(key))


def _filtered(exposed: Exposed) -> Iterator[Task]:
    nominal, *masks = exposed.sources
    for key in exposed.keys:
        mask_refs = (TaskRef((mask, key[1 + axis])) for mask, axis in zip(masks, exposed.axes, strict=True))
        yield Task(key, _FILTERED, exposed.axes, TaskRef((nominal, *key[1:])), *mask_refs)


def _raveled(exposed: Exposed) -> Iterator[Task]:
    """The tasks that make the chunks of a raveled array. Dask has chunked the nominal array so that each chunk is one
    run of the raveled one."""
    blocks = list(itertools.product(*(range(len(sizes)) for sizes in exposed.chunks)))
    edges = [0, *itertools.accumulate(map(math.prod, itertools.product(*exposed.chunks)))]
    windows = itertools.pairwise([0, *itertools.accumulate(exposed.flat)])
    for key, (low, high) in zip(exposed.keys, windows, strict=True):
        hit = range(bisect.bisect_right(edges, low) - 1, bisect.bisect_left(edges, high))
        chunks = (TaskRef((source, *blocks[n])) for n in hit for source in exposed.sources)
        yield Task(key, _RAVELED, exposed.shape, tuple((low - edges[n], high - edges[n]) for n in hit), *chunks)
