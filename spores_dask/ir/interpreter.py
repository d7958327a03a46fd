"""A program as it is written, one NumPy operation for each node, on dense arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .functions import apply
from .inputs import Input
from .nodes import Node, Program, Ref, UnknownOperatorError
from .zeros import has_absent_cells


def interpret(
    program: Program, inputs: Sequence[Input], leaves: Sequence[np.ndarray], scalars: Sequence[Any]
) -> list[np.ndarray]:
    """The outputs' values, with their nodes' own axes. An absent cell absorbs inf and NaN."""
    values, sparse = dict[int, np.ndarray](), dict[int, bool]()
    with np.errstate(all="ignore"):
        for at in program.needed:
            node = program.nodes[at]
            operands = [_spread(values[ref.node], ref, len(node.sizes)) for ref in node.operands]
            value = evaluate(node, operands, leaves, scalars)
            for n in node.attr.function.absorbs if node.op == "map" else (0, 1) * (node.op == "mul"):
                if sparse[node.operands[n].node]:
                    value = np.where(operands[n] == 0, value.dtype.type(0), value)
            values[at] = value
            sparse[at] = not node.summed and has_absent_cells(node, [sparse[r.node] for r in node.operands], inputs)
    return [values[ref.node] for ref in program.outputs]


def _spread(value: np.ndarray, ref: Ref, rank: int) -> np.ndarray:
    labels = sorted(set(ref.labels))
    return np.expand_dims(np.einsum(value, list(ref.labels), labels), tuple(n for n in range(rank) if n not in labels))


def evaluate(node: Node, operands: list[np.ndarray], leaves: Sequence[Any], scalars: Sequence[Any]) -> np.ndarray:
    """One node, on operands that have an axis for each of its labels."""
    if node.op == "map":
        return apply(node.attr, node.dtype, operands)
    typed = [operand.astype(node.dtype) for operand in operands]
    match node.op:
        case "leaf" | "scalar":
            value = (leaves if node.op == "leaf" else scalars)[node.attr]
        case "const":
            value = float(node.attr)
        case "eye":
            value = np.eye(node.shape[0])
        case "copy":
            value = typed[0]
        case "sum":
            value = typed[0].sum(tuple(range(len(node.shape), len(node.sizes))))
        case "scale":
            value = typed[0] * node.attr.numerator
            value = value / node.attr.denominator if node.attr.denominator > 1 else value
        case "add":
            value = typed[0] + typed[1]
        case "mul":
            value = typed[0] * typed[1]
        case _:
            raise UnknownOperatorError(node, "the interpreter")
    return np.asarray(value, node.dtype)
