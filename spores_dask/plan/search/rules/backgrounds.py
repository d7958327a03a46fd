"""The rewrite that comes before multiplying out: `exp(X)` becomes `1 + mask(X, exp(X) - 1)`."""

from collections.abc import Sequence

from ....ir.functions import Call
from ....ir.inputs import Input
from ....ir.nodes import FLOAT, RECIPROCAL, Program, Ref, mask
from .rewriter import Rewriter, Rewritten
from .rewrites import absent_cells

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
        whole[at] = split[at] if node.summed else program.like(node, node.on(whole).operands)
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
