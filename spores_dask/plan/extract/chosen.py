"""The algebra that a choice stands for, as a program again: to multiply out, and to show."""

from ...ir.nodes import AT, Builder, Program, Ref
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
        made[goal] = builder.like(node, operands)
    outputs = [made[root].relabel(ref.labels) for root, ref in zip(extraction.roots, extraction.outputs, strict=True)]
    return Program(tuple(builder.nodes), tuple(outputs))
