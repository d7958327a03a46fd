"""What tracing needs to know of how Dask treats values that only stand for numbers or NumPy arrays."""

import copy
import inspect
import sys
from typing import Any

import dask.array as da
from dask.array.core import Array, elemwise
from dask.blockwise import Blockwise
from dask.task_spec import DataNode

_WITHOUT_HOOKS = {inspect.unwrap(function).__code__: function.__name__ for function in (elemwise, da.where)}


class ArrayLikeNumpy(Array):
    """Dask's ufuncs hand it to NumPy's, as they would a NumPy array."""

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
