"""While a function is traced, the few functions of Dask's that have no hook for other types know our stand-ins."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import dask.array as da
from dask.array.core import elemwise

from ..compat.dask_internals import snapshot
from ..io.arrays import asarray
from .eager import Eager
from .scalars import Number, as_array, as_operands

_lock = threading.Lock()
_open_blocks = 0
_replaced: list[tuple[Any, str, Callable[..., Any]]] = []


def _elemwise(original: Callable[..., Any], function: Any, /, *args: Any, **options: Any) -> Any:
    return original(function, *(as_operands(function, args) if Number in map(type, args) else args), **options)


def _where(original: Callable[..., Any], condition: Any, *args: Any, **options: Any) -> Any:
    """Dask would branch on a scalar."""
    return original(as_array(condition, bool) if type(condition) is Number else condition, *args, **options)


def _asarray(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """In the plain function the result is a new array, with Dask's own rules."""
    if args and type(args[0]) is Number:
        args = as_array(args[0], options.get("dtype")), *args[1:]
    if args and isinstance(args[0], Eager):
        args = snapshot(args[0]), *args[1:]
    return original(*args, **options)


def _from_array(original: Callable[..., Any], x: Any, chunks: Any = "auto", *args: Any, **options: Any) -> Any:
    return snapshot(x).rechunk(chunks) if isinstance(x, Eager) else original(x, chunks, *args, **options)


def _wrapper(original: Callable[..., Any], intercept: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(original)(lambda *args, **options: intercept(original, *args, **options))


_WRAPPERS: dict[Any, Callable[..., Any]] = {
    original: _wrapper(original, intercept)
    for original, intercept in (
        (elemwise, _elemwise),
        (da.where, _where),
        (da.asarray, _asarray),
        (da.asanyarray, _asarray),
        (asarray, _asarray),
        (da.from_array, _from_array),
    )
}


def _holders() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """Each module that has one of the originals, and under which name."""
    for name, module in sys.modules.copy().items():
        if name.startswith("dask.array") or name == "spores_dask":
            for original in _WRAPPERS:
                if original.__name__ in vars(module) and vars(module)[original.__name__] is original:
                    yield module, original.__name__, original


@contextmanager
def intercepted() -> Iterator[None]:
    """Holds for all threads, until the last open block ends. Calls without a stand-in pass through."""
    global _open_blocks
    with _lock:
        if not _open_blocks:
            _replaced[:] = _holders()
            for module, name, original in _replaced:
                setattr(module, name, _WRAPPERS[original])
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            for module, name, original in () if _open_blocks else _replaced:
                setattr(module, name, original)
