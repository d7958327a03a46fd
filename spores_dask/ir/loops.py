"""What the planner knows of a program that is the step of a loop."""

from collections.abc import Collection
from typing import NamedTuple

from .inputs import Input
from .nodes import Builder, Program, Ref
from .sharding import Mesh

ITERATIONS = 20  # over which the work that is done once is taken to be spread


class Loop(NamedTuple):
    """A loop, whose inputs stay where they are from one iteration to the next, sharded as the tasks that read them
    are."""

    constant: frozenset[int]  # the slots of the inputs that never change
    mesh: Mesh  # which knows the inputs by their slots
    transposed: tuple[tuple[int, Input], ...] = ()  # for a slot, the transposed copy that could be made of it


def reading_transposed(program: Program, slots: Collection[int]) -> Program:
    """The program, rewritten for inputs in these slots that hold their transposes."""
    if not slots:
        return program
    builder, new = Builder(), dict[int, Ref]()
    for at, node in enumerate(program.nodes):
        if node.op == "leaf" and node.attr in slots:
            new[at] = builder.source("leaf", (1, 0), node.shape[::-1], node.attr, node.dtype)
        else:
            new[at] = builder.like(node, node.on(new).operands)
    vanishing = frozenset(new[at].node for at in program.vanishing)
    return Program(tuple(builder.nodes), tuple(ref.on(new) for ref in program.outputs), vanishing)
