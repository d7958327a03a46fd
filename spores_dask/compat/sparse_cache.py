"""The patch that keeps the code that pydata/sparse compiles in our cache folder.

Building an expression makes Dask try each operator on empty sparse arrays, and sparse then compiles for
seconds, in every new process. A cache that fails only costs that time again.
"""

import contextlib
import hashlib
import sys
from typing import Any

import numba
import sparse

from .numba_cache import private_folder, target


class _Cache:
    """In the place of numba's, with a folder for each signature: see `numba_cache.target`."""

    cache_path = None

    def __init__(self, function: Any) -> None:
        self._function = function

    def _disk(self, signature: Any) -> Any:
        from numba.core.caching import FunctionCache, NullCache

        if (folder := private_folder("sparse")) is None:
            return NullCache()
        key = hashlib.sha256(f"{target()} {sparse.__version__} {signature}".encode()).hexdigest()[:24]
        # numba runs this under its compiler lock, and reads the folder only now.
        usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder / key)
        try:
            return FunctionCache(self._function)
        finally:
            numba.config.CACHE_DIR = usual

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return self._disk(signature).load_overload(signature, context)
        except Exception:
            with contextlib.suppress(Exception):
                self._disk(signature).flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(Exception):
            self._disk(signature).save_overload(signature, result)

    def flush(self) -> None:
        """numba calls this to recompile, which cannot change sparse's code."""


def cache_sparse_functions() -> None:
    from numba.core.caching import NullCache
    from numba.core.dispatcher import Dispatcher

    modules = [module for name, module in list(sys.modules.items()) if name.startswith("sparse.numba_backend")]
    for value in (value for module in modules for value in vars(module).values()):
        if isinstance(value, Dispatcher) and type(value._cache) is NullCache and not value.py_func.__closure__:
            value._cache = _Cache(value.py_func)
