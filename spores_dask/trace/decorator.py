"""`function`: runs each call on lazy arrays, or as it is written where that has proved faster."""

import functools
import inspect
import math
import time
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import numpy as np
from dask.array.core import Array

from ..api.compute import compute, optimize
from ..compat.dask_internals import check_back_end
from ..compat.tracers import package_of
from ..config import Settings, settings
from . import hooks
from .lending import Loan
from .programs import Programs
from .races import Race
from .reach import reach_of
from .shortcuts import Shortcuts
from .specs import SCIPY_KINDS
from .tape import Tape, current_tape

_LEAST_CELLS = 2**15  # an operation on fewer takes less time than putting it off
_MOST_SIGNATURES = 256
_WITHOUT_SIZE = frozenset({type(None), bool, int, float, str, np.float64})
_UNKNOWN_TO_C = (
    "Under spores_dask.function, compiled code was given a lazy array. Pass it `np.asarray(x)`. "
    "Later calls with arguments like these run the plain function."
)


def function(f: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function of arrays, so that its algebra is planned.

    The body runs at every call, unless that cannot show. On NumPy and SciPy arguments it gives what `f` gives, with the
    same side effects, and `f` itself runs where a plan is no faster. With a Dask array among the arguments, the arrays
    that it returns are optimized Dask arrays.
    """
    if not callable(f):
        raise TypeError(f"function decorates a callable, but was given {type(f).__name__}")
    traced = _Traced(f)

    @functools.wraps(f)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not (current := settings()).optimize or current_tape() is not None:
            return f(*args, **kwargs)
        if not kwargs and (result := traced.shortcuts.call(args, current)) is not None:
            return result
        return traced.call(args, kwargs, current)

    return call


class OnDask:
    """A function of ours around a user's `body`, which gives Dask arrays whatever its arguments."""

    def __init__(self, f: Callable[..., Any], body: Callable[..., Any]) -> None:
        self._traced, self.shortcuts = _Traced(f), Shortcuts(body, is_wrapped=True)

    def __call__(self, *args: Any) -> Any:
        if (result := self.shortcuts.call(args, current := settings())) is None:
            result = self._traced.run(tape := Tape(self._traced.programs, self._traced.home, on_dask=True), args, {})
            if tape.run_of_results:
                self.shortcuts.learn(args, current, tape.run_of_results, result)
        return result


def home_of(f: Any) -> str:
    return package_of(getattr(f, "func", f))


class _Calls(Race):
    """The calls whose arguments have about the same sizes."""

    __slots__ = ("first", "has_gain", "has_run", "is_needed", "is_plain")

    def __init__(self, is_plain: bool) -> None:
        super().__init__()
        self.is_plain, self.is_needed = is_plain, False  # can it run in one way only?
        self.has_run = False
        self.has_gain: bool | None = None  # in any of its programs, once they have all been timed
        self.first = math.inf  # the seconds of the call that showed no gain

    def is_traced(self) -> bool:
        if self.is_plain or self.has_gain is False:
            return False
        return self.is_needed or self.has_gain is None or (self.written < math.inf and self.is_plans_turn())


class _Traced:
    def __init__(self, f: Callable[..., Any]) -> None:
        self.f, self.home, self.programs = f, home_of(f), Programs()
        self._owner = f.__self__ if type(f) is MethodType else None
        self.shortcuts = Shortcuts(f)
        self._calls: dict[Any, _Calls] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Traced, (self.f,)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], current: Settings) -> Any:
        is_forced = current.dense == "always"
        signature = is_forced, _size(self._owner), *map(_size, args), *map(_size, kwargs.values())
        if (calls := self._calls.get(signature)) is None:
            if len(self._calls) >= _MOST_SIGNATURES:
                self._calls.clear()
            calls = self._calls[signature] = _Calls(self._is_plain(args, kwargs, _has_dask(signature)))
        began = time.perf_counter()
        if not calls.is_traced():
            result = self.f(*args, **kwargs)
            calls.note(False, seconds := time.perf_counter() - began)
            if seconds > 4 * calls.first + 2e-3:  # it does more work now
                calls.has_gain, calls.first = None, math.inf
            return optimize(result)[0] if calls.is_plain and _has_dask(signature) else result
        tape = Tape(self.programs, self.home, on_dask=False)
        tape.least_cells, tape.is_repeat, calls.has_run = 0 if is_forced else _LEAST_CELLS, calls.has_run, True
        try:
            result = self.run(tape, args, kwargs)
        except Exception as error:
            if "Lazy" in str(error):
                calls.is_plain = True
                error.add_note(_UNKNOWN_TO_C)
            raise
        if tape.run_of_results and not kwargs and Array in signature:
            self.shortcuts.learn(args, current, tape.run_of_results, result)
        tape.run_of_results = None
        calls.is_needed |= tape.is_needed or is_forced
        if not (tape.is_undecided or calls.is_needed):
            calls.note(True, seconds := time.perf_counter() - began)
            calls.has_gain = calls.has_gain or tape.has_gain
            calls.first = math.inf if calls.has_gain else seconds
        return result

    def _is_plain(self, args: tuple[Any, ...], kwargs: dict[str, Any], has_dask: bool) -> bool:
        if inspect.iscoroutinefunction(self.f) or (inspect.isgeneratorfunction(self.f) and not has_dask):
            return True
        reach = reach_of((self.f, args, kwargs), self.home)
        return reach.asks_for_types or (reach.needs_real_arrays and not has_dask)

    def run(self, tape: Tape, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        check_back_end()
        hooks.install()
        wants_dask, loan = tape.on_dask, Loan(tape, self.f, (args, kwargs))
        is_lazy = tape.on_dask
        if is_lazy:
            tape.least_cells = 0
        try:
            with tape.run():
                result = self.f(*loan.arguments[0], **loan.arguments[1])
                result = list(result) if is_lazy and isinstance(result, Iterator) else result
            has_looked, result = tape.has_looked, loan.settle(result, is_lazy)
        except BaseException:
            loan.give_back()
            raise
        run = tape.run_of_results
        loan.recall()
        tape.run_of_results = None if has_looked or loan.has_assigned else run
        return compute(result)[0] if is_lazy and not (wants_dask or loan.has_dask) else result


def _size(value: Any, depth: int = 2) -> Any:
    """What is equal for arguments of about the same size."""
    kind = type(value)
    if kind is np.ndarray:
        return value.size.bit_length(), len(value).bit_length() if value.ndim else 0
    if kind in SCIPY_KINDS:
        return kind, value.data.size.bit_length(), math.prod(value.shape).bit_length()
    if kind in _WITHOUT_SIZE or not depth or kind is Array:
        return Array if kind is Array else None
    if kind is tuple or kind is list:
        items = value[:8]
    else:
        items = list((value if kind is dict else getattr(value, "__dict__", {})).values())[:64]
    return frozenset([kind, *[_size(item, depth - 1) for item in items]])


def _has_dask(signature: Any) -> bool:
    return Array in signature or any(type(part) is frozenset and _has_dask(part) for part in signature)
