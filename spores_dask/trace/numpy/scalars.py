"""Tracers for numbers. Their arithmetic is recorded, and Python repeats it at each call.

A number enters the graph only where it meets an array, as a 0-d array of the dtype that NumPy would give it there.
"""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from functools import partial, partialmethod
from typing import Any

import numpy as np
from dask.array.core import Array
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph

from ...compat.dask_internals import declaration, snapshot
from ...compat.tracers import calling_function, literals, with_operands
from ...execute.placeholders import placeholder, refuse
from ...lift.roles import function_of
from ..arguments import NUMBERS
from ..recording import Recording, ValueSlot
from ..trees import mapped
from .agreement import is_unusual
from .arrays import ARITHMETIC, COMPARISONS, UNARY, method, tracer

_SCALARS = NUMBERS | {bool, complex, np.bool_}
_WEAK = (int, float, complex)  # which take the dtype of the array that they meet
_UFUNCS = {getattr(operator, f"__{name}__"): ufunc for name, ufunc in (ARITHMETIC | COMPARISONS).items()}


class Number:
    """Passes for the number that it holds. Whatever reads the value makes that a part of the signature."""

    def __init__(self, recording: Recording, slot: int, value: Any, sources: dict[int, type]) -> None:
        self.recording, self.slot, self._value = recording, ValueSlot(slot), value
        self.sources = sources  # the arguments that it is made from, and their types

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return Number if calling_function() == "where" else type(self._value)  # for `isinstance`

    def __bool__(self) -> bool:
        # A branch on a step size would be traced anew for each value. A library's own checks cannot be rewritten.
        caller = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        if caller not in ("dask", "numpy", "scipy", "sparse") and not all(map(is_integer, self.sources.values())):
            self.recording.has_branched = True
            refuse()
        return bool(_read(self))

    def __repr__(self) -> str:
        return repr(_read(self)) if self.recording.is_open and not calling_function() else f"<traced {self.slot}>"

    __dask_tokenize__ = __repr__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._value, name):
            raise AttributeError(f"{type(self._value).__name__!r} object has no attribute {name!r}")
        if name in ("dtype", "shape", "ndim", "size", "itemsize"):
            return getattr(self._value, name)
        if callable(getattr(self._value, name)):
            return partial(_step, getattr(type(self._value), name), self)
        return _step(operator.attrgetter(name), self)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(_read(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and all(name == "out" and isinstance(arg[0], Array) for name, arg in options.items()):
            return _elementwise(ufunc, *inputs, **options)
        return _with_values(getattr(ufunc, method), *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function in (np.ndim, np.shape, np.size, np.result_type, np.iscomplexobj, np.isrealobj):
            return function(*mapped(_peek, args), **options)
        is_elementwise = function in (np.where, np.clip) and len(args) == 3 and not options
        return (_elementwise if is_elementwise else _step)(function, *args, **options)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other  # type: ignore[operator]

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.recording.needed.update(self.sources)  # also within Dask, where a copy could outlive the trace
        return type(self._value), (_read(self),)

    def to_dask_array(self) -> Array:
        """The number as a Dask array. `da.asarray` calls this."""
        return snapshot(made) if isinstance(made := as_array(self), Array) else placeholder(np.asarray(made))


def is_integer(kind: type) -> bool:
    return issubclass(kind, int | np.integer)


def as_array(number: Number, dtype: Any = None) -> Any:
    """A 0-d array whose value is given at each call, or the value itself if the dtype cannot hold it."""
    casts, dtype = number.recording.casts, np.dtype(type(number._value) if dtype is None else dtype)
    if (number.slot, dtype) not in casts:
        try:
            cast = _step(_cast, number, dtype)
            casts[number.slot, dtype] = cast.slot, placeholder(cast._value)
        except (OverflowError, ValueError, TypeError, AttributeError):
            return _read(number)
    return tracer(casts[number.slot, dtype][1], number.recording, dtype.type)


def without_numbers(graph: HighLevelGraph) -> HighLevelGraph:
    """Puts arrays in place of the tracers that Dask kept as literals, as in `da.maximum(X, t)`."""
    layers, needs = dict(graph.layers), dict(graph.dependencies)
    for name, layer in graph.layers.items():
        if (held := [value for value in literals(layer) if type(value) is Number]) and isinstance(layer, Blockwise):
            given = [
                x if axes is None else np.empty(0, declaration(layers[x]).get("dtype")) for x, axes in layer.indices
            ]
            arrays = {at: x for at, x in enumerate(_as_operands(function_of(layer), given)) if isinstance(x, Array)}
            layers[name], needs[name] = with_operands(layer, arrays), needs[name] | {x.name for x in arrays.values()}
            for array in arrays.values():
                layers[array.name], needs[array.name] = array.dask.layers[array.name], set()
        else:
            mapped(_read, held)
    return HighLevelGraph(layers, needs)


def _as_operands(function: Any, operands: Sequence[Any]) -> list[Any]:
    """The operands of an elementwise function, with arrays in place of the tracers."""

    def convert(at: int, item: Number) -> Any:
        # An integer power can be multiplied out and keeps zeros, and NumPy refuses a negative one of integers.
        is_power = function is operator.pow or (function is np.power and dtypes[at].kind in "iu")
        # SciPy raises only the stored entries to it, which is another matter if it is negative.
        if is_power and at == 1 and (is_integer(type(item._value)) or is_unusual(operands[0])):
            return _read(item)
        return as_array(item, dtypes[at] if type(item._value) in _WEAK and dtypes[at].kind != "b" else None)

    try:
        dtypes = _operand_dtypes(function, list(map(_peek, operands)))
    except (TypeError, ValueError, AttributeError):  # NumPy will have its say on the values
        return list(map(_read, operands))
    return [convert(at, item) if type(item) is Number else item for at, item in enumerate(operands)]


def _operand_dtypes(function: Any, values: list[Any]) -> Sequence[np.dtype]:
    if function in (np.where, np.clip):
        first = np.dtype(getattr(values[0], "dtype", type(values[0])))  # which is never weak
        rest = [getattr(value, "dtype", value) for value in values[1:] if value is not None]
        return [first, *[np.result_type(*rest, bool if function is np.where else first)] * 2]
    ufunc = _UFUNCS.get(function, function)
    kinds = [type(v) if type(v) in _WEAK else np.dtype(bool) if type(v) is bool else v.dtype for v in values]
    return ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout))


def _cast(value: Any, dtype: np.dtype) -> np.generic:
    """An assignment raises where the dtype's own constructor would wrap around."""
    cell = np.empty(1, dtype)
    cell[0] = value
    return cell[0]


def _elementwise(function: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    if not calling_function() and any(isinstance(item, Array) or type(item) is np.ndarray for item in operands):
        return function(*_as_operands(function, operands), **options)
    return _step(function, *operands, **options)


def _step(function: Callable[..., Any], /, *operands: Any, **options: Any) -> Any:
    """Records a call that makes one number from others. Any other call gets the values."""
    numbers = [item for item in operands if type(item) is Number]
    others = [*(item for item in operands if type(item) is not Number), *options.values()]
    is_plain = all(type(item) in _SCALARS or isinstance(item, str | type | np.dtype | None) for item in others)
    if not numbers or not is_plain or calling_function():
        return _with_values(function, *operands, **options)
    recording, value = numbers[0].recording, None
    try:
        value = function(*map(_peek, operands), **options)
    finally:
        if type(value) not in _SCALARS:  # also if it raised, which the function may catch
            mapped(_read, numbers)
    if type(value) not in _SCALARS:
        return value
    slots = [item.slot if type(item) is Number else item for item in operands]
    recording.steps.append((partial(function, **options) if options else function, slots, type(value)))
    sources = {at: kind for number in numbers for at, kind in number.sources.items()}
    return Number(recording, recording.arguments + len(recording.steps) - 1, value, sources)


def _with_values(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    return function(*mapped(_read, args), **mapped(_read, options))


def _peek(item: Any) -> Any:
    """The value, for what does not depend on it. A tracer that outlived its run has none."""
    return item if type(item) is not Number else item._value if item.recording.is_open else refuse()


def _read(item: Any) -> Any:
    if type(item) is Number and not calling_function():
        item.recording.needed.update(item.sources)
    return _peek(item)


for _name in (*ARITHMETIC, *COMPARISONS, *UNARY):
    setattr(Number, f"__{_name}__", method(_elementwise, _name))
for _name in ARITHMETIC:
    setattr(Number, f"__r{_name}__", method(_elementwise, _name, reflected=True))
for _function in (round, math.floor, math.ceil, math.trunc):
    setattr(Number, f"__{_function.__name__}__", partialmethod(partial(_step, _function)))
for _reader in (int, float, complex, operator.index, hash, str, format):
    setattr(Number, f"__{_reader.__name__}__", partialmethod(partial(_with_values, _reader)))
