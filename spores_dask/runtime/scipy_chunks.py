"""Runs Dask's own functions on SciPy's chunks as if those were arrays. `bind.repairs` says where."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import sparse

from .chunks import is_sparse, to_coo, to_numpy


def on_arrays(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Calls a function with SciPy's matrices converted to arrays. SciPy's matrices take `*` and `**` for matrix
    products, and NumPy takes them for single objects."""
    arguments = tuple(np.asarray(given) if isinstance(given, np.matrix) else given for given in arguments)
    kinds = [type(given) for given in arguments if scipy.sparse.issparse(given)]
    if not kinds:
        return function(*arguments, **keywords)
    if len(kinds) == 2 and function in (operator.add, operator.sub) and arguments[0].shape == arguments[1].shape:
        return kinds[0](function(*arguments))
    if len(kinds) == 1 and (mapped := _on_stored(function, arguments, keywords)) is not None:
        return mapped
    try:
        result = function(*(to_coo(given) if is_sparse(given) else given for given in arguments), **keywords)
    except ValueError:  # how sparse refuses a result that is dense
        return function(*(to_numpy(given) if is_sparse(given) else given for given in arguments), **keywords)
    if not is_sparse(result) or result.ndim != 2 or "keepdims" in keywords:  # a reduction goes on in COO
        return result
    if result.fill_value != 0:
        return result.todense()
    return kinds[0](scipy.sparse.coo_array((result.data, tuple(result.coords)), result.shape))


def _on_stored(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The quick way for an elementwise function of one compressed matrix and of numbers, if it keeps zeros."""
    chunk = next(filter(scipy.sparse.issparse, arguments))
    if "axis" in keywords or chunk.format not in ("csr", "csc") or not chunk.has_canonical_format:
        return None
    if not all(given is chunk or np.isscalar(given) for given in arguments):
        return None

    def of(values: np.ndarray) -> np.ndarray:
        return function(*(values if given is chunk else given for given in arguments), **keywords)

    with np.errstate(all="ignore"):
        if of(np.zeros(1, chunk.dtype)).any():
            return None
    return type(chunk)((of(chunk.data), chunk.indices.copy(), chunk.indptr.copy()), chunk.shape)


def as_vector(chunk: Any, keep_sparse: bool) -> Any:
    """A chunk as a vector. SciPy's types keep two axes, or turn to another type, where indexing should drop one."""
    if not (scipy.sparse.issparse(chunk) or isinstance(chunk, np.matrix)):
        return chunk
    values = to_numpy(chunk).ravel()
    return sparse.COO.from_numpy(values) if keep_sparse else values
