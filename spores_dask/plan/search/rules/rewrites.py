"""The rewrites that need more than egglog's patterns see: a node's fill value, or a value across regions.

To add one, write a function and list it in a table below. The tests check each row numerically. The rewrite at the end
comes before multiplying out, and turns `exp(X)` into `1 + mask(X, exp(X) - 1)`.
"""

import math
from collections.abc import Sequence

from ....ir.functions import Call
from ....ir.inputs import Input
from ....ir.nodes import FLOAT, RECIPROCAL, Node, Program, Ref, Top, mask
from .rewriter import Rewrite, Rewriter, Rewritten, without_nan

_IS_STORED = Call("cast", ("bool",), ((0,),))
_COUNT = "int64"
_EXTREMES = {
    "maximum": Top(1, True, True),
    "minimum": Top(1, False, True),
    "fmax": Top(1, True, False),
    "fmin": Top(1, False, False),
}


def _mask_vanishing(program: Rewriter, node: Node) -> Ref | None:
    """log(1 + X) = mask(X, log(1 + X))"""
    if program.at not in program.old.vanishing:
        return None
    value = program.like(node, node.operands)
    if not program.fill_value(value).sources or program.is_sparse(value):
        return None
    return program.map(mask(node.dtype), (program.pattern(program.fill_value(value)), value), node.dtype)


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
    a, b = (_split_reciprocal(program, inverse) or program.like(inverse, inverse.operands) for inverse in inverses)
    return program.mul(a, b)


def _count_absent_cells(program: Rewriter, node: Node) -> Ref | None:
    """Σ f(X) = Σ mask(X, f(X)) + absent * f(0), and likewise for other reducers. Nothing new cancels."""
    if node.op not in ("sum", "fold") or len(node.operands) > 1:
        return None
    body, over, dtype = node.operands[0], node.over, node.dtype
    fill_value = program.fill_value(body)
    along = (fill_value.labels & over.keys()) - set(fill_value.value.labels)
    if not along or len(fill_value.labels - along) > 1 or (node.op == "sum" and fill_value.value == program.zero):
        return None
    pattern = program.pattern(fill_value)
    absent, rest = absent_cells(program, pattern, along), {n: size for n, size in over.items() if n not in along}
    if node.op == "sum":
        at_entries = program.map(mask(dtype), (pattern, body), dtype)
        elsewhere = program.map(mask(dtype), (absent, program.mul(absent, fill_value.value, dtype)), dtype)
        return program.add(program.sum(at_entries, over, dtype), program.sum(elsewhere, rest, dtype), dtype)
    value = fill_value.value
    if node.attr == "multiply":
        value = program.map(Call("power", (dtype, dtype)), (value, absent), dtype)
    parts = program.fold(node.attr, (body, pattern), over, dtype), program.fold(node.attr, (value, absent), rest, dtype)
    if node.attr == "multiply" and dtype == FLOAT and fill_value.value == program.zero:
        # The entries may overflow, where in NumPy's order a zero comes first.
        overflows = program.map(Call("isinf", (dtype,)), parts[:1], "bool")
        is_zero = program.map(Call("greater", (dtype, dtype)), (overflows, parts[1]), "bool")
        parts = program.map(Call("where", ("bool", dtype, dtype)), (is_zero, program.zero, parts[0])), parts[1]
    return program.map(Call(node.attr, (dtype, dtype)), parts, dtype)


def _sum_terms_apart(program: Rewriter, node: Node) -> Ref | None:
    """Σ (a + B @ C) = Σ a + Σ B @ C, in which C can be summed first. The product was rounded as much already."""
    is_sum = node.op == "sum" and node.dtype == FLOAT
    terms = program.opened(node.operands[0], "add") if is_sum else None
    if terms is None or terms.dtype != FLOAT or terms.is_large(program.least_large):
        return None
    unscaled = ((program.opened(ref, "scale") or node._replace(operands=(ref,))).operands[0] for ref in terms.operands)
    if not any(program.nodes[ref.node].op == "sum" and node.over.keys() & ref.labels for ref in unscaled):
        return None
    a, b = (program.sum(ref, node.over) for ref in terms.operands)
    return program.add(a, b)


def _count_in_floats(program: Rewriter, node: Node) -> Ref | None:
    """Rewrites a large count as a sum of floats. A count is exact in floats too, where the equalities can work on
    it."""
    if node.op != "sum" or node.dtype != _COUNT or math.prod(node.summed) > 2**53:
        return None
    body = program.nodes[node.operands[0].node]
    if body.dtype != "bool" or not body.is_large(program.least_large) or program.densities[node.operands[0].node] < 1:
        return None
    return program.map(Call("cast", (FLOAT,)), (program.sum(node.operands[0], node.over),), _COUNT)


def _rank_entries(program: Rewriter, node: Node) -> Ref | None:
    """Ranks a function of a sparse array by its entries. The best of f(X) are among its entries and the best few of its
    fill value. An extreme is a ranking too."""
    if (node.op != "top" and (node.op != "fold" or node.attr not in _EXTREMES)) or len(node.operands) > 1:
        return None
    body, (label, *others) = node.operands[0], node.over
    fill_value = program.fill_value(body)
    if (
        others
        or fill_value.labels != {*body.labels, label}
        or (label in fill_value.value.labels and fill_value.value.labels[1:])
    ):
        return None
    if node.op == "fold" and node.dtype == "uint64":
        return None
    pattern, dtype = program.pattern(fill_value), FLOAT if "float" in node.dtype else "int64"
    if fill_value.value != program.zero:
        body = program.map(mask(dtype), (pattern, body), dtype)
    operands = body, pattern, fill_value.value
    if node.op == "top":
        return program.make("top", operands, node.over, node.attr, dtype, node.new_labels)
    values = program.ranked(_EXTREMES[node.attr], operands, label, node.summed[0], dtype)[0]
    return program.map(Call("cast", (dtype,)), (values,), node.dtype)


def _equal_to_position(program: Rewriter, node: Node) -> Ref | None:
    """labels[i] == arange(k)[j] is a sparse matrix with one entry in each row"""
    if node.op == "map" and node.attr.name == "equal" and node.attr.dtypes[0] == "int64":
        for index, table in (node.operands, node.operands[::-1]):
            size = program.nodes[table.node].size
            if program.nodes[table.node].attr == range(size) and index.labels and table.labels[0] not in index.labels:
                return program.one_hot(index, table.labels[0], size)
    return None


def absent_cells(program: Rewriter, pattern: Ref, along: set[int]) -> Ref:
    """The number of absent cells along some labels, in integers, which are exact and are not rewritten."""
    over = {label: size for label, size in program.sizes([pattern]).items() if label in along}
    stored = program.sum(program.map(_IS_STORED, (pattern,), "bool"), over, _COUNT)
    return program.add(program.const(math.prod(over.values())), program.scale(-1, stored, _COUNT), _COUNT)


# These come first, and what they give counts as written. The first decides which results are sparse.
ALWAYS: dict[str, Rewrite] = {
    "a value that vanishes is masked": _mask_vanishing,
    "a count is a sum of floats": _count_in_floats,
}

# These prepare for the equalities. The extractor chooses between what they give and what was written.
PREPARE: dict[str, Rewrite] = {
    "a square drops an absolute value": _drop_absolute,
    "an outer product divides by factors": _split_reciprocal,
    "NaN is where an operand's is": without_nan,
    "a reduction counts its absent cells": _count_absent_cells,
    "a sum takes a product apart": _sum_terms_apart,
    "a ranking visits the entries": _rank_entries,
    "equal to a position is one-hot": _equal_to_position,
}


_SUBTRACT = Call("subtract", (FLOAT, FLOAT))


def split_fill_values(old: Program, inputs: Sequence[Input], outermost: bool) -> Rewritten:
    """Splits values into their fill value and the difference at their entries. With `outermost`, whole elementwise
    expressions are split, so that each takes one term for its entries.

    Otherwise only what cannot be multiplied out as it is: a map, and the shift of a full line, which may be
    far larger than what it leaves.
    """
    program, has_full_lines = Rewriter(old, inputs), any(leaf.sparse and leaf.has_full_lines for leaf in inputs)
    split, whole = dict[int, Ref](), dict[int, Ref]()  # in `whole`, the elementwise operators on top are as they were
    cancelling, poles = set[int](), set[int]()
    for at in old.needed:
        node = old.nodes[at]
        split[at] = program.like(node, node.on(split if node.is_algebraic else whole).operands)
        whole[at] = split[at] if node.reduces else program.like(node, node.on(whole).operands)
        value, labels = (fill_value := program.fill_value(whole[at])).value, fill_value.labels
        if not program.has_fill_value(whole[at]) or not labels:
            continue
        if node.attr == RECIPROCAL:
            has_pole = program.fill_value(node.operands[0].on(whole)).value == program.zero
        else:
            has_pole = (
                node.attr.fill_kind == "pole" if node.op == "map" else any(r.node in poles for r in node.operands)
            )
        may_be_untaken = has_full_lines and set() < set(value.labels) < labels
        if has_pole:  # the correction would be inf - inf
            poles.add(at)
        elif (
            not node.is_algebraic
            or (may_be_untaken and node.op == "add")
            or (outermost and len(labels) == len(node.shape))
        ):
            pattern = program.pattern(fill_value)
            if may_be_untaken:  # a line in which no cell takes the fill value gets none
                value = program.map(mask(), (absent_cells(program, pattern, labels - set(value.labels)), value))
            split[at] = program.add(value, program.map(mask(), (pattern, program.map(_SUBTRACT, (whole[at], value)))))
            cancelling.add(split[at].node)
    return program.finish(split)._replace(cancelling=frozenset(cancelling))
