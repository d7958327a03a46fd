"""Arrays that stand for a traced function's arguments, and have no values."""

import itertools
import uuid
from typing import Any, NoReturn

import numpy as np
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task

from ..compat.dask_internals import make_array, meta_of


class TracingError(TypeError):
    """A traced function asked for the value of one of its arguments."""


def _refuse() -> NoReturn:
    raise TracingError(
        "A function under spores_dask.function needs the value of a traced argument, as `if`, `while`, "
        "`float()` and `.compute()` do. It runs once, before there are values. Use `dask.array.where` to "
        "choose between values, or move the branch out of the function."
    )


class TracedInt(Array):
    """Notes when it is used as an axis, an index, a count or an exponent. Its value is then fixed."""

    needed = False

    def __index__(self) -> int:
        self.needed = True
        raise TracingError("the value of an integer argument is needed")

    def __rpow__(self, base: Any) -> Any:
        return self.__index__()


def depends_on_weakness(graph: HighLevelGraph, number: Array) -> bool:
    """Could a result differ by more than rounding, if this 64-bit array stands for a Python number?

    NumPy would narrow the number to the array that it meets: integers then wrap, and floats compare equal.
    """
    derived, pending = set(), [number.name] if number.name in graph.layers else []
    while pending:
        if (name := pending.pop()) not in derived:
            derived.add(name)
            pending += graph.dependents[name]
    made, met = (
        {np.dtype((graph.layers[name].collection_annotations or {}).get("dtype")) for name in names}
        for names in (derived, {source for name in derived for source in graph.dependencies[name]})
    )
    narrow = {dtype.kind for dtype in met if dtype.itemsize < 8}
    return bool(number.dtype.kind == "i" and narrow & {"i", "u"}) or ("f" in narrow and np.dtype(bool) in made)


def placeholder(value: Any) -> Array:
    if isinstance(value, Array):
        chunks, meta = value.chunks, meta_of(value)
    else:
        chunks, meta = (
            tuple((n,) for n in np.shape(value)),
            np.empty((0,) * np.ndim(value), np.asarray(value).dtype),
        )
    name = f"argument-{uuid.uuid4().hex}"
    keys = itertools.product([name], *(range(len(own)) for own in chunks))
    graph = HighLevelGraph({name: {key: Task(key, _refuse) for key in keys}}, {name: set()})
    if isinstance(value, int | np.integer):
        return TracedInt(graph, name, chunks, meta=meta)
    return make_array(graph, name, chunks, meta)
