"""Keeps the search from laws of the real numbers that fail for the inf and NaN of the data.

Sums do not distribute over inf: `(2 - 1) * inf` is inf, but `2 * inf - 1 * inf` is NaN. So where inf reaches, each
operand is *sealed* in a cast, which the search cannot look into. A large dense difference is left open, because a sum
that is multiplied out computes its cells that are not finite again, as written.

`x - x` is not 0 for inf or NaN. So where they reach both terms, one is multiplied by a 1 that the search does not know.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter

from ..ir.inputs import Input
from ..ir.nodes import FLOAT, Node, Program, Ref
from .expressions import Expressions


def keeping_non_finite(e: Expressions, results: Sequence[Ref]) -> list[Ref]:
    program = e.program(results)
    with_inf, with_nan = (reached(program, e.inputs, attrgetter(kind)) for kind in ("has_inf", "has_nan"))
    large, made, left_open = program.large(e.inputs), dict[int, Ref](), set[int]()
    for at in program.needed:
        node = e.nodes[at]
        sources, operands = {ref.node for ref in node.operands}, [ref.on(made) for ref in node.operands]
        if at in with_inf and node.is_algebraic:
            is_difference = node.op == "add" and at in large and e.fill_value(at).value != 0
            if is_difference or (node.op != "sum" and sources & left_open):
                left_open.add(at)
            elif not (sources & left_open or _is_contraction(e, node)):
                operands = [_sealed(e, ref) for ref in operands]
        if node.op == "add" and node.is_algebraic and (sources <= with_inf or sources <= with_nan):
            smaller, larger = sorted(operands, key=lambda ref: (e.nodes[ref.node].size, e.nodes[ref.node].summed))
            operands = [e.mul(e.scalar(1, FLOAT), smaller), larger]
        if tuple(operands) == node.operands:
            made[at] = Ref(at, tuple(range(len(node.shape))))
        elif node.op == "variable":
            made[at] = e.variable(node.attr, operands[0], dict(enumerate(node.shape)))
        else:
            made[at] = e.like(node, operands)
    return [ref.on(made) for ref in results]


def reached(program: Program, inputs: Sequence[Input], is_source: Callable[[Input], bool]) -> set[int]:
    """Some leaves, and the floats that are made from them."""
    found = set[int]()
    for at, node in enumerate(program.nodes):
        if node.op == "leaf" and is_source(inputs[node.attr]):
            found.add(at)
        if "float" in node.dtype and any(ref.node in found for ref in node.operands):
            found.add(at)
    return found


def _is_contraction(e: Expressions, node: Node) -> bool:
    """Whether it sums a product of which no factor can be taken out of the sum."""
    body = node.operands[0]
    if node.op != "sum" or e.nodes[body.node].op != "mul":
        return False
    return all(node.over.keys() <= {*ref.relabel(body.labels).labels} for ref in e.nodes[body.node].operands)


def _sealed(e: Expressions, ref: Ref) -> Ref:
    node = e.nodes[ref.node]
    return e.function("cast", (ref,), (FLOAT,), FLOAT) if node.is_algebraic and node.operands else ref
