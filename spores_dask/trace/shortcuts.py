"""`Shortcuts`: calls on Dask arrays that go straight to their plan, because running the body could show nothing new.

That holds for a body that names only array algebra, and has looked at no value. It spares a small call half its time.
"""

import dataclasses
import dis
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.array.core import Array

from ..compat.tracers import package_of
from ..config import Settings
from ..execute.executable import Executable
from ..plan.machine import current_machine
from .arguments import Bound, bound, is_worth_fusing
from .programs import Run
from .reach import names_in
from .specs import Unchanging, address_of, memory_of, spec_of
from .spellings import SPELLINGS
from .trees import Structure, fixed_parts, flatten, unflatten

_MOST_KEPT = 64
_ALGEBRA = {"shape", "ndim", "size", "dtype", "linalg", "newaxis", "len", "abs", "range", "zip", "enumerate"}
_ALGEBRA |= {name for name, value in vars(np).items() if isinstance(value, np.ufunc)}
_ALGEBRA |= {function.__name__ for function in SPELLINGS}
_NUMBERS = frozenset({type(None), bool, int, float, np.float32, np.float64})
_MISSING = object()


class _Shortcut(NamedTuple):
    executable: Executable
    sources: list[int | Bound]  # for each input, its position among the arguments, or a number
    facts: list[Any]  # that the plan was made for
    results: Structure


@lru_cache(maxsize=256)
def _assigns_globals(code: CodeType) -> bool:
    is_here = any(step.opname == "STORE_GLOBAL" for step in dis.get_instructions(code))
    return is_here or any(_assigns_globals(inner) for inner in code.co_consts if type(inner) is CodeType)


def _globals_read(f: Any, within: tuple[Any, ...] = ()) -> list[tuple[dict[str, Any], str, Any]] | None:
    """The globals that the function and its helpers name, with their values. None if it may do more than algebra."""
    if type(f) is not FunctionType or f.__closure__ or f.__defaults__ or f.__kwdefaults__ or f in within:
        return None
    found = []
    for name in names_in(f.__code__):
        found.append((f.__globals__, name, value := f.__globals__.get(name, _MISSING)))
        if value is _MISSING:
            is_known = name in _ALGEBRA
        else:
            is_known = (
                value is np
                or value is da
                or type(value) is np.ufunc
                or (type(value) is FunctionType and value in SPELLINGS)
            )
            is_known |= type(value) in _NUMBERS and not _assigns_globals(f.__code__)
        if not is_known:
            if (inner := _globals_read(value, (*within, f))) is None:
                return None
            found += inner
    return found


class Shortcuts:
    """Those of one function. The package's own steps need no check of their names."""

    def __init__(self, body: Any, is_wrapped: bool = False) -> None:
        """With `is_wrapped`, the body is called by code of ours that gives it further arrays, which stay the same."""
        self._body, self._known = body, dict[Any, _Shortcut]()
        self._is_ours, self._is_wrapped, self._is_hopeless = package_of(body) == "spores_dask", is_wrapped, False
        self._globals: list[tuple[dict[str, Any], str, Any]] = []

    def forget(self) -> None:
        self._known = {}

    def call(self, args: tuple[Any, ...], current: Settings) -> Any:
        """The call's result, or None if the body has to run."""
        if not self._known or (shortcut := self._known.get(self._key(args, current, arrays := list[Any]()))) is None:
            return None
        for variables, name, value in self._globals:
            if variables.get(name, _MISSING) is not value:
                self.forget()
                return None
        inputs = [
            bound(arrays[x], type(arrays[x]) is Unchanging) if isinstance(x, int) else x for x in shortcut.sources
        ]
        if [given[1:] for given in inputs] != shortcut.facts:
            return None
        return unflatten(shortcut.results, shortcut.executable([given.argument for given in inputs]))

    def learn(self, args: tuple[Any, ...], current: Settings, run: Run, result: Any) -> None:
        """Takes the one plan of a call whose body has looked at no value."""
        is_trusted = self._is_ours or self._is_wrapped
        if self._is_hopeless or run.rests_on_bounds or not (run.has_only_numbers_built_in or is_trusted):
            return
        results, structure = flatten(result, lambda value: type(value) is Array)
        if not len(results) == len({array.name for array in results}) == len(run.executable.outputs):
            return
        if not all(isinstance(part, type) or part is None for part in fixed_parts(structure)):
            return
        if (key := self._key(args, current, arrays := list[Any]())) is None or _has_hidden_transpose(arrays):
            return
        if (read := [] if self._is_ours else _globals_read(self._body)) is None:
            self._is_hopeless = True
            return
        sources = []
        for leaf, given in zip(run.slots, run.inputs, strict=True):
            found = [at for at, x in enumerate(arrays) if spec_of(x) is leaf.spec and leaf.address == _address(x)]
            if len(found) != 1 and not leaf.spec.is_number:
                return
            sources.append(found[0] if found else given)
        is_same = [id(value) for *_, value in read] == [id(value) for *_, value in self._globals]
        known = self._known if is_same and len(self._known) < _MOST_KEPT else {}
        shortcut = _Shortcut(run.executable, sources, [given[1:] for given in run.inputs], structure)
        self._known, self._globals = known | {key: shortcut}, read

    def _key(self, args: tuple[Any, ...], current: Settings, arrays: list[Any]) -> Any:
        """All that such a body can know of its arguments, or None. Each array is appended to `arrays` once."""
        key: list[Any] = []
        return (*key, current, current_machine(current)) if self._describe(args, key, arrays, {}) else None

    def _describe(self, items: Any, key: list[Any], arrays: list[Any], places: dict[Any, int]) -> bool:
        for item in items:
            if (kind := type(item)) in _NUMBERS:
                key.append(repr(item))
            elif kind is Array or kind is np.ndarray or kind is Unchanging:
                if (known := spec_of(item)) is None or not known.is_sized or (kind is Array and is_worth_fusing(item)):
                    return False
                # A user's body may tell two Dask arrays of one name apart, by `is`.
                key += known, places.setdefault(item.name if kind is Array and self._is_ours else id(item), len(arrays))
                if len(places) > len(arrays):
                    arrays.append(item)
            elif kind is tuple or (kind is list and self._is_wrapped):  # a user's body may write to a list
                key.append((kind, len(item)))
                if not self._describe(item, key, arrays, places):
                    return False
            elif self._is_ours and (kind is str or (dataclasses.is_dataclass(kind) and _has_hash(item))):
                key.append(item)
            else:
                return False
        return True


def _has_hash(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _has_hidden_transpose(arrays: list[Any]) -> bool:
    """Whether one may be the transpose of another. The tape has one leaf for both."""
    memory = [owner for array in arrays for owner in memory_of(array)]
    turned = (x for x in arrays if type(x) is not Array and x.ndim == 2 and not x.flags.c_contiguous)
    return any(memory.count(owner) > 1 for array in turned for owner in memory_of(array))


def _address(array: Any) -> Any:
    return array.name if type(array) is Array else address_of(array)
