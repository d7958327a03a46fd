"""Computes arrays whose graphs are ours throughout, without the passes and copies that they do not need."""

import itertools
from collections.abc import Sequence
from typing import Any

import dask
from dask.array.core import Array, finalize
from dask.core import flatten
from dask.highlevelgraph import MaterializedLayer

from .runtime.sharing import rejoined


def is_planned(array: Array) -> bool:
    """Is each of its layers ours, or data?"""
    graph = array.dask
    return array.name.startswith("spores-") and all(
        isinstance(layer, MaterializedLayer)
        and not layer.annotations
        and (name.startswith("spores-") or not graph.dependencies[name])
        for name, layer in graph.layers.items()
    )


def gather(arrays: Sequence[Array], scheduler: Any = None, optimize_graph: bool = True, **options: Any) -> list[Any]:
    get = dask.base.get_scheduler(scheduler=scheduler, collections=arrays)
    graph = {}
    for layer in {name: layer for array in arrays for name, layer in array.dask.layers.items()}.values():
        graph.update(layer.mapping)
    results = get(graph, [array.__dask_keys__() for array in arrays], **options)
    return [_joined(array, blocks) for array, blocks in zip(arrays, results, strict=True)]


def _joined(array: Array, blocks: Any) -> Any:
    """A persisted array's memory is copied, since the caller may change the result."""
    blocks, fresh = _as_lists(blocks), bool(array.dask.dependencies[array.name])
    boxes = itertools.product(*(itertools.pairwise([0, *itertools.accumulate(own)]) for own in array.chunks))
    whole = rejoined(zip(flatten(blocks), boxes, strict=True), array.shape) if fresh else None
    return finalize(blocks) if whole is None else whole


def _as_lists(nested: Any) -> Any:
    return [_as_lists(item) for item in nested] if isinstance(nested, list | tuple) else nested
