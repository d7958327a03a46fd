"""`Spec`: what is known of a value before it is computed. Also the memory that a value in this process lies in."""

import copy
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import scipy.sparse
from dask.array.core import Array

from ..compat.dask_internals import meta_of
from ..execute.placeholders import placeholder_of
from ..io.arrays import empty_meta
from ..runtime.memo import IdentityMemo
from ..runtime.results import is_allocated

MATRICES = np.matrix, scipy.sparse.spmatrix  # for which `*` is a matrix product
_FORMATS = ("csr", "csc", "coo", "dia")
SCIPY_KINDS = frozenset(getattr(scipy.sparse, f"{name}_{kind}") for name in _FORMATS for kind in ("array", "matrix"))
SCALAR_KINDS = frozenset(np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"])


class Unchanging(np.ndarray):
    """An argument that nothing will write to, and that need not be copied."""


_DENSE_KINDS = {np.ndarray: np.ndarray, Unchanging: np.ndarray, np.matrix: np.matrix}
ARRAY_KINDS = frozenset({Array, *_DENSE_KINDS, *SCIPY_KINDS})


class Spec:
    """A value's type in the plain function, with its shape and dtype. Equal specs are usually one object.

    `layout` has a Dask array's chunks. For a dense array in memory it is "C", "F", or "S" if that is strided.
    """

    def __init__(self, kind: type, shape: tuple[Any, ...], dtype: np.dtype, layout: Any, chunk_type: Any) -> None:
        self.kind, self.shape, self.dtype, self.layout, self.cells = kind, shape, dtype, layout, math.prod(shape)
        self.is_dask, self.is_sparse, self.is_number = kind is Array, kind in SCIPY_KINDS, layout == "number"
        self.is_scalar = kind in SCALAR_KINDS
        self.is_sized = not math.isnan(self.cells)  # the rows that a lazy mask picks are not counted yet
        self.meta: Any = None  # of a Dask array


spec: Callable[..., Spec] = lru_cache(maxsize=8192)(Spec)
NUMBERS = {
    kind: Spec(kind, (), np.dtype(kind), "number", None) for kind in (int, float, np.int64, np.float32, np.float64)
}
_copies: IdentityMemo[list[Any]] = IdentityMemo()  # the last of a SciPy matrix, in a list


def spec_of(value: Any) -> Spec | None:
    """The value's spec, or None if no lazy array can stand for it."""
    kind = type(value)
    if kind is Array:
        found = spec(Array, value.shape, value.dtype, value.chunks, type(meta := meta_of(value)))
        found.meta = meta
        return found
    if kind in _DENSE_KINDS and value.dtype.kind in "biufc" and value.dtype.isnative:
        flags = value.flags
        layout = "C" if flags.c_contiguous else "F" if flags.f_contiguous else "S"
        return spec(_DENSE_KINDS[kind], value.shape, value.dtype, layout, None)
    if kind in SCALAR_KINDS or (kind in SCIPY_KINDS and value.ndim == 2 and _holds_numbers(value)):
        return spec(kind, value.shape, value.dtype, "C", None)
    return None


def in_usual_form(value: Any) -> Any:
    """A value with the same meaning that has a spec, for a memory map or another of SciPy's formats."""
    if type(value) is np.memmap:
        return np.asarray(value)
    return value.tocsr() if scipy.sparse.issparse(value) and type(value) not in SCIPY_KINDS else value


def _holds_numbers(matrix: Any) -> bool:
    return all(type(part) is np.ndarray for part in parts_of(matrix)) and matrix.dtype.kind in "biufc"


def placeholder_for(known: Spec) -> Array:
    """A Dask array without values that has this spec, or holds what has it."""
    if known.is_dask:
        return placeholder_of(known.layout, known.meta)
    return placeholder_of(tuple((n,) for n in known.shape), empty_meta(len(known.shape), known.dtype, known.is_sparse))


def parts_of(value: Any) -> list[np.ndarray]:
    """The NumPy arrays that hold a value's contents."""
    if issubclass(type(value), np.ndarray):
        return [value]
    if type(value) not in SCIPY_KINDS:
        return []
    if value.format == "coo":
        return [value.data, *value.coords]
    return [value.data, value.offsets] if value.format == "dia" else [value.data, value.indices, value.indptr]


def is_unsorted(value: Any) -> bool:
    """Whether it is a SciPy matrix with entries out of order or listed twice. Many methods sort such a one in place."""
    # SciPy would remember the answer, and hold to it after a change to the indices.
    return type(value) in SCIPY_KINDS and not getattr(copy.copy(value), "has_canonical_format", True)


def owner_of(array: Any) -> Any:
    """The object that owns an array's memory."""
    while (base := array.obj if type(array) is memoryview else getattr(array, "base", None)) is not None:
        if not isinstance(base, np.ndarray) and is_allocated(array):
            break
        array = base
    return array


def memory_of(value: Any) -> set[int]:
    """Two values can overlap only if these sets do. The memory of two objects that are not NumPy's may be the same."""
    if type(value) is np.ndarray and value.base is None:
        return {id(value)}
    return {id(owner) if isinstance(owner, np.ndarray) else 0 for owner in map(owner_of, parts_of(value))}


def address_of(value: Any) -> Any:
    """Two arrays of one spec have the same address if they are the same cells of the same memory."""
    return tuple([(part.__array_interface__["data"][0], part.strides, part.size) for part in parts_of(value)])


def copied(value: Any) -> Any:
    """A copy that nobody may change. That of a SciPy matrix serves again for as long as the matrix holds the same."""
    if isinstance(value, np.ndarray):
        return value.copy("K")
    if not isinstance(owner := owner_of(value.data), np.ndarray):
        return value.copy()
    known = _copies.get([owner], list, type(value).__name__)
    for last in known[:1]:
        if have_same_contents(last, value):
            return last
    known[:] = [last := value.copy()]
    return last


def have_same_contents(first: Any, second: Any) -> bool:
    """Whether two arrays in memory are stored alike, bit for bit."""
    is_alike = first.shape == second.shape and getattr(first, "format", "") == getattr(second, "format", "")
    return is_alike and all(map(have_equal_bits, parts_of(first), parts_of(second)))


def have_equal_bits(first: np.ndarray, second: np.ndarray) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if first.nbytes < 2**14 or first.itemsize > 8:  # copying a few bytes takes less time than calling a ufunc
        return first.tobytes() == second.tobytes()
    return np.array_equal(first.view(f"u{first.itemsize}"), second.view(f"u{first.itemsize}"))
