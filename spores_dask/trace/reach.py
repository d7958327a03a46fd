"""Finds what a function can read besides its traced arguments, from the names that its code mentions.

*Own* code is the function's package and all that is not installed. Other code is taken to read its arguments alone.
"""

import dis
import gc
import io
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import filterfalse, pairwise
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from dask.array.core import Array

from .arguments import NUMBERS, is_array
from .numpy.scalars import Number
from .trees import attributes

IMMUTABLE = NUMBERS | {type(None), bool, complex, str, bytes, np.bool_, np.ufunc, object, CodeType}
# A *glance*, as `log.append(...)` or `table.shape`, tells nothing of what a list or an array holds.
_GLANCES = {"append", "extend", "add", "shape", "ndim", "size", "dtype"}
OUR_STACK = {"spores_dask", "dask", "numpy", "scipy", "sparse"}
# Their objects change all the time, and hold nothing that a result is made from.
SERVICES = {"logging", "threading", "asyncio", "concurrent", "multiprocessing", "unittest", "distributed", "tqdm"}
# These names, and all packages but the plain ones, may read an attribute that own code does not mention.
_REFLECTION = {"getattr", "hasattr", "vars", "type", "__dict__", "__class__", "__getattribute__", "asdict", "astuple"}
_PLAIN = {"builtins", "types", "math", "functools", "itertools", "dataclasses", "reprlib", "time", "warnings"}
_PLAIN |= OUR_STACK | SERVICES | {"argparse"}
_PLAIN_BASES = (
    "abc.",
    "typing.",
    "types.",
    "argparse.",
    "sklearn.base.",
    "sklearn.utils.",
)  # which read nothing unasked
_IS_HEAP_TYPE = 1 << 9  # such a class claims to be a builtin if `exec` made it


class Reach:
    """The objects that can be reached from `roots`, and the variables that lead to them."""

    def __init__(
        self, roots: Iterable[Any], home: str, is_reflective: bool = False, ignored: Iterable[Any] = ()
    ) -> None:
        self._ignored = set(map(id, ignored))
        self.home, self.is_reflective = home, is_reflective  # if so, every attribute counts as mentioned
        self.objects: dict[int, Any] = {}
        self.variables: dict[int, tuple[Any, set[str] | None]] = {}  # an owner and its names, or None for all
        self.mentioned = {"__code__": False}  # each attribute, and whether it is only glanced at
        self.names, self.typed = set[str](), set[str]()  # all but those in `np.` and `sd.`, and what `type` is given
        self._owners: list[Any] = []  # of which only the mentioned attributes count
        pending = list(roots)
        while pending:
            if self._is_new(value := pending.pop()):
                self.objects[id(value)] = value
                pending += self._held(value)
            if not pending:  # the code that was met meanwhile may mention more
                pending = [value for owner in self._owners for value in self._attributes(owner) if self._is_new(value)]

    def _is_new(self, value: Any) -> bool:
        is_service = isinstance(value, io.IOBase) or package(type(value).__module__) in SERVICES
        return (
            type(value) not in IMMUTABLE
            and id(value) not in self.objects
            and id(value) not in self._ignored
            and not is_service
        )

    def _is_own(self, value: Any) -> bool:
        return is_own_module(_module_of(value), self.home)

    def _held(self, value: Any) -> Iterable[Any]:
        is_own, classes = self._is_own(value), (value if isinstance(value, type) else type(value)).__mro__[:-1]
        self.is_reflective |= not is_own and package(_module_of(value)) not in _PLAIN
        self._owners += filter(self._is_own, classes)
        if isinstance(value, FunctionType) and is_own:
            return self._code(value)
        if isinstance(value, type):  # which, unlike an instance, may be called to make another
            return [getattr(value, name, None) for name in ("__init__", "__post_init__") if is_own]
        if type(value) is Number or isinstance(value, Array) or is_table(value):
            return ()
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
            return [value.__wrapped__]
        if isinstance(value, FunctionType):
            return value.__closure__ or ()
        if isinstance(value, ModuleType) or all(
            self._is_own(c) or f"{c.__module__}.".startswith(_PLAIN_BASES) for c in classes
        ):
            self._owners += [value, *filterfalse(self._is_own, classes)]
            return ()
        if type(value) is CellType or hasattr(value, "__dict__") or attributes(value):
            self.variables[id(value)] = value, None
        if isinstance(value, np.ndarray):  # one that is read-only can change by way of its base
            base = value.base if isinstance(value.base, np.ndarray) and not value.flags.writeable else None
            return [base, *attributes(value).values(), *(value.flat if value.dtype == object else ())]
        return gc.get_referents(value)  # as of a container, a method, a property, a partial or a cell

    def _code(self, f: FunctionType) -> Iterator[Any]:
        self._owners.append(f)
        yield from (f.__defaults__, f.__kwdefaults__)
        cells = dict(zip(f.__code__.co_freevars, f.__closure__ or (), strict=True))
        owner = None
        for operation, name, following in _mentions(f.__code__):
            is_glance = following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval in _GLANCES
            self.names.update([name] if owner not in ("numpy", "spores_dask") else ())
            module = f.__globals__.get(name) if "ATTR" in following.opname or "METHOD" in following.opname else None
            owner = module.__name__ if type(module) is ModuleType else None
            self.typed.update([following.argval] if name == "type" and "ATTR" not in operation else ())
            self.is_reflective |= name in _REFLECTION or operation == "MATCH_CLASS"
            if operation == "IMPORT_NAME":
                yield sys.modules.get(name)
            elif operation.endswith(("GLOBAL", "GLOBALS", "NAME")):
                yield from self._read(f.__globals__, {name: is_glance})
            elif "DEREF" not in operation:
                self.mentioned[name] = is_glance and self.mentioned.get(name, True)
            elif name in cells:
                yield from self._read(cells[name], {"cell_contents": is_glance})

    def _attributes(self, owner: Any) -> list[Any]:
        held = variables_of(owner)
        if isinstance(owner, ModuleType | type) and not self._is_own(owner):
            names = self.mentioned.keys() & held.keys()
            found = [held[name] for name in names]
            if package(_module_of(owner)) not in _PLAIN:  # a library's settings
                self._read(owner, {name: False for name in names if not callable(held[name])})
            # A module's function matters only if it is a method, as those of NumPy's global generator are.
            return [getattr(x, "__self__", 0) if callable(x) and type(owner) is ModuleType else x for x in found]
        if self.is_reflective:
            self.variables[id(owner)] = owner, None
        # Python calls special methods without a mention. `__init__` has run already, and mentions every attribute.
        special = [name for name in held if name.startswith("__") and callable(held[name]) and "init" not in name]
        every = [name for name in held if self.is_reflective and (not name.startswith("__") or callable(held[name]))]
        return self._read(owner, self.mentioned | dict.fromkeys(special + every, False))

    def _read(self, owner: Any, glances: dict[str, bool]) -> list[Any]:
        held = variables_of(owner)
        if (names := self.variables.setdefault(id(owner), (owner, set()))[1]) is not None:
            names.update(glances)
        found = ((held[name], glances[name]) for name in glances.keys() & held.keys())
        return [x for x, is_glance in found if not (is_glance and (type(x) in (list, set, deque) or is_array(x)))]


def _mentions(code: CodeType) -> Iterator[tuple[str, str, dis.Instruction]]:
    """Each operation on a name, in nested code too, with the instruction after it. Not those in `count += 1`, which
    cannot change a result on its own."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    starts = [step.positions and step.positions.col_offset and step.positions[::2] for step in steps]
    counters = {
        at
        for (a, b), at in zip(pairwise(steps), starts[1:], strict=True)
        if b.argrepr == "+=" and type(a.argval) is int
    }
    for (step, following), start in zip(pairwise(steps), starts, strict=False):
        is_named = step.opcode in dis.hasname or step.opname.endswith(("DEREF", "MATCH_CLASS"))
        if is_named and not (start and start in counters):
            yield step.opname, str(step.argval), following
    for inner in code.co_consts:
        yield from _mentions(inner) if isinstance(inner, CodeType) else ()


def variables_of(owner: Any) -> Mapping[str, Any]:
    """The variables that an owner holds. The owner is a function's globals, a closure's cell, or any object."""
    if type(owner) is CellType:
        return dict(zip(["cell_contents"], gc.get_referents(owner), strict=False))
    if type(owner) is FunctionType:
        return {"__code__": owner.__code__, **vars(owner)}
    return owner if type(owner) is dict else vars(owner) if isinstance(owner, (type, ModuleType)) else attributes(owner)


def is_own_module(name: str, home: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_installed = package(name) in sys.stdlib_module_names or "site-packages" in file or "dist-packages" in file
    return package(name) not in OUR_STACK and (package(name) == home or not is_installed)


def reach_of(f: Any, others: Iterable[Any], ignored: Iterable[Any] = ()) -> Reach:
    """What a function can read, given these objects too."""
    return Reach([f, *others], package(getattr(getattr(f, "func", f), "__module__", None)), ignored=ignored)


def is_table(value: Any) -> bool:
    """Whether the value is one of pandas' tables, which change their own caches when they are read."""
    return package(type(value).__module__) == "pandas" and hasattr(value, "to_numpy")


def package(module: Any) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def _module_of(value: Any) -> str:
    if isinstance(value, FunctionType | ModuleType):  # a decorator's wrapper has the `__module__` of what it wraps
        return (value.__globals__ if isinstance(value, FunctionType) else vars(value)).get("__name__", "")
    kind = value if isinstance(value, type) else type(value)
    if not isinstance(kind.__module__, str):  # the class of Cython's functions has a descriptor there
        return "builtins"
    return "" if kind.__module__ == "builtins" and kind.__flags__ & _IS_HEAP_TYPE else kind.__module__
