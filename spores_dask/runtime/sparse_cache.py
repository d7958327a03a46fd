"""Keeps the code that pydata/sparse compiles in our cache folder.

Building an expression makes Dask try each operator on empty sparse arrays, and sparse then compiles for
seconds, in every new process. A cache that fails only costs that time again.
"""

import contextlib
import sys
from functools import cached_property
from typing import Any

import numba
from numba.core.caching import FunctionCache, NullCache
from numba.core.dispatcher import Dispatcher

from .compiler import private_folder


class _ForgivingCache(NullCache):
    def __init__(self, function: Any) -> None:
        self._function = function

    @cached_property
    def _disk(self) -> Any:
        if (folder := private_folder("sparse")) is None:
            return NullCache()
        # numba runs this under its compiler lock, and reads the folder only now.
        usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            return FunctionCache(self._function)
        finally:
            numba.config.CACHE_DIR = usual

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return self._disk.load_overload(signature, context)
        except Exception:
            with contextlib.suppress(Exception):
                self._disk.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(Exception):
            self._disk.save_overload(signature, result)


def cache_sparse_functions() -> None:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("sparse.numba_backend")]
    for value in (value for module in modules for value in vars(module).values()):
        if isinstance(value, Dispatcher) and type(value._cache) is NullCache and not value.py_func.__closure__:
            value._cache = _ForgivingCache(value.py_func)
