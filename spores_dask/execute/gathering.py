"""Computes arrays whose graphs are ours throughout, without the passes and copies that they do not need."""

from collections.abc import Sequence
from typing import Any

import dask.local
import dask.threaded
import numpy as np
from dask.array.core import Array
from dask.core import flatten
from dask.highlevelgraph import MaterializedLayer
from distributed import Future

from ..compat.clusters import allowing, bytes_on_purpose
from ..runtime.boxes import chunk_boxes
from ..runtime.sharing import rejoined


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


def gather(arrays: Sequence[Array], scheduler: Any = None, optimize_graph: bool = True, **options: Any) -> list[Any]:
    get = dask.base.get_scheduler(scheduler=scheduler, collections=arrays)
    graph, is_local = {}, get in (dask.threaded.get, dask.local.get_sync)
    for layer in {name: layer for array in arrays for name, layer in array.dask.layers.items()}.values():
        graph.update(layer.mapping)
        if is_local and isinstance(next(iter(layer.mapping.values()), None), Future):
            raise RuntimeError("The array's chunks are on a cluster whose client is closed, or is not the current one.")
    allocating = [key for key in graph if key[0].startswith("spores-allocate-")] if is_local else []
    with allowing(0 if is_local else sum(bytes_on_purpose(array.dask) for array in arrays)):
        allocated, *results = get(graph, [allocating, *(array.__dask_keys__() for array in arrays)], **options)
    unclaimed = {id(array.base) for by_name in allocated for array in by_name.values()}
    return [_joined(array, blocks, unclaimed) for array, blocks in zip(arrays, results, strict=True)]


def _joined(array: Array, blocks: Any, unclaimed: set[int]) -> Any:
    """The whole array that the blocks make. The caller may change the result. So memory is copied unless this call made
    it, for this result alone."""
    blocks = _as_lists(blocks)
    whole = rejoined(zip(flatten(blocks), chunk_boxes(array.chunks), strict=True), array.shape)
    if whole is None or (memory := id(whole.base if isinstance(whole.base, np.ndarray) else whole)) not in unclaimed:
        finalize, arguments = array.__dask_postcompute__()
        return finalize(blocks, *arguments)
    unclaimed.remove(memory)
    return whole


def _as_lists(nested: Any) -> Any:
    return [_as_lists(item) for item in nested] if isinstance(nested, list | tuple) else nested
