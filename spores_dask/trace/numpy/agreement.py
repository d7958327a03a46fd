"""How a traced operation keeps NumPy's and SciPy's meaning.

A closed list has the operations that mean the same to Dask. Each use of one gets a *trial*, which runs it on small
samples of the types that the plain function has. The tests run the whole list. Any other operation becomes one task
that calls NumPy's own function on whole arrays.
"""

import copy
import math
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from ...compat.dask_internals import make_array, snapshot
from ...exceptions import TracingError
from ...runtime.chunks import is_sparse, to_numpy
from ..recording import MOST_CELLS, ValueSlot
from ..trees import flatten, mapped, unflatten

REDUCTIONS = {
    *("sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "any", "all"),
    *("nansum", "nanprod", "nanmean", "nanvar", "nanstd", "nanmax", "nanmin", "nanargmax", "nanargmin"),
    *("count_nonzero", "ptp", "average"),
}
# Each with the most arguments that may be given by position. Past those, Dask has another order.
LISTED = {
    **dict.fromkeys(REDUCTIONS, 2),
    **dict.fromkeys(("T", "real", "imag", "conj", "copy", "ravel", "flatten", "zeros_like", "ones_like"), 1),
    **dict.fromkeys(("dot", "outer", "vdot", "trace", "diag", "diagonal", "astype", "squeeze", "expand_dims"), 2),
    **dict.fromkeys(("round", "concatenate", "stack", "hstack", "vstack", "broadcast_to", "getitem"), 2),
    **dict.fromkeys(("where", "clip", "tensordot", "norm", "swapaxes", "moveaxis"), 3),
    **dict.fromkeys(("einsum", "transpose", "reshape"), math.inf),
}
_OPTIONS = {"axis", "axes", "keepdims", "ddof", "dtype", "ord", "optimize", "weights", "copy", "min", "max", "out"}
_NAME_SIZES = {"getitem", "reshape", "broadcast_to"}  # in their arguments, so that no sample can be smaller
_MASKED = REDUCTIONS - {"count_nonzero", "ptp", "average"} | {"getitem", "T", "astype", "copy"}
_UNUSUAL = np.matrix | scipy.sparse.spmatrix | scipy.sparse.sparray  # whose results are tried against NumPy's


class Operation(NamedTuple):
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    options: dict[str, Any]
    is_elementwise: bool  # an operator or a ufunc, which Dask hands to NumPy's own. `@` counts.

    def run(self, swap: Callable[[Any], Any]) -> Any:
        return self.function(*mapped(swap, self.args), **mapped(swap, self.options))

    def operands(self) -> list[Any]:
        return leaves((self.args, self.options))


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, tuple(value) if isinstance(value, tuple) else value)
    return found


def kind_of(value: Any) -> Any:
    """The value's type in the plain function. It is `Array` if that may be a Dask array."""
    return getattr(value, "plain_type", Array) if isinstance(value, Array) else type(value)


def is_unusual(value: Any) -> bool:
    return issubclass(kind_of(value), _UNUSUAL)


def is_basic(part: Any) -> bool:
    """Whether this part of an index is no array."""
    return part is None or part is ... or isinstance(part, slice | int | np.integer) or getattr(part, "ndim", 1) == 0


def is_listed_index(index: Any) -> bool:
    """Whether the index means the same to Dask as to NumPy. Beside another array or an integer, NumPy pairs an array
    with it and may move its axis."""
    parts = index if type(index) is tuple else (index,)
    if any(isinstance(part, bool) or (is_basic(part) and getattr(part, "dtype", None) == "?") for part in parts):
        return False
    picks = [part for part in parts if not (part is None or part is ... or isinstance(part, slice))]
    return all(map(is_basic, picks)) or len(picks) == 1


def is_listed(operation: Operation) -> bool:
    name, _, args, options, is_elementwise = operation
    arrays = [operand for operand in operation.operands() if isinstance(operand, Array | np.ndarray)]
    is_masked = any(issubclass(kind_of(array), np.ma.MaskedArray) for array in arrays)
    if is_masked and (name == "matmul" or not (is_elementwise or name in _MASKED)):
        return False
    if is_elementwise:
        return True
    if len(args) > LISTED.get(name, -1) or options.keys() - _OPTIONS or options.get("ddof", 0) not in (0, 1):
        return False
    if name == "getitem":
        return is_listed_index(args[1])
    if any(array.dtype == np.float16 or not array.size for array in arrays):  # NumPy adds halves in single precision
        return False
    if (dtype := options.get("dtype")) is not None and name in REDUCTIONS | {"einsum", "trace"}:
        is_exact = np.dtype(dtype).kind in "fc" or name in ("sum", "einsum")
        if not is_exact or not all(np.can_cast(array.dtype, dtype) for array in arrays):
            return False
    if name in ("argmax", "argmin", "nanargmax", "nanargmin") and (*args, options.get("axis"))[1] is None:
        return all(n == 1 for n in arrays[0].numblocks[1:])  # type: ignore[union-attr]  # or ties go by chunks
    if name == "average":  # Dask multiplies integers by their weights as integers
        return "weights" not in options or arrays[0].dtype.kind in "fc"
    if name == "norm":  # of a matrix, these need its singular values
        order, axis = (*args, options.get("ord"))[1], (*args[2:], options.get("axis"))[0]
        return order not in (2, -2, "nuc") or (arrays[0].ndim if axis is None else np.size(axis)) == 1
    return name != "where" or len(args) == 3


def computes_in_double(operation: Operation) -> bool:
    """Whether NumPy or SciPy first casts the first operand to float64, where Dask does not."""
    first = operation.args[0] if operation.args else None
    if not isinstance(first, Array):
        return False
    if operation.name == "truediv" and is_unusual(first) and first.dtype == np.float32:
        tried = [trial(operation, as_dense) for as_dense in (False, True)]
        return [results and results[0].dtype for results in tried] == [np.float64, np.float32]
    return operation.name == "norm" and first.dtype.kind in "biu"


def plain_types(operation: Operation, result: Any) -> list[type] | None:
    """The type of each result in the plain function, or `Array` if only Dask can do this. None if they differ."""
    lazy = leaves(result)
    if (dense := trial(operation, as_dense=True)) is None or len(dense) != len(lazy):
        return None
    for leaf, other in zip(lazy, dense, strict=True):
        sizes = zip(leaf.shape, other.shape, strict=False) if operation.name in _NAME_SIZES else ()
        if (leaf.dtype, leaf.ndim) != (other.dtype, other.ndim) or any(n != m and not math.isnan(n) for n, m in sizes):
            return None
    if not any(map(is_unusual, operation.operands())):
        return list(map(type, dense))
    plain = trial(operation, as_dense=False)
    # Most of NumPy takes a SciPy array for one object. That gives no number, or for `norm` a meaningless one.
    is_one_object = operation.name == "norm" and kind_of(operation.operands()[0]) is not np.matrix
    if plain is None or is_one_object or any(getattr(leaf, "dtype", object) == np.dtype(object) for leaf in plain):
        return [Array] * len(lazy)
    for leaf, other in zip(plain, dense, strict=True):
        if (leaf.dtype, leaf.shape) != (other.dtype, other.shape):
            return None
        if operation.name not in _NAME_SIZES and not np.allclose(to_numpy(leaf), other, equal_nan=True):
            return None
    return list(map(type, plain))


def fails_everywhere(operation: Operation) -> bool:
    """Whether both NumPy and SciPy refuse the operation. For a `csr_matrix`, `*` takes other shapes than for an
    array."""
    return trial(operation, as_dense=True) is None and trial(operation, as_dense=False) is None


def trial(operation: Operation, as_dense: bool) -> list[Any] | None:
    """The results on samples, or None if it fails. Equal sizes stay equal, and others stay different."""
    sizes: dict[Any, int] = {0: 0, 1: 1}

    def sample(value: Any) -> Any:
        if hasattr(type(value), "to_dask_array"):  # a number's tracer, which is only peeked at
            return value._value
        if not isinstance(value, Array | np.ndarray) and not is_sparse(value):
            return value
        kind, is_plain = kind_of(value), not as_dense and is_unusual(value)
        if operation.name in _NAME_SIZES:
            if not isinstance(value, Array):
                return value
            shape = [1 if math.isnan(n) else n for n in value.shape]
            if is_plain and kind is not np.matrix:
                return kind(tuple(shape), dtype=value.dtype)
            cells = np.broadcast_to(np.zeros((), value.dtype), shape)
            return cells.view(kind) if is_plain else cells
        shape = [sizes.setdefault(None if math.isnan(n) else n, len(sizes)) for n in value.shape]
        cells = (np.arange(math.prod(shape)) % 3 + 2).astype(value.dtype).reshape(shape)
        if issubclass(kind, np.generic):
            return cells[()]
        if is_unusual(value) and kind is not np.matrix:
            cells.flat[:1] = 0
        return kind(cells) if is_plain else cells

    if operation.is_elementwise or operation.name in ("where", "clip", "dot", "outer", "vdot"):
        operation = operation._replace(args=tuple(map(_list_as_array, operation.args)))
    try:
        with quietly():
            return leaves(operation.run(sample))
    except Exception:
        return None


def _list_as_array(value: Any) -> Any:
    is_data = type(value) in (list, tuple) and not any(isinstance(leaf, Array) for leaf in leaves(value))
    return np.array(value) if is_data else value


@contextmanager
def quietly() -> Iterator[None]:
    """What samples provoke says nothing of the user's data."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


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
