"""The rewrites that need more than egglog's patterns see: a node's background, or a value across regions.

To add one, write a function and list it in a table below. The tests check each row numerically.
"""

import math

from ....ir.functions import Call
from ....ir.nodes import FLOAT, RECIPROCAL, Node, Ref, mask
from .rewriter import Rewrite, Rewriter

_IS_STORED = Call("cast", ("bool",), ((0,),))
_COUNT = "int64"


def _mask_vanishing(program: Rewriter, node: Node) -> Ref | None:
    """log(1 + X) = mask(X, log(1 + X))"""
    if program.at not in program.old.vanishing:
        return None
    value = program.like(node, node.operands)
    if not program.has_background(value):
        return None
    return program.map(mask(node.dtype), (program.pattern(program.background(value)), value), node.dtype)


def _drop_absolute(program: Rewriter, node: Node) -> Ref | None:
    """|a| * |a| = a * a, as a norm spells it"""
    inner = program.opened(node.operands[0], "map") if node.op == "mul" and len(set(node.operands)) == 1 else None
    if inner is None or inner.attr.name != "absolute" or not inner.dtype.startswith("float"):
        return None
    return program.mul(inner.operands[0], inner.operands[0], node.dtype)


def _split_reciprocal(program: Rewriter, node: Node) -> Ref | None:
    """1 / (u[i] * v[j]) = (1 / u[i]) * (1 / v[j]), so that sums can move past each"""
    product = program.opened(node.operands[0], "mul") if node.attr == RECIPROCAL else None
    if product is None or product.dtype != FLOAT or program.densities[node.operands[0].node] < 1:
        return None
    if any(len(factor.labels) == len(product.shape) for factor in product.operands):
        return None
    inverses = (node._replace(operands=(factor,)) for factor in product.operands)
    a, b = (_split_reciprocal(program, own) or program.like(own, own.operands) for own in inverses)
    return program.mul(a, b)


def _count_absent_cells(program: Rewriter, node: Node) -> Ref | None:
    """Σ f(X) = Σ mask(X, f(X)) + absent * f(0). Nothing cancels that did not before."""
    if node.op != "sum" or not program.has_background(body := node.operands[0]):
        return None
    background, over, dtype = program.background(body), node.over, node.dtype
    along = (background.labels & over.keys()) - set(background.value.labels)
    if not along or len(background.labels - along) > 1:
        return None
    pattern = program.pattern(background)
    absent = absent_cells(program, pattern, along)
    at_entries = program.map(mask(dtype), (pattern, body), dtype)
    elsewhere = program.map(mask(dtype), (absent, program.mul(absent, background.value, dtype)), dtype)
    rest = {label: size for label, size in over.items() if label not in along}
    return program.add(program.sum(at_entries, over, dtype), program.sum(elsewhere, rest, dtype), dtype)


def absent_cells(program: Rewriter, pattern: Ref, along: set[int]) -> Ref:
    """Their number along some labels, in integers, which are exact and are not rewritten."""
    over = {label: size for label, size in program.sizes([pattern]).items() if label in along}
    stored = program.sum(program.map(_IS_STORED, (pattern,), "bool"), over, _COUNT)
    return program.add(program.const(math.prod(over.values())), program.scale(-1, stored, _COUNT), _COUNT)


# These are part of what a program means: they decide which results are sparse.
ALWAYS: dict[str, Rewrite] = {"a value that vanishes is masked": _mask_vanishing}

# These prepare for the equalities. The extractor chooses between what they give and what was written.
PREPARE: dict[str, Rewrite] = {
    "a square drops an absolute value": _drop_absolute,
    "an outer product divides by factors": _split_reciprocal,
    "a sum counts its absent cells": _count_absent_cells,
}
