"""Finds out whether a group's tasks can work on just the lines that their entries touch. `runtime.routes` runs that."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from ...runtime.program import Labels, Stage
from .groups import Group, accesses
from .stages import Pipeline

_LEAST_LINES = 513  # kernels have shorter lengths written into their source
Along = tuple[int, int]  # a buffer, and one of its axes


class Routing(NamedTuple):
    """How a group that is split along one axis of some sparse matrices can be routed along their other."""

    axis: int  # that other axis
    length: int  # of it
    sources: tuple[int, ...]  # the inputs whose entries make the routes
    matrices: tuple[int, ...]  # the sparse buffers that are renumbered
    labels: dict[int, int]  # the routed label of each stage that has one, by the stage's position
    reads: tuple[Along, ...]  # dense values that are gathered
    sums: tuple[Along, ...]  # and those that are added into


def routing_of(pipeline: Pipeline, group: Group, can_replan: bool) -> Routing | None:
    """The routing along the largest matrix that the group reads, if its stages allow one.

    A check for cancellation may need lines that no entry touches. It then asks for another plan, so it is routed only
    if the caller `can_replan`.
    """
    loads = [(stage, op) for stage in group.values() for op in stage.loads if len(stage.split) == 1]
    found = {op.attr: inputs for _, op in loads if (inputs := _sources(pipeline, op.attr))}
    split_loads = [(stage, op) for stage, op in loads if op.attr in found and op.labels.count(stage.split[0]) == 1]
    if not split_loads:
        return None
    first, anchor = max(split_loads, key=lambda pair: pipeline.stored[pair[1].attr])
    axis, shape = 1 - anchor.labels.index(first.split[0]), pipeline.buffers[anchor.attr].shape
    matrices = {buffer for buffer in found if pipeline.buffers[buffer].shape == shape}
    labels, reads, sums = dict[int, int](), set[Along](), set[Along]()
    for at, stage in group.items():
        if not (cells := {op.labels for op in stage.loads if op.attr in matrices}):
            continue
        cell = cells.pop()
        if cells or not _can_route(pipeline, stage, cell, axis, matrices, can_replan):
            return None
        label = labels[at] = cell[axis]
        for n, (buffer, accessed) in enumerate(accesses(stage)):
            if label in accessed and pipeline.buffers[buffer].sparse:
                matrices.add(buffer)
            elif label in accessed:
                (reads if n else sums).add((buffer, accessed.index(label)))
    if shape[axis] < _LEAST_LINES or not (reads or sums):
        return None
    sources = sorted(set[int]().union(*(found.get(buffer, ()) for buffer in matrices)))
    return Routing(
        axis, shape[axis], tuple(sources), tuple(sorted(matrices)), labels, tuple(sorted(reads)), tuple(sorted(sums))
    )


def _sources(pipeline: Pipeline, buffer: int) -> set[int]:
    """The inputs that between them have an entry wherever this sparse matrix has one, if there are any."""
    described = pipeline.buffers[buffer]
    if not described.sparse or len(described.shape) != 2:
        return set()
    if buffer in pipeline.leaves:
        return {buffer}
    stage = next(step.stage for step in pipeline.steps if step.stage.target == buffer)
    iterated = [stage.ops[at] for at in stage.iterated]
    below = [_sources(pipeline, op.attr) if op.labels == stage.labels else set() for op in iterated]
    return set[int]().union(*below) if all(below) else set()


def _can_route(pipeline: Pipeline, stage: Stage, cell: Labels, axis: int, matrices: set[int], can_replan: bool) -> bool:
    """Whether a stage that reads the matrices at `cell` needs the routed label only where they have entries."""
    label, (split,) = cell[axis], stage.split
    if cell[1 - axis] != split or label == split or label in stage.whole_labels:
        return False
    if stage.method == "recompute":
        if not can_replan or label not in stage.summed:
            return False
    elif not stage.iterated or any(stage.ops[at].attr not in matrices for at in stage.iterated):
        return False
    for buffer, labels in accesses(stage):
        if label not in labels:
            continue
        if pipeline.buffers[buffer].sparse:
            if labels != cell or not (buffer in matrices or buffer == stage.target):
                return False
        elif split in labels or labels.count(label) > 1:
            return False
    return True


def routed(group: Group, routing: Routing, compact: Mapping[Along, int]) -> Group:
    """The group as it runs on a route. It reads the `compact` buffers in the place of those that are gathered.

    A kernel takes labels of one size to have one extent. So the routed label gets a size that no other has, until a
    task puts its route's length there.
    """
    taken = {size for stage in group.values() for size in stage.sizes}
    size, stages = next(n for n in itertools.count(routing.length) if n not in taken), dict(group)
    for at, label in routing.labels.items():
        stage = group[at]
        ops = [
            op._replace(attr=compact.get((op.attr, op.labels.index(label)), op.attr))
            if op.kind == "load" and label in op.labels
            else op
            for op in stage.ops
        ]
        sizes = tuple(size if n == label else length for n, length in enumerate(stage.sizes))
        stages[at] = stage._replace(ops=tuple(ops), sizes=sizes, routed=label)
    return stages
