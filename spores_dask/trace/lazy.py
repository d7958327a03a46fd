"""`Lazy`: the array that a traced function sees. It puts off what can be planned, and runs all else as written.

Running a line as written is a *break*: its operands are computed, NumPy, SciPy or Dask does the work on real arrays,
and the results are lazy arrays again.
"""

import copy
import dis
import math
import operator
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
from dask.array.core import Array

from ..compat.tracers import acts_at_once
from ..exceptions import TracingError
from ..io.arrays import asarray
from . import formulas
from .forcing import handed, planned, values_of
from .keys import Number, Operand, Slot, UnknownArgumentError, key_of
from .operations import Operation, inferred
from .reach import is_installed
from .specs import ARRAY_KINDS, NUMBERS, SCALAR_KINDS, SCIPY_KINDS, Spec, is_unsorted, spec_of
from .spellings import (
    ARITHMETIC,
    COMPARISONS,
    ELEMENTWISE,
    FASTER,
    OPERATORS,
    PRODUCTS,
    SPELLINGS,
    UNARY,
    Function,
    attribute,
    filled,
    method,
    same,
    updating,
)
from .tape import Cell, Node, Tape, current_tape, lent_leaf, paused, pending
from .trees import mapped

_MOST_DEPTH = 48  # of pending operations in memory
_MOST_PICKS = 256  # of a few cells. A function that takes more loops over rows, and is given real ones.
_NO_OPTIONS: dict[str, Any] = {}
_SCALING = {operator.mul, operator.truediv, method("multiply")}  # for which SciPy's result is alike for any number
_POWERS = {operator.pow, np.power, np.float_power, updating(operator.pow)}
_OF_SHAPE = {np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj}
_PLAIN_INDICES = (int, slice, np.integer, type(None))
_GIVE_NEW = {*OPERATORS.values(), *PRODUCTS}  # arrays
_SEQUENCES, _TAKE_LISTS = (list, tuple, range), (np.outer, np.vdot)
_LIKE = {np.zeros_like, np.ones_like, np.empty_like, np.full_like}
_RESHAPING = {np.reshape, np.ravel, np.squeeze, np.expand_dims, *map(method, ("reshape", "ravel", "squeeze"))}
_READING = {"nonzero", "getnnz", "solve", "inv", "pinv", "qr", "svd", "bincount", "repeat", "diff", "tolist", "item"}
_ARRAY_PARTS = {"data", "indices", "indptr", "row", "col"}
_PARTS = {"data", "indices", "indptr", "coords", "offsets", "maxprint", "_shape", "has_canonical_format"}
_AS_OPERATOR = {np.add: "add", np.subtract: "sub", np.multiply: "mul", np.divide: "truediv", np.matmul: "matmul"}
_AS_OPERATOR |= {np.equal: "eq", np.not_equal: "ne", np.less: "lt", np.less_equal: "le"}
_AS_OPERATOR |= {np.greater: "gt", np.greater_equal: "ge"}
# `tables` puts here what applies a function to pandas' objects in a loss.
on_tables: list[Callable[[Function, Any, Any], Any]] = []


class Lazy(Operand):
    __slots__ = ("__weakref__", "_cell")
    _cell: Cell
    __array_priority__ = 20.0
    __pandas_priority__ = 5000

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The plain function's type, for `isinstance`. A library is to convert a dense array before C code gets it."""
        cell = self._cell
        return Lazy if not cell.spec.is_sparse and _is_for_library(cell, sys._getframe(1)) else cell.spec.kind

    @property
    def shape(self) -> Any:
        known = _spec(self._cell)
        return known.shape if known.is_sized else _as_written(attribute("shape"), (self,), _NO_OPTIONS)

    @property
    def dtype(self) -> np.dtype:
        return _spec(self._cell).dtype

    @property
    def ndim(self) -> int:
        return len(_spec(self._cell).shape)

    def __getattr__(self, name: str) -> Any:
        cell = self._cell
        if cell.tape.picks > _MOST_PICKS and name in _ARRAY_PARTS and cell.spec.is_sparse and cell.node is None:
            return _given_away(cell.tape, getattr(cell.value, name))
        known, tape = _spec(cell), cell.tape
        if name.startswith("__array") or name == "_elemwise":  # with which Dask's ufuncs would pass NumPy's by
            raise AttributeError(name)
        if name == "size" and known.is_sized and not known.is_sparse:
            return known.cells
        if known.is_dask:
            return _of_dask(self, name)
        if name == "T" and cell.node is None and known.kind is np.ndarray:
            return lazy_for(tape, cell.value.T) if tape is current_tape() else real(self).T
        if name == "format" and known.is_sparse:
            return known.kind.__name__[:3]
        if not hasattr(known.kind, name) and not (known.is_sparse and (name in _PARTS or cell.value is not None)):
            if tape.on_dask and known.is_sparse and isinstance(function := getattr(np, name, None), np.ufunc):
                return partial(applied, function, (self,))  # as NumPy asks of an object
            if tape.on_dask and callable(getattr(Array, name, None)) and name[0] != "_" and not acts_at_once(name):
                return getattr(applied(asarray, (self,)), name)
            raise AttributeError(f"{known.kind.__name__!r} object has no attribute {name!r}")
        is_part, frame = known.is_sparse and name in _ARRAY_PARTS, sys._getframe(1)
        if _is_for_library(cell, frame) or (is_part and _instruction(frame) != "LOAD_ATTR"):  # or for compiled code
            return getattr(real(self, f"`{name}`"), name)
        if is_part and cell.node is None and _is_in_memory(cell) and name in vars(cell.value):
            return lazy_for(tape, getattr(cell.value, name))
        if callable(getattr(known.kind, name, None)):
            return partial(_call_method, method(name), self)
        return applied(attribute(name), (self,))

    def __setattr__(self, name: str, value: Any) -> None:
        _as_written(setattr, (self, name, value), _NO_OPTIONS)

    @property
    def __array__(self) -> Callable[..., np.ndarray]:
        if self._cell.spec.is_sparse:  # libraries tell a SciPy matrix by that
            raise AttributeError("__array__")
        return self._as_array

    def _as_array(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        cell = self._cell
        if cell.spec.is_dask:
            return np.array(planned(cell, "`np.asarray`"), dtype)
        value = values_of([cell], "`np.asarray`")[0] if copy else real(self, "`np.asarray`")
        return np.array(value, dtype, copy=copy, subok=True)

    def __buffer__(self, flags: int) -> memoryview:
        return memoryview(real(self, "compiled code"))

    def __array_ufunc__(self, ufunc: np.ufunc, how: str, *args: Any, **options: Any) -> Any:
        out = options.get("out", ())
        if how == "__call__" and ufunc in _AS_OPERATOR and self is args[1] and type(args[0]) is not Lazy:
            # `array * matrix` arrives as a ufunc, where NumPy would have left the operator to the matrix.
            known = self._cell.spec
            if known.is_sparse and out and out[0] is args[0]:
                return _as_written(getattr(operator, f"__i{_AS_OPERATOR[ufunc]}__"), args, _NO_OPTIONS)
            if not options and (
                known.is_sparse or (known.kind is np.matrix and _instruction(sys._getframe(1)) == "BINARY_OP")
            ):
                return applied(getattr(operator, f"__{_AS_OPERATOR[ufunc]}__"), args)
        if ufunc is np.add and how == "at" and (sums := _scattered(*args)) is not None:
            operator.iadd(args[0], sums)
            return None
        if how == "__call__" and len(options) == len(out) == 1 and _can_overwrite(out[0]):
            made, target = _recorded(ufunc, args, _NO_OPTIONS), out[0]._cell
            if made is not None and made._cell.spec is target.spec and _overwrite(target, made):
                return out[0]
        return applied(ufunc if how == "__call__" else getattr(ufunc, how), args, options)

    def __array_function__(self, function: Function, types: Any, args: Any, options: Any) -> Any:
        known = _spec(self._cell)
        is_local = not (known.is_dask or self._cell.tape.on_dask)
        if (function in _OF_SHAPE or (function in _LIKE and is_local and known.layout == "C")) and _is_hollow(known):
            hollow = np.broadcast_to(np.zeros((), known.dtype), known.shape)
            args = tuple([hollow if arg is self else arg for arg in args])
            if not any(value is self for value in options.values()):
                return _wrapped(current_tape(), function(*args, **options), {})
        return applied(function, args, options)

    def __getitem__(self, index: Any) -> Any:
        cell = self._cell
        if cell.node is None and not cell.spec.is_sparse and _is_in_memory(cell) and _is_plain(index, cell.tape):
            return _picked(cell.tape, cell.value[index])  # as a break would give it, but sooner
        if cell.node is not None and (cell.node.is_remote or cell.tape.on_dask):
            index = _with_positions(index, cell.spec)
        return applied(operator.getitem, (self, index))

    def __setitem__(self, index: Any, value: Any) -> None:
        cell, made = self._cell, None
        if _can_overwrite(self):
            is_mask = type(index) in (Lazy, np.ndarray) and index.dtype == bool and index.shape == cell.spec.shape
            if is_mask and not np.ndim(value):
                made = _recorded(filled, (self, index, value), _NO_OPTIONS)
            elif cell.node.is_remote or (cell.tape.on_dask and is_remote(value)):
                index = _with_positions(index, cell.spec, as_lists=True)
                made = _recorded(formulas.assigned, (self, index, value), _NO_OPTIONS)
        if made is None or not _overwrite(cell, made):
            _as_written(operator.setitem, (self, index, value), _NO_OPTIONS)

    def __len__(self) -> int:
        known = _spec(self._cell)
        if known.shape and known.is_sized and not known.is_sparse:
            return known.shape[0]  # type: ignore[no-any-return]
        return _as_written(len, (self,), _NO_OPTIONS)  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[Any]:
        if self.ndim and (is_remote(self) or (self.ndim > 1 and not self._cell.spec.is_sparse)):
            return (self[at] for at in range(len(self)))
        return iter(real(self, "iterating"))

    def __deepcopy__(self, memo: Any) -> Any:
        return _as_written(copy.deepcopy, (self,), _NO_OPTIONS) if self._cell.node is None else self.copy()

    def __copy__(self) -> Any:
        return _as_written(copy.copy, (self,), _NO_OPTIONS) if self._cell.spec.is_sparse else self.__deepcopy__({})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([real(self, "pickling")], 0)


_set_cell = vars(Lazy)["_cell"].__set__


def lazy_of(cell: Cell) -> Any:
    lazy = object.__new__(Lazy)
    _set_cell(lazy, cell)
    cell.lazy = weakref.ref(lazy)
    cell.tape.note(cell.lazy)
    return lazy


def lazy_for(tape: Tape, value: Any) -> Any:
    """A lazy array that has this value. Anything that none can stand for comes back as it is."""
    if type(value) not in ARRAY_KINDS or (known := spec_of(value)) is None:
        return value
    if known.is_dask:
        return lazy_of(Cell(tape, known, tape.leaf(value, known, False)))
    return lazy_of(Cell(tape, known, None, value))


def waiting_for(tape: Tape, node: Node, known: Spec | None = None) -> Any:
    cell = Cell(tape, known or node.spec, node)
    node.owner = weakref.ref(cell)
    return lazy_of(cell)


def node_of(tape: Tape, value: Any) -> Node | None:
    """The node for what a lazy or real array, or a marked number, holds now."""
    if type(value) is Lazy:
        if (cell := value._cell).tape is tape:
            return cell.node or tape.leaf(cell.value, _spec(cell), False)
        value = real(value)
    if type(value) is Number:
        return tape.leaf(value.value, NUMBERS[type(value.value)], True)
    known = spec_of(value)
    return None if known is None else tape.leaf(value, known, True)


def real(value: Any, cause: str = "") -> Any:
    """What the plain function has in the place of a lazy array, for code that may keep it and write to it."""
    if type(value) is not Lazy:
        return value
    cell = value._cell
    if cell.spec.is_dask:
        return handed(cell)
    (found,) = values_of([cell], cause)
    cell.tape.expose(found)
    return found


def is_remote(value: Any) -> bool:
    if type(value) is Lazy:
        return value._cell.node is not None and value._cell.node.is_remote
    return type(value) is Array


def _spec(cell: Cell) -> Spec:
    """A real array may have been given another shape or other parts."""
    return cell.spec if cell.value is None else spec_of(cell.value) or cell.spec


def _is_in_memory(cell: Cell) -> bool:
    """Whether it belongs to a running call on NumPy's and SciPy's arrays alone."""
    return not cell.tape.on_dask and cell.tape is current_tape()


def _is_plain(index: Any, tape: Tape) -> bool:
    """Whether it is real, and too short to be worth a plan."""
    if (kind := type(index)) is tuple:
        return all(_is_plain(part, tape) for part in index)
    return issubclass(kind, _PLAIN_INDICES) or (kind is np.ndarray and index.size <= tape.least_cells // 16)


def _picked(tape: Tape, part: Any) -> Any:
    if part.size < tape.least_cells // 32:
        tape.picks += 1
        if part.base is None or tape.picks > _MOST_PICKS:
            return part if part.base is None else _given_away(tape, part)
    return lazy_for(tape, part)


def _given_away(tape: Tape, value: Any) -> Any:
    if not (tape.trusts and tape.is_exposed(value)):
        tape.expose(value)
    return value


def _is_hollow(known: Spec) -> bool:
    """Whether an array without contents can answer for it."""
    return known.is_sized and not known.is_sparse and known.kind is not np.matrix


def _is_for_library(cell: Cell, frame: Any) -> bool:
    if cell.node is not None and cell.node.is_remote:
        return False
    module = frame.f_globals.get("__name__", "")
    is_relay = module.partition(".")[0] in sys.stdlib_module_names or module.startswith("spores_dask.")
    return not is_relay and is_installed(module, cell.tape.home)


def _instruction(frame: Any) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def _call_method(function: Function, /, *args: Any, **options: Any) -> Any:
    return applied(function, args, options)


def _of_dask(lazy: Lazy, name: str) -> Any:
    cell = lazy._cell
    if name in ("compute", "persist"):
        return getattr(planned(cell, f"`{name}`"), name)
    if name in ("T", "real", "imag"):
        return applied(attribute(name), (lazy,))
    if name == "chunks" and cell.spec.is_sized:
        return cell.spec.layout
    if name == "_meta":
        return cell.spec.meta
    if callable(getattr(Array, name, None)) and name[0] != "_":
        return partial(_call_method, method(name), lazy)
    if not hasattr(Array, name):
        raise AttributeError(f"'Array' object has no attribute {name!r}")
    return getattr(handed(cell), name)


def _with_positions(index: Any, known: Spec, as_lists: bool = False) -> Any:
    """The index with positions for its real masks along an axis, so that the result's shape is known."""
    parts = index if type(index) is tuple else (index,)
    values_of([x._cell for x in parts if type(x) is Lazy and x.dtype == bool and not is_remote(x)])
    if as_lists or (tape := current_tape()) is None or tape.variables or len(parts) > 1:
        parts = tuple([values_of([x._cell])[0] if _is_positions_at_hand(x, as_lists) else x for x in parts])
    if not any(type(part) is np.ndarray and part.ndim == 1 for part in parts):
        return index
    if any(part is ... or (np.ndim(part) > 1 and np.result_type(part).kind == "b") for part in parts):
        return index
    lengths, found = iter(known.shape), []
    for part in parts:
        length = None if part is None else next(lengths, None)
        if type(part) is np.ndarray and part.ndim == 1:
            part = np.flatnonzero(part) if part.dtype == bool and len(part) == length else part
            part = part.tolist() if as_lists else part
        found.append(part)
    return tuple(found) if type(index) is tuple else found[0]


def _is_positions_at_hand(part: Any, of_any_dtype: bool) -> bool:
    return type(part) is Lazy and part._cell.value is not None and (of_any_dtype or part.dtype == bool)


def applied(function: Function, args: tuple[Any, ...], options: dict[str, Any] = _NO_OPTIONS) -> Any:
    """What `function(*args, **options)` gives, where some arguments are lazy arrays."""
    if not options and (made := _if_small(function, args)) is not None:
        return made
    if (made := _recorded(function, args, options)) is not None:
        cell = made._cell
        if cell.spec.shape or cell.node is None or cell.node.is_remote or cell.tape.on_dask:
            return made
        return values_of([cell])[0]  # so a number is always a real one
    is_in_loss = (tape := current_tape()) is not None and tape.variables
    if is_in_loss and (made := on_tables[0](function, args, options)) is not None:
        return made
    return _as_written(function, args, options)


def _if_small(function: Function, args: tuple[Any, ...]) -> Any:
    """The commonest break by a short way: arithmetic on arrays that are at hand, and give a small one. Or None."""
    is_arithmetic = len(args) == function.nin if type(function) is np.ufunc else len(args) < 3 and function in _GIVE_NEW
    if not is_arithmetic or (tape := current_tape()) is None or not tape.least_cells:
        return None
    values, sizes = [], {}
    for arg in args:
        if type(arg) is Lazy and arg._cell.node is None and arg._cell.tape is tape:
            arg = arg._cell.value
        if type(arg) is np.ndarray:
            sizes[arg.shape] = arg.size or tape.least_cells
        elif type(arg) not in NUMBERS:
            return None
        values.append(arg)
    if math.prod(sizes.values()) >= tape.least_cells:
        return None
    return _wrapped(tape, function(*values), {})


def _as_operand(arg: Any) -> Any:
    """A sequence of numbers as the array that NumPy would make of it."""
    if type(arg) not in _SEQUENCES:
        return arg
    kinds: set[type] = set()
    mapped(lambda item: kinds.add(type(item)), list(arg))
    with suppress(ValueError):  # it is ragged
        return np.array(arg) if kinds <= {bool, int, float, *SCALAR_KINDS} else arg
    return arg


def _marked(function: Function, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments, with those numbers marked whose value decides neither the result's type nor an error."""
    specs = [_spec(arg._cell) if type(arg) is Lazy else spec_of(arg) for arg in args if type(arg) not in NUMBERS]
    arrays = [known for known in specs if known is not None]
    if function not in _SCALING and any(known.is_sparse for known in arrays):
        return args
    takes_integers = function not in _POWERS and all(s.dtype.kind == "f" or s.dtype == np.int64 for s in arrays)

    def is_marked(arg: Any) -> bool:
        if type(arg) is int or type(arg) is np.int64:
            return takes_integers and 0 < abs(int(arg)) < 2**31
        return type(arg) in NUMBERS and 0 < abs(arg) < np.inf

    return tuple([Number(arg) if is_marked(arg) else arg for arg in args])


def _recorded(function: Function, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The result as a lazy array, or None if the call has to run as written."""
    if (tape := current_tape()) is None or "out" in options:
        return None
    is_elementwise, kinds = function in ELEMENTWISE or type(function) is np.ufunc, set(map(type, args))
    if not kinds.isdisjoint(_SEQUENCES) and (is_elementwise or function in PRODUCTS or function in _TAKE_LISTS):
        args = tuple(map(_as_operand, args))
    if is_elementwise and not kinds.isdisjoint(NUMBERS):
        args = _marked(function, args)
    try:
        key = key_of(args, options, operands := list[Any]())
    except UnknownArgumentError:
        return None
    specs, is_waiting, has_remote = [], False, False
    for at, operand in enumerate(operands):
        if type(operand) is Lazy and operand._cell.tape is not tape:
            operand = operands[at] = real(operand)
        if type(operand) is Lazy:
            cell = operand._cell
            known = cell.spec if cell.node is not None else spec_of(cell.value)
            if cell.node is not None:
                is_waiting, has_remote = True, has_remote or cell.node.is_remote
        else:
            known = NUMBERS[type(operand.value)] if type(operand) is Number else spec_of(operand)
            has_remote = has_remote or type(operand) is Array
        if known is None:
            return None
        specs.append(known)
    if all(known.is_number for known in specs) or acts_at_once(function.__name__):
        return None
    is_at_hand = not (is_waiting or has_remote)
    if is_at_hand and function is operator.getitem and sum(s.cells for s in specs[1:]) <= tape.least_cells // 16:
        return None
    if is_at_hand and not tape.on_dask and max(s.cells for s in specs) < tape.least_cells // 32:
        return None  # whatever it gives is small
    if (operation := inferred(function, key, tuple(specs), has_remote, tape.on_dask)) is None:
        return None
    if operation.is_same:
        return operands[0] if type(operands[0]) is Lazy else None
    if not (has_remote or operation.result.is_dask):
        if is_at_hand and (operation.is_view or not operation.suits_memory):
            return None
        if not tape.on_dask:
            return _in_memory(tape, operation, operands, is_at_hand)
    with tape.lock:
        return _result(tape, pending(operation, [node_of(tape, x) for x in operands]), operands)  # type: ignore[misc]


def _result(tape: Tape, node: Node, operands: list[Any]) -> Any:
    assert node.operation is not None
    if not node.operation.is_view:
        return waiting_for(tape, node)
    cell = Cell(tape, node.spec, node)
    if len(operands) == 1:
        cell.base = base = operands[0]._cell
        base.views = (*(view for view in base.views if view() is not None), weakref.ref(cell))
    else:
        cell.is_read_only, node.owner = True, weakref.ref(cell)
    return lazy_of(cell)


def _in_memory(tape: Tape, operation: Operation, operands: list[Any], is_at_hand: bool) -> Any:
    """Puts off an operation that NumPy or SciPy could run now, if that may gain and can hide no error."""
    largest = max(operation.result.cells, *(known.cells for known in operation.specs))
    if not operation.suits_memory or (is_at_hand and largest < tape.least_cells):
        return None
    errors: Mapping[str, Any] = np.geterr()
    if not {"ignore", "warn"}.issuperset(errors.values()):
        return None
    if warnings.filters != tape.filters:  # the function's own, which may have ended before a warning is given
        if (action := _action_on(RuntimeWarning)) != "ignore":
            return None
        errors = {"all": action}
    if operation.sorts and any(is_unsorted(x._cell.value if type(x) is Lazy else x) for x in operands):
        return None
    if is_at_hand and operation.spelling is same and not operation.specs[0].is_sparse:  # a copy
        return None
    if operation.function is operator.getitem and len(operands) > 1:
        # Single cells are worth a plan only if that spares building the whole.
        is_large = type(operands[0]) is Lazy and (node := operands[0]._cell.node) is not None and node.is_large
        if not (len(operands) == 2 or is_large) or not _is_in_range(operation, operands):
            return None
    cells = [operand._cell for operand in operands if type(operand) is Lazy and operand._cell.node is not None]
    # A product that reads its own earlier result is in a loop. Cutting there gives each round the same program.
    ripe = [
        cell for cell in cells if operation in cell.node.products and not (cell.node.is_large or cell.spec.is_sparse)
    ]
    values_of(ripe + [cell for cell in cells if cell.node.depth > _MOST_DEPTH and not cell.node.is_large])
    with tape.lock:
        # A matrix that we could not protect from writes is used at once, which is cheaper than a copy.
        is_urgent = operation.is_product and not operation.result.is_sparse
        is_urgent = is_urgent and any(map(_is_foreign_matrix, operands))
        nodes: Any = [lent_leaf(x) if is_urgent and _is_foreign_matrix(x) else node_of(tape, x) for x in operands]
        node = pending(operation, nodes)
        node.errors = errors
        if operation.is_product:
            node.products |= {operation}
        made = _result(tape, node, operands)
        if is_urgent:
            values_of([made._cell])
        return made


def _action_on(category: type[Warning]) -> str:
    """What the filters do with the warnings of a category, unless that depends on their texts or places."""
    for action, text, kind, module, _ in warnings.filters:
        if issubclass(category, kind) and (action != "ignore" or not (text or module)):
            return action
    return "default"


def _is_foreign_matrix(operand: Any) -> bool:
    return type(operand) in SCIPY_KINDS and operand.format != "dia"


def _is_in_range(operation: Operation, operands: list[Any]) -> bool:
    """Whether NumPy would take the positions. They have to be the first parts of the index."""
    index = operation.args[1] if type(operation.args[1]) is tuple else (operation.args[1],)
    if any(part is None or part is ... for part in index):
        return False
    for part, length in zip(index, operation.specs[0].shape, strict=False):
        if type(part) is Slot:
            positions = values_of([x._cell])[0] if type(x := operands[part]) is Lazy else x
            if not 0 <= positions.min() <= positions.max() < length:
                return False
    return True


def _scattered(target: Any, index: Any, values: Any) -> Any:
    """What `np.add.at` adds to the rows of a matrix, as a product with a matrix of ones. None for its other uses."""
    tape, kinds = current_tape(), (Lazy, np.ndarray)
    if tape is None or not all(type(x) in kinds for x in (target, index, values)) or is_remote(index):
        return None
    if any(x.__class__ is not np.ndarray for x in (target, values)) or index.dtype.kind != "i" or index.ndim != 1:
        return None
    if target.ndim != 2 or values.shape != (len(index), target.shape[1]) or not values.dtype == target.dtype == "f8":
        return None
    if values.size <= tape.least_cells or not 0 <= (rows := np.array(index)).min() <= rows.max() < len(target):
        return None
    ones = scipy.sparse.csc_array((np.ones(len(rows)), rows, np.arange(len(rows) + 1)), (len(target), len(rows)))
    return applied(operator.matmul, (lazy_for(tape, ones), values))


def _can_overwrite(target: Any) -> bool:
    """Whether a write to the array can be put off, since nobody has its memory."""
    if type(target) is not Lazy or target._cell.tape is not current_tape():
        return False
    cell = target._cell
    if not (cell.spec.is_dask or cell.spec.kind is np.ndarray):
        return False
    while cell.base is not None:
        cell = cell.base
    _check_writable(cell)
    return cell.value is None


def _check_writable(cell: Cell) -> None:
    if cell.is_read_only:
        raise TracingError(
            "The function writes to an array that shares its memory with another, in a way that cannot be followed on "
            "Dask arrays. Write to a copy."
        )


def _overwrite(cell: Cell, contents: Lazy) -> bool:
    """Gives the cell the contents of a new lazy array. A view passes them on to its base, if it can."""
    if cell.node is None or contents._cell.node is None:  # recording has computed one of them
        return False
    if cell.base is None:
        cell.assign(contents._cell.node)
        return True
    base, operation, made = cell.base, cell.node.operation, None
    if operation.function is attribute("T"):
        made = _recorded(operation.function, (contents,), _NO_OPTIONS)
    elif operation.function in _RESHAPING and base.spec.kind is np.ndarray:
        made = _recorded(np.reshape, (contents, base.spec.shape), _NO_OPTIONS)
    elif operation.function is operator.getitem and cell.node.is_remote:
        whole = lazy_of(Cell(cell.tape, base.spec, base.node))
        made = _recorded(formulas.assigned, (whole, operation.args[1], contents), _NO_OPTIONS)
    return made is not None and _overwrite(base, made)


def _update(function: Function, target: Lazy, other: Any) -> Any:
    """An in-place operator. A Dask array and a number have none, and NumPy takes no sparse or Dask array in place."""
    known, update = target._cell.spec, updating(function)
    is_dasks = type(other) is Array or (type(other) is Lazy and other._cell.spec.is_dask)
    is_scipys = other.__class__ in SCIPY_KINDS and known.kind is np.ndarray and function is not operator.matmul
    if known.is_dask or known.is_scalar or is_scipys or (is_dasks and target._cell.value is None):
        return applied(function, (target, other))
    made = _recorded(update, (target, other), _NO_OPTIONS) if _can_overwrite(target) else None
    if made is not None and made._cell.spec.kind is np.ndarray and _overwrite(target._cell, made):
        return target
    return _as_written(update.updates, (target, other), _NO_OPTIONS)  # type: ignore[attr-defined]


def _as_written(function: Function, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """A break."""
    lazies, others = list[Any](), list[Any]()

    def note(item: Any) -> None:
        if type(item) is Lazy:
            lazies.append(item)
        elif type(item) in ARRAY_KINDS:
            others.append(item)

    mapped(note, (args, options))
    name, cells = function.__name__, [lazy._cell for lazy in lazies]
    on_dask = any(cell.spec.is_dask for cell in cells) or Array in map(type, others)
    if on_dask and function in (operator.setitem, setattr) and not (cells and cells[0].spec.is_dask):
        on_dask = type(args[0]) is Array
    stays = [cell for cell in cells if cell.spec.is_dask or (on_dask and cell.value is None and cell.node.is_remote)]
    local = [cell for cell in cells if cell not in stays]
    found = dict(zip(local, values_of(local, f"`{name}`"), strict=True)) | {cell: handed(cell) for cell in stays}
    names = {cell: (found[cell].name, found[cell].chunks) for cell in stays}
    if "out" in options or not _only_reads(function, args) or _may_sort(function, found.values()):
        for cell in local:
            cell.tape.before_write([found[cell]])
        for cell in _written(function, args, options):
            _check_writable(cell)
            if cell in local and cell.node is not None:  # its Dask array is out of date
                cell.root().fill(cell.root().value)

    def unwrapped(item: Any) -> Any:
        return found[item._cell] if type(item) is Lazy else item

    tape = current_tape()
    with paused():
        result = FASTER.get(function, function)(*mapped(unwrapped, args), **mapped(unwrapped, options))
    for cell in stays:
        if (found[cell].name, found[cell].chunks) != names[cell]:  # it was assigned to
            known = spec_of(found[cell])
            cell.spec = known if cell.spec.is_dask else cell.spec
            cell.assign(cell.tape.leaf(found[cell], known, False))  # type: ignore[arg-type]
    if on_dask or any(cell.tape is not tape for cell in cells) or not _is_transparent(result):
        for cell in local:  # the result may hold on to it
            cell.tape.expose(found[cell])
    if tape is not None and (function is setattr or result is not None):
        for value in others:
            if function is setattr or function not in SPELLINGS or function is operator.getitem:
                tape.expose(value)  # of which the result may be a view
    given = {id(value): value for value in others} | {id(found[lazy._cell]): lazy for lazy in lazies}
    return _wrapped(tape, result, given)


def _only_reads(function: Function, args: tuple[Any, ...]) -> bool:
    if type(function) is np.ufunc:
        return len(args) == function.nin
    if function in SPELLINGS:  # a further argument may be `out`
        return len(args) < 3 or function in ELEMENTWISE or function is np.einsum
    return function.__name__ in _READING or function in (attribute(function.__name__), len)


def _may_sort(function: Function, values: Any) -> bool:
    is_plain_read = function in PRODUCTS or function in (operator.getitem, attribute(function.__name__))
    return not is_plain_read and any(map(is_unsorted, values))


def _written(function: Function, args: tuple[Any, ...], options: dict[str, Any]) -> list[Cell]:
    """The cells that a call is known to write to."""
    name, out = function.__name__, options.get("out", ())
    writes_first = name in ("setitem", "setattr", "at", "fill", "fill_diagonal", "copyto") or function is method("sort")
    writes_first |= name[1:] in ARITHMETIC and name[0] == "i"
    targets = (*(args[:1] if writes_first else ()), *(out if type(out) is tuple else (out,)))
    return [target._cell for target in targets if type(target) is Lazy]


def _is_transparent(result: Any) -> bool:
    """Whether `_wrapped` finds all the memory that a result gives access to."""
    if isinstance(result, tuple | list):
        return all(map(_is_transparent, result[:8]))
    return result is None or type(result) in ARRAY_KINDS or np.isscalar(result) or isinstance(result, np.dtype)


def _wrapped(tape: Tape | None, result: Any, given: dict[int, Any]) -> Any:
    if tape is None:
        return result
    if id(result) in given:
        return given[id(result)]
    if isinstance(result, (tuple, list)) and any(type(item) in ARRAY_KINDS for item in result[:8]):
        items = [_wrapped(tape, item, given) for item in result]
        return items if type(result) is list else tuple.__new__(type(result), items)  # type: ignore[type-var]
    if type(result) is Array:  # which is a constant unless it is made from the arguments
        return waiting_for(tape, node_of(tape, result))  # type: ignore[arg-type]
    if type(result) is np.ndarray and result.size < tape.least_cells // 32 and result.base is None and not tape.on_dask:
        return result
    if (made := lazy_for(tape, result)) is result and type(result) in ARRAY_KINDS:
        tape.expose(result)
    return made


def _converted(function: Function) -> Callable[..., Any]:
    """A special method that Python wants a plain value of."""

    def convert(lazy: Lazy, /, *args: Any) -> Any:
        cell, cause = lazy._cell, f"`{function.__name__}`"
        if cell.spec.is_dask or (function in (repr, str) and cell.tape.variables and is_remote(lazy)):
            is_text = function in (repr, str, format)
            return function(handed(cell) if is_text else planned(cell, cause), *args)
        return function(values_of([cell], cause)[0], *map(real, args))

    return convert


def _operator(function: Function, is_reflected: bool = False) -> Callable[..., Any]:
    if is_reflected:
        return lambda lazy, other: applied(function, (other, lazy))
    return lambda *args: applied(function, args)


def _in_place(function: Function) -> Callable[..., Any]:
    return lambda target, other: _update(function, target, other)


for _name, _function in {**OPERATORS, "matmul": operator.matmul, "divmod": divmod}.items():
    setattr(Lazy, f"__{_name}__", _operator(_function))
    if _name not in (*COMPARISONS, *UNARY):
        setattr(Lazy, f"__r{_name}__", _operator(_function, is_reflected=True))
for _name in ARITHMETIC:
    setattr(Lazy, f"__i{_name}__", _in_place(OPERATORS[_name]))
Lazy.__imatmul__ = _in_place(operator.matmul)  # type: ignore[attr-defined]
for _function in (
    bool,
    int,
    float,
    complex,
    bytes,
    repr,
    str,
    format,
    hash,
    round,
    dir,
    operator.index,
    operator.contains,
):
    setattr(Lazy, f"__{_function.__name__}__", _converted(_function))
