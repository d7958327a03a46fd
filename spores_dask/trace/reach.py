"""Finds the arrays that a function can reach other than through its arguments, from the names that its code mentions.

*Own* code is the function's package and all that is not installed. Other code is taken to read its arguments alone.
"""

import dis
import gc
import itertools
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, MappingView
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
# What goes by these names can tell a lazy array from a real one without asking it.
_NEED_REAL = {"memoryview", "bytearray", "frombuffer", "hashlib", "from_numpy", "from_dlpack", "shuffle", "resize"}
_NEED_REAL |= {"splu", "spilu", "factorized", "groupby", "factorize"}
_TAKE_OUT = frozenset({"random", "standard_normal", "standard_exponential", "standard_gamma", "permuted"})
_COMPILED = ("cython_function_or_method", "fused_cython_function", "builtin_function_or_method")
_HOLDERS = ("builtins", "itertools", "functools")  # whose iterators, caches and methods show no attributes
_ATOMS = frozenset({type(None), bool, int, float, str, bytes, np.float64, np.ufunc, type(np.sum)})


class Reach(NamedTuple):
    arrays: list[Any]  # in memory
    asks_for_types: bool  # may it call `type`, which tells a lazy array from a real one without asking it?
    needs_real_arrays: bool  # as compiled code does, and `is`
    is_complete: bool  # are these all its arrays?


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
def _needs_real(code: CodeType) -> bool:
    """Whether the code tells objects apart by `is` or `id`, or may give one of NumPy's generators an `out`."""
    has_out = any(type(constant) is tuple and "out" in constant for constant in code.co_consts)
    steps = list(dis.get_instructions(code))
    is_here = any(step.opname == "IS_OP" and last.opname != "LOAD_CONST" for last, step in itertools.pairwise(steps))
    is_here |= any(step.opname == "LOAD_GLOBAL" and step.argval == "id" for step in steps)
    is_here |= has_out and not _TAKE_OUT.isdisjoint(code.co_names)
    return is_here or any(_needs_real(inner) for inner in code.co_consts if type(inner) is CodeType)


def closure_of(f: FunctionType) -> Iterator[Any]:
    for cell in f.__closure__ or ():
        with suppress(ValueError):  # it is empty
            yield cell.cell_contents


def reach_of(roots: Iterable[Any], home: str) -> Reach:
    arrays, needs_real, asks_for_types, is_complete = [], False, False, True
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
                    needs_real |= _needs_real(value.__code__)
                    pending += [*map(value.__globals__.get, mentioned), value.__defaults__, value.__kwdefaults__]
            elif issubclass(kind, tuple | list | deque | dict):
                items = list(value.values() if issubclass(kind, dict) else value)
                pending += items[-MOST_ITEMS:]
                is_complete &= _ATOMS.issuperset(map(type, items[:-MOST_ITEMS]))
            elif kind is weakref.ref:
                pending.append(value())
            elif kind is MethodType:
                pending += value.__func__, value.__self__
            elif kind is partial:
                pending += value.func, value.args, value.keywords
            elif kind in (property, staticmethod, classmethod):
                pending.append(value.fget if kind is property else value.__func__)
            elif _is_compiled(value):
                needs_real = True
            elif kind is ModuleType:
                package = value.__name__.partition(".")[0]
                owners += [] if package in OUR_STACK or package in sys.stdlib_module_names else [vars(value)]
            elif issubclass(kind, type):
                owners += [] if is_installed(str(value.__module__), home) else map(vars, value.__mro__)
            elif package_of(kind) in _HOLDERS and (callable(value) or issubclass(kind, Iterator | MappingView)):
                pending += gc.get_referents(value)
            elif package_of(kind) == "pandas":
                arrays += _columns(value)
            elif package_of(kind) not in OUR_STACK:
                owners.append(attributes(value))
                pending.append(kind)
        if not pending:  # the code that was met meanwhile may mention more
            found = (held[name] for held in owners for name in _named(held, names))
            pending = [value for value in found if type(value) not in _ATOMS and id(value) not in seen]
    return Reach(arrays, asks_for_types, needs_real or not _NEED_REAL.isdisjoint(names), is_complete)


def _named(held: Any, names: set[str]) -> Iterable[str]:
    """The attributes that code with these names can get at."""
    is_any = "__doc__" not in held and not names.isdisjoint(("getattr", "vars", "__dict__"))  # of an instance
    return held if is_any else names.intersection(held)


def _is_compiled(value: Any) -> bool:
    """Whether it is a function that may insist on NumPy's own type. NumPy's and SciPy's public ones convert."""
    kind = type(value)
    if kind.__name__ in _COMPILED:
        package = package_of(value)
        return bool(package) and package not in OUR_STACK and package not in sys.stdlib_module_names
    return kind.__name__ == "SuperLU" or (package_of(kind) in ("numba", "ctypes") and callable(value))


def _columns(table: Any) -> list[Any]:
    if not hasattr(table, "to_numpy"):
        return []
    return [column.values for _, column in table.items()] if table.ndim == 2 else [table.values]
