"""From a value graph to the cheapest choice of options, and from that choice back to a program."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...ir.inputs import Output
from ...ir.nodes import AT, Builder, Program, Ref
from ..search.budget import Budget
from . import ilp
from .greedy import greedy, improve, price
from .options import Choice, Goal, Option, Options


class Extraction(NamedTuple):
    """One option for each goal that the `roots` need, and the `table` of all the options that competed."""

    choice: Choice
    roots: list[Goal]
    outputs: Sequence[Ref]
    options: Options
    table: dict[Goal, list[Option]]
    sparse: list[bool]  # is each output zero outside a pattern?

    @property
    def price(self) -> float:
        return price(self.choice)

    def solved(self, seconds: float, bound: float) -> "Extraction | None":
        """The extraction with a choice that the integer program finds with these seconds of work, if that is clearly
        cheaper than its own and than the bound."""
        choice = ilp.solve(self.table, self.roots, self.choice, seconds, bound)
        return None if choice is self.choice else self._replace(choice=choice)


def extract(
    options: Options,
    outputs: Sequence[Ref],
    wanted: Sequence[Output],
    budget: Budget,
    ceiling: float = math.inf,
    by_nonzeros: bool = False,
) -> Extraction | None:
    """The greedy choice, improved. None if there is none whose options each cost less than `ceiling`."""
    patterns = options.patterns
    sparse = [out.sparse is not False and patterns.is_sparse(r.node) for r, out in zip(outputs, wanted, strict=True)]
    roots = [
        Goal("sparse" if is_sparse and not patterns.fills_up(ref.node) else "dense", ref.node)
        for ref, is_sparse in zip(outputs, sparse, strict=True)
    ]
    table = options.reachable(roots, math.inf if by_nonzeros else ceiling)
    if by_nonzeros:
        table = {goal: [_priced_by_nonzeros(goal, o, options) for o in offered] for goal, offered in table.items()}
    choice = greedy(table)
    if not all(root in choice for root in roots):
        return None
    return Extraction(improve(choice, table, roots, budget), roots, outputs, options, table, sparse)


def _priced_by_nonzeros(goal: Goal, option: Option, options: Options) -> Option:
    """The paper's cost: the non-zeros of each value that is stored. Seconds only break ties."""
    if goal.storage in ("inline", "terms", "sampled") or not option.seconds:
        return option._replace(bias=1.0)
    patterns = options.patterns
    count = patterns.stored_in(goal.value) if goal.storage == "sparse" else math.prod(options.shape(goal.value))
    return option._replace(bias=1 + count / option.seconds)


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
