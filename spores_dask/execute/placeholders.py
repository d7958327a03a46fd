"""Arrays that stand for a traced function's arguments, and have no values."""

import itertools
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task

from ..compat.dask_internals import make_array, meta_of
from ..exceptions import TracingError

CAUGHT = (
    "The loss needs the value of an argument that it is differentiated by, and catches the error that says so. "
    "Its `except` branch cannot stand for the loss. Write that step in array algebra, with `where`."
)
_refused: dict[str, bool] = {}  # for each placeholder of a run that is under way: has it been computed?


class ValueNeededError(TracingError):
    """A placeholder was computed. The error notes that when it is made, and again when it arrives from a worker."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name
        if name in _refused:
            _refused[name] = True

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.name)


@contextmanager
def without_values(names: Iterable[str]) -> Iterator[None]:
    """Raises at the end if one of these placeholders was computed, and the error was caught."""
    _refused.update(watched := dict.fromkeys(names, False))
    try:
        yield
    finally:
        refused = [name for name in watched if _refused.pop(name)]
    if refused:
        raise TracingError(CAUGHT)


def refuse(name: str = "") -> NoReturn:
    raise ValueNeededError("An array that only stands for an argument has no values.", name)


def placeholder(value: Any) -> Array:
    """An array like `value`, which raises if it is computed."""
    if isinstance(value, Array):
        chunks, meta = value.chunks, meta_of(value)
    else:
        chunks, meta = tuple((n,) for n in value.shape), np.empty((0,) * value.ndim, value.dtype)
    return placeholder_of(chunks, meta)


def placeholder_of(chunks: Any, meta: Any) -> Array:
    return named_placeholder(f"argument-{uuid.uuid4().hex}", chunks, meta)


def named_placeholder(name: str, chunks: Any, meta: Any) -> Array:
    keys = itertools.product([name], *(range(len(sizes)) for sizes in chunks))
    graph = HighLevelGraph({name: {key: Task(key, refuse, name) for key in keys}}, {name: set()})
    return make_array(graph, name, chunks, meta)


def with_placeholders_apart(graph: HighLevelGraph) -> HighLevelGraph:
    """The graph with each placeholder in a layer of its own. Dask copies the tasks of an assigned value into the
    assignment's layer, where no argument would reach them."""
    layers, dependencies = dict(graph.layers), dict(graph.dependencies)
    for name, layer in graph.layers.items():
        tasks = layer.mapping if isinstance(layer, MaterializedLayer) else {}
        copied = {
            key for key, task in tasks.items() if isinstance(task, Task) and task.func is refuse and key[0] != name
        }
        if copied:
            rest = {key: task for key, task in tasks.items() if key not in copied}
            layers[name] = MaterializedLayer(rest, layer.annotations, layer.collection_annotations)
            dependencies[name] = {*dependencies[name], *(key[0] for key in copied)}
        for key in copied:
            if key[0] not in graph.layers:
                layers.setdefault(key[0], MaterializedLayer({})).mapping[key] = tasks[key]
                dependencies[key[0]] = set()
    return HighLevelGraph(layers, dependencies)
