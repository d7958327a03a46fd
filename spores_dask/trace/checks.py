"""What every traced graph goes through, so that it gives the plain function's values."""

import copy
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, Task

from ..compat.dask_internals import with_task
from ..compat.tracers import literals, with_checked_indices
from ..lift.roles import module_of
from ..runtime.chunks import is_sparse
from ..runtime.task import Portable
from .reach import OUR_STACK
from .spellings import ARITHMETIC
from .trees import mapped

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_HARMLESS = OUR_STACK | {"builtins", "_operator", "math", "toolz", "cytoolz"}  # which write to no block unasked
_IN_PLACE = {f"i{name}" for name in ARITHMETIC} | {"sort", "fill_diagonal"}
_COPIED_BYTES = 2**20  # a larger block is first offered read-only, since a copy could cost as much as the task


def guarded(graph: HighLevelGraph) -> HighLevelGraph:
    """The graph in which a position out of range raises, and no task changes a block that another reads."""
    layers = dict(graph.layers)
    for name, layer in graph.layers.items():
        if not (graph.dependencies.get(name) and runs_users_code(layer)):
            continue
        if isinstance(layer, Blockwise):
            layers[name] = with_task(layer, _shielded(layer.task))
        else:
            tasks = {key: _shielded(task) for key, task in layer.items()}
            layers[name] = MaterializedLayer(tasks, layer.annotations, layer.collection_annotations)
    return with_checked_indices(HighLevelGraph(layers, graph.dependencies))


def runs_users_code(layer: Any) -> bool:
    if isinstance(layer, Blockwise):
        return any(map(_may_write, _callables([layer.task, *literals(layer)])))
    return isinstance(layer, MaterializedLayer) and any(map(_may_write, _callables(list(layer.mapping.values()))))


def _callables(value: Any) -> Iterator[Any]:
    """The functions in a task, which Dask may have wrapped, composed or passed as arguments."""
    if isinstance(value, Task):
        yield from _callables((value.func, value.args, value.kwargs))
    elif isinstance(value, DataNode):
        yield from _callables(value.value)
    elif isinstance(value, partial) or type(value).__name__ == "curry":
        yield from _callables((value.func, value.args, value.keywords))
    elif type(value).__name__ == "Compose":
        yield from _callables((value.first, value.funcs))
    elif type(value) in (tuple, list, dict):
        for item in value.values() if type(value) is dict else value:
            yield from _callables(item)
    elif callable(value) and not isinstance(value, np.ufunc):
        yield value


def _may_write(function: Any) -> bool:
    if isinstance(getattr(function, "__self__", None), _GENERATORS):
        return True
    return module_of(function).partition(".")[0] not in _HARMLESS or getattr(function, "__name__", None) in _IN_PLACE


def _shielded(task: Any) -> Any:
    if type(task) is not Task or getattr(task.func, "func", None) is _ON_PRIVATE_BLOCKS:
        return task
    return Task(task.key, partial(_ON_PRIVATE_BLOCKS, task.func), *task.args, **task.kwargs)


def on_private_blocks(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Calls a user's function so that what it writes to its blocks reaches nobody else."""
    lent: list[Any] = []

    def private(value: Any, may_lend: bool) -> Any:
        if may_lend and type(value) is np.ndarray and value.nbytes > _COPIED_BYTES:
            lent.append(view := value.view())
            view.flags.writeable = False
            return view
        return copy.deepcopy(value) if isinstance(value, np.ndarray) or is_sparse(value) else value

    def call(may_lend: bool) -> Any:
        prepare = partial(private, may_lend=may_lend)
        return function(*mapped(prepare, args), **mapped(prepare, options))

    try:
        return call(may_lend=True)
    except Exception:  # each library refuses a read-only array in its own way
        if not lent:
            raise
    return call(may_lend=False)


_ON_PRIVATE_BLOCKS = Portable(on_private_blocks)
