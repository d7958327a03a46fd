"""Gathers stages that can run on the same rows, one after another, inside one task."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator
from graphlib import TopologicalSorter

from ...ir.sharding import THIN, Tie
from ...runtime.program import Labels, Stage
from .stages import CostedStage, Pipeline

LAYOUTS = ("rows", "columns", "grid")
SPLIT_ABOVE = 150e-6  # seconds of work below which a stage does not start a group
_REACH = 32  # of the many stages that read one input, only those this near are tried

Group = dict[int, Stage]  # by position in the pipeline, each with its split


def accesses(stage: Stage) -> Iterator[tuple[int, Labels]]:
    """Each buffer that the stage touches, with its labels there. The target comes first."""
    yield stage.target, stage.labels
    yield from ((op.attr, op.labels) for op in stage.loads)


def ties_of(pipeline: Pipeline) -> Iterator[Tie]:
    """The ties among the pipeline's buffers."""
    return (accesses(step.stage) for step in pipeline.steps)


def split_axes(stage: Stage, labels: Labels) -> tuple[int | None, ...]:
    """The axis of each split label among `labels`."""
    return tuple(labels.index(label) if labels.count(label) == 1 else None for label in stage.split)


def group_steps(pipeline: Pipeline, layout: str) -> list[Group]:
    """Groups in dependency order. The heaviest stage sets the split, and draws in its neighbours."""
    grouper = _Grouper(pipeline, layout)
    for at in sorted(range(len(pipeline.steps)), key=lambda at: -pipeline.steps[at].seconds):
        if at not in grouper.leader:
            grouper.grow(at)
    needs = {
        leader: {grouper.leader[need] for at in group for need in grouper.needs[at]} - {leader}
        for leader, group in grouper.groups.items()
    }
    return [dict(sorted(grouper.groups[leader].items())) for leader in TopologicalSorter(needs).static_order()]


class _Grouper:
    def __init__(self, pipeline: Pipeline, layout: str) -> None:
        self.pipeline, self.layout, self.steps = pipeline, layout, pipeline.steps
        producer = {step.stage.target: at for at, step in enumerate(self.steps)}
        self.needs = [{producer[op.attr] for op in step.stage.loads if op.attr in producer} for step in self.steps]
        self.users: dict[int, set[int]] = defaultdict(set)
        self.touching: dict[int, list[tuple[int, Labels]]] = defaultdict(list)
        for at, step in enumerate(self.steps):
            for need in self.needs[at]:
                self.users[need].add(at)
            for buffer, labels in accesses(step.stage):
                self.touching[buffer].append((at, labels))
        self.groups: dict[int, Group] = {}
        self.leader: dict[int, int] = {}

    def grow(self, leader: int) -> None:
        step = self.steps[leader]
        split = self._preferred_split(step) if step.seconds > SPLIT_ABOVE else ()
        group = self.groups[leader] = {leader: step.stage._replace(split=split)}
        self.leader[leader] = leader
        while split and (
            joining := next((pair for pair in self._neighbours(group) if self._fits(leader, *pair)), None)
        ):
            group[joining[0]], self.leader[joining[0]] = joining[1], leader

    def _preferred_split(self, step: CostedStage) -> Labels:
        stage = step.stage
        if not (labels := self._sparse_labels(stage)):
            cuttable = (tuple(n for n in accessed if n not in stage.whole_labels) for _, accessed in accesses(stage))
            labels = max(cuttable, key=lambda candidate: _cells(stage, candidate))
            longest = max((stage.sizes[label] for label in labels), default=0)
            labels = tuple(label for label in dict.fromkeys(labels) if stage.sizes[label] >= min(THIN, longest))
        if self.layout == "mixed":  # only a sum over a sparse matrix's rows is made on the grid
            is_over_rows = self._sparse_labels(stage) and labels[0] not in stage.labels
            return labels[:2] if is_over_rows else labels[:1]
        return {"rows": labels[:1], "columns": labels[:2][-1:], "grid": labels[:2]}[self.layout]

    def _sparse_labels(self, stage: Stage) -> Labels:
        """The labels of the sparse array whose chunks the stage's tasks have to follow, if there is one."""
        if key := stage.key:
            return key.labels[:1]
        if stage.iterated or stage.method in ("loop", "blas", "patch"):
            return stage.iterated_labels
        loads = [op for op in stage.loads[stage.method == "recompute" :] if self.pipeline.buffers[op.attr].sparse]
        loads = loads[:1] if stage.method == "product" else sorted(loads, key=lambda op: -self.pipeline.stored[op.attr])
        return tuple(label for label in loads[0].labels if label not in stage.whole_labels) if loads else ()

    def _neighbours(self, group: Group) -> list[tuple[int, Stage]]:
        """Free stages that touch a buffer along the axes by which the group splits it. Large buffers first."""
        found: dict[tuple[int, Labels], float] = {}
        near = range(min(group) - _REACH, max(group) + _REACH)
        for member in group.values():
            for buffer, labels in accesses(member):
                axes = split_axes(member, labels)
                for at, their_labels in self.touching[buffer] if None not in axes else ():
                    if at not in self.leader and (at in near or len(self.touching[buffer]) < _REACH):
                        split = tuple(their_labels[axis] for axis in axes if axis is not None)
                        found[at, split] = max(self.pipeline.stored[buffer], found.get((at, split), 0))
        ranked = sorted(found, key=lambda key: -found[key])
        return [(at, self.steps[at].stage._replace(split=split)) for at, split in ranked]

    def _fits(self, leader: int, at: int, stage: Stage) -> bool:
        step, group = self.steps[at], self.groups[leader]
        if len(set(stage.split)) < len(stage.split) or stage.whole_labels.intersection(stage.split):
            return False
        if self._sparse_labels(stage) and stage.split != self._preferred_split(step):
            return False
        inside = [(group[n], stage) for n in self.needs[at] if n in group]
        inside += [(stage, group[n]) for n in self.users[at] if n in group]
        return all(_is_local(*pair) for pair in inside) and not self._closes_cycle({*group, at})

    def _closes_cycle(self, members: set[int]) -> bool:
        """Whether a path leaves the members and comes back. Other groups count as single stages."""
        pending = [user for at in members for user in self.users[at] if user not in members]
        seen = set(pending)
        heapq.heapify(pending)  # a way back is most likely among the earliest stages
        while pending:
            at = heapq.heappop(pending)
            for following in (*self.users[at], *self.groups.get(self.leader.get(at, -1), ())):
                if following in members:
                    return True
                if following not in seen:
                    seen.add(following)
                    heapq.heappush(pending, following)
        return False


def _is_local(producer: Stage, user: Stage) -> bool:
    """Whether the user reads, in each box, only what the producer has finished in that box."""
    axes = split_axes(producer, producer.labels)
    reads = (split_axes(user, op.labels) for op in user.loads if op.attr == producer.target)
    return None not in axes and all(read == axes for read in reads)


def _cells(stage: Stage, labels: Labels) -> int:
    return math.prod(stage.sizes[label] for label in labels)
