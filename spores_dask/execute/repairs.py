"""Mends layers that stay Dask's, where stock Dask would go wrong on SciPy's chunks, or raise on a sparse mask.

An array may hold those and declare NumPy's, as `from_delayed` without `meta` does. Planning computes nothing,
so whatever could hold them is mended, and the tasks look.
"""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, Task
from distributed import Future

from ..compat.dask_internals import as_tasks, declaration, getitem, getitem_variadic, why_unsupported, with_task
from ..lift.chunk_types import stock_chunk_type
from ..lift.layers import Layers, is_sparse_type
from ..lift.roles import call_of, first_task, function_of, is_stock, operands, role_of
from ..runtime.chunks import as_vector, on_arrays
from ..runtime.selection import by_dense
from ..runtime.task import Portable

_ON_ARRAYS, _AS_VECTOR, _BY_DENSE = Portable(on_arrays), Portable(as_vector), Portable(by_dense)
_ARITHMETIC = ("elementwise", "product", "reduction")


def layers_to_repair(graph: HighLevelGraph, planned: Collection[str]) -> list[str]:
    pending = [name for name in graph.layers if _may_make_scipy(graph, name, name in planned)]
    suspects, repairs = set(pending), {name for name in _filters_by_sparse(graph) if name not in planned}
    while pending and not why_unsupported():
        source = pending.pop()
        for name in graph.dependents[source].difference(planned):
            layer = graph.layers[name]
            role, rank = role_of(layer), len(declaration(layer).get("shape", ()))
            picks = rank == 1 and (_declares_scipy(graph.layers[source]) or isinstance(layer, MaterializedLayer))
            if role in _ARITHMETIC or picks:
                repairs.add(name)
            if rank == 2 and role != "reduction" and name not in suspects:
                suspects.add(name)
                pending.append(name)
    return sorted(repairs)


def repaired(graph: HighLevelGraph, name: str) -> Any:
    layer = graph.layers[name]
    if role_of(layer) in _ARITHMETIC or _is_filter(layer):
        task, mended = layer.task, _BY_DENSE if _is_filter(layer) else _ON_ARRAYS
        return with_task(layer, Task(task.key, mended, task.func, *task.args, **task.kwargs))
    keys = {key for source in (name, *graph.dependencies[name]) for key in graph.layers[source]}
    tasks = {
        key: Task(key, _AS_VECTOR, task, _declares_scipy(layer)) if key[0] == name else task
        for key, task in as_tasks(layer, keys).items()
    }
    return MaterializedLayer(tasks, layer.annotations, layer.collection_annotations)


def _is_filter(layer: Any) -> bool:
    picks = isinstance(layer, Blockwise) and any(function_of(layer) is getter for getter in (getitem, getitem_variadic))
    return picks and len(list(operands(layer))) > 1


def _filters_by_sparse(graph: HighLevelGraph) -> Iterator[str]:
    layers = Layers(graph)
    for name, layer in graph.layers.items():
        masks = [mask for mask, _ in operands(layer)][1:] if _is_filter(layer) else []
        if any(declaration(graph.layers[mask]) and is_sparse_type(stock_chunk_type(layers, mask)) for mask in masks):
            yield name


def _declares_scipy(layer: Any) -> bool:
    return declaration(layer).get("chunk_type", "").startswith(("scipy.sparse", "numpy.matrix"))


def _may_make_scipy(graph: HighLevelGraph, name: str, planned: bool) -> bool:
    layer = graph.layers[name]
    if _declares_scipy(layer):
        return True
    notes = declaration(layer)
    if len(notes.get("shape", ())) != 2 or notes["chunk_type"] != "numpy.ndarray":
        return False
    if planned or name.startswith("spores-") or role_of(layer):
        return False
    first = first_task(layer)
    if (function := call_of(first)[0]) is not None:
        return not is_stock(function)
    if isinstance(first, Future):
        return not (first.client and first.type is np.ndarray)
    if sources := graph.dependencies[name]:  # it names other keys: the chunks of arrays, or delayed values
        return not all(declaration(graph.layers.get(source)) for source in sources)
    return type(first.value if isinstance(first, DataNode) else first) is not np.ndarray
