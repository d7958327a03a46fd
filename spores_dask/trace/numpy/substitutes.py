"""Gives a loss our own form of what would compute its arguments: SciPy's `logsumexp` and its kin, and pandas' objects.

Those offer no hook. So the loss is copied, as are the functions that it calls by name, and the copies find a
substitute under that name. Nothing that other code can see is changed.
"""

import builtins
import dis
import operator
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import scipy.special
from dask.array.core import Array

from ..reach import package
from ..trees import mapped
from . import spellings
from .agreement import leaves
from .operations import is_pandas, spelled

_SPECIAL: dict[str, Callable[..., Any]] = {
    "logsumexp": spellings.logsumexp,
    "softmax": spellings.softmax,
    "log_softmax": spellings.log_softmax,
}
_SCIPY = {"scipy", "scipy.special"}
_LIBRARIES = {"spores_dask", "dask", "distributed", "numpy", "scipy", "sparse", "pandas", "sklearn"}
_LIBRARIES |= sys.stdlib_module_names


class _Module:
    """A module, but for some of its names."""

    def __init__(self, module: ModuleType, substitutes: dict[str, Any]) -> None:
        vars(self).update(substitutes, __wrapped__=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


class _Globals(dict[str, Any]):
    """A function's globals as they are when it reads them, but for some names."""

    def __init__(self, variables: dict[str, Any], substitutes: dict[str, Any]) -> None:
        super().__init__({"__name__": variables.get("__name__")} | substitutes)
        self.variables = variables

    def __contains__(self, name: object) -> bool:
        """cloudpickle sends a worker only the globals that it finds in this way."""
        return super().__contains__(name) or name in self.variables

    def __missing__(self, name: str) -> Any:
        return self.variables[name]


def call_substituted(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The function and its arguments get the same substitutes, so that `link is softmax` keeps its answer."""
    substitution = _Substitution()
    f, args, kwargs = mapped(lambda value: substitution.of(value, frozenset()), (f, args, kwargs))
    return f(*args, **kwargs)


class _Substitution:
    def __init__(self) -> None:
        self._found: dict[tuple[int, frozenset[str]], Any] = {}

    def of(self, value: Any, names: frozenset[str]) -> Any:
        """The substitute for a value. Of a module, only the `names` count."""
        key = id(value), names if type(value) is ModuleType else frozenset[str]()
        if key not in self._found:
            self._found[key] = value  # for a function that calls itself
            self._found[key] = self._substitute(value, names)
        return self._found[key]

    def _substitute(self, value: Any, names: frozenset[str]) -> Any:
        kind = type(value)
        if is_pandas(value):
            from .tables import as_argument  # which imports pandas

            return as_argument(value)
        if kind is FunctionType:
            if value.__name__ in _SPECIAL and getattr(scipy.special, value.__name__) is value:
                return partial(_special, value)
            return value if package(value.__module__) in _LIBRARIES else self._function(value)
        if kind is MethodType and (function := self.of(value.__func__, names)) is not value.__func__:
            return MethodType(function, value.__self__)
        if kind is partial:
            parts = [value.func, *value.args, *value.keywords.values()]
            if any(self.of(part, names) is not part for part in parts):
                function, *args = (self.of(part, names) for part in (value.func, *value.args))
                return partial(function, *args, **{name: self.of(x, names) for name, x in value.keywords.items()})
        if kind is ModuleType and (value.__name__ in _SCIPY or package(value.__name__) not in _LIBRARIES):
            changed = self._changed(vars(value), names)
            return _Module(value, changed) if changed else value
        return value

    def _changed(self, variables: dict[str, Any], names: frozenset[str]) -> dict[str, Any]:
        found = {name: self.of(variables[name], names) for name in names & variables.keys()}
        return {name: value for name, value in found.items() if value is not variables[name]}

    def _function(self, f: FunctionType) -> FunctionType:
        codes = _codes(f.__code__)
        names = frozenset(name for code in codes for name in code.co_names)
        changed = self._changed(f.__globals__, names)
        if names & _SPECIAL.keys() and names & _SCIPY:  # which it may import itself
            changed["__builtins__"] = vars(builtins) | {"__import__": partial(self._imported, names)}
        cells = tuple(self._cell(cell, names) for cell in f.__closure__ or ())
        if not changed and all(map(operator.is_, cells, f.__closure__ or ())):
            return f
        if any(step.opname == "STORE_GLOBAL" for code in codes for step in dis.get_instructions(code)):
            return f  # a copy would write to globals of its own
        copy = FunctionType(f.__code__, _Globals(f.__globals__, changed), f.__name__, f.__defaults__, cells)
        copy.__kwdefaults__, copy.__dict__ = f.__kwdefaults__, f.__dict__
        return copy

    def _cell(self, cell: CellType, names: frozenset[str]) -> CellType:
        with suppress(ValueError):  # it is empty
            if (value := self.of(cell.cell_contents, names)) is not cell.cell_contents:
                return CellType(value)
        return cell

    def _imported(self, names: frozenset[str], *args: Any) -> Any:
        return _Substitution().of(builtins.__import__(*args), names)


def _special(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    if any(isinstance(value, Array) for value in leaves((args, options))):
        return spelled(_SPECIAL[function.__name__], *args, **options)
    return function(*args, **options)


def _codes(code: CodeType) -> list[CodeType]:
    return [code, *(inner for constant in code.co_consts if type(constant) is CodeType for inner in _codes(constant))]
