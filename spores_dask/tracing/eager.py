"""Dask arrays that stand for arrays in memory, and so follow NumPy where the two differ.

In Dask `y += 1` makes a new array, and a slice is a copy. In NumPy both reach every name for that memory.
"""

import operator
import weakref
from collections.abc import Callable
from functools import partialmethod
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import Array

from ..compat.dask_internals import become, meta_of, snapshot
from ..exceptions import TracingError
from ..runtime.chunks import is_sparse
from .placeholders import placeholder
from .trees import mapped

OVERWRITTEN = "overwritten"  # starts the name of an array whose memory was written to in a way that is not followed
ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
UNARY = ("neg", "pos", "abs", "invert")
# Those functions and methods of Dask's whose NumPy originals may return their operand's memory.
_VIEWS = {
    *("T", "transpose", "swapaxes", "moveaxis", "rollaxis", "flip", "flipud", "fliplr", "rot90"),
    *("reshape", "ravel", "squeeze", "expand_dims", "atleast_1d", "atleast_2d", "atleast_3d"),
    *("broadcast_to", "broadcast_arrays", "sliding_window_view", "diag", "diagonal", "view", "real", "imag", "conj"),
}


class Eager(Array):
    is_scalar: bool  # a NumPy scalar cannot change
    is_matrix: bool  # `np.matrix` and `csr_matrix` give `*` and some shapes another meaning
    slice_of: tuple["Eager", Any] | None  # an array and an index
    sharers: list[weakref.ref["Eager"]]  # all that may be in the same memory, oldest first

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method not in ("__call__", "outer"):
            raise TracingError(f"Dask has no {ufunc.__name__}.{method}, so spores_dask.function cannot trace it.")
        if (dtype := options.get("dtype")) is not None and np.dtype(dtype).kind != "b":
            # NumPy computes in that dtype, where Dask only casts the result.
            inputs = tuple(x.astype(dtype) if isinstance(x, Array | np.ndarray) else x for x in inputs)
        return _apply(ufunc.__name__, getattr(ufunc, method), *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return _apply(function.__name__, function, *args, **options)

    def _elemwise(self, function: Any, *args: Any, **options: Any) -> Any:
        """Dask's ufuncs call this. Given only NumPy arrays, they return one."""
        return function(*args, **options)

    def __getitem__(self, index: Any) -> Array:
        parts = mapped(_plain, index if type(index) is tuple else (index,))
        result = _like(snapshot(self)[parts], self.is_matrix)
        result.is_scalar = not result.ndim and not any(part is ... for part in parts)
        if not result.is_scalar and all(map(_is_basic, parts)):
            followed = not is_sparse(meta_of(self)) and not any(part is None for part in parts)
            result._share(self, (self, parts) if followed else None)
        return result

    def __setitem__(self, index: Any, value: Any) -> None:
        self._write(_assigned(self, mapped(_plain, index), _plain(value)))

    def __copy__(self) -> Array:
        return self.copy()

    def _update(self, name: str, other: Any) -> Array:
        """An in-place operator."""
        result = getattr(operator, f"__{name}__")(self, other)
        if self.is_scalar or not isinstance(result, Eager):  # NumPy cannot take a Dask array in place
            return result
        if is_sparse(meta_of(self)):  # whether that happens in place depends on the library and the operator
            self._write(placeholder(self, OVERWRITTEN))
            return result
        return self._receive(result)

    def _receive(self, result: Array, casting: Any = "same_kind") -> "Eager":
        if not np.can_cast(result.dtype, self.dtype, casting):
            raise TypeError(f"Cannot cast the output from {result.dtype} to {self.dtype} with casting rule {casting!r}")
        self._write(da.broadcast_to(snapshot(result).astype(self.dtype), self.shape))
        return self

    def _share(self, source: "Eager", slice_of: tuple["Eager", Any] | None = None) -> None:
        self.slice_of, self.sharers = slice_of, source.sharers
        self.sharers.append(weakref.ref(self))

    def _write(self, contents: Array) -> None:
        if self.slice_of is not None:
            whole, index = self.slice_of
            return whole._write(_assigned(whole, index, contents))
        for sharer in (ref() for ref in self.sharers):
            if sharer is self:
                become(self, contents)
            elif sharer is not None and sharer.slice_of is not None:
                become(sharer, snapshot(sharer.slice_of[0])[sharer.slice_of[1]])
            elif sharer is not None:
                become(sharer, placeholder(sharer, OVERWRITTEN))


def eager(array: Array, is_scalar: bool = False, is_matrix: bool = False) -> Eager:
    made = become(object.__new__(Eager), array)
    made.is_scalar, made.is_matrix, made.slice_of, made.sharers = is_scalar, is_matrix, None, [weakref.ref(made)]
    return made


def _apply(name: str, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Calls the function on plain Dask arrays. The result is eager if all the arrays were."""
    if (out := options.pop("out", None)) is not None:
        return _apply_into(out, name, function, args, options)
    pairs: list[tuple[Array, Array]] = []

    def swap(value: Any) -> Any:
        if not isinstance(value, Array):
            return value
        pairs.append((value, _plain(value)))
        return pairs[-1][1]

    plain_args, plain_options = mapped(swap, (args, options))
    operands = [(given, plain) for given, plain in pairs if isinstance(given, Eager)]
    is_matrix = any(given.is_matrix for given, _ in operands) and _stays_matrix(name, args)
    try:
        result = function(*plain_args, **plain_options)
    except (TypeError, AttributeError) as error:
        if type(error) not in (TypeError, AttributeError):
            raise
        raise unsupported(error) from error
    for given, plain in operands:
        if plain.name != given.name:  # an `out` that was passed by position
            return given._receive(plain, "unsafe")
    if len(operands) < len(pairs):
        return result
    sources = [given for given, _ in operands]
    is_view = name in _VIEWS or (name == "einsum" and len(sources) == 1) or options.get("copy") is False

    def wrap(array: Any) -> Any:
        if not isinstance(array, Array):
            return array
        made, source = _like(array, is_matrix), sources.pop(0) if len(sources) > 1 else sources[0]
        keeps_kind = is_view or name in ("copy", "astype")
        makes_array = name == "where" or name.endswith("_like") or (keeps_kind and not source.is_scalar)
        made.is_scalar = not made.ndim and not makes_array
        if is_view and not source.is_scalar:
            made._share(source)
        return made

    return mapped(wrap, result)


def _apply_into(out: Any, name: str, function: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
    target = out[0] if type(out) is tuple and len(out) == 1 else out
    if isinstance(target, Eager):
        mask, casting = options.pop("where", True), options.pop("casting", "same_kind")
        is_ufunc = isinstance(getattr(function, "__self__", None), np.ufunc) or name == "clip"
        result = _apply(name, function, *args, **options)
        if is_ufunc or (mask is True and result.dtype == target.dtype):  # a sum would add up in the target's dtype
            return target._receive(result if mask is True else da.where(mask, result, target), casting)
    elif isinstance(target, Array):
        return function(*mapped(_plain, args), out=out, **mapped(_plain, options))
    raise TracingError(
        f"spores_dask.function cannot write the result of {name} into this {type(target).__name__}, as `out=` and "
        "operators such as `+=` do. Write `a = a + b` for `a += b`."
    )


def _plain(value: Any) -> Any:
    return snapshot(value) if isinstance(value, Eager) else value


def _assigned(array: Array, index: Any, value: Any) -> Array:
    changed = snapshot(array)
    changed[index] = value
    return changed


def _is_basic(part: Any) -> bool:
    """Does NumPy give a view for this index?"""
    if isinstance(part, Array):
        return not part.ndim and part.dtype.kind in "iu"
    return part is None or part is ... or isinstance(part, slice | int | np.integer)


def _like(array: Array, is_matrix: bool) -> Eager:
    if is_matrix and array.ndim == 1:
        raise _matrix_error("a row, a column or a reduction along an axis keeps two axes")
    return eager(array, is_matrix=is_matrix and array.ndim == 2)


def _stays_matrix(name: str, args: tuple[Any, ...]) -> bool:
    """Is the result a matrix, given that an operand is? Refuses what means something else for a matrix."""
    shapes: list[Any] = [getattr(arg, "shape", ()) for arg in args]
    if name == "mul" and all(shapes) and shapes[0][-1] == shapes[1][0]:
        raise _matrix_error("`*` is the matrix product")
    if name == "pow" and len(shapes[0]) == 2 and shapes[0][0] == shapes[0][1]:
        raise _matrix_error("`**` is the matrix power")
    if name not in ("matmul", "dot"):
        return name != "diagonal"
    sparse = [isinstance(arg, Eager) and is_sparse(meta_of(arg)) for arg in args]
    return all(sparse) or not any(sparse)


def unsupported(error: Exception) -> TracingError:
    return TracingError(f"Under spores_dask.function every array is a Dask array, which cannot do this: {error}")


def _matrix_error(difference: str) -> TracingError:
    return TracingError(
        f"An argument is an np.matrix or a SciPy matrix, for which {difference}, but spores_dask.function computes "
        "with arrays. Pass `spores_dask.asarray(X)` or `scipy.sparse.csr_array(X)`, and write `@` for a product."
    )


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    function = divmod if name == "divmod" else getattr(operator, f"__{name}__")
    return lambda *operands: _apply(name, function, *(operands[::-1] if reflected else operands))


def _member(name: str) -> Any:
    if isinstance(member := getattr(Array, name), property):
        return property(lambda self: _apply(name, operator.attrgetter(name), self))
    return lambda *args, **options: _apply(name, member, *args, **options)


for _name in (*ARITHMETIC, "matmul", "divmod", *COMPARISONS, *UNARY):
    setattr(Eager, f"__{_name}__", _operator(_name))
for _name in (*ARITHMETIC, "matmul", "divmod"):
    setattr(Eager, f"__r{_name}__", _operator(_name, reflected=True))
for _name in (*ARITHMETIC, "matmul"):
    setattr(Eager, f"__i{_name}__", partialmethod(Eager._update, _name))
for _name in {*vars(Array)} & {*vars(np.ndarray)}:
    if not _name.startswith("_") and (callable(vars(Array)[_name]) or _name in _VIEWS):
        setattr(Eager, _name, _member(_name))
