"""The arguments of a call as a key of caches, with a `Slot` in the place of each operand."""

from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from ..runtime.chunks import is_sparse
from .reach import closure_of, is_installed, names_in
from .specs import ARRAY_KINDS, SCALAR_KINDS

_PLAIN = frozenset({type(None), type(...), bool, int, str, range, type, np.ufunc, type(len), type(np.sum)})
_FLOATS = frozenset({float, complex, *SCALAR_KINDS})


class Slot(int):
    """The position of one of an operation's operands."""


class Operand:
    """The base of lazy arrays."""

    __slots__ = ()


class Number:
    """Marks a number as an operand, for which a plan takes any value."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


class UnknownArgumentError(Exception):
    """An argument may change, or cannot be compared."""


class _Alike:
    """An object that counts as any other with the same description."""

    def __init__(self, value: Any, description: Any) -> None:
        self.value, self.description = value, description

    def __hash__(self) -> int:
        return hash(self.description)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Alike and self.description == other.description


def key_of(args: tuple[Any, ...], options: dict[str, Any], operands: list[Any]) -> Any:
    """The key. The lazy and real arrays, and the marked numbers, are appended to `operands`."""
    key = tuple([_key(arg, operands) for arg in args])
    return (key, tuple([(name, _key(value, operands)) for name, value in options.items()])) if options else (key, ())


OF_ONE_OPERAND = (0,), ()
OF_TWO_POSITIONS = (0, (tuple, (1, 2))), ()  # as in `x[rows, columns]`


def _key(item: Any, operands: list[Any]) -> Any:
    """A slot is its position. All else is a tuple that begins with the type."""
    kind = type(item)
    if kind is Number or issubclass(kind, Operand) or (kind in ARRAY_KINDS and 0 not in item.shape):
        operands.append(item)
        return len(operands) - 1
    if kind in _PLAIN or issubclass(kind, np.dtype):
        return kind, item
    if kind in _FLOATS:
        return kind, _Alike(item, repr(item))  # which tells -0.0 from 0.0, and takes NaN for NaN
    if kind is tuple or kind is list:
        return kind, tuple([_key(part, operands) for part in item])
    if kind is slice:
        return kind, _constant((item.start, item.stop, item.step))
    if kind is dict:
        return kind, _constant(tuple(item.items()))
    if kind is FunctionType:  # a lambda is another object at each call
        return kind, _Alike(item, _description(item))
    if (kind is np.ndarray or is_sparse(item)) and 0 in item.shape:  # a `meta`
        return kind, _Alike(item, (item.shape, item.dtype))
    raise UnknownArgumentError


def _constant(item: Any) -> Any:
    key = _key(item, operands := list[Any]())
    if operands:
        raise UnknownArgumentError
    return key


def _description(f: FunctionType, within: tuple[FunctionType, ...] = ()) -> Any:
    """Equal for functions that run the same code on the same constants."""
    if f in within:
        return within.index(f)
    read = [*closure_of(f), *(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values()]
    if not is_installed(f.__globals__.get("__name__", "")):
        read += map(f.__globals__.get, names_in(f.__code__))
    elif not f.__closure__ and "<" not in f.__qualname__:
        return f
    if any(type(value) in (list, dict) for value in read):  # which it may change
        raise UnknownArgumentError
    return f.__code__, *[
        _description(x, (*within, f)) if type(x) is FunctionType else x if type(x) is ModuleType else _constant(x)
        for x in read
    ]


def from_key(key: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return tuple(map(_item, key[0])), {name: _item(value) for name, value in key[1]}


def _item(key: Any) -> Any:
    if type(key) is int:
        return Slot(key)
    kind, content = key
    if kind is tuple or kind is list:
        return kind(map(_item, content))
    if kind is slice:
        return slice(*_item(content))
    if kind is dict:
        return dict(_item(content))
    return content.value if type(content) is _Alike else content
