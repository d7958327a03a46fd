"""Stand-ins for arrays in memory, which notice where NumPy or SciPy would not do what Dask does.

In Dask `y += 1` makes a new array, and a slice is a copy. In NumPy both reach every name for that memory. Nothing of
that is imitated: a write makes the other names *stale*, and a result that is made from a stale array is not trusted.
"""

import operator
from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from dask.array.core import Array

from ..compat.dask_internals import become, meta_of, snapshot
from ..compat.stand_ins import ArrayLikeNumpy
from ..runtime.chunks import is_sparse
from .placeholders import placeholder
from .recording import Recording
from .trees import mapped

STALE = "stale"  # starts the name of a stale array
ARITHMETIC = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide,
    "mod": np.remainder, "pow": np.power, "lshift": np.left_shift, "rshift": np.right_shift,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip
COMPARISONS = dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), np.equal)  # which all cast their operands alike
UNARY = ("neg", "pos", "abs", "invert")
# What may return its operand's memory in NumPy, and what else gives an array even without axes.
_VIEWS = {
    *("T", "transpose", "swapaxes", "moveaxis", "rollaxis", "flip", "flipud", "fliplr", "rot90", "view", "real"),
    *("reshape", "ravel", "squeeze", "expand_dims", "atleast_1d", "atleast_2d", "atleast_3d", "imag", "conj"),
    *("broadcast_to", "broadcast_arrays", "sliding_window_view", "diag", "diagonal"),
}
_NEVER_SCALAR = {"copy", "astype", "where", "zeros_like", "ones_like", "empty_like", "full_like"}
_MATRIX = "is given an np.matrix or a SciPy matrix, for which {} (pass `spores_dask.asarray(X)` instead)"


class Eager(ArrayLikeNumpy):
    """A Dask array where the plain function has one in memory."""

    recording: Recording
    sharers: WeakValueDictionary[int, "Eager"]  # all in the same memory. A NumPy scalar cannot change, and has none.
    is_matrix: bool  # `np.matrix` and `csr_matrix` give `*` and some shapes another meaning
    slice_of: tuple["Eager", Any, Array] | None = None  # an array, an index, and what the array held then

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if (dtype := options.get("dtype")) is not None and any(getattr(x, "dtype", dtype) != dtype for x in inputs):
            self.recording.doubt = "gives a ufunc a `dtype`, in which NumPy computes and Dask does not"
        return _apply(ufunc.__name__, getattr(ufunc, method), *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return _apply(function.__name__, function, *args, **options)

    def __getitem__(self, index: Any) -> Array:
        part, parts = snapshot(self)[mapped(_plain, index)], index if type(index) is tuple else (index,)
        made = eager(part, self.recording, not part.ndim and not any(own is ... for own in parts), self.is_matrix)
        if made.sharers and not any(isinstance(own, list | np.ndarray | Array) and np.ndim(own) for own in parts):
            made.slice_of = self, index, snapshot(self)
            _share(made, self)
        return made

    def __setitem__(self, index: Any, value: Any) -> None:
        whole, taken, before = getattr(value, "slice_of", None) or (None, None, self)
        # `y[:2] *= 2` has just made `y` stale, and now assigns all that it changed.
        is_mended = whole is self and taken is index and self.name.startswith(f"{STALE}-{value.name}")
        changed = snapshot(before if is_mended else self)
        if isinstance(value, np.number) and self.dtype.kind in "iu" and not np.can_cast(value.dtype, self.dtype):
            self.recording.doubt = f"assigns {value.dtype} to {self.dtype}, where NumPy checks the range"
        is_number = hasattr(type(value), "to_dask_array") and self.dtype.kind == "f"  # Dask would read its value
        changed[mapped(_plain, index)] = value.to_dask_array() if is_number else _plain(value)
        self._write(changed)

    def _update(self, name: str, other: Any) -> Array:
        """An in-place operator, which gives a new array as in Dask."""
        result = getattr(operator, f"__{name}__")(self, other)
        if self.sharers and isinstance(result, Eager):  # NumPy cannot take a Dask array in place
            if result.dtype != self.dtype and result.dtype.kind == self.dtype.kind and not is_sparse(meta_of(self)):
                result, self.recording.assumes_numpy = result.astype(self.dtype), True
            self._make_stale(result)
            result.slice_of = self.slice_of
            _share(result, self)
        return result

    def _write(self, contents: Array) -> "Eager":
        self._make_stale(contents)
        self.recording.assumes_numpy, self.slice_of = True, None
        return become(self, contents)

    def _make_stale(self, contents: Array) -> None:
        if (contents.dtype, contents.shape) != (self.dtype, self.shape):
            self.recording.doubt = f"writes {contents.dtype} {contents.shape} into {self.dtype} {self.shape}"
        for sharer in self.sharers.values():
            become(sharer, placeholder(sharer, f"{STALE}-{contents.name}"))


def eager(array: Array, recording: Recording, is_scalar: bool = False, is_matrix: bool = False) -> Eager:
    made = become(object.__new__(Eager), array)
    made.recording, made.is_matrix = recording, is_matrix and array.ndim == 2
    made.sharers = WeakValueDictionary({} if is_scalar else {id(made): made})
    recording.largest = max(recording.largest, 0 if is_sparse(meta_of(array)) else array.size)
    if is_matrix and array.ndim == 1:
        recording.doubt = _MATRIX.format("a row, a column or a reduction along an axis keeps two axes")
    return made


def _share(*arrays: Eager) -> None:
    sharers = WeakValueDictionary({key: own for array in arrays for key, own in array.sharers.items()})
    for sharer in sharers.values():
        sharer.sharers = sharers


def _apply(name: str, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Calls the function on plain Dask arrays. The result is eager if all the arrays were."""
    pairs: list[tuple[Any, Any]] = []

    def swap(value: Any) -> Any:
        pairs.append((value, _plain(value)))
        return pairs[-1][1]

    def wrap(array: Any) -> Any:
        if not isinstance(array, Array):
            return array
        made = eager(array, sources[0].recording, not (array.ndim or is_view or name in _NEVER_SCALAR), is_matrix)
        _share(made, *sources if is_view else ())
        return made

    result = function(*mapped(swap, args), **mapped(swap, options))
    sources = [given for given, _ in pairs if isinstance(given, Eager)]
    for given, plain in pairs:
        if isinstance(given, Eager) and plain.name != given.name:  # it was `out`
            return given._write(plain)
    is_view = name in _VIEWS or (name == "einsum" and len(sources) == 1) or options.get("copy") is False
    is_matrix = any(own.is_matrix for own in sources) and _stays_matrix(name, args, sources[0].recording)
    return result if any(type(given) is Array for given, _ in pairs) else mapped(wrap, result)


def _plain(value: Any) -> Any:
    return snapshot(value) if isinstance(value, Eager) else value


def _stays_matrix(name: str, args: tuple[Any, ...], recording: Recording) -> bool:
    """Is the result a matrix, given that an operand is?"""
    shapes: list[Any] = [getattr(arg, "shape", ()) for arg in args]
    if (name == "mul" and all(shapes) and shapes[0][-1] == shapes[1][0]) or (name == "pow" and len({*shapes[0]}) == 1):
        recording.doubt = _MATRIX.format("`*` and `**` are matrix products")
    sparse = {isinstance(arg, Eager) and is_sparse(meta_of(arg)) for arg in args}
    return len(sparse) == 1 if name in ("matmul", "dot") else name != "diagonal"


def method(call: Callable[..., Any], name: str, reflected: bool = False) -> Callable[..., Any]:
    """An operator's method, which hands `call` the operator's function and its operands."""
    function = divmod if name == "divmod" else getattr(operator, f"__{name}__")
    return lambda *operands: call(function, *(operands[::-1] if reflected else operands))


def _member(name: str) -> Any:
    if isinstance(member := getattr(Array, name), property):
        return property(partial(_apply, name, member.fget))  # type: ignore[arg-type]
    return lambda *args, **options: _apply(name, member, *args, **options)


for _name in (*ARITHMETIC, "matmul", "divmod", *COMPARISONS, *UNARY):
    setattr(Eager, f"__{_name}__", method(partial(_apply, _name), _name))
for _name in (*ARITHMETIC, "matmul", "divmod"):
    setattr(Eager, f"__r{_name}__", method(partial(_apply, _name), _name, reflected=True))
for _name in (*ARITHMETIC, "matmul"):
    setattr(Eager, f"__i{_name}__", partialmethod(Eager._update, _name))
for _name in {*vars(Array)} & {*vars(np.ndarray)}:
    if not _name.startswith("_") and (callable(vars(Array)[_name]) or _name in _VIEWS):
        setattr(Eager, _name, _member(_name))
Eager.__copy__ = Eager.copy
