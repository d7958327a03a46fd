"""An operation that is not on the list, as one task that calls NumPy's own function on whole arrays."""

import copy
import uuid
from functools import partial
from typing import Any

import numpy as np
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from ..compat.dask_internals import make_array, snapshot
from ..exceptions import TracingError
from ..runtime.chunks import is_sparse, to_numpy
from .agreement import Operation, kind_of, leaves, quietly
from .recording import MOST_CELLS, ValueSlot
from .trees import flatten, mapped, unflatten


def by_numpy(operation: Operation, dasks: Any) -> tuple[Any, list[type], bool] | None:
    """The result, the type of each array in it, and whether one is a view. None if no such task can be made.

    A run on samples of full size gives the dtypes and shapes. Dask's own result, `dasks`, has to have the same shapes:
    that vouches that they do not depend on the values.
    """
    arrays = [operand for operand in operation.operands() if isinstance(operand, Array)]
    kinds = {
        kind_of(operand)
        for operand in operation.operands()
        if isinstance(operand, Array | np.ndarray) or is_sparse(operand)
    }
    if not all(kind is np.ndarray or issubclass(kind, np.generic) for kind in kinds):
        return None
    if not all(isinstance(leaf, Array) for leaf in leaves(dasks)):
        return None
    if not all(array.size <= MOST_CELLS for array in (*arrays, *leaves(dasks))):  # nor is a size that is unknown
        return None
    # The result is lazy, and must not see later changes to a constant. A number's tracer is copied as its value.
    slots = map(ValueSlot, range(len(arrays)))
    held = partial(mapped, lambda leaf: next(slots) if isinstance(leaf, Array) else copy.deepcopy(leaf))
    operation = operation._replace(args=held(operation.args), options=held(operation.options))
    samples, scalars = list(map(_sample, arrays)), [kind_of(array) is not np.ndarray for array in arrays]
    try:
        with quietly():
            tried, structure = _call(operation, scalars, *samples)
    except Exception:
        return None
    if [leaf.shape for leaf in tried] != [leaf.shape for leaf in leaves(dasks)]:
        return None
    name, whole = f"{operation.name}-{uuid.uuid4().hex}", [snapshot(array).rechunk(-1) for array in arrays]
    task = Task(
        (name,), partial(_call, operation, scalars), *(TaskRef((array.name, *[0] * array.ndim)) for array in whole)
    )
    graph, results = HighLevelGraph.from_collections(name, {task.key: task}, whole), []
    for at, out in enumerate(tried):
        part, take = f"{name}-{at}", partial(_pick, operation.name, at, out.shape, out.dtype)
        pick = Task((part, *[0] * out.ndim), take, task.ref())
        longer = HighLevelGraph({**graph.layers, part: {pick.key: pick}}, {**graph.dependencies, part: {name}})
        results.append(make_array(longer, part, tuple((n,) for n in out.shape), np.empty((0,) * out.ndim, out.dtype)))
    is_view = any(np.may_share_memory(output, sample) for output in tried for sample in samples)
    return unflatten(structure, results), list(map(type, tried)), is_view


def _sample(array: Array) -> np.ndarray:
    """A small sample in the place of an array. Zeros are a valid index, and the identity can be factorized."""
    return np.eye(*array.shape, dtype=array.dtype) if array.ndim == 2 else np.zeros(array.shape, array.dtype)


def _call(operation: Operation, scalars: list[bool], *chunks: Any) -> tuple[list[Any], Any]:
    views = [to_numpy(chunk).view() for chunk in chunks]
    for view in views:
        view.flags.writeable = False  # so that a function that writes to its operand fails on the samples
    values = [view[()] if is_scalar else view for view, is_scalar in zip(views, scalars, strict=True)]
    result = operation.run(lambda leaf: values[leaf] if type(leaf) is ValueSlot else leaf)
    return flatten(result, lambda node: type(node) is np.ndarray or isinstance(node, np.generic))


def _pick(name: str, at: int, shape: tuple[int, ...], dtype: np.dtype, results: tuple[list[Any], Any]) -> np.ndarray:
    if ((array := results[0][at]).shape, array.dtype) != (shape, dtype):
        raise TracingError(
            f"A function under spores_dask.function was traced with {dtype} {shape} from `{name}`, "
            f"which gives {array.dtype} {array.shape} for these values. Move that step out of the function."
        )
    return array if array.flags.writeable else array.copy()
