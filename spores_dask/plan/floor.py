"""The *floor* of a program: the price of reading its inputs, below which no plan goes unless an input cancels."""

from collections.abc import Sequence

from ..cost.operators import Rates
from ..ir.inputs import Input
from ..ir.loops import ITERATIONS, Loop
from ..ir.nodes import Node, Program


def floor_of(program: Program, inputs: Sequence[Input], rates: Rates, loop: Loop | None) -> float:
    nodes = [program.nodes[at] for at in program.needed]
    if any(node.op in ("eye", "copy") for node in nodes):
        return 0.0  # a plan may read only a diagonal
    operands = (program.nodes[ref.node] for node in nodes for ref in node.operands)
    read = {node.attr: inputs[node.attr] for node in operands if node.op == "leaf"}

    def visiting(entries: int) -> float:
        return rates.traverse(entries, 1) + rates.visit(entries, 0, False, 0)

    def summing(cells: int) -> float:
        return rates.dense(Node("sum", (), (), (cells,)), cells)

    def share(slot: int) -> float:
        return 1 / ITERATIONS if loop and slot in loop.constant else 1

    # Beside a pattern, a dense input may be read at its entries only. And one operator reads several at once.
    if any(leaf.sparse for leaf in read.values()) or any(node.op == "one_hot" for node in nodes):
        matrices = {slot: leaf for slot, leaf in read.items() if leaf.sparse and len(leaf.shape) > 1}
        return sum((visiting(leaf.stored) - visiting(0)) * share(slot) for slot, leaf in matrices.items())
    return max(((summing(leaf.stored) - summing(0)) * share(slot) for slot, leaf in read.items()), default=0.0)
