"""Estimates of how full each node of a program is, and which nodes are too large to want."""

import math
from collections.abc import Sequence

from .inputs import Input
from .ir import Node, Program

SPARSE_BELOW = 0.5


def densities(program: Program, inputs: Sequence[Input]) -> list[float]:
    """The paper's sparsity invariant: the share of each node's cells that may be non-zero."""
    found: list[float] = []
    for node in program.nodes:
        found.append(min(1.0, _density(node, [found[ref.node] for ref in node.operands], inputs)))
    return found


def _density(node: Node, operands: list[float], inputs: Sequence[Input]) -> float:
    match node.op:
        case "leaf":
            return inputs[node.attr].stored / node.size
        case "eye":
            return 1 / max(node.shape)
        case "add":
            return sum(operands)
        case "sum":
            return operands[0] * math.prod(node.summed)
        case "map":
            return min((sum(operands[n] for n in zeros) for zeros in node.attr.zero_when), default=1.0)
    return min(operands, default=1.0)


def large_nodes(program: Program, inputs: Sequence[Input]) -> set[int]:
    least = least_large(inputs)
    return {at for at, node in enumerate(program.nodes) if len(node.shape) > 1 and node.size >= least}


def least_large(inputs: Sequence[Input]) -> int:
    """A matrix or tensor is *large* if, dense, it would be bigger than any input is, or have its biggest shape."""
    biggest = max((leaf.stored for leaf in inputs), default=0)
    return min(biggest + 1, max((math.prod(leaf.shape) for leaf in inputs), default=0))
