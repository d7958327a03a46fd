"""What kind of thing a layer's function does to chunks, whether or not we can lift that layer."""

import operator
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import numpy as np
from dask.blockwise import Blockwise
from dask.highlevelgraph import MaterializedLayer
from dask.task_spec import Task

from ..compat import dask_internals as internal

# A "reduction" is the first step of a tree, which reduces each block by itself.
Role = Literal["elementwise", "transpose", "product", "reduction"]

_OPERATORS = "add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_ xor invert lshift rshift"
_ELEMENTWISE = *operator.attrgetter(*_OPERATORS.split())(operator), abs, np.where, np.clip, np.round, np.around
_ELEMENTWISE += (np.nan_to_num,)
_ROLES: dict[int, Role] = {
    **dict.fromkeys(map(id, (*_ELEMENTWISE, internal.astype, internal.sqrt)), "elementwise"),
    **dict.fromkeys(map(id, (np.transpose, np.swapaxes)), "transpose"),
    **dict.fromkeys(map(id, (internal.matmul, internal.tensordot, internal.chunk_einsum, np.outer)), "product"),
}


def role_of(layer: Any) -> Role | None:
    if not isinstance(layer, Blockwise):
        return None
    function = function_of(layer)
    if isinstance(function, np.ufunc):
        return None if function.signature else "elementwise"
    if layer.task.kwargs.keys() == {"axis", "keepdims"} and is_stock(function):
        return "reduction"
    return _ROLES.get(id(function))


def function_of(layer: Blockwise) -> Any:
    return layer.task.kwargs.get("enforce_dtype_function", layer.task.func)


def operands(layer: Blockwise) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """The arrays that the layer reads, each with its indices."""
    return ((name, indices) for name, indices in layer.indices if indices is not None and name not in layer.io_deps)


def call_of(task: Any) -> tuple[Any, tuple[Any, ...]]:
    if isinstance(task, Task):
        return task.func, task.args
    if type(task) is tuple and task and callable(task[0]):
        return task[0], task[1:]
    return None, ()


def first_task(layer: Any) -> Any:
    if isinstance(layer, Blockwise):
        return layer.task
    return next(iter(layer.mapping.values()), None) if isinstance(layer, MaterializedLayer) else None


def last_step(function: Any) -> Any:
    """The last function of a composition, such as "concatenate the blocks, then reduce them"."""
    return function.funcs[-1] if hasattr(function, "first") and getattr(function, "funcs", None) else function


def module_of(function: Any) -> str:
    function = last_step(function)
    while isinstance(function, partial) or type(function).__name__ == "curry":
        function = function.func
    return getattr(function, "__module__", None) or type(function).__module__


def is_stock(function: Any) -> bool:
    """Whether the function is NumPy's or Dask's own, and not a user's."""
    return module_of(function).partition(".")[0] in ("numpy", "dask", "_operator")
