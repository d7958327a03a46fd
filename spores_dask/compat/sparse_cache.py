"""Spares pydata/sparse most of its compiling, from the first sparse Dask array on.

Building an expression makes Dask try each operator on empty sparse arrays, for which sparse would compile for seconds.
A call that has no entry to look at is answered without machine code. What sparse does compile is kept in our cache
folder. No function is replaced, and a cache that fails only costs that time again.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import sparse

from .machine_code import NumbaCache
from .patching import wrap_in_place


def _has_no_entry(positions: np.ndarray, *_: Any) -> bool:
    """The coordinates of a 0-d array have no cell either, although it has an entry."""
    return positions.shape[-1] == 0


def _selects_nothing(coords: np.ndarray, slices: np.ndarray) -> bool:
    return _has_no_entry(coords) or not all(range(*bounds) for bounds in slices.tolist())


# The functions that Dask reaches with empty arrays: when each needs no machine code, and what it then returns. None
# stands for its own source, which Python can run. numba hands `*args` on as one tuple.
_ANSWERS: dict[str, tuple[Callable[..., bool], Callable[..., Any] | None]] = {
    "_common.nan_check": (lambda args: not np.size(args[-1]), lambda args: any(np.isnan(x).any() for x in args)),
    "_umath._match_arrays": (_has_no_entry, None),
    "_coo.core._calc_counts_invidx": (_has_no_entry, None),
    "_coo.core._validate_coo_coords": (_has_no_entry, None),
    "_coo.indexing._compute_mask": (_selects_nothing, lambda *_: (np.empty(0, np.intp), False)),
    "_coo.indexing._compute_multi_mask": (_has_no_entry, lambda *_: (np.empty(0, np.intp), np.empty(0, np.intp))),
}


def await_sparse_arrays() -> None:
    """Every new Dask array passes this function of Dask's, which slices the array's data or its meta."""
    from dask.array.utils import meta_from_array

    def noticing(stock: Any, x: Any, *args: Any, **options: Any) -> Any:
        if isinstance(x, sparse.SparseArray):
            spare_compiling()
        return stock(x, *args, **options)

    wrap_in_place(meta_from_array, noticing)


@functools.cache
def spare_compiling() -> None:
    """A function that this version of sparse lacks is passed over."""
    from numba.core.caching import NullCache
    from numba.core.dispatcher import Dispatcher

    modules = [module for name, module in list(sys.modules.items()) if name.startswith("sparse.numba_backend")]
    for function in {value for module in modules for value in vars(module).values() if isinstance(value, Dispatcher)}:
        source = function.py_func
        if type(getattr(function, "_cache", None)) is NullCache and not source.__closure__:
            function._cache = NumbaCache(source, sparse.__version__)
        known = _ANSWERS.get(f"{source.__module__}.{source.__name__}".removeprefix("sparse.numba_backend."))
        # numba asks this for something to call, whenever it has no code for the arguments' types.
        if known and (compiled := getattr(function, "_compile_for_args", None)):
            function._compile_for_args = functools.partial(_callee, known[0], known[1] or source, compiled)


def _callee(is_trivial: Callable[..., bool], answer: Any, compiled: Callable[..., Any], *args: Any) -> Any:
    return answer if is_trivial(*args) else compiled(*args)
