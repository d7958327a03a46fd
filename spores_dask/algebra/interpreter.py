"""A program as it is written, one NumPy operation for each node, on dense arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..runtime.functions import apply
from .ir import Node, Program, Ref, reachable


def interpret(
    program: Program, leaves: Sequence[np.ndarray], scalars: Sequence[Any], sparse: Sequence[bool]
) -> list[np.ndarray]:
    """The outputs' values, with their nodes' own axes. A zero that comes of a sparse leaf absorbs inf and NaN."""
    values: dict[int, np.ndarray] = {}
    absent: set[int] = set()
    with np.errstate(all="ignore"):
        for at in reachable(program.nodes, (ref.node for ref in program.outputs)):
            node = program.nodes[at]
            rank = len(node.shape) + len(node.summed)
            operands = [_spread(values[ref.node], ref, rank) for ref in node.operands]
            value = np.asarray(_evaluate(node, operands, leaves, scalars), node.dtype)
            zeros = [operand == 0 for operand, ref in zip(operands, node.operands, strict=True) if ref.node in absent]
            for zero in zeros if node.op == "mul" else ():
                value = np.where(zero, value.dtype.type(0), value)
            if node.op == "eye" or (node.op == "leaf" and sparse[node.attr]) or (zeros and node.op != "sum"):
                absent.add(at)
            values[at] = value
    return [values[ref.node] for ref in program.outputs]


def _spread(value: np.ndarray, ref: Ref, rank: int) -> np.ndarray:
    labels = sorted(set(ref.labels))
    return np.expand_dims(np.einsum(value, list(ref.labels), labels), tuple(n for n in range(rank) if n not in labels))


def _evaluate(node: Node, operands: list[np.ndarray], leaves: Sequence[np.ndarray], scalars: Sequence[Any]) -> Any:
    match node.op:
        case "leaf" | "scalar":
            return (leaves if node.op == "leaf" else scalars)[node.attr]
        case "const":
            return float(node.attr)
        case "eye":
            return np.eye(node.shape[0])
        case "map":
            return apply(node.attr.name, node.attr.dtypes, node.dtype, operands)
    first, *others = (operand.astype(node.dtype) for operand in operands)
    match node.op:
        case "sum":
            return first.sum(tuple(range(len(node.shape), first.ndim)))
        case "scale":
            return (
                first * node.attr.numerator / node.attr.denominator
                if node.attr.denominator > 1
                else first * int(node.attr)
            )
        case "add":
            return first + others[0]
    return first * others[0] if others else first
