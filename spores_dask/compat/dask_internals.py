"""The private and undocumented names of Dask's that we use. If one is gone, every graph stays Dask's."""

import copy
import sys
import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

import dask
import numpy as np
import sparse
from dask.array.core import Array
from dask.core import keys_in_tasks
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, GraphNode, Task, TaskRef
from dask.utils import typename

from ..exceptions import OptimizerWarning
from .patching import private
from .sparse_cache import spare_compiling

_missing: list[str] = []
dask_name = partial(private, missing=_missing)
Alias: Any = dask.task_spec.Alias

# The functions by which layers are recognised.
all_ = dask_name("dask.array.chunk:all")
any_ = dask_name("dask.array.chunk:any")
arange = dask_name("dask.array.chunk:arange")
arg_agg = dask_name("dask.array.reductions:arg_agg")
arg_chunk = dask_name("dask.array.reductions:arg_chunk")
arg_combine = dask_name("dask.array.reductions:arg_combine")
argmax = dask_name("dask.array.chunk:argmax")
argmin = dask_name("dask.array.chunk:argmin")
argtopk = dask_name("dask.array.chunk:argtopk")
argtopk_aggregate = dask_name("dask.array.chunk:argtopk_aggregate")
argtopk_preprocess = dask_name("dask.array.chunk:argtopk_preprocess")
astype = dask_name("dask.array.chunk:astype")
broadcast_trick = dask_name("dask.array.wrap:_broadcast_trick_inner")
chunk_einsum = dask_name("dask.array.einsumfuncs:chunk_einsum")
chunk_max = dask_name("dask.array.reductions:chunk_max")
chunk_min = dask_name("dask.array.reductions:chunk_min")
chunk_sum = dask_name("dask.array.routines:_chunk_sum")
concatenate2 = dask_name("dask.array.core:_concatenate2")
enforce_dtype = dask_name("dask.array.core:_enforce_dtype")
gather_aggregate = dask_name("dask.array.chunk:slice_with_int_dask_array_aggregate")
getitem = dask_name("dask.array.chunk:getitem")
getitem_variadic = dask_name("dask.array.slicing:getitem_variadic")
matmul = dask_name("dask.array.routines:_matmul")
mean_agg = dask_name("dask.array.reductions:mean_agg")
mean_chunk = dask_name("dask.array.reductions:mean_chunk")
mean_combine = dask_name("dask.array.reductions:mean_combine")
moment_agg = dask_name("dask.array.reductions:moment_agg")
moment_chunk = dask_name("dask.array.reductions:moment_chunk")
moment_combine = dask_name("dask.array.reductions:moment_combine")
nanarg_agg = dask_name("dask.array.reductions:nanarg_agg")
nanargmax = dask_name("dask.array.reductions:_nanargmax")
nanargmin = dask_name("dask.array.reductions:_nanargmin")
nanmax = dask_name("dask.array.reductions:_nanmax_skip")
nanmin = dask_name("dask.array.reductions:_nanmin_skip")
nanprod = dask_name("dask.array.chunk:nanprod")
nansum = dask_name("dask.array.chunk:nansum")
setitem = dask_name("dask.array.slicing:setitem")
shuffle_concatenate = dask_name("dask.array._shuffle:concatenate_arrays")
shuffle_getitem = dask_name("dask.array._shuffle:_getitem")
sqrt = dask_name("dask.array.reductions:_sqrt")
tensordot = dask_name("dask.array.routines:_tensordot")
topk = dask_name("dask.array.chunk:topk")
topk_aggregate = dask_name("dask.array.chunk:topk_aggregate")
vindex_merge = dask_name("dask.array.core:_vindex_merge")
vindex_slice = dask_name("dask.array.core:_vindex_slice_and_transpose")

fuse_annotations = dask_name("dask.blockwise:_fuse_annotations")
_convert_legacy_graph = dask_name("dask._task_spec:convert_legacy_graph")

# What `dask_hook` needs.
collections_to_expr = dask_name("dask.base:collections_to_expr")
ExprSequence = dask_name("dask._expr:_ExprSequence")
HLGExpr = dask_name("dask._expr:HLGExpr")
dask_name("dask._expr:HLGExpr.substitute_parameters")
_missing += [
    f"dask._expr.HLGExpr.{name}"
    for name in ("dsk", "output_keys", "low_level_optimizer")
    if isinstance(HLGExpr, type) and name not in getattr(HLGExpr, "_parameters", ())
]


def why_unsupported() -> str | None:
    return f"Dask {dask.__version__} lacks {', '.join(_missing)}" if _missing else None


def check_back_end() -> None:
    """Raises or warns if Dask's arrays are not of the kind that we plan. Every public function calls this first."""
    if dask.array.Array is not Array:
        raise RuntimeError(
            "spores_dask does not support Dask's expression back end for arrays. "
            "Set `array.query-planning` to false before dask.array is imported."
        )
    if reason := why_unsupported():
        message = f"spores_dask leaves all work to Dask: {reason}. Use a newer spores-dask, or an older Dask."
        warnings.warn(message, OptimizerWarning, stacklevel=2)


def warn_of_expression_arrays(collections: Iterable[Any]) -> None:
    """Warns of arrays of the `dask-array` package, also inside xarray's. They have no layers that we could read."""
    if "dask_array" not in sys.modules:
        return
    for collection in collections:
        inside = collection.__dask_exprs__() if hasattr(type(collection), "__dask_exprs__") else None
        if any(type(part).__module__.partition(".")[0] == "dask_array" for part in (collection, *(inside or ()))):
            message = "Arrays of the dask-array package are not optimized, and run as written. Use dask.array's."
            warnings.warn(message, OptimizerWarning, stacklevel=2)
            return


def meta_of(array: Array) -> Any:
    return array._meta


def make_array(graph: HighLevelGraph, name: str, chunks: tuple[tuple[int, ...], ...], meta: Any) -> Array:
    """An array whose meta is taken as it is. Dask would slice it, which makes sparse compile for seconds."""
    array = Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), meta.dtype))
    array._meta = meta
    if isinstance(meta, sparse.SparseArray):
        spare_compiling()
    redeclare(array)
    return array


def declaration(layer: Any) -> dict[str, Any]:
    """The shape, chunks, dtype and chunk type that Dask noted when it made the layer's array, or nothing."""
    notes = getattr(layer, "collection_annotations", None) or {}
    return notes if notes.keys() >= {"shape", "chunks", "dtype", "chunk_type"} else {}


def redeclare(array: Array) -> None:
    """Brings the notes on the array's layer up to date. Dask does so when it makes or copies an array, but not
    when it changes one, as `compute_chunk_sizes` does."""
    notes = declaration(getattr(array.dask, "layers", {}).get(array.name))
    notes.update(shape=array.shape, chunks=array.chunks, dtype=array.dtype, chunk_type=typename(type(array._meta)))


def with_task(layer: Any, task: Task) -> Any:
    """A Blockwise layer that runs another task on the same blocks."""
    changed = copy.copy(layer)
    changed.task = task
    vars(changed).pop("_cached_dict", None)
    return changed


def as_tasks(layer: Any, keys: set[Any]) -> dict[Any, Any]:
    """The layer's tasks as graph nodes, whichever way they were written. `keys` are those that they may name."""
    if callable(_convert_legacy_graph):
        return _convert_legacy_graph(dict(layer), keys)
    return {key: task if isinstance(task, GraphNode) else _nested(key, task, keys) for key, task in layer.items()}


def _nested(key: Any, task: Any, keys: set[Any]) -> Task:
    """A task that runs the old-style one as a graph of its own, which is slower but needs nothing private."""
    needs = list(keys_in_tasks(keys, [task]))
    return Task(key, _run_nested, DataNode(None, (key, task, needs)), *map(TaskRef, needs))


def _run_nested(written: tuple[Any, Any, list[Any]], *values: Any) -> Any:
    key, task, needs = written
    return dask.get({need: DataNode(need, value) for need, value in zip(needs, values, strict=True)} | {key: task}, key)


def become(array: Array, other: Array) -> Array:
    """Gives `array` the contents of `other`, as Dask's own assignments do."""
    array.dask, array._name, array._chunks, array._meta = other.dask, other.name, other.chunks, meta_of(other)
    return array


def snapshot(array: Array) -> Array:
    """A plain Dask array that no assignment to `array` reaches. Dask's `copy` makes sparse compile."""
    return become(object.__new__(Array), array)


def unchecked_array(graph: HighLevelGraph, name: str, chunks: tuple[tuple[int, ...], ...], meta: Any) -> Array:
    """An array whose chunks and meta Dask has checked before. Its layer is not annotated."""
    array = object.__new__(Array)
    array.dask, array._name, array._chunks, array._meta = graph, name, chunks, meta
    return array
