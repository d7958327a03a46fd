"""Stand-ins for numbers. Their arithmetic is recorded, and Python repeats it at each call.

A number enters the graph only where it meets an array, as a 0-d array of the dtype that NumPy would give it there.
"""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from dask.array.core import Array

from .arguments import NUMBERS
from .eager import ARITHMETIC, COMPARISONS, UNARY, eager
from .placeholders import placeholder, refuse
from .trees import mapped

_SCALARS = NUMBERS | {bool, complex, np.bool_}
_WEAK = (int, float, complex)  # which take the dtype of the array that they meet
_UFUNCS = {getattr(operator, f"__{name}__"): ufunc for name, ufunc in (ARITHMETIC | COMPARISONS).items()}
_OF_THE_TYPE = {np.ndim, np.shape, np.size, np.result_type, np.iscomplexobj, np.isrealobj}


class _Slot(int):
    """A position among a call's values: first its arguments, then the result of each step."""


class _Step(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[Any, ...]  # slots and constants
    kind: type  # of the result


class Arithmetic:
    """All that one run of a function did with its numbers."""

    def __init__(self, arguments: int) -> None:
        self.arguments = arguments
        self.steps: list[_Step] = []
        self.entries: dict[tuple[int, np.dtype], tuple[int, Array]] = {}  # the slot and placeholder of each cast
        self.needed: set[int] = set()  # arguments whose values were used in any other way
        self.branched = False
        self.is_open = True

    def repeat(self, arguments: Sequence[Any]) -> list[Any] | None:
        """The value of each slot. None if the function may go another way: a step raises, or gives another type."""
        values = list(arguments)
        for function, operands, kind in self.steps:
            try:
                values.append(function(*[values[item] if type(item) is _Slot else item for item in operands]))
            except Exception:
                return None
            if type(values[-1]) is not kind:
                return None
        return values


class Number:
    """Passes for the number that it holds. Whatever reads the value makes that a part of the signature."""

    __slots__ = ("_arithmetic", "_slot", "_sources", "_value")

    def __init__(self, arithmetic: Arithmetic, slot: int, value: Any, sources: dict[int, type]) -> None:
        self._arithmetic, self._slot, self._value = arithmetic, _Slot(slot), value
        self._sources = sources  # the arguments that it is made from, and their types

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)  # for `isinstance`

    def __bool__(self) -> bool:
        # A branch on a step size would be traced anew for each value. A library's own checks cannot be rewritten.
        caller = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        if caller not in ("dask", "numpy", "scipy", "sparse") and not all(map(is_integer, self._sources.values())):
            self._arithmetic.branched = True
            refuse()
        return bool(_read(self))

    def __repr__(self) -> str:
        return repr(_read(self)) if self._arithmetic.is_open else f"<traced {type(self._value).__name__}>"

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
        if method == "__call__" and not options:
            return _elementwise(ufunc, *inputs)
        if method == "__call__" and options.keys() == {"out"} and isinstance(options["out"][0], Array):
            return ufunc(*as_operands(ufunc, inputs), **options)
        return _with_values(getattr(ufunc, method), *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function in _OF_THE_TYPE:
            return function(*(arg._value if type(arg) is Number else arg for arg in args), **options)
        if function is np.where and len(args) == 3:
            return function(*as_operands(function, args))
        if function is np.clip and len(args) == 3 and not options:
            return _elementwise(function, *args)
        return _step(function, *args, **options)

    def __divmod__(self, other: Any) -> Any:
        return _elementwise(operator.floordiv, self, other), _elementwise(operator.mod, self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return _elementwise(operator.floordiv, other, self), _elementwise(operator.mod, other, self)

    def __pow__(self, other: Any, modulus: Any = None) -> Any:
        return _elementwise(operator.pow, self, other) if modulus is None else _step(pow, self, other, modulus)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self._value), (_read(self),)


def is_integer(kind: type) -> bool:
    return issubclass(kind, int | np.integer)


def sources_of(number: Number) -> set[int]:
    return set(number._sources)


def as_array(number: Number, dtype: Any = None) -> Any:
    """A 0-d array whose value is given at each call, or the value itself if the dtype cannot hold it."""
    arithmetic, dtype = number._arithmetic, np.dtype(type(number._value) if dtype is None else dtype)
    if (number._slot, dtype) not in arithmetic.entries:
        try:
            cast = _step(_cast, number, dtype)
        except (OverflowError, ValueError, TypeError):
            return _read(number)
        if type(cast) is not Number:
            return _read(number)
        arithmetic.entries[number._slot, dtype] = cast._slot, placeholder(cast._value)
    return eager(arithmetic.entries[number._slot, dtype][1], is_scalar=True)


def as_operands(function: Any, operands: Sequence[Any]) -> list[Any]:
    """The operands of an elementwise function, with arrays in place of the stand-ins."""
    try:
        dtypes = _operand_dtypes(function, [item._value if type(item) is Number else item for item in operands])
    except (TypeError, ValueError, AttributeError):  # NumPy will have its say on the values
        return mapped(_read, list(operands))
    converted = list(operands)
    for at, item in enumerate(operands):
        if type(item) is not Number:
            continue
        # An integer power can be multiplied out and keeps zeros, and NumPy refuses a negative one of integers.
        is_power = function is operator.pow or (function is np.power and dtypes[at].kind in "iu")
        if is_power and at == 1 and is_integer(type(item._value)):
            converted[at] = _read(item)
        else:
            is_narrowed = type(item._value) in _WEAK and dtypes[at].kind != "b"
            converted[at] = as_array(item, dtypes[at] if is_narrowed else None)
    return converted


def _cast(value: Any, dtype: np.dtype) -> np.generic:
    """An assignment raises where the dtype's own constructor would wrap around."""
    cell = np.empty(1, dtype)
    cell[0] = value
    return cell[0]


def _operand_dtypes(function: Any, values: list[Any]) -> Sequence[np.dtype]:
    if function in (np.where, np.clip):
        first = np.dtype(getattr(values[0], "dtype", type(values[0])))  # which is never weak
        rest = [getattr(value, "dtype", value) for value in values[1:] if value is not None]
        return [first, *[np.result_type(*rest, bool if function is np.where else first)] * 2]
    ufunc = _UFUNCS.get(function, function)
    kinds = [type(v) if type(v) in _WEAK else np.dtype(bool) if type(v) is bool else v.dtype for v in values]
    return ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout))


def _elementwise(function: Callable[..., Any], *operands: Any) -> Any:
    if any(isinstance(item, Array) or type(item) is np.ndarray for item in operands):
        return function(*as_operands(function, operands))
    return _step(function, *operands)


def _step(function: Callable[..., Any], /, *operands: Any, **options: Any) -> Any:
    """Records a call that makes one number from others. Any other call gets the values."""
    numbers = [item for item in operands if type(item) is Number]
    others = [*(item for item in operands if type(item) is not Number), *options.values()]
    if not numbers or not all(
        type(item) in _SCALARS or isinstance(item, str | type | np.dtype | None) for item in others
    ):
        return _with_values(function, *operands, **options)
    arithmetic = numbers[0]._arithmetic
    if not arithmetic.is_open or any(number._arithmetic is not arithmetic for number in numbers):
        refuse()
    function, value = partial(function, **options) if options else function, None
    try:
        value = function(*(item._value if type(item) is Number else item for item in operands))
    finally:
        if type(value) not in _SCALARS:  # also if it raised, which the function may catch
            mapped(_read, numbers)
    if type(value) not in _SCALARS:
        return value
    slots = tuple(item._slot if type(item) is Number else item for item in operands)
    arithmetic.steps.append(_Step(function, slots, type(value)))
    sources = {at: kind for number in numbers for at, kind in number._sources.items()}
    return Number(arithmetic, arithmetic.arguments + len(arithmetic.steps) - 1, value, sources)


def _with_values(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    return function(*mapped(_read, args), **mapped(_read, options))


def _read(item: Any) -> Any:
    if type(item) is not Number:
        return item
    if not item._arithmetic.is_open:
        refuse()
    item._arithmetic.needed.update(item._sources)
    return item._value


def _method(call: Callable[..., Any], function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    return lambda *operands: call(function, *(operands[::-1] if reflected else operands))


for _name in (ARITHMETIC | COMPARISONS).keys() - {"pow"}:
    setattr(Number, f"__{_name}__", _method(_elementwise, getattr(operator, f"__{_name}__")))
for _name in ARITHMETIC:
    setattr(Number, f"__r{_name}__", _method(_elementwise, getattr(operator, f"__{_name}__"), reflected=True))
for _function in (*(getattr(operator, name) for name in UNARY), round, math.floor, math.ceil, math.trunc):
    setattr(Number, f"__{_function.__name__}__", _method(_step, _function))
for _function in (int, float, complex, operator.index, hash, str, format):
    setattr(Number, f"__{_function.__name__}__", _method(_with_values, _function))
