"""Finds where a plan could differ from NumPy and SciPy by more than rounding, which takes an inf or a NaN.

A plan takes an absent entry times anything for 0, and cancels equal terms. So its values count only if they are finite,
and so are its inputs and all factors that meet zeros which come from absent entries.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from dask.array.core import Array

from ..runtime.chunks import is_sparse
from .tape import Node

# These give finite results for finite operands that are not huge.
_TAME = {"add", "sub", "subtract", "mul", "multiply", "neg", "negative", "abs", "absolute", "square", "matmul", "dot"}
_TAME |= {"einsum", "outer", "tensordot", "sum", "mean", "max", "min", "maximum", "minimum", "clip", "where", "expit"}
_TAME |= {"tanh", "sign", "toarray", "todense", "tocsr", "tocsc", "copy", "astype", "getitem", "softmax", "filled"}
_TAME |= {"diags", "diags_array", "diag", "hstack", "vstack"}
_MULTIPLYING = {"mul", "multiply", "matmul", "dot", "einsum", "outer", "tensordot", "vdot"}


def hazards(nodes: Sequence[Node], arrays: dict[Node, Any]) -> list[Array]:
    """Sums that have to be finite. `arrays` has each node as a Dask array."""
    hollow, wild, sums = set[Node](), set[Node](), dict[Any, Array]()  # which may have such zeros, and inf or NaN
    for node in nodes:
        operation, operands = node.operation, node.operands
        if node.spec.is_sparse or not hollow.isdisjoint(operands):
            hollow.add(node)
        if operation is None:
            continue
        name, last = operation.function.__name__, operands[-1]
        divides = name in ("truediv", "divide") and not last.spec.is_number
        is_whole_power = name in ("pow", "power") and len(operands) == 1 and operation.args[1] in (1, 2, 3, 4)
        is_tame = name in _TAME or operation.is_view or is_whole_power or (name == "truediv" and last.spec.is_number)
        has_odd_constant = any(isinstance(arg, float) and not np.isfinite(arg) for arg in operation.args)
        if node.spec.dtype.kind == "f" and (not is_tame or has_odd_constant or not wild.isdisjoint(operands)):
            wild.add(node)
        zeros = [x for x in operands if x in hollow and not x.spec.is_sparse]  # SciPy skips absent entries too
        if divides and operands[0] in zeros and len(operands) > 1:
            sums["inverse", last] = (1 / arrays[last]).sum()
        elif zeros and (has_odd_constant or (name == "truediv" and len(operands) == 1 and operation.args[1] == 0)):
            sums["odd", node] = arrays[node].sum() + np.nan
        elif name in _MULTIPLYING:
            sums |= {x: arrays[x].sum() for x in operands if x in wild and any(other is not x for other in zeros)}
    return list(sums.values())


def checked_leaves(nodes: Sequence[Node]) -> list[Node]:
    """The leaves that have to be finite. A sparse one that is only a factor of matrix products passes any NaN on."""
    skipped = {node for node in nodes if node.spec.is_sparse}
    for node in reversed(nodes):
        if (operation := node.operation) is None:
            continue
        if not (operation.is_product and not node.spec.is_sparse) and not (operation.is_view and node in skipped):
            skipped.difference_update(node.operands)
    return [node for node in nodes if node.operation is None and node not in skipped and not node.spec.is_number]


def is_finite(value: Any) -> bool:
    """Whether the value holds neither inf nor NaN. One whose sum overflows counts as if it did."""
    cells = value.data if is_sparse(value) else np.asarray(value)
    with np.errstate(all="ignore"):
        is_filled = np.isfinite(getattr(value, "fill_value", 0))
        return cells.dtype.kind != "f" or bool(is_filled and np.isfinite(np.einsum(cells, range(cells.ndim), [])))
