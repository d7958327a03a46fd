"""Brings lazy arrays the calls of Dask, SciPy and pandas that ask no other array type what to do.

Each function is wrapped in place when the first function is traced, and passes all other calls on unchanged.
"""

import operator
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
from dask.array.core import Array, elemwise

from ..compat.tracers import dask_functions, intercept, intercept_creation, scipy_methods
from ..io.arrays import asarray
from .lazy import Lazy, applied, is_remote, node_of, real, waiting_for
from .operations import listing
from .reach import is_installed
from .specs import ARRAY_KINDS, SCIPY_KINDS
from .spellings import OF_SCIPY, SPELLINGS, Function, method
from .tables import Labelled
from .tape import current_tape, open_tapes, paused, pending
from .trees import mapped

_FROM_TRIPLETS = {kind for kind in SCIPY_KINDS if kind.__name__.startswith(("csr", "csc"))}  # which copy them
_MULTIPLYING = {"__matmul__", "__mul__", "dot"}
_OF_SCIPY: set[Function] = set()  # that can be planned
_waiting = {*OF_SCIPY, "dask.array", "pandas"}  # the modules that have not been imported yet


def install() -> None:
    for name in [name for name in _waiting if name in sys.modules]:
        module = sys.modules[name]
        if getattr(module.__spec__, "_initializing", False):  # in another thread
            continue
        if name == "dask.array":
            _install_in_dask()
        elif name == "pandas":
            for kind in (module.Series, module.DataFrame):
                intercept(kind.dot, partial(_hook, method("dot")))
        for called, spelling in OF_SCIPY.get(name, {}).items():
            function = getattr(module, called)
            intercept(function, partial(_hook, function))
            if spelling is not None:
                SPELLINGS[function] = (spelling,)
                _OF_SCIPY.add(function)
        if name == "scipy.sparse":
            for function, called in scipy_methods().items():
                intercept(function, _constructor if called == "__init__" else partial(_of_scipy, called))
            for kind in _FROM_TRIPLETS:
                intercept_creation(kind, _from_triplets)
        _waiting.discard(name)


def _install_in_dask() -> None:
    for function in dask_functions():
        intercept(function, partial(_hook, function))
    intercept(Array.__getitem__, partial(_hook, operator.getitem))
    intercept(Array.__setitem__, partial(_hook, operator.setitem))
    intercept(elemwise, _elementwise)
    intercept(asarray, _asarray)


def _has_lazy(values: Any, depth: int = 2) -> bool:
    for value in values:
        kind = type(value)
        if kind is Lazy or kind is Labelled or (depth and kind in (tuple, list) and _has_lazy(value[:256], depth - 1)):
            return True
    return False


def _hook(function: Function, stock: Function, /, *args: Any, **options: Any) -> Any:
    if open_tapes and (_has_lazy(args) or _has_lazy(options.values()) or (function in _OF_SCIPY and _may_gain(args))):
        return applied(function, args, options)
    return stock(*args, **options)


def _may_gain(args: tuple[Any, ...]) -> bool:
    """Whether the function itself calls SciPy on a large real array, such as one that it has made from nothing."""
    if (tape := current_tape()) is None or tape.on_dask or Array in map(type, args):
        return False
    if not any(type(arg) is np.ndarray and arg.size >= max(tape.least_cells, 1) for arg in args):
        return False
    return not is_installed(sys._getframe(3).f_globals.get("__name__", ""), tape.home)


def _of_scipy(name: str, stock: Function, /, *args: Any, **options: Any) -> Any:
    if not (open_tapes and (_has_lazy(args) or (name in _MULTIPLYING and _may_gain(args)))):
        return stock(*args, **options)
    function: Callable[..., Any] = getattr(operator, name) if name.startswith("__") else method(name)
    return applied(function if type(args[0]) in SCIPY_KINDS else stock, args, options)


def _from_triplets(kind: type, /, arg1: Any = None, shape: Any = None, *others: Any, **options: Any) -> Any:
    """A lazy matrix, if its values are made from Dask arrays or from the variables of a loss. Otherwise None."""
    if not (open_tapes and type(arg1) is tuple and len(arg1) == 2 and type(arg1[0]) is Lazy and is_remote(arg1[0])):
        return None
    (values, positions), tape = arg1, current_tape()
    if kind not in _FROM_TRIPLETS or shape is None or others or options or tape is not values._cell.tape:
        return None
    if values._cell.spec.kind is not np.ndarray or not values._cell.spec.is_sized or any(map(is_remote, positions)):
        return None
    with paused():  # SciPy checks the arguments
        places = scipy.sparse.coo_array((np.ones(values.shape, values.dtype), positions), shape)
    starts = np.arange(places.nnz + 1, dtype=places.row.dtype)
    ones = [
        scipy.sparse.csr_array((places.data, along, starts), (places.nnz, length))
        for along, length in zip(places.coords, places.shape, strict=True)
    ]
    with tape.lock:
        nodes: Any = [node_of(tape, operand) for operand in (values, *ones)]
        return waiting_for(tape, pending(listing(values._cell.spec, nodes[1].spec, nodes[2].spec, kind), nodes))


def _constructor(stock: Function, /, *args: Any, **options: Any) -> Any:
    """A matrix may keep the arrays that it is made from."""
    if open_tapes and _has_lazy(args):
        args = mapped(partial(real, cause="a SciPy matrix that is made from it"), args)
    return stock(*args, **options)


def _elementwise(stock: Function, function: Any, /, *args: Any, **options: Any) -> Any:
    if not (open_tapes and _has_lazy(args)):
        return stock(function, *args, **options)
    has_dask = any(isinstance(arg, Array) for arg in args)
    if (
        has_dask
        and (type(function) is np.ufunc or function in SPELLINGS)
        and options.keys() <= {"out", "where", "dtype"}
    ):
        return applied(function, args, options)
    return applied(elemwise, (function, *args), options)


def _asarray(stock: Function, /, *args: Any, **options: Any) -> Any:
    """Also takes a real array, which would otherwise become a Dask array of another name at each call."""
    if open_tapes and args and type(args[0]) in ARRAY_KINDS and type(args[0]) is not Array:
        tape, caller = current_tape(), sys._getframe(2).f_globals.get("__name__", "")
        if tape is not None and tape.on_dask and not caller.startswith("spores_dask."):
            return applied(asarray, args, options)
    return _hook(asarray, stock, *args, **options)
