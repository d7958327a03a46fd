"""Divides by an outer product factor by factor, so that sums can move past each."""

from collections.abc import Sequence

from ..algebra.density import densities
from ..algebra.inputs import Input
from ..algebra.ir import FLOAT, RECIPROCAL, Builder, Program, Ref, reachable
from .backgrounds import Rewritten


def split_reciprocals(program: Program, inputs: Sequence[Input]) -> Rewritten:
    builder, values, density = Builder(), dict[int, Ref](), densities(program, inputs)

    def reciprocal(value: Ref) -> Ref:
        node = builder.nodes[value.node]
        if node.op == "mul" and node.dtype == FLOAT and all(len(a.labels) < len(node.shape) for a in node.operands):
            return builder.mul(*(reciprocal(factor.relabel(value.labels)) for factor in node.operands))  # type: ignore[call-arg, arg-type]
        return builder.map(RECIPROCAL, (value,))

    for at in reachable(program.nodes, (ref.node for ref in program.outputs)):
        node = program.nodes[at]
        operands = [values[ref.node].relabel(ref.labels) for ref in node.operands]
        divides = node.attr == RECIPROCAL and density[node.operands[0].node] == 1
        values[at] = reciprocal(operands[0]) if divides else builder.like(node, operands)
    outputs = tuple(values[ref.node].relabel(ref.labels) for ref in program.outputs)
    return Rewritten(Program(tuple(builder.nodes), outputs), values)
