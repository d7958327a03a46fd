"""Skips NaN in a large product of small arrays by skipping it in those, which leaves algebra to multiply out.

The NaN of inf - inf is not foreseen. It stays in the result, where the cancellation check finds it.
"""

from functools import reduce
from typing import TYPE_CHECKING

from ....ir.functions import Call
from ....ir.nodes import FLOAT, Node, Ref

if TYPE_CHECKING:
    from .rewriter import Rewriter

_ISNAN, _NOT = Call("isnan", (FLOAT,)), Call("logical_not", ("bool",))
_WHERE = Call("where", ("bool", FLOAT, FLOAT))
_DEEPEST = 12  # operators: a longer chain would not be multiplied out anyway


def without_nan(program: "Rewriter", node: Node) -> Ref | None:
    """where(isnan(U @ V'), 0, U @ V') = valid(U) * valid(V)' * (clean(U) @ clean(V)'), and the same for ~isnan"""
    name = node.attr.name if node.op == "map" else ""
    test = program.opened(node.operands[0], "map") if name in ("where", "logical_not") else None
    if test is None or test.attr.name != "isnan" or not test.is_large(program.least_large):
        return None
    (value,) = test.operands
    if name == "where" and node.operands[1:] != (program.zero, value):
        return None
    if (found := _cleaned(program, value, _DEEPEST)) is None:
        return None
    valid = [program.map(_NOT, (missing,), "bool") for missing in sorted(found[1])]
    return reduce(program.mul, valid, found[0] if name == "where" else program.const(1))


def _cleaned(program: "Rewriter", ref: Ref, depth: int) -> tuple[Ref, set[Ref]] | None:
    """The value with its small operands' NaN made 0, and small arrays of which one is true wherever it was NaN."""
    node = program.nodes[ref.node]
    if node.op in ("const", "eye"):
        return ref, set()
    if len(node.shape) < 2 or node.size < program.least_large:
        missing = program.map(_ISNAN, (ref,), "bool")
        return program.map(_WHERE, (missing, program.zero, ref)), {missing}
    below = [_cleaned(program, operand, depth - 1) for operand in node.operands if depth and node.is_algebraic]
    parts = [part for part in below if part is not None]
    if not parts or len(parts) < len(below):
        return None
    found = set()
    for operand in set().union(*(part[1] for part in parts)):
        over = {label: size for label, size in node.over.items() if label in operand.labels}
        found.add(program.fold("maximum", (operand,), over, "bool").relabel(ref.labels))
    return program.like(node, [part[0] for part in parts]).relabel(ref.labels), found
