"""The patches of indexing and assignment."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import dask.array
import dask.array.slicing
import numpy as np
import sparse
from dask.array.core import Array
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.optimization import cull

from .dask_internals import become, make_array, meta_of, snapshot, unchecked_array
from .wrapping import wrap_in_place

# While it is set, it may give the result of an assignment in other words.
assigning: ContextVar[Callable[[Array, Any, Any], Array | None] | None] = ContextVar("spores_assigning", default=None)


def is_declared_sparse(array: Any) -> bool:
    return isinstance(getattr(array, "_meta", None), sparse.SparseArray)


def declared_dense(array: Array) -> Array:
    """The array declared as dense, with the same chunks, for a function of Dask's that only stumbles over their
    meta."""
    return unchecked_array(array.dask, array.name, array.chunks, np.empty((0,) * array.ndim, array.dtype))


def densified(array: Any) -> Any:
    def todense(chunk: Any) -> Any:  # a local function also runs on a worker that lacks this package
        return chunk.todense() if hasattr(chunk, "todense") else chunk

    if not is_declared_sparse(array):
        return array
    return array.map_blocks(todense, meta=np.empty((0,) * array.ndim, array.dtype))


def allow_sparse_indexing() -> None:
    """Lets a sparse array be assigned to, and indexed by a Dask array. Stock Dask raises while it builds either, since
    it makes the value or the index sparse too. Only our plans can run them."""
    wrap_in_place(Array.__setitem__, _assign, asanyarray=_as_value)
    wrap_in_place(dask.array.slicing.slice_with_int_dask_array_on_axis, _gather)


def _as_value(*args: Any, like: Any = None, **options: Any) -> Any:
    return dask.array.asanyarray(*args, like=None if is_declared_sparse(like) else like, **options)


def _gather(stock: Any, x: Any, idx: Any, axis: int) -> Any:
    if not is_declared_sparse(x):
        return stock(x, idx, axis)
    made = stock(declared_dense(x), idx, axis)
    return make_array(made.dask, made.name, made.chunks, meta_of(x))


def _assign(stock: Any, array: Array, key: Any, value: Any) -> None:
    if instead := assigning.get():
        stock(snapshot(array), key, value)  # which raises on a mistake
        if (made := instead(snapshot(array), key, value)) is not None:
            become(array, made.rechunk(array.chunks))
            return
    value = value if is_declared_sparse(array) else densified(value)
    operands = [snapshot(part) for part in (value, *(key if type(key) is tuple else [key])) if isinstance(part, Array)]
    before = array.name
    stock(array, key, value)
    if operands and array.name != before and array.name.startswith("setitem-"):
        _restore_dependencies(array, before, operands)


def _restore_dependencies(array: Array, before: str, operands: list[Array]) -> None:
    """Makes an assignment's layer depend on its operands again. Dask copies all the tasks of an assigned value, and of
    its index, into the assignment's layer, where they could be neither planned nor derived. This makes them
    dependencies again. The tasks stay the same."""
    graph = HighLevelGraph.merge(*(operand.dask for operand in operands), array.dask)
    layer, names = graph.layers[array.name], {name for operand in operands for name in operand.dask.layers}
    keys = {key for name in names for key in graph.layers[name].get_output_keys()}
    wanted = list(flatten(array.__dask_keys__()))
    tasks = cull(dict(layer) | dict.fromkeys(keys), wanted)[0]
    sources = {key[0] if isinstance(key, tuple) else key for key in keys.intersection(tasks)}
    if not sources <= names:
        return
    tasks = {key: task for key, task in tasks.items() if key not in keys}
    graph.layers[array.name] = MaterializedLayer(tasks, layer.annotations, layer.collection_annotations)
    graph.dependencies[array.name] = {before, *sources}
    array.dask = graph.cull_layers([array.name])
