"""What tracing needs to know of how Dask treats values that only stand for numbers or NumPy arrays."""

import copy
import inspect
import sys
from functools import partial
from types import FrameType
from typing import Any

import dask.array as da
import scipy.sparse
from dask.array.core import Array, elemwise
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, Task

from .dask_internals import with_task

_WITHOUT_HOOKS = {inspect.unwrap(function).__code__: function.__name__ for function in (elemwise, da.where)}
# These hand on their caller's request. Dask's ufuncs call NumPy's.
_LIBRARIES = ("numpy.", "scipy.", "abc.", "functools.", "collections.", "copy.", "toolz.", "tlz.", "cytoolz.")
_TRACERS = (f"{__name__}.", "spores_dask.trace.numpy.arrays.", "spores_dask.trace.numpy.scalars.")
_RELAYS = (*_LIBRARIES, *_TRACERS, "dask.array.ufunc.", "spores_dask.trace.numpy.operations.")


class ArrayLikeNumpy(Array):
    """A Dask array that Dask's ufuncs hand to NumPy's, as they would a NumPy array."""

    def _elemwise(self, function: Any, *args: Any, **options: Any) -> Any:
        return function(*args, **options)


def calling_function() -> str | None:
    """The innermost of two functions of Dask's that this thread is in. Neither has a hook for other types.

    "elemwise" reads a number only to infer a dtype and a name, and then keeps it as a literal of its layer.
    "where" branches on a condition that is a number, and hands any other to "elemwise".
    """
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code not in _WITHOUT_HOOKS:
        frame = frame.f_back
    return frame and _WITHOUT_HOOKS[frame.f_code]


def is_users(frame: Any, relays: tuple[str, ...] = _RELAYS) -> bool:
    """Whether a request from this frame comes from code that expects NumPy's answer, and not Dask's."""
    while (module := f"{frame.f_globals.get('__name__')}.").startswith(relays) and frame.f_back:
        frame = frame.f_back
    return not module.startswith(("dask.", "spores_dask.", "sparse."))


def asks_for_user(frame: FrameType) -> bool:
    """Whether a request is the user's, as in `is_users`, but our own look at a tracer counts as ours."""
    return is_users(frame, _LIBRARIES)


def reads_assigned_index(frame: FrameType) -> bool:
    """Whether the caller is Dask, at the index of an assignment. It drops what is out of range, if the index is a Dask
    array."""
    return frame.f_code.co_name == "parse_assignment_indices"


def has_dask_form(function: Any) -> bool:
    """Whether Dask has its own form of a NumPy function. If not, Dask warns, and computes the arguments."""
    module: Any = da
    for name in (*function.__module__.split(".")[1:], function.__name__):
        module = getattr(module, name, None)
    return module is not None and module is not function


def dasks_generators() -> Any:
    """What holds the state of functions such as `da.random.normal`."""
    return getattr(da.random, "_cached_states", None)


def with_checked_indices(graph: HighLevelGraph) -> HighLevelGraph:
    """Where the index is a Dask array, Dask answers one that is out of range with some other item."""
    layers = dict(graph.layers)
    for name, layer in graph.layers.items():
        if isinstance(layer, Blockwise) and _gathers(layer.task):
            layers[name] = with_task(layer, _checked(layer.task))
        elif isinstance(layer, MaterializedLayer) and any(map(_gathers, layer.values())):  # an assignment's copies
            tasks = {key: _checked(task) if _gathers(task) else task for key, task in layer.items()}
            layers[name] = MaterializedLayer(tasks, layer.annotations, layer.collection_annotations)
    return HighLevelGraph(layers, graph.dependencies)


def with_sliceable_sources(graph: HighLevelGraph) -> HighLevelGraph:
    """The graph with its SciPy operands in a format that can be sliced. Dask slices a SciPy operand into chunks, which
    formats such as that of `scipy.sparse.eye` do not allow."""
    layers = dict(graph.layers)
    for name, layer in graph.layers.items():
        source = layer.get(name) if name.startswith("original-") else None
        if scipy.sparse.issparse(source) and source.ndim == 2 and source.format not in ("csr", "csc"):  # type: ignore[union-attr]
            layers[name] = MaterializedLayer({name: source.tocsr()}, layer.annotations)  # type: ignore[union-attr]
    return HighLevelGraph(layers, graph.dependencies)


def _gathers(task: Any) -> bool:
    return isinstance(task, Task) and getattr(task.func, "__name__", "") == "slice_with_int_dask_array_aggregate"


def _checked(task: Task) -> Task:
    return Task(task.key, partial(_in_range, task.func), *task.args, **task.kwargs)


def _in_range(gather: Any, index: Any, parts: Any, x_chunks: tuple[int, ...], axis: int) -> Any:
    if (outside := index[(index < -(size := sum(x_chunks))) | (index >= size)]).size:
        raise IndexError(f"index {outside[0]} is out of bounds for axis {axis} with size {size}")
    return gather(index, parts, x_chunks, axis)


def literals(layer: Any) -> list[Any]:
    """The arguments of the layer's tasks that are plain values."""
    if isinstance(layer, Blockwise):
        return [value for value, indices in layer.indices if indices is None]
    arguments = (given for task in getattr(layer, "mapping", {}).values() for given in getattr(task, "args", ()))
    return [given.value if isinstance(given, DataNode) else given for given in arguments]


def with_operands(layer: Blockwise, arrays: dict[int, Array]) -> Blockwise:
    """The layer with 0-d arrays in place of the literals at these positions of its `indices`."""
    changed = copy.copy(layer)
    changed.indices = tuple((arrays[at].name, ()) if at in arrays else old for at, old in enumerate(layer.indices))
    changed.numblocks = {**layer.numblocks, **{array.name: () for array in arrays.values()}}
    vars(changed).pop("_cached_dict", None)
    return changed
