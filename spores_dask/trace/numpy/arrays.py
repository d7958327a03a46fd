"""Tracers for arrays in memory, which notice where NumPy or SciPy would not do what Dask does.

In Dask `y += 1` makes a new array, and a slice is a copy. In NumPy both reach every name for that memory. Nothing of
that is imitated: a write makes the other names *stale*, and a result that is made from a stale array is not trusted.

An operation is left to Dask only if `agreement` lists it. Any other is a task of NumPy's, or a noted *difference*.
"""

import dis
import math
import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial, partialmethod
from typing import Any
from weakref import WeakValueDictionary

import dask.array as da
import numpy as np
import scipy.sparse
from dask.array.core import Array

from ...compat.dask_internals import become, meta_of, snapshot
from ...compat.tracers import ArrayLikeNumpy, asks_for_user, has_dask_form, is_users, reads_assigned_index
from ...execute.placeholders import placeholder
from ...io import arrays
from ...runtime.chunks import is_sparse
from ..recording import Recording
from ..trees import mapped
from .agreement import (
    Operation,
    by_numpy,
    computes_in_double,
    fails_everywhere,
    is_basic,
    is_listed,
    is_listed_index,
    is_unusual,
    kind_of,
    leaves,
    plain_types,
)

STALE = "stale"  # starts the name of a stale array
ARITHMETIC = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide,
    "mod": np.remainder, "pow": np.power, "lshift": np.left_shift, "rshift": np.right_shift,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip
COMPARISONS = dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), np.equal)  # which all cast their operands alike
UNARY = ("neg", "pos", "abs", "invert")
# What may return its operand's memory in NumPy.
_VIEWS = {
    *("T", "transpose", "swapaxes", "moveaxis", "rollaxis", "flip", "flipud", "fliplr", "rot90", "view", "real"),
    *("reshape", "ravel", "squeeze", "expand_dims", "atleast_1d", "atleast_2d", "atleast_3d", "imag", "conj"),
    *("broadcast_to", "broadcast_arrays", "sliding_window_view", "diag", "diagonal"),
}
_DERIVED_ALIKE = {"cholesky", "numpy.linalg.solve", "numpy.linalg.inv", "tril", "triu", "take", "flip", "roll", "block"}
_CONVERTER = vars(arrays)  # the module of our `asarray`
_SCIPY = scipy.sparse.spmatrix, scipy.sparse.sparray
_DASKS_OWN = {name for name in dir(Array) if not hasattr(np.ndarray, name) and not name.startswith("_")}
_DASKS_OWN |= {"__dask_graph__", "__dask_keys__"}
_ANSWERED = {name for name in dir(Array) if not name.startswith("_")} - {"dtype", "ndim"} | {"__class__", *_DASKS_OWN}


class Tracer(ArrayLikeNumpy):
    """A Dask array where the plain function has one in memory."""

    recording: Recording
    sharers: WeakValueDictionary[int, "Tracer"]  # all in the same memory. A NumPy scalar cannot change, and has none.
    plain_type: type  # in the plain function, or `Array` if Dask or pydata/sparse made it
    slice_of: tuple["Tracer", Any, Array] | None = None  # an array, an index, and what the array held then

    def __getattribute__(self, name: str) -> Any:
        """Answers the function's own questions as the array in memory would."""
        get, frame = super().__getattribute__, sys._getframe(1)
        if name == "_meta" and frame.f_back and frame.f_back.f_globals is _CONVERTER:
            self.recording.has_converted = True
        if name == "dtype" and reads_assigned_index(frame) and get(name).kind in "iu":
            self.recording.difference = "assigns at an array of positions"
        if name not in _ANSWERED or not asks_for_user(frame):
            return get(name)
        kind, mentions = self.plain_type, frame.f_code.co_names
        is_asked = "AttributeError" in mentions or "LOAD_" not in dis.opname[frame.f_code.co_code[frame.f_lasti]]
        if name == "__class__":  # for `isinstance`, which NumPy's dispatch calls too
            if not {"isinstance", "__class__", "_abc_instancecheck"}.isdisjoint(mentions):
                return self._trusted_type("asks for an array's type")
        elif name in ("shape", "size", "nbytes"):
            if any(map(math.isnan, get("shape"))) or (name != "shape" and issubclass(kind, _SCIPY)):
                self.recording.difference = f"reads `{name}` of a SciPy array, or where it depends on the values"
        else:
            if is_asked and not hasattr(self._trusted_type(f"asks whether an array has `{name}`"), name):
                raise AttributeError(name)
            self.recording.needs_dask |= not hasattr(kind, name)
            if name in _DASKS_OWN and kind is not Array and hasattr(kind, name):
                self.recording.difference = f"uses `{name}`, which is something else for a Dask array"
        return get(name)

    def __getattr__(self, name: str) -> Any:
        frame = sys._getframe(1)
        if not name.startswith("__array") and asks_for_user(frame):
            # A sparse array keeps `data` and its like in the instance.
            kind = self.plain_type
            if hasattr(kind, name) or not (name in _ANSWERED or issubclass(kind, np.ndarray | np.generic)):
                self.recording.difference = f"uses `{name}`, which Dask arrays lack"
        raise AttributeError(f"'Array' object has no attribute {name!r}", name=name, obj=self)

    def __setattr__(self, name: str, value: Any) -> None:
        if asks_for_user(sys._getframe(1)):
            self.recording.doubt = f"sets an array's `{name}`"
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        frame = sys._getframe(1)
        is_shown = "print" in frame.f_code.co_names or frame.f_globals.get("__name__") == "logging"
        if asks_for_user(frame) and not is_shown:
            self.recording.difference = "makes text of an array"
        return super().__repr__()

    def _trusted_type(self, question: str) -> type:
        self.recording.is_ambiguous |= self.recording.has_converted
        if self.plain_type is Array:
            self.recording.difference = question
        return self.plain_type

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if (dtype := options.get("dtype")) is not None and any(getattr(x, "dtype", dtype) != dtype for x in inputs):
            self.recording.doubt = "gives a ufunc a `dtype`, in which NumPy computes and Dask does not"
        is_elementwise = method in ("__call__", "outer") and (ufunc.signature is None or ufunc is np.matmul)
        is_elementwise &= options.keys() <= {"out", "where", "dtype"}
        return _apply(Operation(ufunc.__name__, getattr(ufunc, method), inputs, options, is_elementwise))

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        name = function.__name__
        if function in (np.ndim, np.result_type, np.iscomplexobj, np.isrealobj, np.shape, np.size):
            given = [arg for arg in args if isinstance(arg, Tracer)]
            if function in (np.shape, np.size) and any(math.isnan(x.size) or is_unusual(x) for x in given):
                self.recording.difference = f"uses `{name}` on a SciPy array, or where it depends on the values"
            return function(*mapped(_hollow, args), **options)
        if not (has_dask_form(function) or (self.recording.is_derived and function is np.take_along_axis)):
            self.recording.difference = f"uses `{name}`, which Dask lacks"
            raise NotImplementedError(f"Dask has no `{name}`")
        if self.recording.is_derived and function is np.linalg.cholesky:  # Dask's gives the upper factor
            return _apply(Operation("cholesky", da.linalg.cholesky, args, {"lower": not options.get("upper")}, False))
        if self.recording.is_derived and function is np.take and len(args) == 2 and options.get("axis") is None:
            return np.take(args[0].ravel(), args[1], 0)
        is_main = function.__module__ == "numpy" or function is np.linalg.norm  # `np.linalg.trace` is another
        return _apply(Operation(name if is_main else f"{function.__module__}.{name}", function, args, options, False))

    def __getitem__(self, index: Any) -> Array:
        made = _apply(Operation("getitem", operator.getitem, (self, index), {}, False))
        parts = index if type(index) is tuple else (index,)
        if isinstance(made, Tracer) and made.sharers and all(map(is_basic, parts)):
            made.slice_of = self, index, snapshot(self)
            _share(made, self)
        return made

    def __iter__(self) -> Iterator[Array]:
        return (self[at] for at in range(len(self)))

    def __deepcopy__(self, memo: Any) -> Array:
        return self.copy()

    def __setitem__(self, index: Any, value: Any) -> None:
        whole, taken, before = getattr(value, "slice_of", None) or (None, None, self)
        # `y[:2] *= 2` has just made `y` stale, and now assigns all that it changed.
        is_mended = whole is self and taken is index and self.name.startswith(f"{STALE}-{value.name}")
        changed = snapshot(before if is_mended else self)
        if isinstance(value, np.number) and self.dtype.kind in "iu" and not np.can_cast(value.dtype, self.dtype):
            self.recording.doubt = f"assigns {value.dtype} to {self.dtype}, where NumPy checks the range"
        is_number = hasattr(type(value), "to_dask_array") and self.dtype.kind == "f"  # Dask would read its value
        lazy = [leaf for leaf in leaves(index) if isinstance(leaf, Array)]
        if not is_listed_index(index) or (lazy and (np.ndim(value) or any(part.dtype != bool for part in lazy))):
            self.recording.difference = "assigns at an array of positions"
        try:
            changed[mapped(_plain, index)] = value.to_dask_array() if is_number else _plain(value)
        except (TypeError, ValueError, NotImplementedError):
            self.recording.difference = "makes an assignment that Dask refuses"
            raise
        self._write(changed)

    def _update(self, name: str, other: Any) -> Array:
        """An in-place operator, which gives a new array as in Dask."""
        result = getattr(operator, f"__{name}__")(self, other)
        if self.sharers and isinstance(result, Tracer):  # NumPy cannot take a Dask array in place
            if result.dtype != self.dtype and result.dtype.kind == self.dtype.kind and not is_sparse(meta_of(self)):
                result = tracer(snapshot(result).astype(self.dtype), self.recording, result.plain_type)
                self.recording.assumes_numpy = True
            self._make_stale(result)
            result.slice_of = self.slice_of
            _share(result, self)
        return result

    def _write(self, contents: Array) -> "Tracer":
        self._make_stale(contents)
        self.recording.assumes_numpy, self.slice_of = True, None
        return become(self, contents)

    def _make_stale(self, contents: Array) -> None:
        if (contents.dtype, contents.shape) != (self.dtype, self.shape):
            self.recording.doubt = f"writes {contents.dtype} {contents.shape} into {self.dtype} {self.shape}"
        for sharer in self.sharers.values():
            become(sharer, placeholder(sharer, f"{STALE}-{contents.name}"))


def tracer(array: Array, recording: Recording, plain_type: type) -> Tracer:
    made = become(object.__new__(Tracer), array)
    made.recording, made.plain_type = recording, plain_type
    made.sharers = WeakValueDictionary({} if issubclass(plain_type, np.generic) else {id(made): made})
    recording.largest = max(recording.largest, 0 if is_sparse(meta_of(array)) else array.size)
    return made


def _share(*arrays: Tracer) -> None:
    sharers = WeakValueDictionary({key: sharer for array in arrays for key, sharer in array.sharers.items()})
    for sharer in sharers.values():
        sharer.sharers = sharers


def _apply(operation: Operation) -> Any:
    recording = next(operand for operand in operation.operands() if isinstance(operand, Tracer)).recording
    return recording.around(operation, _applied) if recording.around else _applied(operation)


def _applied(operation: Operation) -> Any:
    """Runs the operation on plain Dask arrays. The result is a tracer if all the arrays were."""
    name, operands = operation.name, operation.operands()
    sources = [operand for operand in operands if isinstance(operand, Tracer)]
    recording, plain = sources[0].recording, {id(source): snapshot(source) for source in sources}
    is_lazy = any(type(operand) is Array for operand in operands)
    # Within Dask, and beside a Dask array, the plain function gets Dask's meaning too. SciPy gives way to nothing.
    is_checked = is_users(sys._getframe()) and (not is_lazy or is_unusual(operands[0]))
    difference = f"uses `{name}` in a way that may mean something else to Dask than to NumPy or SciPy"
    if is_checked and any(map(is_unusual, sources)):
        difference += " (`spores_dask.asarray(X)` makes a SciPy matrix or array a Dask array)"
    if is_checked and not is_lazy and computes_in_double(operation):
        recording.is_ambiguous |= recording.has_converted
        return _apply(operation._replace(args=(operation.args[0].astype(np.float64), *operation.args[1:])))
    try:
        result = operation.run(lambda operand: plain.get(id(operand), operand))
    except Exception:
        if is_checked and not (is_listed(operation) and fails_everywhere(operation)):
            recording.difference = difference
        raise
    types: list[type] | None = [Array] * len(leaves(result))
    is_view = name in _VIEWS or (name == "einsum" and len(sources) == 1) or operation.options.get("copy") is False
    written = [source for source in sources if plain[id(source)].name != source.name]  # as `out`
    if is_checked and (types := plain_types(operation, result) if is_listed(operation) else None):
        recording.needs_dask |= Array in types
        is_foreign = any(
            source.plain_type is Array or source.plain_type.__module__.startswith("sparse") for source in sources
        )
        masked = [np.ma.MaskedArray for operand in operands if kind_of(operand) is np.ma.MaskedArray]
        types = [Array if is_foreign else masked[0] if masked and kind is np.ndarray else kind for kind in types]
    elif is_checked and recording.is_derived:
        recording.difference = recording.difference if name in _DERIVED_ALIKE else difference
    elif is_checked and not written and (made := by_numpy(operation, result)):
        result, types, is_view = made
        recording.is_ambiguous |= recording.has_converted
    elif is_checked:
        recording.difference = difference
    if written:
        return written[0]._write(plain[id(written[0])])
    if is_lazy:
        return result
    kinds = iter(types or ())

    def wrap(array: Any) -> Any:
        if not isinstance(array, Array):
            return array
        made = tracer(array, recording, next(kinds, Array))
        if made.sharers:
            _share(made, *sources if is_view else ())
        return made

    return type(result)(*map(wrap, result)) if hasattr(type(result), "_fields") else mapped(wrap, result)


def _plain(value: Any) -> Any:
    return snapshot(value) if isinstance(value, Tracer) else value


def _hollow(value: Any) -> Any:
    """A NumPy array of the same shape and dtype, which takes no memory."""
    if not isinstance(value, Array):
        return value
    return np.broadcast_to(np.zeros((), value.dtype), [0 if math.isnan(n) else n for n in value.shape])


def method(call: Callable[..., Any], name: str, reflected: bool = False) -> Callable[..., Any]:
    """An operator's method, which hands `call` the operator's function and its operands."""
    function = divmod if name == "divmod" else getattr(operator, f"__{name}__")
    return lambda *operands: call(function, *(operands[::-1] if reflected else operands))


def _operator(name: str, function: Callable[..., Any], *operands: Any) -> Any:
    return _apply(Operation(name, function, operands, {}, True))


def _member(name: str) -> Any:
    if isinstance(getattr(Array, name), property):
        return property(lambda array: _apply(Operation(name, operator.attrgetter(name), (array,), {}, False)))
    return lambda *args, **options: _apply(Operation(name, partial(_call_method, name), args, options, False))


def _call_method(name: str, array: Any, /, *args: Any, **options: Any) -> Any:
    return getattr(array, name)(*args, **options)


for _name in (*ARITHMETIC, "matmul", "divmod", *COMPARISONS, *UNARY):
    setattr(Tracer, f"__{_name}__", method(partial(_operator, _name), _name))
for _name in (*ARITHMETIC, "matmul", "divmod"):
    setattr(Tracer, f"__r{_name}__", method(partial(_operator, _name), _name, reflected=True))
for _name in (*ARITHMETIC, "matmul"):
    setattr(Tracer, f"__i{_name}__", partialmethod(Tracer._update, _name))
for _name in {*vars(Array)} & {*vars(np.ndarray)}:
    if not _name.startswith("_") and (callable(vars(Array)[_name]) or _name in _VIEWS):
        setattr(Tracer, _name, _member(_name))
Tracer.__copy__ = Tracer.copy
