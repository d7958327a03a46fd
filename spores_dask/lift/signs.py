"""Marks the extremes whose factors have the signs that their chain needs (`ir.chains`).

Signs follow from the least and greatest values of the inputs, which are looked up only for a program with such a chain.
The mark is an expectation: a plan that rests on it checks the signs as it runs.
"""

import itertools
import math
from collections.abc import Callable, Sequence

from ..config import settings
from ..ir.chains import SIGNS_HOLD, Chain, chain_of, compared
from ..ir.nodes import Node, Ref
from .pushdown import Selecting
from .statistics import Bounds, Facts

# The functions whose extremes lie where each operand is least, greatest or 0.
_MONOTONE_BY_SIGN = {
    "absolute", "absorbing", "add", "cast", "divide", "exp", "expm1", "fabs", "log", "log10", "log1p", "log2", "mask",
    "maximum", "minimum", "multiply", "negative", "power", "reciprocal", "special.expit", "sqrt", "square", "subtract",
    "tanh", "where",
}  # fmt: skip
_UNBOUNDED = (-math.inf, math.inf)


def marking_signs(e: Selecting, results: Sequence[Ref], facts: Facts) -> list[Ref]:
    if not any(node.op == "fold" for node in e.nodes) or not settings().speculate:
        return list(results)
    program, measured = e.program(results), dict[int, Bounds | None]()
    large, is_compared, made = program.large(e.inputs), compared(program), dict[int, Ref]()

    def of_input(slot: int) -> Bounds | None:
        if slot not in measured:
            name = e.leaves[slot]
            measured[slot] = None if name in e.derived else facts.bounds(e.layers, name)
        return measured[slot]

    for at in program.needed:
        node = e.nodes[at]
        operands = node.on(made).operands
        if operands == node.operands:
            made[at] = Ref(at, tuple(range(len(node.shape))))
        elif node.op == "variable":
            made[at] = e.variable(node.attr, operands[0], dict(enumerate(node.shape)))
        else:
            made[at] = e.like(node, operands)
        chain = None if at in is_compared else chain_of(program, at, large, with_signs=True)
        if chain and chain.signed and _has_signs(e, chain, of_input):
            made[at] = e.map(SIGNS_HOLD, (made[at],), node.dtype)
    return [ref.on(made) for ref in results]


def _has_signs(e: Selecting, chain: Chain, of_input: Callable[[int], Bounds | None]) -> bool:
    found: dict[int, Bounds] = {}
    for at in e.program(chain.signed).needed:
        node = e.nodes[at]
        if node.dtype == "bool":
            found[at] = 0, 1
        elif node.op != "leaf":
            found[at] = _bounds(e, at, found)
        elif (bounds := of_input(node.attr)) is None or any(map(math.isnan, bounds)):
            return False
        else:
            found[at] = bounds
            if chain.operator == "mul" and any(map(math.isinf, bounds)):
                return False
    least, greatest = zip(*(found[ref.node] for ref in chain.signed), strict=True)
    return min(least) >= 0 or (chain.operator == "add" and max(greatest) <= 0)


def _bounds(e: Selecting, at: int, found: dict[int, Bounds]) -> Bounds:
    """The least and the greatest value that a node can have, apart from NaN."""
    node = e.nodes[at]
    if (constant := e.constant(Ref(at))) is not None:
        return _UNBOUNDED if math.isnan(constant) else (constant, constant)
    if node.op == "eye":
        return 0, 1
    if node.op == "sum":
        least, greatest = found[node.operands[0].node]
        return least * math.prod(node.summed), greatest * math.prod(node.summed)
    if node.op in ("copy", "variable") or (node.op == "fold" and node.attr != "multiply"):
        return found[node.operands[0].node]
    if node.op == "take":
        return found[node.operands[1].node]
    if node.op in ("add", "mul", "scale") or (node.op == "map" and node.attr.name in _MONOTONE_BY_SIGN):
        return _elementwise(e, node, found)
    return _UNBOUNDED


def _elementwise(e: Selecting, node: Node, found: dict[int, Bounds]) -> Bounds:
    points = {}
    for ref in node.operands:
        least, greatest = found[ref.node]
        points[ref] = (least, 0, greatest) if least < 0 < greatest else (least, greatest)
    corners = (dict(zip(points, corner, strict=True)) for corner in itertools.product(*points.values()))
    values = [e.number_of(node, [corner[ref] for ref in node.operands]) for corner in corners]
    numbers = [value for value in values if value is not None and not math.isnan(value)]
    is_outside_domain = len(numbers) < len(values) and any(min(along) < 0 for along in points.values())
    if not numbers or (is_outside_domain and node.op == "map") or node.dtype.startswith(("int", "uint")):
        return _UNBOUNDED
    return min(numbers), max(numbers)
