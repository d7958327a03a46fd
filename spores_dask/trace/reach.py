"""Finds the arrays that a function can reach other than through its arguments, from the names that its code mentions.

*Own* code is the function's package and all that is not installed. Other code is taken to read its arguments alone.
"""

import dis
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from ..compat.tracers import package_of
from .specs import SCIPY_KINDS
from .trees import attributes

OUR_STACK = {"spores_dask", "dask", "numpy", "scipy", "sparse"}
MOST_ITEMS = 256  # of a container. In a longer one, only the last are looked at.
_NEED_MEMORY = frozenset({"shuffle", "memoryview", "frombuffer", "hashlib", "from_numpy", "from_dlpack"})
_TAKE_OUT = frozenset({"random", "standard_normal", "standard_exponential", "standard_gamma", "permuted"})
_COMPILED = ("cython_function_or_method", "fused_cython_function", "builtin_function_or_method")
_ATOMS = frozenset({type(None), bool, int, float, str, bytes, np.float64, np.ufunc, type(np.sum)})


class Reach(NamedTuple):
    arrays: list[Any]  # in memory
    asks_for_types: bool  # may it call `type`, which tells a lazy array from a real one without asking it?
    has_compiled_code: bool  # which would refuse a lazy array, or misread it


@cache
def is_installed(module: str, home: str = "") -> bool:
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_library = package in sys.stdlib_module_names or "site-packages" in file or "dist-packages" in file
    return package in OUR_STACK or (is_library and package != home)


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for constant in code.co_consts if type(constant) is CodeType for name in names_in(constant))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


@lru_cache(maxsize=4096)
def _calls_type(code: CodeType) -> bool:
    """Whether the code names the builtin, and not only an attribute such as `dtype.type`."""
    if "type" not in names_in(code):
        return False
    is_named = any(step.opname == "LOAD_GLOBAL" and step.argval == "type" for step in dis.get_instructions(code))
    return is_named or any(_calls_type(inner) for inner in code.co_consts if type(inner) is CodeType)


@lru_cache(maxsize=4096)
def _draws_into(code: CodeType) -> bool:
    """Whether the code may give one of NumPy's generators an `out`, which that takes for an array unseen."""
    has_out = any(type(constant) is tuple and "out" in constant for constant in code.co_consts)
    is_here = has_out and not _TAKE_OUT.isdisjoint(code.co_names)
    return is_here or any(_draws_into(inner) for inner in code.co_consts if type(inner) is CodeType)


def closure_of(f: FunctionType) -> Iterator[Any]:
    for cell in f.__closure__ or ():
        with suppress(ValueError):  # it is empty
            yield cell.cell_contents


def reach_of(roots: Iterable[Any], home: str) -> Reach:
    arrays, is_compiled, asks_for_types = [], False, False
    pending, seen, names, owners = list(roots), dict[int, Any](), {"__call__"}, list[Any]()
    while pending:
        value = pending.pop()
        if (kind := type(value)) not in _ATOMS and id(value) not in seen:
            seen[id(value)] = value
            if issubclass(kind, np.ndarray) or kind in SCIPY_KINDS:
                arrays.append(value)
            elif kind is FunctionType:
                pending += closure_of(value)
                if not is_installed(value.__globals__.get("__name__", ""), home):
                    names.update(mentioned := names_in(value.__code__))
                    asks_for_types |= _calls_type(value.__code__)
                    is_compiled |= _draws_into(value.__code__)
                    pending += [*map(value.__globals__.get, mentioned), value.__defaults__, value.__kwdefaults__]
            elif issubclass(kind, tuple | list | deque | dict):
                pending += list(value.values() if issubclass(kind, dict) else value)[-MOST_ITEMS:]
            elif kind is MethodType:
                pending += value.__func__, value.__self__
            elif kind is partial:
                pending += value.func, value.args, value.keywords
            elif kind in (property, staticmethod, classmethod):
                pending.append(value.fget if kind is property else value.__func__)
            elif _is_compiled(value):
                is_compiled = True
            elif kind is ModuleType or issubclass(kind, type):
                if not is_installed(value.__name__ if kind is ModuleType else str(value.__module__), home):
                    owners += map(vars, [value] if kind is ModuleType else value.__mro__)
            elif package_of(kind) == "pandas":
                arrays += _columns(value)
            elif package_of(kind) not in OUR_STACK:
                owners.append(attributes(value))
                pending.append(kind)
        if not pending:  # the code that was met meanwhile may mention more
            found = (held[name] for held in owners for name in names.intersection(held))
            pending = [value for value in found if type(value) not in _ATOMS and id(value) not in seen]
    return Reach(arrays, asks_for_types, is_compiled or not _NEED_MEMORY.isdisjoint(names))


def _is_compiled(value: Any) -> bool:
    """Whether it is a function that may insist on NumPy's own type. NumPy's and SciPy's public ones convert."""
    kind = type(value)
    if kind.__name__ in _COMPILED:
        package = package_of(value)
        return bool(package) and package not in OUR_STACK and package not in sys.stdlib_module_names
    return package_of(kind) in ("numba", "ctypes") and callable(value)


def _columns(table: Any) -> list[Any]:
    if not hasattr(table, "to_numpy"):
        return []
    return [column.values for _, column in table.items()] if table.ndim == 2 else [table.values]
