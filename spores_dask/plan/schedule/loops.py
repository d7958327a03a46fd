"""What a loop does only once.

The stages that give the same in every iteration are hoisted out of it. Those that add into a sparse input's columns
may run along the rows of a transposed copy.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ...ir.inputs import Input, Output, rounded
from ...ir.loops import Loop
from ...ir.nodes import Ref
from ...ir.sharding import Mesh
from ...runtime.program import Labels, Stage
from ..cost import Rates
from .stages import CostedStage, Pipeline

_UNFINISHED = ("top", "select", "recompute")  # only the stages after them can read what they make


class Hoisted(NamedTuple):
    once: Pipeline
    outputs: tuple[Output, ...]  # of that
    body: Pipeline
    inputs: tuple[Input, ...]  # the same, as further inputs of the body


def hoist(
    pipeline: Pipeline, inputs: Sequence[Input], constant_slots: Collection[int], mesh: Mesh, placement: str
) -> Hoisted:
    """A value that is larger than any input is made piece by piece in each iteration, and never kept."""
    constant = {*pipeline.scalars, *(buffer for buffer, slot in pipeline.leaves.items() if slot in constant_slots)}
    most, keepable = max((leaf.stored for leaf in inputs), default=0), set()
    for stage, _, _ in pipeline.steps:
        if constant.issuperset(op.attr for op in stage.loads):
            constant.add(stage.target)
            if stage.loads and stage.method not in _UNFINISHED and pipeline.stored[stage.target] <= most:
                keepable.add(stage.target)
    body, read = _needed_for(pipeline, pipeline.outputs, keepable)
    kept = sorted(read & keepable)
    refs = [Ref(buffer, tuple(range(len(pipeline.buffers[buffer].shape)))) for buffer in kept]
    outputs, further = [], []
    for buffer in kept:
        shape, dtype, sparse, _ = pipeline.buffers[buffer]
        count = math.prod(map(len, chunks := mesh.sharding(buffer, shape, sparse).chunks(shape)))
        entries = rounded([pipeline.stored[buffer] / count] * count) if sparse else None
        outputs.append(Output(chunks, dtype, sparse))
        further.append(Input(chunks, tuple(range(len(shape))), len(shape), dtype, entries, placement))
    body = body._replace(leaves=body.leaves | {buffer: slot for slot, buffer in enumerate(kept, len(inputs))})
    return Hoisted(_needed_for(pipeline, refs, ())[0], tuple(outputs), body, tuple(further))


def _needed_for(pipeline: Pipeline, outputs: Sequence[Ref], given: Collection[int]) -> tuple[Pipeline, set[int]]:
    """The steps that make the outputs from the `given` buffers, and all the buffers that they touch."""
    needed, steps = {ref.node for ref in outputs}, []
    for step in reversed(pipeline.steps):
        if step.stage.target in needed and step.stage.target not in given:
            needed.update(op.attr for op in step.stage.loads)
            steps.append(step)
    return pipeline._replace(steps=tuple(steps[::-1]), outputs=tuple(outputs)), needed


class Oriented(NamedTuple):
    """A pipeline that may read transposed copies of its inputs. The copies take the slots after the inputs."""

    pipeline: Pipeline
    copied: tuple[int, ...]  # the slots whose copies it reads
    doubled: tuple[int, ...]  # those of them that it reads in both orientations


def orientations(
    pipeline: Pipeline, transposed: tuple[int, ...], input_count: int, loop: Loop, rates: Rates
) -> Iterator[Oriented]:
    """The pipeline, which was planned on copies of the `transposed` slots, and then the same with one more matrix at a
    time read in both orientations."""
    copy_slots, doubled = {slot: input_count + n for n, slot in enumerate(transposed)}, list[int]()
    leaves = {buffer: copy_slots.get(slot, slot) for buffer, slot in pipeline.leaves.items()}
    pipeline = pipeline._replace(leaves=leaves)
    yield Oriented(pipeline, transposed, ())
    for slot, _ in loop.transposed:
        copy_slot = copy_slots.get(slot, input_count + len(copy_slots))
        planned, other = (copy_slot, slot) if slot in transposed else (slot, copy_slot)
        if not (directed := _directed_by_columns(pipeline, planned)):
            continue
        copy_slots[slot] = copy_slot
        doubled.append(slot)
        if rates.machine.is_cluster and (undirected := _after_columns(pipeline, planned, directed)):
            yield Oriented(
                _on_copy(pipeline, planned, other, directed | undirected, rates), (*copy_slots,), (*doubled,)
            )
        pipeline = _on_copy(pipeline, planned, other, directed, rates)
        yield Oriented(pipeline, tuple(copy_slots), tuple(doubled))


def _directed_by_columns(pipeline: Pipeline, slot: int) -> set[int]:
    """The steps that add an input's entries into its columns, with their checks. Without the former there are none."""
    found = {at for at, step in enumerate(pipeline.steps) if _kept_axes(step.stage, slot, pipeline) == [False, True]}
    return found if any(pipeline.steps[at].stage.iterated for at in found) else set()


def _after_columns(pipeline: Pipeline, slot: int, directed: set[int]) -> set[int]:
    """The steps that add up all of an input's entries, and depend on the `directed` ones. They could run either way,
    and along the columns may find their operands where those were made."""
    later, found = {pipeline.steps[at].stage.target for at in directed}, set()
    for at, (stage, _, _) in enumerate(pipeline.steps):
        if not later.isdisjoint(op.attr for op in stage.loads):
            later.add(stage.target)
            if _kept_axes(stage, slot, pipeline) == [False, False]:
                found.add(at)
    return found


def _kept_axes(stage: Stage, slot: int, pipeline: Pipeline) -> list[bool] | None:
    """Whether the stage's target has the rows and the columns of an input, if it could run on a copy of that."""
    sparse = [op for op in stage.loads[stage.method == "recompute" :] if pipeline.buffers[op.attr].sparse]
    is_sum = stage.method == "loop" and len(stage.iterated) == 1 and not pipeline.buffers[stage.target].sparse
    if [pipeline.leaves.get(op.attr) for op in sparse] != [slot] or not (is_sum or stage.method == "recompute"):
        return None
    return [label in stage.labels for label in dict.fromkeys(sparse[0].labels)]


def _on_copy(pipeline: Pipeline, slot: int, copy_slot: int, positions: set[int], rates: Rates) -> Pipeline:
    """The pipeline in which these steps read an input's transpose, from `copy_slot`."""
    source = next(buffer for buffer, leaf in pipeline.leaves.items() if leaf == slot)
    copy, described = max(pipeline.buffers) + 1, pipeline.buffers[source]
    return pipeline._replace(
        steps=tuple(
            _transposed(s, source, copy, rates) if at in positions else s for at, s in enumerate(pipeline.steps)
        ),
        buffers=pipeline.buffers | {copy: described._replace(shape=described.shape[::-1])},
        stored=pipeline.stored | {copy: pipeline.stored[source]},
        leaves=pipeline.leaves | {copy: copy_slot},
    )


def _transposed(step: CostedStage, source: int, copy: int, rates: Rates) -> CostedStage:
    ops = (
        op._replace(attr=copy, labels=op.labels[::-1]) if (op.kind, op.attr) == ("load", source) else op
        for op in step.stage.ops
    )
    stage = step.stage._replace(ops=tuple(ops))
    if not stage.iterated:
        return step._replace(stage=stage)
    change = _access_seconds(stage, step.entries, rates) - _access_seconds(step.stage, step.entries, rates)
    return CostedStage(stage, max(step.seconds + change, step.seconds / 10), step.entries)


def _access_seconds(stage: Stage, entries: float, rates: Rates) -> float:
    """The part of a stage's cost that depends on which way it runs."""
    column = stage.iterated_labels[1]

    def extent(labels: Labels) -> tuple[int, int]:
        lanes = math.prod(stage.sizes[n] for n in labels if n not in stage.iterated_labels)
        return lanes, math.prod(stage.sizes[n] for n in labels)

    gathered = (op for at, op in enumerate(stage.ops) if op.kind == "load" and at not in stage.iterated)
    lanes, cells = extent(stage.labels)
    reading = sum(rates.gather(entries, *extent(op.labels)) for op in gathered if column in op.labels)
    return reading + rates.visit(entries, lanes, column in stage.labels, cells)
