"""Notices changes to what a function reads besides its traced arguments: globals, closures and objects."""

import array
import copy
import gc
import inspect
import io
import operator
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
from dask.array.core import Array
from dask.base import tokenize

from ..compat.dask_internals import become, snapshot
from .arguments import NUMBERS, is_array
from .bytecode import COLLECTS, uses
from .scalars import Number
from .trees import attributes, value_key

_MISSING: Any = object()
_IMMUTABLE = NUMBERS | {type(None), bool, complex, str, bytes, np.bool_, np.ufunc, object, CodeType}
_LAYOUT = ("shape", "ndim", "size", "dtype")  # reading these is no reason to compare an array's values
_SMALL_BYTES = 2**14  # below this, copying the bytes takes less time than calling a ufunc
_OUR_STACK = {"spores_dask", "dask", "numpy", "scipy", "sparse"}
# Their objects change all the time, and hold nothing that a result is made from.
_SERVICES = {"logging", "threading", "asyncio", "concurrent", "multiprocessing", "unittest", "distributed", "tqdm"}


class Outside:
    """The state that a function can reach, as it was when it was added.

    The code of installed packages is taken to depend on its arguments alone, except that of the function's own.
    """

    def __init__(self, f: Any) -> None:
        self.home = _package(getattr(f.func if isinstance(f, partial) else f, "__module__", None))
        self.restless = False  # is there state that cannot be compared, such as an iterator's?
        self.lazy: list[Any] = []  # the Dask arrays and stand-ins that were met
        self.typed: set[str] = set()  # names of variables that are passed to `type`
        self._places: list[tuple[Callable[[], bool], Callable[[], Any]]] = []  # a check, and how to undo a change
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []  # each with a copy
        self._seen: dict[tuple[int, Any], Any] = {}  # which keeps each id taken
        self._pending: list[tuple[Any, tuple[str, ...]]] = []

    def has_changed(self) -> bool:
        return self.restless or not all(is_same() for is_same, _ in self._places)

    def changed_arrays(self) -> list[np.ndarray]:
        return [now for now, before in self._arrays if not _have_equal_bits(now, before)]

    def restore(self) -> None:
        for is_same, undo in self._places:
            if not is_same():
                undo()

    def add(self, values: Iterable[Any]) -> None:
        self._pending += [(value, ()) for value in values]
        while self._pending:
            value, path = self._pending.pop()
            if type(value) is Number:
                self.lazy.append(value)
            elif type(value) not in _IMMUTABLE and self._is_new(value, path):
                self._follow(value, path) if path else self._whole(value)

    def add_call(self, f: Any, arguments: dict[str, Any]) -> None:
        """Of the arguments, given by name, only the attributes that the function uses are watched."""
        if self._is_own_function(f):
            self._code(f, arguments)
            self.add([])
        else:
            self.add([f, *arguments.values()])

    def _is_new(self, value: Any, detail: Any) -> bool:
        known = (id(value), detail) in self._seen
        self._seen[id(value), detail] = value
        return not known

    def _is_own(self, module: str | None) -> bool:
        package, file = _package(module), getattr(sys.modules.get(module or ""), "__file__", None) or ""
        is_installed = package in sys.stdlib_module_names or "site-packages" in file or "dist-packages" in file
        return package not in _OUR_STACK and (package == self.home or not is_installed)

    def _is_own_function(self, f: Any) -> bool:
        # A decorator's wrapper has the `__module__` of what it wraps.
        return isinstance(f, FunctionType) and self._is_own(f.__globals__.get("__name__"))

    def _code(self, f: FunctionType, arguments: dict[str, Any]) -> None:
        code, cells = f.__code__, dict(zip(f.__code__.co_freevars, f.__closure__ or (), strict=True))
        positional = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(positional[::-1], (f.__defaults__ or ())[::-1], strict=False)) | (f.__kwdefaults__ or {})
        self._variable(f, "__code__", ())
        for scope, name, path, asks_type in uses(code):
            self.typed.update([name] if asks_type else ())
            if scope == "global":
                self._variable(f.__globals__, name, path, partial(f.__globals__.get, name, _MISSING))
            elif scope == "import":
                if name in sys.modules and self._is_own(name):
                    self._pending.append((sys.modules[name], path))
            elif name in cells:
                self._variable(cells[name], "cell_contents", path, partial(_contents, cells[name]))
            elif name in arguments or name in defaults:
                self._pending.append((arguments[name] if name in arguments else defaults[name], path))

    def _method(self, f: Any, owner: Any) -> None:
        if not (self._is_own_function(f) and f.__code__.co_argcount):
            self._pending += [(f, ()), (owner, ())]
        elif self._is_new(owner, f):
            self._code(f, {f.__code__.co_varnames[0]: owner})

    def _follow(self, value: Any, path: tuple[str, ...]) -> None:
        if path[0].startswith(COLLECTS) and type(value) in (list, set, deque):
            return None
        name, rest = path[0].removeprefix(COLLECTS), path[1:]
        if isinstance(value, ModuleType) and not self._is_own(value.__name__):
            return self._pending.append((vars(value).get(name), rest))  # which may lead to NumPy's global generator
        member = inspect.getattr_static(value, name, _MISSING)
        if member is _MISSING:
            is_stored = not hasattr(type(value), "__getattr__")
        else:
            plain = FunctionType | staticmethod | classmethod | MemberDescriptorType
            is_stored = isinstance(member, plain) or not hasattr(type(member), "__get__")
        if is_array(value) and name in _LAYOUT:
            self._state(partial(getattr, value, name))
        elif isinstance(member, property) and not isinstance(value, type):
            self._method(member.fget, value)
            if member.fset is not None:
                self._method(member.fset, value)
        elif is_stored and not isinstance(value, Array):
            self._variable(value, name, rest)
        else:
            self._pending.append((value, ()))

    def _whole(self, value: Any) -> None:
        if isinstance(value, Array):
            before = snapshot(value)
            self.lazy.append(value)
            self._places.append((lambda: value.name == before.name, partial(become, value, before)))
        elif isinstance(value, MethodType):
            self._method(value.__func__, value.__self__)
        elif isinstance(value, BuiltinMethodType):
            self._pending.append((value.__self__, ()))
        elif self._is_own_function(value):
            self._code(value, {})
        elif isinstance(value, type | ModuleType):
            self._namespace(value)
        elif callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
            self._pending.append((value.__wrapped__, ()))
        elif isinstance(value, FunctionType):
            self._pending += [(_contents(cell), ()) for cell in value.__closure__ or ()]
        elif isinstance(value, np.random.BitGenerator | np.random.RandomState) or type(value) is random.Random:
            self._generator(value)
        elif not isinstance(value, io.IOBase) and _package(type(value).__module__) not in _SERVICES:
            self._object(value)

    def _namespace(self, value: type | ModuleType) -> None:
        for owner in value.__mro__ if isinstance(value, type) else (value,):
            if self._is_own(owner.__module__ if isinstance(owner, type) else owner.__name__):
                for name, member in list(vars(owner).items()):
                    if isinstance(member, FunctionType) or not name.startswith("__"):
                        self._variable(owner, name, (), partial(vars(owner).get, name, _MISSING))

    def _object(self, value: Any) -> None:
        held: list[Any] = [type(value)]
        if isinstance(value, np.ndarray | bytearray | memoryview | array.array):
            self._memory(value if isinstance(value, np.ndarray) else np.asarray(value))
        elif isinstance(value, dict | list | set | deque):
            self._container(value)
        elif isinstance(value, Iterator):
            self.restless = True
        elif _package(type(value).__module__) == "pandas" and hasattr(value, "to_numpy"):
            return self._state(partial(tokenize, value))  # it changes its own caches when it is read
        else:
            held += gc.get_referents(value)  # as of a tuple, a partial, a dict's view or a random generator
        if isinstance(getattr(value, "__dict__", None), dict):
            self._container(value.__dict__)
        for name in attributes(value).keys() - getattr(value, "__dict__", {}).keys():
            self._variable(value, name, ())
        self._pending += [(item, ()) for item in held]

    def _container(self, value: Any) -> None:
        def items() -> list[Any]:
            return [*value, *value.values()] if isinstance(value, dict) else list(value)

        def is_same() -> bool:
            now = items()
            return len(now) == len(before) and (all(map(operator.is_, now, before)) or all(map(_same, now, before)))

        def undo() -> None:
            value.clear()
            if isinstance(value, dict):
                for key, item in zip(before[: len(before) // 2], before[len(before) // 2 :], strict=True):
                    value[key] = item
            else:
                value.update(before) if isinstance(value, set) else value.extend(before)

        before = items()
        self._places.append((is_same, undo))
        self._pending += [(item, ()) for item in before if type(item) not in _IMMUTABLE]

    def _memory(self, value: np.ndarray) -> None:
        if not value.flags.writeable:  # it can change only by way of the array that it is a view of
            return self._pending.append((value.base if isinstance(value.base, np.ndarray) else None, ()))
        value = np.asarray(value)
        before = value.copy("K")
        self._arrays.append((value, before))
        self._pending += [(item, ()) for item in (before.flat if value.dtype == object else ())]
        self._places.append((partial(_have_equal_bits, value, before), partial(np.copyto, value, before)))

    def _generator(self, value: Any) -> None:
        state = value.__getstate__
        self._state(lambda: pickle.dumps(state()), partial(value.__setstate__, copy.deepcopy(state())))

    def _state(self, read: Callable[[], Any], undo: Callable[[], Any] = lambda: None) -> None:
        before = read()
        self._places.append((lambda: read() == before, undo))

    def _variable(self, owner: Any, name: str, path: tuple[str, ...], read: Callable[[], Any] | None = None) -> None:
        """An attribute, an entry of a function's globals, or a closure's cell."""
        get = read or partial(getattr, owner, name, _MISSING)
        before = get()
        if self._is_new(owner, name):
            self._places.append((lambda: _same(get(), before), partial(_put, owner, name, before)))
        self._pending.append((before, path))


def _put(owner: Any, name: str, value: Any) -> None:
    if type(owner) is dict:
        owner.pop(name) if value is _MISSING else owner.update({name: value})
    elif value is _MISSING:
        delattr(owner, name)
    else:
        (setattr if isinstance(owner, type) else object.__setattr__)(owner, name, value)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return _MISSING


def _same(now: Any, before: Any) -> bool:
    if now is before:
        return True
    by_value = type(now) in _IMMUTABLE or type(now) in (MethodType, BuiltinMethodType)
    return by_value and type(now) is type(before) and value_key(now) == value_key(before)


def _have_equal_bits(now: np.ndarray, before: np.ndarray) -> bool:
    if now.shape != before.shape or now.dtype != before.dtype:
        return False
    if now.nbytes < _SMALL_BYTES or now.dtype.kind not in "biuf" or now.itemsize > 8:
        return now.tobytes() == before.tobytes()
    return np.array_equal(now.view(f"u{now.itemsize}"), before.view(f"u{now.itemsize}"))


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]
