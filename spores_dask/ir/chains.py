"""Reads an extreme as a *chain*: factors that one monotone operator combines, under one `max` or `min`.

`max_j(max_k(A[i,k] * A[k,j]) * v[j])` is the chain of A, A and v over j and k. A factor that lacks a label can move out
of the extreme along it, as it does out of a sum. The operator is a product, a sum, `minimum` or `maximum`.

Moving out needs no sign: the extreme of `c * x` is at the least or at the greatest x. Two other steps do. A factor
moves *into* an inner extreme only if it is finite and not negative. And three terms are regrouped only if they have one
sign, since others could cancel, or meet as inf - inf.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from .functions import Call
from .nodes import FLOAT, Node, Program, Ref

SIGNS_HOLD = Call("signs_hold", (FLOAT,))  # marks an extreme whose factors had the signs that its chain needs
_MOST_OPERATORS = 64  # that one chain looks into


class Chain(NamedTuple):
    """A chain in the labels of its extreme, and further ones for the extremes inside it."""

    operator: str  # mul, add, minimum or maximum
    factors: list[Ref]
    sizes: dict[int, int]  # of all its labels
    signed: list[Ref]  # the factors on whose signs it rests

    @property
    def regroups(self) -> bool:
        """Whether another order rounds otherwise."""
        return self.operator in ("mul", "add") and len(self.factors) > 2


class _Part(NamedTuple):
    factors: list[Ref]
    entering: list[Ref]  # the factors that have moved into an extreme
    has_extreme: bool = False


def chain_of(program: Program, at: int, large: set[int], with_signs: bool) -> Chain | None:
    """The chain of a node, or None unless it is a small extreme of a large value that none of its factors spans."""
    nodes, node = program.nodes, program.nodes[at]
    if not _is_extreme(node) or at in large or node.operands[0].node not in large:
        return None
    body = nodes[node.operands[0].node]
    while _is_extreme(body) and body.attr == node.attr:
        body = nodes[body.operands[0].node]
    if not (operator := _operator(body)):
        return None
    chain = _Reader(nodes, node, operator, large, opens=True).chain()
    if chain.signed and not with_signs:
        chain = _Reader(nodes, node, operator, large, opens=False).chain()
    return chain if len(chain.factors) > 1 and (with_signs or not chain.signed) else None


def compared(program: Program) -> set[int]:
    """The nodes whose last digits a function that jumps may see, as a gradient's search for the extreme does."""
    found = set[int]()
    for at in reversed(program.needed):
        node = program.nodes[at]
        if (node.op == "map" and node.attr.function.jumps) or (at in found and node.op != "sum"):
            found.update(ref.node for ref in node.operands)
    return found


def _is_extreme(node: Node) -> bool:
    is_plain_fold = node.op == "fold" and len(node.operands) == 1
    return is_plain_fold and node.attr in ("maximum", "minimum") and node.dtype in (FLOAT, "float32")


def _operator(node: Node) -> str:
    if node.op in ("mul", "add") and node.is_algebraic:
        return node.op
    if node.op == "map" and node.attr.name in ("maximum", "minimum") and node.dtype in (FLOAT, "float32"):
        return node.attr.name
    return ""


class _Reader:
    """Finds a chain's factors. It looks into the large extremes inside if it `opens` them."""

    def __init__(self, nodes: Sequence[Node], extreme: Node, operator: str, large: set[int], opens: bool) -> None:
        self.nodes, self.extreme, self.operator, self.large, self.opens = nodes, extreme, operator, large, opens
        self.sizes = dict(enumerate(extreme.sizes))
        self._visits = itertools.count()

    def chain(self) -> Chain:
        factors, entering, _ = self._part(self.extreme.operands[0])
        signed = {"mul": entering, "add": factors if len(factors) > 2 else []}.get(self.operator, [])
        return Chain(self.operator, factors, self.sizes, signed)

    def _part(self, ref: Ref) -> _Part:
        node, whole = self.nodes[ref.node], _Part([ref], [])
        if ref.node not in self.large or next(self._visits) > _MOST_OPERATORS:
            return whole
        if self.opens and _is_extreme(node) and node.attr == self.extreme.attr:
            fresh = dict(enumerate(node.summed, len(self.sizes)))
            self.sizes |= fresh
            inner = self._part(node.operands[0].relabel([*ref.labels, *fresh]))
            return inner._replace(has_extreme=True) if len(inner.factors) > 1 else whole
        if _operator(node) != self.operator:
            return whole
        a, b = (self._part(operand.relabel(ref.labels)) for operand in node.operands)
        entering = [*a.entering, *b.entering]
        if a.has_extreme:
            entering += b.factors
        if b.has_extreme:
            entering += a.factors
        both = _Part(a.factors + b.factors, entering, a.has_extreme or b.has_extreme)
        is_spanned = any(len(factor.labels) == len(ref.labels) for factor in both.factors)
        return both if both.has_extreme or not is_spanned else whole
