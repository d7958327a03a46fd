"""`Operation`: a call with slots in the place of its arrays. `inferred` finds its result's spec and its spelling.

Nothing of NumPy or SciPy is imitated. The call itself runs on small samples of the types that the plain function has.
That gives the result's type and dtype, shows whether it is a view, and tells which spelling means the same.
"""

import math
import operator
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from dask.array.core import Array

from ..compat.tracers import has_dask_form, is_dasks, package_of
from ..config import suspended
from ..io.arrays import asarray
from ..runtime.chunks import to_numpy
from . import formulas
from .keys import OF_ONE_OPERAND, Slot, from_key
from .specs import Spec, is_unsorted, parts_of, placeholder_for, spec, spec_of
from .spellings import (
    BY_POSITION,
    ELEMENTWISE,
    FASTER,
    INSTEAD,
    JOINING,
    PRODUCTS,
    SPELLINGS,
    WITHOUT_OFFSET,
    Function,
    attribute,
    method,
)
from .trees import mapped

_PLANNED_DTYPES = frozenset(map(np.dtype, ("f8", "f4", "?", "i8", "i4")))
# A plan may add integers in any order, but must not be where one is divided by 0 or raised to a negative power.
_OF_INTEGERS = {"add", "sub", "mul", "multiply", "neg", "abs", "where", "sum", "argmax", "argmin", "T"}
_LOOK_FOR_NAN = {np.isnan, np.isfinite, np.fmax, np.fmin}  # below which a plan would count SciPy's absent entries
_LENGTHS = 0, 1, 2, 3, 5, 7, 11, 13, 17, 19  # of samples. None is a product of others.
_filters = threading.RLock()  # threads that restore the warnings' filters out of turn would leave them changed
_NOTHING = np.dtype([])  # an array of it takes no memory


@dataclass(eq=False, slots=True)
class Operation:
    function: Function  # as it was written
    key: Any  # of its arguments
    args: tuple[Any, ...]
    options: dict[str, Any]
    specs: Sequence[Spec]  # of the operands
    result: Any = None  # its spec
    spelling: Any = None  # the same for Dask arrays
    is_view: bool = False  # of its first operand
    is_same: bool = False  # as its first operand
    suits_memory: bool = False  # may it wait where NumPy or SciPy could run it now?
    is_product: bool = False  # of matrices
    sorts: bool = False  # the entries of a SciPy operand, in place

    def call(self, function: Function, operands: Sequence[Any]) -> Any:
        def fill(item: Any) -> Any:
            return operands[item] if type(item) is Slot else item

        return function(*mapped(fill, self.args), **mapped(fill, self.options))

    def run(self, operands: Sequence[Any]) -> Any:
        """The result. It comes too late to change an operand, whose entries the function may have read since."""
        operands = [x.copy() if is_unsorted(x) else x for x in operands] if self.sorts else operands
        return self.call(FASTER.get(self.function, self.function), operands)

    def on_dask(self, operands: Sequence[Any]) -> Array:
        """The result, from Dask arrays and numbers. Positions may be NumPy's."""
        made, wanted = self.call(self.spelling, operands), self.result
        if wanted.is_dask:
            return made  # type: ignore[no-any-return]
        # A loop may have promoted its state since the operation was recorded.
        is_as_recorded = all(s.is_number or s.dtype == x.dtype for s, x in zip(self.specs, operands, strict=True))
        if made.dtype != wanted.dtype and is_as_recorded:
            made = made.astype(wanted.dtype)
        return _with_axes(made, wanted.shape)


def _with_axes(x: Array, shape: tuple[Any, ...]) -> Array:
    """The array with the axes of length 1 that a matrix keeps, or without those that it has lost."""
    if x.ndim == len(shape):
        return x if x.shape == shape or math.isnan(x.size) else x.reshape(shape)
    x = x[tuple(0 if n == 1 else slice(None) for n in x.shape)] if 1 in x.shape else x
    return x[tuple(None if n == 1 else slice(None) for n in shape)] if 1 in shape else x


@lru_cache(maxsize=16384)
def inferred(function: Function, key: Any, specs: tuple[Spec, ...], is_remote: bool, on_dask: bool) -> Operation | None:
    """The operation with its result and spelling, or None if it has to run as written, which it has if it raises.

    Args:
        function: What is called.
        key: Its arguments and options, from `keys.key_of`.
        specs: Those of its operands.
        is_remote: An operand is not in this process's memory, so that running as written costs much.
        on_dask: What SciPy refuses may have Dask's meaning.
    """
    operation = Operation(function, key, *from_key(key), specs)
    arrays = [known for known in specs if not known.is_number]
    has_dask = is_dasks(function) or any(known.is_dask for known in arrays)
    is_scipys = arrays[0].is_sparse or arrays[0].kind is np.matrix  # which give way to nothing
    is_ours = function in SPELLINGS and package_of(function) == "scipy"
    ways: list[Callable[[Operation], bool]] = []
    if not has_dask or (is_scipys and not is_dasks(function)) or hasattr(function, "updates"):
        ways.append(_by_position if function in BY_POSITION else _by_samples)
    if has_dask or (on_dask and any(known.is_sparse for known in arrays)):
        ways.append(_as_dask if not ways else _if_only_dask_can)
    if is_remote and not has_dask and not is_ours:
        ways.append(_by_agreement)
    with quietly(), suspended():
        if not any(_succeeds(way, operation) for way in ways):
            return None
        if (has_dask or is_remote or on_dask) and not operation.result.is_dask:
            try:
                made = operation.on_dask(_placeholders(operation))
            except Exception:
                return None
            if has_dask:
                operation.result, operation.is_view, operation.is_same = spec_of(made), False, False
    operation.is_product = function in PRODUCTS or operation.spelling is operator.matmul
    return operation


def _succeeds(way: Callable[[Operation], bool], operation: Operation) -> bool:
    try:
        return way(operation)
    except Exception:
        return False


def transposition(known: Spec) -> Operation:
    operation = inferred(attribute("T"), OF_ONE_OPERAND, (known,), False, False)
    assert operation is not None
    return operation


@lru_cache(maxsize=256)
def diagonal_matrix(vector: Spec, matrix: Spec) -> Operation:
    def diags(diagonal: np.ndarray) -> Any:
        return matrix.kind((diagonal[None], [0]), matrix.shape)

    return Operation(diags, None, (Slot(0),), {}, (vector,), matrix, np.diag)


@lru_cache(maxsize=256)
def listing(values: Spec, rows: Spec, columns: Spec, kind: type) -> Operation:
    """A matrix from triplets. Its positions are two matrices that have a 1 for each triplet."""

    def listed(values: np.ndarray, rows: Any, columns: Any) -> Any:
        return kind((values, (rows.indices, columns.indices)), (rows.shape[1], columns.shape[1]), copy=True)

    def spelling(values: Array, rows: Array, columns: Array) -> Any:
        return rows.T @ (values[:, None] * columns)

    result = spec(kind, (rows.shape[1], columns.shape[1]), values.dtype, "C", None)
    return Operation(listed, None, (Slot(0), Slot(1), Slot(2)), {}, (values, rows, columns), result, spelling)


@contextmanager
def quietly() -> Iterator[None]:
    """What samples provoke says nothing of the user's data."""
    with _filters, warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


def _placeholders(operation: Operation) -> list[Any]:
    return [known.kind(2) if known.is_number else placeholder_for(known) for known in operation.specs]


def _as_dask(operation: Operation) -> bool:
    """Gives the operation the meaning that Dask has for it, or a formula of ours if Dask has none."""
    function = operation.function
    own = [function] if has_dask_form(function) else []
    for spelling in (*own, *SPELLINGS.get(function, ())[:1], *filter(None, [INSTEAD.get(function)])):
        if spelling is not function and package_of(function) == "spores_dask" and function not in BY_POSITION:
            break  # a method of SciPy's, which a Dask array lacks
        try:
            made = operation.call(spelling, _placeholders(operation))
        except Exception:
            continue
        if type(made) is Array:
            operation.spelling, operation.result = spelling, spec_of(made)
            return True
    return False


def _if_only_dask_can(operation: Operation) -> bool:
    """A program with `X + 1` or `np.exp(X)` for a SciPy X was written for Dask arrays."""
    if operation.function not in BY_POSITION:
        samples = _samples(operation.specs, {})
        try:
            made = operation.call(operation.function, samples)
            # Most of NumPy takes a SciPy array for one object. That gives no number, or for `norm` a meaningless one.
            is_refused = getattr(made, "dtype", None) == np.dtype(object) or operation.function is np.linalg.norm
        except Exception:
            is_refused = True
        return is_refused and _as_dask(operation)
    return False


def _samples(specs: Sequence[Spec], sizes: dict[Any, int], definite: bool = False) -> list[Any]:
    """Small values of these specs. Only equal lengths stay equal, and `sizes` is told which is which."""
    sizes |= {0: 0, 1: 1}
    samples = []
    for at, known in enumerate(specs):
        shape = [sizes.setdefault(None if math.isnan(n) else n, _LENGTHS[len(sizes)]) for n in known.shape]
        numbers = np.arange(at, at + math.prod(shape))
        cells: Any = (numbers % 3 > 0 if known.dtype == bool else numbers**2 % 7 + 1).reshape(shape)
        if definite and len(shape) > 1 and shape[-1] == shape[-2]:
            cells = cells + cells.swapaxes(-1, -2) + 99 * np.eye(shape[-1])
        cells = (cells * (1 + 1j) if known.dtype.kind == "c" else cells).astype(known.dtype, order="C")
        if known.is_number:
            samples.append(known.kind(2))
        elif known.is_sparse:
            cells[:1, :1] = 0
            samples.append(known.kind(cells))
        else:
            cells = np.asfortranarray(cells) if known.layout == "F" else np.asarray(cells)
            samples.append(cells[()] if known.is_scalar else cells.view(np.ndarray if known.is_dask else known.kind))
    return samples


def _agrees(operation: Operation, spelling: Function, samples: list[Any], expected: Any, on_dask: bool) -> bool:
    operands = [x if known.is_number else to_numpy(x) for x, known in zip(samples, operation.specs, strict=True)]
    try:
        if on_dask:
            # Some of Dask's functions are exact only within a chunk. Its solvers need square ones.
            chunks = -1 if getattr(spelling, "__module__", "") in ("numpy.linalg", formulas.__name__) else 2
            operands = [asarray(x, chunks) if type(x) is np.ndarray else x for x in operands]
        found = operation.call(spelling, operands)
        found = np.asarray(found.compute(scheduler="sync") if isinstance(found, Array) else found)
    except Exception:
        return False
    expected = to_numpy(expected)
    if found.squeeze().shape != expected.squeeze().shape:
        return False
    return np.allclose(found.astype(expected.dtype).ravel(), expected.ravel(), 1e-4, equal_nan=True)


def _by_samples(operation: Operation) -> bool:
    """Infers an operation whose result has only axes that its operands have, or that joins them."""
    function, specs = operation.function, operation.specs
    is_ufunc = isinstance(function, np.ufunc) and function.nout == 1 and len(operation.args) == function.nin
    spellings = SPELLINGS.get(function, (function,) if is_ufunc else ())
    if (
        not spellings
        or operation.options.keys() & {"out", "where", "order", "casting"}
        or not all(s.cells for s in specs)
    ):
        return False
    if function in WITHOUT_OFFSET and (len(operation.args) > 1 or operation.options.keys() - {"format"}):
        return False
    if _gives_operands_by_position(operation) or ("dtype" in operation.options and function is not method("astype")):
        return False
    sizes: dict[Any, int] = {}
    samples = _samples(specs, sizes)
    made = operation.call(function, samples)
    if (small := spec_of(made)) is None:
        return False
    lengths = {short: math.nan if length is None else length for length, short in sizes.items()}
    if function in JOINING:
        shape = operation.call(spellings[0], _placeholders(operation)).shape
    else:
        shape = tuple(lengths[n] for n in small.shape)
    operation.result = spec(small.kind, shape, small.dtype, small.layout, None)
    operation.is_same = made is samples[0] and not small.is_scalar
    operation.is_view = any(np.may_share_memory(a, b) for a in parts_of(made)[:1] for b in parts_of(samples[0]))
    if operation.is_view and (len(specs) > 1 or specs[0].layout == "S"):
        operation.result = spec(small.kind, operation.result.shape, small.dtype, "S", None)
    # Our own formulas need Dask arrays. For the rest, a graph is spared until there is something to plan.
    agreeing = (
        s for s in spellings if _agrees(operation, s, samples, made, getattr(s, "__module__", "") == formulas.__name__)
    )
    operation.spelling = next(agreeing, None)
    operation.suits_memory, operation.sorts = _suits_memory(operation), _sorts(operation, samples)
    return operation.spelling is not None


def _sorts(operation: Operation, samples: list[Any]) -> bool:
    """Tries it on samples that list each entry twice."""
    doubled = {}
    for at, (known, x) in enumerate(zip(operation.specs, samples, strict=True)):
        if known.is_sparse and x.format == "coo":
            doubled[at] = known.kind((x.data.repeat(2), (x.row.repeat(2), x.col.repeat(2))), x.shape)
        elif known.is_sparse and x.format != "dia":
            doubled[at] = known.kind((x.data.repeat(2), x.indices.repeat(2), 2 * x.indptr), x.shape)
    if doubled:
        operation.call(operation.function, [doubled.get(at, x) for at, x in enumerate(samples)])
    return any(x.nnz < 2 * samples[at].nnz or not x.nnz for at, x in doubled.items())


def _gives_operands_by_position(operation: Operation) -> bool:
    """Whether an array or a dtype is given past the arguments that NumPy and Dask order alike. It may be `out`."""
    function = operation.function
    if function is np.einsum or package_of(function) == "scipy":
        return False
    further = operation.args[3 if function in ELEMENTWISE or function in (np.linalg.norm, np.tensordot) else 2 :]
    return any(not isinstance(arg, int | None) or type(arg) is Slot for arg in further)


def _suits_memory(operation: Operation) -> bool:
    function, result = operation.function, operation.result
    if function in _LOOK_FOR_NAN or not {result.dtype, *(s.dtype for s in operation.specs)} <= _PLANNED_DTYPES:
        return False
    if function.__name__ in ("truediv", "divide") and operation.specs[-1].is_sparse:  # whose absent cells give NaN
        return False
    if result.is_sparse and function in (operator.add, operator.sub):  # a kernel would merge them at each use
        return False
    if result.dtype.kind == "b":
        return operation.spelling not in (operator.matmul, np.matmul, np.dot, np.einsum, np.tensordot)
    return result.dtype.kind == "f" or function.__name__ in _OF_INTEGERS


def _by_position(operation: Operation) -> bool:
    """Infers indexing, assigning and reshaping, on an array of the full shape whose cells take no memory."""
    function, (first, *others) = operation.function, operation.specs
    if first.is_sparse or not first.cells or operation.options or type(operation.args[0]) is not Slot:
        return False
    operation.spelling = SPELLINGS[function][0]
    hollow = np.empty(first.shape, _NOTHING).view(np.matrix if first.kind is np.matrix else np.ndarray)
    if function is formulas.assigned:
        if len(others) != (type(operation.args[2]) is Slot):  # an array in the index
            return False
        hollow[operation.args[1]] = np.empty(others[0].shape if others else (), _NOTHING)
        operation.result = first
        return first.kind is np.ndarray and (first.dtype.kind == "f" or not others)
    if any(known.dtype == bool for known in others):  # the count of its cells is not known yet
        shape = operation.call(operator.getitem, _placeholders(operation)).shape
        operation.result = spec(np.ndarray, shape, first.dtype, "C", None)
        return first.kind is np.ndarray and len(others) == 1 and function is operator.getitem
    made = operation.call(function, [hollow, *(np.broadcast_to(np.zeros((), s.dtype), s.shape) for s in others)])
    if not made.size or (others and (first.kind is np.matrix or function is not operator.getitem)):
        return False
    operation.is_view = (
        isinstance(made, np.ndarray) and not any(known.shape for known in others) and not first.is_scalar
    )
    layout = "C"
    if function is operator.getitem:
        layout = (
            "C"
            if not operation.is_view
            else first.layout
            if made.size == first.cells and _keeps_order(operation)
            else "S"
        )
        operation.suits_memory = operation.is_view or (bool(others) and all(s.dtype.kind in "iu" for s in others))
    elif any(isinstance(arg, str) for arg in operation.args):  # an order
        return False
    else:
        # Whether NumPy copies depends on strides that we do not follow.
        is_copy = function is method("flatten")
        operation.is_view &= first.layout == "C" and not is_copy
        is_kept = operation.is_view or is_copy
        operation.suits_memory = (
            is_kept and function is not np.broadcast_to and made.squeeze().shape == hollow.squeeze().shape
        )
    operation.suits_memory &= first.dtype in _PLANNED_DTYPES
    kind = type(made) if isinstance(made, np.ndarray) else first.dtype.type
    operation.result = spec(kind, made.shape, first.dtype, layout, None)
    return True


def _keeps_order(operation: Operation) -> bool:
    parts = operation.args[1] if type(operation.args[1]) is tuple else (operation.args[1],)
    return all(not isinstance(part, slice) or part.step in (None, 1) for part in parts)


def _by_agreement(operation: Operation) -> bool:
    """Infers any other of NumPy's functions from Dask's form of it, if the two agree on samples."""
    function, specs = operation.function, operation.specs
    spelling = INSTEAD.get(function, function)
    if any(s.is_sparse or s.kind is np.matrix for s in specs) or function in BY_POSITION or "out" in operation.options:
        return False
    if not has_dask_form(spelling) or (function in SPELLINGS and _gives_operands_by_position(operation)):
        return False
    lazy = operation.call(spelling, _placeholders(operation))
    if type(lazy) is not Array or math.isnan(lazy.size):
        return False
    kind, dtype = np.ndarray if lazy.ndim else lazy.dtype.type, lazy.dtype
    if function not in INSTEAD:
        # Integer arguments may name sizes or positions that the samples lack. Then NumPy alone can tell.
        samples = _samples(specs, {}, definite=getattr(function, "__module__", "") == "numpy.linalg")
        made = operation.call(function, samples)
        if spec_of(made) is None or made.ndim != lazy.ndim or not _agrees(operation, spelling, samples, made, True):
            return False
        kind, dtype = type(made), made.dtype
        operation.is_view = any(np.may_share_memory(made, sample) for sample in samples[:1])
    operation.spelling, operation.result = (
        spelling,
        spec(kind, lazy.shape, dtype, "S" if operation.is_view else "C", None),
    )
    return True
