"""The operations on NumPy's and SciPy's arrays that can be planned, each with its spellings for Dask arrays.

A spelling may have another shape than the operation's result, if the cells are in the same order. Of several, the one
counts that agrees with the operation on samples. So `*` is a matrix product for a `csr_matrix`, and not for an array.
"""

import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.array.core import Array

from . import formulas

Function = Callable[..., Any]
ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor")
COMPARISONS, UNARY = ("eq", "ne", "lt", "le", "gt", "ge"), ("neg", "pos", "abs", "invert")
OPERATORS = {name: getattr(operator, f"__{name}__") for name in (*ARITHMETIC, *COMPARISONS, *UNARY)}
_REDUCTIONS = ("sum", "mean", "prod", "var", "std", "max", "min", "argmax", "argmin", "any", "all")


@cache
def method(name: str) -> Function:
    """A function that calls the method of its first argument."""

    def call(owner: Any, /, *args: Any, **options: Any) -> Any:
        return getattr(owner, name)(*args, **options)

    call.__name__ = name
    return call


@cache
def attribute(name: str) -> Function:
    """A function that reads the attribute of its argument."""

    def read(owner: Any) -> Any:
        return getattr(owner, name)

    read.__name__ = name
    return read


@cache
def updating(function: Function) -> Function:
    """A function that gives what the in-place form of an operator leaves in its first operand."""
    in_place = getattr(operator, f"__i{function.__name__.rstrip('_')}__")

    def updated(target: Any, other: Any) -> Any:
        return in_place(target.copy("K"), other)

    updated.__name__, updated.updates = function.__name__, in_place  # type: ignore[attr-defined]
    SPELLINGS[updated] = (function,)
    ELEMENTWISE.add(updated)
    return updated


def filled(x: Any, mask: Any, value: Any) -> Any:
    """A copy of the array, with a number where the mask is true."""
    return formulas.assigned(x, mask, value)


def _taken(x: Any, index: Any) -> Any:
    """`x[index]`. NumPy copies whole rows about twice as fast by `take`."""
    if type(x) is type(index) is np.ndarray and x.ndim > 1 and x.flags.c_contiguous and index.ndim == 1:
        if index.dtype.kind == "i":
            return x.take(index, 0)
        if index.dtype == bool and len(index) == len(x):
            return x.compress(index, 0)
    return x[index]


def same(x: Any, *_: Any, **__: Any) -> Any:
    return x


def _norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    """The norms that need no singular values. Dask's own would square integers as integers."""
    if ord in (2, -2, "nuc") and (x.ndim if axis is None else np.size(axis)) != 1:
        raise NotImplementedError
    return np.linalg.norm(x if x.dtype.kind in "fc" else x.astype(float), ord, axis, keepdims)


def _clip(x: Array, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """Dask takes the bounds only by position."""
    return np.clip(x, min if a_min is None else a_min, max if a_max is None else a_max)


def _diagonal_matrix(diagonal: Array, **_: Any) -> Any:
    return np.diag(diagonal)


def _cholesky(x: Array, upper: bool = False) -> Any:
    return da.linalg.cholesky(x, lower=not upper)  # Dask's gives the upper factor


ELEMENTWISE: set[Function] = {*OPERATORS.values(), np.where, da.where, np.clip, method("clip"), method("multiply")}
ELEMENTWISE.add(filled)
WITHOUT_OFFSET: set[Function] = {np.diag, np.diagonal, method("diagonal"), scipy.sparse.diags, scipy.sparse.diags_array}
JOINING = {scipy.sparse.hstack, scipy.sparse.vstack}
PRODUCTS = {operator.matmul, np.matmul, np.dot, method("dot")}
# Their arguments name sizes or positions, so that no small sample can stand for an operand.
BY_POSITION = {operator.getitem, np.reshape, method("reshape"), np.ravel, method("ravel"), method("flatten")}
BY_POSITION |= {attribute("A1"), np.broadcast_to, formulas.assigned}
SPELLINGS: dict[Function, tuple[Function, ...]] = {
    **{function: (function,) for function in (*OPERATORS.values(), np.where, method("clip"))},
    **{function: (function,) for function in (operator.matmul, np.matmul, np.outer, np.einsum, np.tensordot, np.vdot)},
    **{function: (function,) for function in (np.trace, np.transpose, np.swapaxes, np.moveaxis, np.squeeze)},
    **{function: (function,) for function in (np.expand_dims, attribute("T"), method("squeeze"), formulas.assigned)},
    **{function: (function,) for function in (method("transpose"), method("swapaxes"), method("trace"))},
    **{getattr(np, name): (getattr(np, name),) for name in _REDUCTIONS},
    **{method(name): (getattr(np, name),) for name in _REDUCTIONS},
    **{method(name): (same,) for name in ("copy", "toarray", "todense", "tocsr", "tocsc", "tocoo", "asformat")},
    **dict.fromkeys((np.copy, attribute("A")), (same,)),
    **dict.fromkeys((np.ravel, method("ravel"), method("flatten"), attribute("A1")), (lambda x: x.ravel(),)),
    **dict.fromkeys((np.reshape, method("reshape")), (lambda x, *shape: x.reshape(*shape),)),
    **dict.fromkeys((np.dot, method("dot")), (operator.matmul, np.dot)),
    **{method(name): (getattr(np, name),) for name in ("maximum", "minimum", "log1p", "expm1", "sqrt", "sign", "tanh")},
    **{function: (function,) for function in (np.diag, np.diagonal, np.add.outer, np.subtract.outer)},
    method("diagonal"): (np.diagonal,),
    np.multiply.outer: (np.multiply.outer,),
    np.amax: (np.max,),
    np.amin: (np.min,),
    np.clip: (_clip,),
    np.broadcast_to: (np.broadcast_to,),
    operator.mul: (operator.mul, operator.matmul),
    operator.pow: (operator.pow, lambda x, _: x @ x),
    operator.getitem: (formulas.indexed,),
    method("multiply"): (operator.mul,),
    method("power"): (operator.pow,),
    method("astype"): (lambda x, dtype, **_: x.astype(dtype),),
    np.linalg.norm: (_norm,),
    filled: (lambda x, mask, value: np.where(mask, value, x),),
}
FASTER: dict[Function, Function] = {operator.getitem: _taken}  # ways to run them as written
# These have no hook, and are known by their modules and names.
OF_SCIPY: dict[str, dict[str, Function | None]] = {
    "scipy.special": {name: getattr(formulas, name) for name in ("logsumexp", "softmax", "log_softmax")},
    "scipy.spatial.distance": {"cdist": formulas.cdist},
    "scipy.sparse.linalg": {"norm": _norm},
    "scipy.sparse": {
        **dict.fromkeys(("diags", "diags_array"), _diagonal_matrix),
        "hstack": lambda blocks, format=None: np.concatenate(blocks, 1),
        "vstack": lambda blocks, format=None: np.concatenate(blocks, 0),
        **dict.fromkeys(("bmat", "block_array", "block_diag", "kron")),
    },
}
# NumPy's functions that Dask lacks, or means otherwise. They are planned only for values that are not in memory.
INSTEAD: dict[Function, Function] = {
    np.linalg.cholesky: _cholesky,
    np.take: formulas.take,
    np.take_along_axis: formulas.take_along_axis,
    **{ufunc.reduce: partial(formulas.reduced, ufunc) for ufunc in formulas.REDUCTIONS},
}
