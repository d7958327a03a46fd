"""The patches of indexing and assignment."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import dask.array.core
import dask.array.slicing
import numpy as np
import sparse
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.optimization import cull

from .dask_internals import become, make_array, meta_of, snapshot, unchecked_array

# While it is set, it may give the result of an assignment in other words.
assigning: ContextVar[Callable[[Array, Any, Any], Array | None] | None] = ContextVar("spores_assigning", default=None)


def is_declared_sparse(array: Any) -> bool:
    return isinstance(getattr(array, "_meta", None), sparse.SparseArray)


def declared_dense(array: Array) -> Array:
    """The same chunks, for a function of Dask's that only stumbles over their meta."""
    return unchecked_array(array.dask, array.name, array.chunks, np.empty((0,) * array.ndim, array.dtype))


def densified(array: Any) -> Any:
    def todense(chunk: Any) -> Any:  # a local function also runs on a worker that lacks this package
        return chunk.todense() if hasattr(chunk, "todense") else chunk

    if not is_declared_sparse(array):
        return array
    return array.map_blocks(todense, meta=np.empty((0,) * array.ndim, array.dtype))


def keep_assigned_layers() -> None:
    """Dask copies all the tasks of an assigned value, and of its index, into the assignment's layer, where they could
    not be planned. This makes them dependencies again."""
    assign = Array.__setitem__

    @functools.wraps(assign)
    def assigned(self: Array, key: Any, value: Any) -> None:
        if (instead := assigning.get()) and (made := _made_by(instead, assign, self, key, value)) is not None:
            become(self, made)
            return
        value = value if is_declared_sparse(self) else densified(value)
        given = [snapshot(own) for own in (value, *(key if type(key) is tuple else [key])) if isinstance(own, Array)]
        before = self.name
        assign(self, key, value)
        if given and self.name != before and self.name.startswith("setitem-"):
            graph = HighLevelGraph.merge(*(own.dask for own in given), self.dask)
            layer, made = graph.layers[self.name], {name for own in given for name in own.dask.layers}
            keys = {own for name in made for own in graph.layers[name].get_output_keys()}
            wanted = [own for own in layer if own[0] == self.name]
            tasks = {own: task for own, task in layer.items() if own not in keys}
            tasks = cull(tasks | dict.fromkeys(keys), wanted)[0]
            sources = {own[0] for own in keys.intersection(tasks)}
            if sources <= made:
                tasks = {own: task for own, task in tasks.items() if own not in keys}
                graph.layers[self.name] = MaterializedLayer(tasks, layer.annotations, layer.collection_annotations)
                graph.dependencies[self.name] = {before, *sources}
                self.dask = graph.cull_layers([self.name])

    Array.__setitem__ = assigned  # type: ignore[method-assign]


def _made_by(instead: Callable[..., Any], assign: Callable[..., None], array: Array, key: Any, value: Any) -> Any:
    assign(snapshot(array), key, value)  # which raises on a mistake
    made = instead(snapshot(array), key, value)
    return made if made is None else made.rechunk(array.chunks)


def allow_sparse_indexing() -> None:
    """A sparse array can be assigned to, and indexed by a Dask array. Stock Dask raises while it builds either, since
    it makes the value or the index sparse too. Only our plans can run them."""
    convert, gather = dask.array.core.asanyarray, dask.array.slicing.slice_with_int_dask_array_on_axis

    @functools.wraps(convert)
    def converted(*args: Any, like: Any = None, **options: Any) -> Any:
        return convert(*args, like=None if is_declared_sparse(like) else like, **options)

    @functools.wraps(gather)
    def gathered(x: Any, index: Any, axis: int) -> Any:
        if not is_declared_sparse(x):
            return gather(x, index, axis)
        made = gather(declared_dense(x), index, axis)
        return make_array(made.dask, made.name, made.chunks, meta_of(x))

    dask.array.core.asanyarray, dask.array.slicing.slice_with_int_dask_array_on_axis = converted, gathered
