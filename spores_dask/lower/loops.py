"""What a loop does only once.

The stages that give the same in every iteration are hoisted out of it. Those that add into a sparse input's columns
may run along the rows of a transposed copy.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ..ir.inputs import Input, Output, rounded
from ..ir.loops import Loop
from ..ir.nodes import Ref
from ..ir.sharding import Mesh
from ..plan.cost import Rates
from ..runtime.program import Labels, Stage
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
        if (both := _in_both_orientations(pipeline, planned, other, rates)) is not None:
            pipeline, copy_slots[slot] = both, copy_slot
            doubled.append(slot)
            yield Oriented(pipeline, tuple(copy_slots), tuple(doubled))


def _in_both_orientations(pipeline: Pipeline, slot: int, copy_slot: int, rates: Rates) -> Pipeline | None:
    """The pipeline that also reads an input's transpose from `copy_slot`, or None if no stage gains a direction."""
    source = next((buffer for buffer, leaf in pipeline.leaves.items() if leaf == slot), None)
    copy = max(pipeline.buffers) + 1
    transposing = [_adds_into_columns(step.stage, source, pipeline) for step in pipeline.steps]
    if source is None or not any(transposing):
        return None
    described = pipeline.buffers[source]
    return pipeline._replace(
        steps=tuple(
            _transposed(s, copy, rates) if is_transposed else s
            for s, is_transposed in zip(pipeline.steps, transposing, strict=True)
        ),
        buffers=pipeline.buffers | {copy: described._replace(shape=described.shape[::-1])},
        stored=pipeline.stored | {copy: pipeline.stored[source]},
        leaves=pipeline.leaves | {copy: copy_slot},
    )


def _adds_into_columns(stage: Stage, source: int | None, pipeline: Pipeline) -> bool:
    sparse = [op for op in stage.loads if pipeline.buffers[op.attr].sparse]
    if stage.method != "loop" or len(stage.iterated) != 1 or [op.attr for op in sparse] != [source]:
        return False
    by_columns = [label in stage.labels for label in stage.iterated_labels] == [False, True]
    return by_columns and not pipeline.buffers[stage.target].sparse


def _transposed(step: CostedStage, copy: int, rates: Rates) -> CostedStage:
    ops, at = list(step.stage.ops), step.stage.iterated[0]
    ops[at] = ops[at]._replace(attr=copy, labels=ops[at].labels[::-1])
    stage = step.stage._replace(ops=tuple(ops))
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
