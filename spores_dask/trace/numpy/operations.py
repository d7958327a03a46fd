"""What happens when a loss applies an operation to one of its arguments, or to what it has made from them.

An argument that is in memory is a `Tracer`, which has NumPy's meaning. One that is a Dask array is a `Varying`. Both
hand each operation to `around`, so that those in `spellings` work on both. A `Tracer` checks an operation only if no
module of ours but this one stands between it and the loss.
"""

import operator
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.core import Array

from ...compat.dask_internals import become, snapshot
from ...compat.patching import wrap_in_place
from ...compat.tracers import ArrayLikeNumpy
from ...ir.marks import has_variables
from ..recording import Recording
from ..trees import mapped
from . import spellings
from .agreement import Operation, is_unusual, kind_of, leaves, trial
from .arrays import ARITHMETIC, COMPARISONS, UNARY, Tracer, method, tracer

running: ContextVar[Recording] = ContextVar("spores_running_loss")  # that of the innermost loss that is being run


class Varying(ArrayLikeNumpy):
    """A Dask array in a loss. It has Dask's meaning."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        is_elementwise = method == "__call__"
        return _applied(Operation(ufunc.__name__, getattr(ufunc, method), inputs, options, is_elementwise))

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return _applied(Operation(function.__name__, function, args, options, False))

    def __getitem__(self, index: Any) -> Any:
        return _applied(Operation("getitem", operator.getitem, (self, index), {}, False))


def varying(array: Any) -> Any:
    return become(object.__new__(Varying), array) if type(array) is Array else array


def standing_for(kind: type, array: Array) -> Array:
    """The array as the running loss is to see it, where the plain loss has one of this type."""
    return varying(snapshot(array)) if kind is Array else tracer(snapshot(array), running.get(), kind)


def is_pandas(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and issubclass(type(value), pandas.Series | pandas.DataFrame)


def is_labelled(value: Any) -> bool:
    """Whether it is a `tables.Labelled`."""
    return issubclass(type(value), Varying) and hasattr(value, "axes")


def around_tables(load: Callable[[], Any], operation: Operation, apply: Callable[[Operation], Any]) -> Any:
    """The operation's result as `around` gives it, also for pandas' objects. `load` gives the module `tables`."""
    if not any(is_pandas(operand) or is_labelled(operand) for operand in operation.operands()):
        return around(operation, apply)
    tables = load()
    if (answer := tables.answered(operation)) is not None:
        return answer
    return tables.relabelled(operation, operation.run(tables.unlabelled))


def around(operation: Operation, apply: Callable[[Operation], Any]) -> Any:
    """The operation's result. `apply` gives it in the usual way, for the tracer that was asked."""
    if spelling := _spelling(operation):
        return spelled(spelling, *operation.args, **operation.options)
    if apply is _on_dask or any(issubclass(type(operand), Varying) for operand in operation.operands()):
        return _with_varying(operation, apply)
    return mapped(varying, _with_tracer(operation, apply))


def spelled(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Calls a function of Dask arrays on tracers. The result is in memory for the plain loss if they all are."""
    arrays = [value for value in leaves((args, options)) if isinstance(value, Array)]
    result = function(*mapped(_plain, args), **mapped(_plain, options))
    if not all(isinstance(array, Tracer) for array in arrays):
        return mapped(varying, result)
    return mapped(
        lambda array: tracer(array, arrays[0].recording, np.ndarray if array.ndim else array.dtype.type), result
    )


def _plain(value: Any) -> Any:
    if is_pandas(value):
        return value.to_numpy()
    return snapshot(value) if isinstance(value, Array) else value


def _spelling(operation: Operation) -> Callable[..., Any] | None:
    function, args, options = operation.function, operation.args, operation.options
    # An array that has only two axes to offer, as SciPy's matrices do, gives other shapes.
    if any(is_unusual(value) or kind_of(value) is np.ma.MaskedArray for value in operation.operands()):
        return None
    if function is operator.getitem and spellings.needs_pairing(args[1]):
        # Dask pairs nothing with an integer, and that meaning stays for its own arrays.
        parts = args[1] if type(args[1]) is tuple else (args[1],)
        is_dasks = not isinstance(args[0], Tracer) and sum(np.ndim(part) for part in parts) == 1
        return None if is_dasks else spellings.paired
    if function is np.take_along_axis:
        return spellings.take_along_axis
    if function is np.take and 1 < len(args) < 4 and np.ndim(args[1]) > 1 and options.keys() <= {"axis"}:
        return spellings.take
    ufunc = getattr(function, "__self__", None)
    is_reduction = isinstance(ufunc, np.ufunc) and function.__name__ == "reduce" and ufunc in spellings.REDUCTIONS
    if is_reduction and options.keys() <= {"axis", "keepdims"}:
        return partial(spellings.REDUCTIONS[ufunc], axis=0, keepdims=False)  # type: ignore[index]
    return None


@cache
def allow_spellings() -> None:
    """Dask's own functions, such as `da.where`, return plain arrays. In a loss, these take the spellings too."""
    wrap_in_place(Array.__getitem__, _getitem)
    wrap_in_place(Array.__array_function__, _array_function)
    wrap_in_place(Array.__array_ufunc__, _array_ufunc)


def _getitem(stock: Any, array: Array, index: Any) -> Any:
    made = _if_spelled(operator.getitem, (array, index), {})
    return stock(array, index) if made is None else made


def _array_function(stock: Any, array: Array, function: Any, types: Any, args: Any, options: Any) -> Any:
    made = _if_spelled(function, args, options)
    return stock(array, function, types, args, options) if made is None else made


def _array_ufunc(stock: Any, array: Array, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
    made = _if_spelled(getattr(ufunc, method), inputs, options)
    return stock(array, ufunc, method, *inputs, **options) if made is None else made


def _if_spelled(function: Callable[..., Any], args: Any, options: Any) -> Any:
    """The result of an operation that Dask lacks. None for any other, and outside a loss."""
    spelling = running.get(None) and _spelling(Operation("", function, args, options, False))
    return spelled(spelling, *args, **options) if spelling else None


def _applied(operation: Operation) -> Any:
    """Applies an operation in the way of the running loss. A `Varying` may also outlive its loss."""
    recording = running.get(None)
    return (recording.around if recording and recording.around else around)(operation, _on_dask)


def _on_dask(operation: Operation) -> Any:
    return operation.function(*operation.args, **operation.options)


def _with_varying(operation: Operation, apply: Callable[[Operation], Any]) -> Any:
    given = [value for value in operation.operands() if issubclass(type(value), Varying)]
    plain = {id(array): snapshot(array) for array in given}
    swap = partial(mapped, lambda value: plain.get(id(value), value))
    result = apply(operation._replace(args=swap(operation.args), options=swap(operation.options)))
    for array in given:  # one may have been written to, as `out`
        become(array, plain[id(array)])
    return mapped(varying, result)


def _with_tracer(operation: Operation, apply: Callable[[Operation], Any]) -> Any:
    """Applies an operation that has a tracer among its operands. On data, NumPy itself may run what Dask may do
    otherwise. On what varies, Dask has to agree with it."""
    arrays = [value for value in operation.operands() if isinstance(value, Array)]
    recording = next(array.recording for array in arrays if isinstance(array, Tracer))
    if not any(has_variables(array.dask.layers) for array in arrays):
        recording.is_derived = False
        try:
            return apply(operation)
        finally:
            recording.is_derived = True
    noted, recording.difference = recording.difference, ""
    try:
        result = apply(operation)
        if recording.difference and _agrees_on_samples(operation):
            recording.difference = ""
        return result
    finally:
        recording.difference = recording.difference or noted


def _agrees_on_samples(operation: Operation) -> bool:
    def by_dask(*args: Any, **options: Any) -> Any:
        lazy = partial(mapped, lambda value: da.from_array(value) if isinstance(value, np.ndarray) else value)
        return dask.compute(operation.function(*lazy(args), **lazy(options)), scheduler="sync")[0]

    is_dense = all(
        kind_of(value) is np.ndarray or not np.ndim(value) for value in operation.operands() if isinstance(value, Array)
    )
    if not is_dense or operation.function is operator.getitem or any(map(is_unusual, operation.operands())):
        return False
    numpys, dasks = (trial(operation._replace(function=function), True) for function in (operation.function, by_dask))
    if numpys is None or dasks is None or len(numpys) != len(dasks):
        return False
    pairs = zip(map(np.asarray, numpys), map(np.asarray, dasks), strict=True)
    return all((a.shape, a.dtype) == (b.shape, b.dtype) and np.allclose(a, b, equal_nan=True) for a, b in pairs)


def operate(name: str, function: Callable[..., Any], *operands: Any) -> Any:
    return _applied(Operation(name, function, operands, {}, True))


def _member(name: str) -> Any:
    member = getattr(Array, name)
    if isinstance(member, property):
        return property(lambda array: _applied(Operation(name, member.__get__, (array,), {}, False)))
    return lambda *args, **options: _applied(Operation(name, member, args, options, False))


for _name in (*ARITHMETIC, "matmul", *COMPARISONS, *UNARY):
    setattr(Varying, f"__{_name}__", method(partial(operate, _name), _name))
for _name in (*ARITHMETIC, "matmul"):
    setattr(Varying, f"__r{_name}__", method(partial(operate, _name), _name, reflected=True))
for _name in {*vars(Array)} & {*vars(np.ndarray)}:
    if not _name.startswith("_") and (callable(vars(Array)[_name]) or _name == "T"):
        setattr(Varying, _name, _member(_name))
