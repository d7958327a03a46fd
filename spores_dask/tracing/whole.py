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
from .recording import MOST_CELLS, Slot
from .trees import flatten, mapped, unflatten


def by_numpy(operation: Operation, dasks: Any) -> tuple[Any, list[type], bool] | None:
    """The result, the type of each array in it, and whether one is a view. None if no such task can be made.

    A run on samples of full size gives the dtypes and shapes. Dask's own result, `dasks`, has to have the same shapes:
    that vouches that they do not depend on the values.
    """
    arrays = [own for own in operation.operands() if isinstance(own, Array)]
    kinds = {kind_of(own) for own in operation.operands() if isinstance(own, Array | np.ndarray) or is_sparse(own)}
    if not all(kind is np.ndarray or issubclass(kind, np.generic) for kind in kinds):
        return None
    if not all(isinstance(own, Array) for own in leaves(dasks)):
        return None
    if not all(own.size <= MOST_CELLS for own in (*arrays, *leaves(dasks))):  # nor is a size that is unknown
        return None
    # The result is lazy, and must not see later changes to a constant. A number's stand-in is copied as its value.
    slots = map(Slot, range(len(arrays)))
    held = partial(mapped, lambda own: next(slots) if isinstance(own, Array) else copy.deepcopy(own))
    operation = operation._replace(args=held(operation.args), options=held(operation.options))
    samples, scalars = list(map(_sample, arrays)), [kind_of(own) is not np.ndarray for own in arrays]
    try:
        with quietly():
            tried, structure = _call(operation, scalars, *samples)
    except Exception:
        return None
    if [own.shape for own in tried] != [own.shape for own in leaves(dasks)]:
        return None
    name, whole = f"{operation.name}-{uuid.uuid4().hex}", [snapshot(own).rechunk(-1) for own in arrays]
    task = Task((name,), partial(_call, operation, scalars), *(TaskRef((own.name, *[0] * own.ndim)) for own in whole))
    graph, results = HighLevelGraph.from_collections(name, {task.key: task}, whole), []
    for at, own in enumerate(tried):
        part, take = f"{name}-{at}", partial(_pick, operation.name, at, own.shape, own.dtype)
        pick = Task((part, *[0] * own.ndim), take, task.ref())
        longer = HighLevelGraph({**graph.layers, part: {pick.key: pick}}, {**graph.dependencies, part: {name}})
        results.append(make_array(longer, part, tuple((n,) for n in own.shape), np.empty((0,) * own.ndim, own.dtype)))
    is_view = any(np.may_share_memory(own, sample) for own in tried for sample in samples)
    return unflatten(structure, results), list(map(type, tried)), is_view


def _sample(array: Array) -> np.ndarray:
    """Zeros are a valid index, and the identity can be factorized."""
    return np.eye(*array.shape, dtype=array.dtype) if array.ndim == 2 else np.zeros(array.shape, array.dtype)


def _call(operation: Operation, scalars: list[bool], *chunks: Any) -> tuple[list[Any], Any]:
    views = [to_numpy(chunk).view() for chunk in chunks]
    for view in views:
        view.flags.writeable = False  # so that a function that writes to its operand fails on the samples
    values = [view[()] if is_scalar else view for view, is_scalar in zip(views, scalars, strict=True)]
    result = operation.run(lambda own: values[own] if type(own) is Slot else own)
    return flatten(result, lambda own: type(own) is np.ndarray or isinstance(own, np.generic))


def _pick(name: str, at: int, shape: tuple[int, ...], dtype: np.dtype, results: tuple[list[Any], Any]) -> np.ndarray:
    if ((own := results[0][at]).shape, own.dtype) != (shape, dtype):
        raise TracingError(
            f"A function under spores_dask.function was traced with {dtype} {shape} from `{name}`, "
            f"which gives {own.dtype} {own.shape} for these values. Move that step out of the function."
        )
    return own if own.flags.writeable else own.copy()
