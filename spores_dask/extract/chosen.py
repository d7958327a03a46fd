"""The algebra that a choice stands for, as a program again."""

from ..algebra.ir import AT, RECIPROCAL, Builder, Program, Ref
from .extractor import Extraction
from .options import Goal


def chosen_program(extraction: Extraction) -> Program:
    builder, made = Builder(), dict[Goal, Ref]()
    for goal, option in extraction.choice.items():
        below = [made[need] for need in option.needs]
        if option.form is None or option.form.node.attr == AT:
            made[goal] = below[0]
            continue
        node = option.form.node
        operands = [value.relabel(ref.labels) for value, ref in zip(below, node.operands, strict=False)]
        if node.op == "div":
            made[goal] = builder.mul(operands[0], builder.map(RECIPROCAL, operands[1:]))
        elif node.op == "dot":
            made[goal] = builder.like(node._replace(op="sum"), [builder.mul(operands[0], operands[1], node.dtype)])
        else:
            made[goal] = builder.like(node, operands)
    outputs = [made[root].relabel(ref.labels) for root, ref in zip(extraction.roots, extraction.outputs, strict=True)]
    return Program(tuple(builder.nodes), tuple(outputs))
