"""The patch that keeps the code that pydata/sparse compiles in our cache folder.

Building an expression makes Dask try each operator on empty sparse arrays, and sparse then compiles for
seconds, in every new process. A cache that fails only costs that time again.
"""

import sys

import sparse

from .machine_code import DiskCache


def cache_sparse_functions() -> None:
    from numba.core.caching import NullCache
    from numba.core.dispatcher import Dispatcher

    modules = [module for name, module in list(sys.modules.items()) if name.startswith("sparse.numba_backend")]
    for value in (value for module in modules for value in vars(module).values()):
        if isinstance(value, Dispatcher) and type(value._cache) is NullCache and not value.py_func.__closure__:
            value._cache = DiskCache(value.py_func, sparse.__version__)
