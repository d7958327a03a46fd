"""Notices and undoes changes to what a function can reach: globals, closures and objects."""

import array
import copy
import operator
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from types import BuiltinMethodType, MethodType
from typing import Any

import numpy as np
from dask.array.core import Array
from dask.base import tokenize

from ..compat.dask_internals import become, snapshot
from .reach import IMMUTABLE, Reach, is_table, variables_of
from .trees import value_key

GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_MISSING: Any = object()
_SMALL_BYTES = 2**14  # below this, copying the bytes takes less time than calling a ufunc
Watch = tuple[Callable[[], bool], Callable[[], Any]]  # is a place as it was, and how to put it back


class Outside:
    """The state within reach, as it is now."""

    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        self.has_iterator = any(isinstance(x, Iterator) for x in reach.objects.values())  # whose state is hidden
        self.watches = [_watch_variables(owner, names) for owner, names in reach.variables.values()]
        self.watches += filter(None, map(_watch_contents, reach.objects.values()))

    def has_changed(self) -> bool:
        return self.has_iterator or not all(is_same() for is_same, _ in self.watches)

    def restore(self) -> None:
        for is_same, undo in self.watches:
            if not is_same():
                undo()


def _watch_variables(owner: Any, names: set[str] | None) -> Watch:
    def is_same() -> bool:
        held = variables_of(owner)
        now = list(map(held.get, before, repeat(_MISSING)))
        return (names is not None or len(held) == len(before)) and _are_same(now, before.values())

    def undo() -> None:
        put, drop = (dict.__setitem__, dict.pop) if type(owner) is dict else (_put, delattr)
        for name in {*variables_of(owner), *before} if names is None else names:
            if variables_of(owner).get(name, _MISSING) is not (old := before.get(name, _MISSING)):
                drop(owner, name) if old is _MISSING else put(owner, name, old)

    held = variables_of(owner)
    before = {name: held.get(name, _MISSING) for name in (held if names is None else names)}
    return is_same, undo


def _watch_contents(value: Any) -> Watch | None:
    before: Any
    if isinstance(value, Array):
        before = snapshot(value)
        return lambda: value.name == before.name, partial(become, value, before)
    if isinstance(value, np.ndarray | bytearray | memoryview | array.array) and np.asarray(value).flags.writeable:
        before = (memory := np.asarray(value)).copy("K")
        return partial(_have_equal_bits, memory, before), partial(np.copyto, memory, before)
    if isinstance(value, np.random.BitGenerator | np.random.RandomState) or _is_seeded_random(value):
        state, put = (getattr(value, name) for name in ("__getstate__", "__setstate__"))
        before = pickle.dumps(state())
        return lambda: pickle.dumps(state()) == before, partial(put, copy.deepcopy(state()))
    if isinstance(value, np.random.SeedSequence):
        before = value.state
        return lambda: value.n_children_spawned == before["n_children_spawned"], partial(value.__init__, **before)  # type: ignore[misc]
    if is_table(value):
        before = tokenize(value)
        return lambda: tokenize(value) == before, lambda: None
    if isinstance(value, dict | list | set | deque):
        before = dict(value) if isinstance(value, dict) else list(value)
        items = _items(value)
        refill: Any = value.update if isinstance(value, dict | set) else value.extend
        return lambda: _are_same(_items(value), items), lambda: (value.clear(), refill(before))
    return None


def _is_seeded_random(value: Any) -> bool:
    return isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)


def _put(owner: Any, name: str, value: Any) -> None:
    (setattr if isinstance(owner, type) else object.__setattr__)(owner, name, value)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _are_same(now: Any, before: Any) -> bool:
    return len(now) == len(before) and (all(map(operator.is_, now, before)) or all(map(_is_same, now, before)))


def _is_same(now: Any, before: Any) -> bool:
    by_value = type(now) in IMMUTABLE or type(now) in (MethodType, BuiltinMethodType)
    return now is before or (by_value and type(now) is type(before) and value_key(now) == value_key(before))


def _have_equal_bits(now: np.ndarray, before: np.ndarray) -> bool:
    if now.nbytes < _SMALL_BYTES or now.dtype.kind not in "biuf" or now.itemsize > 8:
        return now.shape == before.shape and now.tobytes() == before.tobytes()
    return np.array_equal(now.view(f"u{now.itemsize}"), before.view(f"u{now.itemsize}"))
