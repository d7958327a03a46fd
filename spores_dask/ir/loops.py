"""What the planner knows of a program that is the step of a loop."""

import itertools
import math
from collections.abc import Collection
from typing import NamedTuple

from .inputs import Chunks, Input
from .nodes import Builder, Program, Ref

ITERATIONS = 20  # over which the work that is done once is taken to be spread
Edges = tuple[int, ...]


class ShardedAxis(NamedTuple):
    """How tasks shard every axis of one length, and the least cells of an array that is sharded so too."""

    edges: Edges
    least: float = 0


class Loop(NamedTuple):
    """A loop, whose inputs stay where they are from one iteration to the next, sharded as the tasks that read them
    are."""

    constant: frozenset[int]  # the slots of the inputs that never change
    axes: tuple[ShardedAxis, ...]  # the longest first
    transposed: tuple[tuple[int, Input], ...] = ()  # for a slot, the transposed copy that could be made of it

    def edges(self, length: int) -> Edges | None:
        return next((axis.edges for axis in self.axes if axis.edges[-1] == length), None)

    def sharded_axis(self, shape: tuple[int, ...], sparse: bool = False) -> int | None:
        for edges, least in self.axes:
            if edges[-1] in shape[: 1 if sparse else None] and len(edges) > 2 and math.prod(shape) >= least:
                return shape.index(edges[-1])
        return None

    def chunks(self, shape: tuple[int, ...], sparse: bool = False) -> Chunks:
        """The chunks of an array that the loop keeps."""
        sharded = self.sharded_axis(shape, sparse)
        return tuple(sizes(self.edges(n) or ()) if axis == sharded else (n,) for axis, n in enumerate(shape))


def sizes(edges: Edges) -> tuple[int, ...]:
    return tuple(high - low for low, high in itertools.pairwise(edges))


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
