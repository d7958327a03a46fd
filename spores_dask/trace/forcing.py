"""Gives cells what a line needs that cannot be put off: their values, or Dask arrays that stand for them."""

import operator
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from dask.array.core import Array
from dask.utils import format_bytes

from ..api.compute import compute
from ..exceptions import OptimizerWarning, TracingError
from .keys import OF_ONE_OPERAND, OF_TWO_POSITIONS
from .operations import inferred
from .programs import VAST_CELLS, as_dask, as_spec
from .reach import is_installed
from .specs import Spec, spec_of
from .spellings import Function, attribute
from .tape import Cell, Node, Tape, in_order, paused, pending

_REPORTED_CELLS = 2**23
_MOST_PASSES = 2  # a large or sparse value that more plans have needed is kept
NEEDS_VALUE = (
    "The loss needs the value of an argument that it is differentiated by, as `if`, `float()`, `np.asarray` and "
    "functions that Dask lacks do. Write that step in array algebra, with `where` for a branch."
)


def values_of(cells: Sequence[Cell], cause: str = "") -> list[Any]:
    """The real arrays. With a `cause`, a warning reports any that is large."""
    for cell in cells:
        cell.tape.has_looked = True
    if waiting := [cell for cell in cells if cell.value is None]:
        for tape in {cell.tape for cell in waiting}:
            with tape.lock, paused():
                _force(tape, [cell for cell in waiting if cell.tape is tape], cause)
    return list(map(_value, cells))


def _value(cell: Cell) -> Any:
    if cell.value is not None or cell.base is None:
        return cell.value
    return cell.node.operation.run([_value(cell.base)])  # its base has a node too, which is kept


def _force(tape: Tape, cells: Sequence[Cell], cause: str) -> None:
    roots = [root for root in dict.fromkeys(cell.root() for cell in cells) if root.value is None]
    remote = [root for root in roots if root.node.is_remote]
    check_variables(tape, [root.node for root in remote], cause)
    for node in (root.node for root in roots):
        if cause and node.is_large and node.spec.cells >= _REPORTED_CELLS:
            _report(tape, node, cause)
    for root in remote:
        if root.spec.is_sparse:
            root.fill(_by_scipy(tape, root.node, root.spec, {}))
    if remote := [root for root in remote if root.value is None]:
        for root, value in zip(remote, compute(*tape.programs.lazily([x.node for x in remote], tape)), strict=True):
            root.fill(as_spec(value, root.spec))
    if local := [root.node for root in roots if root.value is None]:
        _compute(tape, local)


def check_variables(tape: Tape, nodes: Sequence[Node], cause: str) -> None:
    if tape.variables and not tape.variables.keys().isdisjoint(in_order(nodes)):
        tape.has_broken_gradient = True
        raise TracingError(f"{NEEDS_VALUE} Here {cause} asks for it." if cause else NEEDS_VALUE)


def _compute(tape: Tape, targets: list[Node]) -> None:
    """Also keeps what the function may ask for next, unless that is cheaper to compute again than to hold."""
    named = [node for node in in_order(targets) if node.operation and node.cell and node not in targets]
    for node in named:
        node.passes += 1
    again = [node for node in named if node.passes > _MOST_PASSES]
    for node in (*again, *targets):
        if node.spec.is_sparse:
            _by_scipy(tape, node, node.spec, {})
    kept = [
        x for x in named if not x.spec.is_sparse and (not x.is_large or (x in again and x.spec.cells <= VAST_CELLS))
    ]
    if outputs := [node for node in (*targets, *kept) if node.operation]:
        tape.programs.values(outputs, tape)


def _by_scipy(tape: Tape, node: Node, wanted: Spec, known: dict[Node, Any]) -> Any:
    """A node's value. Only SciPy knows in which order it lists a result's entries, and which zeros it stores, so it
    runs the sparse operations. Plans give it their dense operands."""
    if node in known or not (node.operation or node.is_remote):
        return known.get(node, node.value)
    if node.spec.is_sparse and (operation := node.operation):
        if (value := _at_entries(tape, node, known)) is None:
            operands = [_by_scipy(tape, *pair, known) for pair in zip(node.operands, operation.specs, strict=True)]
            with np.errstate(**node.errors or {}):
                value = operation.run(operands)
        if not node.is_remote:
            tape.settle(node, value)
    elif node.is_remote:
        value = as_spec(compute(*tape.programs.lazily([node], tape))[0], wanted)
    else:
        _compute(tape, [node])
        value = node.value
    known[node] = value
    return value


def _at_entries(tape: Tape, node: Node, known: dict[Node, Any]) -> Any:
    """A matrix times or over a large dense array, which is computed at the matrix's entries only. Otherwise None."""
    operation: Any = node.operation
    if len(node.operands) != 2 or operation.spelling not in (operator.mul, operator.truediv):
        return None
    at = int(operation.specs[1].is_sparse)
    matrix, dense = node.operands[at], node.operands[1 - at]
    if not (dense.operation and dense.is_large and dense.spec.shape == matrix.spec.shape):
        return None
    ones = np.broadcast_to(np.ones((), node.spec.dtype), node.spec.shape)
    value = _by_scipy(tape, matrix, operation.specs[at], known).multiply(ones)
    has_own_kind = type(value) is node.spec.kind
    if not has_own_kind or value.format != "coo" or not value.nnz:
        return None
    if dense.spec.kind is np.matrix:
        dense = _applied(attribute("A"), OF_ONE_OPERAND, [dense])
    positions = [Node(spec_of(along), along, is_constant=True, is_private=True) for along in value.coords]  # type: ignore[arg-type]
    cells = _applied(operator.getitem, OF_TWO_POSITIONS, [dense, *positions])
    factors = _by_scipy(tape, cells, cells.spec, known)
    with np.errstate(**node.errors or {}):
        value.data = operation.spelling(value.data, factors).astype(node.spec.dtype, copy=False)
    return value


def _applied(function: Function, key: Any, operands: list[Node]) -> Node:
    operation = inferred(function, key, tuple(x.spec for x in operands), False, False)
    assert operation is not None
    return pending(operation, operands)


def _report(tape: Tape, node: Node, cause: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back and is_installed(frame.f_globals.get("__name__", ""), tape.home):
        frame, level = frame.f_back, level + 1
    size = format_bytes(int(node.spec.cells) * node.spec.dtype.itemsize)
    warnings.warn(
        f"This line makes spores_dask.function build a dense array of shape {node.spec.shape} ({size}), since {cause} "
        "needs its values. Reduce, index or multiply it first. Its own operators and methods, `.A` for a matrix, and "
        "NumPy's ufuncs and reductions keep it unbuilt, whereas `np.asarray`, `np.array` and other libraries do not.",
        OptimizerWarning,
        stacklevel=level,
    )


def handed(cell: Cell) -> Array:
    """The cell as a Dask array. The variables of a running loss have no values in it, so that the loss cannot compute
    one and hide it from the derivative."""
    tape = cell.tape
    with tape.lock, paused():
        for node in in_order([cell.node]) if tape.variables else ():
            if node in tape.variables and node.array is None:
                node.array = tape.variables[node](as_dask(node.operands[0]))
        tape.is_needed = tape.has_looked = True
        return as_dask(cell.node)


def planned(cell: Cell, cause: str) -> Array:
    """The cell as a Dask array that is planned."""
    check_variables(cell.tape, [cell.node], cause)
    with cell.tape.lock, paused():
        cell.tape.has_looked = True
        return cell.tape.programs.lazily([cell.node], cell.tape)[0]  # type: ignore[no-any-return]
