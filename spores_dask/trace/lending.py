"""Puts lazy arrays in the place of a call's arrays, and real ones in the place of all lazy arrays when it ends.

Lists, dicts and the user's own objects are changed in place, so that the function has the objects it was given.
"""

import dataclasses
import gc
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import sparse
from dask.array.core import Array

from ..compat.dask_internals import become
from ..io.arrays import asarray
from .forcing import values_of
from .keys import Number
from .lazy import Lazy, is_remote, lazy_for, node_of, real
from .reach import MOST_ITEMS, is_installed, names_in, reach_of
from .specs import ARRAY_KINDS, SCIPY_KINDS, Unchanging
from .tape import Tape, paused
from .trees import attributes

_LEAVES = frozenset({*ARRAY_KINDS, Lazy, sparse.COO, sparse.GCXS, float})
_ATOMS = frozenset({type(None), bool, int, str, bytes, FunctionType, type, np.float64, Number})
_DEEPEST = 6
_SMALL_BYTES = 2**15  # copying so few takes less time than finding out whether that is needed


def swapped(value: Any, swap: Callable[[Any], Any], home: str, seen: set[int], depth: int = _DEEPEST) -> Any:
    """The value with `swap(array)` for each array in it. `seen` has the ids of the containers that are done."""
    kind = type(value)
    if kind in _LEAVES:
        return swap(value)
    if kind in _ATOMS or not depth or id(value) in seen:
        return value
    if issubclass(kind, tuple):
        items = [swapped(item, swap, home, seen, depth - 1) for item in value]
        for new, old in zip(items, value, strict=True):
            if new is not old:
                return tuple.__new__(kind, items)
        return value
    pairs: list[tuple[Any, Any]]
    put: Any
    if issubclass(kind, list | deque):
        start = max(0, len(value) - MOST_ITEMS)
        pairs, put = [(at, value[at]) for at in range(start, len(value))], kind.__setitem__
    elif issubclass(kind, dict):
        pairs, put = list(value.items())[-MOST_ITEMS:], dict.__setitem__
    elif kind is MethodType:
        swapped(value.__self__, swap, home, seen, depth - 1)
        return value
    elif kind is SimpleNamespace or dataclasses.is_dataclass(kind) or not is_installed(str(kind.__module__), home):
        pairs, put = list(attributes(value).items()), _set_attribute
    else:
        return value
    seen.add(id(value))
    for key, old in pairs:
        if (new := swapped(old, swap, home, seen, depth - 1)) is not old:
            put(value, key, new)
    return value


def _set_attribute(owner: Any, name: str, value: Any) -> None:
    """Sets it without running any code of the owner's class."""
    if name in getattr(owner, "__dict__", ()):
        vars(owner)[name] = value
    else:
        object.__setattr__(owner, name, value)


class Loan:
    """The arguments of one call, with lazy arrays for their arrays."""

    def __init__(self, tape: Tape, f: Any, arguments: Any, prepare: Callable[[Array], Array] | None = None) -> None:
        self.tape, self._f, self._prepare = tape, f, prepare
        self._lent: dict[int, Any] = {}  # by the id of the real array
        self.has_dask = self.has_assigned = self._has_large = False
        with paused():
            self.arguments = swapped((f, arguments), self._lend, tape.home, set())[1]
        if self._has_large or not tape.on_dask:
            reach = reach_of((f, self.arguments), tape.home)
            tape.trusts = reach.is_complete
            for array in reach.arrays:
                tape.expose(array)

    def _lend(self, value: Any) -> Any:
        kind = type(value)
        if kind is float:
            self.tape.numbers.add(id(value))
        if kind is float or kind is Lazy:
            return value
        if (lazy := self._lent.get(id(value))) is not None:
            return lazy
        if kind is Array or kind not in ARRAY_KINDS:  # pydata/sparse has the meaning of Dask's chunks
            self.has_dask |= kind is Array
            self.tape.on_dask = True
            array = value if kind is Array else asarray(value)
            lazy = lazy_for(self.tape, self._prepare(array) if self._prepare else array)
            lazy._cell.source = value, lazy._cell.node
        else:
            self._has_large |= kind in SCIPY_KINDS or (kind is not Unchanging and value.nbytes > _SMALL_BYTES)
            lazy = lazy_for(self.tape, value)
            if kind is Unchanging and lazy is not value:  # whose views can wait too
                lazy._cell.node = node_of(self.tape, lazy)
        self._lent[id(value)] = lazy
        return lazy

    def settle(self, result: Any, is_lazy: bool) -> Any:
        """The result with real arrays, which are planned Dask arrays if `is_lazy`. All that was lent is given back."""
        home, kept, given = self.tape.home, list[Any](), list[Any]()
        swapped((self._f, self.arguments), _noting(kept), home, seen := set[int]())
        swapped(result, _noting(given), home, seen)
        found = self._real(kept, [x for x in given if is_lazy or isinstance(x, Array)], given)
        swapped((self._f, self.arguments), lambda x: found.get((id(x), False), x), home, seen := set())
        result = swapped(result, lambda x: found.get((id(x), True), found.get((id(x), False), x)), home, seen)
        self._lent, self.arguments = {}, None
        return result

    def _real(self, kept: list[Any], lazy: list[Any], given: list[Any]) -> dict[tuple[int, bool], Any]:
        """What takes the place of each array, by its id and whether it is one of the `lazy` results."""
        tape, results = self.tape, {id(x): x for x in lazy if type(x) in (Lazy, Array)}
        named = {id(x): x for x in (*kept, *(x for x in given if id(x) not in results)) if type(x) is Lazy}
        found, outputs, local = {}, {(key, True): x for key, x in results.items()}, {}
        for key, value in named.items():
            cell = value._cell
            if cell.source is not None and cell.source[1] is cell.node:
                found[key, False] = cell.source[0]
            elif cell.tape is not tape:  # another thread's call has lent it, and will take it back
                found.update({} if any(value is x for x in kept) else {(key, False): real(value)})
            elif cell.spec.is_dask or (cell.value is None and cell.node.is_remote):
                outputs[key, False], self.has_assigned = value, True
            else:
                local[key, False] = cell
        nodes = {key: node_of(tape, value) for key, value in outputs.items()}
        found.update(zip(local, values_of(list(local.values())), strict=True))
        if nodes:
            distinct = list(dict.fromkeys(nodes.values()))
            with paused():
                arrays = dict(zip(distinct, tape.programs.lazily(distinct, tape), strict=True))
            for place, node in nodes.items():
                source = not place[1] and outputs[place]._cell.source
                is_assigned = source and type(source[0]) is Array
                found[place] = become(source[0], arrays[node]) if is_assigned else arrays[node]  # type: ignore[index]
        return found

    def give_back(self) -> None:
        """Ends a call that has no use for its result. What is still pending may be computed later."""
        self.settle(None, False)
        self._swap_named(lambda x: real(x) if type(x) is Lazy and x._cell.tape is self.tape and not is_remote(x) else x)
        self.tape.before_write()

    def _swap_named(self, swap: Callable[[Any], Any]) -> None:
        """Goes through the function's globals and its closure."""
        if type(f := getattr(self._f, "__func__", self._f)) is FunctionType:
            for name in f.__globals__.keys() & names_in(f.__code__):
                f.__globals__[name] = swapped(f.__globals__[name], swap, self.tape.home, set())
            for cell in f.__closure__ or ():
                with suppress(ValueError):  # it is empty
                    cell.cell_contents = swapped(cell.cell_contents, swap, self.tape.home, set())

    def recall(self) -> None:
        """Replaces the lazy arrays that the function has stored elsewhere."""
        tape = self.tape
        if not (lazies := tape.lazies()):
            return
        found = self._real(lazies, [], [])

        def swap(value: Any) -> Any:
            return found.get((id(value), False), value)

        self._swap_named(swap)  # where they usually are
        del lazies
        if lazies := tape.lazies():
            _replace_everywhere(lazies, list(map(swap, lazies)))


def _noting(arrays: list[Any]) -> Callable[[Any], Any]:
    def note(value: Any) -> Any:
        if type(value) is not float:
            arrays.append(value)
        return value

    return note


def _replace_everywhere(olds: list[Any], news: Sequence[Any]) -> None:
    """Asks the garbage collector what refers to the old objects. That takes as long as a collection."""
    for _ in range(_DEEPEST):
        by_id, tuples = dict(zip(map(id, olds), news, strict=True)), []
        probe = tuple(olds)
        for holder in gc.get_referrers(*probe):
            kind = type(holder)
            if holder is olds or holder is probe:
                continue
            if issubclass(kind, tuple):
                tuples.append(holder)
            elif kind is CellType:
                holder.cell_contents = by_id[id(holder.cell_contents)]
            elif issubclass(kind, list | deque | dict):
                for key, item in list(holder.items() if issubclass(kind, dict) else enumerate(holder)):
                    if id(item) in by_id:
                        holder[key] = by_id[id(item)]
            elif kind.__module__ != "builtins" and not issubclass(kind, type):
                for name, item in attributes(holder).items():
                    if id(item) in by_id:
                        _set_attribute(holder, name, by_id[id(item)])
        if not (olds := tuples):
            return
        news = [tuple.__new__(type(old), [by_id.get(id(item), item) for item in old]) for old in olds]
