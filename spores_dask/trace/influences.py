"""Observes one run of a function, to tell whether another run could go differently.

`Reach` finds the variables that the function's code mentions. What it cannot find is seen as the run goes, through
Python's profiling hook: entropy, the clock, files, the environment, and the globals of the libraries that are called.
"""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import CodeType, FrameType, ModuleType
from typing import Any, Literal

import numpy as np

from ..compat.tracers import dasks_generators
from .outside import GENERATORS, Outside
from .reach import SERVICES, Reach, is_own_module, package

# *Machinery* reads the clock and draws names for its own ends. A *relay* acts for whoever calls it.
ModuleRole = Literal["own", "library", "relay", "machinery"]
_MACHINERY = SERVICES | {"spores_dask", "dask", "sparse", "numba", "importlib", "_frozen_importlib", "warnings"}
_RELAYS = {"numpy", "scipy", "pandas", "toolz", "cytoolz", "tlz", *sys.stdlib_module_names}
_CALLERS = ("spores_dask.trace.", "spores_dask.solvers.")  # of the traced function
# Any call into these reads from outside the program, or does its work where the hook does not see it.
_SOURCES = {"os", "concurrent", "asyncio", "multiprocessing", "h5py", "netCDF4", "fsspec"}
_SETTINGS = {("dask.config", "get"), ("dask.base", "get_annotations")}
_COMPILED_SOURCES = {"posix", "nt", "time", "io", "_io", "_socket", "socket", "sqlite3", "_sqlite3", "mmap"}
_READ_NOTHING = {"write", "flush", "sleep"}
_DRAWING = {"random", "rvs", "default_rng"}
_CLOCKS = {"now", "utcnow", "today"}
_LOOKUPS = {"eval", "exec", "globals", "input", "ContextVar.get"}  # which the relays use for their own ends too


class Influences:
    """All that a run depends on besides its arguments. It is made before the run."""

    def __init__(self, reach: Reach) -> None:
        self.reach, self.outside = reach, Outside(reach)
        self.is_ours = reach.home == "spores_dask" and not reach.names and not reach.is_reflective  # a model's step
        generators = [] if self.is_ours else [np.random.random.__self__, random.random.__self__, dasks_generators()]  # type: ignore[attr-defined]
        self._generators = Outside(Reach(generators, ""))
        self._libraries: dict[CodeType, Outside] = {}
        # Compiled code has a generator of its own, whose state cannot be read.
        is_compiled = any(package(type(value).__module__) == "numba" for value in reach.objects.values())
        self._has_read_unwatched = is_compiled and self.may_draw()

    def may_draw(self) -> bool:
        """Whether the code mentions random numbers. That is all we know of what runs compiled, or later in a task."""
        has_generator = any(isinstance(value, GENERATORS) for value in self.reach.objects.values())
        return has_generator or not _DRAWING.isdisjoint([*self.reach.names, *self.reach.mentioned])

    @contextmanager
    def observing(self) -> Iterator[None]:
        if self.is_ours:
            yield
            return
        profiler: Any = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            if hasattr(profiler, "enable"):  # cProfile's
                profiler.enable()

    def watched(self) -> list[Outside] | None:
        """What has to stay as it is for the run to be repeated. None if the next run may differ anyway."""
        watched = [self.outside, *(outside for outside in self._libraries.values() if outside.watches)]
        if self._has_read_unwatched or any(outside.has_changed() for outside in (self._generators, *watched)):
            return None
        return watched

    def restore(self) -> None:
        """Undoes a run whose result is not used."""
        self.outside.restore()
        self._generators.restore()

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            module, code = _module_of(frame), frame.f_code
            role, is_source = _role(module, self.reach.home)
            if is_source or (module, code.co_name) in _SETTINGS:
                self._has_read_unwatched |= self._is_asked(frame.f_back)
            elif role == "library" and code not in self._libraries and self._is_asked(frame):
                self._libraries[code] = Outside(self._globals_of(frame))
        elif event == "c_call":
            role, _ = _role(_module_of(frame), self.reach.home)
            if role != "machinery" and self._reads_unwatched(function, frame, role):
                self._has_read_unwatched |= self._is_asked(frame)

    def _reads_unwatched(self, function: Any, frame: FrameType, role: ModuleRole) -> bool:
        """Whether this compiled function, called from that frame, reads what nothing can watch."""
        name, owner = function.__name__, function.__self__
        module = function.__module__ or type(owner).__module__
        if module in _COMPILED_SOURCES:
            return name not in _READ_NOTHING
        if name == "seed" and issubclass(type(owner), random.Random):
            return frame.f_locals.get("a") is None
        if name in _CLOCKS or (role != "relay" and function.__qualname__ in _LOOKUPS):
            return True
        return function.__module__ is not None and _role(module, self.reach.home)[0] == "library"

    def _is_asked(self, frame: FrameType | None) -> bool:
        """Whether the frame works for the function, and not for the machinery that traces it."""
        is_in_library = False
        while frame is not None:
            role, _ = _role(module := _module_of(frame), self.reach.home)
            if role in ("own", "machinery"):
                return role == "own" or (is_in_library and module.startswith(_CALLERS))
            is_in_library |= role == "library"
            frame = frame.f_back
        return False

    def _globals_of(self, frame: FrameType) -> Reach:
        """The data that a library's code mentions, in its module and in the others of its package that it names."""
        names, library = frame.f_code.co_names, package(_module_of(frame))
        modules = [value for value in map(frame.f_globals.get, names) if type(value) is ModuleType]
        spaces = [frame.f_globals, *(vars(module) for module in modules if package(module.__name__) == library)]
        variables = [(space, {name for name in names if name in space and _is_data(space[name])}) for space in spaces]
        reach = Reach([space[name] for space, held in variables for name in held], self.reach.home)
        reach.variables |= {id(space): (space, held) for space, held in variables if held}
        return reach


def _is_data(value: Any) -> bool:
    return not callable(value) and not isinstance(value, ModuleType)


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


@cache
def _role(module: str, home: str) -> tuple[ModuleRole, bool]:
    """The module's role, and whether it is a source."""
    top = package(module)
    if module == "dask.array.random":
        return "relay", False
    if top in _MACHINERY:
        return "machinery", top in _SOURCES
    if top in _RELAYS:
        return "relay", top in _SOURCES
    return "own" if is_own_module(module, home) else "library", top in _SOURCES
