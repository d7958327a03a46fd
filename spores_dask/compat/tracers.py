"""The functions of Dask, SciPy and pandas that have no hook for other array types, and what else tracing needs."""

from collections.abc import Callable
from functools import partial, wraps
from types import FunctionType
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.array.core import elemwise
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, Task

from .dask_internals import with_task
from .patching import wrap_in_place

_intercepted: set[Any] = set()


def dask_functions() -> list[Any]:
    """Dask's public functions of arrays."""
    found = [function for module in (da, da.linalg) for name, function in vars(module).items() if name[0] != "_"]
    return [f for f in found if type(f) is FunctionType and f.__module__.startswith("dask.array") and f is not elemwise]


def acts_at_once(name: str) -> bool:
    """Whether a function or method of Dask's with this name does more than to build a graph."""
    return name.startswith(("to_", "compute")) or name in ("store", "persist", "visualize")


def scipy_methods() -> dict[Any, str]:
    """The functions by which a SciPy matrix takes another array, with their names."""
    operators = ("add", "sub", "mul", "matmul", "truediv", "imul", "itruediv", "getitem", "setitem", "init")
    names = (*(f"__{name}__" for name in operators), "multiply", "dot", "maximum", "minimum")
    kinds = [getattr(scipy.sparse, f"{f}_{kind}") for f in ("csr", "csc", "coo", "dia") for kind in ("array", "matrix")]
    return {getattr(kind, name): name for kind in kinds for name in names if hasattr(kind, name)}


def package_of(function: Any) -> str:
    module = getattr(function, "__module__", None)
    return module.partition(".")[0] if isinstance(module, str) else ""


def intercept(function: Any, wrapper: Callable[..., Any]) -> None:
    """Wraps a function in place, once. One that cannot be wrapped asks lazy arrays for their values."""
    if function not in _intercepted and type(function) is FunctionType and not function.__closure__:
        _intercepted.add(function)
        wrap_in_place(function, wrapper)


def intercept_creation(kind: Any, make: Callable[..., Any]) -> None:
    """Lets `make(cls, *args, **options)` give another object in the place of an instance, unless it gives None."""

    def create(cls: type, /, *args: Any, **options: Any) -> Any:
        return object.__new__(cls) if (made := make(cls, *args, **options)) is None else made

    kind.__new__ = staticmethod(wraps(kind.__init__)(create))


def is_dasks(function: Any) -> bool:
    """Whether the function gives a Dask array, whatever its arguments."""
    return (getattr(function, "__module__", None) or "").startswith(("dask.", "spores_dask.io."))


def has_dask_form(function: Any) -> bool:
    """Whether the function leaves Dask arrays lazy. One of NumPy's that Dask lacks warns, and computes them."""
    package, *path = (getattr(function, "__module__", None) or "").split(".")
    if isinstance(getattr(function, "__self__", None), np.ufunc):
        return function.__name__ == "outer"
    if isinstance(function, np.ufunc) or package not in ("numpy", "scipy"):
        return True
    module: Any = da
    for name in (*path, function.__name__):
        module = getattr(module, name, None)
    return module is not None and module is not function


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
