"""The patches that let Dask build array expressions on which it would raise.

Sparse arrays can be indexed and assigned to, and joined with dense ones, as an intercept column needs. `solve`, `inv`
and `cholesky` take stacks of matrices, as NumPy's do, and sparse ones such as `X.T @ X`.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import dask.array
import dask.array as da
import dask.array.slicing
import numpy as np
import sparse
from dask.array.core import Array
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.optimization import cull

from .dask_internals import become, make_array, meta_of, snapshot, unchecked_array
from .patching import wrap_in_place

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


class _Unseen(sparse.COO):
    """A type that no lookup has met. Only a type that a lookup has not met makes it run its pending registration."""


def allow_mixed_concatenation() -> None:
    from dask.array import dispatch

    # Each of these would register Dask's own function again when it first meets another sparse type.
    for lookup in (dispatch.tensordot_lookup, dispatch.numel_lookup, dispatch.nannumel_lookup, dispatch.take_lookup):
        lookup.dispatch(_Unseen)
    stock = dispatch.concatenate_lookup.dispatch(_Unseen)

    def concatenate(arrays: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return stock(arrays, *args, **kwargs)
        except ValueError:  # how it refuses dense chunks, and fill values that differ
            fill = next((chunk.fill_value for chunk in arrays if isinstance(chunk, sparse.SparseArray)), 0)
        return stock([_filled_with(fill, chunk) for chunk in arrays], *args, **kwargs)

    dispatch.concatenate_lookup.register((sparse.COO, sparse.GCXS), concatenate)


def _filled_with(fill: Any, chunk: Any) -> Any:
    is_sparse = isinstance(chunk, sparse.SparseArray)
    if is_sparse and (chunk.fill_value == fill or (chunk.fill_value != chunk.fill_value and fill != fill)):
        return chunk
    values = chunk.todense() if is_sparse else np.asarray(chunk)
    return sparse.COO.from_numpy(values.astype(np.result_type(values, fill), copy=False), fill_value=fill)


def allow_mixed_stacking() -> None:
    wrap_in_place(da.stack, _stack)


def _stack(stock: Any, seq: Any, *args: Any, **options: Any) -> Any:
    seq = list(seq)
    try:
        return stock(seq, *args, **options)
    except ValueError:
        arrays = [da.asarray(array, allow_unknown_chunksizes=True) for array in seq]
        if len(set(map(is_declared_sparse, arrays))) < 2 or any(np.ma.isMaskedArray(meta_of(a)) for a in arrays):
            raise
    made = stock([declared_dense(array) if is_declared_sparse(array) else array for array in arrays], *args, **options)
    return make_array(made.dask, made.name, made.chunks, sparse.zeros((0,) * made.ndim, made.dtype))


def allow_stacked_solves() -> None:
    wrap_in_place(da.linalg.solve, _solve)
    wrap_in_place(da.linalg.inv, _inv)
    wrap_in_place(da.linalg.cholesky, _cholesky)


def _solve(stock: Any, a: Any, b: Any, *args: Any, **options: Any) -> Any:
    if np.ndim(a) <= 2:
        return stock(densified(a), densified(b), *args, **options)
    return _on_stacks(np.linalg.solve, a, b[:, None])[..., 0] if b.ndim == 1 else _on_stacks(np.linalg.solve, a, b)


def _inv(stock: Any, a: Any) -> Any:
    return stock(densified(a)) if a.ndim <= 2 else _on_stacks(np.linalg.inv, a)


def _cholesky(stock: Any, a: Any, lower: bool | None = None) -> Any:
    """The Cholesky factor of a matrix, or of each in a stack. Dask's `cholesky` gives the upper factor by default, and
    NumPy's the lower. A stack has to say which."""
    if a.ndim <= 2:
        return stock(densified(a), bool(lower))
    if lower is None:
        raise ValueError("cholesky of a stack needs lower=True or lower=False, since NumPy and Dask differ on it")
    factor = _on_stacks(np.linalg.cholesky, a)
    return factor if lower else factor.swapaxes(-1, -2)


def _on_stacks(function: Callable[..., Any], *given: Any) -> Any:
    arrays = [da.asarray(array).rechunk({-1: -1, -2: -1}) for array in given]
    if len({*arrays[0].shape[-2:], arrays[-1].shape[-2]}) > 1:
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise ValueError(f"{function.__name__} needs square matrices, and right sides with as many rows, not {shapes}")
    dtype = function(*(np.ones((1, 1), array.dtype) for array in arrays)).dtype
    rank = len(np.broadcast_shapes(*(array.shape[:-2] for array in arrays))) + 2
    pairs = [item for array in arrays for item in (array, tuple(range(rank - array.ndim, rank)))]
    # Only the stacks are lined up: the right sides may be of any width.
    stacks = da.core.unify_chunks(
        *(item for array in arrays for item in (array[..., 0, 0], range(array.ndim - 2, 0, -1)))
    )[1]
    pairs[::2] = (array.rechunk((*like.chunks, -1, -1)) for array, like in zip(arrays, stacks, strict=True))
    widths = {rank - 1: arrays[-1].chunks[-1]}
    meta = np.empty((0,) * rank, dtype)
    return da.blockwise(function, tuple(range(rank)), *pairs, align_arrays=False, adjust_chunks=widths, meta=meta)
