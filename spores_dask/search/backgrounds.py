"""Writes a function of sparse arrays as its value where they are absent, plus a sparse correction.

`exp(X)` becomes `1 + mask(X, exp(X) - 1)`, which the rules can then multiply out.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from ..algebra.density import SPARSE_BELOW, densities, large_nodes
from ..algebra.inputs import Input
from ..algebra.ir import EITHER, FLOAT, Builder, Node, Program, Ref, mask_function, reachable

# These have no poles, so their background is finite also where its value is not known while planning.
_TOTAL = {
    "exp",
    "expm1",
    "tanh",
    "cos",
    "sin",
    "absolute",
    "sign",
    "maximum",
    "minimum",
    "logaddexp",
    "special.expit",
}


class _Background(NamedTuple):
    value: Ref
    sources: frozenset[Ref]  # the value holds where all of these are zero

    def relabel(self, labels: Sequence[int]) -> "_Background":
        return _Background(self.value.relabel(labels), frozenset(ref.relabel(labels) for ref in self.sources))


def split_backgrounds(program: Program, inputs: Sequence[Input]) -> tuple[Program, dict[int, Ref]]:
    """The program with such functions split, and the counterpart in it of each node."""
    builder, large, density = Builder(), large_nodes(program, inputs), densities(program, inputs)
    zero = builder.const(0)
    split: dict[int, Ref] = {}
    whole: dict[int, Ref] = {}  # with the elementwise operators at its top left unsplit
    backgrounds: dict[int, _Background] = {}
    has_poles: set[int] = set()
    for at in reachable(program.nodes, (ref.node for ref in program.outputs)):
        node = program.nodes[at]
        below = [split[ref.node].relabel(ref.labels) for ref in node.operands]
        plain = [whole[ref.node].relabel(ref.labels) for ref in node.operands]
        split[at] = builder.like(node, below if node.is_algebraic else plain)
        whole[at] = split[at] if node.op == "sum" else builder.like(node, plain)
        if at in large and (
            (node.op == "map" and node.attr.name not in _TOTAL) or any(r.node in has_poles for r in node.operands)
        ):
            has_poles.add(at)
        backgrounds[at] = _Background(whole[at], frozenset())
        if at in large and density[at] < SPARSE_BELOW:
            backgrounds[at] = _Background(zero, frozenset([whole[at]]))
        elif at in large and node.op in ("add", "mul", "scale", "map"):
            parts = [backgrounds[ref.node].relabel(ref.labels) for ref in node.operands]
            value, sources = backgrounds[at] = _apply(builder, node, parts, zero)
            if node.op == "map" and sources and _is_worth_splitting(node, parts, value, zero, has_poles):
                pattern = reduce(lambda a, b: builder.map(EITHER, (a, b), "bool"), sorted(sources))
                difference = builder.add(whole[at], builder.scale(-1, value))
                split[at] = builder.add(value, builder.map(mask_function(), (pattern, difference)))
    outputs = tuple(split[ref.node].relabel(ref.labels) for ref in program.outputs)
    return Program(tuple(builder.nodes), outputs), split


def _apply(builder: Builder, node: Node, parts: list[_Background], zero: Ref) -> _Background:
    values = [part.value for part in parts]
    sources = frozenset().union(*(part.sources for part in parts))
    if _is_choice_on_zero(node, parts, zero):
        return _Background(values[2], parts[0].sources | parts[2].sources)
    if zero in values and node.op in ("mul", "scale"):
        return parts[values.index(zero)]
    if zero in values and node.op == "add":
        return _Background(values[1 - values.index(zero)], sources)
    return _Background(builder.like(node, values), sources)


def _is_choice_on_zero(node: Node, parts: list[_Background], zero: Ref) -> bool:
    return node.op == "map" and node.attr.name == "where" and parts[0].value == zero


def _is_worth_splitting(node: Node, parts: list[_Background], value: Ref, zero: Ref, has_poles: set[int]) -> bool:
    """The background has to be finite, or the correction would be inf - inf. And it has to be simple."""
    if node.dtype not in (FLOAT, "float32", "bool"):
        return False
    if node.attr.finite_fill:
        return True
    if _is_choice_on_zero(node, parts, zero):
        return node.operands[2].node not in has_poles
    smooth = node.attr.name in _TOTAL or node.dtype == "bool"
    return smooth and len(value.labels) < len(node.shape) and not any(r.node in has_poles for r in node.operands)
