"""Extraction for a cluster: the form of each value is chosen together with its sharding.

Each stored goal becomes several: in pieces along one of its axes, whole on one worker, whole on all of them, or in the
lines that each worker's entries touch. An option becomes one for each label along which its work can be split, and a
*move* turns one sharding into another. Prices are then seconds of the whole cluster, with traffic and skew, and what
exceeds a task's memory has no option at all. The integer program is the same. The forms of its answer become one more
candidate for `schedule.choice`, which also knows what stages can share a task.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ...ir.nodes import Ref
from ...ir.sharding import REPLICATED, THIN, WHOLE, Sharding
from ...runtime.program import Labels
from ..search.budget import Budget
from ..traffic import fetched, picked, reach, summed
from . import ilp
from .extractor import Extraction
from .greedy import greedy, improve, in_order, price
from .options import Choice, Goal, Option, Options
from .patterns import Pattern, labels_of

_WORTH_CHOOSING = 0.15  # the share of a plan's time that has to be traffic
_CLEARLY = 0.9
OptionTable = Mapping[Goal, Sequence[Option]]


def for_partitions(best: Extraction, widest: Extraction, budget: Budget, seconds: float) -> Extraction | None:
    """A choice among the options of `widest` that beats `best` on the cluster, if there is one."""
    alone = _Placed(best.options, {goal: [option] for goal, option in best.choice.items()}, best.roots)
    if (incumbent := alone.cheapest(budget)) is not None:
        moving = price({goal: option for goal, option in incumbent.items() if option.method == "move"})
        if moving + sum(alone.adding.get(pair, 0) for pair in incumbent.items()) < _WORTH_CHOOSING * price(incumbent):
            return None
    bound = math.inf if incumbent is None else price(incumbent)
    table = widest.options.reachable(widest.roots, bound * widest.options.rates.machine.threads)
    placed = _Placed(widest.options, table, widest.roots)
    if (found := placed.cheapest(budget)) is None:
        return None
    found = ilp.solve(placed.table, placed.roots, found, seconds)
    return placed.unplaced(found, widest) if price(found) < _CLEARLY * bound else None


class _Placed:
    def __init__(self, options: Options, plain: OptionTable, roots: Sequence[Goal]) -> None:
        self.options, self.machine, self.plain, self.roots = options, options.rates.machine, plain, list(roots)
        self.table: dict[Goal, list[Option]] = {}
        self.origin: dict[tuple[Goal, Option], Option] = {}  # the plain option
        self.adding: dict[tuple[Goal, Option], float] = {}  # seconds that partial results travel
        pending = list(roots)
        while pending:
            if (goal := pending.pop()) not in self.table:
                self.table[goal] = list(self._options(goal))
                pending += [need for option in self.table[goal] for need in option.needs]

    def cheapest(self, budget: Budget) -> Choice | None:
        choice = greedy(self.table)
        return improve(choice, self.table, self.roots, budget) if all(r in choice for r in self.roots) else None

    def unplaced(self, choice: Choice, like: Extraction) -> Extraction | None:
        """A value that is made in two shardings is made in the first, and moved."""
        plain = dict[Goal, Option]()
        for goal, option in choice.items():
            if option.method != "move":
                plain.setdefault(goal._replace(sharding=None), self.origin[goal, option])
        ordered = in_order(plain, like.roots)
        return None if ordered is None else like._replace(choice=ordered)

    def _options(self, goal: Goal) -> Iterator[Option]:
        plain = goal._replace(sharding=None)
        if goal.storage in ("inline", "loop", "sampled"):
            for option in self.plain.get(plain, ()):
                yield self._noted(goal, option, self._in_pass(goal, option), self._shared(option, goal.pattern))
            return
        if goal.sharding is None:
            yield from (Option("move", (goal._replace(sharding=sharding),)) for sharding in self._shardings(goal.value))
            return
        if goal.sharding.route is not None:
            yield Option("move", (goal._replace(sharding=REPLICATED),))
            for source in self._shardings(goal.value):
                yield Option("move", (goal._replace(sharding=source),), self._move(goal, source, goal.sharding))
            return
        if not goal.sharding.split and self._nbytes(goal) > self.machine.task_memory:
            return
        for option in self.plain.get(plain, ()):
            yield from self._native(goal, goal.sharding, option)
        for sharding in self._shardings(goal.value) if goal.storage != "terms" else ():
            if sharding != goal.sharding:
                yield Option("move", (goal._replace(sharding=sharding),), self._move(goal, sharding, goal.sharding))

    def _native(self, goal: Goal, sharding: Sharding, option: Option) -> Iterator[Option]:
        """The ways in which the option makes the value in this very sharding."""
        rank, node = len(self.options.shape(goal.value)), option.form.node if option.form else None
        if option.method == "source":
            if node is None or node.op != "leaf" or sharding == self._sharding_of_input(node.attr):
                yield self._noted(goal, option, (), option.seconds)
        elif node is None and option.method != "visit":  # a check or a term, which is sharded as its value is
            needs = [need._replace(sharding=sharding) if need.value == goal.value else need for need in option.needs]
            yield self._noted(goal, option, needs, option.seconds / self._threads(sharding.split))
        elif option.method == "visit":
            row, *columns = labels_of(option.pattern)
            if sharding == (Sharding((row,)) if row < rank else WHOLE):
                is_partial = any(n < rank for n in columns) and row >= rank
                adding = self._adding(goal, self._route(option.pattern)) if is_partial else 0
                yield self._noted(goal, option, option.needs, self._shared(option, option.pattern), adding)
        elif node is not None and not sharding.is_replicated:
            long = [(label,) for label in node.over if node.reduces and node.sizes[label] >= THIN]
            for split in [sharding.split] if sharding.split else [(), *long]:
                needs = [_read(need, ref, split) for need, ref in zip(option.needs, node.operands, strict=False)]
                adding = self._adding(goal) if split in long else 0
                seconds = option.seconds / self._threads(split)
                yield self._noted(goal, option, (*needs, *option.needs[len(needs) :]), seconds, adding)

    def _noted(self, goal: Goal, option: Option, needs: Sequence[Goal], seconds: float, adding: float = 0) -> Option:
        placed = option._replace(needs=tuple(needs), seconds=seconds + adding)
        self.origin[goal, placed], self.adding[goal, placed] = option, adding
        return placed

    def _in_pass(self, goal: Goal, option: Option) -> list[Goal]:
        """The goals that an option needs within a sharded pass. A pass over a pattern is split along the pattern's
        label 0."""
        if goal.storage == "loop":
            return [_read(need, ref, (0,)) for need, ref in zip(option.needs, goal.pattern, strict=True)]
        if goal.storage == "sampled":
            return list(option.needs)
        needs, route = [], self._route(goal.pattern)
        for need in option.needs:
            if need.storage == "dense" and route is not None and 0 not in goal.labels and 1 in goal.labels:
                need = need._replace(sharding=Sharding((goal.labels.index(1),), route=route))
            elif need.storage in ("dense", "sparse"):
                need = _read(need, Ref(need.value, goal.labels), (0,))
            needs.append(need)
        return needs

    def _route(self, pattern: Pattern) -> int | None:
        """The slot of the matrix whose entries make the pattern, if it stays in place, so that it can have routes."""
        node, loop = self.options.all_forms[pattern[0].node][0].node, self.options.loop
        if len(pattern) > 1 or node.op != "leaf" or len(node.shape) != 2:
            return None
        stays = node.attr in loop.constant if loop else self.machine.holds_in_place(self.options.inputs[node.attr])
        return node.attr if stays else None

    def _touched(self, route: int | None) -> float:
        return 1.0 if route is None else reach(self.options.inputs[route], 1, self.machine.workers)

    def _shardings(self, value: int) -> list[Sharding]:
        return [WHOLE, *(Sharding((axis,)) for axis, n in enumerate(self.options.shape(value)) if n >= THIN)]

    def _sharding_of_input(self, slot: int) -> Sharding:
        leaf = self.options.inputs[slot]
        counts = [len(sizes) * (sum(sizes) >= THIN) for sizes in leaf.chunks]
        if leaf.sparse and counts and counts[0] > 1:
            return Sharding((0,))
        return Sharding((int(np.argmax(counts)),)) if max(counts, default=0) > 1 else WHOLE

    def _threads(self, split: Labels) -> int:
        return self.machine.threads if split else 1

    def _shared(self, option: Option, pattern: Pattern) -> float:
        """A pass ends with its slowest task, which takes at least one whole row of chunks."""
        share, node = 1 / self.machine.threads, self.options.all_forms[pattern[0].node][0].node
        if node.op == "leaf" and (leaf := self.options.inputs[node.attr]).entries and leaf.stored:
            share = max(share, np.reshape(leaf.entries, (len(leaf.chunks[0]), -1)).sum(axis=1).max() / leaf.stored)
        return option.seconds * float(share)

    def _nbytes(self, goal: Goal) -> float:
        shape = self.options.shape(goal.value)
        if goal.storage == "sparse":
            return self.options.patterns.stored_in(goal.value) * 8 * (1 + len(shape))
        return 8 * math.prod(shape)

    def _move(self, goal: Goal, source: Sharding, target: Sharding) -> float:
        machine = self.machine
        holders, readers = machine.workers if source.split else 1, 1 if target == WHOLE else machine.workers
        if target.route is not None:
            return picked(self._nbytes(goal) * self._touched(target.route), holders, readers, machine).seconds(machine)
        traffic = fetched(self._nbytes(goal) / (readers if target.split else 1), holders, readers, machine)
        return traffic._replace(rounds=1 if source.split else 0).seconds(machine)

    def _adding(self, goal: Goal, route: int | None = None) -> float:
        return summed(self._nbytes(goal), self.machine, self._touched(route))


def _read(need: Goal, ref: Ref, split: Labels) -> Goal:
    """The goal that is read by work that is split along these labels."""
    if not split:
        return need._replace(sharding=WHOLE)
    axes = tuple(ref.labels.index(label) for label in split if label in ref.labels)
    return need._replace(sharding=Sharding(axes) if axes else REPLICATED)
